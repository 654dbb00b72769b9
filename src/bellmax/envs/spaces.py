"""Maps observation spaces to encodings, and infers the layout of images."""

from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.envs.actions import get_ranges, make_action_codec
from bellmax.errors import EnvError
from bellmax.networks.composite import CompositeEncoding, Leaf
from bellmax.networks.encoding import CategoryEncoding, Encoding

_MAX_CATEGORY = 2**24  # float32 represents every integer up to this exactly
_MIN_IMAGE_SIDE = 3


def make_encoding(space: spaces.Space) -> Encoding:
    """Return the encoding of the observation `space`, or raise EnvError if it is not supported."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return _make_leaf_encoding(space)
    leaves = sorted(list_leaves(space), key=lambda leaf: repr(leaf.path))
    if not leaves:
        raise EnvError(f"The observation space {space} is empty.")
    images = tuple(leaf for leaf in leaves if is_image(leaf.encoding))
    categories = tuple(leaf for leaf in leaves if leaf.encoding.ranges)
    numbers = tuple(leaf for leaf in leaves if leaf not in images + categories)
    return CompositeEncoding.from_leaves(numbers, categories, images)


def _make_leaf_encoding(space: spaces.Space) -> Encoding:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        ranges = get_ranges(space)
        if max(max(-values.start, values.stop) for values in ranges) > _MAX_CATEGORY:
            raise EnvError(f"The categories of {space} exceed {_MAX_CATEGORY:,}. Use a Box for numeric values.")
        return CategoryEncoding(space.shape or (), "int32", ranges)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return Encoding(space.shape, "uint8" if space.dtype in (np.uint8, bool) else "float32")
    raise EnvError(
        "Observations must be Box, Discrete, MultiDiscrete or MultiBinary spaces, or a Dict or Tuple of them, "
        f"but the env has {space}."
    )


def list_subspaces(space: spaces.Space) -> list[tuple[Any, spaces.Space]] | None:
    """Return the (key, subspace) pairs of a Dict or a Tuple, or None for any other `space`."""
    if isinstance(space, spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else None


def list_leaves(space: spaces.Space, path: tuple[str | int, ...] = ()) -> list[Leaf]:
    """Return the leaves in the order of `space`. A space without subspaces is one leaf, at `path`."""
    subspaces = list_subspaces(space)
    leaves = [Leaf(path, _make_leaf_encoding(space))] if subspaces is None else []
    for key, subspace in subspaces or ():
        if type(key) not in (str, int):
            raise EnvError(f"The keys of a Dict space must be strings or ints, but got {key!r}.")
        leaves += list_leaves(subspace, (*path, key))
    return leaves


def is_image(encoding: Encoding) -> bool:
    shape = encoding.shape
    is_bytes = encoding.dtype == "uint8" and len(shape) in (3, 4)
    return is_bytes and get_min_side(shape, infer_channels_first(shape)) >= _MIN_IMAGE_SIDE


def infer_channels_first(shape: tuple[int, ...]) -> bool:
    """Treat two equal adjacent axes as the height and width, or else the shorter outer axis as the channels."""
    if len(shape) == 2:
        return True
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def get_height_axis(shape: tuple[int, ...], channels_first: bool) -> int:
    return max(len(shape) - (2 if channels_first else 3), 0)


def get_min_side(shape: tuple[int, ...], channels_first: bool) -> int:
    """Return the minimum of the height and the width of an image of this `shape`."""
    axis = get_height_axis(shape, channels_first)
    return min(shape[axis : axis + 2])


def require_same_spaces(model: Any, env: Any) -> None:
    """Raise EnvError unless the spaces of `model` and `env` match. Observation bounds are unused, and may differ."""
    same_observations = make_encoding(model.observation_space) == make_encoding(env.observation_space)
    if not same_observations or make_action_codec(model.action_space) != make_action_codec(env.action_space):
        raise EnvError(
            f"The model was built for observations {model.observation_space} and actions {model.action_space}, "
            f"but the env has {env.observation_space} and {env.action_space}."
        )
