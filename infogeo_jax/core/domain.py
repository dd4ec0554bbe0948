"""The domain of a family's natural parameters, and the representation of infinite entries.

Inside a computation, an infinite entry that the family's ``boundary`` allows is replaced by a
large finite number S, the infinity surrogate. Then ψ and its derivatives need no special cases,
because 0 · S and S − S are 0 rather than NaN.

A mask is an entry of θ that gives some outcomes probability 0, such as a logit of −∞ or −1e9.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax.compiler.finiteness import evaluate_finiteness
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.numerics.reductions import is_all_finite

# The minimum magnitude of a finite mask. The common −1e9 exceeds it, also when rounded to bfloat16.
MASK_THRESHOLD = 1e8
# The ratio between the surrogates for −∞ and +∞, and between the latter and the largest result that
# counts as finite. It is a power of 2, so the division is exact.
_SURROGATE_RATIO = 2**10


def get_infinity_surrogate(dtype: DTypeLike) -> float:
    """Returns the magnitude that represents −∞: a power of 2 whose cube is finite in ``dtype``."""
    return 2.0 ** (np.finfo(dtype).maxexp * 0.3 // 1 + 2)


def _get_positive_infinity_surrogate(dtype: DTypeLike) -> float:
    """Returns the number that represents +∞.

    It is smaller than the surrogate for −∞, so that in the ψ of a product it cannot cancel the
    term of a component whose classes are all masked.
    """
    return get_infinity_surrogate(dtype) / _SURROGATE_RATIO


def clip_to_surrogate(theta: Array) -> Array:
    """Clips ``theta`` to the magnitude of the infinity surrogate.

    A mask such as ``finfo.min`` then excludes the same outcomes, and does not overflow.
    """
    surrogate = get_infinity_surrogate(theta.dtype)
    return jnp.clip(theta, -surrogate, surrogate)


def get_statistic_limits(
    family: FamilyDefinition, dtype: DTypeLike
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the minimum and maximum that each statistic attains, or ∓inf if it attains none."""
    minimum, maximum = family.boundary or (-np.inf, np.inf)
    return np.full(family.dim, minimum, dtype), np.full(family.dim, maximum, dtype)


def has_upper_boundary(family: FamilyDefinition) -> bool:
    """Returns whether any statistic attains a maximum, which allows an entry +∞ in θ."""
    _, maximum = get_statistic_limits(family, float)
    return bool(np.isfinite(maximum).any())


def replace_infinities(family: FamilyDefinition, theta: Array) -> Array:
    """Replaces the infinite entries that the family allows by surrogates, with gradient 0."""
    if family.boundary is None:
        return theta
    minimum, maximum = get_statistic_limits(family, theta.dtype)
    is_lower_mask = (theta == -np.inf) & np.isfinite(minimum)
    theta = jnp.where(is_lower_mask, -get_infinity_surrogate(theta.dtype), theta)
    if has_upper_boundary(family):
        is_upper_mask = (theta == np.inf) & np.isfinite(maximum)
        theta = jnp.where(is_upper_mask, _get_positive_infinity_surrogate(theta.dtype), theta)
    return theta


def is_infinite(family: FamilyDefinition, theta: Array) -> Array:
    """Returns, for each entry of ``theta``, whether it is a surrogate for ±∞."""
    if family.boundary is None:
        return jnp.zeros(theta.shape, bool)
    magnitude = jnp.abs(theta)
    surrogate = get_infinity_surrogate(theta.dtype)
    positive_surrogate = _get_positive_infinity_surrogate(theta.dtype)
    return (magnitude == surrogate) | (magnitude == positive_surrogate)


def is_masked(family: FamilyDefinition, theta: Array) -> Array:
    """Returns, for each entry of ``theta``, whether it is a mask, either infinite or finite."""
    minimum, maximum = get_statistic_limits(family, theta.dtype)
    is_lower_mask = (theta <= -MASK_THRESHOLD) & np.isfinite(minimum)
    is_upper_mask = (theta >= MASK_THRESHOLD) & np.isfinite(maximum)
    return is_lower_mask | is_upper_mask


def replace_masks(family: FamilyDefinition, theta: Array) -> Array:
    """Replaces each mask in ``theta`` by the same entry of ``family.reference``."""
    return jnp.where(is_masked(family, theta), family.reference, theta)


def copy_masks(family: FamilyDefinition, source: Array, theta: Array) -> Array:
    """Returns ``theta`` with the masks of ``source`` copied into it."""
    return jnp.where(is_masked(family, source), source, theta)


def is_missing_mask(family: FamilyDefinition, source: Array, theta: Array) -> Array:
    """Returns whether ``theta`` lacks a mask that ``source`` has."""
    return (is_masked(family, source) & ~is_masked(family, theta)).any()


def excludes_outcomes(
    family: FamilyDefinition, theta: Array, centered_theta: Array, eta: Array
) -> Array:
    """Returns whether ``theta`` gives probability 0 to outcomes that the means ``eta`` require.

    Args:
        family: The exponential family.
        theta: Natural parameters with infinity surrogates, shape ``(d,)``.
        centered_theta: ``theta`` after the recentering in which ``eta`` is expressed. A reflection
            changes the sign of a mask.
        eta: Mean parameters, shape ``(d,)``.
    """
    minimum, maximum = get_statistic_limits(family, centered_theta.dtype)
    forced_eta = jnp.where(centered_theta < 0, minimum, maximum)
    return (is_infinite(family, theta) & (eta != forced_eta)).any()


def restore_infinities(family: FamilyDefinition, theta: Array) -> Array:
    """Replaces the surrogates in ``theta`` by ±∞, which inverts ``replace_infinities``."""
    return jnp.where(is_infinite(family, theta), jnp.where(theta < 0, -np.inf, np.inf), theta)


def restore_infinite_value(family: FamilyDefinition, theta: Array, value: Array) -> Array:
    """Replaces ``value`` by ±∞ if its magnitude comes from an infinity surrogate in ``theta``."""
    if family.boundary is None:
        return value
    max_finite_value = _get_positive_infinity_surrogate(value.dtype) / _SURROGATE_RATIO
    is_infinite_value = is_infinite(family, theta).any() & (jnp.abs(value) > max_finite_value)
    return jnp.where(is_infinite_value, jnp.where(value < 0, -np.inf, np.inf), value)


def is_in_domain(family: FamilyDefinition, theta: Array) -> Array:
    """Returns whether ``theta``, a result of ``replace_infinities``, is in the domain of ψ."""
    psi = evaluate_finiteness(family.log_partition, lax.stop_gradient(theta))
    is_finite = jnp.isfinite(psi) & is_all_finite(theta)
    if family.boundary is None:
        return is_finite
    # If every outcome is masked, ψ is near the surrogate for −∞ and no mass is left to normalize.
    return is_finite & (psi > -get_infinity_surrogate(theta.dtype) / 2)
