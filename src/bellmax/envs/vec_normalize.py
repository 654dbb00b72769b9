"""`VecNormalize`, and its file format: JSON, which runs no code when it is loaded."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from bellmax.envs.running_mean_std import RunningMeanStd
from bellmax.envs.vec_env import (
    FINAL_OBS_KEY,
    VecEnv,
    VecEnvStepReturn,
    VecEnvWrapper,
    list_vec_layers,
    map_obs,
    unwrap_vec_wrapper,
)
from bellmax.errors import EnvError, ModelFileError, SettingError
from bellmax.file_io import PathLike, expand_path, to_absolute_path, write_atomically
from bellmax.validation import make_float_validator, validate_bool

_FILE_FORMAT = "bellmax.VecNormalize/1"
_SETTINGS = "training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys"


class VecNormalize(VecEnvWrapper):
    """Standardizes observations by their running moments, and scales rewards by the deviation of the discounted return.

    Each argument is also an attribute. `training`, `norm_obs` and `norm_reward` can be assigned at any time.

    Args:
        venv: The VecEnv to wrap.
        training: Whether resets and steps update the statistics.
        norm_obs: Whether to normalize observations.
        norm_reward: Whether to scale rewards. They are not centered.
        clip_obs: The bound of a normalized observation's absolute value.
        clip_reward: The bound of a scaled reward's absolute value.
        gamma: The discount factor of the return.
        epsilon: Added to each variance.
        norm_obs_keys: The keys of a `Dict` observation to normalize. The default is all.

    Attributes:
        obs_rms: The observations' `RunningMeanStd`, or a dict with one for each of `norm_obs_keys`. It is None if
            `norm_obs` was False at construction.
        ret_rms: The discounted returns' `RunningMeanStd`.

    Raises:
        EnvError: If `norm_obs` is True, and a space to normalize is not a `Box`.
        SettingError: If another argument is invalid.
    """

    _is_resumable = True

    def __init__(
        self,
        venv: VecEnv,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: list[str] | None = None,
    ) -> None:
        self._init_settings(training, norm_obs, norm_reward, clip_obs, clip_reward, gamma, epsilon, norm_obs_keys)
        super().__init__(venv)
        self.obs_rms: Any = None
        self.ret_rms = RunningMeanStd()
        if norm_obs:
            boxes = _select_boxes(venv.observation_space, norm_obs_keys)
            self._set_obs_moments({key: RunningMeanStd(shape=box.shape) for key, box in boxes.items()})
            self.norm_obs_keys = None if None in boxes else list(boxes)
        self._attach_venv(venv)

    def _init_settings(self, *values: Any) -> None:
        settings = dict(zip(_SETTINGS, values, strict=True))
        self.training, self.norm_obs, self.norm_reward = (validate_bool(name, settings[name]) for name in _SETTINGS[:3])
        self.clip_obs, self.clip_reward = (_validate_bound(name, settings[name]) for name in _SETTINGS[3:5])
        self.gamma = make_float_validator(0, 1)("gamma", settings["gamma"])
        self.epsilon = make_float_validator(0)("epsilon", settings["epsilon"])
        self.norm_obs_keys = settings["norm_obs_keys"]

    def _attach_venv(self, venv: VecEnv) -> None:
        VecEnvWrapper.__init__(self, venv)
        space: Any = venv.observation_space
        boxes = _select_boxes(space, self.norm_obs_keys) if self.obs_rms is not None else {}
        _require_same_shapes(self._get_obs_moments(), {key: box.shape for key, box in boxes.items()})
        # An agent would store the observations of a byte or boolean space as bytes.
        byte_keys = [key for key, box in boxes.items() if box.dtype in (np.uint8, bool)]
        floats: Any = {key: spaces.Box(-self.clip_obs, self.clip_obs, boxes[key].shape) for key in byte_keys}
        if floats:
            self.observation_space = floats[None] if None in floats else spaces.Dict([*(space.spaces | floats).items()])
        self.returns, self.old_reward = np.zeros(self.num_envs), np.zeros(0)
        self.old_obs: Any = None

    @property
    def _is_passive(self) -> bool:  # type: ignore[override]
        return self.obs_rms is None

    def _get_obs_moments(self) -> dict[Any, RunningMeanStd]:
        """Return `obs_rms` by key, where the key None is the whole observation."""
        return self.obs_rms if isinstance(self.obs_rms, dict) else {} if self.obs_rms is None else {None: self.obs_rms}

    def _set_obs_moments(self, moments: dict[Any, RunningMeanStd]) -> None:
        self.obs_rms = moments.get(None, moments)

    def reset(self) -> Any:
        self.returns = np.zeros(self.num_envs)
        return self._process_obs(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        obs, self.old_reward = self._process_obs(obs), np.asarray(rewards)
        if self.training:
            self.returns = self.gamma * self.returns + self.old_reward
            self.ret_rms.update(self.returns)
        for index in np.asarray(dones).nonzero()[0]:
            self.returns[index] = 0
            if FINAL_OBS_KEY in infos[index]:
                infos[index][FINAL_OBS_KEY] = self.normalize_obs(infos[index][FINAL_OBS_KEY])
        return obs, self.normalize_reward(self.old_reward), dones, infos

    def _process_obs(self, obs: Any) -> Any:
        self.old_obs = obs
        if self.training and self.norm_obs:
            for key, moments in self._get_obs_moments().items():
                moments.update(obs if key is None else obs[key])
        return self.normalize_obs(obs)

    def _map_normalized_parts(self, function: Callable[[Any, Any, Any], Any], obs: Any) -> Any:
        """Return a copy of `obs` in which each normalized array is `function(array, mean, deviation)`."""

        def convert(array: Any, moments: RunningMeanStd) -> Any:
            return function(array, moments.mean, np.sqrt(moments.var + self.epsilon))

        if not self.norm_obs:
            return map_obs(np.array, obs)
        if self.obs_rms is None:
            raise SettingError("norm_obs is True, but this VecNormalize was created with norm_obs=False.")
        if not isinstance(self.obs_rms, dict):
            return convert(obs, self.obs_rms)
        return {k: convert(x, self.obs_rms[k]) if k in self.obs_rms else map_obs(np.array, x) for k, x in obs.items()}

    def normalize_obs(self, obs: Any) -> Any:
        """Return one observation or a batch, normalized and clipped as float32. The statistics are not updated."""
        return self._map_normalized_parts(lambda x, mean, std: _clip_values((x - mean) / std, self.clip_obs), obs)

    def unnormalize_obs(self, obs: Any) -> Any:
        """Invert `normalize_obs`, except for its clipping."""
        return self._map_normalized_parts(lambda x, mean, std: x * std + mean, obs)

    def normalize_reward(self, reward: Any) -> np.ndarray:
        """Return `reward`, scaled and clipped as float32. The statistics are not updated."""
        if not self.norm_reward:
            return np.array(reward, np.float32)
        return _clip_values(reward / np.sqrt(self.ret_rms.var + self.epsilon), self.clip_reward)

    def unnormalize_reward(self, reward: Any) -> Any:
        """Invert `normalize_reward`, except for its clipping."""
        return reward * np.sqrt(self.ret_rms.var + self.epsilon) if self.norm_reward else reward

    def get_original_obs(self) -> Any:
        """Return the observations of the last reset or step, before normalization."""
        if self.old_obs is None:
            raise EnvError("get_original_obs requires a preceding reset.")
        return map_obs(np.array, self.old_obs)

    def get_original_reward(self) -> np.ndarray:
        """Return the rewards of the last step, before scaling."""
        return self.old_reward.copy()

    def set_venv(self, venv: VecEnv) -> None:
        """Wrap `venv`, if this instance has none, as is the case for a loaded agent's `get_vec_normalize_env`."""
        if self.venv is not None:
            raise EnvError("This VecNormalize already wraps a VecEnv.")
        self._attach_venv(venv)

    def get_state(self) -> dict[str, Any]:
        """Return the settings and the statistics as JSON data."""
        obs_moments = [[key, _serialize_moments(moments)] for key, moments in self._get_obs_moments().items()]
        statistics = {"obs_rms": None if self.obs_rms is None else obs_moments}
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {"settings": settings, **statistics, "ret_rms": _serialize_moments(self.ret_rms)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Create an instance that has no `venv` from the result of `get_state`."""
        self = object.__new__(cls)
        self._init_settings(*(state["settings"][name] for name in _SETTINGS))
        self.venv, self.obs_rms, self.ret_rms = None, None, _deserialize_moments(state["ret_rms"])  # type: ignore[assignment]
        if state["obs_rms"] is not None:
            self._set_obs_moments({key: _deserialize_moments(moments) for key, moments in state["obs_rms"]})
        return self

    def restore_statistics(self, state: Mapping[str, Any]) -> None:
        """Copy the statistics, but not the settings, from the result of `get_state`."""
        self.copy_statistics(self.from_state(state))

    def copy_statistics(self, source: "VecNormalize") -> None:
        """Replace `obs_rms` and `ret_rms` with copies of those of `source`."""
        if moments := source._get_obs_moments():
            _require_same_shapes(moments, {key: np.shape(x.mean) for key, x in self._get_obs_moments().items()})
            self._set_obs_moments({key: value.copy() for key, value in moments.items()})
        self.ret_rms = source.ret_rms.copy()

    @property
    def has_statistics(self) -> bool:
        """Whether the statistics differ from their initial values."""
        moments = self.ret_rms, *self._get_obs_moments().values()
        return any(x.count >= 1 or np.any(x.mean) or np.any(x.var != 1) for x in moments)

    def save(self, save_path: PathLike) -> None:
        """Write the settings and the statistics atomically.

        Args:
            save_path: The exact file name. The content is JSON, even if the name ends in ".pkl".
        """
        write_atomically(to_absolute_path(save_path), json.dumps({"format": _FILE_FORMAT, **self.get_state()}).encode())

    @classmethod
    def load(cls, load_path: PathLike, venv: VecEnv) -> Self:
        """Wrap a VecEnv with the settings and the statistics of a file.

        Args:
            load_path: A file that `save` has written.
            venv: The VecEnv to wrap.

        Raises:
            ModelFileError: If the file is damaged, or is a pickle.
            EnvError: If the statistics do not match the observation space of `venv`.
        """
        try:
            state = json.loads(expand_path(load_path).read_bytes())
            if state["format"] != _FILE_FORMAT:
                raise ValueError(state["format"])
            self = cls.from_state(state)
        except (KeyError, TypeError, ValueError) as error:
            message = f"{load_path} is damaged, or is not from Bellmax's VecNormalize.save. Pickles are never loaded."
            raise ModelFileError(message) from error
        self.set_venv(venv)
        return self


def list_normalizers(env: Any) -> list[VecNormalize]:
    """Return the `VecNormalize` wrappers of `env`, from the outermost inwards."""
    return [layer for layer in list_vec_layers(env) if isinstance(layer, VecNormalize)]


def unwrap_vec_normalize(env: Any) -> VecNormalize | None:
    """Return the outermost `VecNormalize` of the VecEnv `env`, or None."""
    return unwrap_vec_wrapper(env, VecNormalize)


def sync_envs_normalization(env: VecEnv, eval_env: VecEnv) -> None:
    """Copy the statistics of each `VecNormalize` of a VecEnv to the corresponding one of another.

    Args:
        env: The source, typically the training env.
        eval_env: The destination.

    Raises:
        EnvError: If `env` has a `VecNormalize`, and `eval_env` has another number of them.
    """
    sources, targets = list_normalizers(env), list_normalizers(eval_env)
    if sources and len(sources) != len(targets):
        raise EnvError(f"env has {len(sources)} VecNormalize wrapper(s), but eval_env has {len(targets)}.")
    for source, target in zip(sources, targets, strict=False):
        target.copy_statistics(source)


def _validate_bound(name: str, value: Any) -> float:
    return math.inf if value == math.inf else make_float_validator(0, exclude_low=True)(name, value)


def _clip_values(values: Any, bound: float) -> np.ndarray:
    return np.minimum(np.maximum(values, -bound), bound).astype(np.float32)  # np.clip has a higher overhead


def _select_boxes(space: spaces.Space, keys: list[str] | None) -> dict[Any, Any]:
    """Return the spaces to normalize by key, where the key None is `space` itself."""
    if not isinstance(space, spaces.Dict):
        if keys is not None:
            raise SettingError(f"norm_obs_keys requires a Dict observation space, but the env has {space}.")
        if not isinstance(space, spaces.Box):
            raise EnvError(f"VecNormalize requires Box or Dict observations, but got {space}. Set norm_obs=False.")
        return {None: space}
    boxes = {key: space.spaces.get(key) for key in (space.spaces if keys is None else keys)}
    for key, box in boxes.items():
        if not isinstance(box, spaces.Box):
            raise EnvError(f"VecNormalize requires a Box, but observation[{key!r}] is {box}. Set norm_obs_keys.")
    return boxes


def _require_same_shapes(moments: dict[Any, RunningMeanStd], expected: dict[Any, Any]) -> None:
    shapes = {key: np.shape(value.mean) for key, value in moments.items()}
    if shapes != expected:
        found, required = (value.get(None, value) for value in (shapes, expected))
        raise EnvError(f"The VecNormalize statistics have shape {found}, but this env normalizes shape {required}.")


def _serialize_moments(moments: RunningMeanStd) -> dict[str, Any]:
    return {name: np.asarray(getattr(moments, name)).tolist() for name in ("mean", "var", "count")}


def _deserialize_moments(state: Mapping[str, Any]) -> RunningMeanStd:
    moments = RunningMeanStd(float(state["count"]))
    moments.mean = np.array(state["mean"], np.float64)
    moments.var = np.array(state["var"], np.float64).reshape(moments.mean.shape)
    return moments
