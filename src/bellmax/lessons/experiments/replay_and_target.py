"""From online Q-iteration to DQN, adding the replay buffer and then the target network."""

from typing import Any

import numpy as np

from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import UPDATE_EVERY_STEP, make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(10_000, every=250)
GAMMA = 0.99
SETTINGS = UPDATE_EVERY_STEP | {"gamma": GAMMA, "learning_rate": 1e-2, "stats_window_size": 10}
ONLINE, REPLAY, TARGET = "Online", "With replay", "With replay and target network"
RETURN, VALUE = "Return of the last 10 episodes", "Value of the start"
MEAN_RETURN, PEAK_VALUE = "Mean return in training", "Highest estimate, as a power of 10"


def run_trial(arm: dict[str, Any], seed: int) -> Metrics:
    model = make_baseline_dqn("CartPole-v1", seed, **SETTINGS, **arm)
    curves = record_curves(
        model, STEPS, lambda: {RETURN: model.metrics()["return_mean"], VALUE: model.q_values([0.0] * 4).max()}
    )
    return curves | {MEAN_RETURN: curves[RETURN].mean(), PEAK_VALUE: np.log10(curves[VALUE].max())}


LESSON = Lesson(
    setup="A small Q-network learns CartPole, with one update a step.",
    arms={
        ONLINE: {"replay": False, "target_network": False},
        REPLAY: {"target_network": False, "learning_starts": 100},
        TARGET: {"target_update_interval": 100, "learning_starts": 100},
    },
    trial=run_trial,
    seeds=12,
    panels=[
        CurvePanel(RETURN, STEPS),
        CurvePanel(VALUE, STEPS, levels={"The most possible": 1 / (1 - GAMMA)}, log=True),
    ],
    claims=[
        Above("A replay buffer decorrelates the samples, so the agent learns more.", MEAN_RETURN, REPLAY, ONLINE),
        Below("A target network limits the positive feedback of bootstrapped values.", PEAK_VALUE, TARGET, REPLAY),
        Above("The steadier targets raise the return too.", MEAN_RETURN, TARGET, REPLAY),
    ],
)
