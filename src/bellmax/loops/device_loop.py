"""Runs the training step and pure-JAX envs together, in one compiled loop."""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.compilation import programs
from bellmax.compilation.packing import Packing
from bellmax.envs.actions import make_action_codec
from bellmax.envs.jax_adapter import JaxEnvAdapter
from bellmax.envs.jax_batch import JaxEnvBatch, JaxEnvState
from bellmax.errors import make_divergence_error
from bellmax.loops.compiled_loop import CompiledLoop
from bellmax.loops.train_step import TrainState, TrainStep
from bellmax.timestep import ABSENT

_SECONDS_PER_CALL = 0.1  # the target duration of a call, as signals are handled only between calls


class DeviceLoop(CompiledLoop):
    env_adapter: JaxEnvAdapter

    def __init__(self, train_step: TrainStep, env_adapter: JaxEnvAdapter, state: TrainState, device: Any) -> None:
        super().__init__(train_step, env_adapter, state, device)
        self._program = _compile_loop(train_step, env_adapter.env_batch, self._packing, device.platform)
        self._vector_steps_per_call = 16

    def compile_program(self) -> None:
        self._program.lower(self._packed, self.env_adapter.env_state, np.int32(1)).compile()

    def start_episodes(self) -> None:
        self.env_adapter.env_state = self.env_adapter.initial_env_state
        self._run_program(1)
        self.has_started = True

    def run_steps(self, max_vector_steps: int, last_step: int, deadline: float) -> int:
        env_adapter, vector_steps = self.env_adapter, 0
        while vector_steps < max_vector_steps and self._can_continue(last_step, deadline):
            steps_to_last = -(-(last_step - env_adapter.step_count) // env_adapter.n_envs)
            count = min(max_vector_steps - vector_steps, steps_to_last, self._vector_steps_per_call)
            start_time = time.perf_counter()
            self._run_program(count)
            target_count = int(count * _SECONDS_PER_CALL / (time.perf_counter() - start_time))
            self._vector_steps_per_call = max(1, min(target_count, 4 * self._vector_steps_per_call))
            vector_steps += count
        return vector_steps

    def _run_program(self, count: int) -> None:
        env_adapter = self.env_adapter
        with self._donate_state():
            self._packed, *results = self._program(self._packed, env_adapter.env_state, np.int32(count))
            env_state, timestep, env_adapter.actions, counters, is_valid = jax.tree.map(np.asarray, results)
        env_adapter.step_count = counters.step_count
        env_adapter.sync_state(env_state, timestep)
        if not is_valid:
            env_adapter.require_reset()
            if np.isnan(env_adapter.actions).any():
                raise make_divergence_error("action", math.nan, env_adapter.step_count)
            env_adapter.check_values()


@functools.lru_cache(maxsize=32)
def _compile_loop(train_step: TrainStep, envs: JaxEnvBatch, packing: Packing, platform: str) -> Any:
    codec = make_action_codec(envs.env.action_space)

    def run_iteration(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, env_state, _, _, remaining, _ = carry
        actions = codec.to_env(state.collector.action, jnp)
        env_state, timestep = envs.step(env_state, actions)
        is_valid = train_step.is_valid_timestep(timestep)
        step_type = jnp.where(is_valid, timestep.step_type, ABSENT)
        state = train_step.process_timestep(state, timestep._replace(step_type=step_type))
        return state, env_state, timestep, actions, remaining - 1, is_valid

    def run_loop(packed: Any, env_state: JaxEnvState, count: Array) -> tuple[Any, ...]:
        state = packing.unpack_tree(packed, jnp)
        actions = codec.to_env(state.collector.action, jnp)
        timestep = jax.tree.map(jnp.zeros_like, jax.eval_shape(envs.step, env_state, actions)[1])
        initial_carry = state, env_state, timestep, actions, count, jnp.bool_(True)
        carry = jax.lax.while_loop(lambda carry: (carry[4] > 0) & carry[5], run_iteration, initial_carry)
        state, env_state, timestep, actions, _, is_valid = carry
        return packing.pack_tree(state, jnp), env_state, timestep, actions, state.counters, is_valid

    return programs.compile_program(run_loop, platform, donate_argnums=0)
