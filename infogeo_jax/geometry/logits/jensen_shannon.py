"""The Jensen–Shannon divergence w KL(P‖M) + (1 − w) KL(Q‖M) of logits, in float32.

M is the mixture w P + (1 − w) Q. Throughout, ``p_share`` is w and ``q_share`` is 1 − w, each
rounded to float32 separately so that both have a small relative error.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.geometry.logits import kl
from infogeo_jax.geometry.logits.pairs import LogitPair
from infogeo_jax.geometry.logits.softmax import (
    SERIES_RADIUS,
    Softmax,
    compute_exp_remainder,
    subtract_logits,
)
from infogeo_jax.numerics.reductions import sum_vector
from infogeo_jax.numerics.special.elementary import log
from infogeo_jax.numerics.special.logits import logsumexp, weighted_logsumexp

_FLOAT32 = np.finfo(np.float32)


class _Component(NamedTuple):
    """One of the two distributions of the mixture.

    Attributes:
        softmax: The distribution.
        total: The sum of ``softmax.compute_weights`` over its classes.
        weights: Its probabilities, times a factor that both components share.
        share: Its weight in the mixture.
    """

    softmax: Softmax
    total: Array
    weights: Array
    share: Array


def _split_weight(weight: Array) -> tuple[Array, Array]:
    return weight.astype(np.float32), (1 - weight).astype(np.float32)


def _compute_log(x: Array, excess: Array) -> Array:
    """Computes the log of a positive, finite ``x``, from ``excess`` = x − 1 if that is small."""
    is_near_one = jnp.abs(excess) < 0.5
    x = jnp.where(is_near_one, 1 + excess, x)
    # The rounding error of 1 + `excess`, times an approximation to 1 / x.
    correction = (excess - (x - 1)) * (2 - x)
    return log(x, check_domain=False) + jnp.where(is_near_one, correction, 0)


def _compute_log_mixture(
    base_share: Array, other_share: Array, other_term: Array, log_ratio: Array
) -> Array:
    """Computes log(``base_share`` + ``other_term``), for two shares that sum to 1.

    ``other_term`` is ``other_share`` · exp(``log_ratio``). It is given separately because either
    factor may be out of range. If it is NaN or inf, the result is finite but unspecified.
    """
    series = other_share * (log_ratio + compute_exp_remainder(log_ratio))
    other_term = jnp.where(other_term < _FLOAT32.max, other_term, _FLOAT32.max)
    excess = jnp.where(jnp.abs(log_ratio) < SERIES_RADIUS, series, other_term - other_share)
    return _compute_log(base_share + other_term + _FLOAT32.tiny, excess)


def compute_value(pair: LogitPair, weight: Array) -> Array:
    """Computes the divergence as a sum of nonnegative terms."""
    p_share, q_share = _split_weight(weight)
    p_terms, q_terms = p_share * pair.p_weights, q_share * pair.rescale_q_weights()
    log_ratios = pair.compute_log_ratios()
    # One logarithm, relative to the larger term of the mixture, gives both log(M / P) and
    # log(M / Q) without cancellation.
    is_p_base = p_terms > q_terms
    base_share = jnp.where(is_p_base, p_share, q_share)
    other_share = jnp.where(is_p_base, q_share, p_share)
    base_terms = jnp.where(is_p_base, p_terms, q_terms)
    other_terms = jnp.where(is_p_base, q_terms, p_terms)
    log_ratios = jnp.where(is_p_base, log_ratios, -log_ratios)
    base_logs = _compute_log_mixture(
        base_share, other_share, base_share * (other_terms / base_terms), log_ratios
    )
    other_logs = base_logs - log_ratios
    is_close = jnp.abs(log_ratios) < SERIES_RADIUS
    # Over both components, the first two terms of eˣ − 1 − x sum to 0.
    base_factors = jnp.where(is_close, compute_exp_remainder(base_logs), -base_logs)
    other_factors = jnp.where(is_close, compute_exp_remainder(other_logs), -other_logs)
    terms = base_terms * base_factors + jnp.where(other_terms > 0, other_terms * other_factors, 0)
    return sum_vector(terms) / pair.summary.p_total


def _compute_gradient(base: _Component, other: _Component, total: Array) -> Array:
    """Computes the gradient in the logits of ``base``, which is −share · ∇²ψ log(M / base).

    Relative to its value at the most probable class, log(M / base) is again the log of a mixture,
    whose shares are those of the two components in that class. So centering it does not cancel,
    even if the supports barely overlap.
    """
    base_pivot = base.softmax.maximum
    other_pivot = base.softmax.select_at_maximum(other.softmax.logits)
    # XLA may turn a quotient of quotients into one of products, which would overflow.
    pivot_ratio = (base.total / other.total) * (
        other.softmax.compute_weights(other_pivot) / base.softmax.compute_weights(base_pivot)
    )
    scale = 1 / (base.share + other.share * pivot_ratio + _FLOAT32.tiny)
    logs = _compute_log_mixture(
        base.share * scale,
        other.share * pivot_ratio * scale,
        other.share * scale * (other.weights / base.weights),
        subtract_logits(base.softmax, other.softmax, base_pivot, other_pivot),
    )
    mean = sum_vector(base.weights * logs) / total
    return (base.share * base.weights) * (mean - logs) * (1 / total)


def _get_components(pair: LogitPair, weight: Array) -> tuple[_Component, _Component]:
    p_share, q_share = _split_weight(weight)
    return (
        _Component(pair.p, pair.summary.p_total, pair.p_weights, p_share),
        _Component(pair.q, pair.summary.q_total, pair.rescale_q_weights(), q_share),
    )


def compute_p_gradient(pair: LogitPair, weight: Array) -> Array:
    """Computes the gradient in the logits of p."""
    p, q = _get_components(pair, weight)
    return _compute_gradient(p, q, pair.summary.p_total)


def compute_q_gradient(pair: LogitPair, weight: Array) -> Array:
    """Computes the gradient in the logits of q."""
    p, q = _get_components(pair, weight)
    return _compute_gradient(q, p, pair.summary.p_total)


def compute_differentiable_value(accuracy: float, p: Array, q: Array, weight: Array) -> Array:
    """Computes the divergence in the working precision, for finite logits."""
    log_probabilities = jnp.stack([p - logsumexp(p), q - logsumexp(q)])
    shares = jnp.stack([weight, 1 - weight])
    mixture, _ = weighted_logsumexp(
        log_probabilities, jnp.broadcast_to(shares[:, None], (2, len(p)))
    )
    compute_kl = functools.partial(kl.compute_differentiable_value, accuracy)
    return shares @ jax.vmap(compute_kl, (0, None))(log_probabilities, mixture)
