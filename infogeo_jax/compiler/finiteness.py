"""A cheap substitute for a function, for callers that only test whether it is finite.

A logarithm or a log-gamma function is finite exactly where its argument is in its domain. If only
sums and products lie between it and the result, a test of the domain can take its place.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.expressions import (
    COPYING_PRIMITIVES,
    Expression,
    evaluate_bottom_up,
    trace_expressions,
)
from infogeo_jax.compiler.library_calls import match_library_call
from infogeo_jax.numerics.reductions import find_maximum, reduce_elementwise, sum_vector
from infogeo_jax.numerics.special import bessel, beta, elementary, gamma, logits, quadratic

# A nonfinite floating-point operand of these stays nonfinite, unless it is discarded.
_PROPAGATING_PRIMITIVES = {"add", "sub", "neg", "mul", "reduce_sum", *COPYING_PRIMITIVES}


def _test_positive(*args: Array) -> Array:
    """Returns 0 where all of ``args`` are positive and finite, and NaN elsewhere."""
    is_valid = functools.reduce(jnp.logical_and, [(x > 0) & (x < np.inf) for x in args])
    return jnp.where(is_valid, jnp.zeros_like(args[0]), np.nan)


# A maximum also keeps the size of a mask, by which a caller detects that every class is masked.
_SUBSTITUTES: dict[Callable[..., Array], Callable[..., Array]] = {
    bessel.log_sphere_integral: lambda x: reduce_elementwise(jnp.square, x),
    logits.logaddexp: jnp.maximum,
    quadratic.square_over: lambda x, y: jnp.where(jnp.abs(y) > 0, x, np.nan),
    logits.logsumexp: find_maximum,
    gamma.log_gamma_integral: _test_positive,
    gamma.log_gamma_integral_with_poles: _test_positive,
    gamma.lgamma_with_poles: _test_positive,
    beta.log_beta: _test_positive,
    beta.log_beta_with_poles: _test_positive,
    beta.log_multivariate_beta: lambda x: _test_positive(x.min(), sum_vector(x)),
}


def _is_propagating(expression: Expression) -> bool:
    if not expression.is_floating or not expression.is_variable:
        return False
    is_scaling = expression.name == "div" and not expression.operands[1].is_variable
    return is_scaling or expression.name in _PROPAGATING_PRIMITIVES


def _substitute_function(expression: Expression) -> Array:
    """Returns the substitute for the function that computed ``expression``, or else its value."""
    equation, inputs = expression.equation, [x.value for x in expression.operands]
    if equation is None:
        return expression.value
    if equation.primitive is elementary.log_p:
        return _test_positive(inputs[0] + equation.params["is_log1p"])
    if equation.primitive is gamma.lgamma_p:
        return _test_positive(*inputs)
    substitute = match_library_call(equation, _SUBSTITUTES)
    return expression.value if substitute is None else substitute(*inputs)


def evaluate_finiteness(function: ArrayFn, x: Array) -> Array:
    """Returns a number that is finite where ``function(x)`` is, overflow of log Γ aside."""
    results: dict[Expression, Array] = {}

    def evaluate_expression(expression: Expression) -> Array:
        if not _is_propagating(expression):
            return _substitute_function(expression)
        return expression.apply_primitive([results[operand] for operand in expression.operands])

    root = trace_expressions(function, x)
    return evaluate_bottom_up(root, results, _is_propagating, evaluate_expression)
