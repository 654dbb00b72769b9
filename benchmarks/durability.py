"""Kills runs and resumes them, and times checkpoints."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import COMMAND, run_command, run_worker
from safetensors.numpy import load_file

KILLS_PER_RUN = 10


def check_kill_recovery(options):
    """SIGKILL `bellmax train CartPole-v1` at random moments, ten times for each seed, and compare its final weights."""
    for seed in options.seeds:
        rng, partial_write_count, row_counts = random.Random(seed), 0, []
        with tempfile.TemporaryDirectory() as temporary_directory:
            reference_directory, directory = Path(temporary_directory, "whole"), Path(temporary_directory, "killed")
            train = [COMMAND, "train", "CartPole-v1", "--seed", str(seed), "--algo", options.algo or "dqn", "--out"]
            run_command([*train, reference_directory])
            command = [*train, directory, "--checkpoint-seconds", "0.005"]
            for kill_index in range(KILLS_PER_RUN):
                kill_during_startup = kill_index > 0 and rng.random() < 0.15
                with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
                    if not kill_during_startup:
                        process.stdout.readline()
                    time.sleep(rng.uniform(0, 2 if kill_during_startup else 0.6))
                    process.kill()
                    if errors := process.stderr.read():
                        sys.exit(f"seed {seed}: {errors}")
                partial_write_count += any(directory.rglob("*.tmp"))
                row_counts.append(len(read_metrics(directory)))
                command = [COMMAND, "resume", directory]
            run_command([*command, "--checkpoint-seconds", 30])
            weights, expected_weights = (
                load_file(path / "model.safetensors") for path in (directory, reference_directory)
            )
            are_equal = all((weights[name] == expected_weights[name]).all() for name in expected_weights)
            print(
                f"seed {seed}: {partial_write_count} kills left a half-written file; rows at the kills {row_counts}; "
                f"same weights {are_equal}; same metrics {read_metrics(directory) == read_metrics(reference_directory)}"
            )


def read_metrics(directory):
    file = directory / "metrics.csv"
    return [line.rpartition(",")[0] for line in file.read_text().splitlines()] if file.exists() else []


def measure_checkpoints(options):
    """Checkpoint overhead: the time for which training blocks, and the CPU time of the writer thread."""
    cases = {
        "cartpole": {"env": "CartPole-v1", "steps": 50_000, "preset": "CartPole-v1"},
        "long cartpole": {"env": "CartPole-v1", "steps": 1_000_000, "preset": "CartPole-v1"},
        "atari": {"env": "pong", "steps": 505_000, "torso": "nature", "n_envs": 16}
        | dict.fromkeys(("buffer_size", "learning_starts"), 500_000),
    }
    for name in options.only or cases:
        print(name, run_worker("checkpoint_cost", **cases[name]))
