"""The callback that writes a run's metrics.csv, with its value checks and evaluations."""

from pathlib import Path
from typing import Any

from bellmax.callbacks.base import BaseCallback
from bellmax.checkpoints.best_model import BEST_MODEL_FILE
from bellmax.loggers.reward_rate import RewardRateMeter
from bellmax.training.evaluation_envs import get_eval_env_source
from bellmax.training.evaluator import EVALUATION_COLUMNS, RunEvaluator
from bellmax.training.metrics_file import DIVERGED, MetricsFile
from bellmax.training.value_diagnostics import ValueDiagnostics

_MAX_STEPS_BETWEEN_ROWS = 1000
_MIN_ROWS = 20
_MIN_STEPS_BETWEEN_CHECKS = 2000
_MAX_CHECKS = 20
_MIN_STEPS_TO_EVALUATE = 1000
_MAX_EVALUATIONS = 20


class MetricsCallback(BaseCallback):
    """Writes rows at multiples of a fixed step interval, so a resumed run has the rows of an uninterrupted one."""

    def __init__(self, path: Path, model: Any, last_step: int, seconds: float, state: dict[str, Any]) -> None:
        """`state` is the result of `get_state` at the checkpoint that the run continues from, or empty."""
        super().__init__()
        self.model, self._last_step, self._n_envs = model, last_step, model.n_envs
        max_interval = _MAX_STEPS_BETWEEN_ROWS * model.trainer.env_adapter.log_interval_scale
        self._interval = max(1, min(max_interval, last_step // _MIN_ROWS) // model.n_envs) * model.n_envs
        self._diagnostics_period = -(-max(_MIN_STEPS_BETWEEN_CHECKS, last_step // _MAX_CHECKS) // self._interval)
        self._last_row_step = model.num_timesteps
        self.file = MetricsFile(path, model.num_timesteps, seconds)
        self.diagnostics = ValueDiagnostics.from_model(model) if last_step >= _MIN_STEPS_BETWEEN_CHECKS else None
        self._path, self._last_row = path, dict[str, Any]()
        self._reward_meter = RewardRateMeter(model.trainer.env_adapter, state.get("reward_totals"))
        self._rows_between_evaluations = max(last_step // _MAX_EVALUATIONS // self._interval, 1)
        self._evaluation_counters = state.get("evaluation_counters", {})
        self._evaluator = None
        is_complete = model.num_timesteps >= last_step and self.file.last_step == model.num_timesteps
        if last_step >= _MIN_STEPS_TO_EVALUATE and not is_complete and (factory := get_eval_env_source(model)):
            best_path = path.with_name(BEST_MODEL_FILE)
            self._evaluator = RunEvaluator(model, factory, best_path, last_step, self._evaluation_counters)

    def get_state(self) -> dict[str, Any]:
        """Return the JSON that a resumed run needs to write the rows of an uninterrupted one."""
        counters = self._evaluator.counters if self._evaluator else self._evaluation_counters
        return {"reward_totals": self._reward_meter.totals, "evaluation_counters": dict(counters)}

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.close()

    def get_steps_until_due(self) -> int:
        return -(-(self._interval - self.num_timesteps % self._interval) // self._n_envs)

    def _on_step(self) -> None:
        if self.num_timesteps // self._interval > self._last_row_step // self._interval:
            self.write_row()

    def write_row(self, is_final: bool = False) -> None:
        """Append a row for the current step, unless the file already has one."""
        row = self.model.metrics()
        steps = self._last_row_step = row["steps"]
        if steps == self.file.last_step:
            return
        if self.diagnostics:
            is_due = steps // self._interval % self._diagnostics_period == 0 or steps >= self._last_step
            row["q_predicted"], row["q_realized"] = self.diagnostics.measure_values() if is_due else (None, None)
        row["reward_per_step"] = self._reward_meter.measure_rate()
        is_final |= steps >= self._last_step
        if self._evaluator:
            row |= dict.fromkeys(EVALUATION_COLUMNS)
            if is_final or steps // self._interval % self._rows_between_evaluations == 0:
                try:
                    row |= self._evaluator.evaluate_model(is_final)
                except BaseException:
                    if not is_final:  # `resume` writes a missing final row, with its evaluation
                        self.file.append_row(row)
                    raise
        self.file.append_row(row)
        self._last_row = {} if is_final else row

    def write_final_row(self) -> None:
        """Write the final evaluation. If a callback stopped training at a step that has a row, replace that row."""
        row = self._last_row
        if row.get("steps") != self.model.num_timesteps:
            self.write_row(is_final=True)
        elif self._evaluator and (cells := self._evaluator.evaluate_model(is_final=True)):
            self.file = MetricsFile(self._path, row["steps"] - 1, self.file.seconds)
            self.file.append_row(row | cells)

    def write_divergence(self) -> None:
        """Append the row that marks the run as diverged."""
        self.file.append_row({"steps": self.model.num_timesteps, "loss": DIVERGED})
