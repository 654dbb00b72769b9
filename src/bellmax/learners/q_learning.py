"""Deep Q-learning, with one target and one loss for every combination of extensions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import munchausen, td
from bellmax.learners.base import PolicyParams
from bellmax.learners.discrete import DiscreteLearner, LossOutput
from bellmax.learners.value_heads import CategoricalHead, QuantileHead, TDTarget, ValueHead
from bellmax.networks.q_network import QNetwork


class MunchausenConfig(NamedTuple):
    """Munchausen RL (Vieillard et al. 2020). `temperature` and the bonus's bound of -1 scale with `get_value_scale`."""

    alpha: float
    temperature: float


class QLearner(DiscreteLearner):
    """The learner of the DQN family (Mnih et al. 2015). Override `compute_target` for another TD target.

    If the action space is split into branches, an action's value is the mean over its branches, and each `actions`
    axis below becomes (branches, actions).

    Attributes:
        network: The Q-network, with `value_head.outputs_per_action` outputs per action.
        value_head: Defines what the outputs represent, and their loss.
        double: Whether the online network selects the next action (van Hasselt et al. 2016).
        munchausen: The parameters of the Munchausen target, or None.
    """

    metric_names = "loss", "q_mean"

    network: QNetwork
    value_head: ValueHead
    double: bool
    munchausen: MunchausenConfig | None

    @property
    def passes_per_sample(self) -> int:
        return self.value_head.outputs_per_action if self.network.implicit else 1

    def init_params(self, key: Array, inputs: Any) -> Any:
        return self.network.init_params(key, inputs)

    def compute_target(self, policy: PolicyParams, target_policy: PolicyParams, batch: Batch, key: Array) -> TDTarget:
        """Compute each transition's TD target. No gradient flows through it.

        Args:
            policy: The online network.
            target_policy: The target network, or the online network without `target_network`.
            batch: The sampled transitions.
            key: A PRNG key.

        Returns:
            The target, in reward units, with the shapes that `TDTarget` lists for `value_head`.
        """
        if batch.next_obs is None:
            return TDTarget(batch.reward, batch.discount, jnp.zeros((len(batch.reward), 1), jnp.float32))
        _, target_key, selector_key = jax.random.split(key, 3)
        inputs_t = self.encode_inputs(policy, batch.next_obs)
        outputs_t, _ = self._apply_network(target_policy.params, inputs_t, target_key)
        selector = self._apply_network(policy.params, inputs_t, selector_key)[0] if self.double else outputs_t
        selector_q_t = self._compute_masked_q(policy, selector, batch.next_mask)
        outputs_t = self.value_head.denormalize_outputs(outputs_t, policy.returns)
        if self.munchausen is None:
            greedy_t = self._map_branches(td.greedy_value)(outputs_t, selector_q_t)
            return TDTarget(batch.reward, batch.discount, self._merge_branches(greedy_t))

        outputs_tm1, _ = self._apply_network(target_policy.params, self.encode_inputs(policy, batch.obs), target_key)
        bonuses = self._compute_bonus(policy, self._compute_masked_q(policy, outputs_tm1, batch.mask))
        bonus = self._map_branches(td.action_value)(bonuses[..., None], batch.action)
        temperature = self.munchausen.temperature * self.value_head.get_value_scale(policy.returns)
        probabilities, entropy = self._map_branches(lambda q: munchausen.soft_policy(q, temperature))(selector_q_t)
        bonus, entropy = (term.reshape(len(term), -1).mean(axis=1) for term in (bonus, entropy))
        soft_t = self._merge_branches(self._map_branches(self.value_head.mix_outputs)(outputs_t, probabilities))
        return TDTarget(batch.reward + bonus + batch.discount * entropy, batch.discount, soft_t)

    def compute_loss(self, policy: PolicyParams, target_policy: PolicyParams, batch: Batch, key: Array) -> LossOutput:
        head, frozen_policy = self.value_head, policy._replace(params=jax.lax.stop_gradient(policy.params))
        target = head.validate_target(self.compute_target(frozen_policy, target_policy, batch, key), len(batch.obs))
        target, inputs_tm1 = head.normalize_target(target, policy.returns), self.encode_inputs(policy, batch.obs)
        all_outputs, levels = self._apply_network(policy.params, inputs_tm1, jax.random.split(key, 3)[0])
        outputs_tm1 = self._merge_branches(self._map_branches(td.action_value)(all_outputs, batch.action))
        losses, errors = jax.vmap(head.compute_loss, (0, 0, 0, None))(outputs_tm1, levels, target, policy.returns)
        return LossOutput(losses, errors, {"q_mean": jnp.mean(head.compute_mean(outputs_tm1, policy.returns))})

    def compute_q_values(
        self, policy: PolicyParams, obs: Array, mask: Array | None = None, key: Array | None = None
    ) -> Array:
        """Return shape (batch, actions), in reward units, with minus infinity for illegal actions.

        With a `key`, noisy layers sample noise per observation. The Munchausen bonus is subtracted, which preserves
        the order of the actions.
        """
        means = self.value_head.compute_mean(self._compute_outputs(policy, obs, key), policy.returns)
        values = td.legal_values(means, self.find_legal_actions(policy, obs, mask))
        return values if self.munchausen is None else values - self._compute_bonus(policy, values)

    def compute_probabilities(self, policy: PolicyParams, obs: Array) -> Array:
        """Return shape (batch, actions, atoms), for a categorical head."""
        return jax.nn.softmax(self._compute_outputs(policy, obs))

    def compute_quantiles(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> Array:
        """Return shape (batch, actions, quantiles), in reward units, for a quantile head."""
        quantiles = self._compute_outputs(policy, obs) * self.value_head.get_value_scale(policy.returns)
        values = td.legal_values(jnp.mean(quantiles, axis=-1), self.find_legal_actions(policy, obs, mask))
        return quantiles if self.munchausen is None else quantiles - self._compute_bonus(policy, values)[..., None]

    def estimate_values(self, policy: PolicyParams, obs: Array, mask: Array | None, action: Array) -> dict[str, Array]:
        estimates = super().estimate_values(policy, obs, mask, action)
        if isinstance(self.value_head, CategoricalHead):
            probabilities = self._gather_actions(self.compute_probabilities(policy, obs), action)
            atoms = jnp.broadcast_to(self.value_head.get_atoms(policy.returns), probabilities.shape)
            return estimates | {"returns": atoms, "probabilities": probabilities}
        if isinstance(self.value_head, QuantileHead):
            quantiles = self._gather_actions(self.compute_quantiles(policy, obs, mask), action)
            return estimates | {"returns": quantiles, "probabilities": jnp.full_like(quantiles, 1 / quantiles.shape[1])}
        return estimates

    def _compute_outputs(self, policy: PolicyParams, obs: Array, key: Array | None = None) -> Array:
        """Return the raw outputs for acting, of shape (batch, *action_layout.shape, outputs)."""
        inputs, levels = self.encode_inputs(policy, obs), self.value_head.get_quantile_levels()
        return self._split_branches(self.network.compute_outputs(policy.params, inputs, key, len(obs), levels))

    def _apply_network(self, params: Any, inputs: Any, key: Array) -> tuple[Array, Array | None]:
        """Return the raw outputs for an update, with one noise sample per batch, and their quantile levels."""
        levels = self.value_head.get_quantile_levels(jax.random.fold_in(key, 0), len(jax.tree.leaves(inputs)[0]))
        return self._split_branches(self.network.compute_outputs(params, inputs, key, 1, levels)), levels

    def _compute_masked_q(self, policy: PolicyParams, outputs: Array, mask: Array | None) -> Array:
        means = self.value_head.compute_mean(outputs, policy.returns)
        return td.legal_values(means, self.action_layout.get_legal_mask(mask))

    def _compute_bonus(self, policy: PolicyParams, q_values: Array) -> Array:
        assert self.munchausen is not None
        (alpha, temperature), scale = self.munchausen, self.value_head.get_value_scale(policy.returns)
        get_bonus = self._map_branches(lambda q: munchausen.log_policy_bonus(q, temperature * scale, -scale, alpha))
        return get_bonus(q_values)

    def _map_branches(self, equation: Callable[..., Any]) -> Callable[..., Any]:
        """Map a one-sample `equation` over the batch, and over the branches if there are any."""
        return jax.vmap(jax.vmap(equation) if self.action_layout.is_branched else equation)

    def _split_branches(self, outputs: Array) -> Array:
        return outputs.reshape(len(outputs), *self.action_layout.shape, -1)

    def _merge_branches(self, outputs: Array) -> Array:
        """Reduce shape (batch, branches, outputs) to (batch, outputs), as an equal mixture."""
        if not self.action_layout.is_branched:
            return outputs
        count = outputs.shape[1]
        return jax.vmap(self.value_head.mix_outputs, (0, None))(outputs, jnp.full(count, 1 / count, jnp.float32))
