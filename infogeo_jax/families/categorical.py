"""The categorical family."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import ArrayFn, PRNGKey
from infogeo_jax.core.domain import MASK_THRESHOLD
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import ParamsWithAlternatives
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Classes
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families._common import (
    cache_family,
    is_count,
    mask_outside_support,
    safe_log,
    select_given_param,
)
from infogeo_jax.numerics.random import sample_index, sample_uniform
from infogeo_jax.numerics.special.logits import softmax


@cache_family
def categorical(k: int) -> Family:
    """Returns the categorical family over k classes.

    - Support: x in {0, 1, …, k − 1}.
    - Sufficient statistics: t(x) is the one-hot encoding of x.
    - Natural parameters: θ is the k logits. Adding a constant to all of them gives the same
      distribution.
    - Domain: any real θ. All but one logit may be the mask −inf, which excludes that class.
    - Standard parameters: ``probs``, shape ``(k,)``. ``from_params`` takes exactly one of ``probs``
      and ``logits``, and ``probs`` need not sum to 1.

    Args:
        k: The number of classes, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension k with scalar observations. Its ``from_params`` returns NaN where
        a probability is negative or all are 0.

    Raises:
        ValueError: If ``k`` is not an integer of at least 1.

    Examples:
        >>> print(ig.families.categorical(2).from_params(probs=[1.0, 0.0]))
        [  0. -inf]
    """
    k = validate_integer(k, "k")
    statistics, log_base_measure = _build_observation_hooks(k)
    return Family(
        special.logsumexp,
        reference=np.zeros(k),
        sufficient_statistics=statistics,
        log_base_measure=log_base_measure,
        support=Classes(k),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"probs": (k,), "logits": (k,)},
        guess=safe_log,
        boundary=(0, math.inf),
        recenter=_build_recentering,
        name=f"categorical({k})",
        check_reference=False,
    )


@functools.cache
def _build_observation_hooks(k: int) -> tuple[ArrayFn, ArrayFn]:
    """Returns t and log h for k classes, cached so that equal calls give equal families."""

    def compute_statistics(x: Array) -> Array:
        return (x == jnp.arange(k, dtype=x.dtype)).astype(x.dtype)

    def compute_log_base_measure(x: Array) -> Array:
        return mask_outside_support(is_count(x) & (x < k))

    return compute_statistics, compute_log_base_measure


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return sample_index(sample_uniform(key, theta.dtype), softmax(theta))


def _convert_from_params(probs: Array | None = None, logits: Array | None = None) -> Array:
    name, value = select_given_param(probs=probs, logits=logits)
    return safe_log(value) if name == "probs" else value


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return ParamsWithAlternatives({"probs": softmax(theta)}, logits=theta)


def _build_recentering(eta: Array) -> Recentering:
    """Subtracts the logit of the most probable class, so its log probability does not cancel."""

    def center_theta(theta: Array) -> Array:
        offset = theta[jnp.argmax(eta)]
        # Subtracting a masked logit would lose the other logits to rounding.
        return theta - jnp.where(offset > -MASK_THRESHOLD, offset, 0)

    return Recentering(forward=center_theta)
