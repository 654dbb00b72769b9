"""The gradient step shared by all learners of discrete action values."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import td
from bellmax.learners.base import LearnerState, PolicyParams, TargetLearner, UpdateOutput
from bellmax.learners.masking import MaskedLearner
from bellmax.validation import check_shapes


class LossOutput(NamedTuple):
    """The result of `DiscreteLearner.compute_loss`.

    Attributes:
        losses: Shape (batch,). The update minimizes the mean of `batch.weight * losses`.
        errors: Shape (batch,). Their absolute values set the priorities of prioritized replay.
        metrics: A scalar for each of the learner's `metric_names` other than "loss".
    """

    losses: Array
    errors: Array
    metrics: Mapping[str, Array] = MappingProxyType({})


class DiscreteLearner(MaskedLearner, TargetLearner):
    """Trains a network with one value per discrete action. A subclass implements `compute_loss`.

    Values and rewards are both in the env's reward units.

    Attributes:
        network: A Flax module from the output of `encode_inputs` to values of shape (batch, actions).
    """

    estimates_values = True

    network: Any

    @abstractmethod
    def compute_loss(self, policy: PolicyParams, target_policy: PolicyParams, batch: Batch, key: Array) -> LossOutput:
        """Compute each transition's loss, which is differentiated with respect to `policy.params` only.

        Args:
            policy: The online network.
            target_policy: The target network, or the online network if `tau` is None.
            batch: The sampled transitions.
            key: A PRNG key.

        Returns:
            The losses and errors, each of shape (batch,), and any metrics.
        """

    def init_params(self, key: Array, inputs: Any) -> Any:
        """Return the network's initial weights, for the example batch `inputs`."""
        return self.network.init(key, inputs)["params"]

    def compute_q_values(
        self, policy: PolicyParams, obs: Array, mask: Array | None = None, key: Array | None = None
    ) -> Array:
        """Compute the action values.

        Args:
            policy: The weights to evaluate.
            obs: Stored observations, of shape (batch, *obs_shape).
            mask: The legal actions, of shape (batch, mask_size). With None, `find_legal_actions` infers them.
            key: A PRNG key for a stochastic network, passed during exploration. This implementation ignores it.

        Returns:
            Shape (batch, actions), or (batch, branches, actions) for a split action space, in reward units. Illegal
            actions have the value minus infinity.
        """
        values = self.network.apply({"params": policy.params}, self.encode_inputs(policy, obs))
        is_legal = self.find_legal_actions(policy, obs, mask)
        return td.legal_values(values.reshape(len(obs), *self.action_layout.shape), is_legal)

    def compute_state_values(self, policy: PolicyParams, obs: Array, mask: Array | None) -> Array:
        """Return max_a Q(s, a) over the legal actions, of shape (batch,), in reward units."""
        return jnp.max(self.compute_q_values(policy, obs, mask), axis=-1).reshape(len(obs), -1).mean(axis=1)

    def predict_action(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> tuple[Array, Array]:
        values = self.compute_q_values(policy, obs, mask)
        return values.argmax(axis=-1), values

    def estimate_values(self, policy: PolicyParams, obs: Array, mask: Array | None, action: Array) -> dict[str, Array]:
        values = self.compute_q_values(policy, obs, mask)
        state_values = values[len(action) :].max(axis=-1).reshape(len(action), -1).mean(axis=1)
        return {"q": self._gather_actions(values, action).ravel(), "bootstrap_value": state_values}

    def _gather_actions(self, outputs: Array, action: Array) -> Array:
        """Return the first `len(action)` rows of `outputs` at `action`, averaged over branches: (batch, outputs)."""
        shape, count = self.action_layout.shape, len(action)
        by_action = outputs[:count].reshape(-1, shape[-1], math.prod(outputs.shape[1 + len(shape) :]))
        return jax.vmap(td.action_value)(by_action, action.ravel()).reshape(count, -1, by_action.shape[2]).mean(axis=1)

    def init_state(self, key: Array) -> LearnerState:
        params = self.init_params(key, self.encoding.make_example_inputs())
        target_params = None if self.tau is None else params
        return LearnerState(self.init_policy(params), target_params, self.optimizer.init_state(params), jnp.int32(0))

    def update_state(self, state: LearnerState, batch: Batch, key: Array, progress: Array) -> UpdateOutput:
        policy = self.update_moments(state, batch.obs)
        target_policy = policy if self.tau is None else policy._replace(params=state.target_params)
        mask, next_mask = self._resolve_mask(batch.obs, batch.mask), self._resolve_mask(batch.next_obs, batch.next_mask)
        batch = batch._replace(mask=mask, next_mask=next_mask)

        def compute_mean_loss(params: Any) -> tuple[Array, tuple[Array, dict[str, Array]]]:
            losses, errors, metrics = self.compute_loss(policy._replace(params=params), target_policy, batch, key)
            check_shapes("compute_loss", batch.reward.shape, losses=losses, errors=errors)
            return jnp.mean(batch.weight * losses), (errors, dict(metrics))

        (loss, (errors, metrics)), grads = jax.value_and_grad(compute_mean_loss, has_aux=True)(policy.params)
        updates = state.updates + 1
        params, optimizer = self.optimizer.apply_gradients(policy.params, state.optimizer, grads, updates, progress)
        state = state._replace(policy=policy._replace(params=params), optimizer=optimizer, updates=updates)
        return self.update_mask_model(state, batch.obs, mask, batch.weight > 0), errors, {"loss": loss, **metrics}
