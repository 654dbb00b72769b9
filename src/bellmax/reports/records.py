"""Finds run directories and parses their logs, without importing an env or constructing an agent."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.checkpoints import settings_file
from bellmax.checkpoints.model_file import MODEL_FILE, read_description
from bellmax.checkpoints.run_directory import DISTRIBUTION_FILE, LOCK_FILE, METRICS_FILE, SETTINGS_FILE
from bellmax.errors import SettingError
from bellmax.file_io import PathLike, expand_path
from bellmax.reports.redaction import Redactor
from bellmax.training.metrics_file import DIVERGED, read_rows, to_columns


class ScoreColumns(NamedTuple):
    """The columns of metrics.csv that hold one score metric."""

    label: str
    greedy: str
    training: str


RETURN = ScoreColumns("return", "eval_return_mean", "return_mean")
REWARD_PER_STEP = ScoreColumns("reward per step", "eval_reward_per_step", "reward_per_step")
HUMAN_NORMALIZED = ScoreColumns("human-normalized score", "eval_human_normalized", "human_normalized")


class ReturnHistogram(NamedTuple):
    """The contents of distribution.json: `edges` [bins + 1], and probabilities [bins] for all states and for one."""

    edges: np.ndarray
    all_states: np.ndarray
    one_state: np.ndarray


@dataclass(frozen=True, eq=False)
class RunRecord:
    """The settings and logged metrics of one run."""

    path: Path  # unresolved, as specified by the user
    env: str
    seed: Any
    settings: dict[str, Any]  # excludes env and seed
    changed: list[str]  # the names of the settings that were modified on resume
    columns: dict[str, np.ndarray]
    diverged_at: float | None  # a step count
    distribution: ReturnHistogram | None

    def get_series(self, name: str, x_column: str = "steps") -> tuple[np.ndarray, np.ndarray]:
        """Return the columns `x_column` and `name`, restricted to the rows in which both are finite."""
        if name not in self.columns or x_column not in self.columns:
            return np.zeros(0), np.zeros(0)
        x, y = self.columns[x_column], self.columns[name]
        is_finite = np.isfinite(x) & np.isfinite(y)
        return np.maximum.accumulate(x[is_finite]), y[is_finite]

    def get_values(self, name: str) -> np.ndarray:
        return self.get_series(name)[1]

    def get_last_value(self, name: str) -> float | None:
        values = self.get_values(name)
        return float(values[-1]) if len(values) else None

    def get_scores(self, columns: ScoreColumns) -> np.ndarray:
        """Return the greedy evaluations in step order, or the training scores of a run that has no evaluation."""
        greedy = self.get_values(columns.greedy)
        return greedy if len(greedy) else self.get_values(columns.training)

    def get_numeric_setting(self, setting: str, default: float) -> float:
        value = self.settings.get(setting)
        return value if isinstance(value, int | float) else default

    @property
    def steps(self) -> float:
        return self.get_last_value("steps") or 0

    @property
    def is_unfinished(self) -> bool:
        return self.diverged_at is None and self.steps < self.get_numeric_setting("steps", 0)


def select_score_columns(runs: Sequence[RunRecord]) -> ScoreColumns:
    """Return the reward per step if no episode of `runs` has ended, as in a continuing task, and else the return."""
    candidates = RETURN, REWARD_PER_STEP
    return next((columns for columns in candidates if any(len(run.get_scores(columns)) for run in runs)), RETURN)


def read_records(directories: Sequence[PathLike]) -> list[RunRecord]:
    """Read every run in or below `directories`. If there are several, skip unreadable ones with a warning."""
    paths: dict[Path, Path] = {}
    for directory in map(expand_path, directories):
        if not directory.is_dir():
            raise SettingError(f"{directory} is not a directory. report requires run directories or their parents.")
        if not (run_paths := sorted(_find_run_directories(directory), key=_get_natural_sort_key)):
            raise SettingError(f"No run in {directory} or below it: no directory contains a run's {SETTINGS_FILE}.")
        for path in run_paths:
            paths.setdefault(path.resolve(), path)
    records, redactor = [], Redactor()
    for path in paths.values():
        try:
            records.append(_read_record(path, redactor))
        except (SettingError, OSError) as error:
            if len(paths) == 1:
                raise
            warnings.warn(f"{path} is left out of the report. {error}", stacklevel=3)
    if not any(record.steps for record in records):
        raise SettingError(f"There is nothing to report: no run has a row in its {METRICS_FILE} yet.")
    return records


def _find_run_directories(directory: Path) -> Iterator[Path]:
    visited = set()
    for root, children, files in os.walk(directory, followlinks=True):
        path = Path(root)
        is_new = path.resolve() not in visited  # symbolic links can form a cycle
        visited.add(path.resolve())
        children[:] = [name for name in children if is_new and not name.startswith(".")]
        # A settings.toml with no other run file beside it is only a config file.
        if SETTINGS_FILE in files and {METRICS_FILE, MODEL_FILE, LOCK_FILE} & set(files):
            yield path


def _get_natural_sort_key(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _read_record(path: Path, redactor: Redactor) -> RunRecord:
    settings = settings_file.read_resolved_table(path / SETTINGS_FILE)
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    if "env_kwargs" in settings:
        settings["env_kwargs"] = redactor.redact_kwargs(settings["env_kwargs"])
    if is_backgammon := settings.get("algo") == "tdgammon":
        settings["steps"] = settings.pop("games", 0)
    # The model file has the current settings; a settings.toml written by version 0.4 has only the initial ones.
    metadata, latest = read_description(path / MODEL_FILE), {}
    with contextlib.suppress(KeyError, TypeError):
        latest = metadata["settings"] | {"steps": metadata["total_steps"]}
    latest = {name: value for name, value in latest.items() if name in settings and value not in (None, "auto")}
    changed = [name for name, value in latest.items() if value != settings[name]]
    settings |= {name: latest[name] for name in changed}

    header, rows = read_rows(path / METRICS_FILE)
    columns = to_columns(header, rows)
    has_diverged = bool(rows) and dict(zip(header, rows[-1], strict=True)).get("loss", "").lower() == DIVERGED
    default_env = "backgammon" if is_backgammon else metadata.get("env_label") or "Unnamed env"
    env = str(settings.pop("env", default_env)).removeprefix("./")
    seed, diverged_at = settings.pop("seed", None), float(rows[-1][0]) if has_diverged else None
    changed = sorted({*changed, *metadata.get("changed_settings", ())})
    return RunRecord(path, env, seed, settings, changed, columns, diverged_at, _read_histogram(path))


def _read_histogram(path: Path) -> ReturnHistogram | None:
    try:
        saved = json.loads((path / DISTRIBUTION_FILE).read_text("utf-8-sig"))
        edges, *probabilities = (np.array(saved[name], float).ravel() for name in ReturnHistogram._fields)
        is_valid = len(edges) > 1 and np.isfinite(np.stack([edges[1:], *probabilities])).all()
    except (OSError, KeyError, TypeError, ValueError):
        return None
    return ReturnHistogram(edges, *probabilities) if is_valid else None
