"""Prevents Ctrl-C from terminating the worker processes of a user's AsyncVectorEnv."""

import signal
from collections.abc import Callable
from typing import Any

from gymnasium.vector import AsyncVectorEnv, VectorEnv


class _UnpickledCall:
    """Unpickles as the result of `function(*args)`, which is thus called in the receiving process."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


def disable_sigint_in_workers(env: VectorEnv) -> None:
    """Make the workers ignore SIGINT, if `env` is or wraps an AsyncVectorEnv.

    A terminal sends Ctrl-C to the whole process group, and Gymnasium's workers exit at it. They still exit with
    `env.close()` or with the program.
    """
    if isinstance(inner_env := env.unwrapped, AsyncVectorEnv):
        # The workers call only env methods, so the handler is installed when this call's argument is unpickled.
        attribute_name = _UnpickledCall(str, _UnpickledCall(signal.signal, signal.SIGINT, signal.SIG_IGN))
        inner_env.call("has_wrapper_attr", attribute_name)
