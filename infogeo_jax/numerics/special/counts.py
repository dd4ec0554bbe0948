"""The log normalizer of the Conway–Maxwell–Poisson distribution, at a fixed cost.

A smooth window function splits the series into its first terms and a remainder that is replaced by
an integral. Each part is smooth on the scale of its own nodes, so the trapezoid rule is exact to
rounding error.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.numerics.special.elementary import log
from infogeo_jax.numerics.special.gamma import lgamma, lgamma_difference
from infogeo_jax.numerics.special.logits import logsumexp

# The window is erfc((x − center) / width) / 2. A windowed sum and its integral differ by about
# exp(−π² width²), and the window is within rounding error of 1 at x = 0.
_WINDOW_CENTER = 13.0
_WINDOW_WIDTH = 2.0
# The window is below rounding error beyond this many terms, twice its center.
_TERM_COUNT = 26
# With the terms, the nodes of the integral make 256 evaluations.
_NODE_COUNT = 230
# The series is truncated where the log of a term is this far below that of the largest.
_TRUNCATION_NATS = 50
# Counts up to this are exactly representable in float64, with three bits to spare.
_MAX_COUNT = 2.0**50
# The nodes resolve the window only if their spacing in log x is below this.
_MAX_LOG_SPACING = 0.09
# This many steps find the distance of each truncation point from the mode to within 1%.
_BISECTION_STEPS = 12


def log_factorial_series(a: Array, b: Array) -> Array:
    """Computes log Σ exp(a x) / (x!)^b over x = 0, 1, 2, …, for scalars ``a`` and ``b``.

    The series converges for b > 0, and for b = 0 and a < 0. The result is NaN elsewhere, and where
    the significant terms exceed ``_MAX_COUNT`` or span too wide a range for the nodes.
    """
    constant_a, constant_b = lax.stop_gradient((a, b))
    mode = jnp.floor(jnp.exp(constant_a / jnp.abs(constant_b)))

    def compute_log_term_ratio(a: Array, b: Array, x: Array) -> Array:
        """Computes the log of the term at ``x`` divided by the term at the mode."""
        difference = lgamma_difference(jnp.minimum(x, mode) + 1, jnp.abs(x - mode))
        return a * (x - mode) - b * jnp.sign(x - mode) * jnp.where(x == mode, 0, difference)

    def compute_endpoints(log_distances: Array) -> Array:
        """Returns the two points at these log distances below and above the mode."""
        return jnp.maximum(mode + np.array([-1, 1], a.dtype) * jnp.exp(log_distances), 0.5)

    def bisect_distances(step: Array, log_distances: Array) -> Array:
        candidates = log_distances - math.log(_MAX_COUNT) / 2 ** (step + 1).astype(a.dtype)
        log_ratios = compute_log_term_ratio(constant_a, constant_b, compute_endpoints(candidates))
        return jnp.where(log_ratios < -_TRUNCATION_NATS, candidates, log_distances)

    max_log_distances = jnp.full(2, math.log(_MAX_COUNT), a.dtype)
    log_distances = lax.fori_loop(0, _BISECTION_STEPS, bisect_distances, max_log_distances)
    lower, upper = compute_endpoints(log_distances)

    log_spacing = jnp.log1p((upper - lower) / lower) / (_NODE_COUNT - 1)
    indices = np.arange(_NODE_COUNT, dtype=a.dtype)
    nodes = lower + lower * jnp.expm1(log_spacing * indices)
    counts = indices[:_TERM_COUNT]
    window_offsets = jnp.concatenate([counts - _WINDOW_CENTER, _WINDOW_CENTER - nodes])
    windows = lax.erfc(window_offsets / _WINDOW_WIDTH) / 2
    weights = windows * jnp.concatenate([np.ones_like(counts), log_spacing * nodes])
    # Between 0 and 1 the integrand can exceed every term. The integral's window is negligible
    # there, so the nodes can be clipped.
    nodes = jnp.maximum(nodes, 1)
    # If there is a node for each significant term, the terms are summed directly.
    is_direct_sum = upper - lower < _NODE_COUNT - 2
    is_node = np.arange(_TERM_COUNT + _NODE_COUNT) >= _TERM_COUNT
    weights = jnp.where(is_direct_sum, is_node, weights)
    nodes = jnp.where(is_direct_sum, jnp.floor(lower) + indices, nodes)
    points = jnp.concatenate([counts, nodes])

    log_mode_term = a * mode - b * jnp.where(mode > 1, lgamma(mode + 1), 0)
    value = log_mode_term + logsumexp(compute_log_term_ratio(a, b, points) + log(weights))
    is_valid = (constant_b >= 0) & (upper < _MAX_COUNT) & (log_spacing < _MAX_LOG_SPACING)
    return value * jnp.where(is_valid, 1, np.nan)
