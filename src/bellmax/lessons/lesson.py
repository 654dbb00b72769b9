"""The definition of a lesson: its arms, its figure's panels and the claims that it tests."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np
from matplotlib.axes import Axes

Metrics = Mapping[str, Any]  # one trial's scalars and curves, by name
Results = dict[str, dict[str, np.ndarray]]  # results[metric][arm] has one row per seed


class ClaimResult(Enum):
    CONFIRMED = "Confirmed"
    CONTRADICTED = "Contradicted"
    UNDECIDED = "Too close to call"


class Finding(NamedTuple):
    expectation: str
    result: ClaimResult
    evidence: str


class Claim(Protocol):
    def evaluate_results(self, results: Results) -> Finding: ...


class Panel(Protocol):
    def draw_results(self, axes: Axes, results: Results) -> None: ...


@dataclass(frozen=True)
class Lesson:
    setup: str
    arms: Mapping[str, Any]  # the compared configurations: label -> first argument of `trial`
    trial: Callable[[Any, int], Metrics]  # (arm, seed) -> metrics
    seeds: int
    panels: Sequence[Panel]
    claims: Sequence[Claim]

    def run_trials(self, seeds: Sequence[int], after_trial: Callable[[], None] = lambda: None) -> Results:
        rows: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for label, arm in self.arms.items():
            for seed in seeds:
                for metric, value in self.trial(arm, seed).items():
                    rows[metric][label].append(value)
                after_trial()
        return {metric: {label: np.array(row, float) for label, row in arms.items()} for metric, arms in rows.items()}
