"""One call of `learn`: runs the loop up to each point at which a callback or a checkpoint is due."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from bellmax.callbacks.base import BaseCallback, run_until_due, start_callbacks
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.adapter_vec_env import get_step_result
from bellmax.errors import DivergenceError
from bellmax.loops.base import TrainLoop
from bellmax.loops.interrupts import defer_signals
from bellmax.training.run import RunRecorder
from bellmax.training.trainer import Trainer
from bellmax.training.training_logger import LoggingCallback


class _DivergenceCheck(BaseCallback):
    """Raises on divergence. Each check also refreshes the snapshot that envs and other threads read."""

    def __init__(self, trainer: Trainer, every: int) -> None:
        super().__init__(every=every)
        self.trainer = trainer

    def _on_step(self) -> None:
        self.trainer.check_divergence()


class _RolloutHooks(BaseCallback):
    """Calls the rollout hooks of `listeners` around each period of `train_freq` steps or episodes."""

    def __init__(self, listeners: Sequence[BaseCallback], train_freq: int | tuple[int, str]) -> None:
        super().__init__(every=1 if isinstance(train_freq, tuple) else train_freq)
        self._listeners = listeners
        self._episodes_per_rollout = train_freq[0] if isinstance(train_freq, tuple) else 0
        self._remaining_episodes = self._episodes_per_rollout

    def _on_training_start(self) -> None:
        for listener in self._listeners:
            listener.on_rollout_start()

    def _on_step(self) -> None:
        self._remaining_episodes -= self.locals["dones"].sum()
        if self._remaining_episodes <= 0:
            self._remaining_episodes = self._episodes_per_rollout
            for listener in self._listeners:
                listener.on_rollout_end()
                if self.num_timesteps < self.locals["total_timesteps"]:
                    listener.on_rollout_start()


def _has_rollout_hooks(callback: BaseCallback) -> bool:
    hooks = "_on_rollout_start", "_on_rollout_end", "on_rollout_start", "on_rollout_end"
    return any(getattr(type(callback), hook) is not getattr(BaseCallback, hook) for hook in hooks)


def run_training(
    model: Any,
    loop: TrainLoop,
    last_step: int,
    callbacks: list[Any],
    run: RunRecorder | None,
    learn_arguments: dict[str, Any],
) -> None:
    """Run `loop` until the step count reaches `last_step`, a callback returns False, or a signal arrives."""
    trainer, env_adapter = model.trainer, loop.env_adapter
    interval = trainer.divergence_check_interval * env_adapter.log_interval_scale // env_adapter.n_envs
    divergence_check = _DivergenceCheck(trainer, every=max(1, interval))
    listeners = [callback for callback in callbacks if _has_rollout_hooks(callback)]
    rollout_hooks = [_RolloutHooks(listeners, getattr(model.settings, "train_freq", 1))] if listeners else []
    log = LoggingCallback(model.training_logger, last_step, env_adapter.n_envs)
    callbacks = [divergence_check, *([run.metrics_callback] if run else []), *callbacks, *rollout_hooks, log]
    shared_locals: dict[str, Any] = {"self": model, "total_timesteps": last_step, **learn_arguments}
    shared_locals["reset_num_timesteps"] = not model.training_logger.is_continued

    def run_steps(max_steps: int) -> int:
        trainer.finish_additions()
        trainer.reset_envs_if_needed()
        if not loop.has_started:
            loop.start_episodes()
        step_count = loop.run_steps(max_steps, last_step, run.deadline if run else math.inf)
        shared_locals.update(_get_step_locals(env_adapter))
        return step_count

    if env_adapter.step_count < last_step:
        loop.compile_program()
    loop.is_stop_requested = False
    with (
        defer_signals(loop.request_stop, with_sigterm=run is not None),
        _restore_on_divergence(trainer),
        run.save_on_exit() if run else nullcontext(),
        start_callbacks(callbacks, model, shared_locals),
    ):
        should_stop = False
        while env_adapter.step_count < last_step and not should_stop and not loop.is_stop_requested:
            should_stop = run_until_due(callbacks, model, run_steps)
            if run:
                run.checkpoint_if_due()
        trainer.check_divergence()
        log.log_last_step()
        if run and (should_stop or env_adapter.step_count >= last_step):
            run.metrics_callback.write_final_row()


@contextmanager
def _restore_on_divergence(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except DivergenceError:
        trainer.restore_finite_state()
        raise


def _get_step_locals(env_adapter: EnvAdapter) -> dict[str, Any]:
    """Return the last vector step, under the keys of `locals` in Stable-Baselines3's callbacks."""
    obs, rewards, dones, infos = get_step_result(env_adapter)
    actions = np.array(env_adapter.actions)
    return {"actions": actions, "new_obs": obs, "rewards": rewards, "dones": dones, "infos": infos}
