"""The encoding of Dict and Tuple observations as one flat array, which loops and buffers handle like a Box."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.networks.encoding import CategoryEncoding, Encoding

_ALIGNMENT = 4


def get_by_path(tree: Any, path: tuple[Any, ...]) -> Any:
    """Index `tree`, an observation or a space, by each key of `path` in turn."""
    return functools.reduce(operator.getitem, path, tree)


class Leaf(NamedTuple):
    path: tuple[str | int, ...]
    encoding: Encoding


@dataclass(frozen=True)
class CompositeEncoding(Encoding):
    """Concatenates `numbers` and `categories` as float32. With `images`, the array is those bytes, then the pixels.

    If `nested` is set, the network input has the structure of the observation space. Otherwise it is one vector, or
    with images the pair (vectors, images).
    """

    numbers: tuple[Leaf, ...]
    categories: tuple[Leaf, ...]
    images: tuple[Leaf, ...]
    nested: bool = False

    @staticmethod
    def from_leaves(
        numbers: tuple[Leaf, ...], categories: tuple[Leaf, ...], images: tuple[Leaf, ...]
    ) -> "CompositeEncoding":
        floats, pixels = (sum(leaf.encoding.size for leaf in part) for part in (numbers + categories, images))
        size = 4 * floats + pixels + -pixels % _ALIGNMENT if images else floats
        return CompositeEncoding((size,), "uint8" if images else "float32", numbers, categories, images)

    def with_images(self, encodings: list[Encoding]) -> "CompositeEncoding":
        images = tuple(Leaf(leaf.path, encoding) for leaf, encoding in zip(self.images, encodings, strict=True))
        return dataclasses.replace(self, images=images)

    def as_float32(self) -> "CompositeEncoding":
        """Return this encoding with float32 pixels, for runtimes that cannot bitcast bytes to floats."""
        size = self._float_count + sum(leaf.encoding.size for leaf in self.images)
        return dataclasses.replace(self, shape=(size,), dtype="float32")

    def join_leaves(self, parts: Mapping[Any, Array]) -> Array:
        assert self.dtype == "float32"
        ordered = (parts[leaf.path] for leaf in self._float_leaves + self.images)
        return jnp.concatenate([part.reshape(len(part), -1).astype(jnp.float32) for part in ordered], axis=1)

    @property
    def _float_leaves(self) -> tuple[Leaf, ...]:
        return self.numbers + self.categories

    @property
    def _float_count(self) -> int:
        return sum(leaf.encoding.size for leaf in self._float_leaves)

    @property
    def _float_width(self) -> int:
        return self._float_count * (4 if self.dtype == "uint8" else 1)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self._float_width + sum(math.prod(leaf.encoding.stored_shape) for leaf in self.images),)

    def get_leaf_views(self, obs: Any) -> list[tuple[Leaf, Any]]:
        """Return each leaf with its writable view of `obs`, a NumPy array of shape (..., *shape)."""
        floats, pixels = obs[..., : self._float_width].view("float32"), obs[..., self._float_width :]
        return [*_slice_leaves(floats, self._float_leaves, "shape"), *_slice_leaves(pixels, self.images, "shape")]

    def encode_for_storage(self, obs: Array) -> Array:
        images = _slice_leaves(obs[..., self._float_width :], self.images, "shape")
        pixels = [leaf.encoding.encode_for_storage(image).reshape(*obs.shape[:-1], -1) for leaf, image in images]
        return jnp.concatenate([obs[..., : self._float_width], *pixels], axis=-1)

    def decode_from_storage(self, stored: np.ndarray) -> np.ndarray:
        obs, width = np.zeros((len(stored), *self.shape), self.dtype), self._float_width
        obs[:, :width] = stored[:, :width]
        views = _slice_leaves(obs[:, width:], self.images, "shape")
        images = _slice_leaves(stored[:, width:], self.images, "stored_shape")
        for (leaf, view), (_, image) in zip(views, images, strict=True):
            view[...] = leaf.encoding.decode_from_storage(image)
        return obs

    def _get_float_sections(self) -> dict[str, Encoding]:
        """Return a Box encoding for all `numbers` and a MultiDiscrete encoding for all `categories`, if nonempty."""
        ranges = tuple(values for leaf in self.categories for values in leaf.encoding.ranges)
        numbers = Encoding((self._float_count - len(ranges),), "float32")
        sections = {"numbers": numbers, "categories": CategoryEncoding((len(ranges),), "float32", ranges)}
        return {name: section for name, section in sections.items() if section.size}

    def _split_floats(self, obs: Array) -> Iterator[tuple[str, Encoding, Array]]:
        floats = obs[..., : self._float_width]
        if self.dtype == "uint8" and self._float_count:
            floats = jax.lax.bitcast_convert_type(floats.reshape(*obs.shape[:-1], -1, 4), jnp.float32)
        for name, section in self._get_float_sections().items():
            yield name, section, floats[..., : section.size]
            floats = floats[..., section.size :]

    def _split_sections(self, stored: Array) -> Iterator[tuple[str, Encoding, Array]]:
        yield from self._split_floats(stored)
        images = _slice_leaves(stored[:, self._float_width :], self.images, "stored_shape")
        for index, (leaf, image) in enumerate(images):
            yield f"image_{index}", leaf.encoding, image

    def get_leaves(self, stored: Array, key: str) -> list[Array]:
        """Return the leaves under the top-level `key` of a batch of stored observations, ordered by path."""
        floats = jnp.concatenate([part for _, _, part in self._split_floats(stored)], axis=-1)
        leaves = [pair for pair in _slice_leaves(floats, self._float_leaves, "shape") if pair[0].path[0] == key]
        return [part for _, part in sorted(leaves, key=lambda pair: pair[0].path)]

    def is_valid(self, obs: Array) -> Array:
        valid = jnp.ones(obs.shape[:-1], bool)
        for _, section, part in self._split_floats(obs):
            valid &= section.is_valid(part)
        return valid

    def init_moments(self) -> Any:
        images = {f"image_{index}": leaf.encoding for index, leaf in enumerate(self.images)}
        return {name: section.init_moments() for name, section in (self._get_float_sections() | images).items()}

    def update_moments(self, moments: Any, stored: Array, batch_count: Array, weights: Array | None = None) -> Any:
        sections, arguments = self._split_sections(stored), (batch_count, weights)
        return moments and {key: section.update_moments(moments[key], x, *arguments) for key, section, x in sections}

    def get_vector_moments(self, moments: Any) -> Any:
        return moments.get("numbers") if moments else None

    def to_network_inputs(self, moments: Any, stored: Array) -> Any:
        sections = self._split_sections(stored)
        parts = {name: section.to_network_inputs(moments and moments[name], x) for name, section, x in sections}
        if self.nested:
            return self._as_tree(parts)
        vectors = [parts.pop(name) for name in self._get_float_sections()]
        if not self.images:
            return jnp.concatenate(vectors, axis=1)
        return vectors, list(parts.values())

    def _as_tree(self, parts: dict[str, Array]) -> dict[str | int, Any]:
        leaves = [(leaf, parts[f"image_{index}"]) for index, leaf in enumerate(self.images)]
        for name in self._get_float_sections():
            leaves += _slice_leaves(parts[name], getattr(self, name), "feature_shape")
        tree: dict[str | int, Any] = {}
        for leaf, features in leaves:
            node = tree
            for key in leaf.path[:-1]:
                node = node.setdefault(key, {})
            node[leaf.path[-1]] = features
        return tree


def _slice_leaves(flat: Any, leaves: tuple[Leaf, ...], shape_attribute: str) -> Iterator[tuple[Leaf, Any]]:
    start = 0
    for leaf in leaves:
        shape = getattr(leaf.encoding, shape_attribute)
        stop = start + math.prod(shape)
        yield leaf, flat[..., start:stop].reshape(flat.shape[:-1] + shape)
        start = stop
