"""The transition tables of Gymnasium's FrozenLake, CliffWalking and Taxi, for simulation without `env.step`.

The simulation consumes the env's random generator exactly as `step` does, so the two can alternate in one run.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from bellmax.envs import env_state


class ToyTextDynamics:
    """A copy of the transition table and the initial state distribution of `env`.

    Attributes:
        outcomes: `outcomes[state][action]` is a CDF, and the (next_state, reward, terminated) of each outcome.
    """

    def __init__(self, env: gym.Env) -> None:
        self.env, self._wrapped = env_state.list_default_layers(env)[0], env
        self.max_episode_steps = env_state.get_time_limit(env) or 0
        self.initial_state_cdf = _compute_cdf(self.env.initial_state_distrib)
        self._table = {state: {a: list(rows) for a, rows in entry.items()} for state, entry in self.env.P.items()}
        self._initial_distribution = np.array(self.env.initial_state_distrib)
        table = (self._table[state] for state in range(len(self._table)))
        self.outcomes = [[_parse_outcomes(by_action[a]) for a in range(len(by_action))] for by_action in table]

    @staticmethod
    def supports_env(env: gym.Env) -> bool:
        is_builtin = env_state.is_from_modules(env, env_state.TABULAR_MODULES) and env.render_mode != "human"
        return is_builtin and not getattr(env.unwrapped, "fickle_passenger", False)

    def matches_env(self) -> bool:
        """Return whether the env's tables are unchanged. A user may modify them during training."""
        return self._table == self.env.P and np.array_equal(self._initial_distribution, self.env.initial_state_distrib)

    def set_env_state(self, state: int, length: int) -> None:
        """Set the env's `state`, and the episode `length` that its TimeLimit wrappers count."""
        self.env.s = state
        env_state.set_elapsed_steps(self._wrapped, length)


def _compute_cdf(probabilities: Any) -> list[float]:
    """Return the cumulative sums of `probabilities`, without the final 1."""
    return np.cumsum(probabilities)[:-1].tolist()


def _parse_outcomes(rows: list[tuple[Any, ...]]) -> tuple[list[float], list[tuple[int, float, bool]]]:
    probabilities = _compute_cdf([row[0] for row in rows]) if len(rows) > 1 else []
    return probabilities, [(int(state), float(reward), bool(terminated)) for _, state, reward, terminated in rows]
