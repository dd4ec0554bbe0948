"""The Kullback–Leibler divergence, the Jeffreys divergence and the cross-entropy."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.entropies import compute_member_entropy
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import mark_single_loop, pointwise
from infogeo_jax.geometry.bregman import compute_bregman
from infogeo_jax.geometry.factored import FactoredPoints
from infogeo_jax.geometry.logits.dispatch import compute_logit_kl, match_float32_logits
from infogeo_jax.numerics.reductions import is_true_elementwise


def get_mask_signs(family: Family, p: Array, q: Array) -> tuple[Array, Array]:
    """Returns the signs of the masked entries of p and of the infinite entries of q; 0 elsewhere.

    KL(p‖q) is infinite exactly if some nonzero sign of q differs from that of p, because q then
    gives probability 0 to outcomes in the support of p.
    """
    sign_p = jnp.where(domain.is_masked(family, p), jnp.sign(p), 0)
    sign_q = jnp.where(domain.is_infinite(family, q), jnp.sign(q), 0)
    return sign_p, sign_q


def compute_kl(
    family: Family,
    p: Array,
    q: Array,
    call: CallContext,
    is_valid: Array,
    *,
    finite_masks: bool = False,
) -> Array:
    """Computes KL(p‖q) for one pair.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters with surrogates for infinite entries, shape ``(d,)``.
        q: Natural parameters with surrogates for infinite entries, shape ``(d,)``.
        call: Supplies the accuracy and the dtype of the result.
        is_valid: Whether to compute the divergence.
        finite_masks: Whether to treat an infinity surrogate as a finite number, so that the result
            is large where it would be inf.

    Returns:
        A scalar of type ``call.dtype``; NaN unless ``is_valid``.
    """
    special_value = jnp.where(is_valid, jnp.zeros((), p.dtype), jnp.nan)
    if family.boundary is not None and not finite_masks:
        is_finite = is_true_elementwise(
            lambda sign_p, sign_q: (sign_q == 0) | (sign_p == sign_q), *get_mask_signs(family, p, q)
        )
        special_value += jnp.where(is_finite, 0, jnp.inf)
    psi = family.log_partition
    return compute_bregman(call.accuracy, call.dtype, psi, p, q, special_value)


def compute_unrounded_kl(
    family: Family, p: Array, q: Array, call: CallContext, *, finite_masks: bool = False
) -> Array:
    """Is ``compute_kl`` in the working precision, for a formula that combines several KLs.

    The result is 1 unless ``call.is_valid``, which keeps NaN out of that formula.
    """
    call = dataclasses.replace(call, dtype=p.dtype)
    kl = compute_kl(family, p, q, call, call.is_valid, finite_masks=finite_masks)
    return jnp.where(call.is_valid, kl, 1)


@pointwise(p="point", q="point")
@mark_single_loop
def kl_divergence(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Kullback–Leibler divergence KL(p‖q) = ψ(q) − ψ(p) − η(p)·(q − p).

    The terms are never subtracted: each operation in ψ contributes its own remainder, so the result
    stays accurate for close pairs and large parameters. It is never negative, and is 0 for equal
    points.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters of the distribution that the expectation is over, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The divergence in nats, shape ``(...)``. It is inf where q gives probability 0 to outcomes
        in the support of p. It is NaN where ``p`` or ``q`` is outside the domain, or where the
        curvatures of the terms of ψ cancel.

    Examples:
        >>> print(ig.kl_divergence(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]))
        2.0
    """
    if factored := FactoredPoints.from_call(family, call):
        return factored.compute_kl("p", "q")
    if (form := match_float32_logits(family, call)) is not None:
        return compute_logit_kl(family, form, call)
    value = compute_kl(family, p, q, call, call.is_valid)
    return call.mask_derivative(value, call.is_valid)


@pointwise(p="point", q="point")
@mark_single_loop
def jeffreys_divergence(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Jeffreys divergence KL(p‖q) + KL(q‖p).

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The divergence in nats, shape ``(...)``. It is inf where the supports differ, and NaN where
        either KL divergence is, as for ``p`` or ``q`` outside the domain.

    Examples:
        >>> print(ig.jeffreys_divergence(ig.families.normal(), [0.0, -0.5], [2.0, -0.5]))
        4.0
    """
    if factored := FactoredPoints.from_call(family, call):
        return factored.compute_kl("p", "q") + factored.compute_kl("q", "p")
    forward_kl = compute_unrounded_kl(family, p, q, call)
    return call.mask_result(forward_kl + compute_unrounded_kl(family, q, p, call))


@pointwise(p="point", q="point")
def cross_entropy(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the cross-entropy −E_p[log q], which is the entropy of p plus KL(p‖q).

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters of the distribution that the expectation is over, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The cross-entropy in nats, shape ``(...)``. It is inf where KL(p‖q) is, and NaN where either
        term is, as for ``p`` or ``q`` outside the domain.

    Raises:
        ValueError: If the base measure is not constant, and the family has neither
            ``expected_log_base_measure`` nor ``support``.

    Examples:
        >>> print(f"{ig.cross_entropy(ig.families.exponential(), [-0.5], [-1.0]):.4f}")
        2.0000
    """
    if (factored := FactoredPoints.from_call(family, call)) and factored.has_entropy:
        return factored.compute_cross_entropy("p", "q")
    entropy = compute_member_entropy(family, p)
    kl = compute_unrounded_kl(family, p, q, call)
    return call.mask_result(entropy + kl)
