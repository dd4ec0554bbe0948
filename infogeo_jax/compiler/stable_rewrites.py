"""Rewrites of JAX's operations in a traced function to faster and more accurate equivalents.

This is how a log-partition function written with ``gammaln``, ``jax.nn.softplus``,
``log(sum(exp(x)))`` or ``x**2 / y`` gets the domain and the derivatives of ``ig.special``. A
rewrite changes no value or derivative beyond rounding, except that it avoids overflow and that the
gamma and beta functions of a negative variable are NaN. ``rewrite_log_partition`` also adds the
domain checks of ``determinants.py``.

``_rewrite_equation`` interprets one equation. ``_RULES`` has the rules for primitives, and
``_STOCK_FUNCTIONS`` those for JAX's composite functions. The function's ``jit`` calls are inlined.
Its control flow, checkpoints and custom derivatives remain, with their bodies rewritten.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.derivative_rules import FlatFn, attach_derivative_rule, link_batch_axes
from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    JaxprEqn,
    get_aval,
    get_call_body,
    get_function_name,
    has_control_flow_bodies,
    has_jax_rule,
    is_library_function,
    map_body_operands,
    map_control_flow_bodies,
)
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax._jax.types import ArrayFn, PyTree
from infogeo_jax.compiler.determinants import insert_determinant_checks
from infogeo_jax.compiler.exponential_sums import ExponentialSums
from infogeo_jax.compiler.expressions import (
    OPAQUE_CALL_NAME,
    Expression,
    ExpressionOverride,
    interpret_closure,
    interpret_expressions,
    record_outputs,
    trace_expressions,
)
from infogeo_jax.compiler.gamma_integrals import combine_gamma_terms
from infogeo_jax.compiler.stock_functions import match_elementwise_call
from infogeo_jax.numerics.special import beta, elementary, gamma, logits, quadratic

# `rule(sums, *operands)` returns the result of an equation, or None if its pattern does not match.
type _Rule = Callable[..., Array | None]
type _RuleTable = dict[str, _Rule]
type _BinaryFn = Callable[[Array, Array], Array]


def _rewrite_log(sums: ExponentialSums, x: Expression) -> Array:
    result = sums.compute_log(x)
    return elementary.log(x.value) if result is None else result


def _rewrite_log1p(sums: ExponentialSums, x: Expression) -> Array:
    result = sums.compute_log1p(x)
    return elementary.log1p(x.value) if result is None else result


def _rewrite_log2(sums: ExponentialSums, x: Expression) -> Array | None:
    result = sums.compute_log(x)
    return None if result is None else result / math.log(2)


def _rewrite_shifted_softplus(*terms: Expression) -> Array | None:
    """Rewrites max(a, b) + log1p(exp(−|a − b|)), whose own derivatives are wrong where a = b."""
    for maximum, correction in (terms, terms[::-1]):
        difference = correction.match_chain("log1p", "exp", "neg", "abs")
        if difference is None or maximum.name != "max":
            continue
        for a, b in (maximum.operands, maximum.operands[::-1]):
            is_difference = difference.name == "sub" and list(difference.operands) == [a, b]
            if is_difference or (difference is a and b.constant == 0):
                return logits.logaddexp(*jnp.broadcast_arrays(a.value, b.value))
    return None


def _rewrite_add(_: ExponentialSums, *terms: Expression) -> Array | None:
    result = _rewrite_shifted_softplus(*terms)
    return combine_gamma_terms((1, 1), terms) if result is None else result


def _match_scaled_square(expression: Expression) -> tuple[float, Expression] | None:
    """Returns (c, x) if ``expression`` is c·x² for a constant c."""
    scale = 1.0
    while expression.name in ("neg", "mul"):
        first, last = expression.operands[0], expression.operands[-1]
        if expression.name == "neg":
            scale, expression = -scale, first
        elif first is last:
            return scale, first
        elif first.constant is not None:
            scale, expression = scale * first.constant, last
        elif last.constant is not None:
            scale, expression = scale * last.constant, first
        else:
            return None
    is_square = (
        expression.name == "square"
        or (expression.name == "integer_pow" and expression.params["y"] == 2)
        or (expression.name == "pow" and expression.operands[1].constant == 2)
    )
    return (scale, expression.operands[0]) if is_square else None


def _rewrite_square_over(_: ExponentialSums, numerator: Expression, y: Expression) -> Array | None:
    """Rewrites c·x² / y to c·square_over(x, y)."""
    square = _match_scaled_square(numerator)
    if square is None or square[1].dtype != y.dtype:
        return None
    scale, x = square
    return scale * quadratic.square_over(*jnp.broadcast_arrays(x.value, y.value))


def _evaluate_logaddexp2(a: Array, b: Array) -> Array:
    return logits.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


# By the name of a primitive, all of whose operands are floating-point.
_RULES: _RuleTable = {
    "log": _rewrite_log,
    "log1p": _rewrite_log1p,
    "log2": _rewrite_log2,
    "add": _rewrite_add,
    "sub": lambda _, *terms: combine_gamma_terms((1, -1), terms),
    "div": _rewrite_square_over,
    # A constant such as Γ(−α) is no restriction on the domain.
    "lgamma": lambda _, x: gamma.lgamma_with_poles(jnp.asarray(x.value)) if x.is_variable else None,
}
# In a custom derivative rule these two are the slopes of softplus and log cosh, so their own
# derivatives are the curvature. Elsewhere they are activations, where speed matters more.
_RULES_FOR_DERIVATIVES: _RuleTable = _RULES | {
    "logistic": lambda _, x: logits.sigmoid(jnp.asarray(x.value)),
    "tanh": lambda _, x: logits.tanh(jnp.asarray(x.value)),
}
# JAX's function and its replacement, by the name of the call. The name only selects a candidate.
_STOCK_FUNCTIONS: dict[str | None, tuple[_BinaryFn, _BinaryFn]] = {
    "logaddexp": (jnp.logaddexp, logits.logaddexp),
    "logaddexp2": (jnp.logaddexp2, _evaluate_logaddexp2),
    "_betaln": (jax.scipy.special.betaln, beta.log_beta_with_poles),
}


def _apply_rule(
    rules: _RuleTable, sums: ExponentialSums, equation: JaxprEqn, operands: Sequence[Expression]
) -> Array | None:
    """Returns the result of the rule for ``equation``, or None if none applies."""
    rule = rules.get(equation.primitive.name)
    stock_entry = _STOCK_FUNCTIONS.get(get_function_name(equation))
    if not (rule or stock_entry) or not all(operand.is_floating for operand in operands):
        return None
    if rule is not None:
        return rule(sums, *operands)
    assert stock_entry is not None
    function, replacement = stock_entry
    if replacement is beta.log_beta_with_poles and not any(
        operand.is_variable for operand in operands
    ):
        return None
    inputs = match_elementwise_call(equation, [operand.value for operand in operands], function)
    return None if inputs is None else replacement(*inputs)


def _rewrite_body(
    rules: _RuleTable, body: ClosedJaxpr, is_variable: Sequence[bool], *inputs: Array
) -> list[Array]:
    """Evaluates ``body`` with the rules applied. ``is_variable`` describes each input."""
    args = [Expression(x, flag) for x, flag in zip(inputs, is_variable, strict=True)]
    return [
        y.value
        for y in interpret_expressions(body.jaxpr, body.consts, args, _build_override(rules))
    ]


def _call_with_derivative_rule(
    rules: _RuleTable, function: FlatFn, equation: JaxprEqn, operands: Sequence[Expression]
) -> list[Array]:
    """Calls ``function`` on ``operands``, with the rewritten derivative rule of ``equation``."""

    def evaluate_rule(rule: FlatFn, *inputs: Array) -> list[Array]:
        # The operands are followed by their tangents.
        flags = is_variable + [True] * (len(inputs) - len(is_variable))
        return _rewrite_body(_RULES_FOR_DERIVATIVES, jax.make_jaxpr(rule)(*inputs), flags, *inputs)

    is_variable = [operand.is_variable for operand in operands]
    may_receive_tangents = rules is _RULES_FOR_DERIVATIVES and equation.primitive.name != "while"
    function = function if may_receive_tangents else link_batch_axes(function)
    function = attach_derivative_rule(function, equation, evaluate_rule)
    return function(*(operand.value for operand in operands))


def _rewrite_control_flow(
    rules: _RuleTable, equation: JaxprEqn, operands: Sequence[Expression]
) -> list[Array]:
    is_variable = [operand.is_variable for operand in operands]

    def trace_body(body: ClosedJaxpr) -> ClosedJaxpr:
        flags = map_body_operands(equation, body, is_variable, carry=any(is_variable))
        return jax.make_jaxpr(functools.partial(_rewrite_body, rules, body, flags))(*body.in_avals)

    rewritten = map_control_flow_bodies(trace_body, equation)
    if equation.primitive.name == "while":
        return _call_with_derivative_rule(
            rules, lambda *inputs: bind_equation(rewritten, inputs), rewritten, operands
        )
    return bind_equation(rewritten, [operand.value for operand in operands])


def _rewrite_equation(
    rules: _RuleTable, sums: ExponentialSums, equation: JaxprEqn, operands: Sequence[Expression]
) -> Sequence[Expression] | None:
    """Returns the outputs of ``equation`` after rewriting, or None to leave it unchanged."""
    if (result := _apply_rule(rules, sums, equation, operands)) is not None:
        aval = get_aval(equation.outvars[0])
        result = jnp.broadcast_to(result.astype(aval.dtype), aval.shape)
        return record_outputs(equation, operands, [result])
    if has_control_flow_bodies(equation):
        return record_outputs(equation, operands, _rewrite_control_flow(rules, equation, operands))
    is_custom_call = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    if not is_custom_call or is_library_function(equation):
        return None

    body = get_call_body(equation)
    assert body is not None
    # These two rules give the derivatives of their bodies under any transformation, so the bodies
    # may be matched. The rule of `softmax` still applies to any result other than its logarithm.
    override = functools.partial(_rewrite_equation, rules, sums)
    if has_jax_rule(equation, "_logsumexp_impl_jvp"):
        return interpret_expressions(body.jaxpr, body.consts, operands, override)
    is_variable = [operand.is_variable for operand in operands]
    values = _call_with_derivative_rule(
        rules, lambda *inputs: _rewrite_body(rules, body, is_variable, *inputs), equation, operands
    )
    if has_jax_rule(equation, "_softmax_jvp"):
        outputs = interpret_expressions(body.jaxpr, body.consts, operands, override)
        return [dataclasses.replace(y, value=x) for y, x in zip(outputs, values, strict=True)]
    return record_outputs(equation, operands, values)


def _build_override(rules: _RuleTable) -> ExpressionOverride:
    """Returns the override that rewrites the equations of one trace."""
    return functools.partial(_rewrite_equation, rules, ExponentialSums())


def apply_stable_rewrites(function: Callable[..., PyTree], *args: PyTree) -> ConvertedClosure:
    """Traces ``function`` at the types of ``args``, and returns it with the rules applied."""

    def evaluate_rewritten(*args: PyTree) -> PyTree:
        outputs = trace_expressions(function, *args, override=_build_override(_RULES))
        return jax.tree.map(lambda output: output.value, outputs)

    return convert_closure(evaluate_rewritten, *args)


def rewrite_log_partition(log_partition: ArrayFn, reference: Array) -> ConvertedClosure:
    """Applies the rules to ψ, and makes it NaN beyond a singularity of a log-determinant."""

    def evaluate_rewritten(theta: Array) -> Array:
        closure = convert_closure(log_partition, theta)
        psi = interpret_closure(closure, theta, override=_build_override(_RULES)).value
        if (checked := insert_determinant_checks(closure, theta)) is None:
            return psi
        # The copy is rewritten too, because an overflow in it could also produce NaN.
        checked = jax.lax.stop_gradient(apply_stable_rewrites(checked, theta))
        checked_psi = jax.vmap(checked)(jax.lax.stop_gradient(jnp.stack([theta, reference])))[0]
        # A sum leaves the derivatives independent of the check, so they do not compute it.
        return psi + jnp.where(jnp.isnan(checked_psi), checked_psi, 0)

    return convert_closure(evaluate_rewritten, reference)


def call_without_rewrites(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Calls ``function(*args)`` as one equation, batched and lowered once and never rewritten."""

    def call_function(*args: PyTree) -> PyTree:
        return function(*args)

    call_function.__name__ = OPAQUE_CALL_NAME
    return jax.jit(call_function)(*args)
