"""`bellmax report`."""

from pathlib import Path
from typing import Annotated

from bellmax.cli.options import make_directory_argument, make_path_option

_DEFAULT_PAGE = Path("report.html")


def report(
    directories: Annotated[list[Path], make_directory_argument("Run directories, or their parents.", "DIR...")],
    out: Annotated[Path, make_path_option("PATH", "The .html file to write, or a directory for it.")] = _DEFAULT_PAGE,
) -> None:
    """Compare runs on one HTML page, with PNG figures beside it."""
    from bellmax.reports.generation import report as write_report

    result = write_report(*directories, out=out)
    print(*result.findings, f"The report is {result.page}, and its figures are in {result.figures}", sep="\n")
