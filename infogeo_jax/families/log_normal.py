"""The log-normal family."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.normal import normal


@cache_family
def log_normal() -> Family:
    """Returns the log-normal family, in which log x has mean μ and standard deviation σ.

    - Support: x > 0.
    - Sufficient statistics: t(x) = (log x, log² x).
    - Natural parameters: θ = (μ/σ², −1/(2σ²)).
    - Domain: the second entry of θ negative.
    - Standard parameters: ``loc`` (μ) and ``scale`` (σ), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``scale`` is not positive.

    Examples:
        >>> print(ig.families.log_normal().from_params(loc=1.0, scale=0.5))
        [ 4. -2.]
    """
    family = transformed(
        normal(),
        forward=jnp.exp,
        inverse=jnp.log,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
        support=Interval(0.0),
    )
    return family.replace(recenter=_build_recentering, name="log_normal()")


def _compute_log_jacobian(y: Array) -> Array:
    return -jnp.log(y)


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return -eta[0]


def _build_recentering(eta: Array) -> Recentering:
    """Divides observations by the geometric mean, which shifts their logarithms."""
    # The clip keeps the scale factor exp(−η₀) well within the floating-point range.
    max_log_scale = np.log(np.finfo(eta.dtype).max).item() / 2
    eta = jnp.clip(eta, -max_log_scale, max_log_scale)
    recentering = normal().get_recentering(eta)
    return recentering._replace(observation=lambda y: y * jnp.exp(-eta[0]), log_jacobian=-eta[0])
