"""The interface of a set to project onto."""

from typing import ClassVar

from infogeo_jax.core.family import Family
from infogeo_jax.core.pytree_dataclass import PyTreeDataclass
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.moment_matching import MatchResult


class Set(PyTreeDataclass):
    """A subset of a family. Apart from ``build_operands``, its methods see one batch element."""

    is_whole_family: ClassVar[bool] = False
    # Whether the set holds an initial guess in its own coordinates.
    has_own_start: ClassVar[bool] = False

    def build_operands(self, family: Family) -> "Set":
        """Returns a copy with an ``Operand`` in place of each array.

        :meta private:
        """
        raise NotImplementedError

    def get_recentering(self, family: Family) -> Recentering | None:
        """Returns the recentering for a source's means, or None to let the source choose one.

        :meta private:
        """
        return None

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        """Minimizes KL(source‖q) over the members q of the set.

        :meta private:
        """
        raise NotImplementedError

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        """Minimizes KL(q‖source), and also returns the recentering of ``centered_theta``.

        :meta private:
        """
        raise NotImplementedError
