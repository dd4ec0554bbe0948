"""A trust region in KL divergence."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.projection.ball_geodesics import e_project_onto_ball, m_project_onto_ball
from infogeo_jax.projection.local import LocalProjection
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import SourceMoments, SourceObjective, build_kl_objective
from infogeo_jax.solvers.augmented_lagrangian import Constraints
from infogeo_jax.solvers.moment_matching import MatchResult

# In units of eps: the rounding error of the direct formula, for a KL whose exact value is 0.
_KL_ROUNDING_FACTOR = 16


class KLBall(Set):
    """The members within a KL divergence of ``center``, as a set to project onto.

    The constraint is KL(q‖center) ≤ radius for ``e_project``, and KL(center‖q) ≤ radius for
    ``m_project``. ``Solution.coordinates`` is the multiplier λ ≥ 0, shape ``(...)``. The projection
    of a member is (source + λ·center) / (1 + λ), in θ for ``e_project`` and in η for ``m_project``.

    Args:
        center: Natural parameters of shape ``(..., d)``, or a ``Params``.
        radius: The bound in nats, shape ``(...)``, which may be infinite. A radius of 0 gives
            ``center`` with λ = inf, and a negative one gives the status ``NO_SOLUTION``.

    Examples:
        >>> ball = ig.KLBall([0.0, -0.5], 0.5)
        >>> print(ig.e_project(ig.families.normal(), [4.0, -0.5], ball).theta)
        [ 1.  -0.5]
    """

    center: ArrayInput
    radius: ArrayInput

    def build_operands(self, family: Family) -> "KLBall":
        return KLBall(
            Operand(self.center, "center", (family.dim,), ValidationMode.POINT),
            Operand(self.radius, "radius", (), ValidationMode.NOT_NAN),
        )

    def get_recentering(self, family: Family) -> Recentering:
        return family.get_recentering_at(self.center)

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        return m_project_onto_ball(request, source, self.center, self.radius)

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        if source.member is not None:
            result = e_project_onto_ball(request, source.member, self.center, self.radius)
            return result, IDENTITY_RECENTERING
        projection = LocalProjection.from_objective(request, source)
        return self._search_locally(projection, request.get_initial_theta(source))

    def _find_feasible_point(self, family: Family, anchor: Array) -> tuple[Array, Array, Array]:
        """Returns ``anchor`` with the center's masks, a θ in the ball, and whether there is one."""
        center = domain.copy_masks(family, anchor, self.center)
        anchor = domain.copy_masks(family, center, anchor)
        evaluate_kl = build_kl_objective(family, self.center)
        rounding_error = _KL_ROUNDING_FACTOR * np.finfo(center.dtype).eps
        is_in_ball = evaluate_kl(center)[0] <= self.radius + rounding_error
        initial = jnp.where(evaluate_kl(anchor)[0] < self.radius, anchor, center)
        return anchor, initial, is_in_ball & (self.radius >= 0)

    def _search_locally(
        self, projection: LocalProjection, anchor: Array
    ) -> tuple[MatchResult, Recentering]:
        """Finds a local minimum in the ball, from ``anchor`` if inside, or else from the center."""
        family = projection.request.family
        anchor, initial, is_feasible = self._find_feasible_point(family, anchor)
        chart = projection.build_natural_chart(anchor, initial)
        center = chart.recentering.forward(self.center)
        radius = self.radius[None]
        evaluate_kl = build_kl_objective(family, center)
        constraints = Constraints(
            lambda theta: evaluate_kl(theta)[0][None], jnp.full_like(radius, -np.inf), radius
        )
        # On the sphere, the gradient of the KL has a squared Fisher norm of about twice the radius.
        variances = 2 * jnp.minimum(radius, 1 / np.finfo(radius.dtype).eps)
        is_single_point = self.radius == 0
        minimum = projection.minimize_constrained(
            chart.problem, constraints, is_feasible & ~is_single_point, variances
        )
        center_coordinates = jnp.where(domain.is_masked(family, center), 0, center)
        minimum = minimum._replace(
            u=jnp.where(is_single_point, center_coordinates, minimum.u),
            status=select_status([(is_single_point, Status.SUCCESS)], minimum.status),
            residual=minimum.residual[0],
        )
        # The multiplier of an upper bound is negative. Subtracting it from 0.0 avoids −0.0.
        multiplier = jnp.where(is_single_point, np.inf, 0.0 - minimum.multipliers[0])
        failure = ~is_feasible, Status.NO_SOLUTION
        result = projection.build_result(
            chart.problem, minimum, chart.to_theta, multiplier, failure
        )
        return result, chart.recentering
