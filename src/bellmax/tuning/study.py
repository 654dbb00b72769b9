"""Stores a study's trials and validation results in its directory."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

from bellmax.checkpoints.run_directory import RunDirectory
from bellmax.errors import SettingError
from bellmax.file_io import format_csv, write_atomically
from bellmax.tuning.space import SearchSpace
from bellmax.tuning.trial import COMPLETE, FAILED, Trial, TrialConfig

STATE_FILE, TRIALS_FILE, BEST_CONFIG_FILE = "study.json", "trials.csv", "best.toml"
_FORMAT_VERSION = 1
_OUT_HINT = "Choose another directory with --out."


class Study:
    """The results of a search. As a context manager, it locks the directory `path` and loads any saved state.

    Scores are comparable only under the same `config`, `space` and `seed_count`, so saved state must match them.
    """

    def __init__(self, path: Path, config: TrialConfig, space: SearchSpace, seed_count: int) -> None:
        self.path, self.config, self.space = path, config, space
        self.trials: dict[int, Trial] = {}
        self._validation_rows: list[dict[str, Any]] = []  # one per trial and validation seed
        invariants = config._asdict() | {"seeds": seed_count} | dataclasses.asdict(space.user_settings)
        invariants["space"] = dict(sorted(space.domains.items()))
        self._invariants = {name: repr(value) for name, value in invariants.items()}

    def __enter__(self) -> Self:
        self._directory = RunDirectory(self.path)
        try:
            self._load_state()
        except BaseException:
            self._directory.release_lock()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        if not self.has_results:
            self._directory.remove_if_unused()
        self._directory.release_lock()

    def _load_state(self) -> None:
        file = self.path / STATE_FILE
        if not file.exists():
            for name in (TRIALS_FILE, BEST_CONFIG_FILE):
                if (self.path / name).exists():
                    raise SettingError(f"{self.path / name} exists without {STATE_FILE}. {_OUT_HINT}")
            return
        try:
            saved = json.loads(file.read_text("utf-8-sig"))
            if saved["format"] != _FORMAT_VERSION:
                raise ValueError(f"unsupported format {saved['format']!r}")
            invariants, self._validation_rows = dict(saved["terms"]), list(saved["fresh"])
            self.trials = {fields["number"]: Trial(**fields) for fields in saved["trials"]}
        except (ValueError, KeyError, TypeError) as error:
            raise SettingError(f"{file} is not a valid study file ({error}). {_OUT_HINT}") from error
        for name, value in self._invariants.items():
            if invariants.get(name, value) != value:
                raise SettingError(f"The study {self.path} has {name}={invariants[name]}, not {value}. {_OUT_HINT}")
        self._write_results()  # the process may have been killed after it wrote only the state file

    @property
    def has_results(self) -> bool:
        """Whether any trial did not fail. Nothing is saved until then, so a fixed env restarts at trial 0."""
        return any(trial.state != FAILED for trial in self.trials.values())

    @property
    def best_trial(self) -> Trial | None:
        complete = (trial for trial in self.trials.values() if trial.state == COMPLETE)
        return max(complete, key=lambda trial: trial.sort_key, default=None)

    def get_validation_results(self, number: int) -> dict[int, dict[str, Any]]:
        """Return the validation results of trial `number`, by seed."""
        return {row["seed"]: row for row in self._validation_rows if row["trial"] == number}

    def add_trial(self, trial: Trial) -> None:
        self.trials[trial.number] = trial
        if self.has_results:
            self._write_state()
            self._write_results()

    def add_validation_result(self, number: int, result: dict[str, Any]) -> None:
        self._validation_rows.append({"trial": number} | result)
        self._write_state()

    def _write_state(self) -> None:
        trials = [vars(trial) for trial in self.trials.values()]
        state = {"format": _FORMAT_VERSION, "terms": self._invariants, "trials": trials, "fresh": self._validation_rows}
        write_atomically(self.path / STATE_FILE, json.dumps(state).encode())

    def _write_results(self) -> None:
        rows: list[list[Any]] = [["trial", "state", "score", "seeds", "seconds", *self.space.domains, "error"]]
        for number, trial in sorted(self.trials.items()):
            overrides = self.space.get_overrides(trial.point)
            values = (format_setting_value(overrides[name]) for name in self.space.domains)
            rows.append([number, trial.state, trial.score, len(trial.scores), trial.seconds, *values, trial.error])
        write_atomically(self.path / TRIALS_FILE, format_csv(rows).encode())
        if best := self.best_trial:
            header = f"# Trial {best.number} of bellmax tune. This file is overwritten when the study resumes.\n"
            write_atomically(self.path / BEST_CONFIG_FILE, (header + best.config).encode())


def format_setting_value(value: Any) -> str:
    """Format `value` in the syntax of `--set`."""
    return json.dumps(value, separators=(",", ":"), default=str).replace('"', "")
