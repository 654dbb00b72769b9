"""Predicts an env's action mask from the observation, for predictions that receive no mask.

The values of illegal actions are never trained, so a greedy policy needs a mask. The classifier has separate weights,
so a mask that is not a function of the observation cannot bias the values.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.action_layout import ActionLayout
from bellmax.learners.optimizer import Adam, GradientMoments
from bellmax.networks.q_network import QNetwork

UPDATE_PERIOD = 4  # value updates per classifier update
_OPTIMIZER = Adam(learning_rates=(2e-3,), epsilon=1e-8, max_grad_norm=None)
_MIN_RELATIVE_PROBABILITY = 0.25  # the threshold for a legal action, relative to the state's highest probability


@dataclass(frozen=True)
class MaskClassifier:
    network: QNetwork  # with one logit for each action
    action_layout: ActionLayout

    def init_state(self, key: Array, example_inputs: Any) -> tuple[Any, GradientMoments]:
        """Return the parameters and their optimizer state. The output layer is zero, so every action starts legal."""
        params = self.network.init_params(key, example_inputs)
        params["output"] = jax.tree.map(jnp.zeros_like, params["output"])
        return params, _OPTIMIZER.init_state(params)

    def predict_legal(self, params: Any, inputs: Any) -> Array:
        """Return booleans of shape (batch, *action_layout.shape), with at least one true in each branch."""
        probabilities = jax.nn.sigmoid(self._compute_logits(params, inputs))
        if (is_defined := self.action_layout.get_legal_mask(None)) is not None:
            probabilities = jnp.where(is_defined, probabilities, -1)
        return probabilities >= _MIN_RELATIVE_PROBABILITY * probabilities.max(axis=-1, keepdims=True)

    def update_params(
        self, params: Any, moments: GradientMoments, inputs: Any, mask: Array, is_valid: Array, count: Array
    ) -> tuple[Any, GradientMoments]:
        """Take step number `count` on the binary cross-entropy of the rows where `is_valid`."""
        is_legal: Any = self.action_layout.get_legal_mask(mask)

        def compute_loss(params: Any) -> Array:
            logits = self._compute_logits(params, inputs)
            losses = jax.nn.softplus(jnp.where(is_legal, -logits, logits))
            return jnp.mean(is_valid * losses.reshape(len(losses), -1).sum(axis=1))

        return _OPTIMIZER.apply_gradients(params, moments, jax.grad(compute_loss)(params), count, jnp.float32(0))

    def _compute_logits(self, params: Any, inputs: Any) -> Array:
        return self.network.compute_outputs(params, inputs).reshape(-1, *self.action_layout.shape)
