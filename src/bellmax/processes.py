"""Portable operations on processes and signals, for the trainer and its workers."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable

import psutil

_POLL_SECONDS = 0.2


def send_to_main_thread(number: int) -> None:
    """Run the handler of the signal `number` on the main thread, even if that is blocked in a system call."""
    if hasattr(signal, "pthread_kill"):  # on POSIX, a signal interrupts only the thread that it is sent to
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def is_process_alive(process: psutil.Process) -> bool:
    """Return whether `process` is running and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_processes(processes: Iterable[psutil.Process]) -> None:
    """Kill each of `processes` that still exists."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def kill_process_tree(process: psutil.Process) -> None:
    """Kill `process` and its descendants, such as the simulator of an env that was not closed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        kill_processes([*process.children(recursive=True), process])


def exit_with_parent(parent_pid: int, clean_up: Callable[[], object]) -> None:
    """Start a thread that waits for the process `parent_pid` to exit, calls `clean_up`, and kills this process."""

    def wait_for_parent() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while is_process_alive(parent):
                time.sleep(_POLL_SECONDS)
        clean_up()
        kill_process_tree(psutil.Process(os.getpid()))

    threading.Thread(target=wait_for_parent, daemon=True).start()
