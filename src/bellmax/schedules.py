"""Schedules over `progress`, a NumPy or JAX scalar that rises from 0 to 1 during a run."""

from typing import Any

import numpy as np


def interpolate_linear(start: float, end: float, fraction: float, progress: Any) -> Any:
    """Interpolate from `start` to `end` over the first `fraction` of the run, then return `end`."""
    remaining = 0 * progress if fraction == 0 else (1 - progress / fraction).clip(0)
    return end + (start - end) * remaining


def to_knots(rate: float | tuple[float, ...]) -> tuple[float, ...]:
    return rate if isinstance(rate, tuple) else (rate,)


def interpolate_knots(knots: tuple[float, ...], progress: Any) -> Any:
    """Interpolate linearly between `knots`, which are evenly spaced over [0, 1]. A single knot is a constant."""
    distance = abs(progress * (len(knots) - 1) - np.arange(len(knots), dtype=np.float32))
    return ((1 - distance).clip(0) * np.array(knots, np.float32)).sum()
