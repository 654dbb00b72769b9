"""Text output formats for a `Logger`, and `configure`, which creates a logger for `set_logger`."""

import csv
import io
import json
import os
import sys
import tempfile
from typing import Any, TextIO

from bellmax.common.csv_cells import escape_cell
from bellmax.file_io import PathLike, append_bytes, to_absolute_path, write_atomically
from bellmax.loggers.logger import DEBUG as DEBUG
from bellmax.loggers.logger import DISABLED as DISABLED
from bellmax.loggers.logger import ERROR as ERROR
from bellmax.loggers.logger import INFO as INFO
from bellmax.loggers.logger import WARN as WARN
from bellmax.loggers.logger import ExcludedFormats, KVWriter, Logger, filter_values, is_number
from bellmax.loggers.logger import Figure as Figure
from bellmax.loggers.logger import HParam as HParam
from bellmax.loggers.logger import Image as Image
from bellmax.loggers.logger import Video as Video
from bellmax.loggers.tensorboard import TensorBoardOutputFormat
from bellmax.unsupported import make_module_getattr
from bellmax.validation import make_choice_validator

_FORMAT_NAMES = "stdout", "log", "csv", "json", "tensorboard"
_validate_format = make_choice_validator(*_FORMAT_NAMES)

__getattr__ = make_module_getattr(__name__)


def _select_scalars(values: dict[str, Any], excluded: ExcludedFormats, output: str) -> dict[str, Any]:
    """Return the entries of `values` that are numbers or strings and not excluded from `output`, as built-in types."""
    included = filter_values(values, excluded, output).items()
    scalars = {name: value for name, value in included if isinstance(value, str) or is_number(value)}
    return {name: value if isinstance(value, str | int) else float(value) for name, value in scalars.items()}


class HumanOutputFormat(KVWriter):
    """Writes each dump as a two-column text table, sorted by key.

    Args:
        filename_or_file: The path of a file to append to, or an open text stream.
    """

    def __init__(self, filename_or_file: PathLike | TextIO) -> None:
        self._target = filename_or_file

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        target = self._target
        values = _select_scalars(key_values, key_excluded, "log" if isinstance(target, str | os.PathLike) else "stdout")
        width = max(map(len, values), default=0)
        cells = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in sorted(values.items())}
        text = "".join(f"{name:{width}}  {cell}\n" for name, cell in cells.items()) + "\n"
        if isinstance(target, str | os.PathLike):
            append_bytes(to_absolute_path(target), text.encode())
        else:
            print(text, end="", file=target, flush=True)


class JSONOutputFormat(KVWriter):
    """Writes each dump as one line of JSON.

    Args:
        filename: The path of the file, which is truncated.
    """

    def __init__(self, filename: PathLike) -> None:
        self._file = to_absolute_path(filename)
        write_atomically(self._file, b"")

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        append_bytes(self._file, json.dumps(_select_scalars(key_values, key_excluded, "json")).encode() + b"\n")


class CSVOutputFormat(KVWriter):
    """Writes each dump as one CSV row. A new key adds a column, which rewrites the file.

    Args:
        filename: The path of the file, which is truncated.
    """

    def __init__(self, filename: PathLike) -> None:
        self._file = to_absolute_path(filename)
        self._columns: list[str] = []
        write_atomically(self._file, b"")

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        values = _select_scalars(key_values, key_excluded, "csv")
        row = {escape_cell(name): escape_cell(value) for name, value in values.items()}
        text = io.StringIO()
        new_columns = [name for name in row if name not in self._columns]
        self._columns += new_columns
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if new_columns:
            writer.writeheader()
            with self._file.open(newline="", encoding="utf-8") as old:
                writer.writerows([*csv.DictReader(old), row])
            write_atomically(self._file, text.getvalue().encode())
        elif row:
            writer.writerow(row)
            append_bytes(self._file, text.getvalue().encode())


def make_output_format(_format: str, log_dir: PathLike, log_suffix: str = "") -> KVWriter:
    """Create one output format for a `Logger`.

    Args:
        _format: "stdout", "log", "csv", "json" or "tensorboard".
        log_dir: The output directory, which is created.
        log_suffix: Appended to the stem of log.txt, progress.csv and progress.json.

    Raises:
        SettingError: If `_format` is unknown.
    """
    name, path = _validate_format("log format", _format), to_absolute_path(log_dir)
    path.mkdir(parents=True, exist_ok=True)
    if name in ("stdout", "log"):
        return HumanOutputFormat(sys.stdout if name == "stdout" else path / f"log{log_suffix}.txt")
    if name == "tensorboard":
        return TensorBoardOutputFormat(path)
    return (CSVOutputFormat if name == "csv" else JSONOutputFormat)(path / f"progress{log_suffix}.{name}")


def configure(folder: PathLike | None = None, format_strings: list[str] | None = None) -> Logger:
    """Create a logger for an agent's `set_logger`.

    Args:
        folder: The output directory, which is created. The default is a new temporary directory.
        format_strings: Any of "stdout", "log", "csv", "json" and "tensorboard". The default is the first three.

    Returns:
        A logger with one output per format.

    Raises:
        SettingError: If a format is unknown.
    """
    path = to_absolute_path(folder or tempfile.mkdtemp(prefix="bellmax-"))
    requested = _FORMAT_NAMES[:3] if format_strings is None else filter(None, format_strings)
    names = [_validate_format("log format", name) for name in requested]
    path.mkdir(parents=True, exist_ok=True)
    return Logger(str(path), [make_output_format(name, path) for name in names])
