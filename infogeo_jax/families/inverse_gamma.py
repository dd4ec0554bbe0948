"""The inverse gamma family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.gamma import gamma


@cache_family
def inverse_gamma() -> Family:
    """Returns the inverse gamma family, of the reciprocal of a gamma variable.

    - Support: x > 0.
    - Sufficient statistics: t(x) = (−log x, 1 / x).
    - Natural parameters: θ = (α, −β).
    - Domain: α > 0 and β > 0.
    - Standard parameters: ``concentration`` (α) and ``rate`` (β), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``concentration`` or ``rate`` is not positive.

    Examples:
        >>> print(ig.families.inverse_gamma().from_params(concentration=3.0, rate=2.0))
        [ 3. -2.]
    """
    return transformed(
        gamma(),
        forward=jnp.reciprocal,
        inverse=jnp.reciprocal,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
        support=Interval(0.0),
        name="inverse_gamma()",
    )


def _compute_log_jacobian(y: Array) -> Array:
    return -2 * jnp.log(y)


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return 2 * eta[0]
