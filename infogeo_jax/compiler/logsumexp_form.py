"""Recognizes a rewritten ψ of the form scale · logsumexp(θ / temperature) + constant."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.expressions import Expression, trace_expressions
from infogeo_jax.numerics.special.logits import logsumexp

_SHAPE_PRIMITIVES = {"broadcast_in_dim", "copy", "reshape", "squeeze"}

# A sign, and the expression that it multiplies.
type _Term = tuple[int, Expression]


class LogsumexpForm(NamedTuple):
    """The parameters of ψ(θ) = ``scale`` · logsumexp(θ / ``temperature``) + constant.

    Attributes:
        scale: A scalar, which may depend on the arrays that ψ closes over.
        temperature: A nonzero number that is known at trace time.
        is_valid: Whether the scale is finite and not negative, and the constant is finite.
    """

    scale: Array
    temperature: float
    is_valid: Array


def _skip_copies(expression: Expression) -> Expression:
    """Returns the source of a reshaped vector or of a broadcast scalar, or else ``expression``."""
    while expression.name in _SHAPE_PRIMITIVES:
        source = expression.operands[0]
        # A single long axis rules out a reshape that also transposes.
        if max(source.shape, default=1) not in (1, jnp.size(expression.value)):
            break
        expression = source
    return expression


def _collect_terms(expression: Expression, max_depth: int = 4) -> list[_Term]:
    """Returns the terms of a sum. ``max_depth`` bounds the cost for a ψ that is a long sum."""
    expression = _skip_copies(expression)
    if not (max_depth and expression.is_variable and expression.name in ("add", "sub")):
        return [(1, expression)]
    left, right = (_collect_terms(x, max_depth - 1) for x in expression.operands)
    right_sign = 1 if expression.name == "add" else -1
    return left + [(right_sign * sign, term) for sign, term in right]


def _split_factor(expression: Expression) -> tuple[Expression, Expression] | None:
    """Returns (x, c) if ``expression`` is x · c, c · x or x / c, and only x depends on θ."""
    if expression.name not in ("mul", "div"):
        return None
    left, right = expression.operands
    if not right.is_variable:
        return left, right
    return (right, left) if expression.name == "mul" and not left.is_variable else None


def _match_temperature(expression: Expression) -> float | None:
    """Returns T if ``expression`` is θ / T."""
    temperature = 1.0
    while (factors := _split_factor(expression)) is not None and (factor := factors[1].constant):
        temperature = temperature * factor if expression.name == "div" else temperature / factor
        expression = _skip_copies(factors[0])
    return temperature if expression.is_variable and expression.equation is None else None


def _is_logsumexp(expression: Expression) -> bool:
    call = None if expression.equation is None else get_library_call(expression.equation)
    return call is not None and call.function is logsumexp


def match_logsumexp(log_partition: ArrayFn, reference: Array) -> LogsumexpForm | None:
    """Returns the form of the rewritten ``log_partition``, or None if it has another form."""
    expression = trace_expressions(log_partition, reference)
    scale, constant = jnp.ones((), reference.dtype), jnp.zeros((), reference.dtype)
    while True:
        terms = _collect_terms(expression)
        if any(jnp.size(term.value) != 1 for _, term in terms):
            return None
        constant += sum(jnp.reshape(term.value, ()) for _, term in terms if not term.is_variable)
        terms = [(sign, term) for sign, term in terms if term.is_variable]
        if len(terms) != 1 or (factors := _split_factor(terms[0][1])) is None:
            break
        (sign, product), (expression, factor) = terms[0], factors
        factor_value = sign * jnp.reshape(factor.value, ())
        scale = scale / factor_value if product.name == "div" else scale * factor_value

    call = next((term for sign, term in terms if sign == 1 and _is_logsumexp(term)), None)
    if call is None:
        return None
    # A stable logsumexp subtracts a scalar from its argument, and adds it to the result.
    (sign, logits), *shifts = _collect_terms(call.operands[0])
    terms.remove((1, call))
    if sign != 1 or terms != [(-sign, shift) for sign, shift in shifts]:
        return None
    temperature = _match_temperature(logits)
    if temperature is None or call.operands[0].shape[-1:] != reference.shape:
        return None
    return LogsumexpForm(scale, temperature, (scale >= 0) & jnp.isfinite(scale + constant))
