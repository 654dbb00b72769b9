"""Convolutional feature extractors for images of shape (batch, height, width, channels)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.networks.layers import Convolution, Dense

Torso = nn.Module


class TorsoSpec(NamedTuple):
    layers: tuple[tuple[int, int, int], ...]  # (filters, kernel size, stride)
    features_dim: int  # width of the following dense layer
    min_image_size: int
    patch: int = 1  # space-to-depth block size, applied by ImageEncoding


TORSO_SPECS = {
    "nature": TorsoSpec(((32, 8, 4), (64, 4, 2), (64, 3, 1)), 512, 36),  # Mnih et al. 2015
    "small": TorsoSpec(((16, 1, 1), (32, 4, 2)), 256, 12, patch=3),  # for images of about 42 by 42
    "grid": TorsoSpec(((16, 3, 1),), 128, 3),  # Young and Tian 2019
    "impala": TorsoSpec(((16, 3, 1), (32, 3, 1), (32, 3, 1)), 256, 1),  # Espeholt et al. 2018
}


class ImageTorso(nn.Module):
    """The convolutional layers of `TORSO_SPECS[spec_name]`, computed in `dtype`. The output is float32."""

    spec_name: str
    activation: str = "relu"
    layer_norm: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        activate = getattr(jax.nn, self.activation)

        def normalize_layer(x: Array, depth: int) -> Array:
            return nn.LayerNorm(dtype=x.dtype, name=f"norm_{depth}")(x) if self.layer_norm else x

        x = images.astype(self.dtype)
        for depth, (filters, kernel_size, stride) in enumerate(TORSO_SPECS[self.spec_name].layers):
            if self.spec_name != "impala":
                x = activate(normalize_layer(Convolution(filters, kernel_size, stride, name=f"conv_{depth}")(x), depth))
                continue
            x = Convolution(filters, kernel_size, stride, "SAME", name=f"conv_{depth}")(x)
            x = normalize_layer(nn.max_pool(x, (3, 3), (2, 2), "SAME"), depth)
            for block in range(2):
                residual = x
                for half in range(2):
                    name = f"conv_{depth}_{block}_{half}"
                    residual = Convolution(filters, kernel_size, stride, "SAME", name=name)(activate(residual))
                x = x + residual
        return (activate(x) if self.spec_name == "impala" else x).astype(jnp.float32)


class CombinedTorso(nn.Module):
    """Applies a separate copy of `torso` and a dense layer to each image, then concatenates with the vectors."""

    torso: ImageTorso | None  # None flattens the images
    features_dim: int

    @nn.compact
    def __call__(self, parts: tuple[list[Array], list[Array]]) -> Array:
        vectors, images = parts
        features = []
        for index, x in enumerate(images):
            if self.torso is not None:
                x = self.torso.copy(name=f"image_{index}")(x)
                x = Dense(self.features_dim, name=f"dense_{index}")(x.reshape(len(x), -1))
                x = getattr(jax.nn, self.torso.activation)(x)
            features.append(x.reshape(len(x), -1))
        return jnp.concatenate([*vectors, *features], axis=1)
