"""`replay_buffer.add`, `replay_buffer.sample` and `train`."""

import io

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import ONE_STEP_SETTINGS, TINY_SETTINGS, CallAtStep, CounterEnv, TwoStepEnv, get_weights

from bellmax import DQN, PPO, PQN, load
from bellmax.errors import EnvError, SettingError
from bellmax.networks.composite import CompositeEncoding, Leaf
from bellmax.networks.encoding import Encoding, ImageEncoding

GAMMA = 0.99
TRUNCATION = [{"TimeLimit.truncated": True}]


def make_agent(env=CounterEnv, **settings):
    return DQN("MlpPolicy", env, **TINY_SETTINGS | settings)


def list_distinct_rows(model):
    """Return the set of (*obs, *next_obs, action, reward, done, discount) in a large sample."""
    obs, actions, next_obs, dones, rewards, discounts = model.replay_buffer.sample(1000)
    columns = obs, next_obs, actions, rewards, dones, discounts
    rows = np.concatenate([column.reshape(1000, -1) for column in columns], axis=1, dtype=float)
    return {tuple(row) for row in rows.round(4).tolist()}


def test_n_step_windows_join_only_consecutive_transitions():
    env = CounterEnv()
    model = make_agent(env)
    buffer = model.replay_buffer
    buffer.add([7, 0], [7, 1], 0, 1, False)
    assert buffer.size() == 1  # a read between two additions does not split the episode
    buffer.add([[7, 1]], [[7, 2]], [1], [2], [True], [{}])
    buffer.add([7, 2], [7, 3], 0, 4, True, TRUNCATION)  # the same observation, but a new episode
    buffer.add([8, 0], [8, 1], 1, 8, False)
    buffer.add([9, 0], [9, 1], 1, 16, False)
    assert list_distinct_rows(model) == {
        (7, 0, 7, 2, 0, 1 + 2 * GAMMA, 1, 0),
        (7, 1, 7, 2, 1, 2, 1, 0),
        (7, 2, 7, 3, 0, 4, 0, GAMMA),
        (8, 0, 8, 1, 1, 8, 0, GAMMA),
        (9, 0, 9, 1, 1, 16, 0, GAMMA),
    }
    assert (buffer.size(), buffer.pos, buffer.full, buffer.buffer_size, model.num_timesteps) == (5, 5, False, 2000, 0)
    assert env.episode == 0  # the user may be stepping this env, so it must not be reset


def test_additions_during_and_between_calls_of_learn_leave_the_envs_episode_intact():
    model = make_agent(env := CounterEnv(length=1000))

    def add_demonstration():
        model.replay_buffer.add([-1, 0], [-1, 1], 0, 0, False)

    add_demonstration()
    model.learn(60, CallAtStep(50, add_demonstration))
    add_demonstration()
    model.learn(20, reset_num_timesteps=False)
    rows = list_distinct_rows(model)
    assert env.episode == 1 and model.replay_buffer.size() == 83
    assert {row[:4] for row in rows} == {(-1, 0, -1, 1)} | {
        (1, time, 1, min(time + 3, end)) for start, end in ((0, 50), (50, 60), (60, 80)) for time in range(start, end)
    }
    assert all(row[4] == env.log[int(row[1])][1] for row in rows if row[0] == 1)


def test_a_full_buffer_keeps_the_newest_transitions_and_can_be_reset():
    model = make_agent()
    for time in range(2500):
        model.replay_buffer.add([0, time], [0, time + 1], 0, 0, False)
    assert model.replay_buffer.full and model.replay_buffer.size() == 2000
    assert 498 <= model.replay_buffer.sample(1000).observations[:, 1].min() < 550
    model.replay_buffer.reset()
    assert (model.replay_buffer.size(), model.replay_buffer.pos, model.replay_buffer.full) == (0, 0, False)
    with pytest.raises(SettingError, match="is empty"):
        model.train(1)
    assert model.learn(30).replay_buffer.size() == 30


@pytest.mark.slow
def test_train_learns_the_true_values_offline_and_after_the_default_rate_has_fallen_to_zero():
    model, points = DQN("MlpPolicy", TwoStepEnv, **ONE_STEP_SETTINGS).learn(30), TwoStepEnv.points
    for first, second in np.ndindex(2, 2):
        model.replay_buffer.extend(points[:2], points[1:], [first, second], [1 - first, 2], [False, True])
    updates = model.num_updates
    model.train(4000)
    assert (model.num_updates - updates, model.num_timesteps) == (4000, 30)
    assert_allclose(model.q_values(points[:2]), TwoStepEnv.get_true_values(GAMMA), atol=0.1)
    assert model.replay_buffer.sample(3).discounts is None


def test_a_model_without_an_env_trains_on_a_buffer_from_a_file_object():
    model, model_file, replay_file = DQN("MlpPolicy", TwoStepEnv, **ONE_STEP_SETTINGS), io.BytesIO(), io.BytesIO()
    model.learn(30).save(model_file)
    model.save_replay_buffer(replay_file)
    loaded = load(model_file)
    loaded.load_replay_buffer(replay_file)
    for agent in (model, loaded):
        agent.train(5)
    assert_array_equal(get_weights(loaded), get_weights(model))
    loaded.set_env(TwoStepEnv)
    assert loaded.learn(10, reset_num_timesteps=False).replay_buffer.size() == 40


def test_added_frame_stacks_are_read_back_unchanged():
    model = make_agent(lambda: gym.wrappers.FrameStackObservation(CounterEnv(), 2), n_steps=1)
    frames = np.arange(12.0).reshape(6, 2)
    for start in (0, 1, 3):
        model.replay_buffer.add(frames[start : start + 2], frames[start + 1 : start + 3], 0, start, False)
    samples = model.replay_buffer.sample(50)
    indices = samples.rewards.astype(int) + np.arange(2)
    assert set(samples.rewards.flat) == {0, 1, 3}
    assert_array_equal([samples.observations, samples.next_observations], frames[[indices, indices + 1]])
    with pytest.raises(EnvError, match="terminal_observation"):
        model.replay_buffer.add(frames[:2], frames[4:], 0, 0, True, TRUNCATION)


def test_added_masks_are_stored_and_then_required():
    model = make_agent()
    model.replay_buffer.add([0, 0], [0, 1], 0, 0, False, action_masks=[1, 0], next_action_masks=[0, 1])
    assert np.asarray(model.trainer.get_buffer()[1].mask)[:2].tolist() == [[True, False], [False, True]]
    with pytest.raises(SettingError, match="needs action_masks"):
        model.replay_buffer.add([0, 0], [0, 1], 0, 0, False)


@pytest.mark.parametrize(("shape", "height_axis"), [((12, 18, 3), 0), ((2, 12, 18), 1)])
def test_stored_images_are_decoded(shape, height_axis):
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    encoding = ImageEncoding(shape, "uint8", height_axis, patch=3)
    assert_array_equal(encoding.decode_from_storage(encoding.encode_for_storage(images)), images)
    composite = CompositeEncoding.from_leaves((Leaf(("x",), Encoding((1,), "float32")),), (), (Leaf(("y",), encoding),))
    packed = np.concatenate([np.ones((2, 4), np.uint8), images.reshape(2, -1)], axis=1)
    assert_array_equal(composite.decode_from_storage(np.asarray(composite.encode_for_storage(packed))), packed)
    pooling = ImageEncoding(shape, "uint8", height_axis, downsample=2, patch=3)
    blocks = pooling.decode_from_storage(np.asarray(pooling.encode_for_storage(images)))
    assert_array_equal(pooling.encode_for_storage(blocks), pooling.encode_for_storage(images))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((2, 2))}, "obs has 2 observations, but n_envs=1"),
        ({"next_obs": [0, np.nan]}, "NaN"),
        ({"action": 2}, "not in the action space"),
        ({"action": [0, 1]}, "action has shape"),
        ({"reward": np.inf}, "reward must be finite"),
        ({"done": 0.5}, "done must contain only"),
        ({"infos": [{}, {}]}, "infos must be a list"),
    ],
)
def test_an_invalid_transition_is_rejected(changes, message):
    buffer = make_agent().replay_buffer
    with pytest.raises((EnvError, SettingError), match=message):
        buffer.add(**{"obs": [0, 0], "next_obs": [0, 1], "action": 0, "reward": 0, "done": False} | changes)
    assert buffer.size() == 0


def test_agents_without_replay_say_so():
    model = PPO("MlpPolicy", CounterEnv)
    with pytest.raises(AttributeError, match="Only off-policy"):
        model.replay_buffer.size()
    for agent in (model, PQN("MlpPolicy", CounterEnv)):
        with pytest.raises(SettingError, match="train needs a replay buffer"):
            agent.train()
