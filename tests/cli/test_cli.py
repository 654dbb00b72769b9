import contextlib
import csv
import os
import pty
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, get_weights

from bellmax import Rainbow, load, preset
from bellmax.cli.run_config import build_run_config

TRAIN_ARGUMENTS = ["CartPole-v1", "--steps", "400", "--set", "net_arch=[16]"]
# On the probe envs, these select the program that most other tests compile.
TINY_ARGUMENTS = [f"--set={name}={value}" for name, value in TINY_SETTINGS.items() if name != "seed"]
RUN_FILES = ["checkpoints", "curve.png", "metrics.csv", "model.safetensors", "settings.toml"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_train_writes_settings_metrics_and_a_model_that_eval_loads(bellmax):
    output = bellmax("train", *TRAIN_ARGUMENTS, "--seed", "3", "--out", "run")
    assert "its preset" in output and "net_arch=(16,)" in output.replace("[16]", "(16,)")
    assert all(f"{name}=" in output for name in preset("CartPole-v1").settings)
    assert "steps/s" in output and "\x1b" not in output
    assert sorted(p.name for p in Path("run").glob("[!.]*")) == RUN_FILES
    settings = tomllib.loads(Path("run/settings.toml").read_text())
    assert (settings["env"], settings["steps"], settings["seed"]) == ("CartPole-v1", 400, 3)
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [int(row["steps"]) for row in rows] == list(range(20, 401, 20))
    assert rows[0]["loss"] == "" and float(rows[-1]["loss"]) > 0
    assert int(rows[-1]["updates"]) == load("run").num_updates > 0
    assert "over 4 episodes" in bellmax("eval", "run", "--episodes", "4")
    assert "2 episodes were truncated" in bellmax("eval", "run", "--episodes", "2", "--max-episode-steps", "3")


def test_a_runs_settings_file_reproduces_it(bellmax):
    bellmax("train", *TRAIN_ARGUMENTS)
    bellmax("train", "CartPole-v1", "--config", "runs/CartPole-v1-dqn-1/settings.toml")
    assert_array_equal(get_weights(load("runs/CartPole-v1-dqn-1")), get_weights(load("runs/CartPole-v1-dqn-2")))


def test_options_override_a_runs_settings_file_and_its_derived_values(bellmax):
    bellmax("train", *TRAIN_ARGUMENTS, "--out", "run")
    run_config = build_run_config("CartPole-v1", Path("run/settings.toml"), ["n_envs=16"], algo="rainbow")
    settings = Rainbow("MlpPolicy", run_config.env, **run_config.settings).settings
    assert settings.prioritized and settings.noisy and settings.distribution == "categorical"
    assert (settings.gradient_steps, settings.net_arch) == (4, (16,))


def test_a_run_that_fails_before_its_first_update_changes_no_file(bellmax):
    Path("bad_envs.py").write_text(
        "import gymnasium, probes\n"
        "class Bad(probes.TwoStepEnv):\n"
        "    def step(self, action): return self.points[0], None, False, False, {}\n"
        "gymnasium.register('Bad-v0', Bad, disable_env_checker=True)"
    )
    bellmax("train", *TRAIN_ARGUMENTS, "--out", "run")
    before = read_files("run")
    bellmax("train", "bad_envs:Bad-v0", *TINY_ARGUMENTS, "--out", "run", "--overwrite", status=2)
    assert before == read_files("run")
    bellmax("train", "bad_envs:Bad-v0", *TINY_ARGUMENTS, "--out", "new", status=2)
    assert not Path("new").exists()


def test_a_run_is_overwritten_only_on_request(bellmax):
    bellmax("train", *TRAIN_ARGUMENTS, "--out", "run")
    before = read_files("run")
    assert "already holds a run" in bellmax("train", *TRAIN_ARGUMENTS, "--out", "run", status=2)
    bellmax("train", *TRAIN_ARGUMENTS, "--out", "run", "--overwrite", "--set", "gamma=7", status=2)
    assert before == read_files("run")
    bellmax("train", *TRAIN_ARGUMENTS, "--out", "run", "--overwrite", "--seed", "5")
    assert load("run").seed == 5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["train", "CartPol-v1"], "Did you mean"),
        (["train", "CartPole-v1", "--algo", "rainbo"], "Did you mean 'rainbow'"),
        (["train", "CartPole-v1", "--set", "gama=1"], "Did you mean 'gamma'"),
        (["train", "CartPole-v1", "--set", "gamma"], "KEY=VALUE"),
        (["train", "CartPole-v1", "--steps", "-5"], "steps must be"),
        (["train", "CartPole-v1", "--config", "none.toml"], "none.toml"),
        (["train", "a:b:c"], "module:Class"),
        (["train", "CartPole-v1", "--set", "env=Acrobot-v1"], "Unknown setting 'env'"),
        (["eval", "nowhere"], "No saved model"),
    ],
)
def test_invalid_arguments_print_one_line_and_create_no_file(bellmax, args, message):
    output = bellmax(*args, status=2)
    assert message in output and output.count("\n") == 1
    assert not list(Path().iterdir())


def test_settings_are_parsed_from_common_notations(tmp_path):
    config = tmp_path / "c.toml"
    config.write_bytes(b"\xef\xbb\xbfsteps = 5e3\r\ngamma = 0.5\r\ntau = 0.1\r\n[policy_kwargs]\r\nnet_arch = [8]\r\n")
    assignments = ["buffer_size=100_000", "gamma = .9", "noisy=TRUE", "max-grad-norm=none", "loss=huber"]
    run_config = build_run_config("Unknown-v0", config, assignments, algo="C51")
    assert (run_config.algo, run_config.steps) == ("c51", 5000)
    assert run_config.settings == dict(  # noqa: C408
        gamma=0.9, tau=0.1, net_arch=[8], buffer_size=100_000, noisy=True, max_grad_norm=None, loss="huber"
    )


def test_eval_imports_a_module_only_when_the_user_names_it(bellmax):
    Path("user_envs.py").write_text("import gymnasium, probes\ngymnasium.register('Custom-v0', probes.TwoStepEnv)")
    assert "default settings" in bellmax(
        "train", "user_envs:Custom-v0", *TINY_ARGUMENTS, "--steps", "100", "--out", "run"
    )
    assert "name it with --env" in bellmax("eval", "run", status=2)
    assert "mean return" in bellmax("eval", "run", "--env", "user_envs:Custom-v0")


# It has the spaces of the probe envs, but does not import them: each evaluation worker would import JAX.
ENV_FILE_SOURCE = """
import gymnasium, numpy
from sibling import REWARD

class Custom(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-numpy.inf, numpy.inf, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size, name="x"):
        assert size == (3, None) and name == "007"

    def reset(self, *, seed=None, options=None):
        return numpy.zeros(2, "float32"), {}

    def step(self, action):
        return numpy.zeros(2, "float32"), REWARD, True, False, {}

open("imported", "w").close()
"""


def test_an_env_from_a_file_takes_arguments_and_is_imported_only_when_named(bellmax):
    Path("sim").mkdir()
    Path("sim/plant.py").write_text(ENV_FILE_SOURCE)
    Path("sim/sibling.py").write_text("REWARD = 2.5")
    assert "missing a required argument: 'size'" in bellmax("train", "sim/plant.py:Custom", status=2)
    assert "has no class or function Custo." in bellmax("train", "sim/plant.py:Custo", status=2)
    assert "no file" in bellmax("train", "plant.py:Custom", status=2)
    arguments = "--env-arg", "size=(3,None)", "--set", "env_kwargs.name=007"
    bellmax("train", "sim/plant.py:Custom", "--steps", 400, *TINY_ARGUMENTS, *arguments, "--out", "run")
    bellmax("train", "sim/plant.py:Custom", "--config", "run/settings.toml", "--out", "repeat")

    del sys.modules["plant"]
    Path("imported").unlink()
    assert_array_equal(get_weights(load("repeat")), get_weights(load("run")))
    assert "imports code" in bellmax("resume", "run", status=2)
    assert not Path("imported").exists()
    assert "has reached its 400 steps" in bellmax("resume", "run", "--env", "sim/plant.py:Custom")
    assert "at step 400 of 1,000" in bellmax("resume", "run", "--env", "sim/plant.py:Custom", "--steps", "1e3")
    assert "mean return 2.5 " in bellmax("eval", "run", "--env", "sim/plant.py:Custom")
    assert load("run").num_timesteps == 1000


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_same_weights(bellmax):
    options = *TRAIN_ARGUMENTS, "--steps", "20000", "--seed", "1"
    command = [sys.executable, "-m", "bellmax", "train", *options, "--out", "run", "--checkpoint-seconds", "0.01"]
    bellmax("train", *options, "--out", "uninterrupted")  # also caches the program for the subprocess
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        metrics = Path("run/metrics.csv")
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 4):
            time.sleep(0.002)
        process.kill()
    assert "This model is from step" in bellmax("eval", "run", "--episodes", "1")
    assert "Resuming DQN" in bellmax("resume", "run")
    assert_array_equal(get_weights(load("run")), get_weights(load("uninterrupted")))


def test_help_imports_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bellmax", "--help"], capture_output=True, text=True
    )
    assert "train" in result.stdout
    assert not any(name in result.stderr for name in ("jax", "numpy", "gymnasium"))


@pytest.mark.slow
def test_a_terminal_shows_a_progress_bar_and_sigint_saves_the_model(tmp_path):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "bellmax", "train", *TRAIN_ARGUMENTS, "--steps", "1e7", "--out", tmp_path]
    with subprocess.Popen(
        command,
        stdout=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        output, deadline = b"", time.time() + 120
        while output.count(b"left") < 15 and time.time() < deadline:
            output += os.read(controller, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(controller)
    assert b"\r\x1b[2K" in output and b"steps/s" in output
    assert 0 < load(tmp_path).num_timesteps < 1e7


def test_atari_games_get_the_fast_preset_or_a_named_one():
    def build_config(**options):
        return build_run_config("PongNoFrameskip-v4", None, [], **options)

    assert build_config().settings == preset("atari").settings
    assert build_config(algo="pqn").settings == preset("atari-pqn").settings
    assert build_config(algo="qrdqn").settings == preset("atari").settings | {"distribution": "quantile"}
    assert build_config(preset="rainbow")[1:4] == ("rainbow", "auto", 50_000_000)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_an_atari_run_reports_raw_and_human_normalized_scores(bellmax):
    output = bellmax("train", "breakout", "--steps", "500", "--set", "n_envs=1", "--set", "train_freq=50",
                     "--set", "learning_starts=50", "--set", "buffer_size=1000", "--out", "run")  # fmt: skip
    assert "the atari preset" in output and "Protocol: raw scores of whole games" in output
    assert float(list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))[-1]["human_normalized"]) < 0.2
    assert "human-normalized score" in bellmax("eval", "run", "--episodes", "1")
    assert "Did you mean 'nature-dqn'" in bellmax("train", "pong", "--preset", "nature", status=2)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_continuous_actions_select_an_actor_critic_that_its_settings_file_reproduces(bellmax):
    assert build_run_config("BipedalWalker-v3", None, []).algo == "td3"
    assert build_run_config("Hopper-v5", None, [], algo="sac").settings == preset("mujoco").settings | {
        "soft": True, "policy_delay": 1, "target_policy_noise": 0,
    }  # fmt: skip
    options = ["--steps", "200", "--set", "net_arch=[8]", "--set", "action_noise_sigma=[0.3]"]
    assert "Training DDPG" in bellmax("train", "Pendulum-v1", *options, "--out", "first")
    bellmax("train", "Pendulum-v1", "--config", "first/settings.toml", "--out", "second")
    assert_array_equal(get_weights(load("first")), get_weights(load("second")))
    assert "mean return -" in bellmax("eval", "first", "--episodes", "1")
    assert "Use DDPG, TD3 or SAC" in bellmax("train", "Pendulum-v1", "--algo", "dqn", status=2)
    assert "Use DQN" in bellmax("train", "CartPole-v1", "--algo", "sac", status=2)


@pytest.mark.parametrize("kept_length", [0, 12, len('env = "Taxi-v4"\n')])
def test_a_truncated_settings_file_is_restored_or_reported_with_a_remedy(bellmax, kept_length):
    bellmax("train", "Taxi-v4", "--steps", 100, "--seed", 1, "--out", "run")
    full_text = Path("run/settings.toml").read_text()
    for directory in ("run", "unstarted"):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "settings.toml").write_text(full_text[:kept_length])
    with pytest.warns(UserWarning, match="Using the settings of the last checkpoint"):
        assert "mean return" in bellmax("eval", "run", "--episodes", 1)
        bellmax("resume", "run")
    assert Path("run/settings.toml").read_text() == full_text
    assert "name the env with --env" in bellmax("resume", "unstarted", status=2)
    with pytest.warns(UserWarning, match="only the arguments of this call"):
        assert "start it again" in bellmax("resume", "unstarted", "--env", "Taxi-v4", status=2)
    assert "at step 100 of 200" in bellmax("resume", "run", "--steps", 200)
    assert Path("run/settings.toml.damaged").read_text() == full_text[:kept_length]

    Path("unstarted/settings.toml").write_text(full_text[: full_text.index("exploration_final_eps")])
    with pytest.warns(UserWarning, match="lacks exploration_final_eps"):
        bellmax("resume", "unstarted")


@pytest.mark.parametrize("name", ["~name", "~root"])
def test_a_leading_tilde_after_dot_slash_is_not_expanded(bellmax, name):
    bellmax("train", "FrozenLake-v1", "--steps", 100, "--out", f"./{name}")
    assert Path(name, "model.safetensors").is_file()
    assert "at step 100 of 200" in bellmax("resume", f"./{name}", "--steps", 200)
    assert "mean return" in bellmax("eval", f"./{name}", "--episodes", 1)


TRACKED_ENV_SOURCE = """
import signal, gymnasium, pathlib

class Tracked(gymnasium.Wrapper):
    def __init__(self, failure=None):
        super().__init__(gymnasium.make("FrozenLake-v1"))
        self.failure, self.marker = failure, pathlib.Path(f"{id(self)}.open")
        self.marker.touch()

    def step(self, action):
        if self.failure == "signal":
            assert callable(signal.getsignal(signal.SIGTERM)), "SIGTERM would terminate the process immediately"
            signal.raise_signal(signal.SIGTERM)
        if self.failure == "error":
            raise OSError("simulator failed")
        return super().step(action)

    def close(self):
        self.marker.unlink(missing_ok=True)
"""


@pytest.mark.parametrize(("failure", "status"), [("none", 0), ("error", None), ("signal", 143)])
def test_commands_close_their_envs_on_success_error_and_signal(bellmax, failure, status):
    Path("tracked.py").write_text(TRACKED_ENV_SOURCE)
    env, options = "tracked.py:Tracked", ["--algo", "qlearning", "--steps", 100]
    bellmax("train", env, *options, "--out", "run")
    for arguments in (["train", env, *options], ["eval", "run", "--env", env], ["resume", "run", "--env", env]):
        steps = ["--steps", 200] * (arguments[0] == "resume")
        with pytest.raises(OSError, match="simulator failed") if failure == "error" else contextlib.nullcontext():
            bellmax(*arguments, *steps, "--env-arg", f"failure={failure}", status=status)
        assert not list(Path().glob("*.open")), arguments
    bellmax("resume", "run", "--env", env, "--steps", 1, status=2)
    bellmax("train", env, *options, "--out", "run", status=2)
    assert not list(Path().glob("*.open"))
