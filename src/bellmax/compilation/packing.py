"""Concatenates a pytree's small arrays into one vector per dtype.

Each argument of a compiled program and each loop carry has a fixed cost, which exceeds the arithmetic of a small
network. Large arrays stay separate, so that they can be updated in place.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_PACKED_TYPES = ("float32", "int32", "uint32")


@dataclass(frozen=True)
class Packing:
    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str] | None, ...]  # (shape, dtype) of a packed leaf, else None

    @staticmethod
    def from_tree(tree: Any, max_elements: int = 16_384) -> "Packing":
        def get_layout(leaf: Any) -> tuple[tuple[int, ...], str] | None:
            is_small = leaf.size <= max_elements and leaf.dtype.name in _PACKED_TYPES
            return (leaf.shape, leaf.dtype.name) if is_small else None

        leaves, structure = jax.tree.flatten(tree)
        return Packing(structure, tuple(map(get_layout, leaves)))

    def pack_tree(self, tree: Any, xp: Any = np) -> tuple[dict[str, Any], list[Any]]:
        """Return a vector per dtype, and the list of unpacked arrays. `xp` is numpy, or jax.numpy under tracing."""
        small: dict[str, list[Any]] = {}
        large = []
        for leaf, layout in zip(jax.tree.leaves(tree), self.leaves, strict=True):
            if layout is None:
                large.append(leaf)
            else:
                small.setdefault(layout[1], []).append(xp.asarray(leaf, layout[1]).ravel())
        return {dtype: xp.concatenate(parts) for dtype, parts in small.items()}, large

    def unpack_tree(self, packed: tuple[dict[str, Any], list[Any]], xp: Any = np) -> Any:
        """Invert `pack_tree`. The small leaves do not share memory with `packed`."""
        vectors = {dtype: xp.array(vector) for dtype, vector in packed[0].items()}
        offsets = dict.fromkeys(vectors, 0)
        large = iter(packed[1])
        leaves = []
        for layout in self.leaves:
            if layout is None:
                leaves.append(next(large))
                continue
            shape, dtype = layout
            start = offsets[dtype]
            offsets[dtype] += math.prod(shape)
            leaves.append(vectors[dtype][start : offsets[dtype]].reshape(shape))
        return jax.tree.unflatten(self.structure, leaves)
