"""Generalized advantage estimation (Schulman et al. 2016) with an imperfect critic, at a fixed policy."""

import numpy as np

from bellmax import A2C
from bellmax.lessons.claims import Above, Below, Near
from bellmax.lessons.drawing import ScorePanel
from bellmax.lessons.envs import DelayedEffectCorridor
from bellmax.lessons.gradients import sample_gradients
from bellmax.lessons.lesson import Lesson, Metrics

EPISODE_COUNT, WARMUP_EPISODES = 500, 100  # the critic converges during the warm-up
TRUE_GRADIENT = DelayedEffectCorridor.TRUE_GRADIENT
LOW, MEDIUM, HIGH = "lambda = 0", "lambda = 0.8", "lambda = 1"
MEAN, VARIANCE, ERROR = "Mean gradient", "Variance of the gradient", "Mean squared error"


def run_trial(gae_lambda: float, seed: int) -> Metrics:
    gradients = sample_gradients(A2C, EPISODE_COUNT, gae_lambda=gae_lambda, seed=seed)[WARMUP_EPISODES:]
    return {MEAN: gradients.mean(), VARIANCE: gradients.var(ddof=1), ERROR: np.mean((gradients - TRUE_GRADIENT) ** 2)}


LESSON = Lesson(
    setup=f"The first of {DelayedEffectCorridor.LENGTH} actions shifts the noisy rewards that follow, and the critic "
    "does not observe it. The policy stays uniform, and each episode gives one estimate of the gradient, whose true "
    f"value is {TRUE_GRADIENT:.2f}.",
    arms={LOW: 0.0, MEDIUM: 0.8, HIGH: 1.0},
    trial=run_trial,
    seeds=10,
    panels=[ScorePanel(MEAN, {"True gradient": TRUE_GRADIENT}), ScorePanel(VARIANCE), ScorePanel(ERROR)],
    claims=[
        Below("The TD error relies on the critic, so its gradient is biased.", MEAN, LOW, TRUE_GRADIENT),
        Near("The whole return is unbiased, to within 0.1.", MEAN, HIGH, TRUE_GRADIENT, within=0.1),
        Above("The whole return sums the noise of every reward, so it has more variance.", VARIANCE, HIGH, LOW),
        Below("An intermediate lambda has a smaller error than the TD error.", ERROR, MEDIUM, LOW),
        Below("It also has a smaller error than the whole return.", ERROR, MEDIUM, HIGH),
    ],
)
