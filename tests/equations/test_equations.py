"""The update equations, against manual calculations and reference implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, stats

from bellmax import schedules
from bellmax.equations import continuous, munchausen, quantile, td
from bellmax.equations.categorical import categorical_loss, project
from bellmax.equations.priorities import importance_weights, priority

ATOMS = jnp.array([-2.0, -1.0, 0.0, 1.0, 2.0])
project = jax.jit(project)


@pytest.mark.parametrize(
    ("length", "terminal", "expected"),
    [(3, False, (3.0, 0.125)), (2, False, (2.0, 0.25)), (2, True, (2.0, 0.0)), (1, False, (1.0, 0.5))],
)
def test_n_step_return_discounts_inside_the_window(length, terminal, expected):
    assert td.n_step_return(jnp.array([1.0, 2.0, 4.0]), length, terminal, 0.5) == expected


def test_td_error_has_no_gradient_through_the_target():
    assert td.td_error(1.0, 2.0, 0.5, 4.0) == 3.0
    assert jax.grad(td.td_error, (0, 3))(1.0, 2.0, 0.5, 4.0) == (-1.0, 0.0)


def test_double_q_selects_with_one_network_and_evaluates_with_the_other():
    target = jnp.array([[1.0], [5.0], [3.0]])
    assert td.greedy_value(target, target[:, 0]) == 5.0
    assert td.greedy_value(target, jnp.array([0.0, 1.0, 2.0])) == 3.0


def test_dueling_centers_the_advantages_of_each_atom():
    assert_allclose(td.dueling(jnp.array([10.0, 20.0]), jnp.array([[1.0, 0.0], [3.0, 8.0]])), [[9, 16], [11, 24]])


def test_losses_and_polyak_average_match_manual_calculation():
    assert [td.huber_loss(error) for error in (0.5, -3.0)] == [0.125, 2.5]
    assert td.squared_loss(-3.0) == 4.5
    assert [td.polyak(4.0, 8.0, tau) for tau in (0.25, 1.0)] == [5.0, 8.0]


def test_batched_input_is_rejected_instead_of_broadcast():
    with pytest.raises(ValueError, match="one sample"):
        td.td_error(jnp.zeros((3, 1)), jnp.zeros(3), 0.9, jnp.zeros(3))


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (0.25, [0, 0, 0.75, 0.25, 0]),
        (1.0, [0, 0, 0, 1, 0]),
        (2.0, [0, 0, 0, 0, 1]),
        (-2.0, [1, 0, 0, 0, 0]),
        (99.0, [0, 0, 0, 0, 1]),
        (-99.0, [1, 0, 0, 0, 0]),
    ],
)
def test_projection_preserves_mass_on_atoms_and_clips_to_the_support(location, expected):
    assert_allclose(project(jnp.full(5, location), jnp.full(5, 0.2), ATOMS), expected, atol=1e-6)


@settings(deadline=None, derandomize=True)
@given(st.floats(-4, 4), st.sampled_from([0.0, 0.5, 0.99, 1.0]), st.lists(st.floats(0.01, 1), min_size=5, max_size=5))
def test_projection_matches_the_papers_formula(reward, discount, masses):
    atoms, probs = np.array(ATOMS), np.array(masses) / sum(masses)
    shifted = np.clip(reward + discount * atoms, -2, 2)
    expected = [sum(max(0, 1 - abs(x - atom)) * p for x, p in zip(shifted, probs, strict=True)) for atom in atoms]
    assert_allclose(project(reward + discount * atoms, probs, atoms), expected, atol=1e-5)


def test_categorical_loss_is_the_divergence_from_the_projected_target():
    uniform = jnp.zeros(5)
    assert_allclose(categorical_loss(uniform, 0.5, 0.0, uniform, ATOMS), np.log(0.5 / 0.2), rtol=1e-5)
    gradient = jax.jit(jax.grad(categorical_loss))(uniform, 0.5, 0.0, uniform, ATOMS)
    assert_allclose(gradient, [0.2, 0.2, -0.3, -0.3, 0.2], atol=1e-6)


def test_priorities_and_importance_weights_match_their_formulas():
    assert_allclose(priority(jnp.array([-4.0, 9.0, 0.0]), 0.5), [2, 3, 1e-3], rtol=1e-5)
    probabilities = np.array([0.1, 0.4, 0.5])
    expected = (3 * probabilities) ** -0.5
    assert_allclose(importance_weights(jnp.array(7 * probabilities), 0.5), expected / expected.max(), rtol=1e-5)


def test_schedules_interpolate_linearly():
    points = np.float32([0, 0.25, 0.5, 1])
    assert_allclose([schedules.interpolate_linear(1.0, 0.2, 0.5, p) for p in points], [1, 0.6, 0.2, 0.2], rtol=1e-6)
    assert [schedules.interpolate_linear(1.0, 0.25, 0.0, p) for p in points] == [0.25] * 4
    assert [schedules.interpolate_knots((0.0, 4.0, 2.0), p) for p in points] == [0, 2, 4, 2]
    assert [schedules.interpolate_knots((3.0,), p) for p in points] == [3] * 4


def test_quantile_loss_and_gradient_match_manual_calculation():
    # The targets are 1 + 0.5 * (-1, 4) = (0.5, 3), so the errors are (0.5, 3) for z = 0 and (-0.5, 2) for z = 1.
    args = np.float32([0.25, 0.75]), 1.0, 0.5, np.float32([-1, 4])
    loss, grad = jax.value_and_grad(quantile.quantile_loss)(np.float32([0, 1]), *args)
    assert_allclose(loss, (0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 0.125 + 0.75 * 1.5) / 2)
    assert_allclose(grad, [-(0.25 * 0.5 + 0.25) / 2, (0.25 * 0.5 - 0.75) / 2])
    assert_allclose(quantile.cosine_features(np.float32([0.5]))[0, :4], [1, 0, -1, 0], atol=1e-6)


def test_munchausen_terms_match_manual_calculation():
    q = np.float32([0, 0.5 * np.log(3), -10])  # at temperature 0.5, the policy is (1/4, 3/4, 0)
    assert_allclose(munchausen.log_policy_bonus(q, 0.5, -1.0, 0.9), 0.45 * np.log([0.25, 0.75, np.e**-2]), rtol=1e-5)
    policy, entropy = munchausen.soft_policy(q, 0.5)
    assert_allclose(policy @ q + entropy, 0.5 * np.log(4), rtol=1e-5)


def test_squashed_gaussian_density_matches_change_of_variables_and_is_finite():
    def compute_log_density(unsquashed, mean=0.3, std=0.7):
        normal = (unsquashed - mean) / std
        return continuous.squashed_gaussian(*np.float32([[mean], [np.log(std)], [normal]]))[1]

    assert compute_log_density(1.0) == pytest.approx(
        stats.norm(0.3, 0.7).logpdf(1) - np.log(1 - np.tanh(1) ** 2), rel=1e-5
    )
    total, _ = integrate.fixed_quad(np.vectorize(lambda a: np.exp(compute_log_density(np.arctanh(a)))), -1, 1, n=30)
    assert total == pytest.approx(1, abs=1e-2)
    assert np.isfinite(compute_log_density(80.0))


def test_continuous_targets_match_manual_calculation():
    assert_allclose(
        continuous.smoothed_action(np.array([0.0, 0.9, 0.2]), np.array([9.0, 1.0, -1.0]), 0.2, 0.5),
        [0.5, 1, 0],
        atol=1e-6,
    )
    assert continuous.soft_value(np.array([3.0, 2.0]), -4.0, 0.25) == 3
    assert jax.grad(continuous.temperature_loss)(0.0, 3.0, -1.0) == -2  # entropy below target increases alpha
