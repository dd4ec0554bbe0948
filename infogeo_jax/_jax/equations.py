"""The types of a jaxpr, and where JAX's higher-order primitives store their bodies."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun

from infogeo_jax._jax.primitives import INLINED_PRIMITIVES

__all__ = [
    "Atom",
    "ClosedJaxpr",
    "EquationParams",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "Var",
    "get_aval",
    "get_call_body",
    "get_function_name",
    "get_inlined_call",
    "get_jvp_rule_location",
    "has_control_flow_bodies",
    "has_jax_rule",
    "is_library_function",
    "iterate_equations",
    "map_body_operands",
    "map_control_flow_bodies",
    "split_scan_operands",
]

# An operand of an equation, or an output of a jaxpr.
type Atom = Var | Literal
# The static parameters of an equation, whose types depend on its primitive.
type EquationParams = Mapping[str, Any]

# The parameters that hold jaxprs, by the name of the primitive.
_CALL_BODY_PARAM = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_CONTROL_FLOW_BODY_PARAMS = {
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "scan": ("jaxpr",),
    "remat2": ("jaxpr",),
}


def get_aval(atom: Atom) -> ShapedArray:
    """Returns the abstract value of an array operand, with its shape and dtype."""
    # JAX annotates `aval` with a base class that has neither.
    return cast(ShapedArray, atom.aval)


def get_call_body(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Returns the body of a call, with or without a custom derivative, or None if it is no call."""
    param_name = _CALL_BODY_PARAM.get(equation.primitive.name)
    return None if param_name is None else equation.params[param_name]


def get_function_name(equation: JaxprEqn) -> str | None:
    """Returns the name of the function that a call was traced from, or None if it is no call.

    The name survives ``vmap`` and ``grad``, so it does not determine what the call computes.
    """
    body = get_call_body(equation)
    return None if body is None else body.jaxpr.debug_info.func_name


def get_jvp_rule_location(equation: JaxprEqn) -> tuple[str, str | None] | None:
    """Returns the name and the source file of a ``custom_jvp``'s rule, or None if there is none."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    debug_info = equation.params["jvp_jaxpr_fun"].debug_info
    return debug_info.func_name, debug_info.func_filename


def has_jax_rule(equation: JaxprEqn, *rule_names: str) -> bool:
    """Returns whether ``equation`` is a ``custom_jvp`` with one of JAX's own ``rule_names``."""
    name, filename = get_jvp_rule_location(equation) or (None, None)
    return name in rule_names and (filename or "").startswith(jax.__path__[0])


def is_library_function(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` calls a ``custom_jvp`` of ``_jax/custom_derivatives.py``."""
    return equation.primitive.name == "custom_jvp_call" and any(
        inner.primitive.name == "batched_like" for inner in equation.params["call_jaxpr"].eqns
    )


def get_inlined_call[T](
    equation: JaxprEqn, inputs: Sequence[T]
) -> tuple[ClosedJaxpr, Sequence[T]] | None:
    """Returns a jaxpr and its inputs that compute ``equation``, without its derivative rules.

    The result is None for control flow, and for a primitive that has no such body.
    """
    primitive, params = equation.primitive, equation.params
    if primitive.name == "custom_linear_solve":
        # The inputs are the constants of each of its bodies in turn, then the right-hand side.
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        solve_inputs = [*inputs[start : start + lengths.solve], *inputs[sum(lengths) :]]
        return params["jaxprs"].solve, solve_inputs
    if primitive in INLINED_PRIMITIVES:
        avals = (var.aval for var in equation.invars)
        return jax.make_jaxpr(functools.partial(primitive.impl, **params))(*avals), inputs
    body = get_call_body(equation)
    return None if body is None else (body, inputs)


def has_control_flow_bodies(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` is a ``while``, ``cond``, ``scan`` or ``checkpoint``."""
    return equation.primitive.name in _CONTROL_FLOW_BODY_PARAMS


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of ``jaxpr``, and of each distinct call or control-flow body in it."""
    stack, visited = [jaxpr], set()
    while stack:
        for equation in stack.pop().eqns:
            yield equation
            param_names = _CONTROL_FLOW_BODY_PARAMS.get(equation.primitive.name, ())
            bodies = [get_call_body(equation), *(equation.params[name] for name in param_names)]
            for body in jax.tree.leaves(bodies):
                if id(body) not in visited:
                    visited.add(id(body))
                    stack.append(body)


def map_control_flow_bodies(
    transform: Callable[[ClosedJaxpr], ClosedJaxpr], equation: JaxprEqn
) -> JaxprEqn:
    """Applies ``transform`` to each body of a ``while``, ``cond``, ``scan`` or ``checkpoint``.

    Any other equation is returned unchanged.
    """
    param_names = _CONTROL_FLOW_BODY_PARAMS.get(equation.primitive.name)
    if param_names is None:
        return equation
    bodies = jax.tree.map(transform, {name: equation.params[name] for name in param_names})
    if equation.primitive.name == "remat2" and (body := bodies["jaxpr"]).consts:
        # The body of a checkpoint cannot hold constants, but a call inside it can.
        bodies["jaxpr"] = jax.make_jaxpr(jax.jit(jaxpr_as_fun(body)))(*body.in_avals)
    return equation.replace(params=equation.params | bodies)


def split_scan_operands[T](
    equation: JaxprEqn, operands: Sequence[T]
) -> tuple[list[T], list[T], list[T]]:
    """Splits the operands of a ``scan`` into its constants, initial carry and scanned arrays."""
    const_count, carry_count, _ = map(len, equation.params["ft_in"].unpack())
    end = const_count + carry_count
    return list(operands[:const_count]), list(operands[const_count:end]), list(operands[end:])


def map_body_operands[T](
    equation: JaxprEqn, body: ClosedJaxpr, operands: Sequence[T], carry: T
) -> list[T]:
    """Returns, for each input of ``body``, the entry of ``operands`` that supplies it.

    Args:
        equation: An equation with control-flow bodies.
        body: One of those bodies.
        operands: One entry for each operand of ``equation``.
        carry: The entry for an input that a loop carries from one iteration to the next.
    """
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        shared, initial_carry, sequences = split_scan_operands(equation, operands)
        return [*shared, *[carry] * len(initial_carry), *sequences]
    if name == "while":
        cond_end = params["cond_nconsts"]
        body_end = cond_end + params["body_nconsts"]
        consts = (
            operands[:cond_end] if body is params["cond_jaxpr"] else operands[cond_end:body_end]
        )
        return [*consts, *[carry] * (len(operands) - body_end)]
    return list(operands[1:] if name == "cond" else operands)
