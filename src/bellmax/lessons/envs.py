"""The envs that several lessons use."""

from typing import Any

import gymnasium as gym
import numpy as np

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


class Corridor(gym.Env):
    """A chain of `length` states. Every action earns 1 and advances one state. Leaving the last state terminates."""

    def __init__(self, length: int, n_actions: int) -> None:
        self.observation_space, self.action_space = gym.spaces.Discrete(length), gym.spaces.Discrete(n_actions)
        self.last_state, self.state = length - 1, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: int) -> StepResult:
        reward, terminated = self.get_reward(action), self.is_terminal(action)
        self.state += not terminated
        return self.state, reward, terminated, False, {}

    def get_reward(self, action: int) -> float:
        return 1.0

    def is_terminal(self, action: int) -> bool:
        return self.state == self.last_state


class DelayedEffectCorridor(Corridor):
    """The first action shifts the mean of every later reward, by an amount that decays. Other actions have no effect.

    The observation is only the time step, so a critic cannot predict the shift.
    """

    LENGTH, MEAN_REWARD, REWARD_STD, EFFECT_DECAY = 20, 0.5, 0.5, 0.7
    EFFECTS = EFFECT_DECAY ** np.arange(LENGTH)  # the mean reward after action 1, minus that after action 0
    # The derivative of the expected return by the first logit of action 1 is p (1 - p) times the total effect.
    TRUE_GRADIENT = float(0.25 * EFFECTS.sum())

    def __init__(self) -> None:
        super().__init__(self.LENGTH, n_actions=2)
        self.first_action = 0

    def get_reward(self, action: int) -> float:
        if self.state == 0:
            self.first_action = int(action)
        mean = self.MEAN_REWARD + (self.first_action - 0.5) * self.EFFECTS[self.state]
        return self.np_random.normal(mean, self.REWARD_STD)
