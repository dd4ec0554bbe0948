"""The Pareto family of known minimum."""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.core.weights import WeightInterval
from infogeo_jax.families._common import bind_parameter_check, validate_known_scalar
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.exponential import exponential


def pareto(scale: ArrayInput) -> Family:
    """Returns the Pareto family with known minimum ``scale`` and tail index α.

    - Support: x ≥ ``scale``.
    - Sufficient statistics: t(x) = log(x / ``scale``).
    - Natural parameters: θ = −α.
    - Domain: θ < 0.
    - Standard parameters: ``alpha`` (α), shape ``()``.

    Args:
        scale: The minimum of the support, shape ``()``. It may be traced; a traced value that is
            not positive and finite makes results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``alpha`` is not positive.

    Raises:
        ValueError: If ``scale`` is not a scalar, or is concrete and not positive and finite.

    Examples:
        >>> print(ig.families.pareto(1.0).from_params(alpha=3.0))
        [-3.]
    """
    scale = validate_known_scalar(scale, "scale")
    family = transformed(
        exponential(),
        forward=Partial(_convert_from_exponential, scale),
        inverse=Partial(_convert_to_exponential, scale),
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=Partial(_compute_expected_log_jacobian, scale),
        support=WeightInterval(scale),
    )
    return family.replace(
        log_partition=bind_parameter_check(family.log_partition, scale),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"alpha": ()},
        known={"scale": scale},
        name="pareto(scale)",
        check_reference=False,
    )


def _convert_from_exponential(scale: Array, x: Array) -> Array:
    return scale * jnp.exp(x)


def _convert_to_exponential(scale: Array, y: Array) -> Array:
    """Computes log(y / scale), clamped at 0.

    The support already excludes any ``y`` that is below ``scale`` by more than rounding error.
    """
    return jnp.log1p(jnp.where(y < scale, 0, y - scale) / scale)


def _compute_log_jacobian(y: Array) -> Array:
    return -jnp.log(y)


def _compute_expected_log_jacobian(scale: Array, theta: Array, eta: Array) -> Array:
    return -jnp.log(scale) - eta[0]


def _convert_from_params(alpha: Array) -> Array:
    return -alpha[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"alpha": -theta[0]}
