"""Maximization bias (Sutton and Barto 2018, example 6.7)."""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax import DoubleQLearning, QLearning
from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import StepResult
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import EPSILON, make_step_grid, train_for_episodes

EPISODES = make_step_grid(300, every=1)
ACTION_COUNT, MEAN_REWARD = 10, -0.1
START, BANDIT, LEFT = 0, 1, 0
MASKS = {START: np.arange(ACTION_COUNT) < 2, BANDIT: np.ones(ACTION_COUNT, bool)}
SINGLE, DOUBLE = "Q-learning", "Double Q-learning"
WENT_LEFT, EARLY = "Share of seeds that go left", "Share of the first 50 episodes that go left"


class BranchingBandit(gym.Env):
    """Right terminates with reward 0. Left leads to a bandit whose arms all have a slightly negative mean reward."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(ACTION_COUNT)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = START
        return START, {"action_mask": MASKS[START]}

    def step(self, action: int) -> StepResult:
        reward = self.np_random.normal(MEAN_REWARD) if self.state == BANDIT else 0.0
        terminated = self.state == BANDIT or action != LEFT
        self.state = BANDIT
        return BANDIT, reward, bool(terminated), False, {"action_mask": MASKS[BANDIT]}


def run_trial(agent_class: Any, seed: int) -> Metrics:
    _, _, lengths = train_for_episodes(agent_class, BranchingBandit(), EPISODES[-1], learning_rate=0.1, seed=seed)
    went_left = lengths > 1
    return {WENT_LEFT: went_left, EARLY: went_left[:50].mean()}


LESSON = Lesson(
    setup=f"Right ends the episode with 0. Left leads to {ACTION_COUNT} bets that each pay {MEAN_REWARD} on average, "
    "with noise of deviation 1. So left is a mistake.",
    arms={SINGLE: QLearning, DOUBLE: DoubleQLearning},
    trial=run_trial,
    seeds=500,
    panels=[CurvePanel(WENT_LEFT, EPISODES, "Episodes", levels={"Exploration alone": EPSILON / 2}, limits=(0, 1))],
    claims=[
        Above("The best of many noisy estimates looks good, so Q-learning prefers left at first.", EARLY, SINGLE, 0.5),
        Below("Double Q-learning chooses with one table and scores with another, so errs less.", EARLY, DOUBLE, SINGLE),
    ],
)
