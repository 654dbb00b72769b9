"""Cliff walking (Sutton and Barto 2018, example 6.6)."""

from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from bellmax import QLearning, Sarsa
from bellmax.lessons.claims import Above, Below
from bellmax.lessons.drawing import CurvePanel, assign_colors
from bellmax.lessons.lesson import Lesson, Metrics, Results
from bellmax.lessons.training import EPSILON, make_step_grid, train_for_episodes

BLOCK, ROWS, COLUMNS, GOAL = 10, 4, 12, 47
EPISODES = make_step_grid(500, every=BLOCK)
MAX_PATH_LENGTH = ROWS * COLUMNS
Q_LEARNING, SARSA = "Q-learning", "SARSA"
RETURN, LATE_RETURN = "Return while exploring", "Return in the last 100 episodes"
PATH, CLEARANCE = "Greedy path", "Most rows between the greedy path and the cliff"


def get_greedy_path(model: Any, env: gym.Env) -> np.ndarray:
    """Return the greedy policy's rows and columns, shape (2, MAX_PATH_LENGTH + 1), padded with the goal."""
    states = [env.reset()[0]]
    for _ in range(MAX_PATH_LENGTH):
        states.append(GOAL if states[-1] == GOAL else env.step(int(model.predict(states[-1])[0]))[0])
    return np.array(np.divmod(states, COLUMNS))


def run_trial(agent_class: Any, seed: int) -> Metrics:
    env = gym.make("CliffWalking-v1").unwrapped
    model, returns, _ = train_for_episodes(agent_class, env, EPISODES[-1], learning_rate=0.5, seed=seed)
    path = get_greedy_path(model, env)
    return {
        RETURN: returns.reshape(-1, BLOCK).mean(axis=1),
        LATE_RETURN: returns[-100:].mean(),
        PATH: path,
        CLEARANCE: ROWS - 2 - path[0].min(),
    }


class PathPanel:
    def draw_results(self, axes: Axes, results: Results) -> None:
        for _, paths, color in assign_colors(results[PATH]):
            # Jitter keeps identical paths from overlapping.
            for (rows, columns), jitter in zip(paths, np.linspace(-0.15, 0.15, len(paths)), strict=True):
                axes.plot(columns + jitter, rows + jitter, color=color, alpha=0.4, linewidth=1)
        axes.add_patch(Rectangle((0.5, ROWS - 1.5), COLUMNS - 2, 1, color="lightgrey"))
        for column, text in (0, "Start"), ((COLUMNS - 1) / 2, "The cliff"), (COLUMNS - 1, "Goal"):
            axes.text(column, ROWS - 0.7, text, ha="center", va="center")
        axes.set(xlim=(-1, COLUMNS), ylim=(ROWS - 0.5, -0.5), xticks=[], yticks=[], xlabel="Each seed's greedy path")


LESSON = Lesson(
    setup="Each step along the cliff costs 1, and a fall costs 100. "
    f"Both agents take a random action {EPSILON:.0%} of the time.",
    arms={Q_LEARNING: QLearning, SARSA: Sarsa},
    trial=run_trial,
    seeds=30,
    panels=[CurvePanel(RETURN, EPISODES, "Episodes", levels={"Shortest path": -13}, limits=(-100, 0)), PathPanel()],
    claims=[
        Below("Q-learning learns the shortest path, on the edge, and SARSA keeps away.", CLEARANCE, Q_LEARNING, SARSA),
        Above("SARSA accounts for its exploration, so it earns more while exploring.", LATE_RETURN, SARSA, Q_LEARNING),
    ],
)
