"""Exploration by additive or state-dependent noise, for continuous actions."""

from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.actors.base import Actor
from bellmax.equations.continuous import ornstein_uhlenbeck
from bellmax.prng import derive_key


class ContinuousPolicy(Protocol):
    def sample_action(self, policy: Any, obs: Array, key: Array) -> Array: ...

    def sample_sde_action(self, policy: Any, obs: Array, keys: Array) -> Array: ...


class ActionNoiseActor(Actor):
    """Adds Ornstein-Uhlenbeck noise to each env's action. The tuples have one entry per action dimension."""

    model: ContinuousPolicy
    mean: tuple[float, ...]
    sigma: tuple[float, ...]
    initial_noise: tuple[float, ...]
    theta: float
    dt: float

    def init_state(self, env_count: int) -> Any:
        return jnp.tile(jnp.array(self.initial_noise, jnp.float32), (env_count, 1))

    def scale_exploration(self, rank: float) -> Self:
        """Multiply `sigma` by a factor from 2 (`rank` 0) to 0.5 (`rank` 1)."""
        return replace(self, sigma=tuple(sigma * 2 ** (1 - 2 * rank) for sigma in self.sigma))

    def select_action(
        self, policy: Any, state: Any, obs: Array, mask: Array | None, key: Array, progress: Array, is_warmup: Array
    ) -> tuple[Array, Any, dict[str, Array]]:
        policy_key, key = jax.random.split(key)
        return *self._add_noise(self.model.sample_action(policy, obs, policy_key), state, key, is_warmup), {}

    def _add_noise(self, action: Array, noise: Array, key: Array, is_warmup: Array) -> tuple[Array, Array]:
        """Return `action` with noise, or uniform actions if `is_warmup`, and the successor of `noise`."""
        noise_key, uniform_key = jax.random.split(key)
        mean, sigma = jnp.array(self.mean, jnp.float32), jnp.array(self.sigma, jnp.float32)
        step_noise = jax.vmap(lambda noise, normal: ornstein_uhlenbeck(noise, normal, mean, sigma, self.theta, self.dt))
        noise = step_noise(noise, jax.random.normal(noise_key, action.shape, jnp.float32))
        uniform = jax.random.uniform(uniform_key, action.shape, jnp.float32, -1, 1)
        return jnp.where(is_warmup, uniform, jnp.clip(action + noise, -1, 1)), noise


class SdeState(NamedTuple):
    noise: Array  # the state of `ActionNoiseActor`
    seeds: Array  # of each env's noise matrix, shape (n_envs, 2)
    ages: Array  # the steps since that matrix was sampled, modulo `sample_period`


class SdeActor(ActionNoiseActor):
    """Generalized state-dependent exploration (Raffin et al. 2021).

    Each env samples a noise matrix at the start of an episode and after every `sample_period` steps. The actor's state
    holds it rather than the step's key, which would also hold the warm-up actions and the additive noise constant.
    """

    sample_period: int
    acts_in_warmup: bool

    def init_state(self, env_count: int) -> SdeState:
        seeds, ages = jnp.zeros((env_count, 2), jnp.uint32), jnp.zeros(env_count, jnp.int32)
        return SdeState(super().init_state(env_count), seeds, ages)

    def select_action(
        self, policy: Any, state: Any, obs: Array, mask: Array | None, key: Array, progress: Array, is_warmup: Array
    ) -> tuple[Array, Any, dict[str, Array]]:
        seed_key, key = jax.random.split(key)
        seeds = jnp.where(
            state.ages[:, None] == 0, jax.random.bits(seed_key, state.seeds.shape, jnp.uint32), state.seeds
        )
        action = self.model.sample_sde_action(policy, obs, jax.vmap(derive_key, (0, None))(seeds, 0))
        action, noise = self._add_noise(action, state.noise, key, is_warmup & (not self.acts_in_warmup))
        return action, SdeState(noise, seeds, (state.ages + 1) % self.sample_period), {}
