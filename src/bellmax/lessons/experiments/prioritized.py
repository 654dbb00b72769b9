"""The Blind Cliffwalk (Schaul et al. 2016)."""

import numpy as np

from bellmax.lessons.claims import Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import Corridor
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, make_baseline_dqn, make_step_grid, record_value_error

STEPS = make_step_grid(6000, every=150)
LENGTH, GAMMA = 7, 0.9
STATES = np.arange(LENGTH)
TRUE_VALUES = np.eye(2)[STATES % 2] * GAMMA ** STATES[::-1, None]
SETTINGS = RANDOM_POLICY | {
    "gamma": GAMMA,
    "net_arch": [],
    "batch_size": 16,
    "learning_rate": 1e-3,
    "learning_starts": 100,
    "train_freq": 1,
    "gradient_steps": 1,
    "target_network": False,
    "priority_beta": 0.0,  # the env is deterministic, so non-uniform sampling adds no bias
}
UNIFORM, PRIORITIZED = "Uniform", "Prioritized"
ERROR, MEAN_ERROR = "Error of the values (RMS)", "Mean error while learning"


class BlindCliffwalk(Corridor):
    """In each state, one action advances and the other terminates. Only the last correct action is rewarded."""

    def get_reward(self, action: int) -> float:
        return float(self.state == self.last_state and action == self.state % 2)

    def is_terminal(self, action: int) -> bool:
        return self.state == self.last_state or action != self.state % 2


def run_trial(prioritized: bool, seed: int) -> Metrics:
    model = make_baseline_dqn(BlindCliffwalk(LENGTH, n_actions=2), seed, prioritized=prioritized, **SETTINGS)
    error = record_value_error(model, STEPS, TRUE_VALUES)
    return {ERROR: error, MEAN_ERROR: error.mean()}


LESSON = Lesson(
    setup=f"Only {LENGTH} right choices in a row earn a reward, and the agent plays at random, so 1 episode in "
    f"{2**LENGTH} has one.",
    arms={UNIFORM: False, PRIORITIZED: True},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(ERROR, STEPS)],
    claims=[Below("Replaying steps with a high TD error more often learns faster.", MEAN_ERROR, PRIORITIZED, UNIFORM)],
)
