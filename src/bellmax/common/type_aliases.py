"""The types of Stable-Baselines3's `common.type_aliases` that scripts use in annotations."""

from collections.abc import Callable
from typing import Any

from bellmax.agents.replay_view import ReplayBufferSamples
from bellmax.callbacks.base import Callbacks
from bellmax.envs.make import EnvLike
from bellmax.unsupported import make_module_getattr

DictReplayBufferSamples = ReplayBufferSamples
GymEnv = EnvLike
GymObs = Any
GymResetReturn = tuple[GymObs, dict[str, Any]]
GymStepReturn = tuple[GymObs, float, bool, bool, dict[str, Any]]
MaybeCallback = Callbacks
Schedule = Callable[[float], float]

__getattr__ = make_module_getattr(__name__)
