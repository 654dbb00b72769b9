"""DDPG, TD3 and SAC, as configurations of one critic loss and one actor loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import continuous, distributions
from bellmax.learners.base import LearnerState, PolicyParams, TargetLearner, UpdateOutput, apply_if_due
from bellmax.learners.optimizer import Optimizer
from bellmax.learners.value_heads import TDTarget, ValueHead
from bellmax.networks.actor_critic import ActorCriticNetworks
from bellmax.normalization import ReturnRange

_LOG_STD_RANGE = -20, 2
_INITIAL_TEMPERATURE = 0.005  # in the units of the critics' outputs
_ENTROPY_HORIZON = 100


class EntropyConfig(NamedTuple):
    """SAC's entropy regularization."""

    temperature: float | None  # alpha, in reward units. None scales it with the range of returns
    target: float | None  # the target entropy, in nats. None disables the tuning of alpha


class CriticPass(NamedTuple):
    """The results of the forward pass that the critics' loss differentiates."""

    outputs: Array  # for the batch's actions, shape (batch, critics * outputs_per_action)
    features: Array  # of the batch's observations
    target: TDTarget
    statistics: Any = None  # new values for the critics' parameters that gradients do not train


class ActorCriticLearner(TargetLearner):
    """The learner of DDPG (Lillicrap et al. 2016), TD3 (Fujimoto et al. 2018) and SAC (Haarnoja et al. 2018).

    Override `compute_target` for another TD target. Actions have the shape (batch, action_size) and lie in [-1, 1].
    `PolicyParams.params` has the keys "actor" and "critics", and the inherited `optimizer` trains the critics.

    Attributes:
        value_head: The critics' loss and value scale.
        networks: The actor and critic networks.
        actor_optimizer: The actor's optimizer.
        action_size: The number of action dimensions.
        policy_delay: Critic updates per actor update.
        target_period: Critic updates per target network update.
        target_noise: The standard deviation and the clipping bound of TD3's target action noise. (0, 0) disables it.
        entropy: SAC's entropy regularization, or None for a deterministic actor.
    """

    metric_names = "loss", "q_mean"
    estimates_values = True

    value_head: ValueHead
    networks: ActorCriticNetworks
    actor_optimizer: Optimizer
    action_size: int
    policy_delay: int
    target_period: int
    target_noise: tuple[float, float]
    entropy: EntropyConfig | None

    def init_state(self, key: Array) -> LearnerState:
        params = self.networks.init_params(key, self.encoding.make_example_inputs(), self.action_size)
        if self.entropy:
            params["actor"]["log_temperature"] = jnp.float32(0)
        targets = None if self.tau is None else {"critics": params["critics"]} if self.entropy else params
        optimizers = {"actor": self.actor_optimizer, "critics": self.optimizer}
        optimizer = {group: optimizers[group].init_state(weights) for group, weights in params.items()}
        policy = self.init_policy(params)
        if self.entropy and self.entropy.temperature:  # the entropy bonus has a value before any reward is observed
            entropy_value = jnp.float32(_ENTROPY_HORIZON * self.entropy.temperature)
            policy = policy._replace(returns=ReturnRange(-entropy_value, entropy_value))
        return LearnerState(policy, targets, optimizer, jnp.int32(0))

    def get_metrics(self, policy: PolicyParams, progress: Any) -> dict[str, float]:
        if self.entropy is None:
            return super().get_metrics(policy, progress)
        ent_coef = self._compute_temperature(policy) * self._get_value_scale(policy)
        return {"ent_coef": float(ent_coef)} | super().get_metrics(policy, progress)

    def _get_value_scale(self, policy: PolicyParams) -> Array:
        return self.value_head.get_value_scale(policy.returns)

    def _compute_temperature(self, policy: PolicyParams) -> Array:
        """Return the entropy coefficient alpha, in the units of the critics' outputs."""
        if self.entropy is None:
            return jnp.float32(0)
        alpha = self.entropy.temperature
        initial = _INITIAL_TEMPERATURE if alpha is None else alpha / self._get_value_scale(policy)
        return initial * jnp.exp(policy.params["actor"]["log_temperature"])

    def _compute_features(self, policy: PolicyParams, obs: Array) -> Array:
        return self.networks.compute_features(policy.params["critics"], self.encode_inputs(policy, obs))

    def _sample_actions(self, actor: Any, features: Array, key: Array | None) -> tuple[Array, Array]:
        """Return actions and their log-densities. They are stochastic only with `entropy` and a `key`."""
        outputs = self.networks.apply_actor(actor, features)
        mean = outputs[:, : self.action_size]
        if self.entropy is None or key is None:
            return jnp.tanh(mean), jnp.zeros(len(mean), jnp.float32)
        if self.networks.sde:
            log_std = jax.vmap(distributions.sde_log_std, (0, None))(*self.networks.compute_sde_inputs(actor, features))
        else:
            log_std = jnp.clip(outputs[:, self.action_size :], *_LOG_STD_RANGE)
        return jax.vmap(continuous.squashed_gaussian)(mean, log_std, _sample_normal(key, mean.shape))

    def compute_greedy_action(self, policy: PolicyParams, obs: Array) -> Array:
        """Return the actor's deterministic actions, of shape (batch, action_size)."""
        return self._sample_actions(policy.params["actor"], self._compute_features(policy, obs), None)[0]

    def compute_q_values(self, policy: PolicyParams, obs: Array, action: Array | None = None) -> Array:
        """Return the minimum over the critics of Q(obs, action), of shape (batch,), in reward units.

        `action` defaults to the greedy action.
        """
        action = self.compute_greedy_action(policy, obs) if action is None else action
        outputs = self.networks.apply_critics(policy.params["critics"], self._compute_features(policy, obs), action)
        return jnp.min(self._get_estimates(outputs), axis=1) * self._get_value_scale(policy)

    def _get_estimates(self, outputs: Array) -> Array:
        """Convert the critics' `outputs` to estimates of Q, shape (batch, estimates). The lowest counts."""
        return outputs

    def _compute_next_value(self, outputs_t: Array, log_policy_t: Array, temperature: Array) -> Array:
        """Return `TDTarget.value_t`, in the units of the critics' `outputs_t`."""
        return jax.vmap(continuous.soft_value, (0, 0, None))(outputs_t, log_policy_t, temperature)

    def sample_action(self, policy: PolicyParams, obs: Array, key: Array) -> Array:
        """Return actions of shape (batch, action_size), sampled with `key` for SAC and deterministic otherwise."""
        return self._sample_actions(policy.params["actor"], self._compute_features(policy, obs), key)[0]

    def sample_sde_action(self, policy: PolicyParams, obs: Array, keys: Array) -> Array:
        """Return actions with state-dependent noise. Each of `keys`, of shape (batch,), defines a noise matrix."""
        actor, features = policy.params["actor"], self._compute_features(policy, obs)
        hidden, log_std = self.networks.compute_sde_inputs(actor, features)
        normal = jax.vmap(lambda key: jax.random.normal(key, log_std.shape, jnp.float32))(keys)
        noise = jax.vmap(distributions.sde_noise, (0, None, 0))(hidden, log_std, normal)
        return jnp.tanh(self.networks.apply_actor(actor, features) + noise)

    def predict_action(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> tuple[Array, Array]:
        action = self.compute_greedy_action(policy, obs)
        return action, self.compute_q_values(policy, obs, action)

    def estimate_values(self, policy: PolicyParams, obs: Array, mask: Array | None, action: Array) -> dict[str, Array]:
        actions = jnp.concatenate([action, self.compute_greedy_action(policy, obs[len(action) :])])
        q, bootstrap_value = jnp.split(self.compute_q_values(policy, obs, actions), 2)
        return {"q": q, "bootstrap_value": bootstrap_value}

    def compute_target(self, policy: PolicyParams, target_policy: PolicyParams, batch: Batch, key: Array) -> TDTarget:
        """Compute each transition's TD target. No gradient flows through it.

        Args:
            policy: The online networks.
            target_policy: The target networks. For SAC, its `params` have only "critics".
            batch: The sampled transitions.
            key: A PRNG key.

        Returns:
            The target, with fields of shape (batch,), in reward units.
        """
        targets = target_policy.params
        assert batch.next_obs is not None
        features_t = self.networks.compute_features(targets["critics"], self.encode_inputs(policy, batch.next_obs))
        if self.entropy:  # SAC has no target actor
            actor, actor_features_t = policy.params["actor"], self._compute_features(policy, batch.next_obs)
        else:
            actor, actor_features_t = targets["actor"], features_t
        action_t, log_policy_t = self._sample_next_actions(actor, actor_features_t, key)
        outputs_t = self.networks.apply_critics(targets["critics"], features_t, action_t)
        return self._make_target(policy, batch, outputs_t, log_policy_t, key)

    def _sample_next_actions(self, actor: Any, features_t: Array, key: Array) -> tuple[Array, Array]:
        actor_key, smoothing_key = jax.random.split(key)
        action_t, log_policy_t = self._sample_actions(actor, features_t, actor_key)
        if self.target_noise[0]:
            smooth_action = jax.vmap(
                lambda action, noise: continuous.smoothed_action(action, noise, *self.target_noise)
            )
            action_t = smooth_action(action_t, _sample_normal(smoothing_key, action_t.shape))
        return action_t, log_policy_t

    def _make_target(
        self, policy: PolicyParams, batch: Batch, outputs_t: Array, log_policy_t: Array, key: Array
    ) -> TDTarget:
        value_t, reward = (
            self._compute_next_value(outputs_t, log_policy_t, self._compute_temperature(policy)),
            batch.reward,
        )
        if self.entropy and batch.inner_obs is not None:
            reward += self._compute_inner_entropy_bonus(policy, batch, jax.random.fold_in(jax.random.split(key)[0], 1))
        return TDTarget(reward, batch.discount, self.value_head.denormalize_outputs(value_t, policy.returns))

    def _compute_inner_entropy_bonus(self, policy: PolicyParams, batch: Batch, key: Array) -> Array:
        """Return -alpha sum_i gamma^i ln pi(a|s_i) over the states inside each n-step window, in reward units."""
        assert batch.inner_obs is not None and batch.inner_discount is not None
        features = self._compute_features(policy, batch.inner_obs.reshape(-1, *batch.obs.shape[1:]))
        log_policy = self._sample_actions(policy.params["actor"], features, key)[1].reshape(batch.inner_discount.shape)
        temperature = self._compute_temperature(policy) * self._get_value_scale(policy)
        return -temperature * jnp.sum(batch.inner_discount * log_policy, axis=1)

    def _run_critics(self, critics: Any, state: LearnerState, batch: Batch, key: Array) -> CriticPass:
        """`critics` equals the critics' parameters in `state`, but only it receives a gradient."""
        policy = state.policy
        target = self.compute_target(policy, policy._replace(params=state.target_params), batch, key)
        features = self.networks.compute_features(critics, self.encode_inputs(policy, batch.obs))
        return CriticPass(self.networks.apply_critics(critics, features, batch.action), features, target)

    def update_state(self, state: LearnerState, batch: Batch, key: Array, progress: Array) -> UpdateOutput:
        state = state._replace(policy=self.update_moments(state, batch.obs))
        head, returns, (target_key, actor_key) = self.value_head, state.policy.returns, jax.random.split(key)
        levels = jax.tree.map(lambda rows: rows[0], head.get_quantile_levels())

        def compute_critic_losses(outputs: Array, target: TDTarget) -> tuple[Array, Array]:
            rows = outputs.reshape(self.networks.n_critics, -1)
            return jax.vmap(lambda row: head.compute_loss(row, levels, target, returns))(rows)

        def compute_loss(critics: Any) -> tuple[Array, tuple[Array, CriticPass]]:
            result = self._run_critics(critics, state, batch, target_key)
            target = head.normalize_target(head.validate_target(result.target, len(batch.obs)), returns)
            losses, errors = jax.vmap(compute_critic_losses)(result.outputs, target)
            return jnp.mean(batch.weight * jnp.sum(losses, axis=1)), (errors, result)

        compute_gradients = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, (errors, result)), grads = compute_gradients(state.policy.params["critics"])
        state = state._replace(updates=state.updates + 1)
        state = _apply_gradients(state, "critics", self.optimizer, grads, state.updates, progress, result.statistics)
        update_actor = functools.partial(self._update_actor, features=result.features, key=actor_key, progress=progress)
        state = apply_if_due(self.policy_delay, update_actor, state)
        state = apply_if_due(self.target_period, self.update_target, state)
        metrics = {"loss": loss, "q_mean": jnp.mean(head.compute_mean(result.outputs, returns))}
        return state, jnp.mean(jnp.abs(errors), axis=1), metrics

    def _update_actor(self, state: LearnerState, features: Array, key: Array, progress: Array) -> LearnerState:
        policy = state.policy

        def compute_loss(actor: Any) -> Array:
            action, log_policy = self._sample_actions(actor, features, key)
            q = self.networks.apply_critics(policy.params["critics"], features, action, None if self.entropy else 1)
            q = self._get_estimates(q)
            losses = -jax.vmap(continuous.soft_value, (0, 0, None))(q, log_policy, self._compute_temperature(policy))
            if self.entropy and self.entropy.target is not None:
                compute_losses = jax.vmap(continuous.temperature_loss, (None, 0, None))
                losses += compute_losses(actor["log_temperature"], log_policy, self.entropy.target)
            return jnp.mean(losses)

        grads, count = jax.grad(compute_loss)(policy.params["actor"]), state.updates // self.policy_delay
        return _apply_gradients(state, "actor", self.actor_optimizer, grads, count, progress)

    def expand_return_range(self, state: LearnerState, low: Array, high: Array) -> LearnerState:
        """Also rescale the critics, so that Q-values are preserved (PopArt; van Hasselt et al. 2016)."""
        expanded = super().expand_return_range(state, low, high)
        if not self.value_head.normalize:
            return expanded
        factor = self._get_value_scale(state.policy) / self._get_value_scale(expanded.policy)
        online, target = (
            params and params | {"critics": self.networks.scale_critics(params["critics"], factor)}
            for params in (state.policy.params, state.target_params)
        )
        return expanded._replace(policy=expanded.policy._replace(params=online), target_params=target)


def _sample_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample behind a barrier. XLA would fuse it into the critic's concatenation, which it cannot vectorize."""
    return jax.lax.optimization_barrier(jax.random.normal(key, shape, jnp.float32))


def _apply_gradients(
    state: LearnerState,
    group: str,
    optimizer: Optimizer,
    grads: Any,
    count: Array,
    progress: Array,
    statistics: Any = None,
) -> LearnerState:
    params = state.policy.params
    weights, moments = optimizer.apply_gradients(params[group], state.optimizer[group], grads, count, progress)
    policy = state.policy._replace(params=params | {group: _merge_trees(weights, statistics or {})})
    return state._replace(policy=policy, optimizer=state.optimizer | {group: moments})


def _merge_trees(tree: Any, overrides: Any) -> Any:
    """Return the nested dict `tree`, with the leaves of `overrides` in place of its own."""
    if not isinstance(overrides, dict):
        return overrides
    return tree | {name: _merge_trees(tree[name], value) for name, value in overrides.items()}
