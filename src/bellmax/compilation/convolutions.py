"""Rewrites convolutions to the NHWC layout, the only one with a fast routine in XLA's CPU backend.

XLA canonicalizes the layout only outside loops. Inside a loop, a convolution's gradients fall back to naive nested
loops, which are fifty times slower.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

_LAYOUT = "NHWC", "HWIO", "NHWC"


def is_ungrouped_2d_convolution(equation: JaxprEqn) -> bool:
    params = equation.params
    return (
        equation.primitive.name == "conv_general_dilated"
        and len(params["window_strides"]) == 2
        and params["feature_group_count"] == params["batch_group_count"] == 1
    )


def rewrite_convolution(images: Array, kernel: Array, params: dict[str, Any]) -> Array:
    """Evaluate `conv_general_dilated(images, kernel, **params)` in the NHWC layout, or as a transposed convolution."""
    (batch, channels, *spatial_axes), (outputs, inputs, *kernel_axes), result_axes = params["dimension_numbers"]
    images, kernel = images.transpose(batch, *spatial_axes, channels), kernel.transpose(*kernel_axes, inputs, outputs)
    geometry = [params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    is_transposed = all(
        stride == dilation == 1 and low == size - 1 <= high and size % input_dilation == 0
        for size, stride, (low, high), input_dilation, dilation in zip(kernel.shape[:2], *geometry, strict=True)
    )
    if is_transposed:
        result = _compute_transposed_convolution(images, kernel, params["lhs_dilation"], params["padding"])
    else:
        strides, padding, *dilations = geometry
        result = jax.lax.conv_general_dilated(images, kernel, strides, padding, dilations[0], dilations[1], _LAYOUT)
    return jnp.moveaxis(result, (0, 3, 1, 2), result_axes)


def _compute_transposed_convolution(images: Array, kernel: Array, strides: tuple[int, int], padding: Any) -> Array:
    """Compute an unpadded convolution's input gradient as one matrix product, then an overlap-add of the patches.

    A direct convolution would spend much of its time multiplying the zeros of padding and dilation.
    """
    batch, height, width, inputs = images.shape
    row_stride, column_stride = strides
    rows, columns = kernel.shape[0] // row_stride, kernel.shape[1] // column_stride
    tiles = kernel[::-1, ::-1].reshape(rows, row_stride, columns, column_stride, inputs, -1).transpose(4, 0, 2, 1, 3, 5)
    patches = (images.reshape(-1, inputs) @ tiles.reshape(inputs, -1)).reshape(batch, height, width, rows, columns, -1)
    padded = (
        jnp.pad(patches[:, :, :, i, j], ((0, 0), (i, rows - 1 - i), (j, columns - 1 - j), (0, 0)))
        for i, j in itertools.product(range(rows), range(columns))
    )
    summed = jnp.asarray(sum(padded))
    height, width = summed.shape[1:3]
    result = summed.reshape(batch, height, width, row_stride, -1).swapaxes(2, 3)
    edge_padding = [(0, high - low) for low, high in padding]  # pixels that the forward strides skip
    return jnp.pad(
        result.reshape(batch, height * row_stride, width * column_stride, -1), ((0, 0), *edge_padding, (0, 0))
    )
