"""Evaluation of a tracer that depends on no input, such as ``jnp.linspace(0, 1)`` under ``jit``."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import DynamicJaxprTracer

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.interpreter import bind_equation


def _lower_tracer(x: Any) -> Any:
    """Returns the literal or the closed-over value that ``x`` stands for, or else ``x``."""
    return x.full_lower() if isinstance(x, DynamicJaxprTracer) else x


def _find_equations(tracer: Array) -> list[Any] | None:
    """Returns the equations that compute ``tracer`` in order, or None if it depends on an input."""
    equations: dict[int, Any] = {}
    stack = [tracer]
    while stack:
        x = _lower_tracer(stack.pop())
        if not is_tracer(x):
            continue
        # On a mesh, the parameters of an equation refer to axes that exist only inside the trace.
        is_staged = isinstance(x, DynamicJaxprTracer) and jax.typeof(x).sharding.mesh.empty
        if not is_staged or x.parent is None or x.parent.effects:
            return None
        inputs = filter(is_tracer, map(_lower_tracer, x.parent.in_tracers))
        if pending := [y for y in inputs if id(getattr(y, "parent", None)) not in equations]:
            stack += [x, *pending]
        else:
            equations.setdefault(id(x.parent), x.parent)
    return list(equations.values())


def fold_constant(x: Array) -> Array:
    """Returns the value of the tracer ``x`` if it depends on no traced input, or else ``x``."""
    if (equations := _find_equations(x)) is None:
        return x
    values: dict[object, Array] = {}

    def read_value(tracer: Array) -> Array:
        y = _lower_tracer(tracer)
        return values[y.val] if is_tracer(y) else y

    with jax.ensure_compile_time_eval():
        for equation in equations:
            outputs = bind_equation(equation, list(map(read_value, equation.in_tracers)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return jnp.asarray(read_value(x))
