"""The result of `get_env`: a proxy of the Gymnasium env that also implements the VecEnv interface.

The two interfaces conflict in `reset` and `step`. The use of `reset`'s result selects one: unpacking it into
`(obs, info)` selects Gymnasium's, and using it as an array selects VecEnv's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.adapter_vec_env import AdapterVecEnv
from bellmax.envs.list_adapter import ListEnvAdapter
from bellmax.envs.vector_adapter import VectorEnvAdapter


class ResetResult(tuple[Any, Any]):
    """Gymnasium's `(obs, info)` tuple, which converts to a batch of observations when it is used as an array."""

    as_batch: Callable[[], Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.as_batch(), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.as_batch().shape

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


def adapt_env(env: Any) -> EnvAdapter:
    """Return an adapter of a Gymnasium env or vector env, which can step it without resetting it first."""
    if type(env) is SyncVectorEnv:
        return ListEnvAdapter(env.envs, env)
    return VectorEnvAdapter(env) if isinstance(env, VectorEnv) else ListEnvAdapter([env])


class TrainingEnv:
    """A transparent proxy of `adapter.env`: its attributes, `isinstance` and `==` behave as the env's do."""

    def __init__(self, adapter: EnvAdapter) -> None:
        vars(self).update(gymnasium_env=adapter.env, _adapter=adapter, _vec_env=None, _is_vec_mode=False)

    def _as_vec(self) -> AdapterVecEnv:
        env = self.gymnasium_env
        vars(self)["_vec_env"] = self._vec_env or AdapterVecEnv(lambda: adapt_env(env))
        return self._vec_env

    def reset(self, **options: Any) -> Any:
        is_seeded_as_vec = bool(self._vec_env and self._vec_env.next_seeds and not options)
        vars(self).update(_is_vec_mode=is_seeded_as_vec)
        if is_seeded_as_vec:
            return self._vec_env.reset()
        env, result = self.gymnasium_env, ResetResult(self.gymnasium_env.reset(**options))
        vars(self).update(_vec_env=None)
        self._adapter.require_reset()
        obs = result[0]

        def as_batch() -> Any:
            vars(self).update(_is_vec_mode=True)
            if isinstance(env, VectorEnv):
                return obs
            batch: Any = create_empty_array(env.observation_space)
            return concatenate(env.observation_space, [obs], batch)

        result.as_batch = as_batch
        return result

    def step(self, action: Any) -> Any:
        env = self.gymnasium_env
        is_list_of_actions = type(action) is list and np.shape(action) == (1, *(env.action_space.shape or ()))
        return (self._as_vec() if self._is_vec_mode or is_list_of_actions else env).step(action)

    def render(self, mode: str | None = None) -> Any:
        return self._as_vec().render(mode) if mode or self._is_vec_mode else self.gymnasium_env.render()

    def __getattr__(self, name: str) -> Any:
        is_in_interface = name in ("num_envs", "reset_infos") or hasattr(AdapterVecEnv, name)
        is_vec_attribute = is_in_interface and not hasattr(self.gymnasium_env, name)
        return getattr(self._as_vec() if is_vec_attribute else self.gymnasium_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.gymnasium_env, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.gymnasium_env)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.gymnasium_env

    def __hash__(self) -> int:
        return hash(self.gymnasium_env)

    def __repr__(self) -> str:
        return repr(self.gymnasium_env)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.gymnasium_env]),)  # pickles and copies as the Gymnasium env

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
