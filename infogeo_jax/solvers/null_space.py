"""The null space of the Fisher metric: directions along which the distribution does not change.

Each null direction corresponds to a linear dependency among the statistics. The null space is the
same at every point, so it is computed at the family's reference, where the metric is well
conditioned. Elsewhere, a tiny eigenvalue need not be a null direction.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import ArrayFn, Numeric
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.krylov import (
    LinearOperator,
    apply_symmetric_operator,
    build_probe_vector,
    estimate_diagonal,
    materialize_operator,
    solve_conjugate_residual,
)
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.hessian import get_minimum_ridge

# A coordinate's squared norm within the null space is rounding error below this value.
_MIN_LEVERAGE = 1e-6
# One linear dependency may be violated by this multiple of the average violation.
_MAX_INCONSISTENCY_RATIO = 4
# A null direction is confirmed by moving this many length scales along it. The distribution then
# changes if the direction's variance is merely too small for the Fisher matrix to resolve.
_CONFIRMATION_DISTANCE = 1e7
# In standard deviations. The means count as changed beyond this.
_CONFIRMATION_TOLERANCE = 1e-2
# In units of eps. A Rayleigh quotient of the correlation matrix below this is rounding error.
_NULL_CURVATURE = 256
# Each pass of a projection after the first reduces its error by four decades.
_MAX_PASSES = 4
# Estimated variances within this factor of the largest count as equal to it.
_EQUAL_VARIANCE_RATIO = 2
# Each step of an orthogonal projection is a Krylov solve, whose error can keep it from converging.
_MAX_PROJECTION_STEPS = 100


class DenseNullSpace(NamedTuple):
    """An explicit basis of the null space, for a subspace with few coordinates.

    Attributes:
        mean: The mean of each coordinate's statistic at the reference, shape ``(k,)``.
        deviation: Its standard deviation there, or 1 for a constant statistic.
        is_varying: Whether the statistic is not constant.
        scaled_basis: Orthonormal null directions in units of ``deviation``, followed by zero
            columns, shape ``(k, k)``.
        basis: The same null space, with columns that are orthonormal in the caller's coordinates.
        is_confirmed: False if the Fisher matrix is singular along a direction that does change the
            distribution. The basis is then empty, and a failed solve proves nothing.
    """

    mean: Array
    deviation: Array
    is_varying: Array
    scaled_basis: Array
    basis: Array
    is_confirmed: Array

    @classmethod
    def create_empty(cls, like: Array) -> Self:
        """Creates the null space of the identity, for coordinates of the type of ``like``."""
        zeros = jnp.zeros_like(like)
        no_basis = jnp.outer(zeros, zeros)
        return cls(zeros, zeros + 1, zeros == 0, no_basis, no_basis, jnp.asarray(True))

    @classmethod
    def from_matrix(
        cls,
        mean: Array,
        matrix: Array,
        variances: Array,
        rounding: float,
        transform: Array | None = None,
    ) -> Self:
        """Diagonalizes the Fisher ``matrix``, scaled by ``variances``. All are constants.

        See ``find_null_space`` for ``rounding`` and ``transform``.
        """
        ridge = get_minimum_ridge(mean.size, mean.dtype)
        is_varying = variances > (ridge * mean) ** 2
        deviation = jnp.sqrt(jnp.where(is_varying, variances, 1))
        scale = is_varying / deviation
        eigenvalues, eigenvectors = jnp.linalg.eigh(scale[:, None] * matrix * scale[None, :])
        is_null = (eigenvalues <= max(8 * ridge, rounding**2))[None, :]
        scaled_basis = jnp.where(is_null, eigenvectors, 0)
        # Rounding errors would dominate the rows of coordinates with much smaller deviations.
        leverage = jnp.square(scaled_basis).sum(1, keepdims=True)
        directions = jnp.where(leverage > ridge**1.5, scaled_basis, 0) / deviation[:, None]
        if transform is not None:
            directions = transform @ directions
        basis = jnp.where(is_null, jnp.linalg.qr(directions).Q, 0)
        return cls(mean, deviation, is_varying, scaled_basis, basis, jnp.asarray(True))

    @classmethod
    def from_mean_function(
        cls,
        compute_mean: ArrayFn,
        origin: Array,
        rounding: float,
        is_candidate: Array | None,
        transform: Array | None,
    ) -> Self:
        """Finds the null space of the Jacobian of ``compute_mean`` at ``origin``, and confirms it.

        See ``find_null_space`` for the other arguments.
        """
        mean, fisher = jax.linearize(compute_mean, origin)
        mean, matrix = lax.stop_gradient((mean, materialize_operator(fisher, mean)))
        if is_candidate is not None:
            is_kept = jnp.outer(is_candidate, is_candidate) | np.eye(mean.size, dtype=bool)
            matrix = jnp.where(is_kept, matrix, 0)
        null_space = cls.from_matrix(mean, matrix, jnp.diagonal(matrix), rounding, transform)
        direction = null_space.scaled_basis @ build_probe_vector(mean.size, mean.dtype)
        is_confirmed = _confirm_direction(null_space, compute_mean, direction, rounding)
        return null_space._replace(
            scaled_basis=is_confirmed * null_space.scaled_basis,
            basis=is_confirmed * null_space.basis,
            is_confirmed=is_confirmed,
        )

    def project_scaled_vector(self, v: Array) -> Array:
        """Projects ``v`` onto the null space of the correlation matrix."""
        return self.scaled_basis @ (self.scaled_basis.T @ v)

    def project_vector(self, v: Array) -> Array:
        """Projects ``v`` orthogonally onto the null space."""
        return self.basis @ (self.basis.T @ v)

    def check_consistency(
        self, target: Array, target_magnitudes: Array, rounding: float
    ) -> tuple[Array, Numeric]:
        """Checks ``target`` against the linear dependencies, to the precision ``rounding``.

        That is relative to ``target_magnitudes``, the size of the terms of ``target``.

        Returns:
            Whether it satisfies them, and the relative inconsistency that the solver must tolerate.
            That is 0, because ``select_independent`` drops one target for each dependency.
        """

        def check_dependencies(target: Array) -> Array:
            mismatch = self.scaled_basis.T @ ((target - self.mean) / self.deviation)
            magnitudes = _compute_scaled_magnitudes(self, target_magnitudes)
            return (jnp.abs(mismatch) <= rounding * jnp.abs(self.scaled_basis.T) @ magnitudes).all()

        has_null_space = reduce_any_across_vmap(self.scaled_basis != 0)
        is_consistent = lax.cond(
            has_null_space, check_dependencies, lambda _: jnp.asarray(True), target
        )
        return is_consistent, 0

    def select_independent(self, target: Array) -> Array:
        """Returns a mask of linearly independent coordinates to solve for.

        The coordinates with the largest targets are dropped. Their rounding errors would dominate
        the small targets, whereas they follow from the small targets accurately.
        """
        priority = jnp.abs(target) / self.deviation + np.finfo(target.dtype).tiny ** 0.5

        def drop_coordinate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            is_free, basis = state
            leverage = jnp.square(basis).sum(1)
            scores = jnp.where(leverage > _MIN_LEVERAGE, priority * jnp.sqrt(leverage), -1)
            pivot = jnp.argmax(scores)
            row = basis[pivot] * lax.rsqrt(leverage[pivot])
            return is_free.at[pivot].set(False), basis - jnp.outer(basis @ row, row)

        nullity = (self.scaled_basis != 0).any(0).sum()
        initial_state = (jnp.ones(target.shape, bool), self.scaled_basis)
        is_free, _ = lax.fori_loop(0, nullity, drop_coordinate, initial_state)
        return is_free


class _ProjectionState(NamedTuple):
    num_passes: Array
    is_running: Array
    remainder: Array


@dataclasses.dataclass(frozen=True)
class MatrixFreeNullSpace:
    """The operations of ``DenseNullSpace`` by Krylov solves, where a basis may be too large.

    Attributes:
        mean: The mean of each coordinate's statistic at the reference, shape ``(k,)``.
        deviation: An estimate of its standard deviation there, or 1 for a constant statistic.
        is_varying: Whether the statistic is not constant.
        is_candidate: Whether it is not constant and may take part in a linear dependency.
        fisher: The product with the Fisher matrix at the reference.
        compute_mean: Maps a displacement from the reference to the means there.
    """

    mean: Array
    deviation: Array
    is_varying: Array
    is_candidate: Array
    fisher: LinearOperator
    compute_mean: ArrayFn

    @property
    def is_confirmed(self) -> Array:
        """True, because the solver keeps every coordinate and checks the whole gradient."""
        return jnp.asarray(True)

    @classmethod
    def from_mean_function(
        cls,
        compute_mean: ArrayFn,
        origin: Array,
        is_candidate: Array | None = None,
        variances: Array | None = None,
    ) -> Self:
        """Estimates the standard deviations. See ``find_null_space`` for the arguments."""
        mean, fisher = lax.stop_gradient(jax.linearize(compute_mean, origin))
        if variances is None:
            variances = _estimate_variances(mean, fisher, jnp.ones_like(mean))
        # Estimates of equal variances differ, which would cost each Krylov solve many iterations.
        largest = variances.max()
        diagonal = jnp.where(variances > largest / _EQUAL_VARIANCE_RATIO, largest, variances)
        is_varying = diagonal > 0
        is_candidate = is_varying if is_candidate is None else is_varying & is_candidate
        deviation = jnp.sqrt(jnp.where(is_varying, diagonal, 1))
        return cls(mean, deviation, is_varying, is_candidate, fisher, compute_mean)

    def project_scaled_vector(self, v: Array) -> Array:
        """Projects ``v`` onto the null space of the candidates' correlation matrix."""
        scale = self.is_candidate / self.deviation
        eps = np.finfo(v.dtype).eps

        def apply_correlation(v: Array) -> Array:
            return scale * self.fisher(scale * v)

        v = jnp.where(self.is_candidate, v, 0)
        noise = eps**0.7 * jnp.abs(v).max()

        # The remainder of a solve includes its error along the directions of least variance, whose
        # curvature is small but above rounding level. Further passes remove that.
        def remove_range_part(state: _ProjectionState) -> _ProjectionState:
            product = apply_correlation(state.remainder)
            curvature = state.remainder @ product
            is_running = curvature > _NULL_CURVATURE * eps * (state.remainder @ state.remainder)
            is_first = state.num_passes == 0
            is_running = state.is_running & (is_running | is_first)
            tolerance = jnp.where(is_first, eps**0.9, eps**0.25)
            rhs = jnp.where(is_running, product, 0)
            remainder = (
                state.remainder - solve_conjugate_residual(apply_correlation, rhs, tolerance).x
            )
            is_above_noise = jnp.abs(remainder).max() > noise
            remainder = jnp.where(is_above_noise, remainder, 0)
            return _ProjectionState(state.num_passes + 1, is_running & is_above_noise, remainder)

        def should_continue(state: _ProjectionState) -> Array:
            return reduce_any_across_vmap(state.is_running) & (state.num_passes < _MAX_PASSES)

        initial_state = _ProjectionState(jnp.int32(0), jnp.asarray(True), v)
        return lax.while_loop(should_continue, remove_range_part, initial_state).remainder

    def project_vector(self, v: Array) -> Array:
        """Projects ``v`` orthogonally onto the null space."""
        scale = self.is_candidate / self.deviation
        scale /= jnp.maximum(scale.max(), np.finfo(v.dtype).tiny)

        def apply_projector(v: Array) -> Array:
            # Scaling changes the inner product, so the nearest null vector is the solution of a
            # least-squares problem over the scaled null space.
            result = solve_conjugate_residual(
                lambda y: self.project_scaled_vector(scale**2 * y),
                self.project_scaled_vector(scale * v),
                np.finfo(v.dtype).eps ** 0.7,
                max_steps=_MAX_PROJECTION_STEPS,
            )
            return jnp.where(self.is_varying, scale * result.x, v)

        return apply_symmetric_operator(apply_projector, v)

    def check_consistency(
        self, target: Array, target_magnitudes: Array, rounding: float
    ) -> tuple[Array, Numeric]:
        """Checks ``target`` against the linear dependencies, as ``DenseNullSpace`` does."""
        displacement = (target - self.mean) / self.deviation
        magnitudes = _compute_scaled_magnitudes(self, target_magnitudes)
        direction = self.project_scaled_vector(displacement)
        mismatch = jnp.abs(direction)
        # The squared norm of an exact projection, which ignores an error along the null space.
        squared_mismatch = jnp.abs(direction @ displacement)
        eps = np.finfo(target.dtype).eps
        max_error = max(rounding, eps**0.7) * magnitudes
        matches_constants = (self.is_varying | (jnp.abs(displacement) <= max_error)).all()
        # The projection itself has an error, which grows with the terms that cancel in a product.
        projection_error = eps**0.75 * magnitudes.max() * jnp.abs(displacement).max()
        is_violated = squared_mismatch > mismatch @ (max_error + projection_error)
        is_violated &= lax.cond(
            reduce_any_across_vmap(is_violated),
            lambda: _confirm_direction(self, self.compute_mean, direction, rounding),
            lambda: is_violated,
        )

        weighted_target = mismatch @ (target_magnitudes / self.deviation)
        inconsistency = _MAX_INCONSISTENCY_RATIO * squared_mismatch / weighted_target
        inconsistency = jnp.where(squared_mismatch > 0, jnp.minimum(inconsistency, rounding), 0)
        return ~is_violated & matches_constants, inconsistency

    def select_independent(self, target: Array) -> Array:
        """Drops only the constant statistics, because a Krylov solve accepts a singular matrix."""
        return self.is_varying


type NullSpace = DenseNullSpace | MatrixFreeNullSpace


def _compute_scaled_magnitudes(null_space: NullSpace, target: Array) -> Array:
    """Computes the magnitudes that set the rounding error of (target − mean) / deviation."""
    return (jnp.abs(target) + jnp.abs(null_space.mean)) / null_space.deviation + 1


def _confirm_direction(
    null_space: NullSpace, compute_mean: ArrayFn, scaled_direction: Array, rounding: float
) -> Array:
    """Returns whether the means are still the same far along a null direction."""
    eps = np.finfo(scaled_direction.dtype).eps
    norm = jnp.maximum(jnp.linalg.norm(scaled_direction), np.finfo(scaled_direction.dtype).tiny)
    direction = jnp.where(null_space.is_varying, scaled_direction / norm, 0)
    # A direction that is null only to the precision `rounding` does change the distribution.
    distance = min(_CONFIRMATION_DISTANCE, _CONFIRMATION_TOLERANCE / (10 * max(rounding, eps)))
    mean = lax.stop_gradient(compute_mean(distance * direction / null_space.deviation))
    change = jnp.abs(mean - null_space.mean) / null_space.deviation
    noise = 100 * eps * distance * _compute_scaled_magnitudes(null_space, null_space.mean)
    return (change <= _CONFIRMATION_TOLERANCE + noise).all()


def remove_null_component(null_space: NullSpace, v: Array) -> Array:
    """Returns the component of ``v`` that is orthogonal to the null space."""
    return v - null_space.project_vector(v)


def build_reference_mean(
    family: Family, subspace: AffineSubspace, has_masks: bool = True
) -> ArrayFn:
    """Returns the means of ``subspace``, as a function of a displacement from the reference.

    The reference has the masks of ``subspace.offset``, unless ``has_masks`` is false.
    """
    reference = family.reference
    if has_masks and family.boundary is not None:
        # Infinity surrogates keep the masks in force at any displacement.
        surrogates = jnp.sign(subspace.offset) * domain.get_infinity_surrogate(reference.dtype)
        reference = jnp.where(domain.is_masked(family, subspace.offset), surrogates, reference)

    def compute_mean(u: Array) -> Array:
        theta = reference + subspace.apply_basis(u)
        return subspace.apply_transpose(compute_gradient(family.log_partition, theta))

    return compute_mean


def _estimate_variances(mean: Array, fisher: LinearOperator, guess: Array) -> Array:
    """Estimates the diagonal of ``fisher``. It is 0 where it is rounding error of ``mean``."""
    return estimate_diagonal(fisher, guess, np.finfo(mean.dtype).eps ** 0.8 * jnp.abs(mean))


def estimate_moments(compute_mean: ArrayFn, variance_guess: Array) -> tuple[Array, Array]:
    """Returns ``compute_mean(0)`` and estimates of the variances there, as constants."""
    mean, fisher = lax.stop_gradient(jax.linearize(compute_mean, jnp.zeros_like(variance_guess)))
    return mean, _estimate_variances(mean, fisher, variance_guess)


def find_null_space(
    family: Family,
    subspace: AffineSubspace,
    rounding: float,
    is_candidate: Array | None = None,
    force_dense: bool = False,
    transform: Array | None = None,
    variances: Array | None = None,
) -> NullSpace:
    """Finds the null space of the Fisher metric in the coordinates of ``subspace``.

    A Fisher matrix squares the condition number, so a basis that a user gave must go through
    ``precondition_subspace`` first.

    Args:
        family: The exponential family.
        subspace: The subspace. The masked entries of its offset stay masked in the reference.
        rounding: The relative precision of the subspace's basis.
        is_candidate: The coordinates among which to look for linear dependencies, shape ``(k,)``,
            or None for all.
        force_dense: Whether to return a ``DenseNullSpace`` even for a large subspace.
        transform: The matrix from the coordinates of a dense ``subspace`` to those in which
            ``project_vector`` is to work, or None for the identity.
        variances: Estimates of the variances of a matrix-free ``subspace``, if there are any.
    """

    if not (subspace.is_dense or force_dense):
        compute_mean = build_reference_mean(family, subspace)
        return MatrixFreeNullSpace.from_mean_function(
            compute_mean, subspace.origin, is_candidate, variances
        )

    def build_dense_null_space(has_masks: bool) -> DenseNullSpace:
        compute_mean = build_reference_mean(family, subspace, has_masks)
        return DenseNullSpace.from_mean_function(
            compute_mean, subspace.origin, rounding, is_candidate, transform
        )

    if family.boundary is None:
        return lax.stop_gradient(build_dense_null_space(has_masks=False))
    # If no batch element has a mask, one eigendecomposition serves the whole batch.
    null_space = lax.cond(
        reduce_any_across_vmap(domain.is_masked(family, subspace.offset)),
        lambda: build_dense_null_space(has_masks=True),
        lambda: build_dense_null_space(has_masks=False),
    )
    return lax.stop_gradient(null_space)
