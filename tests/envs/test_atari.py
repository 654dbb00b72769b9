"""Atari preprocessing and training, with the ALE emulator."""

import sys

import gymnasium as gym
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from probes import get_weights

from bellmax import DQN, PPO, BaseCallback, CnnPolicy, evaluate_policy, load, make_atari
from bellmax.envs.atari_ids import is_atari, parse_atari_id
from bellmax.envs.atari_scores import load_baseline_scores
from bellmax.errors import EnvError, SettingError

SETTINGS = {
    "policy_kwargs": {"torso": "small", "features_dim": 16},
    "batch_size": 4,
    "train_freq": 20,
    "gradient_steps": 1,
}
SETTINGS |= {"buffer_size": 300, "prioritized": True, "learning_starts": 20, "seed": 0}


@pytest.mark.parametrize(
    ("env_id", "rom", "sticky"),
    [
        ("BreakoutNoFrameskip-v4", "breakout", 0),
        ("BreakoutNoFrameskip-v0", "breakout", 0.25),
        ("Breakout-v4", "breakout", 0),
        ("ALE/SpaceInvaders-v5", "space_invaders", 0.25),
        ("ale_py:ALE/Pong-v5", "pong", 0.25),
        ("breakout", "breakout", 0),
        ("MsPacman", "ms_pacman", 0),
    ],
)
def test_env_id_determines_rom_and_sticky_actions(env_id, rom, sticky):
    assert is_atari(env_id)
    assert parse_atari_id(env_id) == (rom, sticky)
    if env_id in gym.registry:
        assert gym.spec(env_id).kwargs["repeat_action_probability"] == sticky


def test_non_atari_ids_and_invalid_arguments_are_rejected(monkeypatch):
    monkeypatch.setitem(gym.registry, "Pong-v7", gym.envs.registration.EnvSpec("Pong-v7", "mine:Pong"))
    assert not any(map(is_atari, ["CartPole-v1", "CartPole", "Pong-v7", "Pong", "mine:Breakout-v4"]))
    with pytest.raises(EnvError, match="Did you mean 'breakout'"):
        make_atari("BrekoutNoFrameskip-v4")
    with pytest.raises(SettingError, match="n_envs"):
        make_atari("pong", 0)
    env = make_atari("pong")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(EnvError, match="from 0 to 5"):
        env.step(6)
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(EnvError, match=r"pip install '\.\[atari\]'"):
        DQN(CnnPolicy, "PongNoFrameskip-v4")


@pytest.mark.parametrize("env_id", ["BreakoutNoFrameskip-v4", "ALE/Breakout-v5"])
def test_frame_skip_is_applied_once_and_episodes_span_all_lives(env_id):
    env = make_atari(env_id)
    obs, info = env.reset(seed=0)
    assert obs.shape == (4, 84, 84) and obs in env.observation_space and (obs == obs[0]).all()
    frame, lives, terminated = info["episode_frame_number"], {info["lives"]}, False
    for _ in range(1000):
        previous_obs = obs
        obs, _, terminated, _, info = env.step(2)
        assert_array_equal(obs[:-1], previous_obs[1:])
        lives.add(info["lives"])
        if terminated:
            break
        assert info["episode_frame_number"] == (frame := frame + 4)
    assert terminated and lives == {5, 4, 3, 2, 1, 0}


def test_frames_match_gymnasium_preprocessing():
    env = make_atari("PongNoFrameskip-v4", noop_max=0, fire=False)
    reference_env = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=0)
    reference_env = gym.wrappers.FrameStackObservation(reference_env, 4)
    env.reset(seed=0), reference_env.reset(seed=0)
    for action in np.random.default_rng(0).integers(6, size=150):
        (obs, reward, *_), (reference_obs, reference_reward, *_) = env.step(action), reference_env.step(action)
        assert np.abs(obs.astype(int) - reference_obs).max() <= 1 and reward == reference_reward


def test_render_returns_the_current_frame_at_any_call_frequency():
    import cv2

    env = make_atari("ALE/Pong-v5", seed=0, max_frames=400, render_mode="rgb_array")
    env.reset()
    for step, action in enumerate(np.random.default_rng(0).integers(6, size=260)):
        obs, _, _, truncated, _ = env.step(action)
        if truncated:
            env.reset()
        elif step in (150, 151, 259):
            grey = cv2.resize(cv2.cvtColor(env.render(), cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
            assert np.abs(grey.astype(int) - obs[-1]).max() <= 20  # a misplaced paddle differs by 60


class StepRecorder(BaseCallback):
    """Records each env's steps as (obs, action, raw reward, next obs, end type)."""

    def _on_training_start(self):
        self.steps, self.obs, self.lives = [[], []], None, [0, 0]

    def _on_step(self):
        step = self.locals
        for env, info in enumerate(step["infos"] if self.obs is not None else []):
            if self.was_done[env]:  # that step only reset the game
                self.lives[env] = 0
                continue
            is_life_lost = info["lives"] < self.lives[env]
            end_type = (
                "truncated"
                if info.get("TimeLimit.truncated")
                else "terminated"
                if step["dones"][env]
                else "life lost"
                if is_life_lost
                else ""
            )
            self.steps[env].append(
                (self.obs[env], step["actions"][env], step["rewards"][env], step["new_obs"][env], end_type)
            )
            self.lives[env] = info["lives"]
        self.obs, self.was_done = step["new_obs"], step["dones"]


@pytest.mark.slow
def test_sampled_stacks_match_observations_across_lives_episodes_and_wraparound():
    # With max_frames=640, some episodes terminate and others are truncated. downsample=1 stores frames unchanged.
    envs, recorder = make_atari("breakout", 2, max_frames=640), StepRecorder()
    model = DQN(CnnPolicy, envs, **SETTINGS | {"buffer_size": 900, "gamma": 0.5}, downsample=1, exploration_final_eps=1)
    model.learn(2400, recorder)
    train_step, collector = model.trainer.train_step, model.trainer.loop.state.collector
    buffer, buffer_state = train_step.sampler.buffer, jax.device_put(jax.device_get(collector.buffer))
    assert buffer_state.obs.nbytes == buffer.size * 84 * 84

    expected, end_types = set(), set()
    for steps in recorder.steps:
        steps = steps[-buffer.row_count :]
        encoded = np.array(
            train_step.learner.encoding.encode_for_storage(np.array([(step[0], step[3]) for step in steps]))
        )
        for index, (_, action, *_) in enumerate(steps):
            window = steps[index : index + 3]
            window = window[: next((k + 1 for k, step in enumerate(window) if step[4]), 3)]
            reward = sum(0.5**k * min(step[2], 1) for k, step in enumerate(window))
            discount = 0 if window[-1][4] in ("life lost", "terminated") else 0.5 ** len(window)
            pair = encoded[index, 0].tobytes(), encoded[index + len(window) - 1, 1].tobytes()
            expected.add((*pair, action, reward, discount))
            end_types.add(window[-1][4])
    assert end_types == {"", "life lost", "terminated", "truncated"}

    sampleable_slots = np.flatnonzero(np.array(collector.sampler.tree[-1]))
    batch = jax.device_get(jax.jit(buffer.get_transitions)(buffer_state, sampleable_slots, 1.0))
    actual = zip(
        map(bytes, batch.obs), map(bytes, batch.next_obs), batch.action, batch.reward, batch.discount, strict=True
    )
    assert len(sampleable_slots) > 850 and all(transition in expected for transition in actual)


@pytest.mark.slow
def test_rewards_are_clipped_scores_are_raw_and_callbacks_do_not_change_weights(tmp_path, capsys):
    def train_model(**options):
        model = DQN(CnnPolicy, make_atari("SpaceInvadersNoFrameskip-v4", max_frames=1000), **SETTINGS, verbose=1)
        return model.learn(280, **options)

    model = train_model()
    metrics, output = model.metrics(), capsys.readouterr().out
    assert set(np.array(model.trainer.loop.state.collector.buffer.reward).tolist()) == {0, 1}
    assert metrics["return_mean"] >= 15 and metrics["return_mean"] % 5 == 0 and metrics["length_mean"] == 250
    assert metrics["human_normalized"] == pytest.approx((metrics["return_mean"] - 148) / (1668.7 - 148))
    assert "no sticky actions" in output and "of human" in output
    assert_array_equal(get_weights(train_model(callback=lambda *_: True)), get_weights(model))

    env = model.get_env()
    obs, _ = env.reset()
    obs, *_ = env.step(model.predict(obs)[0])
    assert env.render().shape == (210, 160, 3)

    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.q_values(obs), model.q_values(obs))
    result = evaluate_policy(loaded, "ALE/SpaceInvaders-v5", 1, max_episode_steps=20, warn=False)
    assert "sticky actions 0.25" in result.protocol and result.human_normalized < 0


def test_buffer_memory_is_checked_and_the_default_size_fits(monkeypatch):
    env = make_atari("pong")
    monkeypatch.setattr("bellmax.training.resources.get_free_bytes", lambda: 10**9)
    with pytest.raises(SettingError, match=r"needs 7\.1 GB.*buffer_size=47\d+ would fit"):
        DQN(CnnPolicy, env, buffer_size=10**6)
    assert DQN(CnnPolicy, env).buffer_size * 84 * 84 < 10**9 / 3


def test_baseline_scores_cover_57_games():
    assert (
        len(load_baseline_scores()) == 57
        and load_baseline_scores()["pong"] == (-20.7, 14.6)
        and load_baseline_scores()["breakout"] == (1.7, 30.5)
    )
    assert all(parse_atari_id(rom)[0] == rom for rom in load_baseline_scores())


def test_fire_launches_the_ball_in_each_life_despite_sticky_actions():
    envs = make_atari("ALE/Breakout-v5", 4, seed=0, repeat_action_probability=0.7)
    envs.reset()
    has_ended = np.zeros(4, bool)
    for _ in range(400):  # without a paddle, a life lasts about 25 steps from the launch
        has_ended |= envs.step(np.zeros(4, int))[2]
    assert has_ended.all()


@pytest.mark.unoptimized
@pytest.mark.slow
def test_ppo_trains_on_each_frame_stack_once():
    settings = {"policy_kwargs": SETTINGS["policy_kwargs"], "n_envs": 2, "n_steps": 64, "n_epochs": 1, "seed": 0}
    model = PPO(CnnPolicy, "breakout", batch_size=128, **settings).learn(512)
    metrics = model.metrics()
    assert metrics["approx_kl"] < 1e-6  # the single update sees the policy that acted
    assert (model.num_updates, metrics["entropy_loss"]) == (4, pytest.approx(-np.log(4), abs=0.05))
