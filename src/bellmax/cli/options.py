"""Options and arguments shared by several commands."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bellmax.file_io import expand_path


def format_command(name: str, *arguments: object) -> str:
    """Return the shell command that runs the subcommand `name` with this process's plugins."""
    plugins = filter(None, os.environ.get("BELLMAX_PLUGINS", "").split(os.pathsep))
    return shlex.join(["bellmax", *(f"--plugin={plugin}" for plugin in plugins), name, *map(str, arguments)])


def make_path_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, parser=expand_path, help=help_text)


def make_directory_argument(help_text: str, metavar: str = "DIR") -> Any:
    return Argument(metavar=metavar, parser=expand_path, help=help_text)


Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")]
RunDirectoryOption = Annotated[Path | None, make_path_option("DIR", "The run directory. [default: a new one in runs/]")]
RunSeed = Annotated[int | None, Option(metavar="S", help="[default: random, and printed]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the existing run in --out.")]
EnvArguments = Annotated[
    list[str] | None, Option("--env-arg", metavar="KEY=VALUE", help="One keyword argument for the env. Repeatable.")
]
SavedRun = Annotated[Path, make_directory_argument("A run directory or a saved model.")]
EvalRun = Annotated[Path, make_directory_argument("A run directory, or a saved model with --env.")]
EvalEnv = Annotated[str | None, Option(metavar="ENV", help="The env to run. [default: the run's]")]
Episodes = Annotated[int, Option(metavar="N", min=1, help="The number of episodes.")]
EpisodeSeed = Annotated[int, Option(metavar="S", min=0, help="The seed of the episodes.")]
MaxEpisodeSteps = Annotated[int | None, Option(metavar="N", min=1, help="Truncate episodes at N steps.")]
