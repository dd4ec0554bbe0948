"""The multivariate normal family with known covariance."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.types import AnyArray, ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.weights import mark_constant
from infogeo_jax.families import _matrices as matrices
from infogeo_jax.families._common import build_shift_recentering, convert_known_array
from infogeo_jax.families.combinators import restricted, transformed
from infogeo_jax.families.normal_known_scale import normal_known_scale
from infogeo_jax.families.products import independent
from infogeo_jax.numerics.linalg import solve_positive_definite


def multivariate_normal_known_covariance(covariance_matrix: ArrayInput) -> Family:
    """Returns the multivariate normal family with mean μ and known covariance Σ.

    - Support: any real vector of length n.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = Σ⁻¹μ.
    - Domain: any finite θ.
    - Standard parameters: ``loc`` (μ), shape ``(n,)``.

    Args:
        covariance_matrix: Σ, shape ``(n, n)``. It may be traced; a traced matrix that is not
            symmetric and positive definite makes results NaN.

    Returns:
        A ``Family`` of dimension n with observations of shape ``(n,)``. Its ``from_params`` returns
        NaN where ``loc`` is not finite.

    Raises:
        ValueError: If ``covariance_matrix`` is not square, or is concrete and not symmetric and
            positive definite.

    Examples:
        >>> family = ig.families.multivariate_normal_known_covariance([[2.0, 0.0], [0.0, 4.0]])
        >>> print(family.from_params(loc=[2.0, 8.0]))
        [1. 2.]
    """
    covariance = _validate_covariance(covariance_matrix)
    n = len(covariance)
    # Its θ is L⁻¹μ, where Σ = LLᵀ. `restricted` reparametrizes that to Σ⁻¹μ.
    correlated_family = transformed(
        independent(normal_known_scale(mark_constant(1.0)), n),
        forward=Partial(_unwhiten_observation, covariance),
        inverse=Partial(_whiten_observation, covariance),
        log_jacobian=Partial(_compute_log_jacobian, covariance),
    )
    return restricted(
        correlated_family,
        Partial(_embed_theta, covariance),
        reference=np.zeros(n),
        from_params=Partial(_convert_from_params, covariance),
        to_params=Partial(_convert_to_params, covariance),
        param_shapes={"loc": (n,)},
        guess=Partial(_convert_from_params, covariance),
        recenter=Partial(_build_recentering, covariance),
        known={"covariance_matrix": covariance},
        name="multivariate_normal_known_covariance(covariance_matrix)",
        check_reference=False,
    )


def _validate_covariance(covariance_matrix: ArrayInput) -> AnyArray:
    """Converts ``covariance_matrix`` to floats and checks its shape and, unless traced, values."""
    covariance = convert_known_array(covariance_matrix, "covariance_matrix")
    if covariance.ndim != 2 or not 0 < len(covariance) == covariance.shape[1]:
        raise ValueError(
            f"`covariance_matrix` must have shape (n, n), but has shape {covariance.shape}."
        )
    if is_tracer(covariance):
        return covariance
    values = np.asarray(covariance, np.float64)
    # The tolerances accept a symmetric matrix that was rounded to low precision.
    is_symmetric = np.isfinite(values).all() and np.allclose(
        values, values.T, rtol=1e-2, atol=1e-6 * np.abs(values).max()
    )
    if not (is_symmetric and (np.linalg.eigvalsh(values) > 0).all()):
        raise ValueError("`covariance_matrix` must be symmetric and positive definite.")
    return covariance


def _compute_cholesky(covariance: Array) -> Array:
    return jnp.linalg.cholesky(matrices.symmetrize_matrix(covariance))


def _unwhiten_observation(covariance: Array, x: Array) -> Array:
    return _compute_cholesky(covariance) @ x


def _whiten_observation(covariance: Array, y: Array) -> Array:
    return matrices.invert_lower_triangular(_compute_cholesky(covariance)) @ y


def _compute_log_jacobian(covariance: Array, y: Array) -> Array:
    return -special.logdet(covariance) / 2


def _embed_theta(covariance: Array, u: Array) -> Array:
    """Maps u = Σ⁻¹μ to the mean of the whitened observations, Lᵀu = L⁻¹μ."""
    return u @ _compute_cholesky(covariance)


def _convert_from_params(covariance: Array, loc: Array) -> Array:
    return solve_positive_definite(matrices.symmetrize_matrix(covariance), loc)


def _convert_to_params(covariance: Array, theta: Array) -> dict[str, Array]:
    return {"loc": matrices.symmetrize_matrix(covariance) @ theta}


def _build_recentering(covariance: Array, eta: Array) -> Recentering:
    return build_shift_recentering(eta, lambda theta: _convert_from_params(covariance, eta))
