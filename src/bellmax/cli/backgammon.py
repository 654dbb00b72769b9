"""`bellmax backgammon`."""

from typing import Annotated

import typer
from typer import Argument, Option

from bellmax.cli.options import Assignments, Overwrite, RunDirectoryOption, RunSeed, SavedRun
from bellmax.errors import SettingError

DEFAULT_GAMES = 1_000_000

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train TD-Gammon, evaluate it, or play against it.")


@app.command()
def train(
    out: RunDirectoryOption = None,
    games: Annotated[
        int | None, Option(metavar="N", min=1, help=f"Total self-play games. [default: {DEFAULT_GAMES}]")
    ] = None,
    seed: RunSeed = None,
    assignments: Assignments = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in --out.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Train TD-Gammon by self-play."""
    from bellmax.cli.backgammon_train import resume_training, start_training

    if not resume:
        start_training(out, games or DEFAULT_GAMES, seed, assignments or [], overwrite)
    elif out is None or overwrite or assignments or seed is not None:
        raise SettingError("--resume requires --out and uses that run's settings. Only --games may change.")
    else:
        resume_training(out, games)


@app.command()
def match(
    run: SavedRun,
    opponent: Annotated[str, Argument(metavar="OPPONENT", help="Another run or model, or random.")] = "random",
    games: Annotated[int, Option(metavar="N", min=1, help="Games to play.")] = 1000,
    plies: Annotated[int, Option(metavar="P", min=1, max=2, help="Search depth.")] = 1,
    opponent_plies: Annotated[int, Option(metavar="P", min=1, max=2, help="The opponent's search depth.")] = 1,
    seed: Annotated[int, Option(metavar="S", min=0, help="The dice seed.")] = 0,
) -> None:
    """Evaluate a trained model against another, or against random moves."""
    from bellmax.backgammon.agent import TDGammon
    from bellmax.backgammon.games import MAX_TURNS

    model = TDGammon.load(run, plies=plies)
    opponent_model = None if opponent == "random" else TDGammon.load(opponent, plies=opponent_plies)
    opponent_name = f"{opponent} ({opponent_plies}-ply)" if opponent_model else "random moves"
    print(f"{run} ({plies}-ply) against {opponent_name}", flush=True)
    result = model.match(opponent_model or "random", games, seed)
    print(result)
    for verb, sign in (("won", 1), ("lost", -1)):
        single, gammons, backgammons = ((result.points == sign * points).sum() for points in (1, 2, 3))
        print(f"{verb} {single:,} single games, {gammons:,} gammons and {backgammons:,} backgammons")
    if truncated_count := (result.points == 0).sum():
        print(f"{truncated_count:,} games were truncated at {MAX_TURNS:,} turns, and count as 0 points.")


@app.command()
def play(
    run: SavedRun,
    plies: Annotated[int, Option(metavar="P", min=1, max=2, help="Search depth.")] = 2,
    seed: Annotated[int | None, Option(metavar="S", min=0, help="The dice seed. [default: random]")] = None,
    position: Annotated[
        str | None, Option(metavar="ID", help="Start from this GNU Backgammon position, with you on roll.")
    ] = None,
) -> None:
    """Play a game against a trained model."""
    from bellmax.cli.backgammon_play import run_game

    run_game(run, plies, seed, position)
