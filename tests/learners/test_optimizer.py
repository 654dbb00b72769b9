"""The optimizers, against Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

from bellmax.learners.optimizer import Adam, RmsProp


def test_adam_matches_optax():
    optimizer, reference = (
        Adam((0.1,), 2.0, 1e-3),
        optax.chain(optax.clip_by_global_norm(2.0), optax.adam(0.1, eps=1e-3)),
    )
    params = expected = {"a": jnp.ones(3), "b": jnp.zeros((2, 2))}
    state, reference_state = optimizer.init_state(params), reference.init(params)
    rng = np.random.default_rng(0)
    for count, scale in enumerate([1e-3, 10, 0.5, 3], start=1):
        grads = {name: np.float32(scale * rng.normal(size=value.shape)) for name, value in params.items()}
        params, state = jax.jit(optimizer.apply_gradients)(params, state, grads, count, 0.0)
        updates, reference_state = jax.jit(reference.update)(grads, reference_state)
        expected = optax.apply_updates(expected, updates)
    for name in params:
        assert_allclose(params[name], expected[name], atol=1e-5)


def test_rmsprop_matches_optax():
    optimizer, reference = RmsProp((0.1,), None, 1e-3), optax.rmsprop(0.1, decay=0.95, eps=1e-3, centered=True)
    params = reference_params = np.float32([1, -2])
    state, reference_state = optimizer.init_state(params), reference.init(reference_params)
    for grad in np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32):
        params, state = optimizer.apply_gradients(params, state, grad, np.int32(1), np.float32(0))
        updates, reference_state = reference.update(grad, reference_state)
        reference_params = reference_params + updates
    assert_allclose(params, reference_params, rtol=1e-4)
