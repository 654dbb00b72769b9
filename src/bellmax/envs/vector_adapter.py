"""The adapter of a Gymnasium vector env, in any of its three autoreset modes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.async_workers import disable_sigint_in_workers
from bellmax.envs.episodes import read_success
from bellmax.envs.masks import MASK_KEY, MASK_METHOD
from bellmax.errors import EnvError
from bellmax.timestep import ABSENT, TRUNCATED


class VectorEnvAdapter(EnvAdapter):
    def __init__(self, env: VectorEnv) -> None:
        super().__init__([env], env.num_envs, env.single_observation_space, env.single_action_space)
        # Vector envs can share one metadata dict, so the instance attribute takes precedence.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._is_done = np.zeros(self.n_envs, bool)
        self._info: dict[str, Any] = {}
        disable_sigint_in_workers(env)

    def get_infos(self) -> list[dict[str, Any]]:
        infos = [_get_member_info(self._info, index) for index in range(self.n_envs)]
        return [info.get("final_info", info) for info in infos]

    def _split_obs(self, obs: Any) -> Any:
        """Return the batch `obs` as a sequence with one observation per env."""
        return list(iterate(self.envs[0].observation_space, obs)) if isinstance(obs, dict | tuple) else obs

    def _read_info_masks(self, info: dict[str, Any]) -> Any:
        """Return each env's action mask from the vector `info`, or None where it is missing."""
        if not self.reads_masks or MASK_KEY not in info:
            return [None] * self.n_envs
        presence = info.get(f"_{MASK_KEY}", [True] * self.n_envs)
        return [mask if is_present else None for mask, is_present in zip(info[MASK_KEY], presence, strict=True)]

    def _get_masks(self, info: dict[str, Any]) -> Any:
        return self._mask_method() if self.reads_masks and self._mask_method else self._read_info_masks(info)

    @functools.cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        env = self.envs[0]
        while not hasattr(env, MASK_METHOD) and isinstance(env, VectorWrapper):
            env = env.env
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", MASK_METHOD)):
            return functools.partial(env.call, MASK_METHOD)
        return getattr(env, MASK_METHOD, None)

    def _record_resets(self, indices: Iterable[int], obs: Any, info: Any) -> None:
        info = _merge_infos(info) if isinstance(info, list) else info
        obs, masks = self._split_obs(obs), self._get_masks(info)
        for index in indices:
            self.reset_infos[index] = _get_member_info(info, index)
            self._record_reset(index, obs[index], masks[index])
        self._is_done[:] = False

    def _reset_envs(self, seeds: list[int] | None) -> None:
        # Every vector env accepts a scalar seed. The modulo prevents overflow in those that add to it as an int32.
        kwargs: dict[str, Any] = {"seed": None if seeds is None else seeds[0] % 2**30}
        if any(self.reset_options):
            if any(options != self.reset_options[0] for options in self.reset_options):
                raise EnvError("The envs of a Gymnasium vector env share their reset options. Pass one dict.")
            kwargs["options"] = self.reset_options[0]
        self._record_resets(range(self.n_envs), *self.envs[0].reset(**kwargs))

    def _step_vector_env(self, actions: Any) -> tuple[Any, ...]:
        return self.envs[0].step(np.array(actions))

    def _step_envs(self, actions: Any) -> None:
        obs, rewards, *done_flags, info = self._step_vector_env(actions)
        info = _merge_infos(info) if isinstance(info, list) else info
        self._info, obs, masks = info, self._split_obs(obs), self._get_masks(info)
        for index, (reward, terminated, truncated) in enumerate(zip(rewards.tolist(), *done_flags, strict=True)):
            if self._is_done[index]:  # in NEXT_STEP mode, this step was a reset and ignored the action
                self.step_type[0, index], self.reward[0, index], self._is_done[index] = ABSENT, 0, False
                self.reset_infos[index] = _get_member_info(info, index)
                self._record_reset(index, obs[index], masks[index])
            elif self._mode is AutoresetMode.SAME_STEP and (terminated or truncated):
                final_mask = self._read_info_masks(info.get("final_info", {}))[index]
                self._record_transition(index, info["final_obs"][index], reward, terminated, truncated, final_mask)
                self._record_reset(index, obs[index], masks[index])
            else:
                is_done = self._record_transition(index, obs[index], reward, terminated, truncated, masks[index])
                self._is_done[index] = is_done
        if "is_success" in info or "final_info" in info:
            for final_info, step_type in zip(self.get_infos(), self.step_type[0], strict=True):
                self.successes += read_success(final_info) if step_type >= TRUNCATED else []
        if self._mode is AutoresetMode.DISABLED and self._is_done.any():
            reset_result = self.envs[0].reset(options={"reset_mask": self._is_done.copy()})
            self._record_resets(np.flatnonzero(self._is_done).tolist(), *reset_result)


def _merge_infos(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert one info per env, as DictInfoToList returns them, to a vector env's dict of sequences."""
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info.get(key) for info in infos]
        batch[key] = _merge_infos([value or {} for value in values]) if key == "final_info" else values
        batch[f"_{key}"] = [key in info for info in infos]
    return batch


def _get_member_info(info: dict[str, Any], index: int) -> dict[str, Any]:
    """Extract the info dict of env `index` from a vector env's `info`."""
    return {
        key: _get_member_info(values, index) if isinstance(values, dict) else values[index]
        for key, values in info.items()
        if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][index])
    }
