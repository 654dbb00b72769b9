"""Consecutive vector steps of one rollout worker, and their compact form for transfer."""

from typing import NamedTuple

import numpy as np

from bellmax.timestep import FIRST

_MAX_CHUNK_LENGTH = 64
_MAX_CHUNK_BYTES = 2**24


def compute_chunk_length(obs: np.ndarray) -> int:
    """Return the vector steps per chunk: `_MAX_CHUNK_BYTES // obs.nbytes`, clipped to [1, _MAX_CHUNK_LENGTH]."""
    return max(1, min(_MAX_CHUNK_LENGTH, _MAX_CHUNK_BYTES // obs.nbytes))


class TimeStepSequence(NamedTuple):
    """One row per vector step: `obs` and `step_data` as in EnvAdapter, and the `actions` that led to them."""

    obs: np.ndarray
    step_data: np.ndarray
    actions: np.ndarray
    extras: np.ndarray

    @property
    def step_type(self) -> np.ndarray:
        return self.step_data[:, 1]


class TrajectoryChunk(NamedTuple):
    """A TimeStepSequence that stores each frame once."""

    first_obs: np.ndarray  # `obs[0, 0]`, in full
    frames: np.ndarray  # `obs[1:, 0]`, or only the newest frame of each stack
    reset_obs: np.ndarray  # the first observations of new episodes
    step_data: np.ndarray
    actions: np.ndarray
    extras: np.ndarray

    @staticmethod
    def from_timesteps(timesteps: TimeStepSequence, stack_size: int) -> "TrajectoryChunk":
        step_obs, reset_obs = timesteps.obs[:, 0], timesteps.obs[:, 1][timesteps.step_type[:, 1] == FIRST]
        frames = step_obs[1:] if stack_size == 1 else step_obs[1:, :, -1]
        return TrajectoryChunk(step_obs[0].copy(), frames.copy(), reset_obs, *timesteps[1:])

    def to_timesteps(self, stack_size: int) -> TimeStepSequence:
        has_reset = self.step_data[:, 1, 1] == FIRST
        obs = np.zeros((len(has_reset), 2, *self.first_obs.shape), self.first_obs.dtype)
        obs[0, 0], obs[:, 1][has_reset] = self.first_obs, self.reset_obs
        if stack_size == 1:
            obs[1:, 0] = self.frames
        else:
            obs[1:, 0, :, -1] = self.frames
            for index, rows in enumerate(has_reset[:-1].astype(int)):
                obs[index + 1, 0, :, :-1] = obs[index, rows, np.arange(len(rows)), 1:]
        return TimeStepSequence(obs, self.step_data, self.actions, self.extras)
