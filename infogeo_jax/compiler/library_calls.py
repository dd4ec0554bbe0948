"""Replacement of the library's special functions in a jaxpr, also after ``vmap``."""

import functools
from collections.abc import Callable, Mapping

import jax

from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.types import PyTree

# For each function of `numerics/special`, what a pass computes in place of one unbatched call.
type KernelTable = Mapping[Callable[..., PyTree], Callable[..., PyTree]]


def match_library_call(equation: JaxprEqn, kernels: KernelTable) -> Callable[..., PyTree] | None:
    """Returns the kernel for ``equation``, mapped over its batch axes, or None if it has none."""
    call = get_library_call(equation)
    if call is None or call.function not in kernels:
        return None
    return functools.reduce(jax.vmap, call.batch_axes, kernels[call.function])
