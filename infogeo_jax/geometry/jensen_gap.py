"""The Jensen gap −log ∫ p¹⁻ˢ qˢ = (1 − s) ψ(p) + s ψ(q) − ψ(m), where m = p + s (q − p).

Of the three collinear points, take the middle one. The gap is a positively weighted sum of the KL
divergences from it to the other two, so it is as accurate as they are. Its gradients in p and in q
are the mean differences (1 − s) (η(p) − η(m)) and s (η(q) − η(m)).

Throughout, ``weight`` is s ≤ 1/2, the gap is divided by s (1 − s), ``psi`` is the closure-converted
ψ, and ``accuracy`` is the target relative error.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.bregman import compute_bregman, subtract_means
from infogeo_jax.geometry.divergences import get_mask_signs
from infogeo_jax.numerics.derivatives import compute_second_derivative
from infogeo_jax.numerics.reductions import dot

# Only a weight below this can put m so close to p that rounding dominates their difference.
_MAX_EXPANSION_WEIGHT = 1e-2
# A second derivative of ψ whose relative change over a step is below this is treated as linear.
_MAX_CURVATURE_CHANGE = 1e-4
# This power of the machine epsilon replaces a weight of 0 in a difference quotient.
_ZERO_WEIGHT_EXPONENT = 4
# A gap within this factor of the infinity surrogate comes from a mask, and represents inf.
_SURROGATE_MARGIN = 2**20


class _Segment(NamedTuple):
    """The arguments of the gap, or their tangents. The point m is in the domain of ψ."""

    psi: Partial
    p: Array
    q: Array
    weight: Array

    def interpolate_point(self) -> Array:
        """Returns m."""
        return self.p + self.weight * (self.q - self.p)


def clip_masks(family: Family, theta: Array) -> Array:
    """Clips masks such as ``finfo.min`` to the infinity surrogate, which can be extrapolated."""
    return theta if family.boundary is None else domain.clip_to_surrogate(theta)


def _expand_near_term(segment: _Segment, near_term: Array) -> Array:
    """Replaces the KL between p and m, over ``weight``, by its series if the step is short.

    The two have the same value. But the rounding of m corrupts the derivative of the quotient in
    ``weight``, and its second derivatives cancel.
    """
    psi, p, q, weight = segment
    is_weight_small = jnp.abs(weight) < _MAX_EXPANSION_WEIGHT

    def expand_term(near_term: Array) -> Array:
        # For a linear curvature, the KL is half its value a third of the way along.
        fractions = np.array([0, 1 / 3, 2 / 3, 1], p.dtype)[:, None]
        points = p[None] + fractions * (jnp.where(is_weight_small, weight, 0) * (q - p))[None]
        curvatures = jax.vmap(lambda theta: compute_second_derivative(psi, theta, q - p))(points)
        is_linear = jnp.abs(curvatures[3] - curvatures[0]) <= _MAX_CURVATURE_CHANGE * curvatures[0]
        expansion = weight / 2 * jnp.where(weight < 0, curvatures[1], curvatures[2])
        return jnp.where(is_weight_small & is_linear, expansion, near_term)

    return lax.cond(reduce_any_across_vmap(is_weight_small), expand_term, lambda x: x, near_term)


def _sum_kls(accuracy: float, segment: _Segment, *, is_smooth: bool = True) -> Array:
    """Computes the gap. Only if ``is_smooth`` are all its derivatives accurate at a weight of 0."""
    psi, p, q, weight = segment
    m, is_extrapolated = segment.interpolate_point(), weight < 0
    middle, outer = jnp.where(is_extrapolated, p, m), jnp.where(is_extrapolated, m, p)
    far_kl, near_kl = (
        compute_bregman(accuracy, p.dtype, psi, middle, end, jnp.zeros_like(weight))
        for end in (q, outer)
    )
    near_term = near_kl / jnp.where(weight == 0, 1, weight)
    if is_smooth:
        near_term = _expand_near_term(segment, near_term)
    return far_kl / (1 - weight) + jnp.where(is_extrapolated, -near_term / (1 - weight), near_term)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _compute_p_gradient(accuracy: float, segment: _Segment) -> Array:
    """Computes (η(p) − η(m)) / ``weight``, which is −∇²ψ(p) (q − p) at a weight of 0."""
    psi, p, q, weight = segment
    weight = jnp.where(weight == 0, np.finfo(p.dtype).eps ** _ZERO_WEIGHT_EXPONENT, weight)
    # With p as the origin, the step to m is exact, although the rounded m may equal p.
    shifted_psi = convert_closure(lambda step: psi(p + step), p)
    return -subtract_means(accuracy, shifted_psi, jnp.zeros_like(p), weight * (q - p)) / weight


@_compute_p_gradient.defjvp
def _compute_p_gradient_jvp(
    accuracy: float, primals: tuple[_Segment], tangents: tuple[_Segment]
) -> tuple[Array, Array]:
    def differentiate_sum(segment: _Segment) -> Array:
        return jax.grad(lambda p: _sum_kls(accuracy, segment._replace(p=p)))(segment.p)

    return _compute_p_gradient(accuracy, *primals), jax.jvp(differentiate_sum, primals, tangents)[1]


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _attach_derivatives(accuracy: float, gap: Array, segment: _Segment) -> Array:
    """Returns ``gap``, with its derivatives in ``segment``."""
    return gap


def _attach_derivatives_jvp(
    accuracy: float, primals: tuple[Array, _Segment], tangents: tuple[Array, _Segment]
) -> tuple[Array, Array]:
    (gap, segment), (_, segment_dot) = primals, tangents
    psi, _, q, weight = segment
    tangent = jnp.zeros_like(gap)
    if not isinstance(segment_dot.p, SymbolicZero):
        tangent += dot(_compute_p_gradient(accuracy, segment), segment_dot.p)
    if not isinstance(segment_dot.q, SymbolicZero):
        mean_difference = subtract_means(accuracy, psi, segment.interpolate_point(), q)
        tangent += dot(mean_difference, segment_dot.q) / (1 - weight)
    for name in ("psi", "weight"):
        if (field_dot := instantiate_tangents(getattr(segment_dot, name))) is not None:
            tangent += jax.jvp(
                lambda fields: _sum_kls(accuracy, segment._replace(**fields)),
                ({name: getattr(segment, name)},),
                ({name: field_dot},),
            )[1]
    return _attach_derivatives(accuracy, *primals), tangent


_attach_derivatives.defjvp(_attach_derivatives_jvp, symbolic_zeros=True)


def compute_scaled_gap(
    family: Family, p: Array, q: Array, weight: Array, call: CallContext
) -> Array:
    """Computes −log ∫ p^(1 − weight) q^weight, divided by ``weight * (1 - weight)``.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters with surrogates for infinite entries, shape ``(d,)``.
        q: Natural parameters with surrogates for infinite entries, shape ``(d,)``.
        weight: A scalar of at most 1/2, which may be negative. At 0, the result is KL(p‖q).
        call: Supplies the accuracy and the validity of the batch element.

    Returns:
        A scalar in the working precision. It is inf where the integral diverges or is 0, and 1
        unless ``call.is_valid``.
    """
    segment = _Segment(family.log_partition, clip_masks(family, p), clip_masks(family, q), weight)
    is_infinite = (weight < 0) & ~domain.is_in_domain(family, segment.interpolate_point())
    if family.boundary is not None:
        sign_p, sign_q = get_mask_signs(family, segment.p, segment.q)
        is_infinite |= (weight <= 0) & ((sign_q != 0) & (sign_p != sign_q)).any()
    segment = segment._replace(weight=jnp.where(is_infinite, 0, weight))
    gap = _sum_kls(call.accuracy, lax.stop_gradient(segment), is_smooth=False)
    # The backward pass reads the saved value, and so does not compute the divergences again.
    gap = save_residuals(jnp.where(call.is_valid & ~is_infinite, gap, 1))
    if family.boundary is not None:
        # For disjoint supports, the gap has the magnitude of the infinity surrogate.
        has_masks = domain.is_infinite(family, jnp.stack([segment.p, segment.q])).any()
        max_finite_gap = domain.get_infinity_surrogate(p.dtype) / _SURROGATE_MARGIN
        is_infinite |= has_masks & (gap > max_finite_gap)
    gap = _attach_derivatives(call.accuracy, gap, segment)
    return jnp.where(is_infinite, np.inf, attach_nan_derivative(gap, ~jnp.isnan(gap), []))
