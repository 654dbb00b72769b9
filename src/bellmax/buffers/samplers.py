"""Samplers, which select the transitions of each batch from the replay buffer."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import schedules
from bellmax.buffers import sum_tree
from bellmax.buffers.replay_buffer import Batch, BufferState, ReplayBuffer
from bellmax.equations.priorities import importance_weights, priority
from bellmax.frozen import FrozenDataclass

Samples = tuple[Array, Array]  # indices and loss weights


class Sampler(FrozenDataclass, ABC):
    """Selects transitions for each update. A subclass declares hashable fields, and has pure JAX methods.

    Only `sample_indices` is required. A stateful sampler also overrides `init_state`, `on_step_added` and
    `update_priorities`; checkpoints store its state.

    Attributes:
        buffer: The layout of the replay buffer.
    """

    buffer: ReplayBuffer

    @abstractmethod
    def sample_indices(self, state: Any, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        """Select one batch. The buffer holds at least one transition.

        Args:
            state: The sampler's state.
            buffer_state: The contents of the buffer.
            key: A PRNG key.
            progress: The elapsed fraction of the run, a scalar in [0, 1].

        Returns:
            The int32 slot indices, at which `buffer.is_transition_start` must be true, and the float32 loss weights.
            Both have the shape (batch,).
        """

    def get_batch(self, state: Any, buffer_state: BufferState, indices: Array, weights: Array) -> Batch:
        """Return the batch for the `indices` and `weights` from `sample_indices`: by default, n-step transitions."""
        return self.buffer.get_transitions(buffer_state, indices, weights)

    def init_state(self) -> Any:
        """Return the state for an empty buffer: None, or a pytree of arrays."""
        return None

    def reset_state(self, buffer_state: BufferState) -> Any:
        """Return the state for a filled buffer, treating all its transitions as new. `buffer_state.obs` is None."""
        return self.init_state()

    def on_step_added(self, state: Any, buffer_state: BufferState, previous_newest: Array) -> Any:
        """Return the state after `ReplayBuffer.add_step`.

        Args:
            state: The sampler's state.
            buffer_state: The buffer after the write.
            previous_newest: `BufferState.newest_indices` before the write, of shape (n_envs,).
        """
        return state

    def update_priorities(self, state: Any, indices: Array, errors: Array) -> Any:
        """Return the state after an update, from its `indices` and the learner's `errors`, both of shape (batch,)."""
        return state


class UniformSampler(Sampler):
    """Samples transitions uniformly, with replacement. Every weight is 1.

    Attributes:
        batch_size: The number of transitions per batch.
    """

    batch_size: int

    def sample_indices(self, state: None, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        """Sample by rejection, which is exactly uniform. Few slots are invalid, so it needs few iterations."""

        def resample_invalid(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            attempt, indices, is_valid = carry
            bits = jax.random.bits(jax.random.fold_in(key, attempt), indices.shape, jnp.uint32)
            indices = jnp.where(is_valid, indices, (bits % buffer_state.end_index.astype(jnp.uint32)).astype(jnp.int32))
            return attempt + 1, indices, self.buffer.is_transition_start(buffer_state, indices)

        start = jnp.int32(0), jnp.zeros(self.batch_size, jnp.int32), jnp.zeros(self.batch_size, bool)
        _, indices, _ = jax.lax.while_loop(lambda carry: ~jnp.all(carry[2]), resample_invalid, start)
        return indices, jnp.ones(self.batch_size, jnp.float32)


class PriorityState(NamedTuple):
    tree: sum_tree.Tree
    max_priority: Array


class PrioritizedSampler(Sampler):
    """Proportional prioritized replay (Schaul et al. 2016). A new transition gets the highest priority so far."""

    batch_size: int
    alpha: float
    initial_beta: float

    def init_state(self) -> PriorityState:
        return PriorityState(sum_tree.make_tree(self.buffer.size), jnp.float32(1))

    def reset_state(self, buffer_state: BufferState) -> PriorityState:
        state, indices = self.init_state(), jnp.arange(self.buffer.size, dtype=jnp.int32)
        values = jnp.where(self.buffer.is_transition_start(buffer_state, indices), state.max_priority, 0)
        return state._replace(tree=sum_tree.set_leaves(state.tree, indices, values))

    def sample_indices(self, state: PriorityState, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        strata = jnp.arange(self.batch_size) + jax.random.uniform(key, (self.batch_size,), jnp.float32)
        indices, priorities = sum_tree.find_leaves(state.tree, strata / self.batch_size)
        beta = schedules.interpolate_linear(self.initial_beta, 1.0, 1.0, progress)
        return indices, importance_weights(priorities, beta)

    def on_step_added(self, state: PriorityState, buffer_state: BufferState, previous_newest: Array) -> PriorityState:
        """Set the priorities of the written slots, of their predecessor, and of the stacks that they overwrite."""
        buffer = self.buffer
        row_count = (buffer_state.newest_indices - previous_newest) % buffer.size // buffer.n_envs
        offsets = jnp.arange(2 * buffer.stack_size + 1, dtype=jnp.int32)[:, None]
        max_offsets = row_count + buffer.stack_size - 1
        indices = buffer.offset_indices(previous_newest, jnp.minimum(offsets, max_offsets)).ravel()
        values = jnp.where(buffer.is_transition_start(buffer_state, indices), state.max_priority, 0)
        return state._replace(tree=sum_tree.set_leaves(state.tree, indices, values))

    def update_priorities(self, state: PriorityState, indices: Array, errors: Array) -> PriorityState:
        values = priority(errors, self.alpha)
        return PriorityState(
            sum_tree.set_leaves(state.tree, indices, values), jnp.maximum(state.max_priority, values.max())
        )


class LatestSampler(Sampler):
    """Selects each env's last `count` transitions with complete n-step windows, for learning without replay."""

    count: int

    @staticmethod
    def compute_row_count(count: int, n_steps: int, stack_size: int = 1) -> int:
        return (stack_size + 2) * (count + n_steps)  # the worst case: one-step episodes that end in TRUNCATED_NO_MASK

    def sample_indices(self, state: None, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        indices, weights = self.find_latest(buffer_state)
        return indices.ravel(), weights.ravel()

    def find_latest(self, buffer_state: BufferState) -> Samples:
        """Return arrays of shape (n_envs, count), newest first. The weight is 0 where the buffer has too few."""
        buffer, newest_indices = self.buffer, buffer_state.newest_indices
        newest_first = buffer.offset_indices(newest_indices[:, None], -jnp.arange(buffer.row_count, dtype=jnp.int32))
        rank = jnp.cumsum(buffer.is_transition_start(buffer_state, newest_first), axis=1)
        target_rank = buffer.n_steps + jnp.arange(self.count)
        position = jax.vmap(jnp.searchsorted, (0, None))(rank, target_rank)
        indices = buffer.offset_indices(newest_indices[:, None], -position)
        return indices, (position < buffer.row_count).astype(jnp.float32)
