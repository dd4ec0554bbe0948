"""The convex problem with an interval in place of each target.

The coordinates u are Lagrange multipliers: positive where the mean is at its lower bound, negative
at its upper bound, and 0 in between. Within one orthant of u the problem is a ``ConvexProblem``,
so each step is restricted to one orthant.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.convex import ConvexModel, ConvexProblem, HessianSolveFn
from infogeo_jax.solvers.hessian import HessianOperator

# Active-set iterations within one step. Each gives a descent step, so stopping early is safe.
_MAX_ACTIVE_SET_ITERATIONS = 30
# Binding constraints may be linearly dependent. A ridge of this factor times the scaled gradient's
# norm bounds the step along the null space.
_RIDGE_FACTOR = 1e-2
# The final step can make a new bound binding, so the error is that step's length and not its
# square. The tolerance is multiplied by this factor to compensate.
_TOLERANCE_FACTOR = 1e-2


class _ActiveSetState(NamedTuple):
    num_iterations: Array
    is_running: Array
    is_free: Array
    step: Array
    grad: Array  # The gradient of the quadratic model at the end of `step`.


class _Candidate(NamedTuple):
    model_change: Array  # Twice the change in the quadratic model over `step`.
    is_released: Array  # The multipliers that `step` sets to 0.
    step: Array
    grad: Array


@dataclasses.dataclass(frozen=True)
class BoundedProblem(ConvexProblem):
    """A ``ConvexProblem`` whose means must lie between ``target`` and ``upper``.

    Attributes:
        upper: The upper bounds, shape ``(k,)``. The inherited ``target`` holds the lower bounds.
        reference_curvature: Maps a direction in u to the second derivative of ψ along it, at the
            family's reference.
    """

    upper: Array
    reference_curvature: ArrayFn

    @property
    def has_factorization(self) -> bool:
        return False

    def select_orthant(self, u: Array, mean: Array) -> Array:
        """Returns the sign of each multiplier, or for a multiplier of 0 that of its violation."""
        violation_sign = jnp.where(mean < self.target, 1, jnp.where(mean > self.upper, -1, 0))
        return jnp.where(u != 0, jnp.sign(u), violation_sign).astype(u.dtype)

    def get_active_target(self, orthant: Array | None) -> tuple[Array, Array]:
        assert orthant is not None
        is_equality = self.target == self.upper
        upper_or_zero = jnp.where(orthant < 0, self.upper, 0)
        target = jnp.where((orthant > 0) | is_equality, self.target, upper_or_zero)
        return target, self.is_free & (is_equality | (orthant != 0))

    def _get_required_signs(self, orthant: Array | None) -> Array:
        """Returns the sign that each multiplier must keep, or 0 for an equality, which has none."""
        assert orthant is not None
        return jnp.where(self.target == self.upper, 0, orthant)

    def apply_step(self, u: Array, step: Array, model: ConvexModel) -> Array:
        _, is_free = self.get_active_target(model.aux.orthant)
        next_u = jnp.where(is_free, u + step, u)
        return jnp.where(self._get_required_signs(model.aux.orthant) * next_u < 0, 0, next_u)

    def compute_newton_step(
        self,
        u: Array,
        grad: Array,
        hessian: HessianOperator,
        solve: HessianSolveFn,
        orthant: Array | None,
        grad_norm: Array,
    ) -> Array:
        """Minimizes the quadratic model in ``orthant``, fixing the multipliers that reach 0."""
        signs = self._get_required_signs(orthant)
        ridge = _RIDGE_FACTOR * jnp.minimum(grad_norm, 1)

        def update_active_set(state: _ActiveSetState) -> _ActiveSetState:
            point = u + state.step
            rhs = jnp.where(state.is_running, state.grad, 0)
            direction = -solve(rhs, state.is_free, ridge=ridge)
            is_crossing = signs * (point + direction) < 0
            breakpoints = jnp.where(is_crossing, -point / direction, 1)

            def build_candidate(step_size: Array) -> _Candidate:
                is_released = is_crossing & (breakpoints <= step_size)
                step = jnp.where(is_released, -u, state.step + step_size * direction)
                end_grad = grad + hessian.multiply_vector(step)
                return _Candidate(dot(step, grad + end_grad), is_released, step, end_grad)

            # Stopping at the first breakpoint always descends. The full step, projected onto the
            # orthant, often descends further.
            truncated = build_candidate(breakpoints.min())
            full = build_candidate(jnp.ones_like(grad_norm))
            best = jax.tree.map(
                lambda a, b: jnp.where(full.model_change < truncated.model_change, a, b),
                full,
                truncated,
            )
            return _ActiveSetState(
                num_iterations=state.num_iterations + 1,
                is_running=state.is_running & is_crossing.any(),
                is_free=state.is_free & ~best.is_released,
                step=best.step,
                grad=best.grad,
            )

        def should_continue(state: _ActiveSetState) -> Array:
            is_within_limit = state.num_iterations < _MAX_ACTIVE_SET_ITERATIONS
            return reduce_any_across_vmap(state.is_running) & is_within_limit

        _, is_free = self.get_active_target(orthant)
        initial_state = _ActiveSetState(
            num_iterations=jnp.int32(0),
            is_running=jnp.asarray(True),
            is_free=is_free,
            step=jnp.zeros_like(u),
            grad=grad,
        )
        return lax.while_loop(should_continue, update_active_set, initial_state).step

    def check_convergence(
        self, u: Array, model: ConvexModel, previous: ConvexModel, tolerance: float
    ) -> tuple[Array, Array]:
        return super().check_convergence(u, model, previous, tolerance * _TOLERANCE_FACTOR)

    def is_unbounded(self, u: Array, model: ConvexModel) -> Array:
        """Tests the ray along the components of the step that never leave the orthant."""
        signs = self._get_required_signs(model.aux.orthant)
        ray = jnp.where(signs * model.step < 0, 0, model.step)
        # Contradictory constraints change their multipliers without changing the distribution.
        squared_length = dot(ray / self.reference_scale, ray / self.reference_scale)
        min_curvature = np.finfo(u.dtype).eps ** 0.75 * squared_length
        is_null_direction = self.reference_curvature(ray) < min_curvature

        grad_error = self.compute_input_error(model) + model.grad_noise
        is_descending = dot(model.grad, ray) < -dot(jnp.abs(ray), grad_error)
        is_stalled = self.is_target_met(model) & (squared_length > 1)
        is_contradictory = is_null_direction & (is_descending | is_stalled)
        return is_contradictory | super().is_unbounded(u, model._replace(step=ray))
