"""The Bregman divergence of ψ and its derivatives, from the remainder rules.

Throughout, ``psi`` is the closure-converted ψ and ``accuracy`` is the target relative error. Each
function raises ``MissingRuleError`` if a primitive of ψ has no rule.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.compiler.remainders.interpreter import continue_function, expand_branches
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.reductions import find_maximum

# The rounding error is typically below one epsilon of the terms' magnitude, and `accuracy` is a
# tenth of the documented bound.
_ERROR_SLACK = 20
# Along a direction in which ψ is linear, as for a shift of logits, the terms cancel exactly. Their
# rounding is accepted if it is negligible in nats, and also as a curvature.
_NEGLIGIBLE_ERROR = 1e-13


def compute_divergence(
    psi: Partial, p: Array, q: Array, accuracy: float, is_active: Array
) -> tuple[Array, Array | None]:
    """Computes KL(p‖q), which is NaN if its terms cancel too much, and 0 unless ``is_active``.

    Returns:
        The divergence, and ``is_continued``: whether the decisions of ψ at p also serve for q, or
        None if it makes none.
    """
    expansion, is_continued = expand_branches(psi, Expansion.from_pair(p, q))
    value, magnitude = expansion.get_remainder()
    error = np.finfo(p.dtype).eps * magnitude
    distance = jnp.maximum(find_maximum(q - p), find_maximum(p - q))
    is_accurate = error <= _ERROR_SLACK * accuracy * jnp.abs(value)
    is_accurate |= error <= _NEGLIGIBLE_ERROR * jnp.minimum(distance, 1) ** 2
    value = jnp.where(is_accurate, jnp.maximum(value, 0), np.nan)
    return jnp.where(is_active & (distance != 0), value, 0), is_continued


def _continue_divergence(psi: Partial, p: Array, q: Array) -> Array:
    return continue_function(psi, Expansion.from_pair(p, q)).get_remainder()[0]


def compute_mean_difference(psi: Partial, p: Array, q: Array, is_continued: Array | None) -> Array:
    """Computes η(q) − η(p), as the gradient of the remainder in q."""
    compute_at_end = convert_closure(lambda q: _continue_divergence(psi, p, q), q)
    difference = jax.grad(compute_at_end)(q)
    if is_continued is None:
        return difference
    return jnp.where(is_continued, difference, compute_gradient(psi, q) - compute_gradient(psi, p))


def compute_psi_tangent(
    psi: Partial, psi_dot: Partial, p: Array, q: Array, is_continued: Array | None
) -> Array:
    """Computes the derivative of KL(p‖q) along ``psi_dot``, a tangent of the leaves of ``psi``."""

    def evaluate_divergence(psi: Partial) -> Array:
        if is_continued is None:
            return _continue_divergence(psi, p, q)
        # A continued branch may be undefined at q, where its NaN derivative would spread.
        continued = _continue_divergence(psi, p, jnp.where(is_continued, q, p))
        start, linear = jax.jvp(psi, (p,), (q - p,))
        return jnp.where(is_continued, continued, psi(q) - start - linear)

    return jax.jvp(evaluate_divergence, (psi,), (psi_dot,))[1]
