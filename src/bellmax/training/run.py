"""Records a training run in its run directory: settings, metrics, checkpoints and the learning curve."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from bellmax.buffers.transfer import get_chunk_size
from bellmax.checkpoints import model_file, run_directory
from bellmax.checkpoints.checkpoint_files import Checkpoint, CheckpointWriter
from bellmax.checkpoints.settings_file import update_run_settings
from bellmax.errors import DivergenceError, SettingError
from bellmax.file_io import PathLike
from bellmax.training.curve import draw_curve
from bellmax.training.metrics_log import MetricsCallback
from bellmax.validation import make_float_validator, make_optional

_DEFAULT_CHECKPOINT_SECONDS = 30.0
_validate_interval = make_optional(make_float_validator(0, exclude_low=True))


class CheckpointPosition(NamedTuple):
    """The checkpoint that a trainer's state continues from."""

    checkpoint: Checkpoint | None
    elapsed_seconds: float  # total training time
    checkpoint_seconds: float  # interval between checkpoints


class RunRecorder:
    """A context manager that holds the lock of the run directory at `path`, and writes the run's files."""

    metrics_callback: MetricsCallback
    _writer: CheckpointWriter

    def __init__(self, path: PathLike, checkpoint_seconds: float | None) -> None:
        self._requested_seconds = _validate_interval("checkpoint_seconds", checkpoint_seconds)
        self.directory = run_directory.RunDirectory(path)
        self.deadline = math.inf  # of the next checkpoint, by time.monotonic()
        self._can_roll_back = False  # whether a failure restores the directory's previous contents
        self._model: Any = None
        self._checkpoint_step = self._segment_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: Any, error: BaseException | None, _traceback: Any) -> None:
        try:
            if self._model is not None:
                self.metrics_callback.close()
                self._writer.close()
                timing = self.metrics_callback.file.seconds, self.checkpoint_seconds
                self._model.trainer.checkpoint_position = CheckpointPosition(self._writer.latest, *timing)
            has_failed = isinstance(error, Exception) and not isinstance(error, DivergenceError)
            is_overwrite_canceled = isinstance(error, KeyboardInterrupt) and self.directory.has_backup
            if self._can_roll_back and (has_failed or is_overwrite_canceled):
                self.directory.restore_backup()
            elif self._model is not None:
                self.directory.delete_backup()
                env_suffix = f" on {self._model.env_name}" if self._model.env_name else ""
                with suppress(OSError):  # the curve is optional, and a checkpoint reports a full disk
                    draw_curve(self.directory.path, self._model.algorithm_name + env_suffix)
        finally:
            self.directory.release_lock()

    def start_new_run(self, overwrite: bool) -> None:
        """Prepare the directory for a new run. With `overwrite`, move an existing run to the backup."""
        path = self.directory.path
        if self.directory.list_files() and not overwrite:
            raise SettingError(f"{path} already holds a run. Resume it, choose another directory, or overwrite it.")
        if run_directory.list_seed_directories(path):
            raise SettingError(f"{path} holds a batch of seeds. Choose another directory.")
        self.directory.move_to_backup()
        self._can_roll_back = True

    def start_from_settings(self) -> None:
        """Start a run that has only settings.toml. A failure before its first update restores any backup."""
        self._can_roll_back = self.directory.has_backup

    def is_at_position(self, position: CheckpointPosition | None) -> bool:
        """Return whether the checkpoint of `position` is the newest in this directory."""
        newest_files = run_directory.list_checkpoint_files(self.directory.path)[:1]
        return bool(position and position.checkpoint and position.checkpoint.file in newest_files)

    def begin_training(self, model: Any, last_step: int, position: CheckpointPosition | None) -> None:
        """Write settings.toml and an initial checkpoint, after which the run can be resumed."""
        path = self.directory.path
        latest, seconds, interval = position or CheckpointPosition(None, 0.0, _DEFAULT_CHECKPOINT_SECONDS)
        self.checkpoint_seconds = self._requested_seconds or interval
        update_run_settings(path / run_directory.SETTINGS_FILE, model, last_step)
        log_state = model_file.read_description(latest.file).get("run", {}).get("metrics_log", {}) if latest else {}
        self.metrics_callback = MetricsCallback(path / run_directory.METRICS_FILE, model, last_step, seconds, log_state)
        self._writer, self._model, self._start_updates = CheckpointWriter(path, latest), model, model.num_updates
        replay = model.trainer.get_buffer()
        self._buffer = replay and replay[0]
        self._save_and_wait()
        self.deadline = time.monotonic() + self.checkpoint_seconds

    def checkpoint_if_due(self) -> None:
        """Write a checkpoint if `deadline` has passed. Otherwise write new replay segments ahead of the checkpoint.

        That stops after `buffer.size` steps, because the buffer then overwrites the slots that were already saved.
        """
        self._writer.raise_if_failed()
        is_due = time.monotonic() >= self.deadline
        if self._can_roll_back and (is_due or self._model.num_updates > self._start_updates):
            self._can_roll_back = False
            self.directory.delete_backup()
        if is_due:
            self._write_checkpoint()
            self.deadline = time.monotonic() + self.checkpoint_seconds
        elif self._buffer:
            steps = self._model.num_timesteps
            has_enough_data = steps - self._segment_step >= get_chunk_size(self._buffer) // 2
            if has_enough_data and steps - self._checkpoint_step < self._buffer.size:
                self._writer.write_segments(*self._model.trainer.get_buffer())
                self._segment_step = steps

    @contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Write a checkpoint on exit. After a DivergenceError, write only the model and a divergence row."""
        try:
            try:
                yield
            except DivergenceError:
                raise
            except BaseException:
                self._save_and_wait()
                raise
            self._save_and_wait()
        except DivergenceError:  # keep the checkpoints, so that the run can resume with other settings
            self._writer.wait_for_writes()
            self._model.save(self.directory.path / model_file.MODEL_FILE)
            self.metrics_callback.write_divergence()
            raise

    def _save_and_wait(self) -> None:
        self._can_roll_back &= self._model.num_updates == self._start_updates
        self._write_checkpoint()
        self._writer.wait_for_writes()

    def _write_checkpoint(self) -> None:
        trainer, metrics = self._model.trainer, self.metrics_callback
        self._checkpoint_step = self._segment_step = trainer.step_count
        run_state = trainer.serialize_training_state()
        run_state.description.update(seconds=metrics.file.seconds, checkpoint_seconds=self.checkpoint_seconds)
        run_state.description["metrics_log"] = metrics.get_state()
        self._writer.write_checkpoint(self._model.serialize_model(exact=True), run_state, trainer.get_buffer())
        if metrics.diagnostics:
            metrics.diagnostics.save_distribution(self.directory.path / run_directory.DISTRIBUTION_FILE)
