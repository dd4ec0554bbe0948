"""The geodesics of the two flat connections: straight lines in θ and in η.

``t`` broadcasts against the batch axes: p and q of shape ``(n, 1, d)`` with t of shape
``(T,)`` give a grid of shape ``(n, T, d)``.
"""

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.solvers.moment_matching import MomentTarget, match_family

# Beyond this difference, the exponential of the smaller logit underflows in float64 relative to
# that of the larger, so the smaller acts as a mask.
_MAX_LOGIT_DIFFERENCE = 700


def interpolate_linearly(p: Array, q: Array, t: Array) -> Array:
    """Computes (1 − t) p + t q, exactly at t = 0, at t = 1 and where p equals q."""
    return jnp.where(t < 0.5, p + t * (q - p), q - (1 - t) * (q - p))


def match_interpolated_means(
    family: Family, p: Array, q: Array, t: Array, call: CallContext
) -> tuple[Array, Array]:
    """Solves η(θ) = (1 − t) η(p) + t η(q).

    Returns:
        θ, with surrogates for infinite entries, and whether the solver converged. If it did not,
        θ is the reference of the family.
    """
    psi = family.log_partition

    def interpolate_means(p: Array, q: Array) -> Array:
        return (1 - t) * compute_gradient(psi, p) + t * compute_gradient(psi, q)

    recentering = family.get_recentering(interpolate_means(p, q))
    # The means do not determine the null-space component of θ. It follows the e-geodesic, except
    # that an entry which one endpoint masks takes the value of the other endpoint.
    anchor = interpolate_linearly(p, q, t)
    if family.boundary is not None:
        anchor = jnp.where(jnp.abs(q - p) > _MAX_LOGIT_DIFFERENCE, jnp.maximum(p, q), anchor)
    centered_eta = interpolate_means(recentering.forward(p), recentering.forward(q))
    match = match_family(family, MomentTarget(centered_eta, recentering), call, anchor=anchor)
    # A probability that underflows at both endpoints need not be exactly 0 between them.
    has_underflow = domain.is_infinite(family, match.theta) & (t > 0) & (t < 1)
    return jnp.where(has_underflow, anchor, match.theta), match.converged


@pointwise(p="point", q="point", t="scalar")
def e_geodesic(family: Family, p: Array, q: Array, t: Array, *, call: CallContext) -> Array:
    """Evaluates the e-geodesic θ(t) = (1 − t) p + t q, which is straight in natural parameters.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters at t = 0, shape ``(..., d)``.
        q: Natural parameters at t = 1, shape ``(..., d)``.
        t: Times, shape ``(...)``, which may lie outside [0, 1]. The leading axes of all arguments
            broadcast.

    Returns:
        Natural parameters, shape ``(..., d)``, exactly ``p`` and ``q`` at the endpoints. They are
        NaN where ``p``, ``q`` or θ(t) is outside the domain, or ``t`` is not finite.

    Examples:
        >>> print(ig.e_geodesic(ig.families.normal(), [-2.0, -0.5], [2.0, -0.5], 0.5))
        [ 0.  -0.5]
    """

    def get_infinite_part(endpoint: Array, weight: Array) -> Array:
        # An infinite entry stays infinite at any nonzero weight.
        is_infinite = domain.is_infinite(family, endpoint) & (weight != 0)
        return jnp.where(is_infinite, endpoint * weight * jnp.inf, 0)

    infinite_part = sum([get_infinite_part(p, 1 - t), get_infinite_part(q, t)])
    is_common_mask = domain.is_infinite(family, p) & (p == q)
    infinite_part = jnp.where(is_common_mask, p * jnp.inf, infinite_part)
    constant_part = replace_value(jnp.zeros_like(p), infinite_part)
    theta = jnp.where(infinite_part == 0, interpolate_linearly(p, q, t), constant_part)
    return call.mask_result(
        theta, domain.is_in_domain(family, domain.replace_infinities(family, theta))
    )


@pointwise(p="point", q="point", t="scalar")
def m_geodesic(family: Family, p: Array, q: Array, t: Array, *, call: CallContext) -> Array:
    """Evaluates the m-geodesic η(t) = (1 − t) η(p) + t η(q), which is straight in mean parameters.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters at t = 0, shape ``(..., d)``.
        q: Natural parameters at t = 1, shape ``(..., d)``.
        t: Times, shape ``(...)``, which may lie outside [0, 1]. The leading axes of all arguments
            broadcast.

    Returns:
        Natural parameters, shape ``(..., d)``, exactly ``p`` and ``q`` at the endpoints. They are
        NaN where ``p`` or ``q`` is outside the domain, ``t`` is not finite, no member has the means
        η(t), or the solver does not converge.

    Examples:
        >>> print(ig.m_geodesic(ig.families.normal(), [-2.0, -0.5], [2.0, -0.5], 0.5))
        [ 0.  -0.1]
    """
    theta, converged = match_interpolated_means(family, p, q, t, call)
    theta = call.mask_result(domain.restore_infinities(family, theta), converged)
    endpoint = domain.restore_infinities(family, jnp.where(t == 1, q, p))
    is_endpoint = call.is_valid & ((t == 0) | (t == 1) | (p == q).all())
    return replace_value(theta, jnp.where(is_endpoint, endpoint, theta))
