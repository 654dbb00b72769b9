"""Writes the transitions of `replay_buffer.add` to a loop's replay buffer, in blocks."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.loops import manual_steps
from bellmax.loops.compiled_loop import CompiledLoop
from bellmax.loops.train_step import TrainStep
from bellmax.timestep import ABSENT, FIRST, MID, TRUNCATED, TimeStep

_MAX_BLOCK_LENGTH, _MAX_BLOCK_BYTES = 256, 2**22


class VectorTransition(NamedTuple):
    """One validated transition per env, with packed observations and the learner's actions."""

    obs: np.ndarray
    mask: np.ndarray | None
    action: np.ndarray
    reward: np.ndarray
    step_type: np.ndarray
    next_obs: np.ndarray
    next_mask: np.ndarray | None


class TransitionWriter:
    """Converts transitions to time steps, and stores them with one compiled call per block.

    A transition continues the previous one only if that has not ended its episode and led to the same observation.
    Any other starts an episode, so no n-step window or frame stack spans unrelated transitions.
    """

    def __init__(self, loop: CompiledLoop, train_step: TrainStep) -> None:
        self._loop, self._train_step = loop, train_step
        buffer, encoding = train_step.sampler.buffer, train_step.learner.encoding
        row_bytes = 2 * buffer.n_envs * math.prod(encoding.shape) * np.dtype(encoding.dtype).itemsize
        length = min(max(_MAX_BLOCK_BYTES // row_bytes, 2), _MAX_BLOCK_LENGTH)
        shape = length, 2, buffer.n_envs
        self._actions = np.zeros((length, buffer.n_envs, *buffer.action_shape), buffer.action_dtype)
        self._block = TimeStep(
            obs=np.zeros((*shape, *encoding.shape), encoding.dtype),
            reward=np.zeros(shape, np.float32),
            step_type=np.full(shape, ABSENT, np.int32),
            mask=np.ones((*shape, buffer.mask_size), bool) if buffer.mask_size else None,
        )
        self._count = 0
        self._previous_obs = np.zeros((buffer.n_envs, *encoding.shape), encoding.dtype)
        self._is_running = np.zeros(buffer.n_envs, bool)  # whether the previous transition left its episode open
        self._interrupted_episodes: tuple[Any, ...] | None = None  # the arguments of `restart_episodes`

    def add_transition(self, transition: VectorTransition) -> None:
        """Append `transition`, which is copied. It reaches the replay buffer at the next `flush_block`."""
        is_same_obs = (transition.obs == self._previous_obs).reshape(len(transition.obs), -1).all(axis=1)
        is_start = ~(self._is_running & is_same_obs)
        if is_start.any():
            if self._count:  # the return range then extrapolates the rewards of an unfinished episode
                self._block.step_type[self._count - 1, 0, is_start & self._is_running] = TRUNCATED
            self._append_timestep(1, transition.obs, transition.mask, np.where(is_start, FIRST, ABSENT))
        index = self._append_timestep(0, transition.next_obs, transition.next_mask, transition.step_type)
        self._actions[index], self._block.reward[index, 0] = transition.action, transition.reward
        self._previous_obs[...], self._is_running = transition.next_obs, transition.step_type == MID

    def _append_timestep(self, row: int, obs: np.ndarray, mask: np.ndarray | None, step_type: np.ndarray) -> int:
        """Append a time step in which only `row` is present, and return its index in the block."""
        if self._count == len(self._actions):
            self.flush_block()
        block, index = self._block, self._count
        block.obs[index, row], block.step_type[index, row], block.step_type[index, 1 - row] = obs, step_type, ABSENT
        block.reward[index] = 0
        if block.mask is not None:
            block.mask[index, row] = mask
        self._count += 1
        return index

    def flush_block(self) -> None:
        """Store the appended transitions in the replay buffer."""
        if not self._count:
            return
        loop, step = self._loop, self._train_step
        if loop.has_started and self._interrupted_episodes is None:
            read = manual_steps.compile_reader(
                manual_steps.read_newest_observations, step.sampler.buffer, loop.device.platform
            )
            collector = loop.state.collector
            self._interrupted_episodes = jax.tree.map(np.array, (*read(collector.buffer), collector.extremes))
        count, self._count = np.int32(self._count), 0
        loop.transform_state(manual_steps.record_timesteps, step, self._actions, self._block, count)

    def close(self) -> None:
        """Store the remaining transitions, and then the observations from which the envs' own episodes continue."""
        self.flush_block()
        if self._interrupted_episodes:
            self._loop.transform_state(manual_steps.restart_episodes, self._train_step, *self._interrupted_episodes)
