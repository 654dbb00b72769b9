"""Detects a process that was forked after JAX started."""

import functools
import os

from bellmax.errors import SettingError


@functools.cache
def record_backend_pid() -> int:
    """Return the id of the process that first requested a device, which started JAX's threads."""
    return os.getpid()


def is_forked_child() -> bool:
    """Return whether this process was forked after JAX started. It lacks JAX's threads, so JAX would deadlock."""
    return os.getpid() != record_backend_pid()


def reject_forked_child(operation: str) -> None:
    if is_forked_child():
        raise SettingError(
            f"{operation} cannot run in a process that was forked after JAX started. "
            'Start the process with multiprocessing.get_context("spawn") or "forkserver".'
        )
