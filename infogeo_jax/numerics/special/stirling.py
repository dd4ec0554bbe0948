"""What remains of log Γ and of its relatives without the large terms of Stirling's formula."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax.numerics.special.elementary import log
from infogeo_jax.numerics.special.gamma import (
    HALF_LOG_TWO_PI,
    STIRLING_SHIFT,
    compute_digamma_minus_log,
    compute_rising_factorial,
    compute_stirling_correction,
    lgamma_remainder,
)


def _evaluate_shifted_terms(x: Array) -> tuple[Array, Array, Array]:
    """Returns the shift s, log z for z = x + s, and log Γ(x) − (z − ½) log z + x."""
    is_shifted = x < STIRLING_SHIFT
    shift = jnp.where(is_shifted, STIRLING_SHIFT, jnp.zeros_like(x))
    log_factorial = log(jnp.where(is_shifted, compute_rising_factorial(x), 1), check_domain=False)
    remainder = HALF_LOG_TWO_PI + compute_stirling_correction(x + shift, 0) - shift - log_factorial
    return shift, log(x + shift, check_domain=False), remainder


def compute_lgamma_excess(x: Array) -> Array:
    """Computes log Γ(x) − x log x + x for positive, finite ``x``."""
    shift, log_z, remainder = _evaluate_shifted_terms(x)
    log_ratio = jnp.where(shift > 0, log_z - log(x, check_domain=False), 0)
    return remainder + (shift - 0.5) * log_z + x * log_ratio


def compute_digamma_excess(x: Array) -> Array:
    """Computes digamma(x) − log x for positive, finite ``x``."""
    is_shifted = x < STIRLING_SHIFT
    log_ratio = log(jnp.where(is_shifted, 1 + STIRLING_SHIFT / x, 1), check_domain=False)
    return compute_digamma_minus_log(x, is_shifted) + log_ratio


@custom_jvp
def compute_lgamma_intercept(x: Array) -> Array:
    """Computes log Γ(x) − x digamma(x) + x for positive, finite ``x``."""
    shift, log_z, remainder = _evaluate_shifted_terms(x)
    return remainder + (shift - 0.5) * log_z - x * compute_digamma_minus_log(x, shift > 0)


compute_lgamma_intercept.defjvps(lambda x_dot, _, x: -x * lgamma_remainder(x, 2) * x_dot)
