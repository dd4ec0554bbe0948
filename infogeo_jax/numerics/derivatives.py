"""Gradients and Hessians of scalar functions of a vector, in forms that fuse under ``vmap``."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE


def compute_value_and_gradient(function: ArrayFn, x: Array) -> tuple[Array, Array]:
    """Computes ``jax.value_and_grad(function)(x)``, in forward mode if ``x`` is short.

    Reverse mode pads the cotangent of each entry to a whole vector, which prevents loop fusion.
    """
    if x.size > MAX_UNROLLED_SIZE:
        return jax.value_and_grad(function)(x)
    value, jvp = jax.linearize(function, x)
    return value, jnp.stack([jvp(basis_vector) for basis_vector in np.eye(x.size, dtype=x.dtype)])


def compute_gradient(function: ArrayFn, x: Array) -> Array:
    """Computes the gradient of ``function`` at ``x``."""
    return compute_value_and_gradient(function, x)[1]


def apply_hessian(function: ArrayFn, x: Array, v: Array) -> Array:
    """Multiplies ``v`` by the Hessian of ``function`` at ``x``, without forming the matrix."""
    return jax.jvp(functools.partial(compute_gradient, function), (x,), (v,))[1]


def compute_second_derivative(function: ArrayFn, x: Array, v: Array) -> Array:
    """Computes the second directional derivative of ``function`` at ``x`` along ``v``."""
    return jax.jvp(lambda y: jax.jvp(function, (y,), (v,))[1], (x,), (v,))[1]


def compute_hessian(function: ArrayFn, x: Array) -> Array:
    """Computes the Hessian matrix of ``function`` at ``x``."""
    return jax.jacfwd(functools.partial(compute_gradient, function))(x)


def compute_gradient_and_hessian(function: ArrayFn, x: Array) -> tuple[Array, Array]:
    """Computes the gradient and the Hessian matrix of ``function`` at ``x``.

    If ``x`` has at most two entries, each entry of the results is computed as a separate scalar,
    so that under ``vmap`` it gets its own vectorized loop.
    """
    if x.size > 2:
        hessian, gradient = jax.jacfwd(
            lambda x: (compute_gradient(function, x),) * 2, has_aux=True
        )(x)
        return gradient, hessian

    basis = np.eye(x.size, dtype=x.dtype)

    def compute_partials(*entries: Array) -> list[Array]:
        _, jvp = jax.linearize(function, jnp.stack(entries))
        return [jvp(basis_vector) for basis_vector in basis]

    partials, partials_jvp = jax.linearize(compute_partials, *x)
    triangle = [partials_jvp(*basis_vector)[: i + 1] for i, basis_vector in enumerate(basis)]
    partials, triangle = lax.optimization_barrier((partials, triangle))
    indices = range(x.size)
    hessian_rows = [[triangle[max(i, j)][min(i, j)] for j in indices] for i in indices]
    return jnp.stack(partials), jnp.array(hessian_rows)
