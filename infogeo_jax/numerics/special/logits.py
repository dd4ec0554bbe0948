"""Logarithms of sums of exponentials, whose derivatives stay accurate when one term dominates."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from infogeo_jax._jax.custom_derivatives import custom_jvp, mark_function
from infogeo_jax.numerics.reductions import (
    dot,
    find_maximum,
    sum_each_term,
    sum_vector,
)
from infogeo_jax.numerics.special.elementary import evaluate_polynomial, log, log1p

# The Taylor coefficients of (sinh(y) / y − 1) / y² in y², which reach rounding error for |y| ≤ 1.
_SINH_COEFFICIENTS = [1 / math.factorial(k) for k in range(3, 25, 2)]
# The same for (cosh(y) − 1) / y².
_COSH_COEFFICIENTS = [1 / math.factorial(k) for k in range(2, 22, 2)]


@mark_function
def logaddexp(a: Array, b: Array) -> Array:
    """Computes log(eᵃ + eᵇ).

    The larger argument is a separate linear term, so nothing cancels in the second derivative.
    """
    larger = jnp.where(a > b, a, b)
    smaller = jnp.where(a > b, b, a)
    difference = jnp.where(jnp.isinf(larger) & (smaller == larger), 0, smaller - larger)
    value = larger + log1p(jnp.exp(difference), check_domain=False)
    # Without its domain check, `log1p` does not propagate a NaN argument.
    return jnp.where(jnp.isnan(difference), difference, value)


def softplus(x: Array) -> Array:
    """Computes log(1 + eˣ)."""
    return logaddexp(x, jnp.zeros_like(x))


def sigmoid(x: Array) -> Array:
    """Computes 1 / (1 + e⁻ˣ), with a derivative that does not cancel where the value is near 1."""
    tail = lax.logistic(jnp.where(x > 0, -x, x))
    return jnp.where(x > 0, 1 - tail, tail)


def tanh(x: Array) -> Array:
    """Computes tanh x, with a derivative that does not cancel where the value is near ±1."""
    return jnp.where(jnp.abs(x) < 1, jnp.tanh(x), 2 * sigmoid(2 * x) - 1)


@custom_jvp
def log1mexp(x: Array) -> Array:
    """Computes log(1 − eˣ). It is NaN unless x < 0."""
    value = jnp.where(x < -math.log(2), log1p(-jnp.exp(x)), log(-jnp.expm1(x)))
    return jnp.where(x < 0, value, jnp.nan)


@custom_jvp
def _compute_odds(x: Array) -> Array:
    """Computes the odds eˣ / (1 − eˣ) of a log probability ``x``. They are NaN unless x < 0."""
    return jnp.where(x < 0, -jnp.exp(x) / jnp.expm1(x), jnp.nan)


log1mexp.defjvps(lambda x_dot, _, x: -_compute_odds(x) * x_dot)
_compute_odds.defjvps(lambda x_dot, odds, x: odds * (1 + odds) * x_dot)


def log_exprel(x: Array) -> Array:
    """Computes log((eˣ − 1) / x), with its limit 0 at x = 0."""
    is_near_zero = jnp.abs(x) < 2
    # Near 0, it is y + log(sinh(y) / y) for y = x / 2.
    y_squared = jnp.where(is_near_zero, x, 0) ** 2 / 4
    magnitude = jnp.where(is_near_zero, 2, jnp.abs(x))
    sinh_remainder = y_squared * evaluate_polynomial(y_squared, _SINH_COEFFICIENTS)
    direct_value = jnp.where(x > 0, x, 0) + log1mexp(-magnitude) - log(magnitude)
    direct_value = jnp.where(x == np.inf, x, direct_value)
    return jnp.where(is_near_zero, x / 2 + log1p(sinh_remainder), direct_value)


def log_cosh(x: Array) -> Array:
    """Computes log cosh x, with a small relative error in every derivative, also near 0."""
    is_near_zero = jnp.abs(x) < 1
    x_squared = jnp.where(is_near_zero, x, 0) ** 2
    cosh_remainder = x_squared * evaluate_polynomial(x_squared, _COSH_COEFFICIENTS)
    magnitude = jnp.abs(x)
    linear_term = jnp.where(is_near_zero, 0, magnitude - math.log(2))
    remainder = jnp.where(is_near_zero, cosh_remainder, jnp.exp(-2 * magnitude))
    return linear_term + log1p(remainder, check_domain=False)


def weighted_logsumexp(x: Array, weights: Array) -> tuple[Array, Array]:
    """Computes log |Σ wᵢ exp xᵢ| over the first axis, and the sign of the sum.

    The weights may be zero or negative, and are differentiable there too. As in ``logaddexp``, the
    exponent of the largest term is a separate linear term.
    """
    constant_x, constant_weights = lax.stop_gradient((x, weights))
    log_magnitudes = jnp.where(weights == 0, -np.inf, constant_x + log(jnp.abs(constant_weights)))
    indices = lax.broadcasted_iota(np.int32, x.shape, 0)
    is_pivot = indices == lax.argmax(log_magnitudes, 0, np.int32)[None]

    def select_pivot(values: Array) -> Array:
        return jnp.where(is_pivot, values, 0).sum(0)

    pivot = select_pivot(x)
    scale = jnp.abs(select_pivot(constant_weights))
    scale = jnp.where(scale == 0, 1, scale)
    weights = weights / scale[None]
    is_equal = is_pivot | (jnp.isinf(x) & (x == pivot[None]))
    differences = jnp.where(is_equal, 0, x - pivot[None])
    # A term of weight 0 must not overflow, nor must the products in its derivatives.
    max_difference = math.log(jnp.finfo(x.dtype).max) / 2
    is_too_large = (weights == 0) & (differences > max_difference)
    differences = jnp.where(is_too_large, max_difference, differences)

    # Near the pivot, a term is split into w + w · expm1, so that opposite weights cancel exactly.
    is_near = jnp.abs(differences) < math.log(2)
    factors = jnp.where(is_near, jnp.expm1(differences), jnp.exp(differences))
    remainder = (weights * factors).sum(0)
    pivot_weight = select_pivot(weights)
    near_weight = jnp.where(is_near & ~is_pivot, weights, 0).sum(0)
    total = (pivot_weight + near_weight) + remainder
    sign = jnp.sign(total)
    excess = (sign * pivot_weight - 1) + sign * (near_weight + remainder)
    log_total = jnp.where(
        jnp.abs(excess) < 0.5, log1p(jnp.maximum(excess, -0.5)), log(jnp.abs(total))
    )
    return pivot + (log(scale) + log_total), jnp.where(pivot == -np.inf, 0, sign)


def _compute_shifted_exponentials(x: Array) -> tuple[Array, Array]:
    """Returns max(x) and exp(x − max(x)), which is 1 at the maximum even if that is infinite."""
    maximum = find_maximum(x)
    return maximum, jnp.exp(jnp.where(x == maximum, 0, x - maximum))


@custom_jvp
def logsumexp(x: Array) -> Array:
    """Computes log Σ exp xᵢ for one vector."""
    maximum, terms = _compute_shifted_exponentials(x)
    # The terms that equal 1 are counted separately, so that small terms are not lost to rounding.
    fraction_sum, one_count = sum_each_term(
        lambda term: (term - jnp.floor(term), jnp.floor(term)), terms
    )
    return maximum + log1p(fraction_sum + (one_count - 1))


def logsumexp_along_axes(x: Array, axes: tuple[int, ...] | None, keepdims: bool = False) -> Array:
    """Computes log Σ exp x over ``axes``, or over all axes if that is None."""
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    batch_axes = [axis for axis in range(x.ndim) if axis not in axes]
    batch_shape = [x.shape[axis] for axis in batch_axes]
    reduced_size = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose([*batch_axes, *axes]).reshape(*batch_shape, reduced_size)
    result = jnp.vectorize(logsumexp, signature="(n)->()")(rows)
    return jnp.expand_dims(result, axes) if keepdims else result


@custom_jvp
def softmax(x: Array) -> Array:
    """Computes exp xᵢ / Σ exp x for one vector."""
    _, terms = _compute_shifted_exponentials(x)
    return terms * (1 / sum_vector(terms))


logsumexp.defjvps(lambda x_dot, _, x: dot(softmax(x), x_dot))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x_dot,) = tangents
    probabilities = softmax(*primals)
    # A dominant entry is the origin of the others. In the transpose it is then minus their sum, and
    # not a difference of two large terms that XLA may round differently in each fused loop.
    is_dominant = probabilities > 0.5
    has_dominant = find_maximum(probabilities) > 0.5
    origin = dot(jnp.where(has_dominant, is_dominant, probabilities), x_dot)
    centered = jnp.where(is_dominant, 0, x_dot - origin)
    centered -= dot(probabilities, centered)
    # The `where` also keeps XLA from fusing these sums with later ones, which would be slower.
    return probabilities, jnp.where(probabilities == 0, 0, probabilities * centered)
