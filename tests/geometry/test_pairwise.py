"""Tables of KL divergences and their derivatives, where the matrix product cancels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import infogeo_jax as ig
from tests.exact import assert_accurate, assert_close, build_derivative, compute_bregman_divergence
from tests.registry import REGISTRY, parametrize_families

# A table of this many rows and columns is expanded around a center if its points form a cluster.
POINT_COUNT = 260


@pytest.mark.parametrize("use_gradient", [False, True])
def test_pairwise_kl_memory_is_proportional_to_output_size(use_gradient):
    def compute_kl_matrix(ps, qs):
        return ig.pairwise_kl(ig.families.dirichlet(64), ps, qs)

    function = (
        jax.grad(lambda *x: compute_kl_matrix(*x).sum(), (0, 1))
        if use_gradient
        else compute_kl_matrix
    )
    points = jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    memory = jax.jit(function).lower(points, points).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5 * 8 * 4096**2  # Five float64 n × n matrices, not 64.


def test_pairwise_kl_avoids_cancellation_when_all_pairs_are_close():
    offsets = np.arange(150.0)[:, None] * 2.0**-22
    kl_matrix = ig.pairwise_kl(
        ig.families.poisson(), np.stack([offsets, 3 + offsets]), np.stack([offsets, 3 + offsets])
    )
    differences = offsets.T - offsets
    expected = np.exp(offsets) * (differences**2 / 2 + differences**3 / 6)
    np.testing.assert_allclose(kl_matrix, [expected, np.exp(3) * expected], rtol=1e-6)


def test_pairwise_kl_gradient_for_close_points():
    gamma = ig.families.gamma()
    points = np.float32([3e4, -2e3]) * np.float32(1 + 2.0**-22 * np.arange(6).reshape(3, 2))
    compute_gradients = jax.grad(lambda p, q: ig.pairwise_kl(gamma, p, q).sum(), (0, 1))
    grad_psi = build_derivative(REGISTRY["gamma"].psi)
    grad_p, grad_q = compute_gradients(points[:1], points[1:2])
    assert_accurate(
        grad_p, lambda p, q: build_derivative(grad_psi)(p) @ (p - q), points[:1], points[1:2]
    )
    assert_accurate(grad_q, lambda p, q: grad_psi(q) - grad_psi(p), points[:1], points[1:2])


@pytest.mark.parametrize("count", [1, POINT_COUNT])
def test_pairwise_gradient_far_from_the_origin(count, x64):
    normal = ig.families.normal()

    def compute_kl(scale):
        p = normal.from_params(loc=np.full(count, 1.7e9), scale=scale)
        q = normal.from_params(loc=np.full(count, 1.7e9 + 1), scale=1.0)
        return ig.pairwise_kl(normal, p, q)[0, 0]

    np.testing.assert_allclose(jax.jit(jax.grad(compute_kl))(2.0), 1.5, rtol=1e-5)


@functools.partial(jax.jit, static_argnums=0)
def compute_table_and_gradients(family, ps, qs, cotangent):
    table, pullback = jax.vjp(functools.partial(ig.pairwise_kl, family), ps, qs)
    return table, *pullback(cotangent)


def sample_point_sets(entry, dtype):
    """Yields scattered, clustered and partly clustered rows, each with columns close to them."""
    rng = np.random.default_rng(0)
    scattered = entry.sample_points(0, POINT_COUNT, 6, float)
    clustered = scattered[1] * (1 + 1e-5 * rng.normal(size=scattered.shape))
    has_outlier = np.arange(POINT_COUNT)[:, None] % 2
    steps = np.resize(np.geomspace(1e-2, 4 * np.finfo(dtype).eps, 13), POINT_COUNT)[:, None]
    for points in (scattered, clustered, np.where(has_outlier, scattered, clustered)):
        neighbors = points * (1 + steps[::-1] * rng.normal(size=points.shape))
        neighbors[0] = points[0]
        yield points.astype(dtype), neighbors.astype(dtype)


@parametrize_families(["gamma", "normal", "bernoulli", "categorical"], quick_names=["bernoulli"])
def test_each_entry_and_its_gradients_match_mpmath(entry, dtype):
    compute_eta = build_derivative(entry.psi)
    rows = np.arange(26)
    # Each row is paired with one column, half of them close, so that no other pair hides an error.
    columns = np.where(rows < 13, rows, rows + 2)
    cotangent = np.zeros((POINT_COUNT, POINT_COUNT), dtype)
    cotangent[rows, columns] = 1
    for ps, qs in sample_point_sets(entry, dtype):
        table, grad_p, grad_q = compute_table_and_gradients(entry.family, ps, qs, cotangent)
        assert (table >= 0).all()
        assert table[0, 0] == 0
        pairs = ps[rows], qs[columns]
        compute_kl = functools.partial(compute_bregman_divergence, entry.psi)
        assert_accurate(table[rows, columns], compute_kl, *pairs)
        assert_accurate(
            grad_p[rows], lambda p, q: build_derivative(compute_eta)(p) @ (p - q), *pairs
        )
        assert_accurate(grad_q[columns], lambda p, q: compute_eta(q) - compute_eta(p), *pairs)


@pytest.mark.thorough
@pytest.mark.parametrize("is_mask_common", [False, True])
def test_saturated_cluster_with_masks_and_invalid_points(is_mask_common):
    family = REGISTRY["categorical"].family
    ps, qs = np.float32(np.random.default_rng(0).normal([60, 0, 0, 0, 0], 1, (2, POINT_COUNT, 5)))
    ps[:, 1], qs[:, 1] = -np.inf, -np.inf
    if not is_mask_common:
        ps[::3, 2], qs[1::5, 2], qs[2::5, 3] = -np.inf, -np.inf, -1e9
    ps[1, 0], qs[0, 0] = np.nan, np.nan
    expected, pullback = jax.vjp(
        lambda ps, qs: ig.kl_divergence(family, ps[:, None], qs), *np.float32([ps, qs])
    )
    cotangent = np.float32(np.isfinite(expected))
    table, *gradients = compute_table_and_gradients(family, ps, qs, cotangent)
    np.testing.assert_allclose(table, expected, rtol=1e-5)
    for actual, expected_gradient in zip(gradients, pullback(cotangent), strict=True):
        assert_close(actual, expected_gradient)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "mean"),
    [
        # These points have too many entries to be evaluated as one list.
        (ig.families.categorical(600), 60.0 * np.eye(600)[0]),
        # This ψ has a primitive without a remainder rule, so its table has no center.
        (ig.Family(lambda t: t[0] ** 2 + jax.scipy.special.i0e(t[0]), [2.0]), [2.0]),
        # The cluster lies on both sides of a jump in the curvature of ψ.
        (ig.Family(lambda t: 1 + jnp.where(t[0] > 0, 3, 1) * t[0] ** 2, [1.0]), [0.0]),
    ],
    ids=["wide", "missing_rule", "branch"],
)
def test_clustered_table_matches_kl_divergence(family, mean):
    ps, qs = np.float32(np.random.default_rng(0).normal(mean, 1e-3, (2, POINT_COUNT, family.dim)))
    qs[:5] = ps[:5] + np.float32(1e-6) * np.float32(np.cos(np.arange(family.dim)))
    expected, pullback = jax.vjp(functools.partial(ig.kl_divergence, family), ps, qs)
    cotangent = np.eye(POINT_COUNT, dtype=np.float32)
    table, *gradients = compute_table_and_gradients(family, ps, qs, cotangent)
    np.testing.assert_allclose(table.diagonal(), expected, rtol=1e-5)
    for actual, expected_gradient in zip(gradients, pullback(cotangent.diagonal()), strict=True):
        assert_close(actual, expected_gradient)


@pytest.mark.thorough
def test_second_derivatives_and_derivatives_in_the_weights_of_psi(x64):
    rng = np.random.default_rng(0)
    points = 3 + np.array([1, 1e-6])[:, None, None] * rng.normal(size=(2, POINT_COUNT, 1))
    cotangent = rng.uniform(size=(POINT_COUNT, POINT_COUNT)) + 100 * np.eye(POINT_COUNT)

    def compute_total(compute_table, x, points):
        psi = Partial(lambda rate, theta: jnp.exp(rate * theta[0]), x[0])
        family = ig.Family(psi, [0.0], check_reference=False)
        return (cotangent * compute_table(family, x[1] * points, x[2] * points)).sum()

    def compute_derivatives(compute_table):
        total = functools.partial(compute_total, compute_table)
        compute_both = jax.vmap(lambda *x: (jax.grad(total)(*x), jax.hessian(total)(*x)), (None, 0))
        return jax.jit(compute_both)(np.array([0.5, 1, 1]), points)

    gradient, hessian = compute_derivatives(ig.pairwise_kl)
    expected = compute_derivatives(lambda family, ps, qs: ig.kl_divergence(family, ps[:, None], qs))
    assert_close(gradient, expected[0])
    assert_close(hessian.reshape(2, -1), expected[1].reshape(2, -1))


@pytest.mark.parametrize("count", [2, 100])
def test_only_a_nonzero_cotangent_of_an_invalid_entry_gives_nan_gradients(count):
    ps = qs = -np.linspace(1, 2, count, dtype=np.float32)[:, None]
    ps = np.where(np.arange(count)[:, None] == 0, -ps, ps)
    cotangent = np.zeros((count, count), np.float32)
    cotangent[1, 0] = cotangent[0, 1] = 1
    table, grad_p, grad_q = compute_table_and_gradients(
        ig.families.exponential(), ps, qs, cotangent
    )
    np.testing.assert_array_equal(np.isnan(table).T, np.tile(np.arange(count) == 0, (count, 1)))
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(grad_p)), [0])
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(grad_q)), [1])
    assert_close(grad_q[0], 1 / ps[1] - 1 / qs[0])
