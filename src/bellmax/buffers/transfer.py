"""Copies replay buffer slots to and from NumPy in chunks, so that a transfer never doubles the buffer's memory."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax.buffers import host_frames
from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.compilation.programs import get_padded_size
from bellmax.timestep import FIRST

Chunk = dict[str, np.ndarray]  # the slot indices as "slots", and the buffer's columns at those indices
_CHUNK_BYTES = 2**25


def describe_layout(buffer: ReplayBuffer) -> dict[str, Any]:
    """Return, as JSON, the properties that two buffers must share to exchange slots."""
    return {
        "n_envs": buffer.n_envs,
        "observations": [list(buffer.obs_shape), buffer.obs_dtype],
        "frames in a stack": buffer.stack_size,
        "actions": [list(buffer.action_shape), buffer.action_dtype],
        "mask size": buffer.mask_size,
        **({"extras size": buffer.extras_size} if buffer.extras_shapes else {}),
    }


def get_chunk_size(buffer: ReplayBuffer) -> int:
    """Return the slots per chunk: the largest power of 2 that fits in `_CHUNK_BYTES`, and at least 1."""
    return 1 << max((_CHUNK_BYTES // buffer.slot_bytes).bit_length() - 1, 0)


def get_host_columns(buffer: ReplayBuffer, state: BufferState) -> dict[str, Any]:
    return state.get_columns() | ({"obs": host_frames.get_frames(state.obs)} if buffer.has_host_frames else {})


def _is_in_host_memory(column: Any) -> bool:
    return isinstance(column, np.ndarray) or column.device.platform == "cpu"


def _gather_rows(column: Any, indices: np.ndarray) -> np.ndarray:
    """Return `column[indices]` as a NumPy array. Only those rows are copied from a device."""
    if _is_in_host_memory(column):
        return np.asarray(column).take(indices, 0)
    return np.asarray(column[np.resize(indices, get_padded_size(len(indices)))])[: len(indices)]


def copy_latest_chunks(buffer: ReplayBuffer, state: BufferState, counts: np.ndarray) -> Iterator[Chunk]:
    """Yield copies of each env's last `counts` slots, oldest first."""
    newest, counts = np.asarray(state.newest_indices), np.minimum(counts, buffer.row_count)
    ages = np.arange(counts.max())[::-1, None]
    indices = ((newest - ages * buffer.n_envs) % buffer.size)[ages < counts].astype(np.int32)
    for start in range(0, len(indices), get_chunk_size(buffer)):
        part = indices[start : start + get_chunk_size(buffer)]
        columns = {name: _gather_rows(column, part) for name, column in get_host_columns(buffer, state).items()}
        yield {"slots": part} | columns


def iterate_chunks(buffer: ReplayBuffer, state: BufferState) -> Iterator[Chunk]:
    """Yield views of all written slots. The buffer must not change while they are in use."""
    for start in range(0, end_index := int(state.end_index), get_chunk_size(buffer)):
        stop = min(start + get_chunk_size(buffer), end_index)
        columns = {name: np.asarray(column)[start:stop] for name, column in get_host_columns(buffer, state).items()}
        yield {"slots": np.arange(start, stop, dtype=np.int32)} | columns


def load_chunks(buffer: ReplayBuffer, empty: BufferState, chunks: Iterable[Chunk]) -> BufferState:
    """Write `chunks` into `empty`, which is donated. Indices from `buffer.size` on are dropped."""
    columns = empty.get_columns()
    if buffer.has_host_frames:
        del columns["obs"]
    for chunk in chunks:
        if buffer.has_host_frames:
            host_frames.write_on_host(empty.obs, chunk["slots"], chunk["obs"])
            chunk = {name: column for name, column in chunk.items() if name != "obs"}
        count = len(chunk["slots"])
        size = max(get_padded_size(count), min(get_chunk_size(buffer), 4096))
        rows = {name: np.empty((size, *column.shape[1:]), column.dtype) for name, column in chunk.items()}
        for name, column in chunk.items():
            rows[name][:count] = column
        rows["slots"][count:] = buffer.size
        columns = jax.block_until_ready(_scatter_rows(columns, rows.pop("slots"), rows))
    return empty.replace_columns(columns)


@functools.partial(jax.jit, donate_argnums=0)
def _scatter_rows(columns: dict[str, Array], indices: Array, rows: dict[str, Array]) -> dict[str, Array]:
    return {name: column.at[indices].set(rows[name], mode="drop") for name, column in columns.items()}


def load_resized(
    buffer: ReplayBuffer, empty: BufferState, chunks: Iterable[Chunk], rows: int, newest: np.ndarray, counts: np.ndarray
) -> BufferState:
    """Load each env's last `counts` slots, up to the indices `newest`, from a buffer whose row count is `rows`."""
    n_envs, counts = buffer.n_envs, np.minimum(counts, min(rows, buffer.row_count))

    def relocate_chunk(chunk: Chunk) -> Chunk:
        env = chunk["slots"] % n_envs
        row = counts[env] - 1 - (newest[env] - chunk["slots"]) // n_envs % rows
        indices = np.where(row < 0, buffer.size, row * n_envs + env).astype(np.int32)
        # The transitions into the oldest observation have been dropped.
        return chunk | {"slots": indices, "kind": np.where(row < buffer.stack_size, np.int8(FIRST), chunk["kind"])}

    return _set_counts(buffer, load_chunks(buffer, empty, map(relocate_chunk, chunks)), counts)


def _set_counts(buffer: ReplayBuffer, state: Any, counts: np.ndarray) -> BufferState:
    """Set the write positions for envs whose first `counts` rows are in use."""
    newest_indices = (counts - 1) % buffer.row_count * buffer.n_envs + np.arange(buffer.n_envs)
    return state._replace(
        write_counts=counts.astype(np.uint32),
        newest_indices=newest_indices.astype(np.int32),
        end_index=np.int32(counts.max() * buffer.n_envs),
    )


def convert_buffer(source: ReplayBuffer, state: BufferState, buffer: ReplayBuffer, empty: BufferState) -> BufferState:
    """Copy the newest transitions of `source` into `empty`, a state of `buffer`, which is donated.

    The buffers may differ in env count, capacity and masks. `buffer.stack_size` is `source.stack_size` or 1.
    """
    counts = np.minimum(np.asarray(state.write_counts), source.row_count).astype(np.int64)
    # Each env's slots, oldest first, in one sequence. An env's first `stack_size` slots end no transition.
    ages = np.concatenate([np.arange(count)[::-1] for count in counts])
    ordered_indices = (np.repeat(state.newest_indices, counts) - ages * source.n_envs) % source.size
    is_start = ages >= np.repeat(counts, counts) - source.stack_size
    edges, overlap = np.cumsum([0, *counts]), 0
    if buffer.n_envs != source.n_envs:  # consecutive parts overlap, so that no transition is lost at a cut
        edges, overlap = np.linspace(0, len(ordered_indices), buffer.n_envs + 1).astype(np.int64), buffer.stack_size
    stops, columns = edges[1:], get_host_columns(source, state)
    starts = np.maximum(edges[:-1] - overlap, stops - buffer.row_count).clip(0)

    def generate_chunks() -> Iterator[Chunk]:
        for env, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            for first in range(start, stop, get_chunk_size(buffer)):
                positions = np.arange(first, min(first + get_chunk_size(buffer), stop))
                indices, rows = ordered_indices[positions], positions - start
                chunk = {name: _gather_rows(column, indices) for name, column in columns.items()}
                if buffer.stack_size < source.stack_size:
                    frames = (indices[:, None] + np.arange(1 - source.stack_size, 1) * source.n_envs) % source.size
                    chunk["obs"] = _gather_rows(columns["obs"], frames.ravel()).reshape(-1, *buffer.obs_shape)
                is_first = is_start[positions] | (rows < buffer.stack_size)
                chunk["kind"] = np.where(is_first, np.int8(FIRST), chunk["kind"])
                mask = chunk.pop("mask", np.ones((len(rows), buffer.mask_size), bool))
                chunk["slots"] = (rows * buffer.n_envs + env).astype(np.int32)
                yield chunk | ({"mask": mask} if buffer.mask_size else {})

    return _set_counts(buffer, load_chunks(buffer, empty, generate_chunks()), stops - starts)


def load_segments(buffer: ReplayBuffer, empty: BufferState, chunks: Iterable[Chunk | None]) -> tuple[BufferState, bool]:
    """Write a checkpoint's `chunks`, oldest first, into `empty`. None marks a missing chunk.

    Return the state, in which no transition spans a gap, and whether every chunk was present.
    """
    gap_counts = np.full(buffer.size, -1, np.int16)  # per slot: the missing chunks before its last write
    is_gap = np.zeros(buffer.size, bool)  # the slot may not follow its predecessor in time
    gap_count = 0

    def track_chunks() -> Iterator[Chunk]:
        nonlocal gap_count
        last_indices = np.arange(buffer.n_envs)
        for chunk in chunks:
            if chunk is None:
                gap_count += 1
                is_gap[(last_indices + buffer.n_envs) % buffer.size] = True  # the next slot may hold older data
            else:
                indices = chunk["slots"]
                gap_counts[indices], is_gap[indices] = gap_count, False
                last_indices[indices % buffer.n_envs] = indices
                yield chunk

    state: Any = load_chunks(buffer, empty, track_chunks())
    if not gap_count:
        return state, True
    is_gap |= gap_counts != np.roll(gap_counts, buffer.n_envs)
    lacks_frames = np.any([np.roll(is_gap, lag * buffer.n_envs) for lag in range(buffer.stack_size)], axis=0)
    return state._replace(step_type=np.where(lacks_frames, np.int8(FIRST), np.asarray(state.step_type))), False
