"""An interpreter whose values record how they were computed, for passes that match patterns.

It inlines every ``jit``, so a pattern may span several functions. A pass may replace the value of
an expression by an equivalent one, and later patterns still see the original equation.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.equations import (
    EquationParams,
    Jaxpr,
    JaxprEqn,
    get_aval,
    get_call_body,
)
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax._jax.types import PyTree, Shape

# Each entry of these primitives' outputs is a copy of an entry of a floating-point operand. Their
# other operands are indices or predicates.
COPYING_PRIMITIVES = frozenset(
    """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape rev
    scatter select_n slice split squeeze stack tile transpose unstack
    """.split()  # noqa: SIM905
)
# The name of a `jit` equation that is not inlined. No Python function has it.
OPAQUE_CALL_NAME = "<opaque>"
# These map an array whose entries are all equal to another such array.
_CONSTANT_PRESERVING_PRIMITIVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """An array, and the equation that computed it.

    Attributes:
        value: The array, or a literal.
        is_variable: Whether it depends on the arguments of the function being interpreted.
        constant: The number that all entries equal, if that is known at trace time.
        equation: The equation, or None for an input of the program.
        operands: The operands of ``equation``.
        output_index: The position of the array among the outputs of ``equation``.
    """

    value: Array
    is_variable: bool
    constant: float | None = None
    equation: JaxprEqn | None = None
    operands: Sequence["Expression"] = ()
    output_index: int = 0

    @classmethod
    def from_input(cls, value: Array, is_variable: bool = False) -> Self:
        """Returns the expression for an argument, a closed-over array or a literal."""
        is_known = not is_tracer(value) and np.size(value) == 1
        is_number = is_known and np.dtype(jax.typeof(value).dtype).kind in "iuf"
        return cls(value, is_variable, float(np.asarray(value).item()) if is_number else None)

    @property
    def name(self) -> str | None:
        """The name of the primitive that computed the array."""
        return None if self.equation is None else self.equation.primitive.name

    @property
    def params(self) -> EquationParams:
        return {} if self.equation is None else self.equation.params

    @property
    def shape(self) -> Shape:
        return jax.typeof(self.value).shape

    @property
    def dtype(self) -> np.dtype:
        return jax.typeof(self.value).dtype

    @property
    def is_floating(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    def match_chain(self, *names: str) -> "Expression | None":
        """Returns x if the array is ``f(g(…(x)))``, for the unary primitives ``names``."""
        expression = self
        for name in names:
            if expression.name != name:
                return None
            expression = expression.operands[0]
        return expression

    def apply_primitive(self, inputs: Sequence[Array]) -> Array:
        """Evaluates the array's equation on other ``inputs``."""
        assert self.equation is not None
        return bind_equation(self.equation, inputs)[self.output_index]


# Returns the outputs of an equation given its operands, or None to have it evaluated normally.
type ExpressionOverride = Callable[[JaxprEqn, Sequence[Expression]], Sequence[Expression] | None]


def is_transparent_call(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` is a call that a pass may replace by its body."""
    is_plain_call = equation.primitive.name in ("jit", "closed_call")
    return is_plain_call and equation.params.get("name") != OPAQUE_CALL_NAME


def _propagate_constant(equation: JaxprEqn, operands: Sequence[Expression]) -> float | None:
    """Returns the ``constant`` of the output of ``equation``."""
    if equation.primitive.name not in _CONSTANT_PRESERVING_PRIMITIVES:
        return None
    constant, dtype = operands[0].constant, get_aval(equation.outvars[0]).dtype
    if constant is None or not jnp.issubdtype(dtype, jnp.floating):
        return None
    with np.errstate(over="ignore"):
        return float(np.asarray(constant).astype(dtype))


def record_outputs(
    equation: JaxprEqn, operands: Sequence[Expression], values: Sequence[Array]
) -> list[Expression]:
    """Returns the expressions for ``values``, the outputs of ``equation``."""
    is_variable = any(operand.is_variable for operand in operands)
    constant = _propagate_constant(equation, operands)
    return [
        Expression(value, is_variable, constant, equation, operands, index)
        for index, value in enumerate(values)
    ]


def _as_expression(x: Expression | Array) -> Expression:
    return x if isinstance(x, Expression) else Expression.from_input(x)


def _evaluate_equation(
    override: ExpressionOverride | None,
    equation: JaxprEqn,
    read: VariableReader[Expression | Array],
) -> Sequence[Expression]:
    operands = [_as_expression(read(atom)) for atom in equation.invars]
    if override is not None and (outputs := override(equation, operands)) is not None:
        return outputs
    if is_transparent_call(equation) and (body := get_call_body(equation)) is not None:
        return interpret_expressions(body.jaxpr, body.consts, operands, override)
    values = bind_equation(equation, [operand.value for operand in operands])
    return record_outputs(equation, operands, values)


def interpret_expressions(
    jaxpr: Jaxpr,
    consts: Sequence[Array],
    args: Sequence[Expression],
    override: ExpressionOverride | None = None,
) -> list[Expression]:
    """Evaluates ``jaxpr`` on expressions. ``override`` also applies inside inlined calls."""
    evaluate = functools.partial(_evaluate_equation, override)
    outputs = interpret_jaxpr(jaxpr, [_as_expression(x) for x in consts], args, override=evaluate)
    return [_as_expression(x) for x in outputs]


def trace_expressions(
    function: Callable[..., PyTree], *args: PyTree, override: ExpressionOverride | None = None
) -> PyTree:
    """Returns ``function(*args)`` with an ``Expression`` for each array."""
    return interpret_closure(convert_closure(function, *args), *args, override=override)


def interpret_closure(
    closure: ConvertedClosure, *args: PyTree, override: ExpressionOverride | None = None
) -> PyTree:
    """Returns ``closure(*args)`` with an ``Expression`` for each array."""
    program = closure.func
    consts, leaves = program.split_inputs(jax.tree.leaves((closure.args, args)))
    variables = [Expression(leaf, is_variable=True) for leaf in leaves]
    outputs = interpret_expressions(program.jaxpr, consts, variables, override)
    return program.out_tree.unflatten(outputs)


def evaluate_bottom_up[T](
    root: Expression,
    results: dict[Expression, T],
    should_descend: Callable[[Expression], bool],
    evaluate: Callable[[Expression], T],
) -> T:
    """Stores ``evaluate(expression)`` in ``results`` for ``root`` and its operands, operands first.

    Each expression is evaluated once. There is no recursion, since an unrolled loop may be deeper
    than Python's stack.

    Args:
        root: The expression whose result is returned.
        results: The results so far, which are reused.
        should_descend: Selects the expressions whose operands are visited.
        evaluate: Computes one result, and may read those of the visited operands.
    """
    stack = [root]
    while stack:
        expression = stack[-1]
        operands = expression.operands if should_descend(expression) else ()
        if expression in results:
            stack.pop()
        elif pending := [operand for operand in operands if operand not in results]:
            stack.extend(pending)
        else:
            results[expression] = evaluate(expression)
    return results[root]
