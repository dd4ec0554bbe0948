"""The arguments of a projection other than the source and the set."""

import dataclasses

from jax import Array

from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.moment_matching import match_family
from infogeo_jax.solvers.options import SolverOptions


@dataclasses.dataclass(frozen=True)
class ProjectionRequest:
    """The settings of one batch element's projection.

    Attributes:
        family: The family to project into.
        start: The caller's initial guess for θ, or None.
        call: The call context, which is marked invalid if the source failed.
        solver_options: The caller's solver, tolerance and step limit.
    """

    family: Family
    start: Array | None
    call: CallContext
    solver_options: SolverOptions

    def get_initial_theta(self, source: SourceObjective) -> Array:
        """Returns the initial guess of a local e-projection, with the masks of ``source``."""
        if self.start is None:
            return source.initial_theta
        start = domain.replace_masks(self.family, self.start)
        return domain.copy_masks(self.family, source.initial_theta, start)

    def find_initial_theta(self, source: SourceMoments) -> Array:
        """Returns the initial guess of a local m-projection, without masks.

        By default that is the m-projection of ``source`` onto the whole family.
        """
        start = source.member if self.start is None else self.start
        if start is None:
            start = match_family(self.family, source.means, self.call).theta
        return domain.replace_masks(self.family, start)
