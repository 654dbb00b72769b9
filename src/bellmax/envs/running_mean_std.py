"""The running moments of `VecNormalize`."""

import copy
from typing import Any, Self

import numpy as np


class RunningMeanStd:
    """The mean and the variance of all samples so far, in float64.

    Args:
        epsilon: The initial `count`, which is the weight of the initial mean 0 and variance 1.
        shape: The shape of one sample.
    """

    def __init__(self, epsilon: float = 1e-4, shape: tuple[int, ...] = ()) -> None:
        self.mean: Any = np.zeros(shape)
        self.var: Any = np.ones(shape)
        self.count = epsilon

    def copy(self) -> Self:
        """Return an independent copy."""
        return copy.deepcopy(self)

    def update(self, arr: np.ndarray) -> None:
        """Add the samples along the first axis of `arr`."""
        samples, count = np.asarray(arr, np.float64), len(arr)
        mean = np.add.reduce(samples) / count  # several times faster than np.mean and np.var for small arrays
        self.update_from_moments(mean, np.add.reduce(np.square(samples - mean)) / count, count)

    def combine(self, other: "RunningMeanStd") -> None:
        """Add the samples of `other`."""
        self.update_from_moments(other.mean, other.var, other.count)

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: float) -> None:
        """Add `batch_count` samples that have the mean `batch_mean` and the variance `batch_var`."""
        self.count += batch_count
        weight, difference = batch_count / self.count, batch_mean - self.mean
        self.mean = self.mean + weight * difference
        self.var = (1 - weight) * (self.var + weight * difference * difference) + weight * batch_var
