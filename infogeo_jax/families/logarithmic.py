"""Fisher's logarithmic series family."""

import math

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Counts
from infogeo_jax.families._common import cache_family, is_count, mask_outside_support
from infogeo_jax.numerics.random import sample_uniform
from infogeo_jax.numerics.special.elementary import evaluate_polynomial, log1p

# Below this p, the terms of −log(1 − p) from this order on are smaller than rounding error.
_MAX_SERIES_PROBABILITY = 0.1
_SERIES_ORDER = 24


@cache_family
def logarithmic() -> Family:
    """Returns the logarithmic series family, with probabilities proportional to pˣ / x.

    - Support: x in {1, 2, 3, …}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log p.
    - Domain: finite θ < 0.
    - Standard parameters: ``probs`` (p), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside (0, 1).

    Examples:
        >>> theta = ig.families.logarithmic().from_params(probs=0.5)
        >>> print(f"{theta[0]:.4f}")
        -0.6931
    """
    return Family(
        _compute_log_partition,
        reference=[-math.log(2)],
        sufficient_statistics=jnp.atleast_1d,
        log_base_measure=_compute_log_base_measure,
        support=Counts(),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"probs": ()},
        guess=_guess_theta,
        name="logarithmic()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    """Computes ψ = log(−log(1 − p)), where p = exp θ.

    At a small p, ψ is θ plus a correction of order p that holds all of the curvature. The direct
    formula loses it to cancellation, so the correction is summed as a series.
    """
    use_series = theta[0] < math.log(_MAX_SERIES_PROBABILITY)
    p = jnp.exp(jnp.where(use_series, theta[0], -1))
    coefficients = [1 / k for k in range(2, _SERIES_ORDER)]
    series = theta[0] + log1p(p * evaluate_polynomial(p, coefficients))
    direct = jnp.log(-special.log1mexp(jnp.where(use_series, -1, theta[0])))
    return jnp.where(use_series, series, direct)


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(is_count(x - 1), -jnp.log(x))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    """Samples by Kemp's method, as a mixture of geometric distributions."""
    u, v = sample_uniform(key, theta.dtype, (2,))
    exponent = u * special.log1mexp(theta[0])
    return jnp.where(exponent < 0, 1 + jnp.floor(jnp.log(v) / special.log1mexp(exponent)), 1)


def _convert_from_params(probs: Array) -> Array:
    return jnp.log(probs)[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"probs": jnp.exp(theta[0])}


def _guess_theta(eta: Array) -> Array:
    """Applies Birch's approximation of the odds p / (1 − p)."""
    log_mean = jnp.log(eta)
    return -jnp.log1p(1 / (((5 / 3 - log_mean / 16) * (eta - 1) + 2) * log_mean))
