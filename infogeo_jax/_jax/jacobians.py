"""Derivatives, in any mode and to any order, of a function whose loops have no fixed length.

JAX can push tangents through a ``while_loop`` but cannot transpose it. So the JVP rule multiplies
by the Jacobian, which is computed in forward mode and is itself a function of this kind.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from infogeo_jax._jax.control_flow import RECOMPUTE_SENTINEL, recompute_flagged
from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.trees import merge_lists, partition_list
from infogeo_jax._jax.types import PyTree

# The memory of a primal evaluation, in units of that of one tangent. A Jacobian carries a tangent
# for each column, so its chunks are smaller.
_PRIMAL_MEMORY = 4


def call_with_jacobian_rule(
    function: Callable[..., Array],
    result_like: Array,
    chunk_size: int,
    is_active: Array,
    *args: PyTree,
    order: int = 0,
) -> Array:
    """Computes ``function(order, *args)``, and differentiates it by forming its Jacobian.

    Args:
        function: A function that returns a vector. It must not close over a tracer.
        result_like: A vector with the size and dtype of the result.
        chunk_size: The number of batch elements to evaluate at a time, which bounds the memory.
        is_active: Whether to evaluate ``function`` for this batch element.
        *args: The arguments of ``function``.
        order: The number of times that ``function`` is being differentiated.

    Returns:
        The result of ``function``, or NaN if not ``is_active``. A result that contains a NaN has
        derivative 0.
    """
    leaves, treedef = jax.tree.flatten(args)
    size, dtype = result_like.size, result_like.dtype

    def call_flat(order: int, leaves: list[Array]) -> Array:
        return function(order, *jax.tree.unflatten(treedef, leaves))

    @custom_jvp
    def evaluate_if_active(is_active: Array, leaves: list[Array]) -> Array:
        flagged = jnp.full(size, jnp.where(is_active, RECOMPUTE_SENTINEL, jnp.nan), dtype)
        return recompute_flagged(
            flagged, lambda leaves: call_flat(order, leaves), leaves, chunk_size=chunk_size
        )

    def evaluate_if_active_jvp(
        primals: tuple[Array, list[Array]], tangents: tuple[PyTree, list[Array | SymbolicZero]]
    ) -> tuple[Array, Array]:
        is_active, leaves = primals
        _, leaf_tangents = tangents
        is_perturbed = [not isinstance(tangent, SymbolicZero) for tangent in leaf_tangents]
        nonzero_tangents, _ = partition_list(is_perturbed, leaf_tangents)
        value = evaluate_if_active(is_active, leaves)
        x_dot, _ = ravel_pytree(nonzero_tangents)

        def compute_flat_jacobian(order: int, leaves: list[Array]) -> Array:
            perturbed, constants = partition_list(is_perturbed, leaves)
            x, unravel = ravel_pytree(perturbed)

            def call_raveled(x: Array) -> Array:
                return call_flat(order, merge_lists(is_perturbed, unravel(x), constants))

            return jax.jacfwd(call_raveled)(x).ravel()

        is_valid = ~jnp.isnan(value).any()
        jacobian_like = jnp.zeros(size * x_dot.size, dtype)
        jacobian_chunk_size = max(1, _PRIMAL_MEMORY * chunk_size // (_PRIMAL_MEMORY + x_dot.size))
        jacobian = call_with_jacobian_rule(
            compute_flat_jacobian,
            jacobian_like,
            jacobian_chunk_size,
            is_valid,
            leaves,
            order=order + 1,
        )
        return value, jnp.where(is_valid, jacobian, 0).reshape(size, -1) @ x_dot

    evaluate_if_active.defjvp(evaluate_if_active_jvp, symbolic_zeros=True)
    return evaluate_if_active(is_active, leaves)
