"""The softmax of float32 logits, and differences of logits, with errors of a few roundings.

Plain float32 code rounds x − max(x) and q − p before it exponentiates or centers them, and
underflows below e⁻⁸⁷. Here each subtraction is exact or compensated, and the weights are scaled.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.numerics.reductions import find_maximum, reduce_elementwise
from infogeo_jax.numerics.special.elementary import evaluate_horner

# The largest weight is near 2 to this power. Then terms far below the smallest normal float32 still
# contribute to a sum, and 2³⁶ weights can be summed without overflow.
_WEIGHT_EXPONENT = 90
# If the maximum has a larger magnitude, every logit of nonzero weight is within a factor of 2 of
# it, so that subtracting it is exact.
_MIN_EXACT_ORIGIN = 512
# With this many mantissa bits in a number, its product with an integer below 2¹⁰ is exact.
_SHORT_MANTISSA_BITS = 13
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# The low bits of this number plus a small integer are that integer.
_INTEGER_EXTRACTOR = 1.5 * 2**_MANTISSA_BITS


def _compute_remainder_coefficients(term_count: int, radius: float) -> list[float]:
    """Returns the truncated Chebyshev series of (eˣ − 1 − x) / x² for |x| ≤ ``radius``."""
    taylor_series = np.polynomial.Polynomial([1 / math.factorial(k) for k in range(2, 20)])
    chebyshev_series = taylor_series.convert([-radius, radius], np.polynomial.Chebyshev)
    return (
        chebyshev_series.truncate(term_count).convert(kind=np.polynomial.Polynomial).coef.tolist()
    )


# Below this magnitude of x, eˣ − 1 − x comes from a series. Above it, subtraction amplifies the
# rounding errors of the terms by less than 7.
SERIES_RADIUS = 1.0
# Each of these has a truncation error below one float32 rounding.
_REMAINDER_COEFFICIENTS = _compute_remainder_coefficients(7, SERIES_RADIUS)
_EXP_COEFFICIENTS = [1, 1, *_compute_remainder_coefficients(5, math.log(2) / 2)]


def compute_exp_remainder(x: Array) -> Array:
    """Computes eˣ − 1 − x for |x| ≤ ``SERIES_RADIUS``."""
    return x * x * evaluate_horner(x, _REMAINDER_COEFFICIENTS)


def _subtract_exactly(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the rounded a − b and its rounding error, by Knuth's two-sum."""
    difference = a - b
    rounded_b = a - difference
    return difference, (a - (difference + rounded_b)) + (rounded_b - b)


class Softmax(NamedTuple):
    """The distribution softmax(``logits`` / ``temperature``).

    Attributes:
        logits: Shape ``(d,)``. An entry may be −inf.
        maximum: The largest logit.
        temperature: A Python number of at least 1.
    """

    logits: Array
    maximum: Array
    temperature: float

    @classmethod
    def from_logits(cls, logits: Array, temperature: float) -> Self:
        """Converts ``logits`` to float32. Their maximum is faster to find in a narrower dtype."""
        maximum = find_maximum(logits)
        return cls(logits.astype(np.float32), maximum.astype(np.float32), temperature)

    def subtract_origin(self, logits: Array) -> Array:
        """Removes a large common offset, exactly from those of ``logits`` that have weight."""
        is_large = jnp.abs(self.maximum) > _MIN_EXACT_ORIGIN * self.temperature
        return logits - jnp.where(is_large, self.maximum, 0)

    def compute_weights(self, logits: Array) -> Array:
        """Computes unnormalized probabilities for any of this distribution's ``logits``.

        They are 2ᵏ eʳ for an integer k and a small r. The maximum is subtracted from k, where that
        is exact. A weight is NaN if its logit is NaN or +inf, or if every logit is −inf.
        """
        period = self.temperature * math.log(2)
        mantissa, exponent = math.frexp(period)
        short_mantissa = round(math.ldexp(mantissa, _SHORT_MANTISSA_BITS))
        short_period = math.ldexp(short_mantissa, exponent - _SHORT_MANTISSA_BITS)

        def count_periods(x: Array) -> Array:
            return lax.round(x * (1 / period), lax.RoundingMethod.TO_NEAREST_EVEN)

        shifted = self.subtract_origin(logits)
        k = count_periods(shifted)
        r = ((shifted - k * short_period) - k * (period - short_period)) * (1 / self.temperature)
        max_k = count_periods(self.subtract_origin(self.maximum))
        min_k = max_k - (_WEIGHT_EXPONENT + _EXPONENT_BIAS)
        bits = lax.bitcast_convert_type(k + (_INTEGER_EXTRACTOR - min_k), np.int32)
        power = lax.bitcast_convert_type(bits << _MANTISSA_BITS, np.float32)
        return jnp.where(k <= min_k, 0, power * evaluate_horner(r, _EXP_COEFFICIENTS))

    def select_at_maximum(self, values: Array) -> Array:
        """Returns the entry of ``values`` for one of the most probable classes."""
        return reduce_elementwise(
            lambda logits, values: jnp.where(logits == self.maximum, values, -np.inf),
            self.logits,
            values,
            combine="max",
        )


def subtract_logits(
    p: Softmax, q: Softmax, p_pivot: Array, q_pivot: Array, center: Array | None = None
) -> Array:
    """Computes ((q − ``q_pivot``) − (p − ``p_pivot``)) / temperature − ``center``.

    No subtraction amplifies an earlier rounding. The result is NaN where a logit is −inf.
    """
    difference, error = _subtract_exactly(q.subtract_origin(q.logits), p.subtract_origin(p.logits))
    offset, offset_error = _subtract_exactly(q.subtract_origin(q_pivot), p.subtract_origin(p_pivot))
    if center is None:
        return ((difference - offset) + (error - offset_error)) * (1 / p.temperature)
    offset, center_error = _subtract_exactly(offset, -p.temperature * center)
    return ((difference - offset) + (error - offset_error) - center_error) * (1 / p.temperature)
