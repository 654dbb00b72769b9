"""The natural-gradient step of TRPO (Schulman et al. 2015, appendix C)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_MIN_SQUARED_RESIDUAL = 1e-10


def conjugate_gradient(multiply: Callable[[Array], Array], vector: Array, max_steps: int) -> Array:
    """Solve F x = b for a positive definite F that is known only through its products (Hestenes and Stiefel 1952).

    Args:
        multiply: Returns F v for a vector v.
        vector: The right-hand side b, shape (size,).
        max_steps: The maximum number of products. `size` steps give the exact solution.

    Returns:
        The approximate solution x, shape (size,).
    """

    def improve_solution(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        step, solution, residual, direction, squared_norm = carry
        product = multiply(direction)
        step_size = squared_norm / jnp.sum(direction * product)
        solution, residual = solution + step_size * direction, residual - step_size * product
        new_squared_norm = jnp.sum(residual**2)
        return step + 1, solution, residual, residual + new_squared_norm / squared_norm * direction, new_squared_norm

    start: Any = jnp.int32(0), jnp.zeros_like(vector), vector, vector, jnp.sum(vector**2)
    return jax.lax.while_loop(lambda c: (c[0] < max_steps) & (c[4] > _MIN_SQUARED_RESIDUAL), improve_solution, start)[1]


def trust_region_step(direction: Array, product: Array, target_kl: float) -> Array:
    """Scale a direction x by sqrt(2 delta / x^T F x), at which the quadratic model of the KL divergence is delta.

    Args:
        direction: The natural gradient x, shape (size,).
        product: F x for the Fisher matrix F, shape (size,).
        target_kl: The limit delta, in nats.

    Returns:
        The step, shape (size,). It is 0 if `direction` is.
    """
    curvature = jnp.sum(direction * product)
    return jnp.where(curvature > 0, jnp.sqrt(2 * target_kl / curvature), 0) * direction
