"""Compiles functions for a device. Compiler options apply per program, so JAX's global configuration is unchanged."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import jax
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jaxlib.xla_client import make_cpu_client

from bellmax.compilation.kernels import fuse_small_operations

_HOISTING_PASS = "while-loop-invariant-code-motion"  # hoists work out of loops that often run zero iterations
_CPU_OPTIONS = {
    "xla_backend_optimization_level": 1,  # higher levels take a third longer to compile, and run no faster
    "xla_cpu_prefer_vector_width": 512,  # if the processor supports it
    # Eigen is as fast as YNNPACK at these sizes, and a YNNPACK call cannot be part of a kernel.
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_multi_thread_eigen": False,  # inlines small products; large ones still use the thread pool
    # The first pass rewrites sums as slow reduce-windows. The second parallelizes element-wise work at a net loss.
    "xla_disable_hlo_passes": f"tree_reduction_rewriter,cpu-parallel-task-assigner,{_HOISTING_PASS}",
}
_FAST_COMPILE_OPTIONS: dict[str, Any] = {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}


def compile_program(function: Callable[..., Any], platform: str, *, fast_compile: bool = False, **options: Any) -> Any:
    """Return `jax.jit(function, **options)` tuned for `platform`. With `fast_compile`, it runs 3% slower."""
    if platform != "cpu":
        return jax.jit(function, compiler_options={"xla_disable_hlo_passes": _HOISTING_PASS}, **options)
    compiler_options = _CPU_OPTIONS | (_FAST_COMPILE_OPTIONS if fast_compile else {})
    return jax.jit(fuse_small_operations(function), compiler_options=compiler_options, **options)


def compile_blocking(function: Callable[..., Array], platform: str) -> Any:
    """Compile a short `function` to run on the calling thread, which avoids the latency of asynchronous dispatch."""

    def call_blocking(*args: Any) -> Array:
        # JAX dispatches a program synchronously if it contains a Python callback. This callback never runs.
        result = function(*args)
        callback = buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(result.shape, result.dtype))
        return jax.lax.while_loop(lambda _: False, callback, result)

    return compile_program(call_blocking if platform == "cpu" else function, platform, fast_compile=True)


def compile_unoptimized(function: Callable[..., Any], device: Any = None) -> Any:
    """Compile a `function` that runs once, for which optimization costs more time than it saves."""
    sharding = device and jax.sharding.make_single_device_sharding(device)
    options = _FAST_COMPILE_OPTIONS | {"xla_backend_optimization_level": 0}
    return jax.jit(function, out_shardings=sharding, compiler_options=options)


def get_padded_size(count: int) -> int:
    """Round `count` up to a power of two, which bounds the number of compiled shapes."""
    return 1 << (count - 1).bit_length()


def limit_threads(device: Any, thread_count: int) -> Any:
    """Return `device`, or a CPU device with `thread_count` threads if `device` is a CPU with another pool size."""
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool_size = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or affinity_count
    return device if device.platform != "cpu" or str(pool_size) == str(thread_count) else make_cpu_device(thread_count)


@functools.cache
def make_cpu_device(thread_count: int) -> Any:
    """Create a CPU device with a separate thread pool. JAX fixes the size of its default pool once per process."""
    with patch.dict(os.environ, PJRT_NPROC=str(thread_count)):
        client: Any = make_cpu_client()
    return client.devices()[0]
