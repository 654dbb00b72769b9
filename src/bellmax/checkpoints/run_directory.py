"""The file names of a run directory, its lock, and the backup of a run that is being overwritten."""

import re
import shutil
from pathlib import Path
from typing import Self

import filelock

from bellmax.checkpoints.best_model import BEST_MODEL_FILE, RUN_SCORE_KEY, read_best_score
from bellmax.checkpoints.model_file import MODEL_FILE, SUFFIX
from bellmax.errors import SettingError
from bellmax.file_io import TEMPORARY_FILE_PATTERN, PathLike, expand_path, to_absolute_path
from bellmax.generated_files import is_generated_file

SETTINGS_FILE = "settings.toml"
METRICS_FILE = "metrics.csv"
CURVE_FILE = "curve.png"
DISTRIBUTION_FILE = "distribution.json"
CHECKPOINT_DIRECTORY = "checkpoints"
CHECKPOINT_PATTERN, SEGMENT_PATTERN = (f"{prefix}-{'[0-9]' * 8}{SUFFIX}" for prefix in ("checkpoint", "replay"))
LOCK_FILE = ".lock"
_BACKUP_DIRECTORY = ".replaced"


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the checkpoint files of the run in `directory`, newest first."""
    return sorted((directory / CHECKPOINT_DIRECTORY).glob(CHECKPOINT_PATTERN), reverse=True)


def list_numbered_files(directory: Path) -> list[Path]:
    """Return the checkpoint and replay segment files of the run in `directory`."""
    return [*list_checkpoint_files(directory), *(directory / CHECKPOINT_DIRECTORY).glob(SEGMENT_PATTERN)]


def get_seed_directory(parent: Path, seed: int) -> Path:
    return expand_path(parent) / f"seed-{seed}"


def is_seed_directory(path: Path) -> bool:
    return bool(re.fullmatch(r"seed-\d+", path.name))


def list_seed_directories(parent: Path) -> list[Path]:
    """Return the `seed-N` directories in `parent`, sorted by seed."""
    directories = [entry for entry in expand_path(parent).glob("*") if is_seed_directory(entry) and entry.is_dir()]
    return sorted(directories, key=lambda entry: int(entry.name.partition("-")[2]))


class RunDirectory:
    """A run directory, locked from construction until `release_lock`. It modifies only files that Bellmax wrote."""

    def __init__(self, path: PathLike) -> None:
        self.path = to_absolute_path(path)
        self._was_empty = not any(self.path.glob("*"))
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise SettingError(f"{path} is in use: another process or agent is training in it.") from None
        # A batch of seeds creates the backups in the parent process, before the workers start the new runs.
        has_started = any(file.name != SETTINGS_FILE for file in self.list_files())
        self._backup_files = [] if has_started else [*self.path.glob(f"{_BACKUP_DIRECTORY}/*")]
        for directory in (self.path, self.path / CHECKPOINT_DIRECTORY):
            for temporary_file in list(directory.glob(TEMPORARY_FILE_PATTERN)):
                temporary_file.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_lock()

    def release_lock(self) -> None:
        self._lock.release()

    def list_files(self) -> list[Path]:
        """Return the run's files, excluding any user files."""
        fixed = (file for name in (MODEL_FILE, METRICS_FILE, SETTINGS_FILE) for file in self.path.glob(name))
        generated = filter(is_generated_file, (self.path / CURVE_FILE, self.path / DISTRIBUTION_FILE))
        best = [self.path / BEST_MODEL_FILE] if read_best_score(self.path / BEST_MODEL_FILE, RUN_SCORE_KEY) else []
        return [*list_numbered_files(self.path), *fixed, *generated, *best]

    @property
    def has_backup(self) -> bool:
        return bool(self._backup_files)

    def move_to_backup(self) -> None:
        """Move the existing run's files to a backup directory, which is kept until `delete_backup`."""
        if self._backup_files:  # the previous overwrite never started training
            (self.path / SETTINGS_FILE).unlink(missing_ok=True)
        else:
            self.delete_backup()
        for file in self.list_files():
            (self.path / _BACKUP_DIRECTORY).mkdir(exist_ok=True)
            self._backup_files.append(file.replace(self.path / _BACKUP_DIRECTORY / file.name))

    def delete_backup(self) -> None:
        self._backup_files = []
        shutil.rmtree(self.path / _BACKUP_DIRECTORY, ignore_errors=True)

    def restore_backup(self) -> None:
        """Delete the current run's files, and restore those of the overwritten run."""
        for file in self.list_files():
            file.unlink()
        for file in self._backup_files:
            is_checkpoint = file.match(CHECKPOINT_PATTERN) or file.match(SEGMENT_PATTERN)
            file.replace((self.path / CHECKPOINT_DIRECTORY if is_checkpoint else self.path) / file.name)
        self.delete_backup()
        self.remove_if_unused()

    def remove_if_unused(self) -> None:
        """Remove the directory if it was empty at construction and still has no run files or user files."""
        is_unused = all(entry.name in (LOCK_FILE, CHECKPOINT_DIRECTORY) for entry in self.path.rglob("*"))
        if self._was_empty and is_unused and self.path != Path.cwd():
            shutil.rmtree(self.path)
