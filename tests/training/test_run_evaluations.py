"""The greedy evaluations of a run, and the logs of continuing tasks."""

import csv
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from probes import TINY_SETTINGS, CallAtStep, learn_until_sigterm

from bellmax import DQN, EvalCallback, QLearning, TrackerCallback, evaluate_policy, load, make_vec_env, resume
from bellmax.checkpoints import model_file
from bellmax.checkpoints.best_model import ModelScore
from bellmax.errors import EnvError

DETERMINISTIC_LAKE = {"is_slippery": False}


def read_rows(directory, column):
    rows = csv.DictReader((directory / "metrics.csv").read_text().splitlines())
    return {int(row["steps"]): float(row[column]) for row in rows if row.get(column)}


def make_env_class():
    """The class is local, so a worker process receives it by value and does not import this module."""

    class SharedStateEnv(gym.Env):
        """The reward is the action plus noise from a class-level generator and from NumPy's global one."""

        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)
        generator = np.random.default_rng(0)

        def __init__(self, length=5, noise=0.0, required_pid=None):
            if required_pid not in (None, os.getpid()):
                raise RuntimeError("The simulator is in use")
            self.length, self.noise = length, noise

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return 0, {}

        def step(self, action):
            self.time += 1
            reward = action + self.noise * (self.generator.random() + np.random.random())
            return 0, reward, self.time == self.length, False, {}

    return SharedStateEnv


@pytest.mark.parametrize(
    "make_env",
    [lambda: "CliffWalking-v1", lambda: gym.make("CliffWalking-v1"), lambda: make_vec_env("CliffWalking-v1", 2)],
    ids=["id", "instance", "vec_env"],
)
def test_a_run_records_greedy_evaluations_without_changing_training(make_env, tmp_path):
    model = QLearning(make_env(), seed=0).learn(20_000, checkpoint_dir=tmp_path)
    assert read_rows(tmp_path, "eval_return_mean")[20_000] == -13 > read_rows(tmp_path, "return_mean")[20_000]
    assert evaluate_policy(load(tmp_path / "best_model"), "CliffWalking-v1", 1)[0] == -13
    states = np.arange(48)
    assert_array_equal(model.q_values(states), QLearning(make_env(), seed=0).learn(20_000).q_values(states))


def test_a_users_env_is_evaluated_in_isolation_and_within_the_budget(tmp_path):
    def train_q_values(**options):
        np.random.seed(0)
        return QLearning(make_env_class(), env_kwargs={"noise": 0.01}, seed=0).learn(2000, **options).q_values(0)

    assert_array_equal(train_q_values(checkpoint_dir=tmp_path), train_q_values())
    returns = read_rows(tmp_path, "eval_return_mean")
    assert len(returns) > 2 and returns[2000] == pytest.approx(5, abs=0.1)
    assert 5 * sum(read_rows(tmp_path, "eval_episodes").values()) <= 0.03 * 2000


def test_only_the_training_thread_touches_the_global_generators(tmp_path, monkeypatch):
    threads = set()
    monkeypatch.setattr(np.random, "set_state", lambda _: threads.add(threading.current_thread()))
    DQN("MlpPolicy", "CartPole-v1", **TINY_SETTINGS).learn(1000, checkpoint_dir=tmp_path)
    assert read_rows(tmp_path, "eval_return_mean") and threads == {threading.current_thread()}


def test_a_failing_evaluation_does_not_stop_the_run(tmp_path):
    model = QLearning(make_env_class(), env_kwargs={"required_pid": os.getpid()})
    with pytest.warns(UserWarning, match="continues without evaluations.*simulator is in use") as caught:
        model.learn(1000, checkpoint_dir=tmp_path)
    assert len(caught) == 1 and load(tmp_path).num_timesteps == 1000 and not read_rows(tmp_path, "eval_return_mean")


def test_the_best_model_survives_resume_and_a_failed_overwrite(tmp_path):
    def make_agent():
        return QLearning("FrozenLake-v1", env_kwargs=DETERMINISTIC_LAKE, initial_value=1.0, seed=0)

    make_agent().learn(3000, checkpoint_dir=tmp_path)
    best = (tmp_path / "best_model.safetensors").read_bytes()
    resume(tmp_path, total_timesteps=4000, env_kwargs={"reward_schedule": (0.5, 0, 0)})
    returns = read_rows(tmp_path, "eval_return_mean")
    assert returns[4000] < returns[3000] == 1
    with pytest.raises(EnvError, match="was built for"):
        make_agent().learn(3000, EvalCallback("CartPole-v1"), checkpoint_dir=tmp_path, overwrite=True)
    assert (tmp_path / "best_model.safetensors").read_bytes() == best
    make_agent().learn(10, checkpoint_dir=tmp_path, overwrite=True)
    assert not (tmp_path / "best_model.safetensors").exists()


def test_scores_are_compared_on_the_seeds_that_they_share():
    short, long = ModelScore("return", [9.0]), ModelScore("return", [10.0, 2.0])
    assert long.is_at_least(short) and not short.is_at_least(long)


def test_a_best_model_of_another_writer_is_kept(tmp_path):
    model = QLearning("FrozenLake-v1").learn(10)
    model.save(tmp_path / "best_model")
    model.learn(1000, checkpoint_dir=tmp_path)
    assert read_rows(tmp_path, "eval_return_mean") and load(tmp_path / "best_model").num_timesteps == 10


def test_a_resumed_run_has_the_evaluations_of_an_uninterrupted_one(tmp_path):
    QLearning("FrozenLake-v1", seed=0).learn(4000, checkpoint_dir=tmp_path / "uninterrupted")
    learn_until_sigterm(QLearning("FrozenLake-v1", seed=0), 4000, tmp_path / "run", at=2050)
    resume(tmp_path / "run")
    expected = read_rows(tmp_path / "uninterrupted", "eval_length_mean")
    assert min(expected) < 2050 and read_rows(tmp_path / "run", "eval_length_mean") == expected


@pytest.mark.parametrize("stop_step", [200, 250])
def test_a_run_that_a_callback_stops_evaluates_its_final_policy(stop_step, tmp_path):
    QLearning("FrozenLake-v1", seed=0).learn(4000, CallAtStep(stop_step, lambda: False), checkpoint_dir=tmp_path)
    assert stop_step in read_rows(tmp_path, "eval_return_mean")
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 1 + len({200, stop_step})


def test_a_continuing_task_logs_its_reward_per_step(tmp_path, capsys):
    points = []
    tracker = TrackerCallback(lambda values, step: points.append(values["rollout/reward_per_step"]))
    model = QLearning(make_env_class(), env_kwargs={"length": None}, exploration_final_eps=0.0, gamma=0.0, seed=0)
    model.learn(2000, tracker, progress_bar=True, checkpoint_dir=tmp_path)
    rates = read_rows(tmp_path, "reward_per_step")
    assert len(rates) == 20 and rates[100] < rates[2000] == 1 == read_rows(tmp_path, "eval_reward_per_step")[2000]
    assert len(points) >= 5 and points[0] < points[-1] == 1
    assert "reward per step 0." in capsys.readouterr().out


def test_resume_does_not_log_into_a_directory_that_the_run_did_not_create(tmp_path):
    foreign = tmp_path / "logs/other/events.out.tfevents.1700000000.host.0"
    foreign.parent.mkdir(parents=True)
    foreign.touch()
    QLearning("FrozenLake-v1", tensorboard_log=tmp_path / "logs").learn(10, checkpoint_dir=tmp_path / "run")
    for file in tmp_path.glob("run/checkpoints/checkpoint*"):
        saved = model_file.read_file(file)
        model_file.write_file(file, saved.description | {"log_mark": "0"}, dict(saved.arrays))
    with pytest.warns(UserWarning, match="log is not in"):
        resume(tmp_path / "run", total_timesteps=20)
    assert list(foreign.parent.iterdir()) == [foreign]
