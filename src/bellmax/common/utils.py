"""Seeding, schedules, devices and the small helpers of Stable-Baselines3's `common.utils`."""

import platform
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax import __version__, schedules
from bellmax.agents.base import BaseAgent
from bellmax.common.logger import HumanOutputFormat, Logger, configure
from bellmax.envs.observations import pack_observation
from bellmax.envs.spaces import make_encoding
from bellmax.errors import EnvError
from bellmax.file_io import PathLike, to_absolute_path
from bellmax.global_generators import seed_global_generators
from bellmax.loggers.tensorboard import find_last_number, make_numbered_directory
from bellmax.training.devices import find_device, list_gpus
from bellmax.unsupported import make_module_getattr

__getattr__ = make_module_getattr(__name__)


def set_random_seed(seed: int, using_cuda: bool = False) -> None:
    """Seed Python's and NumPy's global generators, and every agent that is later created with `seed=None`.

    Args:
        seed: The seed.
        using_cuda: Ignored.
    """
    seed_global_generators(seed)
    BaseAgent.seed_source = random.Random(seed)


@dataclass(frozen=True)
class LinearSchedule:
    """A function of the remaining progress, which decreases from 1 to 0. `get_linear_fn` is the same class.

    Args:
        start: The value at the start of training.
        end: The final value.
        end_fraction: The fraction of training after which the value stays at `end`.
    """

    start: float
    end: float
    end_fraction: float

    def __call__(self, progress_remaining: float) -> float:
        progress = np.float64(1 - progress_remaining)
        return float(schedules.interpolate_linear(self.start, self.end, self.end_fraction, progress))


@dataclass(frozen=True)
class ConstantSchedule:
    """A schedule whose value is always `val`. `constant_fn` is the same class."""

    val: float

    def __call__(self, progress_remaining: float) -> float:
        return self.val


class FloatSchedule:
    """A schedule that returns floats, from a number or another schedule. `get_schedule_fn` is the same class."""

    def __init__(self, value_schedule: float | Callable[[float], float]) -> None:
        self.value_schedule = value_schedule if callable(value_schedule) else ConstantSchedule(float(value_schedule))

    def __call__(self, progress_remaining: float) -> float:
        return float(self.value_schedule(progress_remaining))

    def __repr__(self) -> str:
        return f"FloatSchedule({self.value_schedule!r})"


get_linear_fn, constant_fn, get_schedule_fn = LinearSchedule, ConstantSchedule, FloatSchedule


def get_device(device: Any = "auto") -> Any:
    """Return a JAX device, which an agent accepts as `device`. Its `platform` is "cpu" or "gpu".

    Args:
        device: "cpu", "auto", "cuda", "cuda:N" or a JAX device. Without a GPU, "auto" and "cuda" select the CPU.

    Raises:
        SettingError: If the name is unknown.
    """
    if device == "auto":
        return next(iter(list_gpus()), None) or find_device("cpu")
    return find_device("cpu" if str(device).startswith("cuda") and not list_gpus() else device)


def get_system_info(print_info: bool = True) -> tuple[dict[str, str], str]:
    """Return the versions that a bug report needs, as a dict and as text. `print_info` also prints the text."""
    versions = {"OS": platform.platform(), "Python": platform.python_version(), "Bellmax": __version__}
    versions |= {name: metadata.version(name) for name in ("JAX", "Flax", "Numpy", "Cloudpickle", "Gymnasium")}
    versions["GPU Enabled"] = str(bool(list_gpus()))
    text = "".join(f"- {name}: {version}\n" for name, version in versions.items())
    if print_info:
        print(text)
    return versions, text


def get_latest_run_id(log_path: PathLike = "", log_name: str = "") -> int:
    """Return the highest N for which `<log_path>/<log_name>_N` exists, or 0."""
    return find_last_number(to_absolute_path(log_path), log_name)


def configure_logger(
    verbose: int = 0, tensorboard_log: PathLike | None = None, tb_log_name: str = "", reset_num_timesteps: bool = True
) -> Logger:
    """Create a logger for `set_logger`.

    Args:
        verbose: 1 or more prints tables.
        tensorboard_log: The parent of the TensorBoard directory `<tb_log_name>_N`, or None for no files.
        tb_log_name: The name of the run.
        reset_num_timesteps: Whether to increment N. False continues the last directory.
    """
    if tensorboard_log is None:
        return Logger(None, [HumanOutputFormat(sys.stdout)] if verbose else [])
    directory = make_numbered_directory(to_absolute_path(tensorboard_log) / (tb_log_name or "run"), reset_num_timesteps)
    return configure(directory, ["stdout", "tensorboard"] if verbose else ["tensorboard"])


def safe_mean(arr: Any) -> float:
    """Return the mean of `arr`, or NaN without a warning if it is empty."""
    return float(np.mean(arr)) if len(arr) else np.nan


def explained_variance(y_pred: np.ndarray, y_true: np.ndarray) -> float:
    """Return 1 - Var(`y_true` - `y_pred`) / Var(`y_true`) for two vectors, or NaN if `y_true` is constant."""
    if np.ndim(y_true) != 1 or np.shape(y_pred) != np.shape(y_true):
        raise ValueError(f"y_pred and y_true must be vectors of one length: {np.shape(y_pred)} and {np.shape(y_true)}.")
    variance = np.var(y_true)
    return float(1 - np.var(np.subtract(y_true, y_pred)) / variance) if variance else np.nan


def zip_strict(*iterables: Iterable[Any]) -> Iterable[tuple[Any, ...]]:
    """Like `zip`, but raise a `ValueError` if the lengths of `iterables` differ."""
    return zip(*iterables, strict=True)


def check_for_correct_spaces(env: Any, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Raise an `EnvError` unless the spaces of `env` equal `observation_space` and `action_space`."""
    for name, expected in (("observation_space", observation_space), ("action_space", action_space)):
        if getattr(env, name) != expected:
            raise EnvError(f"The env's {name} is {getattr(env, name)}, but {expected} is expected.")


def check_shape_equal(space1: spaces.Space, space2: spaces.Space) -> None:
    """Raise an `EnvError` if two `Box` spaces, also inside `Dict` spaces, have different shapes or keys."""
    if isinstance(space1, spaces.Dict):
        if not isinstance(space2, spaces.Dict) or set(space1) != set(space2):
            raise EnvError(f"The spaces must have the same keys, but are {space1} and {space2}.")
        for key in space1:
            check_shape_equal(space1[key], space2[key])
    elif isinstance(space1, spaces.Box) and space1.shape != space2.shape:
        raise EnvError(f"The spaces must have the same shape, but have {space1.shape} and {space2.shape}.")


def is_vectorized_observation(observation: Any, observation_space: spaces.Space) -> bool:
    """Return whether `observation` is a batch, as `predict` decides it. An invalid one raises an `EnvError`."""
    encoding = make_encoding(observation_space)
    return pack_observation(encoding, observation).shape != encoding.shape


is_vectorized_box_observation = is_vectorized_dict_observation = is_vectorized_observation
is_vectorized_discrete_observation = is_vectorized_multidiscrete_observation = is_vectorized_observation
is_vectorized_multibinary_observation = is_vectorized_observation
