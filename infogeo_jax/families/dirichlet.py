"""The Dirichlet family."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families._common import (
    cache_family,
    compute_negative_mean_log_sum,
    guess_concentrations,
    is_in_simplex,
    mask_outside_support,
)
from infogeo_jax.numerics.random import sample_dirichlet


@cache_family
def dirichlet(k: int) -> Family:
    """Returns the Dirichlet family over k proportions.

    - Support: vectors of k positive entries that sum to 1, to within 1e-5.
    - Sufficient statistics: t(x) = log x.
    - Natural parameters: θ = α.
    - Domain: αᵢ > 0 for all i.
    - Standard parameters: ``concentration`` (α), shape ``(k,)``.

    Args:
        k: The number of proportions, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension k with observations of shape ``(k,)``. Its ``from_params`` returns
        NaN where a concentration is not positive.

    Raises:
        ValueError: If ``k`` is not an integer of at least 2.

    Examples:
        >>> print(ig.families.dirichlet(2).from_params(concentration=[1.0, 2.0]))
        [1. 2.]
    """
    k = validate_integer(k, "k", minimum=2)
    return Family(
        special.log_multivariate_beta,
        reference=np.ones(k),
        sufficient_statistics=jnp.log,
        log_base_measure=_compute_log_base_measure,
        event_shape=(k,),
        expected_log_base_measure=compute_negative_mean_log_sum,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"concentration": (k,)},
        guess=guess_concentrations,
        name=f"dirichlet({k})",
        check_reference=False,
    )


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(is_in_simplex(x), -jnp.log(x).sum())


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return sample_dirichlet(key, theta)


def _convert_from_params(concentration: Array) -> Array:
    return concentration


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"concentration": theta}
