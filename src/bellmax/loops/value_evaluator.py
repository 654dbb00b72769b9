"""Compares a learner's value estimates with the rewards that followed, in the replay buffer's latest steps."""

import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bellmax.buffers.replay_buffer import BufferState, ReplayBuffer
from bellmax.compilation import programs
from bellmax.learners.base import Learner, PolicyParams
from bellmax.timestep import LIFE_LOST, TERMINAL

_WINDOW_HORIZONS = 3  # window length in units of 1 / (1 - gamma); later rewards have a weight below 5%
_MAX_WINDOW = 1000
_STATE_COUNT, _LARGE_OBS_STATE_COUNT = 64, 32
_MIN_COVERAGE = 0.1
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class ValueEstimates(NamedTuple):
    """One row per state. A state's window runs to the end of its episode, or to the newest step."""

    is_valid: Any
    q: Any  # of the action taken
    reward: Any  # the window's discounted sum
    discount: Any  # of `bootstrap_value`: 0 after a terminal state
    bootstrap_value: Any
    returns: Any = None  # with `probabilities`, the predicted return distribution of the action taken
    probabilities: Any = None

    def compare_with_returns(self) -> tuple[float, float] | tuple[None, None]:
        """Return the mean Q-value and the mean discounted return, or Nones if the windows cover too little.

        The return after a truncation or the newest step is unknown, so its estimate is subtracted from the Q-value and
        both means are rescaled to a complete return. The observed mean is then independent of the network.
        """
        q, reward, discount, bootstrap = (np.asarray(column, float)[self.is_valid] for column in self[1:5])
        coverage = np.sum(1 - discount)
        if coverage <= _MIN_COVERAGE * len(q):
            return None, None
        q_sum = np.sum(q - discount * np.where(discount > 0, bootstrap, 0))
        return float(q_sum / coverage), float(reward.sum() / coverage)


def _get_state_count(buffer: ReplayBuffer) -> int:
    return _STATE_COUNT if math.prod(buffer.obs_shape) <= 1024 else _LARGE_OBS_STATE_COUNT


def _find_latest_windows(buffer: ReplayBuffer, buffer_state: BufferState) -> tuple[np.ndarray, ...]:
    """Select recent windows by age alone, which does not bias their returns.

    Return the indices of all first slots followed by all last slots, and each window's validity, reward and discount.
    This uses NumPy, as tracing `get_transitions` for such long windows costs more than all checks of a short run.
    """
    buffer_state = jax.tree.map(np.asarray, buffer_state._replace(obs=None))  # type: ignore[arg-type]
    window_size = math.ceil(min(_WINDOW_HORIZONS / max(1 - buffer.gamma, 1e-9), _MAX_WINDOW))
    span = min(max(window_size, _MAX_WINDOW // buffer.n_envs), buffer.row_count - buffer.stack_size)
    states = np.arange(_get_state_count(buffer))
    newest_indices, offsets = buffer_state.newest_indices[: len(states), None], np.arange(-span, 1)
    indices: Any = buffer.offset_indices(newest_indices, offsets)  # type: ignore[arg-type]
    step_type, is_valid = buffer_state.step_type[indices], buffer.is_transition_start(buffer_state, indices)
    stops = np.where(is_valid & (step_type != LIFE_LOST), span, np.arange(span + 1))
    next_stop = np.minimum.accumulate(stops[:, ::-1], axis=1)[:, ::-1]

    envs, fractions = states % buffer.n_envs, states * _GOLDEN_RATIO % 1  # equal spacing could alias with episodes
    first = span - 1 - (fractions * np.minimum(buffer_state.write_counts[envs], span)).astype(int)
    last = next_stop[envs, first + 1]
    rewards, powers = buffer_state.reward[indices], buffer.gamma ** np.arange(span + 1.0)
    reward = [rewards[env, i + 1 : j + 1] @ powers[: j - i] for env, i, j in zip(envs, first, last, strict=True)]
    discount = np.where(np.isin(step_type[envs, last], (TERMINAL, LIFE_LOST)), 0, powers[last - first])
    endpoints = np.concatenate([indices[envs, first], indices[envs, last]]).astype(np.int32)
    return endpoints, np.asarray(is_valid[envs, first]), np.array(reward), discount


def _predict_values(
    learner: Learner, buffer: ReplayBuffer, policy: PolicyParams, buffer_state: BufferState, endpoints: Array
) -> dict[str, Array]:
    """Evaluate both ends of the windows in one forward pass, which compiles faster than two."""
    count, obs = len(endpoints) // 2, buffer.get_observations(buffer_state, endpoints)
    action = buffer_state.action[buffer.offset_indices(endpoints[:count], 1)]
    return learner.estimate_values(policy, obs, buffer.get_masks(buffer_state, endpoints), action)


class ValueEvaluator:
    """Computes `ValueEstimates` for inputs shaped like `state`. It compiles on a thread while the loop is traced."""

    def __init__(
        self, learner: Learner, buffer: ReplayBuffer, state: tuple[PolicyParams, BufferState], device: Any
    ) -> None:
        leaves, structure = jax.tree.flatten((*state, np.zeros(2 * _get_state_count(buffer), np.int32)))
        sharding = jax.sharding.make_single_device_sharding(device)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) for leaf in leaves)
        self._buffer, self._program = buffer, _compile_async(learner, buffer, structure, shapes)

    def __call__(self, policy: PolicyParams, buffer_state: BufferState) -> ValueEstimates:
        endpoints, is_valid, reward, discount = _find_latest_windows(self._buffer, buffer_state)
        predictions = jax.tree.map(np.asarray, self._program.result()(policy, buffer_state, endpoints))
        return ValueEstimates(is_valid=is_valid, reward=reward, discount=discount, **predictions)


@functools.lru_cache(maxsize=32)
def _compile_async(learner: Learner, buffer: ReplayBuffer, structure: Any, shapes: tuple[Any, ...]) -> Future[Any]:
    program = programs.compile_unoptimized(functools.partial(_predict_values, learner, buffer))
    pool = ThreadPoolExecutor(1)
    future = pool.submit(program.lower(*jax.tree.unflatten(structure, shapes)).compile)
    pool.shutdown(wait=False)
    return future
