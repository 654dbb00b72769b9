"""Creates an `EnvAdapter` from any supported form of the `env` argument."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from bellmax.envs import loading
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.atari import AtariEnv, AtariVectorEnv, make_atari
from bellmax.envs.atari_adapter import AtariEnvAdapter
from bellmax.envs.atari_ids import is_atari
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.envs.jax_envs import JaxEnv, as_jax_env
from bellmax.envs.list_adapter import ListEnvAdapter, RemoteEnvAdapter
from bellmax.envs.remote_env import make_remote_envs
from bellmax.envs.training_env import TrainingEnv, adapt_env
from bellmax.envs.vec_env import VecEnv
from bellmax.envs.vec_env_adapter import adapt_vec_env
from bellmax.errors import EnvError, SettingError
from bellmax.validation import make_setting_error

EnvLike = Any  # docs/envs.md lists the forms


def is_env_factory(env: EnvLike) -> bool:
    """Return whether `env` is a name, a class or a function, from which any number of envs can be created."""
    return isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env | VectorEnv))


def make_env_adapter(
    env: EnvLike,
    n_envs: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    n_workers: int | None = None,
    default_env_count: int = 1,
    emulator_threads: int | None = None,
) -> EnvAdapter:
    """Create the adapter that matches the type of `env`.

    Args:
        env: A name, a factory, or an instance of an env, a vector env, a VecEnv or a pure-JAX env.
        n_envs: The required number of envs. SettingError is raised if an instance has a different number.
        kwargs: The keyword arguments of the factory.
        n_workers: The number of worker processes, or of emulator threads for an Atari game.
        default_env_count: The number of envs if `n_envs` is None, and `env` is pure-JAX or a factory of single envs.
        emulator_threads: The number of Atari emulator threads if `n_workers` is None.
    """
    if not isinstance(kwargs := kwargs or {}, Mapping):
        raise make_setting_error("env_kwargs", "a dict", kwargs)
    if (kwargs or n_workers) and not is_env_factory(env):
        raise SettingError("env_kwargs and n_workers require env as an id, a class or a function, not an instance.")
    env_count = n_envs or max(default_env_count, n_workers or 1)
    if isinstance(env, VecEnv):
        return _check_env_count(adapt_vec_env(env), n_envs)
    if isinstance(env, str) and is_atari(env):
        threads = {"n_threads": n_workers or emulator_threads}
        first = loading.call_env_factory(functools.partial(make_atari, env, env_count), threads | dict(kwargs))
    elif n_workers:
        remote = make_remote_envs(make_portable_factory(env, make_env_factory(env, kwargs)), env_count, n_workers)
        if isinstance(env, str) and loading.needs_import(env):  # to unpickle its exceptions and infos
            loading.import_env_module(env.rpartition(":")[0])
        return RemoteEnvAdapter(remote)
    else:
        first = _make_env(env, kwargs)
    if isinstance(first, JaxEnv):
        return JaxEnvAdapter(first, env_count)
    if isinstance(first, gym.Env) and is_env_factory(env) and (env_count > 1 or type(first) is not AtariEnv):
        envs = [first, *(_make_env(env, kwargs) for _ in range(env_count - 1))]
        if len({id(instance.unwrapped) for instance in envs}) < len(envs):
            raise EnvError(f"n_envs={env_count} requires the env factory to return a new env at each call.")
        return ListEnvAdapter(envs)
    adapter = AtariEnvAdapter(first) if type(first) in (AtariEnv, AtariVectorEnv) else adapt_env(first)
    return _check_env_count(adapter, n_envs)


def _check_env_count(adapter: EnvAdapter, n_envs: int | None) -> EnvAdapter:
    if n_envs not in (None, adapter.n_envs):
        hint = "Pass an id or a function that creates one env, or omit n_envs."
        raise SettingError(f"n_envs is {n_envs}, but env contains {adapter.n_envs} env(s). {hint}")
    return adapter


def make_env_factory(env: Any, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """Return a function without parameters that creates the env from a name or a factory, with `kwargs`."""
    return functools.partial(loading.make_named_env if isinstance(env, str) else loading.call_env_factory, env, kwargs)


def _make_env(env: Any, kwargs: Mapping[str, Any]) -> Any:
    instance = make_env_factory(env, kwargs)() if is_env_factory(env) else env
    instance = instance.gymnasium_env if isinstance(instance, TrainingEnv) else instance
    instance = as_jax_env(instance) or instance
    if not isinstance(instance, gym.Env | VectorEnv):
        raise EnvError(
            f"Expected a Gymnasium id, env, vector env, pure-JAX env, or a factory of one, but got {instance!r}. "
            "For a VecEnv, import make_vec_env or DummyVecEnv from bellmax, or pass the id or a function with n_envs."
        )
    return instance


def make_portable_factory(env: Any, factory: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap `factory` so that it first registers the id `env`, which another process may not have registered."""
    spec = gym.registry.get(env) if isinstance(env, str) else None
    if not isinstance(spec, EnvSpec) or is_atari(env):
        return factory
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)
        spec = dataclasses.replace(spec, entry_point=creator)

    def register_and_make() -> Any:
        gym.registry[env] = spec
        return factory()

    return register_and_make
