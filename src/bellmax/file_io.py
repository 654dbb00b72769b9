"""Path expansion and atomic file writes."""

import csv
import errno
import io
import itertools
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

TEMPORARY_FILE_PATTERN = ".bellmax-*.tmp"  # a killed process can leave these
_STORAGE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS

PathLike = str | os.PathLike[str]
PathOrFile = PathLike | IO[bytes]


def expand_path(path: PathLike) -> Path:
    """Expand a leading `~` or `~user` as a shell does: `~name` stays a file name if there is no such user."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111, as Path.expanduser raises for an unknown user
    # Path drops the "./" of "./~root", which a second expansion would then read as a home directory.
    return expanded.absolute() if str(expanded).startswith("~") else expanded


def to_absolute_path(path: PathLike) -> Path:
    """Expand `path` and make it absolute, so that it is unaffected by a later change of working directory."""
    return expand_path(path).absolute()


@contextmanager
def annotate_write_errors(path: Path, temporary_file: Path | None = None) -> Iterator[None]:
    """Make an OSError name `path` if it names `temporary_file`, or is a storage error that names no file."""
    try:
        yield
    except OSError as error:
        is_unnamed = error.filename is None and error.errno in _STORAGE_ERRNOS
        if is_unnamed or (temporary_file and str(error.filename) == str(temporary_file)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def flush_to_disk(path: Path) -> None:
    with annotate_write_errors(path), path.open("r+b") as file:
        os.fsync(file.fileno())


def _copy_permissions(source: os.stat_result, file: Path) -> None:
    """Set the group and mode of `source` on `file`. If the group cannot be set, clear the group permission bits."""
    mode = stat.S_IMODE(source.st_mode) & 0o777
    current = file.stat()
    if current.st_gid != source.st_gid:
        try:
            os.chown(file, -1, source.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    if stat.S_IMODE(current.st_mode) != mode:
        file.chmod(mode)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` on exit. A crash or a full disk leaves `path` intact.

    The new file has the permissions of the old one. A symbolic link is replaced, using its target's permissions:
    writing through it would let an untrusted run directory overwrite any file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", uuid.uuid4().hex))
    old_status = path.stat() if path.is_file() else None
    with annotate_write_errors(path, temporary_file):
        temporary_file.touch(0o600 if old_status else 0o666, exist_ok=False)
        try:
            status = old_status or temporary_file.stat()  # a writer may recreate the file with another mode
            yield temporary_file
            flush_to_disk(temporary_file)
            _copy_permissions(status, temporary_file)
            temporary_file.replace(path)
        finally:
            temporary_file.unlink(missing_ok=True)


def move_damaged_file(path: Path) -> Path:
    """Rename `path` to NAME.damaged, or to NAME.damaged-N if that exists, and return the new path."""
    suffixes = itertools.chain([".damaged"], (f".damaged-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(path.name + suffix) for suffix in suffixes)
    return path.replace(next(candidate for candidate in candidates if not candidate.exists()))


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_file:
        temporary_file.write_bytes(content)


def append_bytes(path: Path, content: bytes) -> None:
    with annotate_write_errors(path), path.open("ab") as file:
        file.write(content)


def format_csv(rows: Iterable[Iterable[object]], line_ending: str = "\n") -> str:
    csv.writer(text := io.StringIO(), lineterminator=line_ending).writerows(rows)
    return text.getvalue()
