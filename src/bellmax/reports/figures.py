"""Renders the report's charts for one env."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from bellmax.plotting import COLORS, draw_confidence_band, render_png
from bellmax.reports.groups import RunGroup
from bellmax.reports.records import RETURN, REWARD_PER_STEP, ReturnHistogram
from bellmax.reports.statistics import estimate_iqm_curve

MAX_COLORED_GROUPS = len(COLORS)
_MAX_POINTS = 150
_MAX_SEED_LINES = 10
_GRAY = "#BBBBBB"
_WIDTH, _HEIGHT, _LEGEND_ROW_HEIGHT = 5.6, 3.6, 0.2  # inches
_MAX_LABEL_LENGTH = 60
_LEGEND_STYLE = {"fontsize": 9, "handlelength": 1.4, "columnspacing": 1.2, "handletextpad": 0.3}

Series = tuple[np.ndarray, np.ndarray]


class Chart(NamedTuple):
    name: str
    caption: str
    png: bytes


class _CurveSpec(NamedTuple):
    name: str
    metric: str
    label: str
    caption: str
    x_column: str = "steps"
    dashed_metric: str | None = None
    sign: int = 1  # multiplies the metric
    allows_log_scale: bool = False  # used if the values are non-negative and span a factor of 10
    min_y: float = -np.inf  # lower values are drawn at this one


_CONTINUING_CURVES = (
    _CurveSpec("reward", REWARD_PER_STEP.training, "Reward per step", "Reward per training step, with exploration."),
    _CurveSpec("evaluation", REWARD_PER_STEP.greedy, "Reward per step", "Reward per step of the greedy policy."),
)
_CURVES = (
    _CurveSpec("return", "return_mean", "Return", "Mean return of recent training episodes, with exploration."),
    _CurveSpec("return-by-time", "return_mean", "Return", "The same against wall time, compiling included.", "seconds"),
    _CurveSpec("evaluation", RETURN.greedy, "Return", "Mean return of the greedy policy, on separate envs."),
    _CurveSpec(
        "overestimation",
        "q_predicted",
        "Q (solid) and return (dashed)",
        "Predicted Q (solid) and the discounted return that followed in the same states (dashed). Solid above dashed "
        "is overestimation, together with the cost of exploring.",
        dashed_metric="q_realized",
    ),
    _CurveSpec("loss", "loss", "Loss", "The loss. Its unit differs between algorithms.", allows_log_scale=True),
    _CurveSpec("epsilon", "epsilon", "Epsilon", "The probability of a random action."),
    _CurveSpec(
        "entropy", "entropy_loss", "Entropy (nats)", "The policy's entropy. A Gaussian's may be negative.", sign=-1
    ),
    _CurveSpec("std", "std", "Deviation", "The Gaussian policy's standard deviation.", allows_log_scale=True),
    _CurveSpec(
        "approx-kl",
        "approx_kl",
        "KL divergence",
        "How much an update changes the policy. About 0.01 is typical.",
        allows_log_scale=True,
        min_y=1e-5,
    ),
    _CurveSpec("clip-fraction", "clip_fraction", "Clip fraction", "The fraction of PPO's ratios outside clip_range."),
    _CurveSpec(
        "line-search", "is_line_search_success", "Success rate", "The fraction of TRPO's steps that it accepted."
    ),
    _CurveSpec("actor-loss", "actor_loss", "Actor loss", "The policy's loss. It need not fall as the policy improves."),
    _CurveSpec("value-loss", "value_loss", "Value loss", "The critic's mean squared error.", allows_log_scale=True),
    _CurveSpec(
        "explained-variance",
        "explained_variance",
        "Explained variance",
        "The fraction of the returns' variance that the critic predicts: 1 is exact, and 0 is a constant's.",
    ),
)
CHART_NAMES = *(spec.name for spec in (*_CONTINUING_CURVES, *_CURVES)), "distributions"


def iter_charts(env: str, ranked: Sequence[RunGroup]) -> Iterator[Chart]:
    """Lazily render each chart for which a run in `ranked` (best group first) has data."""
    for spec in (*_CONTINUING_CURVES, *_CURVES) if ranked[0].score_columns == REWARD_PER_STEP else _CURVES:
        if any(run.get_last_value(spec.metric) is not None for group in ranked for run in group.runs):
            yield Chart(spec.name, spec.caption, render_png(_plot_curves(env, ranked, spec)))
    if figure := _plot_distributions(env, ranked):
        caption = (
            "The learned distribution of the discounted return at the end, for the action taken: the mean over recent "
            "states and seeds (filled), and one typical state of one seed (line). Each is scaled to its own peak."
        )
        yield Chart("distributions", caption, render_png(figure))


def _assign_colors(ranked: Sequence[RunGroup]) -> dict[RunGroup, str]:
    """Assign colors to the best groups in method order, so that a method has the same color on every env."""
    best = ranked[:MAX_COLORED_GROUPS]
    return dict(zip(sorted(best, key=lambda group: group.method), COLORS, strict=False))


def _escape_label(name: str) -> str:
    """Truncate `name`, and escape the dollar signs that Matplotlib would parse as math text."""
    short = name if len(name) <= _MAX_LABEL_LENGTH else f"{name[:20]}…{name[21 - _MAX_LABEL_LENGTH :]}"
    return "".join(char if char.isprintable() else " " for char in short).replace("$", r"\$")


def _make_axes(env: str, legend_rows: int = 0) -> tuple[Figure, Axes]:
    """Create a figure with fixed margins, because automatic layout doubles the rendering time."""
    bottom = 0.55 + _LEGEND_ROW_HEIGHT * legend_rows + 0.08 * bool(legend_rows)
    height = _HEIGHT - 0.55 + bottom
    figure = Figure(figsize=(_WIDTH, height), dpi=180)
    axes = figure.add_axes((0.15, bottom / height, 0.815, (height - bottom - 0.35) / height))
    axes.set_title(_escape_label(env), fontsize=11, y=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return figure, axes


def _plot_curves(env: str, ranked: Sequence[RunGroup], spec: _CurveSpec) -> Figure:
    is_by_time = spec.x_column == "seconds"

    def list_series(groups: Sequence[RunGroup], metric: str = spec.metric) -> list[Series]:
        series = (run.get_series(metric, spec.x_column) for group in groups for run in group.runs)
        return [(x, np.maximum(spec.sign * y, spec.min_y)) for x, y in series if len(x)]

    colors = {group: color for group, color in _assign_colors(ranked).items() if list_series([group])}
    others = [group for group in ranked[MAX_COLORED_GROUPS:] if list_series([group])]
    labels = [_escape_label(group.name) + f" ({len(group.runs)} seeds)" * (len(group.runs) > 1) for group in colors]
    labels += [f"{len(others)} more"] * bool(others)
    column_count = min(max(1, 78 // (max(map(len, labels), default=0) + 7)), 4)
    figure, axes = _make_axes(env, -(-len(labels) // column_count))

    _draw_seed_lines(axes, list_series(others), _GRAY, 0.6)
    for group, color in reversed(colors.items()):
        if spec.metric in group.score_columns and 1 < len(group.runs) <= _MAX_SEED_LINES:
            _draw_seed_lines(axes, list_series([group]), color, 0.3)
        _draw_iqm_curve(axes, list_series([group]), color, "-", is_by_time)
        if spec.dashed_metric:
            _draw_iqm_curve(axes, list_series([group], spec.dashed_metric), color, "--", is_by_time)
    if spec.allows_log_scale and 0 <= 10 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:.4g}")
        axes.yaxis.set_minor_formatter("")
    if spec.dashed_metric:  # on a linear axis, a diverged Q-value would flatten the other curves
        max_return = max((np.abs(y).max() for _, y in list_series(ranked, spec.dashed_metric)), default=0)
        if 0 < 10 * max_return < np.abs(axes.dataLim.intervaly).max():
            axes.set_yscale("symlog", linthresh=1.5 * max_return, linscale=3)
    axes.autoscale_view()
    unit = "Seconds" if is_by_time else "Games" if env == "backgammon" else "Steps"
    axes.set(xlabel=unit, ylabel=spec.label, xlim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.10g}" if is_by_time else EngFormatter(sep=""))
    axes.grid(color="#EEEEEE")
    axes.set_axisbelow(True)
    handles = [Line2D([], [], color=color, linewidth=2.5) for color in [*colors.values(), _GRAY][: len(labels)]]
    labels = [f" {label}" for label in labels]  # Matplotlib hides a label that starts with an underscore
    figure.legend(handles, labels, loc="lower center", ncols=column_count, frameon=False, **_LEGEND_STYLE)
    return figure


def _draw_seed_lines(axes: Axes, series_list: Sequence[Series], color: str, alpha: float) -> None:
    points = [np.column_stack(line)[:: -(1 + len(line[0]) // _MAX_POINTS)] for line in series_list]
    axes.add_collection(LineCollection(points, colors=color, alpha=alpha, linewidths=0.6))


def _draw_iqm_curve(axes: Axes, series_list: Sequence[Series], color: str, style: str, is_by_time: bool) -> None:
    """Plot the IQM over seeds with its interval, dotted after the end of the shortest seed.

    If `is_by_time`, a finished seed keeps its last value; otherwise the curve would be biased toward slow seeds.
    """
    if not series_list:
        return
    x = np.unique(np.concatenate([line[0] for line in series_list]))
    if len(series_list) > 1 and len(x) > _MAX_POINTS:
        x = np.linspace(x[0], x[-1], _MAX_POINTS)
    fill_value = None if is_by_time else np.nan
    values = np.column_stack([np.interp(x, *line, left=fill_value, right=fill_value) for line in series_list])
    band, is_valid = np.full((3, len(x)), np.nan), np.isfinite(values)
    counts = is_valid.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        rows = counts == count
        band[:, rows] = estimate_iqm_curve(values[rows][is_valid[rows]].reshape(-1, count))
    split = max(int(np.searchsorted(x, min(line[0][-1] for line in series_list), side="right")), 1)
    draw_confidence_band(axes, x[:split], band[:, :split], color, None, style if len(x) > 1 else ".")
    if split < len(x):
        draw_confidence_band(axes, x[split - 1 :], band[:, split - 1 :], color, None, ":")


def _plot_distributions(env: str, ranked: Sequence[RunGroup]) -> Figure | None:
    by_group = {group: [run.distribution for run in group.runs if run.distribution] for group in ranked}
    rows = [(group, histograms) for group, histograms in by_group.items() if histograms][:MAX_COLORED_GROUPS]
    if not rows:
        return None
    (figure, axes), colors = _make_axes(env), _assign_colors(ranked)
    for index, (group, histograms) in enumerate(rows):
        color, y, first = colors.get(group, _GRAY), -index, histograms[0]
        edges, probabilities = _merge_histograms(histograms)
        axes.stairs(y + _scale_to_row(probabilities), edges, baseline=y, fill=True, color=color, alpha=0.45)
        axes.stairs(y + _scale_to_row(first.one_state), first.edges, baseline=y, color=color)
        axes.text(
            0.01, y + 0.86, _escape_label(group.name), transform=axes.get_yaxis_transform(), fontsize=9, va="center"
        )
    axes.set(xlabel="Discounted return", ylabel="Probability", yticks=[], ylim=(1 - len(rows), 1))
    return figure


def _scale_to_row(probabilities: np.ndarray) -> np.ndarray:
    return 0.7 * probabilities / (probabilities.max() or 1)


def _merge_histograms(seeds: Sequence[ReturnHistogram]) -> Series:
    """Return the bin edges and mean probabilities of `seeds`, after interpolating their CDFs onto common bins."""
    low, high = min(seed.edges[0] for seed in seeds), max(seed.edges[-1] for seed in seeds)
    edges = np.linspace(low, high, len(seeds[0].edges))
    cdfs = [np.interp(edges, seed.edges, np.append(0, seed.all_states.cumsum())) for seed in seeds]
    return edges, np.diff(np.mean(cdfs, axis=0))
