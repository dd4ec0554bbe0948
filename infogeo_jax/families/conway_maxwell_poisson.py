"""The Conway–Maxwell–Poisson family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Counts
from infogeo_jax.families._common import cache_family, is_count, mask_outside_support


@cache_family
def conway_maxwell_poisson() -> Family:
    """Returns the Conway–Maxwell–Poisson family, with probabilities proportional to λˣ / (x!)^ν.

    ν = 1 gives the Poisson family. Counts are overdispersed for ν < 1 and underdispersed for ν > 1.

    - Support: x in {0, 1, 2, …}.
    - Sufficient statistics: t(x) = (x, −log x!).
    - Natural parameters: θ = (log λ, ν).
    - Domain: ν > 0, or ν = 0 and λ < 1.
    - Standard parameters: ``rate`` (λ) and ``dispersion`` (ν), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``rate`` is not positive or θ is outside the domain.

    Examples:
        >>> print(ig.families.conway_maxwell_poisson().from_params(rate=1.0, dispersion=2.0))
        [0. 2.]
    """
    return Family(
        _compute_log_partition,
        reference=[0.0, 1.0],
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        support=Counts(),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"rate": (), "dispersion": ()},
        guess=_guess_theta,
        name="conway_maxwell_poisson()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.log_factorial_series(theta[0], theta[1])


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([x, -special.lgamma(x + 1)])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(is_count(x))


def _convert_from_params(rate: Array, dispersion: Array) -> Array:
    return jnp.stack([jnp.log(rate), dispersion])


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"rate": jnp.exp(theta[0]), "dispersion": theta[1]}


def _guess_theta(eta: Array) -> Array:
    """Approximates θ from the asymptotics at a large mean μ.

    There the variance is μ / ν, so E[log x!] exceeds log μ! by 1 / (2ν).
    """
    dispersion = 0.5 / (-eta[1] - special.lgamma(eta[0] + 1))
    log_rate = dispersion * jnp.log(eta[0] + 0.5 - 0.5 / dispersion)
    return jnp.stack([log_rate, dispersion])
