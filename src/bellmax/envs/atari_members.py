"""The elements of `envs` for a VecEnv of several Atari games."""

from typing import Any

import gymnasium as gym

from bellmax.envs.atari import AtariVectorEnv
from bellmax.errors import EnvError


class AtariMember(gym.Env):
    """The attributes and the screen of emulator `index`. The emulators are stepped and reset only together."""

    def __init__(self, vector_env: AtariVectorEnv, index: int) -> None:
        self.vector_env, self._index = vector_env, index
        self.game, self.metadata, self.render_mode = vector_env.game, vector_env.metadata, vector_env.render_mode
        self.observation_space, self.action_space = vector_env.single_observation_space, vector_env.single_action_space

    def get_action_meanings(self) -> list[str]:
        return self.vector_env.action_meanings

    def render(self) -> Any:
        return self.vector_env.render()[self._index]

    def step(self, *_args: Any, **_kwargs: Any) -> Any:
        raise EnvError("One of several Atari emulators cannot be stepped or reset. Use the VecEnv, or make_atari.")

    reset = step
