"""The members and arguments of an agent that exist for Stable-Baselines3's scripts."""

import io
import pickle
from importlib import import_module

import flax.linen as nn
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, build_train_step, get_weights

from bellmax import DQN, PPO, SAC, BaseCallback, CallbackList, QLearning, load
from bellmax.checkpoints import model_file
from bellmax.common import utils
from bellmax.common.maskable.policies import MaskableActorCriticPolicy
from bellmax.errors import EnvError, ModelFileError, SettingError

IMAGE_SPACE = Box(0, 255, (4, 4, 1), np.uint8)


class Extractor(nn.Module):
    features_dim: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.features_dim)(obs)


def make_agent(env=CounterEnv, **settings):
    return DQN("MlpPolicy", env, **TINY_SETTINGS | settings)


def save_to_memory(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


def test_episode_buffers_hold_the_latest_episodes():
    class SuccessEnv(CounterEnv):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": self.episode % 2 == 0}

    model = make_agent(SuccessEnv, stats_window_size=3)
    assert not model.ep_info_buffer and not model.ep_success_buffer
    model.learn(30)
    assert list(model.ep_info_buffer) == [{"r": 6, "l": 3}] * 3
    assert list(model.ep_success_buffer) == [True, False, True]


def test_set_random_seed_replaces_the_seed_of_further_training():
    def train_copy(file, env, seed):
        model = load(file, env)
        model.set_random_seed(seed)
        return model.learn(60)

    file = save_to_memory(make_agent())
    assert_array_equal(
        get_weights(train_copy(file, CounterEnv, 5)), get_weights(load(file, CounterEnv, seed=5).learn(60))
    )
    assert not np.array_equal(*(get_weights(train_copy(file, CounterEnv, seed)) for seed in (5, None)))
    tables = [QLearning("CliffWalking-v1", seed=0).learn(50) for _ in range(3)]
    for table, seed in zip(tables, (1, 1, 2), strict=True):
        table.set_random_seed(seed)
    values = [table.learn(200).q_values(np.arange(48)).tolist() for table in tables]
    assert values[0] == values[1] != values[2] and tables[2].seed == 2


def test_save_excludes_settings_and_includes_attributes():
    model = make_agent(verbose=1, gamma=0.5)
    model.note, model.function = {"trial": 3}, print
    plain = load(save_to_memory(model, exclude=["replay_buffer", "function"]))
    assert (plain.gamma, plain.verbose, hasattr(plain, "note")) == (0.5, 0, False)
    selected = load(save_to_memory(model, exclude=["gamma", "verbose"], include=["verbose", "note"]))
    assert (selected.gamma, selected.verbose, selected.note) == (0.99, 1, {"trial": 3})
    for options, message in [
        ({"exclude": ["net_arch"]}, "cannot be loaded"),
        ({"include": ["function"]}, "cannot be saved"),
        ({"include": ["replay_buffer"]}, "save_replay_buffer"),
        ({"include": "note"}, "a list of attribute names"),
    ]:
        with pytest.raises(SettingError, match=message):
            save_to_memory(model, **options)


def test_saved_attributes_do_not_replace_the_agents_own():
    metadata, arrays = make_agent().serialize_model()
    attributes = dict.fromkeys(["predict", "trainer", "_settings", "gamma", "note"], 1)
    model_file.write_file(file := io.BytesIO(), metadata | {"attributes": attributes}, arrays)
    model = load(file)
    assert (model.note, model.gamma, model.predict([0, 0])[0] in (0, 1)) == (1, 0.99, True)


def test_file_objects_have_the_format_of_files(tmp_path):
    model = make_agent()
    with (tmp_path / "model.safetensors").open("wb") as file:
        model.save(file)
    assert_array_equal(get_weights(load(tmp_path / "model")), get_weights(model))
    with pytest.raises(ModelFileError, match="truncated"):
        load(io.BytesIO((tmp_path / "model.safetensors").read_bytes()[:-1]))
    with pytest.raises(SettingError, match="binary mode"):
        model.save(io.StringIO())


@pytest.mark.parametrize(("agent", "env"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (PPO, "CartPole-v1")])
def test_features_extractor_class_is_the_torso_and_load_asks_for_it(agent, env):
    policy_kwargs = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"features_dim": 7}}
    model = agent("MlpPolicy", env, policy_kwargs=policy_kwargs | {"net_arch": [8]})
    kernels = [array for name, array in model.get_parameters()["policy"].items() if name.endswith("Dense_0/kernel")]
    assert {kernel.shape for kernel in kernels} == {(*model.observation_space.shape, 7)}
    file = save_to_memory(model)
    assert b"Extractor" not in file.getvalue()
    with pytest.raises(ModelFileError, match="features_extractor_class"):
        load(file)
    for options in ({"policy_kwargs": policy_kwargs}, {"custom_objects": {"policy_kwargs": policy_kwargs}}):
        assert_array_equal(get_weights(agent.load(file, **options)), get_weights(model))
    with pytest.raises(SettingError, match="features_dim"):
        agent("MlpPolicy", env, policy_kwargs={"features_extractor_class": Extractor})


@pytest.mark.parametrize(
    ("policy", "normalize_images", "expected"),
    [("CnnPolicy", None, 1), ("CnnPolicy", False, 255), (Extractor(1), None, 255), (Extractor(1), True, 1)],
)
def test_normalize_images_scales_bytes(policy, normalize_images, expected):
    settings = DQN.defaults.replace_values({"policy_kwargs": {"normalize_images": normalize_images}})
    encoding = build_train_step(DQN.builder, settings, policy, IMAGE_SPACE, CounterEnv.action_space)[1].learner.encoding
    assert_allclose(encoding.to_network_inputs(None, np.full((1, *encoding.stored_shape), 255, np.uint8)), expected)


@pytest.mark.parametrize(("space", "expected"), [(IMAGE_SPACE, 32), (CounterEnv.observation_space, None)])
def test_cnn_output_dim_is_the_width_after_each_image(space, expected):
    settings = DQN.defaults.replace_values({"policy_kwargs": {"features_extractor_kwargs": {"cnn_output_dim": 32}}})
    resolved, _ = build_train_step(DQN.builder, settings, "MultiInputPolicy", Dict(x=space), CounterEnv.action_space)
    assert resolved.features_dim == expected


def test_callbacks_share_locals_and_may_override_the_public_hooks():
    events = []

    class PublicHooks(BaseCallback):
        def on_training_start(self, locals_, globals_):
            events.append((locals_["tb_log_name"], locals_["log_interval"]))
            super().on_training_start(locals_, globals_)

        def update_locals(self, locals_):
            events.append(locals_["rewards"][0])

        def on_step(self):
            return super().on_step() and self.n_calls < 2

    callbacks = CallbackList([PublicHooks()])
    model = make_agent().learn(30, callbacks, log_interval=7)
    assert (
        events == [("DQN", 7), 1, 2] and model.num_timesteps == 2 and callbacks.locals["new_obs"].tolist() == [[1, 2]]
    )


def test_utils(tmp_path):
    device = utils.get_device("cuda")
    assert device.platform == "cpu" and pickle.loads(pickle.dumps(make_agent(device=device))).device == device
    schedules = utils.FloatSchedule(2), utils.constant_fn(2), utils.get_schedule_fn(utils.LinearSchedule(4, 0, 1))
    assert [pickle.loads(pickle.dumps(schedule))(0.5) for schedule in schedules] == [2, 2, 2]
    assert np.isnan(utils.safe_mean([])) and utils.explained_variance(np.array([0, 1]), np.array([0, 2])) == 0.75
    utils.configure_logger(0, tmp_path, "run")
    assert [utils.get_latest_run_id(path, "run") for path in (tmp_path, tmp_path / "missing")] == [1, 0]
    assert utils.is_vectorized_observation(np.zeros((3, 2)), CounterEnv.observation_space)
    assert not utils.is_vectorized_observation(1, CounterEnv.action_space)
    assert utils.get_system_info(print_info=False)[0]["Gymnasium"] == gym.__version__
    with pytest.raises(EnvError, match="same shape"):
        utils.check_shape_equal(Dict(x=IMAGE_SPACE), Dict(x=CounterEnv.observation_space))
    with pytest.raises(EnvError, match="observation_space is"):
        utils.check_for_correct_spaces(CounterEnv(), IMAGE_SPACE, CounterEnv.action_space)


@pytest.mark.parametrize(
    ("module", "name"), [("a2c", "A2C"), ("ppo", "PPO"), ("ppo_mask", "MaskablePPO"), ("trpo", "TRPO")]
)
def test_on_policy_agents_have_sb3s_import_paths(module, name):
    assert getattr(import_module(f"bellmax.{module}"), name).__name__ == name
    assert import_module(f"bellmax.{module}.policies").MlpPolicy == MaskableActorCriticPolicy == "MlpPolicy"


def test_an_assigned_exploration_rate_applies_to_predict_until_the_next_learn():
    model, obs = make_agent(), np.ones((1000, 2))
    for rate in (0.0, 0.5):
        model.exploration_rate = rate
        is_random = model.predict(obs, deterministic=False)[0] != model.predict(obs)[0]
        assert (model.exploration_rate, is_random.mean()) == (rate, pytest.approx(rate / 2, rel=0.2))
    assert model.learn(30).exploration_rate == pytest.approx(0.05)


def test_custom_objects_may_name_the_schedules_that_sb3_derives():
    assert load(save_to_memory(make_agent()), custom_objects={"lr_schedule": print, "gamma": 0.5}).gamma == 0.5


def test_calling_the_policy_names_the_alternatives():
    with pytest.raises(TypeError, match="Use predict, or export_onnx"):
        DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).policy(np.zeros(4))
