"""The m- and e-projections."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from infogeo_jax._jax.types import ArrayInput, PyTree, PyTreeDef
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.parameters import compute_result_params
from infogeo_jax.core.params import Params
from infogeo_jax.core.pointwise import Formula, apply_formula
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.core.validation import check_family
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sets.whole_family import WholeFamily
from infogeo_jax.projection.sources import Member, Source
from infogeo_jax.solvers.moment_matching import MatchResult
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.solution import Solution


def m_project(
    family: Family,
    source: Source | ArrayInput,
    onto: Set | None = None,
    *,
    start: ArrayInput | None = None,
    solver: optax.GradientTransformation | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Finds the member q of ``onto`` that minimizes KL(source‖q).

    This direction is mass-covering. The leading axes of all arrays broadcast. The result is
    differentiable in those arrays, and in the arrays that the functions of ``source`` and ``onto``
    close over.

    Args:
        family: The exponential family to project into, of dimension d.
        source: The distribution to project: a member (θ of shape ``(..., d)`` or ``Params``),
            ``Moments``, ``Samples``, ``Density`` or ``Tilted``.
        onto: The set to project onto. With None (the whole family), a ``NaturalAffine`` or a
            ``KLBall``, the minimum is unique. With ``MeanConstraints``, ``MeanBounds`` or
            ``Curved``, the result is a local minimum.
        start: An initial guess for θ, shape ``(..., d)``, such as the ``last_iterate`` of an
            earlier solution. It must be None for a ``Curved`` set, which has its own.
        solver: An optax optimizer to use in place of the safeguarded Newton method.
        tolerance: The length of the Newton step, in the Fisher metric, at which to stop. That
            step is still taken, so the error is about ``tolerance`` squared. The default
            depends on the precision.
        max_steps: The step limit. The default is 1,000, or 10,000 if ``solver`` is given.

    Returns:
        A ``Solution`` with ``theta`` of shape ``(..., d)``. The source defines its ``value``,
        which is the KL for a member, and the set defines its ``coordinates``. All three are NaN
        where ``status`` is ``INVALID_INPUT``, ``NO_SOLUTION`` (the set is empty or the minimum is
        not attained) or ``NOT_CONVERGED`` (the solver or an integral did not converge).

    Raises:
        TypeError: If ``source`` is an ``ExpectedLogDensity``, a set or a function, or if
            ``family``, ``onto`` or ``solver`` has the wrong type.
        ValueError: If the shapes are inconsistent, ``tolerance`` or ``max_steps`` is invalid, or
            ``start`` is given with a ``Curved`` set.

    Examples:
        >>> uniform_0_to_10 = ig.Moments([5.0, 100 / 3])
        >>> normal = ig.families.normal()
        >>> print(f"{normal.to_params(ig.m_project(normal, uniform_0_to_10).theta)['scale']:.2f}")
        2.89
    """
    solver_options = SolverOptions.from_arguments(solver, tolerance, max_steps)
    return _apply_projection(_m_project, family, source, onto, start, solver_options)


def e_project(
    family: Family,
    source: Source | ArrayInput,
    onto: Set | None = None,
    *,
    start: ArrayInput | None = None,
    solver: optax.GradientTransformation | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Finds the member q of ``onto`` that minimizes KL(q‖source).

    This direction is mode-seeking. It batches and differentiates as ``m_project`` does.

    Args:
        family: The exponential family to project into, of dimension d.
        source: The distribution to project: a member (θ of shape ``(..., d)`` or ``Params``),
            ``Density``, ``Tilted`` or ``ExpectedLogDensity``.
        onto: The set to project onto, or None for the whole family. The projection of a member
            onto the whole family, ``MeanConstraints``, ``MeanBounds`` or a ``KLBall`` is unique.
            For any other source or set, the result is a local minimum.
        start: An initial guess for θ, shape ``(..., d)``. By default a local search starts from a
            member itself, from the m-projection of a ``Density`` or ``Tilted``, or from the
            family's reference for an ``ExpectedLogDensity``. It must be None for a ``Curved``
            set, which has its own.
        solver: An optax optimizer to use in place of the safeguarded Newton method.
        tolerance: The length of the Newton step at which to stop, as for ``m_project``.
        max_steps: The step limit. The default is 1,000, or 10,000 if ``solver`` is given.

    Returns:
        A ``Solution`` with ``theta`` of shape ``(..., d)``. The source defines its ``value``,
        which is the KL for a member, and the set defines its ``coordinates``. All three are NaN
        where ``status`` is ``INVALID_INPUT``, ``NO_SOLUTION`` (the set is empty, the KL is
        infinite or the minimum is not attained) or ``NOT_CONVERGED``.

    Raises:
        TypeError: If ``source`` is ``Moments``, ``Samples``, a set or a function, or if
            ``family``, ``onto`` or ``solver`` has the wrong type.
        ValueError: If the shapes are inconsistent, ``tolerance`` or ``max_steps`` is invalid, or
            ``start`` is given with a ``Curved`` set.

    Examples:
        >>> die = ig.families.categorical(6)
        >>> loaded = ig.e_project(die, [0.0] * 6, ig.MeanConstraints([[1, 2, 3, 4, 5, 6]], [4.5]))
        >>> print(f"{ig.to_mean(die, loaded.theta)[5]:.4f}")
        0.3475
    """
    solver_options = SolverOptions.from_arguments(solver, tolerance, max_steps)
    return _apply_projection(_e_project, family, source, onto, start, solver_options)


def _apply_projection(
    project: Formula,
    family: Family,
    source: Source | ArrayInput,
    onto: Set | None,
    start: ArrayInput | None,
    solver_options: SolverOptions,
) -> Solution:
    """Maps ``project``, which is ``_m_project`` or ``_e_project``, over the batch."""
    return apply_formula(
        _project_element,
        family,
        *build_projection_operands(family, source, onto, start),
        project=project,
        solver_options=solver_options,
        params_structure=jax.tree.structure(source) if isinstance(source, Params) else None,
    )


def _project_element(
    family: Family,
    *operands: PyTree,
    call: CallContext,
    project: Formula,
    solver_options: SolverOptions,
    params_structure: PyTreeDef | None,
) -> Solution:
    """Projects one batch element, and adds ``Solution.params`` if the source is a ``Params``."""
    solution = project(family, *operands, call=call, solver_options=solver_options)
    if params_structure is None:
        return solution
    params = compute_result_params(
        family, solution.theta, solution.converged, params_structure, call
    )
    return dataclasses.replace(solution, params=params)


def build_projection_operands(
    family: Family, source: Source | ArrayInput, onto: Set | None, start: ArrayInput | None
) -> tuple[Source, Set, Operand | None]:
    """Checks ``source``, ``onto`` and ``start``, and wraps their arrays as operands."""
    check_family(family)
    onto = WholeFamily() if onto is None else onto
    if not isinstance(onto, Set):
        raise TypeError(
            "`onto` must be None, or a NaturalAffine, MeanConstraints, MeanBounds, KLBall or "
            f"Curved, but is a {type(onto).__name__}."
        )
    if isinstance(source, Set) or callable(source):
        raise TypeError(
            "`source` must be a theta or a source such as `ig.Density(log_density, support)`, "
            f"but is a {type(source).__name__}. Pass a set as `onto`, after `source`."
        )
    if start is not None and onto.has_own_start:
        raise ValueError(
            "`start` must be None for a `Curved` set, which has its own initial guess in its own "
            "coordinates. Pass it as `Curved(embed, start)`."
        )
    if not isinstance(source, Source):
        source = Member(source)
    if start is not None:
        start = Operand(start, "start", (family.dim,), ValidationMode.POINT)
    return source.build_operands(family), onto.build_operands(family), start


class MProjectionResult(NamedTuple):
    """The m-projection of one batch element.

    Attributes:
        solution: The public result, which is NaN on failure.
        match: The solver's result, before failures are replaced by NaN.
        value: ``solution.value``, before failures are replaced by NaN.
    """

    solution: Solution
    match: MatchResult
    value: Array


def solve_m_projection(
    family: Family,
    source: Source,
    onto: Set,
    start: Array | None,
    call: CallContext,
    solver_options: SolverOptions,
) -> MProjectionResult:
    """Solves the m-projection of one batch element, for both ``m_project`` and ``fit``."""
    source_moments = source.compute_moments(family, call, onto.get_recentering(family))
    solve_call = _invalidate_unless_success(call, source_moments.status)
    request = ProjectionRequest(family, start, solve_call, solver_options)
    match = onto.solve_m_projection(request, source_moments)
    match = _override_status(match, call, source_moments.status)
    value = source_moments.compute_value(match)
    solution = _build_solution(family, match, value, call, source_moments.log_normalizer)
    return MProjectionResult(solution, match, value)


def _m_project(
    family: Family,
    source: Source,
    onto: Set,
    start: Array | None,
    *,
    call: CallContext,
    solver_options: SolverOptions,
) -> Solution:
    """Computes ``m_project`` for one batch element."""
    if onto.is_whole_family and source.member is not None:
        return _build_identity_solution(family, source.member, call)
    return solve_m_projection(family, source, onto, start, call, solver_options).solution


def _e_project(
    family: Family,
    source: Source,
    onto: Set,
    start: Array | None,
    *,
    call: CallContext,
    solver_options: SolverOptions,
) -> Solution:
    """Computes ``e_project`` for one batch element."""
    if onto.is_whole_family and source.member is not None:
        return _build_identity_solution(family, source.member, call)
    has_start = start is not None or onto.has_own_start
    source_objective = source.build_objective(family, call, has_start)
    solve_call = _invalidate_unless_success(call, source_objective.status)
    request = ProjectionRequest(family, start, solve_call, solver_options)
    match, recentering = onto.solve_e_projection(request, source_objective)
    value, value_status = source_objective.evaluate_result(recentering, match)
    # If the set is empty or the input invalid, that status takes precedence over `value_status`.
    has_iterate = match.converged | (match.status == Status.NOT_CONVERGED)
    value_status = jnp.where(has_iterate, value_status, Status.SUCCESS.value)
    match = _override_status(match, call, source_objective.status, value_status)
    return _build_solution(family, match, value, call, source_objective.log_normalizer)


def _invalidate_unless_success(call: CallContext, status: Array | Status) -> CallContext:
    """Returns ``call``, marked invalid unless ``status`` is ``SUCCESS``, so the solver skips it."""
    return dataclasses.replace(call, is_valid=call.is_valid & (status == Status.SUCCESS))


def _override_status(
    match: MatchResult, call: CallContext, *statuses: Array | Status
) -> MatchResult:
    """Returns ``match`` with the first failure among ``call`` and ``statuses``, if there is one."""
    invalid_input = ~call.is_valid, Status.INVALID_INPUT
    failures = [(status != Status.SUCCESS, status) for status in statuses]
    status = select_status([invalid_input, *failures], match.status)
    return dataclasses.replace(match, status=status)


def _build_solution(
    family: Family,
    match: MatchResult,
    value: Array,
    call: CallContext,
    log_normalizer: Array | None = None,
) -> Solution:
    """Builds the public result: infinity surrogates become ±inf, and failures become NaN."""

    def mask_failure(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: call.mask_result(x, match.converged), tree)

    return Solution(
        theta=mask_failure(domain.restore_infinities(family, match.theta)),
        coordinates=mask_failure(match.coordinates),
        value=mask_failure(value),
        status=match.status,
        converged=match.converged,
        num_steps=match.num_steps,
        last_iterate=lax.stop_gradient(domain.restore_infinities(family, match.last_iterate)),
        residual=lax.stop_gradient(match.residual),
        log_normalizer=mask_failure(log_normalizer),
    )


def _build_identity_solution(family: Family, source: Array, call: CallContext) -> Solution:
    """Returns the member ``source`` as its own projection onto the whole family, with no solve."""
    status = select_status([(call.is_valid, Status.SUCCESS)], Status.INVALID_INPUT)
    zeros = jnp.zeros_like(source)
    match = MatchResult(
        theta=source,
        coordinates=domain.restore_infinities(family, source),
        centered_theta=source,
        status=status,
        num_steps=jnp.int32(0),
        last_iterate=source,
        residual=zeros,
    )
    return _build_solution(family, match, value=zeros[0], call=call)
