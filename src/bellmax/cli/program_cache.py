"""Turns on JAX's disk cache of compiled programs, for the command and its child processes."""

import os
import platform
import warnings

import platformdirs

_MAX_CACHE_BYTES = 2**28


def enable_program_cache() -> None:
    """Call this before JAX is imported. JAX's own environment variables take precedence."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # Machine code is specific to a processor, and hosts may share a home directory.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(platformdirs.user_cache_path("bellmax") / platform.node())
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # An unwritable directory or a damaged entry only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
