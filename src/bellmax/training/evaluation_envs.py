"""Creates the envs of a run's evaluations. They share no state with the training envs."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from bellmax.envs import env_state
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.atari_ids import is_atari
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.envs.list_adapter import ListEnvAdapter
from bellmax.envs.make import is_env_factory, make_env_adapter
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.envs.vec_env import VecEnv, is_builtin_layer
from bellmax.envs.vec_env_adapter import VecEnvAdapter

_ENV_COUNT = 4
_JAX_ENV_COUNT = 16
_PURE_PYTHON_FAMILIES = "classic_control", "toy_text"  # fully picklable, and a step takes microseconds


class EvalEnvSource(NamedTuple):
    create_env_adapter: Callable[[], EnvAdapter]  # may be called on any thread
    env_count: int
    has_fast_step: bool  # an env step costs less than a call of `predict`


def get_eval_env_source(model: Any) -> EvalEnvSource | None:
    """Return a factory of independent instances of the training env, or None if none can be created safely."""
    env_adapter: EnvAdapter = model.trainer.env_adapter
    source, kwargs = model.env_source
    kwargs = {name: value for name, value in (kwargs or {}).items() if (name, str(value)) != ("render_mode", "human")}
    env = env_adapter.envs[0]
    if isinstance(env_adapter, VecEnvAdapter) and not _has_copyable_layers(env_adapter.env):
        return None
    if isinstance(env_adapter, JaxEnvAdapter):
        # A copy, because resetting an env object ends the episodes of every other adapter that uses it.
        return EvalEnvSource(partial(JaxEnvAdapter, copy.copy(env), _JAX_ENV_COUNT), _JAX_ENV_COUNT, True)
    if isinstance(source, str) and (is_atari(source) or _is_builtin_id(source, ("",))):
        create_env_adapter = partial(make_env_adapter, source, _ENV_COUNT, kwargs=kwargs)
        return EvalEnvSource(create_env_adapter, _ENV_COUNT, _is_builtin_id(source, _PURE_PYTHON_FAMILIES))
    if not isinstance(env, gym.Env):  # a vector env
        return None
    unmonitored = env_state.skip_monitors(env)
    if _is_copyable(unmonitored):
        with suppress(pickle.PicklingError, TypeError, AttributeError):  # the user may have attached any object
            return EvalEnvSource(partial(_deserialize_envs, pickle.dumps(unmonitored)), _ENV_COUNT, True)
    if is_env_factory(source) and not any(map(_has_output_files, _iter_layers(env))):
        # User code may keep state in a class, a module or a global generator, so it runs in a worker process.
        return EvalEnvSource(partial(make_env_adapter, source, 1, kwargs=kwargs, n_workers=1), 1, False)
    return None


def _has_copyable_layers(env: VecEnv) -> bool:
    """Return whether copies of the `VecNormalize` wrappers reproduce the observations and actions of `env`."""
    return is_builtin_layer(env.unwrapped) and TrainingWrappers.from_env(env).is_reproducible


def _is_builtin_id(env_id: str, families: tuple[str, ...]) -> bool:
    spec = gym.registry.get(env_id)
    modules = tuple(f"gymnasium.envs.{family}" for family in families)
    return spec is not None and str(spec.entry_point).startswith(modules) and not spec.additional_wrappers


def _iter_layers(env: gym.Env) -> Iterator[gym.Env]:
    """Yield the wrappers from the outermost inwards, and then the env."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def _is_copyable(env: gym.Env) -> bool:
    is_patched = any(vars(layer).keys() & {"step", "reset"} for layer in _iter_layers(env))
    return env_state.is_from_modules(env, _PURE_PYTHON_FAMILIES) and env.render_mode is None and not is_patched


def _has_output_files(layer: gym.Env) -> bool:
    """Return whether `layer` writes files, which a second instance would overwrite."""
    is_file_monitor = env_state.is_monitor(layer) and vars(layer).get("_file") is not None
    return is_file_monitor or isinstance(layer, gym.wrappers.RecordVideo)


def _deserialize_envs(pickled_env: bytes) -> EnvAdapter:
    return ListEnvAdapter([pickle.loads(pickled_env) for _ in range(_ENV_COUNT)])
