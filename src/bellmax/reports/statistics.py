"""Bootstrap statistics over seeds (Agarwal et al. 2021). Each env is a stratum, within which seeds are resampled."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.confidence_intervals import CONFIDENCE_LEVEL

_QUANTILES = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2
_RESAMPLE_COUNT, _CURVE_RESAMPLE_COUNT = 10_000, 2000


class Estimate(NamedTuple):
    """A point estimate and the bounds of its percentile bootstrap interval."""

    value: Any
    low: Any
    high: Any


def _get_interquartile_slice(count: int) -> slice:
    return slice(count // 4, count - count // 4)


def compute_iqm(scores: np.ndarray) -> Any:
    """Return the interquartile mean (IQM) of `scores` over the last axis."""
    return np.sort(scores)[..., _get_interquartile_slice(scores.shape[-1])].mean(axis=-1)


def _sample_indices(rng: np.random.Generator, seed_count: int, resample_count: int = _RESAMPLE_COUNT) -> np.ndarray:
    return rng.integers(seed_count, size=(resample_count, seed_count))


def _compute_frequencies(indices: np.ndarray, seed_count: int) -> np.ndarray:
    """Return the relative frequency [resample_count, seed_count] of each seed in each row of `indices`."""
    flat = (indices + seed_count * np.arange(len(indices))[:, None]).ravel()
    return np.bincount(flat, minlength=len(indices) * seed_count).reshape(-1, seed_count) / indices.shape[1]


def estimate_stratified_iqm(strata: Sequence[np.ndarray]) -> Estimate:
    """Estimate the IQM of the pooled `strata`, which has one score array [seed_count] per env."""
    rng = np.random.default_rng(0)
    resampled = np.hstack([scores[_sample_indices(rng, len(scores))] for scores in strata])
    return Estimate(compute_iqm(np.concatenate(strata)), *np.quantile(compute_iqm(resampled), _QUANTILES))


@functools.lru_cache(maxsize=8)
def _compute_rank_weights(seed_count: int) -> np.ndarray:
    """Return weights [resample_count, seed_count] that map sorted scores to the IQM of each resample."""
    indices = np.sort(_sample_indices(np.random.default_rng(0), seed_count, _CURVE_RESAMPLE_COUNT))
    return _compute_frequencies(indices[:, _get_interquartile_slice(seed_count)], seed_count)


def estimate_iqm_curve(curves: np.ndarray) -> Estimate:
    """Estimate the IQM at each point of `curves` [point_count, seed_count], without sorting each resample."""
    if curves.shape[1] == 1:
        return Estimate(*[curves[:, 0]] * 3)
    resampled = np.sort(curves) @ _compute_rank_weights(curves.shape[1]).T
    return Estimate(compute_iqm(curves), *np.quantile(resampled, _QUANTILES, axis=1))


def estimate_improvement_probability(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """Estimate P(a seed of `first` > a seed of `second`), averaged over envs. A tie counts as 0.5."""
    rng, probabilities, resampled = np.random.default_rng(0), [], []
    for x, y in zip(first, second, strict=True):
        wins = (np.sign(x[:, None] - y) + 1) / 2
        x_weights, y_weights = (_compute_frequencies(_sample_indices(rng, count), count) for count in wins.shape)
        probabilities.append(wins.mean())
        resampled.append(np.sum(x_weights @ wins * y_weights, axis=1))
    return Estimate(np.mean(probabilities), *np.quantile(np.mean(resampled, axis=0), _QUANTILES))
