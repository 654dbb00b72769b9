"""Model and replay buffer files: safetensors with versioned JSON in the header. See docs/saving.md."""

import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from bellmax.errors import DamagedFileError, ModelFileError
from bellmax.file_io import PathLike, PathOrFile, expand_path, replace_atomically, to_absolute_path
from bellmax.validation import make_setting_error

FORMAT_VERSION = 4
SUFFIX = ".safetensors"
MODEL_FILE = f"model{SUFFIX}"
_MAX_BYTES_TO_COPY = 2**27  # writing from a copy releases the GIL; a larger file is written directly
_FORMAT_3_NAMES = {
    "run/ring/written": "run/buffer/write_counts",
    "run/ring/newest": "run/buffer/newest_indices",
    "run/ring/extent": "run/buffer/end_index",
    "run/sampler/highest": "run/sampler/max_priority",
    "run/sampler/batches_used": "run/sampler/batch_index",
    "run/extremes/horizon_seen": "run/extremes/discount_mass",
    "run/noise": "run/actor_state",
    "run/diagnostics/loss": "run/metrics/loss",
    "run/diagnostics/q_mean": "run/metrics/q_mean",
    "run/diagnosed_updates": "run/metric_update_count",
}


class SerializedState(NamedTuple):
    """State to be written: a JSON-serializable description, and a pytree of arrays."""

    description: dict[str, Any]
    arrays: dict[str, Any]


class ModelFile(NamedTuple):
    """A file that has been read: its JSON description, and its arrays by slash-separated path."""

    description: dict[str, Any]
    arrays: Mapping[str, np.ndarray]

    def get_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays under `prefix`, with the prefix removed from their names."""
        names = (name for name in self.arrays if name.startswith(f"{prefix}/"))
        return {name.removeprefix(f"{prefix}/"): self.arrays[name] for name in names}

    def restore_tree(self, prefix: str, template: Any) -> Any:
        """Return the arrays under `prefix` in the structure of `template`, whose paths and shapes they must match."""
        saved, expected = self.get_arrays(prefix), get_named_leaves(template)
        for name in sorted(saved.keys() | expected.keys()):
            shapes = [leaves[name].shape if name in leaves else "absent" for leaves in (saved, expected)]
            if shapes[0] != shapes[1]:
                raise ModelFileError(
                    f"The saved arrays do not fit these settings: {name} is {shapes[0]} in the file "
                    f"and {shapes[1]} in the model."
                )
        return jax.tree.unflatten(jax.tree.structure(template), [saved[name] for name in expected])


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` by slash-separated path."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def write_file(path: PathOrFile, description: Mapping[str, Any], tree: Any) -> None:
    """Write the leaves of `tree`, with `description` and a checksum in the header. A path is written atomically."""
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in get_named_leaves(tree).items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **description})
    metadata = {"bellmax": text, "crc32": _compute_checksum(text, arrays, FORMAT_VERSION)}
    if not isinstance(path, str | os.PathLike):
        _check_file_object(path, "write").write(safetensors.numpy.save(arrays, metadata))
        return
    file = _normalize_path(path)
    with replace_atomically(file) as temporary_file:
        if sum(array.nbytes for array in arrays.values()) <= _MAX_BYTES_TO_COPY:
            temporary_file.write_bytes(safetensors.numpy.save(arrays, metadata))
            return
        try:
            safetensors.numpy.save_file(arrays, temporary_file, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {file}: {error}") from error


def read_description(path: PathLike) -> dict[str, Any]:
    """Return the JSON description without verifying the checksum, or {} if it is missing or unreadable."""
    try:
        return dict(json.loads(safetensors.safe_open(_normalize_path(path), "numpy").metadata()["bellmax"]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return {}


def _check_file_object(file: Any, method: str) -> IO[bytes]:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise make_setting_error("path", "a path, or a file object in binary mode", file)
    return file


def check_content_type(path: PathOrFile, content: str) -> None:
    """Raise if `path` holds another type than `content`, so that a replay buffer cannot overwrite a model."""
    if not isinstance(path, str | os.PathLike):
        return
    if (description := read_description(path)) and (found := description.get("content", "model")) != content:
        raise ModelFileError(f"{_normalize_path(path)} holds a {found}. Choose another path for the {content}.")


class _LazyArrays(Mapping[str, np.ndarray]):
    """The arrays of an open safetensors file, each read on access."""

    def __init__(self, source: Any) -> None:
        self._source, self._names = source, source.keys()

    def __getitem__(self, name: str) -> np.ndarray:
        return self._source.get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _open_arrays(file: Path | IO[bytes]) -> tuple[dict[str, str], Mapping[str, np.ndarray]]:
    """Return the metadata and the arrays of a safetensors file. A file object is read whole, from its start."""
    if isinstance(file, Path):
        source = safetensors.safe_open(file, "numpy")
        return source.metadata() or {}, _LazyArrays(source)
    if getattr(file, "seekable", bool)():
        file.seek(0)
    data = file.read()
    arrays, header_end = safetensors.numpy.load(data), 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:header_end]).get("__metadata__") or {}, arrays


def read_file(path: PathOrFile, content: str = "model") -> ModelFile:
    """Read and verify a file whose `content` is "model", "segment" or "replay". Replay arrays are read lazily."""
    file = _find_file(path, content) if isinstance(path, str | os.PathLike) else _check_file_object(path, "read")
    try:
        header, arrays = _open_arrays(file)
        text, arrays = header["bellmax"], arrays if content == "replay" else dict(arrays)
        description = json.loads(text)
        version = int(description["format_version"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{file} is not a Bellmax {content}, or is truncated or damaged ({error}).") from error
    if version > FORMAT_VERSION:
        raise ModelFileError(f"{file} has format version {version}; the maximum is {FORMAT_VERSION}. Upgrade Bellmax.")
    if header.get("crc32") != _compute_checksum(text, arrays, version):
        raise DamagedFileError(f"{file} is damaged: its contents do not match its checksum.")
    if (found := description.get("content", "model")) != content:
        raise ModelFileError(f"{file} holds a {found}, not a {content}.")
    return ModelFile(description, _migrate_arrays(arrays) if version < 4 and content == "model" else arrays)


def _migrate_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert the arrays of formats 1 to 3. Formats 1 and 2 have the observations' variance."""
    migrated = {_FORMAT_3_NAMES.get(name, name): array for name, array in arrays.items()}
    if (variance := migrated.pop("learner/policy/moments/variance", None)) is not None:
        migrated["learner/policy/moments/deviation"] = np.sqrt(variance)
    return migrated


def _compute_checksum(text: str, arrays: Mapping[str, np.ndarray], version: int) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        array = arrays[name]
        if version >= 3:
            checksum = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return f"{checksum:08x}"


def _normalize_path(path: PathLike) -> Path:
    """Return the absolute path with `SUFFIX`, which replaces the ".zip" or ".pkl" of Stable-Baselines3 scripts."""
    stem = to_absolute_path(path)
    return stem.parent / (stem.name.removesuffix(".zip").removesuffix(".pkl").removesuffix(SUFFIX) + SUFFIX)


def _find_file(path: PathLike, content: str) -> Path:
    """Return the file for `path`, which is a file name, with or without its suffix, or a run directory."""
    literal_path = expand_path(path)
    named_file, run_file = _normalize_path(path), literal_path / MODEL_FILE
    if named_file.is_file() and run_file.is_file():
        raise ModelFileError(f"{path} could mean {named_file} or {run_file}. Pass the full file name.")
    for candidate in (named_file, run_file, literal_path):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"No saved {content} at {path}: neither {named_file} nor {run_file} exists.")
