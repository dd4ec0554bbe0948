"""The normal family with known standard deviation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import mask_nonpositive, validate_known_scalar
from infogeo_jax.numerics.special.gamma import HALF_LOG_TWO_PI


def normal_known_scale(scale: ArrayInput) -> Family:
    """Returns the normal family with mean μ and known standard deviation σ.

    - Support: any real x.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = μ/σ².
    - Domain: any finite θ.
    - Standard parameters: ``loc`` (μ), shape ``()``.

    Args:
        scale: σ, shape ``()``. It may be traced and differentiated; a traced value that is not
            positive makes results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``loc`` is not finite.

    Raises:
        ValueError: If ``scale`` is not a scalar, or is concrete and not positive and finite.

    Examples:
        >>> print(ig.families.normal_known_scale(2.0).from_params(loc=1.0))
        [0.25]
    """
    scale = validate_known_scalar(scale, "scale")
    return Family(
        Partial(_compute_log_partition, scale),
        reference=[0.0],
        sufficient_statistics=jnp.atleast_1d,
        log_base_measure=Partial(_compute_log_base_measure, scale),
        support=Interval(),
        expected_log_base_measure=Partial(_compute_expected_log_base_measure, scale),
        sampler=Partial(_sample_observation, scale),
        from_params=Partial(_convert_from_params, scale),
        to_params=Partial(_convert_to_params, scale),
        param_shapes={"loc": ()},
        guess=Partial(_convert_from_params, scale),
        recenter=Partial(_build_recentering, scale),
        known={"scale": scale},
        name="normal_known_scale(scale)",
        check_reference=False,
    )


def _compute_log_partition(scale: Array, theta: Array) -> Array:
    return (mask_nonpositive(scale) * theta[0]) ** 2 / 2


def _compute_log_base_measure(scale: Array, x: Array) -> Array:
    return -((x / scale) ** 2) / 2 - jnp.log(scale) - HALF_LOG_TWO_PI


def _compute_expected_log_base_measure(scale: Array, theta: Array, eta: Array) -> Array:
    return _compute_log_base_measure(scale, eta[0]) - 0.5


def _sample_observation(scale: Array, key: PRNGKey, theta: Array) -> Array:
    return scale * (scale * theta[0] + jax.random.normal(key, (), theta.dtype))


def _convert_from_params(scale: Array, loc: Array) -> Array:
    return jnp.atleast_1d(loc / scale**2)


def _convert_to_params(scale: Array, theta: Array) -> dict[str, Array]:
    return {"loc": theta[0] * scale**2}


def _build_recentering(scale: Array, eta: Array) -> Recentering:
    theta_offset = _convert_from_params(scale, eta[0])
    return Recentering(
        observation=lambda x: x - eta[0],
        forward=lambda theta: theta - theta_offset,
        backward=lambda theta: theta + theta_offset,
    )
