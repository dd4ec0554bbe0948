"""The graded mesh of times at which a discrete path has its nodes.

A geodesic that ends near the boundary, such as at a class of low probability, behaves like
log(t + ε) there. The nodes are therefore uniform in a stretched variable, which is linear in t in
the interior and logarithmic in the boundary layer at each endpoint.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from infogeo_jax.numerics.special.logits import log1mexp


class MeshGrading(NamedTuple):
    """The parameters of the stretched variable.

    Attributes:
        start_layer_width: The width ε of the boundary layer at t = 0.
        end_layer_width: The width ε of the boundary layer at t = 1.
        interior_length: The length of the linear part in the stretched variable, where a boundary
            layer has length 1 for each factor of e in t + ε.
    """

    start_layer_width: Array
    end_layer_width: Array
    interior_length: Array

    @classmethod
    def build_uniform(cls, dtype: DTypeLike) -> "MeshGrading":
        """Builds a nearly uniform mesh, from layers that are much wider than the unit interval."""
        return cls(*jnp.array([100, 100, 1], dtype))

    def _stretch_time(self, t: Array) -> Array:
        """Computes the stretched variable at time ``t``."""
        rate = self.interior_length / (1 + self.start_layer_width + self.end_layer_width)
        elapsed = rate * (t + self.start_layer_width)
        remaining = rate * (1 - t + self.end_layer_width)
        return elapsed + log1mexp(-elapsed) - log1mexp(-remaining)

    def _compute_stretched_range(self) -> tuple[Array, Array]:
        """Computes the stretched variable at t = 0 and at t = 1."""
        zero = jnp.zeros_like(self.interior_length)
        return self._stretch_time(zero), self._stretch_time(zero + 1)

    def compute_node_fraction(self, t: Array) -> Array:
        """Computes the fraction of the nodes that lie before time ``t``."""
        start, end = self._compute_stretched_range()
        return (self._stretch_time(t) - start) / (end - start)

    def build_time_step_fn(self, segment_count: Array) -> Partial:
        """Builds the function from an index i to the time between nodes i and i + 1."""
        start, end = self._compute_stretched_range()
        spacing = (end - start) / segment_count
        time_scale = (1 + self.start_layer_width + self.end_layer_width) / self.interior_length
        growth = jnp.expm1(spacing)
        return Partial(_compute_time_step, start, spacing, self.interior_length, growth, time_scale)


def _compute_time_step(
    start: Array, spacing: Array, interior_length: Array, growth: Array, time_scale: Array, i: Array
) -> Array:
    """Computes the time between nodes i and i + 1 without subtracting their times, which cancel.

    Args:
        start: The stretched variable at node 0.
        spacing: The distance between nodes in the stretched variable.
        interior_length: The field of ``MeshGrading``.
        growth: ``expm1(spacing)``.
        time_scale: The time for each unit of the stretched variable in the interior.
        i: The index of the segment.
    """
    x = start + i * spacing
    slope = -jnp.expm1(-interior_length) * jax.nn.sigmoid(x) * jax.nn.sigmoid(interior_length - x)
    denominator = 1 + growth * jax.nn.sigmoid(x - interior_length)
    return time_scale * jnp.log1p(growth * slope / denominator)
