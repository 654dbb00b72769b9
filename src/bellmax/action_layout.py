"""The layout of action values and masks for Discrete and multidimensional discrete action spaces."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_COMBINATIONS = 256  # determines the output layer's shape in saved models


@dataclass(frozen=True)
class ActionLayout:
    """Maps discrete actions to network outputs. The methods accept NumPy or JAX arrays.

    Up to 256 joint actions have one value each. Larger spaces use action branching, with one value for each choice
    in each dimension (Tavakoli et al. 2018). An env's mask has shape (..., sum(sizes)): the concatenated masks of
    the dimensions.

    Attributes:
        sizes: The number of choices in each dimension.
    """

    sizes: tuple[int, ...]

    @property
    def is_branched(self) -> bool:
        """Whether action branching is used."""
        return len(self.sizes) > 1 and math.prod(self.sizes) > _MAX_COMBINATIONS

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one state's action values. An action indexes the last axis."""
        return (len(self.sizes), max(self.sizes)) if self.is_branched else (math.prod(self.sizes),)

    @property
    def mask_size(self) -> int:
        return sum(self.sizes)

    def list_combinations(self) -> np.ndarray:
        """Return every joint action, with shape (prod(sizes), len(sizes))."""
        return np.indices(self.sizes).reshape(len(self.sizes), -1).T

    def get_legal_mask(self, mask: Any | None) -> Any | None:
        """Convert an env's `mask` to shape (..., *self.shape). Return None if no value needs masking."""
        if self.is_branched:
            return self._split_by_dimension(mask) if mask is not None or len(set(self.sizes)) > 1 else None
        if mask is None or len(self.sizes) == 1:
            return mask
        return mask[..., self._get_offsets() + self.list_combinations()].all(axis=-1)

    def has_legal_action(self, mask: Any) -> Any:
        """Return whether `mask` has a legal choice in every dimension, with shape `mask.shape[:-1]`."""
        return mask.any(axis=-1) if len(self.sizes) == 1 else self._split_by_dimension(mask).any(axis=-1).all(axis=-1)

    def _get_offsets(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def _split_by_dimension(self, mask: Any | None) -> Any:
        """Return `mask` with shape (..., len(sizes), max(sizes)), padded with False."""
        choices = np.arange(max(self.sizes))
        exists = choices < np.array(self.sizes)[:, None]
        return exists if mask is None else mask[..., self._get_offsets()[:, None] + choices * exists] & exists
