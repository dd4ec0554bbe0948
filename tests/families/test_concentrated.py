"""Entropies, log densities and fits of concentrated members, whose terms cancel."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

import infogeo_jax as ig
from tests.concentrated import CONCENTRATED_CASES, compute_exact_fit
from tests.exact import assert_accurate, assert_close, build_derivative, to_mpf

families = ig.families
CONCENTRATIONS = np.array([30, 1e4, 1e7, 1e10, 1e12, 1e15])
COUNT = 10**12


def parametrize_cases(quick_names, thorough_names):
    """Parametrizes ``case``. The cases in neither list are exhaustive tests."""
    marks = dict.fromkeys(CONCENTRATED_CASES, (pytest.mark.thorough, pytest.mark.exhaustive))
    marks |= dict.fromkeys(quick_names, ()) | dict.fromkeys(thorough_names, pytest.mark.thorough)
    cases = CONCENTRATED_CASES.items()
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name, marks=marks[name]) for name, case in cases]
    )


def assert_entropy_accurate(family, compute_reference, theta):
    compute_entropy = jax.value_and_grad(lambda theta: ig.entropy(family, theta))
    value, gradient = jax.jit(jax.vmap(compute_entropy))(np.asarray(theta, float))
    assert_accurate(value, compute_reference, theta)
    assert_accurate(gradient, build_derivative(compute_reference), theta)


def compute_chi_square_entropy(t):
    return t[0] + mp.loggamma(t[0]) + (1 - t[0]) * mp.digamma(t[0]) + mp.log(2)


def compute_poisson_entropy(t):
    rate = mp.exp(t[0])
    if rate > 1e4:
        return mp.log(2 * mp.pi * mp.e * rate) / 2 - 1 / (12 * rate) - 1 / (24 * rate**2)
    log_probs = [k * t[0] - rate - mp.loggamma(k + 1) for k in range(int(2 * rate) + 40)]
    return -mp.fsum(mp.exp(log_prob) * log_prob for log_prob in log_probs)


def compute_multinomial_entropy(total_count, logits):
    probs = np.array([mp.exp(logit) for logit in logits])
    probs /= probs.sum()
    if total_count * min(probs) > 1e5:
        log_volume = (len(probs) - 1) * mp.log(2 * mp.pi * mp.e * total_count)
        correction = (3 * len(probs) - 2 - sum(1 / probs)) / (12 * total_count)
        return (log_volume + sum(map(mp.log, probs))) / 2 + correction
    entropy = -mp.loggamma(total_count + 1) - total_count * sum(p * mp.log(p) for p in probs)
    for p in probs:
        rare = min(p, 1 - p)
        for k in range(min(total_count, int(2 * total_count * rare) + 40) + 1):
            mass = mp.binomial(total_count, k) * rare**k * (1 - rare) ** (total_count - k)
            entropy += mass * mp.loggamma(1 + (k if rare == p else total_count - k))
    return entropy


@parametrize_cases(
    ["gamma", "users_gamma", "beta", "wishart", "von_mises"],
    ["users_dirichlet", "dirichlet", "inverse_gaussian"],
)
def test_entropy_and_its_gradient(case, x64):
    theta = np.array([case.make_theta(concentration) for concentration in CONCENTRATIONS])
    assert_entropy_accurate(case.family, case.compute_entropy, theta)


def test_entropy_at_a_large_shape(x64):
    shapes = np.array([[1e-3], [3], [1e11], [1e30]])
    assert_entropy_accurate(families.chi_square(), compute_chi_square_entropy, shapes)


def test_poisson_entropy_at_any_rate(x64):
    log_rates = np.log([[1e-20], [0.5], [36], [37], [1e6], [1e9], [1e11]])
    assert_entropy_accurate(families.poisson(), compute_poisson_entropy, log_rates)


@pytest.mark.thorough
def test_entropy_of_a_product_of_counts(x64):
    family = ig.product(ig.independent(families.poisson(), 2), families.binomial(COUNT))
    theta = np.array([[20, 25, 0.3], [-3, 2, 24], [-70, -70, -60]])

    def compute_reference(t):
        binomial_entropy = compute_multinomial_entropy(COUNT, [t[2], 0])
        return compute_poisson_entropy(t) + compute_poisson_entropy(t[1:]) + binomial_entropy

    assert_entropy_accurate(family, compute_reference, theta)


@pytest.mark.thorough
@pytest.mark.parametrize("total_count", [7, COUNT])
def test_multinomial_entropy(total_count, x64):
    logits = np.array([[0, -60, -61], [0, -25, -26], [0, 1, 2], [0, -5, -9.0]])
    family = families.multinomial(3, total_count)
    assert_entropy_accurate(family, lambda t: compute_multinomial_entropy(total_count, t), logits)


@pytest.mark.thorough
def test_entropy_by_adaptive_quadrature(x64):
    family = ig.Family(
        lambda t: jnp.exp(t[0]),
        [0.0],
        sufficient_statistics=lambda x: x,
        log_base_measure=lambda x: -gammaln(x + 1),
        support=ig.Counts(),
    )
    assert_entropy_accurate(family, compute_poisson_entropy, np.log([[1e-20], [3], [1e9]]))


def test_entropy_through_control_flow(x64):
    def add_part(total, t):
        psi = lax.cond(t[0] > 1, lambda: gammaln(t[0]), lambda: gammaln(t[0] + 1) - jnp.log(t[0]))
        return total + psi - t[0] * jax.checkpoint(jnp.log)(-t[1]), None

    def compute_psi(t):
        return lax.scan(add_part, jnp.zeros((), t.dtype), t.reshape(2, 2))[0]

    def compute_reference(t):
        return sum(mp.loggamma(a) - a * mp.digamma(a) + a for a in t[::2])

    family, theta = ig.Family(compute_psi, [1.0, -1.0, 1.0, -1.0]), [[1e4, -3.0, 0.5, -2.0]]
    assert_entropy_accurate(family, compute_reference, np.array(theta))


@parametrize_cases(["gamma", "users_gamma", "von_mises"], ["beta", "wishart", "inverse_gaussian"])
def test_log_prob(case, x64):
    rng = np.random.default_rng(0)
    theta = np.array([case.make_theta(concentration) for concentration in CONCENTRATIONS])
    x = np.array([case.make_observation(rng.normal(size=3) * a**-0.5) for a in CONCENTRATIONS])
    actual = ig.log_prob(case.family, theta, x)
    assert_accurate(actual, case.compute_log_density, theta, x.reshape(len(x), -1))


def test_log_prob_of_large_counts_beside_invalid_rows(dtype):
    log_rates = np.array([[1], [20], [27.5], [27.5], [np.nan]], dtype)
    x = (np.round(np.exp(log_rates[:, 0].astype(float))) * [1, 1, 1, -1, 1]).astype(dtype)
    actual = ig.log_prob(families.poisson(), log_rates, x)

    def compute_reference(t, x):
        return t[0] * x[0] - mp.exp(t[0]) - mp.loggamma(x[0] + 1)

    assert_accurate(actual[:3], compute_reference, log_rates[:3], x[:3, None])
    assert_allclose(actual[3:], [-np.inf, np.nan])


@parametrize_cases(["gamma"], ["beta"])
def test_fit_to_precise_measurements(case, x64):
    rng = np.random.default_rng(0)
    spreads = [1e-2, 1e-4, 1e-6, 0]
    x = np.array(
        [[case.make_observation(rng.normal(size=3) * s) for _ in range(20)] for s in spreads]
    )
    result = ig.fit(case.family, x)
    assert result.status[-1] != ig.Status.SUCCESS
    for index, rows in enumerate(to_mpf(x[:-1].reshape(3, 20, -1))):
        theta, covariance = compute_exact_fit(case, rows, to_mpf(result.theta[index]))
        assert_close(result.theta[index], theta)
        log_likelihood = sum(case.compute_log_density(theta, row) for row in rows)
        assert_close(result.log_likelihood[index], log_likelihood)
        if case.has_accurate_hessian:
            assert_close(result.covariance[index].ravel(), covariance.ravel())


def test_fit_converges_at_every_small_spread(x64):
    x = 3.7 * (1 + np.geomspace(1e-3, 1e-6, 61)[:, None] * np.array([0, 1, -1, 1 / 3]))
    result = ig.fit(families.gamma(), x)
    assert (result.status == ig.Status.SUCCESS).all()
    gaps = [mp.log(mp.fsum(row) / 4) - mp.fsum(map(mp.log, row)) / 4 for row in to_mpf(x)]
    expected = [[1 / (2 * gap) + mp.mpf(1) / 6] for gap in gaps]
    assert_close(result.theta[:, :1], np.array(expected))


@pytest.mark.thorough
def test_fit_on_a_face_far_from_the_origin_is_not_a_success(x64):
    outcomes = 300 + np.arange(4.0)
    statistics = jnp.asarray(np.c_[outcomes, outcomes**2])
    family = ig.Family(
        lambda theta: jax.nn.logsumexp(statistics @ theta),
        [0.0, 0.0],
        sufficient_statistics=lambda x: jnp.stack([x, x * x]),
    )
    result = ig.fit(family, outcomes[[[1, 1, 2, 2], [1, 1, 1, 1], [0, 0, 0, 1], [0, 3, 3, 3]]])
    assert (result.status != ig.Status.SUCCESS).all()


@pytest.mark.thorough
def test_gradient_of_a_weighted_fit_to_precise_measurements(x64):
    x = 1000 * (1 + 1e-6 * np.random.default_rng(0).normal(size=8))
    weights = np.arange(8.0)

    def compute_shape(x):
        return ig.fit(families.gamma(), x.at[0].set(np.nan), weights).theta[0]

    def compute_reference(x):
        mean_log = weights @ np.array([mp.log(value) for value in x]) / 28
        return 1 / (2 * (mp.log(weights @ x / 28) - mean_log))

    shape, gradient = jax.value_and_grad(compute_shape)(jnp.asarray(x))
    assert_accurate(shape[None], compute_reference, [x])
    assert_accurate(gradient[None], build_derivative(compute_reference), [x])
