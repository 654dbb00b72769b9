"""Continued training: repeated `learn` calls, loaded models, `set_env`, and counters beyond 32 bits."""

import random

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    ONE_STEP_SETTINGS,
    TINY_SETTINGS,
    CounterEnv,
    DelayedChoiceEnv,
    ProbeEnv,
    TwoStepEnv,
    get_stored_transitions,
    get_weights,
)

from bellmax import DQN, QLearning, load, resume
from bellmax.checkpoints import model_file
from bellmax.errors import EnvError
from bellmax.training import resources


def get_target_kernel(model):
    return model.get_parameters()["target_params"]["output/kernel"]


@pytest.mark.parametrize("should_reload", [False, True])
@pytest.mark.parametrize("should_reset", [False, True])
@pytest.mark.unoptimized
@pytest.mark.slow
def test_periodic_counters_persist_across_learn_calls_and_loads(should_reload, should_reset, tmp_path):
    model = DQN("MlpPolicy", CounterEnv, target_update_interval=100, train_freq=4, **TINY_SETTINGS)
    targets = {get_target_kernel(model).tobytes()}
    for _ in range(6):
        model.learn(50, reset_num_timesteps=should_reset)
        targets.add(get_target_kernel(model).tobytes())
        if should_reload:
            model.save(tmp_path / "model")
            model = load(tmp_path / "model", CounterEnv)
    assert (len(targets) - 1, model.num_updates) == (3, (300 - 20) // 4)


@pytest.mark.parametrize("should_reset", [False, True])
@pytest.mark.unoptimized
@pytest.mark.slow
def test_loaded_model_does_not_repeat_warmup(should_reset, tmp_path):
    settings = TINY_SETTINGS | {"learning_starts": 500, "exploration_initial_eps": 0, "learning_rate": 1e-2}
    with pytest.warns(UserWarning, match="makes no update"):
        DQN("MlpPolicy", TwoStepEnv, **settings).learn(500).save(tmp_path / "model")
    model = load(tmp_path / "model", TwoStepEnv).learn(500, reset_num_timesteps=should_reset)
    assert model.num_updates == 125
    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="makes no update"):  # a longer warmup uses the trained policy
        model = load(tmp_path / "model", TwoStepEnv, learning_starts=5000).learn(100, reset_num_timesteps=should_reset)
    assert model.metrics()["return_mean"] == 3


@pytest.mark.parametrize(
    "make_model",
    [lambda env: DQN("MlpPolicy", env, **TINY_SETTINGS), lambda env: QLearning(env, policy="LinearPolicy")],
)
def test_resetting_step_count_resets_episode_statistics(make_model):
    env = CounterEnv()
    model = make_model(env).learn(60)
    env.length = 5
    assert [model.learn(50).metrics()[name] for name in ("episodes", "length_mean")] == [10, 5]


@pytest.mark.unoptimized
@pytest.mark.slow
def test_loaded_replay_buffer_sets_the_return_range(tmp_path):
    settings = TINY_SETTINGS | {"gamma": 0.5, "n_steps": 1, "learning_rate": (1e-2, 0), "exploration_final_eps": 1.0}
    collector = DQN("MlpPolicy", DelayedChoiceEnv, **ONE_STEP_SETTINGS | {"learning_starts": 900}).learn(1000)
    collector.save_replay_buffer(tmp_path / "replay")

    class ZeroRewardEnv(ProbeEnv):
        def reset(self, **options):
            return super().reset(**options)[0] - 1, {}

        def compute_transition(self, action):
            return 2, 0.0, True, False

    model = DQN("MlpPolicy", ZeroRewardEnv, **settings | {"buffer_size": 20_000})
    model.load_replay_buffer(tmp_path / "replay")
    assert_allclose(model.learn(4000).q_values(ProbeEnv.points[:2]), DelayedChoiceEnv.get_true_values(0.5), atol=0.2)


def stack_frames(env=None):
    return gym.wrappers.FrameStackObservation(env or CounterEnv(), 3)


@pytest.mark.parametrize(
    ("first_env", "first_env_count", "second_env", "expected_count"),
    [
        pytest.param(
            stack_frames,
            1,
            lambda: gym.wrappers.TransformObservation(stack_frames(), lambda obs: obs, None),
            102,
            marks=pytest.mark.unoptimized,
        ),
        pytest.param(stack_frames, 2, stack_frames, 102, marks=pytest.mark.unoptimized),
        (CounterEnv, 1, lambda: gym.vector.SyncVectorEnv([CounterEnv] * 3), 103),
    ],
    ids=["undetected stack", "fewer envs", "more envs"],
)
@pytest.mark.slow
def test_set_env_keeps_the_replay_buffer(first_env, first_env_count, second_env, expected_count):
    def list_transitions(model):
        return sorted(
            np.hstack([np.ravel(part) for part in row]).tolist()
            for rows in get_stored_transitions(model)
            for row in rows
        )

    model = DQN("MlpPolicy", first_env, n_envs=first_env_count, **ONE_STEP_SETTINGS).learn(100)
    before = list_transitions(model)
    model.set_env(second_env(), force_reset=True)
    after = list_transitions(model.learn(2, reset_num_timesteps=False))
    assert len(after) == expected_count and all(after.count(row) >= before.count(row) for row in before)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_set_env_with_low_memory_does_not_shrink_the_replay_buffer(monkeypatch):
    model = DQN("MlpPolicy", CounterEnv, **TINY_SETTINGS | {"buffer_size": None}).learn(100)
    monkeypatch.setattr(resources, "_DEFAULT_BUFFER_BYTES", 2**10)
    model.set_env(CounterEnv)
    assert model.learn(10, reset_num_timesteps=False).replay_buffer.size() == 110


def test_rejected_env_is_not_recorded_in_the_run(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS)
    with pytest.raises(EnvError, match="was built for"):
        model.set_env("Acrobot-v1")
    model.learn(100, checkpoint_dir=tmp_path)
    assert resume(tmp_path, total_timesteps=120).num_timesteps == 120


def test_counters_continue_beyond_32_bits(tmp_path):
    DQN("MlpPolicy", CounterEnv, **TINY_SETTINGS).learn(100).save(tmp_path / "model")
    description, arrays = model_file.read_file(tmp_path / "model")
    description["clock"] |= {"steps": 2**32 - 40, "ticks": 2**31 - 40}
    model_file.write_file(tmp_path / "model", description, {**arrays, "learner/updates": np.int32(2**30 - 10)})
    model, rates = load(tmp_path / "model", CounterEnv), []
    model.learn(100, lambda *_: rates.append(model.metrics()["learning_rate"]), reset_num_timesteps=False)
    model.save(tmp_path / "model")
    model = load(tmp_path / "model", CounterEnv).learn(100, reset_num_timesteps=False)
    assert (model.num_timesteps, model.num_updates) == (2**32 + 160, 2**30 + 40)
    assert rates[49] == pytest.approx(5e-4) and np.isfinite(get_weights(model)).all()


def test_seed_applies_to_global_random_generators():
    class GlobalRandomEnv(ProbeEnv):
        def compute_transition(self, action):
            return np.random.randint(3), random.random(), False, self.time == 3

    first, second = (DQN("MlpPolicy", GlobalRandomEnv, **TINY_SETTINGS) for _ in range(2))
    assert (random.random(), np.random.random()) == (random.Random(0).random(), np.random.RandomState(0).random())
    assert_array_equal(get_weights(first.learn(100)), get_weights(second.learn(100)))
    state = random.getstate()
    DQN("MlpPolicy", CounterEnv, **TINY_SETTINGS | {"seed": None}).learn(30)
    assert random.getstate() == state


@pytest.mark.slow
def test_resumed_run_keeps_its_thread_count(tmp_path, monkeypatch):
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).learn(100, checkpoint_dir=tmp_path)
    monkeypatch.setattr("loky.cpu_count", lambda: 7)
    assert resume(tmp_path, total_timesteps=120).n_threads == 1
