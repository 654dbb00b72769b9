"""The learner of every policy-gradient algorithm. REINFORCE, A2C and PPO differ only in its fields."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import schedules
from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import policy_gradient
from bellmax.learners.base import LearnerState, PolicyParams, UpdateOutput
from bellmax.learners.masking import MaskedLearner
from bellmax.learners.optimizer import Optimizer
from bellmax.learners.policy_heads import PolicyHead
from bellmax.networks.policy_value import NetworkOutputs, PolicyValueNetworks
from bellmax.normalization import Moments

_MIN_RETURN_SCALE = 1e-12
_MIN_RELATIVE_SCALE = 0.01  # of the mean return, so that equal returns do not amplify their rounding errors
_MAX_LOG_RATIO = 20.0  # prevents an overflow


class StepEstimates(NamedTuple):
    """The behavior policy's view of some transitions. Rewards and values are in the env's units."""

    reward: Array
    discount: Array
    value_tm1: Array
    value_t: Array
    log_prob: Array


class PolicyGradientLearner(MaskedLearner):
    """Trains a stochastic policy, and a state-value function as its baseline.

    A batch's `reward` is the critic's target, and its `extras` are the "advantage", and the "value" and "log_prob"
    under the weights that collected it. With `normalize_rewards`, these are standardized by `PolicyParams.returns`,
    the running moments of the returns.

    Attributes:
        optimizer: Applies gradients, with clipping and the learning rate schedule.
        networks: The policy and the value function.
        head: The policy's distribution.
        gae_lambda: The trace decay of the advantages.
        normalize_rewards: Whether the critic predicts standardized returns.
        normalize_advantage: Whether each minibatch's advantages are standardized.
        ent_coef: The weight of the entropy bonus.
        vf_coef: The weight of the critic's mean squared error.
        clip_range: The knots of PPO's schedule for the ratio's limit, or None for the plain policy gradient.
        clip_range_vf: The knots of the limit on the change of a value, or None.
        target_kl: The epochs stop when `approx_kl` exceeds 1.5 times this. None never stops them.
        sums_episodes: Whether the policy's loss is divided by the batch size, instead of the number of transitions.
            The latter depends on the episodes' lengths, so it would bias the gradient of whole episodes.
    """

    optimizer: Optimizer
    networks: PolicyValueNetworks
    head: PolicyHead
    gae_lambda: float
    normalize_rewards: bool
    normalize_advantage: bool
    ent_coef: float = 0.0
    vf_coef: float = 1.0
    clip_range: tuple[float, ...] | None = None
    clip_range_vf: tuple[float, ...] | None = None
    target_kl: float | None = None
    sums_episodes: bool = False

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        critic_names = ("value_loss", "explained_variance") if self.networks.critic else ()
        ratio_names = ("approx_kl", "clip_fraction") if self.clip_range else ()
        return "loss", "actor_loss", "entropy_loss", *critic_names, *ratio_names

    def init_state(self, key: Array) -> LearnerState:
        inputs = self.encoding.make_example_inputs()
        params = self.networks.init_params(key, inputs)
        params["actor"] |= self.head.init_params(len(params["actor"]["output"]["kernel"]))
        policy = self.init_policy(params)._replace(returns=Moments(jnp.float32(0), jnp.float32(0)))
        return LearnerState(policy, None, self.optimizer.init_state(self._select_trained(params)), jnp.int32(0))

    def _select_trained(self, params: Any) -> Any:
        """Return the parameters that `optimizer` updates."""
        return params

    def get_metrics(self, policy: PolicyParams, progress: Any) -> dict[str, float]:
        metrics = {"learning_rate": float(self.optimizer.get_learning_rate(progress))}
        if self.clip_range:
            metrics["clip_range"] = float(schedules.interpolate_knots(self.clip_range, progress))
        return self.head.get_metrics(policy.params["actor"]) | metrics

    def expand_return_range(self, state: LearnerState, low: Array, high: Array) -> LearnerState:
        return state  # `update_return_moments` sets the scale, between rollouts only

    def _get_value_units(self, returns: Moments) -> tuple[Any, Any]:
        """Return the offset and the scale from the critic's outputs to reward units."""
        if not self.normalize_rewards:
            return 0.0, 1.0
        if self.networks.critic is None:  # an offset would be a baseline
            return 0.0, jnp.hypot(*returns) + _MIN_RETURN_SCALE
        return returns.mean, returns.deviation + _MIN_RELATIVE_SCALE * jnp.abs(returns.mean) + _MIN_RETURN_SCALE

    def _apply_networks(self, policy: PolicyParams, obs: Array, mask: Array | None) -> tuple[Any, NetworkOutputs]:
        outputs = self.networks.compute_outputs(policy.params, self.encode_inputs(policy, obs))
        is_legal = self.find_legal_actions(policy, obs, mask)
        return self.head.get_distribution(policy.params["actor"], outputs, is_legal), outputs

    def predict_action(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> tuple[Array, ...]:
        return (self.head.get_mode(self._apply_networks(policy, obs, mask)[0]),)

    def sample_action(self, policy: PolicyParams, obs: Array, mask: Array | None, key: Array) -> Array:
        distribution, outputs = self._apply_networks(policy, obs, mask)
        return self.head.sample_action(policy.params["actor"], outputs, distribution, key)

    def compute_probabilities(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> Array:
        """Return the probabilities of discrete actions, of shape (batch, *action_layout.shape)."""
        return jax.nn.softmax(self._apply_networks(policy, obs, mask)[0])

    def compute_values(self, policy: PolicyParams, obs: Array) -> Array:
        """Return V(s) in reward units, of shape (batch,)."""
        offset, scale = self._get_value_units(policy.returns)
        return offset + scale * self.networks.compute_outputs(policy.params, self.encode_inputs(policy, obs)).value

    def estimate_steps(self, policy: PolicyParams, batch: Batch) -> StepEstimates:
        """Evaluate the stored transitions of `batch` under the `policy` that collected them."""
        assert batch.next_obs is not None
        distribution, outputs = self._apply_networks(policy, batch.obs, batch.mask)
        offset, scale = self._get_value_units(policy.returns)
        values = offset + scale * outputs.value, self.compute_values(policy, batch.next_obs)
        return StepEstimates(
            batch.reward, batch.discount, *values, self.head.compute_log_prob(distribution, batch.action)
        )

    def compute_advantages(self, steps: StepEstimates, is_same_episode: Array) -> Array:
        """Return the advantages in reward units. All arrays have the shape (n_envs, length)."""
        lambdas = jnp.where(is_same_episode, jnp.float32(self.gae_lambda), 0)
        return jax.vmap(policy_gradient.generalized_advantages)(*steps[:4], lambdas)

    def replace_return_moments(self, policy: PolicyParams, returns: Moments, is_first: Array) -> PolicyParams:
        """Return `policy` with new `returns`, and a critic that predicts as before (van Hasselt et al. 2016, PopArt).

        If `is_first`, the critic has not been trained, and its outputs keep their magnitude instead.
        """
        if not self.normalize_rewards:
            return policy
        (old_offset, old_scale), (offset, scale) = map(self._get_value_units, (policy.returns, returns))
        factor, shift = jnp.where(is_first, 1, old_scale / scale), jnp.where(is_first, 0, (old_offset - offset) / scale)
        return policy._replace(params=self.networks.transform_values(policy.params, factor, shift), returns=returns)

    def replace_observation_moments(self, policy: PolicyParams, moments: Any, is_settled: Array) -> PolicyParams:
        """Return `policy` with new `moments` and, if `is_settled`, first layers that compensate for the change.

        Otherwise each change would be a policy step that no advantage supports and no KL limit bounds.
        """
        old, new = map(self.encoding.get_vector_moments, (policy.moments, moments))
        if old is None or new is None or not self.networks.has_dense_inputs:
            return policy._replace(moments=moments)
        factor, shift = new.get_conversion(old)
        conversion = jnp.where(is_settled, factor, 1), jnp.where(is_settled, shift, 0)
        return policy._replace(params=self.networks.transform_inputs(policy.params, *conversion), moments=moments)

    def make_targets(
        self, policy: PolicyParams, steps: StepEstimates, advantages: Array
    ) -> tuple[Array, dict[str, Array]]:
        """Return the `reward` and the `extras` of a batch for `update_state`."""
        offset, scale = self._get_value_units(policy.returns)
        value, advantage = (steps.value_tm1 - offset) / scale, advantages / scale
        return value + advantage, {"advantage": advantage, "value": value, "log_prob": steps.log_prob}

    def update_policy(self, state: LearnerState, batch: Batch) -> tuple[LearnerState, dict[str, Array]]:
        """Take any step that needs the whole rollout, before the minibatches. Return the state and metrics."""
        return state, {}

    def _get_advantages(self, batch: Batch) -> Array:
        assert batch.extras is not None
        advantages = batch.extras["advantage"]
        return (
            policy_gradient.normalized_advantages(advantages, batch.weight) if self.normalize_advantage else advantages
        )

    def _compute_log_ratio(self, distribution: Any, batch: Batch) -> Array:
        assert batch.extras is not None
        log_ratio = self.head.compute_log_prob(distribution, batch.action) - batch.extras["log_prob"]
        return jnp.where(batch.weight > 0, jnp.minimum(log_ratio, _MAX_LOG_RATIO), 0)

    def _compute_value_loss(self, value: Array, batch: Batch, progress: Array) -> Array:
        if self.clip_range_vf:
            assert batch.extras is not None
            limit, old_value = schedules.interpolate_knots(self.clip_range_vf, progress), batch.extras["value"]
            value = old_value + jnp.clip(value - old_value, -limit, limit)
        return average_rows((batch.reward - value) ** 2, batch)

    def compute_losses(self, policy: PolicyParams, batch: Batch, progress: Array) -> dict[str, Array]:
        """Return the minibatch's metrics. The update minimizes "loss"."""
        (distribution, outputs), advantages = (
            self._apply_networks(policy, batch.obs, batch.mask),
            self._get_advantages(batch),
        )
        metrics = {"entropy_loss": -average_rows(self.head.compute_entropy(distribution, batch.action), batch)}
        if self.clip_range:
            log_ratio = self._compute_log_ratio(distribution, batch)
            limit = schedules.interpolate_knots(self.clip_range, progress)
            losses = jax.vmap(policy_gradient.clipped_surrogate_loss, (0, 0, None))(log_ratio, advantages, limit)
            metrics["approx_kl"] = average_rows(policy_gradient.approximate_kl(log_ratio), batch)
            metrics["clip_fraction"] = average_rows(jnp.abs(jnp.exp(log_ratio) - 1) > limit, batch)
        else:
            log_prob = self.head.compute_log_prob(distribution, batch.action)
            losses = jax.vmap(policy_gradient.policy_gradient_loss)(log_prob, advantages)
        metrics["actor_loss"] = average_rows(losses, batch)
        loss = metrics["actor_loss"] + (self.ent_coef * metrics["entropy_loss"] if self.ent_coef else 0)
        loss *= jnp.mean(batch.weight) if self.sums_episodes else 1
        if self.networks.critic:
            metrics["value_loss"] = self._compute_value_loss(outputs.value, batch, progress)
            loss += self.vf_coef * metrics["value_loss"]
        return metrics | {"loss": loss}

    def compute_gradients(self, policy: PolicyParams, batch: Batch, progress: Array) -> tuple[Any, dict[str, Array]]:
        """Return the gradients for `apply_gradients`, and the metrics."""

        def compute_loss(trained: Any) -> tuple[Array, dict[str, Array]]:
            metrics = self.compute_losses(policy._replace(params=policy.params | trained), batch, progress)
            return metrics["loss"], metrics

        return jax.grad(compute_loss, has_aux=True)(self._select_trained(policy.params))

    def apply_gradients(self, state: LearnerState, grads: Any, progress: Array) -> LearnerState:
        params, updates = state.policy.params, state.updates + 1
        trained = self._select_trained(params)
        trained, optimizer = self.optimizer.apply_gradients(trained, state.optimizer, grads, updates, progress)
        return state._replace(
            policy=state.policy._replace(params=params | trained), optimizer=optimizer, updates=updates
        )

    def update_state(self, state: LearnerState, batch: Batch, key: Array, progress: Array) -> UpdateOutput:
        grads, metrics = self.compute_gradients(state.policy, batch, progress)
        state = self.apply_gradients(state, grads, progress)
        return self.update_mask_model(state, batch.obs, batch.mask, batch.weight > 0), batch.reward, metrics

    def exceeds_kl_limit(self, metrics: dict[str, Array]) -> Array | None:
        """Return whether the step with these `metrics` is discarded and ends the epochs, or None if none ever is."""
        return None if self.target_kl is None else metrics["approx_kl"] > 1.5 * self.target_kl


def average_rows(values: Array, batch: Batch) -> Array:
    """Return the mean of `values` over the rows of `batch` that are not padding."""
    return jnp.sum(jnp.where(batch.weight > 0, values, 0)) / jnp.maximum(jnp.sum(batch.weight), 1)
