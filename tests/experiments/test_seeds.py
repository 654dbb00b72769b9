import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, get_weights

from bellmax import DQN, QLearning, load, train_seeds
from bellmax.errors import EnvError, SettingError
from bellmax.experiments import pool
from bellmax.experiments.seeds import prepare_runs


@pytest.mark.slow
def test_a_seed_in_a_batch_equals_a_single_run(tmp_path):
    # These run first, so that the workers load the program from the compilation cache.
    single_runs = [DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS | {"seed": seed}).learn(300) for seed in (5, 6, 7)]
    models = train_seeds(DQN, "CartPole-v1", 300, 3, tmp_path, **TINY_SETTINGS | {"seed": 5})
    assert sorted(os.listdir(tmp_path)) == ["seed-5", "seed-6", "seed-7"]  # noqa: PTH208
    assert_array_equal(list(map(get_weights, models)), list(map(get_weights, single_runs)))
    with pytest.raises(SettingError, match="already holds a run"):
        train_seeds(DQN, "CartPole-v1", 300, [4, 5, 6, 7], tmp_path, **TINY_SETTINGS)
    assert not (tmp_path / "seed-4").exists() and load(tmp_path / "seed-5").num_timesteps == 300


@pytest.mark.slow
def test_a_batch_that_is_stopped_leaves_no_process_and_resumes(tmp_path, bellmax):
    command = [sys.executable, "-m", "bellmax"]
    train = ["train", "CliffWalking-v1", "--steps", "150000", "--seeds", "3", "--out", tmp_path]
    with subprocess.Popen([*command, *train], stdout=subprocess.PIPE, text=True) as parent:
        while not (tmp_path / "seed-0/metrics.csv").exists() and parent.poll() is None:
            time.sleep(0.005)
        children = psutil.Process(parent.pid).children()
        workers = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
        parent.send_signal(signal.SIGTERM)
        assert "bellmax resume" in parent.communicate()[0] and parent.returncode == 143
    assert workers and not any(worker.is_running() for worker in workers)
    bellmax("resume", tmp_path)
    for seed in (0, 2):
        single_run = QLearning("CliffWalking-v1", seed=seed).learn(150_000)
        assert_array_equal(load(tmp_path / f"seed-{seed}").q_values(np.arange(48)), single_run.q_values(np.arange(48)))


def test_a_batch_that_fails_at_its_first_step_restores_the_overwritten_batch(tmp_path, tmp_path_factory):
    close_log = tmp_path_factory.mktemp("log") / "closed"

    class FailingWrapper(gym.Wrapper):
        def close(self):
            close_log.write_text(str(os.getpid()))

        def step(self, action):
            raise ValueError("step failed")

    QLearning("FrozenLake-v1", seed=0).learn(500, checkpoint_dir=tmp_path / "seed-0")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(ValueError, match="step failed"):
        train_seeds(QLearning, lambda: FailingWrapper(gym.make("FrozenLake-v1")), 900, 1, tmp_path, overwrite=True)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before
    assert close_log.read_text() != str(os.getpid())
    with pytest.raises(SettingError, match="holds a batch"):
        QLearning("FrozenLake-v1").learn(10, checkpoint_dir=tmp_path)
    with pytest.raises(SettingError, match="holds a single run"):
        train_seeds(QLearning, "FrozenLake-v1", 10, 1, tmp_path / "seed-0", overwrite=True)


def test_a_crash_fails_only_its_job_and_workers_do_not_import_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "assign_gpu", int)  # the real function imports JAX in the worker
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    Path("cloudpickle.py").write_text("open('imported', 'w')")
    outcomes = []

    def record_outcome(get_result):
        try:
            outcomes.append(get_result())
        except EnvError as error:
            outcomes.append(str(error))

    functions = partial(os._exit, 3), partial(sys.exit, 4), partial(os.getenv, "PYTHONSAFEPATH")
    with pool.ProcessPool(None, 1) as workers:
        workers.run_jobs(pool.Job(function, record_outcome) for function in functions)
    assert "EXIT(3)" in outcomes[0] and "SystemExit(4)" in outcomes[1] and outcomes[2] == os.getenv("PYTHONSAFEPATH")
    assert not Path("imported").exists()


def test_preparing_a_batch_leaves_the_global_generators_unchanged(tmp_path):
    state = random.getstate()
    prepare_runs(QLearning, "FrozenLake-v1", 10, 2, tmp_path, overwrite=False)
    assert random.getstate() == state
