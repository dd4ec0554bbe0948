"""Flags that a batch has in common, so that work on a shared array is done only once."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_batching.custom_vmap
def intersect_flags_across_vmap(flags: Array, shared: Array) -> Array:
    """Returns ``flags``, intersected over each enclosing ``vmap`` that does not map ``shared``.

    Args:
        flags: A boolean array.
        shared: A constant, of which only the batch axes matter.
    """
    return flags


@intersect_flags_across_vmap.def_vmap
def _intersect_flags_batching_rule(
    axis_size: int, is_batched: Sequence[bool], flags: Array, shared: Array
) -> tuple[Array, bool]:
    are_flags_batched, is_shared_batched = is_batched
    if are_flags_batched and not is_shared_batched:
        return intersect_flags_across_vmap(jnp.all(flags, 0), shared), False
    return intersect_flags_across_vmap(flags, shared), are_flags_batched
