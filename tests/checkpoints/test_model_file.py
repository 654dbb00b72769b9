"""Saving and loading model files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, CounterEnv, ProbeEnv, TwoStepEnv, get_weights

from bellmax import C51, DQN, load, resume
from bellmax.checkpoints import model_file
from bellmax.errors import EnvError, ModelFileError, SettingError

pytestmark = pytest.mark.unoptimized


@pytest.fixture(scope="module")
def model():
    return C51(
        "MlpPolicy", TwoStepEnv, learning_rate=lambda remaining: 1e-2 * remaining, n_envs=2, **TINY_SETTINGS
    ).learn(200)


@pytest.fixture
def model_path(model, tmp_path):
    model.save(tmp_path / "agent")
    return tmp_path / "agent.safetensors"


@pytest.mark.slow
def test_save_and_load_round_trip(model, model_path):
    loaded = load(model_path)
    assert type(loaded) is C51 and loaded.settings == model.settings
    assert (loaded.observation_space, loaded.action_space) == (model.observation_space, model.action_space)
    assert (loaded.num_timesteps, loaded.num_updates) == (200, model.num_updates)
    assert loaded.exploration_rate == model.exploration_rate
    assert_array_equal(get_weights(loaded), get_weights(model))
    assert_array_equal(loaded.q_values(ProbeEnv.points), model.q_values(ProbeEnv.points))
    loaded.save(model_path.with_name("again"))
    assert (
        model_file.read_file(model_path.with_name("again")).description == model_file.read_file(model_path).description
    )


def test_file_is_safetensors_with_versioned_json_metadata(model_path):
    with safetensors.safe_open(model_path, "numpy") as file:
        assert json.loads(file.metadata()["bellmax"])["format_version"] == 4
        assert file.get_tensor("learner/policy/params/hidden_0/kernel").shape == (2, 16)
    assert list(model_path.parent.iterdir()) == [model_path]


def test_paths_may_have_dots_a_zip_suffix_or_new_directories(model, tmp_path):
    for name, load_name in [("a/b/v1.5", "a/b/v1.5"), ("best", "best.zip"), ("c.zip", "c"), ("run/model", "run")]:
        model.save(str(tmp_path / name))
        assert load(tmp_path / load_name).num_timesteps == 200
    model.save(tmp_path / "run")
    with pytest.raises(ModelFileError, match="could mean"):
        load(tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="No saved model"):
        load(tmp_path / "v1")


def test_loaded_model_continues_training(model, model_path):
    with pytest.raises(SettingError, match="no env"):
        load(model_path).learn(10)
    with pytest.raises(EnvError, match="was built for"):
        load(model_path, "CartPole-v1")
    loaded = C51.load(model_path, env=CounterEnv).learn(100, reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.num_updates) == (300, model.num_updates + 100 // 4)


def test_load_overrides_settings_unless_the_weights_depend_on_them(model_path):
    assert DQN.load(model_path, gamma=0.5, custom_objects={"learning_rate": 1e-5}).gamma == 0.5
    assert load(model_path, CounterEnv()).n_envs == 1
    for change in ({"dueling": False}, {"v_max": 5}, {"normalize_rewards": False}, {"activation_fn": "tanh"}):
        with pytest.raises(SettingError, match="cannot change"):
            load(model_path, **change)


@pytest.mark.slow
def test_steps_before_saving_do_not_cause_extra_updates(tmp_path):
    DQN("MlpPolicy", CounterEnv(), train_freq=100, gradient_steps=1, **TINY_SETTINGS).learn(99).save(tmp_path / "a")
    assert load(tmp_path / "a", CounterEnv(), train_freq=4).learn(60, reset_num_timesteps=False).num_updates == 15


def test_failed_save_keeps_the_previous_file(model, model_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    before = model_path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(model_path)
    assert model_path.read_bytes() == before and list(model_path.parent.iterdir()) == [model_path]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"0.99", b"0.98"), "checksum"),
        (lambda data: safetensors.numpy.save({"x": np.zeros(1)}), "not a Bellmax model"),
        (lambda data: data.replace(b'format_version\\": 4', b'format_version\\": 9'), "format version 9"),
    ],
)
def test_corrupt_file_errors_name_the_cause(model_path, corrupt, message):
    model_path.write_bytes(corrupt(model_path.read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        load(model_path)


FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.filterwarnings("ignore:The run has no checkpoint")
@pytest.mark.parametrize(
    ("fixture_name", "env"),
    [
        ("format-1", "CartPole-v1"),
        ("format-2", "Pendulum-v1"),
        ("format-3", "Blackjack-v1"),
        ("format-3-table", "FrozenLake-v1"),
    ],
)
@pytest.mark.slow
def test_run_of_each_format_version_loads_trains_and_resumes(fixture_name, env, tmp_path):
    run_directory = shutil.copytree(FIXTURES / fixture_name, tmp_path / "run")
    expected = json.loads((run_directory / "expected.json").read_text())
    model = load(run_directory, env)
    assert_allclose(model.q_values(expected["observations"]), expected["q_values"], rtol=1e-4)
    assert model.learn(100, reset_num_timesteps=False).num_updates > expected["updates"]
    resumed = resume(run_directory, total_timesteps=model.num_timesteps)
    assert resumed.num_updates > expected["updates"] and (resumed.metrics()["episodes"] >= expected.get("episodes", 0))


def test_backgammon_model_of_format_3_loads():
    expected = json.loads((FIXTURES / "format-3-backgammon/expected.json").read_text())
    assert load(FIXTURES / "format-3-backgammon").best_move(*expected["arguments"]) == expected["best_move"]
