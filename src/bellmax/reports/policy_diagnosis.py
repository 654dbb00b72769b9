"""Detects entropy collapse and excessive step sizes in the metrics of an on-policy run."""

import gymnasium as gym
import numpy as np

from bellmax.reports.diagnosis import Diagnosis, format_number
from bellmax.reports.records import RETURN, RunRecord, select_score_columns

ENTROPY_COLLAPSE, LARGE_STEP = "entropy collapse", "step too large"
_MIN_CATEGORICAL_ENTROPY = 0.03  # nats: two actions with the probabilities 0.995 and 0.005
_MIN_RELATIVE_STD = 0.1  # of a Gaussian policy's first logged deviation
_MIN_COLLAPSED_FRACTION = 0.8  # of the rows in the run's second half
_MAX_KL, _MAX_CLIP_FRACTION = 0.2, 0.6
_MIN_CLIP_RANGE = 0.099  # with a narrower range, ordinary steps have a high clip_fraction
_MAX_LARGE_STEP_FRACTION, _MAX_LINE_SEARCH_FAILURES = 0.1, 0.5  # fractions of the rows


def diagnose_policy_updates(run: RunRecord, verdict: Diagnosis) -> list[Diagnosis]:
    """Return the problems of an on-policy run, each with advice. `verdict` is the result of `diagnose_run`."""
    if "entropy_loss" not in run.columns:
        return []
    collapse_step = _find_collapse_step(run)
    problems = _diagnose_step_size(run, verdict, collapse_step), _diagnose_entropy(run, verdict, collapse_step)
    return [problem for problem in problems if problem]


def _is_trpo(run: RunRecord) -> bool:
    return "is_line_search_success" in run.columns


def _find_collapse_step(run: RunRecord) -> float | None:
    """Return the first step of a nearly deterministic policy, or None unless it stays so in the run's second half."""
    steps, stds = run.get_series("std")
    if len(steps):  # a Gaussian's entropy has no lower bound, and depends on the number of dimensions
        is_deterministic = stds < _MIN_RELATIVE_STD * stds[0]
    else:
        steps, entropy_losses = run.get_series("entropy_loss")
        is_deterministic = -entropy_losses < _MIN_CATEGORICAL_ENTROPY
    if not len(steps) or is_deterministic[len(steps) // 2 :].mean() < _MIN_COLLAPSED_FRACTION:
        return None
    return float(steps[is_deterministic.argmax()])


def _is_solved(run: RunRecord) -> bool:
    """Return whether the last score reaches the `reward_threshold` of an env in Gymnasium's registry."""
    threshold, scores = getattr(gym.registry.get(run.env), "reward_threshold", None), run.get_scores(RETURN)
    return threshold is not None and len(scores) > 0 and scores[-1] >= threshold


def _diagnose_entropy(run: RunRecord, verdict: Diagnosis, collapse_step: float | None) -> Diagnosis | None:
    if collapse_step is None or verdict.category not in ("collapsed", "never improved") or _is_solved(run):
        return None
    columns = select_score_columns([run])
    scores = run.get_values(columns.training)
    if verdict.category == "collapsed" and scores[-1] > scores[0]:
        return None
    std, entropy = run.get_last_value("std"), -(run.get_last_value("entropy_loss") or 0)
    evidence = f"entropy {format_number(entropy)}" if std is None else f"std {format_number(std)}"
    advice = "lower target_kl" if _is_trpo(run) else "lower learning_rate or raise ent_coef"
    # A task may be solved before the first row, and then the log shows no gain.
    is_before_first_row = collapse_step <= run.get_series(columns.training)[0][0]
    advice = f"Unless that {columns.label} is already optimal, {advice}" if is_before_first_row else advice.capitalize()
    return Diagnosis(
        ENTROPY_COLLAPSE,
        f"had an entropy collapse: its policy was nearly deterministic by step {collapse_step:,.0f} (final {evidence}) "
        f"and its {columns.label} did not improve. {advice}.",
    )


def _diagnose_step_size(run: RunRecord, verdict: Diagnosis, collapse_step: float | None) -> Diagnosis | None:
    def get_values(name: str) -> np.ndarray:
        """Return the column `name` until `collapse_step`, since a deterministic policy has no gradient."""
        steps, values = run.get_series(name)
        is_included = steps <= (np.inf if collapse_step is None else collapse_step)
        if name == "clip_fraction" and len(run.get_values("clip_range")):
            is_included &= np.interp(steps, *run.get_series("clip_range")) >= _MIN_CLIP_RANGE
        return values[is_included]

    advice = "Lower target_kl." if _is_trpo(run) else "Lower learning_rate or n_epochs, or set target_kl=0.02."
    for name, limit, typical in ("approx_kl", _MAX_KL, 0.01), ("clip_fraction", _MAX_CLIP_FRACTION, 0.1):
        values = get_values(name)
        if np.sum(values > limit) > _MAX_LARGE_STEP_FRACTION * len(values):
            evidence = (
                f"its {name} reached {format_number(run.get_values(name).max())}, where about {typical} is typical"
            )
            return Diagnosis(LARGE_STEP, f"took too large steps: {evidence}. {advice}")
    failures = 1 - get_values("is_line_search_success")
    # At an optimum, no step lowers the loss, so the line search of an improved run may fail.
    if verdict.category != "improved" and failures.sum() > _MAX_LINE_SEARCH_FAILURES * len(failures):
        evidence = f"its line search rejected {failures.mean():.0%} of the updates"
        return Diagnosis(LARGE_STEP, f"took too large steps: {evidence}. Lower target_kl, or raise cg_damping.")
    return None
