"""Recognizes a rewritten ψ that is a linear combination of the softplus(θᵢ)."""

from jax import Array

from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.expressions import (
    COPYING_PRIMITIVES,
    Expression,
    evaluate_bottom_up,
    trace_expressions,
)
from infogeo_jax.numerics.special.logits import logaddexp

_LINEAR_PRIMITIVES = {"add", "sub", "neg", "reduce_sum", *COPYING_PRIMITIVES}


def _is_linear(expression: Expression) -> bool:
    """Returns whether ``expression`` is an affine function of its variable operands."""
    if expression.name in ("mul", "dot_general"):
        return not all(operand.is_variable for operand in expression.operands)
    if expression.name == "div":
        return not expression.operands[1].is_variable
    return expression.name in _LINEAR_PRIMITIVES


def _is_softplus_of_theta(expression: Expression) -> bool:
    """Returns whether each entry of ``expression`` is the softplus of an entry of θ."""
    call = expression.equation and get_library_call(expression.equation)
    if not call or call.function is not logaddexp:
        return False
    zero, argument = sorted(expression.operands, key=lambda operand: operand.is_variable)
    while argument.name in COPYING_PRIMITIVES and len(argument.operands) == 1:
        (argument,) = argument.operands
    return zero.constant == 0 and argument.equation is None


def is_softplus_sum(log_partition: ArrayFn, reference: Array) -> bool:
    """Returns whether ``log_partition`` is Σ cᵢ softplus(θᵢ) plus an affine function of θ."""
    results: dict[Expression, bool] = {}

    def check_expression(expression: Expression) -> bool:
        if not expression.is_variable or expression.equation is None:
            return True
        if _is_linear(expression):
            return all(results[operand] for operand in expression.operands)
        return _is_softplus_of_theta(expression)

    root = trace_expressions(log_partition, reference)
    return evaluate_bottom_up(root, results, _is_linear, check_expression)
