"""Plain gradient ascent, and the measurement of its gradient estimates."""

from typing import Any

import numpy as np

from bellmax.lessons.envs import DelayedEffectCorridor
from bellmax.lessons.training import make_step_grid, record_curves

# With these settings, an update is the learning rate times the textbook's gradient estimate.
PLAIN_GRADIENT: dict[str, Any] = {
    "n_envs": 1,
    "gamma": 1.0,
    "optimizer_class": "sgd",
    "max_grad_norm": None,
    "normalize_advantage": False,
    "normalize_observations": False,
    "normalize_rewards": False,
}
# The policy's step is so small that it stays uniform, while `vf_coef` gives the critic a useful one.
_POLICY_RATE, _CRITIC_RATE = 1e-5, 0.3


def sample_gradients(agent_class: Any, episode_count: int, **settings: Any) -> np.ndarray:
    """Train on a `DelayedEffectCorridor`, and return each episode's estimate of its `TRUE_GRADIENT`."""
    env = DelayedEffectCorridor()
    settings |= {"n_steps": env.LENGTH, "learning_rate": _POLICY_RATE, "vf_coef": _CRITIC_RATE / _POLICY_RATE}
    model = agent_class("LinearPolicy", env, ent_coef=0.0, **PLAIN_GRADIENT, **settings)

    def measure_logit() -> dict[str, float]:
        return {"logit": model.get_parameters()["policy"]["params/actor/output/kernel"][0, 1]}

    steps = make_step_grid((episode_count + 1) * env.LENGTH, every=env.LENGTH)
    # The loss is a mean over the episode's steps, and the gradient of the return is their sum.
    return np.diff(record_curves(model, steps, measure_logit)["logit"]) * env.LENGTH / _POLICY_RATE
