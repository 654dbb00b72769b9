"""Reads the action masks of a Gymnasium env or a VecEnv."""

from typing import Any

import numpy as np

from bellmax.envs.masks import MASK_METHOD, get_mask_method
from bellmax.envs.vec_env import VecEnv, get_vec_mask_method
from bellmax.errors import EnvError


def _is_vec_env(env: Any) -> bool:
    """The result of `get_env` counts, although it is not an instance of `VecEnv`."""
    return isinstance(env, VecEnv) or hasattr(env, "env_method")


def is_masking_supported(env: Any) -> bool:
    """Return whether `env`, a Gymnasium env or a VecEnv, has `action_masks`."""
    if _is_vec_env(env):
        return bool(get_vec_mask_method(env)) or env.has_attr(MASK_METHOD)
    return get_mask_method(env) is not None


def get_action_masks(env: Any) -> np.ndarray:
    """Return the current mask of a Gymnasium env, or the masks of a VecEnv with a leading axis of `num_envs`.

    Args:
        env: A Gymnasium env, a VecEnv, or the result of an agent's `get_env`.

    Raises:
        EnvError: If `env` has no `action_masks`.
    """
    if not is_masking_supported(env):
        raise EnvError(f"The env has no {MASK_METHOD} method. Add one, or wrap the env in ActionMasker.")
    if _is_vec_env(env):
        method = get_vec_mask_method(env)
        return np.stack(method() if method else env.env_method(MASK_METHOD))
    return get_mask_method(env)()  # type: ignore[misc]
