"""`bellmax tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bellmax.cli.options import Assignments, EnvArguments, MaxEpisodeSteps


def tune(
    env: Annotated[str, Argument(metavar="ENV", help="As for train.")],
    algo: Annotated[str | None, Option(metavar="NAME", help="As for train.")] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help="Settings to start from. [default: the env's]")] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Env steps of each run. [default: as for train]")] = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, help="Total trials. [default: 30, or no limit with --minutes]")
    ] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Start no trial after M minutes.")] = None,
    seed: Annotated[int | None, Option(metavar="S", help="The first seed. [default: 0]")] = None,
    seeds: Annotated[int, Option(metavar="K", min=1, max=10_000, help="Seeds of each trial.")] = 3,
    fresh_seeds: Annotated[
        int, Option(metavar="K", min=2, max=10_000, help="Held-out seeds to compare the best trial and the baseline.")
    ] = 5,
    episodes: Annotated[int, Option(metavar="N", min=1, help="Evaluation episodes per run.")] = 20,
    max_episode_steps: MaxEpisodeSteps = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Study directory. [default: runs/ENV-ALGO-tune]")] = None,
    config: Annotated[Path | None, Option(metavar="FILE.toml", help="Settings to start from.")] = None,
    assignments: Assignments = None,
    searches: Annotated[
        list[str] | None,
        Option("--search", metavar="KEY=VALUES", help="Search only these, as LOW..HIGH or A,B,C. Repeatable."),
    ] = None,
    space: Annotated[Path | None, Option(metavar="FILE.toml", help="The same as --search, from a file.")] = None,
    env_arguments: EnvArguments = None,
) -> None:
    """Search for better settings, and write them as a config file for train."""
    from bellmax.checkpoints import settings_file
    from bellmax.cli.assignments import parse_settings
    from bellmax.cli.run_config import build_run_config
    from bellmax.cli.tune_study import StudyBudget, run_study

    options = {"algo": algo, "preset": preset, "steps": steps, "seed": seed}
    run_config = build_run_config(env, config, assignments or [], env_arguments or [], **options)
    specs = (settings_file.read_table(space) if space else {}) | parse_settings("--search", searches or [])
    budget = StudyBudget(trials, minutes, seeds, fresh_seeds, episodes, max_episode_steps)
    run_study(run_config, specs if space or searches else None, budget, out)
