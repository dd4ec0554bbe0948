"""Projections with several local minima, and unsupported combinations of arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

pytestmark = pytest.mark.thorough

families = ig.families
NORMAL, REAL_LINE = families.normal(), ig.Interval(-np.inf, np.inf)


@pytest.mark.parametrize("size", [6, 400])
def test_mean_field_escapes_saddle_point_and_stays_in_initial_basin(size):
    """With all pairs coupled, m = tanh(2Jm). The uniform point is a saddle for J > ½."""
    spins = ig.independent(families.bernoulli(), size)

    def compute_magnetization(coupling, start):
        def compute_energy(eta):
            return coupling * (2 * eta - 1).sum() ** 2 / size

        solution = ig.e_project(
            spins, ig.ExpectedLogDensity(compute_energy), start=jnp.full(size, start)
        )
        return jnp.tanh(solution.theta / 2).mean()

    batched_value_and_grad = jax.jit(jax.vmap(jax.value_and_grad(compute_magnetization)))
    actual, slope = batched_value_and_grad(
        jnp.array([0.75, 0.75, 0.75, 0.25]), jnp.array([0.0, 0.3, -0.3, 2.0])
    )
    expected = optimize.brentq(lambda m: m - np.tanh(1.5 * m), 0.1, 1)
    signs = np.array([np.sign(actual[0]), 1, -1, 0])
    assert_close(actual, expected * signs)
    assert_close(slope, 2 * expected * (1 - expected**2) / (1 - 1.5 * (1 - expected**2)) * signs)


def test_curved_fit_covariance_matches_closed_form():
    """Hardy–Weinberg proportions: the allele count is binomial with 2n trials."""

    def embed_frequency(u):
        return jnp.log(jnp.array([u["p"] ** 2, 2 * u["p"] * (1 - u["p"]), (1 - u["p"]) ** 2]))

    result = ig.fit(
        families.categorical(3), [0, 1, 2], [10, 40, 50], ig.Curved(embed_frequency, {"p": 0.9})
    )
    assert_close(result.coordinates["p"], 0.3)
    assert_close(result.covariance, [[0.3 * 0.7 / 200]])


def test_curved_family_with_redundant_coordinates_and_invalid_initial_guess():
    def project_from_start(start):
        return ig.m_project(
            families.exponential(), [-6.0], ig.Curved(lambda u: -u[:1] * u[1:], start)
        )

    solution = jax.vmap(project_from_start)(jnp.array([[1.0, 1.0], [1e-3, 50.0], [1.0, -1.0]]))
    assert solution.status.tolist() == [0, 0, Status.INVALID_INPUT]
    assert_close(solution.theta[:2], [[-6.0]] * 2)


def test_improper_target_has_no_projection():
    def project_target(quadratic_coefficient):
        return ig.e_project(
            NORMAL, ig.ExpectedLogDensity(lambda eta: eta[0] + quadratic_coefficient * eta[1])
        )

    solution = jax.vmap(project_target)(jnp.array([-0.5, 0.5, 0.0, np.nan]))
    assert solution.status.tolist() == [0, *[Status.NO_SOLUTION] * 2, Status.INVALID_INPUT]


def test_local_search_in_balls_of_positive_zero_and_negative_radius():
    """The source is N(4, 1), and KL(N(1, 1)‖N(0, 1)) = ½."""
    source = ig.ExpectedLogDensity(lambda eta: 4 * eta[0] - eta[1] / 2)
    solution = ig.e_project(NORMAL, source, ig.KLBall([0.0, -0.5], [0.5, 0.0, -1.0]))
    assert solution.status.tolist() == [Status.SUCCESS, Status.SUCCESS, Status.NO_SOLUTION]
    assert_close(solution.theta[:2], [[1, -0.5], [0, -0.5]])


def test_constrained_m_projection_matches_empirical_likelihood():
    counts, class_values = np.array([5.0, 1, 0, 3, 2, 9]), np.arange(1.0, 7)
    targets = np.array([[3.0], [5.5], [7.0]])
    source = ig.Moments(counts / 20)
    solution = ig.m_project(
        families.categorical(6), source, ig.MeanConstraints([class_values], targets)
    )
    assert solution.converged.tolist() == [True, True, False]
    for theta, (target,) in zip(solution.theta[:2], targets, strict=False):
        residuals = class_values - target
        bracket = -1 / residuals.max() + 1e-9, -1 / residuals.min() - 1e-9
        multiplier = optimize.brentq(
            lambda r, residuals=residuals: counts @ (residuals / (1 + r * residuals)), *bracket
        )
        assert_close(
            ig.to_mean(families.categorical(6), theta), counts / 20 / (1 + multiplier * residuals)
        )


@pytest.mark.parametrize(
    "onto",
    [
        ig.MeanBounds([[1.0, 0.0]], upper=1.0),
        ig.KLBall([0.0, -0.5], 0.5),
        ig.Curved(lambda u: jnp.array([1 - u**2, -0.5]), 0.5),
    ],
    ids=lambda onto: type(onto).__name__,
)
def test_optax_optimizer_supports_each_set_type(onto):
    solution = ig.e_project(NORMAL, [4.0, -0.5], onto, solver=optax.adam(0.03))
    assert_close(solution.raise_if_failed().theta, [1, -0.5])


def test_flat_sets_satisfy_pythagorean_equality():
    rng, categorical = np.random.default_rng(0), families.categorical(7)
    (source, feasible_theta), rows = rng.normal(size=(2, 20, 7)), rng.normal(size=(3, 7))

    def compute_kl(p, q):
        return ig.kl_divergence(categorical, p, q)

    e_projection = ig.e_project(
        categorical, source, ig.MeanConstraints(rows, special.softmax(feasible_theta, 1) @ rows.T)
    )
    assert_close(
        compute_kl(feasible_theta, e_projection.theta) + e_projection.value,
        compute_kl(feasible_theta, source),
    )
    m_projection = ig.m_project(categorical, source, ig.NaturalAffine(rows.T, feasible_theta))
    assert_close(
        m_projection.value + compute_kl(m_projection.theta, feasible_theta),
        compute_kl(source, feasible_theta),
    )


@pytest.mark.parametrize(
    ("project", "source", "kwargs", "message"),
    [
        (ig.e_project, ig.Moments([0.0, 1.0]), {}, "density.*Use `m_project`"),
        (ig.e_project, ig.Samples([0.0, 1.0]), {}, "density.*Use `m_project`"),
        (ig.m_project, ig.ExpectedLogDensity(jnp.sum), {}, "means.*Use `e_project`"),
        (ig.m_project, jnp.sin, {}, "ig.Density"),
        (ig.m_project, ig.Density(jnp.sin, (0, 1)), {}, "ig.Interval"),
        (ig.m_project, ig.Density(jnp.atleast_1d, REAL_LINE), {}, "must return a scalar"),
        (ig.e_project, [0, -1], {"onto": ig.Curved(jnp.sin, 0.0)}, "must return one theta"),
        (ig.e_project, [0, -1], {"onto": ig.Curved(jnp.sin, 0.0), "start": [0, -1]}, "its own"),
        (ig.e_project, [0, -1], {"onto": ig.MeanBounds(lambda x: x[0] ** 2, 1.0)}, "linear"),
    ],
)
def test_unsupported_arguments_raise_descriptive_errors(project, source, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        project(NORMAL, source, **kwargs)
