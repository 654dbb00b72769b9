"""Noisy layers and their factorized noise."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from bellmax.networks.layers import Dense, sample_noise_factors
from bellmax.networks.q_network import QNetwork
from bellmax.prng import Stream, derive_key, derive_seed

KEY = derive_key(derive_seed(0, Stream.ACTING), 0)


def test_noise_factors_are_independent_and_match_the_formula():
    factors = np.concatenate(jax.jit(lambda key: sample_noise_factors(key, 20_000, [2, 2, 2]))(KEY), axis=1)
    assert_allclose(np.cov((np.sign(factors) * factors**2).T), np.eye(6), atol=0.04)


def test_noisy_layer_matches_the_paper_with_shared_or_separate_noise():
    layer, rng = Dense(3, sigma=0.5), np.random.default_rng(0)
    x, noise_in, noise_out = (np.float32(rng.normal(size=(2, width))) for width in (4, 4, 3))
    variables = jax.jit(layer.init)(KEY, x)
    params = jax.device_get(variables["params"])
    assert (params["kernel_sigma"] == 0.25).all() and abs(params["kernel"]).max() <= 0.5

    def compute_expected(row, noise_index):
        kernel = params["kernel"] + params["kernel_sigma"] * np.outer(noise_in[noise_index], noise_out[noise_index])
        return x[row] @ kernel + params["bias"] + params["bias_sigma"] * noise_out[noise_index]

    apply = jax.jit(layer.apply)
    assert_allclose(
        apply(variables, x, (noise_in, noise_out)), [compute_expected(0, 0), compute_expected(1, 1)], atol=1e-5
    )
    assert_allclose(
        apply(variables, x, (noise_in[:1], noise_out[:1])), [compute_expected(0, 0), compute_expected(1, 0)], atol=1e-5
    )
    assert_allclose(apply(variables, x), x @ params["kernel"] + params["bias"], atol=1e-5)


def test_noise_is_independent_across_layers_and_envs(monkeypatch):
    network, recorded_noise, original = QNetwork(4, 1, (4, 4, 4), noise_sigma=0.5), [], Dense.__call__
    params = jax.jit(lambda key: network.init_params(key, np.zeros((1, 4), np.float32)))(KEY)
    monkeypatch.setattr(
        Dense, "__call__", lambda self, x, noise: (recorded_noise.extend(noise), original(self, x, noise))[1]
    )

    def get_noise_factors():
        network.compute_outputs(params, jnp.ones((5, 4)), KEY, noise_count=5)
        return recorded_noise

    factors = np.array(jax.jit(get_noise_factors)())
    assert factors.shape == (6, 5, 4)
    assert len(np.unique(factors)) == factors.size
