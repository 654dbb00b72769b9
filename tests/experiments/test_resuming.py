"""Checkpoints, resuming, and saved replay buffers."""

import csv
import shutil
import signal
import time
import tomllib
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from probes import (
    TINY_SETTINGS,
    CallAtStep,
    CounterEnv,
    TwoStepEnv,
    get_stored_transitions,
    get_weights,
    learn_until_sigterm,
)

import bellmax
from bellmax import DQN, CheckpointCallback, QLearning, load, resume
from bellmax.checkpoints import model_file
from bellmax.checkpoints.run_directory import list_checkpoint_files
from bellmax.envs import env_state
from bellmax.errors import DivergenceError, ModelFileError, SettingError
from bellmax.training.metrics_file import MetricsFile

pytestmark = pytest.mark.unoptimized

ONE_STEP_SETTINGS = TINY_SETTINGS | {"n_steps": 1}
SMALL_BUFFER_SETTINGS = TINY_SETTINGS | {"buffer_size": 200, "prioritized": True, "n_envs": 2}
PRIORITIZED_SETTINGS = ONE_STEP_SETTINGS | {"buffer_size": 100, "prioritized": True, "normalize_rewards": False}


def read_metrics(directory):
    return [row | {"seconds": 0} for row in csv.DictReader((directory / "metrics.csv").read_text().splitlines())]


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("DQN", "CartPole-v1", SMALL_BUFFER_SETTINGS),
        ("DQN", "CartPole-v1", SMALL_BUFFER_SETTINGS | {"n_workers": 1}),
        ("PQN", "Taxi-v4", {"net_arch": [16], "n_envs": 2, "train_freq": 16, "seed": 0}),
        ("DQN", "phys2d/CartPole-v1", SMALL_BUFFER_SETTINGS),
        ("TD3", "Pendulum-v1", SMALL_BUFFER_SETTINGS | {"action_noise_theta": 0.15}),
        ("PPO", "Pendulum-v1", {"net_arch": [16], "n_envs": 2, "n_steps": 40, "use_sde": True, "seed": 0}),
        ("REINFORCE", "CartPole-v1", {"net_arch": [16], "n_envs": 2, "seed": 0}),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(algo, env, settings, tmp_path):
    def make_agent():
        return getattr(bellmax, algo)("MlpPolicy", env, **settings)

    uninterrupted = make_agent().learn(2000, checkpoint_dir=tmp_path / "uninterrupted")
    learn_until_sigterm(make_agent(), 2000, tmp_path / "run", at=500, checkpoint_seconds=0.003)
    assert load(tmp_path / "run").num_timesteps == 500 and (tmp_path / "run/curve.png").exists()
    assert_array_equal(get_weights(resume(tmp_path / "run")), get_weights(uninterrupted))
    assert_array_equal(get_weights(load(tmp_path / "run")), get_weights(uninterrupted))
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "uninterrupted")
    assert algo not in ("DQN", "TD3") or read_metrics(tmp_path / "run")[-1]["q_realized"]
    assert_array_equal(get_weights(make_agent().learn(2000)), get_weights(uninterrupted))


@pytest.mark.parametrize(
    "name",
    [
        "Acrobot-v1",
        "MountainCar-v0",
        "MountainCarContinuous-v0",
        "FrozenLake-v1",
        "CliffWalking-v1",
    ],
)
def test_builtin_env_state_is_restored_exactly(name):
    def collect_outcomes(env, actions):
        outcomes = [env.step(action)[:4] for action in actions]
        return [np.hstack(outcome).tolist() for outcome in outcomes], np.ravel(env.reset()[0]).tolist()

    first, second = gym.make(name, max_episode_steps=5), gym.make(name, max_episode_steps=5)
    first.reset(seed=0), second.reset(seed=1), first.action_space.seed(0)
    actions = [first.action_space.sample() for _ in range(5)]
    first.step(actions[0])
    assert env_state.restore_env_state(second, env_state.get_env_state(first))
    assert collect_outcomes(second, actions[1:]) == collect_outcomes(first, actions[1:])


def test_resume_with_another_env_truncates_the_episode_and_keeps_the_replay(tmp_path):
    first_env, second_env = CounterEnv(7), CounterEnv(7)
    model = learn_until_sigterm(DQN("MlpPolicy", first_env, **ONE_STEP_SETTINGS), 300, tmp_path, at=150)
    with pytest.raises(SettingError, match="env= in Python"):
        resume(tmp_path)
    second_env.episode = 100
    resumed = resume(tmp_path, second_env)
    assert get_stored_transitions(resumed) == [first_env.log + second_env.log]
    assert (resumed.num_timesteps, resumed.num_updates) == (300, (300 - 20) // 4)
    assert resumed.metrics()["episodes"] == 2 * (150 // 7)
    assert model.learn(10, reset_num_timesteps=False).num_timesteps == 160


def test_checkpoints_write_only_new_segments_and_delete_obsolete_ones(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS)
    for _ in range(20):
        model.learn(50, reset_num_timesteps=False, checkpoint_dir=tmp_path)
    sizes = [
        len(model_file.read_file(file, "segment").arrays["slots"]) for file in tmp_path.glob("checkpoints/replay*")
    ]
    assert max(sizes) < 60 and 200 < sum(sizes) < 350 and len(list_checkpoint_files(tmp_path)) == 2
    assert get_stored_transitions(resume(tmp_path)) == get_stored_transitions(model)
    assert int(read_metrics(tmp_path)[-1]["steps"]) == 1000
    assert resume(tmp_path, total_timesteps=1100).num_updates == model.num_updates + 25


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    """A run with checkpoints at steps 300 and 400 of 1,000, and its expected final weights."""
    directory = tmp_path_factory.mktemp("stopped")
    learn_until_sigterm(DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS), 1000, directory, at=300)
    with pytest.raises(SystemExit):
        resume(directory, callback=CallAtStep(400, lambda: signal.raise_signal(signal.SIGTERM)))
    return directory, get_weights(DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(1000))


@pytest.fixture
def run_directory(stopped_run, tmp_path):
    return shutil.copytree(stopped_run[0], tmp_path / "run")


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:-7])


@pytest.mark.parametrize("prefix", ["checkpoint", "replay"])
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one_with_a_warning(run_directory, stopped_run, prefix):
    truncate_file(max(run_directory.glob(f"checkpoints/{prefix}*")))
    with (run_directory / "metrics.csv").open("a") as metrics:
        metrics.write("4")
    with pytest.warns(UserWarning, match="damaged.* Falling back to the checkpoint at step 300"):
        assert_array_equal(get_weights(resume(run_directory)), stopped_run[1])
    assert load(run_directory / "model-400").num_timesteps == 400
    assert [int(row["steps"]) for row in read_metrics(run_directory)] == list(range(50, 1001, 50))


def test_a_run_with_missing_segments_resumes_with_an_empty_replay(run_directory):
    for file in run_directory.glob("checkpoints/replay*"):
        file.unlink()
    with pytest.warns(UserWarning, match="missing.* at step 400, with an empty replay"):
        assert resume(run_directory).num_timesteps == 1000


@pytest.mark.parametrize(("index", "damage"), [(1, truncate_file), (2, Path.unlink)])
def test_a_lost_segment_loses_only_its_own_transitions(tmp_path, index, damage):
    env = CounterEnv(7)
    model = DQN("MlpPolicy", env, **ONE_STEP_SETTINGS)
    for _ in range(4):
        model.learn(50, reset_num_timesteps=False, checkpoint_dir=tmp_path)
    file = sorted(tmp_path.glob("checkpoints/replay*"))[index]
    slot_count = len(model_file.read_file(file, "segment").arrays["slots"])
    damage(file)
    with pytest.warns(UserWarning, match=f"{file.name} .* omits the transitions of this segment"):
        resumed = resume(tmp_path, CounterEnv(7))
    (stored,) = get_stored_transitions(resumed)
    assert (resumed.num_timesteps, resumed.num_updates) == (200, model.num_updates)
    assert all(transition in env.log for transition in stored) and 200 - slot_count - 1 <= len(stored) < 200
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert get_stored_transitions(resume(tmp_path, CounterEnv(7))) == [stored]


def replace_in_settings(run_directory, old, new):
    file = run_directory / "settings.toml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def tabular_run(tmp_path):
    model = QLearning("FrozenLake-v1", env_kwargs={"map_name": "8x8"}, gamma=0.99, seed=0)
    model.learn(100, checkpoint_dir=tmp_path / "run")
    return tmp_path / "run"


def test_settings_edits_are_applied_and_overrides_are_written_back(tabular_run):
    replace_in_settings(tabular_run, "steps = 100\ngamma = 0.99", "steps = 200\n# a comment\ngamma = 0.5  # lower")
    edit_callback = CallAtStep(
        150, lambda: replace_in_settings(tabular_run, "stats_window_size = 100", "stats_window_size = 7")
    )
    model = resume(tabular_run, callback=edit_callback)
    assert (model.num_timesteps, model.gamma) == (200, 0.5)
    assert "# a comment\ngamma = 0.5  # lower\n" in (tabular_run / "settings.toml").read_text()
    replace_in_settings(tabular_run, "0.5  # lower", "0.6")
    resume(tabular_run, total_timesteps=300, gamma=0.7)
    table = tomllib.loads((tabular_run / "settings.toml").read_text())
    assert (table["steps"], table["gamma"]) == (300, 0.7)
    model = resume(tabular_run)
    assert (model.num_timesteps, model.gamma, model.stats_window_size) == (300, 0.7, 7)
    assert model_file.read_description(tabular_run / "model")["changed_settings"] == [
        "gamma",
        "stats_window_size",
        "steps",
    ]
    assert b"8x8" not in (tabular_run / "model.safetensors").read_bytes()


def test_resume_preserves_an_unedited_settings_file(run_directory):
    text = (run_directory / "settings.toml").read_text()
    resume(run_directory, total_timesteps=400)
    assert (run_directory / "settings.toml").read_text() == text.replace("steps = 1000", "steps = 400")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("initial_value = 0.0", "initial_value = 1.0", "initial_value cannot change"),
        ('"qlearning"', '"sarsa"', "algo cannot change"),
        ("gamma =", "gama =", "Did you mean 'gamma'"),
        ("steps = 100", "steps = -1", "steps must be"),
        ("seed = 0", "custom_objects = {tensorboard_log = 'log'}", "Unknown setting 'custom_objects'"),
    ],
)
def test_an_invalid_settings_edit_is_rejected(tabular_run, old, new, message):
    replace_in_settings(tabular_run, old, new)
    with pytest.raises(SettingError, match=f"{message}.* Edited in .*settings.toml"):
        resume(tabular_run)
    assert new in (tabular_run / "settings.toml").read_text()


def test_a_run_without_a_copy_of_its_settings_file_reports_a_difference(tmp_path):
    run_directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3-table", tmp_path / "run")
    replace_in_settings(run_directory, "gamma = 0.99", "gamma = 0.5")
    with pytest.warns(UserWarning, match=r"gamma=0.5 \(the run has 0.99\)"):
        assert resume(run_directory).gamma == 0.99


@pytest.mark.parametrize("last_text", ["map_na", "gamma = 0.9"])
def test_a_truncated_settings_file_is_restored_from_the_checkpoint(tabular_run, last_text):
    file = tabular_run / "settings.toml"
    text = file.read_text()
    file.write_text(text[: text.index(last_text) + len(last_text)])
    with pytest.warns(UserWarning, match="Using the settings of the last checkpoint"):
        assert resume(tabular_run).gamma == 0.99
    assert file.read_text() == text


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_settings_file_cannot_choose_the_log_directory(tabular_run, tmp_path, has_checkpoint):
    replace_in_settings(tabular_run, 'tensorboard_log = "none"', f'tensorboard_log = "{tmp_path / "injected"}"')
    if not has_checkpoint:
        shutil.rmtree(tabular_run / "checkpoints")
        (tabular_run / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="cannot choose where to write"):
        resume(tabular_run, total_timesteps=200)
    assert not (tmp_path / "injected").exists()


def test_a_failed_resume_raises_a_specific_error_and_keeps_the_files(run_directory):
    with pytest.raises(FileNotFoundError, match="No run at"):
        resume(run_directory / "typo")
    with pytest.raises(ModelFileError, match="buffer_size"):
        resume(run_directory, buffer_size=400)
    with pytest.raises(SettingError, match="already at step 400"):
        resume(run_directory, total_timesteps=300)
    with pytest.raises(SettingError, match="already holds a run"):
        DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(10, checkpoint_dir=run_directory)
    newest = list_checkpoint_files(run_directory)[0]
    newest.write_bytes(newest.read_bytes().replace(b'format_version\\": 4', b'format_version\\": 9'))
    with pytest.raises(ModelFileError, match="format version 9"):
        resume(run_directory)
    for file in (*list_checkpoint_files(run_directory), run_directory / "model.safetensors"):
        truncate_file(file)
    with pytest.raises(ModelFileError, match="truncated"):
        resume(run_directory)
    assert len(list_checkpoint_files(run_directory)) == 2 and len(read_metrics(run_directory)) == 8


def test_a_run_without_a_checkpoint_restarts_from_step_zero(run_directory, stopped_run):
    shutil.rmtree(run_directory / "checkpoints")
    (run_directory / "model.safetensors").unlink()
    assert_array_equal(get_weights(resume(run_directory)), stopped_run[1])


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint_valid(run_directory, stopped_run, monkeypatch):
    def write_partially(file, content):
        file.write_text("half")
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_disk = CallAtStep(600, lambda: monkeypatch.setattr(Path, "write_bytes", write_partially))
        resume(run_directory, callback=fill_disk, checkpoint_seconds=0.003)
    monkeypatch.undo()
    assert not list(run_directory.rglob("*.tmp"))
    assert_array_equal(get_weights(resume(run_directory)), stopped_run[1])


def test_a_run_directory_has_one_writer(run_directory, stopped_run):
    def try_concurrent_writes():
        with pytest.raises(SettingError, match="in use"):
            resume(run_directory)
        with pytest.raises(SettingError, match="in use"):
            DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(
                10, checkpoint_dir=run_directory, overwrite=True
            )

    assert_array_equal(
        get_weights(resume(run_directory, callback=CallAtStep(500, try_concurrent_writes))), stopped_run[1]
    )


def test_a_diverged_run_keeps_its_last_finite_weights(tmp_path):
    class RewardSpikeEnv(CounterEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, 1e30 if len(self.log) == 2500 else reward, *rest

    model = DQN("MlpPolicy", RewardSpikeEnv(), **PRIORITIZED_SETTINGS)
    with pytest.raises(DivergenceError, match=r"loss became (inf|nan) by step 4,000"):
        model.learn(5000, checkpoint_dir=tmp_path)
    assert model.num_updates > 400 and np.isfinite(get_weights(model)).all()
    assert_array_equal(get_weights(load(tmp_path)), get_weights(model))
    assert (read_metrics(tmp_path)[-1]["steps"], read_metrics(tmp_path)[-1]["loss"]) == ("4000", "nan")
    assert resume(tmp_path, CounterEnv()).num_timesteps == 5000
    assert "nan" not in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize(("saved_size", "buffer_size"), [(100, 60), (100, 100), (60, 100)])
@pytest.mark.slow
def test_a_saved_replay_loads_into_a_buffer_of_any_size(saved_size, buffer_size, tmp_path):
    first, second = CounterEnv(7), CounterEnv(7)
    model = DQN("MlpPolicy", first, **PRIORITIZED_SETTINGS | {"buffer_size": saved_size})
    model.learn(250, CheckpointCallback(250, tmp_path, save_replay_buffer=True))
    saved_count = len(get_stored_transitions(model)[0])
    loaded = load(tmp_path / "rl_model_250_steps", buffer_size=buffer_size)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_250_steps.pkl")
    second.episode = 100
    loaded.set_env(second)
    loaded.learn(4, reset_num_timesteps=False)
    (stored,) = get_stored_transitions(loaded)
    assert sorted(stored) == (first.log + second.log)[-len(stored) :]
    assert len(stored) == (saved_count + 4 if buffer_size > saved_size else pytest.approx(buffer_size * 7 / 8, abs=2))
    assert loaded.num_updates == model.num_updates + 1


def test_an_incompatible_replay_file_is_rejected(run_directory):
    model = resume(run_directory, total_timesteps=400)
    model.save_replay_buffer(run_directory / "replay")
    with pytest.raises(ModelFileError, match="holds a replay, not a model"):
        load(run_directory / "replay")
    with pytest.raises(ModelFileError, match="holds a model, not a replay"):
        model.load_replay_buffer(run_directory / "model")
    with pytest.raises(ModelFileError, match=r"holds a model. Choose another path for the replay"):
        model.save_replay_buffer(run_directory / "model")
    untrained = load(run_directory)
    untrained.load_replay_buffer(run_directory / "replay")
    untrained.save_replay_buffer(run_directory / "copy")
    assert_equal(*(dict(model_file.read_file(run_directory / name, "replay").arrays) for name in ("copy", "replay")))
    other = DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS)
    with pytest.raises(ModelFileError, match="n_envs is 2 in the file"):
        other.load_replay_buffer(run_directory / "replay")
    with pytest.raises(SettingError, match="only after learn"):
        other.save_replay_buffer(run_directory / "empty")


def test_overwrite_replaces_only_the_runs_files(run_directory):
    (run_directory / "checkpoints/rl_model_10_steps.safetensors").write_text("user data")
    DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(100, checkpoint_dir=run_directory, overwrite=True)
    assert (run_directory / "checkpoints/rl_model_10_steps.safetensors").read_text() == "user data"
    assert resume(run_directory).num_timesteps == 100 and not (run_directory / ".replaced").exists()


def test_env_kwargs_are_saved_and_restored_with_the_run(tmp_path):
    received_kwargs = []

    def make_env(**kwargs):
        received_kwargs.append(kwargs)
        return TwoStepEnv()

    kwargs = {"reward": np.int64(7), "limit": -np.inf, "data": tmp_path}
    QLearning(make_env, policy="LinearPolicy", env_kwargs=kwargs).learn(10, checkpoint_dir=tmp_path)
    with pytest.raises(SettingError, match=r"\['data'\] could not be saved"):
        resume(tmp_path, make_env)
    resume(tmp_path, make_env, env_kwargs={"data": "here"})
    resume(tmp_path, make_env)
    assert received_kwargs[1:] == [kwargs | {"data": "here"}] * 2


def test_a_signal_does_not_wait_for_a_callback_that_hangs(tmp_path):
    def raise_sigterm_and_sleep():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(SystemExit, match="143"):
        QLearning("FrozenLake-v1").learn(1000, CallAtStep(100, raise_sigterm_and_sleep), checkpoint_dir=tmp_path)
    assert load(tmp_path).num_timesteps == 100


def test_a_large_replay_is_written_incrementally_and_a_failed_segment_is_retried(tmp_path, monkeypatch):
    monkeypatch.setattr("bellmax.buffers.transfer._CHUNK_BYTES", 1000)
    write, segments = model_file.write_file, []

    def write_or_fail_once(path, description, tree):
        if description.get("content") == "segment":
            segments.append(path)
            if len(segments) == 2:
                raise OSError("No space left on device")
        write(path, description, tree)

    monkeypatch.setattr(model_file, "write_file", write_or_fail_once)
    with pytest.raises(OSError, match="No space"):
        DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(1000, checkpoint_dir=tmp_path)
    monkeypatch.undo()
    assert_array_equal(
        get_weights(resume(tmp_path)), get_weights(DQN("MlpPolicy", "CartPole-v1", **SMALL_BUFFER_SETTINGS).learn(1000))
    )


@pytest.mark.parametrize("separator", ["\t", "|"])
def test_rows_saved_with_another_separator_are_not_lost(separator, tmp_path, recwarn):
    file, text = tmp_path / "metrics.csv", "steps,loss,seconds\n10,0.5,1\n"
    file.write_text(text.replace(",", separator))
    MetricsFile(file, 10).append_row({"steps": 20, "loss": 0.25})
    if separator == "\t":
        assert file.read_text().startswith(f"{text}20,0.25,")
    else:
        assert (tmp_path / "metrics.csv.damaged").read_text() == text.replace(",", "|")
        assert "is kept as" in str(recwarn.pop().message)
