"""Converts between env actions and learner actions, which are zero-based indices or vectors in [-1, 1]."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.action_layout import ActionLayout
from bellmax.errors import EnvError

_UNBOUNDED = 1e30  # some envs use the maximum float for infinity


@dataclass(frozen=True)
class DiscreteCodec:
    """The codec of a Discrete, MultiDiscrete or MultiBinary action space."""

    ranges: tuple[range, ...]  # one for each dimension
    shape: tuple[int, ...] = ()
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.int64), compare=False)

    @functools.cached_property
    def action_layout(self) -> ActionLayout:
        return ActionLayout(tuple(map(len, self.ranges)))

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.array([values.start for values in self.ranges])

    @functools.cached_property
    def _combinations(self) -> np.ndarray:
        return self._to_actions(self.action_layout.list_combinations())

    def _to_actions(self, indices: Any, xp: Any = np) -> Any:
        """Convert zero-based `indices` of shape (..., len(ranges)) to env actions of shape (..., *shape)."""
        return (indices + self._starts).astype(_get_dtype(self.dtype, xp)).reshape(indices.shape[:-1] + self.shape)

    def to_env(self, indices: Any, xp: Any = np) -> Any:
        """Convert learner `indices` to env actions. `xp` is numpy, or jax.numpy when tracing."""
        if not self.shape:
            actions = indices + np.int64(self.ranges[0].start)
            return actions if actions.dtype == self.dtype else actions.astype(_get_dtype(self.dtype, xp))
        is_branched = self.action_layout.is_branched
        return self._to_actions(indices, xp) if is_branched else xp.take(self._combinations, indices, axis=0)

    def from_env(self, actions: Any) -> np.ndarray:
        """Convert a batch of env `actions` to learner indices, or raise EnvError if one is outside the space."""
        try:
            indices = np.asarray(actions, float).reshape(-1, len(self.ranges)) - self._starts
        except (TypeError, ValueError) as error:
            raise EnvError(f"Cannot convert the actions to shape (-1, {len(self.ranges)}): {error}") from error
        is_valid = ((indices >= 0) & (indices < self.action_layout.sizes) & (indices % 1 == 0)).all(axis=1)
        if not is_valid.all():
            raise EnvError(f"The action in row {is_valid.argmin()} is not in the action space.")
        indices, layout = indices.astype(np.int32), self.action_layout
        return indices if layout.is_branched else np.ravel_multi_index(tuple(indices.T), layout.sizes)

    def to_step_actions(self, indices: np.ndarray) -> Any:
        """Like `to_env`, but return scalar actions as Python ints, which envs process faster."""
        if self.shape:
            return self.to_env(indices)
        return (self.to_env(indices) if self.ranges[0].start else indices).tolist()


@dataclass(frozen=True)
class BoxCodec:
    """The codec of a bounded Box action space. `low` and `high` are flattened."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, ...]:
        low, high = np.array(self.low, float), np.array(self.high, float)
        return low, high, (low + high) / 2, (high - low) / 2

    def to_env(self, normalized: Any, xp: Any = np) -> Any:
        """Scale `normalized`, of shape (..., len(low)), from [-1, 1] to the bounds. `xp` is numpy or jax.numpy."""
        low, high, center, radius = self._bounds
        action = xp.minimum(xp.maximum(center + radius * normalized, low), high)  # rounding may exceed the bounds
        if self.dtype.kind != "f":
            action = xp.rint(action)
        return action.astype(_get_dtype(self.dtype, xp)).reshape(normalized.shape[:-1] + self.shape)

    to_step_actions = to_env

    def from_env(self, action: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        """Scale `action` to [-1, 1], with shape (*batch_shape, len(low)). A single action is broadcast."""
        _, _, center, radius = self._bounds
        try:
            array = np.asarray(action, float)
        except (TypeError, ValueError) as error:
            raise EnvError(f"Cannot convert the action to a float array: {error}") from error
        if array.shape not in (self.shape, batch_shape + self.shape) or not np.isfinite(array).all():
            raise EnvError(f"Expected finite actions of shape {batch_shape + self.shape}, but got {action!r}.")
        flat = np.broadcast_to(array, batch_shape + self.shape).reshape(*batch_shape, len(center))
        return ((flat - center) / np.where(radius > 0, radius, 1)).astype(np.float32)


def _get_dtype(dtype: np.dtype, xp: Any) -> Any:
    """Return `dtype`, or its 32-bit equivalent if `xp` is jax.numpy without 64-bit mode."""
    return dtype if xp is np else xp.asarray(np.zeros((), dtype)).dtype


def get_ranges(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[range, ...]:
    """Return the range of valid values for each flattened dimension of `space`."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    pairs = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
    return tuple(range(start, start + size) for start, size in pairs)


def make_action_codec(space: spaces.Space) -> DiscreteCodec | BoxCodec:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return DiscreteCodec(get_ranges(space), space.shape or (), np.dtype(space.dtype))
    if isinstance(space, spaces.MultiBinary):
        return DiscreteCodec((range(2),) * math.prod(space.shape), space.shape, np.dtype(space.dtype))
    if not isinstance(space, spaces.Box):
        raise EnvError(f"Actions must be a Discrete, MultiDiscrete, MultiBinary or Box space, but the env has {space}.")
    if not (np.abs([space.low, space.high], dtype=float) < _UNBOUNDED).all():
        raise EnvError(
            f"Continuous actions need finite bounds, but the env has {space}. Set them with "
            "gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high, shape))."
        )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    return BoxCodec(low, high, space.shape, np.dtype(space.dtype))


def make_discrete_codec(space: spaces.Space) -> DiscreteCodec:
    if isinstance(space, spaces.Box):
        raise EnvError(f"This agent needs discrete actions, but the env has {space}. Use DDPG, TD3 or SAC for a Box.")
    codec = make_action_codec(space)
    assert isinstance(codec, DiscreteCodec)
    return codec


def make_box_codec(space: spaces.Space) -> BoxCodec:
    codec = make_action_codec(space)
    if not isinstance(codec, BoxCodec):
        raise EnvError(f"DDPG, TD3 and SAC need a Box action space, but the env has {space}. Use DQN or Rainbow.")
    return codec
