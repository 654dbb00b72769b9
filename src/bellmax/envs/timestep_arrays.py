"""The preallocated NumPy arrays into which an `EnvAdapter` writes each vector step."""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.action_layout import ActionLayout
from bellmax.envs import observations
from bellmax.envs.spaces import make_encoding
from bellmax.errors import EnvError
from bellmax.timestep import ABSENT, FIRST


class TimeStepArrays:
    """The latest vector step in `TimeStep`'s layout: row 0 is the action's outcome, and row 1 a reset.

    Attributes:
        obs: Packed observations, of shape (2, n_envs, *encoding.shape).
        step_data: float32, of shape (2 + mask_size, 2, n_envs). `reward`, `step_type` and `masks` are views of it,
            so that they are transferred to XLA as one array.
        masks: Of shape (2, n_envs, mask_size). None unless the first reset returned action masks.
        action_layout: The action layout, which is set together with `masks`.
        step_count: The number of transitions, summed over the envs.
    """

    masks: np.ndarray | None = None
    action_layout: ActionLayout
    has_been_reset = False

    def __init__(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._encoding = encoding = make_encoding(observation_space)
        self.obs = np.zeros((2, n_envs, *encoding.shape), encoding.dtype)
        self._leaf_views = observations.list_views(encoding, self.obs)
        self.step_data = np.zeros((2, 2, n_envs), np.float32)
        self.reward, self.step_type = self.step_data
        self.step_count = 0

    @property
    def mask_size(self) -> int:
        return len(self.step_data) - 2

    def _select_current(self, array: np.ndarray) -> np.ndarray:
        """Reduce (2, n_envs, ...) to (n_envs, ...): row 1 for an env that was reset, and row 0 otherwise."""
        is_reset = self.step_type[1].reshape(-1, *[1] * (array.ndim - 2)) == FIRST
        return np.where(is_reset, array[1], array[0])

    def get_current_obs(self) -> Any:
        """Return the batch of observations for the next action, in the structure of `observation_space`."""
        return observations.unpack_observation(self.observation_space, self._encoding, self._select_current(self.obs))

    def get_final_obs(self, index: int) -> Any:
        """Return the observation of env `index` before any autoreset."""
        return observations.unpack_observation(self.observation_space, self._encoding, self.obs[0, index])

    def get_current_masks(self) -> np.ndarray | None:
        """Return the boolean masks for the next action, of shape (n_envs, mask_size), or None."""
        return None if self.masks is None else self._select_current(self.masks) != 0

    def is_mask_empty(self, row: int, index: int) -> bool:
        return self.masks is not None and not self.action_layout.has_legal_action(self.masks[row, index] != 0)

    def check_values(self) -> None:
        """Raise EnvError for the first invalid observation, reward or action mask in the arrays."""
        for row, index in np.argwhere(self.step_type != ABSENT).tolist():
            try:
                for leaf, view in self._leaf_views:
                    observations.check_values(leaf, view[row, index])
            except observations.InvalidObservationError as error:
                raise self.make_env_error(index, str(error)) from None
            if not np.isfinite(self.reward[row, index]):
                raise self.make_env_error(index, "a NaN or infinite reward (as float32)")
            if self.is_mask_empty(row, index):
                hint = "An episode with no legal action must end."
                raise self.make_env_error(index, "an action mask that allows no action", hint)

    def make_env_error(self, index: int, description: str, hint: str = "") -> EnvError:
        return EnvError(f"Env {index} returned {description} at step {self.step_count}. {hint}".strip())

    def _write_obs(self, row: int, index: int, obs: Any) -> None:
        try:
            observations.write_observation(self._leaf_views, (row, index), obs)
        except observations.InvalidObservationError as error:
            raise self.make_env_error(index, str(error)) from error
