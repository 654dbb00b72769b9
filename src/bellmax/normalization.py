"""Running statistics that make learning invariant to the scale of observations and rewards."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.timestep import FIRST, LIFE_LOST, TimeStep, is_truncated

_CLIP_LIMIT = 10.0
_EPSILON = 1e-35
_GROWTH_FACTOR = 1.5
_INITIAL_BOUND = 1e-12
_MAX_CONVERSION_FACTOR = 3.0


class Moments(NamedTuple):
    """The running mean and standard deviation of each feature, both of the encoding's `feature_shape`."""

    mean: Array
    deviation: Array

    def update_from_batch(self, batch: Array, batch_count: Array, weights: Array | None = None) -> "Moments":
        """Return the moments including `batch`, of shape (batch, *feature_shape), after `batch_count` earlier ones.

        Batch k has weight k, so the estimate converges and the warm-up data loses its influence. `weights`, of shape
        (batch,), is 0 for the rows to ignore and 1 for the others.
        """

        def average_rows(rows: Array) -> Array:
            if weights is None:
                return jnp.mean(rows, axis=0)
            total = jnp.sum(jnp.where(weights.reshape(-1, *[1] * (rows.ndim - 1)) > 0, rows, 0), axis=0)
            return total / jnp.maximum(jnp.sum(weights), 1)

        rate = 2 / (batch_count.astype(jnp.float32) + 2)
        rate = rate if weights is None else rate * jnp.max(weights)
        offsets = batch - self.mean
        shift = average_rows(offsets)
        scale = self.deviation + average_rows(jnp.abs(offsets)) + _EPSILON  # unscaled squares can overflow
        batch_variance = average_rows(((offsets - shift) * (1 / scale)) ** 2)
        variance = (1 - rate) * ((self.deviation / scale) ** 2 + rate * (shift / scale) ** 2) + rate * batch_variance
        return Moments(self.mean + rate * shift, scale * jnp.sqrt(variance))

    def _floor_deviation(self) -> Array:
        # The floor is relative to the mean: it suppresses a constant feature's rounding error at any scale.
        return self.deviation + 1e-6 * jnp.abs(self.mean) + _EPSILON

    def normalize_features(self, features: Array) -> Array:
        return jnp.clip((features - self.mean) / self._floor_deviation(), -_CLIP_LIMIT, _CLIP_LIMIT)

    def get_conversion(self, old: "Moments") -> tuple[Array, Array]:
        """Return the factor and the shift that turn features normalized by these moments into those under `old`.

        The factor is limited, since a feature that has been constant had no meaningful scale.
        """
        factor = jnp.minimum(self._floor_deviation() / old._floor_deviation(), _MAX_CONVERSION_FACTOR)
        return factor, -factor * self.normalize_features(old.mean)

    def normalize_pixels(self, features: Array) -> Array:
        """Subtract the mean image. Variances are averaged with the global one, so static pixels are not amplified."""
        variance = self.deviation**2
        deviation = jnp.sqrt((variance + jnp.mean(variance)) / 2) + 1e-3 * jnp.mean(jnp.abs(self.mean))
        scale = 1 / (deviation + _EPSILON)
        return jnp.clip((features - self.mean) * scale, -_CLIP_LIMIT, _CLIP_LIMIT)


class ReturnRange(NamedTuple):
    """An interval that contains zero and every discounted return observed, with a margin. Both bounds are scalars.

    It sets the scale of Q-values and the support of C51. It depends only on rewards, since an estimate based on
    the network's values could grow by positive feedback.
    """

    low: Array
    high: Array

    @staticmethod
    def make_initial() -> "ReturnRange":
        return ReturnRange(jnp.float32(-_INITIAL_BOUND), jnp.float32(_INITIAL_BOUND))

    def expand_to(self, low: Array, high: Array) -> "ReturnRange":
        """Return a range that contains [`low`, `high`]. Each change rescales the values, so it grows in large steps."""
        return ReturnRange(
            jnp.where(low < self.low, _GROWTH_FACTOR * low, self.low),
            jnp.where(high > self.high, _GROWTH_FACTOR * high, self.high),
        )


class ReturnTracker(NamedTuple):
    """The minimum and maximum discounted sum over the suffixes of each env's episode. Fields have shape (n_envs,)."""

    low: Array
    high: Array
    discount_mass: Array  # 1 - gamma^t after t steps

    @staticmethod
    def make_initial(n_envs: int) -> "ReturnTracker":
        return ReturnTracker(*np.zeros((3, n_envs), np.float32))

    def update_from_timestep(self, timestep: TimeStep, gamma: float) -> tuple["ReturnTracker", Array, Array]:
        """Return the extremes after `timestep`, and the minimum and maximum return that they imply over all envs."""
        step_type, reward = timestep.step_type, timestep.reward[0]
        has_step, is_reset = step_type[0] > FIRST, (step_type[1] == FIRST) | (step_type[0] == LIFE_LOST)
        low = jnp.where(has_step, jnp.minimum(reward + gamma * self.low, 0), self.low)
        high = jnp.where(has_step, jnp.maximum(reward + gamma * self.high, 0), self.high)
        horizon = jnp.where(has_step, 1 - gamma + gamma * self.discount_mass, self.discount_mass)
        # Values bootstrap through truncation, so extrapolate a truncated episode's return to an infinite horizon.
        extrapolation = jnp.where(is_truncated(step_type[0]) & (horizon > 0), 1 / horizon, 1)
        updated = ReturnTracker(*(jnp.where(is_reset, 0, x) for x in (low, high, horizon)))
        return updated, jnp.min(low * extrapolation), jnp.max(high * extrapolation)
