"""Bessel functions and series, with their first four derivatives, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from tests import exact
from tests.exact import assert_close

pytestmark = [pytest.mark.optimized, pytest.mark.thorough]


def assert_derivatives(function, reference, parameters, points, order_count=5):
    """Checks the derivatives of ``function(parameter, x)`` in x to a relative error of 1e-8."""
    parameters, points = np.broadcast_arrays(
        np.asarray(parameters, float), np.asarray(points, float)
    )
    with mp.workdps(60):
        pairs = zip(exact.to_mpf(parameters.ravel()), exact.to_mpf(points.ravel()), strict=True)
        expected = [
            list(mp.diffs(lambda x, a=a: reference(a, x), x, order_count - 1, relative=x != 0))
            for a, x in pairs
        ]
    for expected_derivative in np.array(expected, float).T:
        actual = jax.jit(jax.vmap(function))(parameters.ravel(), points.ravel())
        np.testing.assert_allclose(actual, expected_derivative, rtol=1e-8, atol=1e-40)
        function = jax.jacfwd(function, 1)


def compute_exact_log_i(order, x):
    return mp.log(mp.besseli(order, x, maxterms=10**6))


def compute_exact_log_k(order, x):
    return mp.log(mp.besselk(order, x))


@pytest.mark.parametrize("order", [-0.3, 0, 20, 499])
def test_log_bessel_i_derivatives_in_x(order, x64):
    points = [1e-9, 0.3, 14.9, 15.1, 24.9, 25.1, 900, 1e5]
    assert_derivatives(
        lambda _, x: ig.special.log_bessel_i(order, x), compute_exact_log_i, order, points
    )
    assert_derivatives(
        ig.special.log_bessel_i,
        compute_exact_log_i,
        order,
        points + [0] * (order == 0),
        order_count=2,
    )


def test_log_bessel_k_derivatives_in_x(x64):
    orders = [[-2.3], [0.01], [1.25], [4.1], [49.9]]
    assert_derivatives(
        ig.special.log_bessel_k, compute_exact_log_k, orders, [1e-20, 1e-6, 0.3, 25, 1e5]
    )


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (ig.special.log_bessel_i, compute_exact_log_i),
        (ig.special.log_bessel_k, compute_exact_log_k),
    ],
)
def test_bessel_derivatives_in_order(function, reference, x64):
    points, orders = [[1e-6], [2.0], [300.0]], [0.4, 7.3, 60.1]
    assert_derivatives(lambda x, v: function(v, x), lambda x, v: reference(v, x), points, orders, 3)


@pytest.mark.parametrize("n", [2, 3, 40, 1000])
def test_log_sphere_integral_radial_derivatives(n, x64):
    def evaluate_on_axis(_, x):
        return ig.special.log_sphere_integral(x * np.eye(n)[1])

    points = [0, 1e-3, 1, 16, 17, 24.9, 25.1, 400, 1e5]
    assert_derivatives(
        evaluate_on_axis, lambda _, x: exact.compute_log_sphere_integral(n, x * x), 0, points, 3
    )


def test_limits_and_domains():
    np.testing.assert_equal(
        np.asarray(ig.special.log_bessel_i([0, 1, -2], 0)), [0, -np.inf, np.nan]
    )
    np.testing.assert_equal(np.asarray(ig.special.log_bessel_k(1, [0, -1])), [np.inf, np.nan])
    assert np.isnan(ig.special.log_bessel_i(1, -1.0))
    assert np.isnan(ig.special.log_factorial_series([0.0, 1.0, -1.0], [0.0, 0.0, -0.1])).all()
    assert_close(
        ig.special.log_multivariate_gamma(jnp.array([2.5, 9]), 4), special.multigammaln([2.5, 9], 4)
    )


def test_log_factorial_series_values_and_derivatives(x64):
    log_rates = np.log([1e-9, 0.5, 1.5, 4, 30, 1e6, 0.9, 1e90])
    exponents = [1, 0.01, 1.2, 0.3, 0.7, 5.8, 0, 60]
    assert_derivatives(
        lambda b, a: ig.special.log_factorial_series(a, b),
        lambda b, a: exact.compute_log_factorial_series(a, b),
        exponents,
        log_rates,
    )
    # Poisson and geometric series, which have too many terms for a direct sum.
    large_log_rates = np.array([10.0, 20, 30])
    np.testing.assert_allclose(
        ig.special.log_factorial_series(large_log_rates, 1), np.exp(large_log_rates), rtol=1e-13
    )
    np.testing.assert_allclose(
        ig.special.log_factorial_series(-1e-5, 0), -np.log(-np.expm1(-1e-5)), 1e-10
    )
