"""Linear equalities and inequalities in the mean parameters."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import BoolLike, PyTree
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import ValidationMode
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.projection.linear_rows import (
    LinearMap,
    LinearRows,
    build_bound_operands,
    build_linear_operands,
    flatten_rows,
)
from infogeo_jax.projection.local import LocalProjection, NaturalChart
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import SourceMoments, SourceObjective
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.affine_matching import convert_target, match_affine
from infogeo_jax.solvers.augmented_lagrangian import Constraints
from infogeo_jax.solvers.moment_matching import MatchResult, MomentTarget
from infogeo_jax.solvers.options import DEFAULT_SOLVER_OPTIONS
from infogeo_jax.solvers.preconditioning import PreconditionedSubspace, precondition_subspace


class _LinearMeanSet(Set):
    """The members with lower ≤ linear(η) ≤ upper, where the two bounds may be equal."""

    def _build_rows(self, like: Array) -> LinearRows:
        """Returns the flattened constraints, for an η of the shape and dtype of ``like``."""
        raise NotImplementedError

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        projection = LocalProjection.from_moments(request, source)
        result, _ = self._search_locally(projection, request.find_initial_theta(source))
        return result

    def solve_e_projection(
        self, request: ProjectionRequest, source: SourceObjective
    ) -> tuple[MatchResult, Recentering]:
        if source.member is not None:
            return self._solve_dual(request, source.member), IDENTITY_RECENTERING
        projection = LocalProjection.from_objective(request, source)
        return self._search_locally(projection, request.get_initial_theta(source))

    def _precondition_rows(
        self, request: ProjectionRequest, source: Array
    ) -> tuple[LinearRows, PreconditionedSubspace, MomentTarget]:
        """Returns the constraints, the tilts of ``source`` by them, and their converted bounds."""
        call, rows = request.call, self._build_rows(source)
        rounding = max(
            call.rounding.get(name, 0.0) for name in ("linear", "target", "lower", "upper")
        )
        is_feasible: BoolLike = True
        is_equality = None
        if rows.upper is not None:
            is_finite = (rows.lower < np.inf) & (rows.upper > -np.inf)
            is_feasible = (is_finite & (rows.lower <= rows.upper)).all()
            is_equality = rows.lower == rows.upper
        tilts = rows.build_tilted_subspace(source)
        basis_rounding = call.rounding.get("linear", 0.0)
        space = precondition_subspace(request.family, tilts, basis_rounding, is_equality)
        target = MomentTarget(
            rows.lower, rounding=rounding, is_feasible=is_feasible, upper=rows.upper
        )
        return rows, space, convert_target(space, target)

    def _solve_dual(self, request: ProjectionRequest, source: Array) -> MatchResult:
        """Solves the e-projection of the member ``source``, which is convex in the multipliers."""
        rows, space, target = self._precondition_rows(request, source)
        result = match_affine(
            request.family,
            space,
            target,
            request.call,
            request.solver_options,
            start=request.start,
            is_offset_in_domain=True,
        )
        return dataclasses.replace(
            result,
            coordinates=rows.unflatten(result.coordinates),
            residual=rows.unflatten(result.residual),
            compute_inverse_fisher=None,
        )

    def _search_locally(
        self, projection: LocalProjection, anchor: Array
    ) -> tuple[MatchResult, Recentering]:
        """Finds a local minimum, from the e-projection of ``anchor`` onto the set."""
        family, call = projection.request.family, projection.request.call
        rows, space, target = self._precondition_rows(projection.request, lax.stop_gradient(anchor))
        feasible = match_affine(
            family,
            space,
            target,
            call,
            DEFAULT_SOLVER_OPTIONS,
            start=None,
            is_offset_in_domain=True,
        )
        chart = projection.build_natural_chart(anchor, feasible.theta)
        constraints = _build_constraints(family, space.subspace, target, chart)
        minimum = projection.minimize_constrained(chart.problem, constraints, feasible.converged)
        residual = rows.unflatten(space.restore_residual(minimum.residual))
        multipliers = rows.unflatten(space.apply_transform(minimum.multipliers))
        failure = ~feasible.converged, feasible.status
        result = projection.build_result(
            chart.problem, minimum._replace(residual=residual), chart.to_theta, multipliers, failure
        )
        return result, chart.recentering


def _build_constraints(
    family: Family, tilts: AffineSubspace, bounds: MomentTarget, chart: NaturalChart
) -> Constraints:
    """Expresses ``bounds`` in the centered θ, so that the chart's initial θ satisfies them."""

    def evaluate_rows(centered_theta: Array) -> Array:
        theta = chart.recentering.backward(centered_theta)
        return tilts.apply_transpose(compute_gradient(family.log_partition, theta))

    # The bounds of linearly dependent rows may be consistent only up to rounding, whereas their
    # values at a feasible θ are exactly consistent.
    lower = bounds.values
    upper = lower if bounds.upper is None else bounds.upper
    attained = evaluate_rows(chart.centered_initial)
    is_equality = lower == upper
    lower = replace_value(lower, jnp.where(is_equality, attained, jnp.minimum(lower, attained)))
    upper = replace_value(upper, jnp.where(is_equality, attained, jnp.maximum(upper, attained)))
    return Constraints(evaluate_rows, lower, upper)


class MeanConstraints(_LinearMeanSet):
    """The members with linear(η) = target, as a set to project onto.

    ``Solution.coordinates`` holds the multipliers λ, shaped like ``target``. The e-projection of a
    member is unique, and has the minimum-norm λ with θ = source + linearᵀλ, less any large
    constant in logits. Any other projection is a local minimum. The status is ``NO_SOLUTION`` if no
    member satisfies the constraints.

    Args:
        linear: A matrix of shape ``(..., m, d)``, or a linear function from one η of shape ``(d,)``
            to a pytree. A nonlinear function makes the projection raise a ``ValueError``. Rows may
            be linearly dependent if they are consistent to the precision in which they are given.
        target: Shape ``(..., m)`` for a matrix. For a function, a pytree shaped like its result,
            with optional leading batch axes.

    Examples:
        >>> mean_three = ig.MeanConstraints([[1.0, 0.0]], [3.0])
        >>> print(ig.e_project(ig.families.normal(), [0.0, -0.5], mean_three).theta)
        [ 3.  -0.5]
    """

    linear: LinearMap
    target: PyTree

    def build_operands(self, family: Family) -> "MeanConstraints":
        linear, output_shapes = build_linear_operands(self.linear, family)
        target = build_bound_operands(self.target, "target", output_shapes, ValidationMode.FINITE)
        return MeanConstraints(linear, target)

    def _build_rows(self, like: Array) -> LinearRows:
        return flatten_rows(self.linear, like, self.target)


class MeanBounds(_LinearMeanSet):
    """The members with lower ≤ linear(η) ≤ upper, as a set to project onto.

    ``Solution.coordinates`` holds the multipliers: positive where the lower bound is active,
    negative where the upper bound is, and otherwise 0. The e-projection of a member is unique, and
    any other projection is a local minimum. The status is ``NO_SOLUTION`` if no member satisfies
    the bounds.

    Args:
        linear: A matrix of shape ``(..., m, d)`` or a linear function, as for ``MeanConstraints``.
        lower: Lower bounds, shaped like the ``target`` of ``MeanConstraints``, or one number for
            all rows. They may be infinite, and None means −inf.
        upper: Upper bounds, in the same form. None means inf.

    Examples:
        >>> at_least_three = ig.MeanBounds([[1.0, 0.0]], lower=3.0)
        >>> sources = [[0.0, -0.5], [4.0, -0.5]]
        >>> print(ig.e_project(ig.families.normal(), sources, at_least_three).theta)
        [[ 3.  -0.5]
         [ 4.  -0.5]]
    """

    linear: LinearMap
    lower: PyTree | None = None
    upper: PyTree | None = None

    def build_operands(self, family: Family) -> "MeanBounds":
        linear, output_shapes = build_linear_operands(self.linear, family)
        lower = -math.inf if self.lower is None else self.lower
        upper = math.inf if self.upper is None else self.upper
        return MeanBounds(
            linear,
            build_bound_operands(lower, "lower", output_shapes, ValidationMode.NOT_NAN),
            build_bound_operands(upper, "upper", output_shapes, ValidationMode.NOT_NAN),
        )

    def _build_rows(self, like: Array) -> LinearRows:
        return flatten_rows(self.linear, like, self.lower, self.upper)

    def solve_m_projection(self, request: ProjectionRequest, source: SourceMoments) -> MatchResult:
        result = super().solve_m_projection(request, source)
        if source.member is None:
            return result
        # A member strictly inside the bounds is returned unchanged.
        rows = self._build_rows(source.member)
        values = rows.apply_map(compute_gradient(request.family.log_partition, source.member))
        is_inside = ((rows.lower < values) & (values < jnp.asarray(rows.upper))).all()
        is_inside &= request.call.is_valid
        return dataclasses.replace(
            result,
            theta=jnp.where(is_inside, source.member, result.theta),
            status=select_status([(is_inside, Status.SUCCESS)], result.status),
        )
