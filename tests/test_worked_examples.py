"""The eleven worked examples of the library's specification, with values rounded as given there."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close

NORMAL, REAL_LINE = ig.families.normal(), ig.Interval(-np.inf, np.inf)
A, B, C = (np.array([m, -0.5]) / s**2 for m, s in [(1.0, 0.7), (1.0, 1.6), (-2.0, 1.6)])


def to_scipy(theta):
    return stats.norm(**NORMAL.to_params(theta))


def compute_kl(p, q):
    return ig.kl_divergence(NORMAL, p, q)


def compute_log_mixture(weight, loc1, loc2, scale, x):
    return jnp.logaddexp(
        jnp.log1p(-weight) + norm.logpdf(x, loc1, scale),
        jnp.log(weight) + norm.logpdf(x, loc2, scale),
    )


def make_mixture_density(*parameters):
    return ig.Density(
        jax.tree_util.Partial(compute_log_mixture, *map(float, parameters)), REAL_LINE
    )


def test_m_projection_of_uniform_waiting_time():
    solution = ig.m_project(NORMAL, ig.Density(lambda x: 0.0, ig.Interval(0, 10)))
    q = to_scipy(solution.theta)
    assert_close(jnp.array(q.stats()), [5, 100 / 12])
    assert (round(float(solution.value), 4), round(q.cdf(0), 3)) == (0.1765, 0.042)

    loc, scale = np.meshgrid(np.linspace(4, 6, 21), np.linspace(2.5, 3.3, 81))
    grid = NORMAL.from_params(loc=loc, scale=scale)
    cross_entropies = ig.log_partition(NORMAL, grid) - grid @ np.array([5, 100 / 3])
    assert (
        loc.flat[cross_entropies.argmin()],
        scale.flat[cross_entropies.argmin()],
    ) == pytest.approx((5, 2.89))


def test_m_projection_of_bimodal_exam_scores():
    q = to_scipy(ig.m_project(NORMAL, make_mixture_density(0.5, 40, 90, 5)).theta)
    assert_close(jnp.array(q.stats()), [65, 650])
    assert round(q.cdf(75) - q.cdf(55), 3) == 0.305


def test_geodesic_midpoints_and_mixture_projection_of_two_normals():
    p, q = NORMAL.from_params(loc=[-2, 2], scale=1)
    assert_close(jnp.stack([p, q]), [[-2, -0.5], [2, -0.5]])
    assert_close(ig.to_mean(NORMAL, [p, q]), [[-2, 5], [2, 5]])
    assert_close(ig.e_geodesic(NORMAL, p, q, 0.5), [0, -0.5])
    midpoint = ig.m_geodesic(NORMAL, p, q, 0.5)
    assert_close(midpoint, [0, -0.1])
    np.testing.assert_allclose(
        np.exp(ig.log_prob(NORMAL, midpoint, [0, 2])), [0.178, 0.12], atol=5e-4
    )

    assert round(float(ig.m_project(NORMAL, make_mixture_density(0.5, -2, 2, 1)).value), 3) == 0.172
    for weight in (0.01, 0.3, 0.5, 0.9):
        projected = ig.m_project(NORMAL, make_mixture_density(weight, -2, 2, 1)).theta
        assert_close(projected, ig.m_geodesic(NORMAL, p, q, weight))
    rng = np.random.default_rng(0)
    samples = rng.normal(rng.choice([-2, 2], 100_000))
    assert to_scipy(ig.fit(NORMAL, samples).theta).std() == pytest.approx(2.236, abs=0.01)


@pytest.mark.thorough
def test_m_projection_averages_modes_and_e_projection_selects_one():
    steering_density = make_mixture_density(0.5, -30, 30, 5)
    fixed_variance = ig.NaturalAffine([[1.0], [0.0]], [0.0, -0.02])
    assert_close(ig.m_project(NORMAL, steering_density, fixed_variance).theta, [0, -0.02])
    q = to_scipy(ig.m_project(NORMAL, steering_density).theta)
    assert (round(q.std(), 1), round(q.cdf(10) - q.cdf(-10), 3)) == (30.4, 0.258)

    initial_guesses = NORMAL.from_params(loc=[-20, 20, -3, 60], scale=[5, 5, 1, 10])
    modes = to_scipy(ig.e_project(NORMAL, steering_density, start=initial_guesses).theta)
    np.testing.assert_allclose(modes.mean(), [-30, 30, -30, 30], rtol=1e-6)
    np.testing.assert_allclose(modes.std(), 5, rtol=1e-6)


@pytest.mark.thorough
def test_mixture_fit_recovers_both_modes():
    rng = np.random.default_rng(0)
    angles = rng.normal(rng.choice([-30, 30], 20_000), 5)
    fitted = ig.fit_mixture(jax.random.key(0), NORMAL, angles, 2)
    components = to_scipy(fitted.thetas)
    np.testing.assert_allclose(np.sort(components.mean()), [-30, 30], atol=0.15)
    np.testing.assert_allclose(components.std(), 5, atol=0.1)
    np.testing.assert_allclose(fitted.weights, 0.5, atol=0.01)


def test_forward_and_reverse_kl_share_the_fisher_quadratic_form(x64):
    step = 1e-7 * np.array([0.6, -0.3])
    quadratic = step @ ig.fisher_information(NORMAL, A) @ step / 2
    np.testing.assert_allclose(
        [compute_kl(A, A + step), compute_kl(A + step, A)], quadratic, rtol=1e-6
    )


def test_negative_sign_convention_for_statistics():
    negated_normal = ig.Family(
        lambda t: t[0] ** 2 / (4 * t[1]) - jnp.log(t[1]) / 2 + np.log(np.pi) / 2,
        reference=[0.0, 1.0],
        sufficient_statistics=lambda y: -jnp.stack([y, y**2]),
    )
    assert_close(ig.kl_divergence(negated_normal, -A, -C), compute_kl(A, C))
    assert_close(-ig.to_mean(negated_normal, -A), [1, 1.49])

    states = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
    x = np.stack([states.sum(1), (states * np.roll(states, 1, 1)).sum(1)], 1)
    boltzmann = ig.Family(lambda t: ig.special.logsumexp(-x @ t), reference=[0.0, 0.0])
    p, q = special.softmax(-x @ A), special.softmax(-x @ C)
    assert_close(-ig.to_mean(boltzmann, A), p @ x)
    assert_close(ig.kl_divergence(boltzmann, A, C), stats.entropy(p, q))
    enumerated_family = ig.Family.from_statistics(
        lambda s: -jnp.stack([s.sum(), s @ jnp.roll(s, 1)]), ig.Finite(states)
    )
    assert_close(-ig.to_mean(enumerated_family, A), p @ x)
    assert_close(ig.kl_divergence(enumerated_family, A, C), stats.entropy(p, q))


def test_exponential_cumulants_match_closed_form():
    """The cumulants of the exponential distribution are (k − 1)! / rateᵏ."""
    for order in range(1, 5):
        cumulant = ig.cumulant(ig.families.exponential(), [-2.0], order)
        assert_close(cumulant.ravel(), [special.gamma(order) / 2**order])


def test_legendre_duality_and_bregman_identities(x64):
    def psi(theta):
        return ig.log_partition(NORMAL, theta)

    def phi(eta):
        return ig.dual_potential(NORMAL, eta)

    a, c = ig.to_mean(NORMAL, [A, C])
    assert_close(psi(A) + phi(a), A @ a)
    assert_close(jax.grad(phi)(a), A)
    assert_close(jax.hessian(phi)(a) @ jax.hessian(psi)(A), np.eye(2))
    assert_close(psi(A) - psi(C) - c @ (A - C), compute_kl(C, A))
    assert_close(phi(a) - phi(c) - C @ (a - c), compute_kl(A, C))


def test_pythagorean_theorem_and_orthogonal_projections():
    assert_close(compute_kl(A, B) + compute_kl(B, C), compute_kl(A, C))
    a, b, c = ig.to_mean(NORMAL, [A, B, C])
    assert abs((a - b) @ (C - B)) < 1e-6
    assert min(abs((A - B) @ (C - B)), abs((a - b) @ (c - b))) > 0.1
    assert_close(ig.e_project(NORMAL, C, ig.MeanConstraints([[1, 0]], [1])).theta, B)
    assert_close(ig.m_project(NORMAL, A, ig.NaturalAffine([[1], [0]], [0, B[1]])).theta, B)
