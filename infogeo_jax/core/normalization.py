"""A family from its statistics: ψ as a sum or an integral over a support."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.callables import as_callable_pytree
from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.precision import call_with_precision, save_residuals
from infogeo_jax._jax.types import ArrayFn, ArrayInput, BoolLike, PyTree, Shape
from infogeo_jax.compiler.stable_rewrites import call_without_rewrites
from infogeo_jax.core import expectations
from infogeo_jax.core.observations import ObservationFn, call_log_base_measure, call_on_observation
from infogeo_jax.core.piecewise import attach_breakpoints
from infogeo_jax.core.supports import (
    RuleRequest,
    Support,
    check_enumeration,
    check_support,
    get_unknown_location,
)
from infogeo_jax.numerics.quadrature.adaptive import Integrand, QuadratureRule
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.numerics.special.logits import logsumexp


def build_family_arguments(
    sufficient_statistics: ObservationFn,
    support: Support,
    log_base_measure: ObservationFn | None,
    reference: ArrayInput | None,
) -> dict[str, PyTree]:
    """Returns the keyword arguments of ``Family`` for ``Family.from_statistics``."""
    check_support(support)
    if sufficient_statistics is None:
        raise TypeError("`sufficient_statistics` must be a function, but is None.")
    statistics = Partial(
        _call_statistics, as_callable_pytree(sufficient_statistics, "sufficient_statistics")
    )
    log_h = Partial(call_log_base_measure, as_callable_pytree(log_base_measure, "log_base_measure"))
    point_count, event_shape = support.get_layout()
    dim = _infer_dim(statistics, event_shape)
    check_enumeration(point_count, dim)
    if reference is not None and np.shape(reference) != (dim,):
        raise ValueError(
            f"`reference` must have the shape of the statistics, {(dim,)}, but has shape "
            f"{np.shape(reference)}."
        )
    return {
        "log_partition": Partial(compute_log_normalizer, statistics, log_h, support),
        "reference": np.zeros(dim) if reference is None else reference,
        "sufficient_statistics": statistics,
        "log_base_measure": Partial(_mask_log_base_measure, log_h, support),
        "event_shape": event_shape,
        "support": support,
    }


def _infer_dim(statistics: ArrayFn, event_shape: Shape) -> int:
    """Returns the number of statistics, by abstract evaluation in a float64 scope."""

    def evaluate_at_zero() -> Array:
        # As in every call, the weights have the observation's dtype, which `lax` operations need.
        function = jax.tree.map(_promote_to_float64, statistics)
        # The result leaves the scope, where x64 may be disabled.
        return function(jnp.zeros(event_shape)).astype(jnp.float32)

    return jax.eval_shape(lambda: call_with_precision(evaluate_at_zero, dtype=np.float64)).size


def _promote_to_float64(x: ArrayInput) -> ArrayInput:
    return jnp.asarray(x, np.float64) if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating) else x


def _call_statistics(function: ObservationFn, x: Array) -> Array:
    """Calls a user's statistics on the observation ``x``, and returns a nonempty vector."""
    t = jnp.atleast_1d(call_on_observation(lambda x: jnp.asarray(function(x)), x))
    if t.ndim != 1 or t.size == 0:
        raise ValueError(
            f"`sufficient_statistics` must return a vector, but returned shape {t.shape} for one "
            f"observation of shape {x.shape}."
        )
    return t


def _mask_log_base_measure(log_base_measure: ArrayFn, support: Support, x: Array) -> Array:
    """Returns log h(x) if ``x`` is in ``support``, and −inf otherwise."""
    return jnp.where(support.contains_point(x), log_base_measure(x), -math.inf)


def compute_log_normalizer(
    statistics: ArrayFn, log_base_measure: ArrayFn, support: Support, theta: Array
) -> Array:
    """Computes ψ(θ) = log ∫ exp(θ·t(x) + log h(x)) dx over ``support``.

    An adaptive rule is also refined for t and t², so that it resolves the first two derivatives
    of ψ. The result is NaN unless all of these integrals converge.
    """
    theta = jnp.asarray(theta)
    _, event_shape = support.get_layout()
    placeholder = jnp.zeros(event_shape, theta.dtype)

    def evaluate_log_density(x: Array) -> Array:
        log_h = log_base_measure(x)
        # t may be NaN where h is 0.
        return jnp.where(log_h == -np.inf, log_h, dot(theta, statistics(x)) + log_h)

    def evaluate_integrand(x: Array) -> tuple[Array, Array, Array]:
        t = statistics(x)
        log_density = evaluate_log_density(x)
        magnitude = dot(jnp.abs(theta), jnp.abs(t))
        return log_density, magnitude, jnp.concatenate([t, t * t])

    def find_rule(integrand: Integrand, support: Support) -> QuadratureRule:
        request = RuleRequest(
            integrand=integrand,
            dtype=theta.dtype,
            tolerance=expectations.QUADRATURE_TOLERANCE,
            location_hint=get_unknown_location,
            is_active=True,
            use_extra_panels=True,
        )
        return support.find_rule(request)

    is_valid: BoolLike = True
    if (fixed_nodes := support.get_fixed_nodes(theta.dtype)) is not None:
        points, log_weights = fixed_nodes
    else:
        support = attach_breakpoints(
            support, lambda x: (statistics(x), log_base_measure(x)), theta.dtype
        )
        integrand = convert_closure(evaluate_integrand, placeholder)
        rule = call_without_rewrites(find_rule, *lax.stop_gradient((integrand, support)))
        rule = save_residuals(rule)
        is_valid = rule.is_valid & rule.converged.all()
        points, log_weights = expectations.select_active_nodes(support, rule, is_valid)
    log_masses = jax.vmap(evaluate_log_density)(points) + log_weights
    # A factor of NaN, unlike a selected NaN, makes the derivatives NaN too.
    return logsumexp(log_masses) * jnp.where(is_valid, 1, np.nan)
