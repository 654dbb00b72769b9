import copy
import pickle

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, get_weights, learn_until_sigterm

from bellmax import DQN, CheckpointCallback, EvalCallback, evaluate_policy, export_onnx, load, resume, watch
from bellmax.common.env_util import make_vec_env
from bellmax.common.vec_env import VecNormalize, sync_envs_normalization, unwrap_vec_normalize
from bellmax.errors import EnvError, ModelFileError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore:The replay buffer stores each transition")


def make_cartpole(**settings):
    return VecNormalize(make_vec_env("CartPole-v1"), **settings)


def make_agent():
    return DQN("MlpPolicy", make_cartpole(), **TINY_SETTINGS)


def record_observations(model, monkeypatch):
    observations, predict = [], model.predict
    monkeypatch.setattr(model, "predict", lambda obs, **options: observations.append(obs) or predict(obs, **options))
    return observations


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("normalized") / "run"
    with pytest.warns(UserWarning, match="Omit VecNormalize"):
        make_agent().learn(1000, checkpoint_dir=directory)
    return directory


def test_statistics_include_resets_and_final_observations_are_normalized():
    envs = VecNormalize(make_vec_env(CounterEnv, 2), gamma=0.5)
    envs.reset()
    assert envs.obs_rms.count == pytest.approx(2, abs=1e-3) and envs.get_original_obs().tolist() == [[1, 0]] * 2
    obs, rewards, _, infos = [envs.step([0, 0]) for _ in range(3)][-1]
    samples, returns = np.array([[1, 0], [1, 1], [1, 2], [2, 0]]), [1, 2.5, 4.25]
    assert_allclose([envs.obs_rms.mean, envs.obs_rms.var], [samples.mean(0), samples.var(0)], atol=1e-3)
    assert_allclose(infos[0]["terminal_observation"], ([1, 3] - samples.mean(0)) / samples.std(0), atol=1e-3)
    assert_allclose(rewards, 3 / np.std(returns), atol=1e-3)
    assert_allclose([envs.unnormalize_reward(rewards), envs.get_original_reward()], 3, rtol=1e-6)
    assert_allclose(envs.unnormalize_obs(obs), envs.get_original_obs(), atol=1e-6)
    assert envs.returns.tolist() == [0, 0] and infos[0]["episode"]["r"] == 6
    assert envs.normalize_obs(np.array([1e9, -1e9])).tolist() == [10, -10]
    envs.training = envs.norm_reward = False
    state = envs.get_state()
    assert envs.step([0, 0])[1].tolist() == [1, 1] and envs.get_state() == state


def test_only_norm_obs_keys_are_normalized_and_images_become_floats():
    space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (4, 4, 1), np.uint8), mode=gym.spaces.Discrete(3))
    kwargs = {"func": lambda obs: {"image": np.full((4, 4, 1), 200, np.uint8), "mode": 2}, "observation_space": space}
    base = make_vec_env(CounterEnv, wrapper_class=gym.wrappers.TransformObservation, wrapper_kwargs=kwargs)
    envs = VecNormalize(base, norm_obs_keys=["image"])
    obs = envs.reset()
    assert obs["mode"].tolist() == [2] and abs(obs["image"]).max() < 0.1 and list(envs.obs_rms) == ["image"]
    assert (envs.observation_space["image"].dtype, base.observation_space["image"].dtype) == (np.float32, np.uint8)
    with pytest.raises(EnvError, match=r"observation\['mode'\].*norm_obs_keys"):
        VecNormalize(base)
    with pytest.raises(SettingError, match="gamma"):
        VecNormalize(base, gamma=2)


def test_files_keep_their_name_and_are_never_pickles(tmp_path):
    envs, path = make_cartpole(clip_obs=np.inf, gamma=0.9), tmp_path / "statistics.pkl"
    envs.reset()
    envs.step([0])
    envs.save(path)
    loaded = VecNormalize.load(path, make_vec_env("CartPole-v1", 3))
    assert loaded.get_state() == envs.get_state() and loaded.reset().shape == (3, 4) and path.read_text()[0] == "{"
    with pytest.raises(EnvError, match=r"shape \(4,\), but this env normalizes shape \(2,\)"):
        VecNormalize.load(path, make_vec_env(CounterEnv))
    path.write_bytes(pickle.dumps(envs.get_state()))
    with pytest.raises(ModelFileError, match="Pickles are never loaded"):
        VecNormalize.load(path, make_vec_env("CartPole-v1"))
    sync_envs_normalization(envs, loaded)
    assert loaded.obs_rms.count == envs.obs_rms.count and loaded.obs_rms is not envs.obs_rms
    with pytest.raises(EnvError, match="eval_env has 0"):
        sync_envs_normalization(envs, make_vec_env("CartPole-v1"))


def test_callbacks_synchronize_and_save_the_statistics(tmp_path):
    model, eval_env = make_agent(), make_cartpole(training=False)
    callbacks = [EvalCallback(eval_env, eval_freq=25, verbose=0), CheckpointCallback(50, tmp_path, "a", False, True)]
    model.learn(50, callbacks)
    saved = VecNormalize.load(tmp_path / "a_vecnormalize_50_steps.pkl", make_vec_env("CartPole-v1"))
    assert model.get_vec_normalize_env() is unwrap_vec_normalize(model.get_env())
    assert_array_equal([eval_env.obs_rms.mean, saved.obs_rms.mean], [model.get_env().obs_rms.mean] * 2)
    assert copy.deepcopy(model).get_vec_normalize_env().get_state() == saved.get_state()
    with pytest.raises(EnvError, match="trained behind VecNormalize"):
        model.learn(50, EvalCallback(gym.make("CartPole-v1")))


def test_a_run_resumes_exactly_with_a_new_wrapper(run_directory, tmp_path):
    learn_until_sigterm(make_agent(), 1000, tmp_path / "run", at=450)
    with pytest.raises(EnvError, match="trained behind VecNormalize"):
        resume(tmp_path / "run", "CartPole-v1")
    resumed, expected = resume(tmp_path / "run", make_cartpole()), load(run_directory)
    assert_array_equal(get_weights(resumed), get_weights(expected))
    assert resumed.get_env().get_state() == expected.get_vec_normalize_env().get_state()


def test_a_loaded_model_never_gets_raw_observations_silently(run_directory, tmp_path, monkeypatch, bellmax):
    model = load(run_directory)
    observations = record_observations(model, monkeypatch)
    expected = evaluate_policy(model, make_cartpole(training=False), 1, seed=0)  # it receives the statistics
    evaluate_policy(model, "CartPole-v1", 1, seed=0)
    watch(model, "CartPole-v1", tmp_path / "episode.gif", seed=0, max_episode_steps=1)
    with pytest.warns(UserWarning, match="trained behind VecNormalize"):
        evaluate_policy(model, gym.make("CartPole-v1"), 1, seed=0, max_episode_steps=1, warn=False)
    normalized = model.get_vec_normalize_env().normalize_obs(observations[-1])
    assert_array_equal([observations[index] for index in (0, expected.lengths[0], -2)], [normalized] * 3)
    assert f"mean return {expected[0]:.6g} " in bellmax("eval", run_directory, "--env", "CartPole-v1", "--episodes", 1)
    with pytest.warns(UserWarning, match="trained behind VecNormalize"):
        assert load(run_directory, "CartPole-v1").get_vec_normalize_env().has_statistics
    assert load(run_directory, make_cartpole()).get_env().obs_rms.count > 1000


def test_a_runs_own_evaluations_are_normalized(tmp_path, monkeypatch):
    model = make_agent()
    observations = record_observations(model, monkeypatch)
    model.get_env().training, model.get_env().obs_rms.mean = False, np.full(4, 100.0)
    model.learn(1000, checkpoint_dir=tmp_path / "run")
    assert len(observations) > 10 and np.all(np.concatenate(observations) == -10)


def test_an_onnx_model_takes_raw_observations(run_directory, tmp_path):
    model, obs = load(run_directory), np.array([[0.1, -0.2, 0.05, 1e3]], np.float32)
    export_onnx(model, tmp_path / "policy.onnx")
    (values,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["q_values"], {"obs": obs})
    assert_allclose(values, model.q_values(model.get_vec_normalize_env().normalize_obs(obs)), rtol=1e-4)
