"""An estimate of a formula's rounding error, from the magnitudes of its terms.

lgamma(a) + lgamma(b) − lgamma(a + b) may be small while its terms are large. This pass evaluates
the formula a second time, with every term replaced by its absolute value.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.closures import Program
from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    get_call_body,
    get_function_name,
    has_control_flow_bodies,
    is_library_function,
    map_control_flow_bodies,
)
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax.compiler.expressions import COPYING_PRIMITIVES, is_transparent_call
from infogeo_jax.numerics.special.elementary import log_p
from infogeo_jax.numerics.special.gamma import lgamma_p

# Primitives whose terms can cancel. Applied to the magnitudes of their operands, they sum them.
_SUM_PRIMITIVES = {"add", "add_any", "cumsum", "dot_general", "reduce_sum", "scatter-add"}
# Primitives that cause no cancellation, and act on magnitudes as they do on values.
_PROPAGATING_PRIMITIVES = {"mul", "convert_element_type", *COPYING_PRIMITIVES}
# lgamma shifts its argument by a recurrence, whose terms cancel even where its value is small.
_LGAMMA_SHIFT_MAGNITUDE = 4


class _Tracked(NamedTuple):
    """An array, and the magnitude of its terms, which is None if it is just ``abs(value)``."""

    value: Array
    magnitude: Array | None = None

    def get_magnitude(self) -> Array:
        """Returns the magnitude, or the value itself if it is an index or a predicate."""
        if self.magnitude is not None:
            return self.magnitude
        return jnp.abs(self.value) if _is_floating(self.value) else self.value


def _is_floating(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)


def _as_tracked(x: _Tracked | Array) -> _Tracked:
    return x if isinstance(x, _Tracked) else _Tracked(x)


def _propagate_magnitudes(
    equation: JaxprEqn, inputs: Sequence[_Tracked], output: Array
) -> list[Array] | None:
    """Returns the magnitudes of the outputs of ``equation``, the first of which is ``output``."""
    primitive, name = equation.primitive, equation.primitive.name
    if name == "sub":
        return [inputs[0].get_magnitude() + inputs[1].get_magnitude()]
    if name == "dot_general":  # Either operand may hold negative integers.
        return bind_equation(equation, [jnp.abs(x.get_magnitude()) for x in inputs])
    if name in _SUM_PRIMITIVES:
        return bind_equation(equation, [x.get_magnitude() for x in inputs])
    if primitive is lgamma_p:
        return [jnp.abs(output) + _LGAMMA_SHIFT_MAGNITUDE]

    # The remaining primitives only propagate a cancellation in their operands.
    if all(x.magnitude is None for x in inputs):
        return None
    if name in _PROPAGATING_PRIMITIVES:
        return bind_equation(equation, [x.get_magnitude() for x in inputs])
    if name == "neg":
        return [inputs[0].get_magnitude()]
    if name == "div":
        return [inputs[0].get_magnitude() / jnp.abs(inputs[1].value)]
    if primitive is log_p:
        argument = inputs[0].value + equation.params["is_log1p"]
        return [jnp.abs(output) + inputs[0].get_magnitude() / argument]
    if is_library_function(equation) and get_function_name(equation) == "logsumexp":
        # With normalized log weights, the maximum cancels a logarithm of up to this size.
        term_count = jnp.size(inputs[0].value) / max(1, output.size)
        return [jnp.abs(output) + math.log(max(1, term_count))]
    return None


def _pack_tracked(x: _Tracked) -> Array:
    """Stacks a floating-point value and its magnitude along a new last axis."""
    return jnp.stack([x.value, x.get_magnitude()], -1) if _is_floating(x.value) else x.value


def _unpack_tracked(x: Array) -> _Tracked:
    return _Tracked(*jnp.unstack(x, axis=-1)) if _is_floating(x) else _Tracked(x)


def _pack_body(body: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a control-flow body whose inputs and outputs are packed with their magnitudes."""

    def evaluate_packed(*inputs: Array) -> list[Array]:
        return [
            _pack_tracked(y)
            for y in _track_jaxpr(body.jaxpr, body.consts, [*map(_unpack_tracked, inputs)])
        ]

    packed_avals = jax.make_jaxpr(lambda *xs: [_pack_tracked(_Tracked(x)) for x in xs])(
        *body.in_avals
    )
    return jax.make_jaxpr(evaluate_packed)(*packed_avals.out_avals)


def _track_equation(equation: JaxprEqn, read: VariableReader[_Tracked | Array]) -> list[_Tracked]:
    inputs = [_as_tracked(read(atom)) for atom in equation.invars]
    has_bodies = has_control_flow_bodies(equation)
    is_user_function = equation.primitive.name == "custom_jvp_call" and not is_library_function(
        equation
    )
    if has_bodies or is_user_function:
        # An estimate needs no derivative, and a body may have none without its custom rule.
        inputs = lax.stop_gradient(inputs)
    if has_bodies:
        packed_equation = map_control_flow_bodies(_pack_body, equation)
        return [
            _unpack_tracked(y)
            for y in bind_equation(packed_equation, [*map(_pack_tracked, inputs)])
        ]
    body = get_call_body(equation)
    if body is not None and (is_user_function or is_transparent_call(equation)):
        return _track_jaxpr(body.jaxpr, body.consts, inputs)

    outputs = bind_equation(equation, [x.value for x in inputs])
    is_floating = outputs and _is_floating(outputs[0])
    if is_floating and (magnitudes := _propagate_magnitudes(equation, inputs, outputs[0])):
        return [*map(_Tracked, outputs, magnitudes)]
    return [*map(_Tracked, outputs)]


def _track_jaxpr(
    jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[_Tracked | Array]
) -> list[_Tracked]:
    outputs = interpret_jaxpr(jaxpr, consts, args, override=_track_equation)
    return [_as_tracked(y) for y in outputs]


def compute_term_magnitude(function: Partial, x: Array) -> Array:
    """Returns a magnitude that, times the machine epsilon, estimates the error of ``function(x)``.

    Args:
        function: A function with one result, from ``convert_closure`` or ``apply_stable_rewrites``.
        x: Its argument.
    """
    program = function.func
    assert isinstance(program, Program)
    (result,) = _track_jaxpr(program.jaxpr, *program.split_inputs([*function.args, x]))
    return result.get_magnitude()
