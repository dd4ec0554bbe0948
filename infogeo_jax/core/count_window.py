"""A fixed number of nodes for a log-concave distribution on the integers, at any mean.

The nodes are equally spaced integers around the mean. If they skip integers, the distribution is
smooth on the scale of their spacing, so the trapezoid rule is exact to rounding error. This
compiles and runs far faster than adaptive quadrature.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.compiler.remainders.interpreter import continue_function
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.observations import evaluate_log_base_measure, evaluate_observation
from infogeo_jax.core.supports import Counts
from infogeo_jax.numerics.derivatives import compute_gradient, compute_hessian
from infogeo_jax.numerics.special.logits import logsumexp

# At most this many nodes lie in one standard deviation, so they cover ten on each side.
_NODES_PER_DEVIATION = 6
_NODE_COUNT = 128
# From this variance on, the terms of the log density cancel, and the mean is far from both ends.
_MIN_EXPANDED_VARIANCE = 400
# The omitted tails are negligible if the two outermost nodes have less mass than this.
_MAX_END_MASS = 1e-12
# Set on a function by `mark_window_function`.
_WINDOW_ATTRIBUTE = "allows_count_window"


class CountWindow(NamedTuple):
    """A distribution on equally spaced integers. Each field has shape ``(n,)``.

    Attributes:
        points: The nodes. One outside the support is replaced by the central node.
        probabilities: Their normalized weights.
        log_density: The log probability of each node's own integer.
    """

    points: Array
    probabilities: Array
    log_density: Array


def mark_window_function[F: Callable[..., Array]](function: F) -> F:
    """Marks t(x) = x, or a log h whose members are no more skewed than a Poisson distribution."""
    vars(function)[_WINDOW_ATTRIBUTE] = True
    return function


def has_count_window(family: FamilyDefinition) -> bool:
    """Returns whether ``family`` is on ``Counts``, and its t and log h are marked ``Partial``s."""
    hooks = family.sufficient_statistics, family.log_base_measure
    is_marked = all(hasattr(getattr(hook, "func", None), _WINDOW_ATTRIBUTE) for hook in hooks)
    return is_marked and isinstance(family.support, Counts)


def _expand_log_density(family: FamilyDefinition, theta: Array, center: Array, x: Array) -> Array:
    """Computes log p(x) − log p(center) as a constant, from the remainder of log h."""
    log_h = convert_closure(functools.partial(evaluate_log_base_measure, family), center)
    log_h, theta = lax.stop_gradient((log_h, theta))
    remainder = jax.vmap(lambda x: continue_function(log_h, Expansion.from_pair(center, x)))(x)
    # The slope is rounded once, as θ is, so its error does not vary between the nodes.
    return (theta[0] + jax.grad(log_h)(center)) * (x - center) + remainder.get_remainder()[0]


def discretize_counts(family: FamilyDefinition, theta: Array) -> CountWindow:
    """Discretizes the member ``theta`` of a family whose t and log h are marked."""
    constant_theta = lax.stop_gradient(theta)
    mean = lax.stop_gradient(compute_gradient(family.log_partition, constant_theta)[0])
    variance = lax.stop_gradient(compute_hessian(family.log_partition, constant_theta)[0, 0])
    # The stride is a power of 2, so the nodes are exact even beyond 2⁵³.
    exponent = jnp.ceil(jnp.log2(jnp.maximum(variance**0.5 / _NODES_PER_DEVIATION, 1)))
    stride = jnp.ldexp(jnp.ones_like(mean), exponent.astype(np.int32))
    center = jnp.round(mean / stride) * stride
    points = center + stride * (np.arange(_NODE_COUNT, dtype=theta.dtype) - _NODE_COUNT // 2)

    terms = jax.vmap(functools.partial(evaluate_observation, family))(points)
    points = jnp.where(terms.is_in_support, points, center)
    # Normalization removes the terms that are constant in x, whose derivatives would cancel.
    log_h = terms.log_base_measure - terms.log_base_measure[_NODE_COUNT // 2]
    log_ratios = theta[0] * (points - center) + log_h
    expanded_ratios = _expand_log_density(family, theta, center, points)
    is_expanded = variance >= _MIN_EXPANDED_VARIANCE
    log_ratios = replace_value(log_ratios, jnp.where(is_expanded, expanded_ratios, log_ratios))

    log_masses = jnp.where(terms.is_in_support, log_ratios, -np.inf)
    log_total = logsumexp(log_masses)
    probabilities = jnp.exp(log_masses - log_total)
    # From a mean of about 1e27, rounding θ moves the mass toward an end of the window.
    is_resolved = (center + stride > center) & (
        probabilities[0] + probabilities[-1] < _MAX_END_MASS
    )
    return CountWindow(
        points=points,
        probabilities=probabilities * jnp.where(is_resolved, 1, np.nan),
        log_density=log_ratios - (log_total + jnp.log(stride)),
    )
