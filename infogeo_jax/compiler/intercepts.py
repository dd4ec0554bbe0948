"""An interpreter for f(θ) − θ·∇f(θ), the value at the origin of a function's tangent plane.

It is the part of an entropy that comes from ψ. Where ψ grows about linearly along θ, the two terms
cancel, so each primitive has a rule that splits its value into the slope θ·∇f and this intercept
without subtracting one from the other. A primitive without a rule does subtract them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.closures import ConvertedClosure
from infogeo_jax._jax.custom_derivatives import custom_jvp, get_library_call, mark_function
from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    JaxprEqn,
    get_aval,
    get_call_body,
    split_scan_operands,
)
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax._jax.primitives import IDENTITY_PRIMITIVES
from infogeo_jax.compiler.expressions import COPYING_PRIMITIVES, is_transparent_call
from infogeo_jax.compiler.library_calls import KernelTable, match_library_call
from infogeo_jax.numerics.reductions import dot, sum_vector
from infogeo_jax.numerics.special import beta, gamma, logits, quadratic
from infogeo_jax.numerics.special.elementary import log1p
from infogeo_jax.numerics.special.stirling import compute_lgamma_intercept


class TangentPlane(NamedTuple):
    """A value f(θ) = ``slope`` + ``intercept`` + ``large_intercept``. None is a symbolic zero.

    Attributes:
        value: f(θ).
        slope: θ·∇f(θ).
        intercept: f(θ) − θ·∇f(θ), apart from ``large_intercept``.
        large_intercept: Terms that are sums and products of slopes, which cancel exactly in
            log Γ(α) − α log β. They are kept apart so that they do not round the others away.
    """

    value: Array
    slope: Array
    intercept: Array | None = None
    large_intercept: Array | None = None

    def sum_intercepts(self) -> Array | None:
        """Returns f(θ) − θ·∇f(θ)."""
        return _add_terms(self.intercept, self.large_intercept)


# An array is a constant, whose intercept is itself.
type _Value = TangentPlane | Array
# `rule(equation, value, *operands)` returns the result, or None if it does not apply.
type _Rule = Callable[..., TangentPlane | None]

# These are linear in all their floating-point operands together.
_LINEAR_PRIMITIVES = COPYING_PRIMITIVES | {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add"),
    *("convert_element_type", "optimization_barrier"),
}


def _add_terms(*terms: Array | None) -> Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(jnp.add, present) if present else None


def _is_variable(x: object) -> bool:
    return isinstance(x, TangentPlane)


def _is_floating(x: _Value) -> bool:
    return jnp.issubdtype(jax.typeof(_get_value(x)).dtype, jnp.floating)


def _get_value(x: _Value) -> Array:
    return x.value if isinstance(x, TangentPlane) else x


def _get_intercept(x: TangentPlane) -> Array:
    intercept = x.sum_intercepts()
    return jnp.zeros_like(x.value) if intercept is None else intercept


def _instantiate_parts(x: _Value) -> _Value:
    """Returns a floating-point ``x`` with an array for every part, as control flow needs."""
    if not _is_floating(value := _get_value(x)):
        return x
    zeros = jnp.zeros_like(value)
    parts = x if isinstance(x, TangentPlane) else (value, None, value, None)
    return TangentPlane(*(zeros if part is None else jnp.asarray(part) for part in parts))


def _apply_linear(equation: JaxprEqn, inputs: Sequence[_Value], is_product: bool) -> list[_Value]:
    """Applies ``equation`` to each part. The constants of a product are coefficients."""
    values = [_get_value(x) for x in inputs]
    terms = {
        index: x if isinstance(x, TangentPlane) else (x, None, x, None)
        for index, x in enumerate(inputs)
        if _is_variable(x) or (_is_floating(x) and not is_product)
    }

    def apply_to_part(*parts: Array | None) -> Sequence[Array | None]:
        if all(part is None for part in parts):
            return [None] * len(equation.outvars)
        operands = list(values)
        for index, part in zip(terms, parts, strict=True):
            operands[index] = jnp.zeros_like(values[index]) if part is None else part
        return bind_equation(equation, operands)

    outputs = zip(*map(apply_to_part, *terms.values()), strict=True)
    return [TangentPlane(*parts) if _is_floating(parts[0]) else parts[0] for parts in outputs]


def _apply_generic(equation: JaxprEqn, inputs: Sequence[_Value]) -> list[_Value]:
    """Differentiates ``equation`` along the slopes, and subtracts the result from its value."""
    variables = [x for x in inputs if isinstance(x, TangentPlane)]

    def evaluate_equation(*values: Array) -> list[Array]:
        remaining = iter(values)
        return bind_equation(equation, [next(remaining) if _is_variable(x) else x for x in inputs])

    values, slopes = jax.jvp(
        evaluate_equation, [x.value for x in variables], [x.slope for x in variables]
    )
    terms = values, slopes
    is_homogeneous = all(x.intercept is x.large_intercept is None for x in variables)
    if equation.primitive.name == "custom_jvp_call" and is_homogeneous:
        # The gradient of g(u) − g′(u) u is g′ − g′ − g″u. The first two terms go to a copy of u, so
        # that they cancel before the third is added.
        copies = [x.value + 0 for x in variables]
        _, slopes_along_copies = jax.jvp(evaluate_equation, [x.value for x in variables], copies)
        terms = evaluate_equation(*copies), slopes_along_copies
    return [
        TangentPlane(value, slope, minuend - subtrahend) if _is_floating(value) else value
        for value, slope, minuend, subtrahend in zip(values, slopes, *terms, strict=True)
    ]


def _split_product(
    equation: JaxprEqn, value: Array, x: TangentPlane, y: TangentPlane
) -> TangentPlane:
    def multiply_parts(a: Array, b: Array) -> Array:
        return bind_equation(equation, [a, b])[0]

    a, b = x.sum_intercepts(), y.sum_intercepts()
    return TangentPlane(
        value,
        slope=multiply_parts(x.slope, y.value) + multiply_parts(x.value, y.slope),
        intercept=None if a is None or b is None else multiply_parts(a, b),
        large_intercept=multiply_parts(-x.slope, y.slope),
    )


def _split_quotient(_: JaxprEqn, value: Array, x: _Value, y: TangentPlane) -> TangentPlane | None:
    if not isinstance(x, TangentPlane):
        return None
    x_intercept, y_intercept = _get_intercept(x), _get_intercept(y)
    use_slopes = jnp.abs(y.slope) < jnp.abs(y_intercept)
    slope = jnp.where(use_slopes, x.slope - value * y.slope, value * y_intercept - x_intercept)
    return TangentPlane(value, slope / y.value, value - slope / y.value)


def _split_log(equation: JaxprEqn, value: Array, x: TangentPlane) -> TangentPlane | None:
    if equation.params.get("is_log1p"):
        return None
    slope = jnp.ones_like(value)
    if (intercept := x.sum_intercepts()) is not None:
        use_slope = jnp.abs(x.slope) < jnp.abs(intercept)
        slope = jnp.where(use_slope, x.slope / x.value, 1 - intercept / x.value)
    return TangentPlane(value, slope, value - slope)


def _split_sqrt(_: JaxprEqn, value: Array, x: TangentPlane) -> TangentPlane:
    """The intercept is exactly 0 for the root of a quadratic form."""
    return TangentPlane(value, x.slope / (2 * value), (2 * x.value - x.slope) / (2 * value))


def _split_lgamma(equation: JaxprEqn, value: Array, x: TangentPlane) -> TangentPlane | None:
    if equation.params["order"]:
        return None
    digamma, x_intercept = gamma.lgamma(x.value, 1), x.sum_intercepts()
    shift_term = None if x_intercept is None else (digamma - 1) * x_intercept
    intercept = _add_terms(compute_lgamma_intercept(x.value), shift_term)
    return TangentPlane(value, digamma * x.slope, intercept, -x.slope)


# Each applies if its last operand is a variable.
_RULES: dict[str, _Rule] = {
    "mul": _split_product,
    "dot_general": _split_product,
    "div": _split_quotient,
    "log": _split_log,
    "fast_log": _split_log,
    "sqrt": _split_sqrt,
    "fast_lgamma": _split_lgamma,
}


def _compute_dirichlet_intercept(alpha: Array) -> Array:
    return sum_vector(compute_lgamma_intercept(alpha)) - compute_lgamma_intercept(sum_vector(alpha))


@custom_jvp
def _compute_softmax_entropy(x: Array) -> Array:
    shifted = jnp.maximum(x - x.max(), jnp.finfo(x.dtype).min)
    terms = jnp.exp(shifted)
    # The largest terms are 1, and are left out of the sum so that they do not round the others.
    tail_sum = sum_vector(terms - jnp.floor(terms)) + (sum_vector(jnp.floor(terms)) - 1)
    return log1p(tail_sum) - dot(terms, shifted) / (1 + tail_sum)


@_compute_softmax_entropy.defjvp
def _softmax_entropy_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (x_dot,) = primals, tangents
    entropy = _compute_softmax_entropy(x)
    shifted = jnp.maximum(x - lax.stop_gradient(x).max(), jnp.finfo(x.dtype).min)
    probabilities = logits.softmax(x)
    return entropy, dot(probabilities * (dot(probabilities, shifted) - shifted), x_dot)


# The intercept g(u) − u·∇g(u) of each function in its own arguments. It is 0 for a function that is
# homogeneous of degree 1.
_LIBRARY_INTERCEPTS: KernelTable = {
    gamma.log_gamma_integral: lambda a, _: compute_lgamma_intercept(a),
    beta.log_beta: lambda a, b: (
        compute_lgamma_intercept(a) + compute_lgamma_intercept(b) - compute_lgamma_intercept(a + b)
    ),
    beta.log_multivariate_beta: _compute_dirichlet_intercept,
    logits.logsumexp: _compute_softmax_entropy,
    quadratic.square_over: lambda x, _: jnp.zeros_like(x),
    quadratic.geometric_mean: lambda a, _: jnp.zeros_like(a),
    quadratic.norm: lambda x: jnp.zeros((), x.dtype),
    quadratic.inverse_quadratic: lambda x, _: jnp.zeros((), x.dtype),
}
# The slope u·∇g(u) of each function for which it is the constant part.
_LIBRARY_SLOPES: KernelTable = {quadratic.logdet: lambda x: jnp.asarray(len(x), x.dtype)}


def _differentiate_along_intercepts(equation: JaxprEqn, inputs: Sequence[_Value]) -> Array | None:
    """Returns the derivative of a library call along the intercepts of its operands."""
    intercepts = [x.sum_intercepts() if isinstance(x, TangentPlane) else x for x in inputs]
    if all(intercept is None for intercept in intercepts):
        return None
    values = [jnp.asarray(_get_value(x)) for x in inputs]
    # A logit of −inf has the derivative 0, which its infinite intercept must not multiply.
    tangents = [
        jnp.zeros_like(value) if intercept is None else jnp.where(jnp.isinf(value), 0, intercept)
        for value, intercept in zip(values, intercepts, strict=True)
    ]
    return jax.jvp(lambda *xs: bind_equation(equation, xs)[0], values, tangents)[1]


def _apply_library_rule(equation: JaxprEqn, inputs: Sequence[_Value]) -> TangentPlane | None:
    values = [jnp.asarray(_get_value(x)) for x in inputs]
    if compute_intercept := match_library_call(equation, _LIBRARY_INTERCEPTS):
        (value,) = bind_equation(equation, values)
        offset = _differentiate_along_intercepts(equation, inputs)
        intercept = compute_intercept(*values) + (0 if offset is None else offset)
        return TangentPlane(value, value - intercept, intercept)
    if compute_slope := match_library_call(equation, _LIBRARY_SLOPES):
        (value,) = bind_equation(equation, values)
        offset = _differentiate_along_intercepts(equation, inputs)
        slope = compute_slope(*values) - (0 if offset is None else offset)
        return TangentPlane(value, slope, value - slope)
    return None


def _interpret_body(body: ClosedJaxpr, *inputs: _Value) -> list[_Value]:
    return interpret_jaxpr(body.jaxpr, body.consts, inputs, override=_evaluate_equation)


def _interpret_branch(body: ClosedJaxpr, *inputs: _Value) -> list[_Value]:
    return [_instantiate_parts(y) for y in _interpret_body(body, *inputs)]


def _interpret_scan(equation: JaxprEqn, inputs: Sequence[_Value]) -> list[_Value]:
    body, params = equation.params["jaxpr"], equation.params
    consts, initial_carry, sequences = split_scan_operands(equation, inputs)

    def run_step(carry: list[_Value], row: list[_Value]) -> tuple[list[_Value], list[_Value]]:
        outputs = _interpret_branch(body, *consts, *carry, *row)
        return outputs[: len(carry)], outputs[len(carry) :]

    initial = [_instantiate_parts(x) for x in initial_carry]
    carry, rows = lax.scan(run_step, initial, sequences, params["length"], params["reverse"])
    return [*carry, *rows]


def _evaluate_equation(equation: JaxprEqn, read: VariableReader[_Value]) -> list[_Value]:
    inputs, name = [read(atom) for atom in equation.invars], equation.primitive.name
    values, is_variable = [_get_value(x) for x in inputs], [_is_variable(x) for x in inputs]
    has_float_output = any(
        jnp.issubdtype(get_aval(var).dtype, jnp.floating) for var in equation.outvars
    )
    if not any(is_variable) or not has_float_output or name == "stop_gradient":
        return list(bind_equation(equation, values))
    if equation.primitive in IDENTITY_PRIMITIVES:
        return inputs[:1]
    is_inlined = (call := get_library_call(equation)) and isinstance(call.function, mark_function)
    if (is_inlined or is_transparent_call(equation)) and (
        body := get_call_body(equation)
    ) is not None:
        return _interpret_body(body, *inputs)
    if name == "remat2":
        return interpret_jaxpr(equation.params["jaxpr"], [], inputs, override=_evaluate_equation)
    if name == "cond":
        branches = [functools.partial(_interpret_branch, x) for x in equation.params["branches"]]
        return lax.switch(values[0], branches, *inputs[1:])
    if name == "scan":
        return _interpret_scan(equation, inputs)

    is_scaling = name in ("mul", "dot_general") and not all(is_variable)
    is_scaling |= name == "div" and not is_variable[1]
    if is_scaling or name in _LINEAR_PRIMITIVES:
        return _apply_linear(equation, inputs, is_product=is_scaling)
    result = _apply_library_rule(equation, inputs)
    if name in _RULES:
        result = _RULES[name](equation, bind_equation(equation, values)[0], *inputs)
    return _apply_generic(equation, inputs) if result is None else [result]


def compute_tangent_plane(function: ConvertedClosure, theta: Array) -> TangentPlane:
    """Splits the scalar ``function(theta)`` into its slope along ``theta`` and its intercept."""
    program = function.func
    consts, _ = program.split_inputs([*function.args, theta])
    inputs: list[_Value] = [TangentPlane(theta, theta)]
    (result,) = interpret_jaxpr(program.jaxpr, consts, inputs, override=_evaluate_equation)
    if isinstance(result, TangentPlane):
        return result
    return TangentPlane(result, jnp.zeros_like(result), result)
