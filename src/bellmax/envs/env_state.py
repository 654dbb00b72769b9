"""Identifies Gymnasium's built-in envs, which run on any thread, and saves and restores their state as JSON."""

from typing import Any

import gymnasium as gym
import numpy as np

_DEFAULT_WRAPPERS = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker
_THREAD_AGNOSTIC_MODULES = "classic_control", "box2d", "toy_text", "mujoco"
TABULAR_MODULES = "toy_text.cliffwalking", "toy_text.frozen_lake", "toy_text.taxi"
_RESTORABLE_MODULES = "classic_control", *TABULAR_MODULES
_STATE_ATTRIBUTES = "state", "steps_beyond_terminated", "s", "fickle_step", "_elapsed_steps"
MONITOR_MODULE = "bellmax.common.monitor"  # it is in a higher layer, so it cannot be imported here


def is_monitor(env: Any) -> bool:
    """Return whether `env` is Bellmax's `Monitor`, and not a subclass."""
    return type(env).__module__ == MONITOR_MODULE


def skip_monitors(env: Any) -> Any:
    """Return `env` without its outermost `Monitor` wrappers."""
    return skip_monitors(env.env) if is_monitor(env) else env


def continue_monitor(env: Any, episode_return: float, episode_length: int) -> None:
    """Set the totals of the unfinished episode in the outermost `Monitor` wrappers of `env`."""
    while is_monitor(env):
        env.current_episode_return, env.current_episode_length = episode_return, episode_length
        env = env.env


def list_default_layers(env: gym.Env) -> list[Any]:
    """Return the env inside the default wrappers of `gym.make`, followed by those wrappers from the inside out."""
    return (
        [*list_default_layers(env.env), env]
        if isinstance(env, gym.Wrapper) and type(env) in _DEFAULT_WRAPPERS
        else [env]
    )


def get_time_limit(env: gym.Env) -> int | None:
    return min((wrapper._max_episode_steps for wrapper in _list_time_limit_wrappers(env)), default=None)


def set_elapsed_steps(env: gym.Env, steps: int) -> None:
    for wrapper in _list_time_limit_wrappers(env):
        wrapper._elapsed_steps = steps


def _list_time_limit_wrappers(env: gym.Env) -> list[Any]:
    return [layer for layer in list_default_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def is_from_modules(env: gym.Env, modules: tuple[str, ...]) -> bool:
    """Return whether `env` has only default wrappers, and a class from one of the `modules` of `gymnasium.envs`."""
    return type(list_default_layers(env)[0]).__module__.startswith(tuple(f"gymnasium.envs.{name}" for name in modules))


def is_thread_agnostic(env: gym.Env) -> bool:
    return is_from_modules(skip_monitors(env), _THREAD_AGNOSTIC_MODULES) and env.render_mode is None


def get_env_state(env: gym.Env) -> dict[str, Any] | None:
    """Return the state of `env` as JSON data, or None unless its complete state is known."""
    env = skip_monitors(env)
    if not is_from_modules(env, _RESTORABLE_MODULES):
        return None
    return {
        "layers": [_serialize_layer(layer) for layer in list_default_layers(env)],
        "classes": [type(layer).__name__ for layer in list_default_layers(env)],
        "generator": env.np_random.bit_generator.state,
    }


def _serialize_layer(layer: Any) -> dict[str, list[Any]]:
    """Return {name: [dtype, value]} for the state attributes of one env or wrapper."""
    arrays = {name: np.asarray(x) for name, x in vars(layer).items() if name in _STATE_ATTRIBUTES and x is not None}
    return {name: [array.dtype.name, array.tolist()] for name, array in arrays.items()}


def restore_env_state(env: gym.Env, state: dict[str, Any]) -> bool:
    """Apply `state` to an `env` that has been reset. Return False if its classes differ from the saved ones."""
    env = skip_monitors(env)
    layers = list_default_layers(env)
    if not is_from_modules(env, _RESTORABLE_MODULES) or [type(layer).__name__ for layer in layers] != state["classes"]:
        return False
    for layer, fields in zip(layers, state["layers"], strict=True):
        for name in fields.keys() & _STATE_ATTRIBUTES:
            dtype, value = fields[name]
            setattr(layer, name, np.array(value, dtype) if isinstance(value, list) else value)
    env.np_random.bit_generator.state = state["generator"]
    return True
