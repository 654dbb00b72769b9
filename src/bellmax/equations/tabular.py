"""Bootstrap values of the tabular methods. They take Python lists, which are faster than arrays for one sample."""

from collections.abc import Sequence


def double_value(selector_q_t: Sequence[float], q_t: Sequence[float]) -> float:
    """Compute Double Q-learning's Q_B(s', argmax_a Q_A(s', a)) (van Hasselt 2010).

    With the same table for both arguments, this is Q-learning's maximum. `td.greedy_value` is the array version.

    Args:
        selector_q_t: The values Q_A(s', .), which select the action.
        q_t: The values Q_B(s', .), which evaluate it.

    Returns:
        The value of s'.
    """
    return q_t[selector_q_t.index(max(selector_q_t))]


def expected_value(q_t: Sequence[float], epsilon: float) -> float:
    """Compute Expected SARSA's sum_a pi(a|s') Q(s', a) for an epsilon-greedy pi (Sutton and Barto 2018, eq. 6.9).

    Args:
        q_t: The values Q(s', .) of the legal actions.
        epsilon: The probability of a uniformly random action.

    Returns:
        The value of s'.
    """
    return (1 - epsilon) * max(q_t) + epsilon * sum(q_t) / len(q_t)
