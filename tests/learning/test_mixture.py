import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families, KEY = ig.families, jax.random.key(0)
pytestmark = pytest.mark.thorough


def assert_stationary(family, result, x, statistics):
    """Asserts that ``result`` is a fixed point of the EM iteration."""
    log_joint = np.asarray(
        ig.log_prob(family, result.thetas, x[:, None]) + jnp.log(result.weights)[None]
    )
    responsibilities = special.softmax(log_joint, 1)
    assert_close(result.log_likelihood, special.logsumexp(log_joint, 1).sum())
    assert_close(result.weights, responsibilities.mean(0))
    assert_close(
        ig.to_mean(family, result.thetas),
        responsibilities.T @ statistics / responsibilities.sum(0)[:, None],
    )


def test_mixture_of_overlapping_gammas_is_stationary(x64):
    rng = np.random.default_rng(0)
    x = rng.gamma(rng.choice([2, 9], 10_000, p=[0.7, 0.3]))
    result = ig.fit_mixture(KEY, families.gamma(), x, 2).raise_if_failed()
    assert_stationary(families.gamma(), result, x, np.c_[np.log(x), x])
    assert result.log_likelihood > np.log(stats.gamma([2, 9]).pdf(x[:, None]) @ [0.7, 0.3]).sum()


def test_out_of_support_observation_fails_only_with_nonzero_weight(x64):
    rng = np.random.default_rng(4)
    x = np.tile(rng.gamma(rng.choice([2, 30], 9000)), (2, 1))
    weights = np.ones_like(x)
    x[:, 8000], weights[0, 8000] = -1, 0
    result = ig.fit_mixture(KEY, families.gamma(), x, 2, weights=weights)
    assert result.status.tolist() == [Status.SUCCESS, Status.INVALID_INPUT]
    valid_rows = np.delete(x[0], 8000)
    first_result = jax.tree.map(lambda leaf: leaf[0], result)
    assert_stationary(
        families.gamma(), first_result, valid_rows, np.c_[np.log(valid_rows), valid_rows]
    )


def test_constant_binary_features_give_boundary_status(x64):
    rng = np.random.default_rng(1)
    probs = np.array([[0.9, 0.9, 0.1, 0.2, 0, 1], [0.1, 0.2, 0.8, 0.9, 0, 1]])
    x = rng.random((400, 6)) < probs[rng.integers(0, 2, 400)]
    family = ig.independent(families.bernoulli(), 6)
    result = ig.fit_mixture(KEY, family, x, 2)
    assert result.status == Status.BOUNDARY
    assert_stationary(family, result, x, x)


def test_component_collapse_and_invalid_data():
    x = np.tile(np.random.default_rng(2).normal(np.arange(200) % 2 * 8), (6, 1))
    x[1] += 1.7e9
    x[2, 0] = 1e3
    x[3, :100] = 40
    x[4], x[5, 7] = 0.1, np.nan
    result = ig.fit_mixture(KEY, families.normal(), x, 2)
    assert result.status[np.array([0, 1, 3, 4, 5])].tolist() == [0, 0, 1, 3, 2]
    assert_close(result.log_likelihood[1], result.log_likelihood[0])
    assert result.weights[3].tolist() == [1, 0]
    assert_close(result.thetas[3, 0], ig.fit(families.normal(), x[3]).theta)
    assert np.isfinite(result.thetas[:4]).all()
    assert np.isnan(result.thetas[4:]).all()


def test_gradient_wrt_data_matches_finite_differences(x64):
    rng = np.random.default_rng(3)
    x, v = rng.normal(rng.choice([0, 3.0], 150, p=[0.3, 0.7])), rng.normal(size=150)

    def compute_scalar_output(x):
        result = ig.fit_mixture(KEY, families.normal(), x, 2, tolerance=1e-12)
        return result.weights[0] + result.thetas[1, 0] + result.log_likelihood / 150

    finite_difference = (
        compute_scalar_output(x + 1e-4 * v) - compute_scalar_output(x - 1e-4 * v)
    ) / 2e-4
    assert_close(jax.grad(compute_scalar_output)(x) @ v, finite_difference, 1e-6)
