"""A circular replay buffer, indexed by time and env, that stores each observation once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.buffers import host_frames
from bellmax.equations.td import n_step_return
from bellmax.timestep import ABSENT, FIRST, LIFE_LOST, TERMINAL, TRUNCATED_NO_MASK, TimeStep

_COLUMN_FIELDS = "obs", "action", "reward", "step_type", "mask", "extras"
_COLUMNS = {"kind" if field == "step_type" else field: field for field in _COLUMN_FIELDS}  # by their names in files


class Batch(NamedTuple):
    """A batch of transitions. An n-step window is already folded into `reward` and `discount`.

    Attributes:
        obs: Observations as stored, of shape (batch, *obs_shape). `Learner.encode_inputs` converts them.
        action: Shape (batch, *action_shape): int32 indices, or float32 in [-1, 1].
        reward: The discounted sum of the window's rewards, of shape (batch,), in reward units.
        discount: gamma^k for a window of k steps, or 0 if it ends in a terminal state. Shape (batch,).
        next_obs: The observations at the end of the window, or None if `reward` is the complete target.
        weight: The weight of each transition in the loss, of shape (batch,).
        mask: The legal actions in `obs`, as booleans of shape (batch, mask_size), or None without masks.
        next_mask: The legal actions in `next_obs`.
        inner_obs: The observations between `obs` and `next_obs`, of shape (batch, n_steps - 1, *obs_shape). None
            if `n_steps` is 1.
        inner_discount: gamma^i for each of `inner_obs`, or 0 past the end of the window. Shape (batch, n_steps - 1).
        extras: The extras that the actor returned with `action`, each of shape (batch, ...), or None.
    """

    obs: Array
    action: Array
    reward: Array
    discount: Array
    next_obs: Array | None
    weight: Array
    mask: Array | None = None
    next_mask: Array | None = None
    inner_obs: Array | None = None
    inner_discount: Array | None = None
    extras: dict[str, Array] | None = None


class BufferState(NamedTuple):
    """The arrays of a `ReplayBuffer`. Below, `size` is `ReplayBuffer.size`, the number of slots.

    Attributes:
        obs: Shape (size, *frame_shape), or a handle if the frames are in host memory. Use `get_observations`.
        action: The action that led to each slot's observation, of shape (size, *action_shape).
        reward: The reward for that action, of shape (size,), in reward units.
        step_type: The `bellmax.timestep` constants, as int8 of shape (size,). An empty slot is FIRST too, as no
            transition leads to either.
        mask: The legal actions, as booleans of shape (size, mask_size), or None.
        extras: The actor's extras, of shape (size, extras_size), or None. They share one float32 column, because each
            column costs a scatter per step.
        write_counts: The number of slots that each env has written, modulo 2^32, of shape (n_envs,).
        newest_indices: The index of each env's last written slot, of shape (n_envs,).
        end_index: One past the highest index written so far, a scalar.
    """

    obs: Array
    action: Array
    reward: Array
    step_type: Array
    mask: Array | None
    extras: Array | None
    write_counts: Array
    newest_indices: Array
    end_index: Array

    def get_columns(self) -> dict[str, Array]:
        """Return the arrays that have one entry per slot, by their names in files."""
        return {name: column for name, field in _COLUMNS.items() if (column := getattr(self, field)) is not None}

    def replace_columns(self, columns: Mapping[str, Any]) -> "BufferState":
        """Return a copy with `columns`, named as in `get_columns`, replaced."""
        return self._replace(**{_COLUMNS[name]: column for name, column in columns.items()})

    def drop_columns(self) -> "BufferState":
        """Return a copy with only the write positions, and None for each column."""
        return self.replace_columns(dict.fromkeys(_COLUMNS))


@dataclass(frozen=True)
class ReplayBuffer:
    """The layout of a circular replay buffer, and pure functions of its `BufferState`.

    Slot `row * n_envs + env` holds an observation with the action and reward that led to it, so a transition is a slot
    and its successor. Each env has its own write position, because the end of an episode takes two slots: the final
    observation, from which a truncated episode bootstraps, and the next episode's first.

    With frame stacking, a slot holds only the newest frame, and an observation is read from a slot and its
    predecessors. An episode's first stack is written in full, which preserves the env's padding.

    Attributes:
        capacity: The number of slots requested, over all envs.
        n_envs: The number of envs.
        obs_shape: The shape of one stored observation.
        obs_dtype: Its dtype.
        n_steps: The maximum length of a transition's n-step window.
        gamma: The discount factor.
        stack_size: If above 1, the number of frames along the first axis of an observation.
        action_shape: The shape of one action.
        action_dtype: "int32" or "float32".
        mask_size: The length of an action mask, or 0 without masks.
        has_host_frames: Whether the frames are in host memory. The caller then sets `BufferState.obs` to a handle.
        extras_shapes: As in `Actor.extras_shapes`.
    """

    capacity: int
    n_envs: int
    obs_shape: tuple[int, ...]
    obs_dtype: str
    n_steps: int
    gamma: float
    stack_size: int = 1
    action_shape: tuple[int, ...] = ()
    action_dtype: str = "int32"
    mask_size: int = 0
    has_host_frames: bool = False
    extras_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of the observation data in one slot."""
        return self.obs_shape[1:] if self.stack_size > 1 else self.obs_shape

    @property
    def row_count(self) -> int:
        """The number of slots per env.

        Beyond the capacity, it has rows for the frames of the latest transition and of the next reset, and with masks
        one for a TRUNCATED_NO_MASK step. The latest transition therefore stays valid when its episode ends.
        """
        return -(-self.capacity // self.n_envs) + 2 * self.stack_size + bool(self.mask_size)

    @property
    def size(self) -> int:
        """The number of slots over all envs."""
        return self.row_count * self.n_envs

    @property
    def extras_size(self) -> int:
        """The number of float32 extras per slot."""
        return sum(math.prod(shape) for _, shape in self.extras_shapes)

    @property
    def slot_bytes(self) -> int:
        """The memory per slot, in bytes."""
        frame_bytes = math.prod(self.frame_shape) * np.dtype(self.obs_dtype).itemsize
        return frame_bytes + 4 * math.prod(self.action_shape) + 4 + 1 + self.mask_size + 4 * self.extras_size

    def make_zero_actions(self, count: int) -> Array:
        """Return zeros of shape (count, *action_shape)."""
        return jnp.zeros((count, *self.action_shape), self.action_dtype)

    def make_zero_extras(self, count: int) -> Array | None:
        """Return zeros of shape (count, extras_size), or None without extras."""
        return jnp.zeros((count, self.extras_size), jnp.float32) if self.extras_shapes else None

    def join_extras(self, extras: Mapping[str, Array]) -> Array | None:
        """Return an actor's `extras` as one array of shape (n_envs, extras_size), or None if it declares none."""
        parts = [extras[name].reshape(self.n_envs, math.prod(shape)) for name, shape in self.extras_shapes]
        return jnp.concatenate(parts, axis=1, dtype=jnp.float32) if parts else None

    def _split_extras(self, rows: Array) -> dict[str, Array]:
        parts = jnp.split(rows, np.cumsum([math.prod(shape) for _, shape in self.extras_shapes])[:-1], axis=1)
        return {name: part.reshape(-1, *shape) for (name, shape), part in zip(self.extras_shapes, parts, strict=True)}

    def init_state(self) -> BufferState:
        """Return an empty buffer."""
        return BufferState(
            obs=jnp.zeros((0 if self.has_host_frames else self.size, *self.frame_shape), self.obs_dtype),
            action=self.make_zero_actions(self.size),
            reward=jnp.zeros(self.size, jnp.float32),
            step_type=jnp.full(self.size, FIRST, jnp.int8),
            mask=jnp.ones((self.size, self.mask_size), bool) if self.mask_size else None,
            extras=self.make_zero_extras(self.size),
            write_counts=jnp.zeros(self.n_envs, jnp.uint32),
            newest_indices=jnp.arange(self.size - self.n_envs, self.size, dtype=jnp.int32),
            end_index=jnp.int32(0),
        )

    def offset_indices(self, indices: Array, steps: Array | int) -> Array:
        """Return the indices of the same envs' slots `steps` rows later, or earlier if `steps` is negative."""
        return (indices + steps * self.n_envs) % self.size

    def add_step(
        self,
        state: BufferState,
        action: Array,
        timestep: TimeStep,
        encode_frames: Callable[[Array], Array] = lambda frames: frames,
        extras: Array | None = None,
    ) -> BufferState:
        """Append one vector step.

        Args:
            state: The current state.
            action: The actions that led to `timestep`, of shape (n_envs, *action_shape).
            timestep: The envs' output, with the leading shape (2, n_envs).
            encode_frames: Converts the env's frames to their stored form.
            extras: The result of `join_extras` for `action`.

        Returns:
            The new state.
        """
        has_stepped, has_reset = (timestep.step_type != ABSENT).astype(jnp.int32)
        offsets = has_stepped + has_reset * jnp.arange(self.stack_size + 1, dtype=jnp.int32)[:, None]
        indices = self.offset_indices(state.newest_indices, offsets)

        def repeat_per_frame(field: Array) -> Array:
            return jnp.stack([field[0], *[field[1]] * self.stack_size])

        step_type = repeat_per_frame(timestep.step_type)
        write_indices = jnp.where(step_type == ABSENT, self.size, indices)

        def write_column(column: Array, values: Array, write_indices: Array = write_indices) -> Array:
            # Without flat indices, XLA adds two tasks to each write to flatten them.
            rows = values.astype(column.dtype).reshape(write_indices.size, *column.shape[1:])
            return column.at[write_indices.ravel()].set(rows, mode="drop")

        def write_broadcast(column: Array, values: Array) -> Array:
            return write_column(column, jnp.broadcast_to(values, (len(indices), *values.shape)))

        def write_frames(obs: Array, frames: Array, write_indices: Array) -> Array:
            if not self.has_host_frames:
                return write_column(obs, encode_frames(frames), write_indices)
            rows = encode_frames(frames).astype(self.obs_dtype).reshape(write_indices.size, *self.frame_shape)
            return host_frames.write_frames(obs, write_indices.ravel(), rows)

        def write_first_stacks(_: Array, obs: Array) -> Array:
            return write_frames(obs, timestep.obs[1], write_indices[1:].T)

        if self.stack_size == 1:
            obs = write_frames(state.obs, timestep.obs, write_indices)
        else:  # most vector steps start no episode, and skip the write of whole stacks
            obs = write_frames(state.obs, timestep.obs[0, :, -1], write_indices[0])
            obs = jax.lax.fori_loop(0, jnp.max(has_reset), write_first_stacks, obs)
        return BufferState(
            obs=obs,
            action=write_broadcast(state.action, action),
            reward=write_column(state.reward, repeat_per_frame(timestep.reward)),
            step_type=write_column(state.step_type, jnp.where(step_type == TRUNCATED_NO_MASK, FIRST, step_type)),
            mask=None if state.mask is None else write_column(state.mask, repeat_per_frame(timestep.mask)),
            extras=jax.tree.map(write_broadcast, state.extras, extras),
            write_counts=state.write_counts + (has_stepped + has_reset * self.stack_size).astype(jnp.uint32),
            newest_indices=indices[-1],
            end_index=jnp.maximum(state.end_index, jnp.max(jnp.where(step_type == ABSENT, 0, indices + 1))),
        )

    def is_transition_start(self, state: BufferState, indices: Array) -> Array:
        """Return whether a valid transition starts at each of `indices`, which may have any shape.

        This is the only validity rule: the next slot continues the episode, and no frame has been overwritten.
        """
        distance = (indices - state.newest_indices[indices % self.n_envs]) % self.size
        has_successor = state.step_type[self.offset_indices(indices, 1)] != FIRST
        return has_successor & (distance >= self.stack_size * self.n_envs)

    def get_observations(self, state: BufferState, indices: Array) -> Array:
        """Return the observations at `indices`, of shape (batch, *obs_shape), with frame stacks rebuilt."""
        if self.stack_size > 1:
            indices = self.offset_indices(indices[:, None], jnp.arange(1 - self.stack_size, 1, dtype=jnp.int32))
        if self.has_host_frames:
            return host_frames.read_frames(state.obs, indices, self.frame_shape, self.obs_dtype)
        return state.obs[indices]

    def get_masks(self, state: BufferState, indices: Array) -> Array | None:
        """Return the action masks at `indices`, of shape (batch, mask_size), or None without masks."""
        return None if state.mask is None else state.mask[indices]

    def get_transitions(self, state: BufferState, indices: Array, weight: Array) -> Batch:
        """Build n-step transitions. A window ends early at an episode's end, a lost life or the write position.

        Args:
            state: The current state.
            indices: Slot indices, of shape (batch,).
            weight: `Batch.weight`, a scalar or of shape (batch,). It becomes 0 where an index starts no transition.

        Returns:
            The transitions that start at `indices`.
        """
        offsets = jnp.arange(self.n_steps, dtype=jnp.int32)
        window = self.offset_indices(indices[:, None], offsets)
        is_valid = self.is_transition_start(state, window) & ((state.step_type[window] != LIFE_LOST) | (offsets == 0))
        length = jnp.min(jnp.where(is_valid, self.n_steps, offsets), axis=1)
        last_indices = self.offset_indices(indices, length)
        is_terminal = (state.step_type[last_indices] == TERMINAL) | (state.step_type[last_indices] == LIFE_LOST)
        rewards = state.reward[self.offset_indices(window, 1)]
        reward, discount = jax.vmap(functools.partial(n_step_return, gamma=self.gamma))(rewards, length, is_terminal)
        action = state.action[self.offset_indices(indices, 1)]
        obs, next_obs = self.get_observations(state, indices), self.get_observations(state, last_indices)
        masks = self.get_masks(state, indices), self.get_masks(state, last_indices)
        batch = Batch(obs, action, reward, discount, next_obs, jnp.where(length > 0, weight, 0), *masks)
        if state.extras is not None:
            batch = batch._replace(extras=self._split_extras(state.extras[self.offset_indices(indices, 1)]))
        if self.n_steps == 1:
            return batch
        # The compiler removes these reads unless the learner uses them.
        inner_obs = self.get_observations(state, window[:, 1:].ravel()).reshape(len(indices), -1, *self.obs_shape)
        powers = (self.gamma ** np.arange(1, self.n_steps)).astype(np.float32)
        return batch._replace(inner_obs=inner_obs, inner_discount=jnp.where(offsets[1:] < length[:, None], powers, 0))

    def get_sequences(self, state: BufferState, indices: Array, length: int) -> Batch:
        """Build sequences of consecutive one-step transitions.

        Args:
            state: The current state.
            indices: The slot index at which each sequence starts, of shape (batch,).
            length: The number of transitions per sequence.

        Returns:
            A batch whose fields have the leading shape (batch, length). `weight` is 1 up to the end of the episode or
            the env's write position, and 0 afterwards.
        """
        window = self.offset_indices(indices[:, None], jnp.arange(length, dtype=jnp.int32))
        is_valid = jnp.cumprod(self.is_transition_start(state, window), axis=1, dtype=jnp.float32)
        flat = dataclasses.replace(self, n_steps=1).get_transitions(state, window.ravel(), is_valid.ravel())
        return jax.tree.map(lambda field: field.reshape(*window.shape, *field.shape[1:]), flat)
