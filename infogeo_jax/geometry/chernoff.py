"""The Chernoff point: the point of an e-geodesic with equal KL divergences to both endpoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.status import has_converged
from infogeo_jax.geometry.divergences import compute_unrounded_kl
from infogeo_jax.geometry.jensen_gap import clip_masks
from infogeo_jax.numerics.derivatives import compute_second_derivative
from infogeo_jax.solvers.options import DEFAULT_SOLVER_OPTIONS
from infogeo_jax.solvers.radius import attach_radius_derivative, solve_radius_equation

# The upper end of the search. The fraction is measured from the nearer endpoint, so it is at most
# 1/2, strictly inside the bracket.
_MAX_FRACTION = 0.75
# If the relative change in the second derivative of ψ along the segment is below this, a
# first-order expansion gives the fraction.
_MAX_CURVATURE_CHANGE = 1e-4


class _ChernoffResult(NamedTuple):
    """The Chernoff point and information of one pair, before failures become NaN."""

    point: Array
    information: Array
    converged: Array


def _order_endpoints(family: Family, p: Array, q: Array) -> tuple[Array, Array]:
    """Returns the pair with the endpoint that is nearer in θ to the Chernoff point first."""
    psi = family.log_partition
    forward = family.get_recentering_at((p + q) / 2).forward
    centered_p, centered_q = lax.stop_gradient((forward(p), forward(q)))
    midpoint = (centered_p + centered_q) / 2
    linear_term = jax.jvp(psi, (midpoint,), (centered_q - centered_p,))[1]
    # The left side is KL(midpoint‖p) − KL(midpoint‖q).
    is_swapped = psi(centered_p) - psi(centered_q) + linear_term < 0
    return jnp.where(is_swapped, q, p), jnp.where(is_swapped, p, q)


def _solve_chernoff(family: Family, p: Array, q: Array, call: CallContext) -> _ChernoffResult:
    """Solves KL(c‖p) = KL(c‖q) for the point c = p + fraction · (q − p)."""
    psi = family.log_partition
    p, q = _order_endpoints(family, clip_masks(family, p), clip_masks(family, q))

    probes = jnp.stack([p, (p + q) / 2, q])
    curvatures = jax.vmap(lambda theta: compute_second_derivative(psi, theta, q - p))(probes)
    is_constant = jnp.abs(curvatures - curvatures[1]) <= _MAX_CURVATURE_CHANGE * curvatures[1]
    is_quadratic = is_constant.all() & ((curvatures[1] > 0) | (p == q).all())

    def compute_endpoint_kls(fraction: Array) -> list[Array]:
        point = p + fraction * (q - p)
        return [compute_unrounded_kl(family, point, end, call, finite_masks=True) for end in (p, q)]

    def compute_kl_ratio(log_fraction: Array) -> Array:
        """Computes KL(c‖p) / KL(c‖q). ``log_fraction`` is relative to ``_MAX_FRACTION``."""
        fraction = jnp.where(is_quadratic, 0.5, _MAX_FRACTION * jnp.exp(log_fraction))
        kl_to_p, kl_to_q = compute_endpoint_kls(fraction)
        return kl_to_p / jnp.where(is_quadratic, 1, kl_to_q)

    target_ratio = jnp.ones((), p.dtype)
    initial_guess = target_ratio * 0.5 / _MAX_FRACTION  # The midpoint.
    is_active = call.is_valid & ~is_quadratic
    root = solve_radius_equation(
        compute_kl_ratio, target_ratio, initial_guess, is_active, call, DEFAULT_SOLVER_OPTIONS
    )
    has_root = ~is_quadratic & has_converged(root.status)
    log_fraction = attach_radius_derivative(
        compute_kl_ratio, target_ratio, jnp.where(has_root, root.log_fraction, -1), has_root
    )
    curvature_change = curvatures[2] - curvatures[0]
    safe_curvature = jnp.where(is_quadratic & (curvatures[1] > 0), curvatures[1], np.inf)
    first_order_shift = curvature_change / (24 * safe_curvature)
    fraction = jnp.where(has_root, _MAX_FRACTION * jnp.exp(log_fraction), 0.5 + first_order_shift)

    # This weighted mean is stationary in the fraction, so an error there is of second order here.
    kl_to_p, kl_to_q = compute_endpoint_kls(fraction)
    information = (1 - fraction) * kl_to_p + fraction * kl_to_q
    point = p + fraction * (q - p)
    # Interpolation scales an infinity surrogate that only one endpoint has. Restore it to ±inf.
    is_unscaled = domain.is_infinite(family, point) | ~domain.is_masked(family, point)
    is_infinite = ~is_unscaled & (domain.is_infinite(family, p) | domain.is_infinite(family, q))
    point = jnp.where(is_infinite, jnp.where(point < 0, -np.inf, np.inf), point)
    combined_masks = jnp.where(domain.is_infinite(family, p), p, q)
    return _ChernoffResult(
        point=domain.restore_infinities(family, point),
        information=domain.restore_infinite_value(family, combined_masks, information),
        converged=is_quadratic | has_root,
    )


@pointwise(p="point", q="point")
def chernoff_point(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Finds the point c on the e-geodesic from p to q with KL(c‖p) = KL(c‖q).

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The natural parameters of c, shape ``(..., d)``. They are NaN where ``p`` or ``q`` is
        outside the domain, their supports are disjoint, or the solver does not converge.

    Examples:
        >>> print(ig.chernoff_point(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]))
        [ 1.  -0.5]
    """
    result = _solve_chernoff(family, p, q, call)
    return call.mask_result(result.point, result.converged & (result.information < np.inf))


@pointwise(p="point", q="point")
def chernoff_information(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Chernoff information, the maximum of −log ∫ pʳ q¹⁻ʳ over 0 ≤ r ≤ 1.

    It equals the KL divergence from the Chernoff point to either ``p`` or ``q``.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The information in nats, shape ``(...)``. It is inf where the supports are disjoint, and NaN
        where ``p`` or ``q`` is outside the domain or the solver does not converge.

    Examples:
        >>> print(ig.chernoff_information(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]))
        0.5
    """
    result = _solve_chernoff(family, p, q, call)
    return call.mask_result(result.information, result.converged | (result.information == np.inf))
