"""The Poisson family."""

import math

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.count_window import mark_window_function
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Counts
from infogeo_jax.families._common import (
    cache_family,
    compute_count_statistics,
    is_count,
    mask_outside_support,
    safe_log,
)
from infogeo_jax.numerics.random import sample_poisson


@cache_family
def poisson() -> Family:
    """Returns the Poisson family, with mean λ.

    - Support: x in {0, 1, 2, …}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log λ.
    - Domain: any real θ. The mask −inf gives λ = 0, a point mass at 0.
    - Standard parameters: ``rate`` (λ), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``rate`` is negative.

    Examples:
        >>> theta = ig.families.poisson().from_params(rate=2.0)
        >>> print(f"{theta[0]:.4f}")
        0.6931
    """
    return Family(
        _compute_log_partition,
        reference=[0.0],
        sufficient_statistics=Partial(compute_count_statistics),
        log_base_measure=Partial(_compute_log_base_measure),
        support=Counts(),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"rate": ()},
        guess=safe_log,
        boundary=(0, math.inf),
        name="poisson()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return jnp.exp(theta[0])


@mark_window_function
def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(is_count(x), -special.lgamma(x + 1))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return sample_poisson(key, jnp.exp(theta[0]))


def _convert_from_params(rate: Array) -> Array:
    return safe_log(rate)[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"rate": jnp.exp(theta[0])}
