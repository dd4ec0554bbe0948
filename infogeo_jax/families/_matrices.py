"""Packing, inversion and validation of the symmetric matrices in θ and in standard parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.numerics.linalg import is_symmetric, solve_positive_definite


def pack_upper_triangle(matrix: Array) -> Array:
    """Returns the upper triangle of an n × n matrix by rows, shape ``(n * (n + 1) // 2,)``."""
    return matrix[np.triu_indices(len(matrix))]


def unpack_symmetric(packed: Array) -> Array:
    """Returns the symmetric matrix whose upper triangle by rows is ``packed``."""
    n = math.isqrt(2 * packed.size)
    indices = np.zeros((n, n), np.int32)
    indices[np.triu_indices(n)] = np.arange(packed.size)
    return packed[np.maximum(indices, indices.T)]


def pack_precision(precision: Array) -> Array:
    """Returns the θ with θ·pack_upper_triangle(X) = −tr(precision X) / 2 for symmetric X."""
    return pack_upper_triangle(-precision / (1 + np.eye(len(precision), dtype=precision.dtype)))


def unpack_precision(packed: Array) -> Array:
    """Inverts ``pack_precision``."""
    matrix = unpack_symmetric(packed)
    return -matrix * (1 + np.eye(len(matrix), dtype=packed.dtype))


def invert_positive_definite(matrix: Array) -> Array:
    """Computes the inverse of a positive-definite matrix, made exactly symmetric."""
    inverse = solve_positive_definite(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))
    return (inverse + inverse.T) / 2


def symmetrize_matrix(matrix: Array) -> Array:
    """Returns the symmetric part of ``matrix``.

    The result is NaN if the asymmetry exceeds rounding error or a diagonal entry is not positive.
    """
    return jnp.where(is_symmetric(matrix), (matrix + matrix.T) / 2, jnp.nan)


def validate_lower_triangular(matrix: Array) -> Array:
    """Returns ``matrix``, or NaN if an entry above its diagonal is nonzero."""
    return jnp.where(jnp.triu(matrix, k=1).any(), jnp.nan, matrix)


def invert_lower_triangular(matrix: Array) -> Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(matrix, identity, lower=True)


def convert_to_precision(name: str, matrix: Array) -> Array:
    """Converts a matrix-valued standard parameter to a precision matrix.

    Args:
        name: The parameter's name. ``precision_matrix`` and ``rate_matrix`` are the precision,
            ``scale_tril`` is the Cholesky factor of its inverse, and any other is its inverse.
        matrix: The parameter's value, shape ``(n, n)``.
    """
    if name == "scale_tril":
        inverse_cholesky = invert_lower_triangular(validate_lower_triangular(matrix))
        return inverse_cholesky.T @ inverse_cholesky
    matrix = symmetrize_matrix(matrix)
    is_precision = name in ("precision_matrix", "rate_matrix")
    return matrix if is_precision else invert_positive_definite(matrix)
