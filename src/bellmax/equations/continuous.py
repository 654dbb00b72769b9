"""Policies and targets for continuous actions, which are scaled to [-1, 1]."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks


@check_ranks(1, 1, 1, 1)
def ornstein_uhlenbeck(noise: Array, normal: Array, mean: Array, sigma: Array, theta: float, dt: float) -> Array:
    """Advance an Ornstein-Uhlenbeck process by one step.

    x' = x + theta (mean - x) dt + sigma sqrt(dt) normal (Uhlenbeck and Ornstein 1930; Lillicrap et al. 2016).
    With theta = dt = 1, this is uncorrelated Gaussian noise.

    Args:
        noise: The current state x, shape (action_size,).
        normal: A standard normal sample, shape (action_size,).
        mean: The long-run mean, shape (action_size,).
        sigma: The noise scale, shape (action_size,).
        theta: The rate of mean reversion.
        dt: The time increment.

    Returns:
        The next state x', shape (action_size,).
    """
    return noise + theta * (mean - noise) * dt + sigma * math.sqrt(dt) * normal


@check_ranks(1, 1)
def smoothed_action(action_t: Array, normal: Array, sigma: float, limit: float) -> Array:
    """Apply TD3's target policy smoothing.

    a' = clip(pi(s') + clip(sigma normal, -limit, limit), -1, 1) (Fujimoto et al. 2018, eq. 14).

    Args:
        action_t: The target policy's action pi(s'), shape (action_size,).
        normal: A standard normal sample, shape (action_size,).
        sigma: The standard deviation of the noise.
        limit: The maximum magnitude of the noise.

    Returns:
        The action a' in [-1, 1], shape (action_size,).
    """
    return jnp.clip(action_t + jnp.clip(sigma * normal, -limit, limit), -1, 1)


@check_ranks(1, 1, 1)
def squashed_gaussian(mean: Array, log_std: Array, normal: Array) -> tuple[Array, Array]:
    """Sample SAC's policy by reparameterization.

    a = tanh(u) for u = mean + std normal, and ln pi(a) = ln N(u) - sum ln(1 - a^2) (Haarnoja et al. 2018, eq. 26).

    Args:
        mean: The mean of u, shape (action_size,).
        log_std: The log standard deviation of u, shape (action_size,).
        normal: A standard normal sample, shape (action_size,).

    Returns:
        The action a, shape (action_size,), and its scalar log-density ln pi(a).
    """
    unsquashed = mean + jnp.exp(log_std) * normal
    magnitude = jnp.abs(unsquashed)
    log_jacobian = 2 * (math.log(2) - magnitude - jnp.log1p(jnp.exp(-2 * magnitude)))  # finite even if tanh is 1
    return jnp.tanh(unsquashed), jnp.sum(-(normal**2) / 2 - log_std - math.log(2 * math.pi) / 2 - log_jacobian)


@check_ranks(1, 0, 0)
def soft_value(q_values: Array, log_policy: Array, temperature: Array) -> Array:
    """Compute min_i Q_i(s, a) - alpha ln pi(a|s), the critics' bootstrap value and the actor's objective.

    DDPG has one critic and alpha = 0. TD3 takes the minimum of two critics (Fujimoto et al. 2018, eq. 10), and SAC
    adds the entropy term (Haarnoja et al. 2018, eq. 3).

    Args:
        q_values: Each critic's Q(s, a), shape (critics,).
        log_policy: The scalar log-density ln pi(a|s).
        temperature: The scalar entropy coefficient alpha, in the units of `q_values`.

    Returns:
        The scalar soft value.
    """
    return jnp.min(q_values) - temperature * log_policy


@check_ranks(1)
def truncated_quantiles(quantiles: Array, drop_count: int) -> Array:
    """Remove the highest of the critics' pooled quantiles, against overestimation (Kuznetsov et al. 2020, eq. 11).

    Args:
        quantiles: The quantiles of every critic, in any order, shape (critics * quantiles,).
        drop_count: The number to remove.

    Returns:
        The others in ascending order, shape (critics * quantiles - drop_count,).
    """
    return jnp.sort(quantiles, stable=False)[: len(quantiles) - drop_count]


@check_ranks(0, 0)
def temperature_loss(log_temperature: Array, log_policy: Array, target_entropy: float) -> Array:
    """Compute -ln alpha (ln pi + H), which raises alpha while the entropy is below H (Haarnoja et al. 2018, eq. 18).

    Args:
        log_temperature: The scalar ln alpha.
        log_policy: The scalar log-density ln pi(a|s). It receives no gradient.
        target_entropy: The target entropy H, in nats.

    Returns:
        The scalar loss.
    """
    return -log_temperature * jax.lax.stop_gradient(log_policy + target_entropy)
