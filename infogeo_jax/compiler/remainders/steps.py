"""Values that depend on the point only through decisions, and so have a derivative of 0.

Predicates, indices, roundings and the nodes of an adaptive quadrature are of this kind.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax.compiler.remainders.expansion import Expansion, subtract_directly


class Step(NamedTuple):
    """A piecewise constant array.

    Attributes:
        start: Its value at p.
        end: Its value at q.
        constant: For a domain check such as ``where(x > 0, 1, nan)``, the value other than NaN.
    """

    start: Array
    end: Array
    constant: Array | None = None


# What the interpreter stores for a variable. An array does not depend on the point.
type Value = Expansion | Step | Array


def is_variable(x: object) -> bool:
    """Returns whether ``x`` depends on the point. Such a value is a leaf to the interpreter."""
    return isinstance(x, Expansion | Step)


def get_start(x: Value) -> Array:
    return x.start if isinstance(x, Expansion | Step) else x


def get_end(x: Value) -> Array:
    return x.end if isinstance(x, Expansion | Step) else x


def is_floating(x: Value) -> bool:
    return jnp.issubdtype(jax.typeof(get_start(x)).dtype, jnp.floating)


def add_jump(x: Expansion, end: Array) -> Expansion:
    """Returns ``x``, which continues the branch taken at p, with ``end`` as its value at q."""
    has_jump = end != x.end
    jump, jump_magnitude = subtract_directly(x.end, end)
    jump = jnp.where(has_jump, jump, 0)
    remainder, magnitude = x.get_remainder()
    magnitude += jnp.where(has_jump, jump_magnitude, 0)
    # The continued branch may be undefined at q, or much larger than either value.
    direct = Expansion.from_values(x.start, end, x.linear)
    direct_remainder, direct_magnitude = direct.get_remainder()
    is_continued = (magnitude <= direct_magnitude) | (~has_jump & jnp.isinf(end))
    return Expansion(
        x.start,
        end,
        jnp.where(has_jump, direct.difference, x.difference),
        x.linear,
        jnp.where(is_continued, remainder + jump, direct_remainder),
        jnp.where(is_continued, magnitude, direct_magnitude),
    )


def evaluate_ends(equation: JaxprEqn, inputs: Sequence[Value]) -> tuple[list[Array], list[Array]]:
    """Evaluates ``equation`` at p and at q."""
    starts, ends = ([get_part(x) for x in inputs] for get_part in (get_start, get_end))
    return bind_equation(equation, starts), bind_equation(equation, ends)


def compare_toward_end(equation: JaxprEqn, inputs: Sequence[Value]) -> Step:
    """Evaluates a comparison, and breaks a tie at p toward q.

    The curvature of ψ may jump there, as that of max(x, 0)² does at x = 0.
    """
    (start,), (end,) = evaluate_ends(equation, inputs)
    return Step(jnp.where(jnp.equal(*map(get_start, inputs)), end, start), end)


def evaluate_steps(equation: JaxprEqn, inputs: Sequence[Value], is_discrete: bool) -> list[Value]:
    """Evaluates an equation whose results are piecewise constant."""
    constants = [x.constant if isinstance(x, Step) else x for x in inputs]
    starts, ends = evaluate_ends(equation, inputs)
    if is_discrete or any(x is None or isinstance(x, Expansion) for x in constants):
        return list(map(Step, starts, ends))
    return list(map(Step, starts, ends, bind_equation(equation, constants)))


def subtract_values(equation: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
    """Expands any differentiable equation by direct subtraction."""
    expansions = {i: x for i, x in enumerate(inputs) if isinstance(x, Expansion)}

    def evaluate_start(starts: dict[int, Array]) -> list[Array]:
        return bind_equation(equation, [starts.get(i, get_start(x)) for i, x in enumerate(inputs)])

    primals, tangents = (
        {i: getattr(x, part) for i, x in expansions.items()} for part in ("start", "linear")
    )
    starts, linears = jax.jvp(evaluate_start, (primals,), (tangents,))
    ends = bind_equation(equation, [get_end(x) for x in inputs])
    return [
        Expansion.from_values(start, end, linear) if is_floating(start) else Step(start, end)
        for start, end, linear in zip(starts, ends, linears, strict=True)
    ]
