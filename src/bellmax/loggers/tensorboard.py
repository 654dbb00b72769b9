"""Writes TensorBoard event files. tensorboardX is imported on the first write."""

import functools
import io
import re
import secrets
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.file_io import PathLike, append_bytes, to_absolute_path
from bellmax.loggers.logger import ExcludedFormats, Figure, HParam, Image, KVWriter, Video, filter_values, is_number
from bellmax.validation import make_float_validator, make_setting_error

_PREFIX = "events.out.tfevents"
_LOG_ID_BYTES = 8


class TensorBoardOutputFormat(KVWriter):
    """Writes a TensorBoard event file.

    Each dump is appended synchronously, unlike with tensorboardX's writer thread, so a killed process loses no
    events and a full disk raises an `OSError`.

    Args:
        folder: The log directory. It is created if necessary.
    """

    def __init__(self, folder: PathLike) -> None:
        self.log_id = secrets.token_hex(_LOG_ID_BYTES)  # identifies this log directory when a run resumes
        self._file = to_absolute_path(folder) / f"{_PREFIX}.{time.time():.6f}.{self.log_id}"
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._append_event(file_version="brain.Event:2")

    def start_at_step(self, step: int) -> None:
        """Make TensorBoard discard the events at or after `step` in the directory's older files."""
        self._append_event(step=step, session_log={"status": "START"})

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        scalars = []
        for name, value in filter_values(key_values, key_excluded, "tensorboard").items():
            if is_number(value):
                scalars.append({"tag": name, "simple_value": float(value)})
            else:
                for summary in _iter_summaries(name, value):
                    self._append_event(step=int(step), summary=summary)
        if scalars:
            self._append_event(step=int(step), summary={"value": scalars})

    @functools.cached_property
    def writer(self) -> Any:
        """A tensorboardX `SummaryWriter` in the same directory, for other summary types."""
        from tensorboardX import SummaryWriter

        return SummaryWriter(str(self._file.parent), filename_suffix=f".{self.log_id}")

    def close(self) -> None:
        if "writer" in vars(self):
            self.writer.close()

    def _append_event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        append_bytes(self._file, b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


def _iter_summaries(name: str, value: Any) -> Iterator[Any]:
    from tensorboardX import summary, utils

    if isinstance(value, str):
        yield summary.text(name, value)
    elif isinstance(value, Image):
        yield summary.image(name, np.asarray(value.image), dataformats=value.dataformats)
    elif isinstance(value, Video):
        yield {"value": [{"tag": name, "image": _encode_video(name, value)}]}
    elif isinstance(value, Figure):
        yield summary.image(name, utils.figure_to_image(value.figure, value.close))
    elif isinstance(value, HParam):
        hyperparameters = {
            key: str(entry) if isinstance(entry, tuple) else entry for key, entry in value.hparam_dict.items()
        }
        yield from summary.hparams(hyperparameters, value.metric_dict)
    elif np.size(value) and hasattr(value, "__array__"):
        yield summary.histogram(name, np.asarray(value), bins=30)


def find_last_number(parent: Path, prefix: str) -> int:
    """Return the highest N for which `parent` has an entry `<prefix>_N`, or 0."""
    names = (entry.name.rpartition("_") for entry in parent.glob("*"))
    return max((int(number) for name, _, number in names if name == prefix and number.isdecimal()), default=0)


def _encode_video(name: str, video: Video) -> dict[str, Any]:
    """Return the fields of an image summary with an animated GIF. tensorboardX's encoder requires MoviePy."""
    from PIL.Image import fromarray

    pixels = np.asarray(video.frames)
    if pixels.ndim != 5 or pixels.shape[2] not in (1, 3) or not pixels.size:
        expected = "a Video with frames of shape (videos, frames, 1 or 3, height, width)"
        raise make_setting_error(name, expected, pixels.shape)
    pixels = pixels if pixels.dtype == np.uint8 else (255 * pixels.clip(0, 1)).astype(np.uint8)
    pixels = np.concatenate(pixels.transpose(0, 1, 3, 4, 2), axis=2)
    first, *others = (fromarray(frame if frame.shape[2] == 3 else frame[..., 0]) for frame in pixels)
    duration = 1000 / make_float_validator(0, exclude_low=True)("fps", video.fps)
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=others, duration=duration, loop=0)
    return {"height": first.height, "width": first.width, "colorspace": 3, "encoded_image_string": gif.getvalue()}


def make_numbered_directory(stem: Path, is_new: bool) -> Path:
    """Create and return `<stem>_N`. N is the highest existing number (0 if none), plus 1 if `is_new`."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    while True:
        last = find_last_number(stem.parent, stem.name)
        directory = stem.with_name(f"{stem.name}_{last + is_new}")
        try:
            directory.mkdir(exist_ok=not is_new)
            return directory
        except FileExistsError:  # if `is_new`, another process created it first
            if not is_new:
                raise


def find_log_directory(root: Path, log_id: str) -> Path | None:
    """Return the directory below `root` whose event file name ends in `log_id`, or None.

    Both arguments come from a run's files, which are untrusted. Only a full-length random token proves that the run
    created the directory: a short `log_id`, such as "0" or a host name, would match other programs' event files.
    """
    if not re.fullmatch(f"[0-9a-f]{{{2 * _LOG_ID_BYTES}}}", str(log_id)):
        return None
    files = (file for depth in (1, 2, 3) for file in root.glob("*/" * depth + f"{_PREFIX}.*"))
    return next((file.parent for file in files if file.suffix == f".{log_id}"), None)
