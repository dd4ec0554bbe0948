"""Derivatives in both modes and of any order for a ``custom_jvp``, ``custom_vjp`` or ``while``.

JAX has no forward mode for a ``custom_vjp``, and no reverse mode for a ``while``. Each becomes a
``custom_jvp``, whose rule is subject to the same pass as the function itself.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from infogeo_jax._jax.equations import JaxprEqn, get_aval
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax._jax.trees import merge_lists, partition_list

type FlatFn = Callable[..., list[Array]]

# A backward rule is linearized at this cotangent. For a linear rule any value would do. This one is
# too small for a rule that clips gradients to act, and avoids a rule's special case for exactly 0.
_SMALL_COTANGENT = 2.0**-30


def _transpose_backward_rule(
    function: FlatFn, primals: Sequence[Array], tangents: Sequence[Array]
) -> list[Array]:
    """Computes the JVP of a ``function`` that has only reverse-mode derivatives."""
    outputs, pull_back = jax.vjp(function, *primals)
    _, push_forward = jax.vjp(pull_back, [jnp.full_like(y, _SMALL_COTANGENT) for y in outputs])
    return push_forward(tuple(tangents))[0]


def _multiply_block(block: Array, tangent: Array) -> Array:
    return jnp.tensordot(block, tangent.astype(block.dtype), tangent.ndim)


def _multiply_by_jacobian(
    function: FlatFn, primals: Sequence[Array], tangents: Sequence[Array]
) -> list[Array]:
    """Computes a transposable JVP of a ``function`` that has only forward-mode derivatives.

    It costs one forward pass for each entry of ``primals``.
    """
    jacobians = jax.jacfwd(function, tuple(range(len(primals))))(*primals)
    return [
        functools.reduce(operator.add, map(_multiply_block, blocks, tangents))
        for blocks in jacobians
    ]


def _compute_output_tangents(
    equation: JaxprEqn, is_perturbed: Sequence[bool], *inputs: Array
) -> list[Array]:
    """Applies the derivative rule of ``equation``, and returns the inexact outputs' tangents.

    ``inputs`` are the operands, followed by the tangents of those that are perturbed.
    """
    perturbed, constants = partition_list(is_perturbed, inputs[: len(is_perturbed)])
    tangents = list(inputs[len(is_perturbed) :])

    def compute_inexact_outputs(*perturbed: Array) -> list[Array]:
        outputs = bind_equation(equation, merge_lists(is_perturbed, perturbed, constants))
        return [y for y in outputs if jnp.issubdtype(jax.typeof(y).dtype, jnp.inexact)]

    if equation.primitive.name == "custom_vjp_call":
        return _transpose_backward_rule(compute_inexact_outputs, perturbed, tangents)
    if equation.primitive.name == "while":
        return _multiply_by_jacobian(compute_inexact_outputs, perturbed, tangents)
    return jax.jvp(compute_inexact_outputs, perturbed, tangents)[1]


def attach_derivative_rule(
    function: FlatFn, equation: JaxprEqn, call_transformed: FlatFn
) -> FlatFn:
    """Returns ``function`` with the derivative rule of ``equation``.

    Args:
        function: The replacement for the body of ``equation``. It must not close over tracers.
        equation: A call of a ``custom_jvp`` or of a ``custom_vjp``, or a ``while``.
        call_transformed: ``call_transformed(rule, *inputs)``, which applies a pass to the rule and
            evaluates it. It runs only under differentiation, because a rule may be recursive.
    """
    # JAX's own class, because a rule may apply its function to tangents, and `batched_like` has no
    # transpose. Batch axes have the same position, since the rule calls the function itself.
    custom_function: jax.custom_jvp[Any] = jax.custom_jvp(function)
    is_inexact = [jnp.issubdtype(get_aval(var).dtype, jnp.inexact) for var in equation.outvars]

    def apply_rule(
        primals: Sequence[Array], tangents: Sequence[Array | SymbolicZero]
    ) -> tuple[list[Array], list[Array | SymbolicZero]]:
        is_perturbed = [
            not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
            for tangent in tangents
        ]
        rule = functools.partial(_compute_output_tangents, equation, is_perturbed)
        output_tangents = call_transformed(
            rule, *primals, *partition_list(is_perturbed, tangents)[0]
        )
        outputs = custom_function(*primals)
        _, discrete_outputs = partition_list(is_inexact, outputs)
        zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in discrete_outputs]
        return outputs, merge_lists(is_inexact, output_tangents, zeros)

    custom_function.defjvp(apply_rule, symbolic_zeros=True)
    return custom_function


def link_batch_axes(function: FlatFn) -> FlatFn:
    """Returns ``function``, with every output mapped by each ``vmap`` that maps any input.

    A rule's tangent may depend on an operand that the value ignores, and JAX does not check that
    both then have a batch axis. The result cannot be transposed, so it is not for tangents.
    """

    def call_linked(*inputs: Array) -> list[Array]:
        predicate = jnp.array([jnp.any(x != x) for x in inputs]).any()
        # XLA removes a selection between equal values, and with it the predicate.
        return [lax.select(predicate, y, y) for y in function(*inputs)]

    return call_linked
