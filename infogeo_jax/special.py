"""Special functions for writing log-partition functions.

Each function is NaN outside its domain, and accurate in its derivatives up to the fourth order.
Inside a family it computes in the family's precision. Called directly, it computes in float64 and
returns the dtype of its input, at least float32. An array argument that does not hold real numbers
raises a ``TypeError``.

Examples:
    >>> print(f"{ig.special.log_beta(2.0, 1e12):.4f}")
    -55.2620
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax import arrays
from infogeo_jax._jax.encoding import EncodedArray, decode_array, encode_array
from infogeo_jax._jax.precision import get_active_dtype
from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.compiler.scalarization.interpreter import call_scalarized
from infogeo_jax.numerics.special import bessel, beta, counts, gamma, logits, quadratic

__all__ = [
    "geometric_mean",
    "inverse_quadratic",
    "lgamma",
    "log1mexp",
    "log_bessel_i",
    "log_bessel_integral",
    "log_bessel_k",
    "log_beta",
    "log_exprel",
    "log_factorial_series",
    "log_gamma_integral",
    "log_multivariate_beta",
    "log_multivariate_gamma",
    "log_sphere_integral",
    "logdet",
    "logsumexp",
    "softplus",
    "square_over",
]


# A function of arrays of one dtype, followed by any static arguments.
type _Kernel = Callable[..., Array]

_FLOAT64 = np.dtype(np.float64)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_in_float64(
    kernel: _Kernel,
    static_args: tuple[Hashable, ...],
    result_dtype: np.dtype,
    *encoded_args: EncodedArray,
) -> Array:
    """Evaluates ``kernel`` in a float64 scope, and rounds its result to ``result_dtype``."""

    def evaluate_kernel(*encoded_args: EncodedArray) -> Array:
        args = (decode_array(encoded, _FLOAT64) for encoded in encoded_args)
        return kernel(*args, *static_args).astype(result_dtype)

    return call_scalarized(evaluate_kernel, *encoded_args, dtype=np.float64)


def _call_kernel(kernel: _Kernel, *static_args: Hashable, **inputs: ArrayInput) -> Array:
    """Calls ``kernel`` in the active precision scope, or in float64 if there is none.

    Args:
        kernel: Called as ``kernel(*inputs.values(), *static_args)``. It is a static argument of
            ``jax.jit``, so it must be the same object in every call.
        *static_args: Python values that ``kernel`` takes after the arrays.
        **inputs: The user's arrays, by the names that error messages use for them.
    """
    values = [arrays.as_array(value, name) for name, value in inputs.items()]
    if (dtype := get_active_dtype()) is not None:
        return kernel(*(jnp.asarray(value, dtype) for value in values), *static_args)
    strong_dtypes = [
        value.dtype
        for value, original in zip(values, inputs.values(), strict=True)
        if not arrays.is_weak_type(original)
    ]
    result_dtype = arrays.get_result_dtype(strong_dtypes, jax.enable_x64.value)
    encoded_args = (encode_array(value, _FLOAT64) for value in values)
    return _call_in_float64(kernel, static_args, result_dtype, *encoded_args)


@functools.cache
def _broadcast_kernel(kernel: _Kernel) -> _Kernel:
    """Makes an elementwise ``kernel`` broadcast its arguments. Caching avoids recompilation."""
    return lambda *args: kernel(*jnp.broadcast_arrays(*args))


@functools.cache
def _vectorize_kernel(kernel: _Kernel) -> _Kernel:
    """Maps a scalar ``kernel`` over its broadcast arguments. Caching avoids recompilation."""
    return lambda *args: jnp.vectorize(kernel)(*jnp.broadcast_arrays(*args))


def lgamma(x: ArrayInput) -> Array:
    """Computes the logarithm of the gamma function, log Γ(x).

    Unlike ``jax.scipy.special.gammaln``, it is not defined for negative arguments.

    Args:
        x: Positive numbers, of any shape.

    Returns:
        An array with the shape of ``x``; NaN unless x > 0, and inf at x = inf.

    Examples:
        >>> print(f"{ig.special.lgamma(5.0):.4f}")  # log 4!
        3.1781
    """
    return _call_kernel(gamma.lgamma, x=x)


def log_gamma_integral(a: ArrayInput, b: ArrayInput) -> Array:
    """Computes log Γ(a) − a log b, the log normalizer of the gamma distribution.

    It equals log ∫ x^(a − 1) exp(−b x) dx over x > 0. Unlike those of the direct formula, its
    second derivatives stay accurate at very large ``a``.

    Args:
        a: Positive shape parameters, of any shape.
        b: Positive rate parameters, which broadcast with ``a``.

    Returns:
        An array of the broadcast shape; NaN unless a > 0 and b > 0.

    Examples:
        >>> print(f"{ig.special.log_gamma_integral(3.0, 2.0):.4f}")  # log(2! / 2³)
        -1.3863
    """
    return _call_kernel(_broadcast_kernel(gamma.log_gamma_integral), a=a, b=b)


def log_beta(a: ArrayInput, b: ArrayInput) -> Array:
    """Computes the logarithm of the beta function, log Γ(a) + log Γ(b) − log Γ(a + b).

    It avoids the cancellation in that formula when one argument is much larger than the other.

    Args:
        a: Positive numbers, of any shape.
        b: Positive numbers, which broadcast with ``a``.

    Returns:
        An array of the broadcast shape; NaN unless a > 0 and b > 0.

    Examples:
        >>> print(f"{ig.special.log_beta(2.0, 3.0):.4f}")  # log(1 / 12)
        -2.4849
    """
    return _call_kernel(_broadcast_kernel(beta.log_beta), a=a, b=b)


def _log_multivariate_beta(alpha: Array) -> Array:
    """Validates the shape of ``alpha``, and maps the kernel over its leading axes."""
    if alpha.ndim == 0 or alpha.shape[-1] < 2:
        raise ValueError(f"`alpha` must have shape (..., k) with k >= 2, but has {alpha.shape}.")
    return jnp.vectorize(beta.log_multivariate_beta, signature="(k)->()")(alpha)


def log_multivariate_beta(alpha: ArrayInput) -> Array:
    """Computes Σ log Γ(αᵢ) − log Γ(Σ αᵢ), the log normalizer of the Dirichlet distribution.

    Args:
        alpha: Positive concentrations, shape ``(..., k)`` with k ≥ 2.

    Returns:
        An array of shape ``(...)``; NaN unless all k entries are positive.

    Raises:
        ValueError: If ``alpha`` is a scalar, or its last axis has fewer than 2 entries.

    Examples:
        >>> print(f"{ig.special.log_multivariate_beta([1.0, 2.0, 3.0]):.4f}")  # log(2! / 5!)
        -4.0943
    """
    return _call_kernel(_log_multivariate_beta, alpha=alpha)


def _log_multivariate_gamma(a: Array, n: int) -> Array:
    """Computes log Γₙ(a) elementwise, as a sum of ``n`` values of log Γ."""
    offsets = np.arange(n, dtype=a.dtype).reshape(n, *[1] * a.ndim) / 2
    return gamma.lgamma(a[None] - offsets).sum(0) + n * (n - 1) / 4 * math.log(math.pi)


def log_multivariate_gamma(a: ArrayInput, n: int) -> Array:
    """Computes the logarithm of the multivariate gamma function, log Γₙ(a).

    log Γₙ(a) = n (n − 1) / 4 · log π + Σ log Γ(a − j / 2), where j = 0, …, n − 1. It is part of the
    log normalizer of the Wishart distribution.

    Args:
        a: Numbers greater than (n − 1) / 2, of any shape.
        n: The dimension, a positive integer. It must be static under ``jax.jit``.

    Returns:
        An array with the shape of ``a``; NaN unless a > (n − 1) / 2.

    Raises:
        ValueError: If ``n`` is not a static integer of at least 1.

    Examples:
        >>> print(f"{ig.special.log_multivariate_gamma(1.0, 2):.4f}")  # log π
        1.1447
    """
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"`n` must be an integer of at least 1, but is {n!r}.")
    return _call_kernel(_log_multivariate_gamma, int(n), a=a)


def _log_bessel_i_static_order(x: Array, order: float) -> Array:
    """Maps the kernel over ``x`` only, so that ``order`` remains a Python float."""
    return jnp.vectorize(bessel.log_bessel_i, excluded={1})(x, order)


def log_bessel_i(order: ArrayInput, x: ArrayInput) -> Array:
    """Computes log I_ν(x), where I is the modified Bessel function of the first kind.

    It is differentiable in both arguments.

    Args:
        order: Orders ν > −1, of any shape. A Python number compiles faster than an array, but each
            new value compiles again.
        x: Nonnegative numbers, which broadcast with ``order``.

    Returns:
        An array of the broadcast shape; NaN unless ν > −1 and x ≥ 0. At x = 0 it is 0 for ν = 0,
        −inf for ν > 0, and inf for ν < 0.

    Examples:
        >>> print(f"{ig.special.log_bessel_i(0.5, 1.0):.4f}")  # log(√(2 / π) sinh 1)
        -0.0644
    """
    if isinstance(order, int | float) and -1 < order < math.inf:
        return _call_kernel(_log_bessel_i_static_order, float(order), x=x)
    return _call_kernel(_vectorize_kernel(bessel.log_bessel_i), x=x, order=order)


def log_bessel_k(order: ArrayInput, x: ArrayInput) -> Array:
    """Computes log K_ν(x), where K is the modified Bessel function of the second kind.

    It is differentiable in both arguments.

    Args:
        order: Real orders ν, of any shape.
        x: Nonnegative numbers, which broadcast with ``order``.

    Returns:
        An array of the broadcast shape; inf at x = 0, and NaN for x < 0.

    Examples:
        >>> print(f"{ig.special.log_bessel_k(0.5, 1.0):.4f}")  # log √(π / 2) − 1
        -0.7742
    """
    return _call_kernel(_vectorize_kernel(bessel.log_bessel_k), order=order, x=x)


def log_bessel_integral(p: ArrayInput, a: ArrayInput, b: ArrayInput) -> Array:
    """Computes log ∫ x^(p − 1) exp(−a x − b / x) dx over x > 0.

    This is the log normalizer of the generalized inverse Gaussian distribution. It equals log(2 (b
    / a)^(p / 2) Kₚ(2 √(a b))).

    Args:
        p: Real exponents, of any shape.
        a: Positive coefficients of x, which broadcast with ``p`` and ``b``.
        b: Positive coefficients of 1 / x, which broadcast with ``p`` and ``a``.

    Returns:
        An array of the broadcast shape; NaN unless a > 0 and b > 0.

    Examples:
        >>> print(f"{ig.special.log_bessel_integral(0.5, 1.0, 1.0):.4f}")  # log √π − 2
        -1.4276
    """
    return _call_kernel(_vectorize_kernel(bessel.log_bessel_integral), p=p, a=a, b=b)


def _log_sphere_integral(vector: Array) -> Array:
    """Validates the shape of ``vector``, and maps the kernel over its leading axes."""
    if vector.ndim == 0 or vector.shape[-1] < 1:
        raise ValueError(f"`vector` must have shape (..., n) with n >= 1, but has {vector.shape}.")
    return jnp.vectorize(bessel.log_sphere_integral, signature="(n)->()")(vector)


def log_sphere_integral(vector: ArrayInput) -> Array:
    """Computes log ∫ exp(v·x) dx over the unit vectors x, with respect to surface area.

    This is the log normalizer of the von Mises–Fisher distribution. Unlike a formula in the norm of
    v, it is differentiable at v = 0.

    Args:
        vector: The vectors v, shape ``(..., n)`` with n ≥ 1.

    Returns:
        An array of shape ``(...)``; NaN if an entry of v is NaN.

    Raises:
        ValueError: If ``vector`` is a scalar, or its last axis is empty.

    Examples:
        >>> print(f"{ig.special.log_sphere_integral([0.0, 0.0, 0.0]):.4f}")  # log 4π
        2.5310
    """
    return _call_kernel(_log_sphere_integral, vector=vector)


def log_factorial_series(a: ArrayInput, b: ArrayInput) -> Array:
    """Computes log Σ exp(a x) / (x!)^b over x = 0, 1, 2, ….

    This is the log normalizer of the Conway–Maxwell–Poisson distribution. The series converges for
    b > 0, and for b = 0 and a < 0. The cost does not depend on ``a`` or ``b``.

    Args:
        a: Log rates, of any shape.
        b: Nonnegative exponents of the factorial, which broadcast with ``a``.

    Returns:
        An array of the broadcast shape; NaN where the series diverges. It is also NaN where the
        significant terms extend beyond x = 2⁵⁰, or span more than about nine decades of x.

    Examples:
        >>> print(f"{ig.special.log_factorial_series(1.0, 1.0):.4f}")  # log exp(e)
        2.7183
    """
    return _call_kernel(_vectorize_kernel(counts.log_factorial_series), a=a, b=b)


def log1mexp(x: ArrayInput) -> Array:
    """Computes log(1 − eˣ), accurately both near 0 and for very negative ``x``.

    Args:
        x: Negative numbers, of any shape.

    Returns:
        An array with the shape of ``x``; NaN unless x < 0.

    Examples:
        >>> print(f"{ig.special.log1mexp(-1.0):.4f}")
        -0.4587
    """
    return _call_kernel(logits.log1mexp, x=x)


def log_exprel(x: ArrayInput) -> Array:
    """Computes log((eˣ − 1) / x), extended smoothly by its limit 0 at x = 0.

    Args:
        x: Real numbers, of any shape.

    Returns:
        An array with the shape of ``x``; ±inf at x = ±inf, and NaN where ``x`` is NaN.

    Examples:
        >>> print(f"{ig.special.log_exprel(1.0):.4f}")  # log(e − 1)
        0.5413
    """
    return _call_kernel(logits.log_exprel, x=x)


def _geometric_mean(a: Array, b: Array) -> Array:
    """Computes √(a b). The value and the derivatives are NaN unless a, b > 0."""
    return quadratic.geometric_mean(a + jnp.where((a > 0) & (b > 0), 0, jnp.nan), b)


def geometric_mean(a: ArrayInput, b: ArrayInput) -> Array:
    """Computes √(a b), with a second derivative along (a, b) that is exactly 0.

    Args:
        a: Positive numbers, of any shape.
        b: Positive numbers, which broadcast with ``a``.

    Returns:
        An array of the broadcast shape; NaN unless a > 0 and b > 0.

    Examples:
        >>> print(f"{ig.special.geometric_mean(2.0, 8.0):.4f}")
        4.0000
    """
    return _call_kernel(_broadcast_kernel(_geometric_mean), a=a, b=b)


def softplus(x: ArrayInput) -> Array:
    """Computes log(1 + eˣ), with derivatives that stay accurate far from 0.

    Args:
        x: Real numbers, of any shape.

    Returns:
        An array with the shape of ``x``; 0 at x = −inf, inf at x = inf, and NaN where ``x`` is NaN.

    Examples:
        >>> print(f"{ig.special.softplus(0.0):.4f}")  # log 2
        0.6931
    """
    return _call_kernel(logits.softplus, x=x)


def logsumexp(
    x: ArrayInput, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> Array:
    """Computes log Σ exp x, with derivatives that stay accurate when one term dominates.

    Args:
        x: Real numbers, of any shape. An entry of −inf contributes nothing to the sum.
        axis: The axis or axes to sum over, or None for all axes.
        keepdims: Whether to keep the summed axes, with length 1.

    Returns:
        An array with the shape of ``x``, reduced over ``axis``. It is NaN if a summed entry is NaN;
        otherwise inf if one is inf, and −inf if all are −inf.

    Raises:
        ValueError: If ``axis`` is out of range or repeats an axis.

    Examples:
        >>> print(f"{ig.special.logsumexp([1.0, 1.0]):.4f}")  # 1 + log 2
        1.6931
    """
    axes = None if axis is None else tuple(np.atleast_1d(axis).tolist())
    return _call_kernel(logits.logsumexp_along_axes, axes, keepdims, x=x)


def _square_over(x: Array, y: Array) -> Array:
    """Computes x² / y. The value and the derivatives are NaN unless y > 0."""
    # Adding NaN to an argument, unlike a `where` on the result, also makes the derivatives NaN.
    return quadratic.square_over(x, y + jnp.where(y > 0, 0, jnp.nan))


def square_over(x: ArrayInput, y: ArrayInput) -> Array:
    """Computes x² / y, with derivatives that stay accurate when x / y is very large.

    Args:
        x: Real numbers, of any shape.
        y: Positive numbers, which broadcast with ``x``.

    Returns:
        An array of the broadcast shape; NaN unless y > 0.

    Examples:
        >>> print(f"{ig.special.square_over(3.0, 2.0):.4f}")
        4.5000
    """
    return _call_kernel(_broadcast_kernel(_square_over), x=x, y=y)


def _symmetrize_matrix(matrix: Array) -> Array:
    """Validates that the last two axes of ``matrix`` are square, and returns (A + Aᵀ) / 2."""
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"`matrix` must have shape (..., n, n), but has shape {matrix.shape}.")
    return (matrix + matrix.mT) / 2


def _logdet(matrix: Array) -> Array:
    """Maps the kernel over the leading axes of the symmetrized ``matrix``."""
    return jnp.vectorize(quadratic.logdet, signature="(n,n)->()")(_symmetrize_matrix(matrix))


def logdet(matrix: ArrayInput) -> Array:
    """Computes log det A for a positive-definite matrix A.

    Args:
        matrix: The matrices A, shape ``(..., n, n)``. Only the symmetric part (A + Aᵀ) / 2 is used.

    Returns:
        An array of shape ``(...)``; NaN unless the symmetric part is positive definite.

    Raises:
        ValueError: If ``matrix`` does not have shape ``(..., n, n)``.

    Examples:
        >>> print(f"{ig.special.logdet([[2.0, 1.0], [1.0, 2.0]]):.4f}")  # log 3
        1.0986
    """
    return _call_kernel(_logdet, matrix=matrix)


def _inverse_quadratic(vector: Array, matrix: Array) -> Array:
    """Maps the kernel over the leading axes of ``vector`` and the symmetrized ``matrix``."""
    batched_kernel = jnp.vectorize(quadratic.inverse_quadratic, signature="(n),(n,n)->()")
    return batched_kernel(vector, _symmetrize_matrix(matrix))


def inverse_quadratic(vector: ArrayInput, matrix: ArrayInput) -> Array:
    """Computes vᵀ A⁻¹ v for a positive-definite matrix A.

    It is the matrix form of ``square_over``: its derivatives stay accurate when A⁻¹ v is very
    large.

    Args:
        vector: The vectors v, shape ``(..., n)``.
        matrix: The matrices A, shape ``(..., n, n)``. Only the symmetric part (A + Aᵀ) / 2 is used.
            Leading axes broadcast with those of ``vector``.

    Returns:
        An array of shape ``(...)``; NaN unless the symmetric part is positive definite.

    Raises:
        ValueError: If ``matrix`` does not have shape ``(..., n, n)``, or ``vector`` has a different
            n.

    Examples:
        >>> print(f"{ig.special.inverse_quadratic([1.0, 1.0], [[2.0, 1.0], [1.0, 2.0]]):.4f}")
        0.6667
    """
    return _call_kernel(_inverse_quadratic, vector=vector, matrix=matrix)
