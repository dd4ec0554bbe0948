"""The log density at an end of the support is its limit from inside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig

families = ig.families
SHAPES = np.array([0.5, 1 - 1e-9, 1, 1 + 1e-9, 3])
USER_BETA = ig.Family(
    lambda theta: ig.special.log_beta(theta[0] + 1, theta[1] + 1),
    [0.0, 0.0],
    sufficient_statistics=lambda x: jnp.log(jnp.stack([x / 5, 1 - x / 5])),
    log_base_measure=lambda x: jnp.where((x > 0) & (x < 5), -np.log(5), -np.inf),
    check_reference=False,
)


def stack_columns(*columns):
    return np.stack(np.broadcast_arrays(*columns), -1)


def create_case(family, theta, distribution, ends=(0.0,), is_thorough=True):
    marks = [pytest.mark.thorough] if is_thorough else []
    return pytest.param(family, theta, distribution, ends, id=family.name, marks=marks)


@pytest.mark.parametrize(
    ("family", "theta", "distribution", "ends"),
    [
        create_case(
            families.beta(),
            stack_columns([*SHAPES, 8, 1e6, 0.2], [8, 8, 8, 8, 0.5, 1, 1, 1]),
            stats.beta([*SHAPES, 8, 1e6, 0.2], [8, 8, 8, 8, 0.5, 1, 1, 1]),
            ends=(0.0, 1.0, 1 + 2e-16, -1e-300),
            is_thorough=False,
        ),
        create_case(
            families.gamma(),
            stack_columns(SHAPES, -1e-5),
            stats.gamma(SHAPES, scale=1e5),
            is_thorough=False,
        ),
        create_case(families.chi(), SHAPES[:, None] / 2, stats.chi(SHAPES)),
        create_case(families.chi_square(), SHAPES[:, None], stats.chi2(2 * SHAPES)),
        create_case(families.weibull(0.1), [[-1.0]], stats.weibull_min([0.1])),
        create_case(families.weibull(1), [[-2.0]], stats.weibull_min([1], scale=0.5)),
        create_case(families.weibull(2), [[-1.0]], stats.weibull_min([2])),
        create_case(families.inverse_gamma(), [[0.5, -1e-60]], stats.invgamma([0.5], scale=1e-60)),
        create_case(families.log_normal(), [[0, -0.5], [0, -5e-7]], stats.lognorm([1, 1e3])),
        create_case(families.inverse_gaussian(), [[-0.5, -0.5]], stats.invgauss([1.0])),
        create_case(
            families.continuous_bernoulli(), [[0.0]], stats.uniform([0]), ends=(0.0, 1 + 2e-16)
        ),
        create_case(
            USER_BETA,
            [[0, 2], [2, 0], [-0.5, 0]],
            stats.beta([1, 3, 0.5], [3, 1, 1], scale=5),
            ends=(0.0, 5.0),
        ),
    ],
)
def test_log_prob_at_the_ends_matches_scipy(family, theta, distribution, ends, x64):
    x = np.array([*ends, -1, 0.25])[:, None]
    with np.errstate(all="ignore"):
        expected = distribution.logpdf(x)
    np.testing.assert_allclose(ig.log_prob(family, theta, x), expected, rtol=1e-8, atol=1e-12)


def test_log_prob_at_an_end_in_float32():
    np.testing.assert_allclose(ig.log_prob(families.beta(), [1.0, 8.0], 0.0), np.log(8), rtol=1e-5)


@pytest.mark.thorough
def test_zero_components_of_vector_observations(x64):
    alpha = np.array([[1, 2, 3], [2, 2, 3], [0.5, 2, 3], [1, 1, 3]])
    x = np.array([[0, 0.3, 0.7]] * 3 + [[0, 0, 1]])
    expected = [stats.dirichlet(alpha[0]).logpdf(x[0]), -np.inf, np.inf, np.log(12)]
    np.testing.assert_allclose(ig.log_prob(families.dirichlet(3), alpha, x), expected, rtol=1e-10)

    family = ig.product(families.beta(), families.poisson(), families.gamma())
    actual = ig.log_prob(family, [3, 1, 0, 1, -2], [[1, 0, 0], [1, 3, 0], [1, 0.5, 0]])
    np.testing.assert_allclose(actual, np.log(6) + stats.poisson(1).logpmf([0, 3, 0.5]), rtol=1e-10)


def test_gradients_at_an_end(x64):
    """At a = 1, log p(x) = log b + (b − 1) log(1 − x). An infinite value has a gradient of 0."""
    theta, x = np.array([[1.0, 8.0], [2.0, 8.0], [2.0, 8.0]]), np.array([0.0, 0.0, 0.5])
    compute_gradients = jax.grad(lambda *args: ig.log_prob(families.beta(), *args).sum(), (0, 1))
    theta_gradient, x_gradient = compute_gradients(theta, x)
    interior_gradient = np.log(0.5) - special.digamma(theta[2]) + special.digamma(10)
    np.testing.assert_allclose(theta_gradient[:, 1], [1 / 8, 0, interior_gradient[1]], rtol=1e-10)
    np.testing.assert_allclose(x_gradient, [-7, 0, -12], rtol=1e-7)
    assert np.isfinite(theta_gradient).all()
