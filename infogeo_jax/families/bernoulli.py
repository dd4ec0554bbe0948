"""The Bernoulli family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import ParamsWithAlternatives
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Classes
from infogeo_jax.families._common import (
    cache_family,
    logit,
    mask_outside_support,
    select_given_param,
)
from infogeo_jax.numerics.random import sample_uniform


@cache_family
def bernoulli() -> Family:
    """Returns the Bernoulli family, with success probability p.

    - Support: x in {0, 1}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log(p / (1 − p)), the logit.
    - Domain: any real θ. The masks −inf and +inf give p = 0 and p = 1.
    - Standard parameters: ``probs``, shape ``()``. ``from_params`` takes exactly one of ``probs``
      and ``logits``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside [0, 1].

    Examples:
        >>> print(ig.families.bernoulli().from_params(probs=0.5))
        [0.]
    """
    return Family(
        _compute_log_partition,
        reference=[0.0],
        sufficient_statistics=jnp.atleast_1d,
        log_base_measure=_compute_log_base_measure,
        support=Classes(2),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"probs": (), "logits": ()},
        guess=logit,
        boundary=(0, 1),
        recenter=_build_recentering,
        name="bernoulli()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.softplus(theta[0])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support((x == 0) | (x == 1))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return sample_uniform(key, theta.dtype) < _convert_to_params(theta)["probs"]


def _convert_from_params(probs: Array | None = None, logits: Array | None = None) -> Array:
    name, value = select_given_param(probs=probs, logits=logits)
    return (logit(value) if name == "probs" else value)[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return ParamsWithAlternatives({"probs": jnp.exp(-special.softplus(-theta[0]))}, logits=theta[0])


def _build_recentering(eta: Array) -> Recentering:
    """Swaps the outcomes if η > ½, since 1e-20 is representable and 1 − 1e-20 is not."""

    def reflect_theta(theta: Array) -> Array:
        return jnp.where(eta > 0.5, -theta, theta)

    return Recentering(
        observation=lambda x: jnp.where(eta[0] > 0.5, 1 - x, x),
        forward=reflect_theta,
        backward=reflect_theta,
    )
