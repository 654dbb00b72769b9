"""Trains one configuration with several seeds in a process pool, each in its own run directory."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from bellmax.agents.agent import Agent
from bellmax.algorithms.registry import USER_ALGORITHMS, get_agent_class, load, register_algorithm
from bellmax.checkpoints.model_file import MODEL_FILE
from bellmax.checkpoints.run_directory import SETTINGS_FILE, get_seed_directory, list_seed_directories
from bellmax.checkpoints.settings_file import format_config
from bellmax.envs.make import is_env_factory
from bellmax.errors import SettingError
from bellmax.experiments.pool import Job, ProcessPool
from bellmax.experiments.resuming import close_envs, resume
from bellmax.file_io import PathLike, expand_path, write_atomically
from bellmax.training.run import RunRecorder
from bellmax.validation import make_int_validator, make_setting_error, validate_seed, validate_steps

ResultHandler = Callable[[Path, dict[str, Any]], None]  # takes a finished run's directory and metrics


def train_seeds(
    agent: type[Agent],
    env: Any,
    total_timesteps: int,
    seeds: int | Iterable[int],
    out: PathLike | None = None,
    *,
    policy: Any = "auto",
    overwrite: bool = False,
    **settings: Any,
) -> list[Any]:
    """Train one agent per seed, in parallel processes.

    Args:
        agent: The agent class, such as `DQN`. A user-defined algorithm must be registered.
        env: The env, in any form that `agent` accepts.
        total_timesteps: The number of transitions per seed.
        seeds: Distinct seeds, or a count of consecutive seeds that start at the setting `seed` (0 by default).
        out: The output directory. Seed N is written to `out/seed-N`. None uses a temporary directory.
        policy: The agent's `policy` argument.
        overwrite: Whether to replace existing runs with the same seeds.
        **settings: Other keyword arguments of `agent`.

    Returns:
        The trained agents in the order of `seeds`, without envs.

    Raises:
        SettingError: If an argument is invalid, or `out` contains other runs.
    """
    with tempfile.TemporaryDirectory() if out is None else contextlib.nullcontext(out) as root:
        directories = prepare_runs(agent, env, total_timesteps, seeds, Path(root), overwrite, policy=policy, **settings)
        torso = {} if isinstance(policy, str) else {"policy": policy}
        options = {name: settings[name] for name in ("env_kwargs", "device", "tensorboard_log") if name in settings}
        train_runs(directories, env, torso | options)
        return [load(directory, **torso) for directory in directories]


def prepare_runs(
    agent: type[Agent], env: Any, steps: int, seeds: int | Iterable[int], out: Path, overwrite: bool, **settings: Any
) -> list[Path]:
    """Create one run directory per seed with its settings file, from which `resume` can start the run."""
    first_seed = make_int_validator(0, 2**62)("seed", settings.pop("seed", None) or 0)
    if not isinstance(seeds, Iterable):
        seeds = range(first_seed, first_seed + make_int_validator(1, 10_000)("seeds", seeds))
    seed_list = [validate_seed("Each seed", seed) for seed in seeds]
    if len(set(seed_list)) < max(len(seed_list), 1):
        raise make_setting_error("seeds", "a count, or one or more distinct seeds", seeds)
    steps, model = validate_steps("total_timesteps", steps), agent(env=env, **settings)
    if model.trainer.env_adapter and is_env_factory(env):
        close_envs(model)
    get_agent_class(model.algorithm_name)  # raises if the workers could not find the class by name
    directories = [get_seed_directory(out, seed) for seed in seed_list]
    if other_runs := sorted(set(list_seed_directories(out)) - set(directories)):
        raise SettingError(f"{other_runs[0]} belongs to another batch of seeds. Choose another directory.")
    if (expand_path(out) / MODEL_FILE).exists():
        raise SettingError(f"{out} holds a single run. Choose another directory for a batch of seeds.")
    with contextlib.ExitStack() as stack:  # an error rolls back every directory
        for seed, directory in zip(seed_list, directories, strict=True):
            stack.enter_context(RunRecorder(directory, None)).start_new_run(overwrite)
            write_atomically(directory / SETTINGS_FILE, format_config(model, steps, seed=seed).encode())
    return directories


def train_runs(directories: list[Path], env: Any, options: Mapping, on_result: ResultHandler = lambda *_: None) -> None:
    """Resume each run to its end. A failure does not stop the other runs; the first one is raised afterwards."""
    failures: list[Exception] = []

    def handle_result(directory: Path, get_metrics: Callable[[], dict[str, Any]]) -> None:
        try:
            on_result(directory, get_metrics())
        except Exception as error:
            error.add_note(f"In the run {directory}")
            failures.append(error)

    resume_run = partial(_resume_run, env=env, options=dict(options), algorithms=USER_ALGORITHMS)
    with ProcessPool(env, len(directories)) as pool:
        pool.run_jobs(Job(partial(resume_run, path.absolute()), partial(handle_result, path)) for path in directories)
    if failures:
        raise failures[0]


def _resume_run(directory: Path, env: Any, options: dict[str, Any], algorithms: dict[str, Any]) -> dict[str, Any]:
    for name, agent_class in algorithms.items():  # the worker has not run the script that registered them
        register_algorithm(name, agent_class)
    model = resume(directory, env, **options)  # it closes its envs if it raises
    metrics = model.metrics()
    close_envs(model)
    return metrics
