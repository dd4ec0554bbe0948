"""Evaluation of a family's sufficient statistics and base measure on one observation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.flattening import is_tracing_for_analysis
from infogeo_jax._jax.masked_autodiff import substitute_invalid_primal
from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.compiler.stable_rewrites import apply_stable_rewrites
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.operands import check_scalar_result
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.numerics.reductions import is_true_elementwise

# A user's function of one observation, which may return anything that converts to an array.
type ObservationFn = Callable[[Array], ArrayInput]


class ObservationTerms(NamedTuple):
    """The t(x) and log h(x) of one observation, both 0 unless ``in_support``."""

    statistics: Array
    log_base_measure: Array
    is_in_support: Array


def call_on_observation(function: ObservationFn, x: Array) -> Array:
    """Calls ``function(x)`` with the stable rewrites, and casts the result to ``x.dtype``.

    A function that uses ``x`` as an index raises on floating-point input. It is called again with
    integers, and the result is NaN unless ``x`` is integral.
    """
    try:
        rewritten = function if is_tracing_for_analysis() else apply_stable_rewrites(function, x)
        return jnp.asarray(rewritten(x), x.dtype)
    except (TypeError, IndexError):
        integer_x = x.astype(int)
        value = jnp.asarray(function(integer_x), x.dtype)
        return jnp.where((integer_x == x).all(), value, jnp.nan)


def call_log_base_measure(function: ObservationFn | None, x: Array) -> Array:
    """Calls a user's log h on ``x`` and checks that it returns a scalar. None means log h = 0."""
    if function is None:
        return jnp.zeros((), x.dtype)
    log_h = call_on_observation(function, x)
    hint = "Sum over the entries of the observation."
    check_scalar_result(log_h, "log_base_measure", x, hint)
    return log_h


def evaluate_statistics(family: FamilyDefinition, x: Array) -> Array:
    """Returns t(x), of shape ``(d,)``. If d is 1, the family's hook may return a scalar."""
    t = call_on_observation(family.get_required_hook("sufficient_statistics"), x)
    is_single_statistic = t.shape == () and family.dim == 1
    if t.shape != (family.dim,) and not is_single_statistic:
        raise ValueError(
            f"`sufficient_statistics` must return shape {(family.dim,)}, but returned {t.shape} "
            f"for an observation of shape {x.shape}. Check the family's `event_shape`."
        )
    return t.reshape(family.dim)


def evaluate_log_base_measure(family: FamilyDefinition, x: Array) -> Array:
    """Returns the scalar log h(x), which is 0 if the family has no ``log_base_measure``."""
    return call_log_base_measure(family.log_base_measure, x)


def _find_substitute_observation(family: FamilyDefinition, x: Array) -> Array:
    """Finds an observation with finite statistics, to differentiate at when ``x`` is invalid."""
    # The first value is in (0, 1) and has a sum below 1. The rest cover other common supports.
    fill_values = [0.5 / math.prod(x.shape), 1.0, 0.0, 2.0, -1.0]
    candidates = jnp.stack([jnp.full_like(x, fill_value) for fill_value in fill_values])

    def has_finite_statistics(candidate: Array) -> Array:
        return jnp.isfinite(evaluate_statistics(family, candidate)).all()

    return candidates[jnp.argmax(jax.vmap(has_finite_statistics)(candidates))]


def evaluate_observation(
    family: FamilyDefinition, x: Array, recentering: Recentering = IDENTITY_RECENTERING
) -> ObservationTerms:
    """Evaluates t and log h at ``recentering.observation(x)``.

    The observation is in the support if it, t and log h are all finite. The returned log h
    includes ``recentering.log_jacobian``, so the terms give a density of the original ``x``.
    """
    x = recentering.observation(x)
    in_support = is_true_elementwise(jnp.isfinite, evaluate_statistics(family, x))
    in_support &= jnp.isfinite(evaluate_log_base_measure(family, x))
    in_support &= jnp.isfinite(x).all()
    # Evaluate again after the substitution, so that an invalid `x` gives no NaN derivative.
    x = substitute_invalid_primal(x, in_support, _find_substitute_observation(family, x))
    log_h = evaluate_log_base_measure(family, x) + recentering.log_jacobian
    return ObservationTerms(
        statistics=jnp.where(in_support, evaluate_statistics(family, x), 0),
        log_base_measure=jnp.where(in_support, log_h, 0),
        is_in_support=in_support,
    )
