"""Connor and Mosimann's generalized Dirichlet family."""

import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax.core.family import Family
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families._common import cache_family, is_in_simplex, mask_outside_support
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.dirichlet import dirichlet
from infogeo_jax.families.products import independent
from infogeo_jax.numerics.random import exp_without_underflow


@cache_family
def generalized_dirichlet(k: int) -> Family:
    """Returns the generalized Dirichlet family over k proportions.

    The stick-breaking fractions zᵢ = xᵢ / (xᵢ + … + xₖ), for i < k, are independent and follow
    Beta(αᵢ, βᵢ).

    - Support: vectors of k positive entries that sum to 1, to within 1e-5.
    - Sufficient statistics: t(x) is the k − 1 pairs (log zᵢ, log(1 − zᵢ)), concatenated.
    - Natural parameters: θ is the k − 1 pairs (αᵢ, βᵢ), concatenated.
    - Domain: αᵢ > 0 and βᵢ > 0 for all i.
    - Standard parameters: ``concentration1`` (α) and ``concentration0`` (β), both of shape
      ``(k - 1,)``.

    Args:
        k: The number of proportions, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension 2 (k − 1) with observations of shape ``(k,)``. Its ``from_params``
        returns NaN where a concentration is not positive.

    Raises:
        ValueError: If ``k`` is not an integer of at least 2.

    Examples:
        >>> family = ig.families.generalized_dirichlet(3)
        >>> print(family.from_params(concentration1=[1.0, 2.0], concentration0=[3.0, 4.0]))
        [1. 3. 2. 4.]
    """
    k = validate_integer(k, "k", minimum=2)
    # `dirichlet(2)` stores both zᵢ and 1 − zᵢ, since the smaller cannot be computed accurately from
    # the larger.
    family = transformed(
        independent(dirichlet(2), k - 1),
        forward=_convert_from_fractions,
        inverse=_convert_to_fractions,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
        event_shape=(k,),
    )
    return family.replace(
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes=dict.fromkeys(("concentration1", "concentration0"), (k - 1,)),
        name=f"generalized_dirichlet({k})",
    )


def _convert_from_fractions(fractions: Array) -> Array:
    """Computes the k proportions from the pairs (zᵢ, 1 − zᵢ), shape ``(k − 1, 2)``."""
    log_fractions = jnp.log(fractions)
    log_z = jnp.append(log_fractions[:, 0], 0)  # The last proportion is the whole remainder.
    log_remainders = jnp.pad(jnp.cumsum(log_fractions[:, 1]), (1, 0))
    return exp_without_underflow(log_z + log_remainders)


def _convert_to_fractions(x: Array) -> Array:
    """Computes the pairs (zᵢ, 1 − zᵢ), shape ``(k − 1, 2)``, from the k proportions."""
    remainders = lax.cumsum(x, reverse=True)
    return jnp.stack([x[:-1], remainders[1:]], axis=1) / remainders[:-1, None]


def _compute_log_jacobian(x: Array) -> Array:
    remainders = lax.cumsum(x, reverse=True)
    return mask_outside_support(is_in_simplex(x), -jnp.log(remainders[1:-1]).sum())


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return -jnp.cumsum(eta[1::2])[:-1].sum()


def _convert_from_params(concentration1: Array, concentration0: Array) -> Array:
    return jnp.stack([concentration1, concentration0], axis=1).ravel()


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"concentration1": theta[::2], "concentration0": theta[1::2]}
