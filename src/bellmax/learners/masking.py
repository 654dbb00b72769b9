"""Action masking, for learners of action values and of policies."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from bellmax.action_layout import ActionLayout
from bellmax.learners.base import Learner, LearnerState, PolicyParams, apply_if_due
from bellmax.learners.mask_model import UPDATE_PERIOD
from bellmax.networks.composite import CompositeEncoding


class MaskedLearner(Learner):
    """A learner that restricts its actions to the legal ones.

    Attributes:
        action_layout: The shape of the per-action outputs, which has one branch per sub-action in a large space.
        mask_model: The `MaskClassifier` that predicts the action mask when a prediction receives none.
        mask_obs_key: The key of the action mask in a Dict observation, or None.
    """

    action_layout: ActionLayout
    mask_model: Any
    mask_obs_key: str | None

    def find_legal_actions(self, policy: PolicyParams, obs: Array, mask: Array | None) -> Array | None:
        """Return booleans that broadcast to the action values, or None if all actions are legal.

        The source is `mask`, else the mask inside `obs`, else the mask classifier.
        """
        mask = self._resolve_mask(obs, mask)
        if mask is None and policy.mask_params is not None:
            return self.mask_model.predict_legal(policy.mask_params, self.encode_inputs(policy, obs))
        return self.action_layout.get_legal_mask(mask)

    def _resolve_mask(self, obs: Array | None, mask: Array | None) -> Array | None:
        """Return `mask`, or else the mask inside `obs`, where a row with no legal action allows all actions."""
        if mask is not None or obs is None or self.mask_obs_key is None:
            return mask
        assert isinstance(self.encoding, CompositeEncoding)
        parts = self.encoding.get_leaves(obs, self.mask_obs_key)
        mask = jnp.concatenate([part.reshape(len(obs), -1) for part in parts], axis=1) != 0
        return mask | ~self.action_layout.has_legal_action(mask)[:, None]

    def init_mask_model(self, key: Array) -> tuple[Any, Any]:
        inputs = self.encoding.make_example_inputs()
        return (None, None) if self.mask_obs_key else self.mask_model.init_state(key, inputs)

    def update_mask_model(self, state: LearnerState, obs: Array, mask: Array | None, is_valid: Array) -> LearnerState:
        """Train the mask classifier on the rows where `is_valid`, once every `UPDATE_PERIOD` updates."""
        if mask is None or state.policy.mask_params is None:
            return state

        def update_classifier(old: LearnerState) -> LearnerState:
            data = self.encode_inputs(old.policy, obs), mask, is_valid, old.updates // UPDATE_PERIOD
            params, optimizer = self.mask_model.update_params(old.policy.mask_params, old.mask_optimizer, *data)
            return old.replace_mask_model(params, optimizer)

        return apply_if_due(UPDATE_PERIOD, update_classifier, state)
