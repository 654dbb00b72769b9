"""Displays training progress: a live bar on a terminal, and periodic lines otherwise."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from bellmax.callbacks.base import AdaptiveCallback
from bellmax.envs.atari_scores import AtariGameSpec
from bellmax.loggers.reward_rate import RewardRateMeter

_REFRESH_SECONDS = 0.2
_SECONDS_BETWEEN_LINES = 5.0


class ProgressCallback(AdaptiveCallback):
    """Displays speed, score and remaining time until `last_step`. `unit` is "step", or "game" for self-play."""

    def __init__(self, last_step: int, bar: bool, game: AtariGameSpec | None = None, unit: str = "step") -> None:
        super().__init__()
        self._last_step, self._game, self._unit = last_step, game, unit
        self._bar = None
        if bar and sys.stdout.isatty():
            columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(), auto_refresh=False)

    def _on_training_start(self) -> None:
        if self._game is not None:
            print(f"Protocol: {self._game.protocol}", flush=True)
        self._first_step = self.num_timesteps
        env_adapter = self.model.trainer.env_adapter if hasattr(self.model, "trainer") else None
        self._reward_meter = env_adapter and RewardRateMeter(env_adapter)
        self._reward_rate: float | None = None
        self._display_time = time.perf_counter()
        self._speed_baseline: tuple[int, float] | None = None  # (step, time) after compilation
        if self._bar is not None:
            self._bar.start()
            self._task = self._bar.add_task("starting", total=self._last_step - self._first_step)

    def _on_step(self) -> None:
        now = time.perf_counter()
        if self._speed_baseline is None:
            self._speed_baseline, self._display_time = (self.num_timesteps, now), now
        self._adjust_interval(_REFRESH_SECONDS)
        if self._bar is not None or now - self._display_time >= _SECONDS_BETWEEN_LINES:
            self._show_progress()

    def _on_training_end(self) -> None:
        self._show_progress()
        if self._bar is not None:
            self._bar.stop()

    def _format_score(self) -> str:
        if self._reward_meter is None:
            return ""
        metrics = self.model.metrics()
        if metrics["return_mean"] is None:
            rate = self._reward_meter.measure_rate()  # None if there has been no step since the previous line
            self._reward_rate = self._reward_rate if rate is None else rate
            if self._reward_rate is not None:
                return f"reward per step {self._reward_rate:.4g} | "
        score = "-" if metrics["return_mean"] is None else f"{metrics['return_mean']:.4g}"
        if metrics.get("human_normalized") is not None:
            score += f" ({metrics['human_normalized']:.0%} of human)"
        return f"return {score} | "

    def _show_progress(self) -> None:
        self._display_time = time.perf_counter()
        start_step, start_time = self._speed_baseline or (self.num_timesteps, 0.0)
        speed = (self.num_timesteps - start_step) / max(self._display_time - start_time, 1e-9)
        eta = timedelta(seconds=round(max(self._last_step - self.num_timesteps, 0) / speed)) if speed else "?"
        text = f"{speed:,.0f} {self._unit}s/s | {self._format_score()}{eta} left"
        if self._bar is None:
            print(f"{self._unit} {self.num_timesteps:,}/{self._last_step:,} | {text}", flush=True)
        else:
            self._bar.update(
                self._task, completed=self.num_timesteps - self._first_step, description=text, refresh=True
            )
