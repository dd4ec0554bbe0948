"""Newton steps whose gradient is in extended precision, for the fit of a concentrated member.

The shape α of a gamma distribution is determined by log E[x] − E[log x] ≈ 1 / (2α). Rounding both
means to float64 changes it by α roundings, although the data determine it far more closely. As in
iterative refinement, only the residual needs the extra digits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.extended_precision import evaluate_extended
from infogeo_jax.numerics.derivatives import apply_hessian, compute_gradient
from infogeo_jax.numerics.extended import EXTENDED_ERROR_RATIO, Extended
from infogeo_jax.numerics.krylov import materialize_operator
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.hessian import DenseHessian

_EPS = float(np.finfo(np.float64).eps)
# Rounding the means changes θ by at most this times Σ |θᵢηᵢ|, relative to its size.
_RELATIVE_ERROR = 32 * _EPS
# Beyond this Σ |θᵢηᵢ|, extended precision cannot tell a small spread from none.
_MAX_MAGNITUDE = 1e18
# Damped steps multiply θ by 1.5, and a float64 solve ends within a factor of 1e6 of that limit.
_MAX_STEPS = 48
# In the Fisher metric. The error after a step this short is about its square.
_STEP_TOLERANCE = 1e-6
# A step of Fisher length λ is divided by 1 + this times λ, which is exact along θ from above.
_DAMPING = 2**0.5
# Toward an optimum at infinity, each step adds about 1 to a logit of at most 750, however short its
# Fisher length is. The absolute term is for a coordinate whose optimum is 0.
_MAX_RELATIVE_STEP, _MAX_ABSOLUTE_STEP = 1e-4, 1e-12


class _RefinementState(NamedTuple):
    step_count: Array
    u: Array
    is_running: Array
    converged: Array


def refine_optimum(
    potential: ArrayFn,
    u: Array,
    target: Array,
    compute_correction: Callable[[], Array],
    is_free: Array,
    is_active: Array,
    may_be_infinite: Array,
    accuracy: float,
) -> tuple[Array, Array]:
    """Solves ∇potential(u) = target + correction again, if rounding ``target`` matters.

    Args:
        potential: A convex function of k float64 coordinates.
        u: The constant result of a solve for ``target``, shape ``(k,)``.
        target: The means, shape ``(k,)``.
        compute_correction: Computes the exact means minus ``target``, as a constant.
        is_free: The coordinates to solve for.
        is_active: Whether this batch element may be refined.
        may_be_infinite: Whether the optimum may be at infinity. Convergence then also requires a
            step that is small in each coordinate.
        accuracy: The target relative error of ``u``.

    Returns:
        The optimum if it was refined and converged, and otherwise ``u``; and which of the two.
    """
    potential, target = lax.stop_gradient((convert_closure(potential, u), target))
    gradient = convert_closure(functools.partial(compute_gradient, potential), u)

    def compute_magnitude(u: Array) -> Array:
        return dot(jnp.abs(jnp.where(is_free, u, 0)), jnp.abs(target))

    def take_step(correction: Array, state: _RefinementState) -> _RefinementState:
        residual = (evaluate_extended(gradient, state.u) - Extended(target, correction)).high
        residual = jnp.where(is_free, residual, 0)
        operator = functools.partial(apply_hessian, potential, state.u)
        matrix = materialize_operator(operator, state.u)
        step = -DenseHessian(matrix, operator).factorize(is_free)(residual)
        length = jnp.sqrt(jnp.abs(dot(step, residual)))
        next_u = state.u + step / (1 + _DAMPING * length)

        magnitude = compute_magnitude(next_u)
        u_noise = 4 * _EPS * jnp.sqrt(dot(jnp.where(is_free, next_u, 0) ** 2, jnp.diagonal(matrix)))
        noise = u_noise + EXTENDED_ERROR_RATIO * _EPS * magnitude
        is_usable = magnitude < _MAX_MAGNITUDE
        # The slope along u confirms the length, which is too small if the Hessian has canceled.
        error = jnp.maximum(length, jnp.abs(dot(state.u, residual)))
        converged = is_usable & (error < _STEP_TOLERANCE + noise)
        is_running = is_usable & ~converged
        max_step = _MAX_RELATIVE_STEP * jnp.abs(next_u) + _MAX_ABSOLUTE_STEP
        converged &= ~may_be_infinite | (jnp.abs(step) <= max_step).all()
        next_state = _RefinementState(state.step_count, next_u, is_running, converged)
        next_state = optax.tree.where(state.is_running, next_state, state)
        return next_state._replace(step_count=state.step_count + 1)

    def should_continue(state: _RefinementState) -> Array:
        return reduce_any_across_vmap(state.is_running) & (state.step_count < _MAX_STEPS)

    def run_loop() -> _RefinementState:
        step = functools.partial(take_step, compute_correction())
        return lax.while_loop(should_continue, step, initial)

    is_flagged = is_active & (_RELATIVE_ERROR * compute_magnitude(u) > accuracy)
    initial = _RefinementState(jnp.int32(0), u, is_flagged, jnp.asarray(False))
    final = lax.cond(reduce_any_across_vmap(is_flagged), run_loop, lambda: initial)
    return jnp.where(final.converged, final.u, u), final.converged
