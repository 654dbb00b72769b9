"""Writes a run's checkpoints on a background thread. The replay buffer is saved in incremental segments."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.buffers import transfer
from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.checkpoints import model_file
from bellmax.checkpoints.model_file import SerializedState
from bellmax.checkpoints.run_directory import CHECKPOINT_DIRECTORY, METRICS_FILE, list_numbered_files
from bellmax.checkpoints.settings_edits import describe_settings
from bellmax.errors import DamagedFileError
from bellmax.file_io import flush_to_disk

_MAX_PENDING_WRITES = 8


class Manifest(NamedTuple):
    """The segments that constitute one checkpoint's replay buffer. The field names are stored keys."""

    written: list[int]  # per env: the buffer's `write_counts`
    segments: list[dict[str, int]]  # oldest first. `age`: the minimum over envs of the slots written since


class Checkpoint(NamedTuple):
    file: Path
    manifest: Manifest
    has_missing_segments: bool = False  # the next checkpoint then writes the whole replay buffer

    def get_segment_files(self) -> list[Path]:
        """Return the replay segment files, oldest first."""
        return [_make_file_path(self.file.parents[1], "replay", entry["number"]) for entry in self.manifest.segments]


def read_segment(file: Path, errors: list[DamagedFileError] | None = None) -> transfer.Chunk | None:
    """Return the arrays of a replay segment. If it is damaged or missing, return None and append to `errors`."""
    try:
        if not file.is_file():
            raise DamagedFileError(f"{file} is missing.")
        return dict(model_file.read_file(file, "segment").arrays)
    except DamagedFileError as error:
        if errors is not None:
            errors.append(error)
        return None


def read_checkpoint(file: Path) -> tuple[Checkpoint, model_file.ModelFile]:
    """Return a checkpoint and the contents of its file. Its segments are not read."""
    saved = model_file.read_file(file)
    return Checkpoint(file, Manifest(**saved.description["run"]["replay"])), saved


def _parse_file_number(file: Path) -> int:
    return int(file.stem.rpartition("-")[2])


def _make_file_path(directory: Path, prefix: str, number: int) -> Path:
    return directory / CHECKPOINT_DIRECTORY / f"{prefix}-{int(number):08}{model_file.SUFFIX}"


class CheckpointWriter:
    """Keeps the last two checkpoints. Files are deleted only after a checkpoint that replaces them is on disk."""

    def __init__(self, directory: Path, latest: Checkpoint | None) -> None:
        self.latest = latest  # the last committed checkpoint of the same replay buffer
        self._manifest = self._get_reusable_manifest()  # also lists the segments submitted since `latest`
        self._directory = directory
        # Read once, so that the next resume detects an edit made during training.
        self._model_entries, self._checkpoint_entries = describe_settings(directory)
        self._file_number = max(map(_parse_file_number, list_numbered_files(directory)), default=0)
        self._executor = ThreadPoolExecutor(1)
        self._jobs: collections.deque[Future] = collections.deque()

    def _get_reusable_manifest(self) -> Manifest | None:
        return self.latest.manifest if self.latest and not self.latest.has_missing_segments else None

    def _allocate_file(self, prefix: str) -> Path:
        self._file_number += 1
        return _make_file_path(self._directory, prefix, self._file_number)

    def write_checkpoint(
        self, model: SerializedState, run_state: SerializedState, replay: tuple[ReplayBuffer, BufferState] | None
    ) -> None:
        """Copy the state and submit the checkpoint, then the run's model file. `wait_for_writes` waits for both."""
        self.wait_for_writes()
        manifest = self.write_segments(*replay) if replay else Manifest([], [])
        description = model.description | {"run": run_state.description | {"replay": manifest._asdict()}}
        description, arrays = description | self._checkpoint_entries, model.arrays | {"run": run_state.arrays}
        model = SerializedState(model.description | self._model_entries, model.arrays)
        checkpoint, segment_jobs = Checkpoint(self._allocate_file("checkpoint"), manifest), list(self._jobs)

        def commit_checkpoint() -> None:
            for job in segment_jobs:
                job.result()
            if (self._directory / METRICS_FILE).exists():
                flush_to_disk(self._directory / METRICS_FILE)
            model_file.write_file(checkpoint.file, description, arrays)
            retained = filter(None, (checkpoint, self.latest))
            used_files = {file for entry in retained for file in (entry.file, *entry.get_segment_files())}
            for file in set(list_numbered_files(self._directory)) - used_files:
                file.unlink()
            self.latest = checkpoint
            model_file.write_file(self._directory / model_file.MODEL_FILE, *model)

        self._submit_write(commit_checkpoint)

    def write_segments(self, buffer: ReplayBuffer, state: BufferState) -> Manifest:
        """Submit the slots written since the previous call as segments, and return the updated manifest."""
        write_counts = np.array(state.write_counts)
        previous = self._manifest or Manifest([0] * buffer.n_envs, [])
        counts = (write_counts - np.array(previous.written, np.uint32)).astype(np.int64)
        aged = [segment | {"age": segment["age"] + int(counts.min())} for segment in previous.segments]
        segments = [segment for segment in aged if segment["age"] < buffer.row_count]
        for chunk in transfer.copy_latest_chunks(buffer, state, counts):
            file = self._allocate_file("replay")
            self._submit_write(model_file.write_file, file, {"content": "segment"}, chunk)
            segments.append({"number": _parse_file_number(file), "age": 0})
        self._manifest = Manifest(write_counts.tolist(), segments)
        return self._manifest

    def _submit_write(self, job: Callable[..., None], *args: Any) -> None:
        """Submit `job(*args)`. Block while `_MAX_PENDING_WRITES` jobs are pending, to bound memory use."""
        if len(self._jobs) >= _MAX_PENDING_WRITES:
            wait([self._jobs[-_MAX_PENDING_WRITES]])
        self._jobs.append(self._executor.submit(job, *args))

    def raise_if_failed(self) -> None:
        """If all submitted writes have finished, raise the first of their errors. Does not block."""
        if self._jobs and self._jobs[-1].done():
            self.wait_for_writes()

    def wait_for_writes(self) -> None:
        """Wait for all submitted writes, and raise the first of their errors."""
        jobs, self._jobs = self._jobs, collections.deque()
        wait(jobs)
        for job in jobs:
            if error := job.exception():
                self._manifest = self._get_reusable_manifest()
                raise error

    def close(self) -> None:
        self._executor.shutdown()
