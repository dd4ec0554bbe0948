"""Adaptive quadrature locates the probability mass of a density, or reports a failure status."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, log_ndtr
from scipy import special, stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

pytestmark = pytest.mark.thorough

families = ig.families
NORMAL, REAL_LINE = families.normal(), ig.Interval(-np.inf, np.inf)


def project_densities(family, log_density, support, *parameters, project=ig.m_project):
    def project_row(*row):
        return project(family, ig.Density(lambda x: log_density(x, *row), support))

    return jax.vmap(project_row)(*(jnp.asarray(np.asarray(x, float)) for x in parameters))


def assert_normal_moments(theta, mean, variance):
    """The tolerance on the mean scales with the standard deviation and the rounding error of θ."""
    theta, tolerance = np.asarray(theta, float), 1e-8 if theta.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(-0.5 / theta[:, 1], variance, rtol=tolerance)
    error = np.abs(-0.5 * theta[:, 0] / theta[:, 1] - mean)
    assert (error <= tolerance * (np.sqrt(variance) + np.abs(mean) / 100)).all()


def test_concentrated_distant_and_multimodal_densities(x64):
    loc1, scale1, loc2, scale2 = np.array(
        [
            (30, 0.01, 30, 0.01),
            (1e6, 1, 1e6, 1),
            (-1e-9, 1e-12, -1e-9, 1e-12),
            (3, 1e12, 3, 1e12),
            (0, 1, 30, 0.01),
            (0, 1, 1e4, 0.01),
            (-500, 1e-3, 700, 1e-3),
            (0, 1e-6, 0, 1e3),
            (40, 5, 90, 5),
            (1e5, 1, 1.001e5, 1),
        ]
    ).T

    def compute_log_mixture(x, a, s, b, t):
        return jnp.logaddexp(
            jax.scipy.stats.norm.logpdf(x, a, s), jax.scipy.stats.norm.logpdf(x, b, t)
        )

    solution = project_densities(
        NORMAL, compute_log_mixture, REAL_LINE, loc1, scale1, loc2, scale2
    ).raise_if_failed()
    variance = (scale1**2 + scale2**2) / 2 + (loc1 - loc2) ** 2 / 4
    assert_normal_moments(solution.theta, (loc1 + loc2) / 2, variance)
    np.testing.assert_allclose(solution.log_normalizer, np.log(2), rtol=1e-8)
    assert (solution.value[:4] < 1e-9).all()


def test_heavy_tails_converge_or_report_failure(dtype):
    df, loc = np.array([(3, 0), (2.5, 1e3), (2, 0), (2, 1e6), (1, 0), (-0.5, 0), (np.nan, 0)]).T

    def compute_log_student_t(x, df, loc):
        return -(df + 1) / 2 * jnp.log1p((x - loc) ** 2 / jnp.abs(df))

    solution = project_densities(NORMAL, compute_log_student_t, REAL_LINE, df, loc)
    assert solution.status.tolist() == [0, 0, *[Status.NOT_CONVERGED] * 4, Status.INVALID_INPUT]
    assert_normal_moments(solution.theta[:2], loc[:2], np.array([3.0, 5.0]))
    assert np.isnan(solution.theta[2:]).all()


def test_skewed_and_singular_densities_on_a_half_line(x64):
    shape, rate = np.array([(0.1, 1), (0.5, 1e-8), (2, 1e9), (1e4, 3), (0.005, 1)]).T
    solution = project_densities(
        families.gamma(),
        lambda x, a, b: (a - 1) * jnp.log(x) - b * x,
        ig.Interval(0, np.inf),
        shape,
        rate,
    )
    np.testing.assert_allclose(solution.theta[:4], np.stack([shape, -rate], 1)[:4], rtol=1e-8)
    assert_close(solution.log_normalizer[:4], (special.gammaln(shape) - shape * np.log(rate))[:4])
    assert solution.status[4] == Status.NOT_CONVERGED  # 3% of the mass is below 1e-300.


def test_singularities_at_interval_endpoints():
    a, b = np.array([(0.5, 0.5), (0.2, 3), (1e3, 2)]).T
    solution = project_densities(
        families.beta(),
        lambda x, a, b: (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x),
        ig.Interval(0, 1),
        a,
        b,
    )
    assert_close(solution.theta, np.stack([a, b], 1))


def test_summation_over_count_support(x64):
    def compute_log_negative_binomial(k, n, p):
        return gammaln(k + n) - gammaln(k + 1) + k * jnp.log1p(-p)

    n, p = np.array([(3, 0.5), (1, 1e-6), (1e5, 0.5), (0.01, 0.999), (2, 0)]).T
    solution = project_densities(
        families.poisson(), compute_log_negative_binomial, ig.Counts(), n, p
    )
    np.testing.assert_allclose(np.exp(solution.theta[:4, 0]), (n * (1 - p))[:4] / p[:4], rtol=1e-8)
    assert solution.status[4] == Status.NOT_CONVERGED


def test_gradient_wrt_interval_endpoints():
    def compute_scalar_output(endpoints):
        solution = ig.m_project(NORMAL, ig.Density(lambda x: 0.0, ig.Interval(*endpoints)))
        return -0.5 / solution.theta[1] + solution.log_normalizer

    assert_close(
        jax.grad(compute_scalar_output)(jnp.array([1.0, 4.0])), np.array([-1, 1]) * (3 / 6 + 1 / 3)
    )


def test_finite_support_with_lookup_table_density():
    probs = np.array([0.5, 0.3, 0.2, 0.0])
    with np.errstate(divide="ignore"):
        table = jnp.asarray(np.log(7 * probs))
    source = ig.Density(lambda k: table[k], ig.Finite([0, 1, 2, 3]))
    for project in (ig.m_project, ig.e_project):
        solution = project(families.categorical(4), source).raise_if_failed()
        assert_close(ig.to_mean(families.categorical(4), solution.theta), probs)
        assert solution.theta[3] == -np.inf
        assert_close(solution.log_normalizer, np.log(7))


def test_custom_quadrature_rule_in_two_dimensions():
    axis, covariance = np.linspace(-9, 9, 61), np.array([[1.0, 0.6], [0.6, 2.0]])
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    rule = ig.Quadrature(grid, np.full(len(grid), 2 * np.log(0.3)))
    source = ig.Density(lambda x: -(x - 0.5) @ np.linalg.inv(covariance) @ (x - 0.5) / 2, rule)
    family = families.multivariate_normal(2)
    for project in (ig.m_project, ig.e_project):
        standard_params = family.to_params(project(family, source).theta)
        assert_close(standard_params["loc"], [0.5, 0.5])
        assert_close(standard_params["covariance_matrix"], covariance)


def test_probit_sites_match_closed_form_across_scales_and_tails(dtype):
    rng = np.random.default_rng(0)
    scale = 10 ** rng.uniform(-3, 3, 300)
    loc, y = (
        rng.uniform(-20, 20, 300) * np.sqrt(1 + scale**2) ** rng.integers(2, size=300),
        rng.choice([-1, 1], 300),
    )
    theta = np.stack([loc, -0.5 + 0 * loc], 1).astype(dtype) / (scale**2)[:, None].astype(dtype)

    def compute_log_probit(x, y):  # Below −20, the default log_ndtr is only accurate to 1e-9.
        return jnp.where(y * x > -20, log_ndtr(y * x), log_ndtr(y * x, series_order=12))

    solution = ig.m_project(NORMAL, ig.Tilted(theta, compute_log_probit, (y,))).raise_if_failed()
    variance = -0.5 / theta[:, 1].astype(float)
    mean = theta[:, 0] * variance
    z = y * mean / np.sqrt(1 + variance)
    hazard = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
    shift = variance * hazard / np.sqrt(1 + variance)
    assert_normal_moments(solution.theta, mean + y * shift, variance - shift**2 * (1 + z / hazard))
    assert_close(solution.log_normalizer, special.log_ndtr(z))


def test_indicator_factors_match_truncated_normal(x64):
    low, high = np.array([(0.3, np.inf), (-1, 0.7), (8, np.inf), (1, -1)]).T
    source = ig.Tilted(
        [0.0, -0.5], lambda x, a, b: jnp.where((a < x) & (x < b), 0, -np.inf), (low, high)
    )
    solution = ig.m_project(NORMAL, source)
    assert_normal_moments(solution.theta[:3], *stats.truncnorm.stats(low[:3], high[:3]))
    assert not solution.converged[3]


@pytest.mark.parametrize(
    ("family", "theta", "log_factor", "theta_increment"),
    [
        (families.gamma(), [[0.5, -2], [1e4, -1e-3]], lambda x: 3 * jnp.log(x) - x, [3, -1]),
        (families.poisson(), [[-3], [12]], lambda k: 0.5 * k, [0.5]),
    ],
    ids=["gamma", "poisson"],
)
def test_conjugate_factor_adds_to_theta(family, theta, log_factor, theta_increment):
    solution = ig.m_project(family, ig.Tilted(theta, log_factor))
    assert_close(solution.theta, np.add(theta, [theta_increment]))
    psi = ig.log_partition(family, np.array([np.add(theta, [theta_increment]), theta]))
    assert_close(solution.log_normalizer, psi[0] - psi[1])


def test_failed_site_can_be_masked():
    def compute_loss(gain, data):
        source = ig.Tilted([0.0, -0.5], lambda x, y: gain * x * jnp.sqrt(y), (data,))
        solution = ig.m_project(NORMAL, source)
        return jnp.where(solution.converged, solution.theta[:, 0] + solution.value, 0).sum()

    assert_close(jax.grad(compute_loss)(0.5, jnp.array([4.0, -1.0, np.nan])), 2.0)


def test_e_projection_of_bounded_density_onto_normals_has_no_solution():
    """The KL is infinite, unless the interval truncates only tails of negligible mass."""
    source = ig.Density(lambda x: -(jnp.abs(x / 20) ** 2), ig.Interval([0, -300], [10, 300]))
    solution = ig.e_project(NORMAL, source)
    assert solution.status.tolist() == [Status.NO_SOLUTION, Status.SUCCESS]
    assert_close(solution.theta[1], [0, -1 / 400])


def test_mass_outside_the_family_support_is_invalid():
    solution = ig.m_project(
        families.exponential(), ig.Density(lambda x: 0.0, ig.Interval([-1, 0], 2))
    )
    assert solution.status.tolist() == [Status.INVALID_INPUT, Status.SUCCESS]
