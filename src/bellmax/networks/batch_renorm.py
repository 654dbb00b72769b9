"""Batch renormalization (Ioffe 2017), whose outputs in training approach those under its running statistics."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

STATISTICS = "statistics"  # the Flax collection that receives the new running statistics
_MAX_SCALE_CORRECTION, _MAX_SHIFT_CORRECTION = 3.0, 5.0  # the paper's r_max and d_max


class RenormConfig(NamedTuple):
    momentum: float  # the weight of a batch in the running statistics
    epsilon: float
    warmup_updates: int  # these use plain batch normalization


class BatchRenorm(nn.Module):
    """The running "mean" and "variance" are parameters with no gradient, so they are saved with the weights."""

    config: RenormConfig

    @nn.compact
    def __call__(self, x: Array, update_count: Array | None = None) -> Array:
        """Normalize each column of `x` by the running statistics or, with an `update_count`, by the batch's."""
        zeros, ones, shape, config = nn.initializers.zeros, nn.initializers.ones, x.shape[1:], self.config
        scale, bias = self.param("scale", ones, shape, jnp.float32), self.param("bias", zeros, shape, jnp.float32)
        running = self.param("mean", zeros, shape, jnp.float32), self.param("variance", ones, shape, jnp.float32)
        mean, variance = jax.lax.stop_gradient(running)
        inverse_deviation = jax.lax.rsqrt(variance + config.epsilon)
        if update_count is None:
            return (x - mean) * (inverse_deviation * scale) + bias

        batch_mean = jnp.mean(x, axis=0)
        centered = x - batch_mean
        batch_variance = jnp.mean(centered**2, axis=0)
        self.put_variable(STATISTICS, "mean", mean + config.momentum * (batch_mean - mean))
        self.put_variable(STATISTICS, "variance", variance + config.momentum * (batch_variance - variance))
        batch_deviation = jnp.sqrt(batch_variance + config.epsilon)
        factor = jnp.clip(batch_deviation * inverse_deviation, 1 / _MAX_SCALE_CORRECTION, _MAX_SCALE_CORRECTION)
        shift = jnp.clip((batch_mean - mean) * inverse_deviation, -_MAX_SHIFT_CORRECTION, _MAX_SHIFT_CORRECTION)
        is_warm = update_count >= config.warmup_updates
        factor, shift = jax.lax.stop_gradient((jnp.where(is_warm, factor, 1), jnp.where(is_warm, shift, 0)))
        return centered * (factor * scale / batch_deviation) + (shift * scale + bias)
