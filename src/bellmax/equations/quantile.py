"""Return distributions as quantiles (QR-DQN and IQN)."""

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks

N_COSINES = 64


@check_ranks(1, 1, 0, 0, 1)
def quantile_loss(quantiles_tm1: Array, fractions: Array, reward: Array, discount: Array, quantiles_t: Array) -> Array:
    """Compute the quantile Huber loss with kappa = 1 (Dabney et al. 2018a, eq. 10 and algorithm 1).

    L = sum_i mean_j |tau_i - [u_ij < 0]| huber(u_ij), with u_ij = r + discount * z_j(s', a') - z_i(s, a).

    Args:
        quantiles_tm1: The quantiles z_i(s, a), shape (quantiles,).
        fractions: Their levels tau_i in (0, 1), shape (quantiles,).
        reward: The scalar reward r, in the units of the quantiles.
        discount: The scalar discount, 0 if s' is terminal.
        quantiles_t: The target quantiles z_j(s', a'), shape (target_quantiles,). They receive no gradient.

    Returns:
        The scalar loss.
    """
    errors = jax.lax.stop_gradient(reward + discount * quantiles_t)[:, None] - quantiles_tm1
    # huber(u) = c (u - c / 2) for c = clip(u). Its derivative is c, so c needs no gradient.
    clipped = jax.lax.stop_gradient(jnp.clip(errors, -1, 1))
    weights = jnp.where(errors < 0, 1 - fractions, fractions)
    return jnp.sum(jnp.mean(weights * clipped * (errors - clipped / 2), axis=0))


@check_ranks(1)
def cosine_features(fractions: Array) -> Array:
    """Compute IQN's embedding input, cos(pi i tau) for i = 0 ... 63 (Dabney et al. 2018b, eq. 4).

    Args:
        fractions: The quantile levels tau, shape (quantiles,).

    Returns:
        The features, shape (quantiles, 64).
    """
    return jnp.cos(jnp.pi * fractions[:, None] * jnp.arange(N_COSINES, dtype=jnp.float32))
