"""Dueling networks with many actions of nearly equal value (after Wang et al. 2016)."""

import numpy as np

from bellmax.lessons.claims import Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import Corridor
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, make_baseline_dqn, make_step_grid, record_value_error

STEPS = make_step_grid(6000, every=200)
LENGTH, ACTIONS, GAMMA, BONUS = 20, 50, 0.5, 0.05
STATES = np.arange(LENGTH)
REWARDS = np.sin(STATES)[:, None] + BONUS * (np.arange(ACTIONS) == 0)
NEXT_VALUES = np.array([REWARDS[state + 1 :, 0] @ GAMMA ** np.arange(LENGTH - state - 1) for state in STATES])
TRUE_VALUES = REWARDS + GAMMA * NEXT_VALUES[:, None]
SETTINGS = RANDOM_POLICY | {"gamma": GAMMA, "learning_rate": 3e-3, "learning_starts": 200}
SINGLE, DUELING = "One value for each action", "Dueling"
ERROR, MEAN_ERROR = "Error of the values (RMS)", "Mean error while learning"


class SineCorridor(Corridor):
    def get_reward(self, action: int) -> float:
        return REWARDS[self.state, action]


def run_trial(dueling: bool, seed: int) -> Metrics:
    model = make_baseline_dqn(SineCorridor(LENGTH, ACTIONS), seed, dueling=dueling, **SETTINGS)
    error = record_value_error(model, STEPS, TRUE_VALUES)
    return {ERROR: error, MEAN_ERROR: error.mean()}


LESSON = Lesson(
    setup=f"In a corridor of {LENGTH} states, the reward is between -1 and 1, and set by the state. "
    f"All {ACTIONS} actions lead on, and one has a reward {BONUS} above the others.",
    arms={SINGLE: False, DUELING: True},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(ERROR, STEPS, log=True)],
    claims=[Below("Dueling learns a state's value from all actions, so it is faster.", MEAN_ERROR, DUELING, SINGLE)],
)
