"""Verifies an exported ONNX model against its agent."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from gymnasium.vector.utils import batch_space

from bellmax.envs.actions import BoxCodec
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.errors import ExportError, format_missing_extra
from bellmax.networks.composite import get_by_path

try:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
except ModuleNotFoundError as error:
    raise ExportError(format_missing_extra("Export", "onnx")) from error

_BATCH_SIZE = 32
_MAX_INPUT = 1e9  # samples from a space bounded by the float maximum would overflow


def check_parity(
    model: Any,
    content: bytes,
    paths: Mapping[str, Any],
    takes_masks: bool,
    wrappers: TrainingWrappers,
    tolerance: float,
) -> None:
    """Raise ExportError unless the serialized model `content` matches `model` on random observations.

    `paths` maps input names to observation leaves. `tolerance` is relative to the largest Q-value or the action range.
    """
    space = batch_space(copy.deepcopy(model.observation_space), _BATCH_SIZE)
    space.seed(0)
    obs = space.sample()
    feed = {name: get_by_path(obs, path) for name, path in paths.items()}
    for leaf in feed.values():
        if leaf.dtype in (np.float32, np.float64):
            leaf.clip(-_MAX_INPUT, _MAX_INPUT, out=leaf)
    masks = {"action_masks": _sample_masks(model.action_codec.action_layout.sizes)} if takes_masks else {}
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        actions, *outputs = session.run(None, feed | masks)
    except (ort_errors.Fail, ort_errors.InvalidGraph, ort_errors.InvalidArgument, ort_errors.NotImplemented) as error:
        raise ExportError(f"onnxruntime cannot run this network, so no file was written: {error}") from error

    obs = wrappers.normalize_obs(obs)
    with jax.default_matmul_precision("float32"):  # the default precision on a GPU is lower
        expected_actions = model.predict(obs, **masks)[0]
        expected_values = model.q_values(obs, **masks) if outputs else np.zeros((_BATCH_SIZE, 1))
    values = outputs[0] if outputs else expected_values  # without Q-values, only the actions are compared
    max_value = np.abs(expected_values[np.isfinite(expected_values)]).max(initial=0)
    if isinstance(model.action_codec, BoxCodec):
        width = model.action_space.high.astype(float) - model.action_space.low
        is_match = np.abs(actions.astype(float) - expected_actions) <= tolerance * width + (actions.dtype.kind != "f")
    else:  # rounding can change the argmax of nearly equal values
        has_same_argmax = values.argmax(axis=-1) == expected_values.argmax(axis=-1)
        is_match = (actions == expected_actions)[has_same_argmax.reshape(_BATCH_SIZE, -1).all(axis=1)]
    if not (is_match.all() and np.allclose(values, expected_values, 0, tolerance * max_value, equal_nan=True)):
        raise ExportError("The exported model differs from predict or q_values, so no file was written.")


def _sample_masks(sizes: tuple[int, ...]) -> np.ndarray:
    """Return masks [batch, sum(sizes)] that allow a random half of the actions in each branch."""
    samples = [np.random.default_rng(0).random((_BATCH_SIZE, size)) for size in sizes]
    return np.concatenate([x >= np.median(x, axis=1, keepdims=True) for x in samples], axis=1)
