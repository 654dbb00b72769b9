"""Builds and trains the lessons' agents, and records their metrics."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from bellmax import DQN, BaseCallback, Monitor
from bellmax.lessons.lesson import Metrics

# A small DQN with every extension disabled, so that a lesson enables only those it studies.
BASELINE_SETTINGS: dict[str, Any] = {
    "double": False,
    "dueling": False,
    "n_steps": 1,
    "layer_norm": False,
    "normalize_observations": False,
    "normalize_rewards": False,
    "max_grad_norm": None,
    "net_arch": [64],
    "batch_size": 32,
    "learning_rate": 1e-3,
}
RANDOM_POLICY = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}
UPDATE_EVERY_STEP = {"train_freq": 1, "gradient_steps": 1}
EPSILON = 0.1
_UNLIMITED_STEPS = 10**9


def make_baseline_dqn(env: Any, seed: int, **settings: Any) -> DQN:
    return DQN("MlpPolicy", env, seed=seed, **(BASELINE_SETTINGS | settings))


def make_step_grid(steps: int, every: int) -> np.ndarray:
    return np.arange(every, steps + 1, every)


class _MeasureCallback(BaseCallback):
    def __init__(self, measure_metrics: Callable[[], Metrics], every: int) -> None:
        super().__init__(every=every)
        self.measure_metrics = measure_metrics
        self.curves: dict[str, list[Any]] = defaultdict(list)

    def _on_step(self) -> None:
        for name, value in self.measure_metrics().items():
            self.curves[name].append(value)


def record_curves(model: Any, steps: np.ndarray, measure_metrics: Callable[[], Metrics]) -> dict[str, np.ndarray]:
    """Train for `steps[-1]` steps, and return `measure_metrics()` at each of `steps`, from `make_step_grid`."""
    callback = _MeasureCallback(measure_metrics, every=int(steps[0]))
    model.learn(int(steps[-1]), callback)
    return {name: np.array(curve, float) for name, curve in callback.curves.items()}


def record_value_error(model: DQN, steps: np.ndarray, true_values: np.ndarray) -> np.ndarray:
    """Train, and return the RMS error of the Q-values against `true_values` (states, actions) at each of `steps`."""
    states = np.arange(len(true_values))
    curves = record_curves(model, steps, lambda: {"mse": np.mean(np.square(model.q_values(states) - true_values))})
    return np.sqrt(curves["mse"])


class _EpisodeLimitCallback(BaseCallback):
    def __init__(self, monitor: Monitor, episode_count: int) -> None:
        super().__init__(every=episode_count)
        self.monitor, self.episode_count = monitor, episode_count

    def _on_step(self) -> bool:
        return len(self.monitor.episode_lengths) < self.episode_count


def train_for_episodes(agent_class: Any, env: gym.Env, count: int, **settings: Any) -> tuple[Any, Any, Any]:
    """Train with gamma=1 and a constant epsilon. Return the model and the first `count` returns and lengths."""
    monitor = Monitor(env)
    model = agent_class(monitor, gamma=1.0, exploration_initial_eps=EPSILON, exploration_final_eps=EPSILON, **settings)
    model.learn(_UNLIMITED_STEPS, _EpisodeLimitCallback(monitor, count))
    return model, np.array(monitor.episode_returns[:count]), np.array(monitor.episode_lengths[:count])
