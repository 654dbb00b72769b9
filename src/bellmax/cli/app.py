"""The `bellmax` command. Each subcommand imports its implementation lazily, so that `--help` is fast."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

from bellmax import __version__
from bellmax.cli import backgammon
from bellmax.cli.evaluate import evaluate
from bellmax.cli.export import export
from bellmax.cli.lesson import lesson
from bellmax.cli.program_cache import enable_program_cache
from bellmax.cli.report import report
from bellmax.cli.train import resume, train
from bellmax.cli.tune import tune
from bellmax.cli.watch import watch
from bellmax.error_origin import is_from_env
from bellmax.errors import BellmaxError
from bellmax.loops.interrupts import ensure_keyboard_interrupt

_PLUGIN_HELP = "Code that calls register_algorithm. Repeatable."


class _EnvExceptionWrapper(Exception):
    """Wraps an env's exception, as Typer would treat an EOFError or a broken pipe as a terminal error."""


class _CommandGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (OSError, EOFError) as error:
            if is_from_env(error):
                raise _EnvExceptionWrapper(error) from error
            raise


app = typer.Typer(
    cls=_CommandGroup, add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.add_typer(backgammon.app, name="backgammon")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bellmax {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
    plugins: Annotated[list[str] | None, Option("--plugin", metavar="FILE.py|MODULE", help=_PLUGIN_HELP)] = None,
) -> None:
    """Fast reinforcement learning. Try: bellmax train CartPole-v1"""
    if plugins:  # an environment variable, so that worker processes inherit it
        os.environ["BELLMAX_PLUGINS"] = os.pathsep.join([os.environ.get("BELLMAX_PLUGINS", ""), *plugins])


app.command()(train)
app.command()(resume)
app.command("eval")(evaluate)
app.command()(report)
app.command()(tune)
app.command()(watch)
app.command()(export)
app.command()(lesson)


def main() -> None:
    """Run the command. A `BellmaxError` or `OSError` prints one line and exits with status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    enable_program_cache()
    try:
        with ensure_keyboard_interrupt():
            app(prog_name="bellmax")
        return
    except _EnvExceptionWrapper as wrapper:
        env_exception = wrapper.args[0]
    except (BellmaxError, OSError) as error:
        print(f"Error: {str(error) or type(error).__name__}", file=sys.stderr)
        sys.exit(2)
    raise env_exception  # with its traceback, which the env's author needs
