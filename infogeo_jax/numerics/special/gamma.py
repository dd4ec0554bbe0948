"""log Γ and its derivatives of every order, without control flow.

An argument below 8 is increased by 8 with the recurrence Γ(x + 1) = x Γ(x). Stirling's series is
then accurate to rounding error.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.custom_derivatives import custom_jvp, mark_function
from infogeo_jax._jax.primitives import define_unary_primitive
from infogeo_jax.numerics.special.elementary import evaluate_horner, log, log1p

# Stirling's series is used from this argument on. `compute_rising_factorial` and its derivative in
# `compute_digamma_minus_log` are written out for this value.
STIRLING_SHIFT = 8
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The Bernoulli numbers B₂, B₄, …, B₁₈, for Stirling's series.
BERNOULLI_NUMBERS = (
    1 / 6,
    -1 / 30,
    1 / 42,
    -1 / 30,
    5 / 66,
    -691 / 2730,
    7 / 6,
    -3617 / 510,
    43867 / 798,
)

# The shift leaves an absolute error of 4e-15, which is a large relative error near the zeros of
# log Γ at 1 and 2. Within this distance of them, four terms of the Taylor series are used instead.
_TAYLOR_RADIUS = 1e-3
# Euler's constant, and then ζ(2), ζ(3) and ζ(4).
_ZETA = (0.5772156649015329, 1.6449340668482264, 1.2020569031595942, 1.0823232337111381)
_TAYLOR_AT_ONE = [(-1) ** k * zeta / k for k, zeta in enumerate(_ZETA, 1)]
_TAYLOR_AT_TWO = [(-1) ** k * (zeta - 1) / k for k, zeta in enumerate(_ZETA, 1)]


def compute_stirling_correction(z: Array, order: int) -> Array:
    """Computes the ``order``-th derivative of Σ B₂ₖ / (2k (2k − 1) z²ᵏ⁻¹) in Stirling's series."""
    # The series of a higher derivative converges more slowly.
    bernoulli_numbers = BERNOULLI_NUMBERS[:7] if order < 2 else BERNOULLI_NUMBERS
    coefficients = [
        (-1) ** order * bernoulli * math.factorial(2 * k + order - 2) / math.factorial(2 * k)
        for k, bernoulli in enumerate(bernoulli_numbers, 1)
    ]
    reciprocal = 1 / z
    return reciprocal ** (order + 1) * evaluate_horner(reciprocal * reciprocal, coefficients)


def _shift_argument(x: Array, is_shifted: Array) -> Array:
    """Adds ``STIRLING_SHIFT`` to ``x`` where ``is_shifted``."""
    return jnp.where(is_shifted, x + STIRLING_SHIFT, x)


def compute_rising_factorial(x: Array) -> Array:
    """Computes x (x + 1) ⋯ (x + 7), pairing the factors as (x + k) (x + 7 − k)."""
    y = x * (x + 7)
    return y * (y + 6) * ((y + 10) * (y + 12))


def compute_digamma_minus_log(x: Array, is_shifted: Array) -> Array:
    """Computes digamma(x) − log z, where z is the shifted argument."""
    y = x * (x + 7)
    z = _shift_argument(x, is_shifted)
    # 1 / x + ⋯ + 1 / (x + 7) is the logarithmic derivative of the rising factorial.
    reciprocal_sum = (
        (2 * x + 7) * evaluate_horner(y, [720, 504, 84, 4]) / compute_rising_factorial(x)
    )
    return (
        compute_stirling_correction(z, 1) - 0.5 * (1 / z) - jnp.where(is_shifted, reciprocal_sum, 0)
    )


def lgamma_unchecked(x: Array) -> Array:
    """Computes log Γ(x) for positive, finite ``x``, to a small absolute error.

    It must not be differentiated; ``lgamma`` has accurate derivatives.
    """
    is_shifted = x < STIRLING_SHIFT
    z = _shift_argument(x, is_shifted)
    leading_terms = (z - 0.5) * log(z, check_domain=False) - z
    stirling = leading_terms + (HALF_LOG_TWO_PI + compute_stirling_correction(z, 0))
    return stirling - log(jnp.where(is_shifted, compute_rising_factorial(x), 1), check_domain=False)


def digamma_unchecked(x: Array, is_shifted: Array | None = None) -> Array:
    """Computes digamma(x) for positive, finite ``x``.

    Args:
        x: The argument.
        is_shifted: Where to apply the shift. It must be true at least where
            ``x < STIRLING_SHIFT``, which is the default.
    """
    if is_shifted is None:
        is_shifted = x < STIRLING_SHIFT
    z = _shift_argument(x, is_shifted)
    return log(z, check_domain=False) + compute_digamma_minus_log(x, is_shifted)


def lgamma_difference(x: Array, h: Array) -> Array:
    """Computes log Γ(x + h) − log Γ(x) for h ≤ x, without cancellation.

    It must not be differentiated; ``digamma_difference`` is its derivative in ``x``.
    """
    is_shifted = x < STIRLING_SHIFT
    z = _shift_argument(x, is_shifted)
    z_plus_h = _shift_argument(x + h, is_shifted)
    leading_terms = (z - 0.5) * log1p(h * (1 / z), check_domain=False)
    leading_terms += h * (log(z_plus_h, check_domain=False) - 1)
    shift_ratio = jnp.where(
        is_shifted, compute_rising_factorial(x + h) / compute_rising_factorial(x), 1
    )
    correction = compute_stirling_correction(z_plus_h, 0) - compute_stirling_correction(z, 0)
    return leading_terms + correction - log(shift_ratio, check_domain=False)


def digamma_difference(x: Array, h: Array) -> Array:
    """Computes digamma(x + h) − digamma(x), the derivative of ``lgamma_difference`` in ``x``."""
    is_shifted = x < STIRLING_SHIFT
    correction = compute_digamma_minus_log(x + h, is_shifted) - compute_digamma_minus_log(
        x, is_shifted
    )
    return log1p(h * (1 / _shift_argument(x, is_shifted)), check_domain=False) + correction


def _evaluate_lgamma(x: Array) -> Array:
    """Computes log Γ(x) for positive, finite ``x``, with a small relative error near its zeros."""
    is_nearer_one = x < 1.5
    offset = jnp.where(is_nearer_one, x - 1, x - 2)
    series_at_one = evaluate_horner(offset, _TAYLOR_AT_ONE)
    series_at_two = evaluate_horner(offset, _TAYLOR_AT_TWO)
    taylor = offset * jnp.where(is_nearer_one, series_at_one, series_at_two)
    return jnp.where(jnp.abs(offset) < _TAYLOR_RADIUS, taylor, lgamma_unchecked(x))


def _evaluate_higher_derivative(x: Array, order: int, is_remainder: bool) -> Array:
    """Computes a derivative of ``order`` ≥ 2 of log Γ(x), minus x log x if ``is_remainder``."""
    is_shifted = x < STIRLING_SHIFT
    z = _shift_argument(x, is_shifted)
    factor = (-1) ** order * float(math.factorial(order - 2))
    shift_terms = sum((1 / (x + i)) ** order for i in range(STIRLING_SHIFT))
    leading_term = (1 / z) ** (order - 1)
    if is_remainder:
        leading_term = jnp.where(is_shifted, leading_term - (1 / x) ** (order - 1), 0)
    other_terms = (order - 1) * (0.5 * (1 / z) ** order + jnp.where(is_shifted, shift_terms, 0))
    return factor * (leading_term + other_terms) + compute_stirling_correction(z, order)


def _lgamma_impl(x: Array, *, order: int, is_remainder: bool) -> Array:
    if order == 0:
        value = jnp.where(x == np.inf, x, _evaluate_lgamma(x))
    elif order == 1:
        value = digamma_unchecked(x)
    else:
        value = _evaluate_higher_derivative(x, order, is_remainder)
    return jnp.where(x > 0, value, np.nan)


def _lgamma_jvp(tangent: Array, x: Array, *, order: int, is_remainder: bool) -> Array:
    return tangent * lgamma_p.bind(x, order=order + 1, is_remainder=is_remainder)


lgamma_p = define_unary_primitive("fast_lgamma", _lgamma_impl, _lgamma_jvp)


def lgamma(x: Array, order: int = 0) -> Array:
    """Computes the ``order``-th derivative of log Γ(x). It is NaN unless x > 0."""
    return lgamma_p.bind(x, order=order, is_remainder=False)


def is_gamma_pole(x: Array) -> Array:
    return (x <= 0) & (x == jnp.floor(x))


@mark_function
def lgamma_with_poles(x: Array) -> Array:
    """Computes JAX's ``gammaln``, but NaN between its poles.

    A pole stays inf, because a series may rely on 1 / Γ = 0 there. The derivative is 0 outside the
    domain, so that a ``where`` that discards the value does not get a NaN gradient.
    """
    is_valid = x > 0
    value = lgamma(jnp.where(is_valid, x, 1))
    return jnp.where(is_valid, value, jnp.where(is_gamma_pole(x), np.inf, np.nan))


def lgamma_remainder(x: Array, order: int) -> Array:
    """Computes the ``order``-th derivative of log Γ(x) − x log x, for ``order`` ≥ 2."""
    return lgamma_p.bind(x, order=order, is_remainder=True)


@custom_jvp
def log_gamma_integral(a: Array, b: Array) -> Array:
    """Computes log Γ(a) − a log b. It is NaN unless a, b > 0."""
    is_in_domain = (a > 0) & (b > 0)
    return jnp.where(is_in_domain, lgamma_unchecked(a) - a * log(b, check_domain=False), np.nan)


@log_gamma_integral.defjvp
def _log_gamma_integral_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a_dot, b_dot = tangents
    grad_a, grad_b = compute_gamma_integral_gradient(*primals)
    return log_gamma_integral(*primals), grad_a * a_dot + grad_b * b_dot


@custom_jvp
def compute_gamma_integral_gradient(a: Array, b: Array) -> tuple[Array, Array]:
    """Computes the partial derivatives of ``log_gamma_integral`` in ``a`` and ``b``."""
    is_in_domain = (a > 0) & (b > 0)
    grad_a = digamma_unchecked(a) - log(b, check_domain=False)
    return jnp.where(is_in_domain, grad_a, np.nan), jnp.where(is_in_domain, -a / b, np.nan)


@compute_gamma_integral_gradient.defjvp
def _gamma_integral_gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The curvature along (a, b) is small, because scaling both keeps the mean a / b. Factoring
    # through d log(a / b) avoids computing it as a difference of large terms.
    a, b = primals
    a_dot, b_dot = tangents
    grad_a, grad_b = compute_gamma_integral_gradient(a, b)
    log_ratio_dot = a_dot / a - b_dot / b
    grad_a_dot = log_ratio_dot + lgamma_remainder(a, 2) * a_dot
    return (grad_a, grad_b), (grad_a_dot, grad_b * log_ratio_dot)


@mark_function
def log_gamma_integral_with_poles(a: Array, b: Array) -> Array:
    """Computes log Γ(a) − a log b, on the domain of ``lgamma_with_poles``."""
    is_valid = (a > 0) & (b > 0)
    value = log_gamma_integral(jnp.where(is_valid, a, 1), jnp.where(is_valid, b, 1))
    is_pole = (is_gamma_pole(a) & (b > 0)) | ((a > 0) & (b == 0))
    return jnp.where(is_valid, value, jnp.where(is_pole, np.inf, np.nan))
