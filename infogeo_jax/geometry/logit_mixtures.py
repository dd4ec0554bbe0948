"""The member with the means of a mixture, in closed form where ψ is a logsumexp or a softplus."""

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax.compiler.logsumexp_form import match_logsumexp
from infogeo_jax.compiler.softplus_form import is_softplus_sum
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.special.elementary import log, log1p
from infogeo_jax.numerics.special.logits import logaddexp, logsumexp

# Up to this log ratio of two probabilities, its exponential and the square of that are finite in
# float32.
_MAX_LOG_RATIO = 40


def _mix_logits(base: Array, other: Array, weight: Array, temperature: float = 1.0) -> Array:
    """Returns the logits of the mixture that gives ``other`` a ``weight`` of at most 1/2.

    They are ``base`` plus a step, whose error is small relative to that step.
    """
    offset = logsumexp(other / temperature) - logsumexp(base / temperature)
    log_ratios = (other - base) / temperature - offset
    is_large = log_ratios > _MAX_LOG_RATIO
    steps = log1p(weight * jnp.expm1(jnp.where(is_large, _MAX_LOG_RATIO, log_ratios)))
    # A mask in `base` would absorb its step.
    log_weight = log(jnp.where(weight > 0, weight, 1))
    direct = logaddexp(
        base / temperature + log1p(-weight), other / temperature + (log_weight - offset)
    )
    return jnp.where(is_large & (weight > 0), temperature * direct, base + temperature * steps)


def _mix_log_odds(base: Array, other: Array, weight: Array) -> Array:
    """Applies ``_mix_logits`` to one scalar log odds, which may be infinite in either direction."""

    def split_log_odds(x: Array) -> Array:
        return jnp.stack([jnp.where(x > 0, 0, x), jnp.where(x > 0, -x, 0)])

    logits = _mix_logits(split_log_odds(base), split_log_odds(other), weight)
    return logits[0] - logits[1]


def compute_logit_mixture(family: Family, p: Array, q: Array, weight: Array) -> Array | None:
    """Solves η(θ) = ``weight`` · η(p) + (1 − ``weight``) · η(q), for a weight in [0, 1].

    Returns:
        θ, or None unless ψ is an affine function of one logsumexp or of the softplus(θᵢ).
    """
    is_p_base = weight > 0.5
    base, other = jnp.where(is_p_base, p, q), jnp.where(is_p_base, q, p)
    other_weight = jnp.where(is_p_base, 1 - weight, weight)
    if (form := match_logsumexp(family.log_partition, family.reference)) is not None:
        return _mix_logits(base, other, other_weight, form.temperature)
    if is_softplus_sum(family.log_partition, family.reference):
        return jax.vmap(_mix_log_odds, (0, 0, None))(base, other, other_weight)
    return None
