"""Samples and updates that the user requests from the replay buffer, outside the schedule of `learn`."""

import dataclasses
import time
import warnings
from typing import Any

import jax
import numpy as np

from bellmax.buffers.replay_buffer import Batch
from bellmax.compilation.programs import get_padded_size
from bellmax.errors import DivergenceError, SettingError
from bellmax.loops import manual_steps
from bellmax.loops.counters import StepRange
from bellmax.loops.interrupts import defer_signals
from bellmax.schedules import to_knots
from bellmax.training.neural_trainer import NeuralTrainer

_SECONDS_PER_CALL = 0.2  # signals and divergence are handled only between calls
_SPARE_CANDIDATES = 64


def _sample_indices(trainer: NeuralTrainer, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` uniformly sampled slots that start a transition, or raise a `SettingError` if there is none."""
    buffer, device_state = trainer.get_buffer()
    step_type, newest_indices = np.asarray(device_state.step_type), np.asarray(device_state.newest_indices)
    state: Any = device_state._replace(step_type=step_type, newest_indices=newest_indices)  # type: ignore[arg-type]
    end_index = int(state.end_index)
    candidates: Any = rng.integers(max(end_index, 1), size=2 * count + _SPARE_CANDIDATES)
    indices = candidates[buffer.is_transition_start(state, candidates)][:count]
    if len(indices) < count:  # few slots are valid
        candidates = np.arange(end_index)
        if not len(valid_indices := candidates[buffer.is_transition_start(state, candidates)]):
            raise SettingError("The replay buffer is empty. Call learn, replay_buffer.add or load_replay_buffer first.")
        indices = rng.choice(valid_indices, count)
    return indices.astype(np.int32)


def sample_transitions(trainer: NeuralTrainer, batch_size: int) -> tuple[Batch, np.ndarray]:
    """Return a uniform sample of NumPy arrays, and whether each transition ends in a terminal state."""
    platform = trainer.open_buffer().device.platform
    indices = _sample_indices(trainer, get_padded_size(batch_size), trainer.prediction_rng)
    buffer, state = trainer.get_buffer()
    samples = manual_steps.compile_reader(manual_steps.read_transitions, buffer, platform)(state, indices)
    return jax.tree.map(lambda field: np.asarray(field)[:batch_size].copy(), samples)


def run_gradient_steps(trainer: NeuralTrainer, count: int, batch_size: int | None, learning_rate: Any) -> None:
    """Take `count` gradient steps at the schedule `learning_rate`'s current value, or for None at the initial rate."""
    loop, step = trainer.open_buffer(), trainer.train_step
    _sample_indices(trainer, 1, np.random.default_rng(0))  # a sampler does not terminate on an empty buffer
    if batch_size is not None:
        if not hasattr(step.sampler, "batch_size"):
            raise SettingError(f"batch_size={batch_size} needs a sampler with that field, not {type(step.sampler)}.")
        sampler: Any = step.sampler
        step = dataclasses.replace(step, sampler=dataclasses.replace(sampler, batch_size=batch_size))
    state = loop.state
    annealing_range = state.schedule.annealing_range
    if learning_rate is None:
        annealing_range = StepRange.from_bounds(trainer.step_count, trainer.step_count + 1)
    elif to_knots(learning_rate)[-1] == 0 and annealing_range.compute_progress(state.counters) == 1:
        message = "train changes no weights: the learning_rate schedule is at 0. Load with a constant learning_rate."
        warnings.warn(message, stacklevel=3)
    signals: list[None] = []
    chunk_size = 16
    with defer_signals(lambda: signals.append(None), with_sigterm=False):
        while count and not signals:
            start_time, chunk_size = time.perf_counter(), min(chunk_size, count)
            loop.transform_state(manual_steps.run_updates, step, np.int32(chunk_size), annealing_range)
            count, seconds = count - chunk_size, time.perf_counter() - start_time
            chunk_size = max(1, min(int(chunk_size * _SECONDS_PER_CALL / seconds), 4 * chunk_size))
            try:
                trainer.check_divergence()
            except DivergenceError:
                trainer.restore_finite_state()
                raise
