"""Regenerated files, such as figures. An embedded marker distinguishes them from user files of the same name."""

from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from bellmax.file_io import write_atomically

FILE_MARKER = "Written by Bellmax, which may replace it"
_MARK_SEARCH_BYTES = 256


def make_png_metadata() -> PngInfo:
    """Return PNG metadata that contains `FILE_MARKER`."""
    info = PngInfo()
    info.add_text("Comment", FILE_MARKER)
    return info


def is_generated_file(path: Path) -> bool:
    """Return whether `path` is a file with `FILE_MARKER` in its first `_MARK_SEARCH_BYTES` bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FILE_MARKER.encode() in file.read(_MARK_SEARCH_BYTES)


def is_user_file(path: Path) -> bool:
    return path.exists() and not is_generated_file(path)


def write_generated_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, unless `path` is a user file."""
    if not is_user_file(path):
        write_atomically(path, content)
