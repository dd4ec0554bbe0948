"""Local minimization of a function that need not be convex.

A multiple of the Fisher metric is added to the Hessian until the sum is positive definite. In the
limit of large damping, the step follows the natural gradient. The solver never converges to a
saddle point: it perturbs the iterate and continues.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.numerics.krylov import LinearOperator, build_probe_vector
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.boundary import is_optimal_on_boundary
from infogeo_jax.solvers.hessian import (
    HessianOperator,
    build_hessian_operator,
    build_operator_with_diagonal,
)
from infogeo_jax.solvers.line_search import scale_by_line_search
from infogeo_jax.solvers.newton import compute_max_step_size, scale_by_newton
from infogeo_jax.solvers.problem import (
    Problem,
    QuadraticModel,
    TerminationState,
)

# The multiples of the metric to add to the Hessian, in order. A stationary point at which the
# second still leaves the sum indefinite is a saddle point.
_DAMPINGS = np.array([0, 1e-6, 1e-3, 1e-2, 0.05, 0.2, 0.5, 1.2, 4, 20, 1e2, 1e3, 1e5, 1e7, 1e10])
# The trust radius limits a step's Fisher length, so that the solve stays in the basin of its
# initial guess. It is a multiple of the previous step's length, and at least this minimum.
_MIN_TRUST_RADIUS = 1.0
_TRUST_RADIUS_GROWTH = 3
# A step more than this many times as long as the natural gradient lies along a null direction.
_MAX_STEP_RATIO = 1e4
# Below this decrement a point is nearly stationary, and is tested for being a saddle point.
_STATIONARY_DECREMENT = 1e-3
# The size of the perturbation that leaves a saddle point, in units of the length scales.
_SADDLE_PERTURBATION = 1e-2
# A decrement below this that no longer decreases is rounding error.
_NOISE_DECREMENT = 1e-6
# A converged solve with a longer relative step in some coordinate has its optimum at infinity.
_LONG_STEP = 1e-2


@dataclasses.dataclass(frozen=True)
class Objective:
    """A function of a vector u, and the geometry in which it is minimized.

    Attributes:
        value_and_grad: Maps u to the objective's value and gradient.
        build_metric: Maps u to the positive semi-definite metric that damps the Hessian.
        is_in_domain: Maps u to whether it is in the domain.
        build_connection_term: Maps u and the natural gradient to the term whose subtraction gives
            the Hessian in mean coordinates, or is None to use the Hessian in u. The term vanishes
            at the optimum. In mean coordinates, the KL to a member is minimized in one step.
        is_dense: Whether Hessians are formed as matrices.
    """

    value_and_grad: Callable[[Array], tuple[Array, Array]]
    build_metric: Callable[[Array], LinearOperator]
    is_in_domain: ArrayFn
    build_connection_term: Callable[[Array, Array], LinearOperator] | None
    is_dense: bool


class NonconvexAux(NamedTuple):
    """The state of a ``NonconvexProblem`` at one iterate.

    Attributes:
        diagonal: The metric's diagonal, or the magnitude of the Hessian's where that is larger.
        initial_diagonal: ``diagonal`` at the first iterate, and −1 before.
        step_length: The Fisher length of the step, limited to the trust radius.
        saddle_perturbation: Added to the step at a saddle point, and 0 elsewhere.
    """

    diagonal: Array
    initial_diagonal: Array
    step_length: Array
    saddle_perturbation: Array


type NonconvexModel = QuadraticModel[NonconvexAux]


def _get_ridge(dtype: DTypeLike) -> float:
    """Returns a ridge that keeps rounding errors from moving a solve along the null space."""
    return float(np.finfo(dtype).eps) ** 0.7


def _compute_initial_scale(initial_diagonal: Array) -> Array:
    """Computes each coordinate's length scale at the first iterate, or 1 if it had no curvature."""
    return jnp.where(initial_diagonal > 0, lax.rsqrt(initial_diagonal), 1)


def _subtract_operators(left: LinearOperator, right: LinearOperator) -> LinearOperator:
    return lambda v: left(v) - right(v)


@dataclasses.dataclass(frozen=True)
class NonconvexProblem(Problem[NonconvexAux]):
    """Finds a local minimum of ``objective`` from the initial guess ``start``."""

    objective: Objective
    start: Array

    def build_default_solver(self) -> optax.GradientTransformationExtraArgs:
        return optax.chain(scale_by_newton(), scale_by_line_search(convex=False))

    def evaluate_objective(self, u: Array, model: NonconvexModel) -> Array:
        # The linear term is 0, and makes autodiff return the gradient that the objective computed.
        constant_u = lax.stop_gradient(u)
        value, grad = self.objective.value_and_grad(constant_u)
        is_valid = jnp.isfinite(value) & self.objective.is_in_domain(u)
        return jnp.where(is_valid, value + dot(grad, u - constant_u), np.inf)

    def apply_step(self, u: Array, step: Array, model: NonconvexModel) -> Array:
        perturbed = u + step + model.aux.saddle_perturbation
        return jnp.where(self.objective.is_in_domain(perturbed), perturbed, u + step)

    def create_initial_model(self) -> NonconvexModel:
        zeros = jnp.zeros_like(self.start)
        aux = NonconvexAux(
            diagonal=zeros,
            initial_diagonal=zeros - 1,
            step_length=zeros[0],
            saddle_perturbation=zeros,
        )
        return QuadraticModel.create_initial(self.start, aux)

    def compute_quadratic_model(
        self, u: Array, previous: NonconvexModel, is_running: Array
    ) -> NonconvexModel:
        objective = self.objective

        def compute_grad_and_value(u: Array) -> tuple[Array, Array]:
            value, grad = objective.value_and_grad(u)
            return grad, value

        grad, operator, value = jax.linearize(compute_grad_and_value, u, has_aux=True)
        active_grad = jnp.where(is_running & jnp.isfinite(value), grad, 0)
        diagonal_guess = jnp.where(previous.aux.diagonal > 0, previous.aux.diagonal, 1)
        metric = build_hessian_operator(
            objective.build_metric(u), diagonal_guess, objective.is_dense, is_running
        )
        natural_grad = metric.solve(active_grad, ridge=_get_ridge(u.dtype), tolerance=1e-3)
        if objective.build_connection_term is not None:
            connection_term = objective.build_connection_term(u, natural_grad)
            operator = _subtract_operators(operator, connection_term)
        hessian = build_operator_with_diagonal(operator, metric.diagonal, objective.is_dense)

        diagonal = jnp.maximum(metric.diagonal, jnp.abs(hessian.diagonal))
        initial_diagonal = previous.aux.initial_diagonal
        initial_diagonal = jnp.where(initial_diagonal < 0, diagonal, initial_diagonal)
        grad_norm = jnp.sqrt(jnp.abs(dot(active_grad, natural_grad)))
        step, is_saddle = _compute_damped_step(
            hessian, metric, diagonal, active_grad, natural_grad, grad_norm, is_running
        )

        # Limit the step both in the Fisher metric and in each coordinate.
        step_length = jnp.sqrt(jnp.abs(dot(step, metric.multiply_vector(step))))
        grown_radius = _TRUST_RADIUS_GROWTH * previous.aux.step_length
        trust_radius = jnp.maximum(_MIN_TRUST_RADIUS, grown_radius)
        initial_scale = _compute_initial_scale(initial_diagonal)
        coordinate_ratio = (jnp.abs(step) / compute_max_step_size(u, initial_scale)).max()
        step /= jnp.maximum(jnp.maximum(step_length / trust_radius, coordinate_ratio), 1)

        width = jnp.minimum(jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0), initial_scale)
        probe = build_probe_vector(u.size, u.dtype)
        perturbation = _SADDLE_PERTURBATION * width * probe / u.size**0.5
        aux = NonconvexAux(
            diagonal=diagonal,
            initial_diagonal=initial_diagonal,
            step_length=jnp.minimum(step_length, trust_radius),
            saddle_perturbation=jnp.where(is_saddle, perturbation, 0),
        )
        model = QuadraticModel(
            value=value,
            grad=grad,
            step=step,
            decrement=jnp.where(jnp.isfinite(value), jnp.maximum(step_length, grad_norm), np.nan),
            length_scale=width,
            grad_noise=jnp.zeros_like(u),
            aux=aux,
        )
        return optax.tree.where(is_running, model, previous)

    def _measure_coordinate_steps(self, u: Array, model: NonconvexModel) -> tuple[Array, Array]:
        """Measures each coordinate's distance from convergence, ignoring the others.

        Returns:
            The magnitude of its one-dimensional Newton step, relative to its scale, and whether it
            tends to infinity: its curvature has vanished and it still moves away from ``start``.
        """
        aux = model.aux
        steps = jnp.where(aux.diagonal > 0, jnp.abs(model.grad) / aux.diagonal, 0)
        scale = _compute_initial_scale(aux.initial_diagonal) + jnp.abs(u) / 100
        is_flat = aux.diagonal < np.finfo(u.dtype).tiny ** 0.13 * aux.initial_diagonal
        return steps / scale, is_flat & (model.grad * (u - self.start) <= 0)

    def check_convergence(
        self, u: Array, model: NonconvexModel, previous: NonconvexModel, tolerance: float
    ) -> tuple[Array, Array]:
        relative_steps, is_saturating = self._measure_coordinate_steps(u, model)
        is_minimum = ~model.aux.saddle_perturbation.any()
        is_step_small = ((relative_steps <= tolerance) | is_saturating).all()
        is_solved = (model.decrement <= tolerance) & is_step_small
        is_at_noise_level = is_minimum & (model.decrement <= max(_NOISE_DECREMENT, tolerance))
        is_stagnant = (model.decrement >= previous.decrement) & (model.decrement > 0)
        return (is_minimum & is_solved) | (is_at_noise_level & is_stagnant), is_at_noise_level

    def is_unbounded(self, u: Array, model: NonconvexModel) -> Array:
        """Returns whether u or its metric diverges, as when a distribution collapses or spreads."""
        return self._has_diverged(u, model, max_growth=np.finfo(u.dtype).max ** 0.1)

    def _has_diverged(self, u: Array, model: NonconvexModel, max_growth: float) -> Array:
        """Returns whether u has grown by ``max_growth``, or its curvature by the cube of that."""
        diagonal, initial_diagonal = model.aux.diagonal, model.aux.initial_diagonal
        initial_magnitude = _compute_initial_scale(initial_diagonal) + jnp.abs(self.start)
        is_u_large = jnp.abs(u) > max_growth * initial_magnitude
        is_curvature_large = (initial_diagonal > 0) & (diagonal > max_growth**3 * initial_diagonal)
        return (model.decrement > _STATIONARY_DECREMENT) & (is_u_large | is_curvature_large).any()

    def get_status(self, termination: TerminationState[NonconvexAux]) -> Array:
        u, model, _, converged, is_unbounded = termination
        relative_steps, is_saturating = self._measure_coordinate_steps(u, model)
        is_saturated = is_saturating & (model.aux.diagonal == 0)
        is_at_infinity = ((relative_steps > _LONG_STEP) | is_saturated).any()
        is_on_boundary = is_optimal_on_boundary(
            self.objective.is_in_domain, u, model, model.aux.diagonal, is_stalled=~converged
        )
        # Rounding can stall a diverging solve before it reaches the threshold of `is_unbounded`.
        is_unbounded |= self._has_diverged(u, model, max_growth=1 / np.finfo(u.dtype).eps)
        cases = [
            (converged & is_at_infinity, Status.BOUNDARY),
            (converged, Status.SUCCESS),
            (is_unbounded | is_on_boundary, Status.NO_SOLUTION),
        ]
        return select_status(cases, Status.NOT_CONVERGED)


class _DampingState(NamedTuple):
    damping_index: Array
    is_running: Array
    step: Array
    is_indefinite: Array  # Whether the smallest nonzero damping left the matrix indefinite.


def _compute_damped_step(
    hessian: HessianOperator,
    metric: HessianOperator,
    diagonal: Array,
    grad: Array,
    natural_grad: Array,
    grad_norm: Array,
    is_running: Array,
) -> tuple[Array, Array]:
    """Computes −(hessian + λ·metric)⁻¹grad for the smallest damping λ that gives a descent step.

    Args:
        hessian: The Hessian, which may be indefinite.
        metric: The positive semi-definite metric.
        diagonal: The magnitudes by which to scale the linear system.
        grad: The gradient.
        natural_grad: The product of the metric's inverse and ``grad``.
        grad_norm: The length of ``natural_grad`` in the metric.
        is_running: Whether this batch element needs a step.

    Returns:
        The step, or 0 if no damping suffices, and whether the iterate is a saddle point.
    """
    is_stationary = is_running & (grad_norm < _STATIONARY_DECREMENT)
    probe = jnp.sqrt(diagonal) * build_probe_vector(grad.size, grad.dtype) * is_stationary
    max_squared_length = _MAX_STEP_RATIO**2 * dot(natural_grad * diagonal, natural_grad)

    def try_damping(state: _DampingState) -> _DampingState:
        damping = jnp.asarray(_DAMPINGS, grad.dtype)[state.damping_index]
        ridge = _get_ridge(grad.dtype) + damping * jnp.clip(grad_norm, 1e-3, 1) / 10
        step, is_definite = hessian.add_scaled(damping, metric).attempt_definite_solve(
            jnp.where(state.is_running, -grad, 0),
            diagonal,
            ridge,
            tolerance=jnp.clip(grad_norm, 1e-4, 0.1),
            probe=jnp.where(state.is_running, probe, 0),
        )
        is_bounded = dot(step * diagonal, step) <= max_squared_length
        is_accepted = state.is_running & is_definite & is_bounded
        is_indefinite = state.is_running & ~is_definite & (state.damping_index == 1)
        return _DampingState(
            damping_index=state.damping_index + 1,
            is_running=state.is_running & ~is_accepted,
            step=jnp.where(is_accepted, step, state.step),
            is_indefinite=state.is_indefinite | is_indefinite,
        )

    def should_continue(state: _DampingState) -> Array:
        return reduce_any_across_vmap(state.is_running) & (state.damping_index < _DAMPINGS.size)

    initial_state = _DampingState(
        damping_index=jnp.int32(0),
        is_running=is_running & jnp.isfinite(grad_norm),
        step=jnp.zeros_like(grad),
        is_indefinite=jnp.asarray(False),
    )
    final = lax.while_loop(should_continue, try_damping, initial_state)
    return final.step, final.is_indefinite & is_stationary
