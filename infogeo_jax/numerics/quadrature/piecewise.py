"""Meshes whose panels end at the breakpoints of a piecewise smooth integrand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.numerics.quadrature.meshes import (
    CountBounds,
    CountMesh,
    ExtraCapacity,
    IntervalBounds,
    IntervalMesh,
    PanelBreakpoints,
    PanelNodes,
)
from infogeo_jax.numerics.quadrature.switches import Recurrence, Switches, SwitchKind

# Nodes stay this many roundings away from a breakpoint, because XLA may round a comparison
# differently each time that it is compiled.
_MARGIN_IN_EPS = 16
# A comparison such as |x − c| < w has two breakpoints, and a narrow peak needs several panels.
_INTERVAL_SLOTS_PER_SWITCH = 2
_INTERVAL_SLOTS_PER_PEAK = 8
_INTERVAL_REPEATING_SLOTS = 1024
# Isolating one integer leaves three siblings at each level, of which there are 8 below a million.
_COUNT_SLOTS_PER_SWITCH = 24
# Enough to sum 40,000 integers term by term, or a geometric series with a ratio of 0.999.
_MAX_COUNT_SLOTS = 2560
# The splits of one step can fill this fraction of the slots, so the number of steps is bounded.
_SLOTS_PER_SPLIT = 64


def _summarize_changes(switches: Switches, points: Array) -> tuple[Array, Array]:
    """Returns whether an isolated switch changes among ``points``, and whether a repeating does."""
    has_changed = switches.detect_changes(points).any(0)
    is_isolated = switches.select_recurrence(Recurrence.ISOLATED)
    return (has_changed & is_isolated).any(), (has_changed & ~is_isolated).any()


def _compute_margin(x: Array) -> Array:
    """Returns the distance from a breakpoint at ``x`` beyond which comparisons are reliable."""
    finfo = np.finfo(x.dtype)
    return _MARGIN_IN_EPS * finfo.eps * jnp.abs(x) + finfo.tiny**0.5


def find_endpoint_neighbors(
    bounds: IntervalBounds, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Returns points just inside and just outside the two ends of a panel, each of shape ``(2,)``.

    The two are equal next to ``lower`` and ``upper``, where the integrand has only one side.
    """
    ends = jnp.stack([bounds.near, bounds.far])
    offsets = jnp.sign(ends[::-1] - ends) * _compute_margin(ends)
    is_interior = (lower < ends - jnp.abs(offsets)) & (ends + jnp.abs(offsets) < upper)
    offsets = jnp.where(is_interior, offsets, 0)
    return ends + offsets, ends - offsets


@dataclasses.dataclass(frozen=True)
class PiecewiseIntervalMesh(IntervalMesh):
    """An ``IntervalMesh`` that splits a panel exactly where one of ``switches`` changes."""

    switches: Switches

    def get_extra_capacity(self) -> ExtraCapacity:
        layout = self.switches.layout
        slot_count = _INTERVAL_SLOTS_PER_SWITCH * layout.isolated_count
        slot_count += _INTERVAL_SLOTS_PER_PEAK * layout.kinds.count(SwitchKind.STEEP)
        if Recurrence.REPEATING in layout.recurrences:
            slot_count += _INTERVAL_REPEATING_SLOTS
        return ExtraCapacity(slot_count, split_count=slot_count // _SLOTS_PER_SPLIT)

    def _find_breakpoint_ends(self, bounds: IntervalBounds) -> tuple[Array, Array, Array]:
        """Returns whether each end of the panel is a breakpoint, and its two neighbors."""
        inside, outside = find_endpoint_neighbors(bounds, self.lower, self.upper)
        compute_signatures = jax.vmap(self.switches.compute_signature)
        has_changed = compute_signatures(inside).compare_with(compute_signatures(outside))
        return has_changed.any(1), inside, outside

    def compute_nodes(self, bounds: IntervalBounds) -> PanelNodes:
        """Returns the rule of one panel, with every node on the panel's side of a breakpoint."""
        nodes = super().compute_nodes(bounds)
        is_breakpoint, inside, _ = self._find_breakpoint_ends(bounds)
        ends = jnp.stack([bounds.near, bounds.far])
        limits = jnp.where(is_breakpoint, inside, ends)
        has_interior = jnp.sign(limits[1] - limits[0]) == jnp.sign(ends[1] - ends[0])
        limits = jnp.where(has_interior, limits, ends.mean())
        return nodes._replace(points=jnp.clip(nodes.points, limits.min(), limits.max()))

    def find_breakpoints(self, bounds: IntervalBounds, nodes: PanelNodes) -> PanelBreakpoints:
        is_breakpoint, _, outside = self._find_breakpoint_ends(bounds)
        has_isolated, has_repeating = _summarize_changes(self.switches, nodes.points)
        return PanelBreakpoints(
            has_isolated=has_isolated & nodes.is_divisible,
            has_repeating=has_repeating & nodes.is_divisible,
            may_hide_mass=has_repeating & self.switches.layout.has_repeating_mask,
            is_end_breakpoint=is_breakpoint,
            outside_points=outside,
        )

    def split_panel(self, bounds: IntervalBounds, split_positions: Array) -> IntervalBounds:
        """Splits at the first, a middle and the last breakpoint, or else at ``split_positions``."""
        points = self.compute_nodes(bounds).points
        changes = self.switches.detect_changes(points)
        ranks = jnp.cumsum(changes.any(1))
        target_ranks = jnp.stack([jnp.minimum(ranks[-1], 1), (ranks[-1] + 1) // 2, ranks[-1]])
        gaps = jnp.argmax(ranks[None] == target_ranks[:, None], axis=1)
        is_backward = np.array([0, 0, 1])
        breakpoints = jax.vmap(self.switches.locate_breakpoint)(
            points[gaps + is_backward], points[gaps + 1 - is_backward], changes[gaps]
        )
        # The search from both sides finds a single breakpoint twice. A child of width 0 is unused.
        is_repeated = jnp.abs(breakpoints[2] - breakpoints[1]) <= _compute_margin(breakpoints[1])
        breakpoints = breakpoints.at[2].set(jnp.where(is_repeated, breakpoints[1], breakpoints[2]))

        children = super().split_panel(bounds, split_positions)
        breakpoints = jnp.where(ranks[-1] > 0, breakpoints, children.near[1:])
        return children._replace(
            near=children.near.at[1:].set(breakpoints), far=children.far.at[:-1].set(breakpoints)
        )


def displace_points(
    switches: Switches,
    bounds: IntervalBounds,
    moved_ends: Array,
    limits: tuple[Array, Array],
    points: Array,
) -> tuple[Array, Array]:
    """Stretches one panel so that an end at a breakpoint follows it under differentiation.

    Args:
        switches: The integrand's switches, with their derivatives.
        bounds: The bounds of the panel, as constants.
        moved_ends: Its ``near`` and ``far``, with the derivatives that they have if they are not
            breakpoints, shape ``(2,)``.
        limits: The endpoints of the whole interval, as constants.
        points: Constant points of the panel.

    Returns:
        The displacement of each point, and the log of the factor by which the panel's width
        changes. Their values are 0.
    """
    inside, outside = find_endpoint_neighbors(bounds, *limits)
    causes = jax.vmap(lax.stop_gradient(switches).find_cause)(inside, outside)
    # A switch may have no derivative at an end that is not its breakpoint.
    anchors = jnp.where(causes < 0, bounds.near / 2 + bounds.far / 2, inside)
    anchors += moved_ends - lax.stop_gradient(moved_ends)
    near_shift, far_shift = jax.vmap(switches.compute_displacement)(anchors, causes)
    fractions = (points - bounds.near) / (bounds.far - bounds.near)
    stretch = (far_shift - near_shift) / (moved_ends[1] - moved_ends[0])
    return near_shift + fractions * (far_shift - near_shift), jnp.log1p(stretch)


@dataclasses.dataclass(frozen=True)
class PiecewiseCountMesh(CountMesh):
    """A ``CountMesh`` that sums term by term where one of ``switches`` changes.

    If the switches are periodic, each panel holds one residue class, on which they are constant.
    """

    switches: Switches

    @property
    def stride(self) -> int:
        return max(self.switches.layout.period, 1)

    def get_extra_capacity(self) -> ExtraCapacity:
        layout = self.switches.layout
        slot_count = _COUNT_SLOTS_PER_SWITCH * layout.isolated_count * self.stride
        if Recurrence.REPEATING in layout.recurrences and not layout.period:
            slot_count = _MAX_COUNT_SLOTS
        slot_count = min(slot_count, _MAX_COUNT_SLOTS)
        return ExtraCapacity(slot_count, split_count=slot_count // _SLOTS_PER_SPLIT + self.stride)

    def find_breakpoints(self, bounds: CountBounds, nodes: PanelNodes) -> PanelBreakpoints:
        has_isolated, has_repeating = _summarize_changes(self.switches, nodes.points)
        has_repeating &= nodes.is_divisible
        return PanelBreakpoints(
            has_isolated=has_isolated & nodes.is_divisible,
            has_repeating=has_repeating,
            may_hide_mass=has_repeating & self.switches.layout.has_repeating_mask,
            is_end_breakpoint=jnp.zeros(0, bool),
            outside_points=nodes.points[:0],
        )
