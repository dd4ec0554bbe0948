import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families = ig.families
rng = np.random.default_rng(0)
X = np.c_[np.ones(60), rng.normal(size=(60, 2))]
LABELS = rng.random(60) < special.expit(X @ [0.3, 1, -1])


def find_root(gradient, initial_guess):
    root = optimize.root(gradient, initial_guess, tol=1e-13).x
    assert np.abs(gradient(root)).max() < 1e-9
    return root


def test_weights_offset_and_l2_penalty_match_scipy(x64):
    weights, offset = rng.integers(0, 3, 60), rng.normal(size=60)
    masked_features = np.where(weights[:, None] > 0, X, np.nan)
    result = ig.fit_glm(families.bernoulli(), masked_features, LABELS, weights, offset, l2=0.7)
    expected = find_root(
        lambda b: X.T @ (weights * (special.expit(X @ b + offset) - LABELS)) + 0.7 * b, np.zeros(3)
    )
    probs = special.expit(X @ expected + offset)
    information = X.T * weights * probs * (1 - probs) @ X + 0.7 * np.eye(3)
    assert_close(result.coefficients[:, 0], expected)
    assert_close(result.standard_errors[:, 0], np.diag(np.linalg.inv(information)) ** 0.5)
    assert_close(result.log_likelihood, weights @ stats.bernoulli(probs).logpmf(LABELS))


def test_statuses_for_separated_and_invalid_data():
    features = np.tile(X, (6, 1, 1))
    features[2, :, 2] = (np.arange(60) < 20) & LABELS
    features[5, 3, 1] = np.nan
    y = np.stack([LABELS, X[:, 1] > 0.2, LABELS, np.ones(60), 2 * LABELS, LABELS])
    result = ig.fit_glm(families.bernoulli(), features, y)
    assert result.status.tolist() == [
        Status.SUCCESS,
        Status.NO_SOLUTION,
        Status.BOUNDARY,
        Status.NO_SOLUTION,
        *[Status.INVALID_INPUT] * 2,
    ]
    assert (np.isnan(result.coefficients).all((1, 2)) == ~result.converged).all()
    with pytest.raises(RuntimeError, match="separated"):
        result.raise_if_failed()


def test_negative_l2_penalty_gives_invalid_input_status():
    # The shapes are those of the test above, so the two share one compiled program.
    features, y = np.tile(X, (6, 1, 1)), np.tile(LABELS * 1.0, (6, 1))
    result = ig.fit_glm(families.bernoulli(), features, y, l2=-1)
    assert (result.status == Status.INVALID_INPUT).all()


@pytest.mark.thorough
def test_least_squares_on_timestamps_and_collinear_features(x64):
    times, y = 1.7e9 + np.arange(60.0), rng.normal(size=60)
    line_coefficients = np.polyfit(times - times[0], y, 1)
    result = ig.fit_glm(families.normal_known_scale(1), np.c_[times, np.ones(60)], y)
    np.testing.assert_allclose(
        result.coefficients[:, 0],
        [line_coefficients[0], line_coefficients[1] - 1.7e9 * line_coefficients[0]],
        1e-8,
    )
    collinear_features = np.c_[X, 3 + X[:, 1], np.zeros(60)]
    result = ig.fit_glm(families.normal_known_scale(1), collinear_features, y)
    assert_close(result.coefficients[:, 0], np.linalg.pinv(collinear_features) @ y)
    assert_close(
        result.standard_errors[:, 0],
        np.diag(np.linalg.pinv(collinear_features.T @ collinear_features)) ** 0.5,
    )


@pytest.mark.thorough
def test_multinomial_regression_is_stationary(x64):
    y = rng.integers(0, 3, 60)
    result = ig.fit_glm(families.categorical(3), X, y).raise_if_failed()
    residuals = special.softmax(X @ np.asarray(result.coefficients), 1) - np.eye(3)[y]
    np.testing.assert_allclose(X.T @ residuals, 0, atol=1e-10)
    np.testing.assert_allclose(result.coefficients.sum(1), 0, atol=1e-10)


@pytest.mark.thorough
def test_regression_with_domain_that_excludes_zero(x64):
    y = rng.gamma(3 + 0.5 * X[:, 1], 1e3)
    result = ig.fit_glm(families.gamma(), X, y).raise_if_failed()
    shape, negative_rate = (X @ np.asarray(result.coefficients)).T
    np.testing.assert_allclose(
        X.T @ (special.digamma(shape) - np.log(-negative_rate * y)), 0, atol=1e-8
    )
    np.testing.assert_allclose(X.T @ (shape / negative_rate + y) / y.sum(), 0, atol=1e-10)


@pytest.mark.thorough
def test_many_features_and_zero_exposure(x64):
    features, exposure = rng.normal(size=(900, 300)) / 20, rng.integers(0, 4, 900)
    y = rng.poisson(exposure * 2.0)
    result = ig.fit_glm(families.poisson(), features, y, offset=jnp.log(exposure), l2=0.1)
    b = np.asarray(result.raise_if_failed().coefficients[:, 0])
    np.testing.assert_allclose(
        features.T @ (exposure * np.exp(features @ b) - y), -0.1 * b, atol=1e-9
    )


@pytest.mark.thorough
def test_gradients_match_finite_differences(x64):
    def compute_squared_norm(features, l2):
        return (ig.fit_glm(families.bernoulli(), features, LABELS, l2=l2).coefficients ** 2).sum()

    v = rng.normal(size=X.shape)
    grad_features, grad_l2 = jax.grad(compute_squared_norm, (0, 1))(X, 0.5)
    finite_difference = (
        compute_squared_norm(X + 1e-5 * v, 0.5 + 1e-5)
        - compute_squared_norm(X - 1e-5 * v, 0.5 - 1e-5)
    ) / 2e-5
    assert_close((grad_features * v).sum() + grad_l2, finite_difference, 1e-6)


@pytest.mark.thorough
def test_failed_fit_does_not_affect_shared_gradient():
    def compute_gradient(other_features):
        return jax.grad(
            lambda l2: (
                ig.fit_glm(families.bernoulli(), [X, other_features], LABELS, l2=l2)
                .coefficients[0]
                .sum()
            )
        )(0.5)

    assert_close(compute_gradient(X * np.nan), compute_gradient(X))
