"""Proportional prioritized replay (Schaul et al. 2016)."""

import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks

_EPSILON = 1e-6  # keeps the sampling probability positive at zero error


def priority(error: Array, alpha: float) -> Array:
    """Compute (|delta| + epsilon)^alpha, the unnormalized sampling probability (Schaul et al. 2016, eq. 1).

    Args:
        error: The TD error delta, of any shape.
        alpha: The priority exponent. 0 is uniform sampling.

    Returns:
        The priorities, with the shape of `error`.
    """
    return (jnp.abs(error) + _EPSILON) ** alpha


@check_ranks(1, 0)
def importance_weights(priorities: Array, beta: Array) -> Array:
    """Compute w_i = (N P(i))^-beta / max_j w_j over a batch (Schaul et al. 2016, section 3.4).

    The buffer size N and the total priority cancel.

    Args:
        priorities: The sampled transitions' results of `priority`, shape (batch,).
        beta: The scalar exponent. 1 corrects the sampling bias fully.

    Returns:
        The weights in (0, 1], shape (batch,).
    """
    return (jnp.min(priorities) / priorities) ** beta
