"""One-step TD control with a table or a linear function. It is plain Python, as one JAX call costs ten steps."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.equations.tabular import double_value, expected_value
from bellmax.equations.td import td_target


class LegalActions:
    """A state's legal actions. `select_values` extracts their values from a row, and is None without a mask."""

    __slots__ = "actions", "select_values"

    def __init__(self, actions: Sequence[int], is_masked: bool = True) -> None:
        self.actions = tuple(actions)
        indices = self.actions if len(actions) > 1 else [slice(actions[0], actions[0] + 1)]
        self.select_values: Callable[[Any], Any] | None = operator.itemgetter(*indices) if is_masked else None

    @staticmethod
    def from_mask(mask: Any) -> "LegalActions":
        return LegalActions(np.flatnonzero(mask).tolist())


class TableValues:
    """Action values in a table. A state is a row index."""

    def __init__(self, values: np.ndarray) -> None:
        self.rows: list[list[float]] = values.tolist()
        self.get_values: Callable[[Any], list[float]] = self.rows.__getitem__

    def to_array(self) -> np.ndarray:
        return np.array(self.rows)

    def update_value(self, state: Any, action: int, target: float, rate: float) -> None:
        """Q(s, a) <- Q(s, a) + alpha (target - Q(s, a))"""
        row = self.rows[state]
        row[action] += rate * (target - row[action])


class LinearValues:
    """Linear action values Q(s, a) = w_a . x. A state is the feature vector x."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = np.array(weights.T, order="C")

    def to_array(self) -> np.ndarray:
        return self._weights.T.copy()

    def get_values(self, features: np.ndarray) -> list[float]:
        return (self._weights @ features).tolist()

    def update_value(self, features: np.ndarray, action: int, target: float, rate: float) -> None:
        """Take a semi-gradient step, divided by |x|^2 so that `rate` is the fraction of the error removed."""
        weights = self._weights[action]
        error = target - weights @ features
        if not abs(error) < 1e100:
            raise FloatingPointError
        weights += rate * error / max(1.0, features @ features) * features


ValueFunction = TableValues | LinearValues


class LinearMaskModel:
    """Predicts which actions are illegal from a feature vector, by normalized least mean squares on its errors."""

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = np.array(weights)  # (features, actions); scores are near 1 if illegal, else near 0

    def update_weights(self, features: np.ndarray, legal: LegalActions) -> None:
        errors = 1 - features @ self.weights
        errors[list(legal.actions)] -= 1
        if np.abs(errors).max() > 0.4:  # a smaller error is on the correct side of the threshold of 0.5
            self.weights += np.outer(features / max(1.0, features @ features), errors)

    def predict_legal(self, features: Any) -> Any:
        """Return booleans of shape (batch, actions), for NumPy or JAX features of shape (batch, features)."""
        scores = features @ self.weights
        return scores < scores.min(axis=1, keepdims=True).clip(min=0) + 0.5


class TabularClosures(NamedTuple):
    """`select_action(state, legal)` and `learn_step(state, action, reward, state_t, terminated, legal_t)`.

    Both return the next action.
    """

    select_action: Callable[[Any, LegalActions], int]
    learn_step: Callable[[Any, int, float, Any, bool, LegalActions], int]


class TabularLearner:
    """One-step TD control. `target` selects the next state's value: "max", "double", "sampled" or "expected"."""

    def __init__(self, value_functions: Sequence[ValueFunction], n_actions: int, target: str, gamma: float) -> None:
        self.value_functions, self.target, self.gamma = value_functions, target, gamma
        self.all_actions = LegalActions(range(n_actions), is_masked=False)
        self.legal_by_state: dict[int, LegalActions] = {}  # by state, for predictions that receive no mask
        self.mask_model: LinearMaskModel | None = None  # replaces `legal_by_state` for linear functions
        self.get_values = value_functions[0].get_values if len(value_functions) == 1 else self._compute_mean_values

    def to_arrays(self, state_count: int) -> dict[str, np.ndarray]:
        """Return copies of the arrays that a saved model holds."""
        legal = np.ones((state_count, len(self.all_actions.actions)), bool)
        for state, legal_actions in list(self.legal_by_state.items()):
            legal[state] = False
            legal[state, legal_actions.actions] = True
        arrays = {"values": np.stack([function.to_array() for function in self.value_functions]), "legal": legal}
        return arrays | ({"mask_weights": self.mask_model.weights.copy()} if self.mask_model else {})

    def _compute_mean_values(self, state: Any) -> list[float]:
        values = (function.get_values(state) for function in self.value_functions)
        return [(first + second) / 2 for first, second in zip(*values, strict=True)]

    def make_functions(self, next_uniform: Callable[[], float], epsilon: float, rate: float) -> TabularClosures:
        """Return closures, as attribute lookups would double the step time. `next_uniform` samples from [0, 1)."""
        get_values, legal_by_state, mask_model, gamma = (
            self.get_values,
            self.legal_by_state,
            self.mask_model,
            self.gamma,
        )
        value_functions, update_value = self.value_functions, self.value_functions[0].update_value
        is_table, rows = isinstance(value_functions[0], TableValues), getattr(value_functions[0], "rows", None)
        is_max, is_sampled, is_double = (self.target == name for name in ("max", "sampled", "double"))

        def select_action(state: Any, legal: LegalActions, q: Any = None, max_q: float = 0.0) -> int:
            """Select epsilon-greedily. `q` and `max_q` are the legal actions' values and their maximum, if known."""
            uniform = next_uniform()
            if legal.select_values:
                if is_table:
                    legal_by_state[state] = legal
                elif mask_model:
                    mask_model.update_weights(state, legal)
            if uniform < epsilon:
                return legal.actions[int(uniform / epsilon * len(legal.actions))]
            if q is None:
                q = legal.select_values(get_values(state)) if legal.select_values else get_values(state)
                max_q = max(q)
            index, tie_count = q.index(max_q), q.count(max_q)
            if tie_count > 1:
                for _ in range(int((uniform - epsilon) / (1 - epsilon) * tie_count) % tie_count):
                    index = q.index(max_q, index + 1)
            return legal.actions[index]

        def learn_double_step(
            state: Any, action: int, reward: float, state_t: Any, terminated: bool, legal_t: LegalActions
        ) -> int:
            selector, evaluator = value_functions if next_uniform() < 0.5 else value_functions[::-1]
            select_values = legal_t.select_values or list
            if terminated:
                selector.update_value(state, action, td_target(reward, gamma, 0), rate)
                return 0
            selector_q_t = select_values(selector.get_values(state_t))
            value_t = double_value(selector_q_t, select_values(evaluator.get_values(state_t)))
            selector.update_value(state, action, td_target(reward, gamma, value_t), rate)
            return select_action(state_t, legal_t)

        def learn_step(
            state: Any, action: int, reward: float, state_t: Any, terminated: bool, legal_t: LegalActions
        ) -> int:
            if terminated:
                update_value(state, action, reward, rate)
                return 0
            if is_sampled:
                action_t = select_action(state_t, legal_t)
                update_value(state, action, td_target(reward, gamma, get_values(state_t)[action_t]), rate)
                return action_t
            select_values = legal_t.select_values
            q_t = get_values(state_t) if rows is None else rows[state_t]
            if select_values:
                q_t = select_values(q_t)
            max_q = max(q_t)
            target = td_target(reward, gamma, max_q if is_max else expected_value(q_t, epsilon))
            if rows is None:
                update_value(state, action, target, rate)
                return select_action(state_t, legal_t)
            row = rows[state]
            row[action] += rate * (target - row[action])  # `update_value`, inlined: the call costs 10% of a step
            return select_action(state_t, legal_t, None if state_t == state else q_t, max_q)

        return TabularClosures(select_action, learn_double_step if is_double else learn_step)
