"""Runs a policy on observations from Python, one at a time or in batches of any size."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.actors.base import Actor
from bellmax.compilation import programs
from bellmax.compilation.fork_guard import is_forked_child
from bellmax.compilation.packing import Packing
from bellmax.envs.observations import pack_observation
from bellmax.learners.base import Learner, PolicyParams
from bellmax.networks.composite import CompositeEncoding
from bellmax.networks.encoding import Encoding
from bellmax.prng import derive_key
from bellmax.worker_process import RemoteObject, WorkerProcess

_MAX_BATCH_SIZE = 4096
_MAX_BATCH_ELEMENTS = 2**21  # observation elements per batch, so that image activations fit in the CPU cache


class Predictor:
    """Runs a policy with fixed parameters. Each of `columns` and `masks` has one row per observation."""

    uses_float64 = False

    def __init__(self, learner: Learner, actor: Actor, policy: PolicyParams, device: Any) -> None:
        self._learner, self._actor, self._policy = learner, actor, policy
        self._packing, self._platform = Packing.from_tree(policy), device.platform
        self._worker: tuple[int, RemoteObject] | None = None  # with the id of the process that owns it
        self._packed = None if is_forked_child() else jax.device_put(self._packing.pack_tree(policy), device)
        max_rows = _MAX_BATCH_ELEMENTS // math.prod(learner.encoding.shape)
        self._max_batch_size = min(_MAX_BATCH_SIZE, 1 << max(max_rows.bit_length() - 1, 0))
        self._programs: dict[Callable[..., Any], Any] = {}  # avoids hashing the learner at each call

    def run_method(self, method_name: str, obs: Any, *columns: np.ndarray) -> np.ndarray:
        """Return `learner.<method_name>(policy, obs, *columns)`."""
        return self._run_in_batches(self._get_program(getattr(type(self._learner), method_name)), obs, *columns)

    def run_greedy(self, obs: Any, *masks: np.ndarray) -> np.ndarray:
        """Return the greedy actions."""
        return self._run_in_batches(self._get_program(_predict_action), obs, *masks)

    def run_stochastic(self, obs: Any, rng: np.random.Generator, progress: float, *masks: np.ndarray) -> np.ndarray:
        """Return exploratory actions, at the fraction `progress` of the exploration schedule."""

        def sample_actions(policy: Any, batch: np.ndarray, *masks: np.ndarray) -> Array:
            seed = rng.integers(2**32, size=2, dtype=np.uint32)
            return self._get_program(_sample_action)(policy, batch, seed, np.float32(progress), *masks)

        return self._run_in_batches(sample_actions, obs, *masks)

    def run_recurrent(
        self, obs: Any, state: Any, is_first: Any, rng: np.random.Generator | None, progress: float, *masks: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        """Return the actions and the actor's next state, which always has a batch axis. `rng=None` is greedy."""
        batch_shape = self.get_batch_shape(obs)
        rows = pack_observation(self._learner.encoding, obs).reshape(-1, *self._learner.encoding.shape)
        is_first = np.broadcast_to(np.asarray(is_first, bool), len(rows))
        seed = rng and rng.integers(2**32, size=2, dtype=np.uint32)
        arguments = rows, state, is_first, seed, np.float32(progress), *(mask.reshape(len(rows), -1) for mask in masks)
        action, state = jax.device_get(self._get_program(_step_actor)(self._packed, *arguments))
        return action if batch_shape else action[0], state

    def trace_policy(self, leaves: dict[Any, Array], mask: Array | None) -> tuple[Array, ...]:
        """Return the greedy action and its values as traced arrays, for an observation's leaves by their paths."""
        learner = self._learner
        if isinstance(learner.encoding, CompositeEncoding):
            learner = dataclasses.replace(learner, encoding=learner.encoding.as_float32())
        obs = learner.encoding.encode_for_storage(learner.encoding.join_leaves(leaves))
        return learner.predict_action(self._policy, obs, mask)

    def get_batch_shape(self, obs: Any) -> tuple[int, ...]:
        shape = pack_observation(self._learner.encoding, obs).shape
        return () if shape == self._learner.encoding.shape else shape[:1]

    def _get_program(self, function: Callable[..., Any]) -> Any:
        if is_forked_child():
            return functools.partial(self._run_in_worker, function)
        if function not in self._programs:
            component = self._actor if function in (_sample_action, _step_actor) else self._learner
            encoding = self._learner.encoding
            self._programs[function] = _compile_method(function, component, encoding, self._packing, self._platform)
        return self._programs[function]

    def _run_in_worker(self, function: Callable[..., Any], _packed: Any, *args: Any) -> Any:
        """Run `function` in a worker process, as JAX cannot run in a forked child."""
        if self._worker is None or self._worker[0] != os.getpid():
            self._worker = os.getpid(), WorkerProcess(1).remotes[0]
            make_predictor = functools.partial(_make_cpu_predictor, self._learner, self._actor, self._policy)
            self._worker[1].create_object(make_predictor)
            self._worker[1].receive_result()
        self._worker[1].send_call(lambda remote: jax.device_get(remote._get_program(function)(remote._packed, *args)))
        return self._worker[1].receive_result()

    def _run_in_batches(self, program: Callable[..., Array], obs: Any, *columns: np.ndarray) -> np.ndarray:
        columns = pack_observation(self._learner.encoding, obs), *columns
        if columns[0].shape == self._learner.encoding.shape:
            return np.asarray(program(self._packed, *[column[None] for column in columns]))[0].copy()
        results = []
        for start in range(0, max(len(columns[0]), 1), self._max_batch_size):
            parts = [column[start : start + self._max_batch_size] for column in columns]
            results.append(np.asarray(program(self._packed, *map(_pad_rows, parts)))[: len(parts[0])])
        return np.concatenate(results)


def _make_cpu_predictor(learner: Learner, actor: Actor, policy: PolicyParams) -> Predictor:
    jax.config.update("jax_platforms", "cpu")
    return Predictor(learner, actor, policy, jax.devices()[0])


def _pad_rows(rows: np.ndarray) -> np.ndarray:
    """Pad the batch axis with zeros, so that few batch sizes are compiled."""
    padded = np.zeros((programs.get_padded_size(len(rows)), *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def _predict_action(learner: Learner, policy: PolicyParams, obs: Array, mask: Array | None = None) -> Array:
    return learner.predict_action(policy, obs, mask)[0]


def _sample_action(actor: Actor, policy: PolicyParams, obs: Array, *args: Any) -> Array:
    return _step_actor(actor, policy, obs, None, None, *args)[0]


def _step_actor(
    actor: Actor, policy: Any, obs: Array, state: Any, is_first: Any, seed: Any, progress: Array, mask: Any = None
) -> tuple[Array, Any]:
    state = actor.init_state(len(obs)) if state is None else actor.reset_state(state, is_first)
    if seed is None:
        return actor.select_greedy_action(policy, state, obs, mask)
    return actor.select_action(policy, state, obs, mask, derive_key(seed, 0), progress, jnp.bool_(False))[:2]


@functools.lru_cache(maxsize=64)
def _compile_method(function: Callable, component: Any, encoding: Encoding, packing: Packing, platform: str) -> Any:
    def run_function(policy: Any, obs: Array, *args: Any) -> Any:
        return function(component, packing.unpack_tree(policy, jnp), encoding.encode_for_storage(obs), *args)

    return (programs.compile_program if function is _step_actor else programs.compile_blocking)(run_function, platform)
