"""TRPO's learner: one natural-gradient step of the policy per rollout, then minibatch steps of the critic."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import policy_gradient, trust_region
from bellmax.learners.base import LearnerState, PolicyParams
from bellmax.learners.policy_gradient import PolicyGradientLearner, average_rows


class TrustRegionLearner(PolicyGradientLearner):
    """Maximizes the surrogate objective subject to a mean KL divergence below `max_kl` (Schulman et al. 2015).

    The other fields are the settings of the same names.
    """

    max_kl: float = 0.01
    cg_max_steps: int = 15
    cg_damping: float = 0.1
    line_search_shrinking_factor: float = 0.8
    line_search_max_iter: int = 10
    sub_sampling_factor: int = 1

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return *super().metric_names, "approx_kl", "is_line_search_success"

    def _select_trained(self, params: Any) -> Any:
        return {"critic": params["critic"]}

    def compute_losses(self, policy: PolicyParams, batch: Batch, progress: Array) -> dict[str, Array]:
        loss = self._compute_value_loss(self._apply_networks(policy, batch.obs, batch.mask)[1].value, batch, progress)
        return {"loss": loss, "value_loss": loss}

    def update_policy(self, state: LearnerState, batch: Batch) -> tuple[LearnerState, dict[str, Array]]:
        batch = jax.tree.map(lambda column: column[:: self.sub_sampling_factor], batch)
        policy, advantages = state.policy, self._get_advantages(batch)
        weights, unravel = ravel_pytree(policy.params["actor"])

        def replace_actor(weights: Array) -> PolicyParams:
            return policy._replace(params=policy.params | {"actor": unravel(weights)})

        def get_distribution(weights: Array) -> Any:
            return self._apply_networks(replace_actor(weights), batch.obs, batch.mask)[0]

        def compute_loss(distribution: Any) -> Array:
            losses = jax.vmap(policy_gradient.surrogate_loss)(self._compute_log_ratio(distribution, batch), advantages)
            return average_rows(losses, batch)

        def compute_kl(distribution: Any) -> Array:
            return average_rows(self.head.compute_kl(old, distribution), batch)

        # The Fisher matrix is J^T H J, for the network's Jacobian J and the Hessian H of the KL in its outputs.
        old, multiply_jacobian = jax.linearize(get_distribution, weights)
        multiply_transpose = jax.linear_transpose(multiply_jacobian, weights)
        _, multiply_hessian = jax.linearize(jax.grad(compute_kl), old)

        def multiply_fisher(vector: Array) -> Array:
            return multiply_transpose(multiply_hessian(multiply_jacobian(vector)))[0] + self.cg_damping * vector

        old_loss, output_grads = jax.value_and_grad(compute_loss)(old)
        direction = trust_region.conjugate_gradient(
            multiply_fisher, -multiply_transpose(output_grads)[0], self.cg_max_steps
        )
        full_step = trust_region.trust_region_step(direction, multiply_fisher(direction), self.max_kl)

        def try_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            candidate = weights + self.line_search_shrinking_factor ** carry[0].astype(jnp.float32) * full_step
            distribution = get_distribution(candidate)
            loss, kl = compute_loss(distribution), compute_kl(distribution)
            return carry[0] + 1, (kl < self.max_kl) & (loss < old_loss), candidate, loss, kl

        start: Any = jnp.int32(0), jnp.bool_(False), weights, old_loss, jnp.float32(0)
        result = jax.lax.while_loop(lambda c: (c[0] < self.line_search_max_iter) & ~c[1], try_step, start)
        weights, loss, kl = (jnp.where(result[1], *pair) for pair in zip(result[2:], start[2:], strict=True))
        metrics = {"actor_loss": loss, "approx_kl": kl, "is_line_search_success": result[1].astype(jnp.float32)}
        metrics["entropy_loss"] = -average_rows(self.head.compute_entropy(old, batch.action), batch)
        return state._replace(policy=replace_actor(weights)), metrics
