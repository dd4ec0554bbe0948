"""A large batch is scalarized, padded and chunked, and gives the results of a small one."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import infogeo_jax as ig
from infogeo_jax._jax import chunking
from tests.exact import assert_accurate, assert_close, compute_bregman_divergence

pytestmark = pytest.mark.optimized
GAMMA, CATEGORICAL = ig.families.gamma(), ig.families.categorical(6)
BATCH_SIZE = 2053  # A prime, so that the chunks need padding.
ROWS = {
    GAMMA: np.array([[2, -1], [0.01, -300], [-1, -1], [700, -0.5], [np.nan, -1], [3, -3.25]]),
    CATEGORICAL: np.array([[0, 1, 2, 3, 4, 50], [-np.inf, 0, 0, 1, 1, 2], [np.nan] * 6, [0] * 6]),
}
FUNCTIONS = {
    "kl": lambda family, p, q: ig.kl_divergence(family, p, q)[..., None],
    "mean": lambda family, p, q: ig.fisher_vector_product(family, p, q) + ig.to_mean(family, p),
    "solve": lambda family, p, q: ig.to_mean(family, ig.m_geodesic(family, p, q, 0.25)),
}


@pytest.fixture(autouse=True)
def _reduce_chunk_size(monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_ENTRY_COUNT", 2**12)


@pytest.mark.parametrize(
    ("family", "name", "use_vmap"),
    [
        (GAMMA, "kl", False),
        (GAMMA, "mean", True),
        pytest.param(GAMMA, "solve", False, marks=pytest.mark.thorough),
        pytest.param(CATEGORICAL, "kl", True, marks=pytest.mark.thorough),
    ],
)
def test_values_failures_and_gradients(family, name, use_vmap):
    rows, shared = np.float32(ROWS[family]), np.float32(family.reference * 1.5)
    indices = np.arange(BATCH_SIZE) % len(rows)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_value_and_vjp(use_vmap, p, weights):
        function = functools.partial(FUNCTIONS[name], family)
        batched = jax.vmap(function, (0, None)) if use_vmap else function
        result, pullback = jax.vjp(batched, p, shared)
        return result, *pullback(jnp.where(jnp.isnan(result), 0, weights[:, None]))

    counts = np.float32(np.bincount(indices))
    expected, expected_p_grad, expected_shared_grad = compute_value_and_vjp(False, rows, counts)
    actual, actual_p_grad, actual_shared_grad = compute_value_and_vjp(
        use_vmap, rows[indices], np.ones(BATCH_SIZE, np.float32)
    )
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected)[indices])
    assert_close(jnp.nan_to_num(actual), jnp.nan_to_num(expected)[indices])
    assert_close(actual_p_grad, (expected_p_grad / counts[:, None])[indices])
    assert_close(actual_shared_grad, expected_shared_grad)


@pytest.mark.thorough
def test_second_derivatives_of_a_learned_family():
    def compute_loss(power, p):
        family = ig.Family(
            lambda t: ig.special.lgamma(t[0]) - power * t[0] * jnp.log(-t[1]), [1, -1]
        )
        return ig.kl_divergence(family, p, jnp.array([2.0, -1.0])).mean() ** 2

    row = np.float32([[3, -2]])
    hessian = jax.jit(jax.hessian(jax.checkpoint(compute_loss)))
    assert_close(hessian(1.0, np.repeat(row, BATCH_SIZE, 0)), hessian(1.0, row))


def _gamma_psi(t):
    return mp.loggamma(t[0]) - t[0] * mp.log(-t[1])


CLOSE_PAIR_CASES = {
    "gamma": (GAMMA, _gamma_psi, [[2, -1], [1e-3, -50], [1e7, -3]]),
    "normal": (
        ig.families.normal(),
        lambda t: -(t[0] ** 2) / (4 * t[1]) - mp.log(-t[1]) / 2,
        [[1, -1], [1e5, -50], [1.7e9, -0.5]],
    ),
    "bernoulli": (ig.families.bernoulli(), lambda t: mp.log1p(mp.exp(t[0])), [[0.1], [-30], [25]]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CLOSE_PAIR_CASES)
def test_close_pairs_in_large_batch(name, dtype):
    family, psi, points = CLOSE_PAIR_CASES[name]
    relative_distances = 10.0 ** -np.arange(0.5, 13, 0.5)
    p = np.repeat(points, len(relative_distances), 0).astype(dtype)
    noise = np.random.default_rng(0).normal(size=p.shape)
    perturbations = np.tile(relative_distances, len(points))[:, None] * noise
    q = (p * np.exp(perturbations)).astype(dtype)
    indices = np.arange(BATCH_SIZE) % len(p)
    actual = ig.kl_divergence(family, p[indices], q[indices])[: len(p)]
    assert_accurate(actual, functools.partial(compute_bregman_divergence, psi), p, q)


def test_empty_or_odd_batch_preserves_shape():
    for batch_size in (0, BATCH_SIZE):
        theta = jnp.tile(jnp.array([2.0, -1.0]), (batch_size, 3, 1))
        assert_close(jax.vmap(functools.partial(ig.to_mean, GAMMA))(theta)[..., 1:], theta[..., :1])
