"""Hosts objects in worker processes. A worker imports only the modules of its objects, and not the user's script.

A worker has one connection, and answers its requests in order. Each message is a header followed by a pickle.
"""

import contextlib
import os
import pickle
import secrets
import struct
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from queue import SimpleQueue
from typing import Any

import cloudpickle
import psutil

from bellmax.error_origin import ORIGIN_ATTRIBUTE, is_from_env
from bellmax.errors import EnvError
from bellmax.processes import exit_with_parent, kill_process_tree

PICKLING_ERRORS = TypeError, ValueError, RuntimeError, pickle.PicklingError  # locks and pointers raise the first three
_CLOSE_TIMEOUT = 1.0  # seconds
_START_SCRIPT = "import sys; sys.path[:] = {path!r}; from bellmax.worker_process import serve_requests as f; f()"
_HEADER = struct.Struct("QI")  # the request's number and the object's index, readable even if the pickle is not
_BUFFER_BYTES = 4096  # a connection buffers at least this much, so that writing it never blocks


def serialize_object(value: Any) -> bytes:
    """Pickle `value` for a worker process, or raise an EnvError."""
    try:
        return cloudpickle.dumps(value)
    except PICKLING_ERRORS as error:
        raise EnvError(f"An object for a worker process cannot be pickled: {error}") from error


def deserialize_object(data: bytes | memoryview) -> Any:
    """Unpickle `data` from one of Bellmax's processes. Calls from this module may import an env's sibling modules."""
    return pickle.loads(data)


class RemoteObject:
    """A proxy of the object `index` in `worker`. Each `receive_result` returns the result of the latest call."""

    def __init__(self, index: int, worker: "WorkerProcess") -> None:
        self._index, self.worker = index, worker
        self._request_number = 0

    def create_object(self, factory: Callable[[], Any], describe: Callable[[Any], Any] = bool) -> None:
        """Send the first request, which creates the object with `factory()`. Its result is `describe(object)`."""
        self.send_call(describe, factory)

    def send_call(self, function: Callable[..., Any], *args: Any) -> None:
        """Request `function(object, *args)` without blocking."""
        self._request_number = self.worker.send_request(self._index, serialize_object((function, args)))

    def receive_result(self) -> Any:
        """Wait for the result of the latest call, or raise its exception."""
        error, result = deserialize_object(self.worker.receive_reply(self._index, self._request_number))
        if error is not None:
            raise error.to_exception()
        return result


class WorkerProcess:
    """A subprocess that hosts `n_objects` objects. It exits at `stop()`, at garbage collection, or with its parent."""

    def __init__(self, n_objects: int) -> None:
        self._object_count = n_objects
        self._request_number = self._reply_number = self._pending_bytes = 0
        self._replies: dict[int, memoryview] = {}  # the latest for each object index
        self._connections: list[Any] = []  # empty until the process has connected
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._is_connected = threading.Event()
        authkey = secrets.token_bytes(32)
        listener = Listener(authkey=authkey)
        command = [sys.executable, "-P", "-c", _START_SCRIPT.format(path=[*map(str, sys.path)])]
        # A separate process group does not receive Ctrl-C: `creationflags` on Windows, `start_new_session` on POSIX.
        flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, creationflags=flags)
        self.stop = weakref.finalize(self, _stop_process, self.process, self._connections, self._queue, os.getpid())
        arguments = listener, self._connections, self._is_connected, self._queue
        threading.Thread(target=_connect_and_send, args=arguments, daemon=True).start()
        assert self.process.stdin is not None
        with contextlib.suppress(ConnectionError), self.process.stdin as stdin:
            stdin.write(pickle.dumps((listener.address, authkey, os.getpid(), sys.path)))

    @property
    def remotes(self) -> list[RemoteObject]:
        return [RemoteObject(index, self) for index in range(self._object_count)]

    def send_request(self, index: int, payload: bytes) -> int:
        """Send the pickled call `payload` to the object `index`, and return the request's number."""
        if not self._connections:
            self._wait_for_connection()
        is_idle = self._reply_number == self._request_number
        self._request_number += 1
        request = _HEADER.pack(self._request_number, index) + payload
        self._pending_bytes = len(request) + (0 if is_idle else self._pending_bytes)
        if is_idle or self._pending_bytes <= _BUFFER_BYTES:
            with contextlib.suppress(OSError):  # `receive_reply` reports it
                self._connections[0].send_bytes(request)
        else:  # the worker may be blocked writing a reply, which this thread must remain free to read
            self._queue.put(request)
        return self._request_number

    def receive_reply(self, index: int, request_number: int) -> memoryview:
        """Wait for the pickled reply to `request_number`, which is the latest request to the object `index`."""
        try:
            while self._reply_number < request_number:
                reply = memoryview(self._connections[0].recv_bytes())
                self._reply_number, reply_index = _HEADER.unpack_from(reply)
                self._replies[reply_index] = reply[_HEADER.size :]
        except (EOFError, OSError) as error:
            if isinstance(error, TimeoutError):  # from the user's signal handler, while the worker is still running
                raise
            raise self._make_exit_error() from error
        return self._replies[index]

    def _wait_for_connection(self) -> None:
        while not self._is_connected.wait(0.1):
            if self.process.poll() is not None:
                raise self._make_exit_error()

    def _make_exit_error(self) -> EnvError:
        self.stop()
        return EnvError(f"A worker process ended, with status {self.process.returncode}.")


def _connect_and_send(
    listener: Listener, connections: list[Any], is_connected: threading.Event, queue: SimpleQueue[bytes | None]
) -> None:
    """Accept the worker's connection, and send it the requests in `queue` until the sentinel None."""
    with contextlib.suppress(EOFError, OSError, AuthenticationError):
        with listener:
            connections.append(listener.accept())
        is_connected.set()
        while request := queue.get():
            connections[0].send_bytes(request)


def _stop_process(process: subprocess.Popen, connections: list[Any], queue: SimpleQueue, owner_pid: int) -> None:
    queue.put(None)
    for connection in connections:
        connection.close()
    if os.getpid() == owner_pid:
        try:
            process.wait(_CLOSE_TIMEOUT)
        except subprocess.TimeoutExpired:
            kill_process_tree(psutil.Process(process.pid))
            process.wait()


def serve_requests() -> None:
    """Run a worker's request loop. The first request for each index creates its object."""
    address, authkey, parent_pid, sys.path[:] = pickle.load(sys.stdin.buffer)
    exit_with_parent(parent_pid, lambda: time.sleep(_CLOSE_TIMEOUT))  # a hung object never returns to this loop
    objects: dict[int, Any] = {}
    with contextlib.suppress(EOFError, OSError), Client(address, authkey=authkey) as connection:
        while True:
            request = connection.recv_bytes()
            _, index = _HEADER.unpack_from(request)
            try:
                function, args = deserialize_object(request[_HEADER.size :])
                if index not in objects:
                    objects[index], args = args[0](), ()
                reply = cloudpickle.dumps((None, function(objects[index], *args)))
            except Exception as error:
                reply = pickle.dumps((SerializedError(error, "the worker process"), None))
            connection.send_bytes(request[: _HEADER.size] + reply)
    with contextlib.ExitStack() as stack:
        for hosted in objects.values():
            stack.callback(getattr(hosted, "close", bool))


class SerializedError:
    """A picklable copy of `error` and its traceback, since many exceptions cannot be unpickled directly."""

    def __init__(self, error: Exception, location: str) -> None:
        self._traceback = f"In {location}:\n" + "".join(traceback.format_exception(error))
        self._is_from_env = is_from_env(error)
        args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # includes the filename
        try:
            self._payload = cloudpickle.dumps((type(error), args, vars(error)))
        except PICKLING_ERRORS:
            self._payload = cloudpickle.dumps((type(error), (str(error),), {}))

    def to_exception(self) -> Exception:
        error_type, args, attributes = pickle.loads(self._payload)
        error = error_type.__new__(error_type, *args)  # skips __init__, whose parameters may differ from args
        error.args = error.args or args
        vars(error).update(attributes | {ORIGIN_ATTRIBUTE: self._is_from_env})
        error.add_note(self._traceback)
        return error
