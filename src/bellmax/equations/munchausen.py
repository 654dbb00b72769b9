"""Munchausen reinforcement learning (Vieillard et al. 2020), which adds the scaled log-policy to the reward."""

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks


@check_ranks(1, 0, 0)
def log_policy_bonus(q: Array, temperature: Array, floor: Array, alpha: float) -> Array:
    """Compute alpha * max(tau ln pi(a|s), l_0) for pi = softmax(Q / tau) (Vieillard et al. 2020, eq. 2, section 4).

    A learned Q-value is an expected return plus this bonus, which increases the action gap.

    Args:
        q: The action values Q(s, .), shape (actions,).
        temperature: The scalar temperature tau, in the units of `q`.
        floor: The scalar lower clip l_0, in the units of `q`.
        alpha: The scale of the bonus.

    Returns:
        The bonus of each action, shape (actions,).
    """
    return alpha * jnp.maximum(temperature * jax.nn.log_softmax(q / temperature), floor)


@check_ranks(1, 0)
def soft_policy(q_t: Array, temperature: Array) -> tuple[Array, Array]:
    """Compute the softmax policy and its entropy term (Vieillard et al. 2020, eq. 2).

    The soft value of s' is pi . Q + tau H(pi).

    Args:
        q_t: The action values Q(s', .), shape (actions,). An illegal action may have the value minus infinity.
        temperature: The scalar temperature tau, in the units of `q_t`.

    Returns:
        The probabilities pi = softmax(Q / tau), shape (actions,), and the scalar tau H(pi).
    """
    log_policy = jax.nn.log_softmax(q_t / temperature)
    policy = jnp.exp(log_policy)
    return policy, -temperature * jnp.sum(jnp.where(policy > 0, policy * log_policy, 0))
