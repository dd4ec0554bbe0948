"""Meshes of panels that cover an interval or the nonnegative integers.

A panel has the 17 nodes of its quadrature rule, and a probe of weight 0 just inside each endpoint.
The probes give the slope of the integrand at the endpoints, and so reveal a peak that lies between
an endpoint and the next node.
"""

import dataclasses
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.types import ArrayFn, PRNGKey, PyTree
from infogeo_jax.numerics.quadrature.chebyshev import (
    build_coefficient_matrix,
    compute_chebyshev_nodes,
    compute_interpolatory_weights,
)
from infogeo_jax.numerics.quadrature.quantiles import compute_quantile
from infogeo_jax.numerics.random import sample_index, sample_uniform

# The degree of a panel's interpolant, which must equal that in `quantiles`.
_DEGREE = 16
# The magnitude of this many highest-order Chebyshev coefficients estimates a panel's error.
_ERROR_COEFFICIENT_COUNT = 3
# The distance of a probe from its endpoint, as a fraction of the panel.
_PROBE_OFFSET = 1e-6
# An infinite interval is truncated at this multiple of the distance from the pole to the center.
# A tail probability that decays as x^−0.25 is 1e-10 there.
_MAX_RELATIVE_DISTANCE = 1e40
# A panel of this many integers has a node for each, so it is summed exactly.
_EXACT_PANEL_WIDTH = 16
# Each level has integer panels four times as wide as the one before, so this many reach past 1e12.
_LEVEL_COUNT = 20


class PanelNodes(NamedTuple):
    """The quadrature rule of one panel: the integral of f is Σ weights · jacobian · f(points).

    Attributes:
        points: The nodes and the probes, shape ``(19,)``.
        jacobian: The derivative of a point in its position; for integers, the panel's width.
        weights: The weights for the positions, which sum to 1.
        error_matrix: Maps jacobian · f(points) to its highest-order Chebyshev coefficients.
        positions: The points in the panel's own coordinate, in [0, 1].
        position_error: The rounding error of each point, in that coordinate.
        is_divisible: Whether the panel is wide enough to be split.
    """

    points: Array
    jacobian: Array
    weights: Array
    error_matrix: Array
    positions: Array
    position_error: Array
    is_divisible: Array


class InitialPanels(NamedTuple):
    """The panels of a mesh before refinement, and the points at which they truncate its domain.

    Attributes:
        bounds: The bounds of the panels, stacked along a leading axis.
        truncation_points: The outermost points that the panels cover, one for each tail.
        tail_lengths: The length scales of the omitted tails beyond those points.
    """

    bounds: PyTree
    truncation_points: Array
    tail_lengths: Array


class PanelBreakpoints(NamedTuple):
    """Where a piecewise smooth integrand has breakpoints, relative to one panel.

    Attributes:
        has_isolated: Whether the panel contains one of the few that must all be located.
        has_repeating: Whether it contains one of an unbounded sequence.
        may_hide_mass: Whether it may have mass even if the density is 0 at every node.
        is_end_breakpoint: Whether each of its ends is one.
        outside_points: A point just beyond each of its ends.
    """

    has_isolated: Array
    has_repeating: Array
    may_hide_mass: Array
    is_end_breakpoint: Array
    outside_points: Array


class ExtraCapacity(NamedTuple):
    """The additional slots, and splits in each step, that an integrand's breakpoints need."""

    slot_count: int = 0
    split_count: int = 0


class Mesh(Protocol):
    """A domain that adaptive quadrature can cover with panels and refine.

    Each mesh describes a panel by its own pytree of scalars, the ``bounds``. The refinement loop
    only stacks and indexes them, and passes them back.
    """

    @property
    def has_location_hint(self) -> bool:
        """Whether the location of the mass is roughly known, so that few panels are needed."""

    def build_initial_panels(self) -> InitialPanels:
        """Returns the panels from which the refinement starts."""

    def compute_nodes(self, bounds: PyTree) -> PanelNodes:
        """Returns the quadrature rule of one panel."""

    def get_extra_capacity(self) -> ExtraCapacity:
        """Returns what the refinement needs beyond its capacity for a smooth integrand."""

    def find_breakpoints(self, bounds: PyTree, nodes: PanelNodes) -> PanelBreakpoints | None:
        """Returns the breakpoints of one panel, or None if the integrand is smooth."""

    def split_panel(self, bounds: PyTree, split_positions: Array) -> PyTree:
        """Returns the stacked bounds of a panel's four children.

        Args:
            bounds: The bounds of the panel.
            split_positions: Three increasing positions in (0, 1), which a mesh may ignore.
        """


class _SmoothMesh:
    """The methods of a ``Mesh`` for an integrand without breakpoints."""

    def get_extra_capacity(self) -> ExtraCapacity:
        return ExtraCapacity()

    def find_breakpoints(self, bounds: PyTree, nodes: PanelNodes) -> PanelBreakpoints | None:
        return None


class _ReferenceRule(NamedTuple):
    """The constant fields of ``PanelNodes``. For integer panels the positions are offsets."""

    positions: np.ndarray
    weights: np.ndarray
    error_matrix: np.ndarray


def _insert_probes(values: np.ndarray, first: float = 0, last: float = 0) -> np.ndarray:
    """Inserts the entries ``first`` and ``last`` for the two probes among those of the nodes."""
    return np.insert(values, [1, _DEGREE], [first, last], axis=-1)


def _build_reference_rule(
    nodes: np.ndarray, point_count: float, probe_offset: float
) -> _ReferenceRule:
    """Builds the rule for the mean over ``point_count`` equally spaced points of [0, 1]."""
    error_matrix = build_coefficient_matrix(nodes)[-_ERROR_COEFFICIENT_COUNT:]
    return _ReferenceRule(
        positions=_insert_probes(nodes, probe_offset, 1 - probe_offset),
        weights=_insert_probes(compute_interpolatory_weights(nodes, point_count)),
        error_matrix=np.insert(error_matrix, [1, _DEGREE], 0, axis=1),
    )


_INTERVAL_RULE = _build_reference_rule(compute_chebyshev_nodes(_DEGREE), np.inf, _PROBE_OFFSET)

# Breakpoints from the center outward, in units of `scale` while they are close to the center.
# Without a location hint, many panels are needed to find the mass.
_HINTED_BREAKPOINTS = np.array([0, 1.2, 2.4, 3.6, 5, 7, 12, 40, np.inf])
_DEFAULT_BREAKPOINTS = np.concatenate(
    [np.linspace(0, 14, 208, endpoint=False), np.geomspace(14, 700, 49)]
)
# Toward an infinite endpoint, the spacing turns from linear to geometric at about this distance
# from the center, in units of `scale`.
_HINTED_POLE_OFFSET = 8.0
_DEFAULT_POLE_OFFSET = 1.0


class IntervalBounds(NamedTuple):
    """A panel from ``near`` to ``far``, spaced geometrically in the distance from ``pole``."""

    pole: Array
    near: Array
    far: Array

    @property
    def log_ratio(self) -> Array:
        """log((far − pole) / (near − pole)), without cancellation for a narrow panel."""
        return jnp.log1p((self.far - self.near) / (self.near - self.pole))

    def compute_points(self, positions: Array) -> Array:
        """Maps ``positions`` in [0, 1] to points of the panel, exactly at both endpoints."""
        points = self.near + (self.near - self.pole) * jnp.expm1(positions * self.log_ratio)
        return jnp.where(positions == 1, self.far, points)


@dataclasses.dataclass(frozen=True)
class IntervalMesh(_SmoothMesh):
    """A ``Mesh`` on an interval.

    Attributes:
        lower: The lower endpoint, which may be −inf.
        upper: The upper endpoint, which may be inf.
        center: The interior point from which the panels extend toward both endpoints.
        scale: The length scale of the panels next to ``center``.
        has_location_hint: Whether the mass is expected within a few ``scale`` of ``center``.
    """

    lower: Array
    upper: Array
    center: Array
    scale: Array
    has_location_hint: bool

    def build_initial_panels(self) -> InitialPanels:
        """Returns panels that shrink toward a finite endpoint and grow toward an infinite one."""
        offsets = _HINTED_BREAKPOINTS if self.has_location_hint else _DEFAULT_BREAKPOINTS
        pole_offset = _HINTED_POLE_OFFSET if self.has_location_hint else _DEFAULT_POLE_OFFSET
        finfo = np.finfo(self.center.dtype)
        fractions = np.linspace(0, 1, offsets.size, dtype=finfo.dtype)
        # The exponent keeps the square of a point from overflowing.
        max_relative_distance = min(_MAX_RELATIVE_DISTANCE, float(finfo.max) ** 0.4)
        side_bounds = []
        side_truncations = []
        for endpoint, sign in ((self.lower, -1), (self.upper, 1)):
            is_finite = jnp.isfinite(endpoint)
            pole = jnp.where(is_finite, endpoint, self.center - sign * pole_offset * self.scale)
            distance = jnp.abs(self.center - pole)
            # Any closer to a finite endpoint, a point would round to it or its distance underflow.
            min_distance = jnp.maximum(
                finfo.eps * jnp.abs(pole), finfo.tiny**0.95 * jnp.maximum(distance, 1)
            )
            log_range = jnp.where(
                is_finite, jnp.log(distance / min_distance), np.log(max_relative_distance).item()
            )
            log_offsets = jnp.minimum(self.scale / distance, 1) * offsets.astype(finfo.dtype)
            log_offsets = jnp.where(
                fractions == 1, log_range, jnp.minimum(log_offsets, log_range * fractions)
            )
            log_ratios = jnp.where(is_finite, -log_offsets, log_offsets)
            breakpoints = pole + (self.center - pole) * jnp.exp(log_ratios)
            breakpoints = breakpoints.at[0].set(self.center)
            inner, outer = breakpoints[:-1], breakpoints[1:]
            near = jnp.where(is_finite, outer, inner)
            far = jnp.where(is_finite, inner, outer)
            side_bounds.append(jnp.stack([jnp.full_like(near, pole), near, far]))
            side_truncations.append(jnp.stack([breakpoints[-1], jnp.abs(breakpoints[-1] - pole)]))
        truncation_points, tail_lengths = jnp.stack(side_truncations, axis=1)
        bounds = IntervalBounds(*jnp.concatenate(side_bounds, axis=1))
        return InitialPanels(bounds, truncation_points, tail_lengths)

    def compute_nodes(self, bounds: IntervalBounds) -> PanelNodes:
        """Returns the quadrature rule of one panel."""
        dtype = bounds.near.dtype
        positions, weights, error_matrix = (jnp.asarray(table, dtype) for table in _INTERVAL_RULE)
        points = bounds.compute_points(positions)
        jacobian = jnp.abs(points - bounds.pole) * bounds.log_ratio
        eps = np.finfo(points.dtype).eps
        return PanelNodes(
            points=points,
            jacobian=jacobian,
            weights=weights,
            error_matrix=error_matrix,
            positions=positions,
            position_error=jnp.where(jacobian > 0, eps * jnp.abs(points) / jacobian, 0),
            is_divisible=jnp.abs(bounds.far - bounds.near) > 8 * eps * jnp.abs(bounds.near),
        )

    def split_panel(self, bounds: IntervalBounds, split_positions: Array) -> IntervalBounds:
        """Splits a panel into four at the three ``split_positions``."""
        dtype = split_positions.dtype
        positions = jnp.concatenate([jnp.zeros(1, dtype), split_positions, jnp.ones(1, dtype)])
        breakpoints = bounds.compute_points(positions)
        return IntervalBounds(jnp.full(4, bounds.pole), breakpoints[:-1], breakpoints[1:])

    @staticmethod
    def sample_point(
        key: PRNGKey, bounds: IntervalBounds, probabilities: Array
    ) -> tuple[Array, IntervalBounds]:
        """Samples one point by inversion, differentiably in ``probabilities``, with its panel.

        Args:
            key: The PRNG key.
            bounds: The stacked bounds of all panels.
            probabilities: The normalized weights of their nodes, shape ``(panel_count * 19,)``.
        """
        weights = _INTERVAL_RULE.weights
        node_indices = np.flatnonzero(weights)  # All but the probes.
        densities = probabilities.reshape(len(bounds.near), -1)[:, node_indices]
        densities /= weights[None, node_indices].astype(probabilities.dtype)
        # The derivative is correct only if the sample increases with the uniform variate, so the
        # panels and their nodes are sorted.
        is_descending = bounds.far < bounds.near
        order = jnp.argsort(bounds.near / 2 + bounds.far / 2)
        densities = jnp.where(is_descending[:, None], densities[:, ::-1], densities)[order]
        u = sample_uniform(key, probabilities.dtype)
        sorted_index, position = compute_quantile(u, densities)
        panel, is_descending = jax.tree.map(
            lambda x: x[order[sorted_index]], (bounds, is_descending)
        )
        return panel.compute_points(jnp.where(is_descending, 1 - position, position)), panel


class CountBounds(NamedTuple):
    """A panel of 16 · 4^level equally spaced integers, from ``start`` on."""

    start: Array
    level: Array


@functools.cache
def _build_count_rules() -> _ReferenceRule:
    """Builds the rules for integer panels, stacked along a leading axis that ``level`` indexes."""
    # Level 0 has one node more than it has integers, so the last is repeated with weight 0.
    offsets = np.arange(_DEGREE + 1.0).clip(max=_EXACT_PANEL_WIDTH - 1)
    weights = np.r_[np.ones(_EXACT_PANEL_WIDTH), 0] / _EXACT_PANEL_WIDTH
    exact_rule = _ReferenceRule(
        positions=_insert_probes(offsets, 0, _EXACT_PANEL_WIDTH - 1),
        weights=_insert_probes(weights),
        error_matrix=0 * _INTERVAL_RULE.error_matrix,
    )
    rules = [exact_rule]
    for level in range(1, _LEVEL_COUNT):
        max_offset = _EXACT_PANEL_WIDTH * 4.0**level - 1
        # The summand is defined only at integers, so the nodes and the probes are rounded.
        nodes = np.round(compute_chebyshev_nodes(_DEGREE) * max_offset) / max_offset
        probe_offset = np.ceil(_PROBE_OFFSET * max_offset) / max_offset
        rule = _build_reference_rule(nodes, max_offset + 1, probe_offset)
        rules.append(rule._replace(positions=np.round(rule.positions * max_offset)))
    return _ReferenceRule(*(np.stack(tables) for tables in zip(*rules, strict=True)))


@dataclasses.dataclass(frozen=True)
class CountMesh(_SmoothMesh):
    """A ``Mesh`` on the integers 0, 1, 2, ….

    Attributes:
        dtype: The floating-point dtype of the nodes.
        has_location_hint: Whether a coarse initial mesh is enough. If True, it evaluates each of
            the first 64 integers, and otherwise each of the first 1,024.
    """

    dtype: DTypeLike
    has_location_hint: bool

    @property
    def stride(self) -> int:
        """The difference between consecutive integers of one panel."""
        return 1

    def build_initial_panels(self) -> InitialPanels:
        """Returns panels whose width grows in proportion to their distance from 0."""
        # The largest integer must be exactly representable in `dtype`.
        bit_count = np.finfo(self.dtype).nmant - (self.stride - 1).bit_length()
        level_count = min(_LEVEL_COUNT, bit_count // 2 - 2)
        is_coarse = self.has_location_hint or self.stride > 1
        panels_per_level = 4 if is_coarse else 64
        if not is_coarse:
            level_count -= 3
        # Above level 0, the finer levels already cover the first quarter of a level's panels.
        panels = np.array(
            [
                (index * _EXACT_PANEL_WIDTH * 4.0**level * self.stride + residue, level)
                for level in range(level_count - 1)
                for index in range(panels_per_level // 4 if level else 0, panels_per_level)
                for residue in range(self.stride)
            ]
        )
        starts, levels = panels.T
        last_starts = jnp.asarray(starts[-self.stride :], self.dtype)
        bounds = CountBounds(jnp.asarray(starts, self.dtype), jnp.asarray(levels, np.int32))
        return InitialPanels(bounds, truncation_points=last_starts, tail_lengths=last_starts)

    def _get_width(self, level: Array) -> Array:
        """Returns the number of integers in a panel of this ``level``."""
        return jnp.asarray(_EXACT_PANEL_WIDTH * 4.0 ** np.arange(_LEVEL_COUNT), self.dtype)[level]

    def compute_nodes(self, bounds: CountBounds) -> PanelNodes:
        """Returns the summation rule of one panel."""
        offsets, weights, error_matrix = (
            jnp.asarray(table, self.dtype)[bounds.level] for table in _build_count_rules()
        )
        width = self._get_width(bounds.level)
        zeros = jnp.zeros_like(offsets)
        return PanelNodes(
            points=bounds.start + self.stride * offsets,
            jacobian=zeros + width,
            weights=weights,
            error_matrix=error_matrix,
            positions=offsets / (width - 1),
            position_error=zeros,
            is_divisible=bounds.level > 0,
        )

    def split_panel(self, bounds: CountBounds, split_positions: Array | None) -> CountBounds:
        """Splits a panel into four of equal width, ignoring ``split_positions``."""
        level = jnp.maximum(bounds.level - 1, 0)
        starts = bounds.start + self.stride * self._get_width(level) * jnp.arange(4)
        return CountBounds(starts, jnp.full(4, level))

    def sample_point(
        self, key: PRNGKey, bounds: CountBounds, probabilities: Array, log_density: ArrayFn
    ) -> Array:
        """Samples one integer: first a panel, then one of its children, and so on to level 0.

        Args:
            key: The PRNG key.
            bounds: The stacked bounds of all panels.
            probabilities: The normalized weights of their nodes, shape ``(panel_count * 19,)``.
            log_density: The unnormalized log probability of one integer.
        """
        keys = jax.random.split(key, 3)

        def sample_panel(key: PRNGKey, panels: CountBounds, masses: Array) -> CountBounds:
            index = sample_index(sample_uniform(key, self.dtype), masses.sum(1))
            return jax.tree.map(lambda x: x[index], panels)

        def compute_points_and_masses(panels: CountBounds) -> tuple[Array, Array]:
            nodes = jax.vmap(self.compute_nodes)(panels)
            log_values = jax.vmap(jax.vmap(log_density))(nodes.points)
            return nodes.points, nodes.weights * jnp.exp(log_values - log_values.max())

        def sample_child(panel: CountBounds) -> CountBounds:
            children = self.split_panel(panel, split_positions=None)
            level_key = jax.random.fold_in(keys[1], panel.level)
            _, masses = compute_points_and_masses(children)
            return sample_panel(level_key, children, masses)

        panel = sample_panel(keys[0], bounds, probabilities.reshape(len(bounds.level), -1))
        panel = lax.while_loop(lambda panel: panel.level > 0, sample_child, panel)
        points, masses = compute_points_and_masses(jax.tree.map(lambda x: x[None], panel))
        return points[0, sample_index(sample_uniform(keys[2], self.dtype), masses[0])]
