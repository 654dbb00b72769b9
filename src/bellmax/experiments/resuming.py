"""Resumes a training run from its run directory."""

import contextlib
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.algorithms.registry import get_agent_class, load_saved
from bellmax.buffers.transfer import Chunk
from bellmax.callbacks.base import Callbacks, iter_callbacks
from bellmax.checkpoints import checkpoint_files, model_file, settings_file
from bellmax.checkpoints.checkpoint_files import Checkpoint
from bellmax.checkpoints.run_directory import SETTINGS_FILE, list_checkpoint_files
from bellmax.checkpoints.settings_edits import find_edits
from bellmax.envs.make import EnvLike, is_env_factory
from bellmax.envs.training_wrappers import TrainingWrappers
from bellmax.errors import DamagedFileError, ModelFileError, SettingError
from bellmax.file_io import PathLike, expand_path
from bellmax.training.run import CheckpointPosition, RunRecorder
from bellmax.validation import validate_steps


def resume(
    path: PathLike,
    env: EnvLike | None = None,
    *,
    total_timesteps: int | None = None,
    callback: Callbacks = None,
    progress_bar: bool = False,
    checkpoint_seconds: float | None = None,
    **options: Any,
) -> Any:
    """Restore a run from its newest intact checkpoint, and train it to its last step.

    Args:
        path: The run directory.
        env: The training env. Required unless the run used an env id that imports no code.
        total_timesteps: The transition count at which the run ends. None keeps the run's value.
        callback: Callbacks, as in `learn`. A checkpoint does not store them.
        progress_bar: Whether to show a progress bar.
        checkpoint_seconds: Interval between checkpoints, in seconds. None keeps the run's value.
        **options: Settings and the other options of `load`. They override edits to the run's settings.toml, and
            the resolved settings are written back to that file.

    Returns:
        The trained agent.

    Raises:
        FileNotFoundError: `path` has neither settings.toml nor a checkpoint.
        SettingError: The directory is locked, `env` is required, or a setting or `total_timesteps` is invalid.
        ModelFileError: Every saved file is damaged, or the saved arrays do not match the settings.
    """
    directory = expand_path(path)
    if not (list_checkpoint_files(directory) or (directory / SETTINGS_FILE).is_file()):
        raise FileNotFoundError(f"No run at {path}: it has no {SETTINGS_FILE} and no checkpoints.")
    env_option = "--env in the command, or env= in Python"
    table = settings_file.read_run_settings(directory, env_option if env is None else None)
    user_kwargs = options.get("env_kwargs") or {}
    env, options["env_kwargs"] = settings_file.resolve_env(table, directory, env, user_kwargs, env_option)
    with RunRecorder(directory, checkpoint_seconds) as run, contextlib.ExitStack() as on_error:
        builder = _ModelBuilder(directory / SETTINGS_FILE, table, env, options, on_error)
        model, last_step = _restore_model(run.directory.path, builder)
        if model is None:  # the run stopped before its first checkpoint
            run.start_from_settings()
            model, last_step = builder.build_from_settings()
        last_step = validate_steps("total_timesteps", last_step if total_timesteps is None else total_timesteps)
        if last_step < model.num_timesteps:
            raise SettingError(f"total_timesteps={last_step}, but the run is already at step {model.num_timesteps:,}.")
        if table.get("tensorboard_log") and "tensorboard_log" not in options and not model.training_logger.log_id:
            warnings.warn(
                f"{directory / SETTINGS_FILE} names a tensorboard_log, but a run's files cannot choose where to write. "
                "To log, pass it again: --set tensorboard_log=DIR in the command, or tensorboard_log= in Python.",
                stacklevel=2,
            )
        model.training_logger.reopen_log(model, directory)
        model.run_training(last_step, list(iter_callbacks(callback)), progress_bar, run, restart=False)
        on_error.pop_all()
    return model


def close_envs(model: Any) -> None:
    """Close the training envs of `model`."""
    model.trainer.env_adapter.close()


class _ModelBuilder(NamedTuple):
    """Builds a run's agent. `options` override the edits in `table` (settings.toml), which override saved values."""

    settings_path: Path
    table: dict[str, Any]
    env: Any
    options: dict[str, Any]
    on_error: contextlib.ExitStack  # closes the envs that were created from a factory

    def build_model(self, saved: model_file.ModelFile, chunks: Iterable[Chunk | None] | None) -> tuple[Any, int]:
        """Return the agent and the step at which its run ends. With `chunks`, restore its training state too."""
        TrainingWrappers.from_metadata(saved.description).restore_env(self.env)
        edits = find_edits(self.settings_path, self.table, saved.description)
        try:
            model = load_saved(saved, self.env, **self._select_settings(saved, edits) | self.options)
            self._register_cleanup(model)
            if chunks is not None:
                model.trainer.restore_checkpoint(saved, chunks)
        except (SettingError, ModelFileError) as error:
            if not edits:
                raise
            raise type(error)(f"{error} Edited in {self.settings_path}: {', '.join(edits)}.") from error
        return model, edits.get("steps", saved.description["total_steps"])

    def _select_settings(self, saved: model_file.ModelFile, edits: dict[str, Any]) -> dict[str, Any]:
        """Return the edits that are settings. Any other option of `load` is rejected as an unknown setting."""
        settings = dict(edits)
        if "steps" in settings:
            validate_steps("steps", settings.pop("steps"))
        if immutable_names := settings.keys() & {"algo", "policy"}:
            raise SettingError(f"{' and '.join(sorted(immutable_names))} cannot change during a run.")
        algorithm_name = saved.description["algorithm"]
        return get_agent_class(algorithm_name).defaults.flatten_keywords(settings, ()) if settings else {}

    def build_from_settings(self) -> tuple[Any, Any]:
        """Return an untrained agent built from settings.toml, and the step at which its run ends."""
        if not {"algo", "steps", "seed"} <= self.table.keys():
            raise SettingError(
                f"{self.settings_path} is incomplete, and the run has no checkpoint. No training is lost: "
                "start it again with --overwrite in the command, or overwrite=True in Python."
            )
        settings_file.pop_env_kwargs(self.table, self.options["env_kwargs"])
        settings: dict[str, Any] = self.table | {"tensorboard_log": None} | self.options  # a saved path is untrusted
        algo, policy, last_step, _ = (settings.pop(name, None) for name in ("algo", "policy", "steps", "env"))
        agent_class = get_agent_class(str(algo))
        if missing := [name for name in agent_class.defaults.list_names() if name not in settings]:
            warnings.warn(f"{self.settings_path} lacks {', '.join(missing)}, which take their defaults.", stacklevel=3)
        model = agent_class(policy=policy or "auto", env=self.env, **settings)
        self._register_cleanup(model)
        return model, last_step

    def _register_cleanup(self, model: Any) -> None:
        if is_env_factory(self.env):
            self.on_error.callback(close_envs, model)


def _restore_model(directory: Path, builder: _ModelBuilder) -> tuple[Any, Any]:
    """Return the agent and the step at which its run ends, or (None, None) if `directory` has no saved model."""
    load_errors: list[DamagedFileError] = []
    candidates = []
    for file in list_checkpoint_files(directory):
        try:
            candidates.append(checkpoint_files.read_checkpoint(file))
        except DamagedFileError as error:
            if not candidates:
                load_errors.append(error)

    for index, (checkpoint, saved) in enumerate(candidates):
        if _should_skip_checkpoint(checkpoint, [older for older, _ in candidates[index + 1 :]], load_errors):
            continue
        missing_segments: list[DamagedFileError] = []
        chunks = (checkpoint_files.read_segment(file, missing_segments) for file in checkpoint.get_segment_files())
        model, last_step = builder.build_model(saved, chunks)
        if load_errors:
            _back_up_newer_model(directory, step := model.num_timesteps)
            warnings.warn(f"{load_errors[0]} Falling back to the checkpoint at step {step:,}.", stacklevel=3)
        for segment_error in missing_segments:
            warnings.warn(f"{segment_error} The replay buffer omits the transitions of this segment.", stacklevel=3)
        checkpoint = checkpoint._replace(has_missing_segments=bool(missing_segments))
        seconds, interval = (saved.description["run"][key] for key in ("seconds", "checkpoint_seconds"))
        model.trainer.checkpoint_position = CheckpointPosition(checkpoint, seconds, interval)
        return model, last_step

    if candidates:
        weights_only = candidates[0][1]
    elif (directory / model_file.MODEL_FILE).is_file():
        weights_only = model_file.read_file(directory / model_file.MODEL_FILE)
    elif load_errors:
        raise load_errors[0]
    else:
        return None, None
    model, last_step = builder.build_model(weights_only, None)
    cause = load_errors[0] if load_errors else "The run has no checkpoint."
    warnings.warn(f"{cause} Using the weights at step {model.num_timesteps:,}, with an empty replay.", stacklevel=3)
    return model, last_step


def _should_skip_checkpoint(
    checkpoint: Checkpoint, older: list[Checkpoint], load_errors: list[DamagedFileError]
) -> bool:
    """Return whether to resume from an older checkpoint instead, and add the causes to `load_errors`.

    That is so if all of `checkpoint`'s segments are damaged, or if all its new ones are and `older[0]` is intact.
    """
    errors: list[DamagedFileError] = []

    def are_all_damaged(files: list[Path]) -> bool:
        return bool(files) and not any(checkpoint_files.read_segment(file, errors) for file in files)

    files = checkpoint.get_segment_files()
    older_files = older[0].get_segment_files() if older else []
    should_skip = are_all_damaged([file for file in files if file not in older_files] or files) and (
        are_all_damaged(files) or all(checkpoint_files.read_segment(file) for file in older_files)
    )
    if should_skip:
        load_errors += errors
    return should_skip


def _back_up_newer_model(directory: Path, step: int) -> None:
    """Copy the run's model to model-STEP if it is later than `step`, as the next checkpoint overwrites it."""
    file = directory / model_file.MODEL_FILE
    with contextlib.suppress(DamagedFileError, FileNotFoundError):
        saved_step = model_file.read_file(file).description["clock"]["steps"]
        if saved_step > step:
            shutil.copyfile(file, directory / f"model-{int(saved_step)}{model_file.SUFFIX}")
