"""Runs a tabular learner. The adapter's checks cost more than an update, so a single env's common steps bypass it."""

import contextlib
import time
from bisect import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.list_adapter import ListEnvAdapter
from bellmax.envs.masks import MASK_KEY
from bellmax.envs.tabular_states import FeatureEncoder, StateIndexer
from bellmax.envs.toy_text import ToyTextDynamics
from bellmax.errors import DivergenceError, EnvError
from bellmax.learners.tabular import LegalActions, TabularClosures, TabularLearner
from bellmax.loops.base import TrainLoop
from bellmax.prng import BufferedRandom
from bellmax.timestep import ABSENT, FIRST, TERMINAL, TRUNCATED_NO_MASK

_HINT = "Off-policy learning with linear features can diverge: use Sarsa, or other features."
_NO_RESULT: Any = object()
_REWARD_TYPES = frozenset([float, int, np.float64, np.float32, np.int64])


class TabularLoop(TrainLoop):
    # Maps a step count to epsilon, the learning rate, and the step count at which they next change.
    schedule: Callable[[int], tuple[float, float, int]]

    def __init__(
        self, learner: TabularLearner, encoder: StateIndexer | FeatureEncoder, adapter: EnvAdapter, rng: BufferedRandom
    ) -> None:
        self.env_adapter, self.random = adapter, rng
        self.vector_steps = self.updates = 0  # since this loop was created
        self.states: list[Any] = [0] * adapter.n_envs
        self.actions = [0] * adapter.n_envs
        self._learner, self._state_encoder = learner, encoder
        # Validated observations and masks, keyed both by `_to_hashable` and by their bytes in the adapter.
        self._states_by_obs: dict[Any, int] = {}
        self._legal_by_mask: dict[Any, LegalActions] = {}
        self._can_bypass = type(adapter) is ListEnvAdapter and adapter.n_envs == 1 and isinstance(encoder, StateIndexer)
        has_dynamics = self._can_bypass and ToyTextDynamics.supports_env(adapter.envs[0])
        self._dynamics = ToyTextDynamics(adapter.envs[0]) if has_dynamics else None
        self._legal_by_state: list[LegalActions] = []
        self._env_rng: BufferedRandom | None = None  # buffers the env's generator during `_run_simulated_steps`

    def start_episodes(self) -> None:
        epsilon, rate, _ = self.schedule(self.env_adapter.step_count)
        self._process_timestep(self._learner.make_functions(self.random.next_uniform, epsilon, rate))
        self.has_started, self.vector_steps = True, self.vector_steps + 1

    def run_steps(self, max_vector_steps: int, last_step: int, deadline: float) -> int:
        adapter, schedule_end = self.env_adapter, 0
        first_vector_step, last_vector_step = self.vector_steps, self.vector_steps + max_vector_steps
        if max_vector_steps > 1 and self._dynamics and not self._dynamics.matches_env():
            self._dynamics = ToyTextDynamics(adapter.envs[0])
        while self.vector_steps < last_vector_step and self._can_continue(last_step, deadline):
            if (step_count := adapter.step_count) >= schedule_end:
                epsilon, rate, schedule_end = self.schedule(step_count)
                functions = self._learner.make_functions(self.random.next_uniform, epsilon, rate)
            # The last step goes through the adapter, from which callbacks read it.
            count = min(last_vector_step - self.vector_steps - 1, last_step - step_count - 1, schedule_end - step_count)
            if count and self._dynamics:
                self._run_simulated_steps(self._dynamics, functions, count)
            elif count and self._can_bypass and self.updates:
                self._run_direct_steps(functions, count, deadline)
            else:
                self._rewind_env_rng()
                self._step_with_adapter(functions)
        self._rewind_env_rng()
        return self.vector_steps - first_vector_step

    def _rewind_env_rng(self) -> None:
        if self._env_rng:
            self._env_rng.rewind_unused()
            self._env_rng = None

    def _step_with_adapter(self, functions: TabularClosures, results: list[Any] | None = None) -> None:
        adapter, step_count = self.env_adapter, self.env_adapter.step_count
        try:
            adapter.step(adapter.action_codec.to_step_actions(np.array(self.actions)), results)
            self._process_timestep(functions)
        except BaseException:
            adapter.step_count = step_count
            adapter.require_reset()
            raise
        self.vector_steps += 1

    def _process_timestep(self, functions: TabularClosures) -> None:
        adapter, states, actions, learn_step = self.env_adapter, self.states, self.actions, functions.learn_step
        for index, (step_type, reset_type) in enumerate(zip(*adapter.step_type.tolist(), strict=True)):
            if step_type not in (ABSENT, TRUNCATED_NO_MASK):
                reward, (state, legal) = adapter.float64_rewards[index], self._read_state(0, index)
                if reward - reward:  # NaN or infinite
                    adapter.check_values()
                try:
                    action = learn_step(states[index], actions[index], reward, state, step_type == TERMINAL, legal)
                except FloatingPointError:
                    raise DivergenceError(
                        f"The TD error passed 1e100 at step {adapter.step_count:,}. {_HINT}"
                    ) from None
                states[index], actions[index], self.updates = state, action, self.updates + 1
            if reset_type == FIRST:
                states[index], legal = self._read_state(1, index)
                actions[index] = functions.select_action(states[index], legal)

    def _read_state(self, row: int, index: int) -> tuple[Any, LegalActions]:
        """Return the state and its legal actions, validating only observations and masks that are not cached."""
        adapter, legal = self.env_adapter, self._learner.all_actions
        obs = adapter.obs[row, index : index + 1]
        state = self._states_by_obs.get(key := obs.tobytes())
        if state is None:
            adapter.check_values()
            try:
                (state,) = self._state_encoder.to_states(obs)
            except EnvError:
                raise adapter.make_env_error(index, f"an observation outside {adapter.observation_space}") from None
            if isinstance(self._state_encoder, StateIndexer):
                self._states_by_obs[key] = state
        if adapter.masks is not None:
            mask = adapter.masks[row, index]
            if (key := mask.tobytes()) not in self._legal_by_mask:
                adapter.check_values()
                self._legal_by_mask[key] = LegalActions.from_mask(adapter.action_layout.get_legal_mask(mask != 0))
            legal = self._legal_by_mask[key]
        return state, legal

    def _get_episode_state(self) -> tuple[int, int, float, int]:
        return self.states[0], self.actions[0], self.env_adapter.episode_returns[0], self.env_adapter.episode_lengths[0]

    def _commit_direct_steps(self, step_count: int, state: int, action: int, score: float, length: int) -> None:
        """Write back the result of `step_count` steps that bypassed the adapter."""
        self.vector_steps += step_count
        self.updates += step_count
        self.env_adapter.step_count += step_count
        self.states[0], self.actions[0] = state, action
        self.env_adapter.episode_returns[0], self.env_adapter.episode_lengths[0] = score, length

    def _run_simulated_steps(self, dynamics: ToyTextDynamics, functions: TabularClosures, count: int) -> None:
        """Take `count` steps by sampling the env's transition table, without calling `env.step`."""
        adapter, (select_action, learn_step) = self.env_adapter, functions
        outcomes, max_episode_steps = dynamics.outcomes, dynamics.max_episode_steps
        if not self._legal_by_state:
            mask = dynamics.env.action_mask if adapter.masks is not None else None
            self._legal_by_state = [
                LegalActions.from_mask(mask(state)) if mask else self._learner.all_actions
                for state in range(len(outcomes))
            ]
        self._env_rng = self._env_rng or BufferedRandom(dynamics.env.np_random)
        legal, next_uniform = self._legal_by_state, self._env_rng.next_uniform
        state, action, score, length = self._get_episode_state()
        for _ in range(count):
            (probabilities, results), uniform = outcomes[state][action], next_uniform()
            state_t, reward, terminated = results[bisect(probabilities, uniform) if probabilities else 0]
            action = learn_step(state, action, reward, state_t, terminated, legal[state_t])
            state = state_t
            score += reward
            length += 1
            if terminated or length == max_episode_steps:
                adapter.record_episode(0, score, length)
                state, score, length = bisect(dynamics.initial_state_cdf, next_uniform()), 0.0, 0
                action = select_action(state, legal[state])
        dynamics.set_env_state(state, length)
        self._commit_direct_steps(count, state, action, score, length)

    def _run_direct_steps(self, functions: TabularClosures, count: int, deadline: float) -> None:
        """Call `env.step` directly. Stop at an episode end or an uncached value, and pass that step to the adapter."""
        adapter: Any = self.env_adapter
        step, learn_step, now = adapter.envs[0].step, functions.learn_step, time.monotonic
        codec, is_masked, reads_masks = adapter.action_codec, adapter.masks is not None, adapter.reads_masks
        first_action = None if codec.shape else codec.ranges[0].start
        states, legal = self._states_by_obs, self._learner.all_actions
        state, action, score, length = self._get_episode_state()
        step_count, key, mask, result = 0, None, None, _NO_RESULT
        try:
            while step_count < count and not self.is_stop_requested and now() < deadline:
                result = step(codec.to_env(action) if first_action is None else action + first_action)
                try:
                    key, reward, terminated, truncated, info = result
                    if terminated or truncated or type(reward) not in _REWARD_TYPES or reward - reward:
                        key = None
                        break
                    key = key if type(key) is int else _to_hashable(key)
                    if is_masked:
                        mask = _to_hashable(adapter.get_mask(0, info, result[0]))
                        legal = self._legal_by_mask[mask]
                    elif info and reads_masks and MASK_KEY in info:
                        break
                    state_t = states[key]
                except KeyError:
                    break
                except (AttributeError, TypeError, ValueError):
                    key = None
                    break
                reward, result = float(reward), _NO_RESULT
                action = learn_step(state, action, reward, state_t, False, legal)
                state = state_t
                score += reward
                length += 1
                step_count += 1
        except BaseException:
            adapter.require_reset()
            raise
        finally:
            self._commit_direct_steps(step_count, state, action, score, length)
        if result is not _NO_RESULT:
            self._step_with_adapter(functions, [result])
            if key is not None:
                with contextlib.suppress(TypeError):  # an unhashable key, such as an OrderedDict, is never cached
                    states[key], self._legal_by_mask[mask] = self._read_state(0, 0)


def _to_hashable(value: Any) -> Any:
    """Convert an observation or a mask to a dict key."""
    value_type = type(value)
    if value_type is np.ndarray:
        return value.tobytes()
    if value_type is list or value_type is tuple:
        return tuple([item if type(item) is int else _to_hashable(item) for item in value])
    if value_type is dict:
        return *value, *[item if type(item) is int else _to_hashable(item) for item in value.values()]
    return value
