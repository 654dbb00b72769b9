"""Networks for continuous actions: an actor, critics and, for images, a shared encoder."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.distributions import expln_log_std
from bellmax.networks.batch_renorm import STATISTICS, BatchRenorm, RenormConfig
from bellmax.networks.layers import Dense
from bellmax.networks.torsos import Torso

_OUTPUT_BOUND = 3e-3  # initial actions and values are near zero (Lillicrap et al. 2016)


class Mlp(nn.Module):
    """A multilayer perceptron. `action` is concatenated to the input of hidden layer `action_layer`.

    If `n_outputs` is None, the output is the last hidden layer's activation. With `renorm`, each dense layer's
    input passes through a `BatchRenorm`, which receives `update_count`.
    """

    hidden_sizes: tuple[int, ...]
    n_outputs: int | None
    activation: str
    layer_norm: bool
    norm_every_layer: bool
    action_layer: int = 0
    torso: Torso | None = None
    renorm: RenormConfig | None = None

    @nn.compact
    def __call__(self, x: Any, action: Array | None = None, update_count: Array | None = None) -> Array:
        def renormalize_input(x: Array, depth: int) -> Array:
            return BatchRenorm(self.renorm, name=f"renorm_{depth}")(x, update_count) if self.renorm else x

        x = x if self.torso is None else self.torso(x)
        x = x.reshape(len(x), -1)
        for depth, width in enumerate(self.hidden_sizes):
            if action is not None and depth == self.action_layer:
                x = jnp.concatenate([x, action], axis=1)
            x = Dense(width, name=f"hidden_{depth}")(renormalize_input(x, depth))
            if self.layer_norm and (depth == len(self.hidden_sizes) - 1 or self.norm_every_layer):
                x = nn.LayerNorm(name=f"norm_{depth}")(x)
            x = getattr(jax.nn, self.activation)(x)
        if self.n_outputs is None:
            return x
        return Dense(self.n_outputs, bound=_OUTPUT_BOUND, name="output")(renormalize_input(x, len(self.hidden_sizes)))


class SdeConfig(NamedTuple):
    """Generalized state-dependent exploration: the noise is linear in the actor's last hidden layer."""

    log_std_init: float
    use_expln: bool
    clip_mean: float  # the bound of the mean before tanh, or 0 for none


@dataclass(frozen=True)
class ActorCriticNetworks:
    """The networks of an actor-critic. Parameters are {"actor", "critics"}; the encoder's belong to "critics"."""

    encoder: Mlp
    actor: Mlp
    critic: Mlp
    n_critics: int
    sde: SdeConfig | None = None

    def init_params(self, key: Array, example: Any, action_size: int) -> dict[str, Any]:
        encoder_key, actor_key, *critic_keys = jax.random.split(key, 2 + self.n_critics)
        features, encoder = self.encoder.init_with_output(encoder_key, example)
        action = jnp.zeros((1, action_size), jnp.float32)
        critics = {f"q{i}": self.critic.init(key, features, action)["params"] for i, key in enumerate(critic_keys)}
        actor = dict(self.actor.init(actor_key, features)["params"])
        if self.sde:
            shape = (features.shape[1], *self.actor.hidden_sizes)[-1], action_size
            actor["log_std"] = jnp.full(shape, self.sde.log_std_init, jnp.float32)
        return {"actor": actor, "critics": critics | {"encoder": encoder.get("params", {})}}

    def compute_features(self, critics: Any, inputs: Any) -> Array:
        return jnp.asarray(self.encoder.apply({"params": critics["encoder"]}, inputs))

    def apply_actor(self, actor: Any, features: Array) -> Array:
        outputs = jnp.asarray(self.actor.apply({"params": actor}, features))
        return (
            jnp.clip(outputs, -self.sde.clip_mean, self.sde.clip_mean) if self.sde and self.sde.clip_mean else outputs
        )

    def compute_sde_inputs(self, actor: Any, features: Array) -> tuple[Array, Array]:
        """Return the actor's last hidden activations, (batch, width), and the noise's log std, (width, action_size)."""
        assert self.sde is not None
        # The compiler shares the hidden layers with `apply_actor`.
        hidden = jnp.asarray(self.actor.clone(n_outputs=None).apply({"params": actor}, features))
        return hidden, expln_log_std(actor["log_std"]) if self.sde.use_expln else actor["log_std"]

    def apply_critics(self, critics: Any, features: Array, action: Array, count: int | None = None) -> Array:
        """Return the outputs of the first `count` critics (default: all), with shape (batch, count * outputs)."""
        params = (critics[f"q{i}"] for i in range(count or self.n_critics))
        return jnp.concatenate([jnp.asarray(self.critic.apply({"params": p}, features, action)) for p in params], 1)

    def train_critics(self, critics: Any, features: Array, action: Array, update_count: Array) -> tuple[Array, Any]:
        """Return `apply_critics` under the batch's statistics, and the parameters that hold the new running ones."""
        outputs, statistics = [], {}
        for name in (f"q{i}" for i in range(self.n_critics)):
            output, variables = self.critic.apply(
                {"params": critics[name]}, features, action, update_count, mutable=[STATISTICS]
            )
            outputs.append(output)
            statistics[name] = variables.get(STATISTICS, {})
        return jnp.concatenate(outputs, 1), statistics

    def scale_critics(self, critics: Any, factor: Array) -> Any:
        """Return `critics` with the output layers multiplied by `factor`."""

        def scale_critic(critic: Any) -> Any:
            return critic | {"output": jax.tree.map(lambda weights: factor * weights, critic["output"])}

        return critics | {f"q{i}": scale_critic(critics[f"q{i}"]) for i in range(self.n_critics)}
