"""Device selection, with virtual CPU devices as mock GPUs."""

import shutil

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from probes import TINY_SETTINGS, CounterEnv, build_train_step, get_weights, learn_until_sigterm

from bellmax import DQN, load, resume
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.buffers import transfer
from bellmax.errors import SettingError
from bellmax.training import devices

CPU, FIRST_GPU, SECOND_GPU = jax.devices("cpu")


def get_devices(model):
    loop, predictor = model.trainer.loop, model.trainer.get_predictor()
    return {leaf.device for leaf in jax.tree.leaves((loop._packed, predictor._packed))}


def select_auto_device(observation_space, policy="MlpPolicy", **overrides):
    settings, train_step = build_train_step(
        DQN.builder, DQNSettings(**overrides), policy, observation_space, Discrete(2)
    )
    return devices.select_device(
        settings, jax.eval_shape(train_step.learner.init_state, jax.random.key(0)).policy.params
    )


def test_auto_selects_a_gpu_only_for_large_workloads(monkeypatch):
    vector, image = Box(0, 1, (8,)), Box(0, 255, (4, 84, 84), np.uint8)
    assert select_auto_device(image, "CnnPolicy") == CPU
    monkeypatch.setattr(devices, "list_gpus", lambda: [FIRST_GPU, SECOND_GPU])
    assert select_auto_device(vector) == CPU
    assert (
        select_auto_device(image, "CnnPolicy")
        == select_auto_device(vector, net_arch=[1024, 1024])
        == select_auto_device(vector, n_envs=2048)
        == FIRST_GPU
    )
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        devices.assign_gpu(3)
        assert select_auto_device(image, "CnnPolicy") == SECOND_GPU
    finally:
        jax.config.update("jax_default_device", None)


def test_missing_gpu_error_names_the_cuda_extra():
    with pytest.raises(SettingError, match=r"\.\[cuda\]"):
        DQN("MlpPolicy", CounterEnv, device="cuda:99")


def make_stacked_env():
    return gym.wrappers.FrameStackObservation(CounterEnv(), 3)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_run_with_host_frames_resumes_identically_on_another_device(tmp_path, monkeypatch):
    def make_model(**options):
        return DQN("MlpPolicy", make_stacked_env, **TINY_SETTINGS | {"buffer_size": 100}, **options)

    reference = make_model()
    learn_until_sigterm(reference, 300, tmp_path / "reference", at=150)
    reference = resume(tmp_path / "reference", make_stacked_env)

    monkeypatch.setattr(devices, "get_device_memory", lambda device: 100 if device == FIRST_GPU else None)
    monkeypatch.setattr(transfer, "_is_in_host_memory", lambda column: isinstance(column, np.ndarray))
    first = learn_until_sigterm(make_model(device="cpu:1"), 300, tmp_path / "moved", at=150)
    assert get_devices(first) == {FIRST_GPU}
    assert first.trainer.loop.state.collector.buffer.obs.shape == (2,)
    for device, name in ((FIRST_GPU, "cpu:1"), (CPU, "cpu")):
        run_directory = shutil.copytree(tmp_path / "moved", tmp_path / name.replace(":", ""))
        resumed = resume(run_directory, make_stacked_env, device=name)
        assert get_devices(resumed) == {device}
        np.testing.assert_allclose(get_weights(resumed), get_weights(reference), rtol=1e-4, atol=1e-6)
    obs = np.ones((3, 2), np.float32)
    assert np.array_equal(load(run_directory, device="cpu:2").q_values(obs), resumed.q_values(obs))
