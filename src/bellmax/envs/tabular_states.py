"""Converts packed observations to the states of a tabular agent: table row indices, or feature vectors."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from bellmax.envs.observations import list_views, unpack_observation
from bellmax.envs.spaces import list_leaves, make_encoding
from bellmax.errors import EnvError
from bellmax.networks.composite import get_by_path

MAX_TABLE_SIZE = 20_000_000
_HINT = "Use policy='LinearPolicy', DQN, or gymnasium.wrappers.DiscretizeObservation."


class StateIndexer:
    """Maps the observations of a finite `space` to indices in [0, size), in row-major order."""

    def __init__(self, space: spaces.Space, n_actions: int) -> None:
        self.encoding = encoding = make_encoding(space)
        leaves = [leaf for leaf, _ in list_views(encoding, np.zeros(encoding.shape, encoding.dtype))]
        ranges = [r for leaf in leaves for r in leaf.encoding.ranges or _get_box_ranges(get_by_path(space, leaf.path))]
        sizes = [values.stop - values.start for values in ranges]
        self.size = math.prod(sizes)
        if self.size * n_actions > MAX_TABLE_SIZE:
            raise EnvError(f"A table for {space} would exceed {MAX_TABLE_SIZE:,} values. {_HINT}")
        self._starts, self._sizes = np.array([values.start for values in ranges]), np.array(sizes)
        self._strides = self.size // np.cumprod(sizes)

    def to_states(self, rows: np.ndarray) -> list[Any]:
        """Validate `rows`, of shape (batch, *encoding.shape), and return their indices as Python ints."""
        entries = rows.reshape(len(rows), len(self._sizes)) - self._starts
        if not ((entries >= 0) & (entries < self._sizes) & (entries % 1 == 0)).all():
            raise EnvError("An observation is not an integer within the bounds of its space.")
        return self.compute_indices(rows).tolist()

    def compute_indices(self, rows: Any) -> Any:
        """Return the indices of `rows`, a NumPy or JAX array, without validation."""
        return (rows.reshape(len(rows), len(self._sizes)).astype(int) - self._starts) @ self._strides


def _get_box_ranges(space: Any) -> list[range]:
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    if space.dtype.kind == "f":
        raise EnvError(f"A table needs integer observations, but the env has {space}. {_HINT}")
    return [range(int(low), int(high) + 1) for low, high in zip(space.low.flat, space.high.flat, strict=True)]


class FeatureEncoder:
    """Encodes categories as one-hot vectors and numbers unchanged. A bias feature of 1 follows any numbers."""

    def __init__(self, space: spaces.Space, n_actions: int) -> None:
        self._space, self.encoding = space, make_encoding(space)
        self._bias = [] if all(leaf.encoding.ranges for leaf in list_leaves(space)) else [1.0]
        self.size = spaces.flatdim(space) + len(self._bias)

    def to_states(self, rows: np.ndarray) -> list[Any]:
        """Return a feature vector of shape (size,) for each of `rows`, of shape (batch, *encoding.shape)."""
        flattened = (spaces.flatten(self._space, unpack_observation(self._space, self.encoding, row)) for row in rows)
        return [np.concatenate([np.asarray(flat), self._bias], dtype=float) for flat in flattened]

    def compute_features(self, parts: Mapping[Any, Array]) -> Array:
        """Return features of shape (batch, size) in JAX. `parts` maps each leaf's path to its batch of values."""
        features = [leaf.encoding.to_features(parts[leaf.path]) for leaf in list_leaves(self._space)]
        count = len(features[0])
        return jnp.hstack([*(part.reshape(count, -1) for part in features), jnp.ones((count, len(self._bias)))])
