"""Special functions and their first four derivatives, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import infogeo_jax as ig
from infogeo_jax.numerics.special import elementary
from tests.exact import assert_close, to_mpf

pytestmark = pytest.mark.optimized
POSITIVE_POINTS = np.concatenate(
    [np.geomspace(1e-12, 1e15, 28), [0.9999, 1.0005, 1.46, 2.0001, 7.99, 8]]
)
LOGITS = np.array([-600, -40, -3, -1e-3, 0.7, 20, 40, 600])
MATRIX_DIRECTION = np.array([[2.0, 0.5], [0.5, 1.0]])

DERIVATIVE_CASES = {
    "lgamma": (ig.special.lgamma, mp.loggamma, POSITIVE_POINTS),
    "log_beta": (
        lambda x: ig.special.log_beta(x, 3.5),
        lambda x: mp.loggamma(x) + mp.loggamma(3.5) - mp.loggamma(x + 3.5),
        POSITIVE_POINTS,
    ),
    "softplus": (ig.special.softplus, lambda x: mp.log1p(mp.exp(x)), LOGITS),
    "logsumexp": (
        lambda x: ig.special.logsumexp(jnp.stack([x, 0.0, -jnp.inf, -1.0])),
        lambda x: mp.log(mp.exp(x) + 1 + mp.exp(-1)),
        LOGITS,
    ),
    "logdet": (
        lambda x: ig.special.logdet(np.eye(2) + x * MATRIX_DIRECTION),
        lambda x: mp.log((1 + 2 * x) * (1 + x) - x * x / 4),
        POSITIVE_POINTS[8:],
    ),
    "log1mexp": (
        ig.special.log1mexp,
        lambda x: mp.log1p(-mp.exp(x)),
        -np.geomspace(1e-12, 100, 15),
    ),
    "log_exprel": (ig.special.log_exprel, lambda x: mp.log(mp.expm1(x) / x), LOGITS),
    "geometric_mean": (
        lambda x: ig.special.geometric_mean(x, 3.0),
        lambda x: mp.sqrt(3 * x),
        POSITIVE_POINTS,
    ),
}


@pytest.mark.parametrize("name", DERIVATIVE_CASES)
def test_derivatives_up_to_fourth_order(name, x64):
    function, reference, points = DERIVATIVE_CASES[name]
    for order in range(5):
        with mp.workdps(400 if points is LOGITS else 150):
            expected = [mp.diff(reference, x, order) for x in to_mpf(points)]
        np.testing.assert_allclose(jax.vmap(function)(points), np.array(expected, float), rtol=1e-9)
        function = jax.grad(function) if order % 2 else jax.jacfwd(function)


def test_nan_outside_the_domain():
    invalid_inputs = np.array([-2.5, -1.0, 0.0, np.nan])
    assert np.isnan(ig.special.lgamma(invalid_inputs)).all()
    assert np.isnan(ig.special.log_beta(invalid_inputs, 3.0)).all()
    assert np.isnan(ig.special.square_over(1.0, invalid_inputs)).all()
    assert np.isnan(ig.special.logdet(np.stack([-np.eye(2), [[1, 2], [2, 1]]]))).all()
    assert np.isnan(ig.special.logdet(-np.eye(6)))


def test_log_exprel_at_infinity():
    np.testing.assert_array_equal(ig.special.log_exprel([-np.inf, np.inf]), [-np.inf, np.inf])


@pytest.mark.parametrize("n", [0, -1, 1.5, [2]])
def test_log_multivariate_gamma_rejects_an_invalid_dimension(n):
    with pytest.raises(ValueError, match="`n` must be an integer of at least 1"):
        ig.special.log_multivariate_gamma(3.0, n)


def test_logsumexp_axes_and_limits():
    x = np.arange(24.0).reshape(2, 3, 4)
    expected = np.log(np.exp(x).sum((0, 2), keepdims=True))
    assert_close(ig.special.logsumexp(x, (0, -1), keepdims=True), expected)
    nonfinite_rows = [[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]]
    np.testing.assert_equal(
        np.asarray(ig.special.logsumexp(nonfinite_rows, 1)), [-np.inf, np.inf, np.nan]
    )


@pytest.mark.parametrize(
    "psi",
    [
        lambda t: jax.nn.softplus(t[0]),
        lambda t: jnp.logaddexp(t[0], 0.0),
        lambda t: jnp.log(1 + jnp.exp(t[0])),
        lambda t: jnp.log1p(jnp.exp(t[0])),
        lambda t: jax.nn.logsumexp(jnp.append(t, 0.0)),
        lambda t: jax.scipy.special.logsumexp(jnp.append(t, 0.0)),
        lambda t: jnp.log(jnp.sum(jnp.exp(jnp.append(t, 0.0)))),
        lambda t: -jax.nn.log_sigmoid(-t[0]),
    ],
)
def test_jax_operations_in_psi_have_accurate_second_derivatives(psi):
    theta = np.array([[-60.0], [0.0], [60.0]])
    fisher = ig.fisher_information(ig.Family(psi, [0.0]), theta)
    assert_close(fisher[:, 0], 0.25 / np.cosh(theta / 2) ** 2)


@pytest.mark.parametrize(
    ("function", "reference"), [(elementary.log, np.log), (elementary.log1p, np.log1p)]
)
def test_logarithms_in_float32(function, reference):
    x = np.float32([*np.geomspace(1e-37, 1e38, 1000), *np.linspace(0.5, 2, 1000), 0, np.inf])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(jax.jit(function)(x), reference(np.float64(x)), rtol=4e-7)
