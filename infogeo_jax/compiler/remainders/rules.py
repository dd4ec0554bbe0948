"""The tables of remainder rules, by primitive and by function of ``numerics/special``.

An entry is one of four things:

- an ``EquationRule``, which expands the equation itself;
- a ``RemainderRule``, whose kernels describe a smooth function;
- a ``Formula``, an equivalent expression in operations that have rules;
- a ``Composition``, which calls other rules.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.equations import JaxprEqn, Literal, Primitive
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax.compiler.expressions import COPYING_PRIMITIVES
from infogeo_jax.compiler.remainders import (
    arithmetic,
    bessel,
    elementary,
    gamma,
    logits,
    matrices,
    quadratic,
)
from infogeo_jax.compiler.remainders.composition import RemainderRule, expand_smooth
from infogeo_jax.compiler.remainders.expansion import (
    Expansion,
    Operand,
    Pair,
    as_expansion,
    broadcast_expansions,
    select_expansion,
)
from infogeo_jax.compiler.remainders.quadrature import build_quadrature_rule
from infogeo_jax.numerics.special import bessel as special_bessel
from infogeo_jax.numerics.special import beta as special_beta
from infogeo_jax.numerics.special import elementary as special_elementary
from infogeo_jax.numerics.special import gamma as special_gamma
from infogeo_jax.numerics.special import logits as special_logits
from infogeo_jax.numerics.special import quadratic as special_quadratic

# XLA splits the divided differences of a longer polynomial into dozens of kernels.
_MAX_COEFFICIENT_COUNT = 24

type EquationRule = Callable[[JaxprEqn, Sequence[Operand]], list[Expansion]]


@dataclasses.dataclass(frozen=True)
class Formula:
    """An expression ``function(*operands, **params)`` with the same remainder as an operation.

    The operation itself still supplies the values, so the expression may lose those to rounding.

    Attributes:
        function: The expression.
        is_piecewise: Whether it selects a branch. The value of a continued branch then comes from
            the expression.
    """

    function: Callable[..., Array]
    is_piecewise: bool = False


@dataclasses.dataclass(frozen=True)
class Composition:
    """A function of expansions that applies other rules, and whose values are then replaced."""

    function: Callable[..., Expansion]


type CallRule = RemainderRule | Formula | Composition
type Rule = EquationRule | RemainderRule | Formula


def _expand_by_quadrature(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    def apply_primitive(*inputs: Array) -> Array:
        return bind_equation(equation, inputs)[0]

    rule = build_quadrature_rule(apply_primitive)
    return [expand_smooth(rule, apply_primitive, *broadcast_expansions(*operands))]


def _expand_log(x: Expansion) -> Expansion:
    return expand_smooth(elementary.LOG_RULE, special_elementary.log, x)


def _expand_fast_log(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    x = as_expansion(operands[0])
    if not equation.params["is_log1p"]:
        return [_expand_log(x)]
    start, end = (bind_equation(equation, [value])[0] for value in x[:2])
    return [
        _expand_log(x._replace(start=1 + x.start, end=1 + x.end))._replace(start=start, end=end)
    ]


def _expand_fast_lgamma(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    if equation.params["order"] > 0:
        return _expand_by_quadrature(equation, operands)
    return [expand_smooth(gamma.LGAMMA_RULE, special_gamma.lgamma, *operands)]


def _expand_polynomial(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    coefficients = equation.params["coefficients"]
    if len(coefficients) > _MAX_COEFFICIENT_COUNT:
        return _expand_by_quadrature(equation, operands)
    function = functools.partial(special_elementary.evaluate_polynomial, coefficients=coefficients)
    return [expand_smooth(elementary.build_polynomial_rule(coefficients), function, *operands)]


def _expand_power(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    """Expands xʸ as ±exp(y log |x|), or by subtraction where x is 0 or changes its sign."""
    exponent = equation.invars[1]
    if isinstance(exponent, Literal) and float(exponent.val).is_integer():
        return [arithmetic.expand_integer_power(as_expansion(operands[0]), int(exponent.val))]
    dtype = as_expansion(operands[0]).start.dtype
    x, y = broadcast_expansions(
        *(z if isinstance(z, Expansion) else z + np.zeros((), dtype) for z in operands)
    )
    is_variable = isinstance(operands[1], Expansion)
    primals, tangents = ((x.start, y.start), (x.linear, y.linear))
    start, linear = (
        jax.jvp(lax.pow, primals, tangents)
        if is_variable
        else jax.jvp(lambda base: lax.pow(base, y.start), primals[:1], tangents[:1])
    )
    direct = Expansion.from_values(start, lax.pow(x.end, y.end), linear)

    sign = jnp.sign(lax.stop_gradient(x.start))
    has_one_sign = sign * x.end > 0
    one = as_expansion(jnp.ones_like(x.start))
    base = select_expansion(has_one_sign, arithmetic.expand_product(x, sign), one)
    logarithm = arithmetic.expand_product(_expand_log(base), y if is_variable else y.start)
    power = expand_smooth(elementary.EXP_RULE, jnp.exp, logarithm)
    power = arithmetic.expand_product(power, jnp.sign(lax.stop_gradient(start)))
    return [select_expansion(has_one_sign, power._replace(start=start, end=direct.end), direct)]


def _select_extremum(
    find_index: Callable[..., Array], x: Array, axes: Sequence[int], **_: object
) -> Array:
    leading = jnp.moveaxis(x, axes, range(len(axes)))
    rows = leading.reshape(-1, *leading.shape[len(axes) :])
    return jnp.take_along_axis(rows, find_index(rows, axis=0, keepdims=True), axis=0)[0]


def _evaluate_logistic(x: Array, **_: object) -> Array:
    return jnp.exp(-special_logits.softplus(-x))


def _restrict_to_positive(rule: RemainderRule) -> RemainderRule:
    """Returns ``rule`` with a remainder of 0 where an operand is not positive at either end.

    A ψ may discard the value there, or rely on 1 / Γ = 0 at a pole.
    """

    def mask_kernel[T](kernel: Callable[..., T]) -> Callable[..., T]:
        def call_masked(*pairs: Pair) -> T:
            flags = [(pair.start <= 0) & (pair.end <= 0) for pair in pairs]
            is_outside = functools.reduce(jnp.logical_or, flags)
            return jax.tree.map(lambda y: jnp.where(is_outside, 0, y), kernel(*pairs))

        return call_masked

    return RemainderRule(mask_kernel(rule.compute_remainder), mask_kernel(rule.subtract_gradients))


_LINEAR_PRIMITIVES = """
add add_any convert_element_type cumsum neg optimization_barrier reduce_sum scatter-add
sharding_constraint sub
"""
_QUADRATURE_PRIMITIVES = """
acos acosh asin asinh atan atan2 atanh cos cosh digamma erf erf_inv erfc sin sinh tan
"""

# JAX's primitives are listed by name, because not every version of JAX has all of them.
PRIMITIVE_RULES: dict[str | Primitive, Rule] = {
    **dict.fromkeys([*_LINEAR_PRIMITIVES.split(), *COPYING_PRIMITIVES], arithmetic.expand_linear),
    **dict.fromkeys(["mul", "dot_general", "conv_general_dilated"], arithmetic.expand_bilinear),
    **dict.fromkeys(_QUADRATURE_PRIMITIVES.split(), _expand_by_quadrature),
    "div": lambda _, operands: [arithmetic.expand_quotient(*operands)],
    "integer_pow": lambda equation, operands: [
        arithmetic.expand_integer_power(as_expansion(operands[0]), equation.params["y"])
    ],
    "reduce_prod": arithmetic.expand_reduce_prod,
    "pow": _expand_power,
    "exp": elementary.EXP_RULE,
    "expm1": Formula(lambda x, **_: jnp.exp(x)),
    "log": elementary.LOG_RULE,
    "sqrt": elementary.SQRT_RULE,
    "lgamma": gamma.LGAMMA_RULE,
    special_elementary.log_p: _expand_fast_log,
    special_elementary.polynomial_p: _expand_polynomial,
    special_gamma.lgamma_p: _expand_fast_lgamma,
    "square": Formula(lambda x: x * x),
    "one_minus_square": Formula(lambda x: -(x * x)),
    "fma": Formula(lambda x, y, z: x * y + z),
    "polynomial": Formula(
        lambda x, *terms, **_: jnp.asarray(special_elementary.evaluate_horner(x, terms))
    ),
    "rsqrt": Formula(lambda x, **_: x**-0.5),
    "cbrt": Formula(lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3), is_piecewise=True),
    "exp2": Formula(lambda x, **_: jnp.exp(x * math.log(2))),
    "log2": Formula(lambda x, **_: special_elementary.log(x) / math.log(2)),
    "log1p": Formula(lambda x, **_: special_elementary.log1p(x)),
    "logistic": Formula(_evaluate_logistic),
    "tanh": Formula(lambda x, **_: 2 * _evaluate_logistic(2 * x)),
    # At a tie that q does not break, these take the branch that holds for a slightly larger x.
    "abs": Formula(lambda x: jnp.where(x >= 0, x, -x), is_piecewise=True),
    "max": Formula(lambda x, y: jnp.where(x >= y, x, y), is_piecewise=True),
    "min": Formula(lambda x, y: jnp.where(x < y, x, y), is_piecewise=True),
    "clamp": Formula(
        lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high), is_piecewise=True
    ),
    "rem": Formula(lambda x, y: x - y * lax.stop_gradient(jnp.trunc(x / y)), is_piecewise=True),
    "reduce_max": Formula(functools.partial(_select_extremum, jnp.argmax), is_piecewise=True),
    "reduce_min": Formula(functools.partial(_select_extremum, jnp.argmin), is_piecewise=True),
}

# Each function is a `custom_jvp` of `_jax/custom_derivatives.py`, and gets its rule for one
# unbatched call.
FUNCTION_RULES: dict[Callable[..., Array], CallRule] = {
    special_bessel.log_sphere_integral: Composition(bessel.expand_sphere_integral),
    special_logits.logaddexp: logits.LOGADDEXP_RULE,
    special_logits.logsumexp: logits.LOGSUMEXP_RULE,
    special_logits.log1mexp: Formula(lambda x: special_elementary.log(-jnp.expm1(x))),
    special_logits.softmax: Formula(lambda x: jnp.exp(x - special_logits.logsumexp(x))),
    special_quadratic.square_over: quadratic.SQUARE_OVER_RULE,
    special_quadratic.geometric_mean: quadratic.GEOMETRIC_MEAN_RULE,
    special_quadratic.norm: quadratic.NORM_RULE,
    special_quadratic.logdet: matrices.LOGDET_RULE,
    special_quadratic.inverse_quadratic: matrices.INVERSE_QUADRATIC_RULE,
    special_gamma.log_gamma_integral: gamma.GAMMA_INTEGRAL_RULE,
    special_gamma.log_gamma_integral_with_poles: _restrict_to_positive(gamma.GAMMA_INTEGRAL_RULE),
    special_gamma.lgamma_with_poles: _restrict_to_positive(gamma.LGAMMA_RULE),
    special_beta.log_beta: gamma.BETA_RULE,
    special_beta.log_beta_with_poles: _restrict_to_positive(gamma.BETA_RULE),
    special_beta.log_multivariate_beta: gamma.MULTIVARIATE_BETA_RULE,
}
