"""Detects whether an env's observations are frame stacks, so that the replay buffer can store each frame once."""

from typing import Any

import gymnasium as gym
from gymnasium import vector, wrappers

# The `step` and `reset` of any other class might modify a frame after it has been stacked.
_PASSTHROUGH_WRAPPERS = (
    gym.Wrapper, gym.RewardWrapper, gym.ActionWrapper,
    wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo, wrappers.HumanRendering, wrappers.RenderCollection, wrappers.NormalizeReward,
    wrappers.StickyAction, vector.VectorWrapper, vector.VectorRewardWrapper, vector.VectorActionWrapper,
    wrappers.vector.RecordEpisodeStatistics, wrappers.vector.NormalizeReward, wrappers.vector.DictInfoToList,
)  # fmt: skip
_MONITOR_MODULES = "bellmax.common.monitor", "stable_baselines3.common.monitor"  # neither can be imported here


def _is_passthrough_wrapper(env: Any) -> bool:
    """Return whether `env` is a wrapper whose `step` and `reset` are known to pass observations through."""
    if not isinstance(env, gym.Wrapper | vector.VectorWrapper):
        return False
    layers = env, *type(env).__mro__  # in the order of attribute lookup
    definers = [next((layer for layer in layers if name in vars(layer)), env) for name in ("step", "reset")]
    return all(x is not env and (x in _PASSTHROUGH_WRAPPERS or x.__module__ in _MONITOR_MODULES) for x in definers)


def get_stack_size(env: Any) -> int:
    """Return the number of stacked frames on the observation's first axis, or 1 unless it is known to be a stack."""
    while _is_passthrough_wrapper(env):
        env = env.env
    if type(env) is wrappers.FrameStackObservation or type(env).__module__ == "bellmax.envs.atari":
        return int(env.stack_size)
    return 1
