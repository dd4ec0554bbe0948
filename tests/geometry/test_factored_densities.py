"""Entropies, densities and sums of divergences of points that are given by a factor."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from scipy import stats

import infogeo_jax as ig
from tests.exact import assert_close, to_mpf

MVN = ig.families.multivariate_normal(2)
LOC = np.array([0.5, 1.75])


def test_entropy_and_sums_of_divergences():
    loc, tril = np.float32([3e4, 1.7]), np.float32([[1, 0], [0.9, 2e-9]])
    p, q = ig.Params(loc=loc, scale_tril=tril), ig.Params(loc=loc, scale_tril=2 * tril)
    entropy = np.log(2 * np.pi * np.e * 2e-9)
    value, gradient = jax.value_and_grad(ig.entropy, 1)(MVN, p)
    assert_close(value, entropy)
    assert_close(gradient["scale_tril"], np.diag([1, 5e8]))
    assert_close(ig.jeffreys_divergence(MVN, p, q), 2.25)
    assert_close(ig.cross_entropy(MVN, p, q), entropy + np.log(4) - 0.75)


def test_log_prob(x64):
    tril = np.array([[2, 0], [0.75, 2.0**-40]])
    x = np.array([LOC + tril @ [1, 2.0**-8], [np.inf, 0], [np.nan, 0]])
    whitened = [float(z) for z in mp.lu_solve(mp.matrix(tril), to_mpf(x[0]) - to_mpf(LOC))]
    expected = -np.dot(whitened, whitened) / 2 - np.log(2 * np.pi * 2.0**-39)
    point = ig.Params(loc=LOC, scale_tril=tril)
    values, pull_back = jax.vjp(functools.partial(ig.log_prob, MVN), point, x)
    np.testing.assert_allclose(values, [expected, -np.inf, np.nan], 1e-8)
    point_gradient, x_gradient = pull_back(jnp.array([1.0, 0, 0]))
    assert_close(point_gradient["loc"], np.linalg.solve(tril.T, whitened))
    np.testing.assert_array_equal(x_gradient, [-point_gradient["loc"], [0, 0], [0, 0]])


def test_log_prob_with_other_statistics():
    family = MVN.replace(
        sufficient_statistics=lambda x: MVN.sufficient_statistics(-x), recenter=None
    )
    actual = ig.log_prob(family, ig.Params(loc=LOC, scale_tril=np.eye(2)), -LOC)
    assert_close(actual, -np.log(2 * np.pi))


def test_diagonal_normal():
    family = ig.independent(ig.families.normal(), 5)
    loc, scale = np.float32([0, 1, 2, 3, 1e6]), np.float32([1, 2, 3, 4, 0.3])
    point, reference = ig.Params(loc=loc, scale=scale), stats.norm(-1, np.float64(scale))
    assert_close(ig.log_prob(family, point, loc + 1), reference.logpdf(0).sum())
    assert_close(ig.entropy(family, point), reference.entropy().sum())


def test_invalid_scales():
    points = ig.Params(loc=[0, 0, 0, np.inf], scale=[-1, 0, np.inf, 1])
    assert np.isnan(ig.entropy(ig.families.normal(), points)).all()
