"""Makes a report, and puts its files in place."""

import itertools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib.style

from bellmax.errors import SettingError
from bellmax.file_io import PathLike, expand_path, write_atomically
from bellmax.generated_files import is_generated_file, is_user_file
from bellmax.plotting import render_png
from bellmax.reports.comparison import compare_across_envs, compare_groups
from bellmax.reports.diagnosis import diagnose_run
from bellmax.reports.figures import CHART_NAMES, iter_charts
from bellmax.reports.groups import RunGroup, group_runs_by_env
from bellmax.reports.page import EnvSection, RenderedChart, list_findings, render_page
from bellmax.reports.records import read_records

_MOST_ENVS_IN_FULL = 5
_FIGURE_NAME = re.compile(rf"(\d+-.*-)?({'|'.join(CHART_NAMES)})")


class Report(NamedTuple):
    page: Path
    figures: Path  # a folder
    findings: list[str]


def report(*folders: PathLike, out: PathLike = "report.html") -> Report:
    """Compare the runs in and below `folders`. `out` is the page's .html file, or a folder for it."""
    if not folders or not all(isinstance(each, str | os.PathLike) for each in folders):
        raise SettingError("report needs one or more folders of runs, each as an argument of its own.")
    path = expand_path(out)
    path = path if path.suffix.lower() in (".html", ".htm") else path / "report.html"
    folder = path.with_name(f"{path.stem}-figures")
    _refuse_to_replace([path])
    records = read_records(folders)
    by_env, verdicts = group_runs_by_env(records), {record: diagnose_run(record) for record in records}
    with matplotlib.style.context("default"), warnings.catch_warnings():  # a user's style could send names to TeX
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's tables have the name in full
        sections = [_section(*item, index >= _MOST_ENVS_IN_FULL) for index, item in enumerate(by_env.items())]
    pngs = {
        folder / f"{_prefix(section.env, index) * (len(sections) > 1)}{picture.name}.png": picture.png
        for index, section in enumerate(sections)
        for picture in section.pictures
    }
    _refuse_to_replace(list(pngs))
    for file in folder.glob("*.png"):
        if (
            file not in pngs and _FIGURE_NAME.fullmatch(file.stem) and is_generated_file(file)
        ):  # it would pass for a current one
            file.unlink()
    for file, png in pngs.items():
        write_atomically(file, png)
    write_atomically(path, render_page(sections, compare_across_envs(by_env), verdicts))
    return Report(path, folder, list_findings(verdicts))


def _section(env: str, groups: list[RunGroup], is_brief: bool) -> EnvSection:
    comparison = compare_groups(groups)
    places = {score.name: place for place, score in enumerate(comparison.scores)}
    ranked = sorted(groups, key=lambda group: places.get(group.name, len(places)))
    wanted = itertools.islice(iter_charts(env, ranked), 1 if is_brief else None)
    pictures = [RenderedChart(name, caption, render_png(figure)) for name, caption, figure in wanted]
    return EnvSection(env, ranked, comparison, pictures, is_brief)


def _prefix(env: str, index: int) -> str:
    """The number keeps apart the envs whose names differ only in what a file's name cannot hold."""
    return f"{index + 1}-{re.sub(r'[^A-Za-z0-9-]+', '_', env)[-60:]}-"


def _refuse_to_replace(paths: Sequence[Path]) -> None:
    for path in filter(is_user_file, paths):
        raise SettingError(f"{path} is not from a Bellmax report, so it stays as it is. Choose another --out.")
