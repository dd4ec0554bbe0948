"""Recognition of a call of one of JAX's elementwise functions, also under ``vmap``.

A call's name does not identify it, because the name survives ``vmap`` and ``grad``. So the call is
compared with a fresh trace of the function on scalars. The two must have the same equations, apart
from the broadcasts and transpositions that align the operands.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    JaxprEqn,
    get_aval,
    get_call_body,
    get_jvp_rule_location,
)
from infogeo_jax._jax.interpreter import VariableReader, interpret_jaxpr
from infogeo_jax._jax.types import Shape

# An operand's index and one of its axes, paired with the axis of a result that runs along it.
type _AxisLink = tuple[tuple[int, int], int]


class _Formula(NamedTuple):
    """An array as an elementwise function of a call's operands.

    Attributes:
        identifier: A number that is equal for equal functions.
        axis_links: The positions of the operands' axes in the array, except those of length 1.
    """

    identifier: int
    axis_links: frozenset[_AxisLink] = frozenset()


class _FormulaTable:
    """Assigns identifiers to formulas, so that a comparison does not depend on their size."""

    def __init__(self) -> None:
        self._identifiers: dict[Hashable, int] = {}

    def _get_identifier(self, *key: Hashable) -> int:
        return self._identifiers.setdefault(key, len(self._identifiers))

    def _as_formula(self, x: _Formula | Array) -> _Formula:
        if isinstance(x, _Formula):
            return x
        return _Formula(self._get_identifier("literal", np.asarray(x, float).tobytes()))

    def describe_operand(self, index: int, shape: Shape) -> _Formula:
        """Returns the formula for the operand at ``index`` itself."""
        links = (((index, axis), axis) for axis, size in enumerate(shape) if size != 1)
        return _Formula(self._get_identifier("operand", index), frozenset(links))

    def describe_body(self, body: ClosedJaxpr, operands: Sequence[_Formula]) -> list[_Formula]:
        """Returns the formulas for the outputs of ``body``."""

        def describe_equation(
            equation: JaxprEqn, read: VariableReader[_Formula | Array]
        ) -> list[_Formula]:
            inputs = [self._as_formula(read(atom)) for atom in equation.invars]
            return self.describe_equation(equation, inputs)

        # An array constant equals no other, since its axes would have to be aligned too.
        consts = [_Formula(self._get_identifier(object())) for _ in body.consts]
        outputs = interpret_jaxpr(body.jaxpr, consts, operands, override=describe_equation)
        return [self._as_formula(output) for output in outputs]

    def describe_equation(self, equation: JaxprEqn, operands: Sequence[_Formula]) -> list[_Formula]:
        """Returns the formulas for the outputs of ``equation``."""
        name, params = equation.primitive.name, equation.params
        if name in ("broadcast_in_dim", "transpose"):
            is_broadcast = name == "broadcast_in_dim"
            axes = (
                params["broadcast_dimensions"]
                if is_broadcast
                else np.argsort(params["permutation"])
            )
            links = frozenset((source, int(axes[axis])) for source, axis in operands[0].axis_links)
            return [operands[0]._replace(axis_links=links)]
        if (
            name == "convert_element_type"
            and params["new_dtype"] == get_aval(equation.invars[0]).dtype
        ):
            return list(operands)
        if (body := get_call_body(equation)) is not None:
            outputs = self.describe_body(body, operands)
            if name == "jit":
                return outputs
            rule = get_jvp_rule_location(equation)
            return [
                output._replace(identifier=self._get_identifier(name, rule, output.identifier))
                for output in outputs
            ]
        key = (name, *params.items(), *(operand.identifier for operand in operands))
        links = frozenset().union(*(operand.axis_links for operand in operands))
        indices = range(len(equation.outvars))
        return [_Formula(self._get_identifier(key, index), links) for index in indices]


def _align_operand(x: Array, output_axes: Sequence[int], shape: Shape) -> Array:
    """Broadcasts ``x`` to ``shape``, with its axes of length other than 1 at ``output_axes``."""
    x = jnp.squeeze(x).transpose(np.argsort(output_axes).tolist())
    return lax.broadcast_in_dim(x, shape, sorted(output_axes))


def match_elementwise_call(
    equation: JaxprEqn, operands: Sequence[Array], function: Callable[[Array, Array], Array]
) -> list[Array] | None:
    """Returns ``operands`` broadcast to the result's shape, if ``equation`` applies ``function``.

    The result is None if the call ``equation`` computes anything else, or has another derivative.
    """
    avals = [get_aval(atom) for atom in [*equation.invars, *equation.outvars]]
    dtype, shape = avals[-1].dtype, avals[-1].shape
    is_binary = len(equation.invars) == 2 and len(equation.outvars) == 1
    if not is_binary or any(aval.dtype != dtype for aval in avals):
        return None
    table = _FormulaTable()
    scalar = jax.ShapeDtypeStruct((), dtype)
    scalar_operands = [table.describe_operand(index, ()) for index in range(2)]
    (expected,) = table.describe_body(jax.make_jaxpr(function)(scalar, scalar), scalar_operands)
    array_operands = [table.describe_operand(index, avals[index].shape) for index in range(2)]
    (actual,) = table.describe_equation(equation, array_operands)
    output_axes = dict(sorted(actual.axis_links))
    # An axis that is linked twice is combined with itself, as in an outer product.
    if actual.identifier != expected.identifier or len(output_axes) != len(actual.axis_links):
        return None
    return [
        _align_operand(
            x, [axis for source, axis in output_axes.items() if source[0] == index], shape
        )
        for index, x in enumerate(operands)
    ]
