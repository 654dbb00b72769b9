"""The interface through which loops and evaluations step every type of env."""

import functools
import warnings
import weakref
from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

from bellmax.envs.actions import BoxCodec, DiscreteCodec, make_action_codec
from bellmax.envs.adapter_masks import record_final_mask, record_mask
from bellmax.envs.atari_scores import AtariGameSpec
from bellmax.envs.attributes import get_member_attributes
from bellmax.envs.episodes import Episode, EpisodeTracker, MonitorType, find_monitor_type
from bellmax.envs.frame_stack import get_stack_size
from bellmax.envs.masks import DISABLE_MASKS_HINT, MASK_KEY, has_obs_mask
from bellmax.envs.remote_env import call_on_env, get_env_label
from bellmax.envs.timestep_arrays import TimeStepArrays
from bellmax.errors import EnvError
from bellmax.networks.composite import CompositeEncoding
from bellmax.timestep import ABSENT, FIRST, LIFE_LOST, MID, TERMINAL, TRUNCATED

_adapters_by_env: "weakref.WeakValueDictionary[int, EnvAdapter]" = weakref.WeakValueDictionary()  # by id(env)
_FLAG_VALUES = (False, True, None)  # compared with ==, so 0, 1 and NumPy's and JAX's scalars match


class EnvAdapter(TimeStepArrays, EpisodeTracker, ABC):
    """Steps `n_envs` envs with autoreset, and records the results in the arrays and statistics of its bases.

    A subclass implements `_reset_envs` and `_step_envs`, and passes each result to `_record_reset` or
    `_record_transition`.

    Attributes:
        is_thread_agnostic: Whether the envs are known to work on a thread other than the caller's.
        supports_step_async: Whether `step_async` is implemented.
        is_step_pending: Whether `step_async` has been called, and the matching `step` has not.
        terminal_on_life_loss: Whether a step at which `info["lives"]` decreases has the type LIFE_LOST.
        reads_masks: Whether action masks are read from the envs.
        log_interval_scale: Scales the step intervals of health checks and metrics rows, for very fast envs.
        stack_size: The number of stacked frames in an observation, or 1.
        game: The specification of an Atari game, or None.
        env_label: The first env's id or class name.
        float64_rewards: The last rewards as Python floats, without the rounding to float32.
        reset_options: Each env's `options` for the next `reset`, which clears them. A VecEnv shares this list.
        reset_infos: Each env's info from its last reset. A VecEnv shares this list.
    """

    is_thread_agnostic = supports_step_async = is_step_pending = False
    terminal_on_life_loss = reads_masks = False
    log_interval_scale = 1

    def __init__(self, envs: list[Any], n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        TimeStepArrays.__init__(self, n_envs, observation_space, action_space)
        EpisodeTracker.__init__(self, n_envs)
        self.envs = envs
        members = envs[0].unwrapped.envs if isinstance(envs[0].unwrapped, SyncVectorEnv) else envs
        self._env_ids = [id(env.unwrapped) for env in members]
        self.stack_size = 1 if isinstance(self._encoding, CompositeEncoding) else min(map(get_stack_size, envs))
        game = getattr(members[0].unwrapped, "game", None)
        self.game = game if isinstance(game, AtariGameSpec) else None
        self.env_label: str = self.game.rom if self.game else call_on_env(members[0], get_env_label)
        self._lives = np.zeros(n_envs)
        self.float64_rewards = [0.0] * n_envs
        self.actions: Any = []
        self.reset_options: list[dict[str, Any]] = [{}] * n_envs
        self.reset_infos: list[dict[str, Any]] = [{}] * n_envs
        self.has_obs_mask = has_obs_mask(observation_space, action_space)
        self._needs_reset = False  # True during `reset` and `step`, so it remains True if they raise

    @abstractmethod
    def _reset_envs(self, seeds: list[int] | None) -> None: ...

    @abstractmethod
    def _step_envs(self, actions: Any) -> None: ...

    @property
    def env(self) -> Any:
        """The envs as one Gymnasium env or vector env."""
        return self.envs[0]

    def get_infos(self) -> list[dict[str, Any]]:
        """Return each env's info dict from the last step."""
        return [{} for _ in range(self.n_envs)]

    def _get_lives(self) -> Any:
        return [info.get("lives") for info in self.get_infos()]

    def _get_env_states(self) -> list[Any] | None:
        """Return the envs' serializable states, or None if they cannot be saved."""
        return None

    def _restore_envs(self, states: list[Any]) -> bool:
        """Apply the result of `_get_env_states`, and return whether that succeeded."""
        return False

    def _continue_episodes(self, returns: list[float], lengths: list[int]) -> None:
        """Set the totals of the unfinished episodes, after `_restore_envs`."""
        self.episode_returns, self.episode_lengths = list(returns), list(lengths)

    def _find_monitor_type(self) -> MonitorType | None:
        return find_monitor_type(self.get_env_attributes)

    def step_async(self, actions: Any) -> None:
        """Start a step without blocking. The next `step` call must pass the same `actions`."""
        raise NotImplementedError

    @functools.cached_property
    def action_codec(self) -> DiscreteCodec | BoxCodec:
        return make_action_codec(self.action_space)

    @property
    def max_episode_steps(self) -> int:
        """An upper bound on an episode's length, from the TimeLimit wrappers or else the spec. 0 if there is none."""
        limits = [limit for limit in self.get_env_attributes("_max_episode_steps") if isinstance(limit, Integral)]
        return int(max(limits, default=getattr(self.envs[0].spec, "max_episode_steps", None) or 0))

    def get_env_attributes(self, name: str) -> list[Any]:
        """Return each env's wrapper attribute `name`, or None where it is missing."""
        return [value for env in self.envs for value in get_member_attributes(env, name)]

    def get_state(self, with_envs: bool) -> dict[str, Any]:
        """Return the episode statistics for a checkpoint, and the envs' states if `with_envs`."""
        return {
            "episodes": self.episode_count,
            "recent": list(self.recent_episodes),
            "successes": list(self.successes),
            "scores": list(self.episode_returns),
            "lengths": list(self.episode_lengths),
            "envs": self._get_env_states() if with_envs else None,
        }

    def restore_state(self, state: dict[str, Any]) -> bool:
        """Apply the result of `get_state` after a `reset`, and return whether the unfinished episodes continue."""
        self.episode_count = state["episodes"]
        self.recent_episodes.extend(Episode(*episode) for episode in state["recent"])
        self.successes.extend(state.get("successes", ()))
        if state["envs"] is None:
            return False
        if not self._restore_envs(state["envs"]):
            self.require_reset()
            return False
        self._continue_episodes(state["scores"], state["lengths"])
        return True

    @property
    def is_state_current(self) -> bool:
        """Whether the envs are still in the state that this adapter last recorded."""
        return not self._needs_reset and all(_adapters_by_env.get(env_id) is self for env_id in self._env_ids)

    def acquire_envs(self) -> None:
        """Become the envs' owner, which makes `is_state_current` False for any other adapter of the same envs."""
        _adapters_by_env.update(dict.fromkeys(self._env_ids, self))

    def require_reset(self) -> None:
        self._needs_reset = True

    def reset(self, seeds: list[int] | None) -> None:
        """Reset every env, with one of `seeds` each, and discard the unfinished episodes."""
        self._needs_reset = True
        for array in (self.obs, self.reward, self._lives):
            array.fill(0)
        self.step_type[0], self.step_type[1] = ABSENT, FIRST
        self._clear_current_episodes()
        self._reset_envs(seeds)
        self.reset_options[:] = [{}] * self.n_envs
        if not self.has_been_reset:
            self.monitor_type = self._find_monitor_type()
            self._warn_of_unused_mask()
        self.has_been_reset = True
        self.acquire_envs()
        self._needs_reset = False

    def step(self, actions: Any, results: list[Any] | None = None) -> None:
        """Step each env with its element of `actions`, or record `results` if the caller has stepped the envs."""
        self._needs_reset = True
        self.actions, self._step_results = actions, results
        self.step_type[1].fill(ABSENT)
        self._step_envs(self.actions)
        if self.terminal_on_life_loss:
            self._mark_lost_lives()
        if self.monitor_type is not None:
            self._ended_indices = []
            if self._pending_segments:
                self._resolve_segments(self.step_type, self.get_infos(), self.get_env_attributes)
        self._needs_reset = False

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def get_episode_ends(self) -> list[int]:
        """Return the indices of the envs whose episode, now in `last_episodes`, ended in the last step."""
        if self.monitor_type is not None:
            return self._ended_indices
        return [index for index, step_type in enumerate(self.step_type[0].tolist()) if step_type >= TRUNCATED]

    def _warn_of_unused_mask(self) -> None:
        space = self.observation_space
        if self.reads_masks and self.masks is None and isinstance(space, gym.spaces.Dict) and MASK_KEY in space.spaces:
            warnings.warn(
                f"observation[{MASK_KEY!r}] is not used as a mask: {space[MASK_KEY]} does not have one entry for each "
                f"action of {self.action_space}. {DISABLE_MASKS_HINT}",
                stacklevel=1,
            )

    def _mark_lost_lives(self) -> None:
        lives = np.array(self._get_lives(), float)
        is_running = self.step_type[0] == MID
        if np.isnan(lives[is_running]).any():
            raise EnvError('terminal_on_life_loss=True requires info["lives"] in every step.')
        self.step_type[0, is_running & (lives < self._lives)] = LIFE_LOST
        self._lives = np.where(is_running, lives, 0)

    def _record_reset(self, index: int, obs: Any, mask: Any = None) -> None:
        self._write_obs(1, index, obs)
        self.step_type[1, index] = FIRST
        if mask is None and self.has_obs_mask and self.reads_masks:
            mask = obs[MASK_KEY]
        if mask is not None or self.masks is not None:
            record_mask(self, 1, index, mask)

    def _record_transition(
        self, index: int, obs: Any, reward: Any, terminated: Any, truncated: Any, mask: Any = None
    ) -> bool:
        """Record the result of env `index`'s `step`, and return `terminated or truncated`."""
        self._write_obs(0, index, obs)
        if type(reward) is not float:
            try:
                reward = float(np.asarray(reward).item())
            except (TypeError, ValueError) as error:
                raise self.make_env_error(index, f"the reward {reward!r}") from error
        self.reward[0, index] = self.float64_rewards[index] = reward
        self.step_type[0, index] = TERMINAL if terminated else TRUNCATED if truncated else MID
        self.step_count += 1
        self.episode_returns[index] += reward
        self.episode_lengths[index] += 1
        if not (terminated or truncated):
            if mask is not None or self.masks is not None:
                record_mask(self, 0, index, obs[MASK_KEY] if mask is None and self.has_obs_mask else mask)
            return False
        if type(terminated) is not bool or type(truncated) is not bool:
            self._check_flags(index, terminated, truncated)
        length = self.episode_lengths[index]
        if self.masks is not None:
            record_final_mask(self, index, obs[MASK_KEY] if mask is None and self.has_obs_mask else mask, length)
        if self.monitor_type is None:
            self.record_episode(index, self.episode_returns[index], length)
        else:
            self._end_segment(index, self.episode_returns[index], length)
        self.episode_returns[index], self.episode_lengths[index] = 0.0, 0
        return True

    def _check_flags(self, index: int, terminated: Any, truncated: Any) -> None:
        """Raise EnvError unless both flags are booleans. Any other value, NaN included, would end the episode."""
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            if getattr(flag, "size", 1) != 1 or flag not in _FLAG_VALUES:
                raise self.make_env_error(index, f"{name}={flag!r}", f"{name} must be True or False.")
