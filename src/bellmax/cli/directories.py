"""Default output directories, for commands that are run without --out."""

import contextlib
import itertools
import re
from pathlib import Path


def get_default_directory(name: str) -> Path:
    return Path("runs", re.sub(r"[^\w.-]+", "_", name).lstrip("."))


def resolve_run_directory(out: Path | None, name: str) -> Path:
    """Return `out`, or else create the next free runs/`name`-N. Creating it reserves it against other processes."""
    if out is not None:
        return out
    for number in itertools.count(1):
        directory = get_default_directory(f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory
