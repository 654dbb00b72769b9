"""Advantage estimates and the losses of policy-gradient methods."""

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks
from bellmax.equations.td import lambda_returns

_EPSILON = 1e-8


@check_ranks(1, 1, 1, 1, 1)
def generalized_advantages(
    rewards: Array, discounts: Array, values_tm1: Array, values_t: Array, lambdas: Array
) -> Array:
    """Compute GAE, A_t = delta_t + discount * lambda * A_{t+1}, for a sequence (Schulman et al. 2016, eq. 16).

    It equals the lambda-return minus V(s). Lambda 0 gives the TD error, and 1 the bootstrapped return minus V(s).

    Args:
        rewards: The rewards, shape (steps,).
        discounts: The discounts, shape (steps,), 0 where s' is terminal.
        values_tm1: The value V(s) of each step's state, shape (steps,).
        values_t: The value V(s') of each step's next state, shape (steps,). After a truncation, s' is the final state.
        lambdas: The trace decay of each step, shape (steps,). It is 0 at an episode's last step.

    Returns:
        The advantages, shape (steps,).
    """
    return lambda_returns(rewards, discounts, values_t, lambdas) - values_tm1


@check_ranks(1, 1)
def normalized_advantages(advantages: Array, weights: Array) -> Array:
    """Subtract the mean and divide by the sample standard deviation. A single sample is left unchanged.

    Args:
        advantages: The advantages of a batch, shape (batch,).
        weights: 1 for each sample and 0 for padding, shape (batch,).

    Returns:
        The normalized advantages, shape (batch,).
    """
    count = jnp.sum(weights)
    centered = advantages - jnp.sum(weights * advantages) / jnp.maximum(count, 1)
    deviation = jnp.sqrt(jnp.sum(weights * centered**2) / jnp.maximum(count - 1, 1))
    return jnp.where(count > 1, centered / (deviation + _EPSILON), advantages)


@check_ranks(0, 0)
def policy_gradient_loss(log_prob: Array, advantage: Array) -> Array:
    """Compute -A ln pi(a|s), whose gradient is the negative policy gradient (Williams 1992; Sutton et al. 2000).

    Args:
        log_prob: The scalar ln pi(a|s).
        advantage: The scalar return or advantage A. It receives no gradient.

    Returns:
        The scalar loss.
    """
    return -jax.lax.stop_gradient(advantage) * log_prob


@check_ranks(0, 0)
def surrogate_loss(log_ratio: Array, advantage: Array) -> Array:
    """Compute -r A for the probability ratio r = pi(a|s) / pi_old(a|s) (Schulman et al. 2015, eq. 14).

    Args:
        log_ratio: The scalar ln r.
        advantage: The scalar advantage A under pi_old. It receives no gradient.

    Returns:
        The scalar loss.
    """
    return -jax.lax.stop_gradient(advantage) * jnp.exp(log_ratio)


@check_ranks(0, 0, 0)
def clipped_surrogate_loss(log_ratio: Array, advantage: Array, clip_range: Array) -> Array:
    """Compute PPO's loss -min(r A, clip(r, 1 - eps, 1 + eps) A) (Schulman et al. 2017, eq. 7).

    Args:
        log_ratio: The scalar ln r, for r = pi(a|s) / pi_old(a|s).
        advantage: The scalar advantage A under pi_old. It receives no gradient.
        clip_range: The scalar eps.

    Returns:
        The scalar loss.
    """
    clipped_ratio = jnp.clip(jnp.exp(log_ratio), 1 - clip_range, 1 + clip_range)
    return jnp.maximum(surrogate_loss(log_ratio, advantage), -jax.lax.stop_gradient(advantage) * clipped_ratio)


def approximate_kl(log_ratio: Array) -> Array:
    """Compute r - 1 - ln r, a non-negative and unbiased estimate of KL(pi_old || pi) from an action of pi_old.

    Args:
        log_ratio: ln r for r = pi(a|s) / pi_old(a|s), of any shape.

    Returns:
        The estimates, of the same shape.
    """
    return jnp.exp(log_ratio) - 1 - log_ratio


@check_ranks(1, 1, 1)
def explained_variance(predictions: Array, targets: Array, weights: Array) -> Array:
    """Compute 1 - Var(targets - predictions) / Var(targets): 1 for a perfect critic, and 0 for a constant one.

    Args:
        predictions: The values V(s), shape (batch,).
        targets: The returns, shape (batch,).
        weights: 1 for each sample and 0 for padding, shape (batch,).

    Returns:
        The scalar fraction, or 0 if the targets are constant. It is at least -1, so that a mean has no outliers.
    """

    def sum_squared_deviations(values: Array) -> Array:
        return jnp.sum(weights * (values - jnp.sum(weights * values) / jnp.maximum(jnp.sum(weights), 1)) ** 2)

    total = sum_squared_deviations(targets)
    return jnp.where(total > 0, 1 - sum_squared_deviations(targets - predictions) / total, 0).clip(-1)
