"""Plots the episodes in monitor files."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bellmax.common.monitor import load_results
from bellmax.validation import make_choice_validator

X_TIMESTEPS, X_EPISODES, X_WALLTIME = "timesteps", "episodes", "walltime_hrs"
EPISODES_WINDOW = 100


def ts2xy(data_frame: Any, x_axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Convert monitor episodes to plot coordinates.

    Args:
        data_frame: The result of `load_results`.
        x_axis: "timesteps", "episodes" or "walltime_hrs".

    Returns:
        The end of each episode on `x_axis`, and its return. Both have shape (n_episodes,).
    """
    lengths, seconds, returns = (data_frame[name].to_numpy() for name in "ltr")
    axes = {X_TIMESTEPS: lengths.cumsum(), X_EPISODES: np.arange(len(returns)), X_WALLTIME: seconds / 3600}
    return axes[make_choice_validator(*axes)("x_axis", x_axis)], returns


def window_func(x: np.ndarray, y: np.ndarray, window: int, func: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
    """Apply a reduction to each sliding window of `y`.

    Args:
        x: The coordinates, of shape (n,).
        y: The values, of shape (n,).
        window: The number of values in a window.
        func: A reduction with an `axis` parameter, such as `np.mean`.

    Returns:
        The last `x` of each window, and the reduced `y`. Both have shape (n - window + 1,).
    """
    return x[window - 1 :], func(np.lib.stride_tricks.sliding_window_view(y, window), axis=-1)


def plot_results(
    dirs: Sequence[str], num_timesteps: float | None, x_axis: str, task_name: str, figsize: tuple[int, int] = (8, 2)
) -> None:
    """Plot the episode returns, and their mean over 100 episodes, in a pyplot figure.

    Args:
        dirs: The directories of monitor files, each of which is one series.
        num_timesteps: Episodes that end after this many steps are omitted. If None, all are plotted.
        x_axis: "timesteps", "episodes" or "walltime_hrs".
        task_name: The figure's title.
        figsize: The figure's width and height in inches.
    """
    from matplotlib import pyplot

    axes = pyplot.figure(task_name, figsize=figsize, layout="tight").gca()
    for directory in dirs:
        episodes = load_results(directory)
        x, y = ts2xy(episodes[episodes.l.cumsum() <= (num_timesteps or np.inf)], x_axis)
        axes.scatter(x, y, s=2)
        if len(x) >= EPISODES_WINDOW:
            axes.plot(*window_func(x, y, EPISODES_WINDOW, np.mean))
    axes.set_title(task_name, parse_math=False)
    axes.set(xlabel=x_axis, ylabel="return")
