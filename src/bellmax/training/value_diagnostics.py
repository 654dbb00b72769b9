"""Records a run's value estimates: Q compared with the observed returns, and the learned return distribution."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.generated_files import FILE_MARKER, write_generated_file
from bellmax.loops.value_evaluator import ValueEstimates, ValueEvaluator

_BIN_COUNT = 40


class ValueDiagnostics:
    """Evaluates `trainer`'s current policy on states from its buffer."""

    def __init__(self, trainer: Any, has_replay: bool) -> None:
        self.trainer, self._has_replay = trainer, has_replay
        learner, buffer = trainer.train_step.learner, trainer.get_buffer()[0]
        self._evaluator = ValueEvaluator(learner, buffer, self._get_state(), trainer.loop.device)
        self._unsaved_estimates: tuple[int, ValueEstimates] | None = None

    @staticmethod
    def from_model(model: Any) -> "ValueDiagnostics | None":
        """Return the diagnostics, or None if `model` is recurrent, estimates no values, or needs none."""
        has_replay = getattr(model.settings, "replay", False)
        is_useful = (has_replay or getattr(model.settings, "distribution", None)) and not model.is_recurrent
        is_supported = is_useful and model.trainer.train_step.learner.estimates_values
        return ValueDiagnostics(model.trainer, has_replay) if is_supported else None

    def _get_state(self) -> tuple[Any, Any]:
        return self.trainer.get_snapshot().learner.policy, self.trainer.get_buffer()[1]

    def measure_values(self) -> tuple[float | None, float | None]:
        """Return the mean Q and the mean observed return, or Nones without replay: Q was just fitted to those steps."""
        estimates = self._evaluator(*self._get_state())
        is_valid = estimates.is_valid
        if estimates.returns is not None and is_valid.any() and np.isfinite(estimates.q[is_valid]).all():
            self._unsaved_estimates = self.trainer.step_count, estimates
        return estimates.compare_with_returns() if self._has_replay else (None, None)

    def save_distribution(self, path: Path) -> None:
        """Write histograms of the last measured return distribution to `path`, as JSON."""
        if self._unsaved_estimates is None:
            return
        (steps, estimates), self._unsaved_estimates = self._unsaved_estimates, None
        columns = estimates.q, estimates.returns, estimates.probabilities
        q, returns, probabilities = (column[estimates.is_valid].astype(float) for column in columns)
        if (returns == returns[0]).all() and np.ptp(probabilities) > 0:  # a fixed support: one bin per atom
            atoms = returns[0]
            edges = np.linspace(1.5 * atoms[0] - atoms[1] / 2, 1.5 * atoms[-1] - atoms[-2] / 2, len(atoms) + 1)
        else:
            edges = np.histogram_bin_edges(returns, _BIN_COUNT)
        median_index = np.argsort(q)[len(q) // 2]
        record = {
            "about": FILE_MARKER,
            "steps": steps,
            "edges": edges.tolist(),
            "all_states": np.histogram(returns, edges, weights=probabilities / len(q))[0].tolist(),
            "one_state": np.histogram(returns[median_index], edges, weights=probabilities[median_index])[0].tolist(),
        }
        write_generated_file(path, json.dumps(record).encode())
