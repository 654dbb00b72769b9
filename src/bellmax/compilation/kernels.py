"""Fuses a program's small operations into a few CPU kernels, without changing its semantics.

XLA's CPU runtime executes each fusion as a task, and dispatches to its thread pool when more than eight are ready.
A training step of a small network has hundreds of tasks that take nanoseconds, so dispatch costs several times the
arithmetic. Here the small operations between two large ones become one call, marked `xla_cpu_small_call` so that XLA
emits a single function. The step then stays on the calling thread.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from bellmax.compilation.products import MAX_KERNEL_MULTIPLICATIONS, rewrite_products
from bellmax.compilation.tracing import VariableMap, wrap_with_interpreter

# Above this size, XLA's multithreaded routines are faster than a kernel.
_MAX_ELEMENTS = 32_768
_MAX_CARRY_SIZE = 1024  # a while loop inside a kernel copies its carry on entry

# The primitives that XLA's single-function emitter is known to support. Others are not fused.
_INDEXING_PRIMITIVES = frozenset(["gather", "dynamic_slice", "slice"])
_FUSIBLE_PRIMITIVES = _INDEXING_PRIMITIVES.union(
    """abs add add_any and argmax bitcast_convert_type broadcast_in_dim clamp concatenate convert_element_type
    copy cos custom_jvp_call div dot_general eq erf_inv exp ge gt integer_pow iota is_finite jit le log log1p logistic
    lt max min mul ne neg not or pad pow random_bits random_fold_in random_split random_wrap reduce_and
    reduce_max reduce_min reduce_or reduce_sum rem reshape rsqrt select_n shift_right_logical sign sin split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack while xor""".split()  # noqa: SIM905
)


def fuse_small_operations(function: Callable[..., Any], *, loop_body: bool = False) -> Callable[..., Any]:
    """Wrap `function` to apply the CPU rewrites. Set `loop_body` if its results are the carry of a while loop.

    The rewrites enter unbatched `while` loops only: not `scan`, `cond` or a nested `jit`.
    """

    def run_jaxpr(jaxpr: Any, values: VariableMap) -> None:
        results = [var for var in jaxpr.outvars if isinstance(var, Var)]
        stages = _schedule_stages(jaxpr.eqns, results)
        live_outputs = set(results).union(*(_list_inputs(group) for _, group in stages))
        kernel_results: list[Var] = []
        for is_fusible, group in stages:
            if is_fusible:
                outputs = [var for equation in group for var in equation.outvars if var in live_outputs]
                _run_as_kernel(group, outputs, values)
                kernel_results += [var for var in outputs if var in results]
                continue
            for equation in group:
                if equation.primitive.name == "while" and not _is_batched_loop(equation):
                    _run_loop(equation, values)
                else:
                    values.run_equation(equation)
        if loop_body and kernel_results:
            # A kernel cannot write in place, so XLA would add a copy task per carry array. One kernel copies all.
            copies = _call_kernel(_copy_arrays, [values[var] for var in kernel_results])
            values.update(zip(kernel_results, copies, strict=True))

    return wrap_with_interpreter(wrap_with_interpreter(function, rewrite_products), run_jaxpr)


def _is_batched_loop(equation: JaxprEqn) -> bool:
    """Return whether the loop has one condition per sample, as under `vmap` in a JAX env."""
    return bool(equation.params["cond_jaxpr"].out_avals[0].shape)


def _list_nested_equations(equation: JaxprEqn) -> list[JaxprEqn]:
    return [nested for value in equation.params.values() if hasattr(value, "jaxpr") for nested in value.jaxpr.eqns]


def _has_product(equation: JaxprEqn) -> bool:
    """Return whether `equation` contains a dot_general. Only `_run_loop` rewrites those in a loop body."""
    return equation.primitive.name == "dot_general" or any(map(_has_product, _list_nested_equations(equation)))


def _is_fusible(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    sizes = [math.prod(var.aval.shape) for var in equation.outvars]  # type: ignore[attr-defined]
    if name not in _FUSIBLE_PRIMITIVES or equation.effects or (name == "while" and max(sizes) > _MAX_CARRY_SIZE):
        return False
    if name == "while" and (_is_batched_loop(equation) or _has_product(equation)):
        return False
    if any(hasattr(value, "jaxpr") for value in equation.params.values()):
        return all(map(_is_fusible, _list_nested_equations(equation)))
    operands: list[Any] = [var.aval for var in equation.invars]
    if name == "dot_general":
        depth = math.prod(operands[0].shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        return sizes[0] * depth <= MAX_KERNEL_MULTIPLICATIONS
    if name not in _INDEXING_PRIMITIVES:
        sizes += [operand.size for operand in operands]
    return max(sizes) <= _MAX_ELEMENTS


def _schedule_stages(equations: Sequence[JaxprEqn], results: Sequence[Var]) -> list[tuple[bool, list[JaxprEqn]]]:
    """Partition `equations` into alternating (is_fusible, equations) stages, each equation as late as possible."""
    stage_by_var = dict.fromkeys(results, 0)  # counted from the end; even stages are fusible
    stages = defaultdict(list)
    for equation in reversed(equations):
        user_stages = [stage_by_var[var] for var in equation.outvars if var in stage_by_var]
        if not user_stages and not equation.effects:
            continue
        stage = max(user_stages, default=0)
        if (stage % 2 == 0) != _is_fusible(equation):
            stage += 1
        stages[stage].append(equation)
        stage_by_var.update({var: max(stage, stage_by_var.get(var, 0)) for var in _list_inputs([equation])})
    return [(stage % 2 == 0, stages[stage][::-1]) for stage in sorted(stages, reverse=True)]


def _list_inputs(equations: Sequence[JaxprEqn]) -> list[Var]:
    """Return the free variables of `equations`, in order of first use."""
    defined = {var for equation in equations for var in equation.outvars}
    used = (var for equation in equations for var in equation.invars if isinstance(var, Var))
    return [var for var in dict.fromkeys(used) if var not in defined]


def _run_loop(equation: JaxprEqn, values: VariableMap) -> None:
    args, params = values.read_operands(equation), equation.params
    cond_end, body_end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    condition = functools.partial(jaxpr_as_fun(params["cond_jaxpr"]), *args[:cond_end])
    body = functools.partial(jaxpr_as_fun(params["body_jaxpr"]), *args[cond_end:body_end])
    results = jax.lax.while_loop(
        fuse_small_operations(lambda carry: condition(*carry)[0]),
        fuse_small_operations(lambda carry: body(*carry), loop_body=True),
        args[body_end:],
    )
    values.update(zip(equation.outvars, results, strict=True))


def _run_as_kernel(equations: Sequence[JaxprEqn], outputs: Sequence[Var], values: VariableMap) -> None:
    inputs = _list_inputs(equations)

    def run_equations(*args: Any) -> list[Any]:
        local_values = VariableMap(zip(inputs, args, strict=True))
        for equation in equations:
            local_values.run_equation(equation)
        return [local_values[var] for var in outputs]

    values.update(zip(outputs, _call_kernel(run_equations, [values[var] for var in inputs]), strict=True))


def _call_kernel(function: Callable[..., list[Any]], args: Sequence[Any]) -> list[Any]:
    def run_kernel(*args: Any) -> list[Any]:
        with set_xla_metadata(xla_cpu_small_call=None, inlineable=None):
            return function(*args)

    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return jax.jit(run_kernel)(*args)


def _copy_arrays(*arrays: Any) -> list[Any]:
    opaque_true = jax.lax.optimization_barrier(jnp.bool_(True))  # XLA would elide a plain copy
    return [jax.lax.select(opaque_true, array, jax.lax.full_like(array, 0)) for array in arrays]
