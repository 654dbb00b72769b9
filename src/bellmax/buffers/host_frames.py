"""Keeps a replay buffer's frames in host memory, when they do not fit on the device.

`BufferState.obs` then holds a handle: the id of a NumPy array, and a write count. Each write returns a new handle and
each read takes one, and this data dependency orders them inside a compiled program.
"""

import itertools
import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

_arrays: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_array_ids = itertools.count()


def create_handle(frames: np.ndarray) -> Any:
    """Return a handle that is valid for as long as the caller keeps a reference to `frames`."""
    array_id = next(_array_ids)
    _arrays[array_id] = frames
    return np.array([array_id, 0], np.int32)


def get_frames(handle: Any) -> np.ndarray:
    return _arrays[int(np.asarray(handle)[0])]


def write_on_host(handle: Any, indices: Any, rows: Any) -> np.ndarray:
    """Write `rows` at `indices`, dropping those out of range, and return the next handle."""
    frames, indices = get_frames(handle), np.asarray(indices)
    is_in_range = indices < len(frames)
    frames[indices[is_in_range]] = np.asarray(rows)[is_in_range]
    return np.asarray(handle) + np.array([0, 1], np.int32)


def write_frames(handle: Array, indices: Array, rows: Array) -> Array:
    return jax.pure_callback(write_on_host, jax.ShapeDtypeStruct(handle.shape, handle.dtype), handle, indices, rows)


def read_frames(handle: Array, indices: Array, frame_shape: tuple[int, ...], dtype: str) -> Array:
    spec = jax.ShapeDtypeStruct((*indices.shape, *frame_shape), dtype)
    return jax.pure_callback(lambda handle, indices: get_frames(handle)[np.asarray(indices)], spec, handle, indices)
