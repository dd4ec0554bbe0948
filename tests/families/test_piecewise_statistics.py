"""Statistics, base measures and densities with jumps, kinks and narrow peaks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close

KEY = jax.random.key(0)
EDGES = np.array([3, 3.001, 50, 50.01, 77])


def build_family(statistics, support, **options):
    return ig.Family.from_statistics(statistics, support, check_reference=False, **options)


def test_indicator_of_a_bin(x64):
    family = build_family(lambda x: ((x > 62) & (x < 65)) * 1.0, ig.Interval(0, 100))
    assert_allclose(ig.log_partition(family, [3.0]), np.log(97 + 3 * np.exp(3)), rtol=1e-10)


def test_gradient_in_the_position_of_a_jump(x64):
    """The initial mesh has a panel bound at 0.5."""

    def compute_log_partition(position):
        return ig.log_partition(build_family(lambda x: x > position, ig.Interval(0, 1)), [2.0])

    positions = np.array([0.3, 0.5, 0.5 + 1e-14, 1e-9, 1e-30, 2])
    expected = (1 - np.e**2) / (positions + (1 - positions) * np.e**2) * (positions < 1)
    assert_allclose(jax.vmap(jax.grad(compute_log_partition))(positions), expected, rtol=1e-9)


def test_indicators_of_single_and_distant_counts(x64):
    def compute_statistics(x):
        return jnp.stack([x, x == 100, x == 10**6, (x > 700) & (x < 704)])

    theta = np.array([[-0.01, 6, 0, 0], [-0.01, 6, 10_003, 5]])
    log_masses = jax.vmap(compute_statistics)(np.r_[:5000, 10.0**6]) @ theta.T
    actual = ig.log_partition(build_family(compute_statistics, ig.Counts()), theta)
    assert_allclose(actual, special.logsumexp(log_masses, 0), rtol=1e-10)


def test_heaped_counts_at_any_scale(x64):
    family = build_family(lambda x: jnp.stack([x, x % 5 == 0, x % 10 == 0]), ig.Counts())
    slopes, residues = np.array([-2, -1e-2, -1e-6]), np.arange(10)
    log_masses = slopes[:, None] * residues + (residues % 5 == 0) + 2 * (residues == 0)
    expected = special.logsumexp(log_masses, 1) - np.log(-np.expm1(10 * slopes))
    actual = ig.log_partition(family, [[slope, 1, 2] for slope in (*slopes, 0)])
    assert_allclose(actual, [*expected, np.nan], rtol=1e-10)


@pytest.mark.thorough
def test_histogram_has_exact_derivatives_in_its_edges(x64):
    theta = jnp.array([0.0, 9, 1, 7, 0, -1])

    def compute_log_partition(scale):
        def compute_statistics(x):
            return jax.nn.one_hot(jnp.digitize(x, EDGES * scale[0] ** 2), 6)

        return ig.log_partition(build_family(compute_statistics, ig.Interval(0, scale[1])), theta)

    def compute_expected(scale):
        return jnp.log(jnp.diff(jnp.r_[0, EDGES * scale[0] ** 2, scale[1]]) @ jnp.exp(theta))

    scale = jnp.array([1.1, 100.0])
    assert_close(jax.hessian(compute_log_partition)(scale), jax.hessian(compute_expected)(scale))


@pytest.mark.thorough
def test_narrow_bin_of_incomes(x64):
    """The density is exponential with mean 30,000, times e^θ within 0.5 of ``center``."""

    def build_income_family(center):
        return build_family(
            lambda x: jnp.abs(x - center) < 0.5, ig.Interval(0), log_base_measure=lambda x: -x / 3e4
        )

    center, theta = 52_345.0, np.array([11.0])
    family, exponential = build_income_family(center), stats.expon(scale=3e4)
    bin_mass = exponential.sf(center - 0.5) * -np.expm1(-1 / 3e4)
    total = 1 + bin_mass * np.expm1(theta[0])
    probability = bin_mass * np.exp(theta[0]) / total
    mean = (3e4 + center * (total - 1)) / total
    expected_entropy = np.log(3e4 * total) - theta[0] * probability + mean / 3e4
    assert_close(ig.entropy(family, theta), expected_entropy)

    samples, tangents = jax.jvp(
        lambda center: ig.sample(KEY, build_income_family(center), theta, 4000), (center,), (1.0,)
    )
    is_in_bin = np.abs(samples - center) < 0.5
    assert is_in_bin.mean() == pytest.approx(probability, abs=0.03)
    assert_allclose(tangents[is_in_bin], 1, rtol=1e-3)


@pytest.mark.thorough
def test_staircase_triangle_and_gaussian_peak(x64):
    def compute_statistics(x):
        triangle = jax.nn.relu(1 - jnp.abs(x - 30.5) / 0.01)
        return jnp.stack([jnp.floor(x), triangle, jnp.exp(-(((x - 7.3) / 1e-4) ** 2) / 2)])

    z = np.linspace(-12, 12, 2401)
    expected = 1 / -np.expm1(-0.1) + np.exp(-3) * 0.02 * (np.expm1(8) / 8 - 1)
    expected += np.exp(-0.7) * 1e-6 * np.expm1(9 * np.exp(-(z**2) / 2)).sum()
    actual = ig.log_partition(
        build_family(compute_statistics, ig.Interval(0)), [[-0.1, 8, 9], [-1e-5, 0, 0]]
    )
    assert_allclose(actual, [np.log(expected), np.nan], rtol=1e-9)


@pytest.mark.thorough
def test_counts_without_a_short_period_are_summed_term_by_term(x64):
    family = build_family(lambda x: jnp.stack([x, x % 1000 == 7]), ig.Counts())
    expected = np.log(1 / -np.expm1(-1e-3) + np.exp(-7e-3) * np.expm1(5) / -np.expm1(-1))
    assert_allclose(ig.log_partition(family, [[-1e-3, 5], [-1e-6, 5]]), [expected, np.nan], 1e-10)


@pytest.mark.thorough
def test_samples_of_heaped_counts():
    family = build_family(
        lambda x: jnp.stack([x, x % 2]), ig.Counts(), log_base_measure=lambda x: -gammaln(x + 1)
    )
    samples = ig.sample(KEY, family, [np.log(1e4), 1.0], 2000)
    assert (samples % 2).mean() == pytest.approx(special.expit(1), abs=0.04)
    assert stats.kstest(samples, stats.norm(1e4, 100).cdf).pvalue > 1e-3


@pytest.mark.thorough
def test_projection_of_a_narrow_window_has_a_gradient_in_its_position(x64):
    def compute_outputs(ends):
        source = ig.Tilted(
            [0.0, -0.5], lambda x: jnp.where((ends[0] < x) & (x < ends[1]), 0, -np.inf)
        )
        return ig.m_project(ig.families.normal(), source).log_normalizer

    ends = np.array([2.0, 2.001])
    mass = stats.norm.sf(ends[0]) - stats.norm.sf(ends[1])
    value, gradient = jax.value_and_grad(compute_outputs)(ends)
    assert_close(value, np.log(mass))
    assert_close(gradient, np.array([-1, 1]) * stats.norm.pdf(ends) / mass)


def test_integers_beyond_int32():
    family = build_family(lambda x: x / 1e9, ig.Finite([10**9, 5 * 10**9 + 1]))
    assert_allclose(ig.to_mean(family, [0.0]), [3], rtol=1e-5)
    log_probs = ig.log_prob(family, [0.0], [5 * 10**9 + 1, 5 * 10**9 + 2, 10**9 + 1])
    assert_allclose(log_probs, [-np.log(2), -np.inf, -np.inf], rtol=1e-5)


def test_interval_of_timestamps():
    start = 5_000_000_000
    family = build_family(lambda x: x - start, ig.Interval(start, start + 60))
    log_probs = ig.log_prob(family, [0.0], [start - 1, start, start + 60, start + 61])
    assert_allclose(log_probs, [-np.inf, -np.log(60), -np.log(60), -np.inf], rtol=1e-5)
