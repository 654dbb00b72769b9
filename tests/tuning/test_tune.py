import csv
import dataclasses
import itertools
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from probes import TINY_SETTINGS
from scipy import stats

from bellmax import DQN, QLearning, evaluate_policy, load, preset
from bellmax.agents.builder import EnvSpec
from bellmax.algorithms.registry import get_agent_class
from bellmax.cli import tune_study
from bellmax.cli.run_config import build_run_config
from bellmax.experiments import pool
from bellmax.tuning.default_spaces import make_default_space
from bellmax.tuning.sampling import suggest_point
from bellmax.tuning.search import compute_pruning_thresholds
from bellmax.tuning.space import Range, parse_search_space
from bellmax.tuning.trial import COMPLETE, DIVERGED, FAILED, PRUNED, Trial, TrialConfig, run_trial

LAKE_ARGUMENTS = ["FrozenLake-v1", "--steps", 4000, "--episodes", 8, "--seeds", 2, "--fresh-seeds", 2, "--out", "study"]
DELAYED_REWARD_ARGUMENTS = [
    "test_tune:DelayedRewardEnv",
    "--algo",
    "qlearning",
    "--steps",
    400,
    "--episodes",
    1,
    "--out",
    "study",
]


class DelayedRewardEnv(gym.Env):
    """Action 0 returns 1 and terminates. Action 1 returns 2 a step later, which is optimal for gamma > 0.5."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, delayed_reward=2.0):
        self.delayed_reward = delayed_reward

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        is_delayed, self.state = self.state, 1
        return 1, self.delayed_reward if is_delayed else 1.0 - action, bool(is_delayed or not action), False, {}


class DivergentEnv(gym.Env):
    """The features of the next state are larger, so that linear Q-learning diverges unless gamma is small."""

    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.full(1, 100, np.float32), 1.0, False, True, {}


class InlinePool(pool.ProcessPool):
    def run_jobs(self, jobs):
        for job in jobs:
            job.on_done(job.function)


@pytest.fixture
def tune(bellmax, monkeypatch):
    monkeypatch.setattr(tune_study, "ProcessPool", InlinePool)
    return partial(bellmax, "tune")


def read_trials():
    return list(csv.DictReader(Path("study/trials.csv").read_text().splitlines()))


def read_study():
    return json.loads(Path("study/study.json").read_text())


def test_a_study_finds_the_optimum_and_ends_when_the_space_is_exhausted(tune):
    Path("start.toml").write_text("gamma = 0.1")
    output = tune(*DELAYED_REWARD_ARGUMENTS, "--config", "start.toml", "--search", "gamma=0.2,0.9,0.1")
    assert sorted((row["gamma"], row["score"]) for row in read_trials()) == [
        ("0.1", "1.0"),
        ("0.2", "1.0"),
        ("0.9", "2.0"),
    ]
    assert read_trials()[0]["gamma"] == "0.1" and "gamma = 0.9\n" in Path("study/best.toml").read_text()
    assert "Tuning helped: the gain is +1 " in output
    assert {row["seed"] for row in read_study()["fresh"]} == {3, 4, 5, 6, 7}


def test_train_reproduces_the_best_trial_and_the_validation_seeds(tune, bellmax):
    tune(*LAKE_ARGUMENTS, "--trials", 5, "--seed", 7, "--set", "gamma=0.9", "--env-arg", "success_rate=0.8")
    assert "gamma" not in read_trials()[0] and read_trials()[0]["learning_rate"] == "[0.1,0.0]"
    number = int(Path("study/best.toml").read_text().split()[2])
    best = read_study()["trials"][number]
    assert best["marks"][-1] == max(float(row["score"]) for row in read_trials() if row["state"] == COMPLETE)
    score = partial(evaluate_policy, env="FrozenLake-v1", n_eval_episodes=8, env_kwargs={"success_rate": 0.8})
    bellmax("train", "FrozenLake-v1", "--config", "study/best.toml", "--out", "run")
    model = load("run")
    assert (model.gamma, model.num_timesteps) == (0.9, 4000)
    assert model.learning_rate == (best["point"]["learning_rate"], 0)
    assert score(model, seed=7)[0] == best["scores"][0]

    baseline = {"gamma": 0.9, "learning_rate": [0.1, 0], "exploration_final_eps": 0.2}
    single_run = QLearning("FrozenLake-v1", env_kwargs={"success_rate": 0.8}, seed=9, **baseline).learn(4000)
    assert {"trial": 0, "seed": 9, "score": score(single_run, seed=9)[0], "capped": 0} in read_study()["fresh"]


def test_train_reproduces_a_neural_trial_whose_settings_differ_from_the_preset(tune, bellmax):
    # Resets each preset value to its default, which for n_steps is "auto".
    settings = {name: getattr(DQN.defaults, name) for name in preset("CartPole-v1").settings} | TINY_SETTINGS
    del settings["seed"]
    Path("start.toml").write_text(
        "".join(f"{k} = {json.dumps('auto' if v is None else v)}\n" for k, v in settings.items())
    )
    options = "--steps", 400, "--trials", 1, "--seeds", 1, "--fresh-seeds", 2, "--episodes", 4
    assert "No trial beat" in tune("CartPole-v1", *options, "--config", "start.toml", "--out", "study")
    bellmax("train", "CartPole-v1", "--config", "study/best.toml", "--out", "run")
    assert load("run").n_steps == 3
    assert evaluate_policy(load("run"), "CartPole-v1", 4, seed=0)[0] == float(read_trials()[0]["score"])


def test_a_resumed_study_equals_an_uninterrupted_one_and_requires_the_same_config(tune):
    tune(*LAKE_ARGUMENTS, "--trials", 3)
    for change, message in [
        (["--steps", 5000], "steps=4000, not 5000"),
        (["--algo", "sarsa"], "algo='qlearning', not 'sarsa'"),
        (["--env-arg", "is_slippery=false"], "env_kwargs"),
        (["--set", "initial_value=1"], "initial_value=0.0, not 1.0"),
        (["--search", "gamma=0..1"], "space="),
    ]:
        assert message in tune(*LAKE_ARGUMENTS, *change, status=2)
    assert "env='FrozenLake-v1', not 'Taxi-v4'" in tune("Taxi-v4", *LAKE_ARGUMENTS[1:], status=2)
    assert "Resuming after 3 trials" in tune(*LAKE_ARGUMENTS, "--trials", 9)
    resumed_rows = [row | {"seconds": 0} for row in read_trials()]
    Path("study").rename("other")
    tune(*LAKE_ARGUMENTS, "--trials", 9)
    assert resumed_rows == [row | {"seconds": 0} for row in read_trials()] and len(resumed_rows) == 9
    assert "trial 9" not in tune(*LAKE_ARGUMENTS, "--minutes", 1e-9)


def test_a_diverged_trial_does_not_end_the_study(tune):
    options = "test_tune:DivergentEnv", *DELAYED_REWARD_ARGUMENTS[1:], "--set", "policy=LinearPolicy"
    output = tune(*options, "--search", "gamma=0.001,0.9")
    assert {row["gamma"]: row["state"] for row in read_trials()} == {
        "0.99": DIVERGED,
        "0.9": DIVERGED,
        "0.001": COMPLETE,
    }
    assert "the baseline on 5" in output
    assert "Every trial diverged" in tune(*options, "--search", "gamma=0.8,0.9", "--out", "other", status=2)


def test_a_failed_trial_is_recorded_and_the_study_continues(tune, monkeypatch):
    learn = QLearning.learn

    def learn_or_fail(model, *args):
        if model.gamma == 0.99:
            model.trainer.env_adapter.envs[0].unwrapped.delayed_reward = np.nan
        if model.gamma == 0.2:
            raise TimeoutError
        return learn(model, *args)

    monkeypatch.setattr(QLearning, "learn", learn_or_fail)
    options = *DELAYED_REWARD_ARGUMENTS, "--search", "gamma=0.2,0.8,0.9", "--fresh-seeds", 2
    output = tune(*options, "--trials", 3)
    assert "trial 0 (the starting settings): failed with gamma=0.99 (EnvError: Env 0 returned a NaN" in output
    assert "the starting settings: no mean (failed, failed)" in output and len(read_trials()) == 3
    assert "trial 0 " not in tune(*options, "--trials", 4)
    outcomes = {row["gamma"]: (row["state"], row["error"].partition(":")[0]) for row in read_trials()}
    expected = {"0.99": (FAILED, "EnvError"), "0.2": (FAILED, "TimeoutError")}
    assert outcomes == expected | {"0.8": (COMPLETE, ""), "0.9": (COMPLETE, "")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--search", "gama=0..1"], "Did you mean 'gamma'"),
        (["--search", "gamma=0.5..2"], "gamma must be"),
        (["--search", "gamma=0.9..0.5"], "LOW..HIGH"),
        (["--search", "gamma=0.9"], "LOW..HIGH"),
        (["--search", "seed=1,2"], "cannot be searched"),
        (["--search", "gamma=0..1", "--set", "gamma=1"], "both pinned"),
        (["--search", "noisy=true,false"], "not of the tabular agents"),
        (["--minutes", "0"], "--minutes must be"),
        (["--env-arg", "delayed_reward=text", "--trials", 3], "the reward 'text'"),
        (
            ["--env-arg", "delayed_reward=1e999", "--search", "gamma=0.1,0.2"],
            "Every trial failed. Trial 0 failed with gamma=0.99",
        ),
    ],
)
def test_an_invalid_option_ends_the_study_and_creates_no_file(tune, options, message):
    assert message in tune(*DELAYED_REWARD_ARGUMENTS, *options, status=2)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["best.toml", "trials.csv", "study.json"])
def test_a_users_file_is_not_replaced(tune, name):
    Path("study").mkdir()
    Path("study", name).write_text("[1]")
    assert "another directory" in tune(*DELAYED_REWARD_ARGUMENTS, status=2)
    assert Path("study", name).read_text() == "[1]"


@pytest.mark.slow
def test_a_killed_study_leaves_no_process_and_resumes(tune):
    command = [sys.executable, "-m", "bellmax", "tune", *map(str, LAKE_ARGUMENTS), "--trials", "10000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        printed_numbers = [
            next(line for line in parent.stdout if line.startswith("trial")).split()[1] for _ in range(3)
        ]
        children = psutil.Process(parent.pid).children()
        workers = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
        assert "in use" in tune(*LAKE_ARGUMENTS, status=2)
        parent.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert len(workers) == pool.count_usable_cores() and not any(map(is_alive, children))
    saved_trials = read_study()["trials"]
    assert {int(number.strip(":")) for number in printed_numbers} <= {trial["number"] for trial in saved_trials}
    tune(*LAKE_ARGUMENTS, "--trials", len(saved_trials) + 2)
    assert read_study()["trials"][: len(saved_trials)] == saved_trials and read_trials()[0]["trial"] == "0"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_over_the_memory_growth_limit_is_replaced(monkeypatch):
    monkeypatch.setattr(pool, "assign_gpu", int)  # the real function imports JAX in the worker
    monkeypatch.setattr(pool, "_MAX_MEMORY_GROWTH", 30e6)

    def allocate_memory():
        vars(os).setdefault("leaked", []).append(b"x" * 20_000_000)
        return len(os.leaked)

    counts = []
    with pool.ProcessPool(None, 1) as workers:
        workers.run_jobs(pool.Job(allocate_memory, lambda result: counts.append(result())) for _ in range(5))
    assert counts == [1, 2, 3, 1, 2]


@pytest.mark.parametrize(
    ("env", "algo", "pins"),
    [
        *[("CartPole-v1", algo, []) for algo in ("dqn", "rainbow", "iqn", "pqn", "nfq")],
        *[("Pendulum-v1", algo, []) for algo in ("ddpg", "td3", "sac")],
        ("CartPole-v1", "dqn", ["replay=false", "target_network=false", "learning_rate=1e-3"]),
        ("CartPole-v1", "dqn", ["target_update_interval=500"]),
    ],
)
def test_default_spaces_contain_the_baseline_and_only_valid_distinct_settings(env, algo, pins):
    run_config, env_instance = build_run_config(env, None, pins, algo=algo), gym.make(env)
    builder = get_agent_class(algo).builder
    spec = EnvSpec(env_instance.observation_space, env_instance.action_space, "MlpPolicy")
    resolve = partial(builder.resolve_settings, spec=spec)
    settings = get_agent_class(algo).defaults.replace_values(run_config.settings)
    space = make_default_space(algo, run_config.pinned, settings, resolve(settings))
    assert len(space.domains) >= 6 and not run_config.pinned & space.domains.keys()
    assert resolve(space.make_settings(space.get_baseline_point())) == space.resolved_settings
    for name, options in space.domains.items():
        values = (options.low, options.high) if isinstance(options, Range) else options
        steps = {builder.build_step(resolve(space.make_settings({name: value})), spec) for value in values}
        assert len(steps) == len(values) > 1, name


def test_a_users_space_takes_its_types_from_the_settings_and_avoids_conflicts():
    settings = get_agent_class("qrdqn").defaults
    specs = {
        "gamma": "0..1",
        "buffer_size": "1e3..1e5",
        "policy_kwargs": {"net_arch": [[8], [8, 8]]},
        "distribution": "none, quantile",
        "n_quantiles": (None, 8),
    }
    space = parse_search_space(specs, frozenset(), settings, settings)
    assert space.domains["buffer_size"].is_logarithmic and not space.domains["gamma"].is_logarithmic
    points = [suggest_point(space, [], [seed]) for seed in range(20)]
    assert all(0 < point["gamma"] < 1 and type(point["buffer_size"]) is int for point in points)
    pairs = {(point["distribution"], point["n_quantiles"]) for point in points}
    assert pairs == {(None, None), ("quantile", None), ("quantile", 8)}


def test_the_search_converges_to_the_optimum():
    space, trials = parse_search_space({"gamma": "0..1"}, frozenset(), QLearning.defaults, QLearning.defaults), []
    for number in range(30):
        point = suggest_point(space, trials, [number])
        trials.append(Trial(number, point, COMPLETE, marks=[-abs(point["gamma"] - 0.8)]))
    assert np.median([-trial.score for trial in trials[15:]]) < 0.12  # random search gives 0.3


def test_ties_are_broken_by_early_score_and_then_by_trial_number():
    def make_trial(number, score, early, state=COMPLETE):
        return Trial(number, {}, state, marks=[0, score], early_scores=[early])

    order = [
        make_trial(0, 900, 900, DIVERGED),
        make_trial(1, 900, 900, PRUNED),
        make_trial(2, 499, 499),
        make_trial(3, 500, 10),
    ]
    order += [make_trial(5, 500, 20), make_trial(4, 500, 20)]
    assert all(worse.sort_key < better.sort_key for worse, better in itertools.pairwise(order))


@pytest.mark.parametrize(
    ("thresholds", "outcome"),
    [([3], (PRUNED, 0)), ([2, 3], (PRUNED, 1)), ([2, 2, 3], (COMPLETE, 2)), ([], (COMPLETE, 2))],
)
def test_a_trial_is_pruned_only_below_a_threshold_and_before_its_last_seed(thresholds, outcome):
    config = TrialConfig("test_tune:DelayedRewardEnv", {}, "qlearning", "auto", "auto", 400, 1, None)
    trial = run_trial(config, Trial(1, {}), dataclasses.asdict(QLearning.defaults), range(2), thresholds)
    assert (trial.state, len(trial.scores)) == outcome


def test_a_pruning_threshold_requires_four_trials_at_that_stage():
    assert compute_pruning_thresholds([[1, 10, 7], [2, 20, 7], [3, 30, 7], [4, 40], [5, 50]]) == [2, 30]
    assert compute_pruning_thresholds([[1], [2], [3], []]) == []


def test_the_gain_is_reported_with_a_paired_t_interval():
    baseline_scores, tuned_scores = [1.0, 5.0, 9.0, 2.0], [3.0, 6.0, 12.0, 4.5]
    low, high = stats.ttest_rel(tuned_scores, baseline_scores).confidence_interval()
    assert tune_study.describe_gain(baseline_scores, tuned_scores).startswith("Tuning helped")
    assert f"{low:+.4g} to {high:+.4g}" in tune_study.describe_gain(baseline_scores, tuned_scores)
    assert tune_study.describe_gain(tuned_scores, baseline_scores).startswith("Keep the starting")
    assert tune_study.describe_gain(baseline_scores, baseline_scores).startswith("No clear")
