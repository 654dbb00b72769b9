"""The lessons' names and titles. A lesson is imported on first use, so that listing them does not import JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bellmax.lessons.lesson import Lesson

TITLES = {
    "cliff": "Q-learning against SARSA on the cliff",
    "maximization-bias": "Maximization bias, and Double Q-learning",
    "deadly-triad": "Baird's counterexample, with each leg of the deadly triad removed",
    "replay-and-target": "Online Q-iteration, then with a replay, then with a target network",
    "buffer-size": "A replay that is too small, and one that is too large",
    "polyak": "Hard copies of the target network against Polyak averaging",
    "overestimation": "The values of DQN and Double DQN against the true return",
    "n-step": "The bias and variance of n-step returns",
    "prioritized": "Uniform against prioritized replay",
    "dueling": "Dueling when actions barely matter",
    "c51": "C51's histograms for a sure and a risky action",
    "noisy": "Noisy layers against epsilon on a long chain",
    "rainbow": "Rainbow with each part removed",
    "short-corridor": "REINFORCE learns a stochastic policy that epsilon-greedy cannot",
    "baseline": "The variance of the policy gradient, with and without a baseline",
    "gae": "The bias and variance of generalized advantage estimation",
    "trust-region": "Plain gradient steps against a trust region",
    "seeds": "Variation between seeds",
}


def load_lesson(name: str) -> "Lesson":
    return import_module(f"bellmax.lessons.experiments.{name.replace('-', '_')}").LESSON
