"""The code of a pool worker. It imports neither NumPy nor JAX, which size their thread pools on import."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import cloudpickle

from bellmax.errors import EnvError
from bellmax.processes import exit_with_parent, send_to_main_thread
from bellmax.worker_process import SerializedError, deserialize_object

STOP_TIMEOUT = 120.0  # seconds in which an interrupted job must save its run and close its envs
_RETRY_SECONDS = 1.0

_job_lock = threading.Lock()  # held while a job runs
_is_interrupted = False


def initialize_worker(parent_pid: int, cores: list[int] | None, environment: dict[str, str | None]) -> None:
    """Pin this process to `cores`, restore the variables in `environment` (None: unset), and handle signals."""
    signal.signal(signal.SIGINT, _interrupt_job)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # `learn` always defers SIGINT
    if cores:
        os.sched_setaffinity(0, cores)
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    multiprocessing.set_start_method(None, force=True)  # undo loky's default, for an env's subprocesses
    exit_with_parent(parent_pid, _stop_job)


def _interrupt_job(_number: int, _frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt in the job, unless it is cleaning up after one: Ctrl-C also arrives as SIGTERM."""
    global _is_interrupted
    was_interrupted, _is_interrupted = _is_interrupted, True
    if not was_interrupted:
        threading.Thread(target=_retry_interrupt, daemon=True).start()
    if _job_lock.locked() and not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _retry_interrupt() -> None:
    """Resend SIGINT until the job ends: an import or a garbage collector callback can discard the interrupt."""
    time.sleep(_RETRY_SECONDS)
    while _job_lock.locked():
        send_to_main_thread(signal.SIGINT)
        time.sleep(_RETRY_SECONDS)


def _stop_job() -> None:
    """Interrupt the running job, and wait up to `STOP_TIMEOUT` for it to end."""
    send_to_main_thread(signal.SIGINT)
    _job_lock.acquire(timeout=STOP_TIMEOUT)


def run_job(payload: bytes) -> tuple[bytes, bool]:
    """Call the pickled functions in `payload` in order.

    Return the pickled (SerializedError or None, last result), and whether this process can accept another job.
    The pickles are opaque to loky, which shuts down an executor that cannot unpickle a message.
    """
    try:
        functions: list[Callable[[], Any]] = deserialize_object(payload)  # its imports are not interrupted
        with _job_lock:
            if _is_interrupted:
                raise KeyboardInterrupt
            results = [function() for function in functions]
        return cloudpickle.dumps((None, results[-1])), not _is_interrupted
    except Exception as error:
        return cloudpickle.dumps((SerializedError(error, "the worker process"), None)), not _is_interrupted
    except (KeyboardInterrupt, SystemExit) as error:
        exit_error = EnvError(f"A worker process ended, with {error!r}.")
        return cloudpickle.dumps((SerializedError(exit_error, "the worker process"), None)), False
