"""Cholesky factorization and linear solves, unrolled if the matrix is small.

Under ``vmap`` an unrolled formula becomes one vectorized loop over the batch, whereas a LAPACK call
on a 2 × 2 matrix would dominate the run time.
"""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE, is_all_finite

# The largest abs(Aᵢⱼ − Aⱼᵢ) / √(Aᵢᵢ Aⱼⱼ) that is attributed to rounding error.
_SYMMETRY_TOLERANCE = 1e-2


class Cholesky(NamedTuple):
    """The factorization A = L Lᵀ of a symmetric matrix. It has NaNs unless A is positive definite.

    Attributes:
        lower: L. Up to ``MAX_UNROLLED_SIZE`` rows, a dict from (row, column) to a scalar entry.
        diagonal: The diagonal of L, shape ``(n,)``.
    """

    lower: Array | dict[tuple[int, int], Array]
    diagonal: Array

    @classmethod
    def factorize(cls, matrix: Array) -> "Cholesky":
        """Factorizes ``matrix``, reading only its lower triangle."""
        size = len(matrix)
        if size > MAX_UNROLLED_SIZE:
            factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
            return cls(factor, jnp.diagonal(factor))
        lower: dict[tuple[int, int], Array] = {}
        for i in range(size):
            for j in range(i + 1):
                remainder = matrix[i, j] - sum(lower[i, k] * lower[j, k] for k in range(j))
                root = jnp.sqrt(jnp.where(remainder > 0, remainder, jnp.nan))
                lower[i, j] = root if i == j else remainder / lower[j, j]
        return cls(lower, jnp.stack([lower[i, i] for i in range(size)]))

    @classmethod
    def from_factor(cls, factor: Array) -> "Cholesky":
        """Wraps the matrix L, of which only the lower triangle is read."""
        size = len(factor)
        if size > MAX_UNROLLED_SIZE:
            # The gradient of a masked sum fuses with its neighbors, unlike that of a gather.
            masked_sum = (factor * np.eye(size, dtype=factor.dtype)).sum(axis=0)
            return cls(factor, replace_value(masked_sum, jnp.diagonal(factor)))
        lower = {(i, j): factor[i, j] for i in range(size) for j in range(i + 1)}
        return cls(lower, jnp.stack([lower[i, i] for i in range(size)]))

    def to_matrix(self) -> Array:
        """Returns L as a matrix."""
        if not isinstance(self.lower, dict):
            return self.lower
        indices, zero = range(len(self.diagonal)), jnp.zeros((), self.diagonal.dtype)
        return jnp.array([[self.lower.get((i, j), zero) for j in indices] for i in indices])

    def whiten(self, rhs: Array, transpose: bool = False) -> Array:
        """Returns L⁻¹ rhs, or L⁻ᵀ rhs if ``transpose``, for a vector or a matrix ``rhs``."""
        if not isinstance(self.lower, dict):
            return jax.scipy.linalg.solve_triangular(self.lower, rhs, int(transpose), lower=True)
        indices = range(len(self.diagonal))
        solution: dict[int, Array] = {}
        for i in reversed(indices) if transpose else indices:
            solved_terms = sum(self.lower[max(i, j), min(i, j)] * x for j, x in solution.items())
            solution[i] = (rhs[i] - solved_terms) / self.lower[i, i]
        return jnp.stack([solution[i] for i in indices])

    def solve(self, rhs: Array) -> Array:
        """Returns A⁻¹ rhs, for a vector or a matrix ``rhs``."""
        return self.whiten(self.whiten(rhs), transpose=True)


def factorize_inverse(matrix: Array) -> Array:
    """Returns the Cholesky factor of the inverse of ``matrix``, without forming that inverse."""
    # Reversing both axes turns the factorization L Lᵀ into U Uᵀ, with U upper triangular.
    factor = Cholesky.factorize(matrix[::-1, ::-1])
    return factor.whiten(jnp.eye(len(matrix), dtype=matrix.dtype))[::-1, ::-1].T


def is_symmetric(matrix: Array) -> Array:
    """Returns whether the diagonal is positive, and rounding error explains any asymmetry."""
    diagonal = jnp.diagonal(matrix)
    scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.nan))
    return (jnp.abs(matrix - matrix.T) <= _SYMMETRY_TOLERANCE * jnp.outer(scale, scale)).all()


def multiply_matrix(matrix: Array, other: Array) -> Array:
    """Returns ``matrix @ other``, for a vector or a matrix ``other``."""
    if matrix.shape[1] > MAX_UNROLLED_SIZE:
        return matrix @ other
    columns = matrix.reshape(*matrix.shape, *[1] * (other.ndim - 1))
    outer_products = (columns[:, k] * other[k][None] for k in range(len(other)))
    return functools.reduce(operator.add, outer_products)


def is_positive_definite(matrix: Array) -> Array:
    """Returns whether the symmetric part of ``matrix`` is positive definite."""
    return is_all_finite(Cholesky.factorize(lax.stop_gradient(matrix + matrix.T)).diagonal)


def solve_by_elimination(matrix: Array, rhs: Array) -> Array:
    """Returns ``matrix⁻¹ rhs`` by Gaussian elimination.

    ``matrix`` need not be symmetric, but must satisfy ``is_positive_definite``: the unrolled
    elimination does not pivot, and a larger matrix is scaled by the square roots of its diagonal.
    """
    size = len(matrix)
    if size > MAX_UNROLLED_SIZE:
        scale = lax.stop_gradient(lax.rsqrt(jnp.diagonal(matrix)))
        scaled_matrix = scale[:, None] * matrix * scale[None]
        scale = scale.reshape(-1, *[1] * (rhs.ndim - 1))
        return scale * jnp.linalg.solve(scaled_matrix, scale * rhs)
    entries = [list(row) for row in matrix]
    solution = list(rhs)
    for k in range(size):
        for i in range(k + 1, size):
            multiplier = entries[i][k] / entries[k][k]
            entries[i] = [a - multiplier * b for a, b in zip(entries[i], entries[k], strict=True)]
            solution[i] -= multiplier * solution[k]
    for k in reversed(range(size)):
        solved_terms = sum(entries[k][j] * solution[j] for j in range(k + 1, size))
        solution[k] = (solution[k] - solved_terms) / entries[k][k]
    return jnp.stack(solution)


def solve_symmetric(matrix: Array, rhs: Array, solve: ArrayFn) -> Array:
    """Returns ``solve(rhs)``, differentiated as the solution x of ``matrix @ x = rhs``."""
    return lax.custom_linear_solve(lambda x: matrix @ x, rhs, lambda _, b: solve(b), symmetric=True)


def solve_positive_definite(matrix: Array, rhs: Array) -> Array:
    """Returns ``matrix⁻¹ rhs``, or NaN unless the symmetric ``matrix`` is positive definite."""
    return solve_symmetric(matrix, rhs, Cholesky.factorize(lax.stop_gradient(matrix)).solve)
