"""Adapters for a list of single envs, in this process or in worker processes."""

import traceback
from collections.abc import Callable, Mapping, Sized
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from bellmax.envs import env_state, masks
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.attributes import get_env_attribute
from bellmax.envs.episodes import MonitorType, read_success
from bellmax.envs.remote_env import call_on_env
from bellmax.errors import EnvError

_STEP_RESULT_HINT = "Gymnasium's step returns (observation, reward, terminated, truncated, info)."


class ListEnvAdapter(EnvAdapter):
    """Steps `envs` sequentially, with less overhead than a SyncVectorEnv. `vector` is one that contains them."""

    def __init__(self, envs: list[Any], vector: SyncVectorEnv | None = None) -> None:
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(envs[0], space, None), gym.Space):
                raise EnvError(f"env.{space} must be a gymnasium.Space.")
        super().__init__(envs, len(envs), envs[0].observation_space, envs[0].action_space)
        self.is_thread_agnostic = all(env_state.is_thread_agnostic(env) for env in envs)
        self._vector = vector
        self._infos: list[dict[str, Any]] = [{} for _ in envs]
        self._mask_methods: list[Callable[[], Any] | None] = [None] * len(envs)

    @property
    def env(self) -> gym.Env | VectorEnv:
        if self._vector is None and self.n_envs > 1:
            self._vector = SyncVectorEnv([iter(self.envs).__next__] * self.n_envs)
        return self._vector or self.envs[0]

    def get_infos(self) -> list[dict[str, Any]]:
        return [dict(info or {}) for info in self._infos]

    def _get_env_states(self) -> list[Any] | None:
        states = [call_on_env(env, env_state.get_env_state) for env in self.envs]
        return states if all(states) else None

    def _restore_envs(self, states: list[Any]) -> bool:
        return all(call_on_env(env, env_state.restore_env_state, x) for env, x in zip(self.envs, states, strict=True))

    def _continue_episodes(self, returns: list[float], lengths: list[int]) -> None:
        super()._continue_episodes(returns, lengths)
        for env, score, length in zip(self.envs, returns, lengths, strict=True):
            call_on_env(env, env_state.continue_monitor, score, length)

    def _find_monitor_type(self) -> MonitorType | None:
        """An outermost Monitor counts the same episodes as this adapter, but it rounds their returns."""
        is_redundant = all(call_on_env(env, env_state.is_monitor) for env in self.envs)
        return None if is_redundant else super()._find_monitor_type()

    def get_env_attributes(self, name: str) -> list[Any]:
        return [call_on_env(env, get_env_attribute, name) for env in self.envs]

    def get_mask(self, index: int, info: Any, obs: Any = None) -> Any:
        """Return the mask of env `index`, for a caller that steps it. `obs` is required if it holds the mask."""
        mask = self._get_reported_mask(index, info)
        return obs[masks.MASK_KEY] if mask is None and self.has_obs_mask else mask

    def _get_reported_mask(self, index: int, info: Any) -> Any:
        """Return the mask from the env's `action_masks` or from `info`, or None."""
        if not self.reads_masks:
            return None
        method = self._mask_methods[index]
        return method() if method else info.get(masks.MASK_KEY) if info else None

    def _record_reset_result(self, index: int, result: Any) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None)):
            raise EnvError("The env's reset must return (observation, info), as in Gymnasium.")
        self.reset_infos[index] = result[1] or {}
        self._record_reset(index, result[0], self._get_reported_mask(index, result[1]))

    def _reset_envs(self, seeds: list[int] | None) -> None:
        for index, env in enumerate(self.envs):
            options = {"options": self.reset_options[index]} if self.reset_options[index] else {}
            result = env.reset(seed=None if seeds is None else seeds[index], **options)
            self._mask_methods[index] = masks.get_mask_method(env)  # reset may create the attribute
            self._record_reset_result(index, result)

    def _step_envs(self, actions: Any) -> None:
        for index, env in enumerate(self.envs):
            try:
                result = self._step_results[index] if self._step_results else env.step(actions[index])
            except ValueError as error:
                if _is_wrapper_unpack_error(error):
                    raise self.make_env_error(index, "4 values", _STEP_RESULT_HINT) from error
                raise
            try:
                obs, reward, terminated, truncated, info = result
            except (TypeError, ValueError):
                description = f"{len(result)} values" if isinstance(result, Sized) else str(result)
                raise self.make_env_error(index, description, _STEP_RESULT_HINT) from None
            if info and type(info) is not dict and not isinstance(info, Mapping):
                raise self.make_env_error(index, f"an info of type {type(info).__name__}, not dict,", _STEP_RESULT_HINT)
            self._infos[index] = info
            try:
                mask = None if terminated else self._get_reported_mask(index, info)
                is_done = self._record_transition(index, obs, reward, terminated, truncated, mask)
            except ValueError:  # an array of several flags has no truth value
                self._check_flags(index, terminated, truncated)
                raise
            if is_done:
                self.successes += read_success(info)
                self._record_reset_result(index, env.reset())


class RemoteEnvAdapter(ListEnvAdapter):
    """Steps a list of `RemoteEnv`s in parallel."""

    def _step_envs(self, actions: Any) -> None:
        for env, action in zip(self.envs, actions, strict=True):
            env.step_async(action)
        super()._step_envs(actions)


def _is_wrapper_unpack_error(error: ValueError) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_in_wrapper = frame.f_globals["__name__"].startswith(("gymnasium.", env_state.MONITOR_MODULE))
    return "expected 5, got 4" in str(error) and is_in_wrapper
