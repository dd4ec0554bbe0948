"""The multivariate normal family."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import ParamsWithAlternatives
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families import _matrices as matrices
from infogeo_jax.families._common import build_shift_recentering, cache_family, select_given_param
from infogeo_jax.numerics.linalg import factorize_inverse, solve_positive_definite
from infogeo_jax.numerics.special.gamma import HALF_LOG_TWO_PI


@cache_family
def multivariate_normal(n: int) -> Family:
    """Returns the multivariate normal family, with mean μ and precision matrix Λ.

    - Support: any real vector of length n.
    - Sufficient statistics: t(x) is x, then the upper triangle of xxᵀ by rows.
    - Natural parameters: θ is Λμ, then the upper triangle of −Λ/2 by rows with its off-diagonal
      entries doubled.
    - Domain: Λ positive definite.
    - Standard parameters: ``loc`` (μ), shape ``(n,)``, and ``covariance_matrix`` (Λ⁻¹), shape
      ``(n, n)``. ``from_params`` takes exactly one of ``covariance_matrix``, its Cholesky factor
      ``scale_tril`` and ``precision_matrix``.

    Args:
        n: The length of an observation, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension n (n + 3) / 2 with observations of shape ``(n,)``. Its
        ``from_params`` returns NaN where the matrix is not symmetric and positive definite, or
        ``scale_tril`` is not lower triangular.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.families.multivariate_normal(2)
        >>> print(family.from_params(loc=[1.0, 2.0], precision_matrix=[[2.0, 1.0], [1.0, 4.0]]))
        [ 4.  9. -1. -1. -2.]
    """
    n = validate_integer(n, "n")
    rows, columns = np.triu_indices(n)
    matrix_names = ("covariance_matrix", "scale_tril", "precision_matrix")
    return Family(
        _compute_log_partition,
        reference=np.concatenate([np.zeros(n), np.where(rows == columns, -0.5, 0.0)]),
        sufficient_statistics=_compute_statistics,
        event_shape=(n,),
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"loc": (n,)} | dict.fromkeys(matrix_names, (n, n)),
        guess=_guess_theta,
        recenter=_build_recentering,
        name=f"multivariate_normal({n})",
        check_reference=False,
    )


def _split_coordinates(packed: Array) -> list[Array]:
    """Splits θ or η, of length n (n + 3) / 2, into the linear block and the packed triangle."""
    n = (math.isqrt(9 + 8 * packed.size) - 3) // 2
    return jnp.split(packed, [n])


def _unpack_theta(theta: Array) -> tuple[Array, Array]:
    """Returns Λμ and the precision matrix Λ."""
    linear, quadratic = _split_coordinates(theta)
    return linear, matrices.unpack_precision(quadratic)


def _convert_from_precision(loc: Array, precision: Array) -> Array:
    return jnp.concatenate([precision @ loc, matrices.pack_precision(precision)])


def _compute_log_partition(theta: Array) -> Array:
    linear, precision = _unpack_theta(theta)
    twice_psi = special.inverse_quadratic(linear, precision) - special.logdet(precision)
    return twice_psi / 2 + len(linear) * HALF_LOG_TWO_PI


def _compute_statistics(x: Array) -> Array:
    # Indexing gives the upper triangle of xxᵀ without forming the full matrix.
    rows, columns = np.triu_indices(len(x))
    return jnp.concatenate([x, x[rows] * x[columns]])


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    """Samples L⁻ᵀ (L⁻¹Λμ + z), where Λ = LLᵀ and z is standard normal."""
    linear, precision = _unpack_theta(theta)
    inverse_cholesky = matrices.invert_lower_triangular(jnp.linalg.cholesky(precision))
    z = jax.random.normal(key, linear.shape, theta.dtype)
    return (inverse_cholesky @ linear + z) @ inverse_cholesky


def _convert_from_params(
    loc: Array,
    covariance_matrix: Array | None = None,
    scale_tril: Array | None = None,
    precision_matrix: Array | None = None,
) -> Array:
    name, matrix = select_given_param(
        covariance_matrix=covariance_matrix,
        scale_tril=scale_tril,
        precision_matrix=precision_matrix,
    )
    return _convert_from_precision(loc, matrices.convert_to_precision(name, matrix))


def _convert_to_params(theta: Array) -> dict[str, Array]:
    linear, precision = _unpack_theta(theta)
    loc = solve_positive_definite(precision, linear)
    return ParamsWithAlternatives(
        {"loc": loc, "covariance_matrix": matrices.invert_positive_definite(precision)},
        scale_tril=factorize_inverse(precision),
        precision_matrix=precision,
    )


def _guess_theta(eta: Array) -> Array:
    mean, second_moments = _split_coordinates(eta)
    covariance = matrices.unpack_symmetric(second_moments) - jnp.outer(mean, mean)
    return _convert_from_precision(mean, matrices.invert_positive_definite(covariance))


def _build_recentering(eta: Array) -> Recentering:
    mean = _split_coordinates(eta)[0]
    return build_shift_recentering(mean, lambda theta: _unpack_theta(theta)[1] @ mean)
