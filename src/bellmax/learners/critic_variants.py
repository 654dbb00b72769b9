"""The learners of TQC and CrossQ, which differ from SAC's only in their critics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import continuous
from bellmax.learners.actor_critic import ActorCriticLearner, CriticPass
from bellmax.learners.base import LearnerState


class TruncatedQuantileLearner(ActorCriticLearner):
    """TQC (Kuznetsov et al. 2020). Each critic outputs quantiles, and Q is the mean of them all."""

    def _get_estimates(self, outputs: Array) -> Array:
        return jnp.mean(outputs, axis=1, keepdims=True)

    def _compute_next_value(self, outputs_t: Array, log_policy_t: Array, temperature: Array) -> Array:
        drop_count = outputs_t.shape[1] - self.value_head.target_size
        kept = jax.vmap(lambda row: continuous.truncated_quantiles(row, drop_count))(outputs_t)
        return kept - temperature * log_policy_t[:, None]


class CrossQLearner(ActorCriticLearner):
    """CrossQ (Bhatt et al. 2024), which has no target network.

    The current and the next pairs form one batch, so that batch normalization uses the same statistics for both.
    """

    def _run_critics(self, critics: Any, state: LearnerState, batch: Batch, key: Array) -> CriticPass:
        assert batch.next_obs is not None
        policy, features_t = state.policy, self._compute_features(state.policy, batch.next_obs)
        action_t, log_policy_t = self._sample_next_actions(policy.params["actor"], features_t, key)
        features = self.networks.compute_features(critics, self.encode_inputs(policy, batch.obs))
        pairs = jnp.concatenate([features, features_t]), jnp.concatenate([batch.action, action_t])
        joint_outputs, statistics = self.networks.train_critics(critics, *pairs, state.updates)
        outputs, outputs_t = jnp.split(joint_outputs, 2)
        target = self._make_target(policy, batch, jax.lax.stop_gradient(outputs_t), log_policy_t, key)
        return CriticPass(outputs, features, target, statistics)
