"""The networks of a policy-gradient agent: an encoder, a policy and a state-value function."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.frozen import FrozenDataclass
from bellmax.networks.actor_critic import Mlp
from bellmax.networks.layers import Dense
from bellmax.networks.torsos import CombinedTorso

_HIDDEN_GAIN, _POLICY_GAIN, _VALUE_GAIN = math.sqrt(2), 0.01, 1.0  # Engstrom et al. 2020


class NetworkOutputs(NamedTuple):
    policy: Array  # logits or mean actions, shape (batch, output_size)
    features: Array  # the policy's last hidden activations
    value: Array  # shape (batch,); 0 without a critic


class PolicyValueNetworks(FrozenDataclass):
    """The parameters are {"actor", "critic"}, each with "encoder", "hidden" and "output".

    Attributes:
        encoder: The feature extractor, which may have no layers.
        actor: The policy's hidden layers.
        critic: The value function's hidden layers, or None without a value function.
        output_size: The number of the policy's outputs.
        shares_encoder: Whether the critic reads the actor's encoder, instead of a copy.
        is_orthogonal: Whether the initial kernels are orthogonal, and the biases 0.
    """

    encoder: Mlp
    actor: Mlp
    critic: Mlp | None
    output_size: int
    shares_encoder: bool
    is_orthogonal: bool

    @property
    def has_dense_inputs(self) -> bool:
        """Whether vector inputs pass through the encoder unchanged, as `transform_inputs` requires."""
        return self.encoder.torso is None or isinstance(self.encoder.torso, CombinedTorso)

    def init_params(self, key: Array, example: Any) -> dict[str, Any]:
        actor_key, critic_key = jax.random.split(key)
        params = {"actor": self._init_stack(actor_key, example, self.actor, self.output_size, _POLICY_GAIN)}
        if self.critic:
            params["critic"] = self._init_stack(critic_key, example, self.critic, 1, _VALUE_GAIN)
            params["critic"] |= {"encoder": {}} if self.shares_encoder else {}
        return params

    def _init_stack(self, key: Array, x: Any, hidden: Mlp, output_size: int, output_gain: float) -> dict[str, Any]:
        layers = {"encoder": self.encoder, "hidden": hidden, "output": Dense(output_size)}
        params = {}
        for (name, layer), layer_key in zip(layers.items(), jax.random.split(key, 3), strict=True):
            x, variables = layer.init_with_output(layer_key, x)
            params[name] = variables.get("params", {})
            if self.is_orthogonal:
                params[name] = _orthogonalize(
                    layer_key, params[name], output_gain if name == "output" else _HIDDEN_GAIN
                )
        return params

    def compute_outputs(self, params: Any, inputs: Any) -> NetworkOutputs:
        """Apply all networks. The compiler removes those whose outputs are unused."""
        actor = params["actor"]
        encoded = _apply_layer(self.encoder, actor["encoder"], inputs)
        features = _apply_layer(self.actor, actor["hidden"], encoded)
        outputs = _apply_layer(Dense(self.output_size), actor["output"], features)
        if self.critic is None:
            return NetworkOutputs(outputs, features, jnp.zeros(len(outputs), jnp.float32))
        critic = params["critic"]
        encoded = encoded if self.shares_encoder else _apply_layer(self.encoder, critic["encoder"], inputs)
        value = _apply_layer(Dense(1), critic["output"], _apply_layer(self.critic, critic["hidden"], encoded))
        return NetworkOutputs(outputs, features, value[:, 0])

    def transform_inputs(self, params: Any, factor: Array, shift: Array) -> Any:
        """Return `params` that act on the first `factor.size` inputs x as the old ones do on `factor` x + `shift`."""

        def transform_layer(layer: Any) -> Any:
            rows, kernel = slice(factor.size), jnp.asarray(layer["kernel"])
            bias = layer["bias"] + jnp.sum(shift.reshape(-1, 1) * kernel[rows], axis=0)
            return {"kernel": kernel.at[rows].set(factor.reshape(-1, 1) * kernel[rows]), "bias": bias}

        def transform_stack(stack: Any) -> Any:
            if hidden := stack["hidden"]:
                return stack | {"hidden": hidden | {"hidden_0": transform_layer(hidden["hidden_0"])}}
            return stack | {"output": transform_layer(stack["output"])}

        return {name: transform_stack(stack) for name, stack in params.items()}

    def transform_values(self, params: Any, factor: Array, shift: Array) -> Any:
        """Return `params` with a critic whose output is `factor` times the old one, plus `shift`."""
        if self.critic is None:
            return params
        old = params["critic"]["output"]
        output = {"kernel": factor * old["kernel"], "bias": factor * old["bias"] + shift}
        return params | {"critic": params["critic"] | {"output": output}}


def _apply_layer(layer: Any, params: Any, inputs: Any) -> Array:
    return layer.apply({"params": params}, inputs)


def _orthogonalize(key: Array, params: Any, gain: float) -> Any:
    """Return `params` with orthogonal kernels of norm `gain` and zero biases (Saxe et al. 2014)."""
    initializers: dict[str, Any] = {"kernel": jax.nn.initializers.orthogonal(gain), "bias": jax.nn.initializers.zeros}
    indices = itertools.count(1)

    def initialize_leaf(path: Any, leaf: Array) -> Array:
        initializer = initializers.get(path[-1].key)
        return initializer(jax.random.fold_in(key, next(indices)), leaf.shape, leaf.dtype) if initializer else leaf

    return jax.tree.map_with_path(initialize_leaf, params)
