"""Epsilon-greedy exploration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import TINY_SETTINGS, CounterEnv

from bellmax import DQN
from bellmax.actors.epsilon_greedy import sample_epsilon_greedy
from bellmax.prng import Stream, derive_key, derive_seed

KEY = derive_key(derive_seed(0, Stream.ACTING), 0)


def test_epsilon_greedy_samples_independently_per_env():
    q_values = jnp.tile(jnp.array([0.0, 0.0, 1.0, 0.0]), (20_000, 1))
    actions = jax.jit(sample_epsilon_greedy)(KEY, q_values, 0.4)
    assert_allclose(np.bincount(actions) / len(actions), [0.1, 0.1, 0.7, 0.1], atol=0.01)


@pytest.mark.unoptimized
def test_exploration_repeat_repeats_random_actions():
    env = CounterEnv()
    DQN("MlpPolicy", env, exploration_repeat=10, exploration_final_eps=1, **TINY_SETTINGS).learn(409)
    actions = np.reshape([action for _, action, *_ in env.log[9:]], (40, 10))
    assert (actions == actions[:, :1]).all() and 0.25 < actions.mean() < 0.75
