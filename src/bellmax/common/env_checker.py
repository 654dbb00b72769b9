"""Validates an env before training."""

import gymnasium as gym

from bellmax.envs.make import make_env_adapter
from bellmax.envs.reset_options import OptionalResetOptions
from bellmax.errors import EnvError

_STEP_COUNT = 10


def check_env(env: gym.Env, warn: bool = True, skip_render_check: bool = True) -> None:
    """Reset `env`, take 10 random steps, and validate the results as training does.

    Args:
        env: The env to check.
        warn: Whether to repeat the check inside Gymnasium's PassiveEnvChecker, which emits warnings.
        skip_render_check: If False, also call `env.render()`.

    Raises:
        EnvError: If a space is unsupported, or `reset` or `step` returns an invalid result.
    """
    if not isinstance(env, gym.Env):
        raise EnvError(f"env must be a gymnasium.Env, but got {env!r}.")
    for checked_env in [env, gym.wrappers.PassiveEnvChecker(OptionalResetOptions(env))] if warn else [env]:
        adapter = make_env_adapter(checked_env)
        adapter.reads_masks = not isinstance(env.action_space, gym.spaces.Box | gym.spaces.Dict | gym.spaces.Tuple)
        adapter.reset([0])
        adapter.check_values()
        for _ in range(_STEP_COUNT):
            adapter.step([env.action_space.sample()])
            adapter.check_values()
    if not skip_render_check:
        env.render()
