"""Action selection by sampling the policy itself."""

from typing import Any, Protocol

from jax import Array

from bellmax.actors.base import Actor


class StochasticPolicy(Protocol):
    def sample_action(self, policy: Any, obs: Array, mask: Array | None, key: Array) -> Array: ...


class StochasticActor(Actor):
    """Adds no exploration and has no warm-up, since a policy gradient is valid only for the policy's own actions."""

    model: StochasticPolicy

    def select_action(
        self, policy: Any, state: Any, obs: Array, mask: Array | None, key: Array, progress: Array, is_warmup: Array
    ) -> tuple[Array, Any, dict[str, Array]]:
        return self.model.sample_action(policy, obs, mask, key), state, {}
