"""Derivatives of invalid batch elements: 0 for a zero tangent or cotangent, and otherwise NaN.

An invalid element is differentiated at a valid substitute point, so that no 0 · NaN contaminates
the derivatives of the other elements. ``attach_nan_derivative`` then restores the NaN wherever a
derivative of the invalid element itself is requested.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.interpreter import VariableReader
from infogeo_jax._jax.primitives import IDENTITY_PRIMITIVES, Tangent, define_elementwise_primitive
from infogeo_jax._jax.types import PyTree

# Masking a closed-over array copies it for each batch element, so larger ones are not masked.
_MAX_MASKED_CLOSURE_SIZE = 4096


def _propagate_nan_tangent(tangent: Array, is_valid: Array) -> Array:
    """Returns NaN where an invalid element has a nonzero ``tangent``, and 0 elsewhere."""
    return _nan_tangent_p.bind(tangent, jnp.broadcast_to(is_valid, jnp.shape(tangent)))


def _nan_tangent_impl(tangent: Array, is_valid: Array) -> Array:
    return jnp.where(is_valid | (tangent == 0), jnp.zeros_like(tangent), jnp.nan)


def _nan_tangent_jvp(tangent_dot: Array, tangent: Array, is_valid: Array) -> Array:
    return _nan_tangent_p.bind(tangent_dot, is_valid)


def _nan_tangent_transpose(
    cotangent: Array, tangent: ad.UndefinedPrimal, is_valid: Array
) -> list[Array | None]:
    return [_nan_tangent_p.bind(cotangent, is_valid), None]


# A primitive, because JAX cannot transpose a comparison of a tangent with 0. It is declared to be
# linear and its own transpose, so that reverse mode applies the same test to the cotangent.
_nan_tangent_p = define_elementwise_primitive("nan_tangent", _nan_tangent_impl)
ad.deflinear2(_nan_tangent_p, _nan_tangent_transpose)
ad.defjvp(_nan_tangent_p, _nan_tangent_jvp, None)


def substitute_invalid_primal(x: Array, is_valid: Array, substitute: Array) -> Array:
    """Returns ``x``, except that under differentiation an invalid element becomes ``substitute``.

    Leaving the value unchanged otherwise lets XLA share work between the check that computed
    ``is_valid`` and the computation that follows.
    """
    operands = jnp.broadcast_arrays(x, is_valid, lax.stop_gradient(substitute))
    return _substitute_primal_p.bind(*operands)


def _substitute_primal_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent]
) -> tuple[Array, Array]:
    x, is_valid, substitute = primals
    primal = jnp.where(is_valid, x, substitute)
    return primal, jnp.where(is_valid, ad.instantiate_zeros(tangents[0]), 0)


# A primitive, because `apply_primal_substitution` must find it in a jaxpr. The rule of a
# `custom_jvp` would run only for an `x` that is itself being differentiated.
_substitute_primal_p = define_elementwise_primitive(
    "substitute_primal", lambda x, is_valid, substitute: x
)
ad.primitive_jvps[_substitute_primal_p] = _substitute_primal_jvp
IDENTITY_PRIMITIVES.add(_substitute_primal_p)


def apply_primal_substitution(
    equation: JaxprEqn, read: VariableReader[Array]
) -> list[Array] | None:
    """Overrides each ``substitute_invalid_primal`` equation so that it always substitutes.

    In a program that is being differentiated, an invalid operand without a tangent must be replaced
    too, although JAX does not call the JVP rule for it.
    """
    if equation.primitive is not _substitute_primal_p:
        return None
    x, is_valid, substitute = map(read, equation.invars)
    return [jnp.where(is_valid, x, substitute)]


def call_with_masked_gradient(
    function: Callable[..., PyTree], is_valid: Array, *args: PyTree
) -> PyTree:
    """Computes ``function(*args)``, with derivative 0 unless ``is_valid``, even if its own is NaN.

    This is for a user's function, for which no valid substitute point is known. The mask also
    covers the arrays that ``function`` closes over, up to ``_MAX_MASKED_CLOSURE_SIZE`` entries.
    """

    def mask_gradient(x: Array) -> Array:
        return jnp.where(is_valid, x, lax.stop_gradient(x))

    def mask_gradient_if_small(x: Array) -> Array:
        return mask_gradient(x) if x.size <= _MAX_MASKED_CLOSURE_SIZE else x

    closure = jax.tree.map(mask_gradient_if_small, convert_closure(function, *args))
    results = closure(*jax.tree.map(mask_gradient, args))
    return jax.tree.map(mask_gradient, results)


@custom_jvp
def attach_nan_derivative(y: Array, is_valid: Array, inputs: Sequence[Array]) -> Array:
    """Returns ``y``, whose derivative is NaN where not ``is_valid``.

    That holds for the derivative in ``inputs``, and in everything else that ``y`` depends on.
    """
    return y


def _attach_nan_derivative_jvp(
    primals: tuple[Array, Array, Sequence[Array]],
    tangents: tuple[Array | SymbolicZero, PyTree, Sequence[Array | SymbolicZero]],
) -> tuple[Array, Array]:
    y, is_valid, _ = primals
    y_dot, _, input_tangents = tangents
    # Test the inputs' tangents directly, because the derivative at the substitute point may be 0.
    input_terms = (
        _propagate_nan_tangent(tangent, jnp.all(is_valid)).sum()
        for tangent in input_tangents
        if not isinstance(tangent, SymbolicZero)
    )
    nan_or_zero = sum(input_terms, jnp.zeros((), y.dtype))
    nan_or_zero = jnp.broadcast_to(nan_or_zero, y.shape).astype(y.dtype)
    result_dot = _propagate_nan_tangent(nan_or_zero, is_valid)
    if not isinstance(y_dot, SymbolicZero):
        result_dot += y_dot + _propagate_nan_tangent(y_dot, is_valid)
    return attach_nan_derivative(*primals), result_dot


attach_nan_derivative.defjvp(_attach_nan_derivative_jvp, symbolic_zeros=True)


@custom_jvp
def _select_value(value: Array, x: Array) -> Array:
    """Returns ``value``. ``x`` is an argument so that the JVP rule receives its tangent."""
    return value


@_select_value.defjvp
def _select_value_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    _, x_dot = tangents
    return _select_value(*primals), x_dot


def replace_value(x: Array, value: Array) -> Array:
    """Returns the value of ``value`` with the derivatives of ``x``."""
    value = lax.stop_gradient(jnp.asarray(value, jnp.result_type(x)))
    return _select_value(*jnp.broadcast_arrays(value, x))
