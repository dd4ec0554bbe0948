"""The circular complex normal family."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.families import _matrices as matrices
from infogeo_jax.families._common import build_shift_recentering, cache_family
from infogeo_jax.families.combinators import restricted, transformed
from infogeo_jax.families.multivariate_normal import multivariate_normal
from infogeo_jax.numerics.linalg import solve_positive_definite

_IMAGINARY_UNIT = np.array([[0.0, -1.0], [1.0, 0.0]])  # Multiplies (Re z, Im z) by i.


@cache_family
def complex_normal(n: int = 1) -> Family:
    """Returns the family of complex normal vectors that are circular about their mean.

    The mean is μ and the Hermitian precision matrix is Λ. A complex array is stored as a real array
    with a last axis of real and imaginary parts.

    - Support: any complex vector z of length n.
    - Sufficient statistics: t(z) is z flattened, then the upper triangle of Re zzᴴ by rows, then
      the strict upper triangle of Im zzᴴ by rows.
    - Natural parameters: θ is 2Λμ flattened, then those triangles of −Re Λ and −Im Λ with
      off-diagonal entries doubled.
    - Domain: Λ positive definite.
    - Standard parameters: ``loc`` (μ), shape ``(n, 2)``, and ``covariance_matrix`` (Λ⁻¹), shape
      ``(n, n, 2)``.

    Args:
        n: The number of complex entries, a Python or NumPy integer.

    Returns:
        A ``Family`` of dimension n (n + 2) with observations of shape ``(n, 2)``. Its
        ``from_params`` returns NaN where ``covariance_matrix`` is not Hermitian and positive
        definite.

    Raises:
        ValueError: If ``n`` is not an integer of at least 1.

    Examples:
        >>> family = ig.families.complex_normal(1)
        >>> print(family.from_params(loc=[[1.0, 2.0]], covariance_matrix=[[[2.0, 0.0]]]))
        [ 1.   2.  -0.5]
    """
    n = validate_integer(n, "n")
    real_family = transformed(
        multivariate_normal(2 * n),
        forward=_reshape_to_pairs,
        inverse=jnp.ravel,
        log_jacobian=_compute_log_jacobian,
        event_shape=(n, 2),
    )
    is_diagonal = np.equal(*np.triu_indices(n))
    return restricted(
        real_family,
        _embed_theta,
        reference=np.concatenate([np.zeros(2 * n), -1.0 * is_diagonal, np.zeros(n * (n - 1) // 2)]),
        from_params=_convert_from_params,
        to_params=_convert_to_params,
        param_shapes={"loc": (n, 2), "covariance_matrix": (n, n, 2)},
        guess=_guess_theta,
        recenter=_build_recentering,
        name=f"complex_normal({n})",
        check_reference=False,
    )


def _reshape_to_pairs(x: Array) -> Array:
    """Reshapes interleaved real and imaginary parts from ``(2n,)`` to ``(n, 2)``."""
    return x.reshape(-1, 2)


def _compute_log_jacobian(y: Array) -> Array:
    """Returns 0, since a reshape preserves volume."""
    return jnp.zeros((), y.dtype)


def _build_real_matrix(real: Array, imaginary: Array) -> Array:
    """Returns the ``(2n, 2n)`` matrix that multiplies interleaved pairs by real + i imaginary."""
    identity = np.eye(2, dtype=real.dtype)
    return jnp.kron(real, identity) + jnp.kron(imaginary, _IMAGINARY_UNIT.astype(real.dtype))


def _split_coordinates(packed: Array) -> tuple[Array, Array, Array]:
    """Splits θ or η, of length n (n + 2), into its three blocks.

    Returns:
        The linear block, shape ``(2n,)``; the real block, still packed as an upper triangle; and
        the imaginary block as an antisymmetric matrix, shape ``(n, n)``.
    """
    n = math.isqrt(packed.size + 1) - 1
    linear, real, imaginary = jnp.split(packed, [2 * n, 2 * n + n * (n + 1) // 2])
    upper = jnp.zeros((n, n), packed.dtype).at[np.triu_indices(n, 1)].set(imaginary)
    return linear, real, upper - upper.T


def _unpack_real_precision(theta: Array) -> Array:
    """Returns the precision matrix of the 2n real coordinates, which represents 2Λ."""
    _, real, imaginary = _split_coordinates(theta)
    return _build_real_matrix(matrices.unpack_precision(real), -imaginary)


def _embed_theta(u: Array) -> Array:
    """Returns the θ of ``multivariate_normal(2 * n)`` for the complex family's θ, ``u``."""
    linear, _, _ = _split_coordinates(u)
    return jnp.concatenate([linear, matrices.pack_precision(_unpack_real_precision(u))])


def _convert_from_real_moments(mean: Array, covariance: Array) -> Array:
    """Computes θ from the mean and covariance of the 2n real coordinates."""
    precision = matrices.invert_positive_definite(matrices.symmetrize_matrix(covariance))
    imaginary = precision[::2, 1::2][np.triu_indices(mean.size // 2, 1)]
    real = matrices.pack_precision(precision[::2, ::2])
    return jnp.concatenate([precision @ mean, real, imaginary])


def _convert_from_params(loc: Array, covariance_matrix: Array) -> Array:
    real, imaginary = jnp.moveaxis(covariance_matrix, -1, 0)
    return _convert_from_real_moments(loc.ravel(), _build_real_matrix(real, imaginary) / 2)


def _convert_to_params(theta: Array) -> dict[str, Array]:
    linear, _, _ = _split_coordinates(theta)
    precision = _unpack_real_precision(theta)
    covariance = 2 * matrices.invert_positive_definite(precision)
    return {
        "loc": _reshape_to_pairs(solve_positive_definite(precision, linear)),
        "covariance_matrix": jnp.stack([covariance[::2, ::2], covariance[1::2, ::2]], axis=-1),
    }


def _guess_theta(eta: Array) -> Array:
    mean, real, imaginary = _split_coordinates(eta)
    # The real matrix of μμᴴ is the sum of the outer products of μ and of μ rotated by 90°.
    rotated_mean = (_reshape_to_pairs(mean) @ _IMAGINARY_UNIT.astype(eta.dtype)).ravel()
    second_moments = _build_real_matrix(matrices.unpack_symmetric(real), imaginary)
    covariance = second_moments - jnp.outer(mean, mean) - jnp.outer(rotated_mean, rotated_mean)
    return _convert_from_real_moments(mean, covariance / 2)


def _build_recentering(eta: Array) -> Recentering:
    mean, _, _ = _split_coordinates(eta)
    return build_shift_recentering(
        _reshape_to_pairs(mean), lambda theta: _unpack_real_precision(theta) @ mean
    )
