"""Affine subspaces of natural parameters, and the search for a point of one in the domain."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.solvers.hessian import build_hessian_operator, should_form_hessian
from infogeo_jax.solvers.line_search import halve_into_domain

# Each iteration of `find_interior_point` roughly halves the distance to the domain's boundary.
_MAX_ITERATIONS = 200
# The relative residual of the matrix-free solve for the nearest point of the subspace.
_PROJECTION_TOLERANCE = 1e-10
# Taking only this fraction of a feasible step keeps the iterate strictly inside the domain.
_FRACTION_TO_BOUNDARY = 0.9


@dataclasses.dataclass(frozen=True)
class AffineSubspace:
    """The natural parameters θ = offset + apply_basis(u), for coordinates u.

    Attributes:
        offset: The θ at u = 0, shape ``(d,)``.
        apply_basis: A linear map from shape ``(size,)`` to shape ``(d,)``.
        size: The number of coordinates.
        is_explicit: Whether ``apply_basis`` multiplies by a stored matrix.
        basis: That matrix, with shape ``(size, d)``, if it is available as one array.
    """

    offset: Array
    apply_basis: ArrayFn
    size: int
    is_explicit: bool = False
    basis: Array | None = None

    @classmethod
    def from_offset(cls, offset: Array) -> Self:
        """Builds the whole parameter space, in the coordinates u = θ − offset."""
        return cls(offset, lambda u: u, offset.size)

    @classmethod
    def from_basis(cls, offset: Array, basis: Array) -> Self:
        """Builds the subspace that the rows of ``basis``, of shape ``(size, d)``, span."""
        return cls(offset, lambda u: u @ basis, len(basis), is_explicit=True, basis=basis)

    @property
    def is_dense(self) -> bool:
        """Whether Hessians in these coordinates are formed as matrices."""
        return should_form_hessian(self.size, self.offset.size, self.is_explicit)

    @property
    def origin(self) -> Array:
        """The coordinates u = 0."""
        return jnp.zeros(self.size, self.offset.dtype)

    def materialize_basis(self) -> Array:
        """Returns the basis vectors as the rows of a matrix."""
        if self.basis is not None:
            return self.basis
        return jax.vmap(self.apply_basis)(jnp.eye(self.size, dtype=self.offset.dtype))

    def to_theta(self, u: Array) -> Array:
        return self.offset + self.apply_basis(u)

    def apply_transpose(self, eta: Array) -> Array:
        """Applies the transpose of the basis, giving the means that the subspace can match."""
        return jax.vjp(self.apply_basis, self.origin)[1](eta)[0]

    def apply_map(self, affine_map: ArrayFn) -> Self:
        """Returns the image of the subspace under ``affine_map``, in the same coordinates."""
        offset, linear_map = jax.linearize(affine_map, self.offset)
        return dataclasses.replace(
            self, offset=offset, apply_basis=lambda u: linear_map(self.apply_basis(u)), basis=None
        )


class _InteriorSearchState(NamedTuple):
    num_iterations: Array
    is_done: Array
    u: Array  # The latest projection onto the subspace, which may be outside the domain.
    theta: Array  # A point in the domain, which may be outside the subspace.


def find_interior_point(
    family: Family, subspace: AffineSubspace, initial_theta: Array | None, deviation: Array
) -> Array:
    """Finds coordinates u for which ``subspace.to_theta(u)`` is in the domain.

    Each iteration projects θ onto the subspace in the Fisher metric at θ. If the projection is
    outside the domain, θ moves toward it. The metric grows near the boundary, which turns the next
    projection along the boundary.

    Args:
        family: The exponential family.
        subspace: The subspace to search.
        initial_theta: The θ to project first. If None, the result is u = 0 where that is in the
            domain, and elsewhere the search starts from the family's reference.
        deviation: The approximate standard deviation of each coordinate's statistic, shape
            ``(subspace.size,)``. A coordinate whose entry is 0 stays at 0.

    Returns:
        The coordinates, shape ``(subspace.size,)``. The search can fail, so the caller must check
        that they are in the domain.
    """
    is_masked = domain.is_masked(family, subspace.offset)
    compute_mean = functools.partial(compute_gradient, family.log_partition)

    def project_and_step(state: _InteriorSearchState) -> _InteriorSearchState:
        theta = state.theta
        _, apply_fisher = jax.linearize(compute_mean, theta)
        metric = build_hessian_operator(
            lambda u: subspace.apply_transpose(apply_fisher(subspace.apply_basis(u))),
            deviation**2,
            subspace.is_dense,
        )
        rhs = subspace.apply_transpose(apply_fisher(theta - subspace.offset))
        u = metric.solve(rhs, deviation > 0, tolerance=_PROJECTION_TOLERANCE)
        step = halve_into_domain(family.log_partition, theta, subspace.to_theta(u) - theta)
        return _InteriorSearchState(
            num_iterations=state.num_iterations + 1,
            is_done=domain.is_in_domain(family, subspace.to_theta(u)),
            u=u,
            theta=theta + _FRACTION_TO_BOUNDARY * step,
        )

    def should_continue(state: _InteriorSearchState) -> Array:
        return ~state.is_done & (state.num_iterations < _MAX_ITERATIONS)

    if initial_theta is None:
        is_found = domain.is_in_domain(family, subspace.offset)
        theta = family.reference
    else:
        is_found = jnp.asarray(False)
        theta = jnp.where(domain.is_masked(family, initial_theta), subspace.offset, initial_theta)
    theta = jnp.where(is_masked, subspace.offset, theta)
    is_subspace_finite = jnp.isfinite(subspace.to_theta(subspace.origin)).all()
    is_invalid = ~domain.is_in_domain(family, theta) | ~is_subspace_finite
    initial_state = _InteriorSearchState(
        num_iterations=jnp.int32(0), is_done=is_found | is_invalid, u=subspace.origin, theta=theta
    )
    return lax.while_loop(should_continue, project_and_step, initial_state).u
