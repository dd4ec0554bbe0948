"""Moment matching: the member of an affine subspace whose means equal a target.

Inverting η, m-projecting onto an affine subspace, and e-projecting onto linear constraints or
bounds all reduce to this problem. The loop runs on constants, and the derivatives of its result
come from the implicit function theorem.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import BoolLike, Numeric, PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, has_converged, select_status
from infogeo_jax.numerics.derivatives import (
    apply_hessian,
    compute_gradient,
    compute_hessian,
    compute_second_derivative,
)
from infogeo_jax.numerics.linalg import solve_symmetric
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.bounded import BoundedProblem
from infogeo_jax.solvers.convex import ConvexProblem
from infogeo_jax.solvers.extended_newton import refine_optimum
from infogeo_jax.solvers.hessian import DenseHessian, solve_with_dense_fallback
from infogeo_jax.solvers.implicit import attach_implicit_derivative
from infogeo_jax.solvers.loop import minimize_problem
from infogeo_jax.solvers.null_space import NullSpace, find_null_space, remove_null_component
from infogeo_jax.solvers.options import DEFAULT_SOLVER_OPTIONS, SolverOptions

# Stands for a logit of +∞: exp(−1024) underflows in float64, yet the other terms of ψ are not lost
# to rounding when added to it.
SATURATED_LOGIT = 1024.0


@dataclasses.dataclass(frozen=True)
class MomentTarget:
    """The means that a solve must match.

    Attributes:
        values: The target means, or their lower bounds if ``upper`` is given, shape ``(k,)``.
        recentering: The transformation of the observations under which ``values`` were computed.
        rounding: The relative precision of values that a user supplied. None for values that the
            library computed, which satisfy every linear dependency among the statistics by
            construction.
        is_feasible: False where the caller already knows that no member matches.
        upper: The upper bounds, shape ``(k,)``, or None to match ``values`` exactly.
        canceled_magnitudes: The magnitudes of the terms that canceled when ``values`` were
            converted from other coordinates. Their rounding errors are part of its own.
    """

    values: Array
    recentering: Recentering = IDENTITY_RECENTERING
    rounding: float | None = None
    is_feasible: BoolLike = True
    upper: Array | None = None
    canceled_magnitudes: Array | None = None


class SolverResult(NamedTuple):
    """The constant output of the solve loop, from which a differentiable result is built.

    Attributes:
        u: The coordinates at which the loop ended, shape ``(k,)``.
        status: The ``Status``, as int32.
        num_steps: The number of solver steps.
        is_free: Which coordinates were solved for, shape ``(k,)``. The others are linearly
            dependent, or are the multipliers of bounds that are not binding.
        diagonal: An estimate of a matrix-free Hessian's diagonal, or None for a dense Hessian.
    """

    u: Array
    status: Array
    num_steps: Array
    is_free: Array
    diagonal: Array | None


@dataclasses.dataclass(frozen=True)
class MatchResult:
    """The result of a solve, before failures are replaced by NaN.

    Attributes:
        theta: The optimal member, or the family's reference if the solve failed.
        coordinates: The optimum in the coordinates of the set that was searched.
        centered_theta: ``theta`` after the target's recentering, with finite entries.
        status: The ``Status``, as int32.
        num_steps: The number of solver steps.
        last_iterate: The θ at which the solver stopped.
        residual: The error in the means or constraints at ``last_iterate``.
        compute_inverse_fisher: Computes the pseudo-inverse of the Fisher matrix in
            ``coordinates``. None where that is not defined.
        solver_result: The loop's output, for reuse by ``match_family``. None for other solvers.
    """

    theta: Array
    coordinates: PyTree
    centered_theta: Array
    status: Array
    num_steps: Array
    last_iterate: Array
    residual: PyTree
    compute_inverse_fisher: Callable[[], Array] | None = None
    solver_result: SolverResult | None = None

    @property
    def converged(self) -> Array:
        return has_converged(self.status)


def _can_be_ill_conditioned(family: Family, subspace: AffineSubspace) -> bool:
    """Returns whether the Hessian at a unique optimum can be too ill-conditioned to factorize.

    That needs a distribution that can collapse in several directions. With two coordinates, the
    rounding of the means is as limiting. A stored basis is preconditioned instead.
    """
    return not subspace.is_explicit and family.boundary is None and subspace.size > 2


def run_solver(
    family: Family,
    subspace: AffineSubspace,
    means: MomentTarget,
    start: Array,
    null_space: NullSpace,
    call: CallContext,
    solver_options: SolverOptions,
) -> SolverResult:
    """Runs the solve loop on constants. Linearly dependent coordinates stay at ``start``."""
    lower, upper, start = lax.stop_gradient((means.values, means.upper, start))
    canceled_magnitudes = lax.stop_gradient(means.canceled_magnitudes)
    is_feasible = means.is_feasible & domain.is_in_domain(family, subspace.to_theta(start))
    target = lower if upper is None else jnp.clip(null_space.mean, lower, upper)
    inconsistency: Numeric = 0
    if means.rounding is not None:
        magnitudes = jnp.abs(target) + (0 if canceled_magnitudes is None else canceled_magnitudes)
        is_consistent, inconsistency = null_space.check_consistency(
            target, magnitudes, means.rounding
        )
        is_feasible &= is_consistent
    is_free = null_space.select_independent(target)

    build_problem: Callable[..., ConvexProblem] = ConvexProblem
    if upper is not None:
        reference = domain.copy_masks(family, subspace.offset, family.reference)

        def compute_reference_curvature(v: Array) -> Array:
            direction = subspace.apply_basis(v)
            return compute_second_derivative(family.log_partition, reference, direction)

        build_problem = functools.partial(
            BoundedProblem, upper=upper, reference_curvature=compute_reference_curvature
        )
    problem = build_problem(
        psi=family.log_partition,
        subspace=subspace,
        target=lower,
        start=start,
        is_free=is_free,
        reference_scale=1 / null_space.deviation,
        rounding=means.rounding or 0.0,
        inconsistency=inconsistency,
        canceled_magnitudes=canceled_magnitudes,
        should_refine=subspace.is_dense and _can_be_ill_conditioned(family, subspace),
    )
    is_active = call.is_valid & is_feasible
    u, status, num_steps, model = minimize_problem(problem, is_active, call, solver_options)

    input_failures = [
        (~call.is_valid, Status.INVALID_INPUT),
        (~is_feasible, Status.NO_SOLUTION),
        (~null_space.is_confirmed & (status != Status.SUCCESS), Status.NOT_CONVERGED),
    ]
    status = select_status(input_failures, status)
    if upper is not None:
        is_free &= (u != 0) | (lower == upper)
    diagonal = None
    if not subspace.is_dense:
        diagonal = jnp.where(has_converged(status), model.aux.diagonal, 0)
    return SolverResult(u, status, num_steps, is_free, diagonal)


def build_differentiable_result(
    family: Family,
    subspace: AffineSubspace,
    means: MomentTarget,
    null_space: NullSpace,
    solver_result: SolverResult,
    transform: Array | None = None,
    has_exact_target: bool = False,
) -> MatchResult:
    """Attaches implicit derivatives to ``solver_result``.

    The result's ``theta`` is still centered and its ``last_iterate`` is in the coordinates of
    ``subspace``. The caller converts both. Its inverse Fisher matrix is in the coordinates of
    ``null_space.project_vector``, to which ``transform`` maps those of ``subspace``. With
    ``has_exact_target``, the rounding of the means does not bound the Hessian's condition number.
    """
    converged = has_converged(solver_result.status)
    is_free = solver_result.is_free
    target = means.values
    if means.upper is not None:
        target = jnp.where(is_free, jnp.where(solver_result.u < 0, means.upper, target), 0)

    def to_valid_theta(u: Array) -> Array:
        return jnp.where(converged, subspace.to_theta(u), family.reference)

    def evaluate_potential(u: Array) -> Array:
        return family.log_partition(to_valid_theta(u))

    def compute_mean(theta: Array) -> Array:
        return subspace.apply_transpose(compute_gradient(family.log_partition, theta))

    should_refine = has_exact_target or _can_be_ill_conditioned(family, subspace)
    root = jnp.where(converged, solver_result.u, 0)
    solve = Partial(lambda is_free, hessian, rhs: hessian.solve(rhs, is_free), is_free)
    if not subspace.is_dense and should_refine:
        solve = Partial(solve_with_dense_fallback, is_free, root)
    u = attach_implicit_derivative(
        lambda u: compute_mean(to_valid_theta(u)) - target,
        root=root,
        is_free=is_free,
        diagonal=solver_result.diagonal,
        solve=solve,
        should_refine=subspace.is_dense and should_refine,
    )

    def compute_inverse_fisher() -> Array:
        dense_null_space, is_independent = null_space, is_free
        if not subspace.is_dense:
            dense_null_space = find_null_space(family, subspace, rounding=0.0, force_dense=True)
            is_independent = dense_null_space.select_independent(lax.stop_gradient(target))
        is_included = jnp.outer(is_independent, is_independent)
        fisher = jnp.where(is_included, compute_hessian(evaluate_potential, u), 0)
        projector = remove_null_component(dense_null_space, jnp.eye(u.size, dtype=u.dtype))
        operator = None
        if should_refine:
            operator = convert_closure(functools.partial(apply_hessian, evaluate_potential, u), u)
        inverse = DenseHessian(*lax.stop_gradient((fisher, operator))).factorize()
        if transform is None:
            solution = solve_symmetric(fisher, projector, inverse.__call__)
        else:
            solution = transform @ solve_symmetric(
                fisher, transform.T @ projector, inverse.__call__
            )
        return remove_null_component(dense_null_space, solution)

    mean = compute_mean(subspace.to_theta(solver_result.u))
    nearest_target = target if means.upper is None else jnp.clip(mean, means.values, means.upper)
    return MatchResult(
        theta=to_valid_theta(u),
        coordinates=u,
        centered_theta=to_valid_theta(u),
        status=solver_result.status,
        num_steps=solver_result.num_steps,
        last_iterate=solver_result.u,
        residual=mean - nearest_target,
        compute_inverse_fisher=compute_inverse_fisher,
        solver_result=solver_result,
    )


def project_target_derivative(means: MomentTarget, null_space: NullSpace) -> MomentTarget:
    """Removes the perturbations of a user's target that violate a linear dependency.

    The derivative of the solution is then that of the pseudo-inverse.
    """

    def project_derivative(target: Array) -> Array:
        finite_target = jnp.where(jnp.isfinite(target), target, 0)
        return replace_value(remove_null_component(null_space, finite_target), target)

    if means.rounding is None:
        return means
    values, upper = jax.tree.map(project_derivative, (means.values, means.upper))
    return dataclasses.replace(means, values=values, upper=upper)


def _select_initial_guess(family: Family, offset: Array, eta: Array) -> Array:
    """Returns ``family.guess(eta)``, or the reference if that has a lower objective.

    Entries that a nonzero ``offset`` fixes are 0.
    """
    reference = jnp.where(offset == 0, family.reference, 0)
    if family.guess is None:
        return reference
    guess = jnp.asarray(family.guess(lax.stop_gradient(eta)), eta.dtype)
    if guess.shape != eta.shape:
        raise ValueError(f"`guess` must return shape {eta.shape}, but returned {guess.shape}.")
    guess = jnp.where(offset == 0, guess, 0)

    def evaluate_objective(u: Array) -> Array:
        return family.log_partition(offset + u) - dot(u, eta)

    values = jax.vmap(evaluate_objective)(jnp.stack([guess, reference]))
    is_guess_better = jnp.isfinite(values[0]) & ~(values[1] < values[0])
    return jnp.where(is_guess_better, guess, reference)


def _refine_result(
    family: Family,
    space: AffineSubspace,
    eta: Array,
    compute_correction: Callable[[], Array],
    result: SolverResult,
    call: CallContext,
) -> SolverResult:
    """Returns ``result`` after Newton steps toward the exact means, where rounding them matters."""

    def evaluate_potential(u: Array) -> Array:
        return family.log_partition(space.to_theta(u))

    # In float64, a small spread of the data looks like none, for which there is no solution or
    # only one at infinity.
    is_boundary = result.status == Status.BOUNDARY
    is_active = is_boundary | (result.status == Status.SUCCESS)
    is_active |= result.status == Status.NO_SOLUTION
    is_free = result.is_free & (space.offset == 0)
    u, is_refined = refine_optimum(
        evaluate_potential,
        result.u,
        eta,
        compute_correction,
        is_free,
        is_active,
        is_boundary,
        call.accuracy,
    )
    return result._replace(u=u, status=select_status([(is_refined, Status.SUCCESS)], result.status))


def match_family(
    family: Family,
    means: MomentTarget,
    call: CallContext,
    solver_options: SolverOptions = DEFAULT_SOLVER_OPTIONS,
    *,
    start: Array | None = None,
    anchor: Array | None = None,
    solver_result: SolverResult | None = None,
    compute_correction: Callable[[], Array] | None = None,
) -> MatchResult:
    """Finds the member of ``family`` whose η is ``means.values``.

    Args:
        family: The exponential family, of dimension d.
        means: The target, of shape ``(d,)``.
        call: The context of the public call.
        solver_options: The optimizer, the tolerance and the step limit.
        start: The initial guess for θ. By default, the family's ``guess`` or its reference.
        anchor: The θ whose null-space component the result keeps. By default ``start``, or the
            reference if that is None too.
        solver_result: The output of an earlier solve for the same means, which skips the loop.
        compute_correction: Computes the exact means minus ``means.values``, as a constant, if they
            are known more closely than float64 can hold, as are those of data.
    """
    eta, recentering = means.values, means.recentering
    offset = jnp.zeros_like(eta)
    if family.boundary is not None:
        # A mean at a limit of its statistic fixes that entry of θ at infinity, without a solve.
        lowest, highest = domain.get_statistic_limits(family, eta.dtype)
        offset = jnp.where(eta == lowest, -domain.get_infinity_surrogate(eta.dtype), offset)
        offset = jnp.where(eta == highest, SATURATED_LOGIT, offset)
    is_fixed = offset != 0
    if start is None:
        initial_u = _select_initial_guess(family, offset, eta)
    else:
        start = lax.stop_gradient(domain.replace_masks(family, start))
        initial_u = jnp.where(is_fixed, 0, recentering.forward(start))
    if anchor is None:
        anchor = family.reference if start is None else start

    space = AffineSubspace.from_offset(offset)
    masked_space = AffineSubspace.from_offset(jnp.where(offset > 0, domain.MASK_THRESHOLD, offset))
    null_space = find_null_space(family, masked_space, rounding=0.0)
    # A single coordinate is well conditioned.
    if not space.is_dense or family.dim == 1:
        compute_correction = None
    if solver_result is None:
        solver_result = run_solver(
            family, space, means, initial_u, null_space, call, solver_options
        )
        if compute_correction is not None:
            solver_result = _refine_result(
                family, space, eta, compute_correction, solver_result, call
            )
        solver_result = save_residuals(solver_result)
    means = project_target_derivative(means, null_space)
    has_exact_target = compute_correction is not None
    result = build_differentiable_result(
        family, space, means, null_space, solver_result, has_exact_target=has_exact_target
    )

    def to_original_theta(u: Array) -> Array:
        theta = recentering.backward(u)
        theta -= null_space.project_vector(jnp.where(is_fixed, 0, theta - anchor))
        limit = jnp.where(recentering.backward(offset) < 0, -jnp.inf, jnp.inf)
        return jnp.where(is_fixed, domain.replace_infinities(family, limit), theta)

    def compute_inverse_fisher() -> Array:
        assert result.compute_inverse_fisher is not None
        jacobian = jax.jacfwd(recentering.backward)(result.coordinates)
        return jacobian @ result.compute_inverse_fisher() @ jacobian.T

    theta = jnp.where(result.converged, to_original_theta(result.coordinates), family.reference)
    is_on_boundary = (result.status == Status.SUCCESS) & is_fixed.any()
    return dataclasses.replace(
        result,
        theta=theta,
        coordinates=domain.restore_infinities(family, theta),
        status=select_status([(is_on_boundary, Status.BOUNDARY)], result.status),
        last_iterate=to_original_theta(result.last_iterate),
        compute_inverse_fisher=compute_inverse_fisher,
    )
