"""The log beta function, accurate for very large, very small and widely different arguments."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.custom_derivatives import custom_jvp, mark_function
from infogeo_jax.numerics.reductions import sum_each_term, sum_vector
from infogeo_jax.numerics.special.gamma import (
    STIRLING_SHIFT,
    digamma_difference,
    digamma_unchecked,
    is_gamma_pole,
    lgamma_difference,
    lgamma_remainder,
    lgamma_unchecked,
)


def _mask_outside_domain(a: Array, b: Array, value: Array) -> Array:
    """Returns ``value`` where a, b > 0, and NaN elsewhere."""
    return jnp.where((a > 0) & (b > 0), value, np.nan)


def _sort_pair(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the smaller and the larger of ``a`` and ``b``, elementwise."""
    return jnp.where(a < b, a, b), jnp.where(a < b, b, a)


@custom_jvp
def log_beta(a: Array, b: Array) -> Array:
    """Computes log Γ(a) + log Γ(b) − log Γ(a + b). It is NaN unless a, b > 0."""
    smaller, larger = _sort_pair(a, b)
    value = lgamma_unchecked(smaller) - lgamma_difference(larger, smaller)
    return _mask_outside_domain(a, b, value)


@log_beta.defjvp
def _log_beta_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    a_dot, b_dot = tangents
    grad_a, grad_b = compute_log_beta_gradient(*primals)
    return log_beta(*primals), grad_a * a_dot + grad_b * b_dot


@custom_jvp
def compute_log_beta_gradient(a: Array, b: Array) -> tuple[Array, Array]:
    """Computes the partial derivatives of ``log_beta`` in ``a`` and ``b``."""
    smaller, larger = _sort_pair(a, b)
    digamma_smaller = digamma_unchecked(smaller)
    digamma_total = digamma_unchecked(larger + smaller, is_shifted=larger < STIRLING_SHIFT)
    grad_smaller = _mask_outside_domain(a, b, digamma_smaller - digamma_total)
    grad_larger = _mask_outside_domain(a, b, -digamma_difference(larger, smaller))
    return jnp.where(a < b, grad_smaller, grad_larger), jnp.where(a < b, grad_larger, grad_smaller)


def _subtract_remainders(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Returns ρ(a + b), ρ(a) − ρ(a + b) and ρ(b) − ρ(a + b), for ρ(x) = trigamma(x) − 1 / x."""
    total_remainder = lgamma_remainder(a + b, 2)
    # Below this ratio of the arguments, the midpoint rule gives the difference of two remainders
    # more accurately than subtraction does.
    max_ratio = float(np.finfo(a.dtype).eps) ** (1 / 3)
    smaller, larger = _sort_pair(a, b)
    midpoint_estimate = -smaller * lgamma_remainder(larger + smaller / 2, 3)
    a_difference, b_difference = (
        jnp.where(y < max_ratio * x, midpoint_estimate, lgamma_remainder(x, 2) - total_remainder)
        for x, y in [(a, b), (b, a)]
    )
    return total_remainder, a_difference, b_difference


@compute_log_beta_gradient.defjvp
def _log_beta_gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # As in `log_gamma_integral`, the large terms are factored through d log(a / b).
    a, b = primals
    a_dot, b_dot = tangents
    log_ratio_dot = a_dot / a - b_dot / b
    total_remainder, a_difference, b_difference = _subtract_remainders(a, b)
    grad_a_dot = b / (a + b) * log_ratio_dot + a_difference * a_dot - total_remainder * b_dot
    grad_b_dot = b_difference * b_dot - a / (a + b) * log_ratio_dot - total_remainder * a_dot
    return compute_log_beta_gradient(a, b), (grad_a_dot, grad_b_dot)


@mark_function
def log_beta_with_poles(a: Array, b: Array) -> Array:
    """Computes JAX's ``betaln``, on the domain of ``lgamma_with_poles``."""
    is_valid = (a > 0) & (b > 0)
    value = log_beta(jnp.where(is_valid, a, 1), jnp.where(is_valid, b, 1))
    is_pole = (is_gamma_pole(a) | is_gamma_pole(b)) & (a + b > 0)
    return jnp.where(is_valid, value, jnp.where(is_pole, np.inf, np.nan))


def _split_dominant_entry(alpha: Array) -> tuple[Array, Array, Array]:
    """Separates the entry that exceeds the sum of all others, whose log Γ would cancel.

    Returns:
        The mask of that entry, its value (0 if there is none), and the sum of the other entries.
    """
    total = alpha.sum()

    def partition_entries(alpha: Array) -> tuple[Array, Array]:
        return jnp.where(2 * alpha > total, alpha, 0), jnp.where(2 * alpha > total, 0, alpha)

    dominant, other_sum = sum_each_term(partition_entries, alpha)
    return 2 * alpha > total, dominant, other_sum


@custom_jvp
def log_multivariate_beta(alpha: Array) -> Array:
    """Computes Σ log Γ(αᵢ) − log Γ(Σ αᵢ) for one vector. It is NaN unless all αᵢ > 0."""
    is_dominant, dominant, other_sum = _split_dominant_entry(alpha)
    terms = jnp.where(alpha > 0, jnp.where(is_dominant, 0, lgamma_unchecked(alpha)), np.nan)
    # XLA would fuse a sum with the terms and not vectorize them, so this is a product with ones.
    total = terms @ jnp.ones_like(terms)
    return total - jnp.where(
        dominant > 0, lgamma_difference(dominant, other_sum), lgamma_unchecked(other_sum)
    )


@custom_jvp
def compute_multivariate_beta_gradient(alpha: Array) -> Array:
    """Computes digamma(αᵢ) − digamma(Σ α), the gradient of ``log_multivariate_beta``."""
    is_dominant, dominant, other_sum = _split_dominant_entry(alpha)
    # The barrier keeps XLA from fusing the two scalars into the loop over the entries, and from
    # splitting that loop.
    alpha, digamma_total, dominant_difference = lax.optimization_barrier(
        (alpha, digamma_unchecked(alpha.sum()), digamma_difference(dominant, other_sum))
    )
    is_positive = alpha > 0
    grad = jnp.where(is_dominant, -dominant_difference, digamma_unchecked(alpha) - digamma_total)
    return jnp.where(is_positive, grad, np.nan)


def _log_multivariate_beta_jvp(alpha_dot: Array, _: Array, alpha: Array) -> Array:
    return jnp.sum(compute_multivariate_beta_gradient(alpha) * alpha_dot)


def _multivariate_beta_gradient_jvp(alpha_dot: Array, _: Array, alpha: Array) -> Array:
    """Factors the Hessian as ``_log_beta_gradient_jvp`` does, for each entry and the others."""
    total, total_dot = sum_vector(alpha), sum_vector(alpha_dot)
    is_dominant = 2 * alpha > total
    (dominant, other_sum), (dominant_dot, other_dot) = (
        [sum_vector(jnp.where(mask, x, 0)) for mask in (is_dominant, ~is_dominant)]
        for x in (alpha, alpha_dot)
    )
    is_split = dominant > 0
    dominant, other_sum = (jnp.where(is_split, x, total / 2) for x in (dominant, other_sum))
    # The barrier keeps XLA from fusing these scalars into the loop over the entries.
    total_remainder, remainder_difference = lax.optimization_barrier(
        _subtract_remainders(dominant, other_sum)[:2]
    )
    dominant_tangent = (other_sum * (dominant_dot / dominant) - other_dot) / total
    dominant_tangent += remainder_difference * dominant_dot - total_remainder * other_dot
    tangent = alpha_dot / alpha - total_dot / total
    tangent += lgamma_remainder(alpha, 2) * alpha_dot - total_remainder * total_dot
    return jnp.where(is_dominant, dominant_tangent, tangent)


log_multivariate_beta.defjvps(_log_multivariate_beta_jvp)
compute_multivariate_beta_gradient.defjvps(_multivariate_beta_gradient_jvp)
