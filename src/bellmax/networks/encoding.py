"""Encodings: the conversions from an env's observations to their stored form, and from that to network inputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.normalization import Moments

_MOMENT_SAMPLE_SIZE = 8  # approximate number of images per batch that update the moments


@dataclass(frozen=True)
class Encoding:
    """The encoding of a Box observation, and the base class of the others.

    `encode_for_storage` converts an observation to the form that the replay buffer holds, and `to_network_inputs`
    converts a batch of those to the input of a network.

    Attributes:
        shape: The shape of one observation, as the env adapter returns it.
        dtype: The name of its NumPy dtype.
    """

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        """The number of elements of one observation."""
        return math.prod(self.shape)

    @property
    def ranges(self) -> tuple[range, ...]:
        """The valid values of each element of a categorical observation. Empty for other observations."""
        return ()

    @functools.cached_property
    def limits(self) -> np.ndarray:
        """The starts and stops of `ranges`, shape (2, *shape)."""
        return np.array([(values.start, values.stop) for values in self.ranges], np.int32).T.reshape(2, *self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of one stored observation."""
        return self.shape

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one observation's network input."""
        return self.shape

    def is_valid(self, obs: Array) -> Array:
        """Check that observations are finite, or within `ranges` if categorical.

        Args:
            obs: Observations, shape (..., *shape).

        Returns:
            One boolean per observation, shape (...).
        """
        valid = (obs >= self.limits[0]) & (obs < self.limits[1]) if self.ranges else jnp.isfinite(obs)
        return jnp.all(valid, axis=tuple(range(obs.ndim - len(self.shape), obs.ndim)))

    def join_leaves(self, parts: Mapping[Any, Array]) -> Array:
        """Assemble a batch of observations from the leaves of the observation space.

        Args:
            parts: A batch for each leaf, keyed by its path. The only path of a non-composite space is `()`.

        Returns:
            The observations, shape (batch, *shape).
        """
        return parts[()]

    def encode_for_storage(self, obs: Array) -> Array:
        """Convert observations to the form that the replay buffer holds.

        Args:
            obs: Observations, shape (..., *shape).

        Returns:
            The stored observations, shape (..., *stored_shape), of the same dtype.
        """
        return obs

    def decode_from_storage(self, stored: np.ndarray) -> np.ndarray:
        """Invert `encode_for_storage` on the host.

        Args:
            stored: Stored observations, shape (batch, *stored_shape).

        Returns:
            The observations, shape (batch, *shape).
        """
        return stored

    def to_features(self, stored: Array) -> Array:
        """Convert stored observations to unnormalized features.

        Args:
            stored: Stored observations, shape (batch, *stored_shape).

        Returns:
            The float32 features, shape (batch, *feature_shape).
        """
        return stored.astype(jnp.float32)

    def init_moments(self) -> Any:
        """Return the initial normalization statistics, or None if this encoding is never normalized."""
        return Moments(jnp.zeros(self.feature_shape, jnp.float32), jnp.ones(self.feature_shape, jnp.float32))

    def update_moments(self, moments: Any, stored: Array, batch_count: Array, weights: Array | None = None) -> Any:
        """Update the normalization statistics from a batch.

        Args:
            moments: The current statistics, or None if normalization is disabled.
            stored: Stored observations, shape (batch, *stored_shape).
            batch_count: The scalar number of earlier updates.
            weights: 0 for each observation to ignore and 1 for the others, shape (batch,). None includes all.

        Returns:
            The new statistics, or None if `moments` is None.
        """
        return moments and moments.update_from_batch(self.to_features(stored), batch_count, weights)

    def get_vector_moments(self, moments: Any) -> Moments | None:
        """Return the part of `moments` that standardizes the first features of a dense layer's input, if any."""
        return moments

    def to_network_inputs(self, moments: Any, stored: Array) -> Any:
        """Convert stored observations to the input of a network.

        Args:
            moments: The normalization statistics, or None to skip normalization.
            stored: Stored observations, shape (batch, *stored_shape).

        Returns:
            The float32 inputs, shape (batch, *feature_shape). For a composite space with images or a custom torso, a
            pytree of such arrays.
        """
        return moments.normalize_features(self.to_features(stored)) if moments else self.to_features(stored)

    def make_example_inputs(self) -> Any:
        """Return the network input for one all-zero observation, for initializing parameters."""
        return self.to_network_inputs(None, jnp.zeros((1, *self.stored_shape), self.dtype))


@dataclass(frozen=True)
class CategoryEncoding(Encoding):
    """Encodes each element of a discrete observation as a one-hot vector. `categories` has one range per element."""

    categories: tuple[range, ...]

    @property
    def ranges(self) -> tuple[range, ...]:
        return self.categories

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.ranges)),)

    def to_features(self, stored: Array) -> Array:
        entries = stored.reshape(len(stored), -1)
        if self.size > 1:
            entries = entries[:, np.repeat(np.arange(self.size), [len(values) for values in self.ranges])]
        categories = np.concatenate([np.arange(span.start, span.stop, dtype=self.dtype) for span in self.ranges])
        return (entries == categories).astype(jnp.float32)

    def init_moments(self) -> None:
        return None


@dataclass(frozen=True)
class PixelEncoding(Encoding):
    """Scales bytes to [0, 1] and keeps their shape, for images that no built-in torso processes."""

    def to_features(self, stored: Array) -> Array:
        return super().to_features(stored) / 255


@dataclass(frozen=True)
class ImageEncoding(Encoding):
    """The encoding of images. Every axis other than height and width counts as channels.

    Attributes:
        height_axis: The index of the height axis. The width axis follows it.
        downsample: The size of the average pooling applied before storage.
        patch: The block size of the space-to-depth transform. Applying it before storage is cheaper than per batch.
        scale: The factor applied to pixel values.
    """

    height_axis: int = 0
    downsample: int = 1
    patch: int = 1
    scale: float = 1.0

    def _get_dimensions(self) -> tuple[tuple[int, ...], int, int, int]:
        """Return the shape before the height axis, and the height, width and depth after pooling and space-to-depth."""
        axis = self.height_axis
        height, width = (side // self.downsample // self.patch for side in self.shape[axis : axis + 2])
        return self.shape[:axis], height, width, self.patch**2 * math.prod(self.shape[axis + 2 :])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        leading_shape, height, width, depth = self._get_dimensions()
        return *leading_shape, height * width * depth

    @property
    def feature_shape(self) -> tuple[int, ...]:
        leading_shape, height, width, depth = self._get_dimensions()
        return height, width, depth * math.prod(leading_shape)

    def encode_for_storage(self, obs: Array) -> Array:
        """Pool, apply space-to-depth and flatten each frame. `obs` may also be single frames of a stack."""
        _, height, width, _ = self._get_dimensions()
        side, patch, channel_shape = self.downsample, self.patch, self.shape[self.height_axis + 2 :]
        images = obs.reshape(-1, *self.shape[self.height_axis :])[:, : height * patch * side, : width * patch * side]
        if side > 1:
            blocks = images.reshape(-1, height * patch, side, width * patch, side, *channel_shape).astype(jnp.float32)
            mean = sum(blocks[:, :, row, :, column] for row in range(side) for column in range(side)) / side**2
            images = jnp.asarray(mean + 0.5 if self.dtype == "uint8" else mean).astype(self.dtype)
        patches = images.reshape(len(images), height, patch, width, -1).swapaxes(2, 3)
        return patches.reshape(*obs.shape[: -2 - len(channel_shape)], -1)

    def decode_from_storage(self, stored: np.ndarray) -> np.ndarray:
        """Pooled pixels are repeated, and the nearest stored pixel replaces each one that was cropped."""
        _, height, width, depth = self._get_dimensions()
        patch, axis = self.patch, self.height_axis
        patches = stored.reshape(-1, height, width, patch, depth // patch).swapaxes(2, 3)
        images = patches.reshape(len(patches), height * patch, width * patch, -1)
        for image_axis, side in enumerate(self.shape[axis : axis + 2], start=1):
            images = images.take(np.arange(side) // self.downsample, image_axis, mode="clip")
        return images.reshape(len(stored), *self.shape)

    def to_features(self, stored: Array) -> Array:
        planes = stored.reshape(len(stored), -1, stored.shape[-1])
        return planes.swapaxes(1, 2).reshape(len(stored), *self.feature_shape).astype(jnp.float32) * self.scale

    def update_moments(self, moments: Any, stored: Array, batch_count: Array, weights: Array | None = None) -> Any:
        rows = slice(None, None, max(1, len(stored) // _MOMENT_SAMPLE_SIZE))
        return super().update_moments(moments, stored[rows], batch_count, None if weights is None else weights[rows])

    def get_vector_moments(self, moments: Any) -> None:
        return None

    def to_network_inputs(self, moments: Any, stored: Array) -> Array:
        return moments.normalize_pixels(self.to_features(stored)) if moments else self.to_features(stored)
