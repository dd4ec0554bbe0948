"""The chain rule for remainders, which turns two kernels into the rule of a smooth function.

For y = f(x), the remainder of y is f's own remainder from x(p) to x(q), plus ∇f(x(p)) times the
remainder of x. The kernels are never differentiated. Every derivative is expressed through the
difference of f's gradients and through f's own derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.remainders.expansion import (
    Expansion,
    Operand,
    Pair,
    as_expansion,
    choose_difference,
    choose_remainder,
)
from infogeo_jax.numerics.reductions import sum_vector

type _Function = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class RemainderRule:
    """The kernels of a function f that is elementwise, or maps whole arrays to a scalar.

    Each takes one ``Pair`` for each operand of f.

    Attributes:
        compute_remainder: Returns f(end) − f(start) − Df(start)·difference, and the sum of the
            absolute values of the terms from which it was computed.
        subtract_gradients: Returns ∇f(end) − ∇f(start), as one array for each operand.
        subtract_values: Returns f(end) − f(start). Without it, that is derived from the remainder
            or from the two values.
    """

    compute_remainder: Callable[..., tuple[Array, Array]]
    subtract_gradients: Callable[..., Sequence[Array]]
    subtract_values: Callable[..., Array] | None = None


def compute_partials(function: _Function, *args: Array) -> tuple[Array, ...]:
    """Returns the gradient of an elementwise or scalar ``function`` in each argument."""
    value, pull_back = jax.vjp(function, *args)
    return pull_back(jnp.ones_like(value))


def _contract_partials(
    partials: Sequence[Array], vectors: Sequence[Array | SymbolicZero | None], like: Array
) -> Array:
    """Computes the directional derivative of a function whose value has the shape of ``like``."""
    products = [
        partial * vector
        for partial, vector in zip(partials, vectors, strict=True)
        if not isinstance(vector, SymbolicZero | None)
    ]
    terms = [x if x.shape == like.shape else sum_vector(x.ravel()) for x in products]
    return functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(like)


def _subtract_tangents(function: _Function, pairs: Sequence[Pair], dots: Sequence[Pair]) -> PyTree:
    """Computes the tangent of ``function(end) − function(start)``, without a symbolic zero."""

    def push_forward(index: int) -> PyTree:
        indices = [i for i, dot in enumerate(dots) if not isinstance(dot[index], SymbolicZero)]
        args = [pair[index] for pair in pairs]

        def call_perturbed(*perturbed: Array) -> PyTree:
            replacements = dict(zip(indices, perturbed, strict=True))
            return function(*(replacements.get(i, x) for i, x in enumerate(args)))

        tangents = [dots[i][index] for i in indices]
        return jax.jvp(call_perturbed, [args[i] for i in indices], tangents)[1]

    return jax.tree.map(jnp.subtract, push_forward(1), push_forward(0))


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _subtract_with_kernel(
    kernel: Callable[..., PyTree], function: _Function, *pairs: Pair
) -> PyTree:
    """Computes ``function(end) − function(start)`` as ``kernel(*pairs)``."""
    return kernel(*pairs)


def _subtract_with_kernel_jvp(
    kernel: Callable[..., PyTree], function: _Function, pairs: Sequence[Pair], dots: Sequence[Pair]
) -> tuple[PyTree, PyTree]:
    value = _subtract_with_kernel(kernel, function, *pairs)
    return value, _subtract_tangents(function, pairs, dots)


_subtract_with_kernel.defjvp(_subtract_with_kernel_jvp, symbolic_zeros=True)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _compute_own_remainder(
    rule: RemainderRule, function: _Function, *pairs: Pair
) -> tuple[Array, Array]:
    return rule.compute_remainder(*pairs)


def _compute_own_remainder_jvp(
    rule: RemainderRule, function: _Function, pairs: Sequence[Pair], dots: Sequence[Pair]
) -> tuple[tuple[Array, Array], tuple[Array, SymbolicZero]]:
    """Applies the gradients: ∇f(end) − ∇f(start), and −∇²f(start)·difference in the start.

    They account for the tangent of the difference, which is that of ``end − start``.
    """
    remainder, magnitude = _compute_own_remainder(rule, function, *pairs)
    compute_gradients = functools.partial(compute_partials, function)
    gradient_differences = _subtract_with_kernel(
        lambda *pairs: tuple(rule.subtract_gradients(*pairs)), compute_gradients, *pairs
    )
    start_dots, end_dots, _ = zip(*dots, strict=True)
    tangent = _contract_partials(gradient_differences, end_dots, remainder)
    if not all(isinstance(dot, SymbolicZero) for dot in start_dots):
        starts, _, differences = zip(*pairs, strict=True)
        hessian_products = jax.jvp(compute_gradients, starts, differences)[1]
        tangent -= _contract_partials(hessian_products, start_dots, remainder)
    return (remainder, magnitude), (tangent, SymbolicZero(jax.typeof(magnitude).to_tangent_aval()))


_compute_own_remainder.defjvp(_compute_own_remainder_jvp, symbolic_zeros=True)


def expand_smooth(rule: RemainderRule, function: _Function, *operands: Operand) -> Expansion:
    """Expands ``function(*operands)``. The operands of an elementwise function have one shape."""
    expansions = [as_expansion(x) for x in operands]
    pairs = [x.pair for x in expansions]
    start, pull_back = jax.vjp(function, *(x.start for x in expansions))
    end = function(*(x.end for x in expansions))
    partials = pull_back(jnp.ones_like(start))

    def contract_part(name: str, partials: Sequence[Array] = partials) -> Array:
        # The partial derivative in a constant operand may be infinite.
        parts = [getattr(x, name) if isinstance(x, Expansion) else None for x in operands]
        return _contract_partials(partials, parts, start)

    remainder, magnitude = _compute_own_remainder(rule, function, *pairs)
    own_linear = contract_part("difference")
    if rule.subtract_values is None:
        difference, difference_magnitude = choose_difference(start, end, [remainder, own_linear])
    else:
        difference = _subtract_with_kernel(rule.subtract_values, function, *pairs)
        difference_magnitude = jnp.abs(difference)
    if all(x.remainder is None for x in expansions):
        return Expansion(start, end, difference, own_linear, remainder, magnitude)
    remainder += contract_part("remainder")
    magnitude += contract_part("magnitude", [jnp.abs(partial) for partial in partials])
    composed = Expansion(start, end, difference, contract_part("linear"), remainder, magnitude)
    return choose_remainder(composed, difference_magnitude)
