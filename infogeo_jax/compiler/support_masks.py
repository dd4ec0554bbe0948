"""A pass that removes the support mask from a log base measure."""

import math

from jax import Array

from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.expressions import (
    COPYING_PRIMITIVES,
    Expression,
    evaluate_bottom_up,
    trace_expressions,
)

# A finite entry of these primitives' results comes from finite entries only. Below any other, such
# as `exp` or `max`, a −inf need not mean that the observation is outside the support.
_MASK_PROPAGATING_PRIMITIVES = COPYING_PRIMITIVES | {
    "add",
    "convert_element_type",
    "div",
    "dot_general",
    "mul",
    "neg",
    "reduce_sum",
    "sub",
}


def _propagates_masks(expression: Expression) -> bool:
    return expression.name in _MASK_PROPAGATING_PRIMITIVES and expression.is_floating


def call_without_support_mask(log_base_measure: ArrayFn, x: Array) -> Array:
    """Computes ``log_base_measure(x)`` with each ``where(mask, value, -inf)`` as just ``value``.

    The result is unchanged wherever the original is finite.
    """
    values: dict[Expression, Array] = {}

    def strip_mask(expression: Expression) -> Array:
        if not _propagates_masks(expression):
            return expression.value
        operands = expression.operands
        if expression.name == "select_n":
            cases = [case for case in operands[1:] if case.constant != -math.inf]
            if len(cases) == 1:
                return values[cases[0]]
        inputs = [values[operand] for operand in operands]
        if expression.name == "div":  # An infinite divisor gives a finite quotient.
            inputs[1] = operands[1].value
        return expression.apply_primitive(inputs)

    result = trace_expressions(log_base_measure, x)
    return evaluate_bottom_up(result, values, _propagates_masks, strip_mask)
