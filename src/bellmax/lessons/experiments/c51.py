"""C51 on two actions with equal means and different variances."""

import numpy as np

from bellmax.lessons.claims import Above, Near
from bellmax.lessons.drawing import HistogramPanel, ScorePanel
from bellmax.lessons.envs import Corridor
from bellmax.lessons.lesson import Lesson, Metrics
from bellmax.lessons.training import RANDOM_POLICY, make_baseline_dqn

STEPS, MAX_REWARD = 4000, 10.0
ATOMS = np.linspace(0, MAX_REWARD, 51)
SUPPORT = {"distribution": "categorical", "v_min": 0, "v_max": MAX_REWARD}
SETTINGS = RANDOM_POLICY | SUPPORT | {"net_arch": [], "learning_rate": [0.1, 0.0]}
SURE, RISKY = "Sure", "Risky"
PROBABILITY, MEAN, DEVIATION = "Probability", "Mean of the histogram", "Deviation of the histogram"


class RiskyBandit(Corridor):
    def get_reward(self, action: int) -> float:
        return MAX_REWARD * (self.np_random.random() < 0.5) if action else MAX_REWARD / 2


def run_trial(action: int, seed: int) -> Metrics:
    # Training is deterministic per seed, so both arms describe the same network.
    model = make_baseline_dqn(RiskyBandit(length=1, n_actions=2), seed, **SETTINGS).learn(STEPS)
    atoms, probabilities = model.return_distribution(0)
    mean = probabilities[action] @ atoms
    deviation = np.sqrt(probabilities[action] @ (atoms - mean) ** 2)
    return {PROBABILITY: probabilities[action], MEAN: mean, DEVIATION: deviation}


LESSON = Lesson(
    setup=f"One action has the reward {MAX_REWARD / 2:g}, and the other 0 or {MAX_REWARD:g} with equal probability.",
    arms={SURE: 0, RISKY: 1},
    trial=run_trial,
    seeds=10,
    panels=[HistogramPanel(PROBABILITY, ATOMS, "Return"), ScorePanel(MEAN)],
    claims=[
        Near("The means, which are all that DQN learns, agree to within 0.5.", MEAN, RISKY, SURE, within=0.5),
        Above("The histograms tell the risky action from the sure one.", DEVIATION, RISKY, SURE),
    ],
)
