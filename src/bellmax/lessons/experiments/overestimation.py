"""Overestimation (van Hasselt et al. 2016), in an env whose true return has a closed form."""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.lessons.claims import Above, Below, Near
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import StepResult
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(12_000, every=400)
GAMMA, FEATURES = 0.9, 8
MEAN_REWARDS = np.linspace(0.1, -0.1, 10)
SETTINGS = RANDOM_POLICY | {
    "gamma": GAMMA,
    "learning_rate": 1e-2,
    "target_update_interval": 400,
    "learning_starts": 200,
}
SINGLE, DOUBLE = "DQN", "Double DQN"
VALUE, TRUE_RETURN, EXCESS = "Estimated value", "True return", "Final estimate minus the true return"


class NoisyBandit(gym.Env):
    """A non-terminating bandit with Gaussian rewards. Observations are uniform noise, independent of the rewards."""

    observation_space = gym.spaces.Box(-1, 1, (FEATURES,))
    action_space = gym.spaces.Discrete(len(MEAN_REWARDS))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return sample_observations(self.np_random), {}

    def step(self, action: int) -> StepResult:
        return sample_observations(self.np_random), self.np_random.normal(MEAN_REWARDS[action]), False, False, {}


def sample_observations(rng: np.random.Generator, *batch: int) -> np.ndarray:
    return 2 * rng.random((*batch, FEATURES), np.float32) - 1


def run_trial(double: bool, seed: int) -> Metrics:
    model = make_baseline_dqn(NoisyBandit(), seed, double=double, **SETTINGS)
    states = sample_observations(np.random.default_rng([seed, 1]), 256)

    def measure_values() -> Metrics:
        values = model.q_values(states)
        # The next state is independent of the action, so the greedy policy's mean reward is the same at every step.
        return {VALUE: values.max(axis=1).mean(), TRUE_RETURN: MEAN_REWARDS[values.argmax(axis=1)].mean() / (1 - GAMMA)}

    curves = record_curves(model, STEPS, measure_values)
    return curves | {EXCESS: (curves[VALUE] - curves[TRUE_RETURN])[-1]}


LESSON = Lesson(
    setup=f"{len(MEAN_REWARDS)} slot machines pay about 0 on average, with noise of deviation 1. Each agent's estimate "
    "is set against the discounted return that its greedy policy really earns.",
    arms={SINGLE: False, DOUBLE: True},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(VALUE, STEPS, second_metric=TRUE_RETURN)],
    claims=[
        Above("DQN takes the maximum of noisy values, so it overestimates its return.", EXCESS, SINGLE, 0),
        Below("Double DQN overestimates less.", EXCESS, DOUBLE, SINGLE),
        Near("Double DQN removes the bias, to within 0.5.", EXCESS, DOUBLE, 0, within=0.5),
    ],
)
