"""The Weibull family with known shape and the Rayleigh family, powers of an exponential."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.core.weights import mark_constant
from infogeo_jax.families._common import (
    bind_parameter_check,
    cache_family,
    mask_nonpositive,
    validate_known_scalar,
)
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.exponential import exponential


def weibull(concentration: ArrayInput) -> Family:
    """Returns the Weibull family with known shape k and scale λ.

    - Support: x > 0, and also x = 0 if k = 1.
    - Sufficient statistics: t(x) = xᵏ.
    - Natural parameters: θ = −λ⁻ᵏ.
    - Domain: θ < 0.
    - Standard parameters: ``scale`` (λ), shape ``()``.

    Args:
        concentration: The shape parameter k, a scalar. It may be traced; a traced value that is
            not positive and finite makes results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``scale`` is not positive.

    Raises:
        ValueError: If ``concentration`` is not a scalar, or is concrete and not positive and
            finite.

    Examples:
        >>> print(ig.families.weibull(3.0).from_params(scale=2.0))
        [-0.125]
    """
    k = validate_known_scalar(concentration, "concentration")
    family = transformed(
        exponential(),
        forward=Partial(_convert_from_exponential, k),
        inverse=Partial(_convert_to_exponential, k),
        log_jacobian=Partial(_compute_log_jacobian, k),
        expected_log_jacobian=Partial(_compute_expected_log_jacobian, k),
        support=Interval(0.0),
    )
    return family.replace(
        log_partition=bind_parameter_check(family.log_partition, k),
        from_params=Partial(_convert_from_params, k),
        to_params=Partial(_convert_to_params, k),
        param_shapes={"scale": ()},
        known={"concentration": k},
        name="weibull(concentration)",
        check_reference=False,
    )


@cache_family
def rayleigh() -> Family:
    """Returns the Rayleigh family, of the norm of a two-dimensional N(0, σ²I) vector.

    - Support: x > 0.
    - Sufficient statistics: t(x) = x².
    - Natural parameters: θ = −1/(2σ²).
    - Domain: θ < 0.
    - Standard parameters: ``scale`` (σ), shape ``()``.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``scale`` is not positive.

    Examples:
        >>> print(ig.families.rayleigh().from_params(scale=0.5))
        [-2.]
    """
    return weibull(mark_constant(2.0)).replace(
        from_params=_convert_from_rayleigh_params,
        to_params=_convert_to_rayleigh_params,
        known=None,
        name="rayleigh()",
    )


def _convert_from_exponential(k: Array, x: Array) -> Array:
    return x ** (1 / k)


def _convert_to_exponential(k: Array, y: Array) -> Array:
    return y**k


def _compute_log_jacobian(k: Array, y: Array) -> Array:
    return jnp.log(k) + jax.scipy.special.xlogy(k - 1, y)


def _compute_expected_log_jacobian(k: Array, theta: Array, eta: Array) -> Array:
    return jnp.log(k) + (1 - 1 / k) * (jnp.log(eta[0]) - np.euler_gamma)


def _convert_from_params(k: Array, scale: Array) -> Array:
    return -(mask_nonpositive(scale)[None] ** -k)


def _convert_to_params(k: Array, theta: Array) -> dict[str, Array]:
    return {"scale": _convert_from_exponential(k, -1 / theta[0])}


def _convert_from_rayleigh_params(scale: Array) -> Array:
    return -0.5 / mask_nonpositive(scale)[None] ** 2


def _convert_to_rayleigh_params(theta: Array) -> dict[str, Array]:
    return {"scale": lax.rsqrt(-2 * theta[0])}
