"""The Jensen–Shannon divergence, compared with mpmath and with explicit mixtures."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from tests.exact import (
    TOLERANCE,
    assert_accurate,
    assert_close,
    build_derivative,
    compute_bregman_divergence,
    to_mpf,
)
from tests.registry import REGISTRY, parametrize_families

families = ig.families
WEIGHTS = [0.5, 0.3, 1e-12, 0.999, 0.5, 1e-30, 0.9]


def solve_gamma_theta(eta):
    gap = mp.log(eta[1]) - eta[0]
    log_shape = mp.findroot(
        lambda x: mp.log((x - mp.digamma(mp.exp(x))) / gap), -mp.log(gap), tol=1e-120
    )
    return np.array([mp.exp(log_shape), -mp.exp(log_shape) / eta[1]])


# The inverse of η(θ) for each family, in mpmath.
INVERSES = {
    "gamma": solve_gamma_theta,
    "normal": lambda eta: np.array([eta[0], -0.5]) / (eta[1] - eta[0] ** 2),
    "poisson": lambda eta: np.array([mp.log(eta[0])]),
    "bernoulli": lambda eta: np.array([mp.log(eta[0] / (1 - eta[0]))]),
    "categorical": lambda eta: np.array([mp.log(x) for x in eta]),
}


def compute_reference(entry, p, q, weight):
    """Returns the divergence, and its gradients in ``p``, ``q`` and ``weight``."""
    (weight,), psi = weight, entry.psi
    compute_eta = build_derivative(psi)
    invert_eta = next(INVERSES[name] for name in INVERSES if REGISTRY[name] is entry)
    m = invert_eta(weight * compute_eta(p) + (1 - weight) * compute_eta(q))
    kl_p, kl_q = (compute_bregman_divergence(psi, x, m) for x in (p, q))
    grad_p, grad_q = (build_derivative(compute_eta)(x) @ (x - m) for x in (p, q))
    return weight * kl_p + (1 - weight) * kl_q, weight * grad_p, (1 - weight) * grad_q, kl_p - kl_q


@functools.partial(jax.jit, static_argnums=0)
def compute_value_and_gradients(family, p, q, weight):
    compute_divergence = functools.partial(ig.jensen_shannon_divergence, family)
    values, pullback = jax.vjp(compute_divergence, p, q, weight)
    return values, *pullback(jnp.ones_like(values))


def assert_results_accurate(entry, results, *inputs):
    values, grad_p, grad_q, grad_weight = results
    assert_accurate(values, lambda *x: compute_reference(entry, *x)[0], *inputs)
    assert_accurate(grad_q, lambda *x: compute_reference(entry, *x)[2], *inputs)
    # The derivative in the weight is a difference of two KLs, which is 0 at some weight.
    assert_accurate(
        jnp.column_stack([grad_p, grad_weight]),
        lambda *x: np.hstack(compute_reference(entry, *x)[1::2]),
        *inputs,
    )


@parametrize_families(["gamma", "normal", "bernoulli", "categorical"], quick_names=["bernoulli"])
def test_value_and_gradients_match_mpmath(entry, dtype):
    p, q = entry.sample_pairs(1, 21, 4, dtype)
    weights = np.resize(np.array(WEIGHTS, dtype), 21)
    results = compute_value_and_gradients(entry.family, p, q, weights)
    assert (results[0] >= 0).all()
    # Other weights would put the divergence below the error of the reference's differences.
    is_checked = (weights > 1e-20) & (p != q).any(1)
    inputs = p[is_checked], q[is_checked], weights[is_checked, None]
    assert_results_accurate(entry, [x[is_checked] for x in results], *inputs)
    for result in compute_value_and_gradients(entry.family, p, p, weights):
        assert (result == 0).all()

    weights = np.resize(np.array([0, 1, 1e-30], dtype), 21)
    values, grad_p, grad_q, grad_weight = compute_value_and_gradients(entry.family, p, q, weights)
    is_endpoint = np.arange(21) % 3 < 2
    for result in (values, grad_p, grad_q):
        assert (result[is_endpoint] == 0).all()
    assert_accurate(
        grad_weight[::3], functools.partial(compute_bregman_divergence, entry.psi), p[::3], q[::3]
    )
    assert_accurate(
        values[2::3],
        lambda *x: compute_bregman_divergence(entry.psi, *x) * float(weights[2]),
        p[2::3],
        q[2::3],
    )


@parametrize_families(["poisson", "bernoulli"], quick_names=[])
def test_pairs_closer_than_the_rounding_of_their_means(entry, x64):
    q = np.geomspace(1e-20, 1e-2, 21)[:, None]
    p, weights = np.zeros_like(q), np.full(21, 0.3)
    results = compute_value_and_gradients(entry.family, p, q, weights)
    assert_results_accurate(entry, results, p, q, weights[:, None])


def test_masks_and_saturated_logits_give_the_usual_definition(dtype):
    lowest = np.finfo(dtype).min
    logits = [[0, 1, 2], [0, 1, -np.inf], [-np.inf, -np.inf, 0], [-1e9, 3, lowest], [900, 0, 0]]
    logits, weights = np.array(logits, dtype), np.array([0, 0.3, 1], dtype)
    p, q, weights = np.broadcast_arrays(logits[:, None, None], logits[:, None], weights[:, None])
    p, q, weights = p.reshape(-1, 3), q.reshape(-1, 3), weights[..., 0].ravel()
    values, grad_p, *_ = compute_value_and_gradients(families.categorical(3), p, q, weights)
    probs_p, probs_q = (special.softmax(x.astype(float), 1) for x in (p, q))
    w = weights.astype(float)[:, None]
    mixture = np.maximum(w * probs_p + (1 - w) * probs_q, 1e-300)
    terms_p, terms_q = (special.rel_entr(x, mixture) for x in (probs_p, probs_q))
    tolerance = {"rtol": TOLERANCE[dtype], "atol": 1e-15}
    np.testing.assert_allclose(values, (w * terms_p + (1 - w) * terms_q).sum(1), **tolerance)
    expected = w * (terms_p - probs_p * terms_p.sum(1, keepdims=True))
    np.testing.assert_allclose(grad_p, expected, **tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "psi",
    [
        lambda theta: 3 * jnp.log(1 + jnp.exp(theta)).sum() - theta[0],
        lambda theta: 3 * jax.nn.logsumexp(theta / 2),
        lambda theta: jax.nn.softplus(2 * theta).sum(),
    ],
)
def test_own_logit_psi_matches_its_solved_mixture(psi, x64):
    family, (p, q) = ig.Family(psi, np.zeros(2)), np.array([[1.0, -2.0], [3.0, 0.5]])
    m = ig.m_geodesic(family, p, q, 0.7)
    expected = ig.kl_divergence(family, np.stack([p, q]), m) @ np.array([0.3, 0.7])
    assert_close(ig.jensen_shannon_divergence(family, p, q, 0.3), expected)


def test_saturated_and_masked_log_odds_match_two_classes(x64):
    log_odds = np.array([-np.inf, -800, -50, -51, 0, 50, 51, 1e9, np.inf])[:, None]
    logits = np.hstack([np.minimum(log_odds, 0), np.minimum(-log_odds, 0)])
    np.testing.assert_allclose(
        ig.jensen_shannon_divergence(families.bernoulli(), log_odds[:, None], log_odds, 0.3),
        ig.jensen_shannon_divergence(families.categorical(2), logits[:, None], logits, 0.3),
        rtol=1e-8,
    )


@parametrize_families(["gamma", "bernoulli"], quick_names=["bernoulli"])
def test_invalid_elements_do_not_affect_the_batch(entry, dtype):
    p, q = entry.sample_pairs(0, 21, 1, dtype)
    weights = np.full(21, 0.5, dtype)
    p[0, 0], weights[1:4] = np.nan, [-0.1, 1.1, np.nan]
    for result in compute_value_and_gradients(entry.family, p, q, weights):
        assert np.isnan(result[:4]).all()
        assert np.isfinite(result[4:]).all()


@parametrize_families(["gamma", "categorical"], quick_names=[])
def test_second_derivatives_match_mpmath(entry, x64):
    p, q = entry.sample_points(0, 2, 1, "float64")
    dim = len(p)

    def compute_divergence(x):
        return ig.jensen_shannon_divergence(entry.family, x[:dim], x[dim:-1], x[-1])

    def compute_reference_gradient(x):
        return np.hstack(compute_reference(entry, x[:dim], x[dim:-1], x[-1:])[1:])

    points = np.array([[*p, *q, 0.3], [*p, *p * (1 + 1e-9), 0.5], [*p, *p, 0.3], [*p, *q, 1]])
    for point, actual in zip(
        points, jax.vmap(jax.hessian(compute_divergence))(points), strict=True
    ):
        with mp.workdps(200):
            expected = build_derivative(compute_reference_gradient)(to_mpf(point))
        assert_close(actual.ravel(), expected.ravel())
