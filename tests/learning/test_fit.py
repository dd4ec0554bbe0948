import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families = ig.families


def test_batches_of_data_sets_match_scipy(x64):
    x = np.random.default_rng(0).beta([[0.3], [2], [40]], 5, (3, 50))
    solution = ig.fit(families.beta(), x)
    expected = [stats.beta.fit(row, floc=0, fscale=1)[:2] for row in x]
    assert_close(solution.theta, expected, 1e-7)
    assert_close(
        solution.log_likelihood,
        [stats.beta(*t).logpdf(r).sum() for t, r in zip(expected, x, strict=True)],
    )


def test_weights_are_frequencies_and_zero_weight_masks_padding():
    weighted = ig.fit(families.gamma(), [1.0, 2.0, 5.0, np.nan, -1.0], [2, 1, 3, 0, 0])
    repeated = ig.fit(families.gamma(), [1.0, 1.0, 2.0, 5.0, 5.0, 5.0])
    for field in ("theta", "covariance", "log_likelihood"):
        assert_close(getattr(weighted, field), getattr(repeated, field))


@pytest.mark.parametrize("weights", [[2, -1, 3, 1, 1], [0, 0, 0, 0, 0]])
def test_negative_or_all_zero_weights_are_invalid(weights):
    solution = ig.fit(families.gamma(), [1.0, 2.0, 5.0, 3.0, 4.0], weights)
    assert solution.status == ig.Status.INVALID_INPUT
    assert np.isnan(solution.theta).all()


def test_fit_to_correlated_data_with_large_offset(x64):
    x = np.random.default_rng(1).normal(size=(200, 3)) @ [[1, 2, 0], [0, 1, 3], [0, 0, 0.1]] + 1e7
    family = families.multivariate_normal(3)
    solution = ig.fit(family, x)
    standard_params, covariance = family.to_params(solution.theta), np.cov(x.T, bias=True)
    assert_close(standard_params["loc"], x.mean(0))
    assert_close(standard_params["covariance_matrix"], covariance)
    assert_close(
        solution.log_likelihood, stats.multivariate_normal(x.mean(0), covariance).logpdf(x).sum()
    )


def test_product_components_are_fitted_independently():
    family = ig.product(
        families.poisson(), ig.independent(families.normal(), 2), families.categorical(3)
    )
    x = np.array([[1, 1e9, 0.5, 0], [4, 1e9 + 2, 1.5, 2], [1, 1e9 + 4, 1, 2]])
    solution = ig.fit(family, x)
    poisson_params, normal_params, categorical_params = family.to_params(solution.theta)["parts"]
    assert solution.status == Status.BOUNDARY
    assert_close(poisson_params["rate"], 2)
    assert_close(normal_params["scale"], x[:, 1:3].std(0))
    assert_close(categorical_params["probs"], [1 / 3, 0, 2 / 3])


@pytest.mark.parametrize(
    ("family", "x", "status"),
    [
        (
            families.normal(),
            [[1, 2, 3], [0.1] * 3, [1, np.nan, 2]],
            "SUCCESS NO_SOLUTION INVALID_INPUT",
        ),
        (families.gamma(), [[1, 2, 3], [0.1] * 3, [1, 0, 2]], "SUCCESS NO_SOLUTION INVALID_INPUT"),
        (families.beta(), [[0.1, 0.2], [0.3] * 2, [0.5, 1]], "SUCCESS NO_SOLUTION INVALID_INPUT"),
        (families.exponential(), [[1, 0], [0, 0], [1, -1]], "SUCCESS NO_SOLUTION INVALID_INPUT"),
        (families.poisson(), [[1, 0], [0, 0], [1, 0.5]], "SUCCESS BOUNDARY INVALID_INPUT"),
        (families.bernoulli(), [[1, 0, 0], [1, 1, 1], [1, 2, 0]], "SUCCESS BOUNDARY INVALID_INPUT"),
        (families.multivariate_normal(2), [[[0, 1], [1, 3], [3, 7]]], "NO_SOLUTION"),
    ],
    ids=lambda x: repr(x) if isinstance(x, ig.Family) else "",
)
@pytest.mark.thorough
def test_statuses_for_degenerate_data(family, x, status):
    solution = ig.fit(family, x)
    assert [Status(code).name for code in solution.status.tolist()] == status.split()
    assert (np.isnan(solution.theta).all(-1) == ~solution.converged).all()
    assert (np.isnan(solution.covariance).all((1, 2)) == (solution.status > 0)).all()


@pytest.mark.thorough
def test_optimum_on_finite_domain_boundary_has_no_solution(x64):
    """Counts that are overdispersed relative to a geometric require a negative dispersion."""
    x = [[0, 0, 0, 0, 1, 40], [0, 0, 1, 1, 2, 4]]
    family = families.conway_maxwell_poisson()
    assert ig.fit(family, x).status.tolist() == [Status.NO_SOLUTION, Status.SUCCESS]


@pytest.mark.thorough
def test_statistics_of_ten_million_rows_are_not_materialized():
    """Materializing the sufficient statistics of all rows would take 720 MB."""
    x = jax.ShapeDtypeStruct((10**7, 3), np.float32)
    compiled = jax.jit(lambda x: ig.fit(families.multivariate_normal(3), x)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500e6


def test_gradients_wrt_data_and_weights():
    x, weights = jnp.array([1.0, 2.0, 6.0]), jnp.array([1.0, 0.0, 2.0])

    def fit_scale(x, weights):
        return families.normal().to_params(ig.fit(families.normal(), x, weights).theta)["scale"]

    def compute_weighted_std(x, weights):
        return jnp.average((x - jnp.average(x, weights=weights)) ** 2, weights=weights) ** 0.5

    for actual, expected in zip(
        *(jax.grad(g, (0, 1))(x, weights) for g in (fit_scale, compute_weighted_std)), strict=True
    ):
        assert_close(actual, expected)
