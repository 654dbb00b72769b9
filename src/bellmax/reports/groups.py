"""Groups the runs that differ only in their seed, and names the groups."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bellmax.checkpoints.run_directory import is_seed_directory
from bellmax.reports.records import RETURN, RunRecord, ScoreColumns, select_score_columns


@dataclass(eq=False)
class RunGroup:
    runs: list[RunRecord]
    method: str = ""  # the algorithm, plus the settings that distinguish the group on its env
    name: str = ""
    score_columns: ScoreColumns = RETURN  # the same for all groups of an env

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def get_final_scores(self, columns: ScoreColumns | None = None) -> np.ndarray:
        """Return the last score of each run that has one. `columns` defaults to `score_columns`."""
        series = (run.get_scores(columns or self.score_columns) for run in self.runs)
        return np.array([scores[-1] for scores in series if len(scores)])


def group_runs_by_env(records: Sequence[RunRecord]) -> dict[str, list[RunGroup]]:
    """Group `records` by env and settings. A repeated seed is no independent sample, so it starts another group."""
    groups_by_key: dict[str, dict[Any, RunGroup]] = defaultdict(dict)
    occurrences: Counter[Any] = Counter()
    for record in records:
        settings = repr(sorted(record.settings.items()))
        run = record.env, settings, repr(record.seed)
        occurrences[run] += record.seed is not None
        groups_by_key[record.env].setdefault((settings, occurrences[run]), RunGroup([])).runs.append(record)
    by_env = {env: list(groups.values()) for env, groups in groups_by_key.items()}
    for groups in by_env.values():
        columns = select_score_columns([run for group in groups for run in group.runs])
        for group in groups:
            group.score_columns = columns
        _assign_methods(groups)
        _assign_names(groups)
    return by_env


def find_differing_settings(groups: Sequence[RunGroup]) -> list[str]:
    """Return the names of the settings that have more than one value in `groups`."""
    values = defaultdict(set)
    for group in groups:
        for name, value in ({"env_kwargs": None} | group.settings).items():
            values[name].add(repr(value))
    return [name for name, distinct in values.items() if len(distinct) > 1]


def _assign_methods(groups: Sequence[RunGroup]) -> None:
    by_algo = defaultdict(list)
    for group in groups:
        by_algo[str(group.settings.get("algo"))].append(group)
    for algo, algo_groups in by_algo.items():
        names, occurrences = find_differing_settings(algo_groups), Counter[str]()
        for group in algo_groups:
            method = " ".join([algo, *(f"{name}={group.settings.get(name)}" for name in names)])
            occurrences[method] += 1
            group.method = method if occurrences[method] == 1 else f"{method} ({occurrences[method]})"


def _assign_names(groups: Sequence[RunGroup]) -> None:
    """Name each group after its directory, without the common prefix, or after its method if it has no unique one."""
    directories = {
        group: {run.path.parent if is_seed_directory(run.path) else run.path for run in group.runs} for group in groups
    }
    group_counts = Counter(path for paths in directories.values() for path in paths)
    unique = {group: path for group, (path, *others) in directories.items() if not others and group_counts[path] == 1}
    levels = zip(*(path.parts[:-1] for path in group_counts), strict=False)
    depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels))) if len(groups) > 1 else 0
    for group in groups:
        group.name = "/".join(unique[group].parts[depth:][-2:]).lstrip("/") if group in unique else group.method
    name_counts = Counter(group.name for group in groups)
    for group in groups:
        if not group.name or name_counts[group.name] > 1:
            group.name = str(unique[group]) if group.name and group in unique else group.method
