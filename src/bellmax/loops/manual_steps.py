"""The pure functions behind `replay_buffer.add`, `replay_buffer.sample` and `train`, which step no env."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.buffers.replay_buffer import Batch, BufferState, ReplayBuffer
from bellmax.compilation import programs
from bellmax.learners.base import apply_if_due
from bellmax.loops.counters import StepRange
from bellmax.loops.train_step import TrainState, TrainStep
from bellmax.timestep import ABSENT, FIRST, TimeStep


def record_timesteps(step: TrainStep, state: TrainState, actions: Array, timesteps: TimeStep, count: Array) -> Any:
    """Store the first `count` of `timesteps`, each with the action that led to it. They count as no env steps."""

    def record_timestep(index: Array, old: TrainState) -> TrainState:
        old = old._replace(collector=old.collector._replace(action=actions[index]))
        return step.record_step(old, jax.tree.map(lambda field: field[index], timesteps))

    new = jax.lax.fori_loop(0, count, record_timestep, state)
    return new._replace(collector=new.collector._replace(action=state.collector.action), counters=state.counters)


def read_newest_observations(buffer: ReplayBuffer, state: BufferState) -> tuple[Array, Array | None]:
    """Return each env's newest stored observation, and its action mask."""
    return buffer.get_observations(state, state.newest_indices), buffer.get_masks(state, state.newest_indices)


def restart_episodes(step: TrainStep, state: TrainState, obs: Array, mask: Array | None, extremes: Any) -> TrainState:
    """Store the result of `read_newest_observations` again, as the start of the envs' next transitions."""
    buffer, collector = step.sampler.buffer, state.collector
    step_type = jnp.broadcast_to(jnp.array([[ABSENT], [FIRST]], jnp.int32), (2, buffer.n_envs))
    obs, mask = jax.tree.map(lambda field: jnp.stack([field, field]), (obs, mask))
    timestep = TimeStep(obs, jnp.zeros(step_type.shape, jnp.float32), step_type, mask)
    buffer_state = buffer.add_step(collector.buffer, collector.action, timestep, extras=collector.extras)
    sampler = step.sampler.on_step_added(collector.sampler, buffer_state, collector.buffer.newest_indices)
    return state._replace(collector=collector._replace(buffer=buffer_state, sampler=sampler, extremes=extremes))


def read_transitions(buffer: ReplayBuffer, state: BufferState, indices: Array) -> tuple[Batch, Array]:
    """Return the transitions at `indices`, and whether each ends in a terminal state."""
    weight = jnp.float32(1)
    undiscounted = dataclasses.replace(buffer, gamma=1.0).get_transitions(state, indices, weight)  # gamma may be 0
    return buffer.get_transitions(state, indices, weight)._replace(inner_obs=None), undiscounted.discount == 0


@functools.lru_cache(maxsize=32)
def compile_reader(function: Callable[..., Any], buffer: ReplayBuffer, platform: str) -> Any:
    """Compile `read_newest_observations` or `read_transitions` for `buffer`."""
    return programs.compile_program(functools.partial(function, buffer), platform, fast_compile=True)


def run_updates(step: TrainStep, state: TrainState, count: Array, annealing_range: StepRange) -> TrainState:
    """Take `count` gradient steps. A target network that follows env steps keeps its ratio to the gradient steps."""

    def run_update(_: Array, old: TrainState) -> TrainState:
        new = step.run_updates(old, jnp.int32(1))
        if not step.target_period:
            return new
        is_one_per_step = step.is_episodic or step.gradient_steps == -1
        updates_per_step = 1 if is_one_per_step else step.gradient_steps / step.update_period
        period = max(1, round(step.target_period * updates_per_step))
        return new._replace(learner=apply_if_due(period, step.learner.update_target, new.learner))

    start = state._replace(schedule=state.schedule._replace(annealing_range=annealing_range))
    return jax.lax.fori_loop(0, count, run_update, start)._replace(schedule=state.schedule)
