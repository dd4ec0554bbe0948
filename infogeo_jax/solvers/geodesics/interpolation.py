"""Piecewise Lagrange interpolation between uniformly spaced rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array

# The number of rows that each polynomial passes through. Its order of accuracy, 10, matches that
# of the Richardson extrapolation in `refinement`.
_STENCIL_SIZE = 10
# For each k, the product of k − j over j ≠ k: the denominator of the k-th Lagrange polynomial.
_LAGRANGE_DENOMINATORS = np.prod(
    np.subtract.outer(np.arange(_STENCIL_SIZE), np.arange(_STENCIL_SIZE)) + np.eye(_STENCIL_SIZE),
    axis=1,
)
# The error at the center of the stencil, as a multiple of the 10th finite difference.
_CENTRAL_ERROR_COEFFICIENT = 2.5e-4
# The stencil is one-sided at the first and last rows, where the error is this many times larger.
_ONE_SIDED_ERROR_FACTOR = 50


def interpolate_rows(values: Array, position: Array, last_index: Array | int) -> Array:
    """Evaluates the polynomial through the rows of ``values`` that are nearest to ``position``.

    Args:
        values: Shape ``(n, d)``.
        position: A fractional row index.
        last_index: The index of the last row that may be used, at least ``_STENCIL_SIZE - 1``.

    Returns:
        An array of shape ``(d,)``.
    """
    centered_start = jnp.floor(position).astype(int) - (_STENCIL_SIZE // 2 - 1)
    start = jnp.clip(centered_start, 0, last_index + 1 - _STENCIL_SIZE)
    offsets = [position - start - k for k in range(_STENCIL_SIZE)]
    # The numerator of the k-th polynomial is the product of the offsets before and after the k-th.
    prefixes, suffixes = [jnp.ones_like(position)], [jnp.ones_like(position)]
    for k in range(_STENCIL_SIZE - 1):
        prefixes.append(prefixes[-1] * offsets[k])
        suffixes.append(suffixes[-1] * offsets[-1 - k])
    factors = zip(prefixes, suffixes[::-1], _LAGRANGE_DENOMINATORS, strict=True)
    weights = [prefix * suffix / float(denominator) for prefix, suffix, denominator in factors]
    return jnp.asarray(sum(weight * values[start + k] for k, weight in enumerate(weights)))


def estimate_interpolation_error(values: Array) -> Array:
    """Estimates the absolute error of ``interpolate_rows`` near each row of ``values``."""
    differences = jnp.abs(jnp.diff(values, _STENCIL_SIZE, axis=0))
    padding = ((_STENCIL_SIZE // 2, _STENCIL_SIZE // 2), (0, 0))
    errors = jnp.pad(_CENTRAL_ERROR_COEFFICIENT * differences, padding, mode="edge")
    return errors.at[np.array([0, -1])].multiply(_ONE_SIDED_ERROR_FACTOR)
