"""The geodesic from a point and a velocity, by the Gragg–Bulirsch–Stoer method.

It integrates θ'' = (α − 1)/2 · G⁻¹ T(θ', θ'), where G = ∇²ψ and T = ∇³ψ, with an adaptive step
size. Each step works in the local chart of its starting point.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.numerics.derivatives import apply_hessian, compute_second_derivative
from infogeo_jax.solvers.geodesics.manifold import Manifold

# Even counts give the midpoint rule an error series in even powers, and five give order 10.
_SUBSTEP_COUNTS = np.array([2, 4, 6, 8, 10])
# Bounds the loop where the step size collapses, as when the geodesic leaves the domain.
_MAX_STEPS = 1000
# The step size controller aims below the tolerance, so that few steps are rejected, and limits the
# change from one step to the next.
_STEP_SAFETY_FACTOR = 0.8
_MIN_STEP_RATIO = 0.1
_MAX_STEP_RATIO = 4


def _compute_extrapolation_weights(substep_counts: np.ndarray) -> np.ndarray:
    """Computes the weights that extrapolate results with these counts to a substep of size 0."""
    return np.linalg.inv(np.vander(1.0 / substep_counts**2, increasing=True))[0]


_EXTRAPOLATION_WEIGHTS = _compute_extrapolation_weights(_SUBSTEP_COUNTS)
# The error estimate is the difference from the order-8 extrapolation, which omits the first count.
_LOWER_ORDER_WEIGHTS = np.append(0, _compute_extrapolation_weights(_SUBSTEP_COUNTS[1:]))
_ERROR_WEIGHTS = _EXTRAPOLATION_WEIGHTS - _LOWER_ORDER_WEIGHTS


class _IntegrationState(NamedTuple):
    """The state of the adaptive integrator."""

    step_count: Array
    remaining_time: Array
    step_size: Array
    theta: Array
    velocity: Array


def _compute_increments(
    manifold: Manifold, theta: Array, velocity: Array, alpha: Array
) -> tuple[Array, Array]:
    """Integrates over unit time by the extrapolated midpoint rule.

    Returns:
        The increments of ``theta`` and ``velocity``, shape ``(2, d)``, and their error estimates.
    """

    def compute_rates(increments: Array) -> Array:
        x, v = theta + increments[0], velocity + increments[1]
        _, skewness_term = jax.jvp(lambda x: apply_hessian(manifold.psi, x, v), (x,), (v,))
        eta, metric = manifold.compute_mean_and_metric(x)
        acceleration = (alpha - 1) / 2 * manifold.solve_metric_system(eta, metric, skewness_term)
        return jnp.stack([v, acceleration])

    def apply_midpoint_rule(substep_count: Array) -> Array:
        def take_substep(i: Array, iterates: tuple[Array, Array]) -> tuple[Array, Array]:
            previous, current = iterates
            # The first substep is an Euler step, and the others span two substeps.
            span = jnp.where(i == 0, 1, 2)
            return current, previous + span * compute_rates(current) / substep_count

        zeros = jnp.zeros((2, theta.size), theta.dtype)
        return lax.fori_loop(0, substep_count, take_substep, (zeros, zeros))[1]

    results = lax.map(apply_midpoint_rule, _SUBSTEP_COUNTS)
    increments = jnp.tensordot(_EXTRAPOLATION_WEIGHTS.astype(theta.dtype), results, axes=1)
    errors = jnp.tensordot(_ERROR_WEIGHTS.astype(theta.dtype), results, axes=1)
    return increments, errors


def _compute_relative_error(
    manifold: Manifold, theta: Array, velocity: Array, errors: Array
) -> Array:
    """Computes the largest of ``errors`` relative to ``velocity``, in the Fisher and max norms."""

    def compute_fisher_norm(v: Array) -> Array:
        return jnp.abs(compute_second_derivative(manifold.psi, theta, v)) ** 0.5

    vectors = lax.stop_gradient(jnp.concatenate([velocity[None], errors]))
    norms = jnp.stack([jax.vmap(compute_fisher_norm)(vectors), jnp.abs(vectors).max(axis=1)])
    return jnp.where(norms[:, 0] == 0, 0, norms[:, 1:].max(axis=1) / norms[:, 0]).max()


def solve_initial_value_problem(
    tolerance: float, derivative_order: int, manifold: Manifold, p: Array, v: Array, alpha: Array
) -> Array:
    """Integrates the α-geodesic from p with velocity v over unit time.

    Args:
        tolerance: The largest relative error of one step.
        derivative_order: Unused; ``call_with_jacobian_rule`` passes it.
        manifold: The geometry of the family.
        p: Natural parameters at t = 0, shape ``(d,)``.
        v: The velocity at t = 0, shape ``(d,)``.
        alpha: The connection.

    Returns:
        The natural parameters at t = 1, with the null-space component of p + v. They are NaN if the
        geodesic leaves the domain first, or needs more than ``_MAX_STEPS`` steps.
    """
    # The cube of a smaller step size would approach underflow.
    min_step_size = np.finfo(p.dtype).tiny ** 0.3

    def is_running(state: _IntegrationState) -> Array:
        return (state.remaining_time > 0) & (state.step_size > min_step_size)

    def take_step(state: _IntegrationState) -> _IntegrationState:
        chart = manifold.build_chart(state.theta)
        step_size = jnp.minimum(state.step_size, state.remaining_time)
        local_theta = chart.map_point(state.theta)
        # Scaling the velocity by the step size makes the step last unit time.
        local_velocity = step_size * chart.convert_to_local(state.velocity)
        increments, errors = _compute_increments(manifold, local_theta, local_velocity, alpha)

        error = _compute_relative_error(manifold, local_theta, local_velocity, errors)
        error_ratio = jnp.nan_to_num(error / tolerance, nan=np.inf)
        is_in_domain = jnp.isfinite(manifold.psi(local_theta + increments[0]))
        is_valid = is_in_domain & jnp.isfinite(increments).all()
        error_ratio = lax.stop_gradient(jnp.where(is_valid, error_ratio, np.inf))
        is_accepted = is_running(state) & (error_ratio <= 1)

        step_ratio = _STEP_SAFETY_FACTOR * error_ratio ** (-1 / 8)
        next_step_size = step_size * jnp.clip(step_ratio, _MIN_STEP_RATIO, _MAX_STEP_RATIO)
        remaining_time = state.remaining_time - step_size
        theta = state.theta + chart.convert_to_global(increments[0])
        velocity = state.velocity + chart.convert_to_global(increments[1]) / step_size
        return _IntegrationState(
            step_count=state.step_count + 1,
            remaining_time=jnp.where(is_accepted, remaining_time, state.remaining_time),
            step_size=jnp.where(is_running(state), next_step_size, state.step_size),
            theta=jnp.where(is_accepted, theta, state.theta),
            velocity=jnp.where(is_accepted, velocity, state.velocity),
        )

    def should_continue(state: _IntegrationState) -> Array:
        return reduce_any_across_vmap(is_running(state)) & (state.step_count < _MAX_STEPS)

    one = jnp.ones((), p.dtype)
    initial_state = _IntegrationState(
        step_count=jnp.int32(0), remaining_time=one, step_size=one, theta=p, velocity=v
    )
    state = lax.while_loop(should_continue, take_step, initial_state)
    theta = state.theta - manifold.null_space.project_vector(state.theta - p - v)
    return jnp.where(state.remaining_time == 0, theta, np.nan)
