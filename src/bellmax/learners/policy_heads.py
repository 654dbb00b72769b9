"""Policy heads, which turn a network's outputs into a distribution over actions."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.equations import distributions
from bellmax.frozen import FrozenDataclass
from bellmax.networks.policy_value import NetworkOutputs

_ILLEGAL_LOGIT = -1e30  # finite, so that 0 * ln 0 is 0 in the entropy and in gradients
_MAX_SQUASHED = 1 - 2**-23  # the largest action whose arctanh is used


class Gaussian(NamedTuple):
    """A diagonal Gaussian for each row. Both arrays have the shape (batch, action_size)."""

    mean: Array
    log_std: Array


class PolicyHead(FrozenDataclass, ABC):
    """Each `distribution` argument is a pytree from `get_distribution`, and each result has one row per sample.

    `actor` is the actor's parameters, which include those from `init_params`.
    """

    @property
    @abstractmethod
    def output_size(self) -> int: ...

    def init_params(self, feature_count: int) -> dict[str, Array]:
        return {}

    @abstractmethod
    def get_distribution(self, actor: Any, outputs: NetworkOutputs, is_legal: Array | None) -> Any: ...

    @abstractmethod
    def get_mode(self, distribution: Any) -> Array: ...

    @abstractmethod
    def sample_action(self, actor: Any, outputs: NetworkOutputs, distribution: Any, key: Array) -> Array: ...

    @abstractmethod
    def compute_log_prob(self, distribution: Any, action: Array) -> Array: ...

    @abstractmethod
    def compute_entropy(self, distribution: Any, action: Array) -> Array:
        """Return the entropy in nats, or if it has no closed form, its estimate from `action`."""

    @abstractmethod
    def compute_kl(self, old: Any, new: Any) -> Array: ...

    def get_metrics(self, actor: Any) -> dict[str, float]:
        return {}


class CategoricalPolicy(PolicyHead):
    """Independent categorical distributions over the last axis of `shape`. A distribution is the masked logits."""

    shape: tuple[int, ...]

    @property
    def output_size(self) -> int:
        return math.prod(self.shape)

    def get_distribution(self, actor: Any, outputs: NetworkOutputs, is_legal: Array | None) -> Array:
        logits = outputs.policy.reshape(-1, *self.shape)
        return logits if is_legal is None else jnp.where(is_legal, logits, _ILLEGAL_LOGIT)

    def get_mode(self, distribution: Array) -> Array:
        return jnp.argmax(distribution, axis=-1).astype(jnp.int32)

    def sample_action(self, actor: Any, outputs: NetworkOutputs, distribution: Array, key: Array) -> Array:
        return self.get_mode(distribution + jax.random.gumbel(key, distribution.shape, jnp.float32))

    def _sum_branches(self, equation: Any, *arrays: Array) -> Array:
        if len(self.shape) == 1:
            return jax.vmap(equation)(*arrays)
        return jnp.sum(jax.vmap(jax.vmap(equation))(*arrays), axis=1)

    def compute_log_prob(self, distribution: Array, action: Array) -> Array:
        return self._sum_branches(distributions.categorical_log_prob, distribution, action)

    def compute_entropy(self, distribution: Array, action: Array) -> Array:
        return self._sum_branches(distributions.categorical_entropy, distribution)

    def compute_kl(self, old: Array, new: Array) -> Array:
        return self._sum_branches(distributions.categorical_kl, old, new)


class GaussianPolicy(PolicyHead):
    """A Gaussian with a learned, state-independent deviation. The action codec maps [-1, 1] to the env's bounds.

    Actions are clipped only on their way to the env, since the density is that of the unclipped sample.
    """

    initial_log_std: tuple[float, ...]  # for each action dimension

    @property
    def output_size(self) -> int:
        return len(self.initial_log_std)

    def init_params(self, feature_count: int) -> dict[str, Array]:
        return {"log_std": jnp.array(self.initial_log_std, jnp.float32)}

    def get_distribution(self, actor: Any, outputs: NetworkOutputs, is_legal: Array | None) -> Gaussian:
        return Gaussian(outputs.policy, jnp.broadcast_to(actor["log_std"], outputs.policy.shape))

    def get_mode(self, distribution: Gaussian) -> Array:
        return distribution.mean

    def sample_action(self, actor: Any, outputs: NetworkOutputs, distribution: Gaussian, key: Array) -> Array:
        normal = jax.random.normal(key, distribution.mean.shape, jnp.float32)
        return distribution.mean + jnp.exp(distribution.log_std) * normal

    def compute_log_prob(self, distribution: Gaussian, action: Array) -> Array:
        return jax.vmap(distributions.gaussian_log_prob)(*distribution, action)

    def compute_entropy(self, distribution: Gaussian, action: Array) -> Array:
        return jax.vmap(distributions.gaussian_entropy)(distribution.log_std)

    def compute_kl(self, old: Gaussian, new: Gaussian) -> Array:
        return jax.vmap(distributions.gaussian_kl)(*old, *new)

    def get_metrics(self, actor: Any) -> dict[str, float]:
        return {"std": float(np.exp(actor["log_std"]).mean())}


class SdePolicy(GaussianPolicy):
    """Generalized state-dependent exploration: the noise is linear in the features, with weights drawn from the key.

    Attributes:
        full_std: Whether each weight has a deviation, instead of each feature.
        use_expln: Whether deviations above 1 grow logarithmically with their parameter.
        squash_output: Whether tanh is applied to each sample.
    """

    full_std: bool
    use_expln: bool
    squash_output: bool

    def init_params(self, feature_count: int) -> dict[str, Array]:
        row = np.array(self.initial_log_std if self.full_std else [np.mean(self.initial_log_std)], np.float32)
        return {"log_std": jnp.tile(row, (feature_count, 1))}

    def _get_log_std(self, actor: Any) -> Array:
        log_std = distributions.expln_log_std(actor["log_std"]) if self.use_expln else actor["log_std"]
        return jnp.broadcast_to(log_std, (len(log_std), self.output_size))

    def get_distribution(self, actor: Any, outputs: NetworkOutputs, is_legal: Array | None) -> Gaussian:
        features = jax.lax.stop_gradient(outputs.features)
        return Gaussian(
            outputs.policy, jax.vmap(distributions.sde_log_std, (0, None))(features, self._get_log_std(actor))
        )

    def _squash_action(self, action: Array) -> Array:
        return jnp.tanh(action) if self.squash_output else action

    def get_mode(self, distribution: Gaussian) -> Array:
        return self._squash_action(distribution.mean)

    def sample_action(self, actor: Any, outputs: NetworkOutputs, distribution: Gaussian, key: Array) -> Array:
        log_std = self._get_log_std(actor)
        normal = jax.random.normal(key, (len(outputs.features), *log_std.shape), jnp.float32)
        noise = jax.vmap(distributions.sde_noise, (0, None, 0))(outputs.features, log_std, normal)
        return self._squash_action(distribution.mean + noise)

    def compute_log_prob(self, distribution: Gaussian, action: Array) -> Array:
        if not self.squash_output:
            return super().compute_log_prob(distribution, action)
        action = jnp.clip(action, -_MAX_SQUASHED, _MAX_SQUASHED)
        return super().compute_log_prob(distribution, jnp.arctanh(action)) - jnp.sum(jnp.log1p(-(action**2)), axis=1)

    def compute_entropy(self, distribution: Gaussian, action: Array) -> Array:
        if self.squash_output:
            return -self.compute_log_prob(distribution, action)
        return super().compute_entropy(distribution, action)
