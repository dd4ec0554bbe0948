"""Rényi and related divergences, compared with mpmath and with explicit sums over classes."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import optimize, special, stats

import infogeo_jax as ig
from tests.exact import assert_accurate, assert_close, build_derivative, compute_bregman_divergence
from tests.registry import REGISTRY, parametrize_families

families = ig.families
parametrize_selected_families = parametrize_families(
    ["gamma", "normal", "categorical", "bernoulli"], quick_names=["gamma"]
)


def compute_log_chernoff_coefficient(psi, p, q, order):
    interpolated = order * p + (1 - order) * q
    return psi(interpolated) - order * psi(p) - (1 - order) * psi(q)


def make_renyi_reference(psi):
    def compute_divergence(p, q, order):
        order = order[0] + mp.mpf(10) ** -60
        return compute_log_chernoff_coefficient(psi, p, q, order) / (order - 1)

    return compute_divergence


@parametrize_selected_families
def test_renyi_matches_mpmath(entry, dtype):
    p, q = entry.sample_pairs(1, 24, 4, dtype)
    orders = np.resize(np.array([1e-9, 0.3, 0.5, 0.999, 1 - 1e-7, 1, 1 + 1e-7, 1.004], dtype), 24)
    orders = np.where(np.arange(24) % 3, orders, np.minimum(orders, 1))
    values = ig.renyi_divergence(entry.family, p, q, orders)
    assert (values >= 0).all()
    assert_accurate(values, make_renyi_reference(entry.psi), p, q, orders[:, None])
    assert (ig.renyi_divergence(entry.family, p, p, orders) == 0).all()


@pytest.mark.thorough
def test_renyi_derivatives_are_accurate_near_orders_zero_and_one(x64):
    entry = REGISTRY["gamma"]
    orders = np.array([0, 1e-12, 1e-5, 0.4, 1 - 1e-3, 1 - 1e-6, 1 - 1e-12, 1, 1 + 1e-9, 1.2])
    p, q = (np.tile(x, (orders.size, 1)) for x in ([3.0, -2.0], [4.5, -1.0]))
    actual = jax.vmap(jax.grad(lambda *args: ig.renyi_divergence(entry.family, *args), (0, 1, 2)))(
        p, q, orders
    )
    with mp.workdps(250):
        reference_gradient = build_derivative(
            lambda x: make_renyi_reference(entry.psi)(x[:2], x[2:4], x[4:])
        )
        assert_accurate(jnp.column_stack(actual), reference_gradient, np.c_[p, q, orders])


@parametrize_families(["gamma", "normal", "categorical", "bernoulli"], quick_names=["bernoulli"])
def test_renyi_gradients_match_mpmath(entry, x64):
    p, q = entry.sample_pairs(1, 21, 4, "float64")
    orders = np.resize([1e-20, 1e-6, 0.3, 0.5, 0.999, 1 - 1e-12, 1], 21)
    compute_eta = build_derivative(entry.psi)

    def compute_gradient(p, q, order, index):
        order = order[0] - mp.mpf(10) ** -40
        difference = compute_eta((p, q)[index]) - compute_eta(order * p + (1 - order) * q)
        return difference * (order / (1 - order), 1)[index]

    gradients = jax.jit(
        jax.grad(lambda p, q: ig.renyi_divergence(entry.family, p, q, orders).sum(), (0, 1))
    )(p, q)
    for index, actual in enumerate(gradients):
        assert_accurate(actual, lambda *x, i=index: compute_gradient(*x, i), p, q, orders[:, None])


@pytest.mark.thorough
def test_renyi_second_derivatives_near_orders_zero_and_one(x64):
    entry = REGISTRY["poisson"]
    points = np.array([[1.0, 2.0, order] for order in [1e-14, 0.4, 1 - 1e-14, 1, 1.5]])

    def compute_divergence(x, order):
        return ig.renyi_divergence(entry.family, x[:1], x[1:], order)

    # The order is a constant of the inner derivative, and a variable of the outer one.
    differentiate_twice = jax.jacfwd(lambda x: jax.grad(compute_divergence)(x[:2], x[2]))
    compute_gradient = build_derivative(lambda x: make_renyi_reference(entry.psi)(*x[:, None]))
    with mp.workdps(250):
        assert_accurate(
            jax.jit(jax.vmap(differentiate_twice))(points),
            lambda x: build_derivative(compute_gradient)(x)[:2],
            points,
        )


@pytest.mark.thorough
def test_derived_divergences_match_references(x64):
    entry = REGISTRY["normal"]
    family, psi, (p, q) = entry.family, entry.psi, entry.sample_pairs(2, 12, 3, "float64")

    def compute_log_coefficient(p, q, order=0.5):
        return compute_log_chernoff_coefficient(psi, p, q, mp.mpf(order))

    def compute_alpha_divergence(p, q):
        return -mp.expm1(compute_log_coefficient(p, q, 0.25)) * 16 / 3

    assert_accurate(
        ig.bhattacharyya_distance(family, p, q), lambda *x: -compute_log_coefficient(*x), p, q
    )
    assert_accurate(
        ig.hellinger_distance(family, p, q),
        lambda *x: mp.sqrt(-mp.expm1(compute_log_coefficient(*x))),
        p,
        q,
    )
    assert_accurate(ig.alpha_divergence(family, p, q, 0.5), compute_alpha_divergence, p, q)
    assert_accurate(
        ig.alpha_divergence(family, p, q, 1.0),
        lambda p, q: compute_bregman_divergence(psi, q, p),
        p,
        q,
    )
    assert_accurate(
        ig.jeffreys_divergence(family, p, q),
        lambda p, q: compute_bregman_divergence(psi, p, q) + compute_bregman_divergence(psi, q, p),
        p,
        q,
    )
    assert (jax.grad(lambda q: ig.hellinger_distance(family, p[0], q))(p[0]) == 0).all()
    expected = stats.norm(1, 2).expect(lambda x: -stats.norm.logpdf(x))
    assert_close(ig.cross_entropy(family, [0.25, -0.125], [0, -0.5]), expected)


def test_divergences_with_infinite_values_and_masks():
    high_variance_theta, low_variance_theta = [0, -0.125], [0, -0.5]
    values = ig.renyi_divergence(
        families.normal(), high_variance_theta, low_variance_theta, [2, -1]
    )
    np.testing.assert_equal(np.asarray(values), [np.inf, np.nan])
    logits = np.array([[0, 1, 2.0], [0, 1, -np.inf], [-np.inf, 2, 0], [-np.inf, -np.inf, 0]])
    probs, orders = special.softmax(logits, 1), np.array([0, 0.3, 0.999, 2])[:, None, None]
    p, q = probs[None, :, None], probs[None, None]
    with np.errstate(all="ignore"):
        terms = np.where(p > 0, p ** orders[..., None] * q ** (1 - orders[..., None]), 0)
        expected = np.log(terms.sum(-1)) / (orders - 1)
    actual = ig.renyi_divergence(families.categorical(3), logits[:, None], logits, orders)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-12)
    assert ig.hellinger_distance(families.bernoulli(), [np.inf], [-np.inf]) == 1


@parametrize_families(["gamma", "normal", "categorical"], quick_names=[])
def test_chernoff_matches_mpmath(entry, x64):
    p, q = entry.sample_pairs(3, 12, 4, "float64")

    def find_optimal_weight(p, q):
        def compute_slope(s):
            return build_derivative(
                lambda s: compute_log_chernoff_coefficient(entry.psi, q, p, s[0])
            )(np.array([s]))[0]

        low, high = mp.mpf(0), mp.mpf(1)
        for _ in range(60):
            midpoint = (low + high) / 2
            low, high = (midpoint, high) if compute_slope(midpoint) < 0 else (low, midpoint)
        return low

    assert_accurate(
        ig.chernoff_point(entry.family, p, q),
        lambda p, q: p + find_optimal_weight(p, q) * (q - p),
        p,
        q,
    )
    information = ig.chernoff_information(entry.family, p, q)
    assert_accurate(
        information,
        lambda p, q: -compute_log_chernoff_coefficient(entry.psi, q, p, find_optimal_weight(p, q)),
        p,
        q,
    )


@pytest.mark.thorough
def test_chernoff_with_masks_and_chernoff_point_gradient(x64):
    categorical = families.categorical(3)
    p = np.array([[0, 0, -np.inf], [0, 0, -1e9], [3, 0, -np.inf], [0, -np.inf, -np.inf], [1, 2, 3]])
    q = np.array([[0, 0, 0], [0, 0, 0], [0, 3, 0], [-np.inf, 0, 0], [1, 2, 3]])
    a, b = special.softmax([p[2], q[2]], 1)[:, :2]
    optimum = optimize.minimize_scalar(lambda s: np.log(a**s @ b ** (1 - s)), (0.1, 0.9), tol=1e-12)
    expected = [np.log(1.5), np.log(1.5), -optimum.fun, np.inf, 0]
    np.testing.assert_allclose(ig.chernoff_information(categorical, p, q), expected, rtol=1e-7)
    assert ig.chernoff_point(categorical, p, q)[2, 2] == -np.inf

    def compute_scalar_output(q):
        return ig.chernoff_point(families.gamma(), [2.0, -1.0], q) @ q

    x, v = np.array([7.0, -0.5]), np.array([1.0, 0.2])
    assert_close(
        jax.grad(compute_scalar_output)(x) @ v,
        (compute_scalar_output(x + 1e-5 * v) - compute_scalar_output(x - 1e-5 * v)) / 2e-5,
        1e-7,
    )
