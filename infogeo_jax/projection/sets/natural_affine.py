"""An affine subspace of the natural parameters."""

import dataclasses

from jax import lax

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.status import Status
from infogeo_jax.projection.local import LocalProjection
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.affine import AffineSubspace, find_interior_point
from infogeo_jax.solvers.affine_matching import convert_target, match_affine
from infogeo_jax.solvers.moment_matching import MatchResult
from infogeo_jax.solvers.preconditioning import PreconditionedSubspace, precondition_subspace


class NaturalAffine(Set):
    """The members θ = offset + basis @ u, as a set to project onto.

    An m-projection onto it is unique, and an e-projection is a local minimum.
    ``Solution.coordinates`` is the minimum-norm u, shape ``(..., k)``. The status is
    ``NO_SOLUTION`` if the subspace does not intersect the domain.

    Args:
        basis: Shape ``(..., d, k)``, with k ≥ 1. Its columns may be linearly dependent.
        offset: Shape ``(..., d)``, or one number for all entries. It may hold masks.

    Examples:
        >>> unit_variance = ig.NaturalAffine([[1.0], [0.0]], offset=[0.0, -0.5])
        >>> print(ig.m_project(ig.families.normal(), ig.Samples([1.0, 5.0]), unit_variance).theta)
        [ 3.  -0.5]
    """

    basis: ArrayInput
    offset: ArrayInput = 0

    def build_operands(self, family: Family) -> "NaturalAffine":
        return NaturalAffine(
            Operand(self.basis, "basis", (family.dim, "k")),
            Operand(self.offset, "offset", (family.dim,), ValidationMode.OFFSET, allow_scalar=True),
        )

    def _build_space(self, request: ProjectionRequest) -> PreconditionedSubspace:
        if self.basis.shape[1] == 0:
            raise ValueError(
                f"`basis` needs at least one column, but has shape {self.basis.shape}."
            )
        subspace = AffineSubspace.from_basis(self.offset, self.basis.T)
        return precondition_subspace(request.family, subspace, request.call.rounding["basis"])

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        family, means = request.family, source.means
        space = self._build_space(request)
        centered = space.apply_map(means.recentering.forward)
        # If the set masks an outcome that the source allows, the KL to every member is infinite.
        is_feasible = ~domain.excludes_outcomes(
            family, self.offset, centered.original.offset, means.values
        )
        values = centered.original.apply_transpose(means.values)
        target = convert_target(
            space, dataclasses.replace(means, values=values, is_feasible=is_feasible)
        )
        if means.rounding is None:
            # These means satisfy every linear dependency, and give the target without cancellation.
            values = centered.subspace.apply_transpose(means.values)
            target = dataclasses.replace(target, values=values)
        return match_affine(
            family, space, target, request.call, request.solver_options, start=request.start
        )

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        family = request.family
        initial = request.get_initial_theta(source)
        space = self._build_space(request)
        subspace, null_space = space.subspace, space.null_space
        scales = null_space.is_varying * null_space.deviation
        start = lax.stop_gradient(find_interior_point(family, subspace, initial, scales))

        projection = LocalProjection.from_objective(request, source)
        problem, recentering = projection.build_embedded_problem(subspace.to_theta, start)
        is_feasible = domain.is_in_domain(family, subspace.to_theta(start))
        minimum = projection.minimize_unconstrained(problem, is_feasible)
        result = projection.build_result(
            problem,
            minimum._replace(residual=space.restore_residual(minimum.residual)),
            lambda u: space.to_theta(u, space.to_coordinates(u)),
            space.to_coordinates(minimum.u),
            (~is_feasible, Status.NO_SOLUTION),
        )
        return result, recentering
