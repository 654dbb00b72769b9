"""Value heads, which interpret a network's outputs for one action as a mean or as a return distribution."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations import td
from bellmax.equations.categorical import categorical_loss
from bellmax.equations.quantile import quantile_loss
from bellmax.frozen import FrozenDataclass
from bellmax.normalization import ReturnRange
from bellmax.validation import check_shapes

_OUTPUT_RANGE = 15.0  # the normalized output that corresponds to the largest absolute return
_ACTING_QUANTILES = 32  # IQN's K

LossPair = tuple[Array, Array]  # a transition's loss, and the error that sets its priority


class TDTarget(NamedTuple):
    """The TD target `reward + discount * value_t`, with a row for each transition.

    Attributes:
        reward: Shape (batch,), in the env's reward units.
        discount: Shape (batch,). It is 0 after a terminal state.
        value_t: The next state's value, in the same units as `reward`. The shape is (batch,) or (batch, 1) for a scalar
            head, and (batch, quantiles) for a quantile head. A categorical head takes logits, of shape (batch, atoms).
    """

    reward: Array
    discount: Array
    value_t: Array


class ValueHead(FrozenDataclass, ABC):
    """Defines what a network's outputs for one action represent, and their loss.

    Every `returns` argument is `PolicyParams.returns`, the range of the observed returns in reward units.

    Attributes:
        outputs_per_action: The number of network outputs per action.
        normalize: Whether the outputs are in units of `get_value_scale`, instead of reward units.
    """

    outputs_per_action: int
    normalize: bool

    @property
    def target_size(self) -> int:
        """The number of columns of `TDTarget.value_t`."""
        return self.outputs_per_action

    def get_value_scale(self, returns: ReturnRange) -> Array:
        """Return the reward that corresponds to a network output of 1, as a scalar."""
        return jnp.maximum(-returns.low, returns.high) / _OUTPUT_RANGE if self.normalize else jnp.float32(1)

    def compute_mean(self, outputs: Array, returns: ReturnRange) -> Array:
        """Reduce `outputs` of shape (..., outputs_per_action) to Q-values of shape (...), in reward units."""
        return jnp.mean(outputs, axis=-1) * self.get_value_scale(returns)

    def denormalize_outputs(self, outputs: Array, returns: ReturnRange) -> Array:
        """Convert the network's `outputs` to the units of `TDTarget.value_t`, keeping their shape."""
        return outputs * self.get_value_scale(returns)

    def validate_target(self, target: TDTarget, batch_size: int) -> TDTarget:
        """Return `target`, the result of `compute_target`. Raise a ValueError if a field has the wrong shape."""
        shape = () if target.value_t.ndim == self.target_size == 1 else (self.target_size,)
        check_shapes("compute_target", (batch_size,), reward=target.reward, discount=target.discount)
        check_shapes("compute_target", (batch_size, *shape), value_t=target.value_t)
        return target

    def normalize_target(self, target: TDTarget, returns: ReturnRange) -> TDTarget:
        """Return `target` in the units of the network's outputs, with `value_t` of shape (batch, outputs)."""
        scale, value_t = self.get_value_scale(returns), target.value_t.reshape(len(target.reward), -1)
        return TDTarget(target.reward / scale, target.discount, value_t / scale)

    def mix_outputs(self, outputs: Array, probabilities: Array) -> Array:
        """Return the outputs of a mixture of one state's actions.

        Args:
            outputs: Shape (actions, outputs_per_action).
            probabilities: The weight of each action, of shape (actions,).

        Returns:
            Shape (outputs_per_action,), in the units of `outputs`.
        """
        return jnp.sum(probabilities[:, None] * outputs, axis=0)

    def get_quantile_levels(self, key: Array | None = None, batch_size: int = 1) -> Array | None:
        """Return the outputs' quantile levels, of shape (batch_size, quantiles), or None if they are not quantiles.

        `key` is a PRNG key during an update, and None during action selection.
        """
        return None

    @abstractmethod
    def compute_loss(
        self, outputs_tm1: Array, levels: Array | None, target: TDTarget, returns: ReturnRange
    ) -> LossPair:
        """Compute the loss of one transition. The learner maps this over the batch.

        Args:
            outputs_tm1: The network's outputs for the action taken, of shape (outputs_per_action,).
            levels: Their quantile levels, of the same shape, or None if they are not quantiles.
            target: One row of the result of `normalize_target`, so in the same units as `outputs_tm1`.
            returns: The range of the observed returns, in reward units.

        Returns:
            The loss, and the error that sets the transition's priority. Both are scalars.
        """


class ScalarHead(ValueHead):
    """One output, the expected return, with the Huber or the squared loss."""

    huber: bool

    def compute_loss(
        self, outputs_tm1: Array, levels: Array | None, target: TDTarget, returns: ReturnRange
    ) -> LossPair:
        error = td.td_error(outputs_tm1[0], target.reward, target.discount, target.value_t[0])
        return (td.huber_loss if self.huber else td.squared_loss)(error), error


class QuantileHead(ValueHead):
    """Quantiles of the return, at fixed levels (QR-DQN) or, if `implicit`, at sampled levels (IQN)."""

    implicit: bool

    def get_quantile_levels(self, key: Array | None = None, batch_size: int = 1) -> Array:
        count = _ACTING_QUANTILES if self.implicit and key is None else self.outputs_per_action
        strata = jnp.arange(count, dtype=jnp.float32)
        if self.implicit and key is not None:  # stratified samples of (0, 1), for lower variance
            return (strata + jax.random.uniform(key, (batch_size, count), jnp.float32)) / count
        return jnp.broadcast_to((strata + 0.5) / count, (batch_size, count))

    def compute_loss(
        self, outputs_tm1: Array, levels: Array | None, target: TDTarget, returns: ReturnRange
    ) -> LossPair:
        assert levels is not None
        loss = quantile_loss(outputs_tm1, levels, *target)
        return loss, loss / self.outputs_per_action


class PooledQuantileHead(QuantileHead):
    """TQC's quantiles, whose target is the lowest `kept_count` of all critics' quantiles."""

    kept_count: int

    @property
    def target_size(self) -> int:
        return self.kept_count


class CategoricalHead(ValueHead):
    """Logits over evenly spaced atoms (C51). A bound that is None tracks the range of the observed returns."""

    v_min: float | None
    v_max: float | None
    lower_margin: float = (
        0.0  # below the lowest return, in units of `get_value_scale`, for the negative Munchausen bonus
    )

    def get_atoms(self, returns: ReturnRange) -> Array:
        if self.v_min is None:
            low = returns.low - self.lower_margin * self.get_value_scale(returns)
        else:
            low = jnp.float32(self.v_min)
        high = returns.high if self.v_max is None else jnp.float32(self.v_max)
        # Keep the support non-empty when a fixed bound lies beyond every observed return.
        if self.v_max is None:
            high = jnp.maximum(high, 2 * low)
        if self.v_min is None:
            low = jnp.minimum(low, 2 * high)
        atom_count = self.outputs_per_action
        return low + (high - low) * jnp.arange(atom_count, dtype=jnp.float32) / (atom_count - 1)

    def compute_mean(self, outputs: Array, returns: ReturnRange) -> Array:
        return jnp.sum(jax.nn.softmax(outputs) * self.get_atoms(returns), axis=-1)

    def denormalize_outputs(self, outputs: Array, returns: ReturnRange) -> Array:
        return outputs  # logits have no unit, and the atoms are in reward units

    def normalize_target(self, target: TDTarget, returns: ReturnRange) -> TDTarget:
        return target

    def mix_outputs(self, outputs: Array, probabilities: Array) -> Array:
        return jnp.log(super().mix_outputs(jax.nn.softmax(outputs), probabilities) + 1e-30)

    def compute_loss(
        self, outputs_tm1: Array, levels: Array | None, target: TDTarget, returns: ReturnRange
    ) -> LossPair:
        divergence = categorical_loss(outputs_tm1, *target, self.get_atoms(returns))
        return divergence, divergence
