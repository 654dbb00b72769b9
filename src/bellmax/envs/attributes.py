"""Reads wrapper attributes from envs. An AsyncVectorEnv exposes its members only by attribute name."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv


def get_env_attribute(env: gym.Env, name: str) -> Any:
    """Return the attribute `name` of the outermost wrapper that has it, or None."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def unwrap_wrapper[WrapperT](env: gym.Env, wrapper_class: type[WrapperT]) -> WrapperT | None:
    """Return the outermost Gymnasium wrapper of `env` that is a `wrapper_class`, or None."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, wrapper_class):
        env = env.env
    return env if isinstance(env, gym.Wrapper) and isinstance(env, wrapper_class) else None


def is_wrapped(env: gym.Env, wrapper_class: type[gym.Wrapper]) -> bool:
    """Return whether `env` has a Gymnasium wrapper that is a `wrapper_class`."""
    return unwrap_wrapper(env, wrapper_class) is not None


def get_member_attributes(env: gym.Env | VectorEnv, name: str) -> list[Any]:
    """Return `get_env_attribute` for each member of a vector env, or for a single env."""
    if not isinstance(env, VectorEnv):
        return [get_env_attribute(env, name)]
    vector = env.unwrapped
    if isinstance(vector, SyncVectorEnv):
        return [get_env_attribute(member, name) for member in vector.envs]
    if isinstance(vector, AsyncVectorEnv) and all(vector.call("has_wrapper_attr", name)):
        return list(vector.call("get_wrapper_attr", name))
    return [None] * env.num_envs
