"""Factory functions for VecEnvs."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from bellmax.common.monitor import Monitor
from bellmax.common.vec_env.env_classes import AtariVecEnv, DummyVecEnv
from bellmax.envs.attributes import get_env_attribute
from bellmax.envs.attributes import is_wrapped as is_wrapped
from bellmax.envs.attributes import unwrap_wrapper as unwrap_wrapper
from bellmax.envs.episodes import find_monitor_type
from bellmax.envs.make import make_env_factory, make_portable_factory
from bellmax.envs.vec_env import VecEnv
from bellmax.errors import SettingError, make_unknown_name_error
from bellmax.validation import validate_n_envs

Keywords = Mapping[str, Any] | None

# These map the arguments of Stable-Baselines3's AtariWrapper to those of `make_atari`, and to agent settings.
_EMULATOR_OPTIONS = {
    "noop_max": "noop_max",
    "frame_skip": "frame_skip",
    "screen_size": "screen_size",
    "action_repeat_probability": "repeat_action_probability",
}
_AGENT_SETTINGS = {"terminal_on_life_loss": "terminal_on_life_loss", "clip_reward": "clip_rewards"}


def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: Keywords = None,
    vec_env_cls: Callable[..., VecEnv] | None = None,
    vec_env_kwargs: Keywords = None,
    monitor_kwargs: Keywords = None,
    wrapper_kwargs: Keywords = None,
) -> VecEnv:
    """Create a VecEnv of `n_envs` copies of an env.

    Each env is wrapped in a `Monitor`. One that already has a monitor gets a second only if `monitor_dir`,
    `monitor_kwargs` or `wrapper_class` is set.

    Args:
        env_id: An env name, or a class or function that returns an env.
        n_envs: The number of envs.
        seed: The first reset seeds env `index` with `seed + index`.
        start_index: The rank of the first env. A rank names the monitor file and offsets the action space's seed.
        monitor_dir: The directory for one `{rank}.monitor.csv` per env. If None, no file is written.
        wrapper_class: A Gymnasium wrapper, applied to each env outside its monitor.
        env_kwargs: The keyword arguments of the env's constructor.
        vec_env_cls: `DummyVecEnv`, which is the default, or `SubprocVecEnv`.
        vec_env_kwargs: The keyword arguments of `vec_env_cls`.
        monitor_kwargs: The keyword arguments of `Monitor`.
        wrapper_kwargs: The keyword arguments of `wrapper_class`.

    Returns:
        An instance of `vec_env_cls`.
    """
    make_unwrapped_env = make_portable_factory(env_id, make_env_factory(env_id, env_kwargs or {}))

    def make_env(rank: int) -> gym.Env:
        env = make_unwrapped_env()
        if seed is not None:
            env.action_space.seed(seed + rank)
        has_monitor = find_monitor_type(lambda name: [get_env_attribute(env, name)])
        if monitor_dir or monitor_kwargs or wrapper_class or not has_monitor:
            env = Monitor(env, Path(monitor_dir, str(rank)) if monitor_dir else None, **monitor_kwargs or {})
        return wrapper_class(env, **wrapper_kwargs or {}) if wrapper_class else env

    env_fns = [functools.partial(make_env, start_index + index) for index in range(validate_n_envs("n_envs", n_envs))]
    envs = (vec_env_cls or DummyVecEnv)(env_fns, **vec_env_kwargs or {})
    envs.seed(seed)
    return envs


def make_atari_env(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | None = None,
    wrapper_kwargs: Keywords = None,
    env_kwargs: Keywords = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: Keywords = None,
) -> VecEnv:
    """Create a VecEnv of preprocessed Atari games, with one frame per observation. Apply `VecFrameStack` next.

    Args:
        env_id: The game, in any form that `make_atari` accepts.
        n_envs: The number of emulators.
        seed: The seed of the first reset.
        start_index: Ignored.
        monitor_dir: Must be None.
        wrapper_kwargs: Arguments of Stable-Baselines3's AtariWrapper: `noop_max`, `screen_size`,
            `action_repeat_probability`, `terminal_on_life_loss`, `clip_reward` and `frame_skip`.
        env_kwargs: The keyword arguments of `make_atari`.
        vec_env_cls: Ignored, since the emulators run on native threads.
        vec_env_kwargs: Ignored.

    Returns:
        A VecEnv with uint8 observations of shape (n_envs, 1, screen_size, screen_size).

    Raises:
        SettingError: If `monitor_dir` is set, or `wrapper_kwargs` has an unsupported entry.
    """
    if monitor_dir is not None:
        raise SettingError("monitor_dir is not supported for Atari. Use tensorboard_log, or learn(checkpoint_dir=...).")
    arguments = dict(wrapper_kwargs or {})
    for name in arguments.keys() - _EMULATOR_OPTIONS.keys() - _AGENT_SETTINGS.keys():
        raise make_unknown_name_error("entry of wrapper_kwargs", name, _EMULATOR_OPTIONS | _AGENT_SETTINGS)
    options = {key: arguments[name] for name, key in _EMULATOR_OPTIONS.items() if name in arguments}
    envs = AtariVecEnv(env_id, n_envs, options | dict(env_kwargs or {}))
    envs.agent_settings = {key: arguments[name] for name, key in _AGENT_SETTINGS.items() if name in arguments}
    envs.seed(seed)
    return envs
