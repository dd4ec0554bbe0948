"""Local minima under nonlinear constraints, by the augmented Lagrangian method."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.status import Status, has_converged, select_status
from infogeo_jax.numerics.krylov import LinearOperator, estimate_diagonal, materialize_operator
from infogeo_jax.solvers.hessian import build_hessian_operator, should_form_hessian
from infogeo_jax.solvers.local_search import (
    EmbeddedProblem,
    LocalMinimum,
    attach_stationary_derivative,
)
from infogeo_jax.solvers.loop import minimize_problem
from infogeo_jax.solvers.nonconvex import NonconvexProblem, Objective
from infogeo_jax.solvers.options import SolverOptions

# Bounds the outer loop, whose inner solves may take no steps and so never reach `max_steps`.
_MAX_OUTER_ITERATIONS = 40
# The penalty grows in every outer iteration until it reaches `_NOMINAL_PENALTY`. A larger one makes
# the inner problem ill-conditioned, so it then grows only while progress is slow.
_INITIAL_PENALTY = 100.0
_NOMINAL_PENALTY = 1e4
_MAX_PENALTY = 1e9
_PENALTY_GROWTH = 10
# Progress is slow if an outer iteration leaves more than this fraction of the violation.
_SLOW_PROGRESS_RATIO = 0.1


class Constraints(NamedTuple):
    """The elementwise constraints lower ≤ function(θ) ≤ upper, each of shape ``(m,)``."""

    function: ArrayFn
    lower: Array
    upper: Array


class _OuterState(NamedTuple):
    num_iterations: Array
    is_running: Array
    u: Array
    multipliers: Array
    penalty: Array
    violation: Array  # The largest one, in standard deviations of its constraint.
    status: Array
    num_steps: Array  # The total over all inner solves.
    diagonal: Array  # The curvature of each coordinate at the end of the first inner solve.


@dataclasses.dataclass(frozen=True)
class _AugmentedLagrangian:
    """The objective of one inner solve, at fixed ``multipliers`` and penalty ``weights``.

    Unlike in ``Constraints``, ``constraint_fn`` takes the coordinates u. A constraint of weight 0
    is ignored.
    """

    objective: Objective
    constraint_fn: ArrayFn
    lower: Array
    upper: Array
    multipliers: Array
    weights: Array

    def update_multipliers(self, values: Array) -> Array:
        """Returns the next multipliers, given the constraints' ``values``."""

        def update_for_bound(bound: Array) -> Array:
            updated = self.multipliers + self.weights * (bound - values)
            return jnp.where(self.weights > 0, updated, 0)

        at_lower = update_for_bound(self.lower)
        at_upper = update_for_bound(self.upper)
        is_at_lower = (at_lower > 0) | (self.lower == self.upper)
        return jnp.where(is_at_lower, at_lower, jnp.where(at_upper < 0, at_upper, 0))

    def compute_value_and_grad(self, u: Array) -> tuple[Array, Array]:
        value, grad = self.objective.value_and_grad(u)
        values, pullback = jax.vjp(self.constraint_fn, u)
        multipliers = self.update_multipliers(values)
        penalty_term = jnp.where(self.weights > 0, multipliers**2 / self.weights, 0).sum() / 2
        return value + penalty_term, grad - pullback(multipliers)[0]

    def build_metric_operator(self, u: Array) -> LinearOperator:
        """Builds the Fisher metric plus the Gauss–Newton term of the binding constraints."""
        values, pushforward = jax.linearize(self.constraint_fn, u)
        _, pullback = jax.vjp(self.constraint_fn, u)
        is_binding = (self.update_multipliers(values) != 0) | (self.lower == self.upper)
        binding_weights = jnp.where(is_binding, self.weights, 0)
        apply_fisher = self.objective.build_metric(u)
        return lambda v: apply_fisher(v) + pullback(binding_weights * pushforward(v))[0]

    def build_objective(self) -> Objective:
        return dataclasses.replace(
            self.objective,
            value_and_grad=self.compute_value_and_grad,
            build_metric=self.build_metric_operator,
        )


def _estimate_constraint_variances(problem: EmbeddedProblem, constraint_fn: ArrayFn) -> Array:
    """Estimates each constraint's squared change over a step of unit Fisher length.

    That is the diagonal of J G⁻¹ Jᵀ, for the Jacobian J and the metric G at ``problem.start``.
    """
    u = problem.start
    values, pushforward = jax.linearize(constraint_fn, u)
    _, pullback = jax.vjp(constraint_fn, u)
    metric = build_hessian_operator(
        problem.build_metric_operator(u), jnp.ones_like(u), problem.is_dense
    )
    ridge = np.finfo(u.dtype).eps ** 0.7

    def apply_covariance(v: Array) -> Array:
        return pushforward(metric.solve(pullback(v)[0], ridge=ridge, tolerance=1e-3))

    if problem.is_dense and should_form_hessian(values.size, u.size):
        return jnp.diagonal(materialize_operator(apply_covariance, values))
    return estimate_diagonal(apply_covariance, jnp.ones_like(values))


def minimize_constrained(
    problem: EmbeddedProblem,
    constraints: Constraints,
    is_active: Array,
    call: CallContext,
    solver_options: SolverOptions,
    variances: Array | None = None,
) -> LocalMinimum:
    """Finds a constrained local minimum, and differentiates it through the KKT conditions.

    Args:
        problem: The objective, whose ``start`` must satisfy the constraints.
        constraints: The constraints on θ = ``problem.embed(u)``.
        is_active: Whether to solve for this batch element.
        call: The context of the public call, which sets the default tolerance.
        solver_options: Options of the inner solves, which share one step limit.
        variances: Each constraint's squared change over a step of unit Fisher length, shape
            ``(m,)``, by which its penalty is divided. Estimated at the start if None.

    Returns:
        The minimum, whose ``residual`` is the signed violation of each constraint.
    """

    def evaluate_constraints(u: Array) -> Array:
        return constraints.function(problem.embed(u))

    # The loop runs on constants. The derivatives are attached to its result.
    start, lower, upper = lax.stop_gradient((problem.start, constraints.lower, constraints.upper))
    constraint_fn = lax.stop_gradient(convert_closure(evaluate_constraints, start))
    objective = problem.build_objective()
    if variances is None:
        variances = _estimate_constraint_variances(problem, constraint_fn)
    variances = lax.stop_gradient(variances)
    eps = np.finfo(start.dtype).eps
    # A constraint that no step can change stays satisfied, so it gets a weight of 0.
    is_varying = variances > (eps**0.8 * constraint_fn(start)) ** 2
    inverse_variances = jnp.where(is_varying, 1 / variances, 0)
    max_violation = max(solver_options.get_tolerance(call, start.dtype) ** 1.6, 100 * eps)

    def run_outer_iteration(state: _OuterState) -> _OuterState:
        weights = state.penalty * inverse_variances
        lagrangian = _AugmentedLagrangian(
            objective, constraint_fn, lower, upper, state.multipliers, weights
        )
        inner_problem = NonconvexProblem(lagrangian.build_objective(), state.u)
        remaining_steps = solver_options.step_limit - state.num_steps
        inner_options = solver_options._replace(max_steps=remaining_steps)
        inner = minimize_problem(inner_problem, state.is_running, call, inner_options)

        values = constraint_fn(inner.u)
        multipliers = lagrangian.update_multipliers(values)
        errors = jnp.where(weights > 0, jnp.abs(multipliers - state.multipliers) / weights, 0)
        errors_above_noise = jnp.maximum(errors - 16 * eps * jnp.abs(values), 0)
        violation = (errors_above_noise * inverse_variances**0.5).max()
        is_slow = violation > _SLOW_PROGRESS_RATIO * state.violation
        # Rounding error, or an optimum on the boundary, can stall just above `max_violation`.
        is_satisfied = (violation <= max_violation) | (is_slow & (violation <= 100 * max_violation))
        growth = jnp.where(is_slow | (state.penalty < _NOMINAL_PENALTY), _PENALTY_GROWTH, 1)
        unfinished_case = (has_converged(inner.status) & ~is_satisfied, Status.NOT_CONVERGED)
        next_state = _OuterState(
            num_iterations=state.num_iterations + 1,
            is_running=has_converged(inner.status) & ~is_satisfied,
            u=inner.u,
            multipliers=multipliers,
            penalty=jnp.minimum(state.penalty * growth, _MAX_PENALTY),
            violation=violation,
            status=select_status([unfinished_case], inner.status),
            num_steps=state.num_steps + inner.num_steps,
            diagonal=jnp.where(state.num_iterations == 0, inner.model.aux.diagonal, state.diagonal),
        )
        return optax.tree.where(state.is_running, next_state, state)

    def should_continue(state: _OuterState) -> Array:
        is_within_limit = state.num_iterations < _MAX_OUTER_ITERATIONS
        return reduce_any_across_vmap(state.is_running & is_within_limit)

    zero_count = jnp.int32(0)
    zero = jnp.zeros((), start.dtype)
    initial_state = _OuterState(
        num_iterations=zero_count,
        is_running=is_active,
        u=start,
        multipliers=0 * inverse_variances,
        penalty=zero + _INITIAL_PENALTY,
        violation=zero + np.inf,
        status=jnp.int32(Status.NOT_CONVERGED),
        num_steps=zero_count,
        diagonal=0 * start,
    )
    final = lax.while_loop(should_continue, run_outer_iteration, initial_state)
    final, inverse_variances = save_residuals((final, inverse_variances))

    is_solved = is_active & has_converged(final.status)
    is_binding = ((final.multipliers != 0) | (lower == upper)) & (inverse_variances > 0)
    bounds = jnp.where(final.multipliers < 0, constraints.upper, constraints.lower)
    binding_bounds = jnp.where(is_binding, bounds, 0)

    def compute_kkt_residual(primal_dual: Array) -> Array:
        u, multipliers = jnp.split(primal_dual, [start.size])
        values, pullback = jax.vjp(evaluate_constraints, u)
        _, grad = problem.compute_value_and_grad(u)
        return jnp.concatenate([grad - pullback(multipliers)[0], binding_bounds - values])

    primal = jnp.where(is_solved, final.u, start)
    dual = jnp.where(is_solved, final.multipliers, 0)
    primal_diagonal = final.diagonal / _INITIAL_PENALTY**0.5
    dual_diagonal = jnp.where(is_binding, 1 / inverse_variances, 0)
    primal_dual = attach_stationary_derivative(
        compute_kkt_residual,
        root=jnp.concatenate([primal, dual]),
        is_free=jnp.concatenate([jnp.ones(start.size, bool), is_binding]),
        diagonal=jnp.concatenate([primal_diagonal, dual_diagonal]),
        is_solved=is_solved,
        is_dense=problem.is_dense and should_form_hessian(lower.size, start.size),
    )
    u, multipliers = jnp.split(primal_dual, [start.size])
    values = constraint_fn(final.u)
    return LocalMinimum(
        u=u,
        multipliers=multipliers,
        status=final.status,
        num_steps=final.num_steps,
        last_iterate=final.u,
        residual=values - jnp.clip(values, lower, upper),
    )
