"""A status is a checked claim, also where the Fisher matrix is nearly singular."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose
from scipy import special, stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families = ig.families


def sample_timestamps(size, delays):
    """Returns a data set for each delay, which is the mean lag of column 1 behind column 0."""
    rng = np.random.default_rng(0)
    x = 1.7e9 + rng.uniform(0, 86400 * 30, (len(delays), 500, size))
    x[..., 1] = x[..., 0] + np.array(delays)[:, None] * rng.exponential(size=500)
    return x


@pytest.mark.parametrize(
    ("size", "use_hints"),
    [
        (2, True),
        pytest.param(3, False, marks=pytest.mark.thorough),
        pytest.param(22, True, marks=pytest.mark.thorough),  # Matrix-free.
    ],
)
def test_correlated_timestamps_are_fitted_and_collinear_ones_are_not(size, use_hints, x64):
    family, x = families.multivariate_normal(size), sample_timestamps(size, [3600, 60, 0])
    result = ig.fit(family if use_hints else family.replace(guess=None), x)
    assert result.status.tolist() == [Status.SUCCESS, Status.SUCCESS, Status.NO_SOLUTION]
    for i in range(2):
        # Regressing on the differences, which are exact, avoids the ill-conditioning.
        differences = np.c_[x[i, :, 0] - x[i, :, 1], x[i, :, 1:] - 1.7e9]
        precision = np.linalg.inv(np.cov(differences.T, bias=True))[0, 0]
        assert_allclose(result.theta[i, size], -precision / 2, rtol=1e-6)
        assert_allclose(result.covariance[i, size, size], precision**2 / 2 / 500, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2, 22])
def test_gradient_of_an_ill_conditioned_fit(size, x64):
    x = sample_timestamps(size, [60])[0] - 1.7e9

    def compute_log_precision(scale):
        return jnp.log(-ig.fit(families.multivariate_normal(size), scale * x).theta[size])

    assert_allclose(jax.grad(compute_log_precision)(1.0), -2, rtol=1e-6)


def compute_truncated_normal_psi(theta):
    precision = -2 * theta[1]
    quadratic = theta[0] ** 2 / precision - jnp.log(precision)
    return quadratic / 2 + log_ndtr(theta[0] / precision**0.5)


def get_truncated_normal_members():
    """Returns θ and η of normals on x > 0, with modes up to 4 standard deviations outside."""
    lower, scale = (x.ravel() for x in np.meshgrid([-3, 0, 1, 3, 4], 10.0 ** np.arange(-2, 4)))
    source = stats.truncnorm(lower, np.inf, loc=-lower * scale, scale=scale)
    theta = np.c_[-lower / scale, -0.5 / scale**2]
    return theta, np.c_[source.mean(), source.var() + source.mean() ** 2]


def test_truncated_normal_is_solved_unless_its_tail_is_too_heavy(x64):
    expected, eta = get_truncated_normal_members()
    family = ig.Family(compute_truncated_normal_psi, [0, -0.5])
    # No member has a standard deviation above its mean.
    solution = ig.m_project(family, ig.Moments(np.r_[eta, [[1, 3]]]))
    assert (solution.status[:-1] == Status.SUCCESS).all()
    assert not solution.converged[-1]
    assert_close(solution.theta[:-1], expected)


@pytest.mark.thorough
def test_stall_at_an_oblique_boundary_is_no_evidence(x64):
    expected, eta = get_truncated_normal_members()
    rotation = np.array([[0.6, -0.8], [0.8, 0.6]])
    family = ig.Family(lambda u: compute_truncated_normal_psi(rotation @ u), [-0.4, -0.3])
    solution = ig.m_project(family, ig.Moments(eta @ rotation))
    assert np.isin(solution.status, [Status.SUCCESS, Status.NOT_CONVERGED]).all()
    is_solved = np.asarray(solution.converged)
    assert is_solved.any()
    assert_close(solution.theta[is_solved], (expected @ rotation)[is_solved], 1e-6)


@pytest.mark.thorough
def test_direction_of_tiny_variance_is_not_taken_for_a_null_direction(x64):
    year = np.arange(2014.0, 2019)
    statistics = np.c_[np.ones(5), year, year**2]
    family = ig.Family(lambda theta: jnp.exp(jnp.dot(statistics, theta)).sum(), np.zeros(3))
    rates = special.softmax(0.3 * (year - 2016) - 0.2 * (year - 2016) ** 2)
    solution = ig.m_project(family, ig.Moments(rates @ statistics))
    assert solution.status == Status.SUCCESS
    assert_allclose(solution.theta[2], -0.2, rtol=1e-6)
