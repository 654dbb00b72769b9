"""The `action` argument of a discrete agent's `q_values`."""

from typing import Any

import numpy as np

from bellmax.envs.actions import DiscreteCodec
from bellmax.errors import EnvError


def select_action_values(values: np.ndarray, action: Any, codec: DiscreteCodec) -> np.ndarray:
    """Return the entries of `values`, of shape (*batch, *action_layout.shape), for `action`. None selects all.

    `action` is in the env's action space: one for the whole batch, or one for each observation.
    """
    if action is None:
        return values
    batch_shape = values.shape[: values.ndim - len(codec.action_layout.shape)]
    action = np.asarray(action)
    if action.shape not in (codec.shape, batch_shape + codec.shape) or (action.dtype == bool and not codec.shape):
        expected, actual = f"integers of shape {batch_shape + codec.shape}", f"{action.dtype} of shape {action.shape}"
        raise EnvError(f"action must be {expected}, but is {actual}. Pass a mask as action_masks=.")
    indices = codec.from_env(np.broadcast_to(action, batch_shape + codec.shape))
    selected = np.take_along_axis(values, indices.reshape(*values.shape[:-1], 1), axis=-1)[..., 0]
    return selected.mean(axis=-1) if codec.action_layout.is_branched else selected
