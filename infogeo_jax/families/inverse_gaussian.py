"""The inverse Gaussian family."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax import special
from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.families._common import cache_family, mask_nonpositive, mask_outside_support
from infogeo_jax.numerics.random import sample_uniform


@cache_family
def inverse_gaussian() -> Family:
    """Returns the inverse Gaussian family, with mean μ and variance μ³/λ.

    - Support: x > 0.
    - Sufficient statistics: t(x) = (x, 1 / x).
    - Natural parameters: θ = (−λ/(2μ²), −λ/2).
    - Domain: both entries of θ negative.
    - Standard parameters: ``loc`` (μ) and ``concentration`` (λ), both of shape ``()``.

    Returns:
        A ``Family`` of dimension 2 with scalar observations. Its ``from_params`` returns NaN where
        ``loc`` or ``concentration`` is not positive.

    Examples:
        >>> print(ig.families.inverse_gaussian().from_params(loc=2.0, concentration=8.0))
        [-1. -4.]
    """
    return Family(
        _compute_log_partition,
        reference=[-0.5, -0.5],
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        support=Interval(0.0),
        expected_log_base_measure=_compute_expected_log_base_measure,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"loc": (), "concentration": ()},
        guess=_guess_theta,
        name="inverse_gaussian()",
        check_reference=False,
    )


def _compute_log_partition(theta: Array) -> Array:
    """Computes the generalized family's ψ at p = −½, where the Bessel function is elementary."""
    return -2 * special.geometric_mean(-theta[0], -theta[1]) - jnp.log(-theta[1] / math.pi) / 2


def _compute_statistics(x: Array) -> Array:
    return jnp.stack([x, 1 / x])


def _compute_log_base_measure(x: Array) -> Array:
    return mask_outside_support(x > 0, -1.5 * jnp.log(x))


def _compute_expected_log_base_measure(theta: Array, eta: Array) -> Array:
    """Takes E[log x] from the generalized family, in which log x is a statistic."""

    def compute_generalized_psi(p: Array) -> Array:
        return special.log_bessel_integral(p, -theta[0], -theta[1])

    return -1.5 * jax.grad(compute_generalized_psi)(jnp.asarray(-0.5, theta.dtype))


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    """Samples by Michael, Schucany and Haas's method.

    Its random choice between two roots is not differentiable, so the derivative comes from the
    distribution function.
    """
    normal_key, uniform_key = jax.random.split(key)
    standard_params = _convert_to_params(theta)
    # x / μ is inverse Gaussian with mean 1 and concentration φ = λ / μ.
    phi = standard_params["concentration"] / standard_params["loc"]
    w = jax.random.normal(normal_key, (), theta.dtype) ** 2 / (2 * lax.stop_gradient(phi))
    larger_root = 1 + w + jnp.sqrt(w * (2 + w))
    use_larger_root = sample_uniform(uniform_key, theta.dtype) < 1 / (1 + larger_root)
    x = jnp.where(use_larger_root, larger_root, 1 / larger_root)
    return standard_params["loc"] * _attach_quantile_derivative(phi, x)


@custom_jvp
def _attach_quantile_derivative(phi: Array, x: Array) -> Array:
    """Returns ``x``, with the derivative in ``phi`` that keeps its distribution function fixed.

    The distribution is inverse Gaussian with mean 1 and concentration ``phi``.
    """
    return x


@_attach_quantile_derivative.defjvp
def _attach_quantile_derivative_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    phi, _ = primals
    phi_tangent, _ = tangents
    x = _attach_quantile_derivative(*primals)
    erfcx = jax.scipy.special.erfcx(jnp.sqrt(phi / (2 * x)) * (x + 1))
    mills_ratio = erfcx * math.sqrt(math.pi / 2)
    return x, (x / phi - 2 * x * jnp.sqrt(x / phi) * mills_ratio) * phi_tangent


def _convert_from_params(loc: Array, concentration: Array) -> Array:
    return -concentration / 2 * jnp.stack([mask_nonpositive(loc) ** -2, jnp.ones_like(loc)])


def _convert_to_params(theta: Array) -> dict[str, Array]:
    return {"loc": jnp.sqrt(theta[1] / theta[0]), "concentration": -2 * theta[1]}


def _guess_theta(eta: Array) -> Array:
    return _convert_from_params(eta[0], 1 / (eta[1] - 1 / eta[0]))
