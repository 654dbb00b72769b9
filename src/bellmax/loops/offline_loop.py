"""Fitted Q-iteration on a fixed set of transitions (Ernst et al. 2005; Riedmiller 2005)."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.compilation import programs
from bellmax.equations.td import td_target
from bellmax.errors import make_divergence_error
from bellmax.learners.base import LearnerState
from bellmax.learners.q_learning import QLearner
from bellmax.prng import Stream, derive_key, derive_seed

_ITERATIONS_PER_CALL = 4  # the loss and signals are checked between calls


class Transitions(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any
    next_mask: Any


class OfflineLoop:
    """Runs `iterations` iterations of fitted Q-iteration on `data`. It has no env, so its steps are iterations."""

    def __init__(
        self, learner: QLearner, state: LearnerState, data: Transitions, settings: Any, iterations: int, device: Any
    ) -> None:
        self.step_count, self._iteration_count = 0, iterations
        self._program = _compile_iterations(learner, settings.batch_size, settings.gradient_steps, device.platform)
        # No return can lie outside these bounds, so clipping to them stops approximation errors from compounding.
        horizon = np.float32(1 / max(1 - settings.gamma, 1e-9))
        self._target_bounds = np.array([min(data.reward.min(), 0), max(data.reward.max(), 0)], np.float32) * horizon
        self._data, self.state = jax.device_put((data, state), device)
        self._seed = derive_seed(settings.seed, Stream.LEARNING)

    def run_steps(self, max_steps: int) -> int:
        """Run up to `max_steps` iterations and return their count. A divergence leaves the last finite `state`."""
        first_step, last_step = self.step_count, min(self.step_count + max_steps, self._iteration_count)
        while self.step_count < last_step:
            stop = min(self.step_count + _ITERATIONS_PER_CALL, last_step)
            iteration_bounds = np.array([self.step_count, stop, self._iteration_count], np.int32)
            state, loss = self._program(self.state, self._data, self._target_bounds, self._seed, iteration_bounds)
            if not math.isfinite(loss):
                raise make_divergence_error("loss", float(loss), int(state.updates))
            self.state, self.step_count = state, stop
        return last_step - first_step


@functools.lru_cache(maxsize=16)
def _compile_iterations(learner: QLearner, batch_size: int, batch_count: int, platform: str) -> Any:
    """Compile a range of iterations. Each computes the targets of `batch_count` batches, then regresses on them."""

    def run_iteration(state: LearnerState, data: Transitions, bounds: Array, seed: Array, progress: Array) -> Any:
        sample_key, update_key = jax.random.split(derive_key(seed, state.updates))
        batch_indices = jax.random.randint(sample_key, (batch_count, batch_size), 0, len(data.reward))
        encode = learner.encoding.encode_for_storage

        def compute_targets(indices: Array) -> Array:
            part = jax.tree.map(lambda column: column[indices], data)
            value_t = learner.compute_state_values(state.policy, encode(part.next_obs), part.next_mask)
            return jnp.clip(td_target(part.reward, part.discount, value_t), bounds[0], bounds[1])

        targets = jax.lax.map(compute_targets, batch_indices)

        def apply_update(index: Array, carry: tuple[LearnerState, Array]) -> tuple[LearnerState, Array]:
            indices, ones = batch_indices[index], jnp.ones(batch_size, jnp.float32)
            batch = Batch(encode(data.obs[indices]), data.action[indices], targets[index], 0 * ones, None, ones)
            key = jax.random.fold_in(update_key, index)
            updated, _, metrics = learner.update_state(carry[0], batch, key, progress)
            if data.next_mask is not None:  # a terminal state's mask is arbitrary
                next_obs, is_valid = encode(data.next_obs[indices]), data.discount[indices] > 0
                updated = learner.update_mask_model(updated, next_obs, data.next_mask[indices], is_valid)
            return updated, metrics["loss"]

        initial_carry = learner.expand_return_range(state, targets.min(), targets.max()), jnp.float32(0)
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(batch_count), apply_update, initial_carry)

    def run_iterations(
        state: LearnerState, data: Transitions, bounds: Array, seed: Array, iteration_bounds: Array
    ) -> Any:
        first, last, total = iteration_bounds

        def run_next(index: Array, carry: Any) -> Any:
            return run_iteration(carry[0], data, bounds, seed, index / total)

        return jax.lax.fori_loop(first, last, run_next, (state, jnp.float32(0)))

    return programs.compile_program(run_iterations, platform)
