"""Adaptive integration along a line segment, resolving features at any distance from its ends.

Each half of the segment is parameterized by the distance from its own endpoint, so that a boundary
layer of width 1e-50 is representable at either. The panel with the largest error is split until
the total error meets the tolerance. The nodes include a panel's endpoints, where such layers lie.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import AnyArray, ArrayFn
from infogeo_jax.numerics.quadrature.chebyshev import (
    compute_chebyshev_nodes,
    compute_interpolatory_weights,
)

# Near a pole a panel spans about a factor of 2 in distance, so this many cover 35 decades.
_MAX_PANELS = 128
# To bound the memory, points with more entries than this are evaluated one at a time, and an
# integrand with more entries than this gets only `_MAX_PANELS_FOR_LARGE_OUTPUT` panels.
_MAX_VECTORIZED_SIZE = 1024
_MAX_PANELS_FOR_LARGE_OUTPUT = 16
# The degree is even, so that every second node forms an embedded rule for the error estimate.
_DEGREE = 16
# These three nodes are evaluated again at a perturbed point, to measure the rounding noise.
_NOISE_PROBES = slice(3, 14, 5)
# Three probes can underestimate the noise at the other nodes by this factor.
_NOISE_MARGIN = 16

_NODES = compute_chebyshev_nodes(_DEGREE)
_WEIGHTS = compute_interpolatory_weights(_NODES)
# The difference between the rule and the embedded rule.
_ERROR_WEIGHTS = _WEIGHTS.copy()
_ERROR_WEIGHTS[::2] -= compute_interpolatory_weights(_NODES[::2])


class SegmentIntegral(NamedTuple):
    """The result of ``integrate_segment``.

    Attributes:
        value: The integral, a vector.
        noise: An estimate of the absolute error that is due to rounding in the integrand.
        converged: Whether the remaining error met the tolerance.
    """

    value: Array
    noise: Array
    converged: Array


class _Panel(NamedTuple):
    """One subinterval of the segment, or several that are stacked along a leading axis."""

    is_from_end: Array  # Whether the distances are measured from `end` instead of `start`.
    near: Array  # The distances of the panel's endpoints, as fractions of the segment.
    far: Array
    value: Array
    error: Array  # The truncation error, beyond what `noise` explains.
    noise: Array


class _RefinementState(NamedTuple):
    """The loop state of ``integrate_segment``."""

    panel_count: Array
    panels: _Panel


def _build_perturbations(is_perturbed: np.ndarray, like: Array) -> np.ndarray:
    """Returns factors that change each coordinate of a point by two rounding errors.

    Args:
        is_perturbed: For each node, whether to perturb it. The other nodes get factors of 1.
        like: An array with the size and dtype of a point.

    Returns:
        One row of factors 1 ± 2 eps for each node, with pseudorandom signs. A row has at most
        ``_MAX_VECTORIZED_SIZE`` entries, and must be tiled for a larger point.
    """
    column_count = min(like.size, _MAX_VECTORIZED_SIZE)
    signs = np.sign(np.cos(1 + np.outer(np.arange(is_perturbed.size), np.arange(column_count))))
    return (1 + 2 * np.finfo(like.dtype).eps * is_perturbed[:, None] * signs).astype(like.dtype)


def integrate_near_constant(
    integrand: ArrayFn, start: Array, end: Array, tolerance: float
) -> tuple[Array, Array]:
    """Computes ∫₀¹ (1 − s) integrand(start + s (end − start)) ds from five nodes.

    Args:
        integrand: A function from a point to a positive scalar.
        start: The point at s = 0.
        end: The point at s = 1.
        tolerance: The relative error to reach.

    Returns:
        The integral, and whether it meets ``tolerance``. It does if the integrand is nearly
        constant and its quartic Chebyshev coefficient, which also picks up noise, is negligible.
    """
    nodes = compute_chebyshev_nodes(4).astype(start.dtype)
    perturbations = _build_perturbations(np.ones(nodes.size), like=start)

    def evaluate_node(node: AnyArray, perturbation: AnyArray) -> Array:
        return integrand((start + node * (end - start)) * jnp.resize(perturbation, start.shape))

    values = jax.vmap(evaluate_node)(nodes, perturbations)
    integral_weights = compute_interpolatory_weights(nodes) * (1 - nodes)
    quartic_weights = [1, -2, 2, -2, 1]  # These give 8 times the quartic coefficient.
    integral, quartic = np.array([integral_weights, quartic_weights], start.dtype) @ values
    is_near_constant = jnp.ptp(values) < tolerance**0.25 * 8 * integral
    return integral, is_near_constant & (jnp.abs(quartic) < 8 * tolerance * integral)


def integrate_segment(
    integrand: ArrayFn,
    start: Array,
    end: Array,
    tolerance: float,
    is_tapered: bool,
    is_active: Array,
) -> SegmentIntegral:
    """Computes ∫₀¹ w(s) integrand(start + s (end − start)) ds adaptively.

    Args:
        integrand: A function from a point to a vector.
        start: The point at s = 0.
        end: The point at s = 1.
        tolerance: The error to reach, relative to the largest entry of the integral.
        is_tapered: Whether the weight w(s) is 1 − s. Otherwise it is 1.
        is_active: If False, the integral is 0, and this batch element adds no iterations.
    """
    dtype = start.dtype
    nodes = np.concatenate([_NODES, _NODES[_NOISE_PROBES]]).astype(dtype)
    perturbations = _build_perturbations(np.arange(nodes.size) > _DEGREE, like=start)
    weights = _WEIGHTS.astype(dtype)
    error_weights = _ERROR_WEIGHTS.astype(dtype)
    output_shape = jax.eval_shape(integrand, start).shape
    has_large_output = output_shape[0] > _MAX_VECTORIZED_SIZE
    max_panels = _MAX_PANELS_FOR_LARGE_OUTPUT if has_large_output else _MAX_PANELS

    def map_leading_axis[T](function: Callable[..., T], *args: AnyArray) -> T:
        if start.size > _MAX_VECTORIZED_SIZE:
            return lax.map(lambda slices: function(*slices), args)
        return jax.vmap(function)(*args)

    def integrate_panel(is_from_end: Array, near: Array, far: Array) -> _Panel:
        distances = near + (far - near) * nodes
        origin = jnp.where(is_from_end, end, start)
        opposite = jnp.where(is_from_end, start, end)

        def evaluate_node(distance: Array, perturbation: Array) -> Array:
            point = origin + distance * (opposite - origin)
            return integrand(point * jnp.resize(perturbation, start.shape))

        all_values = map_leading_axis(evaluate_node, distances, perturbations)
        values, perturbed_values = jnp.split(all_values, [_DEGREE + 1])
        if is_tapered:
            w = jnp.where(is_from_end, distances, 1 - distances)
        else:
            w = jnp.ones_like(distances)
        w = (far - near) * w[: _DEGREE + 1]
        # The error estimate uses the maximum of w, because its zero at s = 1 could mask a peak.
        error = w.max() * jnp.abs(error_weights @ values).max()
        noise = w.max() * jnp.abs(perturbed_values - values[_NOISE_PROBES]).max()
        error = jnp.maximum(error - _NOISE_MARGIN * noise, 0)
        return _Panel(is_from_end, near, far, (weights * w) @ values, error, noise)

    def exceeds_tolerance(panels: _Panel) -> Array:
        return panels.error.sum() > tolerance * jnp.abs(panels.value.sum(0)).max()

    def should_continue(state: _RefinementState) -> Array:
        return exceeds_tolerance(state.panels) & (state.panel_count < max_panels)

    def split_worst_panel(state: _RefinementState) -> _RefinementState:
        panel_count, panels = state
        worst_index = jnp.argmax(panels.error)
        near = panels.near[worst_index]
        far = panels.far[worst_index]
        # A panel that touches an endpoint is split at the square of its length, which reaches a
        # boundary layer of any width in a few steps. Any other is split at its geometric mean.
        middle = jnp.where(near > 0, jnp.sqrt(near) * jnp.sqrt(far), far * jnp.minimum(far, 0.25))
        is_first_split = panel_count == 1
        children = map_leading_axis(
            integrate_panel,
            jnp.where(is_first_split, np.array([False, True]), panels.is_from_end[worst_index]),
            jnp.where(is_first_split, 0, jnp.stack([near, middle])),
            jnp.where(is_first_split, 0.5, jnp.stack([middle, far])),
        )
        slots = jnp.stack([worst_index, panel_count])
        return _RefinementState(
            panel_count=panel_count + 1,
            panels=jax.tree.map(lambda old, new: old.at[slots].set(new), panels, children),
        )

    # Panel 0 is a placeholder for the whole segment. Its nonzero error triggers the first split,
    # into the two halves.
    zeros = jnp.zeros(max_panels, dtype)
    initial_panels = _Panel(
        is_from_end=zeros > 0,
        near=zeros,
        far=zeros,
        value=jnp.zeros((max_panels, *output_shape), dtype),
        error=zeros.at[0].set(is_active.astype(dtype)),
        noise=zeros,
    )
    initial_state = _RefinementState(panel_count=jnp.asarray(1), panels=initial_panels)
    panels = lax.while_loop(should_continue, split_worst_panel, initial_state).panels
    return SegmentIntegral(
        value=panels.value.sum(0), noise=panels.noise.sum(), converged=~exceeds_tolerance(panels)
    )
