"""The remainder rule of logsumexp in float32: KL(P‖Q) = log(1 + Σ P (e^δ − 1 − δ)).

δ is q − p, centered under P. No term is negative, so the sum does not cancel, and an error in the
center has an effect of second order.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax.geometry.bregman import compute_bregman
from infogeo_jax.geometry.logits.pairs import LogitPair, subtract_weights
from infogeo_jax.geometry.logits.softmax import (
    SERIES_RADIUS,
    compute_exp_remainder,
    subtract_logits,
)
from infogeo_jax.numerics.reductions import sum_vector
from infogeo_jax.numerics.special.elementary import log1p
from infogeo_jax.numerics.special.logits import logsumexp

# From this many nats, ψ(q) − ψ(p) − η(p)·(q − p) does not cancel. Below it, e^δ does not overflow.
_MIN_DIRECT_VALUE = 4
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def _multiply_by_probabilities(pair: LogitPair, values: Array, factor: float) -> Array:
    """Computes ``factor`` · P · ``values``, also for huge ``values`` where P underflows."""
    scale = lax.rsqrt(pair.summary.p_total / factor)
    return (pair.p_weights * scale) * (values * scale)


def compute_value(pair: LogitPair) -> Array:
    """Computes KL(P‖Q), which is inf if q excludes a class in the support of p."""
    weights, total = pair.p_weights, pair.summary.p_total
    mean = sum_vector(weights * pair.differences) / total
    centered = pair.differences - mean
    series = weights * compute_exp_remainder(centered)
    subtracted = pair.q_weights * (pair.q_scale * jnp.exp(-mean)) - weights * (1 + centered)
    remainders = jnp.where(jnp.abs(centered) < SERIES_RADIUS, series, subtracted)

    # A large divergence is `offset` − `mean`. That mean may have overflowed, so the last sum
    # computes it again, halved so that rounding cannot overflow either.
    is_small = -mean < _MIN_DIRECT_VALUE
    half_products = _multiply_by_probabilities(pair, pair.differences, 0.5)
    term_sum = sum_vector(jnp.where(is_small, remainders, half_products))
    offset = pair.q_scale * (pair.summary.q_total / total) - 1
    large_value = jnp.minimum(offset - 2 * term_sum, _MAX_FLOAT32)
    # An excluded class makes the sum −inf, or NaN if its weight underflows.
    large_value = jnp.where(jnp.isfinite(term_sum), large_value, np.inf)
    return jnp.where(is_small, log1p(term_sum / total, check_domain=False), large_value)


def compute_p_gradient(pair: LogitPair) -> Array:
    """Computes −∇²ψ(p) (q − p). A logit of −inf in q counts as the most negative float32."""
    p, weights, total = pair.p, pair.p_weights, pair.summary.p_total
    q = pair.q._replace(logits=jnp.maximum(pair.q.logits, -_MAX_FLOAT32))
    # With 0 at the most probable class, centering does not cancel even if that class dominates.
    differences = subtract_logits(p, q, p.maximum, p.select_at_maximum(q.logits))
    differences = jnp.where(jnp.isfinite(differences), differences, 0)
    mean = sum_vector(weights * differences) / total
    small_gradient = weights * (1 / total) * (mean - differences)
    # Differences near the largest float32 are halved, so that centering does not overflow.
    half_mean = sum_vector(_multiply_by_probabilities(pair, differences, 0.5))
    half_mean = jnp.where(jnp.isfinite(mean), mean / 2, half_mean)
    large_gradient = _multiply_by_probabilities(pair, half_mean - differences / 2, 2)
    return jnp.where(jnp.abs(mean - differences) < 1, small_gradient, large_gradient)


def compute_q_gradient(pair: LogitPair) -> Array:
    """Computes Q − P."""
    difference = subtract_weights(
        pair.p_weights, pair.rescale_q_weights(), pair.compute_log_ratios()
    )
    return difference * (1 / pair.summary.p_total)


def compute_differentiable_value(accuracy: float, p: Array, q: Array) -> Array:
    """Computes KL(P‖Q) in the working precision, for finite logits."""
    return compute_bregman(accuracy, p.dtype, Partial(logsumexp), p, q, jnp.zeros((), p.dtype))
