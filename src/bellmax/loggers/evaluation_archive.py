"""Reads and writes `evaluations.npz`, the log of an EvalCallback."""

import io
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bellmax.file_io import move_damaged_file, write_atomically

ARCHIVE_NAME = "evaluations.npz"


def read_evaluations(path: Path) -> tuple[list[int], list[list[float]], list[list[int]]]:
    """Return each evaluation's step, episode returns and episode lengths. A missing file has no evaluations."""
    if not path.exists():
        return [], [], []
    try:
        with path.open("rb") as file, np.load(file) as archive:
            steps, returns, lengths = (archive[name] for name in ("timesteps", "results", "ep_lengths"))
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        warnings.warn(f"Cannot read {path} ({error}). It is kept as {move_damaged_file(path).name}.", stacklevel=2)
        return [], [], []
    unpadded_returns = [row[counts > 0].tolist() for row, counts in zip(returns, lengths, strict=True)]
    return steps.tolist(), unpadded_returns, [counts[counts > 0].tolist() for counts in lengths]


def write_evaluations(
    path: Path, steps: Sequence[int], returns: Sequence[list[float]], lengths: Sequence[list[int]]
) -> None:
    """Write arrays of shape (evaluations, episodes). Short rows are padded with a NaN return and a length of 0."""
    width, content = max(map(len, returns)), io.BytesIO()
    padded_returns = [row + [np.nan] * (width - len(row)) for row in returns]
    padded_lengths = [row + [0] * (width - len(row)) for row in lengths]
    np.savez(content, timesteps=steps, results=padded_returns, ep_lengths=padded_lengths)
    write_atomically(path, content.getvalue())
