"""The family of exponential distributions."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_outside_support
from infogeo_jax.numerics.random import sample_uniform


@cache_family
def exponential() -> Family:
    """Returns the family of exponential distributions, with densities λ exp(−λx).

    - Support: x ≥ 0.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = −λ.
    - Domain: θ < 0.
    - Standard parameters: ``rate`` (λ), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``rate`` is not positive.

    Examples:
        >>> print(ig.families.exponential().from_params(rate=2.0))
        [-2.]
    """
    return Family(
        _compute_log_partition,
        reference=[-1.0],
        sufficient_statistics=jnp.atleast_1d,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"rate": ()},
        guess=_guess_theta,
        name="exponential()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return -jnp.log(-theta[0])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(x >= 0)


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return jnp.log(sample_uniform(key, theta.dtype)) / theta[0]


def _convert_from_params(rate: Array) -> Array:
    return -rate[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"rate": -theta[0]}


def _guess_theta(eta: Array) -> Array:
    return -1 / eta
