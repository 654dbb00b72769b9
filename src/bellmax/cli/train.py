"""`bellmax train` and `bellmax resume`."""

import gc
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bellmax.cli.options import Assignments, EnvArguments, Overwrite, RunDirectoryOption, RunSeed, make_path_option
from bellmax.cli.termination import handle_sigterm
from bellmax.errors import SettingError
from bellmax.file_io import expand_path

_ALGO_HELP = (
    "dqn, c51, rainbow, qrdqn, iqn, pqn, nfq, ddpg, td3, sac, ppo, maskableppo, trpo, a2c, a3c, actorcritic, "
    "reinforce, qlearning, doubleqlearning, sarsa, expectedsarsa, or a registered algorithm."
)
CheckpointSeconds = Annotated[float | None, Option(metavar="T", help="Seconds between checkpoints. [default: 30]")]


def _set_ray_address(address: str | None) -> None:
    if address:
        os.environ["RAY_ADDRESS"] = address  # read by Ray, and inherited by the --seeds processes


RayAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT", callback=_set_ray_address, help="A Ray cluster for the actors. [default: a local one]"),
]


@handle_sigterm()
def train(
    env: Annotated[
        str, Argument(metavar="ENV", help="A Gymnasium id, an Atari game, or your own as module:id or file.py:Class.")
    ],
    algo: Annotated[str | None, Option(metavar="NAME", help=_ALGO_HELP)] = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="Such as nature-dqn or rainbow. [default: the env's]")
    ] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Env steps. [default: the preset's, or 100000]")] = None,
    seed: RunSeed = None,
    seeds: Annotated[
        int | None, Option(metavar="K", min=1, help="Train K runs, as DIR/seed-N, from --seed or 0.")
    ] = None,
    out: RunDirectoryOption = None,
    config: Annotated[Path | None, make_path_option("FILE.toml", "Settings, such as a run's settings.toml.")] = None,
    assignments: Assignments = None,
    env_arguments: EnvArguments = None,
    checkpoint_seconds: CheckpointSeconds = None,
    overwrite: Overwrite = False,
    actors: Annotated[int | None, Option(metavar="N", min=1, help="Collect steps in N Ray workers.")] = None,
    ray_address: RayAddress = None,
) -> None:
    """Train an agent, with the env's preset if it has one."""
    from bellmax.cli.run_config import build_run_config
    from bellmax.cli.train_run import run_seeds, run_training

    gc.freeze()  # each full collection, and the exit, would traverse the libraries' objects
    options = {"algo": algo, "preset": preset, "steps": steps, "seed": seed, "n_actors": actors}
    run_config = build_run_config(env, config, assignments or [], env_arguments or [], **options)
    if ray_address and not run_config.settings.get("n_actors"):
        raise SettingError("--ray-address requires --actors.")
    if seeds is None:
        run_training(run_config, out, overwrite, checkpoint_seconds)
    else:
        run_seeds(run_config, seeds, out, overwrite, checkpoint_seconds)


@handle_sigterm()
def resume(
    run: Annotated[Path, Argument(metavar="DIR", parser=expand_path, help="A run directory.")],
    env: Annotated[str | None, Option(metavar="ENV", help="Required if the run's env imports user code.")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="A new total of env steps. [default: the run's]")] = None,
    assignments: Assignments = None,
    env_arguments: EnvArguments = None,
    checkpoint_seconds: CheckpointSeconds = None,
    ray_address: RayAddress = None,
) -> None:
    """Resume a run from its last checkpoint."""
    from bellmax.checkpoints.settings_file import parse_value
    from bellmax.cli.assignments import parse_assignments
    from bellmax.cli.train_run import resume_run

    overrides = parse_assignments(assignments or [], env_arguments or []) | {"checkpoint_seconds": checkpoint_seconds}
    resume_run(run, env, parse_value(steps), overrides)
