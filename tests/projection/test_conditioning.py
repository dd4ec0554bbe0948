"""A projection does not depend on the units, origins, order or copies of its constraints.

Weights that are log-linear in the constrained columns are the exact projection.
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
SEEDS = range(4)
# Rounding the mean of a squared year 100 times moves the weights by more than this.
RTOL = 1e-6


def constrain_by_matrix(strata, stratum_count, columns, target):
    matrix = jnp.concatenate([jax.nn.one_hot(strata, stratum_count).T, columns])
    return ig.MeanConstraints(matrix, target)


def constrain_by_function(strata, stratum_count, columns, target):
    def compute_totals(weights):
        totals = jax.ops.segment_sum(weights, strata, stratum_count)
        return jnp.concatenate([totals, columns @ weights])

    return ig.MeanConstraints(compute_totals, target)


def constrain_by_bounds(strata, stratum_count, columns, target):
    matrix = constrain_by_matrix(strata, stratum_count, columns, target).linear
    return ig.MeanBounds(matrix, target, target)


@jax.jit(static_argnums=(0, 1))
def rake_weights(constrain, stratum_count, source, strata, columns, target):
    onto = constrain(strata, stratum_count, columns, target)
    return ig.e_project(families.categorical(source.size), source, onto)


class Survey:
    """Random rows with a stratum, a year, a timestamp and an income."""

    def __init__(self, seed, constrain, row_count, stratum_count):
        self.rng = rng = np.random.default_rng(seed)
        self.constrain, self.stratum_count = constrain, stratum_count
        self.strata = rng.permutation(row_count) % stratum_count
        self.years_since = rng.integers(-3, 4, row_count)
        time_scale = 10 ** rng.uniform(3, 7)
        time = np.round(rng.uniform(0, time_scale, row_count))
        year, income = self.years_since + 2017.0, np.round(rng.lognormal(10, 1, row_count))
        self.columns = np.array([year, year**2, time + 1.7e9, income, np.ones(row_count)])
        self.source = rng.normal(0, 0.3, row_count)
        self.tilt = rng.normal(0, 0.3, stratum_count)[self.strata] + time / time_scale
        self.tilt += 0.1 * self.years_since - 0.1 * self.years_since**2

    def solve_raking(self, target_error=0):
        """Returns the solution for randomly scaled and permuted columns, and the exact weights."""
        expected = special.softmax(self.source + self.tilt)
        scales, order = 2.0 ** self.rng.integers(-20, 20, 5), self.rng.permutation(5)
        columns = self.columns * scales[:, None]
        means = (columns * expected).sum(1) + target_error * scales
        target = np.r_[np.bincount(self.strata, expected, self.stratum_count), means[order]]
        args = self.source, self.strata, columns[order], target
        return rake_weights(self.constrain, self.stratum_count, *args), expected


def mark_thorough(*values):
    return pytest.param(values, marks=pytest.mark.thorough)


@pytest.fixture(
    name="surveys",
    params=[
        (constrain_by_matrix, 400, 10),
        (constrain_by_function, 1200, 120),  # Matrix-free.
        mark_thorough(constrain_by_function, 400, 10),
        mark_thorough(constrain_by_matrix, 1600, 255),  # More rows than a dense function may have.
        mark_thorough(constrain_by_bounds, 400, 10),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[2]}",
)
def build_surveys(request, x64):
    return [Survey(seed, *request.param) for seed in SEEDS]


def assert_raked(survey, status=Status.SUCCESS):
    solution, expected = survey.solve_raking()
    assert solution.status == status
    assert_allclose(special.softmax(np.asarray(solution.theta)), expected, rtol=RTOL)


def test_uncentered_columns_give_the_exact_weights(surveys):
    for survey in surveys:
        assert_raked(survey)


def test_duplicated_column_changes_nothing(surveys):
    for index, survey in enumerate(surveys):
        survey.columns[4] = 3 * survey.columns[index]
        assert_raked(survey)


def test_padded_rows_may_hold_zeros(surveys):
    for survey in surveys:
        survey.source[:40], survey.columns[:, :40] = -np.inf, 0
        assert_raked(survey)


def test_target_on_a_face_gives_boundary(surveys):
    for survey in surveys:
        # Two adjacent years give the least variance that their mean allows.
        survey.tilt[~np.isin(survey.years_since, [0, 1])] = -np.inf
        solution, expected = survey.solve_raking()
        assert solution.status == Status.BOUNDARY
        assert_close(special.softmax(np.asarray(solution.theta)), expected, 1e-5)


def test_contradictory_and_infeasible_targets_have_no_solution(surveys):
    for survey in surveys:
        negative_variance, _ = survey.solve_raking(target_error=np.array([0, -20, 0, 0, 0]))
        survey.columns[4] = survey.columns[0] + 3
        contradictory, _ = survey.solve_raking(target_error=np.array([0, 0, 0, 0, 1e-3]))
        assert negative_variance.status == contradictory.status == Status.NO_SOLUTION


@pytest.mark.thorough
def test_float32_logits_do_not_carry_the_constant_of_uncentered_columns():
    year = np.random.default_rng(0).integers(2015, 2021, 2400) * 1.0
    expected = special.softmax(0.1 * (year - 2017) - 0.1 * (year - 2017) ** 2)
    matrix, family = np.array([year, year**2]), families.categorical(2400)
    solution = ig.e_project(family, np.zeros(2400), ig.MeanConstraints(matrix, matrix @ expected))
    assert_allclose(ig.to_mean(family, solution.theta), expected, rtol=1e-5)
    assert_allclose(solution.coordinates, [0.1 + 0.2 * 2017, -0.1], rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("project", [ig.m_project, ig.e_project])
@pytest.mark.parametrize("kind", ["constraints", "affine"])
def test_every_pairing_and_its_gradient_ignore_the_origin(project, kind, x64):
    year, family = np.arange(-3.0, 4), families.categorical(7)
    source = np.random.default_rng(0).normal(size=7)
    probs = special.softmax(source + year / 5 - year**2 / 9)

    @jax.jit
    @jax.value_and_grad
    def compute_first_prob(source, matrix):
        onto = ig.NaturalAffine(matrix.T)
        if kind == "constraints":
            onto = ig.MeanConstraints(matrix, matrix @ probs)
        return jax.nn.softmax(project(family, source, onto).theta)[0]

    expected = compute_first_prob(source, np.array([year, year**2]))
    actual = compute_first_prob(source, np.array([year + 2017, (year + 2017) ** 2]))
    assert_close(np.r_[actual], np.r_[expected], RTOL)
