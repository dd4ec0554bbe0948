"""Gives each result of an elementwise program a loop of its own.

A fused loop on a CPU has one output, so XLA stores the intermediate arrays that several results
share. Repeating their computation for each result is faster, and compiles fewer kernels.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array, lax

from infogeo_jax._jax.equations import JaxprEqn, Var
from infogeo_jax._jax.interpreter import VariableReader, find_live_equations, interpret_jaxpr

# Storing the shared arrays takes about as long as this many evaluations of the whole program.
_MAX_REPETITION_FACTOR = 2.5


def _is_barrier(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "optimization_barrier"


def evaluate_in_separate_loops(
    function: Callable[..., list[Array]],
    inputs: Sequence[Array],
    is_fusible: Callable[[JaxprEqn], bool],
) -> list[Array]:
    """Returns ``function(*inputs)``. ``is_fusible`` selects the equations that fit in one loop."""
    closed = jax.make_jaxpr(function)(*inputs)
    jaxpr, equations = closed.jaxpr, find_live_equations(closed.jaxpr)
    outvars = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    computed_vars = [var for equation in equations for var in equation.outvars if var in outvars]
    is_elementwise = all(_is_barrier(x) or is_fusible(x) for x in equations)
    if len(computed_vars) < 2 or not is_elementwise:
        return interpret_jaxpr(jaxpr, closed.consts, inputs)
    programs = {var: jaxpr.replace(outvars=[var]) for var in computed_vars}

    def count_equations(var: Var) -> int:
        # A result that is computed from another result reads it.
        other_vars = outvars - {var}
        return len(find_live_equations(programs[var], lambda x: other_vars.issuperset(x.outvars)))

    if sum(map(count_equations, programs)) > _MAX_REPETITION_FACTOR * len(equations):
        return interpret_jaxpr(jaxpr, closed.consts, inputs)
    results: dict[Var, Array] = {}

    def is_finished(equation: JaxprEqn) -> bool:
        return all(var in results for var in equation.outvars)

    def override_equation(equation: JaxprEqn, read: VariableReader[Array]) -> list[Array] | None:
        if is_finished(equation):
            return [results[var] for var in equation.outvars]
        return [read(atom) for atom in equation.invars] if _is_barrier(equation) else None

    copies = inputs
    for var, program in programs.items():
        # One more barrier for each loop keeps XLA from merging the computations again.
        copies = [lax.optimization_barrier(x) for x in copies]
        (result,) = interpret_jaxpr(program, closed.consts, copies, override_equation, is_finished)
        results[var] = lax.optimization_barrier(result)
    return interpret_jaxpr(jaxpr, closed.consts, inputs, override_equation, is_finished)
