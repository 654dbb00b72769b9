"""Defers SIGINT (Ctrl-C) and SIGTERM until the training state is consistent."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any

from bellmax.processes import send_to_main_thread

_USER_CODE_TIMEOUT = 1.0  # seconds from the first signal until an env or a callback is interrupted
_DEBOUNCE_SECONDS = 0.05  # a launcher that forwards the terminal's signal duplicates it within this time
_IMPORT_TIMEOUT = 10.0  # seconds from Ctrl-C until an import is interrupted
_RETRY_SECONDS = 0.01

# An exception in these functions loses no state, except in Bellmax's implementations of the hooks, which may save.
_STEP_FUNCTIONS = "step", "reset", "_on_step"
_HOOK_FUNCTIONS = "_init_callback", "_on_training_start", "_on_rollout_start", "_on_training_end"


def _is_interruptible(frame: FrameType) -> bool:
    name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
    return name in _STEP_FUNCTIONS or (name in _HOOK_FUNCTIONS and not module.startswith("bellmax."))


def _list_frames(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers, innermost first."""
    return [caller for caller, _ in traceback.walk_stack(frame)] if frame else []


@contextmanager
def defer_signals(on_signal: Callable[[], None], *, with_sigterm: bool) -> Iterator[None]:
    """Call `on_signal` at the first SIGINT, or SIGTERM if `with_sigterm`, and deliver that signal on exit.

    It is delivered earlier only inside an env or a callback, after `_USER_CODE_TIMEOUT`. Further signals are
    coalesced with the first: anywhere else, an exception could lose donated arrays or abort the final save.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    original_handlers: dict[int, Any] = {
        number: handler
        for number in (signal.SIGINT, *[signal.SIGTERM] * with_sigterm)
        if is_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }
    pending_signals: list[int] = []
    signal_time = 0.0
    outer_frames = set(_list_frames(sys._getframe()))  # the caller of `learn` may itself be named `step`
    has_exited = threading.Event()

    def deliver_signal() -> None:
        number = pending_signals.pop()
        if not callable(original_handlers[number]):
            raise SystemExit(128 + number)
        original_handlers[number](number, None)

    def resend_signal() -> None:
        while not has_exited.wait(_USER_CODE_TIMEOUT / 4):
            if time.monotonic() >= signal_time + _USER_CODE_TIMEOUT:
                for number in pending_signals[:1]:
                    send_to_main_thread(number)

    resend_thread = threading.Thread(target=resend_signal, daemon=True)

    def handle_signal(number: int, frame: FrameType | None) -> None:
        nonlocal signal_time
        if not pending_signals:
            is_first, signal_time = not signal_time, time.monotonic()
            pending_signals[:] = [number]
            on_signal()
            if is_first:
                resend_thread.start()
        elif time.monotonic() >= signal_time + _USER_CODE_TIMEOUT:
            inner_frames = takewhile(lambda caller: caller not in outer_frames, _list_frames(frame or sys._getframe()))
            if any(map(_is_interruptible, inner_frames)) and pending_signals:
                deliver_signal()

    for number in original_handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        has_exited.set()
        if resend_thread.is_alive():
            resend_thread.join()
        if pending_signals:
            time.sleep(max(0.0, signal_time + _DEBOUNCE_SECONDS - time.monotonic()))
        for number, handler in reversed(original_handlers.items()):
            signal.signal(number, handler)
        outer_frames.clear()
        if pending_signals:  # also after an error, which the same signal may have caused in an env's subprocesses
            deliver_signal()


@contextmanager
def ensure_keyboard_interrupt() -> Iterator[None]:
    """Resend a SIGINT that arrives where Python would discard the KeyboardInterrupt, until it can be raised.

    Libraries catch it or convert it to an ImportError during their import, so an import has `_IMPORT_TIMEOUT` to
    finish. Python also ignores it in finalizers and in garbage collector callbacks, of which JAX registers one.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    outer_frames, original_hook = set(_list_frames(sys._getframe())), sys.unraisablehook
    timers: list[threading.Timer] = []
    deadline = 0.0

    def cancel_retry() -> None:
        while timers:
            timers.pop().cancel()

    def schedule_retry() -> None:
        cancel_retry()
        timers.append(timer := threading.Timer(_RETRY_SECONDS, send_to_main_thread, [signal.SIGINT]))
        timer.start()

    def handle_sigint(_: int, frame: FrameType | None) -> None:
        nonlocal deadline
        deadline = deadline or time.monotonic() + _IMPORT_TIMEOUT
        functions = {caller.f_code.co_name for caller in _list_frames(frame) if caller not in outer_frames}
        is_importing = bool(functions & {"_find_and_load", "exec_module"}) and time.monotonic() < deadline
        if is_importing or "handle_unraisable" in functions:
            schedule_retry()
        else:
            deadline = 0.0
            cancel_retry()
            raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            schedule_retry()
        else:
            original_hook(unraisable)

    signal.signal(signal.SIGINT, handle_sigint)
    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        cancel_retry()
        sys.unraisablehook = original_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)
        outer_frames.clear()
