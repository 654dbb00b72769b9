"""The learner's loop with `n_actors`: `record_step` and `update_learner` over the rollout workers' chunks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.compilation import programs
from bellmax.compilation.packing import Packing
from bellmax.distributed.adapter import DistributedEnvAdapter
from bellmax.distributed.chunk import TimeStepSequence, compute_chunk_length
from bellmax.distributed.rollout_worker import GradientWorker, RolloutWorker, WorkerRequest
from bellmax.loops.asynchronous_step import AsynchronousStep, WorkerGradient
from bellmax.loops.compiled_loop import CompiledLoop
from bellmax.loops.host_loop import to_timestep
from bellmax.loops.train_step import TrainState, TrainStep
from bellmax.validation import MAX_COUNT


class DistributedLoop(CompiledLoop):
    """Updates on the TrainStep's schedule. The workers wait for it, so the update-to-data ratio is fixed."""

    env_adapter: DistributedEnvAdapter
    _worker_class: type[RolloutWorker] = RolloutWorker

    def __init__(self, train_step: TrainStep, adapter: DistributedEnvAdapter, state: TrainState, device: Any) -> None:
        super().__init__(train_step, adapter, state, device)
        self._program = _compile_loop(train_step, self._packing, device.platform, self._worker_class is RolloutWorker)

    @functools.cached_property
    def _block(self) -> TimeStepSequence:
        extras = np.zeros((self.env_adapter.n_envs, self._train_step.sampler.buffer.extras_size), np.float32)
        examples = self.env_adapter.obs, self.env_adapter.step_data, self.state.collector.action, extras
        return TimeStepSequence(*(np.zeros((compute_chunk_length(examples[0]), *x.shape), x.dtype) for x in examples))

    def compile_program(self) -> None:
        self.env_adapter.start_workers(self._train_step, self._worker_class)  # they start during the compilation
        self._program.lower(self._packed, self._block, np.int32(1)).compile()

    def start_episodes(self) -> None:
        self.has_started = True  # each worker's first chunk contains its reset

    def _make_request(self) -> WorkerRequest:
        state = self.state
        policy = jax.tree.map(np.array, state.learner.policy)
        return WorkerRequest(policy, self.env_adapter.step_count, state.schedule, state.learner.updates)

    def _assign_steps(self) -> None:
        """Start an on-policy rollout, or its remainder, once all workers have finished the last."""
        if self._train_step.is_on_policy and self.env_adapter.is_idle:
            step_count = 1 + self._train_step.count_missing_steps(self.state.collector, 1)
            self.env_adapter.assign_steps(-(-step_count // self.env_adapter.n_envs))

    def _train_on_block(self, count: int) -> None:
        self._packed = jax.block_until_ready(self._program(self._packed, self._block, np.int32(count)))

    def run_steps(self, max_vector_steps: int, last_step: int, deadline: float) -> int:
        """Count `n_envs` transitions as a vector step. If `max_vector_steps` is 1, return after any recorded row."""
        adapter, first_step = self.env_adapter, self.env_adapter.step_count
        last_step = min(last_step, first_step + max_vector_steps * adapter.n_envs)
        try:
            while self._can_continue(last_step, deadline):
                self._assign_steps()
                if adapter.poll_chunks(self._make_request):
                    count = adapter.merge_chunks(self._block, 1 if max_vector_steps == 1 else MAX_COUNT, last_step)
                    with self._donate_state():
                        self._train_on_block(count)
                    if max_vector_steps == 1:
                        return 1
        except BaseException:
            adapter.step_count = self.state.counters.step_count
            adapter.stop_workers()  # a chunk may have been lost
            raise
        return (adapter.step_count - first_step) // adapter.n_envs


class AsynchronousLoop(DistributedLoop):
    """A3C's loop. It applies each worker's gradient on arrival, and no worker waits for another."""

    _worker_class = GradientWorker

    def _assign_steps(self) -> None:
        pass

    def _train_on_block(self, count: int) -> None:
        super()._train_on_block(count)
        program = _compile_gradient_step(self._train_step, self._packing, self.device.platform)
        for gradient in self.env_adapter.pop_gradients():
            self._packed = jax.block_until_ready(program(self._packed, gradient))


def make_distributed_loop(train_step: TrainStep, *arguments: Any) -> DistributedLoop:
    return (AsynchronousLoop if isinstance(train_step, AsynchronousStep) else DistributedLoop)(train_step, *arguments)


@functools.lru_cache(maxsize=32)
def _compile_gradient_step(train_step: AsynchronousStep, packing: Packing, platform: str) -> Any:
    def apply_gradient(packed: Any, gradient: WorkerGradient) -> Any:
        return packing.pack_tree(train_step.apply_gradient(packing.unpack_tree(packed, jnp), gradient), jnp)

    return programs.compile_program(apply_gradient, platform, fast_compile=True, donate_argnums=0)


@functools.lru_cache(maxsize=32)
def _compile_loop(train_step: TrainStep, packing: Packing, platform: str, runs_updates: bool) -> Any:
    def run_block(packed: Any, block: TimeStepSequence, count: Array) -> Any:
        def process_timestep(index: Array, state: TrainState) -> TrainState:
            obs, step_data, action, extras = (field[index] for field in block)
            collector = state.collector._replace(action=action, extras=extras if extras.size else None)
            state = train_step.record_step(state._replace(collector=collector), to_timestep(obs, step_data))
            return train_step.update_learner(state) if runs_updates else state

        return packing.pack_tree(jax.lax.fori_loop(0, count, process_timestep, packing.unpack_tree(packed, jnp)), jnp)

    return programs.compile_program(run_block, platform, donate_argnums=0)
