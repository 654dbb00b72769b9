"""Writes action masks into a `TimeStepArrays`."""

from typing import Any

import numpy as np

from bellmax.envs.actions import make_discrete_codec
from bellmax.envs.masks import DISABLE_MASKS_HINT, flatten_mask
from bellmax.envs.timestep_arrays import TimeStepArrays
from bellmax.timestep import TRUNCATED, TRUNCATED_NO_MASK


def record_mask(arrays: TimeStepArrays, row: int, index: int, mask: Any) -> None:
    """Validate `mask` and write it to `arrays.masks[row, index]`, which the first call allocates."""
    masks = arrays.masks if arrays.masks is not None else _allocate_masks(arrays, index)
    if mask is None:
        raise arrays.make_env_error(index, "no action mask", "An env with masks must return one per observation.")
    try:
        is_flat = type(mask) is np.ndarray and mask.shape == masks.shape[2:] and mask.dtype.kind in "biu"
        masks[row, index] = mask if is_flat else flatten_mask(mask, arrays.action_layout)
    except ValueError as error:
        raise arrays.make_env_error(index, f"an invalid action mask ({error})", DISABLE_MASKS_HINT) from error


def record_final_mask(arrays: TimeStepArrays, index: int, mask: Any, episode_length: int) -> None:
    """Record the mask of an episode's final observation. It may be None or empty, since no action follows."""
    assert arrays.masks is not None
    if mask is not None:
        record_mask(arrays, 0, index, mask)
    if mask is None or arrays.is_mask_empty(0, index):
        arrays.masks[0, index] = 1
        if arrays.step_type[0, index] == TRUNCATED and episode_length > 1:  # every episode keeps one transition
            arrays.step_type[0, index] = TRUNCATED_NO_MASK


def _allocate_masks(arrays: TimeStepArrays, index: int) -> np.ndarray:
    if index or arrays.has_been_reset:
        hint = f"Its reset must also return one. {DISABLE_MASKS_HINT}"
        raise arrays.make_env_error(index, "its first action mask", hint)
    arrays.action_layout = make_discrete_codec(arrays.action_space).action_layout
    arrays.step_data = np.pad(arrays.step_data, ((0, arrays.action_layout.mask_size), (0, 0), (0, 0)))
    arrays.reward, arrays.step_type = arrays.step_data[:2]
    arrays.masks = np.moveaxis(arrays.step_data[2:], 0, -1)
    return arrays.masks
