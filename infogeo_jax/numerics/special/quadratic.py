"""Quadratic forms, square roots and determinants, with derivatives that avoid cancellation."""

import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax.numerics.linalg import Cholesky, solve_positive_definite
from infogeo_jax.numerics.reductions import dot, reduce_elementwise
from infogeo_jax.numerics.special.elementary import log


@custom_jvp
def _compute_ratio(x: Array, y: Array) -> Array:
    """Computes x / y, with a derivative that is written in terms of the quotient itself."""
    return x / y


@_compute_ratio.defjvp
def _compute_ratio_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, y = primals
    x_dot, y_dot = tangents
    ratio = _compute_ratio(x, y)
    return ratio, (x_dot - ratio * y_dot) / y


@custom_jvp
def square_over(x: Array, y: Array) -> Array:
    """Computes x² / y.

    The derivatives are factored through x / y, which is proportional to the mean of a normal
    distribution, so a large mean causes no cancellation.
    """
    return x * _compute_ratio(x, y)


@square_over.defjvp
def _square_over_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x_dot, y_dot = tangents
    ratio = _compute_ratio(*primals)
    return square_over(*primals), ratio * (2 * x_dot - ratio * y_dot)


@custom_jvp
def geometric_mean(a: Array, b: Array) -> Array:
    """Computes √(a b) for a, b > 0. Its second derivative along (a, b) is exactly 0."""
    return jnp.sqrt(a) * jnp.sqrt(b)


@geometric_mean.defjvp
def _geometric_mean_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a, b = primals
    a_dot, b_dot = tangents
    a_weight = jnp.sqrt(_compute_ratio(b, a))
    b_weight = jnp.sqrt(_compute_ratio(a, b))
    return geometric_mean(a, b), (a_weight * a_dot + b_weight * b_dot) / 2


@custom_jvp
def norm(vector: Array) -> Array:
    """Computes the Euclidean norm of a nonzero vector."""
    return jnp.sqrt(reduce_elementwise(jnp.square, vector))


@custom_jvp
def _normalize_vector(vector: Array) -> Array:
    """Returns the unit vector along ``vector``, which is the gradient of ``norm``."""
    return vector * (1 / norm(vector))


@_normalize_vector.defjvp
def _normalize_vector_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (vector,) = primals
    (vector_dot,) = tangents
    unit_vector = _normalize_vector(vector)
    orthogonal = vector_dot - unit_vector * dot(unit_vector, vector_dot)
    # A second projection removes the rounding error along `vector`, where the curvature is 0.
    orthogonal -= unit_vector * dot(unit_vector, orthogonal)
    return unit_vector, orthogonal * (1 / norm(vector))


norm.defjvps(lambda vector_dot, _, vector: dot(_normalize_vector(vector), vector_dot))


@custom_jvp
def inverse_quadratic(vector: Array, matrix: Array) -> Array:
    """Computes vᵀ A⁻¹ v for a positive-definite A. It is the matrix form of ``square_over``."""
    return reduce_elementwise(jnp.square, Cholesky.factorize(matrix).whiten(vector))


@inverse_quadratic.defjvp
def _inverse_quadratic_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    vector, matrix = primals
    vector_dot, matrix_dot = tangents
    solution = solve_positive_definite(matrix, vector)
    return inverse_quadratic(vector, matrix), dot(solution, 2 * vector_dot - matrix_dot @ solution)


@custom_jvp
def logdet(matrix: Array) -> Array:
    """Computes log det A for one symmetric matrix. It is NaN unless A is positive definite."""
    return 2 * reduce_elementwise(log, Cholesky.factorize(matrix).diagonal)


@logdet.defjvp
def _logdet_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # This is tr(A⁻¹ dA) in the basis in which A is the identity. In any other basis, the rounding
    # error of the next derivative grows with the square of the condition number.
    (matrix,) = primals
    (matrix_dot,) = tangents
    factor = Cholesky.factorize(lax.stop_gradient(matrix))
    whitening = factor.whiten(jnp.eye(len(matrix), dtype=matrix.dtype))
    inverse = _invert_at_identity(whitening @ matrix @ whitening.T)
    return logdet(matrix), jnp.sum(inverse @ whitening * (whitening @ matrix_dot))


@custom_jvp
def _invert_at_identity(matrix: Array) -> Array:
    """Inverts a ``matrix`` whose value is the identity, with the derivatives of the inverse."""
    return jnp.eye(len(matrix), dtype=matrix.dtype)


@_invert_at_identity.defjvp
def _invert_at_identity_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (matrix_dot,) = tangents
    inverse = _invert_at_identity(*primals)
    return inverse, -inverse @ matrix_dot @ inverse
