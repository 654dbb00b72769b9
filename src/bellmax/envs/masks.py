"""Finds an env's action masks, and converts their supported formats to one flat boolean array."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from bellmax.action_layout import ActionLayout
from bellmax.envs.actions import make_discrete_codec
from bellmax.envs.attributes import get_env_attribute
from bellmax.errors import EnvError

MASK_METHOD, MASK_KEY = "action_masks", "action_mask"
DISABLE_MASKS_HINT = "To ignore masks, set use_action_masks=False."


def get_mask_method(env: gym.Env) -> Callable[[], Any] | None:
    """Return a function that reads `env.action_masks`, which is a method or an attribute, or None if it is missing."""
    method = get_env_attribute(env, MASK_METHOD)
    return method if method is None or callable(method) else lambda: env.get_wrapper_attr(MASK_METHOD)


def has_obs_mask(observation_space: gym.Space, action_space: gym.Space) -> bool:
    """Return whether `obs["action_mask"]` exists, in a form that `flatten_mask` accepts for `action_space`."""
    if not isinstance(observation_space, spaces.Dict) or MASK_KEY not in observation_space.spaces:
        return False
    if not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return False
    example = copy.deepcopy(observation_space[MASK_KEY]).sample()  # the copy keeps the space's generator unchanged
    try:
        flatten_mask(example, make_discrete_codec(action_space).action_layout)
    except ValueError:
        return False
    return True


def flatten_mask(mask: Any, action_layout: ActionLayout, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Convert `mask`, flat or with one row per action dimension, to booleans of shape ([*batch_shape,] mask_size)."""
    sizes, size = action_layout.sizes, action_layout.mask_size
    if isinstance(mask, tuple | list) and len(sizes) > 1 and [np.shape(row)[-1:] for row in mask] == [*zip(sizes)]:
        mask = np.concatenate(mask, axis=-1)
    mask = np.asarray(mask)
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and not np.isfinite(mask).all()):
        raise ValueError("its entries must be true for a legal action and false for an illegal one")
    if set(sizes) == {max(sizes)} and mask.shape[-2:] == (len(sizes), sizes[0]):
        mask = mask.reshape(*mask.shape[:-2], size)
    if mask.shape not in ((size,), (*batch_shape, size)):
        raise ValueError(f"it has shape {mask.shape}, but {(*batch_shape, size)} is expected")
    return mask != 0


def validate_masks(action_masks: Any, action_layout: ActionLayout, batch_shape: tuple[int, ...]) -> np.ndarray:
    """Convert the `action_masks` argument to shape (*batch_shape, mask_size). A single mask is broadcast."""
    try:
        mask = flatten_mask(action_masks, action_layout, batch_shape)
    except ValueError as error:
        raise EnvError(f"action_masks is invalid: {error}.") from error
    if not action_layout.has_legal_action(mask).all():
        raise EnvError("action_masks allows no action.")
    return mask if mask.ndim > len(batch_shape) else np.broadcast_to(mask, batch_shape + mask.shape)
