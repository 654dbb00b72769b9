"""The adapter of a `VecEnvWrapper` or a user's own `VecEnv`, which calls its `reset` and `step`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.adapter_vec_env import AdapterVecEnv
from bellmax.envs.episodes import INFO_MONITOR, MonitorType, read_success
from bellmax.envs.masks import MASK_KEY, MASK_METHOD
from bellmax.envs.vec_env import (
    FINAL_OBS_KEY,
    RESET_PENDING_KEY,
    TRUNCATED_KEY,
    VecEnv,
    get_vec_mask_method,
    is_builtin_layer,
    is_builtin_method,
    list_vec_layers,
    select_env_obs,
    skip_identity_wrappers,
)
from bellmax.envs.vec_normalize import list_normalizers
from bellmax.errors import EnvError
from bellmax.timestep import ABSENT, TRUNCATED

_FINAL_OBS_HINT = f"A VecEnv must report info[{FINAL_OBS_KEY!r}], and a wrapper must convert it like any observation."


def adapt_vec_env(env: VecEnv) -> EnvAdapter:
    """Return the adapter of `env`. It bypasses the VecEnv interface unless that would skip a wrapper or an override."""
    core = skip_identity_wrappers(env)
    return core.make_adapter() if isinstance(core, AdapterVecEnv) and is_builtin_layer(core) else VecEnvAdapter(env)


class VecEnvAdapter(EnvAdapter):
    """The agent receives the wrappers' rewards, while the episode statistics count those of the innermost VecEnv.

    Attributes:
        base: The innermost VecEnv if it is Bellmax's, or else None.
    """

    def __init__(self, venv: VecEnv) -> None:
        self._venv, self._layers, self._normalizers = venv, list_vec_layers(venv), list_normalizers(venv)
        innermost = self._layers[-1]
        self.base = base = innermost if isinstance(innermost, AdapterVecEnv) else None
        envs = base.adapter.envs if base else [venv]
        super().__init__(envs, venv.num_envs, venv.observation_space, venv.action_space)
        self._env_ids = [id(innermost)]  # `base.adapter` owns the envs themselves
        self._is_resumable = bool(base) and all(is_builtin_layer(layer, "_is_resumable") for layer in self._layers)
        self.is_thread_agnostic = bool(base and self._is_resumable and base.adapter.is_thread_agnostic)
        if not all(is_builtin_layer(layer, "_is_passive") for layer in self._layers):
            self.stack_size = 1
        self._infos: Any = [{} for _ in range(self.n_envs)]
        self._is_reset_pending = [False] * self.n_envs
        self._mask_method: Callable[[], Any] | None = None
        self._mask_adapter: EnvAdapter | None = None
        self._call_count = 0

    @property
    def env(self) -> VecEnv:
        return self._venv

    @property
    def is_state_current(self) -> bool:
        base = self.base
        is_base_current = not base or (base.call_count == self._call_count and base.adapter.is_state_current)
        return is_base_current and super().is_state_current

    def close(self) -> None:
        self._venv.close()

    def get_infos(self) -> list[dict[str, Any]]:
        return [dict(info) for info in self._infos]

    def get_env_attributes(self, name: str) -> list[Any]:
        return self.base.adapter.get_env_attributes(name) if self.base else [None] * self.n_envs

    def _find_monitor_type(self) -> MonitorType:
        return super()._find_monitor_type() or INFO_MONITOR

    def _get_env_states(self) -> list[Any] | None:
        states = self.base.adapter._get_env_states() if self.base and self._is_resumable else None
        if not states or not isinstance(states[0], dict):
            return None
        normalizers = [layer.get_state() | {"returns": layer.returns.tolist()} for layer in self._normalizers]
        return [states[0] | {"normalizers": normalizers}, *states[1:]]

    def _restore_envs(self, states: list[Any]) -> bool:
        if not (self.base and self._is_resumable and self.base.adapter._restore_envs(states)):
            return False
        for layer, state in zip(self._normalizers, states[0].get("normalizers", ()), strict=False):
            layer.restore_statistics(state)
            layer.returns = np.array(state["returns"])
        return True

    def _continue_episodes(self, returns: list[float], lengths: list[int]) -> None:
        super()._continue_episodes(returns, lengths)
        if self.base:
            self.base.adapter._continue_episodes(returns, lengths)

    def _select_mask_source(self) -> None:
        """Prefer a VecEnv's own `action_masks`, and then `base.adapter`, which also has the final observations'."""
        base, venv = self.base, self._venv
        is_forwarded = all(is_builtin_method(layer.env_method) for layer in self._layers)
        self._mask_method = get_vec_mask_method(venv) if self.reads_masks else None
        self._mask_adapter = None
        if not self.reads_masks or self._mask_method:
            return
        if base and is_forwarded and base.action_space == self.action_space:
            base.set_reads_masks(True)
            self._mask_adapter = base.adapter
        elif venv.has_attr(MASK_METHOD):
            self._mask_method = lambda: venv.env_method(MASK_METHOD)

    def _get_current_masks(self, reset_flags: list[bool]) -> Any:
        """Return each env's mask for its next action, or None where there is none."""
        if self._mask_method:
            return self._mask_method()
        masks = self._mask_adapter.get_current_masks() if self._mask_adapter else None
        if masks is not None or self._mask_adapter or not self.reads_masks:
            return [None] * self.n_envs if masks is None else masks
        reset_infos = getattr(self._venv, "reset_infos", None) or [{}] * self.n_envs
        infos = (reset_infos[index] if is_reset else self._infos[index] for index, is_reset in enumerate(reset_flags))
        return [(info or {}).get(MASK_KEY) for info in infos]

    def _get_final_mask(self, index: int) -> Any:
        source = self._mask_adapter
        if source is None or source.masks is None:
            return self._infos[index].get(MASK_KEY) if self.reads_masks else None
        return None if source.step_type[0, index] > TRUNCATED else source.masks[0, index] != 0

    def _reset_envs(self, seeds: list[int] | None) -> None:
        self._select_mask_source()
        if seeds is not None:
            self._venv.seed(seeds[0] % 2**30)  # the modulo prevents overflow in a VecEnv that adds to it as an int32
            if self.base:
                self.base.set_seeds(seeds)
        obs = self._venv.reset()
        self._call_count = self.base.call_count if self.base else 0
        self._is_reset_pending = [False] * self.n_envs
        masks = self._get_current_masks([True] * self.n_envs)
        for index in range(self.n_envs):
            self._record_reset(index, self._select_obs(obs, index), masks[index])

    def _select_obs(self, obs: Any, index: int) -> Any:
        try:
            return select_env_obs(obs, index)
        except (IndexError, TypeError) as error:
            hint = "A VecEnv's reset returns only the observations, and each array has one row per env."
            raise self.make_env_error(index, "no observation", hint) from error

    def _step_envs(self, actions: Any) -> None:
        obs, rewards, dones, self._infos = self._check_step_result(self._venv.step(np.array(actions)))
        self._call_count = self.base.call_count if self.base else 0
        if self.base:
            raw_rewards = self.base.adapter.float64_rewards
        else:
            raw_rewards = (self._normalizers[-1].old_reward if self._normalizers else rewards).tolist()
        masks = self._get_current_masks(dones)
        for index, is_done in enumerate(dones):
            current_obs = self._select_obs(obs, index)
            if self._is_reset_pending[index]:
                self.step_type[0, index], self._is_reset_pending[index] = ABSENT, False
                self._record_reset(index, current_obs, masks[index])
            elif not is_done:
                self._record_transition(index, current_obs, raw_rewards[index], False, False, masks[index])
            else:
                self._record_episode_end(index, current_obs, raw_rewards[index])
                if not self._is_reset_pending[index]:
                    self._record_reset(index, current_obs, masks[index])
        self.reward[0], self.float64_rewards = rewards, rewards.tolist()

    def _check_step_result(self, result: Any) -> tuple[Any, np.ndarray, list[bool], Any]:
        try:
            obs, rewards, dones, infos = result
            infos = infos if len(infos) else [{}] * self.n_envs
            if len(infos) != self.n_envs:
                raise ValueError(f"it has {len(infos)} infos")
            dones = np.asarray(dones, bool).reshape(self.n_envs).tolist()
            return obs, np.asarray(rewards, float).reshape(self.n_envs), dones, infos
        except (TypeError, ValueError) as error:
            expected = f"(obs, rewards, dones, infos), each with {self.n_envs} entries"
            raise EnvError(f"{type(self._venv).__name__}.step_wait must return {expected}: {error}.") from error

    def _record_episode_end(self, index: int, current_obs: Any, reward: float) -> None:
        info = self._infos[index]
        final_obs, is_truncated = info.get(FINAL_OBS_KEY), bool(info.get(TRUNCATED_KEY))
        try:
            if final_obs is None:
                raise self.make_env_error(index, "no final observation")
            self._write_obs(0, index, final_obs)
        except EnvError as error:
            if is_truncated:
                raise EnvError(f"{error} {_FINAL_OBS_HINT}") from error
            final_obs = current_obs  # a placeholder, as a terminal observation's value is zero
        self._record_transition(index, final_obs, reward, not is_truncated, is_truncated, self._get_final_mask(index))
        self.successes += read_success(info)
        self._is_reset_pending[index] = bool(info.get(RESET_PENDING_KEY))
