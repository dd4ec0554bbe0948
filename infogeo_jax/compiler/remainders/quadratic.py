"""The remainder kernels of functions that are homogeneous of degree 1.

They have no curvature along the ray through a point, so a composition of other rules would cancel.
"""

import jax.numpy as jnp
from jax import Array

from infogeo_jax.compiler.remainders.arithmetic import subtract_ratios
from infogeo_jax.compiler.remainders.composition import RemainderRule
from infogeo_jax.compiler.remainders.elementary import subtract_roots
from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.numerics.special.quadratic import norm


def _compute_square_over_remainder(x: Pair, y: Pair) -> tuple[Array, Array]:
    ratio_difference = subtract_ratios(x, y)
    remainder = ratio_difference * y.end * ratio_difference
    return remainder, jnp.abs(remainder)


def _subtract_square_over_gradients(x: Pair, y: Pair) -> list[Array]:
    ratio_difference = subtract_ratios(x, y)
    return [
        2 * ratio_difference,
        -ratio_difference * (2 * x.start * (1 / y.start) + ratio_difference),
    ]


SQUARE_OVER_RULE = RemainderRule(_compute_square_over_remainder, _subtract_square_over_gradients)


def _compute_root_ratio(a: Pair, b: Pair) -> Pair:
    """Returns the pair of √(b / a), which is twice the partial derivative of √(a b) in a."""
    return subtract_roots(Pair(b.start / a.start, b.end / a.end, subtract_ratios(b, a)))


def _compute_geometric_mean_remainder(a: Pair, b: Pair) -> tuple[Array, Array]:
    root = _compute_root_ratio(a, b)
    gap = a.end * root.difference * (root.difference / root.start) / 2
    return -gap, gap


def _subtract_geometric_mean_gradients(a: Pair, b: Pair) -> list[Array]:
    root = _compute_root_ratio(a, b)
    return [root.difference / 2, -(root.difference / root.start) / (2 * root.end)]


GEOMETRIC_MEAN_RULE = RemainderRule(
    _compute_geometric_mean_remainder, _subtract_geometric_mean_gradients
)


def _subtract_directions(x: Pair) -> Array:
    """Computes the difference of the unit vector along ``x``."""
    start, end = norm(x.start), norm(x.end)
    return subtract_ratios(x, Pair(start, end, dot(x.difference, x.start + x.end) / (start + end)))


def _compute_norm_remainder(x: Pair) -> tuple[Array, Array]:
    direction_difference = _subtract_directions(x)
    return (norm(x.end) * dot(direction_difference, direction_difference) / 2,) * 2


NORM_RULE = RemainderRule(_compute_norm_remainder, lambda x: [_subtract_directions(x)])
