"""A pass that inlines calls and control flow, so that every comparison is in one flat jaxpr."""

import contextvars
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    get_aval,
    get_function_name,
    is_library_function,
)
from infogeo_jax._jax.interpreter import VariableReader, interpret_jaxpr
from infogeo_jax._jax.types import PyTree

# The parameter that holds the body, by the name of the primitive.
_BODY_PARAMS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM_DERIVATIVE_PRIMITIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# A function with a custom derivative that uses one of these is a special function, such as
# `logaddexp` or `log_ndtr`. Its comparisons select among formulas for one smooth function.
_TRANSCENDENTAL_PRIMITIVES = frozenset({"exp", "expm1", "log", "log1p", "erf", "erfc", "lgamma"})
# Special functions of JAX that have no custom derivative. `vmap` and `grad` keep these names, and
# also keep a function smooth.
_SMOOTH_FUNCTIONS = frozenset({"_betaln"})
# Enough for a binary search in any table, or for the layers of a network.
_MAX_UNROLLED_LENGTH = 32

_is_tracing_for_analysis = contextvars.ContextVar("is_tracing_for_analysis", default=False)


def is_tracing_for_analysis() -> bool:
    """Returns whether ``flatten_function`` is tracing, which needs no stable rewrites.

    They replace smooth operations by formulas with branches, which would count as switches.
    """
    return _is_tracing_for_analysis.get()


def get_operation_name(equation: JaxprEqn) -> str:
    """Returns the name of the primitive, or of the high-level operation that it stands for."""
    operation = equation.params.get("_prim")
    return equation.primitive.name if operation is None else type(operation).__name__


def iterate_primitive_names(equation: JaxprEqn) -> Iterator[str]:
    """Yields the name of the primitive of ``equation``, and those in its bodies at any depth."""
    yield equation.primitive.name
    for body in jaxprs_in_params(equation.params):
        for inner_equation in body.eqns:
            yield from iterate_primitive_names(inner_equation)


def _inline_body(body: ClosedJaxpr | Jaxpr, inputs: Sequence[Array]) -> list[Array]:
    jaxpr, consts = (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, [])
    return interpret_jaxpr(jaxpr, consts, inputs, override=_inline_equation)


def _unroll_scan(equation: JaxprEqn, inputs: Sequence[Array]) -> list[Array]:
    """Inlines every iteration. An operand is scanned if it has one axis more than in the body."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    is_scanned = [jnp.ndim(x) > aval.ndim for x, aval in zip(inputs, body.in_avals, strict=True)]
    output_pairs = zip(equation.outvars, body.out_avals, strict=True)
    carry_count = sum(get_aval(var).ndim == aval.ndim for var, aval in output_pairs)
    scanned_start = is_scanned.count(False)
    consts = inputs[: scanned_start - carry_count]
    carry = list(inputs[scanned_start - carry_count : scanned_start])
    rows = {}
    for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
        slices = [lax.index_in_dim(x, index, keepdims=False) for x in inputs[scanned_start:]]
        outputs = _inline_body(body, [*consts, *carry, *slices])
        carry, rows[index] = outputs[:carry_count], outputs[carry_count:]
    return carry + [jnp.stack(column) for column in zip(*map(rows.get, range(length)), strict=True)]


def _inline_equation(equation: JaxprEqn, read: VariableReader[Array]) -> list[Array] | None:
    name, params = equation.primitive.name, equation.params
    inputs = [read(atom) for atom in equation.invars]
    if is_library_function(equation) or get_function_name(equation) in _SMOOTH_FUNCTIONS:
        return None
    if name in _BODY_PARAMS:
        return _inline_body(params[_BODY_PARAMS[name]], inputs)
    if name in _CUSTOM_DERIVATIVE_PRIMITIVES:
        is_special = _TRANSCENDENTAL_PRIMITIVES.intersection(iterate_primitive_names(equation))
        return None if is_special else _inline_body(params["call_jaxpr"], inputs)
    if name == "cond":
        results = [_inline_body(branch, inputs[1:]) for branch in params["branches"]]
        return [lax.select_n(inputs[0], *cases) for cases in zip(*results, strict=True)]
    if name == "scan" and 0 < params["length"] <= _MAX_UNROLLED_LENGTH:
        return _unroll_scan(equation, inputs)
    return None


def flatten_function(function: Callable[[Array], PyTree], x: Array) -> ConvertedClosure:
    """Traces ``function`` at the type of ``x``, with calls, branches and short loops inlined."""
    token = _is_tracing_for_analysis.set(True)
    try:
        closure = convert_closure(function, x)
    finally:
        _is_tracing_for_analysis.reset(token)
    return convert_closure(lambda x: closure(x, override=_inline_equation), x)
