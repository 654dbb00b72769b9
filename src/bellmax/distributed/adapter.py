"""An EnvAdapter over the envs of all rollout workers. The envs of a worker with no data ready are ABSENT."""

import atexit
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bellmax.distributed import cluster
from bellmax.distributed.chunk import TimeStepSequence
from bellmax.distributed.rollout_worker import RolloutWorker, WorkerRequest
from bellmax.distributed.worker_handle import WorkerHandle, stop_worker_handles
from bellmax.envs.adapter import EnvAdapter
from bellmax.envs.adapter_masks import record_mask
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.envs.make import EnvLike, is_env_factory, make_env_adapter, make_portable_factory
from bellmax.errors import EnvError, SettingError
from bellmax.loops.train_step import TrainStep
from bellmax.timestep import ABSENT, FIRST, TRUNCATED
from bellmax.worker_process import serialize_object

_POLL_TIMEOUT = 0.1  # seconds; the maximum delay of signals and checkpoints


class DistributedEnvAdapter(EnvAdapter):
    def __init__(self, env: EnvLike, kwargs: Any, n_envs: int, n_actors: int) -> None:
        cluster.require_ray()
        if not is_env_factory(env):
            raise SettingError(f"n_actors needs the env as an id, a class or a function, not an instance: got {env}.")
        # A local env provides the spaces and masks, and raises configuration errors immediately.
        self._probe_adapter = probe_adapter = make_env_adapter(env, 1, kwargs=kwargs)
        if isinstance(probe_adapter, JaxEnvAdapter):
            raise SettingError("n_actors does not support a pure-JAX env, which is faster in the compiled loop.")
        super().__init__(probe_adapter.envs, n_envs, probe_adapter.observation_space, probe_adapter.action_space)
        self._env_config = env, kwargs
        edges = np.linspace(0, n_envs, n_actors + 1).round().astype(int).tolist()
        self._env_slices = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._workers: list[WorkerHandle] = []

    @property
    def env(self) -> Any:
        raise EnvError("With n_actors, the training envs are in the actors. To evaluate, pass the env's id or class.")

    def _reset_envs(self, seeds: list[int] | None) -> None:
        self._probe_adapter.reads_masks = self.reads_masks
        self._probe_adapter.reset(seeds and seeds[:1])
        if (mask := self._probe_adapter.get_current_masks()) is not None:
            for index in range(self.n_envs):
                record_mask(self, 1, index, mask[0])
        self._seeds = np.random.SeedSequence(seeds)
        self._reset_workers()

    def _reset_workers(self) -> None:
        for worker in self._workers:
            worker.reset(self._seeds.spawn(1)[0])

    def _step_envs(self, actions: Any) -> None:
        raise NotImplementedError("Rollout workers select their own actions.")

    def start_workers(self, train_step: TrainStep, worker_class: type[RolloutWorker]) -> None:
        if self._workers:
            return
        attributes = {"reads_masks": self.reads_masks, "terminal_on_life_loss": self.terminal_on_life_loss}
        ranks = np.linspace(0, 1, len(self._env_slices)).tolist() if len(self._env_slices) > 1 else [None]
        workers, (env, kwargs) = [], self._env_config
        for index, (env_slice, rank) in enumerate(zip(self._env_slices, ranks, strict=True)):
            factory = functools.partial(_make_worker_envs, env, kwargs, env_slice.stop - env_slice.start, attributes)
            make_envs = make_portable_factory(env, factory)
            serialized_factory = serialize_object(functools.partial(worker_class, make_envs, train_step, rank))
            workers.append(WorkerHandle(index, env_slice, self.stack_size, serialized_factory))
            if train_step.is_on_policy:  # a second request would carry outdated weights
                workers[-1].max_pending = 1
        # The statistics omit the third of the workers with the most exploration.
        self._counted_workers = workers[0 if train_step.is_on_policy else (len(workers) + 1) // 3 :]
        self._workers = workers
        atexit.register(_stop_workers, weakref.ref(self))  # Ray is slow to stop actors whose owner has exited
        self._reset_workers()

    def stop_workers(self) -> None:
        workers, self._workers = self._workers, []
        self.require_reset()
        stop_worker_handles(workers)

    def close(self) -> None:
        self.stop_workers()
        super().close()

    @property
    def is_idle(self) -> bool:
        """Whether every worker has taken the steps from `assign_steps`, and they have all been consumed."""
        return not any(worker.remaining_steps or worker.requests or worker.timesteps for worker in self._workers)

    def assign_steps(self, vector_steps: int) -> None:
        """Let each worker take `vector_steps` more steps with each of its envs, and then wait."""
        for worker in self._workers:
            worker.remaining_steps = vector_steps * (worker.env_slice.stop - worker.env_slice.start)

    def pop_gradients(self) -> Iterator[Any]:
        """Yield the gradient of each chunk that has been consumed."""
        for worker in self._workers:
            if worker.timesteps is None and worker.gradient is not None:
                gradient, worker.gradient = worker.gradient, None
                yield gradient

    def poll_chunks(self, make_request: Callable[[], WorkerRequest]) -> bool:
        """Fill each worker's request queue and receive the finished chunks. Return whether any data is ready."""
        ray = cluster.connect_ray()
        if any(worker.can_request for worker in self._workers):
            request_ref = ray.put(make_request())
            for worker in self._workers:
                while worker.can_request:
                    worker.request_chunk(request_ref)
        waiting = [worker for worker in self._workers if worker.timesteps is None]
        if pending := {worker.requests[0]: worker for worker in waiting if worker.requests}:
            if len(waiting) == len(self._workers):
                ray.wait(list(pending), timeout=_POLL_TIMEOUT)
            for request in ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]:
                self.successes += pending[request].receive_chunk()
        return any(worker.timesteps is not None for worker in self._workers)

    def merge_chunks(self, block: TimeStepSequence, max_vector_steps: int, last_step: int) -> int:
        """Move the workers' next vector steps into `block`, update the statistics, and return the row count."""
        ready = [(worker, worker.timesteps) for worker in self._workers if worker.timesteps is not None]
        count = min(max_vector_steps, len(block.obs), max(len(timesteps.obs) for _, timesteps in ready))
        block.step_data[:count], block.step_type[:count] = 0, ABSENT
        for worker, (obs, step_data, actions, extras) in ready:
            rows, env_slice = slice(min(count, len(obs))), worker.env_slice
            block.obs[rows, :, env_slice], block.step_data[rows, ..., env_slice] = obs[rows], step_data[rows]
            block.actions[rows, env_slice], block.extras[rows, env_slice] = actions[rows], extras[rows]
        step_counts = self.step_count + (block.step_type[:count, 0] > FIRST).sum(axis=1).cumsum()
        count = min(count, int(np.searchsorted(step_counts, last_step)) + 1)
        self.step_count = int(step_counts[count - 1])

        self.obs[0] = self._select_current(self.obs)  # for envs that are ABSENT from the last vector step
        self.episode_count += int((block.step_type[:count, 0] >= TRUNCATED).sum())
        self._ended_indices = []
        for worker, timesteps in ready:
            row_count = min(count, len(timesteps.obs))
            for row in range(row_count):
                self._record_episodes(worker, worker.episodes.popleft(), is_last_step=row == count - 1)
            self.obs[:, worker.env_slice] = timesteps.obs[row_count - 1]
            worker.drop_timesteps(count)
        self.step_data[...] = block.step_data[count - 1]
        self.actions = self.action_codec.to_env(block.actions[count - 1].copy())
        return count

    def _record_episodes(self, worker: WorkerHandle, episodes: Any, is_last_step: bool) -> None:
        """Add the `episodes` that one vector step of `worker` ended, a dict by its env indices, to the statistics."""
        for index, episode in episodes.items():
            self.last_episodes[worker.env_slice.start + index] = episode
            if is_last_step:
                self._ended_indices.append(worker.env_slice.start + index)
            if worker in self._counted_workers:
                self.recent_episodes.append(episode)


def _stop_workers(reference: Callable[[], DistributedEnvAdapter | None]) -> None:
    if adapter := reference():
        adapter.stop_workers()


def _make_worker_envs(env: EnvLike, kwargs: Any, count: int, attributes: dict[str, bool]) -> EnvAdapter:
    adapter = make_env_adapter(env, count, kwargs=kwargs, emulator_threads=1)
    vars(adapter).update(attributes)
    return adapter
