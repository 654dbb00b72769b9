"""Policy evaluation, policy iteration and value iteration (Sutton and Barto 2018, chapter 4)."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.sparse.linalg import spsolve

from bellmax.errors import SettingError
from bellmax.planning.model import Model, to_model
from bellmax.validation import make_float_validator, make_int_validator, to_finite_array, validate_bool

_TIE_TOLERANCE = 1e-10  # relative to the magnitude of a value's terms
_ZERO_TOLERANCE = 1e-12
_validate_discount = make_float_validator(0, 1)


class Solution(tuple[np.ndarray, np.ndarray]):
    """The tuple `(values, policy)` that a solver returns, with further results as attributes.

    Attributes:
        values: The optimal state values, shape (states,).
        policy: An optimal action for each state, shape (states,). Ties are broken towards termination.
        q_values: The optimal action values, shape (states, actions).
        start_value: The expected value of the initial state, or None if the model has no initial distribution.
        iterations: The number of policy evaluations or value sweeps.
    """

    values: np.ndarray
    policy: np.ndarray
    q_values: np.ndarray
    start_value: float | None
    iterations: int


def policy_evaluation(model: Any, policy: Any, gamma: float = 0.99) -> np.ndarray:
    """Compute a policy's state values by solving V = r + gamma P V (Sutton and Barto 2018, section 4.1).

    Args:
        model: An env with a transition table `P`, its ID, or a pair of arrays `(transitions, rewards)`.
            `transitions` has shape (states, actions, states), and 1 minus a row's sum is the probability of
            termination. `rewards` has the same shape, or (states, actions).
        policy: Actions of shape (states,), probabilities of shape (states, actions), or an agent.
        gamma: The discount factor, in [0, 1].

    Returns:
        The values, shape (states,). With `gamma=1`, a state whose return diverges has an infinite or NaN value.

    Raises:
        EnvError: If the env has no table `P`, or a wrapper that `P` does not model.
        SettingError: If an array or `gamma` is invalid.
    """
    return _solve_values(*to_model(model).apply_policy(policy), _validate_discount("gamma", gamma))


def policy_iteration(model: Any, gamma: float = 0.99) -> Solution:
    """Alternate exact evaluation and greedy improvement until the policy is stable (Sutton and Barto 2018, 4.3).

    Args:
        model: The MDP, as in `policy_evaluation`.
        gamma: The discount factor, in [0, 1].

    Returns:
        The `Solution`, which unpacks as `(values, policy)`.

    Raises:
        SettingError: If an argument is invalid, or a value is not finite with `gamma=1`.
    """
    mdp, gamma = to_model(model), _validate_discount("gamma", gamma)
    policy, iterations = _make_initial_policy(mdp), 0
    while True:
        values, iterations = _solve_values(*mdp.apply_policy(policy), gamma), iterations + 1
        if not np.isfinite(values).all():
            raise SettingError(f"With gamma=1, state {np.isfinite(values).argmin()} has no finite value. Lower gamma.")
        q_values = mdp.q_values(values, gamma)
        is_greedy = _find_greedy_actions(mdp, values, gamma)[np.arange(len(policy)), policy]
        if is_greedy.all():
            return _make_solution(mdp, values, gamma, iterations)
        policy = np.where(is_greedy, policy, q_values.argmax(axis=1))


def value_iteration(
    model: Any, gamma: float = 0.99, *, tolerance: float = 1e-13, max_iterations: int = 100_000
) -> Solution:
    """Repeat V(s) <- max_a Q(s, a) until the values converge (Sutton and Barto 2018, section 4.4).

    Args:
        model: The MDP, as in `policy_evaluation`.
        gamma: The discount factor, in [0, 1].
        tolerance: The maximum change of a value in the last sweep, relative to the largest absolute value.
        max_iterations: The maximum number of sweeps.

    Returns:
        The `Solution`, which unpacks as `(values, policy)`.

    Raises:
        SettingError: If an argument is invalid, or the values do not converge within `max_iterations`.
    """
    mdp, gamma = to_model(model), _validate_discount("gamma", gamma)
    tolerance = make_float_validator(0)("tolerance", tolerance)
    values = np.zeros(len(mdp.rewards))
    if gamma == 1:  # a zero-reward cycle would preserve any initial overestimate
        values = np.nan_to_num(_solve_values(*mdp.apply_policy(_make_initial_policy(mdp)), gamma), posinf=0, neginf=0)
    for iterations in range(1, make_int_validator(1)("max_iterations", max_iterations) + 1):
        previous, values = values, mdp.q_values(values, gamma).max(axis=1)
        if np.abs(values - previous).max() <= tolerance * np.abs(values).max():
            return _make_solution(mdp, values, gamma, iterations)
    raise SettingError(f"The values did not converge in max_iterations={max_iterations:,}. Raise it, or lower gamma.")


def expected_td(
    model: Any,
    policy: Any,
    features: Any,
    weights: Any,
    gamma: float = 0.99,
    *,
    learning_rate: float = 0.01,
    sweeps: int = 1000,
    state_weights: Any = None,
    bootstrap: bool = True,
) -> np.ndarray:
    """Run expected updates of semi-gradient TD(0) on V = features @ w (Sutton and Barto 2018, section 11.2).

    Each sweep applies w <- w + learning_rate sum_s d(s) (target(s) - V(s)) x(s), where x(s) is a row of `features`.

    Args:
        model: The MDP, as in `policy_evaluation`.
        policy: The policy to evaluate, as in `policy_evaluation`.
        features: The feature matrix, shape (states, weights).
        weights: The initial w, shape (weights,).
        gamma: The discount factor, in [0, 1].
        learning_rate: The step size.
        sweeps: The number of updates.
        state_weights: The unnormalized state distribution d, shape (states,). The default is uniform.
        bootstrap: Whether the target is r + gamma P V. Otherwise it is the true value.

    Returns:
        The initial weights and those after each sweep, shape (sweeps + 1, weights).

    Raises:
        SettingError: If an argument is invalid, or the shapes are inconsistent.
    """
    transitions, rewards = to_model(model).apply_policy(policy)
    gamma, learning_rate = _validate_discount("gamma", gamma), make_float_validator(0)("learning_rate", learning_rate)
    x, history = to_finite_array("features", features), [to_finite_array("weights", weights)]
    d = to_finite_array("state_weights", np.ones(len(rewards)) if state_weights is None else state_weights)
    if x.shape != rewards.shape + history[0].shape or d.shape != rewards.shape or not d.sum() > 0:
        expected = f"shape {rewards.shape + history[0].shape}, and state_weights shape {rewards.shape}"
        raise SettingError(f"features must have {expected} and a positive sum, but got {x.shape} and {d.shape}.")
    true_values = None if validate_bool("bootstrap", bootstrap) else _solve_values(transitions, rewards, gamma)
    for _ in range(make_int_validator(0)("sweeps", sweeps)):
        values = x @ history[-1]
        targets = rewards + gamma * (transitions @ values) if true_values is None else true_values
        history.append(history[-1] + learning_rate * (d / d.sum() * (targets - values)) @ x)
    return np.array(history)


def _solve_values(transitions: Any, rewards: np.ndarray, gamma: float) -> np.ndarray:
    values, is_unknown = np.zeros(len(rewards)), np.ones(len(rewards), bool)
    if gamma == 1:  # a closed class of states has value 0, or no finite value
        _, component = connected_components(transitions, connection="strong")
        source, destination = transitions.nonzero()
        terminating_states = np.flatnonzero(transitions.sum(axis=1) < 1 - _ZERO_TOLERANCE)
        exit_states = [*source[component[source] != component[destination]], *terminating_states]
        is_unknown = np.isin(component, component[exit_states])
        for sign in (-1, 1):
            is_divergent = np.isfinite(_compute_distances(transitions, ~is_unknown & (sign * rewards > 0)))
            values[is_divergent] = np.where(values[is_divergent] == 0, sign * np.inf, np.nan)
        is_unknown &= values == 0
    system = sparse.eye_array(is_unknown.sum()) - gamma * transitions[is_unknown][:, is_unknown]
    values[is_unknown] = spsolve(system.tocsc(), rewards[is_unknown]) if is_unknown.any() else 0
    return values


def _compute_distances(transitions: Any, is_goal: np.ndarray) -> np.ndarray:
    """Return the minimum number of steps from each state to a state in `is_goal`."""
    return dijkstra(transitions.T, indices=np.flatnonzero(is_goal), unweighted=True, min_only=True)


def _find_greedy_actions(mdp: Model, values: np.ndarray, gamma: float) -> np.ndarray:
    """Return the mask (states, actions) of the actions whose value is maximal within `_TIE_TOLERANCE`."""
    q_values, states = mdp.q_values(values, gamma), np.arange(len(values))
    magnitudes = mdp._replace(rewards=np.abs(mdp.rewards)).q_values(np.abs(values), gamma)
    best = q_values.argmax(axis=1)
    return q_values >= (q_values[states, best] - _TIE_TOLERANCE * magnitudes[states, best])[:, None]


def _make_initial_policy(mdp: Model) -> np.ndarray:
    """Return a policy that terminates or reaches a zero-reward cycle where possible, for finite values at gamma=1."""
    return _select_terminating_actions(mdp, np.ones(mdp.rewards.shape, bool), np.ones(len(mdp.rewards), bool))


def _select_terminating_actions(mdp: Model, allowed: np.ndarray, can_absorb: np.ndarray) -> np.ndarray:
    """Select an `allowed` action per state that approaches termination. With gamma=1, a tied one may cycle forever.

    In the states of `can_absorb`, a zero-reward cycle counts as termination.
    """
    is_absorbing = mdp.find_zero_reward_actions(allowed & can_absorb[:, None])
    end_scores = mdp.compute_termination_probabilities() + 2 * is_absorbing
    transitions, _ = mdp.apply_policy(allowed / allowed.sum(axis=1, keepdims=True))
    distances = _compute_distances(transitions, (allowed & (end_scores > _ZERO_TOLERANCE)).any(axis=1))
    edges = mdp.transitions.tocoo()
    progress_probabilities = edges.data * (distances[edges.col] < distances[edges.row // allowed.shape[1]])
    scores = end_scores + np.bincount(edges.row, progress_probabilities, allowed.size).reshape(allowed.shape)
    return np.where(allowed, scores, -1).argmax(axis=1)


def _make_solution(mdp: Model, values: np.ndarray, gamma: float, iterations: int) -> Solution:
    is_greedy = _find_greedy_actions(mdp, values, gamma)
    result = Solution((values, _select_terminating_actions(mdp, is_greedy, np.abs(values) < _ZERO_TOLERANCE)))
    result.values, result.policy, result.q_values, result.iterations = *result, mdp.q_values(values, gamma), iterations
    result.start_value = None if mdp.initial_distribution is None else float(mdp.initial_distribution @ values)
    return result
