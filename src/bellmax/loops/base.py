"""The TrainLoop interface."""

import time
from abc import ABC, abstractmethod

from bellmax.envs.adapter import EnvAdapter


class TrainLoop(ABC):
    """Steps envs and learns from them. Results never depend on how a run is split into `run_steps` calls."""

    env_adapter: EnvAdapter
    is_stop_requested = False
    has_started = False  # whether the envs' current observations have been recorded

    def request_stop(self) -> None:
        self.is_stop_requested = True

    def _can_continue(self, last_step: int, deadline: float) -> bool:
        return self.env_adapter.step_count < last_step and not self.is_stop_requested and time.monotonic() < deadline

    def compile_program(self) -> None:  # noqa: B027
        """Compile before the first step, while signals still take effect immediately."""

    @abstractmethod
    def start_episodes(self) -> None:
        """Record the reset observations and truncate unfinished episodes."""

    def resume_episodes(self) -> None:
        """Replaces `start_episodes` when the envs have been restored from a checkpoint."""
        self.has_started = True

    @abstractmethod
    def run_steps(self, max_vector_steps: int, last_step: int, deadline: float) -> int:
        """Run until `max_vector_steps`, the step count `last_step` or the `time.monotonic()` value `deadline`.

        Return the number of vector steps taken.
        """
