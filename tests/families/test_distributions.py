"""The density, entropy, moments and samples of each family, compared with SciPy."""

import inspect

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close
from tests.registry import REGISTRY, parametrize_all_distributions, parametrize_families

families = ig.families
KEY, SAMPLE_COUNT = jax.random.key(0), 20_000


def sample_distribution(entry):
    theta = entry.sample_points(8, 1, 1, "float64")[0]
    standard_params = entry.family.to_params(theta)
    return (
        theta,
        standard_params,
        entry.make_reference(**{key: np.asarray(value) for key, value in standard_params.items()}),
    )


def compute_statistics(family, x):
    return jax.vmap(lambda x: jnp.atleast_1d(family.sufficient_statistics(x)))(x * 1.0)


@parametrize_all_distributions
def test_density_entropy_and_standard_parameters_match_scipy(entry, x64):
    theta, standard_params, reference = sample_distribution(entry)
    x = reference.rvs(size=20, random_state=0)
    expected = (
        reference.logpmf(x) if hasattr(reference, "pmf") else [reference.logpdf(row) for row in x]
    )
    assert_close(ig.log_prob(entry.family, theta, x), expected)
    assert_close(
        ig.log_prob(entry.family, entry.family.from_params(**standard_params), x), expected
    )
    assert_close(ig.entropy(entry.family, theta), reference.entropy())


@parametrize_all_distributions
def test_samples_and_moments_match_scipy(entry, x64):
    theta, _, reference = sample_distribution(entry)
    actual, expected = (
        ig.sample(KEY, entry.family, theta, SAMPLE_COUNT),
        reference.rvs(size=SAMPLE_COUNT, random_state=0),
    )
    assert actual.shape == expected.shape
    for a, b in zip(
        *(np.reshape(x, (SAMPLE_COUNT, -1)).T for x in (actual, expected)), strict=True
    ):
        assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4
    for t in (np.asarray(compute_statistics(entry.family, x)) for x in (actual, expected)):
        assert (np.abs(t.mean(0) - ig.to_mean(entry.family, theta)) <= 4.5 * stats.sem(t)).all()


DISCRETE_FAMILIES = {
    "bernoulli",
    "binomial",
    "categorical",
    "conway_maxwell_poisson",
    "geometric",
    "ising",
}
DISCRETE_FAMILIES |= {"logarithmic", "multinomial", "negative_binomial", "poisson"}


@parametrize_families(
    [name for name in families.__all__ if name not in DISCRETE_FAMILIES], quick_names=["gamma"]
)
def test_pathwise_derivative_of_samples_matches_fisher_matrix(entry, x64):
    """The derivative of E[t] along v is the Fisher matrix times v."""
    theta = sample_distribution(entry)[0]
    v = theta * np.cos(np.arange(theta.size))
    _, tangents = jax.jit(
        lambda theta: jax.jvp(
            lambda theta: compute_statistics(
                entry.family, ig.sample(KEY, entry.family, theta, SAMPLE_COUNT)
            ),
            (theta,),
            (v,),
        )
    )(theta)
    expected = ig.fisher_information(entry.family, theta) @ v
    assert (
        np.abs(tangents.mean(0) - expected)
        <= 4.5 * stats.sem(tangents) + 1e-9 * np.abs(expected).max()
    ).all()


@pytest.mark.parametrize("name", families.__all__)
def test_equal_arguments_construct_equal_families(name):
    special_arguments = {
        "ising": ([(0, 1)],),
        "multinomial": (3, 7),
        "multivariate_normal_known_covariance": ([[2]],),
    }
    make_family = getattr(families, name)
    arguments = special_arguments.get(name, (3,) * len(inspect.signature(make_family).parameters))
    assert make_family(*arguments) == make_family(*arguments)


def test_entropy_avoids_catastrophic_cancellation(dtype):
    assert_close(ig.entropy(families.gamma(), jnp.array([1e8, -1.0])), 10.629278901847522)
    low_variance_theta = families.normal().from_params(loc=2.0**30, scale=0.5)
    assert_close(ig.entropy(families.normal(), low_variance_theta), stats.norm(0, 0.5).entropy())
    logits = jnp.array([0.0, -60.0, -jnp.inf])
    assert_close(ig.entropy(families.categorical(3), logits), 61 * np.exp(-60))


@pytest.mark.thorough
def test_entropies_of_count_distributions(x64):
    rates = np.array([1e-20, 3.0, 1e6, 0.0])
    asymptotic_entropy = np.log(2 * np.pi * np.e * 1e6) / 2 - 1 / 12e6
    expected = [1e-20 * (1 + np.log(1e20)), stats.poisson(3).entropy(), asymptotic_entropy, 0]
    actual = ig.entropy(families.poisson(), families.poisson().from_params(rate=rates))
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    probs = np.array([1e-5, 0.3, 0.9999])
    expected = [special.entr(stats.binom(10**5, p).pmf(np.arange(10**5 + 1))).sum() for p in probs]
    assert_close(
        ig.entropy(families.binomial(10**5), special.logit(probs)[:, None])[:, None],
        np.c_[expected],
    )
    logits = np.log(np.stack([probs, 1 - probs], 1))
    assert_close(ig.entropy(families.multinomial(2, 10**5), logits)[:, None], np.c_[expected])


def test_gamma_entropy_gradient_matches_mpmath(x64):
    a = mp.mpf(10**8)
    actual = jax.grad(lambda theta: ig.entropy(families.gamma(), theta))(jnp.array([1e8, -1e8]))
    assert_close(actual, [1 + (1 - a) * mp.polygamma(1, a), 1e-8])


def test_wishart_kl_with_few_degrees_of_freedom(dtype):
    family = families.wishart(2)
    p, q = family.from_params(concentration=[1.25, 1.5], scale_matrix=[[2, 0.5], [0.5, 1]])
    assert_close(ig.kl_divergence(family, p, q), 0.34120580157068898)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "standard_params", "make_reference"),
    [
        (families.poisson(), {"rate": [0.3, 9.9, 10.1, 1e12]}, lambda rate: stats.poisson(rate)),
        (families.binomial(10**9), {"probs": [1e-9, 0.4]}, lambda probs: stats.binom(10**9, probs)),
        (
            families.gamma(),
            {"concentration": [0.05, 1e9], "rate": [1, 1]},
            lambda a, _: stats.gamma(a),
        ),
        (
            families.conway_maxwell_poisson(),
            {"rate": [1e6, 50], "dispersion": [1, 1]},
            lambda rate, _: stats.poisson(rate),
        ),
        (
            families.von_mises(),
            {"loc": [0, 0, 0], "concentration": [0, 30, 1e7]},
            lambda _, k: stats.vonmises(k),
        ),
    ],
    ids=lambda x: repr(x) if isinstance(x, ig.Family) else "",
)
def test_samples_with_extreme_parameters_match_scipy(family, standard_params, make_reference, x64):
    samples = np.asarray(
        ig.sample(KEY, family, family.from_params(**standard_params), SAMPLE_COUNT)
    )
    for actual, *parameters in zip(samples.T, *standard_params.values(), strict=True):
        assert (
            stats.ks_2samp(
                actual, make_reference(*parameters).rvs(SAMPLE_COUNT, random_state=0)
            ).pvalue
            > 1e-4
        )


def test_samples_lie_in_open_support_and_invalid_rows_are_isolated():
    theta = jnp.array([[1e-3, 1e-3], [-1.0, 1.0]])
    samples = ig.sample(KEY, families.beta(), theta, (10, 100))
    assert samples.shape == (10, 100, 2)
    assert np.isfinite(ig.log_prob(families.beta(), theta[0], samples[..., 0])).all()
    assert np.isnan(samples[..., 1]).all()


def test_simplex_support_allows_only_rounding_error_in_the_sum():
    x = np.float32([[0.1, 0.2, 0.7], [0.1, 0.2, 0.701], [0.1, 0.2, 0.699]])
    actual = ig.log_prob(families.dirichlet(3), [2.0, 3.0, 4.0], x)
    assert_close(actual[0], stats.dirichlet([2, 3, 4]).logpdf([0.1, 0.2, 0.7]))
    assert np.isneginf(actual[1:]).all()


def test_product_samples_have_independent_components():
    entry = REGISTRY["product"]
    samples = ig.sample(jax.random.PRNGKey(0), entry.family, entry.family.reference, SAMPLE_COUNT)
    np.testing.assert_allclose(np.cov(samples.T), np.eye(3), atol=0.05)


def test_invalid_calls_raise_descriptive_errors():
    with pytest.raises(TypeError, match="random key"):
        ig.sample(0, families.normal(), [0, -0.5])
    with pytest.raises(TypeError, match="key comes first"):
        ig.sample(families.normal(), [0, -0.5], 3)
    with pytest.raises(TypeError, match="from_params"):
        ig.entropy(families.normal(), {"loc": 0, "scale": 1})
    with pytest.raises(TypeError, match=r"has the parameters \['loc', 'scale'\]"):
        families.normal().from_params(loc=0)
    with pytest.raises(TypeError, match="written in JAX"):
        ig.Family(lambda t: np.exp(t[0]), [0.0])
    with pytest.raises(ValueError, match="With no `sampler`"):
        ig.sample(KEY, REGISTRY["users"].family, REGISTRY["users"].family.reference)
    with pytest.raises(ValueError, match="limit is 24"):
        families.ising([(0, 39)])
    with pytest.raises(TypeError, match=r"z\.real"):
        ig.log_prob(families.complex_normal(), [0, 0, -1], [1j])
