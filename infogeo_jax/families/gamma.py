"""The gamma family."""

import jax.numpy as jnp
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_outside_support
from infogeo_jax.numerics.random import exp_without_underflow, sample_log_gamma
from infogeo_jax.numerics.special.elementary import log
from infogeo_jax.numerics.special.gamma import lgamma

# Minka's approximation is accurate to a few percent, and Newton's method converges quadratically.
_NEWTON_STEP_COUNT = 2
# Below this log E[x] − E[log x], α is so large that a Newton step suffers cancellation, and the
# approximation needs no refinement.
_MIN_NEWTON_GAP = 1e-6


@cache_family
def gamma() -> Family:
    """Returns the gamma family, with densities proportional to x^(α − 1) exp(−βx).

    - Support: x > 0.
    - Sufficient statistics: t(x) = (log x, x).
    - Natural parameters: θ = (α, −β).
    - Domain: α > 0 and β > 0.
    - Standard parameters: ``concentration`` (α) and ``rate`` (β), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``concentration`` or ``rate`` is not positive.

    Examples:
        >>> print(ig.families.gamma().from_params(concentration=3.0, rate=2.0))
        [ 3. -2.]
    """
    return Family(
        _compute_log_partition,
        reference=[1.0, -1.0],
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0),
        expected_log_base_measure=_compute_expected_log_base_measure,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"concentration": (), "rate": ()},
        guess=_guess_theta,
        name="gamma()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    return special.log_gamma_integral(theta[0], -theta[1])


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([jnp.log(x), x])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(x > 0, -jnp.log(x))


def _compute_expected_log_base_measure(theta: Array, eta: Array) -> Array:
    return -eta[0]


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    return exp_without_underflow(sample_log_gamma(key, theta[0]) - log(-theta[1]))


def _convert_from_params(concentration: Array, rate: Array) -> Array:
    return jnp.stack([concentration, -rate])


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"concentration": theta[0], "rate": -theta[1]}


def _guess_theta(eta: Array) -> Array:
    """Applies Minka's approximation and Newton steps in 1/α ("Estimating a Gamma distribution")."""
    jensen_gap = log(eta[1]) - eta[0]  # log E[x] − E[log x], which depends only on α.
    initial_inverse_alpha = (jnp.sqrt((jensen_gap - 3) ** 2 + 24 * jensen_gap) + jensen_gap - 3) / 2
    inverse_alpha = initial_inverse_alpha
    for _ in range(_NEWTON_STEP_COUNT):
        alpha = 1 / inverse_alpha
        residual = log(alpha) - lgamma(alpha, 1) - jensen_gap
        inverse_alpha += residual / (alpha - alpha**2 * lgamma(alpha, 2))
    use_newton = jensen_gap > _MIN_NEWTON_GAP
    concentration = 1 / jnp.where(use_newton, inverse_alpha, initial_inverse_alpha)
    return _convert_from_params(concentration, concentration / eta[1])
