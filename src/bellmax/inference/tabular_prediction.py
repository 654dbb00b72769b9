"""Reads a tabular learner's values for observations from Python, or as traced arrays for the ONNX export."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.action_layout import ActionLayout
from bellmax.envs.masks import MASK_KEY, flatten_mask, validate_masks
from bellmax.envs.observations import pack_observation
from bellmax.envs.tabular_states import FeatureEncoder, StateIndexer
from bellmax.equations.td import legal_values
from bellmax.learners.tabular import TabularLearner


class TabularPredictor(NamedTuple):
    """A view of `learner` that reflects its later updates."""

    learner: TabularLearner
    state_encoder: StateIndexer | FeatureEncoder
    action_layout: ActionLayout
    has_obs_mask: bool  # whether the observation holds the action mask
    uses_float64: bool = True

    def compute_q_values(self, observation: Any, action_masks: Any) -> np.ndarray:
        """Return shape (*batch, actions), with minus infinity for illegal actions."""
        learner, encoder, layout, *_ = self
        rows = pack_observation(encoder.encoding, observation)
        batch_shape = rows.shape[: rows.ndim - len(encoder.encoding.shape)]
        states = encoder.to_states(rows if batch_shape else rows[None])
        values = np.array([learner.get_values(state) for state in states]).reshape(len(states), *layout.shape)
        if action_masks is None and self.has_obs_mask:
            action_masks = self._fill_empty_masks(flatten_mask(observation[MASK_KEY], layout, batch_shape))
        if action_masks is not None:
            is_legal: Any = layout.get_legal_mask(validate_masks(action_masks, layout, batch_shape))
            values[~is_legal.reshape(values.shape)] = -np.inf
        elif learner.mask_model:
            values[~learner.mask_model.predict_legal(np.reshape(states, (len(states), encoder.size)))] = -np.inf
        elif learner.legal_by_state:
            for row, state in zip(values, states, strict=True):
                legal_actions = learner.legal_by_state.get(state, learner.all_actions).actions
                row[[action for action in range(len(row)) if action not in legal_actions]] = -np.inf
        return values if batch_shape else values[0]

    def trace_policy(self, leaves: dict[Any, Array], mask: Array | None) -> tuple[Array, Array]:
        """Return the greedy action and all values as traced arrays, for an observation's leaves by their paths."""
        learner, encoder, layout, *_ = self
        arrays = learner.to_arrays(encoder.size)
        table = np.mean(arrays["values"], axis=0)
        if mask is None and self.has_obs_mask:
            parts = [leaf.reshape(1, -1) for path, leaf in leaves.items() if path[0] == MASK_KEY]
            mask = self._fill_empty_masks(jnp.concatenate(parts, axis=1) != 0)
        is_legal = layout.get_legal_mask(mask)
        if isinstance(encoder, StateIndexer):
            rows = table if mask is not None else np.where(arrays["legal"], table, -np.inf)
            values = jnp.asarray(rows)[encoder.compute_indices(encoder.encoding.join_leaves(leaves))]
        else:
            features = encoder.compute_features(leaves).astype(table.dtype)
            values = features @ table
            if mask is None and learner.mask_model:
                is_legal = learner.mask_model.predict_legal(features)
        values = legal_values(values, is_legal)
        return values.argmax(axis=-1), values

    def _fill_empty_masks(self, mask: Any) -> Any:
        """Return `mask` with every action legal in the rows that have no legal action, as in terminal states."""
        return mask | ~self.action_layout.has_legal_action(mask)[..., None]
