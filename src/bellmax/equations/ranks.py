"""Rank checks that prevent silent broadcasting."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax.numpy as jnp

Equation = TypeVar("Equation", bound=Callable[..., Any])


def check_ranks(*expected_ranks: int) -> Callable[[Equation], Equation]:
    """Return a decorator that checks the ranks of a function's leading positional arguments.

    Under `jit`, the check runs only during tracing.

    Args:
        *expected_ranks: The number of axes of each leading argument.

    Returns:
        A decorator. The decorated function raises `ValueError` if a rank differs.
    """

    def wrap_equation(equation: Equation) -> Equation:
        @functools.wraps(equation)
        def call_checked(*args: Any, **kwargs: Any) -> Any:
            actual = tuple(jnp.ndim(arg) for arg in args[: len(expected_ranks)])
            if actual != expected_ranks[: len(actual)]:
                message = f"{equation.__name__} takes one sample, with ranks {expected_ranks}, but got {actual}."
                raise ValueError(f"{message} Use jax.vmap for a batch.")
            return equation(*args, **kwargs)

        return cast(Equation, call_checked)

    return wrap_equation
