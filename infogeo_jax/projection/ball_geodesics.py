"""Projections onto a KL ball, which lie on the geodesic from its center to the source.

The unknown is the fraction s of that geodesic, from 0 at the center to 1 at the source. The solver
works with log s, and the Lagrange multiplier is λ = 1/s − 1.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core import domain
from infogeo_jax.core.status import Status, has_converged, select_status
from infogeo_jax.geometry.divergences import compute_kl
from infogeo_jax.numerics.derivatives import compute_gradient, compute_second_derivative
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sources import SourceMoments
from infogeo_jax.solvers.moment_matching import MatchResult, SolverResult, match_family
from infogeo_jax.solvers.radius import RadiusResult, attach_radius_derivative, solve_radius_equation


def _interpolate_segment(center: Array, source: Array, log_fraction: Array) -> Array:
    """Computes center + s·(source − center) for s = exp(``log_fraction``).

    It adds to the nearer endpoint, so the result is exact at both ends and accurate near either.
    """
    difference = source - center
    is_near_center = log_fraction < -np.log(2).item()
    weight = jnp.where(is_near_center, jnp.exp(log_fraction), jnp.expm1(log_fraction))
    return jnp.where(is_near_center, center, source) + weight * difference


def _solve_fraction(
    request: ProjectionRequest, kl_fn: ArrayFn, radius: Array, initial_fraction: Array | None
) -> RadiusResult:
    """Solves ``kl_fn(log s) = radius`` for log s, without derivatives.

    A ``radius`` of 0 gives the center, s = 0, and a negative one gives ``NO_SOLUTION``.
    """
    call = request.call
    is_active = call.is_valid & (radius > 0)
    root = solve_radius_equation(
        kl_fn, radius, initial_fraction, is_active, call, request.solver_options
    )
    cases = [
        (~call.is_valid, Status.INVALID_INPUT),
        (~(radius >= 0), Status.NO_SOLUTION),
        (radius == 0, Status.SUCCESS),
    ]
    status = select_status(cases, root.status)
    log_fraction = jnp.where(radius == 0, -np.inf, root.log_fraction)
    return RadiusResult(log_fraction, status, root.num_steps)


def _attach_fraction_derivative(
    kl_fn: ArrayFn, radius: Array, root: RadiusResult
) -> tuple[Array, Array]:
    """Returns log s and the multiplier λ, with their implicit derivatives.

    Both are constant at the endpoints: s = 0 for a ``radius`` of 0, and s = 1 for a source that is
    inside the ball.
    """
    log_fraction = root.log_fraction
    is_interior = has_converged(root.status) & (log_fraction < 0) & (log_fraction > -np.inf)
    interior_log_fraction = attach_radius_derivative(
        kl_fn, radius, jnp.where(is_interior, log_fraction, 0), is_interior
    )
    # Adding 0.0 turns a multiplier of −0.0 into 0.0.
    multiplier = jnp.where(log_fraction == -np.inf, np.inf, jnp.expm1(-interior_log_fraction) + 0.0)
    return jnp.where(is_interior, interior_log_fraction, log_fraction), multiplier


def e_project_onto_ball(
    request: ProjectionRequest, source: Array, ball_center: Array, radius: Array
) -> MatchResult:
    """Finds the last point q with KL(q‖center) ≤ ``radius`` on the e-geodesic to ``source``."""
    family, call = request.family, request.call
    unrounded_call = dataclasses.replace(call, dtype=source.dtype)
    center = ball_center
    if family.boundary is not None:
        # The result has the masks of both endpoints. Giving the center those of the source moves
        # it, so the KL of that move is subtracted from the radius.
        center = domain.copy_masks(family, source, center)
        source = domain.copy_masks(family, center, source)
        is_feasible = domain.is_in_domain(family, center)
        center = jnp.where(is_feasible, center, ball_center)
        source = jnp.where(is_feasible, source, ball_center)
        masking_kl = compute_kl(family, center, ball_center, unrounded_call, is_feasible)
        radius = jnp.where(is_feasible, radius - masking_kl, -1)

    def compute_path_kl(log_fraction: Array) -> Array:
        theta = _interpolate_segment(center, source, log_fraction)
        return compute_kl(family, theta, center, unrounded_call, call.is_valid)

    psi = family.log_partition
    if request.start is None:
        # Near the center the divergence is quadratic in s.
        squared_length = compute_second_derivative(psi, center, source - center)
        initial_fraction = jnp.sqrt(2 * radius / squared_length)
    else:
        # This recovers s exactly if `start` is on the geodesic.
        start = domain.copy_masks(family, center, request.start)
        eta_change = compute_gradient(psi, start) - compute_gradient(psi, center)
        initial_fraction = dot(start - center, eta_change) / dot(source - center, eta_change)

    root = _solve_fraction(request, compute_path_kl, radius, initial_fraction)
    log_fraction, multiplier = _attach_fraction_derivative(compute_path_kl, radius, root)
    last_iterate = _interpolate_segment(center, source, log_fraction)
    theta = jnp.where(has_converged(root.status), last_iterate, family.reference)
    return MatchResult(
        theta=theta,
        coordinates=multiplier,
        centered_theta=theta,
        status=root.status,
        num_steps=root.num_steps,
        last_iterate=last_iterate,
        residual=jnp.maximum(compute_path_kl(root.log_fraction) - radius, 0),
    )


def m_project_onto_ball(
    request: ProjectionRequest, source: SourceMoments, ball_center: Array, radius: Array
) -> MatchResult:
    """Finds the last point q with KL(center‖q) ≤ ``radius`` on the m-geodesic to ``source``."""
    family, means, member = request.family, source.means, source.member
    unrounded_call = dataclasses.replace(request.call, dtype=ball_center.dtype)
    center = means.recentering.forward(ball_center)
    center_eta = compute_gradient(family.log_partition, center)
    anchor = domain.replace_masks(family, ball_center if member is None else member)

    def match_path_point(log_fraction: Array, cached: SolverResult | None = None) -> MatchResult:
        """Converts the geodesic's η at s to θ. A ``cached`` result for that s skips the solve."""
        eta = _interpolate_segment(center_eta, means.values, log_fraction)
        target = dataclasses.replace(means, values=eta)
        return match_family(family, target, unrounded_call, anchor=anchor, solver_result=cached)

    def compute_path_kl(log_fraction: Array, cached: SolverResult | None = None) -> Array:
        match = match_path_point(log_fraction, cached)
        return compute_kl(family, center, match.centered_theta, unrounded_call, match.converged)

    initial_fraction = None
    if request.start is not None:
        # This recovers s exactly if `start` is on the geodesic.
        start = means.recentering.forward(request.start)
        theta_change = jnp.where(domain.is_masked(family, center), 0, start - center)
        eta_change = compute_gradient(family.log_partition, start) - center_eta
        full_eta_change = means.values - center_eta
        initial_fraction = dot(eta_change, theta_change) / dot(full_eta_change, theta_change)

    root = _solve_fraction(request, compute_path_kl, radius, initial_fraction)
    cached = match_path_point(lax.stop_gradient(root.log_fraction)).solver_result
    log_fraction, multiplier = _attach_fraction_derivative(
        lambda log_fraction: compute_path_kl(log_fraction, cached), radius, root
    )
    match = match_path_point(log_fraction, cached)

    theta, status = match.theta, match.status
    if member is not None:
        # A member inside the ball is returned unchanged, and its masks are not a `BOUNDARY`.
        theta = jnp.where(log_fraction == 0, member, theta)
        status = jnp.where(has_converged(status), np.int32(Status.SUCCESS), status)
    status = jnp.where(has_converged(root.status), status, root.status)
    residual = jnp.maximum(compute_path_kl(root.log_fraction, cached) - radius, 0)
    return MatchResult(
        theta=jnp.where(has_converged(status), theta, family.reference),
        coordinates=multiplier,
        centered_theta=match.centered_theta,
        status=status,
        num_steps=root.num_steps,
        last_iterate=jnp.where(has_converged(status), theta, match.last_iterate),
        residual=residual,
    )
