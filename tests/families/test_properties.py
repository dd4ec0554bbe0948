"""Identities and mpmath reference values, for every family in the registry."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infogeo_jax as ig
from tests.exact import (
    assert_accurate,
    assert_close,
    build_derivative,
    compute_bregman_divergence,
    to_mpf,
)
from tests.registry import REGISTRY, parametrize_all_families, parametrize_representative_families

POINT_COUNT = int(os.environ.get("INFOGEO_POINTS", 12))  # Increase for a more thorough run.
WIDE_DECADES, MODERATE_DECADES = 6, 2  # Magnitudes span 10**±decades.


def test_every_built_in_family_is_registered():
    assert set(ig.families.__all__) <= set(REGISTRY)


@parametrize_all_families
def test_psi_and_its_derivatives_match_mpmath(entry, x64):
    theta = entry.sample_points(0, POINT_COUNT, WIDE_DECADES, "float64")
    reference_function = entry.psi
    for function in (ig.log_partition, ig.to_mean, ig.fisher_information):
        assert_accurate(function(entry.family, theta), reference_function, theta)
        reference_function = build_derivative(reference_function)


@parametrize_all_families
def test_kl_matches_mpmath_and_is_never_negative(entry, dtype):
    p, q = entry.sample_pairs(1, 2 * POINT_COUNT, WIDE_DECADES, dtype)
    values = ig.kl_divergence(entry.family, p, q)
    assert (values >= 0).all()
    assert_accurate(values, functools.partial(compute_bregman_divergence, entry.psi), p, q)
    assert (ig.kl_divergence(entry.family, p, p) == 0).all()


@parametrize_representative_families
@pytest.mark.thorough
def test_pairwise_kl_matches_mpmath(entry):
    p, q = entry.sample_pairs(2, POINT_COUNT // 2, WIDE_DECADES, "float32")
    kl_matrix = ig.pairwise_kl(entry.family, p, q)
    rows, columns = np.indices(kl_matrix.shape).reshape(2, -1)
    assert_accurate(
        kl_matrix.ravel(),
        functools.partial(compute_bregman_divergence, entry.psi),
        p[rows],
        q[columns],
    )


@parametrize_representative_families
@pytest.mark.thorough
def test_kl_derivatives_in_forward_and_reverse_mode(entry):
    """Runs with x64 disabled, where a derivative rule could be evaluated in float32."""
    p, q = entry.sample_pairs(3, POINT_COUNT // 2, WIDE_DECADES, "float32")
    kl = functools.partial(ig.kl_divergence, entry.family)

    def compute_derivatives(p, q):
        reverse, forward = jax.grad(kl, (0, 1)), jax.jacfwd(kl, 1)
        return *reverse(p, q), forward(p, q), jax.jacrev(forward, 1)(p, q)

    grad_p, grad_q, forward, hessian = jax.jit(jax.vmap(compute_derivatives))(p, q)
    grad_psi = build_derivative(entry.psi)
    assert_accurate(grad_p, lambda p, q: build_derivative(grad_psi)(p) @ (p - q), p, q)
    assert_accurate(grad_q, lambda p, q: grad_psi(q) - grad_psi(p), p, q)
    assert_accurate(forward, lambda p, q: grad_psi(q) - grad_psi(p), p, q)
    assert_accurate(hessian, build_derivative(grad_psi), q)


@parametrize_representative_families
@pytest.mark.parametrize("use_hints", [True, False], ids=["hints", "no_hints"])
@pytest.mark.thorough
def test_legendre_round_trip(entry, use_hints, x64):
    family = entry.family if use_hints else entry.family.replace(guess=None, recenter=None)
    theta = entry.sample_points(4, POINT_COUNT, WIDE_DECADES - 2, "float64")
    grad_psi = build_derivative(entry.psi)
    eta = np.array([grad_psi(to_mpf(expected)) for expected in theta], float)
    recovered_theta = np.asarray(ig.to_natural(family, eta))
    for expected, actual, means in zip(theta, recovered_theta, eta, strict=True):
        fisher = build_derivative(grad_psi)(to_mpf(expected)).astype(float)
        if entry.is_shift_invariant:
            # Logits are shift-invariant, so compare them relative to the largest logit.
            max_index = expected.argmax()
            expected, actual, means = (
                np.delete(x, max_index)
                for x in (expected - expected[max_index], actual - actual[max_index], means)
            )
            fisher = np.delete(np.delete(fisher, max_index, 0), max_index, 1)
        rounding_error_bound = np.abs(np.linalg.inv(fisher)) @ np.abs(means) * 100 * 2.0**-53
        assert np.abs(actual - expected).max() <= max(
            1e-8 * np.abs(expected).max(), rounding_error_bound.max()
        )


@parametrize_representative_families
@pytest.mark.thorough
def test_e_projection_satisfies_pythagorean_theorem(entry, x64):
    """q satisfies the constraint, so KL(q, p) = KL(q, r) + KL(r, p) for the projection r of p."""
    p, q = (entry.sample_points(seed, POINT_COUNT, MODERATE_DECADES, "float64") for seed in (5, 6))
    # For a non-steep family, q must be close to p so that the projection is inside the domain.
    q = q if entry.is_steep else p + (q - p) / 1000
    constraint_matrix = np.random.default_rng(7).normal(size=(POINT_COUNT, 1, entry.family.dim))
    target = jnp.einsum("nmd,nd->nm", constraint_matrix, ig.to_mean(entry.family, q))
    projection = ig.e_project(
        entry.family, p, ig.MeanConstraints(constraint_matrix, target)
    ).raise_if_failed()
    # These shapes are those of the KL test above, so the two share one compiled program.
    kls = ig.kl_divergence(entry.family, np.tile(q, (2, 1)), np.concatenate([p, projection.theta]))
    kl_to_source, kl_to_projection = kls.reshape(2, -1)
    assert_close((kl_to_projection + projection.value)[:, None], kl_to_source[:, None])
