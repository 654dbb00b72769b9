"""Translates a traced JAX function into ONNX nodes, primitive by primitive.

jax2onnx 0.20 is not used: it fails on JAX 0.12.2, leaves `jnp.cumsum` patched, and restricts the version of Orbax.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from bellmax.errors import ExportError
from bellmax.export.graph import Graph, Tensor

# Primitives with an equivalent ONNX operator.
_OPERATORS = {
    **{name: name.title() for name in ("add", "sub", "mul", "max", "min", "pow", "neg", "abs", "sign", "sqrt", "exp")},
    **{name: name.title() for name in ("log", "sin", "cos", "tan", "tanh", "erf", "floor", "ceil", "and", "or", "not")},
    **{"div": "Div", "logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"},
    **{"ge": "GreaterOrEqual", "stop_gradient": "Identity", "copy": "Identity", "name": "Identity"},
}
# Call primitives, and the parameter that holds the callee.
_CALL_PARAMS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def translate_function(graph: Graph, function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add `vmap(function)` to `graph`, and return its outputs. Each of `inputs` has a leading batch dimension.

    `function` sees unbatched arrays, so it may use `len` and shape arithmetic, which a symbolic size would reject.
    """
    traced = jax.make_jaxpr(jax.vmap(function))(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))
    return _translate_jaxpr(graph, traced, inputs)


def _translate_jaxpr(graph: Graph, function: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    jaxpr = getattr(function, "jaxpr", function)
    constants = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True)
    names = {variable: graph.add_constant(value, variable.aval.dtype) for variable, value in constants}
    names.update(zip(jaxpr.invars, (x.name for x in inputs), strict=True))

    def read_atom(atom: Any) -> Tensor:
        shape, dtype = atom.aval.shape, atom.aval.dtype
        return Tensor(graph.add_constant(atom.val, dtype) if isinstance(atom, Literal) else names[atom], shape, dtype)

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive.name, [read_atom(atom) for atom in equation.invars]
        if primitive in _CALL_PARAMS:
            results = [x.name for x in _translate_jaxpr(graph, equation.params[_CALL_PARAMS[primitive]], operands)]
        elif primitive in _OPERATORS:
            results = [graph.add_node(_OPERATORS[primitive], *(x.name for x in operands))]
        elif primitive in _RULES:
            result = _RULES[primitive](graph, equation.outvars[0].aval, *operands, **equation.params)
            results = result if equation.primitive.multiple_results else [result]
        else:
            raise _make_unsupported_error(f"JAX's {primitive}")
        names.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def _make_unsupported_error(feature: str) -> ExportError:
    return ExportError(f"The network uses {feature}, which cannot be exported. Remove it from the torso.")


# A rule takes the graph `g`, the output's abstract value `out`, the operands and the primitive's parameters.


def _convert_reshape(g: Graph, out: Any, x: Tensor, *, dimensions: Any = None, **_: Any) -> str:
    return g.add_reshape(g.add_transpose(x.name, dimensions or ()), out.shape)


def _convert_broadcast(g: Graph, out: Any, x: Tensor, *, broadcast_dimensions: Any, **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(out.ndim))
    reshaped = g.add_reshape(x.name, aligned)
    expansion = [1 if old_size == size else size for old_size, size in zip(aligned, out.shape, strict=True)]
    return reshaped if aligned == out.shape else g.add_node("Expand", reshaped, g.add_shape(expansion))


def _convert_slice(
    g: Graph, out: Any, x: Tensor, *, start_indices: Any, limit_indices: Any, strides: Any = None
) -> str:
    stops = [np.iinfo(np.int64).max if jax.export.is_symbolic_dim(stop) else stop for stop in limit_indices]
    bounds = start_indices, stops, range(len(stops)), strides or [1] * len(stops)
    return g.add_node("Slice", x.name, *map(g.add_constant, bounds))


def _convert_split(g: Graph, out: Any, x: Tensor, *, sizes: Any, axis: int) -> list[str]:
    spans = zip(np.cumsum(sizes) - sizes, np.cumsum(sizes), strict=True)
    return [g.add_node("Slice", x.name, *(g.add_constant([n]) for n in (start, stop, axis))) for start, stop in spans]


def _convert_concatenate(g: Graph, out: Any, *parts: Tensor, dimension: int) -> str:
    return g.add_node("Concat", *(x.name for x in parts if x.shape[dimension] != 0), axis=dimension)


def _convert_stack(g: Graph, out: Any, *parts: Tensor, axis: int) -> str:
    expanded = (g.add_node("Unsqueeze", x.name, g.add_constant([axis])) for x in parts)
    return g.add_node("Concat", *expanded, axis=axis)


def _convert_reverse(g: Graph, out: Any, x: Tensor, *, dimensions: Any) -> str:
    minus_one, stops = ([value] * len(dimensions) for value in (-1, np.iinfo(np.int64).min))
    return g.add_node("Slice", x.name, *map(g.add_constant, (minus_one, stops, dimensions, minus_one)))


def _convert_pad(g: Graph, out: Any, x: Tensor, value: Tensor, *, padding_config: Any) -> str:
    before, after, interior = zip(*padding_config, strict=True)
    if any(interior):
        raise _make_unsupported_error("interior padding")
    return g.add_node("Pad", x.name, g.add_constant(before + after), value.name)


def _convert_gather(
    g: Graph, out: Any, x: Tensor, indices: Tensor, *, dimension_numbers: Any, slice_sizes: Any, **_: Any
) -> str:
    """Convert a gather that takes single elements along the indexed axes and full slices along the others."""
    indexed, offset_dims = dimension_numbers.start_index_map, dimension_numbers.offset_dims
    kept = [axis for axis in range(len(x.shape)) if axis not in indexed]
    supported_sizes = tuple(1 if axis in indexed else size for axis, size in enumerate(x.shape))
    if dimension_numbers.operand_batching_dims or slice_sizes != supported_sizes:
        raise _make_unsupported_error("a batched or sliced gather (dynamic indexing)")
    gathered = g.add_node("GatherND", g.add_transpose(x.name, [*indexed, *kept]), g.add_cast(indices.name, np.int64))
    remaining = [axis for axis in range(len(x.shape)) if axis not in dimension_numbers.collapsed_slice_dims]
    output_axes = dict(zip(remaining, offset_dims, strict=True))
    order = [*(axis for axis in range(out.ndim) if axis not in offset_dims), *(output_axes[axis] for axis in kept)]
    return g.add_reshape(g.add_transpose(gathered, np.argsort(order)), out.shape)


def _convert_select(g: Graph, out: Any, predicate: Tensor, *cases: Tensor) -> str:
    if predicate.dtype != bool:
        raise _make_unsupported_error("select_n with an integer selector")
    dtype = out.dtype if out.dtype.itemsize >= 4 else np.float32  # onnxruntime's Where needs 32 bits or more
    selected = g.add_node("Where", predicate.name, *(g.add_cast(case.name, dtype) for case in cases[::-1]))
    return g.add_cast(selected, out.dtype)


def _convert_reduce(op_type: str, g: Graph, out: Any, x: Tensor, *, axes: Any, **_: Any) -> str:
    operand = g.add_cast(x.name, np.int32) if x.dtype == bool else x.name
    return g.add_cast(g.add_node(op_type, operand, g.add_constant(axes), keepdims=0, noop_with_empty_axes=1), out.dtype)


def _convert_dot_general(g: Graph, out: Any, x: Tensor, y: Tensor, *, dimension_numbers: Any, **_: Any) -> str:
    contracting, batch = dimension_numbers
    matrices = []
    for side, operand in enumerate((x, y)):
        free = [axis for axis in range(len(operand.shape)) if axis not in (*contracting[side], *batch[side])]
        groups = (contracting[1], free) if side else (free, contracting[0])
        groups = (batch[side], *groups) if batch[side] else groups
        sizes = [math.prod(operand.shape[axis] for axis in group) for group in groups]
        ordered = g.add_transpose(g.add_cast(operand.name, out.dtype), [axis for group in groups for axis in group])
        matrices.append(g.add_reshape(ordered, sizes))
    return g.add_reshape(g.add_node("MatMul", *matrices), out.shape)


def _flatten_padding(padding: Any) -> list[int]:
    return [int(pair[side]) for side in range(2) for pair in padding]


def _convert_convolution(g: Graph, out: Any, x: Tensor, kernel: Tensor, **params: Any) -> str:
    if max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
        raise _make_unsupported_error("a transposed convolution")
    input_order, kernel_order, output_order = params["dimension_numbers"]
    operands = g.add_transpose(x.name, input_order), g.add_transpose(kernel.name, kernel_order)
    strides, dilations, pads = params["window_strides"], params["rhs_dilation"], _flatten_padding(params["padding"])
    group = params["feature_group_count"]
    result = g.add_node("Conv", *operands, strides=strides, pads=pads, dilations=dilations, group=group)
    return g.add_transpose(result, np.argsort(output_order))


def _convert_pool(is_sum: bool, g: Graph, out: Any, x: Tensor, **params: Any) -> str:
    window, strides, padding = (params[name] for name in ("window_dimensions", "window_strides", "padding"))
    if max(params["base_dilation"] + params["window_dilation"]) > 1:
        raise _make_unsupported_error("dilated pooling")
    axes = range(len(window))
    pooled_axes = [axis for axis in axes if (window[axis], strides[axis], *padding[axis]) != (1, 1, 0, 0)]
    if not pooled_axes:
        return x.name
    order = [axis for axis in axes if axis not in pooled_axes] + pooled_axes
    batch_sizes = [x.shape[axis] for axis in order[: -len(pooled_axes)]]
    planes_shape = [math.prod(batch_sizes), 1, *(x.shape[axis] for axis in pooled_axes)]
    planes = g.add_reshape(g.add_transpose(x.name, order), planes_shape)
    window, strides, padding = ([values[axis] for axis in pooled_axes] for values in (window, strides, padding))
    options = {"kernel_shape": window, "strides": strides, "pads": _flatten_padding(padding)}
    if is_sum:
        means = g.add_node("AveragePool", planes, count_include_pad=1, **options)
        pooled = g.add_node("Mul", means, g.add_constant(math.prod(window), x.dtype))
    else:
        pooled = g.add_node("MaxPool", planes, **options)
    return g.add_transpose(g.add_reshape(pooled, [out.shape[axis] for axis in order]), np.argsort(order))


def _convert_round(g: Graph, out: Any, x: Tensor, *, rounding_method: Any) -> str:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise _make_unsupported_error("rounding away from zero")
    return g.add_node("Round", x.name)


def _convert_iota(g: Graph, out: Any, *, dimension: int, **_: Any) -> str:
    indices = np.arange(out.shape[dimension]).reshape(-1, *[1] * (out.ndim - dimension - 1))
    return g.add_constant(np.broadcast_to(indices, out.shape), out.dtype)


def _convert_argmax(g: Graph, out: Any, x: Tensor, *, axes: Any, **_: Any) -> str:
    return g.add_cast(g.add_node("ArgMax", x.name, axis=axes[0], keepdims=0), out.dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "reshape": _convert_reshape,
    "squeeze": lambda g, out, x, **_: g.add_reshape(x.name, out.shape),
    "transpose": lambda g, out, x, permutation: g.add_transpose(x.name, permutation),
    "broadcast_in_dim": _convert_broadcast,
    "slice": _convert_slice,
    "split": _convert_split,
    "stack": _convert_stack,
    "concatenate": _convert_concatenate,
    "tile": lambda g, out, x, reps: g.add_node("Tile", x.name, g.add_constant(reps)),
    "rev": _convert_reverse,
    "pad": _convert_pad,
    "gather": _convert_gather,
    "iota": _convert_iota,
    "select_n": _convert_select,
    "convert_element_type": lambda g, out, x, **_: g.add_cast(x.name, out.dtype),
    "dot_general": _convert_dot_general,
    "conv_general_dilated": _convert_convolution,
    "reduce_window_max": partial(_convert_pool, False),
    "reduce_window_sum": partial(_convert_pool, True),
    **{f"reduce_{name}": partial(_convert_reduce, f"Reduce{name.title()}") for name in ("sum", "max", "min", "prod")},
    "reduce_and": partial(_convert_reduce, "ReduceMin"),
    "reduce_or": partial(_convert_reduce, "ReduceMax"),
    "argmax": _convert_argmax,
    "cumsum": lambda g, out, x, axis, reverse: g.add_node("CumSum", x.name, g.add_constant(axis), reverse=int(reverse)),
    "round": _convert_round,
    "ne": lambda g, out, x, y: g.add_node("Not", g.add_node("Equal", x.name, y.name)),
    "is_finite": lambda g, out, x: g.add_node("Less", g.add_node("Abs", x.name), g.add_constant(np.inf, x.dtype)),
    "square": lambda g, out, x: g.add_node("Mul", x.name, x.name),
    "integer_pow": lambda g, out, x, y: g.add_node("Pow", x.name, g.add_constant(y, x.dtype)),
    "rsqrt": lambda g, out, x, **_: g.add_node("Reciprocal", g.add_node("Sqrt", x.name)),
    "log1p": lambda g, out, x, **_: g.add_node("Log", g.add_node("Add", x.name, g.add_constant(1, x.dtype))),
    "expm1": lambda g, out, x, **_: g.add_node("Sub", g.add_node("Exp", x.name), g.add_constant(1, x.dtype)),
    "erfc": lambda g, out, x, **_: g.add_node("Sub", g.add_constant(1, x.dtype), g.add_node("Erf", x.name)),
}
