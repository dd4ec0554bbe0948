"""The normal-inverse-Wishart and normal-gamma families, conjugate priors of a normal."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.families import _matrices as matrices
from infogeo_jax.families._common import cache_family
from infogeo_jax.families.combinators import transformed
from infogeo_jax.families.wishart import inverse_wishart, sample_inverse_wishart_factor
from infogeo_jax.numerics.linalg import solve_positive_definite
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.numerics.special.gamma import HALF_LOG_TWO_PI


@cache_family
def normal_inverse_wishart(n: int) -> Family:
    """Returns the normal-inverse-Wishart family, of a mean vector μ and a covariance matrix Σ.

    Σ is inverse Wishart with ν degrees of freedom and scale matrix Ψ. Given Σ, μ follows
    N(m, Σ / λ).

    - Support: arrays whose first row is μ and whose other n rows are a positive-definite Σ.
    - Sufficient statistics: t(x) is −log det Σ, the upper triangle of Σ⁻¹ by rows, Σ⁻¹μ and μᵀΣ⁻¹μ.
    - Natural parameters: θ is ν/2, the upper triangle of −(Ψ + λmmᵀ)/2 by rows with its
      off-diagonal entries doubled, λm and −λ/2.
    - Domain: ν > n − 1, λ > 0 and Ψ positive definite.
    - Standard parameters: ``loc`` (m), shape ``(n,)``; ``mean_precision`` (λ) and
      ``concentration`` (ν), both of shape ``()``; and ``scale_matrix`` (Ψ), shape ``(n, n)``.

    Args:
        n: The length of μ, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension 2 + n (n + 3) / 2 with observations of shape ``(n + 1, n)``. Its
        ``from_params`` returns NaN where ``scale_matrix`` is not symmetric or θ is outside the
        domain.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.families.normal_inverse_wishart(1)
        >>> theta = family.from_params(
        ...     loc=[1.0], mean_precision=2.0, concentration=4.0, scale_matrix=[[3.0]]
        ... )
        >>> print(theta)
        [ 2.  -2.5  2.  -1. ]
    """
    marginal = inverse_wishart(n)
    param_shapes = {"loc": (n,), "mean_precision": (), "concentration": (), "scale_matrix": (n, n)}
    return Family(
        Partial(_compute_log_partition, marginal),
        reference=np.concatenate([marginal.reference, np.zeros(n), [-0.5]]),
        sufficient_statistics=Partial(_compute_statistics, marginal),
        log_base_measure=Partial(_compute_log_base_measure, marginal),
        event_shape=(n + 1, n),
        expected_log_base_measure=_compute_expected_log_base_measure,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes=param_shapes,
        guess=Partial(_guess_theta, marginal),
        recenter=_build_recentering,
        name=f"normal_inverse_wishart({n})",
        check_reference=False,
    )


@cache_family
def normal_gamma() -> Family:
    """Returns the normal-gamma family, of a mean μ and a precision τ.

    τ is gamma with concentration α and rate β. Given τ, μ follows N(m, 1 / (λτ)).

    - Support: pairs x = (μ, τ) with τ > 0.
    - Sufficient statistics: t(x) = (log τ, τ, τμ, τμ²).
    - Natural parameters: θ = (α, −β − λm²/2, λm, −λ/2).
    - Domain: α > 0, β > 0 and λ > 0.
    - Standard parameters: ``loc`` (m), ``mean_precision`` (λ), ``concentration`` (α) and
      ``rate`` (β), all of shape ``()``.

    Returns:
        A ``Family`` of dimension 4 with observations of shape ``(2,)``. Its ``from_params`` returns
        NaN where ``mean_precision``, ``concentration`` or ``rate`` is not positive.

    Examples:
        >>> family = ig.families.normal_gamma()
        >>> print(family.from_params(loc=1.0, mean_precision=2.0, concentration=3.0, rate=4.0))
        [ 3. -5.  2. -1.]
    """
    family = transformed(
        normal_inverse_wishart(1),
        forward=_convert_to_pair,
        inverse=_convert_from_pair,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
        event_shape=(2,),
    )
    return family.replace(
        from_params=_convert_from_normal_gamma_params,
        to_params=_convert_to_normal_gamma_params,
        param_shapes=dict.fromkeys(("loc", "mean_precision", "concentration", "rate"), ()),
        recenter=_build_recentering,
        name="normal_gamma()",
    )


def _split_coordinates(packed: Array) -> tuple[Array, Array, Array]:
    """Splits θ or η into the inverse Wishart block, the block of Σ⁻¹μ and the entry of μᵀΣ⁻¹μ."""
    n = (math.isqrt(8 * packed.size - 7) - 3) // 2
    return packed[: -n - 1], packed[-n - 1 : -1], packed[-1]


def _add_to_scale_matrix(wishart_theta: Array, matrix: Array) -> Array:
    """Adds ``matrix`` to the scale matrix of the inverse Wishart θ, ``wishart_theta``."""
    return jnp.append(wishart_theta[0], wishart_theta[1:] + matrices.pack_precision(matrix))


def _decompose_theta(theta: Array) -> tuple[Array, Array, Array]:
    """Returns the θ of the inverse Wishart marginal of Σ, the location m and the precision λ."""
    wishart_block, linear, quadratic = _split_coordinates(theta)
    loc = linear / (-2 * quadratic)
    marginal_theta = _add_to_scale_matrix(wishart_block, -jnp.outer(linear, loc))
    return marginal_theta, loc, -2 * quadratic


def _compose_theta(marginal_theta: Array, loc: Array, mean_precision: Array) -> Array:
    """Inverts ``_decompose_theta``."""
    wishart_block = _add_to_scale_matrix(marginal_theta, mean_precision * jnp.outer(loc, loc))
    return jnp.concatenate([wishart_block, mean_precision * jnp.append(loc, -0.5)])


def _compute_log_partition(marginal: Family, theta: Array) -> Array:
    marginal_theta, loc, mean_precision = _decompose_theta(theta)
    conditional_psi = loc.size * (HALF_LOG_TWO_PI - jnp.log(mean_precision) / 2)
    return marginal.log_partition(marginal_theta) + conditional_psi


def _compute_statistics(marginal: Family, x: Array) -> Array:
    linear = solve_positive_definite(matrices.symmetrize_matrix(x[1:]), x[0])
    quadratic = dot(linear, x[0])
    marginal_statistics = marginal.get_required_hook("sufficient_statistics")(x[1:])
    return jnp.concatenate([marginal_statistics, linear, quadratic[None]])


def _compute_log_base_measure(marginal: Family, x: Array) -> Array:
    return marginal.get_required_hook("log_base_measure")(x[1:]) - special.logdet(x[1:]) / 2


def _compute_expected_log_base_measure(theta: Array, eta: Array) -> Array:
    _, linear, _ = _split_coordinates(eta)
    return (linear.size + 2) / 2 * eta[0]


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    covariance_key, mean_key = jax.random.split(key)
    marginal_theta, loc, mean_precision = _decompose_theta(theta)
    factor = sample_inverse_wishart_factor(covariance_key, marginal_theta)
    z = jax.random.normal(mean_key, loc.shape, theta.dtype)
    mean = loc + factor @ z * lax.rsqrt(mean_precision)
    return jnp.concatenate([mean[None], factor @ factor.T])


def _convert_from_params(
    loc: Array, mean_precision: Array, concentration: Array, scale_matrix: Array
) -> Array:
    packed_scale = matrices.pack_precision(matrices.symmetrize_matrix(scale_matrix))
    return _compose_theta(jnp.append(concentration / 2, packed_scale), loc, mean_precision)


def _convert_to_params(theta: Array) -> dict[str, Array]:
    marginal_theta, loc, mean_precision = _decompose_theta(theta)
    scale = matrices.unpack_precision(marginal_theta[1:])
    return {
        "loc": loc,
        "mean_precision": mean_precision,
        "concentration": 2 * marginal_theta[0],
        "scale_matrix": scale,
    }


def _compute_loc(eta: Array) -> Array:
    """Computes m = E[Σ⁻¹]⁻¹ E[Σ⁻¹μ]."""
    wishart_block, linear, _ = _split_coordinates(eta)
    return solve_positive_definite(matrices.unpack_symmetric(wishart_block[1:]), linear)


def _guess_theta(marginal: Family, eta: Array) -> Array:
    """Combines the marginal's guess with the exact m and λ."""
    wishart_block, linear, quadratic = _split_coordinates(eta)
    loc = _compute_loc(eta)
    mean_precision = loc.size / (quadratic - dot(loc, linear))
    return _compose_theta(marginal.get_required_hook("guess")(wishart_block), loc, mean_precision)


def _build_recentering(eta: Array) -> Recentering:
    """Subtracts m from μ, which is ``x[0]`` in the observations of both families."""
    center = jnp.nan_to_num(_compute_loc(eta), posinf=0, neginf=0)

    def shift_theta(theta: Array, offset: Array) -> Array:
        """Returns the θ of (μ + ``offset``, Σ)."""
        wishart_block, linear, quadratic = _split_coordinates(theta)
        cross_term = jnp.outer(linear - quadratic * offset, offset)
        wishart_block = _add_to_scale_matrix(wishart_block, cross_term + cross_term.T)
        return jnp.concatenate([wishart_block, linear - 2 * quadratic * offset, quadratic[None]])

    return Recentering(
        observation=lambda x: x.at[0].add(-center.reshape(x[0].shape)),
        forward=lambda theta: shift_theta(theta, -center),
        backward=lambda theta: shift_theta(theta, center),
    )


def _convert_to_pair(x: Array) -> Array:
    """Maps [[μ], [σ²]] to (μ, τ), where τ = 1 / σ²."""
    return jnp.stack([x[0, 0], 1 / x[1, 0]])


def _convert_from_pair(y: Array) -> Array:
    """Maps (μ, τ) to [[μ], [σ²]], where σ² = 1 / τ."""
    return jnp.stack([y[0], 1 / y[1]])[:, None]


def _compute_log_jacobian(y: Array) -> Array:
    return -2 * jnp.log(y[1])


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return -2 * eta[0]


def _convert_from_normal_gamma_params(
    loc: Array, mean_precision: Array, concentration: Array, rate: Array
) -> Array:
    return _compose_theta(jnp.stack([concentration, -rate]), loc[None], mean_precision)


def _convert_to_normal_gamma_params(theta: Array) -> dict[str, Array]:
    marginal_theta, loc, mean_precision = _decompose_theta(theta)
    return {
        "loc": loc[0],
        "mean_precision": mean_precision,
        "concentration": marginal_theta[0],
        "rate": -marginal_theta[1],
    }
