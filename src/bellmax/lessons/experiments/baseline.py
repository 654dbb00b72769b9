"""REINFORCE with and without a baseline (Sutton and Barto 2018, section 13.4), at a fixed policy."""

from bellmax import REINFORCE
from bellmax.lessons.claims import Below, Near
from bellmax.lessons.drawing import CurvePanel, ScorePanel
from bellmax.lessons.envs import DelayedEffectCorridor
from bellmax.lessons.gradients import sample_gradients
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import make_step_grid

BLOCK = 25
EPISODES = make_step_grid(1000, every=BLOCK)
TRUE_GRADIENT = DelayedEffectCorridor.TRUE_GRADIENT
WITHOUT_BASELINE, WITH_BASELINE = "No baseline", "Learned baseline"
VARIANCE, LATE_VARIANCE, MEAN = "Variance of the gradient", "Variance in the second half", "Mean gradient"


def run_trial(use_baseline: bool, seed: int) -> Metrics:
    gradients = sample_gradients(REINFORCE, EPISODES[-1], use_baseline=use_baseline, n_episodes=1, seed=seed)
    variances = gradients.reshape(-1, BLOCK).var(axis=1, ddof=1)
    return {VARIANCE: variances, LATE_VARIANCE: variances[len(variances) // 2 :].mean(), MEAN: gradients.mean()}


LESSON = Lesson(
    setup=f"The first of {DelayedEffectCorridor.LENGTH} actions shifts the noisy rewards that follow. The policy stays "
    f"uniform, and each episode gives one estimate of the gradient, whose true value is {TRUE_GRADIENT:.2f}.",
    arms={WITHOUT_BASELINE: False, WITH_BASELINE: True},
    trial=run_trial,
    seeds=10,
    panels=[CurvePanel(VARIANCE, EPISODES, "Episodes", log=True), ScorePanel(MEAN, {"True gradient": TRUE_GRADIENT})],
    claims=[
        Below("Subtracting V(s) lowers the gradient's variance.", LATE_VARIANCE, WITH_BASELINE, WITHOUT_BASELINE),
        Near("The return gives the true gradient, to within 0.3.", MEAN, WITHOUT_BASELINE, TRUE_GRADIENT, within=0.3),
        Near("The baseline adds no bias, to within 0.1.", MEAN, WITH_BASELINE, TRUE_GRADIENT, within=0.1),
    ],
)
