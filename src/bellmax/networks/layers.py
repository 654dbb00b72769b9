"""A dense layer with optional parameter noise, and a convolution layer."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


def sample_noise_factors(key: Array, sample_count: int, sizes: Sequence[int]) -> list[Array]:
    """Sample f(e) = sign(e) sqrt|e| for standard normal e: one array of shape (sample_count, size) per size."""
    normal = jax.random.normal(key, (sample_count, sum(sizes)), jnp.float32)
    factors = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), list(accumulate(sizes))[:-1], axis=1)
    return jax.lax.optimization_barrier(factors)  # prevents XLA from recomputing f(e) for every weight


def _make_uniform_initializer(bound: float) -> Callable[[Array, tuple[int, ...]], Array]:
    return lambda key, shape: jax.random.uniform(key, shape, jnp.float32, -bound, bound)


class Convolution(nn.Module):
    """A square NHWC convolution with float32 parameters, computed in the dtype of its input."""

    filters: int
    kernel_size: int
    stride: int
    padding: str = "VALID"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = self.kernel_size, self.kernel_size, x.shape[-1], self.filters
        uniform = _make_uniform_initializer(math.prod(shape[:-1]) ** -0.5)
        kernel = self.param("kernel", uniform, shape).astype(x.dtype)
        bias = self.param("bias", uniform, (self.filters,)).astype(x.dtype)
        if self.kernel_size == self.stride == 1:
            return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0] + bias).reshape(*x.shape[:-1], -1)
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (self.stride,) * 2, self.padding, None, None, layout) + bias


class Dense(nn.Module):
    """A dense layer y = x W + b, or a factorized noisy layer if `sigma` is set (Fortunato et al. 2018).

    The noisy weights are W = mu + sigma * f(e_in) f(e_out)^T. The call's `noise` is (f(e_in), f(e_out)), with shapes
    (1 or batch, inputs) and (1 or batch, features). Without `noise`, the layer uses the mean weights.

    Attributes:
        features: The number of outputs.
        sigma: The initial noise scale sigma_0, or None for a deterministic layer.
        shared_bias: Whether all outputs share one scalar bias.
        bound: The initial parameters are uniform in [-bound, bound]. The default is 1 / sqrt(inputs).
    """

    features: int
    sigma: float | None = None
    shared_bias: bool = False
    bound: float | None = None

    @nn.compact
    def __call__(self, x: Array, noise: Sequence[Array] = ()) -> Array:
        fan_in = x.shape[-1]
        uniform = _make_uniform_initializer(self.bound or fan_in**-0.5)
        kernel = self.param("kernel", uniform, (fan_in, self.features))
        bias = self.param("bias", uniform, (1 if self.shared_bias else self.features,))
        if self.sigma is not None:
            constant = nn.initializers.constant(self.sigma * fan_in**-0.5)
            kernel_sigma = self.param("kernel_sigma", constant, kernel.shape, jnp.float32)
            bias_sigma = self.param("bias_sigma", constant, bias.shape, jnp.float32)
        if not noise:
            return x @ kernel + bias

        noise_in, noise_out = noise
        if len(noise_in) < len(x):  # adding shared noise to the weights saves a matrix product
            return x @ (kernel + kernel_sigma * noise_in.T * noise_out) + bias + bias_sigma * noise_out
        return x @ kernel + bias + ((x * noise_in) @ kernel_sigma + bias_sigma) * noise_out
