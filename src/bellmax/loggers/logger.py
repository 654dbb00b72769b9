"""The Stable-Baselines3 logger: collects values by key, and writes them to its output formats at each `dump`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np

ExcludedFormats = Mapping[str, tuple[str, ...]]  # for each key, the output formats that omit it
DEBUG, INFO, WARN, ERROR, DISABLED = 10, 20, 30, 40, 50


class Image(NamedTuple):
    """An image for `Logger.record`. Only TensorBoard writes it.

    Attributes:
        image: Pixel array: uint8 in [0, 255], or float in [0, 1].
        dataformats: Axis order, such as "HWC", "CHW" or "HW".
    """

    image: Any
    dataformats: str


class Video(NamedTuple):
    """A batch of videos for `Logger.record`. Only TensorBoard writes it, with the videos side by side.

    Attributes:
        frames: Pixel array of shape (videos, frames, channels, height, width): uint8 in [0, 255], or float in [0, 1].
        fps: Frames per second.
    """

    frames: Any
    fps: float


class Figure(NamedTuple):
    """A Matplotlib figure for `Logger.record`. Only TensorBoard writes it.

    Attributes:
        figure: The figure.
        close: Whether to close the figure after it is written.
    """

    figure: Any
    close: bool


class HParam(NamedTuple):
    """Hyperparameters for `Logger.record`, shown in TensorBoard's HPARAMS tab.

    Attributes:
        hparam_dict: Hyperparameter values by name.
        metric_dict: The metrics to show beside them, by tag.
    """

    hparam_dict: Mapping[str, Any]
    metric_dict: Mapping[str, float]


def is_number(value: Any) -> bool:
    return not isinstance(value, str | tuple | list) and np.ndim(value) == 0 and hasattr(value, "__float__")


def filter_values(values: Mapping[str, Any], excluded: ExcludedFormats, output_format: str) -> dict[str, Any]:
    """Return the entries of `values` that `excluded` does not omit from `output_format`."""
    return {name: value for name, value in values.items() if output_format not in excluded.get(name, ())}


class KVWriter:
    """Base class of a logger's output formats. Override `write`."""

    def write(self, key_values: dict[str, Any], key_excluded: ExcludedFormats, step: int = 0) -> None:
        """Write one dump.

        Args:
            key_values: The values recorded since the previous dump.
            key_excluded: For each key, the names of the output formats that must omit it.
            step: The step of the dump; during training, the transition count.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Release any open files."""


class Logger:
    """Collects values by key, and writes them to each output format at `dump`.

    Args:
        folder: The log directory that `get_dir` returns, or None.
        output_formats: The writers that receive each dump.
    """

    def __init__(self, folder: str | None, output_formats: list[KVWriter]) -> None:
        self.dir, self.output_formats = folder, output_formats
        self.get_live_values: Callable[[], dict[str, float]] = dict  # the agent's metrics, computed on demand
        self.level = INFO
        self._values: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self._excluded: dict[str, tuple[str, ...]] = {}

    @property
    def name_to_value(self) -> dict[str, Any]:
        """The values recorded since the last dump and the agent's latest metrics. Missing keys are 0."""
        return defaultdict(float, self.get_live_values() | self._values)

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        """Record a value for the next dump, replacing any earlier value of `key`.

        Args:
            key: The tag, such as "train/loss".
            value: A number, string, array (for a histogram), `Image`, `Video`, `Figure` or `HParam`.
            exclude: The output formats that omit it: "stdout", "log", "csv", "json" or "tensorboard".
        """
        self._values[key] = value
        self._excluded[key] = (exclude,) if isinstance(exclude, str) else tuple(exclude or ())

    def record_mean(self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None) -> None:
        """Like `record`, but the next dump has the mean of the values of `key`. A `value` of None is ignored."""
        if value is not None:
            count = self._counts[key] = self._counts.get(key, 0) + 1
            mean = self._values.get(key, 0.0)
            self.record(key, mean + (value - mean) / count, exclude)

    def dump(self, step: int = 0) -> None:
        """Write the recorded values to each output format at `step`, and clear them."""
        values, excluded = self._values, self._excluded
        self._values, self._counts, self._excluded = {}, {}, {}
        for output in self.output_formats if values and self.level != DISABLED else ():
            output.write(values, excluded, step)

    def set_level(self, level: int) -> None:
        """Set the lowest level that `log` prints: DEBUG, INFO, WARN or ERROR. DISABLED also discards each dump."""
        self.level = level

    def log(self, *args: Any, level: int = INFO) -> None:
        """Print `args` to standard output if `level` is enabled. `debug`, `info`, `warn` and `error` set `level`."""
        if level >= self.level:
            print(*args)

    debug = partialmethod(log, level=DEBUG)
    info = partialmethod(log, level=INFO)
    warn = partialmethod(log, level=WARN)
    error = partialmethod(log, level=ERROR)

    def get_dir(self) -> str | None:
        """Return the log directory, or None."""
        return self.dir

    def close(self) -> None:
        """Close every output format."""
        for output in self.output_formats:
            output.close()
