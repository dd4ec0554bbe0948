"""The normal family whose covariance is a multiple of the identity."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.families._common import build_shift_recentering, cache_family, mask_nonpositive
from infogeo_jax.families.combinators import restricted
from infogeo_jax.families.normal import normal
from infogeo_jax.families.products import independent
from infogeo_jax.numerics.reductions import dot


@cache_family
def isotropic_normal(n: int) -> Family:
    """Returns the family of normal distributions with mean μ and covariance σ²I.

    - Support: any real vector of length n.
    - Sufficient statistics: t(x) = (x, ‖x‖²).
    - Natural parameters: θ = (μ/σ², −1/(2σ²)).
    - Domain: the last entry of θ negative.
    - Standard parameters: ``loc`` (μ), shape ``(n,)``, and ``scale`` (σ), shape ``()``.

    Args:
        n: The length of an observation, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension n + 1 with observations of shape ``(n,)``. Its ``from_params``
        returns NaN where ``scale`` is not positive.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> print(ig.families.isotropic_normal(2).from_params(loc=[1.0, 2.0], scale=0.5))
        [ 4.  8. -2.]
    """
    return restricted(
        independent(normal(), n),
        _embed_theta,
        reference=np.append(np.zeros(n), -0.5),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"loc": (n,), "scale": ()},
        guess=_guess_theta,
        recenter=_build_recentering,
        name=f"isotropic_normal({n})",
        check_reference=False,
    )


def _embed_theta(u: Array) -> Array:
    """Returns the θ of n independent normals that share the quadratic coefficient ``u[-1]``."""
    return jnp.stack(jnp.broadcast_arrays(u[:-1], u[-1]), axis=1).ravel()


def _convert_from_params(loc: Array, scale: Array) -> Array:
    return jnp.append(loc, -0.5) / mask_nonpositive(scale) ** 2


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"loc": -0.5 * theta[:-1] / theta[-1], "scale": lax.rsqrt(-2 * theta[-1])}


def _guess_theta(eta: Array) -> Array:
    loc = eta[:-1]
    return _convert_from_params(loc, jnp.sqrt((eta[-1] - dot(loc, loc)) / loc.size))


def _build_recentering(eta: Array) -> Recentering:
    return build_shift_recentering(eta[:-1], lambda theta: -2 * theta[-1] * eta[:-1])
