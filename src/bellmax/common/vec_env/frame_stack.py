"""`VecFrameStack`."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from bellmax.common.vec_env.env_classes import AtariVecEnv
from bellmax.common.vec_env.pass_through import PassThroughWrapper, can_wrap_each_env, copy_settings, wrap_each_env
from bellmax.envs.reset_options import OptionalResetOptions
from bellmax.envs.vec_env import (
    FINAL_OBS_KEY,
    RESET_PENDING_KEY,
    VecEnv,
    VecEnvStepReturn,
    map_obs,
    select_env_obs,
    skip_identity_wrappers,
)
from bellmax.validation import make_int_validator


class VecFrameStack(PassThroughWrapper):
    """Stacks each env's latest observations on a new first axis, oldest first, with zeros before an episode's start.

    Directly around a `DummyVecEnv`, a `SubprocVecEnv` or `make_atari_env`, a replay buffer stores each frame once.

    Args:
        venv: The VecEnv to wrap.
        n_stack: The number of frames, from 1 to 64.
        channels_order: Ignored, as the new axis is separate from the channels.
    """

    def __init__(self, venv: VecEnv, n_stack: int, channels_order: Any = None) -> None:
        self.n_stack = count = make_int_validator(1, 64)("n_stack", n_stack)
        super().__init__(venv)
        if isinstance(core := skip_identity_wrappers(venv), AtariVecEnv):
            super().__init__(copy_settings(venv, core.with_stack_size(count)))
            self._mark_as_identity()
        elif can_wrap_each_env(venv):
            super().__init__(wrap_each_env(venv, [functools.partial(_stack_frames, stack_size=count)] * venv.num_envs))
            self._mark_as_identity()
        else:
            self.observation_space, self._is_passive = batch_space(venv.observation_space, count), False

    def reset(self) -> Any:
        obs = self.venv.reset()
        if self._is_identity:
            return obs
        self._stacks = map_obs(lambda x: np.zeros((len(x), self.n_stack, *x.shape[1:]), x.dtype), obs)
        self._pending_indices: list[int] = []  # the envs whose next step only resets them
        return self._push_frames(obs, [])

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = result = self.venv.step_wait()
        if self._is_identity:
            return result
        reset_indices, self._pending_indices = self._pending_indices, []
        for index in np.flatnonzero(dones).tolist():
            info = infos[index]
            if FINAL_OBS_KEY in info:
                stack = select_env_obs(self._stacks, index)
                info[FINAL_OBS_KEY] = map_obs(lambda old, x: np.concatenate([old[1:], [x]]), stack, info[FINAL_OBS_KEY])
            (self._pending_indices if info.get(RESET_PENDING_KEY) else reset_indices).append(index)
        return self._push_frames(obs, reset_indices), rewards, dones, infos

    def _push_frames(self, obs: Any, reset_indices: list[int]) -> Any:
        def push_frame(stack: np.ndarray, frame: np.ndarray) -> np.ndarray:
            stack[reset_indices] = 0
            stack[:, :-1] = stack[:, 1:]
            stack[:, -1] = frame
            return stack.copy()

        return map_obs(push_frame, self._stacks, obs)


def _stack_frames(env: gym.Env, stack_size: int) -> gym.Env:
    return gym.wrappers.FrameStackObservation(OptionalResetOptions(env), stack_size, padding_type="zero")
