"""A batch of pure-JAX envs as one pure step function, with autoreset and episode statistics."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.envs.jax_envs import JaxEnv, is_prng_key, to_key_data
from bellmax.envs.spaces import make_encoding
from bellmax.errors import EnvError
from bellmax.networks.composite import CompositeEncoding, Leaf, get_by_path
from bellmax.prng import derive_key
from bellmax.timestep import ABSENT, FIRST, MID, TERMINAL, TRUNCATED, TimeStep

_MAX_VECTOR_STEPS = 2**31 - 1  # the counter then wraps to 1


class JaxEnvState(NamedTuple):
    """The state of a `JaxEnvBatch`. Checkpoints store the fields by their order."""

    seed: Any
    vector_steps: Any  # at 0, the next step only resets the envs
    leaves: list[Any]  # the flattened env states, each with a leading axis of n_envs
    current_episodes: Any  # (n_envs, 2): the return and the length so far
    last_episodes: Any  # (n_envs, 2): the same for each env's last finished episode
    recent_episodes: Any  # (window_size, 2): a ring buffer of finished episodes
    episode_count: Any


@dataclass(frozen=True)
class JaxEnvBatch:
    """`n_envs` copies of `env`, which keep the statistics of their last `window_size` episodes."""

    env: JaxEnv
    n_envs: int
    window_size: int

    @functools.cached_property
    def _state_spec(self) -> tuple[list[Any], Any]:
        """The leaf specs and the tree structure after a step. A reset often returns an int 0 for a float leaf."""
        key = jax.eval_shape(derive_key, np.zeros(2, np.uint32), 0)
        _, state = jax.eval_shape(self.env.initial, key)
        return jax.tree.flatten(jax.eval_shape(self.env.transition, key, state, self.env.make_example_action())[1])

    def _flatten_state(self, state: Any) -> list[Array]:
        pairs = zip(jax.tree.leaves(state), self._state_spec[0], strict=True)
        return [
            to_key_data(x) if is_prng_key(spec) else jnp.asarray(x, spec.dtype).reshape(spec.shape) for x, spec in pairs
        ]

    def _unflatten_state(self, leaves: list[Array]) -> Any:
        pairs = zip(leaves, self._state_spec[0], strict=True)
        typed = [jax.random.wrap_key_data(x, dtype=spec.dtype) if is_prng_key(spec) else x for x, spec in pairs]
        return jax.tree.unflatten(self._state_spec[1], typed)

    def init_state(self, seed: np.ndarray) -> JaxEnvState:
        """Return the state before the first reset, for a uint32 `seed` of shape (2,)."""
        specs = (jax.eval_shape(to_key_data, spec) for spec in self._state_spec[0])
        leaves = [np.zeros((self.n_envs, *spec.shape), spec.dtype) for spec in specs]
        current, last, recent = (np.zeros((n, 2), np.float32) for n in (self.n_envs, self.n_envs, self.window_size))
        return JaxEnvState(seed, np.int32(0), leaves, current, last, recent, np.int32(0))

    def step(self, state: JaxEnvState, actions: Array) -> tuple[JaxEnvState, TimeStep]:
        """Step every env with `actions`, of shape (n_envs, *action_shape), and reset those whose episode ends."""

        def step_env(key: Array, leaves: list[Array], action: Array) -> tuple[Any, ...]:
            obs, next_state, *scalars = self.env.transition(key, self._unflatten_state(leaves), action)
            return self._pack_obs(obs), self._flatten_state(next_state), *(jnp.reshape(x, ()) for x in scalars)

        step_key, reset_key = jax.random.split(derive_key(state.seed, state.vector_steps))
        keys = jax.random.split(step_key, self.n_envs)
        obs, leaves, reward, terminated, truncated = jax.vmap(step_env)(keys, state.leaves, actions)
        has_started = state.vector_steps > 0
        reward = jnp.where(has_started, reward.astype(jnp.float32), 0)
        current = state.current_episodes + jnp.stack([reward, jnp.ones_like(reward)], axis=1)
        truncated = truncated | (current[:, 1] >= self.env.max_episode_steps)
        step_type = jnp.where(terminated, TERMINAL, jnp.where(truncated, TRUNCATED, MID))
        step_type = jnp.where(has_started, step_type, ABSENT)
        needs_reset = step_type != MID

        vector_steps = state.vector_steps % _MAX_VECTOR_STEPS + 1
        carry = state._replace(vector_steps=vector_steps, leaves=leaves, current_episodes=current), obs
        count = jnp.any(needs_reset).astype(jnp.int32)  # zero or one iteration: most vector steps end no episode
        state, reset_obs = jax.lax.fori_loop(0, count, lambda _, c: self._reset_envs(c[0], step_type, reset_key), carry)
        step_types = jnp.stack([step_type, jnp.where(needs_reset, FIRST, ABSENT)]).astype(jnp.int32)
        return state, TimeStep(jnp.stack([obs, reset_obs]), jnp.stack([reward, jnp.zeros_like(reward)]), step_types)

    def _reset_envs(self, state: JaxEnvState, step_type: Array, key: Array) -> tuple[JaxEnvState, Array]:
        """Reset the envs whose `step_type` is not MID, record their episodes, and return the reset observations."""

        def reset_env(key: Array) -> tuple[Array, list[Array]]:
            obs, initial_state = self.env.initial(key)
            return self._pack_obs(obs), self._flatten_state(initial_state)

        def select_rows(condition: Array, new: Any, old: Array) -> Array:
            return jnp.where(condition.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        obs, leaves = jax.vmap(reset_env)(jax.random.split(key, self.n_envs))
        is_done, size = step_type >= TRUNCATED, self.window_size
        episode_indices = state.episode_count + jnp.cumsum(is_done) - 1
        episode_count = episode_indices[-1] + 1
        slots = jnp.where(is_done & (episode_indices >= episode_count - size), episode_indices % size, size)
        return state._replace(
            leaves=[select_rows(step_type != MID, new, old) for new, old in zip(leaves, state.leaves, strict=True)],
            current_episodes=select_rows(step_type != MID, 0, state.current_episodes),
            last_episodes=select_rows(is_done, state.current_episodes, state.last_episodes),
            recent_episodes=state.recent_episodes.at[slots].set(state.current_episodes, mode="drop"),
            episode_count=episode_count,
        ), obs

    def _pack_obs(self, obs: Any) -> Array:
        """Pack one observation into an array of its encoding's shape and dtype."""

        def flatten_leaf(leaf: Leaf, dtype: str) -> Array:
            value = jnp.asarray(get_by_path(obs, leaf.path))
            if value.shape != leaf.encoding.shape and not value.size == leaf.encoding.size == 1:
                raise EnvError(f"The env returned an observation of shape {value.shape}, not {leaf.encoding.shape}.")
            return value.astype(dtype).ravel()

        encoding = make_encoding(self.env.observation_space)
        if not isinstance(encoding, CompositeEncoding):
            return flatten_leaf(Leaf((), encoding), encoding.dtype).reshape(encoding.shape)
        parts = [flatten_leaf(leaf, "float32") for leaf in encoding.numbers + encoding.categories]
        if encoding.images:
            parts = [jax.lax.bitcast_convert_type(floats, jnp.uint8).ravel() for floats in parts]
        flat = jnp.concatenate([*parts, *(flatten_leaf(leaf, "uint8") for leaf in encoding.images)])
        return jnp.pad(flat, (0, encoding.size - len(flat)))
