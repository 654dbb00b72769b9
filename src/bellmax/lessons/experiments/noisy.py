"""Exploration on a chain that a random walk rarely crosses."""

from typing import Any

from bellmax.lessons.claims import Above
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import Corridor, StepResult
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(10_000, every=250)
LENGTH, TIME_LIMIT, SMALL_REWARD = 30, 38, 0.001
SETTINGS = {"gamma": 0.95, "net_arch": [32, 32], "learning_starts": 100, "stats_window_size": 10}
WITH_EPSILON: dict[str, Any] = {"exploration_final_eps": 0.1}
WITH_NOISE: dict[str, Any] = {"noisy": True, "exploration_initial_eps": 0.0}
WITH_REPEAT = {"exploration_repeat": TIME_LIMIT}
EPSILON, NOISY, REPEATED_EPSILON, REPEATED_NOISY = "Epsilon", "Noisy layers", "Epsilon, held", "Noisy layers, held"
FURTHEST, RETURN = "Furthest state reached", "Return of the last 10 episodes"
MAX_STATE, FINAL = "Furthest state in the whole run", "Final return"


class Chain(Corridor):
    """Action 0 moves left and action 1 moves right. The first state earns `SMALL_REWARD`, and the last earns 1."""

    max_state = steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action: int) -> StepResult:
        self.state = max(0, self.state + (1 if action else -1))
        self.max_state, self.steps = max(self.max_state, self.state), self.steps + 1
        terminated = self.state == self.last_state
        reward = 1.0 if terminated else SMALL_REWARD * (self.state == 0)
        return self.state, reward, terminated, self.steps == TIME_LIMIT, {}


def run_trial(arm: dict[str, Any], seed: int) -> Metrics:
    env = Chain(LENGTH, n_actions=2)
    model = make_baseline_dqn(env, seed, **SETTINGS, **arm)
    curves = record_curves(model, STEPS, lambda: {FURTHEST: env.max_state, RETURN: model.metrics()["return_mean"]})
    return curves | {MAX_STATE: env.max_state, FINAL: curves[RETURN][-1]}


LESSON = Lesson(
    setup=f"A chain of {LENGTH} states has the reward {SMALL_REWARD} at the near end and 1 at the far end. "
    f"An episode has {TIME_LIMIT} steps, so a random walk almost never gets there. "
    f"Each agent resamples at every step, or repeats a sample for {TIME_LIMIT} steps.",
    arms={
        EPSILON: WITH_EPSILON,
        NOISY: WITH_NOISE,
        REPEATED_EPSILON: WITH_EPSILON | WITH_REPEAT,
        REPEATED_NOISY: WITH_NOISE | WITH_REPEAT,
    },
    trial=run_trial,
    seeds=16,
    panels=[CurvePanel(FURTHEST, STEPS, levels={"The far end": LENGTH - 1}), CurvePanel(RETURN, STEPS)],
    claims=[
        Above("Noise in the weights explores further than random actions do.", MAX_STATE, NOISY, EPSILON),
        Above("It earns more too.", FINAL, NOISY, EPSILON),
        Above("Noise that is held pushes one way for long enough to find the reward.", FINAL, REPEATED_NOISY, NOISY),
        Above("Held noise does better than a held random action.", FINAL, REPEATED_NOISY, REPEATED_EPSILON),
    ],
)
