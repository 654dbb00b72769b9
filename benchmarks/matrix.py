"""Times each agent through each interface. `matrix.py JOB LIBRARY AGENT SIZE DIRECTORY` runs one measurement."""

import importlib
import itertools
import json
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

from cases import NO_EXTRAS, PLAIN_ACTOR_CRITIC, PLAIN_DQN
from processes import BENCHMARK_DIRECTORY, COMMAND, PEER_PYTHON, install_peers, measure_runtime, run_command

# The large case has ten times the observation (or states), the weights, the replay, the batch to predict and the
# episodes to evaluate.
SCALES = {"small": 1, "large": 10}
_WIDTHS = {"small": 64, "large": 200}
_EXTENSIONS = "double", "dueling", "prioritized", "noisy", "munchausen", "layer_norm"
_TABULAR = "QLearning", "DoubleQLearning", "Sarsa", "ExpectedSarsa"
_CONTINUOUS = "DDPG", "TD3", "SAC"
# name: (class name, additional settings)
AGENTS = {
    "DQN": ("DQN", PLAIN_DQN),
    **{extension: ("DQN", PLAIN_DQN | {extension: True}) for extension in _EXTENSIONS},
    "n_steps": ("DQN", PLAIN_DQN | {"n_steps": 3}),
    **{name: (name, NO_EXTRAS) for name in ("C51", "Rainbow", "IQN")},
    "QRDQN": ("QRDQN", PLAIN_DQN),
    **{name: (name, {}) for name in ("PQN", "NFQ", *_TABULAR)},
    **{name: (name, PLAIN_ACTOR_CRITIC) for name in _CONTINUOUS},
    "PPO": ("PPO", NO_EXTRAS),
}
PEERS = {"QRDQN": "sb3_contrib"} | dict.fromkeys(("DQN", "n_steps", "PPO", *_CONTINUOUS), "stable_baselines3")
COLUMNS = "steps/s", "train s", "resume s", "predict µs", "batch µs", "evaluate ms", "save ms", "load ms"


def measure_matrix(options):
    """A row for each agent and size, with SB3's result in parentheses where it has the agent."""
    os.chdir(BENCHMARK_DIRECTORY)
    print("| Agent | Size |", " | ".join(COLUMNS), "|\n" + "|---" * (2 + len(COLUMNS)) + "|")
    for name, size in itertools.product(options.only or AGENTS, SCALES):
        bellmax_row, peer_row = (
            _measure_row("bellmax", name, size),
            _measure_row(PEERS[name], name, size) if name in PEERS else {},
        )
        cells = [
            _format_value(bellmax_row[column]) + (f" ({_format_value(peer_row[column])})" if peer_row else "")
            for column in COLUMNS
        ]
        slower_columns = [
            column for column in peer_row if (bellmax_row[column] < peer_row[column]) == (column == "steps/s")
        ]
        print(f"| {name} | {size} |", " | ".join(cells), "|", *(["BEHIND:", *slower_columns] if slower_columns else []))


def _format_value(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _measure_row(library, name, size):
    (algo, env, settings, steps), is_bellmax = _get_case(library, name, size), library == "bellmax"
    if not is_bellmax:
        install_peers()
    with tempfile.TemporaryDirectory() as directory:

        def make_command(job):
            return [sys.executable if is_bellmax else PEER_PYTHON, __file__, job, library, name, size, directory]

        train_command, resume_command = make_command("train"), make_command("resume")
        if is_bellmax:
            flat_settings = settings.pop("policy_kwargs", {}) | settings
            assignments = [f"--set={key}={json.dumps(value)}" for key, value in flat_settings.items()]
            train_command = [COMMAND, "train", env, "--algo", algo, "--steps", steps, "--out", directory, *assignments]
            resume_command = [COMMAND, "resume", directory, "--env", env, "--steps", 2 * steps]
        return {"train s": measure_runtime(train_command), "resume s": measure_runtime(resume_command)} | json.loads(
            run_command(make_command("calls")).splitlines()[-1]
        )


def _get_case(library, name, size):
    (algo, extra_settings), scale = AGENTS[name], SCALES[size]
    if library != "bellmax":
        extra_settings = {"n_steps": 3} if name == "n_steps" else {}
    if algo in _TABULAR:
        return algo, f"own_env:Cells{100 * scale}-v0", {"seed": 0}, 100_000
    settings = {"seed": 0, "policy_kwargs": {"net_arch": [_WIDTHS[size]] * 2}}
    if algo not in ("PQN", "NFQ", "PPO"):
        settings |= {"buffer_size": 100_000 * scale, "learning_starts": 100, "batch_size": 32, "gradient_steps": 1}
        settings |= {"train_freq": 1} if algo in _CONTINUOUS else {"train_freq": 4, "target_update_interval": 1000}
    if algo == "QRDQN":
        settings["policy_kwargs"]["n_quantiles"] = 32
    env_name, steps = ("Dial", 2000) if algo in _CONTINUOUS else ("Switch", 12_288 if algo == "PPO" else 10_000)
    return algo, f"own_env:{env_name}{4 * scale}-v0", settings | extra_settings, steps


def _load_case(library, name, size):
    import gymnasium as gym

    algo, env, settings, steps = _get_case(library, name, size)
    agent_class, policy = getattr(importlib.import_module(library), algo), [] if algo in _TABULAR else ["MlpPolicy"]
    env_argument = env if library == "bellmax" else gym.make(env)
    return agent_class, env_argument, lambda: agent_class(*policy, env_argument, **settings), steps


def _save_model_and_replay(model, directory):
    model.save(directory / "model")
    if hasattr(model, "replay_buffer"):
        model.save_replay_buffer(directory / "replay")


def train_peer(library, name, size, directory):
    """Run the peer library's equivalent of `bellmax train`."""
    *_, make_model, steps = _load_case(library, name, size)
    _save_model_and_replay(make_model().learn(steps), directory)


def resume_peer(library, name, size, directory):
    agent_class, env, _, steps = _load_case(library, name, size)
    model = agent_class.load(directory / "model", env)
    if hasattr(model, "replay_buffer"):
        model.load_replay_buffer(directory / "replay")
    _save_model_and_replay(model.learn(steps, reset_num_timesteps=False), directory)


def measure_calls(library, name, size, directory):
    import numpy as np

    agent_class, env, make_model, steps = _load_case(library, name, size)
    package = "bellmax" if library == "bellmax" else "stable_baselines3"
    evaluate = importlib.import_module(f"{package}.common.evaluation").evaluate_policy
    model, path = make_model().learn(steps // 10), directory / "timed"
    start = time.perf_counter()
    model.learn(steps // 2, reset_num_timesteps=False)
    speed = steps // 2 / (time.perf_counter() - start)
    obs = np.array([model.observation_space.sample() for _ in range(100 * SCALES[size])])

    def measure_seconds(call, number=1):
        call()
        return sorted(timeit.repeat(call, number=number, repeat=7))[3] / number

    times = (
        1e6 * measure_seconds(lambda: model.predict(obs[0], deterministic=True), 200),
        1e6 * measure_seconds(lambda: model.predict(obs, deterministic=True), 20),
        1e3 * measure_seconds(lambda: evaluate(model, env, 2 * SCALES[size], warn=False)),
        1e3 * measure_seconds(lambda: model.save(path)),
        1e3 * measure_seconds(lambda: agent_class.load(path)),
    )
    print(json.dumps({"steps/s": speed} | dict(zip(COLUMNS[3:], times, strict=True))))


JOBS = {"train": train_peer, "resume": resume_peer, "calls": measure_calls}

if __name__ == "__main__":
    JOBS[sys.argv[1]](*sys.argv[2:5], Path(sys.argv[5]))
