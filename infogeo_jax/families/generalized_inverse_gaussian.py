"""The generalized inverse Gaussian family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_outside_support


@cache_family
def generalized_inverse_gaussian() -> Family:
    """Returns the generalized inverse Gaussian family.

    Its densities are proportional to x^(p − 1) exp(−(a x + b / x) / 2).

    - Support: x > 0.
    - Sufficient statistics: t(x) = (log x, x, 1 / x).
    - Natural parameters: θ = (p, −a/2, −b/2).
    - Domain: any real p, a > 0 and b > 0.
    - Standard parameters: ``p``, ``a`` and ``b``, all of shape ``()``.

    Returns:
        A ``Family`` of dimension 3 with scalar observations. Its ``from_params`` returns NaN where
        ``a`` or ``b`` is not positive.

    Examples:
        >>> print(ig.families.generalized_inverse_gaussian().from_params(p=1.0, a=2.0, b=4.0))
        [ 1. -1. -2.]
    """
    return Family(
        _compute_log_partition,
        reference=[0.0, -1.0, -1.0],
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0),
        expected_log_base_measure=_compute_expected_log_base_measure,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"p": (), "a": (), "b": ()},
        guess=_guess_theta,
        name="generalized_inverse_gaussian()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.log_bessel_integral(theta[0], -theta[1], -theta[2])


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([jnp.log(x), x, 1 / x])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(x > 0, -jnp.log(x))


def _compute_expected_log_base_measure(theta: Array, eta: Array) -> Array:
    return -eta[0]


def _convert_from_params(p: Array, a: Array, b: Array) -> Array:
    return jnp.stack([p, -a / 2, -b / 2])


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"p": theta[0], "a": -2 * theta[1], "b": -2 * theta[2]}


def _guess_theta(eta: Array) -> Array:
    """Returns the θ with p = 0 that approximately matches E[x] and E[1 / x]."""
    scale = jnp.sqrt(eta[1] / eta[2])
    concentration = 0.5 / (eta[1] * eta[2] - 1)
    return jnp.stack([jnp.zeros_like(scale), -concentration / scale, -concentration * scale])
