"""Episode statistics, which follow the env's monitor if it has one: a Monitor, or RecordEpisodeStatistics.

A wrapper around the monitor may change the rewards, or split one episode into segments, such as one per life.
A segment ends at each `terminated` or `truncated`. Without a monitor, each segment is an episode.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bellmax.timestep import FIRST, TRUNCATED

AttributeReader = Callable[[str], list[Any]]  # maps an attribute name to one value per env, None where it is missing


class Episode(NamedTuple):
    """The undiscounted return (`score`) and the number of steps (`length`) of an episode or a segment."""

    score: float
    length: int


class MonitorType(NamedTuple):
    marker_attribute: str  # identifies the monitor's class
    length_attribute: str
    get_length: Callable[[Any], int]  # maps the value of `length_attribute` to the current episode's length


_MONITOR_TYPES = (
    MonitorType("episode_times", "current_episode_length", int),  # Bellmax
    MonitorType("episode_times", "rewards", len),  # Stable-Baselines3
    MonitorType("length_queue", "episode_lengths", int),  # Gymnasium
)
INFO_MONITOR = MonitorType("", "current_episode_length", int)  # a VecEnv, which may report `info["episode"]`


def find_monitor_type(get_attributes: AttributeReader) -> MonitorType | None:
    """Return the type of the envs' monitors, or None if they have none."""
    for monitor_type in _MONITOR_TYPES:
        names = monitor_type.marker_attribute, monitor_type.length_attribute
        if all(any(value is not None for value in get_attributes(name)) for name in names):
            return monitor_type
    return None


def read_episode_record(info: Mapping[str, Any]) -> Episode | None:
    """Return the episode that a monitor reports in `info["episode"]`, or None."""
    record = info.get("episode")
    if isinstance(record, Mapping) and "r" in record and "l" in record:
        return Episode(float(np.asarray(record["r"]).item()), int(record["l"]))
    return None


def read_success(info: Any) -> list[bool]:
    """Return `[info["is_success"]]`, or an empty list if the episode's final `info` has no such entry."""
    return [bool(info["is_success"])] if info and info.get("is_success") is not None else []


class EpisodeTracker:
    """The statistics of the unfinished and the finished episodes of `n_envs` envs.

    Attributes:
        episode_count: The number of finished segments, which is what Stable-Baselines3 counts.
        recent_episodes: The latest finished episodes. The caller replaces the deque to set the window size.
        successes: The latest values of `info["is_success"]`.
        last_episodes: Per env, the last finished episode or segment.
        episode_returns: Per env, the return of the current segment.
        episode_lengths: Per env, the length of the current segment.
        segment_totals: Per env, the sum of the finished segments of the current episode.
    """

    monitor_type: MonitorType | None = None

    def __init__(self, n_envs: int) -> None:
        self.n_envs, self.episode_count = n_envs, 0
        self.recent_episodes: deque[Episode] = deque(maxlen=1)
        self.successes: deque[bool] = deque(maxlen=1)
        self.last_episodes = [Episode(0.0, 0)] * n_envs
        self._clear_current_episodes()

    def _clear_current_episodes(self) -> None:
        self.episode_returns, self.episode_lengths = [0.0] * self.n_envs, [0] * self.n_envs
        self.segment_totals = [Episode(0.0, 0)] * self.n_envs
        self._pending_segments: dict[int, Episode] = {}  # by env index, until it is known whether the episode ended
        self._ended_indices: list[int] = []  # the indices of the envs whose episode ended in the last step

    def record_episode(self, index: int, score: float, length: int) -> None:
        self.last_episodes[index] = episode = tuple.__new__(Episode, (score, length))  # 3 times faster than Episode()
        self.recent_episodes.append(episode)
        self.episode_count += 1

    def _end_segment(self, index: int, score: float, length: int) -> None:
        self._pending_segments[index] = self.last_episodes[index] = Episode(score, length)
        self.episode_count += 1

    def _resolve_segments(self, step_type: np.ndarray, infos: list[Any], get_attributes: AttributeReader) -> None:
        """End the episode of each pending segment if its monitor has reported it or has been reset."""
        assert self.monitor_type is not None
        for index, segment in list(self._pending_segments.items()):
            record = read_episode_record(infos[index]) if step_type[0, index] >= TRUNCATED else None
            if record is None and step_type[1, index] != FIRST:
                continue  # in NEXT_STEP mode, the reset follows in the next step
            del self._pending_segments[index]
            earlier = self.segment_totals[index]
            total = Episode(earlier.score + segment.score, earlier.length + segment.length)
            if record is None:
                progress = get_attributes(self.monitor_type.length_attribute)[index]
                if progress is not None and self.monitor_type.get_length(progress) >= total.length:
                    self.segment_totals[index] = total
                    continue
            self.segment_totals[index] = Episode(0.0, 0)
            self.last_episodes[index] = record or total
            self.recent_episodes.append(self.last_episodes[index])
            self._ended_indices.append(index)
