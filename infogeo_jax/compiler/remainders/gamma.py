"""The remainder kernels of log Γ, and of the gamma and beta integrals.

With z = a + 8 and v = a / z, for every a > 0,

    log Γ(a) = a log z − a − ½ log T(a) + constant,   T(a) = a v F(v)²,

where F is a polynomial. The large term a log z joins the other large terms of an integral as
a log(z / b), whose remainder has a form that does not cancel. T is nearly a power of a.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, Polynomial

from infogeo_jax.compiler.remainders.arithmetic import subtract_ratios
from infogeo_jax.compiler.remainders.composition import RemainderRule
from infogeo_jax.compiler.remainders.elementary import (
    LogRatio,
    compute_divided_differences,
    compute_log_ratio,
)
from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.numerics.reductions import sum_each_term, sum_vector
from infogeo_jax.numerics.special.gamma import BERNOULLI_NUMBERS, STIRLING_SHIFT

# With this many coefficients of F, the second derivative of log Γ has a relative error of 3e-14.
_COEFFICIENT_COUNT = 12
# log T(b) − log T(b + h) cancels if h is below this multiple of b. The step is then widened to that
# size about its midpoint, and the result scaled back. Each of the two errors is about 1e-10.
_MIN_RELATIVE_STEP = 2.0**-16


@functools.cache
def _compute_coefficients() -> list[float]:
    """Returns F, from Stirling's series at z and the recurrence Γ(x + 1) = x Γ(x)."""
    # Both factors are power series in 1 / z, which is (1 − v) / 8.
    correction = sum(
        bernoulli / (2 * k * (2 * k - 1)) * Polynomial.basis(2 * k - 1)
        for k, bernoulli in enumerate(BERNOULLI_NUMBERS, 1)
    )
    exponential = Polynomial([1.0])
    for k in range(STIRLING_SHIFT, 0, -1):
        exponential = 1 - correction * exponential / k
    recurrence = math.prod(Polynomial([1, -k]) for k in range(1, STIRLING_SHIFT))
    series = exponential.cutdeg(2 * len(BERNOULLI_NUMBERS)) * recurrence
    polynomial = series(Polynomial([1, -1]) / STIRLING_SHIFT)
    # Subtracting the small Chebyshev terms rounds less than converting the large ones back.
    chebyshev = polynomial.convert([0, 1], Chebyshev)
    tail = (chebyshev - chebyshev.truncate(_COEFFICIENT_COUNT)).convert(kind=Polynomial)
    return (polynomial - tail).truncate(_COEFFICIENT_COUNT).coef.tolist()


def _shift_pair(a: Pair) -> Pair:
    return Pair(a.start + STIRLING_SHIFT, a.end + STIRLING_SHIFT, a.difference)


@jax.jit
def _expand_correction(a: Pair) -> tuple[Array, Array]:
    """Returns the remainder of −½ log T(a), and the difference of digamma(a) − log z."""
    z = _shift_pair(a)
    a_inverse, a_end_inverse, z_inverse, z_end_inverse = (1 / x for x in (*a[:2], *z[:2]))
    v, v_end = a.start * z_inverse, a.end * z_end_inverse
    f = compute_divided_differences(v, v_end, _compute_coefficients())
    f_inverse = 1 / f.value

    # Each step, linear term and remainder is divided by the value at the start.
    a_step = a.difference * a_inverse
    v_step = a_step * (STIRLING_SHIFT * z_end_inverse)
    v_linear = a_step * (STIRLING_SHIFT * z_inverse)
    v_remainder = -v_step * (a.difference * z_inverse)
    v_difference = v * v_step
    f_step = f.secant * v_difference * f_inverse
    elasticity = v * f.derivative * f_inverse
    f_remainder = f.second * v_difference * v_difference * f_inverse + elasticity * v_remainder
    product_step = a_step + v_step + a_step * v_step
    square_step = f_step * (2 + f_step)
    linear = a_step + v_linear * (1 + 2 * elasticity)
    remainder = (v_remainder + a_step * v_step) + (2 * f_remainder + f_step * f_step)
    remainder += product_step * square_step
    # The ratio of the values of a is split between the two sides, so that neither overflows.
    ratio = compute_log_ratio(
        a.end * a_inverse * (z.start * z_end_inverse) * (1 + f_step) ** 2,
        a.start * a_end_inverse,
        linear + remainder,
    )
    own_remainder = jnp.where(ratio.is_near_one, ratio.gap - remainder, linear - ratio.value) / 2

    # digamma(a) − log z = −1 / (2 a) − (8 / z) (1 + 1 / (2 a) + G / z), where G = F′(v) / F(v).
    g = f.derivative * f_inverse
    g_difference = (f.derivative_secant - g * f.secant) * v_difference * f_inverse / (1 + f_step)
    z_inverse_difference = -(a.difference * z_inverse) * z_end_inverse
    g_term = g_difference * z_end_inverse * z_end_inverse
    g_term += g * z_inverse_difference * (z_inverse + z_end_inverse)
    slope_difference = a_step * a_end_inverse - (STIRLING_SHIFT - 0.5) * z_inverse_difference
    return own_remainder, slope_difference - STIRLING_SHIFT * g_term


@jax.jit
def _expand_perspective(a: Pair, ratio: LogRatio) -> Array:
    """Returns the remainder of a log(z / b), given ``ratio``: z / b at the start over the end."""
    z = _shift_pair(a)
    scaled_excess = ratio.excess * (1 / z.start)
    near = a.end * ratio.gap - STIRLING_SHIFT * scaled_excess * a.difference
    return jnp.where(ratio.is_near_one, near, a.start * scaled_excess * z.end - a.end * ratio.value)


@jax.jit
def _compute_mean_ratio(a: Pair, b: Pair) -> LogRatio:
    """Returns the ratio of z / b at the start to z / b at the end."""
    z = _shift_pair(a)
    numerator = b.end * (z.start * (1 / z.end))
    is_close = jnp.abs(z.difference) <= z.end
    b_term = jnp.where(is_close, b.difference, b.end)
    z_term = jnp.where(is_close, z.difference, z.end)
    excess = (b_term / b.start * z.start - z_term) * (1 / z.end)
    return compute_log_ratio(numerator, b.start, excess)


class _Terms(NamedTuple):
    """The remainder of log Γ(a) − a log b, and the difference of its derivative in a."""

    remainder: Array
    slope_difference: Array


def _expand_gamma_integral(a: Pair, b: Pair) -> _Terms:
    ratio = _compute_mean_ratio(a, b)
    remainder, slope_difference = _expand_correction(a)
    is_valid = (a.start > 0) & (a.end > 0) & (b.start > 0) & (b.end > 0)
    remainder = jnp.where(is_valid, _expand_perspective(a, ratio) + remainder, np.nan)
    return _Terms(remainder, slope_difference - ratio.value)


GAMMA_INTEGRAL_RULE = RemainderRule(
    compute_remainder=lambda a, b: (_expand_gamma_integral(a, b).remainder,) * 2,
    subtract_gradients=lambda a, b: [
        _expand_gamma_integral(a, b).slope_difference,
        -subtract_ratios(a, b),
    ],
)


def _expand_lgamma(a: Pair) -> _Terms:
    one = jnp.ones_like(a.start)
    return _expand_gamma_integral(a, Pair(one, one, jnp.zeros_like(one)))


LGAMMA_RULE = RemainderRule(
    compute_remainder=lambda a: (_expand_lgamma(a).remainder,) * 2,
    subtract_gradients=lambda a: [_expand_lgamma(a).slope_difference],
)


def _add_pairs(a: Pair, b: Pair) -> Pair:
    return Pair(*map(jnp.add, a, b))


def _select_pair(predicate: Array, if_true: Pair, if_false: Pair) -> Pair:
    return Pair(*(jnp.where(predicate, x, y) for x, y in zip(if_true, if_false, strict=True)))


def _compute_dominant_ratio(b: Pair, h: Pair) -> LogRatio:
    """Returns ``_compute_mean_ratio(b, b + h + 8)``, with an excess that is accurate for h ≪ b."""
    z = _shift_pair(b)
    start, end = 1 + h.start / z.start, 1 + h.end / z.end
    return compute_log_ratio(end, start, subtract_ratios(h, z) / start)


def _compute_dominant_remainder(b: Pair, h: Pair) -> Array:
    """Computes the remainder of log Γ(b) − log Γ(b + h) + h log(b + h + 8).

    A ``b`` that starts at 0 stands for no term log Γ(b).
    """
    min_ratio = jnp.minimum(b.start / h.start, b.end / h.end)
    widening = jnp.maximum(_MIN_RELATIVE_STEP * min_ratio, 1)
    lower = Pair(*(x - (widening - 1) / 2 * y for x, y in zip(b, h, strict=True)))
    upper = Pair(*(x + (widening + 1) / 2 * y for x, y in zip(b, h, strict=True)))
    lower_term = jnp.where(b.start == 0, 0, _expand_correction(lower)[0])
    correction = (lower_term - _expand_correction(upper)[0]) / widening
    return _expand_perspective(b, _compute_dominant_ratio(b, h)) + correction


def _compute_beta_remainder(a: Pair, b: Pair) -> tuple[Array, Array]:
    is_ordered = a.start < b.start
    smaller, larger = _select_pair(is_ordered, a, b), _select_pair(is_ordered, b, a)
    remainder = _expand_gamma_integral(smaller, _shift_pair(_add_pairs(a, b))).remainder
    remainder += _compute_dominant_remainder(larger, smaller)
    return (jnp.where(larger.end > 0, remainder, np.nan),) * 2


def _subtract_beta_gradients(a: Pair, b: Pair) -> list[Array]:
    total_term = _expand_correction(_add_pairs(a, b))[1]
    return [
        _expand_correction(x)[1] - total_term - _compute_dominant_ratio(x, y).value
        for x, y in [(a, b), (b, a)]
    ]


BETA_RULE = RemainderRule(_compute_beta_remainder, _subtract_beta_gradients)


def _sum_pair(x: Pair) -> Pair:
    return Pair(*map(sum_vector, x))


def _compute_multivariate_beta_remainder(alpha: Pair) -> tuple[Array, Array]:
    # An entry above half of the total is treated apart, because it may be nearly all of it.
    threshold = sum_vector(alpha.start) / 2

    def partition_entries(*parts: Array) -> list[Array]:
        is_dominant = parts[0] > threshold
        return [jnp.where(mask, x, 0) for mask in (is_dominant, ~is_dominant) for x in parts]

    sums = sum_each_term(partition_entries, *alpha)
    dominant, others = Pair(*sums[:3]), Pair(*sums[3:])
    terms = _expand_gamma_integral(alpha, _shift_pair(_add_pairs(dominant, others))).remainder
    remainder = sum_vector(jnp.where(alpha.start > threshold, 0, terms))
    return (remainder + _compute_dominant_remainder(dominant, others),) * 2


def _subtract_multivariate_beta_gradients(alpha: Pair) -> list[Array]:
    total = _sum_pair(alpha)
    terms = _expand_gamma_integral(alpha, _shift_pair(total)).slope_difference
    return [terms - _expand_correction(total)[1]]


MULTIVARIATE_BETA_RULE = RemainderRule(
    _compute_multivariate_beta_remainder, _subtract_multivariate_beta_gradients
)
