"""The short corridor with switched actions (Sutton and Barto 2018, example 13.1)."""

from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes

from bellmax import REINFORCE
from bellmax.lessons.claims import Above, Near
from bellmax.lessons.drawing import CurvePanel, assign_colors
from bellmax.lessons.envs import StepResult
from bellmax.lessons.gradients import PLAIN_GRADIENT
from bellmax.lessons.lesson import Lesson, Metrics, Results
from bellmax.lessons.training import EPSILON, make_step_grid, record_curves

STEPS = make_step_grid(100_000, every=1000)
RIGHT, SWITCHED_STATE, GOAL = 1, 1, 3
OPTIMAL_PROBABILITY = 2 - np.sqrt(2)
EPSILON_GREEDY_PROBABILITIES = np.array([EPSILON / 2, 1 - EPSILON / 2])
SETTINGS = PLAIN_GRADIENT | {"use_baseline": True, "vf_coef": 0.5, "n_steps": 500, "n_episodes": 4}
SETTINGS |= {"ent_coef": 0.0, "learning_rate": [0.08, 0.02, 0.008, 0.0]}
AGENT = "REINFORCE"
PROBABILITY, FINAL_PROBABILITY, FINAL_VALUE = "P(right)", "Final P(right)", "Value of the final policy"


class ShortCorridor(gym.Env):
    """Three states with the same observation. The second reverses the actions, and each step has a reward of -1."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action: int) -> StepResult:
        moves_right = (action == RIGHT) != (self.state == SWITCHED_STATE)
        self.state = self.state + 1 if moves_right else max(self.state - 1, 0)
        return 0, -1.0, self.state == GOAL, False, {}


def compute_start_value(probability: Any) -> Any:
    """Return the exact expected return of the policy that selects `RIGHT` with `probability`."""
    return (2 * probability - 4) / (probability * (1 - probability))


def run_trial(initial_probability: float, seed: int) -> Metrics:
    model = REINFORCE("LinearPolicy", ShortCorridor(), seed=seed, **SETTINGS)
    logits = np.log(np.array([1 - initial_probability, initial_probability], np.float32))
    model.set_parameters({"policy": {"params/actor/output/bias": logits}}, exact_match=False)
    curve = record_curves(model, STEPS, lambda: {PROBABILITY: model.action_probabilities(0)[RIGHT]})[PROBABILITY]
    return {PROBABILITY: curve, FINAL_PROBABILITY: curve[-1], FINAL_VALUE: compute_start_value(curve[-1])}


class ValuePanel:
    def draw_results(self, axes: Axes, results: Results) -> None:
        grid, greedy = np.linspace(0.04, 0.98, 200), EPSILON_GREEDY_PROBABILITIES
        axes.plot(grid, compute_start_value(grid), color="gray", linewidth=1.2, label="Exact value")
        axes.plot(greedy, compute_start_value(greedy), "s", color="black", label="The two epsilon-greedy policies")
        for _, probabilities, color in assign_colors(results[FINAL_PROBABILITY]):
            axes.plot(probabilities, compute_start_value(probabilities), "o", color=color, alpha=0.5)
        axes.set(xlabel=PROBABILITY, ylabel="Expected return", xlim=(0, 1), ylim=(-100, 0))


LESSON = Lesson(
    setup="Three states have the same observation, and the second reverses left and right. Each step costs 1, so a "
    f"deterministic policy never arrives. REINFORCE starts from the policy that prefers left, with epsilon {EPSILON}.",
    arms={AGENT: EPSILON_GREEDY_PROBABILITIES[0]},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(PROBABILITY, STEPS, levels={"Optimum": OPTIMAL_PROBABILITY}, limits=(0, 1)), ValuePanel()],
    claims=[
        Near(
            f"REINFORCE learns the best stochastic policy, P(right) = {OPTIMAL_PROBABILITY:.3f}, to within 0.02.",
            FINAL_PROBABILITY,
            AGENT,
            OPTIMAL_PROBABILITY,
            within=0.02,
        ),
        Above(
            "It earns more than either epsilon-greedy policy.",
            FINAL_VALUE,
            AGENT,
            compute_start_value(EPSILON_GREEDY_PROBABILITIES).max(),
        ),
    ],
)
