"""The normal family."""

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_nonpositive
from infogeo_jax.numerics.special.gamma import HALF_LOG_TWO_PI


@cache_family
def normal() -> Family:
    """Returns the normal family, with mean μ and standard deviation σ.

    - Support: any real x.
    - Sufficient statistics: t(x) = (x, x²).
    - Natural parameters: θ = (μ/σ², −1/(2σ²)).
    - Domain: the second entry of θ negative.
    - Standard parameters: ``loc`` (μ) and ``scale`` (σ), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``scale`` is not positive.

    Examples:
        >>> print(ig.families.normal().from_params(loc=1.0, scale=0.5))
        [ 4. -2.]
    """
    return Family(
        _compute_log_partition,
        reference=[0.0, -0.5],
        sufficient_statistics=_compute_statistics,
        support=Interval(),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"loc": (), "scale": ()},
        guess=_guess_theta,
        recenter=_build_recentering,
        name="normal()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    precision = -2 * theta[1]
    return (special.square_over(theta[0], precision) - jnp.log(precision)) / 2 + HALF_LOG_TWO_PI


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([x, x**2])


def _convert_from_moments(mean: Array, variance: Array) -> Array:
    return jnp.stack([mean / variance, -0.5 / variance])


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    standard_params = _convert_to_params(theta)
    z = jax.random.normal(key, (), theta.dtype)
    return standard_params["loc"] + standard_params["scale"] * z


def _convert_from_params(loc: Array, scale: Array) -> Array:
    return _convert_from_moments(loc, mask_nonpositive(scale) ** 2)


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"loc": -0.5 * theta[0] / theta[1], "scale": (-2 * theta[1]) ** -0.5}


def _guess_theta(eta: Array) -> Array:
    return _convert_from_moments(eta[0], eta[1] - eta[0] ** 2)


def _build_recentering(eta: Array) -> Recentering:
    def shift_theta(theta: Array, offset: Array) -> Array:
        """Returns the θ of x + ``offset``."""
        return jnp.stack([theta[0] - 2 * offset * theta[1], theta[1]])

    return Recentering(
        observation=lambda x: x - eta[0],
        forward=lambda theta: shift_theta(theta, -eta[0]),
        backward=lambda theta: shift_theta(theta, eta[0]),
    )
