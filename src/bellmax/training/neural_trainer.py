"""The mutable state of a neural agent: its weights, its counters and its compiled loop."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from bellmax.actors.base import Actor
from bellmax.buffers import host_frames, transfer
from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.buffers.samplers import LatestSampler, PrioritizedSampler
from bellmax.checkpoints import replay_file
from bellmax.checkpoints.model_file import ModelFile, SerializedState
from bellmax.compilation import programs
from bellmax.compilation.fork_guard import reject_forked_child
from bellmax.distributed.adapter import DistributedEnvAdapter
from bellmax.distributed.loop import make_distributed_loop
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.errors import SettingError, make_divergence_error
from bellmax.inference.prediction import Predictor
from bellmax.learners.base import LearnerState
from bellmax.loops.compiled_loop import CompiledLoop
from bellmax.loops.counters import UPDATE_WRAP, ScheduleParams, StepCounters, StepRange
from bellmax.loops.device_loop import DeviceLoop
from bellmax.loops.host_loop import HostLoop
from bellmax.loops.train_step import CollectorState, TrainState, TrainStep
from bellmax.prng import Stream, derive_seed
from bellmax.training.devices import exceeds_device_memory
from bellmax.training.resources import check_buffer_size
from bellmax.training.snapshots import Snapshot, ensure_mask_model
from bellmax.training.trainer import Trainer
from bellmax.training.transition_writer import TransitionWriter

_MAX_WARMUP_STEPS = 1000  # the upper bound of the default learning_starts
_LOOP_CLASSES: dict[type, Any] = {JaxEnvAdapter: DeviceLoop, DistributedEnvAdapter: make_distributed_loop}


@functools.lru_cache(maxsize=32)
def _compile_collector_initializer(train_step: TrainStep, device: Any) -> Callable[[], CollectorState]:
    return programs.compile_unoptimized(train_step.init_collector, device)


@functools.lru_cache(maxsize=32)
def _compile_return_scan(train_step: TrainStep, platform: str) -> Any:
    def expand_return_range(learner: LearnerState, buffer_state: BufferState) -> LearnerState:
        return train_step.learner.expand_return_range(learner, *train_step.find_return_bounds(buffer_state))

    return programs.compile_program(expand_return_range, platform, fast_compile=True)


class NeuralTrainer(Trainer):
    """Trains with a compiled loop. The state is in a snapshot until the first `learn` creates the loop.

    Attributes:
        train_step: The current loop's step. After `set_env`, its buffer layout may differ from the next loop's.
        pending_replay: A loaded replay file, which fills the next loop's buffer.
    """

    divergence_check_interval = 2000
    loop: CompiledLoop | None = None

    def __init__(self, train_step: TrainStep, snapshot: Snapshot, settings: Any, device: Any) -> None:
        super().__init__(settings, snapshot.total_steps)
        self.train_step, self._device = train_step, device
        self.pending_replay: ModelFile | None = None
        self._snapshot, self._snapshot_version = snapshot, 0
        self._metrics: dict[str, Any] | None = None
        self._divergence: tuple[str, float] | None = None
        self._next_train_step = train_step  # built for the attached envs
        self._earlier_steps = snapshot.earlier_steps
        self._needs_return_scan = False  # the return range may not cover the stored transitions
        self._predictor: tuple[Snapshot, Actor, Predictor] | None = None
        self._writer: TransitionWriter | None = None

    def get_snapshot(self) -> Snapshot:
        """Return a host copy of the last finite state. While the state is donated, this is the previous copy."""
        loop = self.loop
        if loop and loop.version != self._snapshot_version and not loop.is_state_donated:
            with loop.lock:
                learner, collector, counters, _ = loop.state
                learner, loss = jax.tree.map(np.array, learner), float(collector.metrics["loss"])
                if not math.isfinite(loss):
                    self._divergence = "loss", loss
                elif not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(learner.policy)):
                    self._divergence = "weights", math.nan
                else:
                    self._snapshot = Snapshot(learner, counters, self._total_steps, self._earlier_steps)
                    self._metrics = collector.metrics if collector.metric_update_count else None
                self._snapshot_version = loop.version
        return self._snapshot

    def check_divergence(self) -> None:
        self.get_snapshot()
        if self._divergence:
            raise make_divergence_error(*self._divergence, self.step_count)

    def replace_learner(self, learner: LearnerState) -> None:
        """Replace the learner state, reset the sampler, and require an env reset."""
        self.finish_additions()
        self._snapshot = self.get_snapshot()._replace(learner=learner)
        if self.loop:
            state = self.loop.state
            learner, collector = jax.tree.map(np.array, learner), self.train_step.reset_sampler(state.collector)
            self._replace_loop(state._replace(learner=learner, collector=collector), self.loop.device)
            self._require_reset()
            self._needs_return_scan = True

    def restore_finite_state(self) -> None:
        self.replace_learner(self.get_snapshot().learner)
        self._divergence = None

    @property
    def step_count(self) -> int:
        env_adapter = self.loop and self.loop.env_adapter
        return env_adapter.step_count if env_adapter else self.get_snapshot().counters.step_count

    @property
    def vector_step_count(self) -> int:
        return int(self.get_snapshot().counters.vector_steps) % 2**32

    @property
    def update_count(self) -> int:
        learner, counters, *_ = self.get_snapshot()
        return int(learner.updates) + int(counters.update_wraps) * UPDATE_WRAP

    def set_train_step(self, train_step: TrainStep, settings: Any) -> None:
        """Use `train_step` from the next `learn`, which converts the replay buffer to its layout."""
        self.finish_additions()
        self._next_train_step, self._settings = train_step, settings
        if self.loop is None:
            self.train_step = train_step

    def _reset_and_get_mask_size(self) -> int:
        """Only a reset reveals whether the envs have action masks."""
        assert self.env_adapter is not None
        self.finish_additions()
        self.reset_envs_if_needed()
        mask_size = self.env_adapter.mask_size
        if mask_size and self.loop and not (self.vector_step_count or self.train_step.sampler.buffer.mask_size):
            message = "The env has action masks, but the added transitions have none, so they allow every action."
            warnings.warn(f"{message} Pass action_masks and next_action_masks to replay_buffer.add.", stacklevel=6)
        return mask_size

    def _ensure_loop(self, mask_size: int | None, fill_collector: Callable[..., Any] | None = None) -> CompiledLoop:
        """Return a loop for the attached envs, which are reset if necessary when `mask_size` is None.

        `fill_collector(train_step, empty_collector)` restores its buffer.
        """
        reject_forked_child("Training")
        mask_size = self._reset_and_get_mask_size() if mask_size is None else mask_size
        train_step = self._next_train_step.replace_buffer(mask_size=mask_size)
        has_host_frames = exceeds_device_memory(train_step.sampler.buffer, self._device)
        train_step = train_step.replace_buffer(has_host_frames=has_host_frames)
        saved_learner, counters, *_ = self.get_snapshot()
        learner = ensure_mask_model(train_step.learner, saved_learner, self._settings.seed, bool(mask_size))
        has_same_structure = (learner.mask_optimizer is None) == (saved_learner.mask_optimizer is None)
        if self.loop and train_step == self.train_step and fill_collector is None and has_same_structure:
            return self.loop
        buffer, frames = train_step.sampler.buffer, None
        check_buffer_size(buffer)
        device = programs.limit_threads(self._device, self._settings.n_threads)
        collector = _compile_collector_initializer(train_step, device)()
        if buffer.has_host_frames:
            frames = np.zeros((buffer.size, *buffer.frame_shape), buffer.obs_dtype)
            collector = collector._replace(buffer=collector.buffer._replace(obs=host_frames.create_handle(frames)))
        if fill_collector:
            collector = fill_collector(train_step, collector)
        elif self.loop:
            buffer_state = transfer.convert_buffer(*self.get_buffer(), buffer, collector.buffer)
            collector = train_step.reset_sampler(collector._replace(buffer=buffer_state))
        # The handle refers to `frames` weakly, so this attribute keeps it alive.
        self.train_step, self._host_frames, self.checkpoint_position = train_step, frames, None
        learner = jax.tree.map(np.array, learner)  # the loop donates its arrays, so they must not be the snapshot's
        state = TrainState(learner, collector, train_step.reduce_counters(counters), self._make_schedule())
        return self._replace_loop(state, device)

    def _replace_loop(self, state: TrainState, device: Any) -> CompiledLoop:
        loop_class = _LOOP_CLASSES.get(type(self.env_adapter), HostLoop)
        self.loop, self._snapshot_version = loop_class(self.train_step, self.env_adapter, state, device), 0
        return self.loop

    def attach_envs(self, env_adapter: EnvAdapter) -> None:
        self.finish_additions()
        super().attach_envs(env_adapter)
        if self.loop:
            self.get_snapshot()
            self._replace_loop(self.loop.state, self.loop.device)

    def set_seed(self, settings: Any) -> None:
        super().set_seed(settings)
        if self.loop:
            self.loop.state = self.loop.state._replace(schedule=self._make_schedule())

    def _make_schedule(self) -> ScheduleParams:
        """Return the schedule. The warm-up spans calls of `learn`, and is random only before the first update."""
        warmup_steps = self._settings.learning_starts
        if warmup_steps is None:
            total_steps = self._earlier_steps + self._total_steps
            warmup_steps = min(_MAX_WARMUP_STEPS, total_steps // 10) * self._settings.replay
        learning_starts = max(warmup_steps - self._earlier_steps, 0)
        return ScheduleParams(
            run_range=StepRange.from_bounds(0, self._total_steps),
            annealing_range=StepRange.from_bounds(self.annealing_from, self._total_steps),
            warmup_steps=np.int32(0 if self.update_count else learning_starts),
            learning_starts=np.int32(learning_starts),
            acting_seed=derive_seed(self._settings.seed, Stream.ACTING),
            learning_seed=derive_seed(self._settings.seed, Stream.LEARNING),
        )

    def prepare_loop(self, restart: bool, last_step: int) -> CompiledLoop:
        assert self.env_adapter is not None
        first_step = 0 if restart else self.step_count
        if restart:
            self.reset_episode_stats()
        elif not self.loop:
            self.env_adapter.require_reset()
        loop = self._ensure_filled_loop(None)
        self._earlier_steps += self.step_count - first_step
        self._total_steps, self.env_adapter.step_count = last_step, first_step
        schedule, (learner, collector, counters, _) = self._make_schedule(), loop.state
        if schedule.learning_starts >= last_step > first_step:
            reason = f"it ends at step {last_step:,}, but learning_starts is at step {schedule.learning_starts:,}"
            warnings.warn(f"This call of learn makes no update: {reason}.", stacklevel=4)
        counters = StepCounters.from_counts(counters.to_counts() | {"steps": first_step})
        loop.state = TrainState(learner, collector, counters, schedule)
        return loop

    def count_missing_steps(self, last_step: int) -> int:
        assert self.loop is not None
        return self.train_step.count_missing_steps(self.loop.state.collector, last_step - self.step_count)

    def _ensure_filled_loop(self, mask_size: int | None) -> CompiledLoop:
        """Return a loop whose buffer holds `pending_replay`, and whose return range covers that buffer."""
        pending, self.pending_replay = self.pending_replay, None
        if pending:
            layout = pending.description["layout"]
            self._adopt_stack_size(layout)
            self._require_reset()  # the envs' episodes do not continue the loaded ones
            if self.env_adapter is None:
                changes = {"n_envs": layout["n_envs"], "stack_size": layout["frames in a stack"]}
                self._next_train_step = self._next_train_step.replace_buffer(**changes)
        loop = self._ensure_loop(mask_size, functools.partial(self._fill_from_replay, pending) if pending else None)
        if self._needs_return_scan:
            state, scan_returns = loop.state, _compile_return_scan(self.train_step, loop.device.platform)
            buffer_state = jax.device_put(state.collector.buffer._replace(obs=None), loop.device)  # type: ignore[arg-type]
            loop.state = state._replace(learner=scan_returns(state.learner, buffer_state))
            self._needs_return_scan = False
        return loop

    def open_buffer(self, expects_masks: bool = False) -> CompiledLoop:
        """Return the loop that holds the replay buffer, and create it if necessary, with or without envs.

        The envs are not reset, as the user may be stepping them. If nothing else tells whether they have action masks,
        `expects_masks` does.
        """
        if self.loop and self.loop.is_state_donated:
            raise SettingError("During learn, the replay buffer is available only in a callback.")
        if self.loop and self._writer:
            return self.loop
        if self.env_adapter and self.env_adapter.has_been_reset:
            return self._ensure_filled_loop(self.env_adapter.mask_size)
        if self.pending_replay:
            return self._ensure_filled_loop(self.pending_replay.description["layout"]["mask size"])
        if self.loop:
            return self._ensure_filled_loop(self.train_step.sampler.buffer.mask_size)
        action_layout = self.train_step.action_layout
        return self._ensure_filled_loop(action_layout.mask_size if action_layout and expects_masks else 0)

    def open_writer(self) -> TransitionWriter:
        """Return the writer for `replay_buffer.add`. Its transitions are stored before the buffer is next read."""
        self._writer = self._writer or TransitionWriter(self.open_buffer(), self.train_step)
        return self._writer

    def finish_additions(self) -> None:
        if writer := self._writer:
            self._writer = None
            writer.close()

    def clear_buffer(self) -> None:
        """Remove every transition, and require an env reset."""
        self.pending_replay = self._writer = None
        if self.loop:
            self._require_reset()
            self._ensure_loop(self.train_step.sampler.buffer.mask_size, lambda _, empty: empty)

    def _fill_from_replay(self, saved: ModelFile, train_step: TrainStep, empty: CollectorState) -> CollectorState:
        buffer = replay_file.read_replay(saved, train_step.sampler.buffer, empty.buffer)
        self._needs_return_scan = True
        return train_step.reset_sampler(empty._replace(buffer=buffer))

    def _adopt_stack_size(self, saved_layout: dict[str, Any]) -> None:
        """Store complete observations if `saved_layout` does, even if the env stacks frames."""
        buffer = self._next_train_step.sampler.buffer
        if saved_layout["frames in a stack"] == 1 < buffer.stack_size:
            capacity = buffer.capacity
            if not self._settings.replay:
                capacity = LatestSampler.compute_row_count(self._settings.train_freq, buffer.n_steps) * buffer.n_envs
            self._next_train_step = self._next_train_step.replace_buffer(stack_size=1, capacity=capacity)

    def load_replay(self, saved: ModelFile) -> None:
        """Check the layout of the replay file `saved`, and keep it for the next loop."""
        self._adopt_stack_size(saved.description["layout"])
        expected = transfer.describe_layout(self._next_train_step.sampler.buffer)
        skipped = ["mask size", *(() if self.env_adapter else ("n_envs", "frames in a stack"))]  # checked by the loop
        replay_file.check_layout(saved.description["layout"], {k: v for k, v in expected.items() if k not in skipped})
        self.pending_replay, self._writer = saved, None

    def get_buffer(self) -> tuple[ReplayBuffer, BufferState]:
        """Return the replay buffer and its state, which is valid until the loop next runs."""
        if self.loop is None or self.loop.is_state_donated:
            raise SettingError("The replay buffer is available only after learn or add, or in a callback.")
        if self._writer:
            self._writer.flush_block()
        return self.train_step.sampler.buffer, self.loop.state.collector.buffer

    def serialize_model(self) -> SerializedState:
        learner, counters, total_steps, earlier_steps = self.get_snapshot()
        description = {"clock": counters.to_counts(), "total_steps": total_steps, "earlier_steps": earlier_steps}
        return SerializedState(description, {"learner": learner})

    def _serialize_loop(self) -> SerializedState:
        assert self.loop is not None
        self.finish_additions()
        collector = self.loop.state.collector
        arrays = jax.tree.map(np.array, collector._replace(buffer=collector.buffer.drop_columns()))
        return SerializedState({"replay_layout": _describe_exact_layout(self.train_step)}, arrays)

    def _restore_loop(self, saved: ModelFile, chunks: Iterable[transfer.Chunk | None]) -> CompiledLoop:
        metadata = saved.description["run"]
        self._adopt_stack_size(metadata["replay_layout"])

        def fill_collector(train_step: TrainStep, empty: CollectorState) -> CollectorState:
            buffer = train_step.sampler.buffer
            replay_file.check_layout(metadata["replay_layout"], _describe_exact_layout(train_step))
            restored = saved.restore_tree("run", empty._replace(buffer=empty.buffer.drop_columns()))
            buffer_state, is_complete = transfer.load_segments(buffer, empty.buffer, chunks)
            collector = restored._replace(buffer=restored.buffer.replace_columns(buffer_state.get_columns()))
            if is_complete:
                return collector
            assert self.env_adapter is not None
            self.env_adapter.require_reset()  # the newest observations may be in a missing segment
            return train_step.reset_sampler(collector)

        return self._ensure_loop(None, fill_collector)

    def get_predictor(self, actor: Actor | None = None) -> Predictor:
        """Return the predictor of the current weights. `actor` replaces the training step's, for exploration."""
        snapshot, cached = self.get_snapshot(), self._predictor
        if (
            cached is None
            or cached[0] is not snapshot
            or not (actor is None or actor is cached[1] or actor == cached[1])
        ):
            learner, actor = self.train_step.learner, actor or self.train_step.actor
            cached = self._predictor = snapshot, actor, Predictor(learner, actor, snapshot.learner.policy, self._device)
        return cached[2]

    def _get_learner_metrics(self) -> dict[str, float | None]:
        policy, step = self.get_snapshot().learner.policy, self.train_step
        return {
            **{name: float(self._metrics[name]) if self._metrics else None for name in step.learner.metric_names},
            **step.actor.get_metrics(self.compute_progress()),
            **step.learner.get_metrics(policy, self.compute_progress(self.annealing_from)),
        }


def _describe_exact_layout(train_step: TrainStep) -> dict[str, Any]:
    buffer, is_prioritized = train_step.sampler.buffer, isinstance(train_step.sampler, PrioritizedSampler)
    return transfer.describe_layout(buffer) | {"slots (from buffer_size)": buffer.size, "prioritized": is_prioritized}
