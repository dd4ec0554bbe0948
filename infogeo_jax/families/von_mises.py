"""The von Mises–Fisher family of unit vectors and the von Mises family of angles."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families._common import cache_family, mask_outside_support
from infogeo_jax.numerics.quadrature.quantiles import sample_by_inversion
from infogeo_jax.numerics.random import sample_uniform
from infogeo_jax.numerics.reductions import dot

# The tolerance on the norm of an observation. It accepts unit vectors rounded to bfloat16.
_NORM_TOLERANCE = 2.0**-8
# The sampler inverts the distribution of the angle from the mean direction on `_PANEL_COUNT`
# quadrature panels. The mass beyond `_MAX_DEVIATIONS` standard deviations is negligible.
_MAX_DEVIATIONS = 14
_PANEL_COUNT = 8


@cache_family
def von_mises_fisher(n: int) -> Family:
    """Returns the von Mises–Fisher family of unit vectors, with mean direction μ.

    - Support: unit vectors of length n. A vector whose norm is within 2⁻⁸ of 1 is accepted and
      normalized.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = κμ.
    - Domain: any finite θ. θ = 0 is the uniform distribution, for which ``to_params`` gives the
      first basis vector as μ.
    - Standard parameters: ``mean_direction`` (μ), shape ``(n,)``, and ``concentration`` (κ), shape
      ``()``.

    Args:
        n: The length of an observation, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension n with observations of shape ``(n,)``. Its ``from_params`` returns
        NaN where ``mean_direction`` is not a unit vector or ``concentration`` is negative.

    Raises:
        ValueError: If ``n`` is not an integer of at least 2.

    Examples:
        >>> family = ig.families.von_mises_fisher(2)
        >>> print(family.from_params(mean_direction=[0.0, 1.0], concentration=2.0))
        [0. 2.]
    """
    n = validate_integer(n, "n", minimum=2)
    return Family(
        special.log_sphere_integral,
        reference=np.zeros(n),
        sufficient_statistics=_normalize_vector,
        log_base_measure=_compute_log_base_measure,
        event_shape=(n,),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"mean_direction": (n,), "concentration": ()},
        guess=_guess_theta,
        name=f"von_mises_fisher({n})",
        check_reference=False,
    )


@cache_family
def von_mises() -> Family:
    """Returns the von Mises family of angles, with mean direction μ.

    - Support: angles in radians. Samples lie in [−π, π], and any other real x is read modulo 2π.
    - Sufficient statistics: t(x) = (cos x, sin x).
    - Natural parameters: θ = (κ cos μ, κ sin μ).
    - Domain: any finite θ. θ = 0 is the uniform distribution, for which ``to_params`` gives μ = 0.
    - Standard parameters: ``loc`` (μ) and ``concentration`` (κ), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``concentration`` is negative.

    Examples:
        >>> print(ig.families.von_mises().from_params(loc=0.0, concentration=2.0))
        [2. 0.]
    """
    return von_mises_fisher(2).replace(
        sufficient_statistics=_build_unit_vector,
        log_base_measure=None,  # No mask, so angles outside [−π, π] are valid observations.
        event_shape=(),
        sampler=_sample_angle,
        support=Interval(-math.pi, math.pi),
        from_params=_convert_from_angle_params,
        to_params=_convert_to_angle_params,
        param_shapes={"loc": (), "concentration": ()},
        name="von_mises()",
    )


def _normalize_vector(x: Array) -> Array:
    return x * lax.rsqrt(dot(x, x))


def _is_unit_vector(x: Array) -> Array:
    return jnp.abs(jnp.sqrt(dot(x, x)) - 1) <= _NORM_TOLERANCE


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(_is_unit_vector(x))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    """Samples the angle from the mean direction by inversion, and a uniform tangent direction.

    The density of the angle is proportional to sinⁿ⁻²(angle) exp(κ cos(angle)).
    """
    angle_key, tangent_key = jax.random.split(key)
    standard_params = _convert_to_params(theta)
    mean = standard_params["mean_direction"]
    kappa = standard_params["concentration"]
    sine_power = theta.size - 2

    def compute_log_density(angle: Array) -> Array:
        log_area = sine_power * jnp.log(jnp.abs(jnp.sin(angle))) if sine_power else 0
        # κ (cos(angle) − 1), in a form that does not cancel at small angles.
        return log_area - 2 * kappa * jnp.sin(angle / 2) ** 2

    # The negative second derivative of the log density at its mode; for n = 2, twice that value.
    curvature = jnp.hypot(sine_power, 2 * kappa)
    mode = jnp.arcsin(jnp.sqrt(2 * sine_power / (sine_power + curvature))) if sine_power else 0
    offsets = np.array([-_MAX_DEVIATIONS, _MAX_DEVIATIONS]) * lax.rsqrt(curvature)
    limits = jnp.clip(mode + offsets, 0, math.pi)
    panel_bounds = jnp.linspace(limits[0], limits[1], _PANEL_COUNT + 1, dtype=theta.dtype)
    u = sample_uniform(angle_key, theta.dtype)
    angle = sample_by_inversion(u, compute_log_density, panel_bounds)

    z = jax.random.normal(tangent_key, theta.shape, theta.dtype)
    tangent = _normalize_vector(z - dot(z, mean) * mean)
    return jnp.cos(angle) * mean + jnp.sin(angle) * tangent


def _convert_from_params(mean_direction: Array, concentration: Array) -> Array:
    is_valid = _is_unit_vector(mean_direction) & (concentration >= 0)
    return jnp.where(is_valid, concentration, jnp.nan) * _normalize_vector(mean_direction)


def _convert_to_params(theta: Array) -> dict[str, Array]:
    # The uniform distribution has no mean direction, so it gets the first basis vector.
    is_uniform = (theta == 0).all()
    mean = _normalize_vector(jnp.where(is_uniform, np.arange(theta.size) == 0, theta))
    return {"mean_direction": mean, "concentration": dot(mean, theta)}


def _guess_theta(eta: Array) -> Array:
    """Applies the approximation of Banerjee et al., "Clustering on the unit hypersphere"."""
    squared_norm = dot(eta, eta)
    return eta * (eta.size - squared_norm) / (1 - squared_norm)


def _compute_angle(x: Array) -> Array:
    return jnp.arctan2(x[1], x[0])


def _build_unit_vector(angle: Array) -> Array:
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def _sample_angle(key: PRNGKey, theta: Array) -> Array:
    return _compute_angle(_sample_observation(key, theta))


def _convert_from_angle_params(loc: Array, concentration: Array) -> Array:
    return _convert_from_params(_build_unit_vector(loc), concentration)


def _convert_to_angle_params(theta: Array) -> dict[str, Array]:
    standard_params = _convert_to_params(theta)
    return {
        "loc": _compute_angle(standard_params["mean_direction"]),
        "concentration": standard_params["concentration"],
    }
