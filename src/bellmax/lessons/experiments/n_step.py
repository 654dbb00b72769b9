"""n-step returns, with one action so that there is no off-policy bias."""

from typing import Any

from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel, ScorePanel
from bellmax.lessons.envs import Corridor
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, UPDATE_EVERY_STEP, make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(8000, every=100)
LENGTH, EARLY_STEP, LATE_STEP = 16, 1000, 5000
SETTINGS: dict[str, Any] = {"gamma": 1.0, "batch_size": 4, "learning_rate": 1e-2, "tau": 0.005, "learning_starts": 50}
SETTINGS |= RANDOM_POLICY | UPDATE_EVERY_STEP
SHORT, MEDIUM, LONG = "n = 1", "n = 4", f"n = {LENGTH}"
VALUE = "Estimated value of the start"
BIAS, STD = f"Shortfall at step {EARLY_STEP:,}", f"Deviation after step {LATE_STEP:,}"


class NoisyWalk(Corridor):
    def get_reward(self, action: int) -> float:
        return self.np_random.normal(1.0)


def run_trial(n_steps: int, seed: int) -> Metrics:
    model = make_baseline_dqn(NoisyWalk(LENGTH, n_actions=1), seed, n_steps=n_steps, **SETTINGS)
    value = record_curves(model, STEPS, lambda: {VALUE: model.q_values(0).max()})[VALUE]
    return {VALUE: value, BIAS: LENGTH - value[STEPS == EARLY_STEP].item(), STD: value[STEPS > LATE_STEP].std()}


LESSON = Lesson(
    setup=f"A walk of {LENGTH} steps has a mean reward of 1 per step, with noise of deviation 1. "
    "Each target sums n rewards, and takes the rest from the network's own estimate.",
    arms={SHORT: 1, MEDIUM: 4, LONG: LENGTH},
    trial=run_trial,
    seeds=20,
    panels=[CurvePanel(VALUE, STEPS, levels={"True value": LENGTH}), ScorePanel(BIAS), ScorePanel(STD)],
    claims=[
        Below("Long returns bootstrap less from a wrong estimate, so they have less bias.", BIAS, LONG, SHORT),
        Above("Long returns add up more noise, so the estimate varies more.", STD, LONG, SHORT),
    ],
)
