"""Renders Atari games in RGB. ale-py's vector env returns only preprocessed frames."""

from collections.abc import Callable
from typing import Any

import numpy as np

_RESET = 255  # the log entry of an unseeded reset
_MAX_PENDING_STEPS = 5000


class ScreenRenderer:
    """Logs the actions, at one byte per step, and replays them on RGB emulators when a screen is requested."""

    def __init__(self, make_emulators: Callable[..., Any], n_envs: int) -> None:
        self._make_emulators, self._n_envs = make_emulators, n_envs
        self._emulators: Any = None
        self._seeds: np.ndarray | None = None
        self._log = bytearray()

    @property
    def is_log_full(self) -> bool:
        """Whether the log exceeds `_MAX_PENDING_STEPS`. A seeded reset clears it."""
        return len(self._log) > _MAX_PENDING_STEPS * self._n_envs

    def record_reset(self, seeds: np.ndarray | None) -> None:
        if seeds is None:
            self._log.extend([_RESET] * self._n_envs)
        else:
            self._seeds, self._log = seeds, bytearray()

    def record_step(self, actions: np.ndarray) -> None:
        self._log.extend(actions.tolist())

    def render_screens(self) -> np.ndarray:
        """Replay the log, and return the screens as a uint8 array of shape (n_envs, 210, 160, 3)."""
        if self._emulators is None:
            self._emulators = self._make_emulators(grayscale=False, img_height=210, img_width=160, stack_num=1)
        if self._seeds is not None:
            self._obs, self._seeds = self._emulators.reset(seed=self._seeds)[0], None
        for actions in np.array(self._log, np.int32).reshape(-1, self._n_envs):
            self._obs = (self._emulators.reset() if actions[0] == _RESET else self._emulators.step(actions))[0]
        self._log.clear()
        return self._obs[:, 0].copy()
