"""Implements `bellmax train` and `bellmax resume`."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bellmax.algorithms.registry import get_agent_class
from bellmax.callbacks.base import BaseCallback
from bellmax.checkpoints.model_file import MODEL_FILE
from bellmax.checkpoints.run_directory import list_seed_directories
from bellmax.cli.assignments import format_assignments
from bellmax.cli.directories import resolve_run_directory
from bellmax.cli.options import format_command
from bellmax.cli.run_config import RunConfig
from bellmax.envs.loading import needs_import
from bellmax.errors import DivergenceError
from bellmax.experiments import seeds
from bellmax.experiments.resuming import close_envs, resume
from bellmax.validation import MAX_COUNT


class _BannerCallback(BaseCallback):
    """Prints `format_text(model, total_steps)` when training starts, so that invalid input prints only its error."""

    def __init__(self, format_text: Callable[[Any, int], str]) -> None:
        super().__init__(every=MAX_COUNT)
        self._format_text = format_text

    def _on_training_start(self) -> None:
        print(self._format_text(self.model, self.locals["total_timesteps"]), flush=True)


def run_training(config: RunConfig, out: Path | None, overwrite: bool, checkpoint_seconds: float | None) -> None:
    env, settings = config.env, config.settings
    if settings.get("seed") is None:  # only an explicit seed also seeds the global RNGs, as a reproducible run needs
        settings = settings | {"seed": secrets.randbits(31)}
    model = get_agent_class(config.algo)(
        policy=config.policy, env=env, device=config.device, env_kwargs=config.env_kwargs, **settings
    )
    try:
        directory = resolve_run_directory(out, f"{env}-{config.algo}")
        origin = {None: "the default settings", env: "its preset"}.get(config.preset, f"the {config.preset} preset")
        text = f"Training {type(model).__name__} on {env} for {config.steps:,} steps with {origin}, in {directory}\n"
        text += format_assignments(config.settings | {"seed": model.seed})
        options: dict[str, Any] = {"checkpoint_dir": directory, "checkpoint_seconds": checkpoint_seconds}
        with _report_progress(lambda *_: text, directory, env) as callback:
            model.learn(config.steps, callback, progress_bar=True, overwrite=overwrite, **options)
    finally:
        close_envs(model)


def run_seeds(
    config: RunConfig, seed_count: int, out: Path | None, overwrite: bool, checkpoint_seconds: float | None
) -> None:
    directory = resolve_run_directory(out, f"{config.env}-{config.algo}")
    options = {"device": config.device, "env_kwargs": config.env_kwargs}
    if log_directory := config.settings.get("tensorboard_log"):  # `resume` ignores paths in settings.toml
        options["tensorboard_log"] = log_directory
    agent_class, settings = get_agent_class(config.algo), config.settings | options | {"policy": config.policy}
    try:
        runs = seeds.prepare_runs(agent_class, config.env, config.steps, seed_count, directory, overwrite, **settings)
    except BaseException:
        if out is None:
            directory.rmdir()
        raise
    name = agent_class.__name__
    print(f"Training {seed_count} seeds of {name} on {config.env} for {config.steps:,} steps each, in {directory}")
    _train_seed_runs(runs, config.env, options | {"checkpoint_seconds": checkpoint_seconds})


def _train_seed_runs(directories: list[Path], env: str | None, options: dict[str, Any]) -> None:
    def print_result(directory: Path, metrics: dict[str, Any]) -> None:
        score = "-" if metrics["return_mean"] is None else f"{metrics['return_mean']:.4g}"
        print(f"{directory}: step {metrics['steps']:,}, training return {score}", flush=True)

    try:
        seeds.train_runs(directories, env, options, print_result)
    except (KeyboardInterrupt, SystemExit):
        print(f"Stopped. To resume: {_format_run_command('resume', directories[0].parent, env)}")
        raise
    print(f"Saved. To evaluate one: {_format_run_command('eval', directories[0], env)}")


def _format_run_command(name: str, directory: Path, env: str | None) -> str:
    return format_command(name, directory, *(["--env", env] if env and needs_import(env) else []))


def resume_run(directory: Path, env: str | None, steps: Any, overrides: dict[str, Any]) -> None:
    if directories := list_seed_directories(directory):
        _train_seed_runs(directories, env, overrides | {"total_timesteps": steps})
        return

    def format_banner(model: Any, last_step: int) -> str:
        if model.num_timesteps >= last_step:
            return f"The run in {directory} has reached its {last_step:,} steps. To train further, raise --steps."
        return f"Resuming {type(model).__name__} in {directory} at step {model.num_timesteps:,} of {last_step:,}"

    with _report_progress(format_banner, directory, env) as callback:
        close_envs(resume(directory, env, total_timesteps=steps, callback=callback, progress_bar=True, **overrides))


@contextmanager
def _report_progress(format_banner: Callable[[Any, int], str], directory: Path, env: str | None) -> Iterator[Any]:
    """Yield the callback that prints the banner. On exit, print the command that evaluates or resumes the run."""
    callback, resume_command = _BannerCallback(format_banner), _format_run_command("resume", directory, env)
    try:
        yield callback
    except BaseException as error:
        if callback.model is not None and callback.model.num_updates and (directory / MODEL_FILE).exists():
            override = " --set learning_rate=..." if isinstance(error, DivergenceError) else ""
            print(f"Stopped at step {callback.model.num_timesteps:,}. To resume: {resume_command}{override}")
        raise
    print(f"Saved. To evaluate it: {_format_run_command('eval', directory, env)}")
