"""Records episode statistics in the format of Stable-Baselines3's monitor.csv."""

import json
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.common.csv_cells import escape_cell, unescape_cell
from bellmax.errors import EnvError
from bellmax.file_io import PathLike, append_bytes, expand_path, format_csv, to_absolute_path, write_atomically
from bellmax.unsupported import UnsupportedError

_FILE_SUFFIX = "monitor.csv"


def get_monitor_path(name: PathLike) -> Path:
    """Return the absolute path of the monitor file for `name`, which is a directory, a prefix or the file itself."""
    path = to_absolute_path(name)
    if path.is_dir() or str(name).endswith(("/", os.sep)):
        return path / _FILE_SUFFIX
    return path if path.name.endswith(_FILE_SUFFIX) else path.with_name(f"{path.name}.{_FILE_SUFFIX}")


class MonitorFile:
    """A monitor file with the columns `r`, `l`, `t` and `columns`. `spec` is the env's, or None."""

    def __init__(self, name: PathLike, start_time: float, spec: Any, columns: tuple[str, ...], overwrite: bool) -> None:
        self._path = get_monitor_path(name)
        if overwrite or not self._path.exists():
            metadata = json.dumps({"t_start": start_time, "env_id": str(spec and spec.id)})
            write_atomically(self._path, f"#{metadata}\n".encode())
            self.append_row(["r", "l", "t", *columns])

    def append_row(self, row: Iterable[Any]) -> None:
        append_bytes(self._path, format_csv([map(escape_cell, row)], "\r\n").encode())


def make_episode_record(score: float, length: int, seconds: float, columns: dict[str, Any]) -> dict[str, Any]:
    """Return the value of `info["episode"]`."""
    return {"r": round(score, 6), "l": length, "t": round(seconds, 6), **columns}


def _to_float(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        return math.nan  # the adapter reports the invalid reward, with the env's index


class Monitor(gym.Wrapper):
    """A wrapper that records the return, length and end time of each episode.

    The final info of an episode gets the entry "episode", a dict of the return `r`, the length `l` in steps, and the
    time `t` in seconds since the wrapper was created.

    Args:
        env: The env to wrap.
        filename: A directory, or a file name to which ".monitor.csv" is appended if it is missing. If None, no file
            is written.
        allow_early_resets: Whether `reset` may be called before the episode has ended.
        reset_keywords: The keyword arguments that each `reset` requires, which are recorded as additional columns.
        info_keywords: The keys of the final info to record as additional columns.
        override_existing: Whether to replace an existing file instead of appending to it.
    """

    def __init__(
        self,
        env: gym.Env,
        filename: PathLike | None = None,
        allow_early_resets: bool = True,
        reset_keywords: tuple[str, ...] = (),
        info_keywords: tuple[str, ...] = (),
        override_existing: bool = True,
    ) -> None:
        super().__init__(env)
        self.t_start, self.info_keywords = time.time(), tuple(info_keywords)
        self.allow_early_resets, self.reset_keywords = allow_early_resets, tuple(reset_keywords)
        self.total_steps, self.current_episode_return, self.current_episode_length = 0, 0.0, 0
        self.current_reset_info: dict[str, Any] = {}
        self.needs_reset = True
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self.episode_times: list[float] = []
        self._file = None
        if filename is not None:
            columns = self.reset_keywords + self.info_keywords
            self._file = MonitorFile(filename, self.t_start, env.spec, columns, override_existing)

    def reset(self, **kwargs: Any) -> Any:
        if not (self.allow_early_resets or self.needs_reset):
            raise EnvError("reset was called during an episode, but this Monitor has allow_early_resets=False.")
        for name in self.reset_keywords:
            if kwargs.get(name) is None:
                raise EnvError(f"reset requires the keyword argument {name!r}, which is in Monitor's reset_keywords.")
            self.current_reset_info[name] = kwargs[name]
        self.current_episode_return, self.current_episode_length, self.needs_reset = 0.0, 0, False
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.current_episode_return += reward if type(reward) is float else _to_float(reward)
        self.current_episode_length += 1
        self.total_steps += 1
        if terminated or truncated:
            score, length, seconds = (
                self.current_episode_return,
                self.current_episode_length,
                time.time() - self.t_start,
            )
            columns = self.current_reset_info | {name: info[name] for name in self.info_keywords}
            info = {**(info or {}), "episode": make_episode_record(score, length, seconds, columns)}
            self.episode_returns.append(score)
            self.episode_lengths.append(length)
            self.episode_times.append(seconds)
            self.needs_reset = True
            if self._file:
                self._file.append_row(info["episode"].values())
        return obs, reward, terminated, truncated, info

    def get_total_steps(self) -> int:
        """Return the number of steps, summed over all episodes."""
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        """Return the undiscounted return of each finished episode."""
        return self.episode_returns

    def get_episode_lengths(self) -> list[int]:
        """Return the number of steps of each finished episode."""
        return self.episode_lengths

    def get_episode_times(self) -> list[float]:
        """Return the end time of each finished episode, in seconds since the wrapper was created."""
        return self.episode_times


def get_monitor_files(path: PathLike) -> list[str]:
    """Return the paths of the monitor files in the directory `path`, sorted."""
    return sorted(map(str, expand_path(path).glob(f"*{_FILE_SUFFIX}")))


def load_results(path: PathLike) -> Any:
    """Load the episodes of every monitor file in a directory.

    Args:
        path: The directory that contains the `*monitor.csv` files.

    Returns:
        A pandas DataFrame with the columns `r`, `l` and `t`, and any `info_keywords`. It is sorted by `t`, the
        seconds since the earliest monitor started.

    Raises:
        FileNotFoundError: If the directory has no monitor file.
        ImportError: If pandas is not installed.
    """
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise UnsupportedError("load_results returns a pandas DataFrame. Run: pip install pandas") from error
    tables, starts = [], []
    for file in map(Path, get_monitor_files(path)):
        with file.open(encoding="utf-8-sig", newline="") as stream:
            starts.append(json.loads(stream.readline().removeprefix("#"))["t_start"])
            table = pandas.read_csv(stream, keep_default_na=False, na_values=["", "nan"])  # "NA" and "None" are text
        text_columns = table.select_dtypes(exclude=["number", "bool"])
        tables.append(table.assign(**text_columns.map(unescape_cell)).rename(columns=unescape_cell))
    if not tables:
        raise FileNotFoundError(f"{path} has no file named *{_FILE_SUFFIX}. Pass filename to Monitor.")
    shifted = [table.assign(t=table.t + (start - min(starts))) for table, start in zip(tables, starts, strict=True)]
    return pandas.concat([table for table in shifted if len(table)] or shifted).sort_values("t").reset_index()
