"""The negative binomial and geometric families."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import ParamsWithAlternatives
from infogeo_jax.core.supports import Counts
from infogeo_jax.core.weights import mark_constant
from infogeo_jax.families._common import (
    cache_family,
    is_count,
    logit,
    mask_outside_support,
    safe_log,
    scale_log_partition,
    select_given_param,
    validate_known_scalar,
)
from infogeo_jax.numerics.random import sample_log_gamma, sample_poisson, sample_uniform


def negative_binomial(total_count: ArrayInput) -> Family:
    """Returns the negative binomial family, of the successes before ``total_count`` failures.

    As in NumPyro, the mean is ``total_count * probs / (1 - probs)``.

    - Support: x in {0, 1, 2, …}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log p, for the success probability p.
    - Domain: θ < 0. The mask −inf gives p = 0, a point mass at 0.
    - Standard parameters: ``probs``, shape ``()``. ``from_params`` takes exactly one of ``probs``
      and ``logits``.

    Args:
        total_count: The number of failures, any positive real number, shape ``()``. It may be
            traced; a traced value that is not positive makes results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside [0, 1).

    Raises:
        ValueError: If ``total_count`` is not a scalar, or is concrete and not positive and finite.

    Examples:
        >>> theta = ig.families.negative_binomial(3).from_params(probs=0.5)
        >>> print(f"{theta[0]:.4f}")
        -0.6931
    """
    total_count = validate_known_scalar(total_count, "total_count")
    return Family(
        Partial(scale_log_partition, total_count, Partial(_compute_log_partition)),
        reference=[-math.log(2)],
        sufficient_statistics=jnp.atleast_1d,
        log_base_measure=Partial(_compute_log_base_measure, total_count),
        support=Counts(),
        sampler=Partial(_sample_observation, total_count),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"probs": (), "logits": ()},
        guess=Partial(_guess_theta, total_count),
        boundary=(0, math.inf),
        known={"total_count": total_count},
        name="negative_binomial(total_count)",
        check_reference=False,
    )


@cache_family
def geometric() -> Family:
    """Returns the geometric family, of the number of failures before the first success.

    - Support: x in {0, 1, 2, …}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log(1 − p), for the success probability p.
    - Domain: θ < 0. The mask −inf gives p = 1, a point mass at 0.
    - Standard parameters: ``probs``, shape ``()``. ``from_params`` takes exactly one of ``probs``
      and ``logits``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside (0, 1].

    Examples:
        >>> theta = ig.families.geometric().from_params(probs=0.75)
        >>> print(f"{theta[0]:.4f}")
        -1.3863
    """
    return negative_binomial(mark_constant(1.0)).replace(
        log_base_measure=_compute_geometric_log_base_measure,
        sampler=_sample_geometric_observation,
        from_params=_convert_from_geometric_params,
        to_params=_convert_to_geometric_params,
        known=None,
        name="geometric()",
    )


def _compute_log_partition(theta: Array) -> Array:
    """Computes ψ for ``total_count`` = 1."""
    return -special.log1mexp(theta[0])


def _compute_log_base_measure(total_count: Array, x: Array) -> Array:
    """Computes the log of the binomial coefficient C(x + ``total_count`` − 1, x)."""
    safe_x = jnp.where(x > 0, x, 1)
    log_coefficient = -jnp.log(safe_x) - special.log_beta(safe_x, total_count)
    return mask_outside_support(is_count(x), jnp.where(x > 0, log_coefficient, 0))


def _sample_observation(total_count: Array, key: PRNGKey, theta: Array) -> Array:
    """Samples a Poisson count whose rate is gamma distributed."""
    gamma_key, poisson_key = jax.random.split(key)
    rate = jnp.exp(sample_log_gamma(gamma_key, total_count)) / jnp.expm1(-theta[0])
    return sample_poisson(poisson_key, rate)


def _convert_from_params(probs: Array | None = None, logits: Array | None = None) -> Array:
    name, value = select_given_param(probs=probs, logits=logits)
    return (safe_log(value) if name == "probs" else -special.softplus(-value))[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return ParamsWithAlternatives({"probs": jnp.exp(theta[0])}, logits=_compute_logits(theta))


def _compute_logits(theta: Array) -> Array:
    return theta[0] - special.log1mexp(theta[0])


def _guess_theta(total_count: Array, eta: Array) -> Array:
    return -jnp.log1p(total_count / eta)


def _compute_geometric_log_base_measure(x: Array) -> Array:
    return mask_outside_support(is_count(x))


def _sample_geometric_observation(key: PRNGKey, theta: Array) -> Array:
    return jnp.floor(jnp.log(sample_uniform(key, theta.dtype)) / theta[0])


def _convert_from_geometric_params(
    probs: Array | None = None, logits: Array | None = None
) -> Array:
    name, value = select_given_param(probs=probs, logits=logits)
    return _convert_from_params(logits=-(logit(value) if name == "probs" else value))


def _convert_to_geometric_params(theta: Array) -> dict[str, Array]:
    return ParamsWithAlternatives({"probs": -jnp.expm1(theta[0])}, logits=-_compute_logits(theta))
