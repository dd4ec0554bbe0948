"""The whole family, which ``onto=None`` selects."""

from typing import ClassVar

from jax import Array

from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.projection.local import LocalProjection
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.moment_matching import MatchResult, match_family


class WholeFamily(Set):
    """Every member of the family. ``Solution.coordinates`` is θ."""

    is_whole_family: ClassVar[bool] = True

    def build_operands(self, family: Family) -> "WholeFamily":
        return self

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        return match_family(
            request.family,
            source.means,
            request.call,
            request.solver_options,
            start=request.start,
            compute_correction=source.compute_correction,
        )

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        projection = LocalProjection.from_objective(request, source)
        return minimize_over_family(projection, request.get_initial_theta(source))


def minimize_over_family(
    projection: LocalProjection, initial: Array
) -> tuple[MatchResult, Recentering]:
    """Finds a local minimum from the θ ``initial``, among the members that have its masks."""
    chart = projection.build_natural_chart(initial, initial)
    minimum = projection.minimize_unconstrained(chart.problem)
    coordinates = domain.restore_infinities(projection.request.family, chart.to_theta(minimum.u))
    result = projection.build_result(chart.problem, minimum, chart.to_theta, coordinates)
    return result, chart.recentering
