"""Plain gradient steps against a trust region (Schulman et al. 2015), on CartPole."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax import A2C, TRPO
from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel
from bellmax.lessons.gradients import PLAIN_GRADIENT
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import make_step_grid, record_curves

ROLLOUT_LENGTH, TARGET_KL, MIN_KL, CRITIC_RATE = 500, 0.01, 1e-6, 0.01
STEPS = make_step_grid(30 * ROLLOUT_LENGTH, every=ROLLOUT_LENGTH)
SETTINGS = PLAIN_GRADIENT | {
    "n_steps": ROLLOUT_LENGTH,
    "net_arch": [32],
    "activation_fn": "tanh",
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "stats_window_size": 5,
}
# TRPO's critic takes the same single step per rollout as that of the other arms.
TRPO_SETTINGS = {
    "target_kl": TARGET_KL,
    "learning_rate": CRITIC_RATE,
    "batch_size": ROLLOUT_LENGTH,
    "n_critic_updates": 1,
    "cg_max_steps": 15,
    "cg_damping": 0.1,
}
SMALL, LARGE, TRUST_REGION = "Small gradient steps", "Large gradient steps", "TRPO"
RETURN, FINAL_RETURN, MAX_DROP = "Return", "Final return", "Largest fraction of the peak return lost"
KL, MAX_KL = "KL per update", "Largest KL divergence"


class ObservationRecorder(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.recent_observations: deque[np.ndarray] = deque(maxlen=ROLLOUT_LENGTH)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.recent_observations.append(observation)
        return observation


def make_gradient_arm(learning_rate: float) -> tuple[Any, dict[str, Any]]:
    """Return A2C with plain gradient steps. `vf_coef` keeps the critic's step size independent of `learning_rate`."""
    return A2C, {"learning_rate": learning_rate, "ent_coef": 0.0, "vf_coef": CRITIC_RATE / learning_rate}


def run_trial(arm: tuple[Any, dict[str, Any]], seed: int) -> Metrics:
    (agent_class, settings), env = arm, ObservationRecorder(gym.make("CartPole-v1"))
    model = agent_class("MlpPolicy", env, seed=seed, **SETTINGS, **settings)
    observations: Any = None
    old_probabilities: Any = None

    def measure_update() -> Metrics:
        """Compare the policy with that of the previous call, on the observations that were recent then."""
        nonlocal observations, old_probabilities
        metrics = {RETURN: model.metrics()["return_mean"]}
        if observations is not None:
            old, new = np.maximum([old_probabilities, model.action_probabilities(observations)], 1e-30)
            metrics[KL] = max(np.sum(old * np.log(old / new), axis=1).mean(), MIN_KL)
        observations = np.array(env.recent_observations)
        old_probabilities = model.action_probabilities(observations)
        return metrics

    curves = record_curves(model, STEPS, measure_update)
    drops = 1 - curves[RETURN] / np.maximum.accumulate(curves[RETURN])
    return curves | {FINAL_RETURN: curves[RETURN][-5:].mean(), MAX_DROP: drops.max(), MAX_KL: curves[KL].max()}


LESSON = Lesson(
    setup=f"Each agent updates its CartPole policy once per {ROLLOUT_LENGTH} steps. A plain gradient step has a fixed "
    f"learning rate, and TRPO instead limits the KL divergence between the old and the new policy to {TARGET_KL}.",
    arms={
        SMALL: make_gradient_arm(0.03),
        LARGE: make_gradient_arm(1.0),
        TRUST_REGION: (TRPO, TRPO_SETTINGS),
    },
    trial=run_trial,
    seeds=8,
    panels=[
        CurvePanel(RETURN, STEPS, each_seed=True),
        CurvePanel(KL, STEPS[1:], levels={"target_kl": TARGET_KL}, log=True, each_seed=True),
    ],
    claims=[
        Above("A fixed learning rate does not bound the change of the policy.", MAX_KL, LARGE, TRUST_REGION),
        Above("Large gradient steps destroy more of what was learned than TRPO's.", MAX_DROP, LARGE, TRUST_REGION),
        Below("So they end with a lower return.", FINAL_RETURN, LARGE, TRUST_REGION),
        Below("Small gradient steps learn more slowly than TRPO.", FINAL_RETURN, SMALL, TRUST_REGION),
    ],
)
