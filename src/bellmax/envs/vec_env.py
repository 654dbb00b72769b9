"""Stable-Baselines3's `VecEnv` interface, and the base class of its wrappers."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.envs.masks import MASK_METHOD
from bellmax.envs.window import Window
from bellmax.errors import EnvError
from bellmax.validation import is_sequence, make_choice_validator, make_setting_error

VecEnvIndices = int | Iterable[int] | None
VecEnvObs = np.ndarray | dict[str, np.ndarray] | tuple[np.ndarray, ...]
VecEnvStepReturn = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]

FINAL_OBS_KEY, TRUNCATED_KEY = "terminal_observation", "TimeLimit.truncated"
RESET_PENDING_KEY = "is_reset_pending"  # in an episode's final info, if the env's next step only resets it


class VecEnv(ABC):
    """A batch of envs with autoreset. Create one with `make_vec_env`, `DummyVecEnv` or `SubprocVecEnv`.

    A subclass implements the abstract methods. Its `reset` reads the lists `_seeds` and `_options`, and then calls
    `_reset_seeds` and `_reset_options`.

    Args:
        num_envs: The number of envs.
        observation_space: The observation space of one env.
        action_space: The action space of one env.

    Attributes:
        reset_infos: Each env's info from its last reset.
    """

    spec = None
    agent_settings: Mapping[str, Any] = {}  # the settings that replace Stable-Baselines3's wrappers
    _seeds: Sequence[int | None] = (None,)

    def __init__(self, num_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.num_envs, self.observation_space, self.action_space = num_envs, observation_space, action_space
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]
        self._options: list[dict[str, Any]] = []
        self._reset_seeds()
        self._reset_options()

    @abstractmethod
    def reset(self) -> Any:
        """Reset every env, and return the observations, with a leading axis of `num_envs`."""

    @abstractmethod
    def step_async(self, actions: Any) -> None:
        """Set the actions of the next `step_wait`."""

    @abstractmethod
    def step_wait(self) -> VecEnvStepReturn:
        """Complete the step of `step_async`, and return the result that `step` describes."""

    @abstractmethod
    def close(self) -> None:
        """Close the envs and any window."""

    @abstractmethod
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call `method_name(*args, **kwargs)` on the envs at `indices`, or on all, and return the results."""

    @abstractmethod
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return the attribute `attr_name` of the envs at `indices`, or of all."""

    @abstractmethod
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set the attribute `attr_name` to `value` on the envs at `indices`, or on all."""

    @abstractmethod
    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return whether each env at `indices`, or each of all, has a Gymnasium wrapper of `wrapper_class`."""

    def step(self, actions: Any) -> VecEnvStepReturn:
        """Step every env, and reset those whose episode ends.

        Args:
            actions: One action per env, of shape (num_envs, *action_space.shape).

        Returns:
            `(obs, rewards, dones, infos)`, each with `num_envs` entries. Every info has "TimeLimit.truncated". Where
            `dones` is True, `obs` starts the next episode, and the info has "terminal_observation".

        Raises:
            EnvError: If the length of `actions` is not `num_envs`, or an env returns an invalid result.
        """
        self.step_async(actions)
        return self.step_wait()

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every env has the attribute `attr_name`."""
        with suppress(AttributeError, NotImplementedError):
            return all(value is not None for value in self.get_attr(attr_name) or [None])
        return False

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Set the seeds of the next reset to `seed + index` for each env, and return them."""
        self._seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        return self._seeds

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        """Set the `options` of the next `reset`: one dict for all envs, a list with one for each, or None."""
        per_env = [options or {}] * self.num_envs if options is None or isinstance(options, Mapping) else options
        if not is_sequence(per_env) or len(per_env) != self.num_envs:
            raise make_setting_error("options", f"a dict, or a list of {self.num_envs} dicts", options)
        self._options[:] = map(copy.deepcopy, per_env)  # in place, as adapters share the list

    @property
    def next_seeds(self) -> list[int] | None:
        """The seeds that `seed` has set for the next reset, or None."""
        return [seed for seed in self.unwrapped._seeds if seed is not None] or None

    @property
    def unwrapped(self) -> "VecEnv":
        """The VecEnv inside all `VecEnvWrapper`s."""
        return list_vec_layers(self)[-1]

    @functools.cached_property
    def render_mode(self) -> str | None:
        """The first env's render mode."""
        return self.get_attr("render_mode")[0] if self.has_attr("render_mode") else None

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """The first env's metadata."""
        return self.get_attr("metadata")[0] if self.has_attr("metadata") else {}

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return each env's frame as a uint8 array of shape (height, width, 3), or None if it renders no image."""
        return [frame if isinstance(frame, np.ndarray) else None for frame in self.env_method("render")]

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Render the envs' frames, concatenated horizontally.

        Args:
            mode: "human" displays the image in a window. "rgb_array" or None returns it.

        Returns:
            A uint8 array of shape (height, num_envs * width, 3), or None if the frames were displayed.

        Raises:
            EnvError: If `mode` is "rgb_array" and the envs return no image.
        """
        make_choice_validator("human", "rgb_array")("mode", mode or "rgb_array")
        frames: Any = require_images(self) if mode == "rgb_array" else self.get_images()
        if frames[0] is None:  # the envs have displayed their frames
            return None
        image = np.concatenate(frames, axis=1)
        if mode != "human":
            return image
        self._window.show_frame(image)
        return None

    @functools.cached_property
    def _window(self) -> Window:
        return Window("Bellmax", self.metadata.get("render_fps", 30))

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def _reset_options(self) -> None:
        self._options[:] = [{} for _ in range(self.num_envs)]

    def _get_indices(self, indices: VecEnvIndices) -> Iterable[int]:
        if indices is None:
            return range(self.num_envs)
        return indices if isinstance(indices, Iterable) else [indices]


class VecEnvWrapper(VecEnv):
    """The base class of VecEnv wrappers. A subclass implements `reset` and `step_wait`, and may override `step_async`.

    One that changes observations must also change `info["terminal_observation"]`. Other methods and missing
    attributes are those of `venv`.

    Args:
        venv: The VecEnv to wrap.
        observation_space: The wrapper's observation space, if it differs from that of `venv`.
        action_space: The wrapper's action space, if it differs from that of `venv`.

    Raises:
        EnvError: If `venv` is not a VecEnv.
    """

    # These describe the built-in wrappers. They do not apply to a subclass that overrides a step or reset method.
    _is_identity = False  # it changes nothing, so training can bypass it
    _is_passive = False  # it changes neither observations nor actions
    _is_resumable = False  # a checkpoint has all of its state, and it runs on any thread

    def __init__(
        self, venv: VecEnv, observation_space: gym.Space | None = None, action_space: gym.Space | None = None
    ) -> None:
        if not all(hasattr(venv, name) for name in ("num_envs", "observation_space", "action_space")):
            raise EnvError(f"venv must be a VecEnv, but got {venv!r}. Create one with make_vec_env or DummyVecEnv.")
        self.venv, self.num_envs = venv, venv.num_envs
        self.observation_space = venv.observation_space if observation_space is None else observation_space
        self.action_space = venv.action_space if action_space is None else action_space
        self.agent_settings = dict(getattr(venv, "agent_settings", {}))

    @functools.cached_property
    def render_mode(self) -> str | None:
        return getattr(self.venv, "render_mode", None)

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        return getattr(self.venv, "metadata", {})

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def close(self) -> None:
        self.venv.close()

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name) if hasattr(self.venv, "has_attr") else super().has_attr(attr_name)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def set_options(self, options: list[dict[str, Any]] | dict[str, Any] | None = None) -> None:
        self.venv.set_options(options)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.venv.get_images()

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return self.venv.render(mode)

    def __getattr__(self, name: str) -> Any:
        if name == "venv" or name.startswith("__") or not hasattr(vars(self).get("venv"), name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.venv, name)


def list_vec_layers(env: Any) -> list[VecEnv]:
    """Return the wrappers of `env` from the outermost inwards, and then the VecEnv. For any other env, return []."""
    if not isinstance(env, VecEnv):
        return []
    return [env, *(list_vec_layers(env.venv) if isinstance(env, VecEnvWrapper) else ())]


def is_builtin_method(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("bellmax.")


def is_builtin_layer(layer: Any, flag: str | None = None) -> bool:
    """Return whether Bellmax implements the step and reset methods of `layer`, and its attribute `flag` is true."""
    is_builtin = all(is_builtin_method(getattr(layer, name)) for name in ("reset", "step", "step_async", "step_wait"))
    return is_builtin and (flag is None or not isinstance(layer, VecEnvWrapper) or getattr(layer, flag))


def skip_identity_wrappers(env: Any) -> Any:
    """Return `env` without the outer wrappers that change nothing."""
    while isinstance(env, VecEnvWrapper) and is_builtin_layer(env, "_is_identity"):
        env = env.venv
    return env


def unwrap_vec_wrapper[WrapperT](env: Any, vec_wrapper_class: type[WrapperT]) -> WrapperT | None:
    """Return the outermost wrapper of the VecEnv `env` that is a `vec_wrapper_class`, or None."""
    return next((layer for layer in list_vec_layers(env) if isinstance(layer, vec_wrapper_class)), None)


def is_vecenv_wrapped(env: Any, vec_wrapper_class: type[VecEnvWrapper]) -> bool:
    """Return whether the VecEnv `env` has a wrapper that is a `vec_wrapper_class`."""
    return unwrap_vec_wrapper(env, vec_wrapper_class) is not None


def get_vec_mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the `action_masks` method of the outermost VecEnv layer of `env` that defines one, or None."""
    return next((getattr(x, MASK_METHOD) for x in list_vec_layers(env) if hasattr(type(x), MASK_METHOD)), None)


def require_images(env: VecEnv) -> list[np.ndarray]:
    """Return the result of `env.get_images`, or raise EnvError if an env renders no image."""
    frames = [frame for frame in env.get_images() if frame is not None]
    if not frames:
        raise EnvError('env.render() returned no image. Create it with render_mode="rgb_array".')
    return frames


def map_obs(function: Any, obs: Any, *others: Any) -> Any:
    """Apply `function` to each array of `obs`, with the arrays of `others` at the same path."""
    if isinstance(obs, Mapping):
        return {key: map_obs(function, part, *(other[key] for other in others)) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map_obs(function, *parts) for parts in zip(obs, *others, strict=True))
    return function(obs, *others)


def select_env_obs(obs: Any, index: int) -> Any:
    """Return the observation of env `index` from the batch `obs`."""
    return obs[index] if type(obs) is np.ndarray else map_obs(lambda part: part[index], obs)
