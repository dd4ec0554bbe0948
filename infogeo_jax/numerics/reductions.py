"""Reductions over one vector, unrolled if the vector is short.

Under ``vmap`` an unrolled formula becomes one vectorized loop over the batch, whereas a reduction
over four numbers would dominate the run time.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value

# An axis of at most this length is unrolled into scalar operations.
MAX_UNROLLED_SIZE = 4
# XLA splits a longer reduction into several stages, so a variadic one no longer saves a pass.
_MAX_SINGLE_PASS_SIZE = 32
# On a CPU, a product with a vector of ones sums rows up to this length several times as fast.
_MAX_MATMUL_SUM_SIZE = 16

_BINARY_OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": operator.add,
    "max": jnp.maximum,
    "all": operator.and_,
}


def reduce_elementwise(
    function: Callable[..., Array],
    *vectors: Array,
    combine: Literal["sum", "max", "all"] = "sum",
) -> Array:
    """Reduces ``function(*vectors)`` over its first axis.

    Args:
        function: An elementwise function. It is called on whole vectors or on single entries.
        *vectors: Its arguments, each of shape ``(n,)``.
        combine: The name of the reduction in ``jax.numpy``.
    """
    size = vectors[0].shape[0]
    if combine == "sum" and MAX_UNROLLED_SIZE < size <= _MAX_MATMUL_SUM_SIZE:
        terms = function(*vectors)
        return jnp.ones(size, terms.dtype) @ terms
    if not 0 < size <= MAX_UNROLLED_SIZE:
        return getattr(jnp, combine)(function(*vectors), axis=0)
    entries = (function(*(vector[i] for vector in vectors)) for i in range(size))
    return functools.reduce(_BINARY_OPERATORS[combine], entries)


def sum_each_term(function: Callable[..., Sequence[Array]], *vectors: Array) -> list[Array]:
    """Sums each output of an elementwise function, in a single pass if that is faster.

    Args:
        function: An elementwise function that returns a tuple of vectors.
        *vectors: Its arguments, each of shape ``(n,)``.

    Returns:
        One scalar for each output of ``function``.
    """
    separate_sums = [sum_vector(term) for term in function(*vectors)]
    if not MAX_UNROLLED_SIZE < vectors[0].size <= _MAX_SINGLE_PASS_SIZE:
        return separate_sums
    # Without the barrier, XLA fuses the computation of `vectors` into the reduction and does not
    # vectorize it.
    terms = tuple(function(*lax.optimization_barrier(lax.stop_gradient(vectors))))
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    joint_sums = lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (0,))
    # The variadic reduction supplies the values, and the separate sums the derivatives.
    return list(map(replace_value, separate_sums, joint_sums))


def sum_vector(x: Array) -> Array:
    """Returns the sum of the entries of the vector ``x``."""
    return reduce_elementwise(lambda x: x, x)


def find_maximum(x: Array) -> Array:
    """Returns the largest entry of the vector ``x``."""
    return reduce_elementwise(lambda x: x, x, combine="max")


def dot(a: Array, b: Array) -> Array:
    """Returns the inner product of the vectors ``a`` and ``b``."""
    return a @ b if a.size > _MAX_MATMUL_SUM_SIZE else reduce_elementwise(operator.mul, a, b)


def is_true_elementwise(function: Callable[..., Array], *vectors: Array) -> Array:
    """Returns whether the predicate ``function`` is true for all entries of ``vectors``."""
    return reduce_elementwise(function, *vectors, combine="all")


def is_all_finite(x: Array) -> Array:
    """Returns whether every entry of the vector ``x`` is finite."""
    if x.size <= MAX_UNROLLED_SIZE:
        return is_true_elementwise(jnp.isfinite, x)
    # XLA does not vectorize boolean reductions. Both of these propagate NaN.
    return jnp.isfinite(x.min()) & jnp.isfinite(x.max())
