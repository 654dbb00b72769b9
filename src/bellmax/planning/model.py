"""A finite Markov decision process (MDP), built from a toy-text env or from arrays."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy import sparse

from bellmax.envs.env_state import list_default_layers
from bellmax.envs.loading import make_named_env
from bellmax.errors import EnvError, SettingError
from bellmax.validation import to_finite_array

_PROBABILITY_TOLERANCE = 1e-6


class Model(NamedTuple):
    """A finite MDP.

    Attributes:
        transitions: Sparse probabilities, shape (states * actions, states). 1 minus a row's sum is the probability
            of termination.
        rewards: Expected rewards, shape (states, actions).
        initial_distribution: The probabilities of the initial state, shape (states,), if known.
    """

    transitions: Any
    rewards: np.ndarray
    initial_distribution: np.ndarray | None = None

    def q_values(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Compute the Bellman backup Q(s, a) = r(s, a) + gamma sum_s' p(s'|s, a) V(s').

        Args:
            values: The state values V, shape (states,).
            gamma: The discount factor.

        Returns:
            The action values, shape (states, actions).
        """
        return self.rewards + gamma * (self.transitions @ values).reshape(self.rewards.shape)

    def compute_termination_probabilities(self) -> np.ndarray:
        """Return the probability that each action terminates the episode, shape (states, actions)."""
        return 1 - self.transitions.sum(axis=1).reshape(self.rewards.shape)

    def find_zero_reward_actions(self, allowed: np.ndarray) -> np.ndarray:
        """Return the subset of the mask `allowed` from which the expected reward can stay zero forever."""
        candidates = allowed & (self.rewards == 0)
        while True:
            remaining = candidates & (self.transitions @ ~candidates.any(axis=1) == 0).reshape(candidates.shape)
            if (remaining == candidates).all():
                return candidates
            candidates = remaining

    def apply_policy(self, policy: Any) -> tuple[Any, np.ndarray]:
        """Return the transition matrix (states, states) and the expected rewards (states,) under `policy`."""
        probabilities, (n_states, n_actions) = self._to_probabilities(policy), self.rewards.shape
        row_starts = np.arange(n_states + 1) * n_actions
        policy_matrix = sparse.csr_array((probabilities.ravel(), np.arange(probabilities.size), row_starts))
        state_transitions = policy_matrix @ self.transitions
        state_transitions.eliminate_zeros()
        return state_transitions, (probabilities * self.rewards).sum(axis=1)

    def _to_probabilities(self, policy: Any) -> np.ndarray:
        n_states, n_actions = shape = self.rewards.shape
        if hasattr(policy, "predict"):
            policy = policy.predict(np.arange(n_states), deterministic=True)[0]
        array = to_finite_array("policy", policy)
        if array.shape == (n_states,) and np.isin(array, range(n_actions)).all():
            return np.eye(n_actions)[array.astype(int)]
        if array.shape != shape or array.min() < 0 or not np.allclose(array.sum(axis=1), 1, 0, _PROBABILITY_TOLERANCE):
            raise SettingError(
                f"policy must be an agent, {n_states} actions from 0 to {n_actions - 1}, "
                f"or probabilities of shape {shape} whose rows sum to 1, but got an array of shape {array.shape}."
            )
        return array / array.sum(axis=1, keepdims=True)


def to_model(model: Any) -> Model:
    if isinstance(model, tuple | list) and len(model) == 2:
        return _from_arrays(to_finite_array("transitions", model[0]), to_finite_array("rewards", model[1]))
    env = make_named_env(model, {}) if isinstance(model, str) else model
    if not (isinstance(env, gym.Env) and hasattr(env.unwrapped, "P")):
        raise EnvError(f"model must be an env with a table P or (transitions, rewards), but is {model!r}.")
    if isinstance(wrapper := list_default_layers(env)[0], gym.Wrapper):
        raise EnvError(f"The table P does not model {type(wrapper).__name__}. To plan without it, pass env.unwrapped.")
    if getattr(env.unwrapped, "fickle_passenger", False):
        raise EnvError("Taxi's table P does not model fickle_passenger=True.")
    try:
        return _from_table(env.unwrapped)
    except (LookupError, TypeError, ValueError) as error:
        expected = "(probability, next_state, reward, terminated)"
        raise EnvError(f"P[state][action] must be a list of {expected}. Or pass (transitions, rewards).") from error


def _from_table(env: Any) -> Model:
    n_states, n_actions = len(env.P), len(env.P[0])
    rows = [(s * n_actions + a, *outcome) for s in range(n_states) for a in range(n_actions) for outcome in env.P[s][a]]
    row_index, probability, state, reward, terminated = np.array(rows, float).T
    shape = n_states * n_actions, n_states
    transitions = sparse.csr_array((probability * (1 - terminated), (row_index.astype(int), state.astype(int))), shape)
    transitions.eliminate_zeros()
    rewards = np.bincount(row_index.astype(int), probability * reward, shape[0]).reshape(n_states, n_actions)
    return Model(transitions, rewards, getattr(env, "initial_state_distrib", None))


def _from_arrays(transitions: np.ndarray, rewards: np.ndarray) -> Model:
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or rewards.shape not in (shape, shape[:2]) or not transitions.size:
        raise SettingError(
            "transitions must have shape (states, actions, states), and rewards that shape or (states, actions), "
            f"but their shapes are {shape} and {rewards.shape}."
        )
    totals = transitions.sum(axis=2, keepdims=True)
    if transitions.min() < 0 or totals.max() > 1 + _PROBABILITY_TOLERANCE:
        raise SettingError("Each transitions[state, action] must be non-negative and sum to at most 1.")
    transitions = transitions / np.where(totals > 1 - _PROBABILITY_TOLERANCE, totals, 1)
    expected = rewards if rewards.ndim == 2 else (transitions * rewards).sum(axis=2)
    return Model(sparse.csr_array(transitions.reshape(-1, shape[0])), expected)
