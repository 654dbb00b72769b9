"""Validates observations, and converts them between an env's structure and an encoding's packed array."""

from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.envs.spaces import list_subspaces
from bellmax.errors import EnvError
from bellmax.networks.composite import CompositeEncoding, Leaf, get_by_path
from bellmax.networks.encoding import Encoding


class InvalidObservationError(ValueError):
    """Its message is a noun phrase, which the caller inserts after "returned" or "Got"."""


def list_views(encoding: Encoding, array: np.ndarray) -> list[tuple[Leaf, np.ndarray]]:
    """Return each leaf of `encoding` with its writable view of the packed `array`."""
    return encoding.get_leaf_views(array) if isinstance(encoding, CompositeEncoding) else [(Leaf((), encoding), array)]


def write_observation(leaf_views: list[tuple[Leaf, np.ndarray]], position: tuple[int, ...], obs: Any) -> None:
    """Write `obs` to `view[position]` for each leaf. The compiled loop checks the values, at no extra cost."""
    for leaf, view in leaf_views:
        path, encoding = leaf
        try:
            value = obs
            for key in path:  # `get_by_path`, inlined to save a call per step
                value = value[key]
            if encoding.dtype == "uint8":
                value = _to_uint8(value)
            # NumPy would silently broadcast a scalar to the observation's shape.
            if getattr(value, "shape", () if type(value) is int else None) != encoding.shape:
                value = _check_and_reshape(np.asarray(value, view.dtype), leaf)
            view[position] = value
        except InvalidObservationError:
            raise
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            raise _make_leaf_error(leaf, error) from error


def check_values(leaf: Leaf, values: np.ndarray) -> None:
    """Raise InvalidObservationError if `values` contains an out-of-range category or a non-finite number."""
    if leaf.encoding.ranges:
        starts, stops = leaf.encoding.limits
        is_invalid = ~((values >= starts) & (values < stops))
        if is_invalid.any():
            valid = leaf.encoding.ranges[is_invalid.argmax() % leaf.encoding.size]
            value, name = values.flat[is_invalid.argmax()], _format_path(leaf)
            raise InvalidObservationError(f"{value:g} as {name}, which must be from {valid[0]} to {valid[-1]}")
    elif values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InvalidObservationError(f"a NaN or infinite {_format_path(leaf)} (as float32)")


def pack_observation(encoding: Encoding, obs: Any) -> np.ndarray:
    """Validate `obs`, one observation or a batch, and return it with shape ([batch,] *encoding.shape)."""
    try:
        if not isinstance(encoding, CompositeEncoding):
            return _convert_leaf(Leaf((), encoding), obs)
        leaves = *encoding.numbers, *encoding.categories, *encoding.images
        parts = [_convert_leaf(leaf, obs) for leaf in leaves]
        batch_shapes = {x.shape[: x.ndim - len(leaf.encoding.shape)] for leaf, x in zip(leaves, parts, strict=True)}
        if len(batch_shapes) > 1:
            raise InvalidObservationError(f"observation leaves with different batch shapes, {sorted(batch_shapes)}")
    except InvalidObservationError as error:
        is_reset = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
        hint = " env.reset() returns (obs, info): pass only obs." if is_reset else ""
        raise EnvError(f"Got {error}.{hint}") from error
    array = np.zeros(batch_shapes.pop() + encoding.shape, encoding.dtype)
    for (_, view), part in zip(encoding.get_leaf_views(array), parts, strict=True):
        view[...] = part
    return array


def unpack_observation(space: spaces.Space, encoding: Encoding, array: np.ndarray) -> Any:
    """Return a copy of the packed `array`, one observation or a batch, in the structure of `space`."""
    if not isinstance(encoding, CompositeEncoding):
        return array.copy()
    leaf_values = {leaf.path: view.astype(leaf.encoding.dtype) for leaf, view in encoding.get_leaf_views(array)}

    def build_structure(space: spaces.Space, path: tuple[Any, ...]) -> Any:
        if path in leaf_values:
            return leaf_values[path]
        parts = {key: build_structure(part, (*path, key)) for key, part in list_subspaces(space) or ()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())

    return build_structure(space, ())


def _convert_leaf(leaf: Leaf, obs: Any) -> np.ndarray:
    encoding = leaf.encoding
    try:
        value = get_by_path(obs, leaf.path)
        array = _to_uint8(value) if encoding.dtype == "uint8" else np.asarray(value, encoding.dtype)
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise _make_leaf_error(leaf, error) from error
    if array.shape[1:] != encoding.shape:
        array = _check_and_reshape(array, leaf)
    check_values(leaf, array)
    return array


def _to_uint8(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype not in (np.uint8, bool) and not ((array >= 0) & (array < 256)).all():
        raise ValueError("its values must be from 0 to 255")
    return array.astype(np.uint8, copy=False)


def _check_and_reshape(value: np.ndarray, leaf: Leaf) -> np.ndarray:
    shape = leaf.encoding.shape
    if value.shape != shape and not value.size == leaf.encoding.size == 1:
        raise InvalidObservationError(f"an {_format_path(leaf)} of shape {value.shape} instead of {shape}")
    return value.reshape(shape)


def _make_leaf_error(leaf: Leaf, error: Exception) -> InvalidObservationError:
    cause = "it is missing" if isinstance(error, KeyError) else error
    return InvalidObservationError(f"an invalid {_format_path(leaf)} ({cause})")


def _format_path(leaf: Leaf) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in leaf.path)
