"""Reads and writes a run's metrics.csv."""

import math
import time
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.file_io import append_bytes, format_csv, move_damaged_file, write_atomically
from bellmax.training.metrics_parser import MissingHeaderError, parse_metrics

DIVERGED = "nan"  # the loss in the last row of a diverged run
_ENCODING_ERRORS = "surrogateescape"  # preserves the bytes of user columns in any encoding


def read_rows(path: Path) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows, as `parse_metrics` does. Both are empty if the file is empty or missing."""
    text = path.read_text("utf-8-sig", _ENCODING_ERRORS) if path.exists() else ""
    return parse_metrics(text.rstrip("\0"), str(path))  # a power failure can replace the last rows with NULs


def _parse_number(cell: str) -> float:
    try:
        return float(cell) if cell else math.nan
    except ValueError:
        return math.nan


def to_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> dict[str, np.ndarray]:
    """Return each column as a float array of shape (rows,). A blank or non-numeric cell becomes NaN."""
    return {name: np.array([_parse_number(row[index]) for row in rows]) for index, name in enumerate(header)}


def _format_rows(rows: Iterable[Sequence[Any]]) -> bytes:
    cells = ([f"{value:.6g}" if isinstance(value, float) else value for value in row] for row in rows)
    return format_csv(cells).encode("utf-8", _ENCODING_ERRORS)


class MetricsFile:
    """Appends rows to the metrics.csv at `path`, after deleting its divergence row and the rows beyond `step`.

    `seconds` is the elapsed training time. It defaults to that of the last row.
    """

    def __init__(self, path: Path, step: int, seconds: float | None = None) -> None:
        self._path = path
        try:
            header, rows = read_rows(path)
        except MissingHeaderError as error:
            warnings.warn(f"{error} It is kept as {move_damaged_file(path).name}.", stacklevel=1)
            header, rows = [], []
        retained_rows = [row for row in rows if int(row[0]) <= step and _get_cell(header, row, "loss") != DIVERGED]
        self._header = header if retained_rows else []
        if path.exists():
            write_atomically(path, _format_rows([header, *retained_rows] if retained_rows else []))
        self.last_step: float | None = int(retained_rows[-1][0]) if retained_rows else None
        if seconds is None:
            times = (_parse_number(_get_cell(header, row, "seconds")) for row in reversed(retained_rows))
            seconds = next(filter(math.isfinite, times), 0.0)
        self._start_time = time.perf_counter() - seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def _add_columns(self, names: Iterable[str]) -> None:
        """Rewrite the file with a blank column for each of `names` that it lacks, and with `seconds` last."""
        header, rows = read_rows(self._path)
        new_names = [name for name in names if name not in header]
        table = [header + new_names, *(row + [""] * len(new_names) for row in rows)]
        order = sorted(range(len(table[0])), key=lambda index: table[0][index] == "seconds")
        table = [[row[index] for index in order] for row in table]
        write_atomically(self._path, _format_rows(table))
        self._header = table[0]

    def append_row(self, metrics: dict[str, Any]) -> None:
        """Append `metrics` and the elapsed time, adding columns for new names."""
        row = metrics | {"seconds": self.seconds}
        if row.keys() - self._header:  # a new file, or one from a version with fewer metrics
            self._add_columns(row)
        append_bytes(self._path, _format_rows([[row.get(name) for name in self._header]]))
        self.last_step = row["steps"]


def _get_cell(header: list[str], row: list[str], name: str) -> str:
    return row[header.index(name)] if name in header else ""
