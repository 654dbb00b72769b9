"""Implements `bellmax backgammon train`."""

import dataclasses
import shlex
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from bellmax.backgammon.agent import TDGammon
from bellmax.backgammon.self_play import GAMES_PER_ITERATION
from bellmax.callbacks.base import BaseCallback
from bellmax.checkpoints import settings_file
from bellmax.checkpoints.model_file import MODEL_FILE
from bellmax.checkpoints.run_directory import METRICS_FILE, SETTINGS_FILE, RunDirectory
from bellmax.cli.assignments import format_assignments, parse_assignments
from bellmax.cli.directories import resolve_run_directory
from bellmax.errors import SettingError
from bellmax.file_io import move_damaged_file, write_atomically
from bellmax.loops.interrupts import defer_signals
from bellmax.training.curve import draw_curve
from bellmax.training.metrics_file import MetricsFile
from bellmax.validation import make_int_validator

SECONDS_BETWEEN_SAVES = 20.0


class _SaveCallback(BaseCallback):
    """Logs each self-play iteration. Saves the model at the start, every `SECONDS_BETWEEN_SAVES`, and at the end."""

    def __init__(self, directory: Path) -> None:
        super().__init__(every=GAMES_PER_ITERATION)
        self._directory = directory
        self._is_stopped = False

    def request_stop(self) -> None:
        self._is_stopped = True

    def _on_training_start(self) -> None:
        self._metrics = MetricsFile(self._directory / METRICS_FILE, self.num_timesteps)
        self._save_model()

    def _on_step(self) -> bool:
        self._metrics.append_row(self.model.metrics())
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self._save_model()
        return not self._is_stopped

    def _on_training_end(self) -> None:
        self._save_model()
        if self.model.num_timesteps != self._metrics.last_step:
            self._metrics.append_row(self.model.metrics())
        draw_curve(self._directory, "TD-Gammon", "Games")

    def _save_model(self) -> None:
        self.model.save(self._directory / MODEL_FILE)
        self._saved_at = time.monotonic()


def start_training(out: Path | None, games: int, seed: int | None, assignments: Sequence[str], overwrite: bool) -> None:
    make_int_validator(1)("--games", games)
    settings = parse_assignments(assignments, []) | ({} if seed is None else {"seed": seed})
    if not settings["env_kwargs"]:  # TDGammon rejects non-empty env_kwargs as an unknown setting
        del settings["env_kwargs"]
    model = TDGammon(**settings)
    directory = resolve_run_directory(out, "backgammon")
    with RunDirectory(directory) as run:
        if run.list_files() and not overwrite:
            raise SettingError(f"{directory} already holds a run. Add --resume or --overwrite, or change --out.")
        run.move_to_backup()
        run.delete_backup()
        _write_settings(directory / SETTINGS_FILE, model, games)
        print(f"Training TD-Gammon for {games:,} games, in {directory}")
        print(format_assignments(_get_settings(model)), flush=True)
        _train_model(model, directory, games)


def resume_training(directory: Path, games: int | None) -> None:
    if not (directory / MODEL_FILE).is_file():
        raise SettingError(f"{directory} contains no run to resume.")
    with RunDirectory(directory):
        model, saved_games = _load_with_edits(directory)
        games = games or saved_games
        if model.num_timesteps >= games:
            print(f"{directory} has played {model.num_timesteps:,} games already. To continue, increase --games.")
            return
        _write_settings(directory / SETTINGS_FILE, model, games)
        print(f"Resuming {directory} at game {model.num_timesteps:,} of {games:,}", flush=True)
        _train_model(model, directory, games)


def _get_settings(model: TDGammon) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(model.settings).items() if value is not None}


def _write_settings(file: Path, model: TDGammon, games: int) -> None:
    write_atomically(file, tomli_w.dumps({"algo": "tdgammon", "games": games, **_get_settings(model)}).encode())


def _load_with_edits(directory: Path) -> tuple[TDGammon, int]:
    """Return the run's model with the values of its settings.toml, and the number of games at which it ends."""
    model, file = TDGammon.load(directory / MODEL_FILE), directory / SETTINGS_FILE
    if not file.is_file():
        return model, model.total_timesteps
    try:
        table = settings_file.read_table(file)
        if not file.read_bytes().endswith(b"\n") and "seed" not in table:  # seed is written last
            raise SettingError(f"{file} is truncated")
    except SettingError as error:
        warnings.warn(f"{error}. It is kept as {move_damaged_file(file).name}.", stacklevel=1)
        return model, model.total_timesteps
    try:
        if table.pop("algo", "tdgammon") != "tdgammon":
            raise SettingError("algo cannot change during a run.")
        games = make_int_validator(1)("games", table.pop("games", model.total_timesteps))
        model = TDGammon.load(directory / MODEL_FILE, **model.defaults.flatten_keywords(table, ["games"]))
    except SettingError as error:
        raise SettingError(f"{file}: {error}") from error
    if games < model.num_timesteps:
        warnings.warn(f"{file} has games={games}, fewer than already played. Using the saved total.", stacklevel=1)
        games = model.total_timesteps
    return model, games


def _train_model(model: TDGammon, directory: Path, games: int) -> None:
    callback, quoted = _SaveCallback(directory), shlex.quote(str(directory))
    try:
        with defer_signals(callback.request_stop, with_sigterm=True):
            model.learn(games - model.num_timesteps, callback, reset_num_timesteps=False, progress_bar=True)
    except (KeyboardInterrupt, SystemExit):
        print(f"Stopped at game {model.num_timesteps:,}. To resume: bellmax backgammon train --resume --out {quoted}")
        raise
    print(f"Saved. To play against it: bellmax backgammon play {quoted}")
