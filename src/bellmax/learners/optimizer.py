"""Optimizers with gradient clipping, weight decay and a learning rate scheduled by the run's progress.

The defaults do not use Optax: its Adam makes training up to 4% slower, and importing it takes 0.2 s.
"""

from abc import ABC, abstractmethod
from dataclasses import field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import schedules
from bellmax.errors import SettingError
from bellmax.frozen import FrozenDataclass


class GradientMoments(NamedTuple):
    mean: Any
    square: Any


class Optimizer(FrozenDataclass, ABC):
    learning_rates: tuple[float, ...]  # the knots of a piecewise linear schedule
    max_grad_norm: float | None
    weight_decay: float = field(default=0.0, kw_only=True)  # an L2 penalty, as in Lillicrap et al. 2016

    def get_learning_rate(self, progress: Any) -> Any:
        return schedules.interpolate_knots(self.learning_rates, progress)

    @abstractmethod
    def init_state(self, params: Any) -> Any: ...

    def apply_gradients(self, params: Any, state: Any, grads: Any, count: Array, progress: Array) -> tuple[Any, Any]:
        """Return the parameters and the state after step number `count`, which starts at 1."""
        if self.weight_decay:
            grads = jax.tree.map(lambda grad, weights: grad + self.weight_decay * weights, grads, params)
        if self.max_grad_norm is not None:
            norm = jnp.sqrt(sum(jnp.sum(grad**2) for grad in jax.tree.leaves(grads)))
            scale = jnp.minimum(1, self.max_grad_norm / norm)
            grads = jax.tree.map(lambda grad: scale * grad, grads)
        return self._apply_update(params, state, grads, count, self.get_learning_rate(progress))

    @abstractmethod
    def _apply_update(self, params: Any, state: Any, grads: Any, count: Array, rate: Array) -> tuple[Any, Any]: ...


class OptaxOptimizer(Optimizer):
    """The optimizer `optax.<name>(learning_rate, **dict(kwargs))`."""

    name: str
    kwargs: tuple[tuple[str, Any], ...]

    def _build_transformation(self, learning_rate: Any) -> Any:
        import optax  # deferred, because the import slows every start-up

        return getattr(optax, self.name)(learning_rate, **dict(self.kwargs))

    def init_state(self, params: Any) -> Any:
        try:
            state = self._build_transformation(1.0).init(params)
            jax.eval_shape(self._apply_update, params, state, params, 1, 1.0)
        except (TypeError, ValueError) as error:
            raise SettingError(f"optax.{self.name} with optimizer_kwargs={dict(self.kwargs)} fails: {error}") from error
        return state

    def _apply_update(self, params: Any, state: Any, grads: Any, count: Array, rate: Array) -> tuple[Any, Any]:
        updates, state = self._build_transformation(rate).update(grads, state, params)
        return jax.tree.map(jnp.add, params, updates), state


class _MomentOptimizer(Optimizer):
    epsilon: float

    decays: ClassVar[tuple[float, float]]  # the decay rates of `GradientMoments.mean` and `.square`

    def init_state(self, params: Any) -> GradientMoments:
        return GradientMoments(jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.zeros_like, params))

    def _update_moments(self, state: GradientMoments, grads: Any) -> GradientMoments:
        mean_decay, square_decay = self.decays
        mean = jax.tree.map(lambda old, grad: mean_decay * old + (1 - mean_decay) * grad, state.mean, grads)
        square = jax.tree.map(lambda old, grad: square_decay * old + (1 - square_decay) * grad**2, state.square, grads)
        return GradientMoments(mean, square)


class Adam(_MomentOptimizer):
    """Kingma and Ba 2015, with the bias corrections folded into two scalars, as their section 2 suggests.

    The result equals that of `optax.adam`, with one division per weight instead of three.
    """

    decays = 0.9, 0.999

    def _apply_update(self, params: Any, state: Any, grads: Any, count: Array, rate: Array) -> tuple[Any, Any]:
        state, steps = self._update_moments(state, grads), count.astype(jnp.float32)
        correction = jnp.sqrt(1 - self.decays[1] ** steps)
        rate, epsilon = rate * correction / (1 - self.decays[0] ** steps), self.epsilon * correction
        return jax.tree.map(lambda old, m, v: old - rate * m / (jnp.sqrt(v) + epsilon), params, *state), state


class LowMomentumAdam(Adam):
    """CrossQ's Adam. With the usual momentum, critics that have no target network often fail to learn."""

    decays = 0.5, 0.999


class RmsProp(_MomentOptimizer):
    """The centered form of Graves 2013, which the first DQN papers used. Epsilon is inside the square root."""

    decays = 0.95, 0.95

    def _apply_update(self, params: Any, state: Any, grads: Any, count: Array, rate: Array) -> tuple[Any, Any]:
        def update_weights(old: Array, grad: Array, mean: Array, square: Array) -> Array:
            return old - rate * grad * jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + self.epsilon)

        state = self._update_moments(state, grads)
        return jax.tree.map(update_weights, params, grads, *state), state


class UncenteredRmsProp(Optimizer):
    """RMSProp as in A3C and PyTorch: the gradient over the root of its running mean square, plus `epsilon`."""

    epsilon: float

    def init_state(self, params: Any) -> GradientMoments:
        return GradientMoments(None, jax.tree.map(jnp.zeros_like, params))

    def _apply_update(self, params: Any, state: Any, grads: Any, count: Array, rate: Array) -> tuple[Any, Any]:
        square = jax.tree.map(lambda old, grad: 0.99 * old + 0.01 * grad**2, state.square, grads)
        params = jax.tree.map(lambda old, g, v: old - rate * g / (jnp.sqrt(v) + self.epsilon), params, grads, square)
        return params, GradientMoments(None, square)
