"""Replay buffer size: a small buffer causes forgetting, and a large one holds stale data."""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.lessons.claims import Above
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.envs import StepResult
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(12_000, every=200)
TRACK_LENGTH, SWAP_STEP = 1000, 7000
ANGLES = np.linspace(0, 2 * np.pi, TRACK_LENGTH, endpoint=False)
POSITIONS = np.stack([np.cos(ANGLES), np.sin(ANGLES)], axis=1).astype(np.float32)
REWARDED_ACTION = (np.sin(2 * ANGLES) > 0).astype(int)
SETTINGS = RANDOM_POLICY | {"gamma": 0.0, "learning_rate": 1e-2, "learning_starts": 50, "target_network": False}
SMALL, MEDIUM, LARGE = "Buffer of 50", "Buffer of 1,500", "Buffer of 12,000"
ACCURACY = "Share of the track with the right action"
BEFORE, AFTER = "Share right before the swap", "Share right after the swap"


class Track(gym.Env):
    """A circular track. The rewarded action alternates each quarter lap, and is inverted after step `SWAP_STEP`."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return POSITIONS[0], {}

    def step(self, action: int) -> StepResult:
        reward = float(self.is_rewarded(action, self.steps % TRACK_LENGTH))
        self.steps += 1
        return POSITIONS[self.steps % TRACK_LENGTH], reward, False, False, {}

    def is_rewarded(self, action: Any, index: int | slice) -> np.ndarray:
        return (action == REWARDED_ACTION[index]) != (self.steps > SWAP_STEP)


def run_trial(size: int, seed: int) -> Metrics:
    track, indices = Track(), slice(5, None, 10)
    model = make_baseline_dqn(track, seed, buffer_size=size, **SETTINGS)

    def measure_accuracy() -> Metrics:
        return {ACCURACY: track.is_rewarded(model.predict(POSITIONS[indices])[0], indices).mean()}

    curves = record_curves(model, STEPS, measure_accuracy)
    return curves | {
        BEFORE: curves[ACCURACY][STEPS <= SWAP_STEP].mean(),
        AFTER: curves[ACCURACY][STEPS > SWAP_STEP].mean(),
    }


LESSON = Lesson(
    setup=f"The agent circles a track of {TRACK_LENGTH:,} steps, and learns which of two actions is rewarded where. "
    f"At step {SWAP_STEP:,} the two swap, which makes all that it has stored out of date.",
    arms={SMALL: 50, MEDIUM: 1500, LARGE: 12_000},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(ACCURACY, STEPS, levels={"Guessing": 0.5})],
    claims=[
        Above(
            "A small buffer holds only the recent transitions, so the network forgets the rest.", BEFORE, MEDIUM, SMALL
        ),
        Above("A large buffer keeps stale experience, so it is slow to follow a change.", AFTER, MEDIUM, LARGE),
    ],
)
