"""Traces a function to a jaxpr, and evaluates its equations under a new trace."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var


class VariableMap(dict[Var, Any]):
    """Maps each variable of a jaxpr to its value."""

    def read_variable(self, var: Any) -> Any:
        return var.val if isinstance(var, Literal) else self[var]

    def read_operands(self, equation: JaxprEqn) -> list[Any]:
        return [self.read_variable(var) for var in equation.invars]

    def run_equation(self, equation: JaxprEqn) -> None:
        primitive = equation.primitive
        results = primitive.bind(*self.read_operands(equation), **primitive.get_bind_params(equation.params))
        self.update(zip(equation.outvars, results if primitive.multiple_results else [results], strict=True))


Interpreter = Callable[[Any, VariableMap], None]


def wrap_with_interpreter(function: Callable[..., Any], interpret: Interpreter) -> Callable[..., Any]:
    """Wrap `function` so that `interpret(jaxpr, values)` evaluates its jaxpr and stores the results in `values`."""

    def call_interpreted(*args: Any) -> Any:
        closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = closed_jaxpr.jaxpr
        inputs = [*closed_jaxpr.consts, *jax.tree.leaves(args)]
        values = VariableMap(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        interpret(jaxpr, values)
        return jax.tree.unflatten(jax.tree.structure(shapes), [values.read_variable(var) for var in jaxpr.outvars])

    return call_interpreted
