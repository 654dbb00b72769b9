"""Baird's counterexample (Sutton and Barto 2018, section 11.2)."""

from typing import Any

import numpy as np

from bellmax import expected_td
from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.lesson import Lesson, Metrics

SWEEPS = np.unique(np.geomspace(1, 8000, 200).round().astype(int))
STATES = 7
# The dashed action leads to one of the six upper states, and the solid action to the lower one.
TRANSITIONS = np.tile([[1 / 6] * 6 + [0], [0] * 6 + [1]], (STATES, 1, 1))
MODEL = TRANSITIONS, np.zeros((STATES, 2))
ALWAYS_SOLID, BEHAVIOUR = np.tile([0.0, 1.0], (STATES, 1)), np.tile([6 / 7, 1 / 7], (STATES, 1))
FEATURES = np.column_stack([np.diag([2.0] * 6 + [1]), [1] * 6 + [2]])
TEXTBOOK_WEIGHTS = np.array([1.0] * 6 + [10, 1])
# Every arm updates the states uniformly, which is the behaviour policy's stationary distribution.
TRIAD = {"policy": ALWAYS_SOLID, "features": FEATURES, "bootstrap": True}
ALL_THREE = "All three"
ABLATIONS: dict[str, dict[str, Any]] = {
    "function approximation": {"features": np.eye(STATES)},
    "bootstrapping": {"bootstrap": False},
    "off-policy learning": {"policy": BEHAVIOUR},
}
ERROR, GROWTH = "Error of the values", "Growth of the error, as a power of 10"
MIN_ERROR = 1e-12  # smaller errors are rounding noise


def run_trial(ablation: dict[str, Any], seed: int) -> Metrics:
    arm: dict[str, Any] = TRIAD | ablation
    values = FEATURES @ np.random.default_rng(seed).normal(TEXTBOOK_WEIGHTS)
    start = np.linalg.lstsq(arm["features"], values)[0]  # every arm starts from the same values
    weights = expected_td(MODEL, weights=start, gamma=0.99, learning_rate=0.25, sweeps=int(SWEEPS[-1]), **arm)
    error = np.maximum(np.abs(weights[SWEEPS] @ arm["features"].T).mean(axis=1), MIN_ERROR)
    return {ERROR: error, GROWTH: np.log10(error[-1] / np.abs(values).mean())}


LESSON = Lesson(
    setup="Baird's seven states pay nothing, so every true value is 0. Linear TD evaluates one policy on the states "
    "that another visits. The seed sets the first weights.",
    arms={ALL_THREE: {}} | {f"No {component}": ablation for component, ablation in ABLATIONS.items()},
    trial=run_trial,
    seeds=20,
    panels=[CurvePanel(ERROR, SWEEPS, "Sweeps", log=True, log_x=True, limits=(1e-2, 1e4))],
    claims=[
        Above("Function approximation, bootstrapping and off-policy learning together diverge.", GROWTH, ALL_THREE, 0),
        *(Below(f"With no {component}, the error shrinks.", GROWTH, f"No {component}", 0) for component in ABLATIONS),
    ],
)
