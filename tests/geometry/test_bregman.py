"""The KL divergence of a user's own ψ: branches, loops, quadrature, weights and the fallback."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import gammaln, log_ndtr
from jax.tree_util import Partial
from numpy.testing import assert_allclose

import infogeo_jax as ig
from tests.exact import assert_accurate, build_derivative, compute_bregman_divergence, to_mpf
from tests.registry import REGISTRY

pytestmark = pytest.mark.usefixtures("x64")


def assert_kl_is_accurate(family, psi, pairs):
    p, q = np.array(pairs, float).reshape(len(pairs), 2, -1).swapaxes(0, 1)
    compute_kl = jax.value_and_grad(functools.partial(ig.kl_divergence, family), 1)
    value, gradient = jax.jit(jax.vmap(compute_kl))(p, q)
    assert_accurate(value, functools.partial(compute_bregman_divergence, psi), p, q)
    compute_mean = build_derivative(psi)
    assert_accurate(gradient, lambda p, q: compute_mean(q) - compute_mean(p), p, q)


def uses_quadrature(family):
    theta = np.zeros((2, family.dim))
    (call,) = jax.make_jaxpr(functools.partial(ig.kl_divergence, family))(theta, theta).eqns
    scopes = [x for x in call.params["jaxpr"].eqns if x.primitive.name == "precision_scope"]
    return "recompute_flagged" in str(scopes[0].params["program"].jaxpr)


@pytest.mark.thorough
def test_only_a_psi_without_rules_compiles_the_fallback():
    assert [name for name, entry in REGISTRY.items() if uses_quadrature(entry.family)] == []
    assert uses_quadrature(ig.Family(lambda t: lax.cumlogsumexp(t)[-1], [0.0, 0.0]))


def compute_log_beta(t):
    return sum(map(mp.loggamma, t)) - mp.loggamma(sum(t))


# In each pair, the curvatures of the terms cancel by six decades or more.
GAMMA_PAIRS = [
    [[1e12, -1e3], [2e12, -2e3]],
    [[1e12, -1e12], [1, -1]],
    [[1e-9, -1], [1e-9, -1.001]],
    [[1e-6, -1e-6], [1, -1e6]],
    [[1e-24, -1], [1, -1]],
]
BETA_PAIRS = [
    [[2**40, 2**41], [2**41, 2**42]],
    [[1e12, 1e12], [1, 1]],
    [[1e-12, 3], [1e-12, 3.003]],
    [[1e9, 1e-7], [3e9, 1e-7]],
    [[2e-5, 1], [2e-5, 1.1]],
    [[1e-5, 1], [1e-5, 1.1]],
    [[1e-9, 1], [1, 1e-9]],
]
HAND_WRITTEN = {
    "gamma": (
        lambda t: -t[0] * jnp.log(-t[1]) + gammaln(t[0]),
        REGISTRY["gamma"].psi,
        GAMMA_PAIRS,
    ),
    "shifted gamma": (
        lambda t: gammaln(t[0] + 1) - (t[0] + 1) * jnp.log(-t[1]),
        lambda t: REGISTRY["gamma"].psi(t + np.array([1, 0])),
        [[[2**40 - 1, -1], [2**41 - 1, -2]]],
    ),
    "beta": (
        lambda t: gammaln(t[0]) + gammaln(t[1]) - gammaln(t[0] + t[1]),
        compute_log_beta,
        BETA_PAIRS,
    ),
    "dirichlet": (lambda t: gammaln(t).sum() - gammaln(t.sum()), compute_log_beta, BETA_PAIRS),
    # The series and the direct formula meet at 0.01.
    "threshold": (
        lambda t: jnp.where(
            abs(t[0]) < 0.01,
            t[0] / 2 + t[0] ** 2 / 24 - t[0] ** 4 / 2880 + t[0] ** 6 / 181440,
            jnp.log(jnp.expm1(t[0]) / jnp.where(t[0] == 0, 1, t[0])),
        ),
        lambda t: mp.log(mp.expm1(t[0]) / t[0]),
        [[0.01 - 1e-9, 0.01 + 1e-9], [1e-3, 30], [-30, 1e-3], [1e-20, 2e-20]],
    ),
    "kink": (
        lambda t: jnp.where(abs(t[0]) < 1, t[0] ** 2 / 2, abs(t[0]) - 0.5) + t[0] ** 2,
        lambda t: (t[0] ** 2 / 2 if abs(t[0]) < 1 else abs(t[0]) - 0.5) + t[0] ** 2,
        [[0.999, 1.001], [0.5, -3], [2, 2 + 1e-9], [-2, 2]],
    ),
    "outside a branch": (
        lambda t: jnp.where(t[0] < 0, -jnp.log(1 - jnp.minimum(t[0], 0)), t[0] + t[0] ** 2 / 2),
        lambda t: -mp.log(1 - t[0]) if t[0] < 0 else t[0] + t[0] ** 2 / 2,
        [[-1, 5], [5, -1], [-1, -1.000001]],
    ),
    "weighted exponentials": (
        lambda t: jnp.log(1 + 2 * jnp.exp(t[0]) + t[1] ** 2 * 0 + jnp.exp(t[0] + t[1])),
        lambda t: mp.log(1 + 2 * mp.exp(t[0]) + mp.exp(t[0] + t[1])),
        [
            [[50, -60], [50.001, -60.1]],
            [[-800, 0], [800, 1]],
            [[800, 0], [-800, 1]],
            [[0, 0], [1e-12, 0]],
        ],
    ),
    "no rule": (
        lambda t: t[0] ** 2 / 2 + log_ndtr(t[0]),
        lambda t: t[0] ** 2 / 2 + mp.log(mp.ncdf(t[0])),
        [[1, 1 + 1e-9], [-3, 4]],
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in ("gamma", "threshold") else pytest.mark.thorough)
        for x in HAND_WRITTEN
    ],
)
def test_hand_written_psi(name):
    log_partition, psi, pairs = HAND_WRITTEN[name]
    assert_kl_is_accurate(
        ig.Family(log_partition, np.ravel(pairs[0][0]), check_reference=False), psi, pairs
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        (
            "continuous_bernoulli",
            [[2 - 1e-9, 2 + 1e-9], [1e12, 0], [1e12, -3], [0, 1e12], [1e12, 2e12]],
        ),
        (
            "von_mises",
            [
                [[25 - 1e-8, 0], [25 + 1e-8, 0]],
                [[1e12, 0], [0, 0]],
                [[0, 0], [0, 1e12]],
                [[6e11, 8e11], [1, 2]],
            ],
        ),
    ],
)
def test_pairs_across_a_threshold_of_a_special_function(name, pairs):
    entry = REGISTRY[name]
    # The reference's formula has a removable singularity at 0.
    assert_kl_is_accurate(entry.family, lambda t: entry.psi(t + mp.mpf(10) ** -60), pairs)


@pytest.mark.thorough
def test_forward_algorithm_with_masks():
    transitions = np.array([[0, -np.inf, 1], [0.5, 0, -np.inf], [-np.inf, -np.inf, 0]])

    def compute_log_partition(theta):
        def advance_chain(index, forward):
            unary = theta.reshape(-1, 3)[index]
            return jax.nn.logsumexp(forward[:, None] + transitions, axis=0) + unary

        return jax.nn.logsumexp(
            lax.fori_loop(0, 3, advance_chain, jnp.array([0, -np.inf, -np.inf]))
        )

    def compute_reference(theta):
        forward = to_mpf([1, 0, 0])
        for unary in theta.reshape(-1, 3):
            forward = (forward @ np.vectorize(mp.exp)(to_mpf(transitions))) * [*map(mp.exp, unary)]
        return mp.log(forward.sum())

    p, step = np.random.default_rng(0).normal(size=(2, 9))
    pairs = [[p, p + 1e-9 * step], [p, step], [60 * p, 60 * p + 1e-3 * step], [60 * p, 600 * step]]
    family = ig.Family(compute_log_partition, np.zeros(9))
    assert not uses_quadrature(family)
    assert_kl_is_accurate(family, compute_reference, pairs)


@pytest.mark.thorough
def test_adaptive_quadrature_with_different_nodes():
    family = ig.Family.from_statistics(
        lambda x: jnp.stack([x, x**2]), ig.Interval(), reference=[0, -0.5]
    )
    steps = [[1e-11, 0], [1e-5, 1e-5], [0.01, 0.02], [1, 0.3], [30, 0], [0, 0.499], [3e3, -1e3]]
    p = np.array([0.3, -0.5])
    assert_kl_is_accurate(family, REGISTRY["normal"].psi, [[p, p + step] for step in steps])


@pytest.mark.parametrize("has_branch", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_gradient_in_the_weights_of_psi(has_branch):
    function = ig.special.log_exprel if has_branch else jax.nn.softplus
    reference = (
        (lambda x: mp.log(mp.expm1(x) / x)) if has_branch else (lambda x: mp.log1p(mp.exp(x)))
    )
    weights = np.array([0.5, -2.0])
    p, q = np.array([[1.0], [1.0], [-0.3]]), np.array([[1 + 1e-6], [40.0], [-0.31]])

    def compute_kl(weights, p, q):
        psi = Partial(lambda weights, t: function(weights * t[0]).sum(), weights)
        return ig.kl_divergence(ig.Family(psi, [1.0], check_reference=False), p, q)

    def compute_reference_gradient(p, q):
        return build_derivative(
            lambda w: compute_bregman_divergence(lambda t: sum(map(reference, w * t[0])), p, q)
        )(to_mpf(weights))

    actual = jax.jit(jax.jacrev(compute_kl))(weights, p, q)
    assert_accurate(actual, compute_reference_gradient, p, q)


@pytest.mark.parametrize("center", [2e-4, 2e-7])
def test_cancelling_psi_gives_nan_in_the_value_and_the_gradient(center):
    family = ig.Family(lambda t: jnp.log((jnp.exp(t[0]) - 1) / t[0]), [1.0])
    p = np.array([[center], [1.0]])
    q = p * (1 + 1e-7)
    value, gradient = jax.vmap(jax.value_and_grad(ig.kl_divergence, 2), (None, 0, 0))(family, p, q)
    assert_allclose(gradient[0], np.nan if np.isnan(value[0]) else (q[0] - p[0]) / 12, rtol=1e-6)
    assert np.isfinite(value[1]) and np.isfinite(gradient[1]).all()


def test_direction_without_curvature_gives_zero():
    family = ig.Family(
        lambda t: jnp.log(jnp.cosh(t[0] - t[1]) * jnp.sqrt(jnp.exp(t).prod())), [0.0, 0.0]
    )
    assert_allclose(ig.kl_divergence(family, [0.5, 1.0], [[0.75, 1.25], [3.5, 4]]), 0, atol=1e-14)


@pytest.mark.parametrize(
    "compute_term",
    [lambda x: jnp.maximum(x, 0) ** 2, lambda x: jnp.where(x > 0, x * x, 0)],
    ids=["maximum", "where"],
)
def test_pair_that_starts_at_a_jump_of_the_curvature(compute_term):
    family = ig.Family(lambda theta: theta[0] ** 2 + compute_term(theta[0]), [0.0])
    q = np.array([[-1], [-1e-7], [-1e-12], [1e-12], [1e-7], [1]])
    compute_kl = jax.value_and_grad(lambda q: ig.kl_divergence(family, np.zeros(1), q))
    values, gradients = jax.vmap(compute_kl)(q)
    assert_allclose(values[:, None], (1 + (q > 0)) * q**2, rtol=1e-12)
    assert_allclose(gradients, 2 * (1 + (q > 0)) * q, rtol=1e-12)
    assert_allclose(ig.kl_divergence(family, -q, q)[3:, None], 5 * q[3:] ** 2, rtol=1e-12)
