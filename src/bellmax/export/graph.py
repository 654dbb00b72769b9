"""Builds an ONNX graph with a symbolic batch dimension."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim, symbolic_shape

from bellmax.errors import ExportError, format_missing_extra

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError as error:
    raise ExportError(format_missing_extra("Export", "onnx")) from error

(BATCH,) = symbolic_shape("batch")
_OPSET, _IR_VERSION = 18, 8  # supported since onnxruntime 1.14


class Tensor(NamedTuple):
    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype


def _get_onnx_dtype(dtype: Any) -> np.dtype:
    """Map 16-bit floats to float32, because onnxruntime has few kernels for them."""
    return np.dtype(np.float32 if dtype in (jnp.bfloat16, np.float16) else dtype)


class Graph:
    """Each `add_` method takes and returns value names. Identical nodes and constants are deduplicated."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self.has_upcast = False  # True if float32 replaces a 16-bit computation
        self._nodes: dict[Any, onnx.NodeProto] = {}
        self._constants: dict[Any, onnx.TensorProto] = {}

    def add_constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value).astype(_get_onnx_dtype(dtype))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"/constant_{len(self._constants)}")
        return self._constants[key].name

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        key = op_type, inputs, repr(attributes)
        if key not in self._nodes:
            self._nodes[key] = helper.make_node(op_type, inputs, [f"/{op_type}_{len(self._nodes)}"], **attributes)
        return self._nodes[key].output[0]

    def add_cast(self, x: str, dtype: Any) -> str:
        self.has_upcast |= _get_onnx_dtype(dtype) != dtype
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(_get_onnx_dtype(dtype)))

    def add_transpose(self, x: str, order: Any) -> str:
        order = [int(axis) for axis in order]
        return x if order == sorted(order) else self.add_node("Transpose", x, perm=order)

    def add_reshape(self, x: str, shape: Sequence[Any]) -> str:
        return self.add_node("Reshape", x, self.add_constant([-1 if is_symbolic_dim(dim) else dim for dim in shape]))

    def add_shape(self, shape: Sequence[Any]) -> str:
        """Add `shape` as an int64 tensor, which is computed at run time if it depends on the batch size."""
        static_sizes = self.add_constant([0 if is_symbolic_dim(size) else size for size in shape])
        if not any(map(is_symbolic_dim, shape)):
            return static_sizes
        batch_factors = self.add_constant([size // BATCH if is_symbolic_dim(size) else 0 for size in shape])
        batch_size = self.add_node("Shape", self._inputs[0].name, end=1)
        return self.add_node("Add", static_sizes, self.add_node("Mul", batch_factors, batch_size))

    def serialize_model(self, outputs: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
        """Serialize the graph as an ONNX model, omitting the nodes and constants that `outputs` do not depend on."""
        nodes, required = [], set(outputs)
        output_nodes = [
            helper.make_node("Cast", [value.name], [name], to=helper.np_dtype_to_tensor_dtype(value.dtype))
            for name, value in outputs.items()
        ]
        for node in reversed([*self._nodes.values(), *output_nodes]):
            if node.output[0] in required:
                nodes.append(node)
                required.update(node.input)
        graph = helper.make_graph(
            nodes[::-1],
            "policy",
            [_make_value_info(value) for value in self._inputs],
            [_make_value_info(value._replace(name=name)) for name, value in outputs.items()],
            [constant for constant in self._constants.values() if constant.name in required],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="bellmax")
        helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()


def _make_value_info(value: Tensor) -> onnx.ValueInfoProto:
    shape = [str(size) if is_symbolic_dim(size) else size for size in value.shape]
    return helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
