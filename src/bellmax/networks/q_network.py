"""The Q-network, which maps observations to a value or a return distribution for each action."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.equations.quantile import cosine_features
from bellmax.equations.td import dueling
from bellmax.networks.layers import Dense, sample_noise_factors
from bellmax.networks.torsos import Torso


class QNetwork(nn.Module):
    """An optional torso, hidden layers and an output layer.

    Attributes:
        n_actions: The number of actions.
        outputs_per_action: 1 for scalar values, else the number of atoms or quantiles.
        hidden_sizes: The width of each hidden layer.
        activation: The name of a function in `jax.nn`.
        layer_norm: Whether LayerNorm follows the last hidden layer.
        norm_every_layer: Whether `layer_norm` applies to every hidden layer.
        dueling: Whether the outputs combine a state value and advantages.
        separate_streams: Whether the state value has a separate last hidden layer.
        shared_bias: Whether all outputs share one scalar bias.
        implicit: Whether the outputs are the quantiles at `levels`, as in IQN.
        noise_sigma: The initial scale of the noisy layers, or None for deterministic layers.
        torso: The feature extractor before the hidden layers.
    """

    n_actions: int
    outputs_per_action: int
    hidden_sizes: tuple[int, ...]
    activation: str = "relu"
    layer_norm: bool = False
    norm_every_layer: bool = False
    dueling: bool = False
    separate_streams: bool = False
    shared_bias: bool = False
    implicit: bool = False
    noise_sigma: float | None = None
    torso: Torso | None = None

    @nn.compact
    def __call__(
        self, features: Any, key: Array | None = None, noise_count: int = 1, levels: Array | None = None
    ) -> Array:
        x = features if self.torso is None else self.torso(features)
        x = x.reshape(len(x), -1)
        shapes = self._get_layer_shapes(x.shape[1])
        last_depth = len(self.hidden_sizes) - 1
        # Without a torso, the first layer is the encoder, which has no noise, like the papers' convolutions.
        first_is_encoder = self.torso is None and last_depth >= 0
        noisy_layers = list(shapes)[first_is_encoder:] if self.noise_sigma else []
        noise: dict[str, list[Array]] = {}
        if noisy_layers and key is not None:
            factors = sample_noise_factors(key, noise_count, [width for name in noisy_layers for width in shapes[name]])
            noise = {name: factors[2 * index : 2 * index + 2] for index, name in enumerate(noisy_layers)}

        def apply_dense(name: str, x: Array) -> Array:
            layer_noise = noise.get(name, [])
            if 1 < noise_count < len(x):  # the quantiles of an observation share one noise sample
                layer_noise = [jnp.repeat(factor, len(x) // noise_count, axis=0) for factor in layer_noise]
            sigma = self.noise_sigma if name in noisy_layers else None
            return Dense(shapes[name][1], sigma, self.shared_bias and name == "output", name=name)(x, layer_noise)

        def apply_hidden(depth: int, x: Array, stream: str = "") -> Array:
            x = apply_dense(f"{stream}hidden_{depth}", x)
            if self.layer_norm and (depth == last_depth or self.norm_every_layer):
                x = nn.LayerNorm(name=f"{stream}norm_{depth}")(x)
            return getattr(jax.nn, self.activation)(x)

        def split_by_action(x: Array) -> Array:
            if levels is not None and self.implicit:
                return x.reshape(-1, levels.shape[1], x.shape[1]).swapaxes(1, 2)
            return x.reshape(len(x), -1, self.outputs_per_action)

        n_encoding_layers = max(last_depth, int(first_is_encoder))
        shared = x
        for depth in range(n_encoding_layers):
            shared, x = x, apply_hidden(depth, x)
        if levels is not None and self.implicit:
            cosines = cosine_features(levels.ravel())
            embedding = jax.nn.relu(Dense(x.shape[1], name="embedding")(cosines)).reshape(*levels.shape, -1)
            x = (x[:, None] * embedding).reshape(-1, x.shape[1])
        if n_encoding_layers == last_depth:
            shared, x = x, apply_hidden(last_depth, x)

        outputs = split_by_action(apply_dense("output", x))
        if self.separate_streams:
            value = apply_dense("value", apply_hidden(last_depth, shared, "value_"))
            return jax.vmap(dueling)(split_by_action(value)[:, 0], outputs)
        return jax.vmap(dueling)(outputs[:, -1], outputs[:, :-1]) if self.dueling else outputs

    @nn.nowrap
    def _get_layer_shapes(self, n_inputs: int) -> dict[str, tuple[int, int]]:
        widths = n_inputs, *self.hidden_sizes
        shapes = {f"hidden_{depth}": (widths[depth], widths[depth + 1]) for depth in range(len(self.hidden_sizes))}
        columns = 1 if self.implicit else self.outputs_per_action
        # Without a separate stream, the state value is an extra row of the output layer.
        rows = self.n_actions + (self.dueling and not self.separate_streams)
        shapes["output"] = widths[-1], rows * columns
        if self.separate_streams:
            shapes[f"value_hidden_{len(widths) - 2}"] = widths[-2], widths[-1]
            shapes["value"] = widths[-1], columns
        return shapes

    @nn.nowrap
    def init_params(self, key: Array, example: Any) -> Any:
        levels = jnp.zeros((1, self.outputs_per_action), jnp.float32)
        return self.init(key, example, levels=levels)["params"]

    @nn.nowrap
    def compute_outputs(
        self, params: Any, features: Any, key: Array | None = None, noise_count: int = 1, levels: Array | None = None
    ) -> Array:
        """Apply the network to a batch.

        Args:
            params: The result of `init_params`.
            features: The result of `Encoding.to_network_inputs`.
            key: The PRNG key of the noisy layers. If None, they use their mean weights.
            noise_count: The number of noise samples: 1, or the batch size.
            levels: IQN's quantile levels, shape (1 or batch, quantiles).

        Returns:
            The outputs, shape (batch, actions, outputs).
        """
        return jnp.asarray(self.apply({"params": params}, features, key, noise_count, levels))
