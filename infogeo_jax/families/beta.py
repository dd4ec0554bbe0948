"""The beta family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import (
    cache_family,
    compute_negative_mean_log_sum,
    guess_concentrations,
    mask_outside_support,
)
from infogeo_jax.numerics.random import sample_dirichlet


@cache_family
def beta() -> Family:
    """Returns the beta family, with densities proportional to x^(α − 1) (1 − x)^(β − 1).

    - Support: 0 < x < 1.
    - Sufficient statistics: t(x) = (log x, log(1 − x)).
    - Natural parameters: θ = (α, β).
    - Domain: α > 0 and β > 0.
    - Standard parameters: ``concentration1`` (α) and ``concentration0`` (β), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        a concentration is not positive.

    Examples:
        >>> print(ig.families.beta().from_params(concentration1=2.0, concentration0=3.0))
        [2. 3.]
    """
    return Family(
        _compute_log_partition,
        reference=[1.0, 1.0],
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0, 1.0),
        expected_log_base_measure=compute_negative_mean_log_sum,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"concentration1": (), "concentration0": ()},
        guess=guess_concentrations,
        name="beta()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.log_beta(theta[0], theta[1])


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([jnp.log(x), jnp.log1p(-x)])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support((x > 0) & (x < 1), -jnp.log(x) - jnp.log1p(-x))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return sample_dirichlet(key, theta)[0]


def _convert_from_params(concentration1: Array, concentration0: Array) -> Array:
    return jnp.stack([concentration1, concentration0])


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"concentration1": theta[0], "concentration0": theta[1]}
