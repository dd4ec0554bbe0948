"""Supports that know where an integrand jumps, has a kink or has a narrow peak."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayFn, PRNGKey, PyTree
from infogeo_jax.compiler.stable_rewrites import call_without_rewrites
from infogeo_jax.compiler.switches.extraction import extract_switches
from infogeo_jax.core.supports import Counts, Interval, Support
from infogeo_jax.numerics.quadrature.adaptive import QuadratureRule
from infogeo_jax.numerics.quadrature.meshes import CountMesh, IntervalBounds, IntervalMesh
from infogeo_jax.numerics.quadrature.piecewise import (
    PiecewiseCountMesh,
    PiecewiseIntervalMesh,
    displace_points,
)
from infogeo_jax.numerics.quadrature.switches import Switches


class _PiecewiseCounts(Counts):
    """``Counts`` for an integrand that has ``switches``."""

    switches: Switches

    def build_mesh(self, dtype: DTypeLike, has_location_hint: bool) -> CountMesh:
        return PiecewiseCountMesh(dtype, has_location_hint, lax.stop_gradient(self.switches))


class _PiecewiseInterval(Interval):
    """An ``Interval`` whose panels end at the breakpoints of ``switches``, and move with them."""

    switches: Switches | None = None  # A field after those with defaults needs one too.

    def build_mesh(
        self, lower: Array, upper: Array, center: Array, scale: Array, has_location_hint: bool
    ) -> IntervalMesh:
        assert self.switches is not None
        switches = lax.stop_gradient(self.switches)
        return PiecewiseIntervalMesh(lower, upper, center, scale, has_location_hint, switches)

    def _move_panel_points(self, bounds: IntervalBounds, points: Array) -> tuple[Array, Array]:
        """Returns ``points`` of one panel and a log weight of 0, with their derivatives."""
        assert self.switches is not None
        limits = lax.stop_gradient((self.lower, self.upper))
        moved_ends, _ = self.move_with_endpoints(jnp.stack([bounds.near, bounds.far]))
        shifts, log_stretch = displace_points(self.switches, bounds, moved_ends, limits, points)
        moved_points, log_weight = self.move_with_endpoints(points)
        log_weight = replace_value(log_weight + log_stretch, jnp.zeros_like(log_weight))
        return replace_value(moved_points + shifts, points), log_weight

    def attach_node_derivatives(self, rule: QuadratureRule) -> tuple[Array, Array]:
        # As one equation, this adds little to the traces of the derivatives in θ.
        return call_without_rewrites(_PiecewiseInterval._move_nodes, self, rule)

    def _move_nodes(self, rule: QuadratureRule) -> tuple[Array, Array]:
        panel_count = len(rule.panel_bounds.near)
        log_weights = rule.log_weights.reshape(panel_count, -1)
        points = rule.points.reshape(panel_count, -1)
        # A panel without mass is replaced, because its derivatives may be NaN.
        log_masses = log_weights + rule.log_density.reshape(panel_count, -1)
        log_masses = jnp.where(log_masses < np.inf, log_masses, -np.inf).max(1)
        is_active = log_masses > log_masses.max() + np.log(np.finfo(points.dtype).tiny).item()
        indices = jnp.where(is_active, np.arange(panel_count), jnp.argmax(log_masses))
        panels = jax.tree.map(lambda x: x[indices], (rule.panel_bounds, points))
        moved_points, log_stretches = jax.vmap(self._move_panel_points)(*panels)
        points = replace_value(moved_points, points)
        return points.ravel(), (log_weights + log_stretches[:, None]).ravel()

    def sample_point(
        self, key: PRNGKey, rule: QuadratureRule, probabilities: Array, log_density: ArrayFn
    ) -> Array:
        x, bounds = IntervalMesh.sample_point(key, rule.panel_bounds, probabilities)
        return self._move_panel_points(bounds, x)[0]


def attach_breakpoints(
    support: Support, function: Callable[[Array], PyTree], dtype: DTypeLike
) -> Support:
    """Returns ``support``, adapted to integrands that are smooth wherever ``function`` is.

    Args:
        support: The domain of integration. It is returned unchanged if its nodes are fixed, or if
            the program of ``function`` has no switches.
        function: Maps one observation to a pytree of all that the integrand is computed from.
        dtype: The dtype of the nodes.
    """
    if not isinstance(support, Interval | Counts):
        return support
    is_integer = isinstance(support, Counts)
    switches = extract_switches(function, jnp.zeros((), dtype), is_integer)
    if switches is None:
        return support
    if isinstance(support, Counts):
        return _PiecewiseCounts(switches)
    return _PiecewiseInterval(support.lower, support.upper, support.tolerance, switches)
