"""Ranks run groups by their final scores, on one env or across several."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bellmax.confidence_intervals import CONFIDENCE_LEVEL
from bellmax.reports.groups import RunGroup
from bellmax.reports.records import HUMAN_NORMALIZED
from bellmax.reports.statistics import Estimate, estimate_improvement_probability, estimate_stratified_iqm

_MAX_ALL_PAIRS_GROUPS = 5
_MAX_PAIRS = 10


class GroupScore(NamedTuple):
    name: str
    run_count: int
    iqm: Estimate
    has_interval: bool  # False if any env has a single seed


class Improvement(NamedTuple):
    better: str
    worse: str
    probability: Estimate
    has_enough_seeds: bool


class Comparison(NamedTuple):
    scores: list[GroupScore]  # in descending order
    improvements: list[Improvement]


class CrossEnvComparison(NamedTuple):
    envs: list[str]
    scale: str
    comparison: Comparison


def compare_scores(strata: Mapping[str, Sequence[np.ndarray]]) -> Comparison:
    """Rank the entries of `strata`, which maps a name to one score array [seed_count] per env."""
    scores = [
        GroupScore(name, sum(map(len, arrays)), estimate_stratified_iqm(arrays), min(map(len, arrays)) > 1)
        for name, arrays in strata.items()
    ]
    scores.sort(key=lambda score: -score.iqm.value)
    names = [score.name for score in scores if score.has_interval]
    # With many groups, only the first pairs are kept: those of the best group with the others.
    pair_count = None if len(names) <= _MAX_ALL_PAIRS_GROUPS else min(len(names) - 1, _MAX_PAIRS)
    pairs = itertools.islice(itertools.combinations(names, 2), pair_count)
    return Comparison(scores, [_estimate_improvement(strata, *pair) for pair in pairs])


def _estimate_improvement(strata: Mapping[str, Sequence[np.ndarray]], better: str, worse: str) -> Improvement:
    """Estimate P(`better` > `worse`), and whether a two-sided permutation test could be significant.

    With few seeds, the scores often separate completely by chance, and the bootstrap interval then has zero width.
    """
    pairs = zip(strata[better], strata[worse], strict=True)
    permutation_count = math.prod(math.comb(len(a) + len(b), len(a)) for a, b in pairs)
    probability = estimate_improvement_probability(strata[better], strata[worse])
    return Improvement(better, worse, probability, has_enough_seeds=permutation_count >= 2 / (1 - CONFIDENCE_LEVEL))


def compare_groups(groups: Sequence[RunGroup]) -> Comparison:
    return compare_scores({group.name: [scores] for group in groups if len(scores := group.get_final_scores())})


def compare_across_envs(by_env: Mapping[str, Sequence[RunGroup]]) -> CrossEnvComparison | None:
    """Compare normalized scores on the env set that most methods cover. Return None if no comparison exists."""
    methods: dict[str, dict[str, RunGroup]] = defaultdict(dict)
    for env, groups in by_env.items():
        for group in groups:
            if len(group.get_final_scores()):
                methods[group.method][env] = group
    env_sets = Counter(frozenset(groups) for groups in methods.values() if len(groups) > 1)
    if not env_sets:
        return None
    coverage = {envs: sum(count for other, count in env_sets.items() if envs <= other) for envs in env_sets}
    common_envs = max(coverage, key=lambda envs: (coverage[envs], len(envs)))
    envs = [env for env in by_env if env in common_envs]
    rows = {method: [groups[env] for env in envs] for method, groups in methods.items() if common_envs <= groups.keys()}
    if all(len(group.get_final_scores(HUMAN_NORMALIZED)) for row in rows.values() for group in row):
        strata = {method: [group.get_final_scores(HUMAN_NORMALIZED) for group in row] for method, row in rows.items()}
        return CrossEnvComparison(envs, "0 is random play, and 1 is the human score", compare_scores(strata))
    if len(rows) == 1:  # min-max normalization needs a second method
        return None
    ranges = [_compute_score_range(by_env[env]) for env in envs]
    strata = {
        method: [(group.get_final_scores() - low) / span for group, (low, span) in zip(row, ranges, strict=True)]
        for method, row in rows.items()
    }
    scale = "on each env, 0 is the lowest and 1 the highest score that any run of this report logged"
    return CrossEnvComparison(envs, scale, compare_scores(strata))


def _compute_score_range(groups: Sequence[RunGroup]) -> tuple[float, float]:
    """Return the minimum and the range (1 if it is zero) of all scores that `groups` logged."""
    names = groups[0].score_columns.greedy, groups[0].score_columns.training
    returns = np.concatenate([run.get_values(name) for group in groups for run in group.runs for name in names])
    return returns.min(), np.ptp(returns) or 1.0
