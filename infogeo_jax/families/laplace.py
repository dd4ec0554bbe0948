"""The Laplace family of known location."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import bind_parameter_check, validate_known_scalar
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.exponential import exponential


def laplace(loc: ArrayInput = 0.0) -> Family:
    """Returns the Laplace family with known location and scale b.

    - Support: any real x.
    - Sufficient statistics: t(x) = abs(x − ``loc``).
    - Natural parameters: θ = −1 / b.
    - Domain: θ < 0.
    - Standard parameters: ``scale`` (b), shape ``()``.

    Args:
        loc: The location, shape ``()``. It may be traced; a traced value that is not finite makes
            results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``scale`` is not positive.

    Raises:
        ValueError: If ``loc`` is not a scalar, or is concrete and not finite.

    Examples:
        >>> print(ig.families.laplace().from_params(scale=2.0))
        [-0.5]
    """
    loc = validate_known_scalar(loc, "loc", lower_bound=-math.inf)
    family = transformed(
        exponential(),
        forward=Partial(jnp.add, loc),
        inverse=Partial(_compute_distance, loc),
        log_jacobian=_compute_log_jacobian,
        support=Interval(),
    )
    return family.replace(
        log_partition=bind_parameter_check(family.log_partition, loc, lower_bound=-math.inf),
        sampler=Partial(_sample_observation, loc),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"scale": ()},
        known={"loc": loc},
        name="laplace(loc)",
        check_reference=False,
    )


def _compute_distance(loc: Array, y: Array) -> Array:
    return jnp.abs(y - loc)


def _compute_log_jacobian(y: Array) -> Array:
    """Returns log ½, since two observations have each distance from ``loc``."""
    return jnp.full_like(y, -math.log(2))


def _sample_observation(loc: Array, key: PRNGKey, theta: Array) -> Array:
    return loc - jax.random.laplace(key, (), theta.dtype) / theta[0]


def _convert_from_params(scale: Array) -> Array:
    return -1 / scale[None]


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"scale": -1 / theta[0]}
