"""The chi-square and chi families."""

import math

import jax.numpy as jnp
from jax import Array

from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import approximate_inverse_digamma, cache_family
from infogeo_jax.families.combinators import restricted, transformed
from infogeo_jax.families.gamma import gamma


@cache_family
def chi_square() -> Family:
    """Returns the chi-square family, the gamma distributions of rate ½ and concentration ν/2.

    - Support: x > 0.
    - Sufficient statistics: t(x) = log x.
    - Natural parameters: θ = ν/2.
    - Domain: θ > 0.
    - Standard parameters: ``df`` (ν), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``df`` is not positive.

    Examples:
        >>> print(ig.families.chi_square().from_params(df=3.0))
        [1.5]
    """
    return restricted(
        gamma(),
        _embed_theta,
        reference=[1.0],
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"df": ()},
        guess=_guess_theta,
        name="chi_square()",
        check_reference=False,
    )


@cache_family
def chi() -> Family:
    """Returns the chi family, of the square root of a chi-square with ν degrees of freedom.

    - Support: x > 0.
    - Sufficient statistics: t(x) = 2 log x.
    - Natural parameters: θ = ν/2.
    - Domain: θ > 0.
    - Standard parameters: ``df`` (ν), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``df`` is not positive.

    Examples:
        >>> print(ig.families.chi().from_params(df=3.0))
        [1.5]
    """
    return transformed(
        chi_square(),
        forward=jnp.sqrt,
        inverse=jnp.square,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
        support=Interval(0.0),
        name="chi()",
    )


def _embed_theta(u: Array) -> Array:
    """Returns the gamma family's θ for concentration ``u`` and rate ½."""
    return jnp.append(u, -0.5)


def _convert_from_params(df: Array) -> Array:
    return df[None] / 2


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"df": 2 * theta[0]}


def _guess_theta(eta: Array) -> Array:
    return approximate_inverse_digamma(eta - math.log(2))


def _compute_log_jacobian(y: Array) -> Array:
    return jnp.log(2 * y)


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return math.log(2) + eta[0] / 2
