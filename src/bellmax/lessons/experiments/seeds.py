"""The variance of one configuration's results across seeds."""

from bellmax.lessons.claims import format_number, get_claim_result
from bellmax.lessons.drawing import CurvePanel, ScorePanel
from bellmax.lessons.lesson import Finding, Lesson, Metrics, Results
from bellmax.lessons.training import make_baseline_dqn, make_step_grid, record_curves

STEPS = make_step_grid(10_000, every=250)
SETTINGS = {"learning_rate": 3e-3, "n_steps": 3, "learning_starts": 200, "stats_window_size": 5}
AGENT = "DQN"
RETURN, FINAL = "Return of the last 5 episodes", "Final return"


def run_trial(_: None, seed: int) -> Metrics:
    model = make_baseline_dqn("CartPole-v1", seed, **SETTINGS)
    returns = record_curves(model, STEPS, lambda: {RETURN: model.metrics()["return_mean"]})[RETURN]
    return {RETURN: returns, FINAL: returns[-1]}


class SeedVarianceClaim:
    def evaluate_results(self, results: Results) -> Finding:
        scores = results[FINAL][AGENT]
        worst, best = scores.min(), scores.max()
        low, high, mean, deviation = map(format_number, (worst, best, scores.mean(), scores.std(ddof=1)))
        return Finding(
            "One run is not representative: the best seed scores at least twice what the worst does.",
            get_claim_result(confirmed=best >= 2 * worst, contradicted=best < 2 * worst),
            f"{FINAL}: from {low} to {high}, with a mean of {mean} and a deviation of {deviation}.",
        )


LESSON = Lesson(
    setup="The same small DQN learns CartPole again and again. Only the seed changes.",
    arms={AGENT: None},
    trial=run_trial,
    seeds=30,
    panels=[CurvePanel(RETURN, STEPS, each_seed=True), ScorePanel(FINAL)],
    claims=[SeedVarianceClaim()],
)
