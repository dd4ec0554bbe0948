"""The continuous Bernoulli family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_outside_support
from infogeo_jax.families.bernoulli import bernoulli
from infogeo_jax.numerics.random import sample_uniform

# The quantile function is 0 / 0 at θ = 0, so its Taylor series is used below this abs(θ).
_MAX_SERIES_SLOPE = 1e-4


@cache_family
def continuous_bernoulli() -> Family:
    """Returns the continuous Bernoulli family, with densities proportional to exp(θx).

    - Support: 0 ≤ x ≤ 1.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log(p / (1 − p)), the logit of ``probs``.
    - Domain: any finite θ.
    - Standard parameters: ``logits``, shape ``()``. ``from_params`` takes exactly one of ``probs``
      and ``logits``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside (0, 1).

    Examples:
        >>> print(ig.families.continuous_bernoulli().from_params(probs=0.5))
        [0.]
    """
    return bernoulli().replace(
        log_partition=_compute_log_partition,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0, 1.0),
        sampler=_sample_observation,
        to_params=_convert_to_params,
        guess=_guess_theta,
        boundary=None,
        name="continuous_bernoulli()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.log_exprel(theta[0])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support((x >= 0) & (x <= 1))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    """Samples by inverting the distribution function.

    The quantile is computed as a distance from the mode, 0 or 1, so that exp θ cannot overflow.
    """
    u = sample_uniform(key, theta.dtype)
    (slope,) = theta
    use_series = jnp.abs(slope) < _MAX_SERIES_SLOPE
    negative_slope = jnp.where(use_series, -1, -jnp.abs(slope))
    level = jnp.where(slope > 0, 1 - u, u)
    mode_distance = jnp.log1p(level * jnp.expm1(negative_slope)) / negative_slope
    series = u + u * (1 - u) * slope * (1 / 2 + (1 - 2 * u) * slope / 6)
    return jnp.where(use_series, series, jnp.where(slope > 0, 1 - mode_distance, mode_distance))


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"logits": theta[0]}


def _guess_theta(eta: Array) -> Array:
    """Approximates θ, with the exact value at η = ½ and the exact asymptotes at 0 and 1."""
    return (2 * eta - 1) * (1 / (eta * (1 - eta)) + 8 * eta * (1 - eta))
