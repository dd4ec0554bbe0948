"""The Wishart and inverse Wishart families."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax import special
from infogeo_jax._jax.types import PRNGKey
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import ParamsWithAlternatives
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families import _matrices as matrices
from infogeo_jax.families._common import cache_family, mask_outside_support, select_given_param
from infogeo_jax.families.combinators import transformed
from infogeo_jax.numerics.linalg import Cholesky, factorize_inverse
from infogeo_jax.numerics.random import exp_without_underflow, sample_log_gamma


@cache_family
def wishart(n: int) -> Family:
    """Returns the Wishart family, with ν degrees of freedom and scale matrix V.

    - Support: symmetric positive-definite n × n matrices x.
    - Sufficient statistics: t(x) is log det x, then the upper triangle of x by rows.
    - Natural parameters: θ is ν/2, then the upper triangle of −V⁻¹/2 by rows with its off-diagonal
      entries doubled.
    - Domain: ν > n − 1 and V positive definite.
    - Standard parameters: ``concentration`` (ν), shape ``()``, and ``scale_matrix`` (V), shape
      ``(n, n)``. ``from_params`` takes exactly one of ``scale_matrix``, its inverse ``rate_matrix``
      and its Cholesky factor ``scale_tril``.

    Args:
        n: The number of rows of an observation, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension 1 + n (n + 1) / 2 with observations of shape ``(n, n)``. Its
        ``from_params`` returns NaN where ν ≤ n − 1, the matrix is not symmetric and positive
        definite, or ``scale_tril`` is not lower triangular.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.families.wishart(2)
        >>> print(family.from_params(concentration=4.0, rate_matrix=[[2.0, 1.0], [1.0, 4.0]]))
        [ 2. -1. -1. -2.]
    """
    n = validate_integer(n, "n")
    matrix_names = ("scale_matrix", "rate_matrix", "scale_tril")
    return Family(
        _compute_log_partition,
        reference=np.append(n / 2 + 1, -1.0 * np.equal(*np.triu_indices(n))),
        sufficient_statistics=_compute_statistics,
        log_base_measure=_compute_log_base_measure,
        event_shape=(n, n),
        expected_log_base_measure=_compute_expected_log_base_measure,
        sampler=_sample_observation,
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"concentration": ()} | dict.fromkeys(matrix_names, (n, n)),
        guess=_guess_theta,
        name=f"wishart({n})",
        check_reference=False,
    )


@cache_family
def inverse_wishart(n: int) -> Family:
    """Returns the inverse Wishart family, with ν degrees of freedom and scale matrix Ψ.

    x⁻¹ is Wishart with scale matrix V = Ψ⁻¹, and has the same θ.

    - Support: symmetric positive-definite n × n matrices x.
    - Sufficient statistics: t(x) is −log det x, then the upper triangle of x⁻¹ by rows.
    - Natural parameters: θ is ν/2, then the upper triangle of −Ψ/2 by rows with its off-diagonal
      entries doubled.
    - Domain: ν > n − 1 and Ψ positive definite.
    - Standard parameters: ``concentration`` (ν), shape ``()``, and ``scale_matrix`` (Ψ), shape
      ``(n, n)``. ``from_params`` takes exactly one of ``scale_matrix``, its inverse ``rate_matrix``
      and its Cholesky factor ``scale_tril``.

    Args:
        n: The number of rows of an observation, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension 1 + n (n + 1) / 2 with observations of shape ``(n, n)``. Its
        ``from_params`` returns NaN where ν ≤ n − 1, the matrix is not symmetric and positive
        definite, or ``scale_tril`` is not lower triangular.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.families.inverse_wishart(2)
        >>> print(family.from_params(concentration=4.0, scale_matrix=[[2.0, 1.0], [1.0, 4.0]]))
        [ 2. -1. -1. -2.]
    """
    family = transformed(
        wishart(n),
        forward=_invert_observation,
        inverse=_invert_observation,
        log_jacobian=_compute_log_jacobian,
        expected_log_jacobian=_compute_expected_log_jacobian,
    )
    return family.replace(
        sampler=_sample_inverse_observation,
        from_params=_convert_from_inverse_params,
        to_params=_convert_to_inverse_params,
        name=f"inverse_wishart({n})",
    )


def _get_matrix_size(coordinates: Array) -> int:
    """Returns n from θ or η, whose length is 1 + n (n + 1) / 2."""
    return math.isqrt(2 * (coordinates.size - 1))


def _compute_log_partition(theta: Array) -> Array:
    rate = matrices.unpack_precision(theta[1:]) / 2
    return special.log_multivariate_gamma(theta[0], len(rate)) - theta[0] * special.logdet(rate)


def _compute_statistics(x: Array) -> Array:
    x = matrices.symmetrize_matrix(x)
    return jnp.append(special.logdet(x), matrices.pack_upper_triangle(x))


def _compute_log_base_measure(x: Array) -> Array:
    value = -(len(x) + 1) / 2 * special.logdet(matrices.symmetrize_matrix(x))
    return mask_outside_support(jnp.isfinite(value), value)


def _compute_expected_log_base_measure(theta: Array, eta: Array) -> Array:
    return -(_get_matrix_size(theta) + 1) / 2 * eta[0]


def _sample_bartlett_factors(key: PRNGKey, theta: Array) -> tuple[Array, Array]:
    """Returns lower triangular A and L such that L⁻ᵀ A Aᵀ L⁻¹ is a Wishart sample.

    A is the random factor of the Bartlett decomposition, and L is the Cholesky factor of V⁻¹.
    """
    diagonal_key, off_diagonal_key = jax.random.split(key)
    n = _get_matrix_size(theta)
    log_gammas = sample_log_gamma(diagonal_key, theta[0] - np.arange(n, dtype=theta.dtype) / 2)
    diagonal = jnp.sqrt(2 * exp_without_underflow(log_gammas))
    off_diagonal = jnp.tril(jax.random.normal(off_diagonal_key, (n, n), theta.dtype), k=-1)
    cholesky = jnp.linalg.cholesky(matrices.unpack_precision(theta[1:]))
    return off_diagonal + jnp.diag(diagonal), cholesky


def _sample_observation(key: PRNGKey, theta: Array) -> Array:
    bartlett, cholesky = _sample_bartlett_factors(key, theta)
    factor = matrices.invert_lower_triangular(cholesky).T @ bartlett
    return factor @ factor.T


def sample_inverse_wishart_factor(key: PRNGKey, theta: Array) -> Array:
    """Samples R such that R Rᵀ is inverse Wishart with natural parameters ``theta``.

    Only a triangular factor is inverted, so the sample may be arbitrarily ill-conditioned.
    """
    bartlett, cholesky = _sample_bartlett_factors(key, theta)
    return cholesky @ matrices.invert_lower_triangular(bartlett).T


def _sample_inverse_observation(key: PRNGKey, theta: Array) -> Array:
    factor = sample_inverse_wishart_factor(key, theta)
    return factor @ factor.T


def _convert_from_rate(concentration: Array, rate: Array) -> Array:
    return jnp.append(concentration / 2, matrices.pack_precision(rate))


def _convert_from_params(
    concentration: Array,
    scale_matrix: Array | None = None,
    rate_matrix: Array | None = None,
    scale_tril: Array | None = None,
) -> Array:
    name, matrix = select_given_param(
        scale_matrix=scale_matrix, rate_matrix=rate_matrix, scale_tril=scale_tril
    )
    return _convert_from_rate(concentration, matrices.convert_to_precision(name, matrix))


def _convert_to_params(theta: Array) -> dict[str, Array]:
    rate = matrices.unpack_precision(theta[1:])
    return ParamsWithAlternatives(
        {"concentration": 2 * theta[0], "scale_matrix": matrices.invert_positive_definite(rate)},
        rate_matrix=rate,
        scale_tril=factorize_inverse(rate),
    )


def _convert_from_inverse_params(
    concentration: Array,
    scale_matrix: Array | None = None,
    rate_matrix: Array | None = None,
    scale_tril: Array | None = None,
) -> Array:
    name, matrix = select_given_param(
        scale_matrix=scale_matrix, rate_matrix=rate_matrix, scale_tril=scale_tril
    )
    if name == "scale_tril":
        matrix = matrices.validate_lower_triangular(matrix) @ matrix.T
    matrix = matrices.symmetrize_matrix(matrix)
    # The scale matrix Ψ of an inverse Wishart distribution is the Wishart's rate matrix V⁻¹.
    scale = matrices.invert_positive_definite(matrix) if name == "rate_matrix" else matrix
    return _convert_from_rate(concentration, scale)


def _convert_to_inverse_params(theta: Array) -> dict[str, Array]:
    scale = matrices.unpack_precision(theta[1:])
    return ParamsWithAlternatives(
        {"concentration": 2 * theta[0], "scale_matrix": scale},
        rate_matrix=matrices.invert_positive_definite(scale),
        scale_tril=Cholesky.factorize(scale).to_matrix(),
    )


def _guess_theta(eta: Array) -> Array:
    """Approximates ν from log det E[X] − E[log det X] ≈ n (n + 1) / (2ν)."""
    mean = matrices.unpack_symmetric(eta[1:])
    n = _get_matrix_size(eta)
    concentration = n - 1 + n * (n + 1) / (2 * (special.logdet(mean) - eta[0]))
    rate = concentration * matrices.invert_positive_definite(mean)
    return _convert_from_rate(concentration, rate)


def _invert_observation(x: Array) -> Array:
    return matrices.invert_positive_definite(matrices.symmetrize_matrix(x))


def _compute_log_jacobian(y: Array) -> Array:
    return -(len(y) + 1) * special.logdet(y)


def _compute_expected_log_jacobian(theta: Array, eta: Array) -> Array:
    return (_get_matrix_size(theta) + 1) * eta[0]
