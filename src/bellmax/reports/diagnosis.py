"""Classifies a run's learning curve. A change in score counts only if it exceeds the run's estimated noise."""

from typing import NamedTuple

import numpy as np

from bellmax.reports.records import RETURN, REWARD_PER_STEP, RunRecord, select_score_columns

FAILURE_CATEGORIES = "diverged", "collapsed", "never improved"  # in descending severity
_MIN_EPISODES, _MIN_ROWS = 20, 5
_SEGMENT_COUNT = 20
_Z_HIGH, _Z_MEDIUM, _Z_LOW = 4, 3, 2  # thresholds, in standard errors
# A mean Q has diverged if it exceeds these multiples of the largest episode return, of the value of receiving the
# largest reward per step forever, and of a unit reward plus the value of the entropy bonus.
_RETURN_FACTOR, _RATE_FACTOR, _UNIT_FACTOR = 5, 10, 20


class Diagnosis(NamedTuple):
    category: str
    text: str = ""


INSUFFICIENT_DATA = Diagnosis("too few returns to judge")


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def diagnose_run(run: RunRecord) -> Diagnosis:
    if run.diverged_at is not None:
        return Diagnosis("diverged", f"diverged at step {run.diverged_at:,.0f}: its loss or weights were not finite.")
    columns = select_score_columns([run])
    q = max(run.get_last_value("q_mean") or 0, run.get_last_value("q_predicted") or 0, key=abs)
    if len(run.get_scores(columns)) and abs(q) > _get_q_limit(run):
        return Diagnosis("diverged", f"diverged: its mean Q reached {format_number(q)}, far beyond any of its returns.")
    steps, scores = run.get_series(columns.training)
    if columns == REWARD_PER_STEP:  # each row is one sample
        return _diagnose_curve(run, steps, scores, np.arange(1, len(steps) + 1), 1, columns.label)
    episode_series = run.get_series("episodes")
    episodes = np.interp(steps, *episode_series) if len(episode_series[0]) else np.zeros(len(steps))
    window = max(run.get_numeric_setting("stats_window_size", 100), 1)
    return _diagnose_curve(run, steps, scores, episodes, window, columns.label)


def _diagnose_curve(
    run: RunRecord, steps: np.ndarray, returns: np.ndarray, episodes: np.ndarray, window: float, label: str
) -> Diagnosis:
    """Classify a curve in which `returns[i]` is the mean of the last `window` of `episodes[i]` samples."""
    if len(returns) < _MIN_ROWS or episodes[-1] < _MIN_EPISODES:
        return INSUFFICIENT_DATA
    episodes = np.maximum.accumulate(np.maximum(episodes, 1))
    sizes, std = np.minimum(episodes, window), _estimate_episode_std(returns, episodes, window)

    # The start is the mean of the first episodes. The peak is the best mean of a later segment of rows.
    first = min(int(np.searchsorted(episodes, min(window, max(10, episodes[-1] / _SEGMENT_COUNT)))), len(steps) - 2)
    rows = np.arange(first + 1, len(steps))
    peak_rows = max(np.array_split(rows, min(_SEGMENT_COUNT, len(rows))), key=lambda segment: returns[segment].mean())
    start, peak, end = returns[first], returns[peak_rows].mean(), returns[-1]
    peak_size = sizes[peak_rows[0]] + np.minimum(np.diff(episodes[peak_rows]), window).sum()

    def compute_standard_error(size: float, std: float = std) -> float:
        """Return the standard error of the difference between the peak and a mean of `size` episodes."""
        return std * np.sqrt(1 / peak_size + 1 / size) + 1e-9 * abs(peak)

    start_text, peak_text, end_text = map(format_number, (start, peak, end))
    gain, min_gain = peak - start, _Z_MEDIUM * compute_standard_error(sizes[first])
    if gain > min_gain and peak - end > max(gain / 2, _Z_HIGH * compute_standard_error(sizes[-1])):
        peak_step = float(f"{steps[peak_rows].mean():.2g}")
        detail = f"rose from {start_text} to {peak_text} near step {peak_step:,.0f}, then fell to {end_text}"
        return Diagnosis("collapsed", f"collapsed after its peak: its {label} {detail}.")
    if max(gain, end - start) > min_gain:
        return Diagnosis("improved")
    # Learning can inflate the variance in one half of a run, so the null hypothesis uses the smallest estimate.
    halves = np.array_split(np.arange(len(steps)), 2)
    min_std = min(std, *(_estimate_episode_std(returns[half], episodes[half], window) for half in halves))
    if end - start > _Z_LOW * (error := compute_standard_error(sizes[first], min_std)):
        return Diagnosis("improved" if end - start > _Z_HIGH * error else "unclear")
    detail = f"its {label} was {start_text} at step {steps[first]:,.0f} and {end_text} at step {steps[-1]:,.0f}"
    prefix = "has not improved so far" if run.is_unfinished else "never improved"
    return Diagnosis("never improved", f"{prefix} by more than chance: {detail}.")


def _get_q_limit(run: RunRecord) -> float:
    """Return the magnitude of the mean Q above which the run's rewards cannot explain it."""
    horizon = 1 / max(1 - run.get_numeric_setting("gamma", 0.99), 1e-4)
    returns = [run.get_values(name) for name in (RETURN.training, RETURN.greedy, "q_realized")]
    rates = [run.get_values(name) for name in (REWARD_PER_STEP.training, REWARD_PER_STEP.greedy)]
    for name, length_name in (RETURN.training, "length_mean"), (RETURN.greedy, "eval_length_mean"):
        if {name, length_name} <= run.columns.keys():
            rates.append(run.columns[name] / np.maximum(run.columns[length_name], 1))
    max_return, max_rate = (np.nanmax(np.abs(np.concatenate(arrays)), initial=0) for arrays in (returns, rates))
    entropy_value = horizon * (run.get_last_value("ent_coef") or 0)
    return max(_RETURN_FACTOR * max_return, _RATE_FACTOR * max_rate * horizon, _UNIT_FACTOR * (1 + entropy_value))


def _estimate_episode_std(returns: np.ndarray, episodes: np.ndarray, window: float) -> float:
    """Estimate the standard deviation of single episode returns from the differences of overlapping window means."""
    new_counts, sizes = np.diff(episodes), np.minimum(episodes, window)
    before, after = sizes[:-1], sizes[1:]
    variance = 1 / before + 1 / after - 2 * np.maximum(after - new_counts, 0) / (before * after)
    deltas = np.diff(returns)[new_counts > 0] / np.sqrt(variance[new_counts > 0])
    # Second differences cancel the learning trend.
    return float(np.sqrt(np.mean(np.diff(deltas) ** 2) / 2)) if len(deltas) > 1 else np.inf
