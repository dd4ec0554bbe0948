"""A ``custom_jvp`` that is safe to differentiate after ``vmap``.

JAX determines the position of a result's batch axis from the function alone, and silently
transposes the result of a JVP rule that puts the axis elsewhere. Here both always put it first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, batching

from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.primitives import (
    BatchDims,
    Tangent,
    define_batching,
    define_identity_primitive,
)
from infogeo_jax._jax.types import PyTree


class LibraryCall(NamedTuple):
    """What a ``custom_jvp`` equation of this file computes.

    Attributes:
        function: The decorated function.
        batch_axes: The ``in_axes`` of each ``vmap`` around the function, innermost first.
    """

    function: Callable[..., PyTree]
    batch_axes: tuple[tuple[int | None, ...], ...] = ()


def _align_batch_axes(results: PyTree, args: PyTree, call: LibraryCall) -> PyTree:
    """Returns ``results``, mapped over their first axis by every ``vmap`` that maps ``args``."""
    tracers = [x for x in jax.tree.leaves(args) if isinstance(x, jax.core.Tracer)]
    return jax.tree.map(lambda result: _batched_like_p.bind(result, *tracers, call=call), results)


def _batched_like_batching_rule(
    axis_size: int, operands: Sequence[Array], dims: BatchDims, *, call: LibraryCall
) -> tuple[Array, int]:
    result = batching.bdim_at_front(operands[0], dims[0], axis_size)
    call = call._replace(batch_axes=(*call.batch_axes, tuple(dims[1:])))
    return _batched_like_p.bind(result, *operands[1:], call=call), 0


def _batched_like_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, call: LibraryCall
) -> tuple[Array, Tangent]:
    return _batched_like_p.bind(*primals, call=call), tangents[0]


# A primitive, because only a batching rule can see and choose the position of a batch axis.
_batched_like_p = define_identity_primitive("batched_like")
ad.primitive_jvps[_batched_like_p] = _batched_like_jvp
define_batching(_batched_like_p, _batched_like_batching_rule)


def instantiate_tangents(tangents: PyTree) -> PyTree:
    """Replaces the symbolic zeros in ``tangents`` by arrays, or returns None if all are zeros."""
    if all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        return None
    return jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x, tangents
    )


class custom_jvp(jax.custom_jvp):
    """``jax.custom_jvp``, with the batch axis of each result first.

    The JVP rule must compute its primal result by calling the decorated function.
    """

    def __init__(
        self, function: Callable[..., PyTree], nondiff_argnums: Sequence[int] = ()
    ) -> None:
        @functools.wraps(function)
        def call_aligned(*args: PyTree) -> PyTree:
            return _align_batch_axes(function(*args), args, LibraryCall(self))

        super().__init__(call_aligned, nondiff_argnums=nondiff_argnums)


class mark_function(custom_jvp):
    """Makes a function one equation that ``get_library_call`` recognizes.

    Its derivatives are those of its body, so a pass may inline it.
    """

    def __init__(self, function: Callable[..., Array]) -> None:
        super().__init__(function)
        self.defjvp(lambda args, tangents: (self(*args), jax.jvp(function, args, tangents)[1]))


def get_library_call(equation: JaxprEqn) -> LibraryCall | None:
    """Returns the call of a ``custom_jvp`` of this file that ``equation`` is, if it is one."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    last_equations = equation.params["call_jaxpr"].eqns[-1:]
    return next((x.params["call"] for x in last_equations if x.primitive is _batched_like_p), None)
