"""The remainder kernels of ``softplus`` and ``logsumexp``."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.compiler.remainders.composition import RemainderRule
from infogeo_jax.compiler.remainders.elementary import (
    EXP_SERIES_RADIUS,
    compute_log_ratio,
    evaluate_exp_series,
    subtract_exponentials,
)
from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.numerics.reductions import find_maximum, sum_vector
from infogeo_jax.numerics.special.elementary import log, log1p

# Up to this logit at the end, the exponentials below neither overflow nor cancel.
_MAX_PIVOT_LAG = 1.0


@jax.jit
def _expand_softplus(x: Pair) -> tuple[Array, Array]:
    """Returns the remainder of softplus, and the difference of its derivative."""
    # softplus(x) and softplus(−x) differ by a linear term, so the start can be made negative.
    sign = jnp.where(x.start > 0, -1, 1).astype(x.start.dtype)
    start, end, difference = (sign * part for part in x)
    start_odds, end_tail = jnp.exp(start), jnp.exp(-jnp.abs(end))
    is_crossing = end > 0
    is_far = is_crossing & (difference >= EXP_SERIES_RADIUS)
    end_odds = jnp.where(is_crossing, 1 / end_tail, end_tail)
    odds_difference, odds_remainder = subtract_exponentials(start_odds, end_odds, difference)
    complement = 1 / (1 + start_odds)
    excess = jnp.where(is_far, end_tail - start_odds, odds_difference) * complement
    ratio = compute_log_ratio(1 + jnp.where(is_far, end_tail, end_odds), 1 + start_odds, excess)
    far_remainder = end + ratio.value - start_odds * complement * difference
    remainder = jnp.where(is_far, far_remainder, odds_remainder * complement - ratio.gap)
    end_probability = 1 / (1 + end_tail)
    slope_difference = jnp.where(
        is_far, end_probability - start_odds * complement, excess / (1 + end_odds)
    )
    return remainder, sign * slope_difference


def _subtract_logits(a: Pair, b: Pair) -> Pair:
    """Returns the pair of a − b, on which log(eᵃ + eᵇ) depends apart from a linear term."""
    start, end = (jnp.where(x == y, 0, x - y) for x, y in zip(a[:2], b[:2], strict=True))
    return Pair(start, end, a.difference - b.difference)


def _subtract_logaddexp_gradients(a: Pair, b: Pair) -> list[Array]:
    _, slope_difference = _expand_softplus(_subtract_logits(a, b))
    return [slope_difference, -slope_difference]


LOGADDEXP_RULE = RemainderRule(
    compute_remainder=lambda a, b: (_expand_softplus(_subtract_logits(a, b))[0],) * 2,
    subtract_gradients=_subtract_logaddexp_gradients,
)


@jax.jit
def _expand_logsumexp(x: Pair) -> tuple[Array, Array]:
    """Returns the remainder of logsumexp, and the difference of the probabilities.

    With tᵢ = log(qᵢ / pᵢ), the remainder is Σ pᵢ (exp tᵢ − 1 − tᵢ), whose terms are positive. An
    error that all tᵢ share enters only to second order.
    """
    start, end = (jnp.where(y == find_maximum(y), 0, y - find_maximum(y)) for y in x[:2])
    start_weights, end_weights = jnp.exp(start), jnp.exp(end)
    start_total, end_total = sum_vector(start_weights), sum_vector(end_weights)

    # Relative to the most probable class, a common offset and a saturated class add no error.
    def get_pivot(values: Array) -> Array:
        return find_maximum(jnp.where(start == 0, values, -np.inf))

    step, lag = x.difference - get_pivot(x.difference), -get_pivot(end)
    is_pivot_likely = lag < _MAX_PIVOT_LAG
    weight_differences = jnp.where(
        jnp.abs(step) < EXP_SERIES_RADIUS,
        start_weights * (step + evaluate_exp_series(step)),
        end_weights * jnp.exp(lag) - start_weights,
    )
    shift = jnp.where(
        is_pivot_likely,
        log1p(sum_vector(weight_differences) / start_total),
        log(end_total / start_total),
    )
    log_ratios = jnp.where(is_pivot_likely | (start == -np.inf), step, end - start) - shift
    differences, terms = subtract_exponentials(
        start_weights * (1 / start_total), end_weights * (1 / end_total), log_ratios
    )
    return sum_vector(terms), differences


LOGSUMEXP_RULE = RemainderRule(
    compute_remainder=lambda x: (_expand_logsumexp(x)[0],) * 2,
    subtract_gradients=lambda x: [_expand_logsumexp(x)[1]],
)
