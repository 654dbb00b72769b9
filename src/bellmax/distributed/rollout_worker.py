"""A rollout worker: a HostLoop in a Ray actor process that steps some of the envs and never updates."""

import dataclasses
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.buffers.samplers import UniformSampler
from bellmax.compilation import programs
from bellmax.distributed.chunk import TimeStepSequence, TrajectoryChunk, compute_chunk_length
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.episodes import Episode
from bellmax.learners.base import LearnerState, PolicyParams
from bellmax.loops.asynchronous_step import AsynchronousStep, WorkerGradient
from bellmax.loops.counters import ScheduleParams, StepCounters
from bellmax.loops.host_loop import HostLoop
from bellmax.loops.train_step import CollectorState, TrainState, TrainStep
from bellmax.timestep import FIRST, TRUNCATED_NO_MASK, TimeStep
from bellmax.validation import MAX_STEPS

_MAX_CHUNK_SECONDS = 0.25


class WorkerRequest(NamedTuple):
    """The learner's state, sent with each request for a chunk."""

    policy: PolicyParams
    step_count: int
    schedule: ScheduleParams
    update_count: Any = 0


class WorkerReply(NamedTuple):
    chunk: TrajectoryChunk
    episodes: list[dict[int, Episode]]  # for each vector step, the episodes that it ends, by env index
    successes: list[bool]
    gradient: WorkerGradient | None = None


class ActingStep(TrainStep):
    """A TrainStep without updates. Its buffer holds only the current observations."""

    def process_timestep(self, state: TrainState, timestep: TimeStep, start_envs: Any = None) -> TrainState:
        collector = state.collector._replace(buffer=self.store_timestep(state.collector, timestep))
        counters = state.counters._replace(vector_steps=state.counters.vector_steps + 1)
        return self.select_action(state._replace(collector=collector, counters=counters))

    def encode_action(self, collector: CollectorState) -> Array:
        """Append the actor's extras, which the worker sends to the learner with the actions."""
        parts = jax.tree.leaves((collector.action, collector.extras))
        return jnp.concatenate([jax.lax.bitcast_convert_type(part, jnp.int32).ravel() for part in parts])


class _RecordingLoop(HostLoop):
    """Records each vector step's arrays in `timesteps`, and the episodes that it ends, by env index, in `episodes`."""

    timesteps: list[tuple[np.ndarray, ...]]
    episodes: list[dict[int, Episode]]

    def start_episodes(self) -> None:
        super().start_episodes()
        self._record_timestep(np.zeros_like(self._action))

    def _decode_action(self, encoded: np.ndarray) -> np.ndarray:
        """Invert `ActingStep.encode_action`, without the extras."""
        return super()._decode_action(encoded[: len(encoded) - self._buffer.n_envs * self._buffer.extras_size])

    def _step_envs(self, encoded_action: np.ndarray) -> None:
        super()._step_envs(encoded_action)
        self._record_timestep(encoded_action.copy())

    def _record_timestep(self, encoded_action: np.ndarray) -> None:
        adapter, action = self.env_adapter, self._decode_action(encoded_action)
        extras = encoded_action[action.size :].view(np.float32).reshape(adapter.n_envs, self._buffer.extras_size)
        self.timesteps.append((adapter.obs.copy(), adapter.step_data.copy(), action, extras))
        self.episodes.append({index: adapter.last_episodes[index] for index in adapter.get_episode_ends()})


class RolloutWorker:
    def __init__(self, make_envs: Callable[[], EnvAdapter], train_step: TrainStep, rank: float | None) -> None:
        """`rank` is as in `Actor.scale_exploration`, or None for a single worker."""
        jax.config.update("jax_platforms", "cpu")  # only the learner's process may use a GPU
        self._env_adapter = make_envs()
        n_envs, capacity = self._env_adapter.n_envs, self._get_capacity(train_step)
        self._step = step = train_step.replace_buffer(capacity=capacity, has_host_frames=False, n_envs=n_envs)
        actor = step.actor if rank is None else step.actor.scale_exploration(rank)
        sampler = UniformSampler(step.sampler.buffer, 1)
        self._acting_step = dataclasses.replace(ActingStep(**vars(step)), actor=actor, sampler=sampler)
        self._loop: _RecordingLoop | None = None
        self._select_action = programs.compile_unoptimized(lambda state: step.select_action(state).collector.action)

    def _get_capacity(self, train_step: TrainStep) -> int:
        return 1

    def collect_chunk(self, request: WorkerRequest, seeds: list[int] | None, max_steps: int) -> WorkerReply:
        """Take up to `max_steps` transitions. With `seeds` (two for the actor, then one per env), reset first."""
        adapter = self._env_adapter
        if seeds:
            self._acting_seed = np.array(seeds[:2], np.uint32)
            adapter.reset(seeds[2:])
        loop = self._apply_request(request, seeds is None)
        loop.timesteps, loop.episodes, adapter.successes = [], [], deque()
        if seeds:
            loop.start_episodes()
        self._run_steps(loop, max_steps)
        timesteps = TimeStepSequence(*map(np.array, zip(*loop.timesteps, strict=True)))
        chunk = TrajectoryChunk.from_timesteps(timesteps, adapter.stack_size)
        return WorkerReply(chunk, loop.episodes, list(adapter.successes))

    def _run_steps(self, loop: _RecordingLoop, max_steps: int) -> None:
        last_step, deadline = self._env_adapter.step_count + max_steps, time.monotonic() + _MAX_CHUNK_SECONDS
        loop.run_steps(compute_chunk_length(self._env_adapter.obs), last_step, deadline)
        if not loop.timesteps:  # the deadline passed before the first step
            loop.run_steps(1, MAX_STEPS, np.inf)

    def _apply_request(self, request: WorkerRequest, has_started: bool) -> _RecordingLoop:
        device, previous = programs.make_cpu_device(1), self._loop and self._loop.state
        if previous:
            collector, vector_steps = previous.collector, previous.counters.vector_steps
        else:
            collector, vector_steps = programs.compile_unoptimized(self._acting_step.init_collector, device)(), 0
        counters = StepCounters.from_counts({"steps": request.step_count, "ticks": vector_steps})
        learner = LearnerState(jax.tree.map(np.array, request.policy), None, None, counters.vector_steps)
        state = TrainState(learner, collector, counters, request.schedule._replace(acting_seed=self._acting_seed))
        self._env_adapter.step_count = request.step_count
        if self._loop is None:
            self._loop = _RecordingLoop(self._acting_step, self._env_adapter, state, device)
        elif has_started and self._needs_new_action:
            self._loop.state = state._replace(collector=collector._replace(action=self._select_action(state)))
            self._loop.resume_episodes()
        else:
            self._loop.state = state
        return self._loop

    @property
    def _needs_new_action(self) -> bool:
        """Whether the pending action, which the previous request's weights selected, must be selected again."""
        return self._step.is_on_policy


class GradientWorker(RolloutWorker):
    """A3C's worker. Each chunk is one rollout, and comes with its gradient."""

    _step: AsynchronousStep
    _needs_new_action = False  # its gradients lag behind the learner anyway

    def _get_capacity(self, train_step: TrainStep) -> int:
        buffer = train_step.sampler.buffer
        return buffer.capacity // buffer.n_envs * self._env_adapter.n_envs

    @functools.cached_property
    def _program(self) -> Any:
        return programs.compile_program(self._step.compute_gradient, "cpu", fast_compile=True)

    def _run_steps(self, loop: _RecordingLoop, max_steps: int) -> None:
        loop.run_steps(self._step.sampler.length, MAX_STEPS, np.inf)

    def collect_chunk(self, request: WorkerRequest, seeds: list[int] | None, max_steps: int) -> WorkerReply:
        reply = super().collect_chunk(request, seeds, max_steps)
        assert self._loop is not None
        step_types = reply.chunk.step_data[:, 1, 0]
        step_counts = np.sum((step_types > FIRST) & (step_types != TRUNCATED_NO_MASK), axis=0, dtype=np.int32)
        learner = LearnerState(request.policy, None, None, request.update_count)
        gradient = self._program(learner, self._loop.state.collector.buffer, step_counts)
        return reply._replace(gradient=jax.device_get(gradient))
