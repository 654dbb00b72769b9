"""Creates and restores the part of a neural agent's state that a saved model holds."""

import functools
from typing import Any, NamedTuple

import jax

from bellmax.checkpoints.model_file import ModelFile
from bellmax.compilation import programs
from bellmax.compilation.fork_guard import reject_forked_child
from bellmax.learners.base import Learner, LearnerState
from bellmax.loops.counters import StepCounters
from bellmax.loops.train_step import TrainStep
from bellmax.prng import Stream, derive_key, derive_seed
from bellmax.training.resources import check_buffer_size, check_network_size

MASK_PARAMS = "policy/mask_params"


class Snapshot(NamedTuple):
    """Host copies of the state that outlives the envs and the replay buffer."""

    learner: LearnerState
    counters: StepCounters
    total_steps: int
    earlier_steps: int = 0  # taken before the step count was last reset


@functools.lru_cache(maxsize=64)
def _compile_initializer(learner: Learner, method_name: str, counter: int) -> Any:
    """Initializers run on the CPU, so that a seed produces the same weights on any device."""
    method = getattr(learner, method_name)
    return programs.compile_unoptimized(lambda seed: method(derive_key(seed, counter)), jax.devices("cpu")[0])


def init_snapshot(step: TrainStep, settings: Any) -> Snapshot:
    """Return a snapshot with new weights, after checking that the network and the buffer fit in memory."""
    reject_forked_child("Creating a neural agent")
    initialize, seed = _compile_initializer(step.learner, "init_state", 0), derive_seed(settings.seed, Stream.WEIGHTS)
    check_buffer_size(step.sampler.buffer)
    check_network_size(initialize.eval_shape(seed), settings)
    return Snapshot(initialize(seed), StepCounters.from_counts({}), total_steps=1)


def load_snapshot(step: TrainStep, settings: Any, saved: ModelFile) -> Snapshot:
    template = _compile_initializer(step.learner, "init_state", 0).eval_shape(derive_seed(0, Stream.WEIGHTS))
    learner, metadata = restore_learner(step.learner, template, settings, saved), saved.description
    counters = StepCounters.from_counts(metadata["clock"])
    return Snapshot(learner, counters, metadata["total_steps"], metadata.get("earlier_steps", 0))


def restore_learner(learner: Learner, template: LearnerState, settings: Any, saved: ModelFile) -> LearnerState:
    """Fill the pytree `template` from `saved`, with or without a mask classifier as the file has it."""
    if not saved.get_arrays(f"learner/{MASK_PARAMS}"):
        return saved.restore_tree("learner", template.replace_mask_model(None, None))
    shapes = _compile_initializer(learner, "init_mask_model", 1).eval_shape(derive_seed(0, Stream.WEIGHTS))
    state = saved.restore_tree("learner", template.replace_mask_model(*shapes))
    return state if settings.use_action_masks else state.replace_mask_model(None, None)


def ensure_mask_model(learner: Learner, state: LearnerState, seed: int, has_masks: bool) -> LearnerState:
    """Return `state` with the weights that predict action masks if `has_masks`, and without them otherwise."""
    if has_masks == (state.policy.mask_params is not None):
        return state
    initialize = _compile_initializer(learner, "init_mask_model", 1)
    return state.replace_mask_model(*initialize(derive_seed(seed, Stream.WEIGHTS)) if has_masks else (None, None))
