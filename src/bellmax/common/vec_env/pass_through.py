"""Support for VecEnv wrappers that wrap each individual env where they can, which adds no vectorization cost."""

from collections.abc import Sequence
from typing import Any

from bellmax.common.vec_env.env_classes import DummyVecEnv, SubprocVecEnv, Wrapper
from bellmax.envs.vec_env import VecEnv, VecEnvStepReturn, VecEnvWrapper, skip_identity_wrappers


class PassThroughWrapper(VecEnvWrapper):
    """Returns the results of `venv` unchanged."""

    _is_passive = True

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()

    def _mark_as_identity(self) -> None:
        self._is_identity = self._is_passive = self._is_resumable = True


def can_wrap_each_env(venv: VecEnv) -> bool:
    return type(skip_identity_wrappers(venv)) in (DummyVecEnv, SubprocVecEnv)


def wrap_each_env(venv: VecEnv, wrappers: Sequence[Wrapper]) -> VecEnv:
    """Return a VecEnv in which each env has one of `wrappers`. Requires `can_wrap_each_env(venv)`."""
    return copy_settings(venv, skip_identity_wrappers(venv).with_wrappers(wrappers))


def copy_settings(old: VecEnv, new: VecEnv) -> VecEnv:
    """Copy the pending seeds and options, and the agent settings, from `old` to `new`, and return `new`."""
    new._seeds, new.agent_settings = old.unwrapped._seeds, dict(old.agent_settings)
    new.set_options(old.unwrapped._options)
    return new
