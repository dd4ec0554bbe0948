"""The jaxpr interpreter on which every program transformation is built.

It is generic in the type ``T`` of the values that it stores for variables: arrays, or a pass's own
representation of them.
"""

from collections.abc import Callable, Sequence

from jax import Array

from infogeo_jax._jax.equations import Atom, Jaxpr, JaxprEqn, Literal, Var

# Returns the value of a literal, or of a variable that has already been computed.
type VariableReader[T] = Callable[[Atom], T]
# Returns the outputs of an equation, or None to have it evaluated normally.
type EquationOverride[T] = Callable[[JaxprEqn, VariableReader[T]], Sequence[T] | None]
type EquationPredicate = Callable[[JaxprEqn], bool]


def find_live_equations(jaxpr: Jaxpr, is_source: EquationPredicate | None = None) -> list[JaxprEqn]:
    """Returns the equations that outputs or effects depend on, ignoring the inputs of sources."""
    live_vars = {var for var in jaxpr.outvars if isinstance(var, Var)}
    live_equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or live_vars.intersection(equation.outvars):
            live_equations.append(equation)
            if is_source is None or not is_source(equation):
                live_vars.update(var for var in equation.invars if isinstance(var, Var))
    return live_equations[::-1]


def bind_equation(equation: JaxprEqn, inputs: Sequence[object]) -> list[Array]:
    """Applies the primitive of ``equation``, with its parameters, to new ``inputs``."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def interpret_jaxpr[T](
    jaxpr: Jaxpr,
    consts: Sequence[T],
    args: Sequence[T],
    override: EquationOverride[T | Array] | None = None,
    is_source: EquationPredicate | None = None,
) -> list[T | Array]:
    """Evaluates ``jaxpr``, skipping its dead code.

    Args:
        jaxpr: The program to evaluate.
        consts: The values of ``jaxpr.constvars``.
        args: The values of ``jaxpr.invars``.
        override: ``override(equation, read)``, which may supply the outputs of any equation.
        is_source: Selects equations whose inputs are not computed. ``override`` must supply their
            outputs.

    Returns:
        The values of ``jaxpr.outvars``.
    """
    values: dict[Var, T | Array] = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True)
    )

    def read_atom(atom: Atom) -> T | Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in find_live_equations(jaxpr, is_source):
        outputs = None if override is None else override(equation, read_atom)
        if outputs is None:
            outputs = bind_equation(equation, [read_atom(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]
