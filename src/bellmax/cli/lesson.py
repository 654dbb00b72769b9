"""`bellmax lesson`."""

import textwrap
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bellmax.cli.options import make_path_option
from bellmax.errors import SettingError, make_unknown_name_error
from bellmax.file_io import replace_atomically
from bellmax.lessons.catalog import TITLES, load_lesson

FORMATS = "png", "svg", "pdf"
_LINE_WIDTH = 100


def lesson(
    name: Annotated[str | None, Argument(metavar="NAME", help="Omit it to list the lessons.")] = None,
    out: Annotated[Path | None, make_path_option("FILE", "The figure: .png, .svg or .pdf. [default: NAME.png]")] = None,
    seeds: Annotated[
        int | None, Option(metavar="K", min=2, max=100_000, help="Seeds to run. [default: the lesson's]")
    ] = None,
    seed: Annotated[int, Option(metavar="S", min=0, max=10**9, help="The first seed.")] = 0,
) -> None:
    """Run a small experiment that shows one idea, and draw it."""
    if name is None:
        for key, title in TITLES.items():
            print(f"{key:<{max(map(len, TITLES))}}  {title}")
    elif name not in TITLES:
        raise make_unknown_name_error("lesson", name, TITLES)
    else:
        _run_lesson(name, out or Path(f"{name}.png"), seeds, seed)


def _print_wrapped(text: str, indent: str = "") -> None:
    print(textwrap.fill(text, _LINE_WIDTH, initial_indent=indent, subsequent_indent=indent), flush=True)


def _run_lesson(name: str, out: Path, seed_count: int | None, first_seed: int) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from bellmax.confidence_intervals import CONFIDENCE_LEVEL
    from bellmax.lessons.drawing import draw_figure, save_figure

    if out.is_dir() or (file_format := out.suffix[1:].lower()) not in FORMATS:
        raise SettingError(f"--out must be a file that ends in .{', .'.join(FORMATS)}, but got {str(out)!r}.")
    experiment, console = load_lesson(name), Console(stderr=True)
    seeds = range(first_seed, first_seed + (seed_count or experiment.seeds))
    with replace_atomically(out) as temp_path:  # an unwritable directory fails here, before the experiment
        _print_wrapped(TITLES[name])
        _print_wrapped(experiment.setup, indent="    ")
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Running", total=len(experiment.arms) * len(seeds))
            results = experiment.run_trials(seeds, after_trial=lambda: progress.advance(task))
        save_figure(draw_figure(TITLES[name], experiment.panels, results, len(seeds)), temp_path, file_format)
    level = f"{CONFIDENCE_LEVEL:.0%}"
    print(f"\nWhat the textbook expects, and what {len(seeds)} seeds show (ranges are {level} confidence intervals):")
    for claim in experiment.claims:
        claim_result = claim.evaluate_results(results)
        print()
        _print_wrapped(f"Expected: {claim_result.expectation}")
        _print_wrapped(f"{claim_result.result.value}. {claim_result.evidence}", indent="    ")
    print(f"\nThe figure is {out}")
