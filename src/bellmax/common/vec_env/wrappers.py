"""Small VecEnv wrappers."""

import functools
import time
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.common.monitor import Monitor, MonitorFile, get_monitor_path, make_episode_record
from bellmax.common.vec_env.pass_through import PassThroughWrapper, can_wrap_each_env, wrap_each_env
from bellmax.envs.adapter_vec_env import AdapterVecEnv
from bellmax.envs.vec_env import (
    FINAL_OBS_KEY,
    RESET_PENDING_KEY,
    VecEnv,
    VecEnvStepReturn,
    VecEnvWrapper,
    is_builtin_layer,
    skip_identity_wrappers,
)
from bellmax.errors import EnvError
from bellmax.file_io import PathLike


class VecMonitor(PassThroughWrapper):
    """Reports each episode in `info["episode"]`, as `Monitor` does. An agent's statistics do not require it.

    Args:
        venv: The VecEnv to wrap.
        filename: As for `Monitor`. Directly around a `DummyVecEnv` or a `SubprocVecEnv`, each env has its own file,
            whose name is prefixed with its index.
        info_keywords: The keys of the final info to record as additional columns.
    """

    def __init__(self, venv: VecEnv, filename: PathLike | None = None, info_keywords: tuple[str, ...] = ()) -> None:
        super().__init__(venv)
        self.t_start, self.info_keywords = time.time(), tuple(info_keywords)
        core, file = skip_identity_wrappers(venv), None if filename is None else get_monitor_path(filename)
        if not (file or info_keywords) and isinstance(core, AdapterVecEnv) and is_builtin_layer(core):
            self._mark_as_identity()
        elif file and can_wrap_each_env(venv):
            names = [file.with_name(f"{index}.{file.name}") for index in range(self.num_envs)]
            wrappers = [functools.partial(Monitor, filename=name, info_keywords=info_keywords) for name in names]
            super().__init__(wrap_each_env(venv, wrappers))
            self._mark_as_identity()
        else:
            self._file = file and MonitorFile(file, self.t_start, None, self.info_keywords, overwrite=True)
        self._clear_totals()

    def _clear_totals(self) -> None:
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)

    def reset(self) -> Any:
        self._clear_totals()
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        _, rewards, dones, infos = result = self.venv.step_wait()
        if self._is_identity:
            for index in np.flatnonzero(dones):
                infos[index].get("episode", {}).setdefault("t", round(time.time() - self.t_start, 6))
            return result
        self._returns += rewards
        self._lengths += 1
        for index in np.flatnonzero(dones):
            info, totals = infos[index], (self._returns.item(index), self._lengths.item(index))
            columns = {name: info[name] for name in self.info_keywords}
            info["episode"] = make_episode_record(*totals, time.time() - self.t_start, columns)
            if self._file:
                self._file.append_row(info["episode"].values())
            self._returns[index], self._lengths[index] = 0, -1 if info.get(RESET_PENDING_KEY) else 0
        return result


class VecTransposeImage(PassThroughWrapper):
    """Changes nothing, since agents accept both channels-first and channels-last images.

    Args:
        venv: The VecEnv to wrap.
        skip: Ignored.
    """

    def __init__(self, venv: VecEnv, skip: bool = False) -> None:
        super().__init__(venv)
        self._mark_as_identity()


class VecExtractDictObs(VecEnvWrapper):
    """Replaces each `Dict` observation with one of its entries.

    Args:
        venv: The VecEnv to wrap.
        key: The entry's key.

    Raises:
        EnvError: If the observation space is not a `Dict` that has `key`.
    """

    def __init__(self, venv: VecEnv, key: str) -> None:
        space = venv.observation_space
        if not isinstance(space, spaces.Dict) or key not in space.spaces:
            raise EnvError(f"VecExtractDictObs requires a Dict observation space with key={key!r}, but got {space}.")
        super().__init__(venv, space[key])
        self.key = key

    def reset(self) -> Any:
        return self.venv.reset()[self.key]

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if FINAL_OBS_KEY in info:
                info[FINAL_OBS_KEY] = info[FINAL_OBS_KEY][self.key]
        return obs[self.key], rewards, dones, infos


class VecCheckNan(PassThroughWrapper):
    """Reports NaN and infinite actions, observations and rewards. Agents check these without it.

    Args:
        venv: The VecEnv to wrap.
        raise_exception: Whether to raise `EnvError`, a `ValueError`, instead of warning.
        warn_once: Whether to stop checking after the first warning.
        check_inf: Whether to report infinities.
    """

    _is_resumable = True

    def __init__(
        self, venv: VecEnv, raise_exception: bool = False, warn_once: bool = True, check_inf: bool = True
    ) -> None:
        super().__init__(venv)
        self.raise_exception, self.warn_once, self.check_inf = raise_exception, warn_once, check_inf
        self._has_warned = False
        self._last_obs = self._last_actions = None

    def reset(self) -> Any:
        self._last_obs = self.venv.reset()
        self._check_values("The env's reset returned", {"observations": self._last_obs}, {})
        return self._last_obs

    def step_async(self, actions: Any) -> None:
        self._check_values("The policy returned", {"actions": actions}, {"observations": self._last_obs})
        self._last_actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self._last_obs, rewards, _, _ = result = self.venv.step_wait()
        values = {"observations": self._last_obs, "rewards": rewards}
        self._check_values("The env's step returned", values, {"actions": self._last_actions})
        return result

    def _check_values(self, origin: str, values: dict[str, Any], inputs: dict[str, Any]) -> None:
        if self._has_warned and self.warn_once:
            return
        if findings := [text for name, value in values.items() for text in self._find_invalid_values(name, value)]:
            message = f"{origin} {', '.join(findings)}" + "".join(f", for the {k} {v}" for k, v in inputs.items()) + "."
            if self.raise_exception:
                raise EnvError(message)
            self._has_warned = True
            warnings.warn(message, stacklevel=3)

    def _find_invalid_values(self, name: str, value: Any) -> list[str]:
        if isinstance(value, Mapping | tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            return [text for key, part in parts for text in self._find_invalid_values(f"{name}[{key!r}]", part)]
        is_present = {"nan": np.isnan(value).any(), "inf": self.check_inf and np.isinf(value).any()}
        return [f"{label} in {name}" for label, is_found in is_present.items() if is_found]
