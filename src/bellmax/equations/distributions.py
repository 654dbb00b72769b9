"""The action distributions of a stochastic policy: categorical, diagonal Gaussian, and state-dependent noise."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.ranks import check_ranks

_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
_MIN_SDE_VARIANCE = 1e-6


@check_ranks(1, 0)
def categorical_log_prob(logits: Array, action: Array) -> Array:
    """Compute ln pi(a) for pi = softmax(logits).

    Args:
        logits: The unnormalized log-probabilities, shape (actions,).
        action: The scalar action index a.

    Returns:
        The scalar log-probability.
    """
    return jnp.sum(jnp.where(jnp.arange(len(logits)) == action, jax.nn.log_softmax(logits), 0))


@check_ranks(1)
def categorical_entropy(logits: Array) -> Array:
    """Compute -sum_a pi(a) ln pi(a), in nats. An action with a very negative but finite logit contributes 0.

    Args:
        logits: The unnormalized log-probabilities, shape (actions,).

    Returns:
        The scalar entropy.
    """
    log_probs = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.exp(log_probs) * log_probs)


@check_ranks(1, 1)
def categorical_kl(old_logits: Array, logits: Array) -> Array:
    """Compute KL(pi_old || pi) = sum_a pi_old(a) ln(pi_old(a) / pi(a)).

    Args:
        old_logits: The logits of pi_old, shape (actions,).
        logits: The logits of pi, shape (actions,).

    Returns:
        The scalar divergence, in nats.
    """
    old_log_probs = jax.nn.log_softmax(old_logits)
    return jnp.sum(jnp.exp(old_log_probs) * (old_log_probs - jax.nn.log_softmax(logits)))


@check_ranks(1, 1, 1)
def gaussian_log_prob(mean: Array, log_std: Array, action: Array) -> Array:
    """Compute the log-density of a diagonal Gaussian.

    Args:
        mean: The mean, shape (action_size,).
        log_std: The log standard deviation, shape (action_size,).
        action: The sample, before any clipping, shape (action_size,).

    Returns:
        The scalar log-density.
    """
    return -jnp.sum(((action - mean) * jnp.exp(-log_std)) ** 2 / 2 + log_std + _LOG_SQRT_2_PI)


@check_ranks(1)
def gaussian_entropy(log_std: Array) -> Array:
    """Compute the entropy of a diagonal Gaussian, sum_i ln(std_i sqrt(2 pi e)).

    Args:
        log_std: The log standard deviation, shape (action_size,).

    Returns:
        The scalar entropy, in nats.
    """
    return jnp.sum(log_std + _LOG_SQRT_2_PI + 0.5)


@check_ranks(1, 1, 1, 1)
def gaussian_kl(old_mean: Array, old_log_std: Array, mean: Array, log_std: Array) -> Array:
    """Compute KL(pi_old || pi) for two diagonal Gaussians.

    Args:
        old_mean: The mean of pi_old, shape (action_size,).
        old_log_std: Its log standard deviation, shape (action_size,).
        mean: The mean of pi, shape (action_size,).
        log_std: Its log standard deviation, shape (action_size,).

    Returns:
        The scalar divergence, in nats.
    """
    log_ratio = old_log_std - log_std
    return jnp.sum((jnp.exp(2 * log_ratio) + ((old_mean - mean) * jnp.exp(-log_std)) ** 2 - 1) / 2 - log_ratio)


@check_ranks(1, 2, 2)
def sde_noise(features: Array, log_std: Array, normal: Array) -> Array:
    """Compute the noise of generalized state-dependent exploration, z^T (std * normal) (Raffin et al. 2021).

    Args:
        features: The policy's last hidden activations z, shape (features,).
        log_std: The log standard deviation of each weight of the noise, shape (features, action_size).
        normal: A standard normal sample of the same shape, which is reused for several steps.

    Returns:
        The noise that is added to the mean action, shape (action_size,).
    """
    return jnp.sum(features[:, None] * jnp.exp(log_std) * normal, axis=0)


@check_ranks(1, 2)
def sde_log_std(features: Array, log_std: Array) -> Array:
    """Compute the log standard deviation of `sde_noise`, ln sqrt(sum_j (z_j std_j)^2).

    Args:
        features: The policy's last hidden activations z, shape (features,).
        log_std: The log standard deviation of each weight of the noise, shape (features, action_size).

    Returns:
        One value per action dimension, shape (action_size,).
    """
    return jnp.log(features**2 @ jnp.exp(2 * log_std) + _MIN_SDE_VARIANCE) / 2


def expln_log_std(log_std: Array) -> Array:
    """Compute ln expln(x), where expln(x) is exp(x) up to 0 and 1 + ln(1 + x) above (Rueckstiess et al. 2008).

    Args:
        log_std: The parameters x, of any shape.

    Returns:
        Log standard deviations that grow more slowly than `log_std` where it is positive, of the same shape.
    """
    return jnp.where(log_std > 0, jnp.log1p(jnp.log1p(jnp.maximum(log_std, 0))), log_std)
