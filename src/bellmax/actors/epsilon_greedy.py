"""Epsilon-greedy action selection."""

from dataclasses import replace
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import schedules
from bellmax.actors.base import Actor
from bellmax.equations import td


class QFunction(Protocol):
    """The methods of `DiscreteLearner` that the actor calls. This package cannot import the learners."""

    def compute_q_values(self, policy: Any, obs: Array, mask: Array | None, key: Array | None) -> Array: ...

    def find_legal_actions(self, policy: Any, obs: Array, mask: Array | None) -> Array | None: ...


class EpsilonGreedyActor(Actor):
    """Selects a uniformly random legal action with probability epsilon, and otherwise the greedy action.

    Attributes:
        q_function: A `DiscreteLearner`, or any object with its `compute_q_values` and `find_legal_actions`.
        initial_epsilon: Epsilon at the start of the run.
        final_epsilon: Epsilon at the end of its linear schedule.
        fraction: The fraction of the run over which epsilon is annealed.
    """

    q_function: QFunction
    initial_epsilon: float
    final_epsilon: float
    fraction: float

    def get_epsilon(self, progress: Any) -> Any:
        """Return epsilon at `progress`, the elapsed fraction of the run."""
        return schedules.interpolate_linear(self.initial_epsilon, self.final_epsilon, self.fraction, progress)

    def get_metrics(self, progress: Any) -> dict[str, float]:
        return {"epsilon": float(self.get_epsilon(progress))}

    def scale_exploration(self, rank: float) -> Self:
        """Scale `final_epsilon` by `rank`: 0.05 maps to the range 0.4 to 0.4^8 of Horgan et al. 2018.

        The exponent 0.306 is ln 0.4 / ln 0.05.
        """
        max_epsilon = max(self.initial_epsilon, self.final_epsilon)
        return replace(self, final_epsilon=min(self.final_epsilon ** (0.306 * (1 + 7 * rank)), max_epsilon))

    def select_action(
        self, policy: Any, state: Any, obs: Array, mask: Array | None, key: Array, progress: Array, is_warmup: Array
    ) -> tuple[Array, Any, dict[str, Array]]:
        noise_key, sample_key = jax.random.split(key)
        epsilon = jnp.where(is_warmup, 1, self.get_epsilon(progress))
        q_values = self.q_function.compute_q_values(policy, obs, mask, noise_key)
        is_legal = self.q_function.find_legal_actions(policy, obs, mask)
        return sample_epsilon_greedy(sample_key, q_values, epsilon, is_legal), state, {}


def sample_epsilon_greedy(key: Array, q_values: Array, epsilon: Array, is_legal: Any | None = None) -> Array:
    """Return indices into the last axis of `q_values`, among those where `is_legal`. Rows explore independently."""
    if is_legal is None and q_values.ndim == 2:
        row_count, action_count = q_values.shape
        explore_sample, action_sample = jax.random.uniform(key, (2, row_count), jnp.float32)
        random_action = jnp.minimum((action_sample * action_count).astype(jnp.int32), action_count - 1)
        return jnp.where(explore_sample < epsilon, random_action, jnp.argmax(q_values, axis=1)).astype(jnp.int32)
    samples = jax.random.uniform(key, (len(q_values), 1 + q_values[0].size), jnp.float32)
    explore_sample, random_scores = samples[:, :1], samples[:, 1:]
    scores = jnp.where(explore_sample < epsilon, random_scores, q_values.reshape(random_scores.shape))
    return jnp.argmax(td.legal_values(scores.reshape(q_values.shape), is_legal), axis=-1).astype(jnp.int32)
