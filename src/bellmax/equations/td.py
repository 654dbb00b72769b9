"""Temporal-difference targets and losses. The suffix `_tm1` means time t-1, and `_t` means time t."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks


@check_ranks(1, 0, 0)
def n_step_return(rewards: Array, length: Array, terminal: Array, gamma: float) -> tuple[Array, Array]:
    """Reduce the first `length` rewards to one reward and one discount (Sutton and Barto 2018, eq. 7.1).

    Args:
        rewards: Consecutive rewards, shape (n,).
        length: The scalar number k of valid rewards, at most n.
        terminal: A scalar boolean: whether the state after k steps is terminal.
        gamma: The discount factor per step.

    Returns:
        The scalar reward sum_{i<k} gamma^i r_{i+1}, and the scalar discount: gamma^k, or 0 if `terminal`.
    """
    powers = jnp.array([gamma**i for i in range(len(rewards) + 1)], jnp.float32)
    is_included = jnp.arange(len(rewards)) < length
    return jnp.sum(jnp.where(is_included, powers[:-1] * rewards, 0)), jnp.where(terminal, 0, powers[length])


@check_ranks(1, 1, 1, 1)
def lambda_returns(rewards: Array, discounts: Array, values_t: Array, lambdas: Array) -> Array:
    """Compute G_t = r + discount * ((1 - lambda) V(s') + lambda G_{t+1}) for each step of a sequence.

    With V(s') = max_a Q(s', a), this is Q(lambda) (Peng and Williams 1996), as used by PQN (Gallici et al. 2025).

    Args:
        rewards: The rewards, shape (steps,).
        discounts: The discounts, shape (steps,), 0 where s' is terminal.
        values_t: The value V(s') of each step's next state, shape (steps,).
        lambdas: The trace decay of each step, shape (steps,). 0 cuts the trace, as the end of the sequence does.

    Returns:
        The returns, shape (steps,).
    """

    def accumulate_return(return_t: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, value, lambda_ = step
        return_tm1 = reward + discount * ((1 - lambda_) * value + lambda_ * return_t)
        return return_tm1, return_tm1

    return jax.lax.scan(accumulate_return, values_t[-1], (rewards, discounts, values_t, lambdas), reverse=True)[1]


def td_target(reward: Any, discount: Any, value_t: Any) -> Any:
    """Compute the TD target y = r + discount * V(s'), for floats or arrays.

    Args:
        reward: The reward r, in the units of `value_t`.
        discount: The discount, 0 if s' is terminal.
        value_t: The bootstrap value V(s'), whose definition depends on the algorithm.

    Returns:
        The target, with the broadcast shape of the arguments.
    """
    return reward + discount * value_t


@check_ranks(0, 0, 0, 0)
def td_error(q_tm1: Array, reward: Array, discount: Array, q_t: Array) -> Array:
    """Compute the TD error delta = r + discount * Q(s', a') - Q(s, a) (Mnih et al. 2015).

    Args:
        q_tm1: The scalar Q(s, a). It is the only argument that receives a gradient.
        reward: The scalar reward r, in the units of the Q-values.
        discount: The scalar discount, 0 if s' is terminal.
        q_t: The scalar Q(s', a').

    Returns:
        The scalar error.
    """
    return jax.lax.stop_gradient(td_target(reward, discount, q_t)) - q_tm1


@check_ranks(2, 1)
def greedy_value(values_t: Array, selector_q_t: Array) -> Array:
    """Select the row of `values_t` for a' = argmax_a selector(s', a).

    With the target network as the selector, this is Q-learning's maximum. With the online network, it is Double DQN
    (van Hasselt et al. 2016, eq. 4).

    Args:
        values_t: The outputs for s', shape (actions, outputs). The outputs are one value, logits or quantiles.
        selector_q_t: The Q-values that select a', shape (actions,).

    Returns:
        The outputs for a', shape (outputs,).
    """
    return action_value(values_t, jnp.argmax(selector_q_t))


def legal_values(q: Array, allowed: Array | None) -> Array:
    """Set the Q-values of illegal actions to minus infinity, which excludes them from a maximum.

    Args:
        q: The action values, shape (..., actions).
        allowed: A boolean mask that broadcasts to `q`, or None if every action is legal.

    Returns:
        The masked values, with the shape of `q`.
    """
    return q if allowed is None else jnp.where(allowed, q, -jnp.inf)


@check_ranks(2, 0)
def action_value(values: Array, action: Array) -> Array:
    """Compute `values[action]` as a masked sum, since the gradient of indexing is a slow scatter.

    Args:
        values: The outputs for each action, shape (actions, outputs).
        action: The scalar action index.

    Returns:
        The outputs for `action`, shape (outputs,).
    """
    return jnp.sum(jnp.where(jnp.arange(len(values))[:, None] == action, values, 0), axis=0)


@check_ranks(1, 2)
def dueling(value: Array, advantages: Array) -> Array:
    """Combine the dueling streams: Q(s, a) = V(s) + A(s, a) - mean_b A(s, b) (Wang et al. 2016, eq. 9).

    Args:
        value: The state value V(s), shape (outputs,).
        advantages: The advantages A(s, .), shape (actions, outputs).

    Returns:
        The outputs for each action, shape (actions, outputs).
    """
    return value + advantages - jnp.mean(advantages, axis=0)


@check_ranks(0)
def squared_loss(error: Array) -> Array:
    """Compute delta^2 / 2, which the mean of the targets minimizes.

    Args:
        error: The scalar TD error delta.

    Returns:
        The scalar loss.
    """
    return error**2 / 2


@check_ranks(0)
def huber_loss(error: Array) -> Array:
    """Compute delta^2 / 2 within [-1, 1] and |delta| - 1/2 outside, which clips the gradient (Mnih et al. 2015).

    Args:
        error: The scalar TD error delta.

    Returns:
        The scalar loss.
    """
    return jnp.where(jnp.abs(error) <= 1, error**2 / 2, jnp.abs(error) - 0.5)


def polyak(target: Array, online: Array, tau: float) -> Array:
    """Compute the soft target update (1 - tau) target + tau online (Lillicrap et al. 2016).

    Args:
        target: An array of the target network's parameters.
        online: The corresponding array of the online network.
        tau: The update rate in (0, 1]. 1 is a hard copy.

    Returns:
        The new target array.
    """
    return (1 - tau) * target + tau * online
