"""Lesson figures: a row of panels that show means over seeds with confidence intervals."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bellmax.confidence_intervals import CONFIDENCE_LEVEL, ConfidenceInterval, compute_confidence_interval
from bellmax.lessons.lesson import Panel, Results
from bellmax.plotting import COLORS, draw_confidence_band, render_png


def assign_colors(arms: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray, str]]:
    """Yield each arm's label, samples and color. An arm has the same color in every panel."""
    return ((label, samples, COLORS[index]) for index, (label, samples) in enumerate(arms.items()))


@dataclass(frozen=True)
class CurvePanel:
    metric: str
    x: np.ndarray
    x_label: str = "Steps"
    levels: Mapping[str, float] = field(default_factory=dict)  # reference values, drawn as dotted lines
    second_metric: str | None = None  # drawn as dashed lines
    limits: tuple[float, float] | None = None
    log: bool = False  # use a log y-axis and the geometric mean
    log_x: bool = False
    each_seed: bool = False

    def draw_results(self, axes: Axes, results: Results) -> None:
        if self.limits:
            axes.set_ylim(self.limits)  # before plotting, since autoscaling fails on a diverged curve
        for label, samples, color in assign_colors(results[self.metric]):
            if self.each_seed:
                axes.plot(self.x, samples.T, color=color, alpha=0.4, linewidth=0.6)
            draw_confidence_band(axes, self.x, self._compute_band(samples), color, label)
            if self.second_metric:
                band = self._compute_band(results[self.second_metric][label])
                draw_confidence_band(axes, self.x, band, color, f"{label}: {self.second_metric.lower()}", "--")
        for label, level in self.levels.items():
            axes.axhline(level, color="black", linestyle=":", linewidth=1.2, label=label)
        axes.set(xscale="log" if self.log_x else "linear", yscale="log" if self.log else "linear")
        axes.set(xlabel=self.x_label, ylabel=self.metric + ", geometric mean" * self.log)

    def _compute_band(self, samples: np.ndarray) -> ConfidenceInterval:
        interval = compute_confidence_interval(np.log(samples) if self.log else samples)
        return ConfidenceInterval(*np.exp(interval)) if self.log else interval


@dataclass(frozen=True)
class ScorePanel:
    """One row per arm, with a dot per seed and the mean with its confidence interval."""

    metric: str
    levels: Mapping[str, float] = field(default_factory=dict)  # reference values, drawn as dotted lines

    def draw_results(self, axes: Axes, results: Results) -> None:
        arms = results[self.metric]
        for row, (_, samples, color) in enumerate(assign_colors(arms)):
            mean, _, high = compute_confidence_interval(samples)
            axes.plot(samples, np.full(len(samples), row + 0.2), ".", color=color, alpha=0.5)
            axes.errorbar(mean, row, xerr=high - mean, fmt="o", color=color, capsize=4)
        for label, level in self.levels.items():
            axes.axvline(level, color="black", linestyle=":", linewidth=1.2, label=label)
        axes.set_yticks(range(len(arms)), list(arms))
        axes.set(xlabel=self.metric, ylim=(len(arms) - 0.4, -0.6))


@dataclass(frozen=True)
class HistogramPanel:
    metric: str
    x: np.ndarray
    x_label: str

    def draw_results(self, axes: Axes, results: Results) -> None:
        width = 0.8 * (self.x[1] - self.x[0])
        for label, samples, color in assign_colors(results[self.metric]):
            mean, _, high = compute_confidence_interval(samples)
            axes.bar(self.x, mean, width, yerr=high - mean, color=color, alpha=0.8, label=label)
        axes.set(xlabel=self.x_label, ylabel=self.metric)


def draw_figure(title: str, panels: Sequence[Panel], results: Results, seed_count: int) -> Figure:
    figure = Figure(figsize=(3.5 + 3.5 * len(panels), 4.4), dpi=90, layout="constrained")
    subtitle = f"Means of {seed_count} seeds, with {CONFIDENCE_LEVEL:.0%} confidence intervals"
    figure.suptitle(f"{title}\n{subtitle}", fontsize=11)
    legend: dict[str, Artist] = {}
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        panel.draw_results(axes, results)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    columns = 2 if len(panels) == 1 and len(legend) > 3 else 5
    # Below the panels, so that it covers no data.
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def save_figure(figure: Figure, path: Path, file_format: str) -> None:
    if file_format == "png":
        path.write_bytes(render_png(figure))
    else:
        figure.savefig(path, format=file_format)
