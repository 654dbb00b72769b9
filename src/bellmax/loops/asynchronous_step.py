"""A3C's training step, whose update is split between a worker and the learner."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import BufferState
from bellmax.buffers.rollouts import Rollout
from bellmax.learners.base import LearnerState
from bellmax.loops.policy_gradient_step import PolicyGradientStep
from bellmax.loops.train_step import CollectorState, TrainState


class WorkerGradient(NamedTuple):
    """A worker's result from one rollout, under the weights that it had at the rollout's start."""

    grads: Any
    returns: Array  # in reward units, with a 0 in `weights` for each padded entry
    weights: Array
    metrics: dict[str, Array]


class AsynchronousStep(PolicyGradientStep):
    """Each worker runs `compute_gradient` on its copy of the weights, and the learner `apply_gradient` as they arrive.

    Without workers, it is the synchronous step.
    """

    def count_missing_steps(self, collector: CollectorState, step_count: int) -> int:
        return 0

    def compute_gradient(self, state: LearnerState, buffer_state: BufferState, step_counts: Array) -> WorkerGradient:
        """Return the gradient of each env's last `step_counts` transitions."""
        rollout, _ = self.sampler.take_rollout(
            self.sampler.init_state()._replace(unused_counts=step_counts), buffer_state
        )
        state, get_batch, returns, metrics = self.prepare_rollout(state, buffer_state, rollout)
        grads, losses = self.learner.compute_gradients(state.policy, get_batch(slice(None)), jnp.float32(0))
        return WorkerGradient(grads, returns, rollout.weights.ravel(), metrics | losses)

    def apply_gradient(self, state: TrainState, gradient: WorkerGradient) -> TrainState:
        """Take a step with the shared optimizer, and update the statistics from all workers' latest transitions."""
        learner, buffer, collector = self.learner, self.sampler.buffer, state.collector
        latest = Rollout.from_buffer(buffer, collector.buffer, self.sampler.length)
        batch = buffer.get_transitions(collector.buffer, latest.slots.ravel(), latest.weights.ravel())
        updated = self.update_return_moments(state.learner, gradient.returns, gradient.weights)
        moments = learner.encoding.update_moments(updated.policy.moments, batch.obs, updated.updates, batch.weight)
        progress = state.schedule.annealing_range.compute_progress(state.counters)
        updated = self.replace_observation_moments(learner.apply_gradients(updated, gradient.grads, progress), moments)
        updated = learner.update_mask_model(updated, batch.obs, batch.mask, batch.weight > 0)
        collector = collector._replace(sampler=self.sampler.init_state()).add_metrics(
            gradient.metrics, self.statistics_window
        )
        return state._replace(learner=updated, collector=collector).wrap_updates()
