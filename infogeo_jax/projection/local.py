"""The local search that all sets share, for a projection that is not convex."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient
from infogeo_jax._jax.types import ArrayFn, BoolLike, PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, StatusCase, has_converged, select_status
from infogeo_jax.numerics.derivatives import compute_value_and_gradient
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.augmented_lagrangian import Constraints, minimize_constrained
from infogeo_jax.solvers.local_search import (
    EmbeddedProblem,
    LocalMinimum,
    ValueAndGradFn,
    minimize_unconstrained,
)
from infogeo_jax.solvers.moment_matching import MatchResult
from infogeo_jax.solvers.null_space import find_null_space


class NaturalChart(NamedTuple):
    """Centered natural parameters u for the whole family, with the masked entries held fixed.

    Attributes:
        problem: The objective as a function of u.
        recentering: The recentering in which u is given.
        to_theta: Maps u to the uncentered θ.
        centered_initial: The initial θ after recentering, masks included.
    """

    problem: EmbeddedProblem
    recentering: Recentering
    to_theta: ArrayFn
    centered_initial: Array


@dataclasses.dataclass(frozen=True)
class LocalProjection:
    """The objective of a projection, to be minimized over a set from an initial guess.

    Attributes:
        request: The family and the solver's settings.
        get_recentering: Maps the initial θ to the recentering in which the search runs.
        build_value_and_grad: Maps that recentering to the objective's value and gradient.
        is_e_projection: Whether the objective is KL(q‖source), and so nearer to quadratic in η
            than in θ.
    """

    request: ProjectionRequest
    get_recentering: Callable[[Array], Recentering]
    build_value_and_grad: Callable[[Recentering], ValueAndGradFn]
    is_e_projection: bool

    @classmethod
    def from_moments(cls, request: ProjectionRequest, source: SourceMoments) -> Self:
        """Builds the objective of an m-projection, which is the cross-entropy."""
        means = source.means

        def compute_value_and_grad(theta: Array) -> tuple[Array, Array]:
            psi, eta = compute_value_and_gradient(request.family.log_partition, theta)
            return psi - dot(theta, means.values), eta - means.values

        return cls(
            request,
            get_recentering=lambda theta: means.recentering,
            build_value_and_grad=lambda recentering: compute_value_and_grad,
            is_e_projection=False,
        )

    @classmethod
    def from_objective(cls, request: ProjectionRequest, source: SourceObjective) -> Self:
        """Builds the objective of an e-projection."""

        def get_recentering(theta: Array) -> Recentering:
            if source.is_recenterable:
                return request.family.get_recentering_at(theta)
            return IDENTITY_RECENTERING

        return cls(request, get_recentering, source.build_value_and_grad, is_e_projection=True)

    def build_embedded_problem(
        self, embed: ArrayFn, start: Array
    ) -> tuple[EmbeddedProblem, Recentering]:
        """Builds the problem over the members θ = ``embed(u)``, from the coordinates ``start``."""
        recentering = self.get_recentering(embed(start))
        problem = EmbeddedProblem(
            self.request.family,
            self.build_value_and_grad(recentering),
            lambda u: recentering.forward(embed(u)),
            start,
            is_quadratic_in_means=self.is_e_projection,
        )
        return problem, recentering

    def build_natural_chart(self, anchor: Array, initial: Array) -> NaturalChart:
        """Builds the problem over the whole family, from the θ ``initial``.

        The result has the masks of ``anchor``, and equals it along the null space of ∇²ψ.
        """
        family = self.request.family
        initial = lax.stop_gradient(initial)
        recentering = self.get_recentering(initial)
        is_masked = domain.is_masked(family, anchor)
        centered_initial = recentering.forward(initial)
        null_space = find_null_space(family, AffineSubspace.from_offset(anchor), 0.0)

        def to_theta(u: Array) -> Array:
            displacement = jnp.where(is_masked, 0, recentering.backward(u) - anchor)
            theta = recentering.backward(u) - null_space.project_vector(displacement)
            return jnp.where(is_masked, anchor, theta)

        problem = EmbeddedProblem(
            family,
            self.build_value_and_grad(recentering),
            lambda u: jnp.where(is_masked, centered_initial, u),
            jnp.where(is_masked, 0, centered_initial),
            is_quadratic_in_means=True,
        )
        return NaturalChart(problem, recentering, to_theta, centered_initial)

    def minimize_unconstrained(
        self, problem: EmbeddedProblem, is_feasible: BoolLike = True
    ) -> LocalMinimum:
        """Runs the solver, unless the call is invalid or the initial guess is not feasible."""
        call = self.request.call
        is_active = call.is_valid & is_feasible
        return minimize_unconstrained(problem, is_active, call, self.request.solver_options)

    def minimize_constrained(
        self,
        problem: EmbeddedProblem,
        constraints: Constraints,
        is_feasible: Array,
        variances: Array | None = None,
    ) -> LocalMinimum:
        """Runs the augmented Lagrangian method, unless the call is invalid or not feasible.

        ``variances`` optionally gives the squared Fisher norm of each constraint's gradient.
        """
        call, solver_options = self.request.call, self.request.solver_options
        is_active = call.is_valid & is_feasible
        return minimize_constrained(
            problem, constraints, is_active, call, solver_options, variances
        )

    def build_result(
        self,
        problem: EmbeddedProblem,
        minimum: LocalMinimum,
        to_theta: ArrayFn,
        coordinates: PyTree,
        *failures: StatusCase,
    ) -> MatchResult:
        """Converts a local minimum to the result of a projection.

        Args:
            problem: The problem that was solved.
            minimum: The solver's result, in the coordinates u of ``problem``.
            to_theta: Maps u to the uncentered θ.
            coordinates: The value of ``Solution.coordinates``.
            *failures: The first of these that applies overrides the status of ``minimum``.
        """
        family, call = self.request.family, self.request.call
        status = select_status([(~call.is_valid, Status.INVALID_INPUT), *failures], minimum.status)
        converged = has_converged(status)

        def map_minimum(function: ArrayFn) -> Array:
            theta = call_with_masked_gradient(function, converged, minimum.u)
            return jnp.where(converged, theta, family.reference)

        theta = map_minimum(to_theta)
        return MatchResult(
            theta=theta,
            coordinates=coordinates,
            centered_theta=map_minimum(problem.embed),
            status=status,
            num_steps=minimum.num_steps,
            last_iterate=jnp.where(converged, theta, to_theta(minimum.last_iterate)),
            residual=minimum.residual,
        )
