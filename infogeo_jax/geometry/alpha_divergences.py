"""The Rényi, α-, Bhattacharyya and Hellinger divergences.

All are functions of the Jensen gap −log ∫ pʳ q¹⁻ʳ of ``jensen_gap.py``.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.geometry.jensen_gap import compute_scaled_gap
from infogeo_jax.numerics.special.logits import log_exprel


def safe_sqrt(square: Array) -> Array:
    """Computes √square, with gradient 0 instead of inf at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _compute_scaled_jensen_gap(
    family: Family, p: Array, q: Array, weight_p: Array, weight_q: Array, call: CallContext
) -> Array:
    """Calls ``compute_scaled_gap`` on the pair in the order in which p has the larger weight."""
    is_swapped = weight_p < 0.5
    p, q = jnp.where(is_swapped, q, p), jnp.where(is_swapped, p, q)
    return compute_scaled_gap(family, p, q, jnp.where(is_swapped, weight_p, weight_q), call)


def _scale_gap(factor: Array, gap: Array) -> Array:
    """Computes ``factor * gap``, without a NaN derivative where ``gap`` is inf."""
    return jnp.where(gap == np.inf, gap, factor * jnp.where(gap == np.inf, 0, gap))


@pointwise(p="point", q="point", order="scalar")
def renyi_divergence(
    family: Family, p: Array, q: Array, order: Array, *, call: CallContext
) -> Array:
    """Computes the Rényi divergence log ∫ p^order q^(1 − order) / (order − 1).

    It is smooth through its limit KL(p‖q) at order 1.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``.
        order: A finite order ≥ 0, shape ``(...)``. The leading axes of all arguments broadcast.

    Returns:
        The divergence in nats, shape ``(...)``. It is inf where the integral diverges or the
        supports are disjoint, and NaN where ``p`` or ``q`` is outside the domain or ``order`` is
        negative or not finite.

    Examples:
        >>> print(ig.renyi_divergence(ig.families.normal(), [0.0, -0.5], [2.0, -0.5], [0.5, 1, 3]))
        [1. 2. 6.]
    """
    # At order 0 only the support of p matters. This order is 0 to working precision, yet its
    # product with the infinity surrogate still acts as a mask.
    has_masks = domain.is_infinite(family, p).any()
    min_order = jnp.where(has_masks, domain.get_infinity_surrogate(p.dtype) ** -0.8, 0)
    weight = jnp.where(order == 0, order + min_order, order)
    gap = _compute_scaled_jensen_gap(family, p, q, weight, 1 - weight, call)
    return call.mask_result(_scale_gap(weight, gap), order >= 0)


@pointwise(p="point", q="point", alpha="scalar")
def alpha_divergence(
    family: Family, p: Array, q: Array, alpha: Array, *, call: CallContext
) -> Array:
    """Computes the α-divergence 4 / (1 − α²) · (1 − ∫ p^((1 − α)/2) q^((1 + α)/2)).

    It is smooth through its limits, KL(p‖q) at α = −1 and KL(q‖p) at α = 1.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``.
        alpha: The parameter α, shape ``(...)``. The leading axes of all arguments broadcast.

    Returns:
        The divergence, shape ``(...)``. For −1 < α < 1 it is at most 4 / (1 − α²); otherwise it is
        inf where the integral or the limiting KL diverges. It is NaN where ``p`` or ``q`` is
        outside the domain or ``alpha`` is not finite.

    Examples:
        >>> print(ig.alpha_divergence(ig.families.normal(), [0.0, -0.5], [2.0, -0.5], -1))
        2.0
    """
    weight_p, weight_q = (1 - alpha) / 2, (1 + alpha) / 2
    gap = _compute_scaled_jensen_gap(family, p, q, weight_p, weight_q, call)
    weight_product = weight_p * weight_q
    finite_gap = jnp.where(gap == np.inf, 0, gap)
    safe_product = jnp.where(weight_product > 0, weight_product, 1)
    supremum = jnp.where(weight_product > 0, 1 / safe_product, np.inf)
    # (1 − exp(−weight_product · gap)) / weight_product, in a form that is smooth at a weight of 0.
    value = finite_gap * jnp.exp(log_exprel(-weight_product * finite_gap))
    return call.mask_result(jnp.where(gap == np.inf, supremum, value))


def _compute_bhattacharyya(family: Family, p: Array, q: Array, call: CallContext) -> Array:
    """Computes −log ∫ √(p q) for one pair, in the working precision."""
    return compute_scaled_gap(family, p, q, jnp.full((), 0.5, p.dtype), call) / 4


@pointwise(p="point", q="point")
def bhattacharyya_distance(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Bhattacharyya distance −log ∫ √(p q).

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The distance in nats, shape ``(...)``. It is inf where the supports are disjoint, and NaN
        where ``p`` or ``q`` is outside the domain.

    Examples:
        >>> print(ig.bhattacharyya_distance(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]))
        0.5
    """
    return call.mask_result(_compute_bhattacharyya(family, p, q, call))


@pointwise(p="point", q="point")
def hellinger_distance(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Hellinger distance √(1 − ∫ √(p q)).

    Its gradient at p = q is 0.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The distance, in [0, 1], shape ``(...)``; NaN where ``p`` or ``q`` is outside the domain.

    Examples:
        >>> print(f"{ig.hellinger_distance(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]):.4f}")
        0.6273
    """
    squared_distance = -jnp.expm1(-_compute_bhattacharyya(family, p, q, call))
    return call.mask_result(safe_sqrt(squared_distance))
