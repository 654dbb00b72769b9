"""Decorators that compile the inner loops with Numba, an optional dependency."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.errors import EnvError, format_missing_extra

try:
    import numba
    from numba.cpython.unsafe import numbers
except ModuleNotFoundError as error:
    raise EnvError(format_missing_extra("Backgammon", "backgammon")) from error


# Typed as Any, since in compiled code these return scalars.
f32: Any = np.float32  # a Python float literal would promote the arithmetic to float64
i64: Any = np.int64  # Numba compiles a separate specialization per argument type and per literal
leading_zeros: Any = numbers.leading_zeros

# Without Numba's runtime (_nrt), a function cannot allocate, but skips the atomic reference counting
# of its array arguments, on which threads that share the weights would contend.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_SOURCE_CHECKSUM = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))


def compile_native[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call, and cache the result on disk."""
    # Numba invalidates its cache only when the function's file changes, although callees are compiled into it.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    with suppress(RuntimeError):  # no cache directory is writable
        return numba.njit(cache=True, **_OPTIONS)(function)
    return numba.njit(**_OPTIONS)(function)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that only compiled functions call, and inline it there."""
    options: dict[str, Any] = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**options)(function)
