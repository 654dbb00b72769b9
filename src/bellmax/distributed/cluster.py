"""Connects to a Ray cluster, or starts a private local one."""

import atexit
import contextlib
import logging
import os
import secrets
import socket
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from bellmax.errors import SettingError, format_missing_extra
from bellmax.loops.interrupts import defer_signals
from bellmax.processes import kill_processes

_OBJECT_STORE_BYTES = 2**29
_CONNECT_TIMEOUT = 10  # seconds


def require_ray() -> None:
    if find_spec("ray") is None:
        raise SettingError(format_missing_extra("n_actors", "ray"))


def connect_ray() -> Any:
    """Return the `ray` module, connected to the initialized cluster, else to RAY_ADDRESS, else to a new local one."""
    import ray

    if not ray.is_initialized():
        # A signal during startup would orphan processes. This also removes the SIGTERM handler that Ray installs.
        with (
            defer_signals(lambda: None, with_sigterm=True),
            # Otherwise Ray puts the working directory first on each actor's sys.path. Actors get the learner's path.
            patch("ray.job_config.JobConfig._runtime_env_has_working_dir", lambda _: True),
        ):
            if address := os.environ.get("RAY_ADDRESS"):
                _join_cluster(ray, address)
            else:
                _start_cluster(ray)
    return ray


def _start_cluster(ray: Any) -> None:
    old_children = psutil.Process().children()
    with use_private_node():
        # With num_cpus=0, Ray starts no idle worker per core.
        options = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": _OBJECT_STORE_BYTES}
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **options)
    atexit.register(_stop_cluster, ray, [child for child in psutil.Process().children() if child not in old_children])


def _stop_cluster(ray: Any, servers: list[psutil.Process]) -> None:
    """Shut Ray down and kill the descendants of `servers`. After `ray.shutdown` alone, actors exit with a delay."""
    actors = [process for server in servers if server.is_running() for process in server.children(recursive=True)]
    ray.shutdown()
    kill_processes(actors)


def _join_cluster(ray: Any, address: str) -> None:
    try:
        if "://" not in address and (url := urlsplit(f"//{address}")).port:
            # Fail early: Ray would retry for long, and then report an authentication error.
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SettingError(f"Cannot join the Ray cluster at {address!r}: {error}") from error


@contextlib.contextmanager
def use_private_node() -> Iterator[None]:
    """Make the Ray nodes that start in this block listen on loopback, require a token, and contact no other host."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # selects loopback on every platform
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    with (
        patch.dict(os.environ, environment),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, this server queries cloud metadata endpoints.
        patch("ray._private.node.Node.start_api_server"),
        # Ray calls exec immediately after fork, which is safe with JAX's threads.
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "os.fork", RuntimeWarning)
        yield
