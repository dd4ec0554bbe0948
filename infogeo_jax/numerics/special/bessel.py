"""Logarithms of the modified Bessel functions, at any order and argument.

I uses its power series near the origin, and elsewhere Debye's expansion in 1 / √(ν² + x²), which
is uniform in the order ν. K uses quadrature on nodes that adapt to its integrand. The derivatives
of log K, including those in the order, are then cumulants of the weights on those nodes.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Polynomial

from infogeo_jax._jax.custom_derivatives import mark_function
from infogeo_jax._jax.types import Numeric
from infogeo_jax.numerics.reductions import reduce_elementwise
from infogeo_jax.numerics.special.elementary import (
    evaluate_horner,
    evaluate_polynomial,
    exp_remainder,
    log,
    log1p,
)
from infogeo_jax.numerics.special.gamma import HALF_LOG_TWO_PI, lgamma
from infogeo_jax.numerics.special.logits import logsumexp
from infogeo_jax.numerics.special.quadratic import norm

# At this radius √(ν² + x²), both expansions of I reach rounding error with these numbers of terms.
_CROSSOVER_RADIUS = 25.0
_SERIES_TERM_COUNT = 40
_DEBYE_TERM_COUNT = 14
# Trailing Debye coefficients up to this magnitude are far below rounding error, and are dropped.
_NEGLIGIBLE_COEFFICIENT = 1e-22

# The size of the trapezoid rule for K, which is static so that the cost is fixed.
_NODE_COUNT = 192
# The integrand of K is truncated where its log is `_TRUNCATION_NATS` below the peak, even after it
# is multiplied or divided by x to the power `_MAX_MOMENT_ORDER`, as the derivatives require.
_TRUNCATION_NATS = 42
_MAX_MOMENT_ORDER = 4
# Beyond this distance in log x from both truncation points, the spacing of the nodes increases.
_DENSE_REGION_WIDTH = 6.0


@functools.cache
def _build_debye_table() -> list[np.ndarray]:
    """Returns Debye's uₖ(t) / tᵏ in powers of t², for each k, by the recurrence in DLMF 10.41.9."""
    t = Polynomial([0, 1])
    u = Polynomial([1])
    table = []
    for k in range(_DEBYE_TERM_COUNT + 1):
        table.append(u.coef[k::2])
        u = t**2 * (1 - t**2) * u.deriv() / 2 + ((1 - 5 * t**2) * u).integ() / 8
    return table


def _evaluate_power_series(order: Numeric, x_squared: Array) -> Array:
    """Computes log(Γ(ν + 1) (2 / x)^ν I_ν(x)) for ν = ``order``, inside the crossover radius."""
    scale = _CROSSOVER_RADIUS**2  # Scaling x² keeps the coefficients in the range of float32.
    coefficients: list[Numeric] = [1.0]
    for k in range(1, _SERIES_TERM_COUNT + 1):
        coefficients.append(coefficients[-1] * (scale / 4) / (k * (k + order)))
    if isinstance(order, float):
        static_coefficients = [float(coefficient) for coefficient in coefficients[1:]]
        series = x_squared / scale * evaluate_polynomial(x_squared / scale, static_coefficients)
    else:
        series = x_squared / scale * evaluate_horner(x_squared / scale, coefficients[1:])
    return log1p(series, check_domain=False)


def _evaluate_debye_excess(order: Numeric, radius: Array) -> Array:
    """Computes log(I_ν(x) / x^ν) − ``radius`` for ν = ``order`` and ``radius`` = √(ν² + x²)."""
    table = _build_debye_table()
    if isinstance(order, float):
        # For a static order, the double series is one polynomial in `min_radius / radius` ≤ 1.
        min_radius = max(order, _CROSSOVER_RADIUS)
        coefficients = np.zeros(3 * _DEBYE_TERM_COUNT + 1)
        for k, row in enumerate(table):
            order_powers = (order / min_radius) ** (2 * np.arange(k + 1))
            coefficients[k : 3 * k + 1 : 2] += row * order_powers / min_radius**k
        degree = np.flatnonzero(np.abs(coefficients) > _NEGLIGIBLE_COEFFICIENT).max()
        truncated = coefficients[1 : degree + 1].tolist()
        correction = min_radius / radius * evaluate_polynomial(min_radius / radius, truncated)
    else:
        terms = [evaluate_horner((order / radius) ** 2, row.tolist()) for row in table[1:]]
        correction = evaluate_horner(1 / radius, terms) / radius
    log_terms = order * log(order + radius, check_domain=False)
    log_terms += log(radius, check_domain=False) / 2
    return log1p(correction, check_domain=False) - log_terms - HALF_LOG_TWO_PI


def log_bessel_i(x: Array, order: Numeric) -> Array:
    """Computes log I_ν(x) for scalars. It is NaN unless ν = ``order`` > −1 and x ≥ 0.

    It compiles faster if ``order`` is a Python float.
    """
    is_near_origin = order**2 + x**2 < _CROSSOVER_RADIUS**2
    log_normalizer = lgamma(jnp.asarray(order + 1, x.dtype)) + order * math.log(2)
    series = _evaluate_power_series(order, jnp.where(is_near_origin, x, 0) ** 2) - log_normalizer
    order_and_x = jnp.stack([order, jnp.where(is_near_origin, _CROSSOVER_RADIUS, x)])
    # Scaling keeps the squares in the norm from overflowing.
    scale = lax.stop_gradient(jnp.abs(order_and_x).max())
    radius = scale * norm(order_and_x / scale)
    value = jnp.where(is_near_origin, series, radius + _evaluate_debye_excess(order, radius))
    value += order * log(jnp.where((order == 0) & (x == 0), 1, x))
    return value * jnp.where((order > -1) & (x >= 0), 1, np.nan)


def _evaluate_sphere_series(size: int, squared_norm: Array) -> Array:
    """Computes log(I_ν(x) / x^ν) near the origin, for the order ν of a sphere in ℝ^``size``."""
    order = size / 2 - 1
    log_normalizer = math.lgamma(order + 1) + order * math.log(2)
    return _evaluate_power_series(order, squared_norm) - log_normalizer


@mark_function
def log_sphere_integral(vector: Array) -> Array:
    """Computes log ∫ exp(v·x) dx over the unit vectors x, for one vector v. It is smooth at 0."""
    order = vector.size / 2 - 1
    squared_norm = reduce_elementwise(jnp.square, vector)
    is_near_origin = squared_norm < _CROSSOVER_RADIUS**2 - order**2
    # With the order as an extra coordinate, the radius is a `norm`, whose derivatives are stable.
    extra_coordinate = jnp.where(is_near_origin, _CROSSOVER_RADIUS, order).astype(vector.dtype)
    radius = norm(jnp.append(vector, extra_coordinate))
    value = radius + _evaluate_debye_excess(order, radius)
    if order < _CROSSOVER_RADIUS:
        series = _evaluate_sphere_series(vector.size, jnp.where(is_near_origin, squared_norm, 0))
        value = jnp.where(is_near_origin, series, value)
    return value + vector.size * HALF_LOG_TWO_PI


def get_sphere_offset(size: int) -> float:
    """Returns the c for which ``compute_sphere_excess`` takes the radius √(‖v‖² + c²)."""
    return max(size / 2 - 1, _CROSSOVER_RADIUS)


def compute_sphere_excess(size: int, radius: Array) -> Array:
    """Computes ``log_sphere_integral(v) − radius`` up to a constant. It grows logarithmically."""
    order = size / 2 - 1
    if order >= _CROSSOVER_RADIUS:
        return _evaluate_debye_excess(order, radius)
    gap = _CROSSOVER_RADIUS**2 - order**2
    squared_norm = (radius - _CROSSOVER_RADIUS) * (radius + _CROSSOVER_RADIUS)
    is_near_origin = squared_norm < gap
    series = _evaluate_sphere_series(size, jnp.where(is_near_origin, squared_norm, 0))
    far_radius = jnp.where(is_near_origin, 2 * _CROSSOVER_RADIUS, radius)
    debye_radius = far_radius * jnp.sqrt(1 - gap / far_radius / far_radius)
    debye = _evaluate_debye_excess(order, debye_radius) - gap / (debye_radius + far_radius)
    return jnp.where(is_near_origin, series - radius, debye)


def _compute_terms_at_mode(p: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """Returns a x and b / x at the x that maximizes x^p exp(−a x − b / x)."""
    # The two terms have the difference p and the product a b.
    geometric_mean = jnp.sqrt(a) * jnp.sqrt(b)
    larger = jnp.abs(p) / 2 + jnp.hypot(p / 2, geometric_mean)
    smaller = geometric_mean * (geometric_mean / larger)
    return jnp.where(p > 0, larger, smaller), jnp.where(p > 0, smaller, larger)


def _compute_truncation_offset(p: Array, a: Array, b: Array) -> Array:
    """Returns how far above the mode, in log x, the integrand and its moments are negligible."""
    a_term, b_term = _compute_terms_at_mode(p + _MAX_MOMENT_ORDER, a, b)
    a_ratio = _TRUNCATION_NATS / a_term
    b_ratio = _TRUNCATION_NATS / b_term
    # Either term alone bounds the distance from the highest moment's mode to the truncation point.
    decay_distance = jnp.minimum(
        jnp.log1p(a_ratio + jnp.sqrt(2 * a_ratio)), b_ratio + jnp.sqrt(2 * b_ratio)
    )
    mode_shift = jnp.log(a_term) - jnp.log(_compute_terms_at_mode(p, a, b)[0])
    return mode_shift + decay_distance


def log_bessel_integral(p: Array, a: Array, b: Array) -> Array:
    """Computes log ∫₀^∞ x^(p − 1) exp(−a x − b / x) dx for scalars. It is NaN unless a, b > 0."""
    # The nodes are offsets in log x from the mode, and are constants under differentiation.
    constant_p, constant_a, constant_b = lax.stop_gradient((p, a, b))
    mode = _compute_terms_at_mode(constant_p, constant_a, constant_b)[0] / constant_a
    upper = _compute_truncation_offset(constant_p, constant_a, constant_b)
    lower = -_compute_truncation_offset(-constant_p, constant_b, constant_a)
    # The log of the integrand is curved only near the two truncation points, so a tanh
    # substitution puts few nodes on a wide plateau between them.
    half_width = (upper - lower) / 2
    grid = np.linspace(-1, 1, _NODE_COUNT, dtype=p.dtype)
    u = grid * jnp.log1p(2 * half_width / _DENSE_REGION_WIDTH) / 2
    offsets = lower + half_width + (half_width + _DENSE_REGION_WIDTH) * jnp.tanh(u)
    weights = (half_width + _DENSE_REGION_WIDTH) * (u[-1] - u[0]) / (_NODE_COUNT - 1)
    weights /= jnp.cosh(u) ** 2

    a_term = a * mode
    b_term = b / mode
    # Near the mode, the linear parts of the two exponentials cancel p, so they are combined with it
    # before the multiplication by the offsets.
    is_near_mode = jnp.abs(offsets) < 1
    a_factor, b_factor = (
        jnp.where(is_near_mode, exp_remainder(t), jnp.expm1(t)) for t in (offsets, -offsets)
    )
    slope = jnp.where(is_near_mode, p - a_term + b_term, p)
    exponent = slope * offsets - a_term * a_factor - b_term * b_factor
    value = p * log(mode) - a_term - b_term + logsumexp(exponent + log(weights))
    return value * jnp.where((constant_a > 0) & (constant_b > 0), 1, np.nan)


def log_bessel_k(order: Array, x: Array) -> Array:
    """Computes log K_ν(x) for scalars ν = ``order`` and x. It is inf at x = 0 and NaN for x < 0."""
    nonzero_x = jnp.where(x == 0, 1, x)
    value = log_bessel_integral(order, nonzero_x / 2, nonzero_x / 2) - math.log(2)
    return jnp.where(x == 0, np.inf, value)
