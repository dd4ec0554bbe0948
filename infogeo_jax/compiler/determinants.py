"""The domain of a function that takes the logarithm of a determinant.

log |det M| is finite beyond a singular M, but the domain of ψ is only the connected component of
the reference point. ``insert_determinant_checks`` returns a copy of the function in which M is NaN
outside that component. The copy runs under ``vmap`` at θ and at the reference together, which pairs
each matrix with its value at the reference, also in each iteration of a loop.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    get_aval,
    get_call_body,
    has_control_flow_bodies,
    has_jax_rule,
    iterate_equations,
    map_body_operands,
    map_control_flow_bodies,
)
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax.compiler.expressions import (
    COPYING_PRIMITIVES,
    OPAQUE_CALL_NAME,
    Expression,
    evaluate_bottom_up,
    interpret_closure,
    interpret_expressions,
    record_outputs,
)
from infogeo_jax.numerics.linalg import is_positive_definite

# JAX's functions are identified by the names of their derivative rules.
_SLOGDET_RULES = ("_slogdet_jvp", "_slogdet_small_jvp")
_DET_RULE = "_det_jvp"
# Without one of these, the logarithm itself is NaN where the sign of its argument is wrong.
_SIGN_DISCARDING_PRIMITIVES = frozenset({"abs", "square", "integer_pow"})
# The logarithm of these primitives' outputs is singular where an operand is 0.
_MULTIPLICATIVE_PRIMITIVES = (
    COPYING_PRIMITIVES
    | _SIGN_DISCARDING_PRIMITIVES
    | {"convert_element_type", "div", "mul", "neg", "pow", "real", "reduce_prod", "rsqrt", "sqrt"}
)


def _is_symmetric(matrix: Array) -> Array:
    """Returns whether ``matrix`` is symmetric up to rounding, such as that of an inversion."""
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(matrix)))
    tolerance = float(jnp.finfo(matrix.dtype).eps) ** 0.5
    return (jnp.abs(matrix - matrix.T) <= tolerance * jnp.outer(scale, scale)).all()


def _is_in_other_component(matrix: Array, reference: Array, compare_signs: bool) -> Array:
    """Returns whether a singular matrix separates ``matrix`` from ``reference``."""
    if jnp.iscomplexobj(matrix):
        # The real representation of a Hermitian matrix is symmetric, with the same definiteness.
        matrix, reference = (
            jnp.block([[x.real, -x.imag], [x.imag, x.real]]) for x in (matrix, reference)
        )
    orientation = jnp.sign(reference[0, 0])
    # I − θW is symmetric at θ = 0 for any W, so `matrix` must be tested too.
    requires_definiteness = (
        _is_symmetric(reference)
        & _is_symmetric(matrix)
        & is_positive_definite(orientation * reference)
    )
    has_other_sign = (
        compare_signs and jnp.linalg.slogdet(matrix).sign * jnp.linalg.slogdet(reference).sign < 0
    )
    return jnp.where(
        requires_definiteness, ~is_positive_definite(orientation * matrix), has_other_sign
    )


def _mask_matrices(matrices: Array, compare_signs: bool) -> Array:
    """Returns ``matrices``, shape ``(..., n, n)``, with NaN outside the domain."""

    def mask_matrix(matrix: Array, reference: Array) -> Array:
        return jnp.where(_is_in_other_component(matrix, reference, compare_signs), np.nan, matrix)

    def mask_pair(_size: int, _is_batched: Sequence[bool], pair: Array) -> tuple[Array, bool]:
        masked = jnp.vectorize(mask_matrix, signature="(n,n),(n,n)->(n,n)")(pair[0], pair[1])
        return jnp.stack([masked, pair[1]]), True

    mask = custom_vmap(lambda x: x)
    mask.def_vmap(mask_pair)
    return mask(matrices)


def _find_matrix_axes(body: Jaxpr) -> list[int] | None:
    """Returns the two axes of its input that a determinant's ``body`` reduces.

    They are not the last two if ``vmap`` has mapped a later axis.
    """
    variable = body.invars[0]
    axes = list(range(get_aval(variable).ndim))
    for equation in body.eqns:
        if not equation.invars or equation.invars[0] is not variable:
            continue
        name = equation.primitive.name
        if name in ("lu", "geqrf"):
            return axes[-2:]
        if name == "squeeze":  # The closed forms for small matrices index single entries.
            return [axes[axis] for axis in equation.params["dimensions"]]
        if (inner_body := get_call_body(equation)) is not None:
            inner_axes = _find_matrix_axes(inner_body.jaxpr)
            return inner_axes and [axes[axis] for axis in inner_axes]
        if name == "transpose":
            axes = [axes[axis] for axis in equation.params["permutation"]]
        variable = equation.outvars[0]
    return None


def _is_det(expression: Expression) -> bool:
    return expression.equation is not None and has_jax_rule(expression.equation, _DET_RULE)


def _is_multiplicative(expression: Expression) -> bool:
    return expression.is_variable and expression.name in _MULTIPLICATIVE_PRIMITIVES


class _CheckInserter:
    """The pass that masks the matrix of each variable log-determinant. It preserves only values.

    Attributes:
        check_count: The number of checks inserted so far.
    """

    def __init__(self) -> None:
        self.check_count = 0

    def _evaluate_determinant(
        self, equation: JaxprEqn, matrices: Expression, compare_signs: bool
    ) -> list[Array]:
        body = get_call_body(equation)
        assert body is not None
        value = matrices.value
        if matrices.is_variable and (axes := _find_matrix_axes(body.jaxpr)):
            self.check_count += 1
            masked = _mask_matrices(jnp.moveaxis(value, axes, (-2, -1)), compare_signs)
            value = jnp.moveaxis(masked, (-2, -1), axes)
        return bind_equation(equation, [value])

    def _evaluate_log_argument(self, argument: Expression) -> Array:
        """Recomputes ``argument`` with a check of each ``det`` that is a factor of it."""
        factors: dict[Expression, None] = {}
        evaluate_bottom_up(argument, factors, _is_multiplicative, lambda _: None)
        if not any(map(_is_det, factors)):
            return argument.value
        compare_signs = any(factor.name in _SIGN_DISCARDING_PRIMITIVES for factor in factors)
        values: dict[Expression, Array] = {}

        def evaluate_factor(x: Expression) -> Array:
            if x.equation is not None and _is_det(x):
                return self._evaluate_determinant(x.equation, x.operands[0], compare_signs)[0]
            if _is_multiplicative(x):
                return x.apply_primitive([values[operand] for operand in x.operands])
            return x.value

        return evaluate_bottom_up(argument, values, _is_multiplicative, evaluate_factor)

    def _evaluate_body(
        self, body: ClosedJaxpr, is_variable: Sequence[bool], *inputs: Array
    ) -> list[Array]:
        args = [Expression(x, flag) for x, flag in zip(inputs, is_variable, strict=True)]
        outputs = interpret_expressions(body.jaxpr, body.consts, args, self.evaluate_equation)
        return [y.value for y in outputs]

    def evaluate_equation(
        self, equation: JaxprEqn, operands: Sequence[Expression]
    ) -> Sequence[Expression] | None:
        """Returns the outputs of ``equation`` with the checks, or None to leave it unchanged."""
        inputs = [operand.value for operand in operands]
        is_variable = [operand.is_variable for operand in operands]

        def trace_body(body: ClosedJaxpr) -> ClosedJaxpr:
            flags = map_body_operands(equation, body, is_variable, carry=any(is_variable))
            evaluate = functools.partial(self._evaluate_body, body, flags)
            return jax.make_jaxpr(evaluate)(*body.in_avals)

        if not any(is_variable) or has_jax_rule(equation, _DET_RULE):
            return None
        if equation.params.get("name") == OPAQUE_CALL_NAME:
            # These compute quadrature nodes. The nodes move with θ, but a determinant that depends
            # on them alone is a function of the observation, and does not restrict θ.
            outputs = record_outputs(equation, operands, bind_equation(equation, inputs))
            return [dataclasses.replace(y, is_variable=False) for y in outputs]
        if has_jax_rule(equation, *_SLOGDET_RULES):
            values = self._evaluate_determinant(equation, operands[0], compare_signs=True)
        elif equation.primitive.name in ("log", "log2"):
            values = bind_equation(equation, [self._evaluate_log_argument(operands[0])])
        elif has_control_flow_bodies(equation):
            values = bind_equation(map_control_flow_bodies(trace_body, equation), inputs)
        elif (body := get_call_body(equation)) is not None:
            return interpret_expressions(body.jaxpr, body.consts, operands, self.evaluate_equation)
        else:
            return None
        return record_outputs(equation, operands, values)


def insert_determinant_checks(function: ConvertedClosure, theta: Array) -> ConvertedClosure | None:
    """Returns ``function`` with the checks, or None if it has no variable log-determinant.

    The result must be mapped by ``vmap`` over ``stack([θ, reference])``, and not differentiated.
    """
    equations = iterate_equations(function.func.jaxpr)
    if not any(has_jax_rule(equation, _DET_RULE, *_SLOGDET_RULES) for equation in equations):
        return None
    inserter = _CheckInserter()
    checked = convert_closure(
        lambda x: interpret_closure(function, x, override=inserter.evaluate_equation).value, theta
    )
    return checked if inserter.check_count else None
