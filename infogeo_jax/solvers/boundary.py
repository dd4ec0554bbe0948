"""A boundary at which ψ is finite: steps beside it, and evidence of an optimum on it.

No barrier keeps Newton's method away from such a boundary.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.numerics.krylov import build_probe_vector
from infogeo_jax.numerics.reductions import dot, reduce_elementwise
from infogeo_jax.solvers.hessian import InverseHessian
from infogeo_jax.solvers.line_search import CURVATURE_FACTOR
from infogeo_jax.solvers.problem import QuadraticModel

# A step that was shortened to this fraction may have been blocked by the boundary of the domain.
_BLOCKED_STEP_FRACTION = 1e-2
# Steps follow the boundary while they achieve more than this fraction of the full step's decrease.
_MIN_BOUNDARY_DECREASE = 1e-8
# Gradient steps replace Newton steps of which less than this fraction is in the domain.
_MIN_NEWTON_FRACTION = 0.5
# Gradient steps must achieve this fraction of the Newton step's decrease.
_MIN_GRADIENT_DECREASE = 1e-2
# In length scales. A step along a boundary, which is long enough to show that it is oblique.
_SIDE_STEP = 1e-3
# A coordinate is stationary if its own Newton decrement is below this fraction of the whole.
_STATIONARY_RATIO = 1e-3


def was_step_blocked[Aux](previous: QuadraticModel[Aux], last_step: Array, grad: Array) -> Array:
    """Returns whether ``last_step`` may have ended at the boundary, where the gradient is ``grad``.

    The line search then shortened the step of ``previous`` almost to 0, or ended without flattening
    the slope.
    """
    remaining = reduce_elementwise(jnp.abs, previous.step - last_step, combine="max")
    full_length = reduce_elementwise(jnp.abs, previous.step, combine="max")
    is_steep = dot(grad, previous.step) < CURVATURE_FACTOR * dot(previous.grad, previous.step)
    min_remaining = jnp.where(is_steep, _BLOCKED_STEP_FRACTION, 1 - _BLOCKED_STEP_FRACTION)
    return (remaining > min_remaining * full_length) & (full_length > 0)


class BoundaryPoint(NamedTuple):
    """An iterate near the boundary, with the arguments of its Newton step and the step to it."""

    u: Array
    grad: Array
    hessian: Array
    min_curvature: Array
    is_free: Array
    last_step: Array


def compute_boundary_step(
    is_in_domain: ArrayFn, point: BoundaryPoint, newton_step: Array, is_active: Array
) -> tuple[Array, Array]:
    """Computes a step that the boundary does not block, if this batch element ``is_active``.

    ``newton_step`` can point outward although the optimum is in the interior. A step along the
    scaled gradient is tried first, because it can leave the boundary, where a formula for ψ often
    cancels. Otherwise only the coordinates that are not blocked move, until ``newton_step`` points
    inward again.

    Returns:
        The step, and whether it is one of those two. It is ``newton_step`` if neither decreases the
        objective enough.
    """
    u, grad, hessian, min_curvature, is_free, last_step = point
    newton_slope = dot(grad, newton_step)
    direction = jnp.where(grad == 0, 0, -grad / jnp.maximum(jnp.diagonal(hessian), min_curvature))
    gradient_step = -dot(grad, direction) / dot(direction, hessian @ direction) * direction
    # The line search leaves this margin only at a boundary at which ψ is finite.
    margin = _BLOCKED_STEP_FRACTION * last_step
    coordinate_steps = _BLOCKED_STEP_FRACTION * jnp.diag(newton_step)
    other_steps = jnp.stack([_MIN_NEWTON_FRACTION * newton_step, gradient_step, margin])
    probes = u[None] + jnp.concatenate([coordinate_steps, other_steps])
    is_blocked, is_other_blocked = jnp.split(is_active & ~lax.map(is_in_domain, probes), [u.size])
    is_gradient_step = is_other_blocked[0] & ~is_other_blocked[1:].any()
    is_gradient_step &= dot(grad, gradient_step) < _MIN_GRADIENT_DECREASE * newton_slope

    restricted_step = -InverseHessian.factorize(hessian, min_curvature, is_free & ~is_blocked)(grad)
    is_descent = dot(grad, restricted_step) < _MIN_BOUNDARY_DECREASE * newton_slope
    is_restricted_step = is_blocked.any() & is_descent
    step = jnp.where(is_restricted_step, restricted_step, newton_step)
    step = jnp.where(is_gradient_step, gradient_step, step)
    return step, is_gradient_step | is_restricted_step


class _ProbeState(NamedTuple):
    probe_index: Array
    is_running: Array
    is_outside: Array


def is_optimal_on_boundary[Aux](
    is_in_domain: ArrayFn, u: Array, model: QuadraticModel[Aux], diagonal: Array, is_stalled: Array
) -> Array:
    """Returns whether a solve that stalled at ``u`` is at a constrained optimum on the boundary.

    The evidence is that a boundary along a coordinate axis blocks the descent of some coordinates,
    and that the others are stationary. Along an oblique boundary, a descent may still exist.

    Args:
        is_in_domain: Maps u to whether it is in the domain.
        u: The last iterate.
        model: The quadratic model at ``u``.
        diagonal: The curvature of each coordinate, shape ``(k,)``.
        is_stalled: Whether this batch element needs the test.
    """
    short_step = np.finfo(u.dtype).eps ** 0.5 * model.step
    side_length = jnp.maximum(_SIDE_STEP * model.length_scale, jnp.abs(short_step) / _SIDE_STEP)
    side_step = side_length * build_probe_vector(u.size, u.dtype)

    def is_probe_outside(index: Array) -> Array:
        # Probe i steps outward in coordinate i // 2, and to either side in the other coordinates.
        is_outward = (jnp.arange(u.size) == index // 2) | (index < 0)
        return ~is_in_domain(u + jnp.where(is_outward, short_step, (1 - index % 2 * 2) * side_step))

    # Probe −1 takes the whole short step. The others are skipped unless that leaves the domain.
    def run_probe(state: _ProbeState) -> _ProbeState:
        is_outside = is_probe_outside(state.probe_index)
        is_running = state.is_running & (is_outside | (state.probe_index >= 0))
        return _ProbeState(
            state.probe_index + 1,
            is_running,
            state.is_outside.at[state.probe_index].set(is_outside),
        )

    def should_continue(state: _ProbeState) -> Array:
        return reduce_any_across_vmap(state.is_running) & (state.probe_index < 2 * u.size)

    is_running = is_stalled & jnp.isfinite(model.decrement)
    initial_state = _ProbeState(jnp.int32(-1), is_running, jnp.zeros(2 * u.size, bool))
    final = lax.while_loop(should_continue, run_probe, initial_state)
    is_blocked = final.is_outside.reshape(-1, 2).all(1) & (model.grad * model.step < 0)
    is_stationary = jnp.abs(model.grad) <= _STATIONARY_RATIO * model.decrement * jnp.sqrt(diagonal)
    return final.is_running & is_blocked.any() & (is_blocked | is_stationary).all()
