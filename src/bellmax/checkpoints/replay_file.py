"""The file format of `save_replay_buffer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.buffers import transfer
from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.checkpoints import model_file
from bellmax.errors import ModelFileError
from bellmax.file_io import PathOrFile


def write_replay(path: PathOrFile, buffer: ReplayBuffer, state: BufferState) -> None:
    chunks = list(transfer.iterate_chunks(buffer, state))
    layout = transfer.describe_layout(buffer)
    metadata = {"content": "replay", "layout": layout, "rows": buffer.row_count, "chunks": len(chunks)}
    arrays = {"chunks": chunks, "newest": state.newest_indices, "written": state.write_counts}
    model_file.write_file(path, metadata, arrays)


def check_layout(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise a `ModelFileError` for the first entry of `expected` that differs in `saved`."""
    for name, value in expected.items():
        if saved.get(name) != value:
            mismatch = f"{name} is {saved.get(name)} in the file, but {value} in the model"
            raise ModelFileError(f"The saved replay buffer does not fit this model and env: {mismatch}.")


def read_replay(saved: model_file.ModelFile, buffer: ReplayBuffer, empty: BufferState) -> BufferState:
    """Return `empty` filled from `saved`. If `buffer` is too small, it receives the newest transitions."""
    metadata = saved.description
    check_layout(metadata["layout"], transfer.describe_layout(buffer))
    chunks = (saved.get_arrays(f"chunks/{index}") for index in range(metadata["chunks"]))
    counts = saved.arrays["written"].astype(np.int64)
    return transfer.load_resized(buffer, empty, chunks, metadata["rows"], saved.arrays["newest"], counts)
