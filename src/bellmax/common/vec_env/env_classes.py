"""The VecEnv classes that own envs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from bellmax.envs.adapter_vec_env import AdapterVecEnv
from bellmax.envs.atari import make_atari
from bellmax.envs.list_adapter import ListEnvAdapter, RemoteEnvAdapter
from bellmax.envs.loading import call_env_factory
from bellmax.envs.make import make_env_adapter
from bellmax.envs.remote_env import make_remote_envs
from bellmax.errors import EnvError
from bellmax.validation import is_sequence, make_setting_error

EnvFactories = Sequence[Callable[[], gym.Env]]
Wrapper = Callable[[gym.Env], gym.Env]


def _check_env_fns(env_fns: EnvFactories) -> EnvFactories:
    if not (is_sequence(env_fns) and env_fns and all(map(callable, env_fns))):
        raise make_setting_error("env_fns", "a list of functions that each return an env", env_fns)
    return env_fns


class DummyVecEnv(AdapterVecEnv):
    """A VecEnv that steps its envs sequentially in the calling process.

    Args:
        env_fns: One function per env, which takes no arguments and returns a new env.

    Raises:
        EnvError: If two functions return the same env.
    """

    def __init__(self, env_fns: EnvFactories) -> None:
        envs = [env_fn() for env_fn in _check_env_fns(env_fns)]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise EnvError("Each function in env_fns must return a separate env.")
        super().__init__(lambda: ListEnvAdapter(envs))

    def with_wrappers(self, wrappers: Sequence[Wrapper]) -> AdapterVecEnv:
        """Return a VecEnv of the same envs, with one of `wrappers` applied to each."""
        return DummyVecEnv([functools.partial(wrap, env) for wrap, env in zip(wrappers, self.envs, strict=True)])


class SubprocVecEnv(AdapterVecEnv):
    """A VecEnv that steps each env in a separate process.

    Args:
        env_fns: One function per env, which takes no arguments and returns a new env. It is sent with cloudpickle.
        start_method: Ignored: each worker is a new interpreter, which does not import the main script.
    """

    def __init__(self, env_fns: EnvFactories, start_method: str | None = None) -> None:
        self._env_fns = _check_env_fns(env_fns)
        envs = [env for env_fn in env_fns for env in make_remote_envs(env_fn, 1, 1)]
        super().__init__(lambda: RemoteEnvAdapter(envs))

    def with_wrappers(self, wrappers: Sequence[Wrapper]) -> AdapterVecEnv:
        """Return a VecEnv of new envs, with one of `wrappers` applied to each inside its process."""
        return SubprocVecEnv([_wrap_factory(*pair) for pair in zip(wrappers, self._env_fns, strict=True)])


def _wrap_factory(wrap: Wrapper, env_fn: Callable[[], gym.Env]) -> Callable[[], gym.Env]:
    return lambda: wrap(env_fn())


class AtariVecEnv(AdapterVecEnv):
    """The result of `make_atari_env`. The emulators stack frames, so `with_stack_size` creates new emulators."""

    def __init__(self, env_id: str, n_envs: int, options: dict[str, Any]) -> None:
        self.with_stack_size = lambda count: AtariVecEnv(env_id, n_envs, options | {"stack_size": count})
        env = call_env_factory(functools.partial(make_atari, env_id, n_envs), {"stack_size": 1} | options)
        super().__init__(lambda: make_env_adapter(env))
