"""Hessian operators: a dense matrix for a small problem, and matrix-free products for a large one.

Both scale the Hessian to a unit diagonal before they solve, so its rows may differ in magnitude by
any amount.
"""

import dataclasses
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import (
    RECOMPUTE_SENTINEL,
    recompute_flagged,
    reduce_any_across_vmap,
)
from infogeo_jax._jax.trees import zeros_like_result
from infogeo_jax._jax.types import BoolLike, Numeric
from infogeo_jax.numerics.krylov import (
    KrylovResult,
    LinearOperator,
    build_probe_vector,
    estimate_diagonal,
    materialize_operator,
    solve_conjugate_residual,
)
from infogeo_jax.numerics.linalg import Cholesky, multiply_matrix
from infogeo_jax.numerics.reductions import is_true_elementwise

# After each failed factorization. The ridge grows from its minimum to 1 in at most six attempts.
_RIDGE_GROWTH = 1e3
# Each refinement of a factorization resolves about 14 more decades of the condition number.
_MAX_REFINEMENTS = 3
# Up to this many coordinates, forming the matrix costs only a few products, whatever θ's length.
_MAX_ALWAYS_DENSE_SIZE = 8
# Bounds the cubic cost of a factorization.
_MAX_DENSE_SIZE = 256
# The same bound where a stored matrix defines the coordinates, so that products cost more too.
MAX_EXPLICIT_SIZE = 2048
# Bounds the cost of forming the matrix: the number of coordinates times the length of θ.
_MAX_DENSE_COST = 2**17


def should_form_hessian(size: int, dim: int, is_explicit: bool = False) -> bool:
    """Returns whether to form a Hessian as a dense matrix.

    Args:
        size: The number of coordinates.
        dim: The length of θ.
        is_explicit: Whether a stored ``(dim, size)`` matrix maps the coordinates to θ. The caller
            then already uses as much memory as forming the Hessian needs.
    """
    is_small = size <= _MAX_DENSE_SIZE and size * dim <= _MAX_DENSE_COST
    is_stored = is_explicit and size <= min(MAX_EXPLICIT_SIZE, max(dim, _MAX_DENSE_SIZE))
    return size <= _MAX_ALWAYS_DENSE_SIZE or is_small or is_stored


def get_minimum_ridge(size: int, dtype: DTypeLike) -> float:
    """Returns the ridge that makes a singular matrix with a unit diagonal safe to factorize."""
    return 4 * size * float(np.finfo(dtype).eps)


def _get_strict_tolerance(dtype: DTypeLike) -> float:
    """Returns the relative residual of a Krylov solve that must be accurate."""
    return float(np.finfo(dtype).eps) ** 0.8


def _compute_jacobi_scale(diagonal: Array, is_free: BoolLike = True) -> Array:
    """Computes 1/√diagonal, or 0 for a coordinate that is not free or has no curvature."""
    return jnp.where(is_free & (diagonal > 0), lax.rsqrt(diagonal), 0)


class _FactorizationState(NamedTuple):
    should_retry: Array
    ridge: Array
    factor: Cholesky


class InverseHessian(NamedTuple):
    """The inverse of a positive semi-definite matrix. The solution is 0 where a row is 0.

    Attributes:
        scale: The factors that scale the rows and columns to a unit diagonal, shape ``(k,)``.
        factor: The Cholesky factor of the scaled matrix.
        basis: If not None, the two above describe ``basis.T @ matrix @ basis``.
    """

    scale: Array
    factor: Cholesky
    basis: Array | None = None

    @classmethod
    def factorize(
        cls, matrix: Array, min_diagonal: Numeric = 0, is_free: BoolLike = True, ridge: Numeric = 0
    ) -> Self:
        """Factorizes ``matrix``. The other arguments are those of ``HessianOperator.solve``."""
        scale = _compute_jacobi_scale(jnp.maximum(jnp.diagonal(matrix), min_diagonal), is_free)
        scaled = scale[:, None] * matrix * scale[None, :]
        is_diagonal = np.eye(len(matrix), dtype=bool)

        # Rounding can make the matrix indefinite, so the ridge grows until the factor is finite.
        def attempt_factorization(state: _FactorizationState) -> _FactorizationState:
            factor = Cholesky.factorize(jnp.where(is_diagonal, 1 + state.ridge, scaled))
            has_failed = ~is_true_elementwise(jnp.isfinite, factor.diagonal)
            should_retry = has_failed & (state.ridge < 1) & jnp.isfinite(scaled).all()
            return _FactorizationState(
                should_retry=reduce_any_across_vmap(should_retry),
                ridge=jnp.where(should_retry, state.ridge * _RIDGE_GROWTH, state.ridge),
                factor=factor,
            )

        initial_state = _FactorizationState(
            should_retry=jnp.asarray(True),
            ridge=jnp.asarray(ridge + get_minimum_ridge(len(matrix), matrix.dtype), matrix.dtype),
            factor=zeros_like_result(Cholesky.factorize, scaled),
        )
        final = lax.while_loop(lambda s: s.should_retry, attempt_factorization, initial_state)
        return cls(scale, final.factor)

    def refine_factor(self, operator: LinearOperator) -> "InverseHessian":
        """Factorizes an ill-conditioned matrix again, in the basis that this factor whitens.

        Rounding the entries of a Hessian loses its eigenvalues below eps. Its product with a vector
        often does not: that of a normal with covariance Σ has an error of eps·cond(Σ), although the
        matrix has a condition number of cond(Σ)².

        Args:
            operator: The product of the matrix with a vector.
        """
        identity = jnp.eye(self.scale.size, dtype=self.scale.dtype)
        # The ridge changes a solution by its ratio to the squared pivot.
        ridge = get_minimum_ridge(len(identity), identity.dtype)
        min_pivot = (ridge / np.finfo(identity.dtype).eps ** 0.55) ** 0.5

        def is_ill_conditioned(inverse: InverseHessian) -> Array:
            return (inverse.factor.diagonal < min_pivot).any()

        def change_basis(state: tuple[Array, InverseHessian]) -> tuple[Array, InverseHessian]:
            num_passes, inverse = state
            assert inverse.basis is not None
            whitening = inverse.scale[:, None] * inverse.factor.whiten(identity, transpose=True)
            basis = inverse.basis @ whitening
            matrix = basis.T @ jax.vmap(operator, in_axes=1, out_axes=1)(basis)
            refined = InverseHessian.factorize(matrix)._replace(basis=basis)
            return num_passes + 1, optax.tree.where(is_ill_conditioned(inverse), refined, inverse)

        def should_continue(state: tuple[Array, InverseHessian]) -> Array:
            num_passes, inverse = state
            is_needed = reduce_any_across_vmap(is_ill_conditioned(inverse))
            return is_needed & (num_passes < _MAX_REFINEMENTS)

        initial_state = jnp.int32(0), self._replace(basis=identity)
        return lax.while_loop(should_continue, change_basis, initial_state)[1]

    def __call__(self, rhs: Array) -> Array:
        """Solves for ``rhs``, of shape ``(k,)`` or ``(k, n)``."""
        scale = self.scale.reshape(-1, *[1] * (rhs.ndim - 1))
        if self.basis is None:
            return scale * self.factor.solve(scale * rhs)
        solution = scale * self.factor.solve(scale * multiply_matrix(self.basis.T, rhs))
        return multiply_matrix(self.basis, solution)


class HessianOperator(Protocol):
    """A symmetric ``(k, k)`` matrix H. All operators of one problem have the same class."""

    @property
    def diagonal(self) -> Array:
        """The diagonal of H, or an estimate of it."""

    def multiply_vector(self, v: Array) -> Array:
        """Computes Hv."""

    def estimate_term_magnitudes(self, v: Array) -> Array:
        """Estimates Σⱼ abs(Hᵢⱼvⱼ), which sets the rounding error of Hv."""

    def add_scaled(self, weight: Array, other: Self) -> Self:
        """Returns H + weight·other."""

    def solve(
        self,
        rhs: Array,
        is_free: BoolLike = True,
        *,
        min_diagonal: Numeric = 0,
        ridge: Numeric = 0,
        tolerance: Numeric | None = None,
        noise: Numeric = 0,
    ) -> Array:
        """Solves Hx = rhs for a positive semi-definite H.

        Args:
            rhs: The right-hand side, shape ``(k,)``.
            is_free: The coordinates to solve for. The solution is 0 in the others.
            min_diagonal: Smaller diagonal entries are raised to this value.
            ridge: Added to the diagonal after it is scaled to 1.
            tolerance: The relative residual at which a matrix-free solve stops. If None, its result
                is either accurate or NaN.
            noise: A matrix-free solve treats entries of ``rhs`` up to this magnitude as 0.
        """

    def attempt_definite_solve(
        self, rhs: Array, diagonal: Array, ridge: Numeric, *, tolerance: Numeric, probe: Array
    ) -> tuple[Array, Array]:
        """Solves Hx = rhs for an H that may be indefinite.

        Args:
            rhs: The right-hand side, shape ``(k,)``.
            diagonal: The magnitudes by which to scale H. The solution is 0 where they are 0.
            ridge: Added to the diagonal after scaling.
            tolerance: The relative residual at which a matrix-free solve stops.
            probe: A second right-hand side for a matrix-free solve, which detects negative
                curvature only within the Krylov subspaces of ``rhs`` and ``probe``.

        Returns:
            The solution, and whether the matrix was positive definite, without which the solution
            is not valid.
        """

    def solve_least_squares(self, rhs: Array, diagonal: Array) -> Array:
        """Solves Hx = rhs by least squares, for any symmetric H, after scaling by ``diagonal``.

        The result is NaN if a matrix-free solve does not converge.
        """


@dataclasses.dataclass(frozen=True)
class DenseHessian:
    """A ``HessianOperator`` that stores its matrix and solves directly.

    Attributes:
        matrix: Shape ``(k, k)``.
        operator: Its product with a vector, with which ``solve`` refines an ill-conditioned
            factorization, or None.
    """

    matrix: Array
    operator: LinearOperator | None = None

    @property
    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def multiply_vector(self, v: Array) -> Array:
        return self.matrix @ v

    def estimate_term_magnitudes(self, v: Array) -> Array:
        return jnp.abs(self.matrix) @ jnp.abs(v)

    def add_scaled(self, weight: Array, other: "DenseHessian") -> "DenseHessian":
        return DenseHessian(self.matrix + weight * other.matrix)

    def solve(
        self,
        rhs: Array,
        is_free: BoolLike = True,
        *,
        min_diagonal: Numeric = 0,
        ridge: Numeric = 0,
        tolerance: Numeric | None = None,
        noise: Numeric = 0,
    ) -> Array:
        return self.factorize(is_free, min_diagonal, ridge)(rhs)

    def factorize(
        self, is_free: BoolLike = True, min_diagonal: Numeric = 0, ridge: Numeric = 0
    ) -> InverseHessian:
        """Factorizes the matrix. The arguments are those of ``solve``."""
        inverse = InverseHessian.factorize(self.matrix, min_diagonal, is_free, ridge)
        if (operator := self.operator) is None:
            return inverse
        added_diagonal = jnp.maximum(min_diagonal - self.diagonal, 0) + ridge * self.diagonal
        return inverse.refine_factor(lambda v: operator(v) + added_diagonal * v)

    def attempt_definite_solve(
        self, rhs: Array, diagonal: Array, ridge: Numeric, *, tolerance: Numeric, probe: Array
    ) -> tuple[Array, Array]:
        scale = _compute_jacobi_scale(diagonal)
        scaled = scale[:, None] * self.matrix * scale[None, :]
        factor = Cholesky.factorize(scaled + jnp.diag(jnp.where(scale > 0, ridge, 1)))
        return InverseHessian(scale, factor)(rhs), is_true_elementwise(
            jnp.isfinite, factor.diagonal
        )

    def solve_least_squares(self, rhs: Array, diagonal: Array) -> Array:
        scale = _compute_jacobi_scale(diagonal)
        eigenvalues, eigenvectors = jnp.linalg.eigh(scale[:, None] * self.matrix * scale[None, :])
        cutoff = np.finfo(rhs.dtype).eps ** 0.75 * jnp.abs(eigenvalues).max()
        coefficients = (scale * rhs) @ eigenvectors / eigenvalues
        return scale * (eigenvectors @ jnp.where(jnp.abs(eigenvalues) > cutoff, coefficients, 0))


@dataclasses.dataclass(frozen=True)
class MatrixFreeHessian:
    """A ``HessianOperator`` that solves by conjugate residuals, given an estimated ``diagonal``."""

    operator: LinearOperator
    diagonal: Array

    def multiply_vector(self, v: Array) -> Array:
        return self.operator(v)

    def estimate_term_magnitudes(self, v: Array) -> Array:
        # Random signs keep the off-diagonal terms from canceling systematically.
        probe_product = self.operator(v * build_probe_vector(v.size, v.dtype))
        return self.diagonal * jnp.abs(v) + jnp.abs(probe_product)

    def add_scaled(self, weight: Array, other: "MatrixFreeHessian") -> "MatrixFreeHessian":
        return MatrixFreeHessian(
            lambda v: self.operator(v) + weight * other.operator(v),
            self.diagonal + weight * other.diagonal,
        )

    def _build_scaled_operator(self, scale: Array, ridge: Numeric) -> LinearOperator:
        return lambda v: scale * self.operator(scale * v) + ridge * v

    def solve(
        self,
        rhs: Array,
        is_free: BoolLike = True,
        *,
        min_diagonal: Numeric = 0,
        ridge: Numeric = 0,
        tolerance: Numeric | None = None,
        noise: Numeric = 0,
    ) -> Array:
        diagonal = jnp.maximum(self.diagonal, min_diagonal)
        scale = _compute_jacobi_scale(diagonal, is_free)
        total_ridge = ridge + jnp.where(scale > 0, 1 - self.diagonal / diagonal, 0)
        operator = self._build_scaled_operator(scale, total_ridge)
        scaled_rhs = jnp.where(jnp.abs(rhs) <= noise, 0, scale * rhs)
        krylov_tolerance = (
            _get_strict_tolerance(scaled_rhs.dtype) if tolerance is None else tolerance
        )
        result = solve_conjugate_residual(operator, scaled_rhs, krylov_tolerance, scale * noise / 4)
        # Adding the residual is one Jacobi iteration. It solves for the coordinates that are too
        # small to affect the residual's norm, which are nearly uncoupled.
        x = scale * (result.x + result.residual)
        return x if tolerance is not None else jnp.where(result.converged, x, jnp.nan)

    def attempt_definite_solve(
        self, rhs: Array, diagonal: Array, ridge: Numeric, *, tolerance: Numeric, probe: Array
    ) -> tuple[Array, Array]:
        scale = _compute_jacobi_scale(diagonal)
        operator = self._build_scaled_operator(scale, ridge)

        def solve_scaled(b: Array) -> KrylovResult:
            return solve_conjugate_residual(operator, scale * b, tolerance, stop_if_indefinite=True)

        x, residual, _, is_definite = lax.map(solve_scaled, jnp.stack([rhs, probe]))
        return scale * (x[0] + residual[0]), is_definite.all()

    def solve_least_squares(self, rhs: Array, diagonal: Array) -> Array:
        scale = _compute_jacobi_scale(diagonal)
        operator = self._build_scaled_operator(scale, ridge=0)
        result = solve_conjugate_residual(operator, scale * rhs, _get_strict_tolerance(rhs.dtype))
        return jnp.where(result.converged, scale * result.x, jnp.nan)


def solve_with_dense_fallback(
    is_free: Array, probe: Array, hessian: MatrixFreeHessian, rhs: Array
) -> Array:
    """Solves Hx = rhs accurately, by a refined factorization where a Krylov method cannot.

    Args:
        is_free: The coordinates to solve for.
        probe: A vector along which H is nearly singular if it is anywhere, such as the θ of a
            distribution that is nearly degenerate.
        hessian: The matrix H.
        rhs: The right-hand side.

    Returns:
        The solution. It is NaN if it needs the fallback and H is too large to form.
    """
    curvature = jnp.maximum(probe @ hessian.multiply_vector(probe), 1)
    max_ratio = np.finfo(rhs.dtype).eps ** -0.7
    is_unresolved = (probe @ (hessian.diagonal * probe) > max_ratio * curvature) & rhs.any()
    solution = hessian.solve(jnp.where(is_unresolved, 0, rhs), is_free)
    if rhs.size > MAX_EXPLICIT_SIZE:
        return jnp.where(is_unresolved, np.nan, solution)

    def solve_dense(operator: LinearOperator, rhs: Array, is_free: Array) -> Array:
        return DenseHessian(materialize_operator(operator, rhs), operator).solve(rhs, is_free)

    flagged = jnp.where(is_unresolved, RECOMPUTE_SENTINEL, solution)
    operator = convert_closure(hessian.operator, rhs)
    return recompute_flagged(flagged, solve_dense, operator, rhs, is_free, chunk_size=1)


def build_hessian_operator(
    operator: LinearOperator, diagonal_guess: Array, is_dense: bool, is_active: BoolLike = True
) -> HessianOperator:
    """Builds a ``HessianOperator`` from a positive semi-definite linear map.

    Args:
        operator: The product with a vector of shape ``(k,)``.
        diagonal_guess: The initial guess for a matrix-free estimate of the diagonal, shape
            ``(k,)``. The estimate skips the rows where it is 0.
        is_dense: Whether to form the matrix.
        is_active: Whether this batch element needs the estimate.
    """
    if is_dense:
        return DenseHessian(materialize_operator(operator, diagonal_guess))
    diagonal = estimate_diagonal(operator, diagonal_guess, is_active=is_active)
    return MatrixFreeHessian(operator, diagonal)


def build_operator_with_diagonal(
    operator: LinearOperator, diagonal: Array, is_dense: bool
) -> HessianOperator:
    """Builds a ``HessianOperator`` from a symmetric linear map whose row scales are known."""
    if is_dense:
        return DenseHessian(materialize_operator(operator, diagonal))
    return MatrixFreeHessian(operator, diagonal)
