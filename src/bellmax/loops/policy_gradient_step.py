"""The training step of the policy-gradient algorithms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.on_policy import OnPolicySampler
from bellmax.buffers.replay_buffer import Batch, BufferState
from bellmax.buffers.rollouts import Rollout
from bellmax.equations.policy_gradient import explained_variance
from bellmax.learners.base import LearnerState
from bellmax.learners.policy_gradient import PolicyGradientLearner
from bellmax.loops.train_step import CollectorState, TrainState, TrainStep
from bellmax.prng import derive_key

_WINDOW_TRANSITIONS = 1000
_MAX_EVALUATED_ELEMENTS = 2**20  # observation elements per forward pass, so that activations stay in the CPU cache
_MAX_EVALUATED_ROWS = 512


class PreparedRollout(NamedTuple):
    state: LearnerState  # with the new scale of returns
    get_batch: Callable[[Any], Batch]  # takes positions in the flat rollout
    returns: Array  # in reward units
    metrics: dict[str, Array]


class PolicyGradientStep(TrainStep):
    """Collects a rollout with fixed weights and statistics, then trains on it and discards it.

    The buffer holds no values or log-probabilities: computing them for the whole rollout at once is faster.
    """

    is_on_policy = True

    learner: PolicyGradientLearner
    sampler: OnPolicySampler

    def count_missing_steps(self, collector: CollectorState, step_count: int) -> int:
        return 0 if self.is_episodic else -(int(collector.sampler.count_transitions()) + step_count) % self.sampler.size

    def update_learner(self, state: TrainState) -> TrainState:
        is_due = self.sampler.is_due(state.collector.sampler, state.counters.episodes_since_learning)
        return jax.lax.fori_loop(0, is_due.astype(jnp.int32), lambda _, old: self._train_on_rollout(old), state)

    def _train_on_rollout(self, state: TrainState) -> TrainState:
        collector, counters, zero = state.collector, state.counters, jnp.int32(0)
        # The schedules are read at the rollout's start, or the last rollout would have a learning rate of 0.
        start = counters._replace(steps=counters.steps - collector.sampler.count_transitions())
        progress = state.schedule.annealing_range.compute_progress(start).clip(0)
        rollout, sampler_state = self.sampler.take_rollout(collector.sampler, collector.buffer)
        key = derive_key(state.schedule.learning_seed, state.learner.updates)
        learner, metrics = self.train_learner(state.learner, collector.buffer, rollout, key, progress)
        collector = collector._replace(sampler=sampler_state).add_metrics(metrics, self.statistics_window)
        counters = counters._replace(steps_since_learning=zero, episodes_since_learning=zero, steps_since_target=zero)
        return state._replace(learner=learner, collector=collector, counters=counters).wrap_updates()

    @property
    def statistics_window(self) -> int:
        """The number of rollouts that give stable statistics: the metrics' running means, and the first moments."""
        return 10 if self.is_episodic else -(-_WINDOW_TRANSITIONS // self.sampler.size)

    def replace_observation_moments(self, state: LearnerState, moments: Any) -> LearnerState:
        is_settled = state.updates > (self.statistics_window - 1) * self.sampler.batch_count
        return state._replace(policy=self.learner.replace_observation_moments(state.policy, moments, is_settled))

    def prepare_rollout(self, state: LearnerState, buffer_state: BufferState, rollout: Rollout) -> PreparedRollout:
        """Estimate the advantages of `rollout`, and include its returns in the critic's scale."""
        learner, buffer = self.learner, self.sampler.buffer
        slots, weights, is_first = rollout.slots.ravel(), rollout.weights.ravel(), state.updates == 0

        # The initial policy is nearly uniform on any input, so its statistics may change before its first update.
        moments = learner.encoding.update_moments(
            state.policy.moments, buffer.get_observations(buffer_state, slots), state.updates, weights
        )
        moments = jax.tree.map(lambda new, old: jnp.where(is_first, new, old), moments, state.policy.moments)
        policy = state.policy._replace(moments=moments)

        part_size = min(_MAX_EVALUATED_ROWS, -(-_MAX_EVALUATED_ELEMENTS // learner.encoding.size))
        steps = rollout.map_transitions(
            buffer, buffer_state, lambda part: learner.estimate_steps(policy, part), part_size
        )
        advantages = learner.compute_advantages(steps, rollout.is_same_episode).ravel()
        steps = jax.tree.map(jnp.ravel, steps)
        returns = steps.value_tm1 + advantages
        state = self.update_return_moments(state._replace(policy=policy), returns, weights)
        targets = learner.make_targets(state.policy, steps, advantages)

        def get_batch(positions: Any) -> Batch:
            batch = buffer.get_transitions(buffer_state, slots[positions], jnp.float32(1))
            reward, extras = jax.tree.map(lambda column: column[positions], targets)
            return batch._replace(reward=reward, weight=weights[positions], next_obs=None, extras=extras)

        fit = {"explained_variance": explained_variance(targets[1]["value"], targets[0], weights)}
        return PreparedRollout(state, get_batch, returns, fit if learner.networks.critic else {})

    def update_return_moments(self, state: LearnerState, returns: Array, weights: Array) -> LearnerState:
        rollout_count = -(-state.updates // self.sampler.batch_count)
        moments = state.policy.returns.update_from_batch(returns, rollout_count, weights)
        return state._replace(policy=self.learner.replace_return_moments(state.policy, moments, state.updates == 0))

    def train_learner(
        self, state: LearnerState, buffer_state: BufferState, rollout: Rollout, key: Array, progress: Array
    ) -> tuple[LearnerState, dict[str, Array]]:
        """Return the state after all the updates on `rollout`, and their mean metrics."""
        state, get_batch, _, metrics = self.prepare_rollout(state, buffer_state, rollout)
        state, policy_metrics = self.learner.update_policy(state, get_batch(slice(None)))
        state, minibatch_metrics = self._run_epochs(state, get_batch, key, progress)
        return state, metrics | policy_metrics | minibatch_metrics

    def _run_epochs(
        self, state: LearnerState, get_batch: Any, key: Array, progress: Array
    ) -> tuple[LearnerState, dict[str, Array]]:
        """Take a gradient step per minibatch. The observation moments change only afterwards, to keep ratios valid."""
        learner, sampler = self.learner, self.sampler

        def run_update(state: LearnerState, moments: Any, batch: Batch) -> tuple[LearnerState, Any, dict[str, Array]]:
            moments = learner.encoding.update_moments(moments, batch.obs, state.updates, batch.weight)
            state, _, metrics = learner.update_state(state, batch, key, progress)
            return state, moments, metrics

        def run_minibatch(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            index, _, state, moments, totals = carry
            positions = batches[index]
            batch = get_batch(jnp.minimum(positions, sampler.size - 1))
            updated, moments, metrics = run_update(
                state, moments, batch._replace(weight=batch.weight * (positions < sampler.size))
            )
            is_stopped = learner.exceeds_kl_limit(metrics)
            if is_stopped is not None:
                updated = jax.tree.map(lambda old, new: jnp.where(is_stopped, old, new), state, updated)
            can_continue = (index + 1 < sampler.batch_count) & (True if is_stopped is None else ~is_stopped)
            return index + 1, can_continue, updated, moments, jax.tree.map(jnp.add, totals, metrics)

        if sampler.batch_count == 1:
            state, moments, metrics = run_update(state, state.policy.moments, get_batch(slice(None)))
        else:
            batches = sampler.shuffle_batches(key)
            names = jax.eval_shape(learner.compute_losses, state.policy, get_batch(batches[0]), progress)
            start = jnp.int32(0), jnp.bool_(True), state, state.policy.moments, dict.fromkeys(names, jnp.float32(0))
            count, _, state, moments, totals = jax.lax.while_loop(lambda carry: carry[1], run_minibatch, start)
            metrics = {name: total / count for name, total in totals.items()}
        return self.replace_observation_moments(state, moments), metrics
