"""The adapter of pure-JAX envs. It steps them for evaluation, and `DeviceLoop` steps them for training."""

import functools
import secrets
from typing import Any

import jax
import numpy as np

from bellmax.compilation import programs
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.episodes import Episode
from bellmax.envs.jax_batch import JaxEnvBatch, JaxEnvState
from bellmax.envs.jax_envs import NO_TIME_LIMIT, JaxEnv
from bellmax.timestep import FIRST, TimeStep


@functools.lru_cache(maxsize=16)
def _compile_step(batch: JaxEnvBatch) -> Any:
    return programs.compile_unoptimized(batch.step, jax.devices("cpu")[0])


class JaxEnvAdapter(EnvAdapter):
    log_interval_scale = 10
    env_state: JaxEnvState
    initial_env_state: JaxEnvState  # the state before the last reset, which the loop replays

    def __init__(self, env: JaxEnv, n_envs: int) -> None:
        super().__init__([env], n_envs, env.observation_space, env.action_space)

    @functools.cached_property
    def env_batch(self) -> JaxEnvBatch:
        return JaxEnvBatch(self.envs[0], self.n_envs, self.recent_episodes.maxlen or 1)

    @property
    def max_episode_steps(self) -> int:
        return 0 if self.env.max_episode_steps == NO_TIME_LIMIT else self.env.max_episode_steps

    def _reset_envs(self, seeds: list[int] | None) -> None:
        seed = np.random.SeedSequence(seeds or secrets.randbits(64)).generate_state(2)
        self.env_state = self.initial_env_state = self.env_batch.init_state(seed)
        self._step_envs([self.env.make_example_action()] * self.n_envs)

    def _step_envs(self, actions: Any) -> None:
        actions = np.asarray(actions, self.env.make_example_action().dtype)
        state, timestep = jax.device_get(_compile_step(self.env_batch)(self.env_state, actions))
        self.step_count += int((timestep.step_type[0] > FIRST).sum())
        self.sync_state(state, timestep)

    def sync_state(self, state: JaxEnvState, timestep: TimeStep) -> None:
        """Update the arrays and statistics after one or more vector steps, of which `timestep` was the last."""
        self.obs[...], self.reward[...], self.step_type[...] = timestep[:3]
        self.float64_rewards = timestep.reward[0].tolist()
        old_count, count, recent = self.env_state.episode_count, state.episode_count, state.recent_episodes
        indices = range(max(old_count, count - len(recent)), count)
        self.recent_episodes.extend(_to_episodes(recent.take(indices, axis=0, mode="wrap")) if indices else ())
        self.episode_count += int(count - old_count)
        self.last_episodes = _to_episodes(state.last_episodes)
        self.env_state = state._replace(episode_count=count % len(recent))  # prevents an int32 overflow
        returns, lengths = state.current_episodes.T
        self.episode_returns, self.episode_lengths = returns.tolist(), lengths.astype(int).tolist()

    def _get_env_states(self) -> list[Any]:
        return [np.array(leaf) for leaf in jax.tree.leaves(self.env_state)]

    def _restore_envs(self, states: list[Any]) -> bool:
        leaves, tree = jax.tree.flatten(self.env_state)
        if [np.shape(state) for state in states] != [leaf.shape for leaf in leaves]:
            return False
        self.env_state = jax.tree.unflatten(tree, [np.array(s, x.dtype) for s, x in zip(states, leaves, strict=True)])
        return True


def _to_episodes(rows: np.ndarray) -> list[Episode]:
    return [Episode(score, int(length)) for score, length in rows.tolist()]
