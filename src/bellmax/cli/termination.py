"""SIGTERM handling, which lets a command release its resources."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handle_sigterm(handler: Callable[..., Any] = lambda number, _frame: sys.exit(128 + number)) -> Iterator[None]:
    """Install `handler`, which by default exits with status 143. SIGTERM's default action skips `finally` blocks."""
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
