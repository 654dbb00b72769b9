"""Samplers that return each transition in exactly one rollout, as a policy gradient requires."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import BufferState
from bellmax.buffers.rollouts import Rollout
from bellmax.buffers.samplers import Sampler, Samples
from bellmax.prng import sample_permutations
from bellmax.timestep import FIRST, LIFE_LOST


class OnPolicyState(NamedTuple):
    unused_counts: Array  # each env's transitions since the last rollout
    excess: Array  # the transitions by which that rollout was late, as reset steps make the envs' counts uneven

    def count_transitions(self) -> Array:
        """Return the progress toward the next rollout. Rollouts thus end on multiples of their size."""
        return self.unused_counts.sum() + self.excess


class OnPolicySampler(Sampler):
    """Takes a rollout after `length` transitions per env.

    A reset of the sampler discards the unused ones, so a rollout never holds the actions of other weights.
    """

    length: int
    batch_size: int
    n_epochs: int

    @property
    def size(self) -> int:
        return self.length * self.buffer.n_envs

    @property
    def batch_count(self) -> int:
        """The number of minibatches in all epochs."""
        return self.n_epochs * -(-self.size // self.batch_size)

    def init_state(self) -> OnPolicyState:
        return OnPolicyState(jnp.zeros(self.buffer.n_envs, jnp.int32), jnp.int32(0))

    def on_step_added(self, state: OnPolicyState, buffer_state: BufferState, previous_newest: Array) -> OnPolicyState:
        has_step = buffer_state.step_type[self.buffer.offset_indices(previous_newest, 1)] > FIRST
        has_step &= buffer_state.newest_indices != previous_newest
        return state._replace(unused_counts=state.unused_counts + has_step)

    def is_due(self, state: OnPolicyState, episode_count: Array) -> Array:
        """Return whether a rollout is complete. `episode_count` episodes have ended since the last."""
        return state.count_transitions() >= self.size

    def take_rollout(self, state: OnPolicyState, buffer_state: BufferState) -> tuple[Rollout, OnPolicyState]:
        """Return the unused transitions, and the state after their use."""
        rollout = Rollout.from_buffer(self.buffer, buffer_state, self.length)
        is_unused = jnp.arange(self.length, 0, -1) <= state.unused_counts[:, None]
        state = self.init_state()._replace(excess=state.count_transitions() % self.size)
        return rollout._replace(weights=rollout.weights * is_unused), state

    def sample_indices(self, state: OnPolicyState, buffer_state: BufferState, key: Array, progress: Array) -> Samples:
        rollout, _ = self.take_rollout(state, buffer_state)
        return rollout.slots.ravel(), rollout.weights.ravel()

    def shuffle_batches(self, key: Array) -> Array:
        """Return positions in the flat rollout, shape (batch_count, batch_size). `size` pads each epoch's last row."""
        epochs = sample_permutations(key, self.n_epochs, self.size)
        padded = jnp.pad(epochs, ((0, 0), (0, -self.size % self.batch_size)), constant_values=self.size)
        return padded.reshape(self.batch_count, self.batch_size)


class EpisodeSampler(OnPolicySampler):
    """Takes the complete episodes after `episode_count` have ended. An episode is cut after `length` transitions."""

    episode_count: int

    def is_due(self, state: OnPolicyState, episode_count: Array) -> Array:
        return (episode_count >= self.episode_count) | (jnp.max(state.unused_counts) >= self.length)

    def take_rollout(self, state: OnPolicyState, buffer_state: BufferState) -> tuple[Rollout, OnPolicyState]:
        rollout, _ = super().take_rollout(state, buffer_state)
        is_unused = rollout.weights > 0
        is_last = buffer_state.step_type[self.buffer.offset_indices(rollout.slots, 1)] >= LIFE_LOST
        is_last |= ~rollout.is_same_episode & (jnp.arange(self.length) < self.length - 1)
        is_complete = jax.lax.cummax((is_last & is_unused).astype(jnp.int32), axis=1, reverse=True) > 0
        is_cut = (state.unused_counts >= self.length) & ~is_complete.any(axis=1)
        is_used = is_unused & (is_complete | is_cut[:, None])
        state = state._replace(unused_counts=jnp.sum(is_unused & ~is_used, 1, jnp.int32))
        return rollout._replace(weights=is_used.astype(jnp.float32)), state
