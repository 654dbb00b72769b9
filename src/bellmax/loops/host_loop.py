"""Runs the training step with envs that are implemented in Python.

The loop is compiled and calls back into Python for each env step, which costs a tenth of a call from Python into XLA.
The callback returns ABSENT to exit the loop, which then is entered again after the step. This one mechanism
handles a due callback, Ctrl-C, an env's exception, and a loop that XLA has moved to a thread on which the env must not
run. Results never depend on where the loop exits.

An env with its own threads is started as soon as its action is selected, and runs during the updates.
"""

import functools
import itertools
import math
import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from bellmax.compilation import programs
from bellmax.compilation.packing import Packing
from bellmax.envs.adapter import EnvAdapter
from bellmax.errors import make_divergence_error
from bellmax.loops.compiled_loop import CompiledLoop
from bellmax.loops.train_step import TrainState, TrainStep
from bellmax.timestep import ABSENT, TimeStep

_MAX_OFF_THREAD_STEPS = 32

# Agents with equal settings share one compiled program, whose callbacks look up their loop by id.
_loops_by_id: "weakref.WeakValueDictionary[int, HostLoop]" = weakref.WeakValueDictionary()
_loop_ids = itertools.count()


class HostLoop(CompiledLoop):
    def __init__(self, train_step: TrainStep, env_adapter: EnvAdapter, state: TrainState, device: Any) -> None:
        super().__init__(train_step, env_adapter, state, device)
        self._program = _compile_loop(train_step, self._packing, device.platform)
        loop_id = next(_loop_ids)
        _loops_by_id[loop_id] = self
        self._loop_id = jax.device_put(np.array([loop_id], np.int32), device)
        self._action = np.zeros(0, np.int32)
        self._buffer = train_step.sampler.buffer
        self._remaining_vector_steps = self._last_step = self._thread_id = self._off_thread_steps = 0
        self._deadline = math.inf
        self._is_compiled = False
        self._error: BaseException | None = None

    def compile_program(self) -> None:
        if not self._is_compiled:
            self._program.lower(self._packed, self._loop_id, self.env_adapter.obs, self.env_adapter.step_data).compile()
            self._is_compiled = True

    def start_episodes(self) -> None:
        self._remaining_vector_steps = 0
        self._run_program()
        self.has_started = True

    def resume_episodes(self) -> None:
        self._action, self.has_started = np.array(self._train_step.encode_action(self.state.collector)), True

    def run_steps(self, max_vector_steps: int, last_step: int, deadline: float) -> int:
        self._remaining_vector_steps, self._last_step, self._deadline = max_vector_steps, last_step, deadline
        self._thread_id = threading.get_ident()
        try:
            while self._can_step():
                self._step_envs(self._action)
                self._run_program()
        except BaseException:
            self.env_adapter.step_count = self.state.counters.step_count  # the failed step was not recorded
            raise
        return max_vector_steps - self._remaining_vector_steps

    def _step_envs(self, encoded_action: np.ndarray) -> None:
        self._remaining_vector_steps -= 1
        self.env_adapter.step(self._prepare_env_action(encoded_action))

    def _decode_action(self, encoded: np.ndarray) -> np.ndarray:
        """Invert `TrainStep.encode_action`: return a view of shape (n_envs, *action_shape)."""
        buffer = self._buffer
        return encoded.view(buffer.action_dtype).reshape(-1, *buffer.action_shape) if buffer.action_shape else encoded

    def _prepare_env_action(self, encoded_action: np.ndarray) -> Any:
        action = self._decode_action(encoded_action)
        if self._buffer.action_shape and math.isnan(action.sum()):  # the env would otherwise raise an EnvError
            raise make_divergence_error("action", math.nan, self.env_adapter.step_count)
        return self.env_adapter.action_codec.to_step_actions(action)

    def _can_step(self) -> bool:
        can_continue = self._remaining_vector_steps > 0 and self._can_continue(self._last_step, self._deadline)
        return can_continue or self.env_adapter.is_step_pending

    def _try_off_thread_step(self) -> bool:
        """Allow a few steps on XLA's thread. Each is slower, but cheaper than returning to the caller's thread."""
        self._off_thread_steps += 1
        return self.env_adapter.is_thread_agnostic and self._off_thread_steps <= _MAX_OFF_THREAD_STEPS

    def _run_program(self) -> None:
        env_adapter, self._off_thread_steps = self.env_adapter, 0
        with self._donate_state():
            self._packed, reply = self._program(self._packed, self._loop_id, env_adapter.obs, env_adapter.step_data)
            reply = np.asarray(reply)
        self._action = reply[1:]
        error, self._error = self._error, None
        if error is not None:
            raise error
        if not reply[0]:
            env_adapter.require_reset()
            env_adapter.check_values()

    def _serve_step_async(self, encoded_action: np.ndarray) -> None:
        if self._can_step():
            try:
                self.env_adapter.step_async(self._prepare_env_action(encoded_action))
            except BaseException as error:
                self._error, self._remaining_vector_steps = error, 0

    def _serve_step(self, encoded_action: np.ndarray, obs: np.ndarray, step_data: np.ndarray) -> None:
        """Step the envs and fill the output buffers `obs` and `step_data`, or reply ABSENT to exit the loop."""
        env_adapter = self.env_adapter
        if self._can_step() and (threading.get_ident() == self._thread_id or self._try_off_thread_step()):
            try:
                self._step_envs(encoded_action)
                obs[...], step_data[...] = env_adapter.obs, env_adapter.step_data
                return
            except BaseException as error:  # raising it through XLA would lose the donated state
                self._error = error
        step_data.fill(ABSENT)


def _on_step_request(_context: Any, out: tuple[Any, Any], request: Any) -> None:
    request = np.asarray(request)
    _loops_by_id[request.item(0)]._serve_step(request[2:], np.asarray(out[0]), np.asarray(out[1]))


def _on_start_request(_context: Any, zero: Any, request: Any) -> None:
    request = np.asarray(request)
    _loops_by_id[request.item(0)]._serve_step_async(request[2:])
    np.asarray(zero).fill(0)


def to_timestep(obs: Array, step_data: Array) -> TimeStep:
    """Convert `EnvAdapter.obs` and `EnvAdapter.step_data` to a TimeStep."""
    mask = jnp.moveaxis(step_data[2:], 0, -1) != 0 if len(step_data) > 2 else None
    return TimeStep(obs, step_data[0], step_data[1].astype(jnp.int32), mask)


@functools.lru_cache(maxsize=32)
def _compile_loop(train_step: TrainStep, packing: Packing, platform: str) -> Any:
    def has_timestep(step_data: Array) -> Array:
        return jnp.any(step_data[1] != ABSENT)

    def can_iterate(carry: tuple[TrainState, Array, Array]) -> Array:
        return has_timestep(carry[2]) & train_step.is_valid_timestep(to_timestep(*carry[1:]))

    def run_loop(packed: Any, loop_id: Array, obs: Array, step_data: Array) -> tuple[Any, Array]:
        shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (obs, step_data))

        def make_request(state: TrainState, count: Array) -> Array:
            """Return the callback's input. `count` makes it distinct, so XLA can neither drop nor merge callbacks.

            A declared side effect would do the same, but would force every call onto JAX's slow dispatch path.
            """
            return jnp.concatenate([loop_id, count[None], train_step.encode_action(state.collector)])

        def start_envs(state: TrainState) -> TrainState:
            if platform != "cpu":
                return state
            request = make_request(state, state.counters.vector_steps)
            zero = buffer_callback(_on_start_request, jax.ShapeDtypeStruct((1,), jnp.int32))(request)
            # The update reads the counters, so this dependency orders it after the callback.
            return state._replace(counters=state.counters._replace(steps=state.counters.steps + zero[0]))

        def run_iteration(carry: tuple[TrainState, Array, Array]) -> tuple[TrainState, Array, Array]:
            state, obs, step_data = carry
            timestep = to_timestep(obs, step_data)
            run_step = functools.partial(train_step.process_timestep, timestep=timestep, start_envs=start_envs)
            if platform != "cpu":  # Python cannot write to this device's buffers, so the loop exits at every step
                return run_step(state), obs, jnp.full_like(step_data, ABSENT)
            # XLA moves any task that is ready at the same time as a callback to its thread pool, and the loop then
            # leaves the caller's thread. A nested loop of one iteration leaves no such task.
            state = jax.lax.fori_loop(0, has_timestep(step_data).astype(jnp.int32), lambda _, old: run_step(old), state)
            # The request includes the update count, so it is ordered after the updates.
            request = make_request(state, state.counters.vector_steps + state.learner.updates)
            return state, *buffer_callback(_on_step_request, shapes)(request)

        initial_carry = packing.unpack_tree(packed, jnp), obs, step_data
        state, _, step_data = jax.lax.while_loop(can_iterate, run_iteration, initial_carry)
        is_absent = ~has_timestep(step_data)  # otherwise the loop stopped at an invalid value
        packed = packing.pack_tree(state, jnp)
        return packed, jnp.append(is_absent.astype(jnp.int32), train_step.encode_action(state.collector))

    return programs.compile_program(run_loop, platform, donate_argnums=0)
