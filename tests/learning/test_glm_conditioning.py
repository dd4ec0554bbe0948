"""A regression changes with the units, origins, order and copies of its features as algebra says.

The reference is Fisher scoring by LAPACK's least squares, on centered features of unit scale.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families = ig.families
ROW_COUNT = 300
SEEDS = range(8)


def fit_poisson_reference(features, y):
    """Returns the coefficients and their covariance."""
    coefficients = np.linalg.lstsq(features, np.log(y + 0.5))[0]
    for _ in range(30):
        rates = np.exp(features @ coefficients)
        scaled = features * rates[:, None] ** 0.5
        coefficients += np.linalg.lstsq(scaled, (y - rates) / rates**0.5)[0]
    return coefficients, np.linalg.inv(scaled.T @ scaled)


def sample_survey(seed):
    """Returns centered features, the matrix that maps them to raw ones, and counts.

    The raw features are four dummies, a year, its square, a timestamp, an income and a score.
    """
    rng = np.random.default_rng(seed)
    dummies = np.eye(4)[rng.integers(4, size=ROW_COUNT)]
    year = rng.integers(-3, 4, ROW_COUNT)
    time_scale = 2.0 ** rng.integers(7, 24)
    time = np.round(rng.uniform(0, time_scale, ROW_COUNT)) / time_scale
    income = np.round(rng.lognormal(10, 1, ROW_COUNT)) / 2**15
    centered = np.c_[dummies, year, year**2, time, income, rng.normal(size=ROW_COUNT)]
    to_raw = np.diag([1, 1, 1, 1, 1, 1, time_scale, 2**15, 1])
    to_raw[:4, 4:7], to_raw[4, 5] = [2015, 2015**2, 1.7e9], 2 * 2015
    log_rates = centered @ [0, 0.3, 0.6, 0.9, 0.3, -0.05, 1, 0.05, 0.5] + rng.uniform(-1, 6)
    return centered, to_raw, rng.poisson(np.exp(log_rates)) * 1.0


def fit_permuted(features, y, seed):
    """Fits a random permutation of ten columns, and returns the result in the original order."""
    order = np.random.default_rng(seed).permutation(features.shape[1])
    result = ig.fit_glm(families.poisson(), features[:, order], y)
    ranks = np.argsort(order)
    coefficients, errors = np.asarray(result.coefficients), np.asarray(result.standard_errors)
    return result, coefficients[ranks, 0], errors[ranks, 0]


@pytest.mark.parametrize("seed", SEEDS)
def test_shifted_and_scaled_features_transform_the_coefficients(seed, x64):
    centered, to_raw, y = sample_survey(seed)
    expected, covariance = fit_poisson_reference(centered, y)
    from_raw = np.linalg.inv(to_raw)
    scales = 2.0 ** np.random.default_rng(seed).integers(-40, 40, 9)
    features = np.c_[centered @ to_raw * scales, np.zeros(ROW_COUNT)]
    result, coefficients, errors = fit_permuted(features, y, seed)
    assert result.status == Status.SUCCESS
    assert_close(coefficients * np.r_[scales, 1], np.r_[from_raw @ expected, 0])
    assert_allclose(coefficients[4:9] * scales[4:], (from_raw @ expected)[4:], rtol=1e-7)
    assert_allclose(errors[:9] * scales, np.diag(from_raw @ covariance @ from_raw.T) ** 0.5, 1e-7)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("column", [0, 4, 6, 7], ids=["dummy", "year", "timestamp", "income"])
def test_duplicated_feature_shares_its_coefficient(seed, column, x64):
    centered, to_raw, y = sample_survey(seed)
    raw = centered @ to_raw
    expected = np.linalg.solve(to_raw, fit_poisson_reference(centered, y)[0])
    result, coefficients, _ = fit_permuted(np.c_[raw, 2 * raw[:, column]], y, seed)
    assert result.status == Status.SUCCESS
    assert_allclose(coefficients[[column, 9]], expected[column] * np.array([1, 2]) / 5, rtol=1e-6)
    assert_allclose(coefficients[8], expected[8], rtol=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_reference_level", [False, True])
def test_level_with_only_zero_counts_has_infinite_coefficients(seed, is_reference_level, x64):
    centered, to_raw, y = sample_survey(seed)
    is_kept = centered[:, 0] == 0
    expected, covariance = fit_poisson_reference(centered[is_kept, 1:], y[is_kept])
    features = np.c_[centered @ to_raw, np.zeros(ROW_COUNT)]
    features[:, 0 if is_reference_level else 1] = 1
    result, coefficients, errors = fit_permuted(features, y * is_kept, seed)
    assert result.status == Status.BOUNDARY
    infinities = [-np.inf, np.inf, np.inf, np.inf] if is_reference_level else [-np.inf, 0, 0, 0]
    assert_allclose(np.where(np.isinf(coefficients), coefficients, 0), np.r_[infinities, [0] * 6])
    assert (np.isinf(errors) == np.isinf(coefficients)).all()
    assert_allclose(coefficients[[5, 8]], expected[[4, 7]], rtol=1e-7)
    assert_allclose(errors[[5, 8]], np.diag(covariance)[[4, 7]] ** 0.5, rtol=1e-7)
    rates = np.exp(centered[is_kept, 1:] @ expected)
    log_probs = special.xlogy(y[is_kept], rates) - rates - special.gammaln(y[is_kept] + 1)
    assert_close(result.log_likelihood, log_probs.sum())


@pytest.mark.thorough
def test_float32_keeps_an_exact_square_and_drops_a_rounded_sum():
    centered, to_raw, y = sample_survey(0)
    raw = np.float32(centered @ to_raw)[:, [0, 1, 2, 3, 4, 5, 7, 8]]
    expected = fit_poisson_reference(np.c_[centered[:, :6], raw[:, 6:]], y)[0]
    features = np.c_[raw, raw[:, 7] / np.float32(3) + raw[:, 6] / np.float32(7e4)]
    result = ig.fit_glm(families.poisson(), jnp.asarray(features), y)
    coefficients = np.asarray(result.coefficients[:, 0], float)
    minimum_norm = np.linalg.pinv([[1, 0, 1 / 7e4], [0, 1, 1 / 3]]) @ expected[6:]
    assert_allclose(coefficients[5], expected[5], rtol=1e-5)
    assert_close(coefficients[6:], minimum_norm, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(("row_count", "feature_count"), [(600, 257), (100, 300), (100, 2049)])
def test_wide_ridge_regression_with_a_year(row_count, feature_count, x64):
    rng = np.random.default_rng(0)
    year = rng.integers(2000, 2021, row_count)
    features = np.c_[np.ones(row_count), year, rng.normal(size=(row_count, feature_count - 2))]
    y = year / 3 + rng.normal(size=row_count)
    left, singular_values, right = np.linalg.svd(features, full_matrices=False)
    expected = right.T @ (singular_values / (singular_values**2 + 0.01) * (y @ left))
    result = ig.fit_glm(families.normal_known_scale(1.0), features, y, l2=0.01)
    assert result.status == Status.SUCCESS
    assert_close(result.coefficients[:, 0], expected)


@pytest.mark.thorough
def test_class_that_one_level_lacks_is_masked_there(x64):
    rng = np.random.default_rng(0)
    level = np.arange(90) % 2
    y = np.where(level, rng.integers(2, size=90), rng.integers(3, size=90))
    result = ig.fit_glm(families.categorical(3), np.eye(2)[level], y)
    assert result.status == Status.BOUNDARY
    assert np.argwhere(np.isinf(result.coefficients)).tolist() == [[1, 2]]
    expected = [np.bincount(y[level == i], minlength=3) / 45 for i in (0, 1)]
    assert_close(special.softmax(np.asarray(result.coefficients), 1), expected)


@pytest.mark.thorough
def test_gradient_beside_an_infinite_coefficient_of_a_custom_family(x64):
    poisson = ig.Family(lambda t: jnp.exp(t[0]), [0.0], sufficient_statistics=lambda x: x[None])
    features = np.c_[np.eye(2)[[0, 0, 0, 1, 1]]]
    y = np.array([1.0, 2, 6, 0, 0])

    def fit_intercept(weights):
        result = ig.fit_glm(poisson, features, y, weights)
        return result.coefficients[0, 0], result

    gradient, result = jax.grad(fit_intercept, has_aux=True)(jnp.ones(5))
    assert_allclose(result.coefficients[:, 0], [np.log(3), -np.inf])
    assert_close(gradient, np.r_[y[:3] / 9 - 1 / 3, 0, 0])


@pytest.mark.thorough
def test_gradient_of_minimum_norm_coefficients_in_the_features(x64):
    rng = np.random.default_rng(0)
    features, y = jnp.asarray(rng.normal(size=(3, 5))), rng.normal(size=3)
    family = families.normal_known_scale(1.0)
    actual = jax.grad(lambda x: ig.fit_glm(family, x, y).coefficients[0, 0])(features)
    assert_close(actual, jax.grad(lambda x: (jnp.linalg.pinv(x) @ y)[0])(features))
