"""sb3-contrib's Gymnasium wrapper for action masks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from bellmax.envs.attributes import get_env_attribute
from bellmax.validation import make_setting_error


class ActionMasker(gym.Wrapper):
    """Adds the method `action_masks` to an env.

    Args:
        env: The env to wrap.
        action_mask_fn: A function of `env` that returns its current mask, or the name of such a method of the env.

    Raises:
        SettingError: If `action_mask_fn` is neither a function nor the name of a method.
    """

    def __init__(self, env: gym.Env, action_mask_fn: str | Callable[[gym.Env], Any]) -> None:
        super().__init__(env)
        is_name = isinstance(action_mask_fn, str)
        function = get_env_attribute(env, action_mask_fn) if isinstance(action_mask_fn, str) else action_mask_fn
        if not callable(function):
            raise make_setting_error("action_mask_fn", "a function of the env, or a method's name", action_mask_fn)
        # sb3-contrib passes the env to a named method too, so the method may or may not have that parameter.
        takes_env = not is_name or bool(inspect.signature(function).parameters)
        self._get_mask: Callable[..., Any] = functools.partial(function, env) if takes_env else function

    def action_masks(self) -> Any:
        """Return the env's current mask."""
        return self._get_mask()
