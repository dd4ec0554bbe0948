"""The rewrites keep a function's value and derivatives, and make them stable."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax, softplus
from jax.scipy.special import betaln, gammaln
from numpy.testing import assert_allclose
from scipy import special

import infogeo_jax as ig
from infogeo_jax.compiler.stable_rewrites import apply_stable_rewrites

pytestmark = pytest.mark.usefixtures("x64")

MATRIX = np.arange(9.0).reshape(3, 3) / 4 - 1
VECTOR = np.array([0.5, 1.25, 2.0])
LOGITS = np.array([-300, -40, -1.5, 1e-11, 0.25, 40, 300])


def rewrite_function(function):
    return lambda x: apply_stable_rewrites(function, x)(x)


def compute_derivatives(function, x):
    """Returns the value, the gradient in each mode, and the Hessian."""
    gradient = jax.grad(function)
    return function(x), gradient(x), jax.jacfwd(function)(x), jax.jacfwd(gradient)(x)


def append_zero(x):
    return jnp.array([x, 0.0])


def shift_by_maximum(x):
    return x.max() + jnp.log(jnp.exp(x - x.max()).sum())


SOFTPLUS_FORMS = {
    "softplus": softplus,
    "logaddexp": lambda x: jnp.logaddexp(0, x),
    "logaddexp2": lambda x: jnp.logaddexp2(0, x / np.log(2)) * np.log(2),
    "logaddexp.reduce": lambda x: jnp.logaddexp.reduce(append_zero(x)),
    "logsumexp": lambda x: logsumexp(append_zero(x)),
    "logsumexp with b": lambda x: logsumexp(jnp.array([x, 0, 900]), b=np.array([1.0, 1, 0])),
    "logsumexp with where": lambda x: logsumexp(jnp.array([x, 0, x]), where=np.arange(3) < 2),
    "vmapped logaddexp": lambda x: jax.vmap(jnp.logaddexp)(jnp.full(2, x), np.zeros((2, 2)))[0, 1],
    "one plus exp": lambda x: jnp.log(1 + jnp.exp(x)),
    "one plus sum": lambda x: jnp.log(1 + jnp.sum(jnp.exp(x[None]))),
    "log1p of sum": lambda x: jnp.log1p(jnp.sum(jnp.exp(jnp.full(2, x))) / 2),
    "Python's sum": lambda x: jnp.log(sum(jnp.exp(k * x) for k in range(2))),
    "concatenation": lambda x: jnp.log(jnp.append(jnp.exp(x), 1).sum()),
    "mean": lambda x: jnp.log(2 * jnp.mean(jnp.exp(append_zero(x)))),
    "dot": lambda x: jnp.log(np.array([1, 3, 0, -2]) @ jnp.exp(jnp.array([x, 0, 2 * x, 0]))),
    "matrix": lambda x: jnp.log(jnp.exp(append_zero(x)) @ np.array([[2.0, 1], [0, 1]]))[1],
    "power": lambda x: jnp.log((1 + np.e**x) ** 3) / 3,
    "product": lambda x: jnp.log(jnp.prod(1 + jnp.exp(jnp.full(2, x)))) / 2,
    "across jit": lambda x: jnp.log(jax.jit(lambda x: 1 + jnp.exp(x))(x)),
    "sigmoid": lambda x: -jnp.log(sigmoid(-x)),
    "one minus sigmoid": lambda x: -jnp.log((1 - sigmoid(x)) ** 2) / 2,
    "log1p of sigmoid": lambda x: -jnp.log1p(-sigmoid(x)),
    "reciprocal": lambda x: -jnp.log(1 / (1 + jnp.exp(x))),
    "log_sigmoid": lambda x: -log_sigmoid(-x),
    "log_softmax": lambda x: -log_softmax(append_zero(x))[1],
    "softmax": lambda x: -jnp.log(softmax(append_zero(x))[1]),
    "shifted": lambda x: shift_by_maximum(append_zero(x)),
    "shifted with abs": lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))),
}


def evaluate_scalar_derivatives(function, points):
    """Returns the value and two derivatives of the rewritten ``function``, shape ``(3, n)``."""

    def compute_derivative(x):
        traced = apply_stable_rewrites(function, x)
        (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(traced), (x,), (1.0,))
        return jnp.stack([value, slope, curvature])

    return jax.jit(jax.vmap(compute_derivative, out_axes=1))(points)


def assert_is_softplus(function):
    x = np.append(LOGITS, 0)
    value, slope, curvature = evaluate_scalar_derivatives(function, x)
    assert_allclose(value, np.logaddexp(x, 0), rtol=1e-12, atol=1e-15)
    assert_allclose(slope, special.expit(x), rtol=1e-12, atol=1e-15)
    assert_allclose(curvature, special.expit(x) * special.expit(-x), rtol=1e-11)


@pytest.mark.parametrize("name", SOFTPLUS_FORMS)
def test_each_form_of_softplus_is_stable(name):
    assert_is_softplus(SOFTPLUS_FORMS[name])


# Each takes `jax.numpy` or mpmath, and is accurate relative to its own size at these points.
EXPONENTIAL_SUMS = {
    "cosh": (lambda m, x: m.log(m.cosh(x)), [*LOGITS, 0.999, 1.001]),
    "scaled cosh": (lambda m, x: m.log(2 * m.cosh(x)), LOGITS),
    "one plus cosh": (lambda m, x: m.log(1 + 2 * m.cosh(x)), LOGITS),
    "sinh": (lambda m, x: m.log(m.sinh(x) / x), [-900, -3, 0.25, 40, 900]),
    "difference": (lambda m, x: m.log(1 - m.exp(x)), [-300, -40, -1, -1e-3, -1e-12]),
    "reversed difference": (lambda m, x: m.log(m.exp(x) - 1), [1e-12, 0.5, 40, 300]),
    "expm1": (lambda m, x: m.log(-m.expm1(x)), [-300, -40, -1, -1e-3, -1e-12]),
    "small weight": (lambda m, x: m.log1p(-1e-200 * m.exp(x)), [-40, 0.25, 300, 460]),
    "variable weight": (lambda m, x: m.log1p(x * m.exp(x)), [-300, -1.5, 0, 1e-11, 300]),
}


@pytest.mark.parametrize("name", EXPONENTIAL_SUMS)
def test_exponential_sums_match_mpmath(name):
    function, points = EXPONENTIAL_SUMS[name]
    reference = functools.partial(function, mp)
    with mp.workdps(400):
        expected = [[mp.diff(reference, x, order) for x in points] for order in range(3)]
    actual = evaluate_scalar_derivatives(functools.partial(function, jnp), np.array(points, float))
    assert_allclose(actual, np.array(expected, float), rtol=1e-10)


def test_weighted_sum_at_the_limits():
    inf, nan = np.inf, np.nan
    exponents = [[0, 0], [0, 1], [-inf, -inf], [-inf, 0], [inf, 0], [nan, 0], [0, 1], [800, 0]]
    weights = [[1, -1], [1, -1], [1, -2], [-1, 1], [1, 1], [0, 1], [0, 0], [0, 1]]
    function = rewrite_function(lambda x: jnp.log((np.array(weights) * jnp.exp(x)).sum(1)))
    expected = [-inf, nan, -inf, 0, inf, nan, -inf, 0]
    np.testing.assert_array_equal(jax.jit(function)(np.array(exponents)), expected)


def define_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(functools.partial(jax.jvp, function))
    return wrapped


def define_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(
        lambda x: (wrapped(x), x), lambda x, cotangent: jax.vjp(function, x)[1](cotangent)
    )
    return wrapped


def run_in_while_loop(function):
    def call_function(x):
        def update_state(state):
            return state[0] + 1, function(state[1])

        return lax.while_loop(lambda state: state[0] < 1, update_state, (0, x))[1]

    return call_function


# Each returns a function that is equivalent to its argument, which preserves its input's shape.
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda _, y: (0.0, f(y)), 0.0, jnp.stack([x, x]))[1][1],
    "fori_loop": lambda f: lambda x: lax.fori_loop(0, 1, lambda _, y: f(y), x),
    "cond": lambda f: lambda x: lax.cond(x.sum() < 1e12, f, jnp.negative, x),
    "switch": lambda f: lambda x: lax.switch((x.sum() < 1e12) * 2, [jnp.sin, jnp.cos, f], x),
    "custom_jvp": define_custom_jvp,
    "custom_vjp": define_custom_vjp,
}


@pytest.mark.parametrize("name", [name for name in WRAPPERS if not name.startswith("custom")])
def test_rewrites_apply_inside_higher_order_primitives(name):
    assert_is_softplus(WRAPPERS[name](SOFTPLUS_FORMS["one plus exp"]))


def test_while_loop_has_reverse_mode_derivatives():
    def compute_psi(t):
        def add_term(state):
            index, total = state
            return index + 1, total + jnp.log(1 + jnp.exp(t[index.astype(int)]))

        index, total = lax.while_loop(lambda state: state[0] < len(t), add_term, (0.0, 0.0))
        return total + index

    thetas = np.stack([LOGITS, LOGITS / 2])
    traced = apply_stable_rewrites(compute_psi, LOGITS)
    gradients = jax.jit(jax.grad(lambda x: jax.jit(jax.vmap(traced))(x).sum()))(thetas)
    assert_allclose(gradients, special.expit(thetas), rtol=1e-12)
    hessian = jax.jit(jax.jacrev(jax.grad(traced)))(LOGITS)
    assert_allclose(hessian, np.diag(special.expit(LOGITS) * special.expit(-LOGITS)), rtol=1e-11)


def test_rewrites_apply_inside_derivative_rules():
    forward = jax.custom_jvp(SOFTPLUS_FORMS["one plus exp"])
    forward.defjvps(lambda tangent, _, x: tangent * sigmoid(x))
    assert_is_softplus(forward)
    reverse = jax.custom_vjp(SOFTPLUS_FORMS["one plus exp"])
    reverse.defvjp(lambda x: (reverse(x), x), lambda x, ct: (ct * (1 + jnp.tanh(x / 2)) / 2,))
    assert_is_softplus(reverse)


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), run_in_while_loop], ids=[*WRAPPERS, "while"])
def test_domain_check_applies_inside_higher_order_primitives(wrap):
    # The inner `jit` gives the rewritten body an array constant.
    function = wrap(jax.jit(lambda x: gammaln(x * VECTOR)))
    actual = jax.jit(rewrite_function(function))(np.array([3.0, -0.5, -1.0]))
    assert_allclose(actual, [special.gammaln(1.5), np.nan, np.inf])


def compute_log_beta(x):
    return gammaln(x).sum() - gammaln(x.sum())


@pytest.mark.parametrize(
    "name",
    [
        name if name == "checkpoint" else pytest.param(name, marks=pytest.mark.thorough)
        for name in ("checkpoint", "scan", "cond", "custom_vjp", "while")
    ],
)
def test_kl_of_a_wrapped_log_partition(name):
    wrapped = WRAPPERS.get(name, run_in_while_loop)(lambda x: jnp.full(2, compute_log_beta(x)))
    family = ig.Family(lambda t: wrapped(t)[0], [1, 1])
    # The terms of ψ cancel at the last pair, which only their magnitudes reveal.
    p, q = np.array([[2, 3], [2, 3], [1e9, 1]]), np.array([[-0.5, 3], [4, 1], [1e9, 1.5]])
    with mp.workdps(50):

        def compute_psi(a, b):
            return mp.log(mp.beta(a, b))

        def compute_kl(p, q):
            eta = [mp.digamma(x) - mp.digamma(sum(p)) for x in p]
            return float(compute_psi(*q) - compute_psi(*p) - mp.fdot(eta, q - p))

        expected = [np.nan, *map(compute_kl, p[1:], q[1:])]
    assert_allclose(ig.kl_divergence(family, p, q), expected, rtol=1e-8)


def test_log_cosh_has_an_accurate_kl_when_saturated():
    with mp.workdps(60):
        p, q = mp.mpf(20), mp.mpf(20.015625)
        expected = float(mp.log(mp.cosh(q) / mp.cosh(p)) - mp.tanh(p) * (q - p))
    family = ig.Family(lambda t: jnp.log(2 * jnp.cosh(t[0])), [0.0])
    assert_allclose(ig.kl_divergence(family, [20.0], [20.015625]), expected, rtol=1e-8)


def scale_derivative(function):
    """Returns ``function`` with a rule that doubles its derivative in the first argument."""
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, _, *args: 2 * tangent, None)
    return wrapped


@jax.custom_jvp
def reverse_with_index(x, shift):
    return x[::-1], shift + jnp.argmax(x)


reverse_with_index.defjvp(
    lambda primals, tangents: (
        reverse_with_index(*primals),
        (reverse_with_index(tangents[0], 0)[0], np.zeros((), jax.dtypes.float0)),
    )
)


UNCHANGED_FUNCTIONS = {
    "vmap over rows": lambda x: jax.vmap(jnp.logaddexp)(x, MATRIX),
    "vmap over columns": lambda x: jax.vmap(jnp.logaddexp, (None, 1), 1)(x, MATRIX),
    "nested vmap": lambda x: jax.vmap(jax.vmap(jnp.logaddexp, (0, None)), (None, 0))(x, x**2),
    "transposed operands": lambda x: jax.vmap(jnp.logaddexp, (0, 1))(MATRIX * x[None], MATRIX),
    "grad of log": lambda x: jax.jit(jax.grad(jnp.log))(x[0]),
    "grad of logaddexp": lambda x: jax.jit(jax.grad(jnp.logaddexp))(x[0], x[1]),
    "vmap of logsumexp": lambda x: jax.vmap(lambda y: logsumexp(y * x), 1)(MATRIX),
    "signed logsumexp": lambda x: jnp.stack(logsumexp(MATRIX, 0, x[:, None] - 1.5, False, True)),
    "user's rule for logaddexp": lambda x: scale_derivative(jnp.logaddexp)(x, x),
    "rule applied to tangents": lambda x: reverse_with_index(jnp.log(x), 1)[0] ** 2,
    "shared exponential": lambda x: (lambda y: jnp.log(y.sum()) * y)(jnp.exp(x)),
    "sum through zero": lambda x: jnp.log(2 + 3 * (jnp.exp(4 * x[0]) - jnp.exp(x[2]))),
    "integer weights": lambda x: jnp.log(jnp.exp(x) @ np.array([[1, -1], [2, 0], [3, 4]])),
    "filled gather": lambda x: jnp.log(
        jnp.exp(x).at[np.array([1, 7])].get(mode="fill", fill_value=2.0)
    ),
    "padding": lambda x: jnp.log(jnp.pad(jnp.exp(x), 1).at[0].set(-1.0).sum()),
    "empty sum": lambda x: jnp.log1p(jnp.exp(x[:0]).sum()) + x,
    "complex exponential": lambda x: jnp.log(jnp.abs(jnp.exp(1j * x).sum())),
    "integer division": lambda x: x * lax.div(jnp.arange(3) ** 2, 3),
    "constant gamma": lambda x: lax.scan(lambda y, a: (y * gammaln(a), None), x, -VECTOR[:2])[0],
    "discarded gammaln": lambda x: jnp.where(x > 1, gammaln(x - 0.75), x),
    "branch not taken": lambda x: jax.vmap(
        lambda y: lax.cond(y > 0, gammaln, lambda y: gammaln(-y), y)
    )(x - 1),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", UNCHANGED_FUNCTIONS)
def test_rewrites_preserve_values_and_derivatives(name):
    def compute_scalar(x):
        y = jnp.ravel(UNCHANGED_FUNCTIONS[name](x))
        return y @ np.cos(np.arange(y.size))

    actual = jax.jit(functools.partial(compute_derivatives, rewrite_function(compute_scalar)))(
        VECTOR
    )
    expected = jax.jit(functools.partial(compute_derivatives, compute_scalar))(VECTOR)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_allclose(actual_part, expected_part, rtol=1e-9, atol=1e-12, equal_nan=False)


def test_vmapped_betaln_has_a_domain():
    function = rewrite_function(lambda x: jax.vmap(betaln, (None, 0))(x, VECTOR))
    expected = np.c_[np.full(3, np.nan), special.betaln(2, VECTOR)]
    assert_allclose(jax.jit(function)(np.array([-0.25, 2])), expected)


def test_recurrence_is_not_expanded_without_bound():
    def run_recurrence(x):
        a, b = jnp.exp(x[0]), jnp.exp(x[1])
        for _ in range(20):
            a, b = b, x[2] * b + a
        return jnp.log(b)

    equations = apply_stable_rewrites(run_recurrence, VECTOR).func.jaxpr.eqns
    assert max(equation.outvars[0].aval.size for equation in equations) < 1000
    assert_allclose(
        jax.jit(rewrite_function(run_recurrence))(VECTOR), jax.jit(run_recurrence)(VECTOR)
    )


def test_expression_deeper_than_the_recursion_limit():
    def compute_log(x):
        return jnp.log(functools.reduce(lambda y, _: lax.neg(y), range(1200), jnp.exp(x)))

    assert jax.jit(rewrite_function(compute_log))(800.0) == 800


def test_series_that_ends_at_the_poles_of_gamma():
    family = ig.Family.from_statistics(
        lambda x: x, ig.Finite(np.arange(8)), log_base_measure=lambda x: -betaln(x + 1, 5 - x)
    )
    assert_allclose(ig.log_partition(family, [0.3]), np.log(5) + 4 * np.logaddexp(0.3, 0))


def test_stock_functions_under_transformations_in_a_family():
    def compute_psi(t):
        return jax.vmap(jnp.logaddexp)(t, MATRIX).sum() + jax.jit(jax.grad(jnp.log))(t[0])

    expected = special.expit(VECTOR[:, None] - MATRIX).sum(1) - [4, 0, 0]
    assert_allclose(ig.to_mean(ig.Family(compute_psi, VECTOR), VECTOR), expected)


@jax.custom_vjp
def exp_by_callback(x):
    return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")


exp_by_callback.defvjp(lambda x: (exp_by_callback(x),) * 2, lambda y, cotangent: (y * cotangent,))


def test_custom_vjp_of_exp_in_a_family():
    exp = define_custom_vjp(jnp.exp)
    family = ig.Family(lambda t: exp(t).sum(), np.zeros(5))
    assert_allclose(ig.fisher_information(family, np.ones(5)), np.e * np.eye(5))


def test_rule_that_depends_on_an_operand_which_the_value_ignores():
    replace = jax.custom_vjp(lambda value, x: value)
    replace.defvjp(lambda value, x: (value, None), lambda _, cotangent: (None, cotangent))
    mapped = jax.jit(jax.vmap(rewrite_function(lambda x: replace(VECTOR, x) @ VECTOR)))
    assert_allclose(jax.jit(jax.grad(lambda x: mapped(x).sum()))(MATRIX), np.tile(VECTOR, (3, 1)))


def test_custom_vjp_has_derivatives_of_every_order():
    family = ig.Family(lambda t: exp_by_callback(t[0]), [0.0])
    value, gradient = jax.value_and_grad(ig.kl_divergence, 1)(family, np.zeros(1), np.ones(1))
    assert_allclose([value, gradient[0]], [np.e - 2, -1])
    third_derivative = jax.jacfwd(jax.grad(jax.jacfwd(rewrite_function(exp_by_callback))))
    assert_allclose(jax.jit(third_derivative)(1.0), np.e)


@pytest.mark.parametrize(
    ("backward", "slope"),
    [
        (lambda cotangent: 3 * cotangent, 3),
        (lambda cotangent: jnp.clip(cotangent, -1, 1), 1),
        (lambda cotangent: jnp.where(cotangent == 0, 0, 3 * cotangent), 3),
    ],
)
def test_custom_vjp_rule_is_respected(backward, slope):
    floor = jax.custom_vjp(lambda x, count: (jnp.floor(x), count))
    floor.defvjp(lambda *args: (floor(*args), None), lambda _, cts: (backward(cts[0]), None))
    function = rewrite_function(lambda x: floor(x, 2)[0])
    assert jax.jit(lambda x: jax.jvp(function, (x,), (1.0,)))(2.5) == (2, slope)
