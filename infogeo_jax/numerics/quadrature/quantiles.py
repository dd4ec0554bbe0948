"""Inversion of the distribution function of a density that is known at quadrature nodes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import chebyshev

from infogeo_jax._jax.types import ArrayFn, Numeric
from infogeo_jax.numerics.quadrature.chebyshev import (
    build_coefficient_matrix,
    compute_chebyshev_nodes,
)
from infogeo_jax.numerics.random import sample_index

# The degree must equal that of the panels in `meshes`, whose values `compute_quantile` receives.
_NODES = compute_chebyshev_nodes(16)
# These map values at `_NODES` to the Chebyshev coefficients of the density and of its integral
# from 0. The padding gives both series the same length.
_DENSITY_MATRIX = np.pad(build_coefficient_matrix(_NODES), ((0, 1), (0, 0)))
_INTEGRAL_MATRIX = chebyshev.chebint(build_coefficient_matrix(_NODES), lbnd=-1) / 2
# Bisection brackets the quantile to 2⁻¹⁶, from where Newton's method converges quadratically.
_BISECTION_STEPS = 16
# Two Newton steps reach rounding error, and make the first three derivatives correct.
_NEWTON_STEPS = 2


def _evaluate_chebyshev_series(coefficients: Array, position: Array) -> Array:
    """Evaluates a Chebyshev series at a ``position`` in [0, 1], by Clenshaw's recurrence."""
    x = 2 * position - 1
    current: Numeric = 0.0
    previous: Numeric = 0.0
    for k in range(len(coefficients) - 1, 0, -1):
        current, previous = coefficients[k] + 2 * x * current - previous, current
    return coefficients[0] + x * current - previous


def compute_quantile(u: Array, values: Array) -> tuple[Array, Array]:
    """Computes the point below which a fraction ``u`` of the mass of a piecewise density lies.

    Args:
        u: A scalar in (0, 1).
        values: For each panel, the unnormalized density with respect to the position in that
            panel, at ``_NODES``. The shape is ``(panel_count, 17)``.

    Returns:
        The index of the panel, and the position in [0, 1] within it. The position is
        differentiable in ``values``.
    """
    integral_coefficients = values @ _INTEGRAL_MATRIX.T.astype(u.dtype)
    density_coefficients = values @ _DENSITY_MATRIX.T.astype(u.dtype)
    # Every Chebyshev polynomial is 1 at the upper endpoint.
    masses = integral_coefficients.sum(1)
    panel_index = sample_index(u, lax.stop_gradient(masses))
    cumulative_masses = jnp.cumsum(masses)
    target_mass = u * cumulative_masses[-1] - (cumulative_masses - masses)[panel_index]
    integral = integral_coefficients[panel_index]
    density = density_coefficients[panel_index]

    def compute_residual(position: Array) -> Array:
        return _evaluate_chebyshev_series(integral, position) - target_mass

    def bisect_bracket(step: Array, lower: Array) -> Array:
        midpoint = lower + 0.5 ** (step + 1).astype(u.dtype)
        return jnp.where(lax.stop_gradient(compute_residual(midpoint)) < 0, midpoint, lower)

    bracket_width = 0.5**_BISECTION_STEPS
    lower = lax.fori_loop(0, _BISECTION_STEPS, bisect_bracket, jnp.zeros_like(target_mass))
    position = lower + bracket_width / 2
    for _ in range(_NEWTON_STEPS):
        slope = _evaluate_chebyshev_series(density, position)
        residual = compute_residual(position)
        # A step longer than the bracket means that the density is nearly 0 or negative there.
        is_step_valid = jnp.abs(residual) < bracket_width * slope
        position -= jnp.where(is_step_valid, residual / jnp.where(is_step_valid, slope, 1), 0)
    return panel_index, position


def sample_by_inversion(u: Array, log_density: ArrayFn, breakpoints: Array) -> Array:
    """Returns the ``u``-quantile of a piecewise smooth density.

    Args:
        u: A scalar uniform sample in (0, 1).
        log_density: The unnormalized log density, as an elementwise function.
        breakpoints: Increasing points that span the support, between which the density is smooth.
            They are treated as constants under differentiation.
    """
    breakpoints = lax.stop_gradient(breakpoints)
    widths = jnp.diff(breakpoints)
    points = breakpoints[:-1, None] + widths[:, None] * _NODES[None].astype(u.dtype)
    log_values = log_density(points)
    values = widths[:, None] * jnp.exp(log_values - lax.stop_gradient(log_values.max()))
    panel_index, position = compute_quantile(u, values)
    return breakpoints[panel_index] + widths[panel_index] * position
