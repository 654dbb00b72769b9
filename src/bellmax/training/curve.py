"""Draws a run's learning curve with Pillow, which takes far less time than importing Matplotlib."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bellmax.checkpoints.run_directory import CURVE_FILE, METRICS_FILE
from bellmax.generated_files import make_png_metadata, write_generated_file
from bellmax.training.metrics_file import read_rows, to_columns

_SIZE = 1440, 840  # pixels, at 2x supersampling for antialiasing
_LEFT, _TOP, _RIGHT, _BOTTOM = 150, 100, 1360, 710
_LINE, _GRID = 255, 32  # palette indices; 0 is the background
_PALETTE = np.linspace((255, 255, 255), (0, 70, 125), 256).astype(np.uint8).tobytes()
_SERIES = (  # in order of preference: the column, its label, and the column of its greedy evaluations
    ("return_mean", "mean return of recent episodes", "eval_return_mean"),
    ("reward_per_step", "reward per step", "eval_reward_per_step"),
    ("eval_reward_per_step", "reward per step", "eval_reward_per_step"),
    ("loss", "loss", ""),
)


def draw_curve(directory: Path, title: str, unit: str = "Steps") -> None:
    """Draw the training score as a line and the greedy evaluations as circles, or the loss if there is no score."""
    columns = to_columns(*read_rows(directory / METRICS_FILE))
    if not len(columns.get("steps", ())):
        return
    name, label, eval_name = next((series for series in _SERIES if len(_get_series(columns, series[0])[0])), _SERIES[0])
    (steps, values), evaluations = _get_series(columns, name), _get_series(columns, eval_name)
    label += " (line), greedy evaluations (circles)" * bool(len(evaluations[0]))
    all_values = np.concatenate([values, evaluations[1]])
    x_grid = _compute_grid_values(0, columns["steps"].max())
    y_grid = _compute_grid_values(*(all_values.min(), all_values.max()) if len(all_values) else (0, 1))

    def to_pixels(x: np.ndarray, y: np.ndarray) -> tuple[list[float], list[float]]:
        xs = np.interp(x, x_grid[[0, -1]], (_LEFT, _RIGHT))
        return xs.tolist(), np.interp(y, y_grid[[0, -1]], (_BOTTOM, _TOP)).tolist()

    image = Image.new("L", _SIZE)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(27)
    xs, ys = to_pixels(x_grid, y_grid)
    for value, x in zip(x_grid, xs, strict=True):
        canvas.line((x, _TOP, x, _BOTTOM), _GRID, 2)
        canvas.text((x, _BOTTOM + 16), f"{value:,.10g}", _LINE, font, "ma")
    for value, y in zip(y_grid, ys, strict=True):
        canvas.line((_LEFT, y, _RIGHT, y), _GRID, 2)
        canvas.text((_LEFT - 16, y), f"{value:,.7g}", _LINE, font, "rm")
    canvas.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 70), unit, _LINE, font, "ma")
    canvas.text((_LEFT, _TOP - 60), f"{title}: {label if len(all_values) else 'no data yet'}", _LINE, font)
    if points := list(zip(*to_pixels(steps, values), strict=True)):
        canvas.line(points, _LINE, 4)
        x, y = points[-1]
        canvas.ellipse((x - 7, y - 7, x + 7, y + 7), _LINE)
    for x, y in zip(*to_pixels(*evaluations), strict=True):
        canvas.ellipse((x - 11, y - 11, x + 11, y + 11), 0, _LINE, 4)
    reduced, file = image.reduce(2), io.BytesIO()
    reduced.putpalette(_PALETTE)
    reduced.save(file, "png", pnginfo=make_png_metadata(), compress_level=3)
    write_generated_file(directory / CURVE_FILE, file.getvalue())


def _get_series(columns: dict[str, np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the values of the rows in which column `name` is finite."""
    values = columns.get(name, np.full(len(columns["steps"]), np.nan))
    return columns["steps"][np.isfinite(values)], values[np.isfinite(values)]


def _compute_grid_values(low: float, high: float) -> np.ndarray:
    """Return about six grid values that cover [`low`, `high`], spaced by 1, 2 or 5 times a power of ten."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - max(abs(low) / 100, 1), high + max(abs(high) / 100, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 7))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= (high - low) / 7)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step
