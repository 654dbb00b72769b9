"""A process pool for whole training runs. Each worker has its own CPU cores and an assigned GPU."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import loky
import psutil

from bellmax.envs.make import make_portable_factory
from bellmax.errors import EnvError
from bellmax.experiments.pool_worker import STOP_TIMEOUT, initialize_worker, run_job
from bellmax.loops.interrupts import defer_signals
from bellmax.processes import is_process_alive, kill_process_tree
from bellmax.training.devices import assign_gpu
from bellmax.training.resources import count_usable_cores
from bellmax.worker_process import deserialize_object, serialize_object

_MAX_MEMORY_GROWTH = 2**28  # bytes; a worker accumulates compiled programs, and is replaced above this growth
_EXIT_TIMEOUT = 2.0  # seconds, for an idle worker
_POLL_SECONDS = 0.1
_START_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # loky starts Python with -m and -c, which would import from the working directory
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # disables loky's worker restart, which warns and hides the new pid
}


class Job(NamedTuple):
    function: Callable[[], Any]  # runs in a worker
    on_done: Callable[[Callable[[], Any]], None]  # its argument returns the result, or raises its error


class _PoolWorker:
    """One process with a dedicated executor, because a crash fails every job of an executor."""

    def __init__(self, cores: list[int] | None) -> None:
        arguments = os.getpid(), cores, {name: os.environ.get(name) for name in _START_ENVIRONMENT}
        with patch.dict(os.environ, _START_ENVIRONMENT):
            self.executor = loky.ProcessPoolExecutor(1, initializer=initialize_worker, initargs=arguments)
            self.future: Future[Any] = self.executor.submit(os.getpid)
        self.process = psutil.Process(self._wait_for_reply())
        self._initial_bytes = 0  # resident set size after the first job

    def submit_job(self, payload: bytes) -> None:
        """Start `run_job(payload)` in the process, and store its future in `self.future`."""
        try:
            self.future = self.executor.submit(run_job, payload)
        except BrokenExecutor as error:
            self.future = Future()
            self.future.set_exception(error)

    def _wait_for_reply(self) -> Any:
        try:
            return self.future.result()
        except BrokenExecutor as error:
            exit_codes = [line for line in str(error).splitlines() if "exit code" in line]
            raise EnvError(" ".join(["A worker process crashed or was killed.", *exit_codes])) from error

    def get_result(self) -> Any:
        """Return the result of the finished job, or raise its exception."""
        failure, result = deserialize_object(self._wait_for_reply()[0])
        if failure is not None:
            raise failure.to_exception()
        return result

    def needs_replacement(self) -> bool:
        """Return whether the process has exited, was interrupted, or has grown by over `_MAX_MEMORY_GROWTH`."""
        if self.future.exception() or not self.future.result()[1]:
            return True
        try:
            resident_bytes = self.process.memory_info().rss
        except psutil.NoSuchProcess:
            return True
        self._initial_bytes = self._initial_bytes or resident_bytes
        return resident_bytes - self._initial_bytes > _MAX_MEMORY_GROWTH


def _stop_workers(workers: list[_PoolWorker]) -> None:
    """Send SIGTERM to the busy workers, wait for them to save their runs, and terminate every process."""
    for worker in workers:
        if not worker.future.done():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.process.terminate()
    wait([worker.future for worker in workers], STOP_TIMEOUT)
    for worker in workers:
        worker.executor.shutdown(wait=False)
    deadline = time.monotonic() + _EXIT_TIMEOUT
    for worker in workers:
        while is_process_alive(worker.process) and time.monotonic() < deadline:
            time.sleep(0.005)
        kill_process_tree(worker.process)


class ProcessPool:
    """A context manager for up to `max_workers` processes, which exit with the context or with this process."""

    def __init__(self, env: Any, max_workers: int) -> None:
        self.size = min(count_usable_cores(), max_workers)
        self._env = env
        self._workers: dict[int, _PoolWorker] = {}
        self._is_stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop_all_workers()

    def run_jobs(self, jobs: Iterator[Job]) -> None:
        """Run `jobs`, advancing the iterator only when a worker is idle.

        SIGINT and SIGTERM are forwarded to the workers as SIGTERM. `on_done` is not called for a job that such a
        signal interrupts, because that job has not failed.
        """
        running_jobs: dict[Future[Any], tuple[int, Job]] = {}

        def assign_job(index: int) -> None:
            if not self._is_stopping and (job := next(jobs, None)):
                prepare_worker = make_portable_factory(self._env, functools.partial(assign_gpu, index))
                payload = serialize_object([prepare_worker, job.function])
                worker = self._workers.get(index) or self._start_worker(index)
                worker.submit_job(payload)
                running_jobs[worker.future] = index, job

        with defer_signals(self._request_stop, with_sigterm=True):
            try:
                for index in range(self.size):
                    assign_job(index)
                while running_jobs and not self._is_stopping:
                    for future in wait(running_jobs, _POLL_SECONDS, FIRST_COMPLETED).done:
                        if self._is_stopping:
                            break
                        index, job = running_jobs.pop(future)
                        job.on_done(self._workers[index].get_result)
                        if self._workers[index].needs_replacement():
                            _stop_workers([self._workers.pop(index)])
                        assign_job(index)
            finally:
                if running_jobs:  # while signals are still deferred
                    self._stop_all_workers()

    def _start_worker(self, index: int) -> _PoolWorker:
        """Start a worker on a disjoint set of cores. XLA sizes its thread pool by the CPU affinity."""
        cores = sorted(os.sched_getaffinity(0))[index :: self.size] if hasattr(os, "sched_setaffinity") else None
        worker = self._workers[index] = _PoolWorker(cores)
        return worker

    def _request_stop(self) -> None:
        self._is_stopping = True

    def _stop_all_workers(self) -> None:
        workers, self._workers = self._workers, {}
        _stop_workers(list(workers.values()))
