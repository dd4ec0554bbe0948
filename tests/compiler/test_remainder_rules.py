"""Each remainder rule, and random compositions of them, against mpmath."""

import functools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special as jsp

from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.equations import iterate_equations
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.compiler.remainders.interpreter import expand_branches
from infogeo_jax.compiler.remainders.rules import FUNCTION_RULES, PRIMITIVE_RULES
from infogeo_jax.geometry.bregman import compute_bregman
from infogeo_jax.numerics.special import bessel, beta, counts, elementary, gamma, logits, quadratic
from tests import exact
from tests.exact import assert_accurate, build_derivative, compute_bregman_divergence

pytestmark = pytest.mark.usefixtures("x64")

PAIR_COUNT = int(os.environ.get("INFOGEO_POINTS", "12"))
PROGRAM_COUNT = int(os.environ.get("INFOGEO_PROGRAMS", "8"))


def sample_positive(rng, size):
    return 10 ** rng.uniform(-6, 6, size)


def sample_signed(rng, size):
    return sample_positive(rng, size) * rng.choice([-1, 1], size)


def make_sampler(largest, offset=0):
    """Returns a sampler of both signs, over the twelve decades below ``largest``."""
    return lambda rng, size: offset + largest / 1e6 * sample_signed(rng, size)


def sample_logits(rng, size):
    return make_sampler(100)(rng, size) if rng.random() < 0.4 else rng.uniform(-100, 100, size)


def sample_moderate(rng, size):
    return rng.uniform(-3, 3, size)


def sample_matrix_operands(rng, size):
    """Returns the diagonal, the off-diagonal entry and the vector of a 2 × 2 system."""
    diagonal = sample_positive(rng, 2)
    off_diagonal = rng.uniform(-0.5, 0.5) * np.sqrt(diagonal.prod())
    return np.array([*diagonal, off_diagonal, *sample_signed(rng, size - 3)])


class Rule(NamedTuple):
    function: object  # Of scalar arguments.
    reference: object  # The same in mpmath.
    sample: object
    size: int = 1


def on_vector(function):
    return lambda *xs: function(jnp.stack(xs))


def compute_log_beta(*xs):
    return sum(map(mp.loggamma, xs)) - mp.loggamma(sum(xs))


def compute_gamma_integral(a, b):
    return mp.loggamma(a) - a * mp.log(b)


def compute_logsumexp(*xs):
    return mp.log(sum(map(mp.exp, xs)))


def stack_matrix(a, b, c):
    return jnp.array([[a, c], [c, b]])


def scan_logits(*xs):
    def add_logit(total, x):
        return logits.logaddexp(total, x), total

    return lax.scan(add_logit, jnp.zeros(()), jnp.stack(xs))[0]


def scale_by_rows(x, y):
    matrix = np.array([[1.0, 2], [3, -1], [0.5, 0]])
    return jnp.exp(jnp.cumsum(matrix @ jnp.stack([x, y])))[::-1][np.array([0, 2])].sum()


def compute_scaled_rows(x, y):
    return mp.exp(4.5 * x + y) + mp.exp(x + 2 * y)


RULES = {
    "linear": Rule(scale_by_rows, compute_scaled_rows, make_sampler(30), 2),
    "mul": Rule(lambda x, y, z: x * y * z, lambda x, y, z: x * y * z, sample_signed, 3),
    "dot": Rule(on_vector(lambda x: x @ x), lambda *xs: mp.fdot(xs, xs), sample_signed, 3),
    "prod": Rule(on_vector(jnp.prod), lambda *xs: mp.fprod(xs), sample_signed, 3),
    "div": Rule(lambda x, y: x / y, lambda x, y: x / y, sample_signed, 2),
    "square": Rule(jnp.square, lambda x: x**2, sample_signed),
    "integer power": Rule(lambda x: x**5, lambda x: x**5, sample_signed),
    "negative power": Rule(lambda x: x**-3, lambda x: x**-3, sample_signed),
    "fractional power": Rule(lambda x: x**2.5, lambda x: x**2.5, sample_positive),
    "power of abs": Rule(lambda x: jnp.abs(x) ** 2.5, lambda x: abs(x) ** 2.5, sample_signed),
    "variable power": Rule(lambda x, y: x**y, lambda x, y: x**y, make_sampler(1, 1.5), 2),
    "sqrt": Rule(jnp.sqrt, mp.sqrt, sample_positive),
    "rsqrt": Rule(lax.rsqrt, lambda x: 1 / mp.sqrt(x), sample_positive),
    "cbrt": Rule(jnp.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), sample_signed),
    "exp": Rule(jnp.exp, mp.exp, sample_logits),
    "exp2": Rule(jnp.exp2, lambda x: 2**x, sample_logits),
    "expm1": Rule(jnp.expm1, mp.expm1, sample_logits),
    "log": Rule(lambda x: jnp.log(x) + elementary.log(x), lambda x: 2 * mp.log(x), sample_positive),
    "log2": Rule(jnp.log2, lambda x: mp.log(x, 2), sample_positive),
    "log1p": Rule(jnp.log1p, mp.log1p, sample_positive),
    "logistic": Rule(
        lax.logistic, lambda x: 1 / (1 + mp.exp(-x)), lambda *a: 9 * sample_moderate(*a)
    ),
    "tanh": Rule(jnp.tanh, mp.tanh, lambda *a: 5 * sample_moderate(*a)),
    "polynomial": Rule(
        lambda x: elementary.evaluate_polynomial(x, [1.0, 2.0, 3.0, 4.0]),
        lambda x: 1 + 2 * x + 3 * x**2 + 4 * x**3,
        sample_signed,
    ),
    "polyval": Rule(
        lambda x: jnp.polyval(jnp.ones(4), x), lambda x: 1 + x + x**2 + x**3, sample_signed
    ),
    "sin": Rule(jnp.sin, mp.sin, make_sampler(100)),
    "cos": Rule(jnp.cos, mp.cos, make_sampler(100)),
    "tan": Rule(jnp.tan, mp.tan, make_sampler(1.5)),
    "sinh": Rule(jnp.sinh, mp.sinh, sample_logits),
    "cosh": Rule(jnp.cosh, mp.cosh, sample_logits),
    "asin": Rule(jnp.arcsin, mp.asin, make_sampler(0.9)),
    "acos": Rule(jnp.arccos, mp.acos, make_sampler(0.4, 0.5)),
    "atan": Rule(jnp.arctan, mp.atan, sample_signed),
    "atan2": Rule(jnp.arctan2, mp.atan2, sample_positive, 2),
    "asinh": Rule(jnp.arcsinh, mp.asinh, sample_signed),
    "acosh": Rule(jnp.arccosh, mp.acosh, lambda *a: 1.1 + sample_positive(*a)),
    "atanh": Rule(jnp.arctanh, mp.atanh, make_sampler(0.9)),
    "erf": Rule(jsp.erf, mp.erf, sample_moderate),
    "erfc": Rule(jsp.erfc, mp.erfc, lambda *a: 8 + 3 * sample_moderate(*a)),
    "erf_inv": Rule(jsp.erfinv, mp.erfinv, make_sampler(0.9)),
    "digamma": Rule(
        lambda x: jsp.digamma(x) + gamma.lgamma(x, 1), lambda x: 2 * mp.digamma(x), sample_positive
    ),
    "lgamma": Rule(
        lambda x: lax.lgamma(x) + gamma.lgamma(x) + gamma.lgamma_with_poles(x),
        lambda x: 3 * mp.loggamma(x),
        sample_positive,
    ),
    "gamma integral": Rule(
        lambda *xs: gamma.log_gamma_integral(*xs) + gamma.log_gamma_integral_with_poles(*xs),
        lambda *xs: 2 * compute_gamma_integral(*xs),
        sample_positive,
        2,
    ),
    "beta": Rule(
        lambda *xs: beta.log_beta(*xs) + beta.log_beta_with_poles(*xs),
        lambda *xs: 2 * compute_log_beta(*xs),
        sample_positive,
        2,
    ),
    "multivariate beta": Rule(
        on_vector(beta.log_multivariate_beta), compute_log_beta, sample_positive, 3
    ),
    "logaddexp": Rule(logits.logaddexp, compute_logsumexp, sample_logits, 2),
    "logsumexp": Rule(on_vector(logits.logsumexp), compute_logsumexp, sample_logits, 5),
    "softmax": Rule(
        on_vector(lambda x: logits.softmax(x)[0]),
        lambda *xs: mp.exp(xs[0] - compute_logsumexp(*xs)),
        sample_moderate,
        3,
    ),
    "log1mexp": Rule(
        logits.log1mexp, lambda x: mp.log1p(-mp.exp(x)), lambda *a: -1e-4 * sample_positive(*a)
    ),
    "log_exprel": Rule(logits.log_exprel, lambda x: mp.log(mp.expm1(x) / x), sample_signed),
    "log_cosh": Rule(logits.log_cosh, lambda x: mp.log(mp.cosh(x)), sample_logits),
    "square_over": Rule(quadratic.square_over, lambda x, y: x**2 / y, sample_positive, 2),
    "geometric mean": Rule(
        quadratic.geometric_mean, lambda x, y: mp.sqrt(x * y), sample_positive, 2
    ),
    "norm": Rule(on_vector(quadratic.norm), lambda *xs: mp.norm(xs), sample_signed, 3),
    "logdet": Rule(
        lambda *xs: quadratic.logdet(stack_matrix(*xs)),
        lambda a, b, c: mp.log(a * b - c * c),
        sample_matrix_operands,
        3,
    ),
    "inverse_quadratic": Rule(
        lambda *xs: quadratic.inverse_quadratic(jnp.stack(xs[3:]), stack_matrix(*xs[:3])),
        lambda a, b, c, x, y: (b * x * x - 2 * c * x * y + a * y * y) / (a * b - c * c),
        sample_matrix_operands,
        5,
    ),
    "sphere integral": Rule(
        on_vector(bessel.log_sphere_integral),
        lambda x, y: mp.log(2 * mp.pi * mp.besseli(0, mp.hypot(x, y))),
        sample_signed,
        2,
    ),
    "bessel_i": Rule(
        lambda x: bessel.log_bessel_i(x, 1.5), lambda x: mp.log(mp.besseli(1.5, x)), sample_positive
    ),
    "factorial series": Rule(
        counts.log_factorial_series, exact.compute_log_factorial_series, make_sampler(0.5, 1.5), 2
    ),
    "extrema": Rule(
        on_vector(lambda x: (x.max() - x.min()) ** 2 + jnp.clip(x[0], -1, 1) ** 2),
        lambda *xs: (max(xs) - min(xs)) ** 2 + min(max(xs[0], -1), 1) ** 2,
        sample_moderate,
        3,
    ),
    "remainder": Rule(
        lambda x: lax.rem(x, 2.0) ** 2, lambda x: mp.fmod(x, 2) ** 2, sample_positive
    ),
    "scan": Rule(scan_logits, lambda *xs: compute_logsumexp(0, *xs), sample_logits, 3),
    "cond": Rule(
        lambda x: lax.cond(x > 0, lambda x: x + jnp.log1p(jnp.exp(-x)), logits.softplus, x),
        lambda x: mp.log1p(mp.exp(x)),
        sample_logits,
    ),
}
QUICK_RULES = {"div", "exp", "log", "gamma integral", "beta", "logsumexp", "scan", "cond"}


def sample_pairs(rule, seed=0):
    """Samples pairs from 1e-12 apart to independent. In some, only one coordinate moves."""
    rng = np.random.default_rng(seed)
    p, far = (np.array([rule.sample(rng, rule.size) for _ in range(PAIR_COUNT)]) for _ in range(2))
    steps = np.geomspace(1e-12, 0.05, PAIR_COUNT)[:, None] * rng.uniform(-1, 1, p.shape)
    steps[1::4, 1:] = 0
    return p, np.where(np.arange(PAIR_COUNT)[:, None] % 3 == 2, far, p * (1 + steps))


def evaluate_rule(function, p, q):
    """Returns the remainder, its gradients in p and in q, and its Hessian in q."""

    def compute_remainder(p, q):
        return expand_branches(function, Expansion.from_pair(p, q)).expansion.get_remainder()[0]

    def compute_divergence(p, q):
        psi = jax.tree_util.Partial(function)
        return compute_bregman(1.0, float, psi, p, q, jnp.zeros(()))

    # Only the divergence has derivatives across a decision.
    has_decisions = expand_branches(function, Expansion.from_pair(p, q)).is_continued is not None
    differentiable = compute_divergence if has_decisions else compute_remainder
    (grad_p, grad_q), multiply_hessian = jax.linearize(
        functools.partial(jax.grad(differentiable, (0, 1)), p), q
    )
    return compute_remainder(p, q), grad_p, grad_q, jax.vmap(multiply_hessian)(jnp.eye(q.size))[1]


def assert_rule_is_accurate(rule, p, q, check_start_gradient=True):
    evaluate = functools.partial(evaluate_rule, lambda x: rule.function(*x))
    value, grad_p, grad_q, hessian = jax.jit(jax.vmap(evaluate))(p, q)
    reference = functools.cache(lambda *xs: rule.reference(*xs))
    compute_gradient = build_derivative(lambda x: reference(*x))
    compute_hessian = build_derivative(compute_gradient)
    assert_accurate(
        value, functools.partial(compute_bregman_divergence, lambda x: reference(*x)), p, q
    )
    assert_accurate(grad_q, lambda p, q: compute_gradient(q) - compute_gradient(p), p, q)
    if check_start_gradient:
        assert_accurate(grad_p, lambda p, q: compute_hessian(p) @ (p - q), p, q)
    assert_accurate(hessian, compute_hessian, q)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK_RULES else pytest.mark.thorough) for x in RULES]
)
def test_rule_matches_mpmath(name):
    assert_rule_is_accurate(RULES[name], *sample_pairs(RULES[name]))


def test_every_nonlinear_rule_is_in_the_table():
    covered = set()
    for rule in RULES.values():
        for equation in iterate_equations(jax.make_jaxpr(rule.function)(*[1.0] * rule.size).jaxpr):
            call = get_library_call(equation)
            covered |= {equation.primitive, equation.primitive.name, call and call.function}
    linear_rules = PRIMITIVE_RULES["add"], PRIMITIVE_RULES["mul"]
    names = {name for name, rule in PRIMITIVE_RULES.items() if rule not in linear_rules}
    # `jax.numpy` does not produce these.
    assert (names | set(FUNCTION_RULES)) - covered <= {
        "clamp",
        "fma",
        "log2",
        "one_minus_square",
        "polynomial",
    }


# Each maps positive numbers to positive numbers, in `jax.numpy` and in mpmath.
OPERATIONS = [
    (lambda x, y: x + y,) * 2,
    (lambda x, y: x * y,) * 2,
    (lambda x, y: x / y,) * 2,
    (lambda x, _: x**3,) * 2,
    (lambda x, _: x**-0.7,) * 2,
    (lambda x, _: jnp.sqrt(x), lambda x, _: mp.sqrt(x)),
    (lambda x, _: jnp.log1p(x), lambda x, _: mp.log1p(x)),
    (lambda x, y: jnp.exp(x / (x + y)), lambda x, y: mp.exp(x / (x + y))),
    (lambda x, _: jnp.arcsinh(x), lambda x, _: mp.asinh(x)),
    (lambda x, _: gamma.lgamma(x + 3), lambda x, _: mp.loggamma(x + 3)),
    (logits.logaddexp, compute_logsumexp),
    (quadratic.square_over, lambda x, y: x**2 / y),
    (quadratic.geometric_mean, lambda x, y: mp.sqrt(x * y)),
]


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(PROGRAM_COUNT))
def test_random_composition_matches_mpmath(seed):
    rng = np.random.default_rng(seed)
    program = [(rng.integers(len(OPERATIONS)), rng.integers(step + 1)) for step in range(4)]

    def evaluate_program(variant, *values):
        for operation, index in program:
            values = (*values, OPERATIONS[operation][variant](values[-1], values[index]))
        return values[-1]

    functions = [functools.partial(evaluate_program, variant) for variant in (0, 1)]
    rule = Rule(*functions, lambda rng, size: 10 ** rng.uniform(-1.5, 1.5, size), 2)
    assert_rule_is_accurate(rule, *sample_pairs(rule, seed))
