"""Hard target updates against Polyak averaging, with the same time constant."""

from typing import Any

import numpy as np

from bellmax.lessons.claims import Above, Near
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import Corridor
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, UPDATE_EVERY_STEP, make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(3600, every=25)
LENGTH, LAG = 5, 400
SETTINGS: dict[str, Any] = {"gamma": 1.0, "net_arch": [], "learning_rate": 0.02, "learning_starts": 25}
SETTINGS |= RANDOM_POLICY | UPDATE_EVERY_STEP
HARD, POLYAK = f"A copy every {LAG} steps", f"Polyak, tau = 1/{LAG}"
VALUE, CHANGE = "Estimated value of the start", "Change of the estimate in 25 steps"
JUMP, FINAL = "Largest change after the first copy", "Final estimate"


def run_trial(arm: dict[str, Any], seed: int) -> Metrics:
    model = make_baseline_dqn(Corridor(LENGTH, n_actions=1), seed, **SETTINGS, **arm)
    value = record_curves(model, STEPS, lambda: {VALUE: model.q_values(0).max()})[VALUE]
    change = np.abs(np.diff(value))
    return {VALUE: value, CHANGE: change, JUMP: change[STEPS[1:] > LAG].max(), FINAL: value[-1]}


LESSON = Lesson(
    setup=f"A walk of {LENGTH} steps has a reward of 1 per step. Value moves back a state only as the target "
    f"network catches up, and both kinds of target take about {LAG} steps to do that.",
    arms={HARD: {"target_update_interval": LAG}, POLYAK: {"target_update_interval": 1, "tau": 1 / LAG}},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(VALUE, STEPS, levels={"True value": LENGTH}), CurvePanel(CHANGE, STEPS[1:])],
    claims=[
        Above("Hard copies move the values in jumps, and Polyak averaging moves them smoothly.", JUMP, HARD, POLYAK),
        Near("Both reach the same value, to within 0.25.", FINAL, HARD, POLYAK, within=0.25),
    ],
)
