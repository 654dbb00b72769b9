"""The Learner interface and its state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array

from bellmax.buffers.replay_buffer import Batch
from bellmax.equations import td
from bellmax.frozen import FrozenDataclass
from bellmax.learners.optimizer import Optimizer
from bellmax.networks.encoding import Encoding
from bellmax.normalization import ReturnRange


class PolicyParams(NamedTuple):
    """The arrays that action selection needs.

    Attributes:
        params: The networks' weights, as a pytree.
        moments: The running observation statistics, or None without `normalize_observations`.
        returns: The range of the discounted returns observed so far, in reward units. For a policy gradient, their
            running moments.
        mask_params: The weights of the action mask classifier, or None unless the env reports masks outside the
            observation.
    """

    params: Any
    moments: Any
    returns: Any
    mask_params: Any = None


class LearnerState(NamedTuple):
    """The arrays that a learner updates and a saved model stores.

    Attributes:
        policy: The online weights and the statistics that go with them.
        target_params: The target network's weights, or None without a target network.
        optimizer: The optimizer's state.
        updates: The number of gradient steps, an int32 scalar.
        mask_optimizer: The optimizer state of `policy.mask_params`, or None.
    """

    policy: PolicyParams
    target_params: Any
    optimizer: Any
    updates: Array
    mask_optimizer: Any = None

    def replace_mask_model(self, params: Any, optimizer: Any) -> "LearnerState":
        """Return a copy with the mask classifier's `params` and `optimizer` state replaced."""
        return self._replace(policy=self.policy._replace(mask_params=params), mask_optimizer=optimizer)


UpdateOutput = tuple[LearnerState, Array, dict[str, Array]]


def apply_if_due(period: int, update: Callable[[LearnerState], LearnerState], state: LearnerState) -> LearnerState:
    """Return `update(state)` if `state.updates` is a multiple of `period`, else `state`.

    This is a loop of zero or one iterations, because XLA may copy the state for a conditional.
    """
    if period == 1:
        return update(state)
    return jax.lax.fori_loop(0, (state.updates % period == 0).astype("int32"), lambda _, old: update(old), state)


class Learner(FrozenDataclass, ABC):
    """Updates weights from batches. A subclass declares hashable fields, and has pure JAX methods.

    Every `obs` argument holds observations as stored in the replay buffer, of shape (batch, *obs_shape), and
    `encode_inputs` converts it to a network input. Every `mask` is None, or booleans of shape (batch, mask_size).

    Attributes:
        metric_names: The keys of the metrics that `update_state` returns. Training stops if "loss" is not finite.
        estimates_values: Whether the class implements `estimate_values`.
        encoding: Converts observations for storage and for the network.
        normalize_observations: Whether inputs are standardized by running statistics.
    """

    metric_names: ClassVar[tuple[str, ...]] = ("loss",)
    estimates_values: ClassVar[bool] = False

    encoding: Encoding
    normalize_observations: bool

    @classmethod
    def from_learner(cls, learner: "Learner", **fields: Any) -> Self:
        """Return an instance of this class with the fields of `learner`, extended or overridden by `fields`."""
        return cls(**vars(learner) | fields)

    @abstractmethod
    def init_state(self, key: Array) -> LearnerState:
        """Return the state before the first update, with weights initialized from the PRNG `key`."""

    @abstractmethod
    def update_state(self, state: LearnerState, batch: Batch, key: Array, progress: Array) -> UpdateOutput:
        """Take one gradient step.

        Args:
            state: The current state.
            batch: The sampled transitions.
            key: A PRNG key.
            progress: The position in the learning rate schedule, a scalar in [0, 1].

        Returns:
            The new state, with `updates` incremented; the errors that set the priorities, of shape (batch,); and a
            scalar for each of `metric_names`.
        """

    @abstractmethod
    def predict_action(self, policy: PolicyParams, obs: Array, mask: Array | None = None) -> tuple[Array, ...]:
        """Return the greedy actions, of shape (batch, *action_shape), then any Q-values in reward units.

        An ONNX export has these outputs.
        """

    def estimate_values(self, policy: PolicyParams, obs: Array, mask: Array | None, action: Array) -> dict[str, Array]:
        """Return value estimates, in reward units, for comparison with the observed returns.

        Args:
            policy: The weights to evaluate.
            obs: The first observations of `count` windows, then their last ones: shape (2 * count, *obs_shape).
            mask: The legal actions in `obs`.
            action: The action taken at the start of each window, of shape (count, *action_shape).

        Returns:
            "q", the value of each `action`, and "bootstrap_value", the state value at each window's end, both of shape
            (count,). A distributional learner adds the support "returns" and the "probabilities" of the distribution
            behind "q", of shape (count, atoms).
        """
        raise NotImplementedError

    def get_metrics(self, policy: PolicyParams, progress: Any) -> dict[str, float]:
        """Return the hyperparameters at `progress` (0 to 1), by metric name."""
        return {}

    @property
    def passes_per_sample(self) -> int:
        """The rows per sample in the network's matrix products, from which `device="auto"` estimates the cost."""
        return 1

    def init_policy(self, params: Any) -> PolicyParams:
        """Return `params` with initial observation statistics and an empty return range."""
        moments = self.encoding.init_moments() if self.normalize_observations else None
        return PolicyParams(params, moments, ReturnRange.make_initial())

    def init_mask_model(self, key: Array) -> tuple[Any, Any]:
        """Return the initial `PolicyParams.mask_params` and `LearnerState.mask_optimizer`, for an env with masks."""
        return None, None

    def encode_inputs(self, policy: PolicyParams, obs: Array) -> Any:
        """Return `obs` as float32 network inputs: standardized, with categories one-hot."""
        return self.encoding.to_network_inputs(policy.moments, obs)

    def update_moments(self, state: LearnerState, obs: Array) -> PolicyParams:
        """Return `state.policy` with `obs` added to its observation statistics."""
        return state.policy._replace(moments=self.encoding.update_moments(state.policy.moments, obs, state.updates))

    def update_target(self, state: LearnerState) -> LearnerState:
        """Return `state` with the target network updated, if there is one."""
        return state

    def expand_return_range(self, state: LearnerState, low: Array, high: Array) -> LearnerState:
        """Return `state` with `policy.returns` widened to include the scalars `low` and `high`, in reward units."""
        return state._replace(policy=state.policy._replace(returns=state.policy.returns.expand_to(low, high)))


class TargetLearner(Learner):
    """A learner with an optimizer and a target network.

    Attributes:
        optimizer: Applies gradients, with clipping and the learning rate schedule.
        tau: The Polyak coefficient of a target update; 1 copies the online weights. None means no target network.
    """

    optimizer: Optimizer
    tau: float | None

    def get_metrics(self, policy: PolicyParams, progress: Any) -> dict[str, float]:
        return {"learning_rate": float(self.optimizer.get_learning_rate(progress))}

    def update_target(self, state: LearnerState) -> LearnerState:
        if (tau := self.tau) is None:
            return state
        online = {name: state.policy.params[name] for name in state.target_params}
        target_params = jax.tree.map(lambda old, new: td.polyak(old, new, tau), state.target_params, online)
        return state._replace(target_params=target_params)
