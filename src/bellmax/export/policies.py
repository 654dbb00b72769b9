"""An agent's `predict` and `q_values` as one JAX function of one observation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.envs.spaces import list_leaves
from bellmax.envs.training_wrappers import TrainingWrappers


def make_policy_function(model: Any, wrappers: TrainingWrappers) -> Callable[..., tuple[Array, ...]]:
    """Return a function of the observation's leaves, in the order of `list_leaves`, followed by any action mask.

    It first applies the normalization of `wrappers`. Trace it with 64-bit types enabled, as envs have them.
    """
    leaves, predictor = list_leaves(model.observation_space), model.trainer.get_predictor()
    precision = jax.enable_x64(predictor.uses_float64 or jax.config.jax_enable_x64)

    def run_policy(*inputs: Array) -> tuple[Array, ...]:
        parts = {
            leaf.path: _normalize_leaf(wrappers, leaf.path, part)[None].astype(leaf.encoding.dtype)
            for leaf, part in zip(leaves, inputs, strict=False)
        }
        mask = inputs[-1][None] if len(inputs) > len(leaves) else None
        with precision:
            action, *values = predictor.trace_policy(parts, mask)
        return model.action_codec.to_env(action, jnp)[0], *(array[0] for array in values)

    return run_policy


def _normalize_leaf(wrappers: TrainingWrappers, path: tuple[Any, ...], part: Array) -> Array:
    """The JAX equivalent of `wrappers.normalize_obs`, for the leaf at `path`."""
    for normalizer in reversed(wrappers.normalizers):
        if normalizer.norm_obs and (moments := normalizer.obs_rms.get(path[0]) if path else normalizer.obs_rms):
            standardized = (part.astype(jnp.float64) - moments.mean) / np.sqrt(moments.var + normalizer.epsilon)
            part = jnp.minimum(jnp.maximum(standardized, -normalizer.clip_obs), normalizer.clip_obs)
    return part
