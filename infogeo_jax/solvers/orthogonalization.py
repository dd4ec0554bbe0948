"""Orthogonalization of the columns of a matrix X, which decides their rank.

A Gram matrix squares the condition number, so one Cholesky factorization of XᵀX cannot tell an
uncentered year and its square from collinear columns. Here the factorization is repeated on X·T,
with T the inverse of the previous factor (the shifted Cholesky QR of Fukaya et al., 2020). That is
as accurate as Householder's QR, reads X only through matrix products, and takes one pass over a
well-conditioned matrix.

Each column's rounding error is appended to X as an extra row, so the factorization always exists.
A combination of columns is null where those rows exceed the others, whatever the columns' units.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.solvers.hessian import InverseHessian

# Each pass lowers the condition number by at least 1e4, and the extra rows bound it by 1e14.
_MAX_PASSES = 6
# In units of eps. A column's error from the arithmetic here, and from the few operations in the
# working precision that produced it.
_ARITHMETIC_ERROR = 100
# In units of eps. The same error as it affects a null vector, with a margin for several passes.
_NULL_VECTOR_ERROR = 1e4
# `ROUNDING_BY_ITEMSIZE` allows for this many roundings of half a unit in the last place.
_ROUNDING_COUNT = 32


class ColumnBasis(NamedTuple):
    """The result of ``orthogonalize_columns``, for k columns.

    Attributes:
        transform: Shape ``(k, k)``. For an independent column j, X @ ``transform[:, j]`` is the
            normalized residual of column j on the independent columns before it. The other columns
            of ``transform`` are 0.
        null_vectors: Shape ``(k, k)``. For a dependent column j, the combination of it and of
            independent columns that X maps to 0, with entry j equal to 1. The others are 0.
        is_independent: Shape ``(k,)``.
        sparse_null_vectors: ``null_vectors`` without the entries that rounding can explain. Those
            would dominate a minimum-norm solution if their columns are in much smaller units.
    """

    transform: Array
    null_vectors: Array
    is_independent: Array
    sparse_null_vectors: Array


def estimate_column_errors(norms: Array, max_integers: Array, rounding: float) -> Array:
    """Estimates the norm of each column's rounding error.

    Args:
        norms: The norm of each column, before any centering.
        max_integers: The largest magnitude in each column of integers, and inf for other columns.
            Integers are exact if their dtype can represent their neighbors.
        rounding: The precision in which the matrix was given, from ``ROUNDING_BY_ITEMSIZE``.
    """
    unit_roundoff = rounding / _ROUNDING_COUNT
    input_error = jnp.where(max_integers * unit_roundoff < 1, 0, unit_roundoff)
    errors = jnp.maximum(input_error, _ARITHMETIC_ERROR * np.finfo(norms.dtype).eps) * norms
    return jnp.where(errors > 0, errors, 1)


def measure_integers(matrix: Array) -> Array:
    """Returns the magnitude of each entry of ``matrix`` that is an integer, and inf elsewhere."""
    return jnp.where(matrix == jnp.floor(matrix), jnp.abs(matrix), np.inf)


class _FactorizationState(NamedTuple):
    num_passes: Array
    is_running: Array
    factor: Array
    transform: Array  # The inverse of `factor`.
    gram: Array  # Of X @ `transform`.


def _invert_upper_triangular(matrix: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(matrix, jnp.eye(len(matrix), dtype=matrix.dtype))


def _factorize_columns(
    gram: Array, compute_gram: Callable[[Array], Array], errors: Array
) -> tuple[Array, Array]:
    """Computes the R of the QR factorization of [X; diag(errors)], and its inverse."""
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    # A factor whose inverse is larger than this is too affected by the rounding of the Gram matrix.
    max_inverse_norm = np.finfo(gram.dtype).eps ** -0.25

    def refine_factor(state: _FactorizationState) -> _FactorizationState:
        error_rows = errors[:, None] * state.transform
        inverse = InverseHessian.factorize(state.gram + error_rows.T @ error_rows)
        # The factors are multiplied, because a product of their inverses would cancel.
        correction = inverse.factor.to_matrix().T / inverse.scale[None]
        factor = jnp.where(state.is_running, correction @ state.factor, state.factor)
        transform = _invert_upper_triangular(factor)
        growth = jnp.abs(state.factor @ transform / inverse.scale[:, None]).max()
        is_running = state.is_running & (growth > max_inverse_norm)
        next_gram = lax.cond(
            reduce_any_across_vmap(is_running), compute_gram, lambda _: state.gram, transform
        )
        return _FactorizationState(state.num_passes + 1, is_running, factor, transform, next_gram)

    def should_continue(state: _FactorizationState) -> Array:
        return reduce_any_across_vmap(state.is_running) & (state.num_passes < _MAX_PASSES)

    initial_state = _FactorizationState(jnp.int32(0), jnp.asarray(True), identity, identity, gram)
    final = lax.while_loop(should_continue, refine_factor, initial_state)
    return final.factor, final.transform


def _separate_dependent_columns(factor: Array, is_independent: Array, errors: Array) -> ColumnBasis:
    """Refactorizes with the dependent columns last, so that no other is reduced by their noise."""
    order = jnp.argsort(~is_independent, stable=True)
    reordered = jnp.linalg.qr(factor[:, order], mode="r")
    # The inverse of [[R₁₁, R₁₂], [0, I]] is [[R₁₁⁻¹, −R₁₁⁻¹R₁₂], [0, I]].
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    inverse = _invert_upper_triangular(jnp.where(is_independent[order, None], reordered, identity))
    ranks = jnp.argsort(order)
    inverse = inverse[ranks][:, ranks]
    transform = jnp.where(is_independent[None], inverse, 0)
    null_vectors = inverse - transform

    residuals = jnp.linalg.norm(errors[:, None] * null_vectors, axis=0)
    uncertainty = jnp.outer(jnp.linalg.norm(transform, axis=1), residuals)
    is_significant = (jnp.abs(null_vectors) > uncertainty) | (identity == 1)
    return ColumnBasis(transform, null_vectors, is_independent, is_significant * null_vectors)


def orthogonalize_columns(
    gram: Array, compute_gram: Callable[[Array], Array], errors: Array
) -> ColumnBasis:
    """Orthonormalizes the columns of X in order, and finds those that depend on earlier ones.

    All arguments must be constants.

    Args:
        gram: XᵀX, shape ``(k, k)``.
        compute_gram: Maps T to (XT)ᵀ(XT). It must form the product XT first.
        errors: The result of ``estimate_column_errors``, shape ``(k,)``.
    """
    factor, whitening = _factorize_columns(gram, compute_gram, errors)
    is_dependent = jnp.square(errors[:, None] * whitening).sum(0) > 0.5
    arithmetic_errors = _NULL_VECTOR_ERROR * np.finfo(gram.dtype).eps * jnp.diagonal(gram) ** 0.5
    null_errors = jnp.maximum(errors, arithmetic_errors)
    no_vectors = jnp.zeros_like(whitening)
    return lax.cond(
        reduce_any_across_vmap(is_dependent),
        lambda: _separate_dependent_columns(factor, ~is_dependent, null_errors),
        lambda: ColumnBasis(whitening, no_vectors, ~is_dependent, no_vectors),
    )


def minimize_transform_norm(basis: ColumnBasis) -> tuple[Array, Array]:
    """Subtracts null vectors from the columns of ``basis.transform``, to minimize their norms.

    Returns:
        That transform, and orthonormal columns that span the null space, followed by zero columns.
    """

    def subtract_null_vectors() -> tuple[Array, Array]:
        # With each vector's unit entry on the diagonal, the reflections keep its zeros exact.
        order = jnp.argsort(basis.is_independent, stable=True)
        is_padding = basis.is_independent[None, order]
        vectors, factor = jnp.linalg.qr(basis.sparse_null_vectors[order][:, order])
        null_basis = jnp.where(is_padding, 0, vectors[jnp.argsort(order)])
        factor = jnp.where(is_padding, jnp.eye(len(factor), dtype=factor.dtype), factor)
        # The sparse vectors select the multiples, but only the full ones leave X @ transform as is.
        multiples = jax.scipy.linalg.solve_triangular(factor, null_basis.T @ basis.transform)
        return basis.transform - basis.null_vectors[:, order] @ multiples, null_basis

    has_null_space = reduce_any_across_vmap(~basis.is_independent)
    return lax.cond(
        has_null_space, subtract_null_vectors, lambda: (basis.transform, basis.null_vectors)
    )
