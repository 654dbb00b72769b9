"""Rollouts, each env's latest transitions in order, and PQN's sampler of several epochs over one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch, BufferState, ReplayBuffer
from bellmax.buffers.samplers import LatestSampler, Sampler, Samples
from bellmax.equations.td import lambda_returns
from bellmax.prng import sample_permutations


class Rollout(NamedTuple):
    """Consecutive transitions. Each array has the shape (n_envs, length), oldest first."""

    slots: Array
    weights: Array  # 1 for a transition to train on, else 0
    is_same_episode: Array  # whether the next transition starts where this one ends

    @staticmethod
    def from_buffer(buffer: ReplayBuffer, buffer_state: BufferState, length: int) -> "Rollout":
        newest_first = LatestSampler(buffer, length).find_latest(buffer_state)
        slots, weights = (array[:, ::-1] for array in newest_first)
        return Rollout(slots, weights, jnp.roll(slots, -1, axis=1) == buffer.offset_indices(slots, 1))

    def map_transitions(
        self, buffer: ReplayBuffer, buffer_state: BufferState, function: Callable[[Batch], Any], max_batch_size: int
    ) -> Any:
        """Return `function`'s pytree of one scalar per transition. `max_batch_size` bounds the memory for images."""
        size = self.slots.size
        part_count = -(-size // max_batch_size)
        part_size = -(-size // part_count)
        parts = jnp.pad(self.slots.ravel(), (0, part_count * part_size - size)).reshape(part_count, part_size)

        def evaluate_part(slots: Array) -> Any:
            return function(buffer.get_transitions(buffer_state, slots, jnp.float32(1)))

        def write_part(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            index, results = carry
            return index + 1, jax.tree.map(
                lambda old, new: old.at[index].set(new), results, evaluate_part(parts[index])
            )

        if part_count == 1:
            results = evaluate_part(parts[0])
        else:  # the CPU rewrites enter a while loop, but not `lax.map`
            zeros = jax.tree.map(lambda x: jnp.zeros(parts.shape, x.dtype), jax.eval_shape(evaluate_part, parts[0]))
            _, results = jax.lax.while_loop(lambda carry: carry[0] < part_count, write_part, (jnp.int32(0), zeros))
        return jax.tree.map(lambda array: array.ravel()[:size].reshape(self.slots.shape), results)


class RolloutState(NamedTuple):
    slots: Array
    weights: Array
    returns: Array
    batches: Array  # (n_batches, batch_size): positions in the arrays above
    batch_index: Array


class RolloutSampler(Sampler):
    """Samples positions in the rollout, instead of slot indices. `Batch.reward` is the lambda-return."""

    length: int  # transitions per env
    batch_size: int
    n_batches: int
    q_lambda: float

    @property
    def size(self) -> int:
        return self.length * self.buffer.n_envs

    def init_state(self) -> RolloutState:
        zeros, batches = jnp.zeros(self.size, jnp.float32), jnp.zeros((self.n_batches, self.batch_size), jnp.int32)
        return RolloutState(jnp.zeros(self.size, jnp.int32), zeros, zeros, batches, jnp.int32(0))

    def build_rollout(
        self, buffer_state: BufferState, key: Array, compute_values: Callable[[Array, Array | None], Array]
    ) -> RolloutState:
        """Compute the returns and shuffle the minibatches. `compute_values(obs, mask)` returns max_a Q(s, a)."""

        def evaluate_batch(batch: Batch) -> tuple[Array, Array, Array]:
            assert batch.next_obs is not None
            return batch.reward, batch.discount, compute_values(batch.next_obs, batch.next_mask)

        rollout = Rollout.from_buffer(self.buffer, buffer_state, self.length)
        rewards, discounts, values = rollout.map_transitions(self.buffer, buffer_state, evaluate_batch, self.batch_size)
        lambdas = jnp.where(rollout.is_same_episode, jnp.float32(self.q_lambda), 0)
        returns = jax.vmap(lambda_returns)(rewards, discounts, values, lambdas)

        sample_count = self.n_batches * self.batch_size
        epochs = sample_permutations(key, -(-sample_count // self.size), self.size)
        batches = epochs.ravel()[:sample_count].reshape(self.n_batches, self.batch_size)
        return RolloutState(rollout.slots.ravel(), rollout.weights.ravel(), returns.ravel(), batches, jnp.int32(0))

    def sample_indices(self, state: RolloutState, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        positions = state.batches[state.batch_index]
        return positions, state.weights[positions]

    def get_batch(self, state: RolloutState, buffer_state: BufferState, indices: Array, weights: Array) -> Batch:
        batch = self.buffer.get_transitions(buffer_state, state.slots[indices], weights)
        return batch._replace(reward=state.returns[indices], discount=jnp.zeros_like(weights), next_obs=None)

    def update_priorities(self, state: RolloutState, indices: Array, errors: Array) -> RolloutState:
        return state._replace(batch_index=state.batch_index + 1)
