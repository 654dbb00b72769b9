"""The learner's handle of one Ray actor: its pending requests, its received time steps, and its restart."""

import contextlib
import functools
import os
import sys
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.distributed import cluster
from bellmax.distributed.chunk import TimeStepSequence
from bellmax.envs.episodes import Episode
from bellmax.errors import EnvError
from bellmax.timestep import FIRST
from bellmax.validation import MAX_COUNT
from bellmax.worker_process import SerializedError, deserialize_object

_MAX_CONSECUTIVE_CRASHES = 5
_CLOSE_TIMEOUT = 5.0  # seconds for the actors to finish their requests and close their envs


class _WorkerProxy:
    """The Ray actor, which creates its `RolloutWorker` lazily and returns exceptions as `SerializedError`s.

    Ray would report some exceptions, and any from a constructor, as the actor's death.
    """

    def __init__(self, name: str, directory: str, path: list[str], factory_bytes: bytes) -> None:
        with contextlib.suppress(OSError):  # it may not exist on another node
            os.chdir(directory)
        sys.path += [entry for entry in path if entry not in sys.path]
        self._name, self._factory_bytes = name, factory_bytes

    @functools.cached_property
    def actor(self) -> Any:
        return deserialize_object(self._factory_bytes)()

    def collect_chunk(self, *arguments: Any) -> Any:
        try:
            return self.actor.collect_chunk(*arguments)
        except Exception as error:
            return SerializedError(error, self._name)

    def close_envs(self) -> None:
        """Close the worker's envs, if they have been created."""
        if actor := vars(self).pop("actor", None):
            actor._env_adapter.close()

    def __ray_shutdown__(self) -> None:
        """Ray calls this when the handle is garbage collected with its model."""
        self.close_envs()


class WorkerHandle:
    """Requests trajectory chunks from the actor `index`, and restarts it after a crash.

    Attributes:
        env_slice: The indices of the actor's envs among all envs.
        requests: The object refs of the pending chunks, oldest first.
        timesteps: The time steps that have been received and not yet consumed, or None.
        episodes: For each row of `timesteps`, the episodes that it ends, by env index.
        gradient: The gradient that came with `timesteps`, if it has not been applied.
        max_pending: The most chunks that are requested or unconsumed at a time.
        remaining_steps: The transitions that the actor may still take, or None for no limit.
    """

    gradient: Any = None
    max_pending = 2  # the learner consumes one while the actor collects the next
    remaining_steps: int | None = None

    def __init__(self, index: int, env_slice: slice, stack_size: int, factory_bytes: bytes) -> None:
        self.env_slice = env_slice
        self.requests: deque[Any] = deque()
        self.timesteps: TimeStepSequence | None = None
        self.episodes: deque[dict[int, Episode]] = deque()
        self._index, self._stack_size, self._factory_bytes = index, stack_size, factory_bytes
        self._consecutive_crashes = 0
        self._ray = cluster.connect_ray()
        self._start_actor()

    def _start_actor(self) -> None:
        # With num_cpus=0, the actor can be scheduled on any remaining node, and slow envs can share a core.
        proxy_class = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_WorkerProxy)
        self._proxy = proxy_class.remote(f"actor {self._index}", str(Path.cwd()), list(sys.path), self._factory_bytes)
        self._needs_reset = True

    def kill_actor(self) -> None:
        if self._ray.is_initialized():  # `kill` would otherwise initialize Ray
            self._ray.kill(self._proxy)

    def reset(self, seeds: np.random.SeedSequence) -> None:
        """Discard the pending chunks. The next chunk starts new episodes, seeded from `seeds`."""
        self._seeds, self._needs_reset, self.timesteps, self.gradient = seeds, True, None, None
        self.requests.clear()
        self.episodes.clear()

    @property
    def can_request(self) -> bool:
        return len(self.requests) + (self.timesteps is not None) < self.max_pending and self.remaining_steps != 0

    def request_chunk(self, request: Any) -> None:
        """Request one chunk without blocking. `request` is the object ref of a `WorkerRequest`."""
        count = 2 + self.env_slice.stop - self.env_slice.start
        seeds = self._seeds.spawn(1)[0].generate_state(count).tolist() if self._needs_reset else None
        self.requests.append(self._proxy.collect_chunk.remote(request, seeds, self.remaining_steps or MAX_COUNT))
        self._needs_reset = False

    def receive_chunk(self) -> list[bool]:
        """Load the oldest request, which must be ready, into `timesteps`, and return its `is_success` values."""
        try:
            reply = self._ray.get(self.requests.popleft())
        except self._ray.exceptions.RayError as error:
            self._restart_actor(error)
            return []
        if isinstance(reply, SerializedError):
            raise reply.to_exception()
        chunk, episodes, successes, self.gradient = reply
        self.timesteps = chunk.to_timesteps(self._stack_size)
        if step_count := int(np.sum(self.timesteps.step_type[:, 0] > FIRST)):  # a first chunk may hold only the reset
            self._consecutive_crashes = 0
            self.remaining_steps = self.remaining_steps and max(self.remaining_steps - step_count, 0)
        self.episodes.extend(episodes)
        return successes

    def drop_timesteps(self, count: int) -> None:
        """Remove the first `count` vector steps from `timesteps`."""
        assert self.timesteps is not None
        remaining = TimeStepSequence(*(field[count:] for field in self.timesteps))
        self.timesteps = remaining if len(remaining.obs) else None

    def _restart_actor(self, error: Exception) -> None:
        self.kill_actor()
        self._consecutive_crashes += 1
        self.requests.clear()
        if self._consecutive_crashes >= _MAX_CONSECUTIVE_CRASHES:
            count, self._consecutive_crashes = self._consecutive_crashes, 0
            raise EnvError(f"Actor {self._index} died {count} times in a row before it sent a step. {error}")
        warnings.warn(f"Actor {self._index} died, and is being replaced.", stacklevel=1)
        self._start_actor()


def stop_worker_handles(handles: list[WorkerHandle]) -> None:
    """Wait at most `_CLOSE_TIMEOUT` for the actors of `handles` to close their envs, and then kill them."""
    try:
        if handles and (ray := handles[0]._ray).is_initialized():
            requests = [handle._proxy.close_envs.remote() for handle in handles]
            ray.wait(requests, num_returns=len(requests), timeout=_CLOSE_TIMEOUT)
    finally:
        for handle in handles:
            handle.kill_actor()
