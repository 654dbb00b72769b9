"""Validation and defaults of the settings."""

import numpy as np
import pytest
from probes import TwoStepEnv

from bellmax import C51, DQN, Rainbow, preset
from bellmax.algorithms.presets import load_presets
from bellmax.algorithms.q_learning.settings import DQNSettings
from bellmax.algorithms.registry import get_agent_class
from bellmax.errors import SettingError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rte": 1}, "Did you mean 'learning_rate'"),
        ({"duelling": True}, "Did you mean 'dueling'"),
        ({"policy_kwargs": {"netarch": [4]}}, "Did you mean 'net_arch'"),
        ({"distribution": "categorial"}, "Did you mean 'categorical'"),
        ({"gamma": 1.5}, r"gamma must be a number in \[0, 1\]"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"learning_rate": 0}, r"in \(0, 1\]"),
        ({"learning_rate": lambda remaining: remaining - 0.5}, "learning_rate must be"),
        ({"batch_size": 0}, "integer from 1"),
        ({"batch_size": 2.5}, "an integer"),
        ({"batch_size": True}, "an integer"),
        ({"double": "no"}, "True or False"),
        ({"gradient_steps": 0}, "at least 1"),
        ({"train_freq": (1, "steps")}, "Did you mean 'step'"),
        ({"net_arch": [64, -1]}, "Each width"),
        ({"distribution": "categorical", "v_min": 1, "v_max": 1}, "below v_max"),
        ({"v_min": 0}, "need distribution"),
        ({"replay": False, "prioritized": True}, "needs replay=True"),
        ({"target_network": False, "tau": 0.1}, "need target_network=True"),
        ({"buffer_size": 2, "n_steps": 5}, "at least n_steps"),
        ({"n_quantiles": 5}, "needs distribution"),
        ({"n_epochs": 2}, "setting of PQN"),
        ({"q_lambda": 0.5}, "does not combine"),
        ({"device": "abacus"}, "not available"),
        ({"action_noise": object()}, "continuous actions"),
    ],
)
def test_invalid_settings_are_rejected_at_construction(settings, message):
    with pytest.raises(SettingError, match=message):
        DQN("MlpPolicy", TwoStepEnv(), **settings)


def test_oversized_buffer_error_suggests_a_size(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 34 * 10**8}))
    with pytest.raises(SettingError, match=r"needs 17\.0 GB.*buffer_size=66666666 would fit"):
        DQN("MlpPolicy", TwoStepEnv(), buffer_size=1e9)


def test_numeric_settings_are_coerced():
    coerced = DQNSettings().replace_values(
        {"buffer_size": 1e5, "gamma": np.float64(0.5), "policy_kwargs": {"net_arch": [8.0]}}
    )
    assert coerced == DQNSettings(buffer_size=100_000, gamma=0.5, net_arch=(8,))
    assert type(coerced.buffer_size) is int


def test_target_update_interval_without_tau_is_a_hard_update():
    assert DQN("MlpPolicy", TwoStepEnv(), target_update_interval=500).tau == 1
    assert DQN("MlpPolicy", TwoStepEnv(), target_update_interval=500, tau=0.1).tau == 0.1
    assert DQN("MlpPolicy", TwoStepEnv()).tau < 1


def test_settings_are_read_only_attributes():
    model = DQN("MlpPolicy", TwoStepEnv(), gamma=0.5)
    assert model.gamma == 0.5
    with pytest.raises(AttributeError, match="fixed"):
        model.gamma = 0.9


def test_c51_and_rainbow_enable_their_extensions_by_default():
    assert C51.defaults.distribution == Rainbow.defaults.distribution == "categorical"
    rainbow = Rainbow("MlpPolicy", TwoStepEnv()).settings
    assert rainbow.double and rainbow.dueling and rainbow.prioritized and rainbow.noisy and rainbow.n_steps > 1
    assert not Rainbow.defaults.replace_values({"noisy": False}).noisy


def test_presets_are_valid_and_unknown_names_get_a_suggestion():
    assert set(load_presets()) >= {"atari", "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"}
    for env in load_presets():
        algo, steps, settings = preset(env)
        assert steps > 0 and get_agent_class(algo).defaults.replace_values(settings) != DQNSettings()
    with pytest.raises(SettingError, match="Did you mean 'CartPole-v1'"):
        preset("CartPole")
