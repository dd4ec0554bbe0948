"""An interpreter that evaluates a float64 program with about 23 digits.

It serves sums whose terms come from several functions, such as θ·t(x) − ψ(θ) + log h(x), so that no
rule for a single primitive can remove their cancellation. A primitive without a rule is evaluated
in float64, which leaves the error that it had before.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.closures import ConvertedClosure
from infogeo_jax._jax.equations import (
    Jaxpr,
    JaxprEqn,
    get_aval,
    get_inlined_call,
    iterate_equations,
)
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax._jax.primitives import IDENTITY_PRIMITIVES
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.expressions import COPYING_PRIMITIVES
from infogeo_jax.compiler.library_calls import KernelTable, match_library_call
from infogeo_jax.numerics import extended
from infogeo_jax.numerics.extended import Extended, apply_summation, select_extended
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE
from infogeo_jax.numerics.special import beta, gamma, logits
from infogeo_jax.numerics.special.stirling import compute_digamma_excess, compute_lgamma_excess

type _Value = Extended | Array
# `rule(equation, *operands)` returns the result, or None to have it evaluated in float64.
type _Rule = Callable[..., Extended | None]

# A larger matrix product, counted in multiplications, stays in float64 to bound its memory.
_MAX_PRODUCT_SIZE = 2**13


def sum_last_axis(x: Extended) -> Extended:
    """Sums over the last axis of ``x``."""
    if not 0 < (size := x.high.shape[-1]) <= MAX_UNROLLED_SIZE:
        return apply_summation(lambda part: part.sum(-1), x, axis=-1)
    terms = (x.map_parts(operator.itemgetter((..., index))) for index in range(size))
    return functools.reduce(operator.add, terms)


def _flatten_axes(x: Extended, *groups: Sequence[int]) -> Extended:
    """Reshapes ``x`` to one axis for each of the ``groups`` of its axes."""
    shape = [math.prod(x.high.shape[axis] for axis in group) for group in groups]
    order = [axis for group in groups for axis in group]
    return x.map_parts(lambda part: part.transpose(order).reshape(shape))


def _get_other_axes(x: Extended, *axes: int) -> list[int]:
    return [axis for axis in range(x.high.ndim) if axis not in axes]


def _reduce_sum(equation: JaxprEqn, x: Extended) -> Extended:
    axes = equation.params["axes"]
    total = sum_last_axis(_flatten_axes(x, _get_other_axes(x, *axes), axes))
    return total.map_parts(lambda part: part.reshape(get_aval(equation.outvars[0]).shape))


def _dot_general(equation: JaxprEqn, x: _Value, y: _Value) -> Extended | None:
    (x_summed, y_summed), (x_batch, y_batch) = equation.params["dimension_numbers"]
    x, y, result = Extended.from_value(x), Extended.from_value(y), get_aval(equation.outvars[0])
    if result.size * math.prod(x.high.shape[axis] for axis in x_summed) > _MAX_PRODUCT_SIZE:
        return None
    rows = _flatten_axes(x, x_batch, _get_other_axes(x, *x_summed, *x_batch), (), x_summed)
    columns = _flatten_axes(y, y_batch, (), _get_other_axes(y, *y_summed, *y_batch), y_summed)
    return sum_last_axis(rows * columns).map_parts(lambda part: part.reshape(result.shape))


def _multiply_matrices(x: Extended, y: Extended) -> Extended:
    return sum_last_axis(x.map_parts(lambda x: x[:, None]) * y.map_parts(lambda y: y.T[None]))


def _refine_cholesky(equation: JaxprEqn, matrix: Extended) -> Extended | None:
    """Corrects the float64 factor by the derivative of the factorization along its residual."""
    if matrix.high.ndim != 2 or len(matrix.high) ** 3 > _MAX_PRODUCT_SIZE:
        return None
    factor = Extended.from_value(jnp.tril(bind_equation(equation, [matrix.high])[0]))
    residual = (matrix - _multiply_matrices(factor, factor.map_parts(jnp.transpose))).high
    residual = jnp.tril(residual) + jnp.tril(residual, -1).T
    _, correction = jax.jvp(lambda x: bind_equation(equation, [x])[0], (matrix.high,), (residual,))
    return factor + correction


def _triangular_solve(equation: JaxprEqn, matrix: Extended, rhs: Extended) -> Extended | None:
    """Applies one step of iterative refinement."""
    params = equation.params
    is_large = len(matrix.high) * rhs.high.size > _MAX_PRODUCT_SIZE
    if matrix.high.ndim != 2 or rhs.high.ndim != 2 or params["unit_diagonal"] or is_large:
        return None
    solution = Extended.from_value(bind_equation(equation, [matrix.high, rhs.high])[0])
    triangle = matrix.map_parts(jnp.tril if params["lower"] else jnp.triu)
    triangle = triangle.map_parts(jnp.transpose) if params["transpose_a"] else triangle
    factors = (triangle, solution) if params["left_side"] else (solution, triangle)
    residual = rhs - _multiply_matrices(*factors)
    return solution + bind_equation(equation, [matrix.high, residual.high])[0]


def _integer_pow(equation: JaxprEqn, x: Extended) -> Extended:
    exponent, one = equation.params["y"], Extended.from_value(jnp.ones_like(x.high))
    power = x if exponent else one
    for digit in f"{abs(exponent):b}"[1:]:
        power = power * power * x if digit == "1" else power * power
    return one / power if exponent < 0 else power


def _compute_lgamma(x: Extended) -> Extended:
    return x * (extended.compute_log(x) - 1) + compute_lgamma_excess(x.high)


def _compute_digamma(x: Extended) -> Extended:
    return extended.compute_log(x) + compute_digamma_excess(x.high)


def _evaluate_lgamma_derivative(equation: JaxprEqn, x: Extended) -> Extended | None:
    order = equation.params.get("order", 0)
    return (_compute_lgamma, _compute_digamma)[order](x) if order < 2 else None


def _compute_log_share(part: Extended, total: Extended) -> Extended:
    """Computes log(part / total), with a small relative error also where the part dominates."""
    is_dominant = 2 * part.high > total.high
    ratio = select_extended(is_dominant, part - total, part) / total
    return extended.compute_log(ratio + jnp.where(is_dominant, 1.0, 0.0))


def _compute_log_multivariate_beta(alpha: Extended) -> Extended:
    total = sum_last_axis(alpha)
    terms = alpha * _compute_log_share(alpha, total) + compute_lgamma_excess(alpha.high)
    return sum_last_axis(terms) - compute_lgamma_excess(total.high)


def _compute_digamma_gap(part: Extended, total: Extended) -> Extended:
    excess = compute_digamma_excess(part.high) - compute_digamma_excess(total.high)
    return _compute_log_share(part, total) + excess


def _compute_log_beta(a: Extended, b: Extended) -> Extended:
    total = a + b
    excess = compute_lgamma_excess(a.high) + compute_lgamma_excess(b.high)
    excess -= compute_lgamma_excess(total.high)
    return a * _compute_log_share(a, total) + b * _compute_log_share(b, total) + excess


def _compute_log_beta_gradient(a: Extended, b: Extended) -> tuple[Extended, Extended]:
    return _compute_digamma_gap(a, a + b), _compute_digamma_gap(b, a + b)


def _compute_logsumexp(x: Extended) -> Extended:
    maximum = x.high.max()
    return extended.compute_log(sum_last_axis(extended.compute_exp(x - maximum))) + maximum


def _ignore_equation(function: Callable[..., Extended]) -> _Rule:
    return lambda _, *operands: function(*operands)


# The rules that make a polynomial exact.
ARITHMETIC_RULES: Mapping[str, _Rule] = {
    "add": _ignore_equation(operator.add),
    "add_any": _ignore_equation(operator.add),
    "sub": _ignore_equation(operator.sub),
    "neg": _ignore_equation(operator.neg),
    "mul": _ignore_equation(operator.mul),
    "div": _ignore_equation(operator.truediv),
    "square": lambda _, x: x * x,
    "integer_pow": _integer_pow,
    "abs": lambda _, x: select_extended(x.high < 0, -x, x),
    "max": lambda _, x, y: select_extended(x.high < y.high, y, x),
    "min": lambda _, x, y: select_extended(x.high > y.high, y, x),
    "reduce_sum": _reduce_sum,
    "cumsum": lambda equation, x: apply_summation(
        lambda x: bind_equation(equation, [x])[0], x, equation.params["axis"]
    ),
    "dot_general": _dot_general,
}
_ALL_RULES: Mapping[str, _Rule] = {
    **ARITHMETIC_RULES,
    "sqrt": _ignore_equation(extended.compute_sqrt),
    "rsqrt": lambda _, x: Extended.from_value(1) / extended.compute_sqrt(x),
    "exp": _ignore_equation(extended.compute_exp),
    "expm1": _ignore_equation(extended.compute_expm1),
    "log": _ignore_equation(extended.compute_log),
    "log1p": _ignore_equation(extended.compute_log1p),
    "fast_log": lambda equation, x: extended.compute_log(
        x + 1 if equation.params["is_log1p"] else x
    ),
    "lgamma": lambda equation, x: select_extended(
        x.high > 0, _compute_lgamma(x), Extended.from_value(lax.lgamma(x.high))
    ),
    "fast_lgamma": _evaluate_lgamma_derivative,
    "cos": lambda _, x: extended.compute_cosine_and_sine(x)[0],
    "sin": lambda _, x: extended.compute_cosine_and_sine(x)[1],
    "cholesky": _refine_cholesky,
    "triangular_solve": _triangular_solve,
}
# Any other library function is inlined. These leave the small terms of their series in float64,
# which compiles several times as fast.
_LIBRARY_RULES: KernelTable = {
    gamma.log_gamma_integral: lambda a, b: (
        a * (extended.compute_log(a / b) - 1) + compute_lgamma_excess(a.high)
    ),
    gamma.compute_gamma_integral_gradient: lambda a, b: (
        extended.compute_log(a / b) + compute_digamma_excess(a.high),
        -(a / b),
    ),
    beta.log_beta: _compute_log_beta,
    beta.compute_log_beta_gradient: _compute_log_beta_gradient,
    beta.log_multivariate_beta: _compute_log_multivariate_beta,
    beta.compute_multivariate_beta_gradient: lambda alpha: _compute_digamma_gap(
        alpha, sum_last_axis(alpha)
    ),
    logits.logsumexp: _compute_logsumexp,
}
# These copy the entries of their floating-point operands.
_COPYING_PRIMITIVES = COPYING_PRIMITIVES | {
    "convert_element_type",
    "optimization_barrier",
    "stop_gradient",
}


def _is_extended(x: object) -> bool:
    return isinstance(x, Extended)


def _extend_if_float64(x: _Value) -> _Value:
    is_float64 = isinstance(x, Extended) or jax.typeof(x).dtype == np.float64
    return Extended.from_value(x) if is_float64 else x


def _get_high(x: _Value) -> Array:
    return x.high if isinstance(x, Extended) else x


def _evaluate_equation(
    rules: Mapping[str, _Rule], equation: JaxprEqn, read: VariableReader[_Value]
) -> Sequence[_Value]:
    inputs, name = [read(atom) for atom in equation.invars], equation.primitive.name
    if equation.primitive in IDENTITY_PRIMITIVES:
        return inputs[:1]
    operands = [_extend_if_float64(x) for x in inputs]
    if rules is _ALL_RULES and (kernel := match_library_call(equation, _LIBRARY_RULES)):
        return jax.tree.leaves(kernel(*operands), is_leaf=_is_extended)
    if (inlined := get_inlined_call(equation, inputs)) is not None:
        body, body_inputs = inlined
        return _evaluate_jaxpr(rules, body.jaxpr, body.consts, body_inputs)

    is_float64 = all(get_aval(var).dtype == np.float64 for var in equation.outvars)
    has_rule = is_float64 and name in rules and all(map(_is_extended, operands))
    if has_rule and (result := rules[name](equation, *operands)) is not None:
        return [result]
    highs = bind_equation(equation, [_get_high(x) for x in inputs])
    if not (is_float64 and name in _COPYING_PRIMITIVES and any(map(_is_extended, inputs))):
        return highs
    lows = bind_equation(equation, [x.low if isinstance(x, Extended) else x for x in operands])
    return list(map(Extended, highs, lows))


def _evaluate_jaxpr(
    rules: Mapping[str, _Rule], jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[_Value]
) -> list[_Value]:
    override = functools.partial(_evaluate_equation, rules)
    return interpret_jaxpr(jaxpr, consts, args, override=override)


def is_rational_function(closure: ConvertedClosure) -> bool:
    """Returns whether ``closure`` uses no root, factorization or transcendental function."""
    names = {equation.primitive.name for equation in iterate_equations(closure.func.jaxpr)}
    return names.isdisjoint(_ALL_RULES.keys() - ARITHMETIC_RULES.keys())


def get_max_array_size(closure: ConvertedClosure) -> int:
    """Returns the size of the largest array that ``closure`` computes."""
    equations = iterate_equations(closure.func.jaxpr)
    return max((get_aval(var).size for x in equations for var in x.outvars), default=0)


def evaluate_extended(
    closure: ConvertedClosure, *args: PyTree, rules: Mapping[str, _Rule] = _ALL_RULES
) -> PyTree:
    """Computes ``closure(*args)``, with an ``Extended`` in place of each float64 result.

    Args:
        closure: A function from ``convert_closure``. The caller stops its gradient and that of
            ``args``, because the result has no meaningful derivative.
        *args: Its arguments, in which an ``Extended`` may stand for an array.
        rules: ``ARITHMETIC_RULES`` leaves the transcendental functions in float64.
    """
    program = closure.func
    consts, leaves = program.split_inputs(jax.tree.leaves((closure.args, args), _is_extended))
    outputs = _evaluate_jaxpr(rules, program.jaxpr, consts, leaves)
    return program.out_tree.unflatten(map(_extend_if_float64, outputs))
