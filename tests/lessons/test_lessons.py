"""Checks each lesson's claim with few seeds and only the required arms, since each arm compiles a program."""

import dataclasses
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from bellmax.cli.app import main
from bellmax.confidence_intervals import compute_confidence_interval
from bellmax.lessons.catalog import TITLES, load_lesson
from bellmax.lessons.claims import Above, Below, ClaimResult, Near
from bellmax.lessons.drawing import draw_figure

FIRST_SEED = 100  # not the seeds of the manual's figures
DOCS = Path(__file__).parents[2] / "docs"


def run_lesson(name, seed_count=2, excluded_arms=()):
    """Return the lesson's module and results, after plotting them and evaluating the claims on the included arms."""
    lesson = load_lesson(name)
    arms = {label: arm for label, arm in lesson.arms.items() if label not in excluded_arms}
    results = dataclasses.replace(lesson, arms=arms).run_trials(range(FIRST_SEED, FIRST_SEED + seed_count))
    assert all(axes.has_data() for axes in draw_figure(name, lesson.panels, results, seed_count).axes)
    for claim in lesson.claims:
        if not {getattr(claim, "arm", None), getattr(claim, "other", None)} & set(excluded_arms):
            assert "nan" not in claim.evaluate_results(results).evidence
    return import_module(lesson.trial.__module__), results


def compute_arm_means(results, measure):
    return [samples.mean(axis=0) for samples in results[measure].values()]


def test_q_learning_takes_the_cliff_edge_and_sarsa_has_the_higher_return():
    lesson, results = run_lesson("cliff", seed_count=4)
    q_learning, sarsa = compute_arm_means(results, lesson.LATE_RETURN)
    assert sarsa > q_learning + 10
    q_learning, sarsa = compute_arm_means(results, lesson.CLEARANCE)
    assert q_learning == 0 and sarsa >= 1


def test_double_q_learning_removes_maximization_bias():
    lesson, results = run_lesson("maximization-bias", seed_count=25)
    single, double = compute_arm_means(results, lesson.EARLY)
    assert single > 0.7 and double < 0.5


def test_bairds_counterexample_diverges_only_with_the_full_triad():
    lesson, results = run_lesson("deadly-triad")
    full_triad, *ablations = compute_arm_means(results, lesson.GROWTH)
    assert full_triad > 100
    assert len(ablations) == 3 and max(ablations) < -0.5


@pytest.mark.slow
def test_replay_raises_the_return_and_a_target_network_lowers_the_peak_value():
    lesson, results = run_lesson("replay-and-target", seed_count=3)
    online, replay, target = compute_arm_means(results, lesson.MEAN_RETURN)
    assert min(replay, target) > 1.3 * online
    _, replay, target = compute_arm_means(results, lesson.PEAK_VALUE)
    assert 10**replay > 1.25 * 10**target


@pytest.mark.slow
def test_a_small_buffer_forgets_and_a_large_one_adapts_slowly():
    lesson, results = run_lesson("buffer-size")
    small, medium, _ = compute_arm_means(results, lesson.BEFORE)
    assert small < 0.8 and medium > 0.9
    _, medium, large = compute_arm_means(results, lesson.AFTER)
    assert medium > 0.7 and large < 0.3


@pytest.mark.slow
def test_hard_and_polyak_updates_reach_the_same_value_with_different_step_sizes():
    lesson, results = run_lesson("polyak")
    hard, polyak = compute_arm_means(results, lesson.JUMP)
    assert hard > 5 * polyak
    assert_allclose(compute_arm_means(results, lesson.FINAL), lesson.LENGTH, atol=0.2)


@pytest.mark.slow
def test_double_dqn_overestimates_less_but_still_does():
    lesson, results = run_lesson("overestimation")
    single, double = compute_arm_means(results, lesson.EXCESS)
    assert single - 1 > double > 1


@pytest.mark.slow
def test_long_returns_have_less_bias_and_more_variance():
    lesson, results = run_lesson("n-step", seed_count=3, excluded_arms=["n = 4"])
    short, long = compute_arm_means(results, lesson.BIAS)
    assert short > 8 and abs(long) < 4
    short, long = compute_arm_means(results, lesson.STD)
    assert long > 1.4 * short


@pytest.mark.slow
def test_prioritized_replay_learns_from_a_rare_reward_sooner():
    lesson, results = run_lesson("prioritized", seed_count=3)
    uniform, prioritized = compute_arm_means(results, lesson.MEAN_ERROR)
    assert prioritized < 0.85 * uniform


@pytest.mark.slow
def test_dueling_learns_faster_when_advantages_are_small():
    lesson, results = run_lesson("dueling")
    single, dueling = compute_arm_means(results, lesson.MEAN_ERROR)
    assert dueling < 0.75 * single
    assert compute_arm_means(results, lesson.ERROR)[1][-1] < 0.04  # also validates the lesson's true values


@pytest.mark.slow
def test_c51_distinguishes_return_distributions_with_equal_means():
    lesson, results = run_lesson("c51")
    deterministic, risky = compute_arm_means(results, lesson.PROBABILITY)
    assert_allclose([deterministic[25], risky[0], risky[50]], [1, 0.5, 0.5], atol=0.08)
    assert_allclose(compute_arm_means(results, lesson.MEAN), 5, atol=0.7)


@pytest.mark.slow
def test_noisy_layers_explore_deeper_than_epsilon_greedy():
    lesson, results = run_lesson("noisy", seed_count=6, excluded_arms=["Epsilon, held", "Noisy layers, held"])
    epsilon, noisy = compute_arm_means(results, lesson.MAX_STATE)
    assert noisy > epsilon + 2


@pytest.mark.slow
def test_rainbow_scores_lower_without_n_step_returns():
    other_arms = [label for label in load_lesson("rainbow").arms if label not in ("Rainbow", "No n-step")]
    lesson, results = run_lesson("rainbow", seed_count=4, excluded_arms=other_arms)
    rainbow, one_step = compute_arm_means(results, lesson.MEAN_RETURN)
    assert rainbow > one_step + 0.04
    assert len(other_arms) == 5


@pytest.mark.slow
def test_reinforce_reaches_the_optimal_probability_of_the_short_corridor():
    lesson, results = run_lesson("short-corridor")
    assert_allclose(compute_arm_means(results, lesson.FINAL_PROBABILITY), [0.586], atol=0.02)
    # The Bellman equations of the three states verify the closed form.
    for right, expected in (lesson.OPTIMAL_PROBABILITY, -11.6569), (0.95, -44.2105):
        transitions = [[1 - right, right, 0], [right, 0, 1 - right], [0, 1 - right, 0]]
        values = np.linalg.solve(np.eye(3) - transitions, -np.ones(3))
        assert_allclose([values[0], lesson.compute_start_value(right)], expected, atol=1e-4)


@pytest.mark.unoptimized
@pytest.mark.slow
def test_a_baseline_lowers_the_variance_of_the_gradient_and_adds_no_bias():
    lesson, results = run_lesson("baseline")
    without_baseline, with_baseline = compute_arm_means(results, lesson.LATE_VARIANCE)
    assert without_baseline > 10 * with_baseline
    without_baseline, with_baseline = compute_arm_means(results, lesson.MEAN)
    assert without_baseline == pytest.approx(lesson.TRUE_GRADIENT, abs=0.4)
    assert with_baseline == pytest.approx(lesson.TRUE_GRADIENT, abs=0.1)


@pytest.mark.unoptimized
def test_the_bias_and_variance_of_gae_match_their_closed_forms():
    lesson, results = run_lesson("gae", excluded_arms=["lambda = 0", "lambda = 1"])  # 1 is the learned baseline above
    env = lesson.DelayedEffectCorridor
    weights = np.array([[0.0], [0.8], [1.0]]) ** np.arange(env.LENGTH)  # of each reward, for each lambda
    means, variances = 0.25 * weights @ env.EFFECTS, 0.25 * env.REWARD_STD**2 * np.sum(weights**2, axis=1)
    assert_allclose(compute_arm_means(results, lesson.MEAN), means[1], atol=0.05)
    assert_allclose(compute_arm_means(results, lesson.VARIANCE), variances[1], rtol=0.25)
    (error,) = compute_arm_means(results, lesson.ERROR)
    assert error < 0.8 * min(((means - lesson.TRUE_GRADIENT) ** 2 + variances)[[0, 2]])


@pytest.mark.unoptimized
@pytest.mark.slow
def test_large_gradient_steps_collapse_the_policy_and_trpo_bounds_its_change():
    lesson, results = run_lesson("trust-region", excluded_arms=["Small gradient steps"])
    large, trpo = compute_arm_means(results, lesson.MAX_KL)
    assert large > 1 and trpo < 0.2
    large, trpo = compute_arm_means(results, lesson.MAX_DROP)
    assert large > max(0.5, trpo)
    large, trpo = compute_arm_means(results, lesson.FINAL_RETURN)
    assert trpo > large


@pytest.mark.slow
def test_scores_vary_widely_between_seeds():
    lesson, results = run_lesson("seeds", seed_count=8)
    (scores,) = results[lesson.FINAL].values()
    assert scores.max() > 1.3 * scores.min()


def test_confidence_intervals_use_the_t_distribution():
    # The mean is 2, its standard error 1/sqrt(3), and t for 2 degrees of freedom 4.3027.
    assert_allclose(compute_confidence_interval(np.array([1.0, 2.0, 3.0])), [2, 2 - 2.4841, 2 + 2.4841], atol=1e-4)


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        (Above("", "score", "high", "low"), ClaimResult.CONFIRMED),
        (Above("", "score", "low", "high"), ClaimResult.CONTRADICTED),
        (Above("", "score", "noisy", "low"), ClaimResult.UNDECIDED),
        (Below("", "score", "low", 2), ClaimResult.CONFIRMED),
        (Below("", "score", "high", "low"), ClaimResult.CONTRADICTED),
        (Below("", "score", "noisy", 0), ClaimResult.UNDECIDED),
        (Near("", "score", "low", 1, within=0.5), ClaimResult.CONFIRMED),
        (Near("", "score", "low", "high", within=0.5), ClaimResult.CONTRADICTED),
        (Near("", "score", "noisy", 3, within=0.5), ClaimResult.UNDECIDED),
    ],
)
def test_claim_results_follow_the_samples(claim, expected):
    arms = {"low": np.array([0.9, 1.0, 1.1]), "high": np.array([5.1, 5.0, 4.9]), "noisy": np.array([-7.0, 3, 13])}
    finding = claim.evaluate_results({"score": arms})
    assert finding.result is expected
    assert f"{arms[claim.arm].mean():g} ({claim.arm})" in finding.evidence


@pytest.fixture
def run_lesson_command(monkeypatch, capsys, tmp_path):
    def run_command(*args):
        monkeypatch.setattr(sys, "argv", ["bellmax", "lesson", *args])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return run_command


def test_the_command_prints_its_findings_and_writes_a_figure(run_lesson_command):
    status, text = run_lesson_command("cliff", "--seeds", "2", "--seed", "7")
    lesson = load_lesson("cliff")
    results = lesson.run_trials([7, 8])
    assert status == 0
    for finding in (claim.evaluate_results(results) for claim in lesson.claims):
        assert f"{finding.expectation} {finding.result.value}. {finding.evidence}" in text
    with Image.open("cliff.png") as figure:
        assert len(figure.getcolors()) > 20
    assert run_lesson_command("maximization-bias", "--seeds", "2", "--out", "new/figure.SVG")[0] == 0
    assert "<svg" in Path("new/figure.SVG").read_text("utf-8")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["clif"], "Did you mean 'cliff'?"),
        (["cliff", "--out", "figure.txt"], "ends in .png, .svg, .pdf"),
        (["cliff", "--seeds", "1"], "--seeds"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(run_lesson_command, args, message):
    status, text = run_lesson_command(*args)
    assert status == 2 and message in text
    assert list(Path().iterdir()) == []


def test_listing_lessons_imports_no_numerical_library():
    run_lesson_command = [sys.executable, "-X", "importtime", "-m", "bellmax", "lesson"]
    result = subprocess.run(run_lesson_command, capture_output=True, text=True)
    assert [line.split()[0] for line in result.stdout.splitlines()] == list(TITLES)
    assert not any(name in result.stderr for name in ("jax", "numpy", "matplotlib"))


def test_the_manual_shows_every_lesson():
    page = (DOCS / "lessons.md").read_text("utf-8")
    assert [name for name in TITLES if f"(figures/{name}.png)" not in page] == []
