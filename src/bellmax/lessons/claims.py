"""Textbook expectations, tested against the confidence intervals of the results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from bellmax.confidence_intervals import compute_confidence_interval
from bellmax.lessons.lesson import ClaimResult, Finding, Results


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def get_claim_result(confirmed: bool, contradicted: bool) -> ClaimResult:
    return ClaimResult.CONFIRMED if confirmed else ClaimResult.CONTRADICTED if contradicted else ClaimResult.UNDECIDED


@dataclass(frozen=True)
class _Comparison(ABC):
    """Compares `metric` of `arm` with `other`: another arm, paired by seed, or a constant."""

    expectation: str
    metric: str
    arm: str
    other: str | float

    @abstractmethod
    def _evaluate_interval(self, low: float, high: float) -> ClaimResult:
        """Evaluate the claim from the confidence interval [`low`, `high`] of `arm` minus `other`."""

    def evaluate_results(self, results: Results) -> Finding:
        samples = results[self.metric][self.arm]
        evidence = f"{self.metric}: {format_number(samples.mean())} ({self.arm})"
        baseline = results[self.metric][self.other] if isinstance(self.other, str) else np.array(self.other)
        _, low, high = map(float, compute_confidence_interval(samples - baseline))
        if isinstance(self.other, str):
            difference = f"{format_number(low)} to {format_number(high)}"
            evidence += f" against {format_number(baseline.mean())} ({self.other}), a difference of {difference}."
        else:
            evidence += f" ± {(high - low) / 2:.2g}."
        return Finding(self.expectation, self._evaluate_interval(low, high), evidence)


class Above(_Comparison):
    def _evaluate_interval(self, low: float, high: float) -> ClaimResult:
        return get_claim_result(confirmed=low > 0, contradicted=high < 0)


class Below(_Comparison):
    def _evaluate_interval(self, low: float, high: float) -> ClaimResult:
        return get_claim_result(confirmed=high < 0, contradicted=low > 0)


@dataclass(frozen=True)
class Near(_Comparison):
    within: float

    def _evaluate_interval(self, low: float, high: float) -> ClaimResult:
        return get_claim_result(confirmed=max(-low, high) <= self.within, contradicted=max(low, -high) > self.within)
