"""For each primitive that is not smooth, the switch that tells its pieces apart.

A rule takes an equation and the dependence analysis, and returns None if the equation is smooth in
x. Otherwise it returns a ``Switch``, which can later be evaluated at any x.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.equations import JaxprEqn, get_aval
from infogeo_jax._jax.flattening import get_operation_name, iterate_primitive_names
from infogeo_jax.compiler.switches.dependence import (
    Dependence,
    DependenceAnalysis,
    has_dtype_kind,
    is_bitwise,
    is_rounding,
)
from infogeo_jax.numerics.quadrature.switches import SwitchKind

# Maps the operands of an equation, as floats, and its first result to a level and a state.
type _SwitchFn = Callable[[Sequence[Array], Array], tuple[Array, Array]]


class Switch(NamedTuple):
    """The discrete state of one equation, which is constant wherever the equation is smooth.

    Attributes:
        kind: What happens where the state changes.
        evaluate: Returns the level and the state. The level is a smooth quantity that crosses a
            constant where the state changes.
        is_rounding: Whether the state has unboundedly many values, even for a monotonic operand.
        table_size: The number of entries of a table, each of which may add a breakpoint.
    """

    kind: SwitchKind
    evaluate: _SwitchFn
    is_rounding: bool = False
    table_size: int = 0


type _Rule = Callable[[JaxprEqn, DependenceAnalysis], Switch | None]


def _evaluate_sign(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
    return operands[0], jnp.sign(operands[0])


def _evaluate_positivity(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
    return operands[0], operands[0] > 0


def _find_comparison(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    left, right = equation.invars
    is_trivial = left is right or analysis.are_copies_of_argument(equation.invars)
    is_infinity_test = any(math.isinf(analysis.find_literal(x) or 0) for x in equation.invars)
    if is_trivial or is_infinity_test or has_dtype_kind(left, "b"):
        return None
    name = equation.primitive.name

    def evaluate_comparison(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        difference = operands[0] - operands[1]
        if name in ("eq", "ne"):  # The result itself is the same on both sides.
            return difference, jnp.sign(difference)
        return difference, difference > 0 if name in ("max", "min") else result

    return Switch(
        SwitchKind.KINK if name in ("max", "min") else SwitchKind.JUMP, evaluate_comparison
    )


def _find_clamp(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch:
    def evaluate_clamp(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        lower, x, upper = operands
        differences = jnp.stack(jnp.broadcast_arrays(x - lower, x - upper))
        return differences, differences > 0

    return Switch(SwitchKind.KINK, evaluate_clamp)


def _find_conversion(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    """A conversion to a boolean compares with 0, and ``signbit`` reads the bits of a float."""
    is_bitcast = equation.primitive.name == "bitcast_convert_type"
    is_test = is_bitcast or has_dtype_kind(equation.outvars[0], "b")
    is_numeric = has_dtype_kind(equation.invars[0], "f" if is_bitcast else "fiu")
    return Switch(SwitchKind.JUMP, _evaluate_sign) if is_test and is_numeric else None


def _find_integer_power(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    """An integer has no derivative, whose sign would reveal the minimum of its square."""
    is_integer = has_dtype_kind(equation.invars[0], "iu")
    return Switch(SwitchKind.KINK, _evaluate_positivity) if is_integer else None


def _find_extremum_index(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    (axis,) = equation.params["axes"]
    size = get_aval(equation.invars[0]).shape[axis]
    sign = -1 if equation.primitive.name == "argmax" else 1

    def evaluate_margin(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        ordered = jnp.moveaxis(jnp.sort(sign * operands[0], axis), axis, 0)
        return ordered[1] - ordered[0], result

    return Switch(SwitchKind.JUMP, evaluate_margin, table_size=size) if size > 1 else None


def _find_sorted_search(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch:
    def evaluate_edge_distance(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        edges, x = operands[0].ravel(), operands[1].ravel()
        return x - edges[jnp.argmin(jnp.abs(x[:, None] - edges[None]), axis=1)], result

    edge_count = get_aval(equation.invars[0]).size
    return Switch(SwitchKind.JUMP, evaluate_edge_distance, table_size=edge_count)


def _find_indexing(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    table = get_aval(equation.invars[0])
    indices = [
        position
        for position, atom in enumerate(equation.invars)
        if position > 0 and has_dtype_kind(atom, "iu") and analysis.get_flags(atom)
    ]
    size = max(table.shape, default=0)

    def evaluate_indices(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        states = jnp.concatenate([operands[position].ravel() for position in indices])
        return jnp.zeros_like(states), jnp.clip(states, -1, size)

    return Switch(SwitchKind.JUMP, evaluate_indices, table_size=size) if indices else None


def _find_peak(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    """The exponential of a nonlinear function, such as a Gaussian, may be a narrow peak."""
    indices = [
        position
        for position, atom in enumerate(equation.invars)
        if analysis.get_flags(atom) & (Dependence.NONLINEAR | Dependence.MIXED)
        == Dependence.NONLINEAR
    ]
    if not indices or "exp" not in iterate_primitive_names(equation):
        return None

    def evaluate_exponents(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        exponents = jnp.concatenate([operands[position].ravel() for position in indices])
        return exponents, jnp.zeros_like(exponents)

    return Switch(SwitchKind.STEEP, evaluate_exponents)


def _find_sigmoid(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    """Two steep sigmoids may form a narrow bin, if they have positions of their own."""
    flags = analysis.get_flags(*equation.invars)
    has_position = Dependence.SHIFTED in flags and Dependence.MIXED not in flags
    return Switch(SwitchKind.STEEP, _evaluate_positivity) if has_position else None


def _find_alternating_sign(equation: JaxprEqn, analysis: DependenceAnalysis) -> Switch | None:
    """A power of a negative number, such as (−1)ˣ, depends on the parity of its exponent."""

    def evaluate_parity(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(result), result < 0

    is_negative = (analysis.find_literal(equation.invars[0]) or 0) < 0
    return Switch(SwitchKind.JUMP, evaluate_parity, is_rounding=True) if is_negative else None


SIGMOID_PRIMITIVES = ("logistic", "tanh", "erf", "erfc")
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "lt_to", "le_to", "eq", "ne"), _find_comparison),
    **dict.fromkeys(("max", "min"), _find_comparison),
    **dict.fromkeys(("convert_element_type", "bitcast_convert_type"), _find_conversion),
    **dict.fromkeys(("square", "integer_pow"), _find_integer_power),
    **dict.fromkeys(("argmax", "argmin"), _find_extremum_index),
    **dict.fromkeys(("gather", "dynamic_slice", "dynamic_update_slice"), _find_indexing),
    **dict.fromkeys(("scatter", "scatter-add"), _find_indexing),
    **dict.fromkeys(("exp", "custom_jvp_call"), _find_peak),
    **dict.fromkeys(SIGMOID_PRIMITIVES, _find_sigmoid),
    "sign": lambda *_: Switch(SwitchKind.JUMP, _evaluate_sign),
    "abs": lambda *_: Switch(SwitchKind.KINK, _evaluate_positivity),
    "clamp": _find_clamp,
    "pow": _find_alternating_sign,
    "SearchSorted": _find_sorted_search,
}


def _build_rounding_switch(equation: JaxprEqn, is_integer: bool) -> Switch:
    """Builds the switch of a rounding, a remainder or a bitwise operation."""
    name = equation.primitive.name

    def evaluate_rounding(operands: Sequence[Array], result: Array) -> tuple[Array, Array]:
        if is_integer and has_dtype_kind(equation.invars[0], "f") and name != "rem":
            # Rounding an operand such as x + 1 changes nothing.
            return operands[0], jnp.where(result == operands[0], 0.5, result)
        if name != "rem":
            return jnp.broadcast_to(operands[0], result.shape), result
        quotient = operands[0] / operands[1]
        # On the integers, a remainder is constant on each residue class.
        return quotient, result if is_integer else jnp.trunc(quotient)

    return Switch(SwitchKind.JUMP, evaluate_rounding, is_rounding=True)


def find_switch(
    equation: JaxprEqn, analysis: DependenceAnalysis, is_integer: bool
) -> Switch | None:
    """Returns the switch of ``equation``, or None if it is smooth in x."""
    name = get_operation_name(equation)
    if not analysis.get_flags(*equation.outvars) or analysis.are_copies_of_argument(
        equation.outvars
    ):
        return None
    if name == "rem" or is_rounding(equation) or is_bitwise(equation):
        return _build_rounding_switch(equation, is_integer)
    return _RULES[name](equation, analysis) if name in _RULES else None
