"""Rewrites matrix products to the forms that are fastest in XLA's CPU backend."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from bellmax.compilation.convolutions import is_ungrouped_2d_convolution, rewrite_convolution
from bellmax.compilation.tracing import VariableMap

_MAX_UNROLLED_DEPTH = 8  # up to this contraction size, a sum of outer products is faster than a dot, and fuses
_MIN_TRANSPOSE_SIZE = 16_384  # from this size, transposing the activations is cheaper than the dot's transpose
_MAX_DIRECT_SUM_SIZE = 1000
_MAX_UNROLLED_COLUMNS = 4  # up to this column count, one matrix-vector product per column is fastest
_MAX_UNROLLED_SIZE = 2**18
MAX_KERNEL_MULTIPLICATIONS = 20_000  # above this count, XLA's dot routine is faster than a kernel


def rewrite_products(jaxpr: Any, values: VariableMap) -> None:
    """Evaluate `jaxpr` into `values`, rewriting unbatched matrix products, convolutions and column sums."""
    factors: dict[Var, tuple[Array, int, Array, int]] = {}
    for equation in jaxpr.eqns:
        if _is_matrix_product(equation):
            left, right = values.read_operands(equation)
            (left_axis,), (right_axis,) = equation.params["dimension_numbers"][0]
            factors[equation.outvars[0]] = left, left_axis, right, right_axis
            values[equation.outvars[0]] = _compute_product(left, left_axis, right, right_axis)
        elif equation.primitive.name == "transpose" and equation.invars[0] in factors:
            # A weight gradient is traced as (A B)^T. Computing B^T A^T avoids the transpose.
            left, left_axis, right, right_axis = factors[equation.invars[0]]
            values[equation.outvars[0]] = _compute_product(right, right_axis, left, left_axis)
        elif is_ungrouped_2d_convolution(equation):
            images, kernel = values.read_operands(equation)
            values[equation.outvars[0]] = rewrite_convolution(images, kernel, equation.params)
        elif _is_long_column_sum(equation):
            (array,) = values.read_operands(equation)
            rows = array.reshape(-1, array.shape[-1])
            values[equation.outvars[0]] = _add_barrier(jnp.ones(len(rows), rows.dtype)) @ rows
        else:
            values.run_equation(equation)


def _is_matrix_product(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    (contracted, _), (batched, _) = equation.params["dimension_numbers"]
    arrays: list[Any] = [var.aval for var in (*equation.invars, *equation.outvars)]
    return len(contracted) == 1 and not batched and all(x.ndim == 2 and x.dtype == "float32" for x in arrays)


def _is_long_column_sum(equation: JaxprEqn) -> bool:
    """Detect a large sum over all but the last axis, such as a bias gradient, which XLA reduces column by column."""
    if equation.primitive.name != "reduce_sum":
        return False
    array: Any = equation.invars[0].aval
    leading = tuple(range(array.ndim - 1))
    return (
        array.dtype == "float32"
        and array.size > _MAX_DIRECT_SUM_SIZE
        and tuple(equation.params["axes"]) == leading != ()
    )


def _add_barrier(array: Array) -> Array:
    """Prevent XLA from simplifying a rewritten product back to its slower form."""
    return jax.lax.optimization_barrier(array)


def _compute_product(left: Array, left_axis: int, right: Array, right_axis: int) -> Array:
    """Contract `left_axis` of the matrix `left` with `right_axis` of the matrix `right`."""
    depth = left.shape[left_axis]
    if 0 < depth <= _MAX_UNROLLED_DEPTH:
        columns, rows = jnp.unstack(left, axis=left_axis), jnp.unstack(right, axis=right_axis)
        outer_products = (column[:, None] * row[None] for column, row in zip(columns, rows, strict=True))
        return functools.reduce(operator.add, outer_products)
    if left_axis == 0 and left.size * right.shape[1 - right_axis] <= MAX_KERNEL_MULTIPLICATIONS:
        # XLA does not emit a kernel as one function if it has a product with a transposed left operand.
        return _compute_product(_add_barrier(left.T), 1, right, right_axis)
    if 0 < right.shape[1 - right_axis] <= _MAX_UNROLLED_COLUMNS and left.size <= _MAX_UNROLLED_SIZE:
        columns = jnp.unstack(right, axis=1 - right_axis)
        return jnp.stack([jnp.tensordot(left, _add_barrier(column), (left_axis, 0)) for column in columns], 1)
    if left_axis == right_axis == 1 and right.size >= max(_MIN_TRANSPOSE_SIZE, left.size + 1):
        return _add_barrier(right @ _add_barrier(left.T)).T
    if left_axis == right_axis == 0 and right.shape[1] <= _MAX_UNROLLED_DEPTH < left.shape[1]:
        return _compute_product(right, 0, left, 0).T
    if left_axis == right_axis == 0 and left.shape[1] * right.shape[1] >= _MIN_TRANSPOSE_SIZE:
        return _add_barrier(left.T) @ right
    return jax.lax.dot_general(left, right, (((left_axis,), (right_axis,)), ((), ())))
