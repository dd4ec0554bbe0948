"""The remainder kernels of ``logdet`` and ``inverse_quadratic``.

Throughout, the matrix is A at p and B at q, with the Cholesky factors L_A and L_B. Both remainders
are sums of terms of one sign:

- that of log det is −Σᵢ﹥ⱼ Cᵢⱼ² − Σᵢ (Cᵢᵢ² − 1 − log Cᵢᵢ²), where C = L_A⁻¹ L_B;
- that of vᵀ A⁻¹ v is Δxᵀ B Δx, where Δx is the difference of the solution x = A⁻¹ v.
"""

import jax.numpy as jnp
from jax import Array

from infogeo_jax.compiler.remainders.composition import RemainderRule
from infogeo_jax.compiler.remainders.elementary import compute_log_ratio
from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.numerics.linalg import Cholesky, multiply_matrix
from infogeo_jax.numerics.reductions import is_true_elementwise, reduce_elementwise, sum_vector

# Beyond this ratio between diagonal entries of L_A and L_B, the remainder of log det exceeds ½,
# so formulas that subtract do not cancel.
_MAX_CLOSE_RATIO = 2


def _factorize_ends(matrix: Pair) -> tuple[Cholesky, Cholesky, Array]:
    """Returns the factorizations of A and B, and whether their diagonals are close."""
    start, end = Cholesky.factorize(matrix.start), Cholesky.factorize(matrix.end)
    is_close = is_true_elementwise(
        lambda a, b: (a < _MAX_CLOSE_RATIO * b) & (b < _MAX_CLOSE_RATIO * a),
        start.diagonal,
        end.diagonal,
    )
    return start, end, is_close


def _sum_squares(x: Array) -> Array:
    return reduce_elementwise(jnp.square, x) if x.ndim == 1 else jnp.square(x).sum()


def _compute_logdet_remainder(matrix: Pair) -> tuple[Array, Array]:
    """Reads a C near the identity from the lower triangle of L_A⁻¹ (B − A) L_B⁻ᵀ = C − C⁻ᵀ."""
    start, end, is_close = _factorize_ends(matrix)
    whitened = start.whiten(jnp.where(is_close, end.whiten(matrix.difference).T, end.to_matrix()))
    ratio = end.diagonal / start.diagonal
    excess = jnp.where(is_close, jnp.diagonal(whitened) * ratio / (ratio + 1), ratio - 1)
    log_gap = compute_log_ratio(end.diagonal, start.diagonal, excess).gap
    gap = _sum_squares(jnp.tril(whitened, -1)) + sum_vector(excess * excess + 2 * log_gap)
    return -gap, gap


def _subtract_logdet_gradients(matrix: Pair) -> list[Array]:
    """Computes B⁻¹ − A⁻¹, which for a close pair is −A⁻¹ (B − A) B⁻¹."""
    start, end, is_close = _factorize_ends(matrix)
    identity = jnp.eye(len(matrix.start), dtype=matrix.start.dtype)
    end_term = end.solve(jnp.where(is_close, matrix.difference, identity))
    start_term = start.solve(jnp.where(is_close, end_term.T, identity))
    difference = jnp.where(is_close, 0, end_term) - start_term
    return [(difference + difference.T) / 2]


LOGDET_RULE = RemainderRule(_compute_logdet_remainder, _subtract_logdet_gradients)


def _compute_residual(vector: Pair, matrix: Pair) -> tuple[Array, Array]:
    """Returns x at p, and B Δx = v(q) − B x = Δv − (B − A) x in the form with smaller terms."""
    solution = Cholesky.factorize(matrix.start).solve(vector.start)

    def evaluate_form(vector: Array, matrix: Array) -> tuple[Array, Array]:
        magnitude = jnp.abs(vector) + multiply_matrix(jnp.abs(matrix), jnp.abs(solution))
        return vector - multiply_matrix(matrix, solution), magnitude

    close, close_magnitude = evaluate_form(vector.difference, matrix.difference)
    far, far_magnitude = evaluate_form(vector.end, matrix.end)
    return solution, jnp.where(close_magnitude <= far_magnitude, close, far)


def _compute_inverse_quadratic_remainder(vector: Pair, matrix: Pair) -> tuple[Array, Array]:
    _, residual = _compute_residual(vector, matrix)
    return (_sum_squares(Cholesky.factorize(matrix.end).whiten(residual)),) * 2


def _subtract_inverse_quadratic_gradients(vector: Pair, matrix: Pair) -> list[Array]:
    """Computes the differences of 2x and of −x xᵀ."""
    solution, residual = _compute_residual(vector, matrix)
    difference = Cholesky.factorize(matrix.end).solve(residual)
    product = jnp.outer(difference, solution + difference / 2)
    return [2 * difference, -(product + product.T)]


INVERSE_QUADRATIC_RULE = RemainderRule(
    _compute_inverse_quadratic_remainder, _subtract_inverse_quadratic_gradients
)
