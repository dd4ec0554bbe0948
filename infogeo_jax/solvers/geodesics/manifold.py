"""The parts of a family that the geodesic solvers need, and local charts from its recentering."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.derivatives import compute_gradient_and_hessian
from infogeo_jax.numerics.linalg import multiply_matrix, solve_by_elimination
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.null_space import NullSpace, find_null_space


class LocalChart(NamedTuple):
    """The affine coordinates that the family's recentering defines at one point.

    Attributes:
        map_point: Maps θ to the chart's coordinates.
        jacobian: The Jacobian of ``map_point``, or None if it is the identity.
        inverse_jacobian: The inverse of ``jacobian``, or None if it is the identity.
    """

    map_point: ArrayFn
    jacobian: Array | None
    inverse_jacobian: Array | None

    def convert_to_local(self, v: Array) -> Array:
        """Converts a vector, or columns of vectors, from θ coordinates to the chart's."""
        return v if self.jacobian is None else multiply_matrix(self.jacobian, v)

    def convert_to_global(self, v: Array) -> Array:
        """Converts a vector, or columns of vectors, from the chart's coordinates to θ."""
        return v if self.inverse_jacobian is None else multiply_matrix(self.inverse_jacobian, v)

    def pull_back_covectors(self, covectors: Array) -> Array:
        """Converts a covector, or rows of covectors, from the chart's coordinates to θ."""
        if self.jacobian is None:
            return covectors
        return multiply_matrix(self.jacobian.T, covectors.T).T


class Manifold(NamedTuple):
    """A family's geometry as a pytree, which can be passed to custom derivative rules.

    Attributes:
        psi: The closure-converted log-partition function.
        null_space: The null space of the Fisher metric, in dense form.
        forward: ``forward(center, theta)`` applies the recentering at ``center`` to ``theta``. It
            is None if the family has no ``recenter`` hook.
        backward: The inverse of ``forward`` in ``theta``, or None likewise.
    """

    psi: Partial
    null_space: NullSpace
    forward: Partial | None
    backward: Partial | None

    @classmethod
    def from_family(cls, family: Family) -> "Manifold":
        """Finds the family's null space, and closure-converts its recentering."""
        reference = family.reference
        whole_family = AffineSubspace.from_offset(reference)
        null_space = find_null_space(family, whole_family, 0.0, force_dense=True)
        if family.recenter is None:
            return cls(family.log_partition, null_space, forward=None, backward=None)

        def apply_forward(center: Array, theta: Array) -> Array:
            return family.get_recentering_at(center).forward(theta)

        def apply_backward(center: Array, theta: Array) -> Array:
            return family.get_recentering_at(center).backward(theta)

        forward = convert_closure(apply_forward, reference, reference)
        backward = convert_closure(apply_backward, reference, reference)
        return cls(family.log_partition, null_space, *lax.stop_gradient((forward, backward)))

    def build_chart(self, center: Array) -> LocalChart:
        """Builds the chart at ``center``, which is a constant for derivatives."""
        if self.forward is None or self.backward is None:
            return LocalChart(lambda theta: theta, jacobian=None, inverse_jacobian=None)
        center = lax.stop_gradient(center)
        forward = functools.partial(self.forward, center)
        backward = functools.partial(self.backward, center)
        return LocalChart(forward, jax.jacfwd(forward)(center), jax.jacfwd(backward)(center))

    def compute_mean_and_metric(self, theta: Array) -> tuple[Array, Array]:
        """Computes η = ∇ψ(θ) and the Fisher matrix G = ∇²ψ(θ)."""
        return compute_gradient_and_hessian(self.psi, theta)

    def select_free_coordinates(self, eta: Array, matrix: Array) -> Array:
        """Returns which coordinates to solve for at the member with mean parameters ``eta``.

        They are linearly independent, and have positive diagonal entries in ``matrix``.
        """
        is_independent = self.null_space.select_independent(lax.stop_gradient(eta))
        return is_independent & (jnp.diagonal(matrix) > 0)

    def solve_metric_system(self, eta: Array, matrix: Array, rhs: Array) -> Array:
        """Solves ``matrix @ x = rhs`` for a matrix with the null space of the metric at ``eta``."""
        return solve_restricted_system(self.select_free_coordinates(eta, matrix), matrix, rhs)


def restrict_matrix(is_free: Array, matrix: Array) -> Array:
    """Replaces the rows and columns of ``matrix`` that are not free by those of the identity."""
    return jnp.where(jnp.outer(is_free, is_free), matrix, np.eye(is_free.size, dtype=matrix.dtype))


def solve_restricted_system(is_free: Array, matrix: Array, rhs: Array) -> Array:
    """Solves ``matrix @ x = rhs`` in the free coordinates. The other rows of x are 0."""
    rhs = jnp.where(is_free.reshape(-1, *[1] * (rhs.ndim - 1)), rhs, 0)
    return solve_by_elimination(restrict_matrix(is_free, matrix), rhs)
