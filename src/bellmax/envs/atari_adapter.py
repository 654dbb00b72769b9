"""The adapter of `make_atari`'s envs, whose emulators can step concurrently with the learner's updates."""

from typing import Any

from bellmax.envs.atari import AtariEnv, AtariVectorEnv
from bellmax.envs.vector_adapter import VectorEnvAdapter


class AtariEnvAdapter(VectorEnvAdapter):
    is_thread_agnostic = supports_step_async = True

    def __init__(self, env: AtariEnv | AtariVectorEnv) -> None:
        self._user_env = env
        self._vector_env = env.vector_env if isinstance(env, AtariEnv) else env
        super().__init__(self._vector_env)
        self._env_ids.append(id(env))

    @property
    def env(self) -> AtariEnv | AtariVectorEnv:
        return self._user_env

    def step_async(self, actions: Any) -> None:
        self._vector_env.step_async(actions)
        self.is_step_pending = True

    def _reset_envs(self, seeds: list[int] | None) -> None:
        self.is_step_pending = False
        super()._reset_envs(seeds)

    def _step_vector_env(self, actions: Any) -> tuple[Any, ...]:
        is_pending, self.is_step_pending = self.is_step_pending, False
        return self._vector_env.step_wait() if is_pending else self._vector_env.step(actions)

    def _get_lives(self) -> Any:
        return self._info["lives"]
