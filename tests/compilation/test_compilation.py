"""Kernel fusion changes speed, never results."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import TWO_ENV_SETTINGS, CounterEnv, get_stored_transitions, get_weights

from bellmax import DQN, Rainbow
from bellmax.compilation import programs
from bellmax.loops import host_loop


@pytest.mark.parametrize("widths", [(3, 16, 2), (20, 200, 150, 9)])
@pytest.mark.slow
def test_gradient_step_loop_matches_plain_jit(widths):
    rng = np.random.default_rng(0)
    layers = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in itertools.pairwise(widths)]

    def compute_loss(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer)
        return jnp.sum(jnp.sort(x, axis=1)[:, 0] ** 2)

    def train_layers(layers, x, count, unused):
        def apply_gradient(index, carry):
            layers, losses = carry
            value, grads = jax.value_and_grad(compute_loss)(layers, x + 0 * unused)
            return [layer - 0.01 * grad for layer, grad in zip(layers, grads, strict=True)], losses.at[index].set(value)

        return jax.lax.fori_loop(0, count, apply_gradient, (layers, jnp.zeros(4))), x, 7.0

    args = layers, np.float32(rng.normal(size=(32, widths[0]))), 3, 5
    results = (
        jax.tree.leaves(program(*args))
        for program in (programs.compile_program(train_layers, "cpu"), jax.jit(train_layers))
    )
    for actual, reference in zip(*results, strict=True):
        assert_allclose(actual, reference, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("agent", "env"), [(DQN, CounterEnv), (Rainbow, "CartPole-v1")])
@pytest.mark.slow
def test_fused_training_matches_the_unfused_program_of_other_devices(agent, env, monkeypatch):
    def train_model():
        return agent("MlpPolicy", env, **TWO_ENV_SETTINGS).learn(60)

    fused, build = train_model(), host_loop._compile_loop
    monkeypatch.setattr(host_loop, "_compile_loop", lambda train_step, packing, _: build(train_step, packing, "other"))
    reference = train_model()
    assert reference.trainer.loop.version > 30
    assert get_stored_transitions(reference) == get_stored_transitions(fused)
    assert_allclose(get_weights(reference), get_weights(fused), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel_size", "stride", "padding"),
    [(4, (2, 2), "VALID"), (3, (1, 1), "VALID"), (3, (2, 3), "VALID"), (3, (1, 1), "SAME")],
)
@pytest.mark.slow
def test_convolutions_and_their_gradients_match_plain_jit(kernel_size, stride, padding):
    rng = np.random.default_rng(0)
    args = [np.float32(rng.normal(size=shape)) for shape in [(40, 23, 26, 3), (kernel_size, kernel_size, 3, 16), (16,)]]

    def compute_loss(images, kernel, bias):
        layout = "NHWC", "HWIO", "NHWC"
        return jnp.mean(
            jnp.sin(jax.lax.conv_general_dilated(images, kernel, stride, padding, None, None, layout) + bias)
        )

    grads = jax.grad(compute_loss, (0, 1, 2))
    for actual, reference in zip(programs.compile_program(grads, "cpu")(*args), jax.jit(grads)(*args), strict=True):
        assert_allclose(actual, reference, atol=1e-3 * abs(reference).max())


def test_work_is_not_hoisted_out_of_a_loop_with_zero_iterations():
    def sort_conditionally(iteration_count, x, default):
        return jax.lax.fori_loop(0, iteration_count, lambda *_: jnp.sort(x), default)

    text = (
        programs.compile_program(sort_conditionally, "cpu")
        .lower(0, np.ones(9, "f"), np.ones(9, "f"))
        .compile()
        .as_text()
    )
    assert " sort(" in text
    assert " sort(" not in text.partition("\nENTRY")[2]
