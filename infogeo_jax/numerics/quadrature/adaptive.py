"""Adaptive quadrature rules for an unnormalized density, wherever its mass lies.

The panels with the largest errors are split until the mass and the integral of each feature have
converged. Working with the log density detects peaks that fall between the nodes: a local maximum
of the node values, however low, gives a bound on the peak next to it. The children of a split
overwrite negligible panels, so the memory is fixed.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import BoolLike, PyTree
from infogeo_jax.numerics.quadrature.meshes import InitialPanels, Mesh, PanelBreakpoints, PanelNodes

# Maps a point to its log density, the magnitude of the terms of that log density (which sets its
# rounding error), and a vector of features to integrate against the density.
Integrand = Callable[[Array], tuple[Array, Array, Array]]


class _Capacity(NamedTuple):
    """The static sizes of the refinement loop."""

    spare_slot_count: int  # Slots in addition to those of the initial panels.
    splits_per_step: int


# A mesh with a location hint starts near the mass, so it needs little refinement.
_HINTED_CAPACITY = _Capacity(spare_slot_count=48, splits_per_step=1)
_DEFAULT_CAPACITY = _Capacity(spare_slot_count=256, splits_per_step=8)
# For a mesh with a location hint and a user's own statistics, which may not be smooth.
_EXTRA_CAPACITY = _Capacity(spare_slot_count=144, splits_per_step=2)
# Slots are reused, so their number alone does not bound the loop.
_MAX_REFINEMENT_STEPS = 200
# Next to a singularity, a panel never converges relative to its own mass.
_MAX_BORDER_STEPS = 40
# Relative errors and magnitudes are normally at most 1, so this score ranks above them.
_TOP_PRIORITY = 2
# An unresolved peak is refined unless the bound on its log mass is this far below the log total.
_NEGLIGIBLE_PEAK_NATS = 60
# Next to a log density below minus this value, −inf may be an underflow instead of a true zero.
_UNDERFLOW_NATS = 100
# A NaN counts as an overflow in the tails if its panel's log scale is this far below the largest.
_NEGLIGIBLE_NAN_NATS = 30
# No finite feature can compensate for a log density this far below the log of the total mass.
_NEGLIGIBLE_DENSITY_NATS = 1500
# A jump by more than this would exceed `_MAX_RELATIVE_NOISE` by its own rounding error.
_MAX_JUMP_NATS = 1e10
# The largest relative error that rounding may cause, unless the tolerance is larger.
_MAX_RELATIVE_NOISE = 3e-6
# An omitted tail is estimated as this multiple of its length scale times the integrand at the
# truncation point. That is exact for a tail probability that decays as slowly as x^(−1/8).
_TAIL_FACTOR = 8


class QuadratureRule(NamedTuple):
    """Nodes and weights with which the integral of f is Σ exp(log_weights) · f(points).

    Attributes:
        points: The nodes, shape ``(n, *event_shape)``.
        log_weights: Their log weights, shape ``(n,)``; −inf for nodes that do not contribute.
        log_density: The log density at the nodes, shape ``(n,)``.
        is_valid: False if the density is NaN or infinite where its mass is not negligible.
        converged: For the mass and then for each feature, whether its integral met the tolerance.
        panel_bounds: The stacked bounds of the mesh's panels, or None if there is no mesh.
    """

    points: Array
    log_weights: Array
    log_density: Array
    is_valid: Array
    converged: Array
    panel_bounds: PyTree = None


class _Panel(NamedTuple):
    """The estimates for one panel, or for several that are stacked along a leading axis.

    ``magnitude``, ``error`` and ``noise`` have one entry for the mass and one for each feature,
    in units of exp(``log_scale``).

    Attributes:
        bounds: The mesh's description of the panel.
        log_density: The log density at its nodes.
        log_scale: The largest log of density times Jacobian; −inf for an unused slot.
        magnitude: The integral of the density times the absolute value of each feature.
        error: The truncation error, beyond what ``noise`` explains.
        noise: The error that is due to rounding.
        log_peak_bound: A bound on the log mass of an unresolved peak; −inf if there is none.
        split_positions: The three positions at which to split the panel.
        has_invalid_node: Whether the log density was NaN or +inf at a node.
        breakpoints: Where the integrand is not smooth, or None if it is smooth everywhere.
    """

    bounds: PyTree
    log_density: Array
    log_scale: Array
    magnitude: Array
    error: Array
    noise: Array
    log_peak_bound: Array
    split_positions: Array
    has_invalid_node: Array
    breakpoints: PanelBreakpoints | None


class _RelativeEstimates(NamedTuple):
    """The estimates of all panels, divided by the totals of ``_Panel.magnitude`` over them."""

    log_totals: Array  # For the mass and then for each feature.
    magnitude: Array
    error: Array
    noise: Array
    has_unresolved_peak: Array


class _SplitPlan(NamedTuple):
    """The splits of the next refinement step.

    Attributes:
        is_active: Whether this batch element needs that step.
        parent_indices: The panels to split, shape ``(splits_per_step,)``.
        child_slots: The slots for their children, shape ``(splits_per_step, 4)``. The first is the
            parent's own. The slots of a skipped split are out of range, so nothing is written.
    """

    is_active: Array
    parent_indices: Array
    child_slots: Array


class _RefinementState(NamedTuple):
    """The loop state of ``find_adaptive_rule``."""

    step_count: Array
    plan: _SplitPlan
    panels: _Panel
    log_evicted: Array  # For each integral, the largest log magnitude of an overwritten panel.


def _bound_unresolved_peak(log_values: Array, nodes: PanelNodes) -> tuple[Array, Array]:
    """Bounds the log mass of a peak between the nodes, assuming that it is log-concave.

    A concave function lies below the extension of each of its secants.

    Args:
        log_values: The log of density times Jacobian at the nodes.
        nodes: The panel's rule.

    Returns:
        The bound, or −inf if there is no such peak, and the index of the node next to the peak.
    """
    left, middle, right = log_values[:-2], log_values[1:-1], log_values[2:]
    gaps = jnp.diff(nodes.positions)

    def extrapolate_increase(neighbor: Array, neighbor_gap: Array, opposite_gap: Array) -> Array:
        has_secant = (neighbor_gap > 0) & (neighbor > -np.inf)
        slope = jnp.where(has_secant, (middle - neighbor) / neighbor_gap, 0)
        has_underflowed = (neighbor == -np.inf) & (middle < -_UNDERFLOW_NATS)
        return jnp.where(has_underflowed, -middle, slope * opposite_gap)

    max_increase = jnp.maximum(
        extrapolate_increase(left, gaps[:-1], gaps[1:]),
        extrapolate_increase(right, gaps[1:], gaps[:-1]),
    )
    is_unresolved = (middle > left) & (middle >= right) & (max_increase > 1)
    log_bounds = jnp.where(is_unresolved, middle + max_increase, -np.inf)
    return jnp.where(nodes.is_divisible, log_bounds.max(), -np.inf), jnp.argmax(log_bounds) + 1


def _choose_split_positions(
    values: Array, positions: Array, peak_index: Array, has_unresolved_peak: Array
) -> Array:
    """Returns three positions that isolate a peak or a discontinuity, or else are equally spaced.

    Args:
        values: The density times the Jacobian at the nodes.
        positions: The positions of the nodes, in [0, 1].
        peak_index: The index of the node next to the unresolved peak.
        has_unresolved_peak: Whether there is such a peak.
    """

    def bisect_bracket(lower: Array, upper: Array) -> Array:
        return jnp.stack([lower, (lower + upper) / 2, upper])

    changes = jnp.abs(jnp.diff(values))
    jump_index = jnp.argmax(changes)
    around_jump = bisect_bracket(positions[jump_index], positions[jump_index + 1])
    around_peak = bisect_bracket(positions[peak_index - 1], positions[peak_index + 1])
    equally_spaced = np.array([0.25, 0.5, 0.75], positions.dtype)
    # A single gap with most of the total variation indicates a discontinuity.
    has_jump = changes.max() > 0.8 * changes.sum()
    splits = jnp.where(has_jump, around_jump, equally_spaced)
    splits = jnp.where(has_unresolved_peak, around_peak, splits)
    # A split at an endpoint would use a slot for an empty panel.
    first = jnp.where(splits[0] > 0, splits[0], splits[1] / 2)
    last = jnp.where(splits[2] < 1, splits[2], (1 + splits[1]) / 2)
    return jnp.stack([first, splits[1], last])


def _evaluate_integrand(integrand: Integrand, points: Array) -> tuple[Array, Array, Array, Array]:
    """Evaluates ``integrand`` at n ``points``.

    Returns:
        The log densities, with −inf in place of NaN and +inf; the mask of those replacements; the
        magnitudes of the log densities' terms; and the features, shape ``(1 + feature_count, n)``,
        whose first row is the constant 1 that integrates to the mass.
    """
    log_density, term_magnitudes, features = jax.vmap(integrand)(points)
    is_invalid = ~(log_density < np.inf)
    features = jnp.concatenate([jnp.ones_like(log_density)[None], features.T])
    return jnp.where(is_invalid, -np.inf, log_density), is_invalid, term_magnitudes, features


def _integrate_panel(mesh: Mesh, integrand: Integrand, bounds: PyTree) -> _Panel:
    """Computes the estimates for the panel of ``mesh`` that has these ``bounds``."""
    nodes = mesh.compute_nodes(bounds)
    log_density, is_invalid, term_magnitudes, features = _evaluate_integrand(
        integrand, nodes.points
    )
    log_values = log_density + jnp.log(nodes.jacobian)
    log_scale = log_values.max()
    density = jnp.where(log_values > -np.inf, jnp.exp(log_values - log_scale), 0)
    values = jnp.where(density[None] > 0, density[None] * features, 0)
    # The noise has two sources: rounding in the log density, and rounding of the points.
    eps = np.finfo(log_values.dtype).eps
    relative_rounding = jnp.where(density > 0, eps * (4 + term_magnitudes), 0)
    noise = jnp.abs(values) @ (nodes.weights * relative_rounding)
    noise += jnp.abs(jnp.diff(values)) @ jnp.minimum(nodes.position_error[1:], 1)
    error = jnp.maximum(jnp.abs(values @ nodes.error_matrix.T).max(1) - 2 * noise, 0)
    magnitude = jnp.abs(values) @ nodes.weights
    log_peak_bound, peak_index = _bound_unresolved_peak(log_values, nodes)
    split_positions = _choose_split_positions(
        density, nodes.positions, peak_index, has_unresolved_peak=log_peak_bound > -np.inf
    )
    if (breakpoints := mesh.find_breakpoints(bounds, nodes)) is not None:
        # The nodes say nothing about what lies between two breakpoints, so no estimate is trusted.
        error = jnp.where(breakpoints.has_repeating, jnp.maximum(error, magnitude), error)
        log_peak_bound = jnp.where(
            breakpoints.has_isolated, jnp.maximum(log_peak_bound, log_scale), log_peak_bound
        )
        may_hide_mass = breakpoints.has_isolated | breakpoints.may_hide_mass
        log_peak_bound = jnp.where(may_hide_mass & (log_scale == -np.inf), np.inf, log_peak_bound)
    return _Panel(
        bounds=bounds,
        log_density=log_density,
        log_scale=log_scale,
        magnitude=magnitude,
        error=jnp.where(nodes.is_divisible, error, 0),
        noise=noise,
        log_peak_bound=log_peak_bound,
        split_positions=split_positions,
        has_invalid_node=is_invalid.any(),
        breakpoints=breakpoints,
    )


def _append_unused_slots(panels: _Panel, slot_count: int, dtype: np.dtype) -> _Panel:
    """Pads the stacked ``panels`` with ``slot_count`` panels that have no mass."""
    panel_count = len(panels.log_scale)

    def pad_field(field: Array) -> Array:
        return jnp.concatenate([field, jnp.zeros_like(field, shape=(slot_count, *field.shape[1:]))])

    panels = jax.tree.map(pad_field, panels)
    is_used = np.arange(panel_count + slot_count) < panel_count
    log_mask = jnp.where(is_used, 0, -np.inf).astype(dtype)
    return panels._replace(
        log_scale=panels.log_scale + log_mask, log_peak_bound=panels.log_peak_bound + log_mask
    )


def _normalize_estimates(panels: _Panel) -> _RelativeEstimates:
    """Expresses the estimates of the stacked ``panels`` relative to their totals."""
    max_log_scale = panels.log_scale.max()
    has_mass = panels.log_scale > -np.inf
    scales = jnp.where(has_mass, jnp.exp(panels.log_scale - max_log_scale), 0)[:, None]
    totals = (scales * panels.magnitude).sum(0)
    relative_scales = scales / jnp.where(totals > 0, totals, 1)[None]
    log_totals = max_log_scale + jnp.log(totals)
    return _RelativeEstimates(
        log_totals=log_totals,
        magnitude=relative_scales * panels.magnitude,
        error=relative_scales * panels.error,
        noise=relative_scales * panels.noise,
        has_unresolved_peak=panels.log_peak_bound > log_totals[0] - _NEGLIGIBLE_PEAK_NATS,
    )


def _select_top_k(values: Array, k: int) -> tuple[Array, Array]:
    """Returns the ``k`` largest ``values`` and their indices."""
    # The comparison is in float32, for which XLA has a fast kernel.
    indices = lax.top_k(values.astype(jnp.float32), k)[1]
    return values[indices], indices


def _prioritize_breakpoints(
    panels: _Panel, log_total: Array, tolerance: float, step_count: Array
) -> Array:
    """Returns the priority that each panel has because of breakpoints, or 0.

    An isolated breakpoint is located even where the nodes find no mass, because the density may be
    far larger on its other side. The panels next to a breakpoint hold the derivative in its
    position, so they are refined relative to their own mass, after all others.
    """
    assert panels.breakpoints is not None
    deficits = jnp.maximum(log_total - panels.log_scale, 0)
    is_pending = panels.breakpoints.has_isolated & (deficits < _MAX_JUMP_NATS)
    is_border = panels.breakpoints.is_end_breakpoint.any(1) & ~panels.breakpoints.has_repeating
    is_inaccurate = panels.error[:, 0] > tolerance * panels.magnitude[:, 0]
    is_inaccurate &= (deficits < _NEGLIGIBLE_DENSITY_NATS) & (step_count < _MAX_BORDER_STEPS)
    border_priority = jnp.where(is_border & is_inaccurate, 2 * tolerance / len(deficits), 0)
    return jnp.where(is_pending, 1 + 1 / jnp.log(np.e + deficits), border_priority)


def _compute_border_costs(panels: _Panel, negligible: float) -> Array:
    """Returns the minimum cost of overwriting each panel, which is positive next to a breakpoint.

    However narrow such a panel is, it is kept unless the density is negligible there too.
    """
    assert panels.breakpoints is not None
    log_densities = jnp.where(panels.log_scale > -np.inf, panels.log_density.max(1), -np.inf)
    relative_densities = jnp.exp(log_densities - log_densities[jnp.argmax(panels.log_scale)])
    is_border = panels.breakpoints.is_end_breakpoint.any(1) & (panels.log_scale > -np.inf)
    return jnp.where(is_border, jnp.clip(relative_densities, negligible / 2, 1), 0)


def _plan_splits(
    panels: _Panel, is_active: Array, tolerance: float, split_count: int, step_count: Array
) -> _SplitPlan:
    """Selects ``split_count`` panels to split, and for each three negligible ones to overwrite."""
    slot_count = len(panels.log_scale)
    negligible = tolerance / 1e3
    estimates = _normalize_estimates(panels)

    priority = jnp.where(estimates.has_unresolved_peak, _TOP_PRIORITY, estimates.error.max(1))
    is_protected = estimates.has_unresolved_peak | (estimates.error.max(1) > negligible)
    is_unresolved = estimates.has_unresolved_peak.any() | (estimates.error.sum(0) > tolerance).any()
    costs = estimates.magnitude.max(1)
    if panels.breakpoints is not None:
        log_total = estimates.log_totals[0]
        breakpoint_priority = _prioritize_breakpoints(panels, log_total, tolerance, step_count)
        priority = jnp.maximum(priority, breakpoint_priority)
        is_protected |= breakpoint_priority > 0
        costs = jnp.maximum(costs, _compute_border_costs(panels, negligible))
        is_unresolved |= breakpoint_priority.any()
    parent_priority, parent_indices = _select_top_k(priority, split_count)

    eviction_cost = jnp.where(is_protected, _TOP_PRIORITY, costs)
    eviction_cost = eviction_cost.at[parent_indices].set(_TOP_PRIORITY)
    negated_costs, evicted_indices = (
        x.reshape(split_count, 3) for x in _select_top_k(-eviction_cost, 3 * split_count)
    )
    should_split = (parent_priority > tolerance / slot_count) & (negated_costs > -negligible).all(1)

    is_active &= is_unresolved & should_split[0]
    child_slots = jnp.concatenate([parent_indices[:, None], evicted_indices], axis=1)
    child_slots = jnp.where((is_active & should_split)[:, None], child_slots, slot_count)
    return _SplitPlan(is_active, parent_indices, child_slots)


def _check_convergence(
    state: _RefinementState, initial: InitialPanels, integrand: Integrand, tolerance: float
) -> Array:
    """Returns whether the mass, and then the integral of each feature, meets ``tolerance``.

    The error includes the tails that the mesh omits and the panels that were overwritten.
    """
    estimates = _normalize_estimates(state.panels)
    log_totals = estimates.log_totals
    points, tail_lengths = initial.truncation_points, initial.tail_lengths

    log_density, _, _, features = _evaluate_integrand(integrand, points)
    log_tail_masses = log_density + jnp.log(_TAIL_FACTOR * tail_lengths)
    tails = jnp.exp(log_tail_masses[None] + jnp.log(jnp.abs(features)) - log_totals[:, None])
    has_tail = log_density > log_totals[0] - _NEGLIGIBLE_DENSITY_NATS
    tails = jnp.where(has_tail[None] & (features != 0), tails, 0)
    # Next to a finite, nonzero endpoint, the truncation point is as close as rounding allows, so
    # that tail counts as noise instead of as error.
    is_rounding_limited = tail_lengths < jnp.abs(points) * np.finfo(points.dtype).eps ** 0.5
    noise_mask = is_rounding_limited.astype(points.dtype)

    error = estimates.error.sum(0) + tails @ (1 - noise_mask)
    error += jnp.where(state.log_evicted > -np.inf, jnp.exp(state.log_evicted - log_totals), 0)
    noise = estimates.noise.sum(0) + tails @ noise_mask / 2
    is_accurate = (error <= 3 * tolerance) & (noise <= max(_MAX_RELATIVE_NOISE, tolerance))
    return is_accurate & ~estimates.has_unresolved_peak.any() & jnp.isfinite(log_totals[0])


def _is_density_valid(panels: _Panel, integrand: Integrand) -> Array:
    """Returns whether all invalid nodes lie in panels whose mass is negligible beside the rest."""
    is_significant = panels.log_scale > panels.log_scale.max() - _NEGLIGIBLE_NAN_NATS
    has_invalid_node = panels.has_invalid_node
    if panels.breakpoints is not None:
        # A panel beyond a breakpoint may be invalid throughout, and then has no mass of its own.
        points = panels.breakpoints.outside_points
        is_invalid = _evaluate_integrand(integrand, points.ravel())[1].reshape(points.shape)
        has_invalid_node |= (is_invalid & panels.breakpoints.is_end_breakpoint).any(1)
    has_invalid_mass = (has_invalid_node & is_significant).any()
    has_only_invalid_mass = panels.has_invalid_node.any() & (panels.log_scale.max() == -np.inf)
    return ~has_invalid_mass & ~has_only_invalid_mass


def find_adaptive_rule(
    mesh: Mesh,
    integrand: Integrand,
    tolerance: float,
    is_active: BoolLike = True,
    use_extra_panels: bool = False,
) -> QuadratureRule:
    """Refines ``mesh`` until its nodes integrate the density and its features to ``tolerance``.

    Args:
        mesh: The domain of integration.
        integrand: The log density, the magnitude of its terms and the features, at one point.
        tolerance: The error to reach in each integral, relative to that of its absolute value.
        is_active: If False, this batch element is not refined and adds no iterations.
        use_extra_panels: Whether the integrand has a user's own statistics, for which a mesh with
            a location hint needs more slots.

    Returns:
        The rule, whose arrays the caller must treat as constants under differentiation.
    """
    if use_extra_panels:
        capacity = _EXTRA_CAPACITY
    else:
        capacity = _HINTED_CAPACITY if mesh.has_location_hint else _DEFAULT_CAPACITY
    spare_slot_count, split_count = map(operator.add, capacity, mesh.get_extra_capacity())
    integrate_panels = jax.vmap(lambda bounds: _integrate_panel(mesh, integrand, bounds))

    def should_continue(state: _RefinementState) -> Array:
        is_any_active = reduce_any_across_vmap(state.plan.is_active)
        return is_any_active & (state.step_count < _MAX_REFINEMENT_STEPS)

    def split_panels(state: _RefinementState) -> _RefinementState:
        plan, panels = state.plan, state.panels
        parent_bounds, split_positions = jax.tree.map(
            lambda field: field[plan.parent_indices], (panels.bounds, panels.split_positions)
        )
        child_bounds = jax.vmap(mesh.split_panel)(parent_bounds, split_positions)
        child_bounds = jax.tree.map(jnp.ravel, child_bounds)

        evicted_indices = plan.child_slots[:, 1:].ravel()
        log_scales = panels.log_scale.at[evicted_indices].get(mode="fill", fill_value=-np.inf)
        magnitudes = panels.magnitude.at[evicted_indices].get(mode="clip")
        log_evicted = log_scales[:, None] + jnp.log(magnitudes)

        panels = jax.tree.map(
            lambda old, new: old.at[plan.child_slots.ravel()].set(new, mode="drop"),
            panels,
            integrate_panels(child_bounds),
        )
        return _RefinementState(
            step_count=state.step_count + 1,
            plan=_plan_splits(panels, plan.is_active, tolerance, split_count, state.step_count),
            panels=panels,
            log_evicted=jnp.maximum(state.log_evicted, log_evicted.max(0)),
        )

    initial = mesh.build_initial_panels()
    panels = _append_unused_slots(
        integrate_panels(initial.bounds), spare_slot_count, initial.truncation_points.dtype
    )
    initial_state = _RefinementState(
        step_count=jnp.int32(0),
        plan=_plan_splits(panels, jnp.asarray(is_active), tolerance, split_count, jnp.int32(0)),
        panels=panels,
        log_evicted=jnp.full_like(panels.magnitude[0], -np.inf),
    )
    state = lax.while_loop(should_continue, split_panels, initial_state)
    converged = _check_convergence(state, initial, integrand, tolerance)

    panels = state.panels
    nodes = jax.vmap(mesh.compute_nodes)(panels.bounds)
    has_weight = (panels.log_scale > -np.inf)[:, None] & (nodes.weights > 0)
    return QuadratureRule(
        points=nodes.points.ravel(),
        log_weights=jnp.where(has_weight, jnp.log(nodes.weights * nodes.jacobian), -np.inf).ravel(),
        log_density=panels.log_density.ravel(),
        is_valid=_is_density_valid(panels, integrand),
        converged=converged,
        panel_bounds=panels.bounds,
    )
