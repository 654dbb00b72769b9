"""Reports, and what a run records for them."""

import csv
import dataclasses
import itertools
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import TINY_SETTINGS, ProbeEnv, TwoStepEnv
from scipy import stats

from bellmax import C51, PPO, QLearning, report
from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.compilation.programs import compile_unoptimized
from bellmax.errors import SettingError
from bellmax.loops.value_evaluator import _find_latest_windows
from bellmax.reports.comparison import compare_across_envs, compare_groups, compare_scores
from bellmax.reports.diagnosis import diagnose_run
from bellmax.reports.groups import group_runs_by_env
from bellmax.reports.policy_diagnosis import ENTROPY_COLLAPSE, LARGE_STEP, diagnose_policy_updates
from bellmax.reports.records import read_records
from bellmax.reports.statistics import estimate_improvement_probability, estimate_iqm_curve, estimate_stratified_iqm
from bellmax.timestep import FIRST, MID, TERMINAL
from bellmax.training.metrics_file import MetricsFile

pytestmark = pytest.mark.unoptimized

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = TINY_SETTINGS | {"gamma": 0.9, "clip_rewards": True, "learning_rate": 0.01}


def write_run(directory, returns, episodes=None, columns=None, **settings):
    directory.mkdir(parents=True)
    settings = {"env": "Toy-v0", "algo": "dqn", "steps": 1000 * len(returns), "seed": 0} | settings
    (directory / "settings.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    episodes = 100 * np.arange(1, len(returns) + 1) if episodes is None else episodes
    indices = np.arange(len(returns))
    table = {"steps": 1000 * (indices + 1), "episodes": episodes, "return_mean": returns, **(columns or {})}
    with (directory / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*table, "seconds"], *zip(*table.values(), indices, strict=True)])
    return directory


def read_metrics(directory):
    return [row | {"seconds": 0} for row in csv.DictReader((directory / "metrics.csv").read_text().splitlines())]


def test_the_stratified_iqm_matches_scipy():
    rng = np.random.default_rng(1)
    strata = [rng.normal(centre, 1, size) for centre, size in ((0, 11), (5, 8), (6, 14))]

    def compute_pooled_iqm(*samples, axis=-1):
        return stats.trim_mean(np.concatenate(samples, axis=axis), 0.25, axis=axis)

    value, *interval = estimate_stratified_iqm(strata)
    assert value == pytest.approx(compute_pooled_iqm(*strata))
    expected = stats.bootstrap(strata, compute_pooled_iqm, method="percentile", random_state=rng).confidence_interval
    assert_allclose(interval, expected, atol=0.03)


@pytest.mark.parametrize("seed_count", [1, 3, 13])
def test_each_point_of_a_curve_has_the_interval_of_its_own_seeds(seed_count):
    curves = np.random.default_rng(2).normal(size=(3, seed_count))
    assert_allclose(
        np.transpose(estimate_iqm_curve(curves)), [estimate_stratified_iqm([point]) for point in curves], atol=0.06
    )


def test_the_probability_of_improvement_matches_mann_and_whitney():
    rng = np.random.default_rng(3)
    a1, a2, b1, b2 = (rng.integers(high, size=size) for high, size in ((9, 12), (7, 15), (6, 10), (7, 9)))

    def compute_improvement_probability(a1, a2, b1, b2, axis=-1):
        pairs = (a1, b1), (a2, b2)
        return sum(stats.mannwhitneyu(a, b, axis=axis).statistic / a.shape[axis] / b.shape[axis] for a, b in pairs) / 2

    value, *interval = estimate_improvement_probability([a1, a2], [b1, b2])
    assert value == pytest.approx(compute_improvement_probability(a1, a2, b1, b2))
    expected = stats.bootstrap(
        (a1, a2, b1, b2), compute_improvement_probability, method="percentile", random_state=rng
    ).confidence_interval
    assert_allclose(interval, expected, atol=0.015)


@pytest.mark.parametrize("seed_count", [2, 3, 4])
def test_complete_separation_is_significant_from_four_seeds(seed_count):
    (improvement,) = compare_scores({"a": [np.arange(seed_count)], "b": [np.arange(seed_count) + 10]}).improvements
    assert improvement == ("b", "a", (1, 1, 1), seed_count == 4)


def test_runs_are_grouped_by_all_but_their_seed_and_compared_across_envs(tmp_path):
    for (env, scale), rate, seed in itertools.product((("A", 1), ("B", 100)), (1, 2), range(3)):
        directory = tmp_path / env / f"rate-{rate}" / f"seed-{seed}"
        write_run(directory, [-4 * scale, (rate - 2) * scale], env=env, learning_rate=rate, seed=seed, gamma=1 / scale)
    shutil.copytree(tmp_path / "A/rate-1", tmp_path / "A/repeat")
    by_env = group_runs_by_env(read_records([tmp_path, tmp_path / "A"]))
    assert [(group.name, len(group.runs)) for group in by_env["A"]] == [("rate-1", 3), ("rate-2", 3), ("repeat", 3)]
    scores = [(score.name, score.run_count, score.iqm.value) for score in compare_across_envs(by_env).comparison.scores]
    assert scores == [("dqn learning_rate=2", 6, 1), ("dqn learning_rate=1", 6, 0.75)]


@pytest.mark.parametrize("offset", [0, -1000])
@pytest.mark.parametrize(
    ("trend", "categories"),
    [
        ([0, 0], {"never improved", "unclear"}),
        ([0, -300], {"never improved"}),
        ([0, 300, 300], {"improved"}),
        ([0, 300, 100, 300, 250], {"improved"}),
        ([0, 300, 300, 50, 50], {"collapsed"}),
    ],
)
def test_diagnoses_are_robust_to_noise(trend, categories, offset, tmp_path):
    rng = np.random.default_rng(4)
    for seed, episodes_per_row in enumerate([3, 10, 40, 150] * 2):
        episodes = episodes_per_row * np.arange(1, 201)
        means = np.interp(np.linspace(0, 1, episodes[-1]), np.linspace(0, 1, len(trend)), trend)
        scores = rng.normal(offset + means, 100)
        write_run(tmp_path / str(seed), [scores[max(n - 100, 0) : n].mean() for n in episodes], episodes)
    assert {diagnose_run(run).category for run in read_records([tmp_path])} <= categories


def test_a_divergence_is_recorded_until_the_run_resumes(tmp_path):
    run = write_run(tmp_path / "run", [1, 2, 3], steps=9000)
    MetricsFile(run / "metrics.csv", 3000).append_row({"steps": 3000, "loss": "nan"})
    assert diagnose_run(*read_records([run])).text.startswith("diverged at step 3,000")
    MetricsFile(run / "metrics.csv", 3000)
    (record,) = read_records([run])
    assert record.is_unfinished and record.get_last_value("return_mean") == 3 and record.diverged_at is None


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",") + ";;;\n",
        lambda text: text.rstrip(),
        lambda text: text + "4000,40",
    ],
)
def test_a_resaved_or_truncated_metrics_file_gives_the_same_series(resave, tmp_path):
    file = write_run(tmp_path / "run", [1.5, 2.5, 3.5]) / "metrics.csv"
    file.write_bytes(resave(file.read_text()).encode())
    assert_array_equal(read_records([tmp_path])[0].get_series("return_mean"), [[1000, 2000, 3000], [1.5, 2.5, 3.5]])


def test_value_diagnostics_windows_equal_the_buffers_n_step_transitions():
    rng, buffer = np.random.default_rng(5), ReplayBuffer(300, 3, (2, 1), "float32", 1, 0.9, stack_size=2)
    step_type = np.where(rng.random(buffer.size) < 0.2, rng.integers(FIRST, TERMINAL + 1, buffer.size), MID).astype(
        np.int8
    )
    obs = np.arange(buffer.size, dtype=np.float32).reshape(-1, 1)
    counts = np.full(3, 1000, np.uint32), np.array([30, 151, 2], np.int32), np.int32(buffer.size)
    buffer_state = BufferState(obs, step_type, rng.random(buffer.size, np.float32), step_type, None, None, *counts)
    ends, is_valid, reward, discount = _find_latest_windows(buffer, buffer_state)
    batch = compile_unoptimized(dataclasses.replace(buffer, n_steps=buffer.row_count).get_transitions)(
        buffer_state, ends[:64], 1.0
    )
    expected = np.array([batch.reward, batch.discount, np.asarray(batch.next_obs)[:, -1, 0]])
    assert 50 < is_valid.sum() < 64
    assert_allclose(np.array([reward, discount, ends[64:]])[:, is_valid], expected[:, is_valid], rtol=1e-5)


class ConstantRewardEnv(ProbeEnv):
    """The reward is 2 at every step. Episodes are truncated after 3 steps and never terminate."""

    def compute_transition(self, action):
        return 0, 2.0, False, self.time == 3


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return directory, C51("MlpPolicy", ConstantRewardEnv(), **SETTINGS).learn(4000, checkpoint_dir=directory)


@pytest.mark.slow
def test_the_realized_return_is_discounted_clipped_and_bootstrapped_at_truncation(trained_run):
    directory, model = trained_run
    checks = {row["steps"]: row for row in read_metrics(directory) if row["q_realized"]}
    assert {step: float(row["q_realized"]) for step, row in checks.items()} == pytest.approx({"2000": 10, "4000": 10})
    assert float(checks["4000"]["q_predicted"]) == pytest.approx(model.q_values([0, 0]).max(), abs=0.1)
    edges, *histograms = read_records([directory])[0].distribution
    atoms, probabilities = model.return_distribution([0, 0])
    assert_allclose((edges[1:] + edges[:-1]) / 2, atoms, atol=1e-4)
    assert_allclose(histograms[1], probabilities[model.predict([0, 0])[0]], atol=1e-4)
    assert histograms[0].sum() == pytest.approx(1)


def test_a_return_ends_at_a_terminal_state(tmp_path):
    C51("MlpPolicy", TwoStepEnv(), **SETTINGS).learn(2000, checkpoint_dir=tmp_path)
    last = read_metrics(tmp_path)[-1]
    assert [float(last["q_predicted"]), float(last["q_realized"])] == pytest.approx([(1.9 + 1) / 2] * 2, abs=0.1)


def test_the_curve_is_replaced_with_its_run_and_a_users_file_is_kept(tmp_path):
    def train_and_read_curve(steps, callback=None):
        QLearning("FrozenLake-v1", seed=0).learn(steps, callback, checkpoint_dir=tmp_path, overwrite=True)
        return (tmp_path / "curve.png").read_bytes()

    first, second = train_and_read_curve(100), train_and_read_curve(200)
    with pytest.raises(SettingError):
        train_and_read_curve(300, callback="not callable")
    assert first != second == (tmp_path / "curve.png").read_bytes()
    (tmp_path / "curve.png").write_bytes(b"user")
    assert train_and_read_curve(100) == b"user"


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_escapes_names(trained_run, bellmax):
    Path("evil.py").write_text("raise SystemExit('imported')")
    for name in ("<b>x</b>", "$x^$"):
        settings = shutil.copytree(trained_run[0], Path("runs", name)) / "settings.toml"
        settings.write_text(f'env = "evil.py:Env"\nnote = "<i>{name}"\n{settings.read_text()}')
    write_run(Path("runs/waiting"), [], env="evil.py:Env", steps=10)
    assert "runs/$x^$ never improved" in bellmax("report", "runs")
    page = ReportParser(Path("report.html"))
    assert {"<b>x</b>", "$x^$", "<i>$x^$"} <= set(page.texts) and not page.tags & {"b", "i", "script"}
    assert len(page.links) == 7 and all(link.startswith("data:") for link in page.links)
    names = {"return", "return-by-time", "overestimation", "loss", "epsilon", "distributions"}
    assert {file.stem for file in Path("report-figures").iterdir()} == names

    Path("report-figures/user.png").write_text("user")
    report(write_run(Path("other"), [1, 2]))
    assert {file.stem for file in Path("report-figures").iterdir()} == {"return", "return-by-time", "user"}


def test_runs_are_ranked_by_their_last_greedy_evaluation(tmp_path):
    write_run(tmp_path / "weak", [100, 195], columns={"eval_return_mean": [500, 318]}, gamma=0.9)
    write_run(tmp_path / "strong", [100, 194], columns={"eval_return_mean": ["", 500]}, gamma=0.8)
    write_run(tmp_path / "unevaluated", [100, 200], gamma=0.7)
    scores = compare_groups(group_runs_by_env(read_records([tmp_path]))["Toy-v0"]).scores
    assert [(score.name, score.iqm.value) for score in scores] == [("strong", 500), ("weak", 318), ("unevaluated", 200)]


@pytest.mark.parametrize("peak_return", [22, 500])
@pytest.mark.parametrize(("q_mean", "has_diverged"), [(3364, True), (-3364, True), (250, False)])
def test_a_q_far_beyond_any_possible_return_has_diverged(peak_return, q_mean, has_diverged, tmp_path):
    returns = [20, peak_return, 10, 9, 9]
    write_run(tmp_path / "run", returns, columns={"length_mean": returns, "q_mean": [q_mean] * 5}, gamma=0.995)
    assert (diagnose_run(*read_records([tmp_path])).category == "diverged") == has_diverged


def make_curve(*knots):
    return np.interp(np.linspace(0, 1, 40), np.linspace(0, 1, len(knots)), knots)


FLAT, RISING = (20, 20), (20, 500, 500)
VANISHING, STOCHASTIC = {"entropy_loss": (-0.69, 0, 0, 0, 0)}, {"entropy_loss": (-0.69, -0.4)}
FAILING_SEARCH = STOCHASTIC | {"is_line_search_success": (1, 0, 0, 0)}


@pytest.mark.parametrize(
    ("returns", "knots", "expected"),
    [
        (FLAT, VANISHING, {ENTROPY_COLLAPSE: "ent_coef"}),
        ((20, 100, 9, 9), VANISHING, {ENTROPY_COLLAPSE: "learning_rate"}),
        (FLAT, VANISHING | {"is_line_search_success": (1, 1, 0, 0, 0)}, {ENTROPY_COLLAPSE: "target_kl"}),
        (RISING, VANISHING, {}),
        ((500, 500), {"entropy_loss": (0, 0)}, {}),  # solved before the first row
        (FLAT, {"entropy_loss": (0, 0)}, {ENTROPY_COLLAPSE: "Unless that return is already optimal"}),
        (FLAT, STOCHASTIC, {}),
        (FLAT, {"entropy_loss": (-0.69, -0.69, -0.69, 0)}, {}),
        (FLAT, {"entropy_loss": (0.6, 0.9), "std": (0.13, 0.1)}, {}),  # a negative entropy
        (FLAT, {"entropy_loss": (-1.4, 3, 3, 3), "std": (1, 0.01, 0.01, 0.01)}, {ENTROPY_COLLAPSE: "final std 0.01"}),
        (RISING, STOCHASTIC | {"approx_kl": (0.01, 0.1), "clip_fraction": (0.1, 0.4)}, {}),
        (RISING, STOCHASTIC | {"approx_kl": (0.01, 1)}, {LARGE_STEP: "learning_rate"}),
        (RISING, STOCHASTIC | {"clip_fraction": (0.8, 0.8), "clip_range": (0.1, 0.1)}, {LARGE_STEP: "n_epochs"}),
        (RISING, STOCHASTIC | {"clip_fraction": (0.1, 0.3, 1), "clip_range": (0.2, 0)}, {}),
        (RISING, STOCHASTIC | {"approx_kl": (1, 1), "is_line_search_success": (1, 1)}, {LARGE_STEP: "Lower target_kl"}),
        (FLAT, FAILING_SEARCH, {LARGE_STEP: "cg_damping"}),
        (RISING, FAILING_SEARCH, {}),
    ],
)
def test_on_policy_problems_are_diagnosed_with_advice(returns, knots, expected, tmp_path):
    columns = {name: make_curve(*values) for name, values in knots.items()}
    (run,) = read_records([write_run(tmp_path / "run", make_curve(*returns), columns=columns, env="CartPole-v1")])
    texts = dict(diagnose_policy_updates(run, diagnose_run(run)))
    assert texts.keys() == expected.keys()
    assert all(expected[category] in text for category, text in texts.items())


@pytest.mark.slow
def test_a_ppo_run_with_an_excessive_learning_rate_is_charted_and_diagnosed(tmp_path):
    settings = {"net_arch": [16], "n_envs": 1, "n_steps": 500, "batch_size": 50, "n_epochs": 10, "learning_rate": 1.0}
    PPO("MlpPolicy", "CartPole-v1", seed=0, **settings).learn(12_000, checkpoint_dir=tmp_path / "run")
    result = report(tmp_path, out=tmp_path)
    text = " ".join(result.findings)
    assert "took too large steps: its approx_kl" in text and "entropy collapse" in text
    assert "diverged" not in text and "Q" not in text.replace(str(tmp_path), "")
    assert any(cell.endswith(f"{LARGE_STEP}, {ENTROPY_COLLAPSE}") for cell in ReportParser(result.page).texts)
    names = {"entropy", "approx-kl", "clip-fraction", "actor-loss", "value-loss", "explained-variance", "loss"}
    assert {file.stem for file in result.figures.iterdir()} == names | {"return", "return-by-time", "evaluation"}


def test_a_continuing_task_is_ranked_and_diagnosed_by_its_reward_per_step(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.01, 30)
    for name, gain in ("falling", -1), ("rising", 1):
        columns = {"reward_per_step": np.linspace(0, gain, 30) + noise, "eval_reward_per_step": [2 * gain] * 30}
        write_run(tmp_path / name, [""] * 30, [0] * 30, columns, gamma=0.5 + gain / 4)
    result = report(tmp_path, out=tmp_path)
    (finding,) = result.findings
    assert "falling never improved by more than chance: its reward per step was" in finding
    texts = ReportParser(result.page).texts
    assert texts[texts.index("Final reward per step") + 2 :][:3] == ["rising", "1", "2"]
    assert {file.stem for file in result.figures.iterdir()} == {"reward", "evaluation"}


def test_env_kwargs_that_may_be_credentials_are_hidden_and_still_separate_groups(tmp_path):
    for index, seed in itertools.product(range(2), range(2)):
        secret = f"hunter{index}"
        kwargs = {"url": secret, "login": {secret: [secret.encode()]}, "pin": 987650 + index, "size": 4 + index}
        write_run(tmp_path / "runs" / f"{index}{seed}", [1, 2], env_kwargs=repr(kwargs), seed=seed)
    write_run(tmp_path / "runs/malformed", [1, 2], env_kwargs="{'url': 'hunter2")
    records = read_records([tmp_path])
    assert [len(group.runs) for group in group_runs_by_env(records)["Toy-v0"]] == [2, 2, 1]
    text = repr(records) + "".join(ReportParser(report(tmp_path, out=tmp_path).page).texts)
    assert "hunter" not in text and "98765" not in text and "'size': 5" in text


def test_runs_on_different_env_objects_are_not_grouped_as_seeds(tmp_path):
    for seed, env in enumerate([gym.make("FrozenLake-v1"), gym.make("FrozenLake-v1"), gym.make("CliffWalking-v1")]):
        QLearning(env, seed=seed).learn(50, checkpoint_dir=tmp_path / str(seed))
    QLearning(TwoStepEnv, policy="LinearPolicy").learn(50, checkpoint_dir=tmp_path / "class")
    counts = {env: len(group.runs) for env, (group,) in group_runs_by_env(read_records([tmp_path])).items()}
    assert counts == {"FrozenLake-v1": 2, "CliffWalking-v1": 1, "TwoStepEnv": 1}


def test_runs_of_earlier_versions_are_read():
    records = read_records([FIXTURES])
    assert len(records) == 8 and not any(record.changed for record in records)
    finished = [record.path.name for record in records if not record.is_unfinished]
    assert finished == ["format-1", "format-2", "format-3", "format-3-table"]


def test_invalid_arguments_raise_and_no_file_is_replaced(tmp_path):
    with pytest.raises(SettingError, match="not a directory"):
        report(tmp_path / "typo")
    with pytest.raises(SettingError, match="No run in"):
        report(tmp_path)
    with pytest.raises(SettingError, match="nothing to report"):
        report(write_run(tmp_path / "empty", []))
    (tmp_path / "report.html").write_text("user")
    with pytest.raises(SettingError, match="not from a Bellmax report"):
        report(write_run(tmp_path / "run", [1]), out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "user"
    (tmp_path / "empty/settings.toml").write_text("[")
    with pytest.warns(UserWarning, match="empty is left out"):
        assert len(read_records([tmp_path])) == 1


def test_new_metrics_add_columns_to_an_earlier_versions_file(tmp_path):
    before = read_metrics(shutil.copytree(FIXTURES / "format-3", tmp_path, dirs_exist_ok=True))
    MetricsFile(tmp_path / "metrics.csv", 300).append_row({"steps": 400, "q_realized": 1.5})
    *old_rows, new_row = read_metrics(tmp_path)
    assert old_rows == [row | {"q_realized": ""} for row in before] and new_row["q_realized"] == "1.5"
