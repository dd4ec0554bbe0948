"""Public functions compose with JAX transformations and compile once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import digamma, gammaln
from jax.tree_util import Partial

import infogeo_jax as ig
from tests.exact import assert_close

GAMMA = ig.families.gamma()
EXPONENTIAL = ig.families.exponential()
P, Q = np.array([2.5, -1.5], np.float32), np.array([4.0, -0.5], np.float32)


def compute_projection_kl(rate):
    """Computes the KL between an exponential and the one with mean 2, using the solver."""
    return ig.e_project(EXPONENTIAL, -rate[None], ig.MeanConstraints([[1.0]], [2.0])).value


def compute_fit_log_likelihood(x):
    return ig.fit(EXPONENTIAL, jnp.stack([x, 3 * x])).log_likelihood


# Each entry pairs a function of one positive scalar with its closed form.
FUNCTION_PAIRS = {
    "kl": (
        lambda r: ig.kl_divergence(EXPONENTIAL, -r[None], [-2.0]),
        lambda r: jnp.log(r / 2) + 2 / r - 1,
    ),
    "table": (
        lambda r: ig.pairwise_kl(EXPONENTIAL, -r[None, None], [[-2.0], [-3.0]])[0, 0],
        lambda r: jnp.log(r / 2) + 2 / r - 1,
    ),
    "to_natural": (lambda m: ig.to_natural(EXPONENTIAL, m[None])[0], lambda m: -1 / m),
    "dual_potential": (
        lambda m: ig.dual_potential(EXPONENTIAL, m[None]),
        lambda m: -1 - jnp.log(m),
    ),
    "m_geodesic": (
        lambda r: ig.m_geodesic(EXPONENTIAL, -r[None], [-1.0], 0.5)[0],
        lambda r: -2 * r / (1 + r),
    ),
    "e_project": (compute_projection_kl, lambda r: 2 * r - 1 - jnp.log(2 * r)),
    "fit": (compute_fit_log_likelihood, lambda x: -2 - 2 * jnp.log(2 * x)),
}


def apply_transformations(function, x):
    def sum_with_scan(x):
        return jax.lax.scan(
            lambda total, s: (total + jax.checkpoint(function)(s * x), None), 0.0, x * jnp.ones(2)
        )[0]

    batch = jnp.stack([x, 2 * x])
    return [
        jax.grad(lambda x: jax.vmap(function)(x).sum())(batch),
        jax.vmap(jax.grad(jax.grad(function)))(batch),
        jax.jacfwd(jax.jacfwd(function))(x),
        jax.hessian(function)(x),
        jax.grad(sum_with_scan)(x),
    ]


@pytest.mark.parametrize("name", FUNCTION_PAIRS)
def test_transformations_compose(name):
    function, closed_form = FUNCTION_PAIRS[name]
    results = jax.jit(apply_transformations, static_argnums=0)(function, jnp.float32(0.75))
    for actual, expected in zip(
        results, apply_transformations(closed_form, jnp.float32(0.75)), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("column_count", [2, 3])
def test_gradient_of_vmap_over_a_nonleading_axis(column_count):
    x = jnp.arange(1.0, 1 + 2 * column_count).reshape(2, column_count) ** 1.5

    def evaluate_library(x):
        kl = ig.kl_divergence(GAMMA, x * jnp.array([1, -1]), Q)
        return kl + ig.fit(EXPONENTIAL, x).log_likelihood + ig.e_project(GAMMA, P * x).value

    def evaluate_closed_form(x):
        (a, b), (c, d) = x, (Q[0], -Q[1])
        kl = (a - c) * digamma(a) - gammaln(a) + c * jnp.log(b) + a * d / b - a
        return kl - 2 * jnp.log(x.mean())

    actual, expected = (
        jax.grad(lambda x, f=f: jax.vmap(f, 1)(x).sum())(x)
        for f in (evaluate_library, evaluate_closed_form)
    )
    assert_close(actual, expected)


def make_scaled_family(scale):
    """Returns the Poisson family with exposure ``scale``: ψ = scale·e^θ."""
    return ig.Family(lambda theta: scale * jnp.exp(theta[0]), [0.0])


@pytest.mark.parametrize("delta", [1.0, 2.0**-20])
def test_gradient_wrt_closure_variable_of_psi(delta, dtype):
    def compute_kl(scale):
        return ig.kl_divergence(make_scaled_family(scale), [0.0], [delta])

    assert_close(jax.jit(jax.grad(compute_kl))(3.0), np.expm1(delta) - delta)


def test_second_derivative_of_solve_wrt_closure_variable_of_psi():
    def solve_theta(scale):
        return ig.to_natural(make_scaled_family(scale), [5.0])[0]

    scales = jnp.array([0.5, 4.0])
    assert_close(jax.vmap(jax.grad(jax.grad(solve_theta)))(scales), 1 / scales**2)


def test_gradient_wrt_scale_of_built_in_family():
    def compute_log_prob(scale):
        family = ig.families.normal_known_scale(scale)
        return ig.log_prob(family, family.from_params(loc=1.0), 4.0)

    assert_close(jax.grad(compute_log_prob)(2.0), 9 / 8 - 1 / 2)


def test_family_is_a_pytree_argument_and_does_not_retrace():
    @jax.jit
    @chex.assert_max_traces(1)
    def compute_mean(family):
        return ig.to_mean(family, [1.0])

    assert_close(compute_mean(ig.families.normal_known_scale(2.0)), [4.0])
    assert_close(compute_mean(ig.families.normal_known_scale(3.0)), [9.0])


def test_equal_arguments_construct_equal_families():
    def build_families():
        families = ig.families
        return [
            families.gamma(),
            families.categorical(3),
            ig.product(families.normal(), ig.independent(families.poisson(), 2)),
        ]

    assert build_families() == build_families()
    assert ig.families.categorical(3) != ig.families.categorical(4)
    assert jax.tree.structure(build_families()) == jax.tree.structure(build_families())


def test_repeated_calls_compile_once(caplog):
    family = ig.Family(Partial(lambda a, theta: a * jnp.exp(theta[0]), 2.0), [0.0])
    solver, linear = optax.sgd(0.1), lambda eta: 2 * eta

    def call_public_functions(x):
        x = np.array([[x]])
        ig.kl_divergence(ig.families.poisson(), x, x + 1)
        ig.m_project(family, ig.Moments(x), solver=solver)
        ig.e_project(family, x, ig.MeanConstraints(linear, [3.0]))
        ig.families.categorical(1).from_params(probs=x)

    call_public_functions(1.0)
    with jax.log_compiles():
        call_public_functions(2.0)
    assert not caplog.records
