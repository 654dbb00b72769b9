"""Dynamic programming, against known values."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bellmax import expected_td, policy_evaluation, policy_iteration, value_iteration
from bellmax.errors import BellmaxError

SOLVERS = value_iteration, policy_iteration
START_VALUES = {
    "FrozenLake-v1": {0.9: 0.068891, 0.95: 0.180472, 0.99: 0.542026, 1: 14 / 17},
    "FrozenLake8x8-v1": {0.9: 0.006411, 0.95: 0.048250, 0.99: 0.414640, 1: 1},
    "CliffWalking-v1": {0.9: -7.458134, 0.99: -12.247898, 1: -13},
    "Taxi-v4": {0.9: -1.263323, 0.99: 6.327464, 1: 7.93},
}


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("name", START_VALUES)
def test_solution_has_optimal_values_and_its_policy_attains_them(solve, name):
    env = gym.make(name)
    for gamma, expected in START_VALUES[name].items():
        solution = solve(env, gamma)
        assert solution.start_value == pytest.approx(expected, abs=1e-6)
        assert_allclose(policy_evaluation(env, solution.policy, gamma), solution.values, atol=1e-6)


@pytest.mark.parametrize("solve", SOLVERS)
def test_frozen_lake_and_cliff_walking_values_match_references(solve):
    values, _ = solve("FrozenLake-v1")
    top, bottom = [0.542026, 0.498803, 0.470696, 0.456852, 0.558451, 0, 0.358348, 0], [0.591799, 0.643080, 0.615208, 0]
    assert_allclose(values, [*top, *bottom, 0, 0.741720, 0.862837, 0], atol=1e-6)
    assert_allclose(solve("CliffWalking-v1", 1).q_values[36], [-13, -113, -14, -14])


@pytest.mark.parametrize("seed", range(5))
def test_random_mdps_match_exhaustive_policy_search(seed):
    rng = np.random.default_rng(seed)
    transitions, rewards = rng.dirichlet([0.3] * 4, (4, 2)), rng.normal(size=(4, 2, 4))
    expected, states = (transitions * rewards).sum(axis=2), np.arange(4)
    policy_values = [
        np.linalg.solve(np.eye(4) - 0.9 * transitions[states, p], expected[states, p]) for p in np.ndindex(*[2] * 4)
    ]
    for solve in SOLVERS:
        assert_allclose(solve((transitions, rewards), 0.9).values, np.max(policy_values, axis=0), atol=1e-9)
    uniform_values = np.linalg.solve(np.eye(4) - 0.9 * transitions.mean(axis=1), expected.mean(axis=1))
    assert_allclose(policy_evaluation((transitions, expected), np.full((4, 2), 0.5), 0.9), uniform_values)


def test_nonterminating_policy_has_infinite_value_unless_rewards_are_zero():
    assert policy_evaluation("CliffWalking-v1", [0] * 48, 1)[36] == -np.inf
    assert policy_evaluation("FrozenLake-v1", [3] * 16, 1)[0] == 0


def test_expected_td_diverges_on_bairds_counterexample():
    features = np.hstack([np.diag([2] * 6 + [1]), [[1]] * 6 + [[2]]])
    solid_action_model = np.eye(7)[[6] * 7][:, None], np.zeros((7, 1))
    weights = expected_td(solid_action_model, [0] * 7, features, [1] * 6 + [10, 1])
    assert_allclose(weights[1000], [114.434] * 6 + [6.850, 335.001], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: value_iteration(gym.wrappers.ClipReward(gym.make("Taxi-v4"), 0, 1)), "does not model ClipReward"),
        (lambda: value_iteration("CartPole-v1"), "a table P"),
        (lambda: value_iteration((np.ones((2, 2, 2)), np.ones((2, 2)))), "at most 1"),
        (lambda: value_iteration((np.ones((3, 2, 2)) / 2, np.ones((2, 3)))), r"\(states, actions, states\)"),
        (lambda: value_iteration(([[[1]]], [[1]]), 1, max_iterations=50), "did not converge"),
        (lambda: policy_iteration(([[[1]]], [[1]]), 1), "no finite value"),
        (lambda: policy_evaluation("FrozenLake-v1", [4] * 16), "16 actions from 0 to 3"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(BellmaxError, match=message):
        call()


@pytest.mark.parametrize("solve", SOLVERS)
def test_large_penalties_and_zero_reward_loops_are_solved(solve):
    assert solve((np.zeros((1, 3, 1)), [[0.95, 1, -1e12]])).policy == [1]
    transitions = np.array([[[1, 0], [0, 1]], [[0, 0], [0, 0]]])
    values, policy = solve((transitions, [[0, 1], [-2, -2]]), 1)
    assert (values.tolist(), policy[0]) == ([0, -2], 0)


@pytest.mark.parametrize("solve", SOLVERS)
def test_gamblers_problem_matches_the_closed_form(solve):
    transitions, rewards = np.zeros((21, 10, 21)), np.full((21, 10), -1e9)
    rewards[[0, 20]] = 0
    for capital in range(1, 20):
        for stake in range(1, min(capital, 20 - capital) + 1):
            transitions[capital, stake - 1, [capital + stake, capital - stake]] = 0.55, 0.45
            rewards[capital, stake - 1] = 0.55 * (capital + stake == 20)
    odds, policy = 0.45 / 0.55, solve((transitions, rewards), 1).policy
    assert policy_evaluation((transitions, rewards), policy, 1)[5] == pytest.approx((1 - odds**5) / (1 - odds**20))
