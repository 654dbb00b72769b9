"""Helpers for the commands that load a trained model."""

from pathlib import Path
from typing import Any

from bellmax.algorithms.registry import load_saved
from bellmax.checkpoints import model_file
from bellmax.checkpoints.run_directory import list_seed_directories
from bellmax.checkpoints.settings_file import read_run_settings, resolve_env
from bellmax.cli.assignments import parse_assignments
from bellmax.errors import SettingError
from bellmax.inference.evaluation import EvaluationResult


def load_model(run: Path) -> tuple[Any, dict[str, Any]]:
    """Return the model in `run`, a run directory or a model file, and the file's metadata."""
    if (seeds := list_seed_directories(run)) and not (run / model_file.MODEL_FILE).exists():
        raise SettingError(f"{run} contains one run per seed. Specify one, such as {seeds[0]}.")
    saved = model_file.read_file(run)
    model = load_saved(saved, None)
    if 1 < (total := saved.description["total_steps"]) > model.num_timesteps:
        print(f"This model is from step {model.num_timesteps:,} of a run of {total:,}.")
    return model, saved.description


def resolve_eval_env(run: Path, env: str | None, env_arguments: list[str] | None) -> tuple[str, dict[str, Any]]:
    """Return the env id and kwargs for an evaluation: those of `run`, overridden by `--env` and `--env-arg`."""
    kwargs = parse_assignments([], env_arguments or [])["env_kwargs"]
    settings = read_run_settings(run, "--env" if env is None else None)
    return resolve_env(settings, run, env, kwargs, "--env", allow_other_env=True)


def report_truncated_episodes(result: EvaluationResult) -> None:
    if result.capped:
        print(f"{result.capped} episodes were truncated at {max(result.lengths):,} steps (--max-episode-steps).")
