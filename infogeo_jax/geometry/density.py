"""The log density of a member of a family."""

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from infogeo_jax._jax.control_flow import RECOMPUTE_SENTINEL, recompute_flagged
from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.log_density import (
    build_extended_log_density,
    can_extend_precision,
    has_cancellation,
    recompute_where,
)
from infogeo_jax.core.observations import (
    ObservationTerms,
    evaluate_observation,
    evaluate_statistics,
)
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.geometry.density_limits import (
    compute_end_limit,
    compute_end_slope,
    may_have_singular_end,
)
from infogeo_jax.geometry.factored import FactoredPoints
from infogeo_jax.numerics.reductions import dot

# The target relative error of a log density that is a term of another result.
_DEFAULT_ACCURACY = 1e-9


def _sum_terms(
    family: Family, theta: Array, recentering: Recentering, terms: ObservationTerms
) -> Array:
    """Computes θ·t − ψ(θ) + log h from ``terms`` that were evaluated under ``recentering``."""
    centered_theta = recentering.forward(theta)
    linear_term = dot(centered_theta, terms.statistics)
    value = linear_term - family.log_partition(centered_theta) + terms.log_base_measure
    return domain.restore_infinite_value(family, theta, value)


def _correct_cancellation(
    family: Family, theta: Array, x: Array, log_density: Array, accuracy: float
) -> Array:
    """Returns ``log_density``, evaluated again in extended precision if its terms cancel."""
    if not can_extend_precision(family):
        return log_density
    recentering = family.get_recentering_at(theta)
    centered_theta, terms = recentering.forward(theta), evaluate_observation(family, x, recentering)
    psi = family.log_partition(centered_theta)
    is_flagged = has_cancellation(centered_theta, psi, terms, accuracy) & jnp.isfinite(log_density)
    evaluate_extended_density = build_extended_log_density(family, centered_theta, recentering)
    return recompute_where(is_flagged, log_density, lambda: evaluate_extended_density(x))


def compute_log_density(
    family: Family, theta: Array, x: Array, accuracy: float = _DEFAULT_ACCURACY
) -> Array:
    """Computes log p(x; θ) for one point and one observation, or −inf outside the support.

    Both are recentered first, because θ·t(x) and ψ(θ) cancel for a mean far from the origin.
    """
    recentering = family.get_recentering_at(theta)
    terms = evaluate_observation(family, x, recentering)
    value = jnp.where(terms.is_in_support, _sum_terms(family, theta, recentering, terms), -jnp.inf)
    return _correct_cancellation(family, theta, x, value, accuracy)


@custom_jvp
def _attach_end_slope(family: Family, theta: Array, x: Array, is_finite_end: Array) -> Array:
    """Returns 0, with the derivative in ``x`` of the log density if ``is_finite_end``."""
    return jnp.zeros((), x.dtype)


def _attach_end_slope_jvp(
    primals: tuple[Family, Array, Array, Array], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    family, theta, x, is_finite_end = primals
    zero, x_dot = _attach_end_slope(*primals), tangents[2]
    if isinstance(x_dot, SymbolicZero):
        return zero, jnp.zeros_like(zero)
    flagged = jnp.where(is_finite_end, RECOMPUTE_SENTINEL, jnp.zeros_like(x))
    return zero, (recompute_flagged(flagged, compute_end_slope, family, theta, x) * x_dot).sum()


_attach_end_slope.defjvp(_attach_end_slope_jvp, symbolic_zeros=True)


def _compute_log_density_with_ends(
    family: Family, theta: Array, x: Array, accuracy: float
) -> Array:
    """Computes log p(x; θ), which at an end of the support is the limit from inside.

    A finite limit has the derivatives of −ψ and of the statistics that are finite at ``x``.
    """
    recentering = family.get_recentering_at(theta)
    terms = evaluate_observation(family, x, recentering)
    t = lax.stop_gradient(evaluate_statistics(family, recentering.observation(x)))
    t = jnp.where(terms.is_in_support, terms.statistics, jnp.where(jnp.isfinite(t), t, 0))
    total = _sum_terms(family, theta, recentering, terms._replace(statistics=t))
    value = compute_end_limit(family, theta, x, jnp.where(terms.is_in_support, total, -jnp.inf))
    is_finite_end = ~terms.is_in_support & jnp.isfinite(value)
    total += _attach_end_slope(family, theta, x, is_finite_end)
    value = replace_value(jnp.where(terms.is_in_support | is_finite_end, total, 0), value)
    return _correct_cancellation(family, theta, x, value, accuracy)


@pointwise(theta="point", x="observation")
def log_prob(family: Family, theta: Array, x: Array, *, call: CallContext) -> Array:
    """Computes the log density log p(x; θ) = θ·t(x) − ψ(θ) + log h(x).

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        x: Observations, shape ``(..., *family.event_shape)``. Leading axes broadcast with
            ``theta``.

    Returns:
        An array of shape ``(...)``. It is −inf where ``x`` is outside the support, and NaN where
        ``theta`` is outside the domain or ``x`` contains NaN. At an end of the support it is the
        limit from inside, which may be ±inf.

    Raises:
        ValueError: If the family has no ``sufficient_statistics``.

    Examples:
        >>> print(f"{ig.log_prob(ig.families.exponential(), [-1.0], 2.0):.4f}")
        -2.0000
    """
    factored = FactoredPoints.from_call(family, call) if family.support is None else None
    if factored and (value := factored.compute_log_prob("theta", x)) is not None:
        return value
    if may_have_singular_end(family, x):
        log_density = _compute_log_density_with_ends(family, theta, x, call.accuracy)
    else:
        log_density = compute_log_density(family, theta, x, call.accuracy)
    return call.mask_result(log_density, ~jnp.isnan(x).any())
