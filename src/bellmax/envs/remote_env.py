"""Proxies of envs that run in worker processes."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym

from bellmax.envs.masks import MASK_KEY, get_mask_method
from bellmax.errors import EnvError
from bellmax.global_generators import seed_global_generators
from bellmax.worker_process import RemoteObject, WorkerProcess


class RemoteEnv(gym.Env):
    """`step_async` sends the action without blocking, so that workers step in parallel. `step` awaits the result."""

    def __init__(self, remote: RemoteObject) -> None:
        self._remote = remote
        self._is_step_pending = False
        self._autoreset_result: Any = None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(env, *args)`, evaluated in the worker process."""
        self._is_step_pending = False
        self._remote.send_call(function, *args)
        return self._remote.receive_result()

    def step_async(self, action: Any) -> None:
        self._remote.send_call(_step_with_autoreset, action)
        self._is_step_pending = True

    def step(self, action: Any) -> Any:
        if not self._is_step_pending:
            self.step_async(action)
        self._is_step_pending = False
        result, self._autoreset_result = self._remote.receive_result()
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        cached, self._autoreset_result = self._autoreset_result, None
        kwargs = {"seed": seed} if options is None else {"seed": seed, "options": options}
        return cached if cached and seed is None and options is None else self.call(_reset_env, kwargs)

    def render(self) -> Any:
        return self.call(lambda env: env.render())

    def close(self) -> None:
        self._remote.worker.stop()


def call_on_env(env: gym.Env, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(env, *args)`, evaluated in the process that hosts the env."""
    return env.call(function, *args) if isinstance(env, RemoteEnv) else function(env, *args)


def get_env_label(env: Any) -> str:
    """Return the env's registered id, or else its class name. Reports compare only runs with equal labels."""
    return str(getattr(env.unwrapped.spec, "id", type(env.unwrapped).__name__))


def make_remote_envs(factory: Callable[[], gym.Env], n_envs: int, n_workers: int) -> list[RemoteEnv]:
    """Create `n_envs` envs with `factory`, distributed evenly over at most `n_workers` processes."""
    workers = [WorkerProcess(len(range(first, n_envs, n_workers))) for first in range(min(n_workers, n_envs))]
    remotes = [remote for worker in workers for remote in worker.remotes]
    for remote in remotes:
        remote.create_object(factory, _get_spaces)
    envs = [RemoteEnv(remote) for remote in remotes]
    for env, remote in zip(envs, remotes, strict=True):
        env.observation_space, env.action_space = remote.receive_result()
    return envs


def _get_spaces(env: gym.Env) -> tuple[gym.Space, gym.Space]:
    if not isinstance(env, gym.Env):
        raise EnvError(f"n_workers requires an id or a function that returns one Gymnasium env, but got {env!r}.")
    return env.observation_space, env.action_space


def _with_mask(env: gym.Env, result: Any) -> Any:
    """Add `env.action_masks()` to the info of a step or reset `result`, which saves a round trip."""
    method = get_mask_method(env)
    return (*result[:-1], {**(result[-1] or {}), MASK_KEY: method()}) if method else result


def _reset_env(env: gym.Env, arguments: dict[str, Any]) -> Any:
    if arguments.get("seed") is not None:  # each process has separate global generators
        seed_global_generators(arguments["seed"])
    result = env.reset(**arguments)
    return _with_mask(env, result) if isinstance(result, tuple) else result


def _step_with_autoreset(env: gym.Env, action: Any) -> tuple[Any, Any]:
    """Return the result of `env.step`, and that of `env.reset` if the episode ended, or else None."""
    result = env.step(action)
    if not isinstance(result, tuple | list) or len(result) != 5:
        return result, None
    terminated, truncated = result[2:4]
    result = result if terminated else _with_mask(env, result)
    if not (terminated or truncated):
        return result, None
    final = pickle.loads(cloudpickle.dumps(result))  # the reset may overwrite its arrays
    return final, _reset_env(env, {})
