"""The Jensen–Shannon divergence: the minimum over m of w KL(p‖m) + (1 − w) KL(q‖m).

The minimizer has the means w η(p) + (1 − w) η(q). Both terms are nonnegative, so their sum is as
accurate as each KL, and an error in m changes it only to second order. The same holds for its
gradient, provided that m is differentiated too: the derivative through m is 0 at the exact
minimizer, and elsewhere cancels the first-order error.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import BoolLike
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.geometry.divergences import compute_unrounded_kl
from infogeo_jax.geometry.jensen_gap import clip_masks
from infogeo_jax.geometry.logit_mixtures import compute_logit_mixture
from infogeo_jax.geometry.logits.dispatch import compute_logit_jensen_shannon, match_float32_logits
from infogeo_jax.geometry.paths import interpolate_linearly, match_interpolated_means


def _compute_mean_kl(
    family: Family, p: Array, q: Array, weight: Array, m: Array, call: CallContext
) -> Array:
    """Computes ``weight`` · KL(p‖m) + (1 − ``weight``) · KL(q‖m)."""
    # With finite masks, a term of weight 0 is 0 even if m excludes outcomes of its endpoint.
    kl_p, kl_q = (compute_unrounded_kl(family, x, m, call, finite_masks=True) for x in (p, q))
    return weight * kl_p + (1 - weight) * kl_q


def _minimize_mean_kl(
    family: Family, p: Array, q: Array, weight: Array, call: CallContext
) -> tuple[Array, BoolLike]:
    """Returns the divergence, and whether its minimizer was found."""
    if (mixture := compute_logit_mixture(family, p, q, weight)) is not None:
        # XLA may round the normalizers of equal points differently.
        mixture = replace_value(mixture, jnp.where((p == q).all(), p, mixture))
        return _compute_mean_kl(family, p, q, weight, mixture, call), True
    solution, converged = match_interpolated_means(family, q, p, weight, call)
    # The rounding of the means can exceed the distance between close points. Interpolation in θ
    # has an error of second order in that distance, and none for equal points or a weight of 0.
    interpolated = interpolate_linearly(q, p, weight)
    solution_value, interpolated_value = (
        _compute_mean_kl(*lax.stop_gradient((family, p, q, weight, m)), call)
        for m in (solution, interpolated)
    )
    # At a near tie, copies of the comparison in different fused loops could select different m.
    is_interpolated = lax.optimization_barrier(interpolated_value <= solution_value)
    is_interpolated, value = save_residuals(
        (is_interpolated, jnp.minimum(interpolated_value, solution_value))
    )
    m = replace_value(
        jnp.where(converged, solution, interpolated),
        jnp.where(is_interpolated, interpolated, solution),
    )
    value = replace_value(_compute_mean_kl(family, p, q, weight, m, call), value)
    return value, (converged | (value == 0)) & ~jnp.isnan(value)


@pointwise(p="point", q="point", weight="scalar")
def jensen_shannon_divergence(
    family: Family, p: Array, q: Array, weight: Array | float = 0.5, *, call: CallContext
) -> Array:
    """Computes the Jensen–Shannon divergence w KL(p‖m) + (1 − w) KL(q‖m), where w is ``weight``.

    The member m has the mean parameters w η(p) + (1 − w) η(q). For a categorical or Bernoulli
    family it is the mixture w p + (1 − w) q, which gives the usual definition. For other families
    it is the member nearest to that mixture.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``.
        weight: The weight of ``p``, in [0, 1], shape ``(...)``. The leading axes of all arguments
            broadcast.

    Returns:
        The divergence in nats, shape ``(...)``. It is finite even if the supports are disjoint, and
        0 for equal points or a ``weight`` of 0 or 1. It is NaN where ``p`` or ``q`` is outside the
        domain, ``weight`` is outside [0, 1], or no member m is found.

    Examples:
        >>> bernoulli = ig.families.bernoulli()
        >>> print(f"{ig.jensen_shannon_divergence(bernoulli, [-jnp.inf], [jnp.inf]):.4f}")
        0.6931
    """
    if (form := match_float32_logits(family, call)) is not None:
        return compute_logit_jensen_shannon(family, form, call)
    weight = jnp.asarray(weight)
    is_valid_weight = (weight >= 0) & (weight <= 1)
    weight = jnp.where(is_valid_weight, weight, 0.5)
    call = dataclasses.replace(call, is_valid=call.is_valid & is_valid_weight)
    p, q = clip_masks(family, p), clip_masks(family, q)
    return call.mask_result(*_minimize_mean_kl(family, p, q, weight, call))
