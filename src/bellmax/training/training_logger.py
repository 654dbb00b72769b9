"""Logs an agent's metrics during training, with the tags and directory names of Stable-Baselines3."""

import contextlib
import functools
import time
import warnings
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from bellmax.callbacks.base import AdaptiveCallback
from bellmax.checkpoints import settings_file
from bellmax.checkpoints.run_directory import SETTINGS_FILE, is_seed_directory
from bellmax.errors import SettingError
from bellmax.loggers.logger import Logger
from bellmax.loggers.reward_rate import RewardRateMeter
from bellmax.loggers.tensorboard import TensorBoardOutputFormat, find_log_directory, make_numbered_directory
from bellmax.validation import MAX_COUNT

DEFAULT_LOG_INTERVAL = 4
_MIN_CHECKS = 10
_MAX_STEPS_WITHOUT_EPISODE = 1000  # per env
_CHECK_INTERVAL_SECONDS = 0.1
_COUNTER_TAGS = {"steps": "time/total_timesteps", "episodes": "time/episodes", "updates": "train/n_updates"}
_TAGS = _COUNTER_TAGS | {
    "return_mean": "rollout/ep_rew_mean",
    "length_mean": "rollout/ep_len_mean",
    "human_normalized": "rollout/human_normalized",
    "epsilon": "rollout/exploration_rate",
}
_TENSORBOARD_EXCLUDED = {*_COUNTER_TAGS.values(), "time/time_elapsed"}


def get_tagged_metrics(model: Any) -> dict[str, float]:
    """Return the metrics of `model` that have a value, by their Stable-Baselines3 tags."""
    metrics = model.metrics()
    is_critic_loss = isinstance(model.action_space, Box) and "actor_loss" not in metrics
    tags = _TAGS | ({"loss": "train/critic_loss"} if is_critic_loss else {})
    values = {tags.get(name, f"train/{name}"): value for name, value in metrics.items() if value is not None}
    if (env_adapter := model.trainer.env_adapter) and env_adapter.successes:
        values["rollout/success_rate"] = sum(env_adapter.successes) / len(env_adapter.successes)
    return values


class TrainingLogger:
    """An agent's `Logger`, and the logging state that persists across calls of `learn`."""

    def __init__(self) -> None:
        self.logger = Logger(None, [])
        self.is_user_logger = False
        self.run_name: str | None = None  # the `tb_log_name` of the current call
        self.log_id: str | None = None  # suffix of the event file name; saved instead of the log's path
        self.interval: int | None = DEFAULT_LOG_INTERVAL  # episodes between dumps
        self.start_time, self.start_step = time.perf_counter(), 0  # baseline of time/fps
        self.logged_step = 0
        self.is_continued = False  # whether the current call continues the step count of an earlier one
        self.reward_meter: RewardRateMeter | None = None  # set during training

    def open_log(self, root: str | None, name: str, restart: bool) -> None:
        """Open an event file in `<root>/<name>_N` for a call of `learn`. `restart` increments N."""
        self.is_continued, self.run_name = not restart, name
        if root is None or self.is_user_logger:
            self.log_id = None
        else:
            self._open_event_file(make_numbered_directory(Path(root, name), restart), 0 if restart else None)

    def reopen_log(self, model: Any, run_directory: Path) -> None:
        """Continue the TensorBoard log of the resumed run in `run_directory`.

        The saved `tensorboard_log` is untrusted, so it is used only if it contains this run's event file.
        """
        user_root = root = model.tensorboard_log
        if root is None and self.log_id:
            with contextlib.suppress(OSError, SettingError):
                root = settings_file.read_table(run_directory / SETTINGS_FILE).get("tensorboard_log")
        if root and self.log_id and (directory := find_log_directory(Path(str(root)), self.log_id)):
            self._open_event_file(directory, model.num_timesteps + 1)
        elif user_root:
            suffix = f"_{run_directory.name}" if is_seed_directory(run_directory) else ""
            self.open_log(user_root, type(model).__name__ + suffix, restart=True)
        elif root:
            warnings.warn(f"This run's log is not in {root}. To start a new log, set tensorboard_log.", stacklevel=3)
        self.is_continued = True

    def _open_event_file(self, directory: Path, first_step: int | None) -> None:
        self.logger.close()
        output = TensorBoardOutputFormat(directory)
        if first_step is not None:
            output.start_at_step(first_step)
        self.logger, self.log_id = Logger(str(directory), [output]), output.log_id

    def dump_metrics(self, model: Any) -> None:
        steps, seconds = model.num_timesteps, max(time.perf_counter() - self.start_time, 1e-9)
        timing = {"time/fps": int((steps - self.start_step) / seconds), "time/time_elapsed": int(seconds)}
        for tag, value in (get_tagged_metrics(model) | timing).items():
            self.logger.record(tag, value, "tensorboard" if tag in _TENSORBOARD_EXCLUDED else None)
        if self.reward_meter and (rate := self.reward_meter.measure_rate()) is not None:
            self.logger.record("rollout/reward_per_step", rate)
        self.logger.dump(steps)
        self.logged_step = steps


class LoggingCallback(AdaptiveCallback):
    """Dumps the metrics every `log.interval` episodes, or after a period in which no episode has ended.

    To limit overhead, the condition is checked about every `_CHECK_INTERVAL_SECONDS`.
    """

    def __init__(self, log: TrainingLogger, last_step: int, n_envs: int) -> None:
        super().__init__()
        self._log, self._max_every = log, max(1, last_step // n_envs // _MIN_CHECKS)
        self._max_dump_interval = min(self._max_every, _MAX_STEPS_WITHOUT_EPISODE) * n_envs

    @property
    def _is_enabled(self) -> bool:
        return bool(self._log.interval and (self._log.logger.output_formats or self._log.is_user_logger))

    def get_steps_until_due(self) -> int:
        return super().get_steps_until_due() if self._is_enabled else MAX_COUNT

    def _on_training_start(self) -> None:
        self._log.start_time, self._log.start_step = time.perf_counter(), self.num_timesteps
        self._log.logged_step = self._last_episode_step = self.num_timesteps
        self._logged_episodes = self._seen_episodes = self.model.trainer.env_adapter.episode_count
        self._log.reward_meter = RewardRateMeter(self.model.trainer.env_adapter)
        self.logger.get_live_values = functools.partial(get_tagged_metrics, self.model)

    def _on_step(self) -> None:
        self._adjust_interval(_CHECK_INTERVAL_SECONDS, self._max_every)
        if (episodes := self.model.trainer.env_adapter.episode_count) != self._seen_episodes:
            self._seen_episodes, self._last_episode_step = episodes, self.num_timesteps
        idle_steps = self.num_timesteps - max(self._last_episode_step, self._log.logged_step)
        if episodes >= self._logged_episodes + self._log.interval or idle_steps >= self._max_dump_interval:
            self._logged_episodes = episodes
            self._log.dump_metrics(self.model)

    def log_last_step(self) -> None:
        if self._is_enabled and self._log.logged_step != self.num_timesteps:
            self._log.dump_metrics(self.model)

    def _on_training_end(self) -> None:
        # `name_to_value` keeps the final metrics, but no reference to the model.
        self.logger.get_live_values, self._log.reward_meter = get_tagged_metrics(self.model).copy, None
