"""The pure training step that every compiled loop runs: `record_step`, `update_learner` and `select_action`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.action_layout import ActionLayout
from bellmax.actors.base import Actor
from bellmax.buffers.replay_buffer import BufferState
from bellmax.buffers.rollouts import RolloutSampler
from bellmax.buffers.samplers import Sampler
from bellmax.compilation import programs
from bellmax.frozen import FrozenDataclass
from bellmax.learners.base import Learner, LearnerState
from bellmax.learners.discrete import DiscreteLearner
from bellmax.loops.counters import STEP_RADIX, UPDATE_WRAP, ScheduleParams, StepCounters
from bellmax.normalization import ReturnTracker
from bellmax.prng import derive_key
from bellmax.timestep import ABSENT, FIRST, TRUNCATED, TimeStep
from bellmax.validation import check_shapes

_METRICS_WINDOW = 100


class CollectorState(NamedTuple):
    """The part of the state that depends on the envs, and is not in a saved model."""

    buffer: BufferState
    sampler: Any
    extremes: ReturnTracker
    action: Array  # the action that the envs take next
    extras: Array | None  # the actor's extras for that action, joined
    actor_state: Any
    metrics: dict[str, Array]  # running means
    metric_update_count: Array

    def add_metrics(self, metrics: dict[str, Array], window: int) -> "CollectorState":
        """Include `metrics` in the running means, which cover about the last `window` calls."""
        count = jnp.minimum(self.metric_update_count + 1, window)
        means = jax.tree.map(lambda mean, new: mean + (new - mean) / count, self.metrics, metrics)
        return self._replace(metrics=means, metric_update_count=count)


class TrainState(NamedTuple):
    learner: LearnerState
    collector: CollectorState
    counters: StepCounters
    schedule: ScheduleParams

    def compute_progress(self) -> Array:
        return self.schedule.run_range.compute_progress(self.counters)

    def wrap_updates(self) -> "TrainState":
        """Move part of the int32 update count to `counters.update_wraps`, if it is about to overflow."""
        wrap = (self.learner.updates >= 2 * UPDATE_WRAP).astype(jnp.int32)
        learner = self.learner._replace(updates=self.learner.updates - wrap * UPDATE_WRAP)
        return self._replace(
            learner=learner, counters=self.counters._replace(update_wraps=self.counters.update_wraps + wrap)
        )


@functools.lru_cache(maxsize=8)
def _compile_sampler_reset(sampler: Sampler) -> Any:
    return programs.compile_unoptimized(sampler.reset_state)


class TrainStep(FrozenDataclass):
    """One vector step of off-policy training: record it, update from the replay buffer if due, and act."""

    is_on_policy: ClassVar[bool] = False  # whether rollout workers must act with the learner's current weights

    learner: Learner
    actor: Actor
    sampler: Sampler
    action_layout: ActionLayout | None  # None for continuous actions
    update_period: int  # transitions between update phases, or episodes if `is_episodic`
    is_episodic: bool
    gradient_steps: int  # per update phase; -1 means one per transition since the last phase
    target_period: int | None  # transitions between target updates, or None if `update_state` performs them
    exploration_repeat: int  # vector steps that share one exploration key
    clip_rewards: bool
    acts_before_update: bool  # select the action first, so that the envs can step during the update

    def count_missing_steps(self, collector: CollectorState, step_count: int) -> int:
        """Return how many transitions beyond the next `step_count` are needed for all of them to be trained on."""
        return 0

    def replace_buffer(self, **changes: Any) -> "TrainStep":
        buffer = dataclasses.replace(self.sampler.buffer, **changes)
        return dataclasses.replace(self, sampler=dataclasses.replace(self.sampler, buffer=buffer))

    def encode_action(self, collector: CollectorState) -> Array:
        """Return the pending actions as the int32 vector that leaves the compiled loop."""
        return jax.lax.bitcast_convert_type(collector.action, jnp.int32).ravel()

    def is_valid_timestep(self, timestep: TimeStep) -> Array:
        """Return whether every observation, reward and mask in `timestep` is valid."""
        is_valid = self.learner.encoding.is_valid(timestep.obs) & jnp.isfinite(timestep.reward)
        if timestep.mask is not None and self.action_layout:
            is_valid &= self.action_layout.has_legal_action(timestep.mask)
        return jnp.all(is_valid | (timestep.step_type == ABSENT))

    def init_collector(self) -> CollectorState:
        buffer = self.sampler.buffer
        return CollectorState(
            buffer=buffer.init_state(),
            sampler=self.sampler.init_state(),
            extremes=ReturnTracker.make_initial(buffer.n_envs),
            action=buffer.make_zero_actions(buffer.n_envs),
            extras=buffer.make_zero_extras(buffer.n_envs),
            actor_state=self.actor.init_state(buffer.n_envs),
            **self._init_metrics(),
        )

    def _init_metrics(self) -> dict[str, Any]:
        return {"metrics": dict.fromkeys(self.learner.metric_names, np.float32(0)), "metric_update_count": np.int32(0)}

    def reset_sampler(self, collector: CollectorState) -> CollectorState:
        """Reset the priorities and the metrics, and keep the stored transitions."""
        sampler = _compile_sampler_reset(self.sampler)(collector.buffer._replace(obs=None))  # type: ignore[arg-type]
        return collector._replace(sampler=sampler, **self._init_metrics())

    def reduce_counters(self, counters: StepCounters) -> StepCounters:
        """Reduce the periodic counters modulo this step's periods, so that changed settings leave no backlog."""
        counter = "episodes_since_learning" if self.is_episodic else "steps_since_learning"
        counters = counters._replace(**{counter: getattr(counters, counter) % self.update_period})
        return counters._replace(steps_since_target=counters.steps_since_target % (self.target_period or 1))

    def find_return_bounds(self, buffer_state: BufferState) -> tuple[Array, Array]:
        """Return the lowest and highest discounted return in `buffer_state`, as `record_step` computes them."""
        buffer = self.sampler.buffer
        zeros = jnp.zeros(buffer.n_envs, jnp.float32)

        def scan_row(age: Array, carry: Any) -> Any:
            extremes, has_stepped, lowest, highest = carry
            indices = buffer.offset_indices(buffer_state.newest_indices, age)
            step_type = buffer_state.step_type[indices].astype(jnp.int32)
            # The oldest episode's start may be overwritten, so it must not count as a complete episode.
            step_types = jnp.stack([step_type, jnp.where((step_type == FIRST) & has_stepped, FIRST, ABSENT)])
            timestep = TimeStep(None, buffer_state.reward[indices][None], step_types)
            extremes, low, high = extremes.update_from_timestep(timestep, buffer.gamma)
            return extremes, has_stepped | (step_type > FIRST), jnp.minimum(lowest, low), jnp.maximum(highest, high)

        row_count = jnp.minimum(buffer_state.write_counts.max(), buffer.row_count).astype(jnp.int32)
        start = ReturnTracker(zeros, zeros, zeros + 1), zeros > 0, zeros[0], zeros[0]
        return jax.lax.fori_loop(1 - row_count, 1, scan_row, start)[2:]

    def process_timestep(
        self, state: TrainState, timestep: TimeStep, start_envs: Callable[[TrainState], TrainState] = lambda x: x
    ) -> TrainState:
        """Record `timestep`, update if due, and select the next action. `start_envs` starts an asynchronous step."""
        state = self.record_step(state, timestep)
        if self.acts_before_update:
            return self.update_learner(start_envs(self.select_action(state)))
        return self.select_action(self.update_learner(state))

    def store_timestep(self, collector: CollectorState, timestep: TimeStep) -> BufferState:
        encode = self.learner.encoding.encode_for_storage
        return self.sampler.buffer.add_step(collector.buffer, collector.action, timestep, encode, collector.extras)

    def record_step(self, state: TrainState, timestep: TimeStep) -> TrainState:
        """Store `timestep` with the pending action, and update the sampler, the return range and the counters."""
        buffer, collector, counters = self.sampler.buffer, state.collector, state.counters
        if self.clip_rewards:
            timestep = timestep._replace(reward=jnp.clip(timestep.reward, -1, 1))
        buffer_state = self.store_timestep(collector, timestep)
        sampler = self.sampler.on_step_added(collector.sampler, buffer_state, collector.buffer.newest_indices)
        extremes, low, high = collector.extremes.update_from_timestep(timestep, buffer.gamma)
        steps = jnp.sum(timestep.step_type[0] > FIRST, dtype=jnp.int32)
        episodes = jnp.sum(timestep.step_type[0] >= TRUNCATED, dtype=jnp.int32)
        carry = (counters.steps + steps >= STEP_RADIX).astype(jnp.int32)
        return state._replace(
            learner=self.learner.expand_return_range(state.learner, low, high),
            collector=collector._replace(buffer=buffer_state, sampler=sampler, extremes=extremes),
            counters=counters._replace(
                steps=counters.steps + steps - carry * STEP_RADIX,
                step_carries=counters.step_carries + carry,
                vector_steps=counters.vector_steps + 1,
                steps_since_learning=counters.steps_since_learning + steps,
                episodes_since_learning=counters.episodes_since_learning + episodes,
                steps_since_target=counters.steps_since_target + steps,
            ),
        )

    def update_learner(self, state: TrainState) -> TrainState:
        """Update the target network, then take gradient steps, each only if its period has elapsed."""
        learner, counters = state.learner, state.counters
        target_update_count, steps_since_target = jnp.divmod(counters.steps_since_target, self.target_period or 1)
        if self.target_period:
            # Loops of zero or one iterations replace conditionals, for which XLA may copy the state.
            learner = jax.lax.fori_loop(0, target_update_count, lambda _, old: self.learner.update_target(old), learner)

        elapsed = counters.episodes_since_learning if self.is_episodic else counters.steps_since_learning
        is_due = elapsed >= self.update_period
        consumed_steps = counters.steps_since_learning if self.is_episodic else self.update_period
        update_count = consumed_steps if self.gradient_steps == -1 else self.gradient_steps
        due_count = jnp.where(is_due & counters.has_more_steps(state.schedule.learning_starts), update_count, 0)
        counters = counters._replace(
            steps_since_learning=counters.steps_since_learning - jnp.where(is_due, consumed_steps, 0),
            episodes_since_learning=jnp.where(is_due, 0, counters.episodes_since_learning),
            steps_since_target=steps_since_target,
        )
        return self.run_updates(state._replace(learner=learner, counters=counters).wrap_updates(), due_count)

    def run_updates(self, state: TrainState, count: Array) -> TrainState:
        """Take `count` gradient steps, which may be 0."""
        return jax.lax.fori_loop(0, count, lambda _, old: self._run_gradient_step(old), state)

    def _run_gradient_step(self, state: TrainState) -> TrainState:
        collector = state.collector
        sample_key, update_key = jax.random.split(derive_key(state.schedule.learning_seed, state.learner.updates))
        progress = state.compute_progress()
        indices, weights = self.sampler.sample_indices(collector.sampler, collector.buffer, sample_key, progress)
        check_shapes("sample_indices", (indices.size,), indices=indices, weights=weights)
        batch = self.sampler.get_batch(collector.sampler, collector.buffer, indices, weights)
        annealing_progress = state.schedule.annealing_range.compute_progress(state.counters)
        learner, errors, metrics = self.learner.update_state(state.learner, batch, update_key, annealing_progress)
        collector = collector._replace(sampler=self.sampler.update_priorities(collector.sampler, indices, errors))
        return state._replace(learner=learner, collector=collector.add_metrics(metrics, _METRICS_WINDOW))

    def select_action(self, state: TrainState) -> TrainState:
        """Select the envs' next action, from their newest observations."""
        buffer, collector, counters = self.sampler.buffer, state.collector, state.counters
        indices = collector.buffer.newest_indices
        action, actor_state, extras = self.actor.select_action(
            state.learner.policy,
            self.actor.reset_state(collector.actor_state, collector.buffer.step_type[indices] == FIRST),
            buffer.get_observations(collector.buffer, indices),
            buffer.get_masks(collector.buffer, indices),
            derive_key(state.schedule.acting_seed, counters.vector_steps // self.exploration_repeat),
            state.compute_progress(),
            ~counters.has_more_steps(state.schedule.warmup_steps - 1),
        )
        collector = collector._replace(action=action, actor_state=actor_state, extras=buffer.join_extras(extras))
        return state._replace(collector=collector)


class OnPolicyStep(TrainStep):
    """Updates on minibatches of the latest rollout, whose returns are computed once before the first."""

    learner: DiscreteLearner
    sampler: RolloutSampler

    def run_updates(self, state: TrainState, count: Array) -> TrainState:
        state = jax.lax.fori_loop(0, jnp.minimum(count, 1), lambda _, old: self._build_rollout(old), state)
        return super().run_updates(state, count)

    def _build_rollout(self, state: TrainState) -> TrainState:
        compute_values = functools.partial(self.learner.compute_state_values, state.learner.policy)
        key, _ = jax.random.split(derive_key(state.schedule.learning_seed, state.learner.updates))
        rollout = self.sampler.build_rollout(state.collector.buffer, key, compute_values)
        return state._replace(collector=state.collector._replace(sampler=rollout))
