"""The probabilities and log ratios of two softmax distributions, from which divergences follow."""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import RECOMPUTE_SENTINEL, recompute_flagged
from infogeo_jax._jax.precision import get_active_dtype
from infogeo_jax.core.domain import MASK_THRESHOLD
from infogeo_jax.geometry.logits.softmax import (
    SERIES_RADIUS,
    Softmax,
    compute_exp_remainder,
    subtract_logits,
)
from infogeo_jax.numerics.reductions import sum_vector
from infogeo_jax.numerics.special.elementary import log

# Replaces the log ratio of a class whose logit is −inf. It is far outside the radius of the series.
UNDEFINED_LOG_RATIO = 64.0
# In a row of finite masks, a logit of this multiple of the maximum is over 1,000 below it.
_NEGLIGIBLE_MASK_RATIO = 1 + 2**-16
# A smaller logarithm of the ratio of two sums of weights may be mostly rounding error.
_MIN_SIGNIFICANT_LOG = 2**-14
# The error of a long sum of differences of weights is about 3e-9 of the sum of their magnitudes.
_MAX_CANCELLATION = 2**10


class PairSummary(NamedTuple):
    """The reductions over a pair of logits, given which a ``LogitPair`` is elementwise.

    Attributes:
        p_maximum: The largest logit of p.
        q_maximum: The largest logit of q.
        p_total: The sum of the weights of p; NaN if p is invalid.
        q_total: The same for q.
        log_peak_ratio: log(max P / max Q), with a small relative error for close pairs.
    """

    p_maximum: Array
    q_maximum: Array
    p_total: Array
    q_total: Array
    log_peak_ratio: Array

    @property
    def is_valid(self) -> Array:
        return jnp.isfinite(self.p_total + self.q_total)


def subtract_weights(p_weights: Array, q_weights: Array, log_ratios: Array) -> Array:
    """Computes ``q_weights`` − ``p_weights`` without cancellation, given the log of their ratio."""
    series = p_weights * (log_ratios + compute_exp_remainder(log_ratios))
    return jnp.where(jnp.abs(log_ratios) < SERIES_RADIUS, series, q_weights - p_weights)


def _compute_differences(p: Softmax, q: Softmax, center: Array) -> Array:
    """Computes log((Q / max Q) / (P / max P)) − ``center``, with the limits of ``LogitPair``."""
    differences = subtract_logits(p, q, p.maximum, q.maximum, center)
    is_in_support = p.logits > jnp.minimum(-MASK_THRESHOLD, p.maximum * _NEGLIGIBLE_MASK_RATIO)
    limits = jnp.where(is_in_support, np.float32(-np.inf), np.float32(UNDEFINED_LOG_RATIO))
    return jnp.where(jnp.isnan(differences), limits, differences)


def _has_canceled(changes: Array, peak_probability: Array) -> Array:
    """Returns whether the sum of ``changes``, a multiple of Q − P, is too inaccurate for Q − P.

    The entry of a dominant class is minus the sum of all others. If many of those gain and lose
    nearly equal mass, their rounding errors add up to more than the largest entry allows.
    """
    largest_change = jnp.maximum(changes.max(), peak_probability * jnp.abs(changes.sum()))
    return peak_probability * jnp.abs(changes).sum() > _MAX_CANCELLATION * largest_change


def _compute_log_peak_ratio_in_float64(temperature: float, p: Array, q: Array) -> Array:
    p_terms, q_terms = (jnp.exp((x.astype(np.float64) - x.max()) / temperature) for x in (p, q))
    return jnp.log1p((q_terms - p_terms).sum() / p_terms.sum()).astype(np.float32)


class LogitPair(NamedTuple):
    """Two distributions P and Q over d classes.

    Attributes:
        p: The first distribution.
        q: The second distribution.
        summary: Their reductions.
        p_weights: P · ``summary.p_total``, shape ``(d,)``.
        q_weights: Q · ``summary.q_total``, shape ``(d,)``.
        differences: log(Q / P) + ``offset``, shape ``(d,)``. An entry is −inf if q excludes a class
            in the support of p, and ``UNDEFINED_LOG_RATIO`` for another logit of −inf.
        offset: A number near 0. Only a further pass determines it, which not every result needs.
        q_scale: The factor that makes ``q_weights`` equal ``p_weights`` · exp(``differences``).
    """

    p: Softmax
    q: Softmax
    summary: PairSummary
    p_weights: Array
    q_weights: Array
    differences: Array
    offset: Array
    q_scale: Array

    @classmethod
    def from_logits(cls, p_logits: Array, q_logits: Array, temperature: float) -> Self:
        """Returns the pair for logits whose dtype has at most 32 bits."""
        may_cancel = p_logits.size > _MAX_CANCELLATION and get_active_dtype() == np.float64
        if may_cancel:
            # The maximum and the float64 path then read one copy of a chunk, and not one each.
            p_logits, q_logits = map(lax.optimization_barrier, (p_logits, q_logits))
        p, q = (Softmax.from_logits(logits, temperature) for logits in (p_logits, q_logits))
        p_weights, q_weights = p.compute_weights(p.logits), q.compute_weights(q.logits)
        p_total, q_total = sum_vector(p_weights), sum_vector(q_weights)
        peak_scale = p.compute_weights(p.maximum) / q.compute_weights(q.maximum)
        center = log(peak_scale * (q_total / p_total), check_domain=False)
        # Otherwise the difference at the maximum stays exactly 0, which saturated pairs need.
        is_significant = jnp.abs(center) > _MIN_SIGNIFICANT_LOG
        center = jnp.where(is_significant, center, 0)
        q_scale = jnp.where(is_significant, p_total / q_total, peak_scale)
        differences = _compute_differences(p, q, center)
        changes = subtract_weights(p_weights, q_weights * q_scale, differences)
        excess = sum_vector(changes) / p_total
        offset = excess * (1 - excess / 2)  # log(1 + excess)
        log_peak_ratio = center + offset
        if may_cancel:
            has_canceled = _has_canceled(changes, p.compute_weights(p.maximum) / p_total)
            flagged = jnp.where(has_canceled, RECOMPUTE_SENTINEL, log_peak_ratio)
            recompute = functools.partial(_compute_log_peak_ratio_in_float64, temperature)
            log_peak_ratio = recompute_flagged(flagged, recompute, p_logits, q_logits)
        summary = PairSummary(p.maximum, q.maximum, p_total, q_total, log_peak_ratio)
        return cls(p, q, summary, p_weights, q_weights, differences, offset, q_scale)

    @classmethod
    def from_summary(
        cls, p_logits: Array, q_logits: Array, temperature: float, summary: PairSummary
    ) -> Self:
        """Returns the pair for float32 logits, without repeating the reductions of ``summary``."""
        p = Softmax(p_logits, summary.p_maximum, temperature)
        q = Softmax(q_logits, summary.q_maximum, temperature)
        weights = p.compute_weights(p_logits), q.compute_weights(q_logits)
        differences = _compute_differences(p, q, summary.log_peak_ratio)
        q_scale = summary.p_total / summary.q_total
        return cls(p, q, summary, *weights, differences, jnp.zeros_like(q_scale), q_scale)

    def compute_log_ratios(self) -> Array:
        """Computes log(Q / P)."""
        return self.differences - self.offset

    def rescale_q_weights(self) -> Array:
        """Computes Q · ``summary.p_total``, which is on the scale of ``p_weights``."""
        return self.q_weights * (self.summary.p_total / self.summary.q_total)
