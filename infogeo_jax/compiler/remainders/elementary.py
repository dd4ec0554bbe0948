"""The remainder kernels of the logarithm, the exponential, the square root and polynomials."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import Numeric
from infogeo_jax.compiler.remainders.composition import RemainderRule
from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.numerics.special.elementary import compute_atanh_excess, evaluate_horner

# Below this, eˣ − 1 − x comes from its series. Above it, the subtraction loses at most five bits.
EXP_SERIES_RADIUS = 0.25
_EXP_SERIES_TERM_COUNTS = {4: 6, 8: 11}  # By the itemsize, to reach rounding error at that radius.


class LogRatio(NamedTuple):
    """The logarithm of a ratio r.

    Attributes:
        value: log r.
        excess: r − 1.
        gap: r − 1 − log r, which is never negative.
        is_near_one: Whether r is between about ⅔ and 1.5.
    """

    value: Array
    excess: Array
    gap: Array
    is_near_one: Array


def compute_log_ratio(numerator: Array, denominator: Array, excess: Array) -> LogRatio:
    """Computes the logarithm of a ratio of positive numbers, which itself may overflow.

    The ratio is 2^exponent · m with m near 1, and log m = 2 atanh s for s = (m − 1) / (m + 1).

    Args:
        numerator: Positive, finite numbers.
        denominator: Positive, finite numbers.
        excess: ``numerator / denominator − 1``, to a small relative error.
    """
    mantissa_bits = int(np.finfo(excess.dtype).nmant)
    integer_dtype = np.dtype(f"i{excess.dtype.itemsize}")
    bits, denominator_bits = (
        lax.bitcast_convert_type(x, integer_dtype) for x in (numerator, denominator)
    )
    # The bits of a float are within 0.09 of a scaled base-2 logarithm.
    exponent = (bits - denominator_bits + (1 << (mantissa_bits - 1))) >> mantissa_bits
    scaled = lax.bitcast_convert_type(bits - (exponent << mantissa_bits), excess.dtype)
    # The conversion goes through int32, because AVX2 cannot convert a vector of int64 to floats.
    float_exponent = exponent.astype(jnp.int32).astype(excess.dtype)
    is_near_one = float_exponent == 0
    s = jnp.where(is_near_one, excess * denominator, scaled - denominator) / (scaled + denominator)
    tail = compute_atanh_excess(s)
    value = float_exponent * math.log(2) + (2 * s + tail)
    gap = jnp.where(is_near_one, excess * s - tail, excess - value)
    return LogRatio(value, excess, gap, is_near_one)


def compute_pair_log_ratio(x: Pair) -> LogRatio:
    """Computes the logarithm of ``x.end / x.start``."""
    return compute_log_ratio(x.end, x.start, x.difference * (1 / x.start))


def _mask_unless_positive(x: Pair, value: Array) -> Array:
    """Makes ``value`` NaN unless x > 0. A constant log 0 is a mask, and gives 0."""
    is_constant_zero = (x.start == 0) & (x.end == 0)
    return jnp.where((x.start > 0) & (x.end > 0), value, jnp.where(is_constant_zero, 0, np.nan))


@jax.jit
def _compute_log_remainder(x: Pair) -> tuple[Array, Array]:
    gap = _mask_unless_positive(x, compute_pair_log_ratio(x).gap)
    return -gap, gap


LOG_RULE = RemainderRule(
    _compute_log_remainder,
    subtract_gradients=lambda x: [-(x.difference * (1 / x.start)) * (1 / x.end)],
    subtract_values=jax.jit(lambda x: _mask_unless_positive(x, compute_pair_log_ratio(x).value)),
)


def evaluate_exp_series(x: Array) -> Array:
    """Computes eˣ − 1 − x for |x| < ``EXP_SERIES_RADIUS``."""
    term_count = _EXP_SERIES_TERM_COUNTS[max(x.dtype.itemsize, 4)]
    return x * x * evaluate_horner(x, [1 / math.factorial(k + 2) for k in range(term_count)])


def subtract_exponentials(start: Array, end: Array, log_ratio: Array) -> tuple[Array, Array]:
    """Returns the difference and the remainder of exp between the values ``start`` and ``end``."""
    is_close = jnp.abs(log_ratio) < EXP_SERIES_RADIUS
    series = evaluate_exp_series(log_ratio)
    difference = jnp.where(is_close, start * (log_ratio + series), end - start)
    return difference, jnp.where(is_close, start * series, end - start - start * log_ratio)


@jax.jit
def _expand_exp(x: Pair) -> tuple[Array, Array]:
    return subtract_exponentials(jnp.exp(x.start), jnp.exp(x.end), x.difference)


EXP_RULE = RemainderRule(
    compute_remainder=lambda x: (_expand_exp(x)[1],) * 2,
    subtract_gradients=lambda x: [_expand_exp(x)[0]],
    subtract_values=lambda x: _expand_exp(x)[0],
)


def subtract_roots(x: Pair) -> Pair:
    """Returns the pair of √x."""
    start, end = jnp.sqrt(x.start), jnp.sqrt(x.end)
    return Pair(start, end, jnp.where(x.difference == 0, 0, x.difference / (start + end)))


def _compute_sqrt_remainder(x: Pair) -> tuple[Array, Array]:
    root = subtract_roots(x)
    gap = jnp.where(root.difference == 0, 0, root.difference * (root.difference / root.start) / 2)
    return -gap, gap


def _subtract_sqrt_gradients(x: Pair) -> list[Array]:
    root = subtract_roots(x)
    return [-(root.difference / root.start) / (2 * root.end)]


SQRT_RULE = RemainderRule(
    _compute_sqrt_remainder, _subtract_sqrt_gradients, lambda x: subtract_roots(x).difference
)


class DividedDifferences(NamedTuple):
    """The divided differences of a polynomial P, between the points p and q.

    Attributes:
        value: P(p).
        derivative: P′(p).
        secant: (P(q) − P(p)) / (q − p).
        second: (secant − derivative) / (q − p).
        derivative_secant: (P′(q) − P′(p)) / (q − p).
    """

    value: Array
    derivative: Array
    secant: Array
    second: Array
    derivative_secant: Array


def compute_divided_differences(
    p: Array, q: Array, coefficients: Sequence[Numeric]
) -> DividedDifferences:
    """Applies Horner's rule to Σ coefficients[k] xᵏ and to its divided differences at once."""
    zero = jnp.zeros_like(p)
    value = zero + coefficients[-1]
    derivative = secant = second = derivative_secant = zero
    for coefficient in coefficients[-2::-1]:
        derivative_secant = derivative_secant * q + (derivative + secant)
        second = second * q + derivative
        secant = secant * q + value
        derivative = derivative * p + value
        value = value * p + coefficient
    return DividedDifferences(value, derivative, secant, second, derivative_secant)


@functools.lru_cache(maxsize=64)
def build_polynomial_rule(coefficients: tuple[float, ...]) -> RemainderRule:
    """Returns the rule of Σ coefficients[k] xᵏ."""

    @jax.jit
    def divide_differences(x: Pair) -> DividedDifferences:
        return compute_divided_differences(x.start, x.end, coefficients)

    def compute_remainder(x: Pair) -> tuple[Array, Array]:
        remainder = divide_differences(x).second * x.difference * x.difference
        return remainder, jnp.abs(remainder)

    return RemainderRule(
        compute_remainder,
        subtract_gradients=lambda x: [divide_differences(x).derivative_secant * x.difference],
        subtract_values=lambda x: divide_differences(x).secant * x.difference,
    )
