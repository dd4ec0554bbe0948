"""Families built from statistics or from other families, compared with closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close

families, KEY = ig.families, jax.random.key(0)
from_statistics = ig.Family.from_statistics


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("built_in_family", "theta"),
    [
        (families.normal(), [[3.0, -0.5], [3e5, -5e3], [1e-7, -1e-12], [0.0, 0.1]]),
        (families.gamma(), [[0.1, -1.0], [5e3, -1e-3], [-0.1, -1.0]]),
        (families.laplace(0.3), [[-2.0], [-1e3], [0.0]]),
        (families.poisson(), [[-30.0], [1.0], [12.0], [40.0]]),
    ],
    ids=lambda x: repr(x) if isinstance(x, ig.Family) else "",
)
def test_numerical_psi_matches_built_in_family_or_is_nan(built_in_family, theta, x64):
    """The last row of ``theta`` is outside the domain, or outside the summation range."""
    family = from_statistics(
        built_in_family.sufficient_statistics,
        built_in_family.support,
        log_base_measure=built_in_family.log_base_measure,
        reference=built_in_family.reference,
    )
    for function in (ig.log_partition, ig.fisher_information):
        actual, expected = (
            function(g, theta).reshape(len(theta), -1) for g in (family, built_in_family)
        )
        assert_close(actual[:-1], expected[:-1])
        assert np.isnan(actual[-1]).all()


@pytest.mark.thorough
def test_samples_and_entropy_of_bimodal_density(x64):
    family = from_statistics(
        lambda x: jnp.stack([x, x**2, x**4]), ig.Interval(), reference=[0, 0, -1]
    )
    theta, grid = jnp.array([0.3, 8.0, -2.0]), np.linspace(-4, 4, 80_001)
    probabilities = special.softmax(np.c_[grid, grid**2, grid**4] @ theta)
    samples, tangents = jax.jvp(lambda t: ig.sample(KEY, family, t, 5000), (theta,), (jnp.ones(3),))
    assert stats.kstest(samples, lambda x: np.interp(x, grid, probabilities.cumsum())).pvalue > 1e-3
    perturbed_samples = ig.sample(KEY, family, theta + 1e-7, 5000)
    np.testing.assert_allclose(tangents, (perturbed_samples - samples) / 1e-7, rtol=1e-3, atol=1e-6)
    assert_close(ig.entropy(family, theta), stats.entropy(probabilities) + np.log(1e-4))


def test_finite_support_matches_enumeration():
    states = np.array(list(itertools.product([-0.1, 0.1], repeat=8)))
    family = from_statistics(lambda s: jnp.stack([s.sum(), s[0] * s[1]]), ig.Finite(states))
    log_probs = special.log_softmax(np.c_[states.sum(1), states[:, 0] * states[:, 1]] @ [3, 50])
    assert_close(ig.log_prob(family, [3, 50], np.float32(states)), log_probs)
    assert (ig.log_prob(family, [3, 50], states + 0.01) == -np.inf).all()
    assert_close(ig.entropy(family, [3, 50]), stats.entropy(np.exp(log_probs)))
    samples = ig.sample(KEY, family, [3, 50], 4000)
    assert samples.sum(1).mean() == pytest.approx(np.exp(log_probs) @ states.sum(1), abs=0.02)


def test_gradient_wrt_lookup_table_of_statistics():
    table = jnp.array([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])

    def compute_log_prob(table):
        return ig.log_prob(from_statistics(lambda x: table[x], ig.Finite(range(3))), [0.5, -1.0], 1)

    expected = jax.grad(lambda table: jax.nn.log_softmax(table @ jnp.array([0.5, -1.0]))[1])(table)
    assert_close(jax.grad(compute_log_prob)(table), expected)


def test_transformed_and_restricted_families_match_scipy():
    softplus_normal = ig.transformed(
        families.normal(), jax.nn.softplus, lambda y: jnp.log(jnp.expm1(y))
    )
    expected = stats.norm.logpdf(np.log(np.expm1(2))) - np.log1p(-np.exp(-2))
    np.testing.assert_allclose(
        ig.log_prob(softplus_normal, [0, -0.5], [2, -1]), [expected, -np.inf], 1e-6
    )
    erlang = ig.restricted(families.gamma(), lambda u: jnp.array([3.0, u[0]]), [-1.0])
    assert_close(ig.log_prob(erlang, [-2.0], 1.5), stats.gamma(3, scale=0.5).logpdf(1.5))
    assert_close(ig.entropy(erlang, [-2.0]), stats.gamma(3, scale=0.5).entropy())


def test_low_variance_log_normal_fit_matches_scipy(x64):
    x = np.exp(20 + 1e-5 * np.random.default_rng(0).normal(size=50))
    solution = ig.fit(families.log_normal(), x)
    reference = stats.lognorm(np.log(x).std(), scale=np.exp(np.log(x).mean()))
    assert_close(solution.log_likelihood, reference.logpdf(x).sum())
    assert_close(ig.entropy(families.log_normal(), solution.theta), reference.entropy())


def test_invalid_calls_raise_descriptive_errors():
    with pytest.raises(ValueError, match="limit is 134,217,728"):
        ig.Finite(range(10**12))
    with pytest.raises(ValueError, match="limit is 134,217,728"):
        from_statistics(lambda x: x * jnp.ones(10**5), ig.Finite(np.arange(10**4)))
    with pytest.raises(ValueError, match="not finite at the reference"):
        from_statistics(lambda x: x, ig.Counts())
    with pytest.raises(ValueError, match="must be affine"):
        ig.restricted(families.normal(), lambda u: jnp.array([u[0], -(u[0] ** 2)]), [1.0])
