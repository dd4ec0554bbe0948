"""The image of any smooth map into the natural parameters."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient
from infogeo_jax._jax.trees import flatten_with_list_leaves
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, build_function_operands
from infogeo_jax.core.params import Params
from infogeo_jax.core.points import as_point, call_from_params
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.numerics.krylov import materialize_operator
from infogeo_jax.numerics.linalg import solve_symmetric
from infogeo_jax.projection.local import LocalProjection
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.hessian import DenseHessian
from infogeo_jax.solvers.moment_matching import MatchResult


class Curved(Set):
    """The members θ = embed(u) of a curved exponential family, as a set to project onto.

    A projection onto it is a local minimum, and ``Solution.coordinates`` is its u. The status is
    ``INVALID_INPUT`` if ``embed(start)`` is outside the domain.

    Args:
        embed: A smooth function from u to one θ of shape ``(d,)``.
        start: The initial guess for u: any pytree with at least one number. It has no batch axes,
            so use ``jax.vmap`` for a batch of initial guesses.

    Examples:
        >>> unit_variance = ig.Curved(lambda mean: jnp.array([mean, -0.5]), 0.0)
        >>> solution = ig.m_project(ig.families.normal(), ig.Samples([1.0, 5.0]), unit_variance)
        >>> print(solution.coordinates)
        3.0
    """

    has_own_start: ClassVar[bool] = True
    embed: Callable[[PyTree], ArrayInput]
    start: PyTree

    def build_operands(self, family: Family) -> "Curved":
        leaves, structure = flatten_with_list_leaves(self.start)
        if not sum(math.prod(as_array(x, "start").shape) for x in leaves):
            raise ValueError(f"`start` needs at least one number, but is {self.start!r}.")
        start = [Operand(x, "start", as_array(x, "start").shape) for x in leaves]
        return Curved(build_function_operands(self.embed, "embed"), structure.unflatten(start))

    def _flatten_coordinates(
        self, family: Family
    ) -> tuple[ArrayFn, Array, Callable[[Array], PyTree]]:
        """Returns ``embed`` and ``start`` for a flat u, and the function that unflattens u."""
        start, unflatten = ravel_pytree(self.start)

        def embed_flat(u: Array) -> Array:
            point = self.embed(unflatten(u))
            if isinstance(point, Params):
                arrays = as_point(family, point, "embed")
                point = call_from_params(
                    family, jax.tree.map(lambda x: jnp.asarray(x, u.dtype), arrays)
                )
            theta = jnp.asarray(point, u.dtype)
            if theta.shape != (family.dim,):
                raise ValueError(
                    f"`embed` must return one theta, of shape {(family.dim,)}, but returned shape "
                    f"{theta.shape}. For a batch of sets or starts, use `jax.vmap`."
                )
            return domain.replace_infinities(family, theta)

        return embed_flat, start, unflatten

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        result, _ = self._search_locally(LocalProjection.from_moments(request, source))
        # If the set masks an outcome that the source allows, the KL to every member is infinite.
        is_infinite = domain.excludes_outcomes(
            request.family, result.theta, result.centered_theta, source.means.values
        )
        status = select_status([(is_infinite, Status.NO_SOLUTION)], result.status)
        return dataclasses.replace(result, status=status)

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        return self._search_locally(LocalProjection.from_objective(request, source))

    def _search_locally(self, projection: LocalProjection) -> tuple[MatchResult, Recentering]:
        """Finds a local minimum over u, from ``start``."""
        family = projection.request.family
        embed, start, unflatten = self._flatten_coordinates(family)
        problem, recentering = projection.build_embedded_problem(embed, start)
        is_feasible = domain.is_in_domain(family, embed(start))
        minimum = projection.minimize_unconstrained(problem, is_feasible)
        failure = ~is_feasible, Status.INVALID_INPUT
        result = projection.build_result(problem, minimum, embed, unflatten(minimum.u), failure)

        def compute_inverse_fisher() -> Array:
            fisher = call_with_masked_gradient(
                lambda u: materialize_operator(problem.build_metric_operator(u), u),
                result.converged,
                minimum.u,
            )
            constant_fisher = DenseHessian(lax.stop_gradient(fisher))

            def solve_column(rhs: Array) -> Array:
                return constant_fisher.solve_least_squares(rhs, constant_fisher.diagonal)

            identity = jnp.eye(start.size, dtype=start.dtype)
            return solve_symmetric(fisher, identity, jax.vmap(solve_column, in_axes=1, out_axes=1))

        unflattened_result = dataclasses.replace(
            result,
            residual=unflatten(result.residual),
            compute_inverse_fisher=compute_inverse_fisher,
        )
        return unflattened_result, recentering
