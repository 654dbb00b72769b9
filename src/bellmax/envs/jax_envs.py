"""Converts gymnax envs and Gymnasium's functional envs to one pure-JAX interface."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.experimental.functional import FuncEnv

from bellmax.envs import env_state
from bellmax.errors import EnvError

NO_TIME_LIMIT = 2**31 - 1


class JaxEnv(gym.Env):
    """A pure-JAX env, which has no `step` method. Instances with equal jaxprs are equal, and share compiled code.

    Attributes:
        initial: Maps `key` to (obs, state).
        transition: Maps (key, state, action) to (obs, state, reward, terminated, truncated).
        max_episode_steps: The episode length at which `JaxEnvBatch` truncates: `limit`, or else NO_TIME_LIMIT.
    """

    def __init__(
        self, initial: Callable, transition: Callable, obs_space: Any, action_space: Any, limit: int | None = None
    ) -> None:
        self.initial, self.transition, self.max_episode_steps = initial, transition, limit or NO_TIME_LIMIT
        self.observation_space, self.action_space = _as_gymnasium(obs_space), _as_gymnasium(action_space)

    def make_example_action(self) -> jax.Array:
        dtype = jnp.float32 if isinstance(self.action_space, spaces.Box) else jnp.int32
        return jnp.zeros(self.action_space.shape or (), dtype)

    @functools.cached_property
    def _signature(self) -> tuple[Any, ...]:
        def reset_and_step(key: jax.Array, state: Any, action: jax.Array) -> Any:
            return self.initial(key), self.transition(key, state, action)

        key = jax.eval_shape(jax.random.key, 0)
        jaxpr = jax.make_jaxpr(reset_and_step)(key, jax.eval_shape(self.initial, key)[1], self.make_example_action())
        space_reprs = repr(self.observation_space), repr(self.action_space)
        return str(jaxpr), *_list_constants(jaxpr), self.max_episode_steps, *space_reprs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JaxEnv) and self._signature == other._signature

    def __hash__(self) -> int:
        return hash(self._signature)


def _list_constants(jaxpr: Any) -> list[bytes]:
    """Return the bytes of the constants in `jaxpr` and its nested jaxprs, which `str(jaxpr)` omits."""
    constants = [*jaxpr.consts, *(getattr(var, "val", 0) for eqn in jaxpr.eqns for var in eqn.invars)]
    inner = (value for eqn in jaxpr.eqns for value in jax.tree.leaves(eqn.params) if hasattr(value, "consts"))
    nested_constants = [data for nested in inner for data in _list_constants(nested)]
    return [np.asarray(to_key_data(value)).tobytes() for value in constants] + nested_constants


def is_prng_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_key_data(array: Any) -> Any:
    """Return the raw data of a typed PRNG key, or any other `array` unchanged."""
    return jax.random.key_data(array) if is_prng_key(array) else array


def as_jax_env(env: Any) -> JaxEnv | None:
    """Convert `env` to a `JaxEnv`, or return None if it is not a pure-JAX env."""
    if isinstance(env, JaxEnv):
        return env
    if isinstance(env, tuple) and len(env) == 2 and hasattr(env[0], "step_env"):
        return _from_gymnax(*env)
    if hasattr(env, "step_env"):
        return _from_gymnax(env, env.default_params)
    if isinstance(env, FuncEnv):
        return _from_functional(env, None)
    if isinstance(env, gym.Env) and env.render_mode is None:
        inner_env = env_state.list_default_layers(env)[0]
        if isinstance(vars(inner_env).get("func_env"), FuncEnv):
            return _from_functional(inner_env.func_env, env_state.get_time_limit(env))
    return None


def _from_gymnax(env: Any, params: Any) -> JaxEnv:
    if "step_env" not in dir(type(env)):  # the wrapper's `step` would be bypassed
        raise EnvError(f"{type(env).__name__} wraps a gymnax env. Pass the unwrapped env, or subclass it.")
    limit = getattr(params, "max_steps_in_episode", None)

    def transition(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        obs, state, reward, done, _ = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            return obs, state, reward, done, env.is_truncated(state, params)
        if limit is None:
            return obs, state, reward, done, False
        # Before gymnax 1.0, `done` includes the time limit.
        truncated = state.time >= limit
        terminated = env.is_terminal(state, params.replace(max_steps_in_episode=NO_TIME_LIMIT))
        return obs, state, reward, jnp.where(truncated, terminated, done), truncated

    observation_space, action_space = env.observation_space(params), env.action_space(params)
    return JaxEnv(lambda key: env.reset_env(key, params), transition, observation_space, action_space)


def _from_functional(env: Any, limit: int | None) -> JaxEnv:
    def initial(key: jax.Array) -> tuple[Any, Any]:
        state_key, obs_key = jax.random.split(key)
        state = env.initial(state_key)
        return env.observation(state, obs_key), state

    def transition(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        keys = jax.random.split(key, 4)
        next_state = env.transition(state, action, keys[0])
        reward, terminated = env.reward(state, action, next_state, keys[1]), env.terminal(next_state, keys[2])
        return env.observation(next_state, keys[3]), next_state, reward, terminated, False

    return JaxEnv(initial, transition, env.observation_space, env.action_space, limit)


def _as_gymnasium(space: Any) -> gym.Space:
    if isinstance(space, gym.Space):
        return space
    match type(space).__name__:
        case "Discrete":
            return spaces.Discrete(int(space.n))
        case "Box":
            dtype: Any = np.dtype(space.dtype).type
            low, high = (np.broadcast_to(np.asarray(bound, dtype), space.shape) for bound in (space.low, space.high))
            return spaces.Box(low, high, dtype=dtype)
        case "Dict":
            return spaces.Dict({key: _as_gymnasium(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(_as_gymnasium, space.spaces))
    raise EnvError(f"Expected a gymnax or Gymnasium space, but got {space!r}.")
