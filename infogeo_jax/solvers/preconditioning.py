"""Well-conditioned coordinates for an affine subspace whose basis a user gave.

A column of the basis is ill-conditioned if most of it lies in the null space of the Fisher metric,
as the mean of an uncentered year does for a categorical, or in the span of the earlier columns, as
the square of that year does. Such a column is replaced by its residual. Every other column is kept
as it is, because mixing them would lose a target of 1e-30 beside one of 0.5.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.shared_flags import intersect_flags_across_vmap
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.krylov import build_probe_vector, materialize_operator
from infogeo_jax.numerics.linalg import Cholesky
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.null_space import (
    DenseNullSpace,
    MatrixFreeNullSpace,
    NullSpace,
    build_reference_mean,
    estimate_moments,
    find_null_space,
)
from infogeo_jax.solvers.orthogonalization import (
    estimate_column_errors,
    measure_integers,
    orthogonalize_columns,
)

# A column is replaced if its residual is less than this fraction of it.
_MIN_RESIDUAL_RATIO = 1 / 32
# The number of random vectors that estimate the norms of the columns of a matrix-free basis.
_PROBE_COUNT = 3
# A component of θ in the null space is dropped if it exceeds the rest by this much. Rounding θ to
# float32 would then move the distribution by more than 1e-6.
_MAX_NULL_COMPONENT = 16
# In units of eps. The rounding error of the variance along a null direction of unit length.
_NULL_CURVATURE = 64
# Up to this length of θ, diagonalizing the Fisher matrix is cheaper than Krylov solves.
_MAX_DENSE_DIM = 64


@dataclasses.dataclass(frozen=True)
class PreconditionedSubspace:
    """A subspace in two sets of coordinates, which give the same distributions.

    Attributes:
        original: The subspace in the user's coordinates.
        subspace: The subspace in the solver's coordinates u.
        transform: The unit upper-triangular matrix from u to the user's coordinates, or None for
            the identity.
        is_replaced: Which columns of the two bases differ, shape ``(k,)``.
        null_space: The null space of ``subspace``, which projects in the user's coordinates.
        compute_mean: Maps a displacement from a member with the subspace's masks to the η there.
    """

    original: AffineSubspace
    subspace: AffineSubspace
    transform: Array | None
    is_replaced: Array
    null_space: NullSpace
    compute_mean: ArrayFn

    def apply_transform(self, u: Array) -> Array:
        return u if self.transform is None else self.transform @ u

    def to_coordinates(self, u: Array) -> Array:
        """Converts ``u`` to the user's coordinates of minimum norm."""
        coordinates = self.apply_transform(u)
        null_component = self.null_space.project_vector(coordinates)
        if self.subspace.is_dense:
            return coordinates - null_component
        # A Krylov method can take a direction of very small variance for a null direction.
        displacement = lax.stop_gradient(self.subspace.apply_basis(null_component))
        _, mean_change = jax.jvp(
            self.compute_mean, (jnp.zeros_like(displacement),), (displacement,)
        )
        noise = _NULL_CURVATURE * np.finfo(u.dtype).eps * (1 + jnp.abs(displacement).max() ** 2)
        is_null = displacement @ mean_change <= noise
        return coordinates - jnp.where(is_null, null_component, 0)

    def to_theta(self, u: Array, coordinates: Array) -> Array:
        """Returns the θ of ``coordinates``, or the equivalent θ of ``u`` if it is far smaller."""
        original_displacement = self.original.apply_basis(coordinates)

        def select_displacement() -> Array:
            displacement = self.subspace.apply_basis(u)
            null_component = jnp.abs(original_displacement - displacement).max()
            is_small = null_component <= _MAX_NULL_COMPONENT + jnp.abs(displacement).max()
            return jnp.where(is_small, original_displacement, displacement)

        may_differ = reduce_any_across_vmap(self.is_replaced | (u != coordinates))
        displacement = lax.cond(may_differ, select_displacement, lambda: original_displacement)
        return self.original.offset + displacement

    def convert_means(self, means: Array) -> tuple[Array, Array]:
        """Converts a target or a bound on the means to the solver's coordinates.

        Returns:
            The converted means, and the magnitudes of the terms that canceled in them.
        """
        eta = self.compute_mean(jnp.zeros_like(self.subspace.offset))
        original_mean, mean = (
            lax.stop_gradient(subspace.apply_transpose(eta))
            for subspace in (self.original, self.subspace)
        )
        is_finite = jnp.isfinite(means)
        finite_means = jnp.where(is_finite, means, 0)
        differences = finite_means - original_mean
        magnitudes = lax.stop_gradient(jnp.abs(finite_means) + jnp.abs(original_mean))
        if self.transform is not None:
            differences = differences @ self.transform
            magnitudes = magnitudes @ jnp.abs(self.transform)
        converted = jnp.where(self.is_replaced & is_finite, mean + differences, means)
        return converted, jnp.where(self.is_replaced, magnitudes, 0)

    def restore_residual(self, residual: Array) -> Array:
        """Converts a difference of means back to the user's coordinates."""
        if self.transform is None:
            return residual
        identity = jnp.eye(residual.size, dtype=residual.dtype)
        return residual @ jax.scipy.linalg.solve_triangular(self.transform, identity)

    def apply_map(self, affine_map: ArrayFn) -> "PreconditionedSubspace":
        """Returns the image under a map of θ that a recentering gives, in the same coordinates."""
        original, subspace = (s.apply_map(affine_map) for s in (self.original, self.subspace))
        return dataclasses.replace(self, original=original, subspace=subspace)


def _build_mean_function(family: Family, subspace: AffineSubspace) -> ArrayFn:
    """Returns η as a function of the displacement from the reference.

    That has the masks that all batch elements with the same basis have, so that they share it.
    """
    offset = subspace.offset
    is_masked = domain.is_masked(family, offset)
    basis_entry = lax.stop_gradient(subspace.apply_basis(subspace.origin)[0])
    is_lower, is_upper = intersect_flags_across_vmap(
        is_masked[None] & jnp.stack([offset < 0, offset > 0]), basis_entry
    )
    signs = is_upper.astype(offset.dtype) - is_lower.astype(offset.dtype)
    reference = jnp.where(signs == 0, family.reference, signs * domain.MASK_THRESHOLD)
    return lax.stop_gradient(
        convert_closure(lambda v: compute_gradient(family.log_partition, reference + v), reference)
    )


class _DenseReplacement(NamedTuple):
    basis: Array
    transform: Array
    is_replaced: Array


def _replace_columns(
    basis: Array, null_space: NullSpace, rounding: float, is_mixable: Array
) -> _DenseReplacement:
    """Replaces the ill-conditioned rows of ``basis``, which are the columns of the subspace.

    Args:
        basis: Shape ``(k, d)``.
        null_space: The null space of the Fisher metric in θ.
        rounding: The relative precision in which ``basis`` was given.
        is_mixable: Which rows may be combined with others, shape ``(k,)``.
    """
    constant_basis = lax.stop_gradient(basis)
    deviation, is_varying = null_space.deviation[None], null_space.is_varying[None]
    scaled = jnp.where(is_varying, deviation * constant_basis, 0)
    null_parts = jax.vmap(null_space.project_scaled_vector)(scaled)
    centered = basis - jnp.where(is_varying, null_parts / deviation, constant_basis)
    scaled_centered = deviation * lax.stop_gradient(centered)
    norms = jnp.linalg.norm(scaled, axis=1)
    spreads = jnp.linalg.norm(scaled_centered, axis=1)
    max_integers = measure_integers(constant_basis).max(1, where=is_varying, initial=0)
    errors = estimate_column_errors(norms, max_integers, rounding)
    errors = jnp.maximum(errors, jnp.where(jnp.isinf(max_integers), rounding * spreads, 0))

    def compute_gram(transform: Array) -> Array:
        transformed = (is_mixable[:, None] * transform).T @ scaled_centered
        return transformed @ transformed.T

    gram = jnp.outer(is_mixable, is_mixable) * (scaled_centered @ scaled_centered.T)
    columns = orthogonalize_columns(gram, compute_gram, errors)
    identity = jnp.eye(len(basis), dtype=basis.dtype)
    residual_norms = 1 / jnp.where(columns.is_independent, jnp.diagonal(columns.transform), 1)
    is_reduced = columns.is_independent & (residual_norms < _MIN_RESIDUAL_RATIO * norms)
    transform = jnp.where(is_reduced[None], columns.transform * residual_norms[None], identity)

    # `find_null_space` sees a dependency only if it holds to the precision of the centered columns,
    # so the residual of one that holds to the precision of the uncentered ones is subtracted.
    # Of a constant column, exactly 0 must remain.
    is_constant = jnp.count_nonzero(columns.sparse_null_vectors, axis=0) == 1
    null_vectors = is_mixable[None] * jnp.where(is_constant[None], identity, columns.null_vectors)
    null_norms = jnp.linalg.norm(null_vectors.T @ scaled_centered, axis=1)
    visible_error = max(rounding, np.finfo(basis.dtype).eps ** 0.5) / 8
    is_inexact = null_norms > visible_error * spreads
    is_replaced = is_reduced | is_inexact | (spreads < _MIN_RESIDUAL_RATIO * norms)
    combinations = transform - is_inexact[None] * null_vectors
    residuals = replace_value(transform.T @ centered, combinations.T @ centered)
    new_basis = jnp.where(is_replaced[:, None], residuals, basis)
    return _DenseReplacement(new_basis, transform, is_replaced)


def _replace_dense_columns(
    subspace: AffineSubspace, compute_mean: ArrayFn, rounding: float, is_equality: Array | None
) -> _DenseReplacement:
    """Replaces the ill-conditioned columns of a basis that is small enough to store."""
    basis, zeros = subspace.materialize_basis(), jnp.zeros_like(subspace.offset)
    constant_basis = lax.stop_gradient(basis)
    is_mixable = jnp.ones(subspace.size, bool)
    if is_equality is not None:
        is_mixable = intersect_flags_across_vmap(is_equality, constant_basis[0, 0])
    mean, apply_fisher = jax.linearize(compute_mean, zeros)
    if zeros.size <= _MAX_DENSE_DIM:
        fisher = materialize_operator(apply_fisher, zeros)
        null_space = DenseNullSpace.from_matrix(mean, fisher, jnp.diagonal(fisher), rounding=0)
        return _replace_columns(basis, null_space, rounding, is_mixable)

    # The Krylov solves cost as much as the projection itself, so they run only if needed.
    krylov_space = MatrixFreeNullSpace.from_mean_function(compute_mean, zeros)
    gram = constant_basis @ jax.vmap(apply_fisher)(constant_basis).T
    variances = krylov_space.is_varying * krylov_space.deviation**2
    norms = jnp.sqrt((variances[None] * constant_basis**2).sum(1))
    is_well_conditioned = Cholesky.factorize(gram).diagonal > _MIN_RESIDUAL_RATIO * norms
    identity = jnp.eye(subspace.size, dtype=basis.dtype)
    return lax.cond(
        reduce_any_across_vmap(~is_well_conditioned),
        lambda: _replace_columns(basis, krylov_space, rounding, is_mixable),
        lambda: _DenseReplacement(basis, identity, jnp.zeros(subspace.size, bool)),
    )


class _Centering(NamedTuple):
    """The subtraction of ``components[j] * direction`` from each column j of a basis."""

    direction: Array
    components: Array
    is_constant: Array  # Such a column becomes exactly 0, since only rounding error would remain.

    def apply_to_subspace(self, subspace: AffineSubspace) -> AffineSubspace:
        def apply_centered_basis(u: Array) -> Array:
            u = jnp.where(self.is_constant, 0, u)
            return subspace.apply_basis(u) - (self.components @ u) * self.direction

        return dataclasses.replace(subspace, apply_basis=apply_centered_basis, basis=None)


def _find_centering(subspace: AffineSubspace, compute_mean: ArrayFn) -> tuple[_Centering, Array]:
    """Subtracts the dominant null direction, such as the constant of logits, from large columns.

    A Krylov method then resolves what ill-conditioning remains.

    Returns:
        The centering, and rough estimates of the variances of the centered columns.
    """
    null_space = MatrixFreeNullSpace.from_mean_function(
        compute_mean, jnp.zeros_like(subspace.offset)
    )
    deviation = null_space.is_varying * null_space.deviation
    dim, dtype = deviation.size, deviation.dtype
    combination = subspace.apply_basis(build_probe_vector(subspace.size, dtype))

    def project_and_normalize(_: Array, v: Array) -> Array:
        v = null_space.project_scaled_vector(v)
        return v / jnp.maximum(jnp.linalg.norm(v), np.finfo(dtype).tiny)

    # The second projection removes the rounding error of the part that the first one subtracted.
    unit = lax.fori_loop(0, 2, project_and_normalize, lax.stop_gradient(deviation * combination))
    probes = jnp.stack([build_probe_vector(dim, dtype, seed) for seed in range(_PROBE_COUNT)])
    vectors = jnp.concatenate([unit[None], probes - jnp.outer(probes @ unit, unit)])
    products = lax.stop_gradient(
        lax.map(lambda v: subspace.apply_transpose(deviation * v), vectors)
    )
    components, spreads = products[0], jnp.abs(products[1:]).mean(0)
    is_large = spreads < _MIN_RESIDUAL_RATIO * jnp.abs(components)
    is_constant = spreads < np.finfo(dtype).eps ** 0.75 * jnp.abs(components)
    centering = _Centering(unit / null_space.deviation, is_large * components, is_constant)
    return centering, jnp.where(is_constant, 0, spreads**2)


def _precondition_matrix_free(
    family: Family, subspace: AffineSubspace, compute_mean: ArrayFn, is_equality: Array | None
) -> PreconditionedSubspace:
    """Centers the columns of a matrix-free basis, if any has a mean far above its deviation."""
    zeros = subspace.origin
    mean, variances = estimate_moments(build_reference_mean(family, subspace), zeros + 1)
    needs_centering = variances < (_MIN_RESIDUAL_RATIO * mean) ** 2

    def find_centering() -> tuple[_Centering, Array]:
        centering, guess = _find_centering(subspace, compute_mean)
        centered = centering.apply_to_subspace(subspace)
        return centering, estimate_moments(build_reference_mean(family, centered), guess)[1]

    no_centering = _Centering(jnp.zeros_like(subspace.offset), zeros, zeros != 0)
    centering, variances = lax.stop_gradient(
        lax.cond(
            reduce_any_across_vmap(needs_centering),
            find_centering,
            lambda: (no_centering, variances),
        )
    )
    centered = centering.apply_to_subspace(subspace)
    null_space = find_null_space(family, centered, 0, is_equality, variances=variances)
    is_replaced = centering.components != 0
    return PreconditionedSubspace(subspace, centered, None, is_replaced, null_space, compute_mean)


def precondition_subspace(
    family: Family, subspace: AffineSubspace, rounding: float, is_equality: Array | None = None
) -> PreconditionedSubspace:
    """Replaces the ill-conditioned columns of the basis of ``subspace``, and finds its null space.

    Args:
        family: The exponential family.
        subspace: The subspace, in the user's coordinates.
        rounding: The relative precision in which the basis was given.
        is_equality: Which coordinates may be combined, shape ``(k,)``, or None for all. The others
            are multipliers of inequalities, whose columns are only centered.
    """
    compute_mean = _build_mean_function(family, subspace)
    if not subspace.is_dense:
        return _precondition_matrix_free(family, subspace, compute_mean, is_equality)
    basis, transform, is_replaced = _replace_dense_columns(
        subspace, compute_mean, rounding, is_equality
    )
    replaced = AffineSubspace.from_basis(subspace.offset, basis)
    null_space = find_null_space(family, replaced, rounding, is_equality, transform=transform)
    return PreconditionedSubspace(
        subspace, replaced, transform, is_replaced, null_space, compute_mean
    )
