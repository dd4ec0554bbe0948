"""Polynomials, the exponential's remainder, and logarithms that vectorize on a CPU.

XLA's own logarithms are not vectorized there.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.primitives import define_unary_primitive
from infogeo_jax._jax.types import Numeric


def evaluate_horner(x: Array, coefficients: Sequence[Numeric]) -> Numeric:
    """Evaluates Σ coefficients[k] xᵏ by Horner's rule. A single coefficient is returned as is."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _polynomial_impl(x: Array, *, coefficients: Sequence[float]) -> Array:
    # The zeros give a constant polynomial the shape of `x`.
    return evaluate_horner(x, coefficients) + jnp.zeros_like(x)


def _polynomial_jvp(tangent: Array, x: Array, *, coefficients: Sequence[float]) -> Array:
    derivative = [k * coefficient for k, coefficient in enumerate(coefficients)][1:]
    return tangent * evaluate_polynomial(x, derivative or [0.0])


polynomial_p = define_unary_primitive("polynomial", _polynomial_impl, _polynomial_jvp)


def evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluates Σ coefficients[k] xᵏ as one jaxpr equation, whose derivative is again one.

    Unlike in ``evaluate_horner``, the coefficients must be Python numbers.
    """
    return polynomial_p.bind(x, coefficients=tuple(coefficients))


def exp_remainder(x: Array) -> Array:
    """Computes eˣ − 1 − x for |x| ≤ 1, from its Taylor series."""
    return x * x * evaluate_polynomial(x, [1 / math.factorial(k) for k in range(2, 20)])


@functools.cache
def _compute_atanh_coefficients(term_count: int) -> list[float]:
    """Returns a polynomial in s² that approximates (2 atanh s − 2s) / s³ for s² ≤ 0.0403.

    It is the Chebyshev series of that function, truncated to ``term_count`` terms. Each term
    gains about seven bits.
    """
    taylor_series = np.polynomial.Polynomial(2 / np.arange(3, 33, 2))
    chebyshev_series = taylor_series.convert([0, 0.0403], np.polynomial.Chebyshev)
    truncated_series = chebyshev_series.truncate(term_count)
    return truncated_series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def compute_atanh_excess(s: Array) -> Array:
    """Computes 2 atanh s − 2s for s² ≤ 0.0403."""
    coefficients = _compute_atanh_coefficients(math.ceil(np.finfo(s.dtype).nmant / 8))
    return s * (s * s) * evaluate_horner(s * s, coefficients)


def _compute_log_from_bits(x: Array, x_minus_one: Array | None = None) -> Array:
    """Computes log x from the decomposition x = 2^exponent · m, with m between √½ and √2.

    Then log m = 2 atanh s, where s = (m − 1) / (m + 1) and s² < 0.0295.

    Args:
        x: Positive, finite numbers.
        x_minus_one: x − 1, if it is known more accurately than ``x``.
    """
    mantissa_bits = int(np.finfo(x.dtype).nmant)
    integer_dtype = np.dtype(f"i{x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integer_dtype)
    exponent = (bits - np.sqrt(0.5).astype(x.dtype).view(integer_dtype)) >> mantissa_bits
    m_minus_one = lax.bitcast_convert_type(bits - (exponent << mantissa_bits), x.dtype) - 1
    if x_minus_one is not None:
        m_minus_one = jnp.where(exponent == 0, x_minus_one, m_minus_one)
    s = m_minus_one / (m_minus_one + 2)
    # The conversion goes through int32, because AVX2 cannot convert a vector of int64 to floats.
    float_exponent = exponent.astype(jnp.int32).astype(x.dtype)
    return float_exponent * math.log(2) + (2 * s + compute_atanh_excess(s))


def _log_impl(x: Array, *, is_log1p: bool, check_domain: bool) -> Array:
    return lax.log1p(x) if is_log1p else lax.log(x)


def _log_cpu_impl(x: Array, *, is_log1p: bool, check_domain: bool) -> Array:
    if x.dtype not in (np.float32, np.float64):
        return _log_impl(x, is_log1p=is_log1p, check_domain=check_domain)
    argument = x + 1 if is_log1p else x
    result = _compute_log_from_bits(argument, x_minus_one=x if is_log1p else None)
    if not check_domain:
        return result
    result = jnp.where(argument < np.inf, result, argument)
    return jnp.where(argument > 0, result, jnp.where(argument == 0, -np.inf, np.nan))


def _log_jvp(tangent: Array, x: Array, *, is_log1p: bool, check_domain: bool) -> Array:
    return tangent / (x + 1 if is_log1p else x)


log_p = define_unary_primitive("fast_log", _log_impl, _log_jvp, _log_cpu_impl)


def log(x: Array, check_domain: bool = True) -> Array:
    """Computes log x. Without ``check_domain``, the result is unspecified unless 0 < x < inf."""
    return log_p.bind(x, is_log1p=False, check_domain=check_domain)


def log1p(x: Array, check_domain: bool = True) -> Array:
    """Computes log(1 + x). Without ``check_domain``, it is unspecified unless −1 < x < inf."""
    return log_p.bind(x, is_log1p=True, check_domain=check_domain)
