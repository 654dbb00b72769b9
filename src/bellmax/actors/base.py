"""The Actor interface."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.frozen import FrozenDataclass


class Actor(FrozenDataclass, ABC):
    """Selects actions during training. A subclass declares hashable fields, and has pure JAX methods.

    Attributes:
        is_recurrent: Whether the greedy policy depends on the actor's state. `predict` then takes and returns it.
        extras_shapes: The name and per-env shape of each float32 array in the extras of `select_action`. The replay
            buffer stores them, and `Batch.extras` returns them.
    """

    is_recurrent: ClassVar[bool] = False
    extras_shapes: ClassVar[tuple[tuple[str, tuple[int, ...]], ...]] = ()

    def init_state(self, env_count: int) -> Any:
        """Return the state at the start of an episode: None, or a pytree of arrays of shape (env_count, ...)."""
        return None

    @abstractmethod
    def select_action(
        self, policy: Any, state: Any, obs: Array, mask: Array | None, key: Array, progress: Array, is_warmup: Array
    ) -> tuple[Array, Any, dict[str, Array]]:
        """Select each env's action, with exploration.

        Args:
            policy: The learner's `PolicyParams`.
            state: As from `init_state`. An env's row is reset when its episode starts.
            obs: Observations as stored in the replay buffer, of shape (n_envs, *obs_shape).
            mask: The legal actions, as booleans of shape (n_envs, mask_size), or None if the env reports none.
            key: A PRNG key.
            progress: The elapsed fraction of the run, a scalar in [0, 1].
            is_warmup: A boolean scalar, true while actions should be uniformly random.

        Returns:
            The actions, of shape (n_envs, *action_shape), as int32 indices or float32 in [-1, 1]; the next state; and
            the extras, each of shape (n_envs, *shape) as declared in `extras_shapes`.
        """

    def select_greedy_action(self, policy: Any, state: Any, obs: Array, mask: Array | None) -> tuple[Array, Any]:
        """Return the actions without exploration, and the next state. Required only if `is_recurrent`.

        The arguments and shapes are those of `select_action`.
        """
        raise NotImplementedError

    def reset_state(self, state: Any, is_first: Array) -> Any:
        """Return `state` with initial values in the rows where `is_first`, of shape (n_envs,), is true."""

        def reset_rows(initial: Array, current: Array) -> Array:
            return jnp.where(is_first.reshape(-1, *[1] * (current.ndim - 1)), initial, current)

        return jax.tree.map(reset_rows, self.init_state(len(is_first)), state)

    def get_metrics(self, progress: Any) -> dict[str, float]:
        """Return the exploration parameters at `progress` (0 to 1), by metric name."""
        return {}

    def scale_exploration(self, rank: float) -> Self:
        """Return the actor for one of several rollout workers. `rank` runs from 0 (most exploration) to 1 (least)."""
        return self
