"""Confidence intervals over seeds."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

CONFIDENCE_LEVEL = 0.95


class ConfidenceInterval(NamedTuple):
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_confidence_interval(samples: np.ndarray) -> ConfidenceInterval:
    """Return the mean of `samples` [seed_count, ...] over axis 0, with its Student's t interval."""
    mean = samples.mean(axis=0)
    student_t = stdtrit(len(samples) - 1, (1 + CONFIDENCE_LEVEL) / 2)
    margin = student_t * samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    return ConfidenceInterval(mean, mean - margin, mean + margin)
