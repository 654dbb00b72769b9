import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from probes import CounterEnv, EpisodicLife

from bellmax import QLearning, evaluate_policy
from bellmax.common.monitor import Monitor
from bellmax.common.vec_env import DummyVecEnv, SubprocVecEnv
from bellmax.errors import SettingError
from bellmax.inference import evaluation


class FirstActionModel:
    def predict(self, obs, deterministic):
        return np.zeros(len(obs), int), None


def make_counter_envs(*lengths, mode=AutoresetMode.NEXT_STEP):
    return VectorWrapper(SyncVectorEnv([lambda n=n: CounterEnv(n) for n in lengths], autoreset_mode=mode))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_divided_equally_among_envs(mode):
    returns, lengths = evaluate_policy(
        FirstActionModel(), make_counter_envs(1, 4, mode=mode), 6, return_episode_rewards=True
    )
    assert sorted(zip(returns, lengths, strict=True)) == [(1, 1)] * 3 + [(10, 4)] * 3
    assert evaluate_policy(FirstActionModel(), make_counter_envs(1, 4, mode=mode), 6) == (5.5, 4.5)


def test_a_non_terminating_env_is_capped_by_default_with_a_warning(monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_UNLIMITED_EPISODE_STEPS", 27_010)
    with pytest.warns(UserWarning, match="1 of 1 episodes were truncated"):
        result = evaluate_policy(FirstActionModel(), CounterEnv(-1), 1)
    assert (result.capped, result.lengths, result.returns) == (1, [27_000], [sum(range(27_001))])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_episodes_that_reach_the_cap_are_truncated(mode):
    result = evaluate_policy(
        FirstActionModel(), make_counter_envs(-1, 5, 7, mode=mode), 9, warn=False, max_episode_steps=5
    )
    assert (result.capped, result.returns) == (6, [15] * 9)


def test_a_seed_reproduces_the_episodes():
    first, repeat, other = (
        evaluate_policy(FirstActionModel(), "CartPole-v1", 40, seed=seed).returns for seed in (1, 1, 2)
    )
    assert first == repeat != other and len(first) == 40


def test_a_mean_below_reward_threshold_raises():
    with pytest.raises(AssertionError, match="threshold"):
        evaluate_policy(FirstActionModel(), CounterEnv(), reward_threshold=7)


def test_a_long_episode_without_a_time_limit_is_played_to_its_end():
    result = evaluate_policy(FirstActionModel(), CounterEnv(35_040), 1)
    assert (result.capped, result.lengths) == (0, [35_040])


ENV_CONTAINERS = {
    "env": lambda make_env: make_env(),
    "vec_env": lambda make_env: DummyVecEnv([make_env] * 2),
    "worker": lambda make_env: SubprocVecEnv([make_env]),
    "async": lambda make_env: AsyncVectorEnv([make_env], context="fork"),
} | {
    mode.name: lambda make_env, mode=mode: VectorWrapper(SyncVectorEnv([make_env] * 2, autoreset_mode=mode))
    for mode in AutoresetMode
}


class StableBaselinesMonitor(gym.Wrapper):
    """Has the attributes and the info of Stable-Baselines3's Monitor, which is not a dependency."""

    episode_times = ()

    def reset(self, **options):
        self.rewards = []
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        self.rewards.append(reward)
        info = {"episode": {"r": sum(self.rewards), "l": len(self.rewards)}} if terminated or truncated else {}
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize(
    ("container", "monitor"),
    [*((name, Monitor) for name in ENV_CONTAINERS), ("env", RecordEpisodeStatistics), ("env", StableBaselinesMonitor)],
)
def test_monitor_episodes_are_counted_up_to_an_inner_time_limit(container, monitor, monkeypatch):
    monkeypatch.setattr(evaluation, "DEFAULT_MAX_EPISODE_STEPS", 3)
    monkeypatch.setattr(evaluation, "_MAX_UNLIMITED_EPISODE_STEPS", 3, raising=False)
    env = ENV_CONTAINERS[container](lambda: EpisodicLife(monitor(TimeLimit(CounterEnv(-1), 6))))
    try:
        result = evaluate_policy(FirstActionModel(), env, 3)
    finally:
        env.close()
    assert (result.capped, result.returns, result.lengths) == (0, [21] * 3, [6] * 3)


@pytest.mark.parametrize("container", ["env", *(mode.name for mode in AutoresetMode)])
def test_an_episode_that_a_wrapper_above_the_monitor_ends_is_counted(container):
    env = ENV_CONTAINERS[container](lambda: TimeLimit(Monitor(CounterEnv(-1)), 2))
    assert evaluate_policy(FirstActionModel(), env, 3, return_episode_rewards=True) == ([3] * 3, [2] * 3)


def test_training_statistics_count_the_monitors_episodes():
    game = gym.wrappers.TransformObservation(CounterEnv(6), lambda _: 0, gym.spaces.Discrete(1))
    model = QLearning(EpisodicLife(Monitor(game)), seed=0).learn(20)
    assert model.metrics()["return_mean"] == 21


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_callback_sees_only_the_steps_of_counted_episodes(mode):
    steps = []
    evaluate_policy(
        FirstActionModel(), make_counter_envs(1, 10, mode=mode), 4, callback=lambda values, _: steps.append(values)
    )
    assert (len(steps), sum(step["done"] for step in steps)) == (22, 4)


class GlobalNoiseEnv(CounterEnv):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random() + random.random(), *rest


def test_a_seed_covers_the_global_generators_and_leaves_their_states_unchanged():
    python_state, numpy_state = random.getstate(), np.random.get_state()
    first, repeat, other = (
        evaluate_policy(FirstActionModel(), GlobalNoiseEnv, 2, seed=seed).returns for seed in (1, 1, 2)
    )
    assert first == repeat != other
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_a_negative_seed_is_rejected():
    with pytest.raises(SettingError, match="seed must be"):
        evaluate_policy(None, "CartPole-v1", seed=-1)
