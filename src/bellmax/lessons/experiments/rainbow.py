"""An ablation of Rainbow (after Hessel et al. 2018)."""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax import Rainbow
from bellmax.lessons.claims import Above
from bellmax.lessons.drawing import CurvePanel, ScorePanel
from bellmax.lessons.envs import StepResult
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import BASELINE_SETTINGS, make_step_grid, record_curves

STEPS = make_step_grid(4000, every=200)
SETTINGS: dict[str, Any] = BASELINE_SETTINGS | {
    "double": True,
    "dueling": True,
    "n_steps": 5,
    "n_atoms": 21,
    "target_update_interval": 400,
    "v_min": -1,
    "v_max": 1,
    "learning_rate": 1e-2,
    "learning_starts": 200,
    "stats_window_size": 25,
}
WIDTH, HEIGHT = 21, 10
FULL = "Rainbow"
ABLATIONS: dict[str, dict[str, Any]] = {
    "n-step": {"n_steps": 1},
    "distribution": {"distribution": None, "v_min": None, "v_max": None},
    "priorities": {"prioritized": False},
    "noisy layers": {"noisy": False, "exploration_final_eps": 0.01},
    "dueling": {"dueling": False},
    "double": {"double": False},
}
RETURN, MEAN_RETURN = "Return of the last 25 episodes", "Mean return in training"


class Catch(gym.Env):
    """A ball falls down a random column, and the paddle moves left, stays or moves right.

    The final reward falls linearly with the distance, from 1 for a catch to -1 for a miss by the full width.
    """

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.ball, self.paddle, self.height = int(self.np_random.integers(WIDTH)), WIDTH // 2, HEIGHT
        return self._get_observation(), {}

    def step(self, action: int) -> StepResult:
        self.paddle, self.height = min(max(self.paddle + action - 1, 0), WIDTH - 1), self.height - 1
        terminated = self.height == 0
        reward = terminated * (1 - 2 * abs(self.paddle - self.ball) / (WIDTH - 1))
        return self._get_observation(), reward, terminated, False, {}

    def _get_observation(self) -> np.ndarray:
        return 2 * np.array([self.ball / WIDTH, self.paddle / WIDTH, self.height / HEIGHT], np.float32) - 1


def run_trial(ablation: dict[str, Any], seed: int) -> Metrics:
    model = Rainbow("MlpPolicy", Catch(), seed=seed, **(SETTINGS | ablation))
    returns = record_curves(model, STEPS, lambda: {RETURN: model.metrics()["return_mean"]})[RETURN]
    return {RETURN: returns, MEAN_RETURN: returns.mean()}


LESSON = Lesson(
    setup="A small Rainbow learns to catch a falling ball, whole and then without each of its six parts. "
    "The only reward comes as the ball lands, and is higher the nearer the paddle is.",
    arms={FULL: {}} | {f"No {name}": ablation for name, ablation in ABLATIONS.items()},
    trial=run_trial,
    seeds=6,
    panels=[CurvePanel(RETURN, STEPS), ScorePanel(MEAN_RETURN)],
    claims=[Above(f"Rainbow does worse with no {name}.", MEAN_RETURN, FULL, f"No {name}") for name in ABLATIONS],
)
