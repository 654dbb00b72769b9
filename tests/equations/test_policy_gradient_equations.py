"""The equations of policy gradients, against manual calculations and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bellmax.equations import distributions, policy_gradient, trust_region

REWARDS, VALUES = np.float32([1, 2, 4]), np.float32([10, 20, 30, 40])


def compute_advantages(discounts, lambdas):
    arrays = REWARDS, jnp.float32(discounts), VALUES[:-1], VALUES[1:], jnp.float32(lambdas)
    return policy_gradient.generalized_advantages(*arrays)


def test_gae_with_lambda_0_is_the_td_error():
    assert_allclose(compute_advantages([0.5] * 3, [0] * 3), [1 + 10 - 10, 2 + 15 - 20, 4 + 20 - 30])


def test_gae_with_lambda_1_is_the_return_minus_the_value():
    assert_allclose(compute_advantages([0.5, 0.5, 0], [1] * 3), [1 + 1 + 1 - 10, 2 + 2 - 20, 4 - 30])


def test_gae_bootstraps_from_the_state_after_the_last_step():
    assert_allclose(compute_advantages([0.5] * 3, [1] * 3), [3 + 5 - 10, 4 + 10 - 20, 4 + 20 - 30])


def test_gae_is_the_discounted_sum_of_td_errors_within_an_episode():
    assert_allclose(compute_advantages([0.5] * 3, [0.5] * 3), [1 - 3 / 4 - 6 / 16, -3 - 6 / 4, -6])
    assert_allclose(compute_advantages([0.5] * 3, [0.5, 0, 0.5]), [1 - 3 / 4, -3, -6])


def test_advantages_are_normalized_without_padding_and_a_single_one_is_unchanged():
    advantages = jnp.float32([1, 2, 3, 99])
    assert_allclose(policy_gradient.normalized_advantages(advantages, jnp.float32([1, 1, 1, 0]))[:3], [-1, 0, 1])
    assert policy_gradient.normalized_advantages(advantages, jnp.float32([0, 1, 0, 0]))[1] == 2


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected", "has_gradient"),
    [(1.1, 2, -2.2, True), (1.5, 2, -2.4, False), (0.5, 2, -1, True), (1.5, -2, 3, True), (0.5, -2, 1.6, False)],
)
def test_the_clipped_loss_is_flat_only_beyond_an_improvement(ratio, advantage, expected, has_gradient):
    loss, gradient = jax.value_and_grad(policy_gradient.clipped_surrogate_loss)(np.log(ratio), float(advantage), 0.2)
    assert_allclose([loss, gradient], [expected, expected * has_gradient], rtol=1e-6)


def test_the_mean_approximate_kl_is_the_kl_divergence():
    old, new = np.float32([0.2, 0.8]), np.float32([0.5, 0.5])
    assert_allclose(old @ policy_gradient.approximate_kl(np.log(new / old)), stats.entropy(old, new), rtol=1e-5)


def test_explained_variance_ignores_an_offset_and_padding():
    targets, weights = jnp.float32([0, 2, 99]), jnp.float32([1, 1, 0])
    assert policy_gradient.explained_variance(jnp.float32([5, 6, 0]), targets, weights) == 0.75
    assert policy_gradient.explained_variance(targets, jnp.ones(3), weights) == 0


def test_categorical_formulas_match_scipy():
    logits, other = np.float32([0.3, -1, 2]), np.float32([1, 0, 0.5])
    p, q = special.softmax(logits), special.softmax(other)
    actual = distributions.categorical_log_prob(logits, 1), distributions.categorical_entropy(logits)
    expected = np.log(p[1]), stats.entropy(p), stats.entropy(p, q)
    assert_allclose([*actual, distributions.categorical_kl(logits, other)], expected, rtol=1e-5)


def test_gaussian_formulas_match_scipy():
    mean, log_std, action = np.float32([[0.5, -1], [-0.3, 0.2], [0, 2]])
    normal = stats.norm(mean, np.exp(log_std))
    assert_allclose(distributions.gaussian_log_prob(mean, log_std, action), normal.logpdf(action).sum(), rtol=1e-5)
    assert_allclose(distributions.gaussian_entropy(log_std), normal.entropy().sum(), rtol=1e-5)
    cross_entropy = -stats.norm(0.5, np.exp(-0.3)).expect(stats.norm(0, np.exp(0.2)).logpdf)
    divergence = distributions.gaussian_kl(mean[:1], log_std[:1], action[:1], log_std[1:])
    assert_allclose(divergence, cross_entropy - normal.entropy()[0], rtol=1e-5)


def test_the_natural_gradient_step_reaches_the_quadratic_kl_limit():
    fisher, gradient = jnp.float32([[4, 1], [1, 3]]), jnp.float32([1, 2])
    direction = trust_region.conjugate_gradient(lambda vector: fisher @ vector, gradient, 10)
    assert_allclose(direction, [1 / 11, 7 / 11], rtol=1e-5)
    step = trust_region.trust_region_step(direction, fisher @ direction, 0.01)
    assert_allclose(step @ fisher @ step / 2, 0.01, rtol=1e-5)
    assert not trust_region.trust_region_step(jnp.zeros(2), jnp.zeros(2), 0.01).any()
