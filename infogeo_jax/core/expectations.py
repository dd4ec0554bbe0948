"""Expectations and samples by quadrature, from nodes with differentiable probabilities."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure, depends_on_argument
from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient, replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayFn, BoolLike, PRNGKey
from infogeo_jax.compiler.support_masks import call_without_support_mask
from infogeo_jax.core import observations
from infogeo_jax.core.count_window import discretize_counts, has_count_window
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.log_density import build_extended_log_density, can_extend_precision
from infogeo_jax.core.piecewise import attach_breakpoints
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import LocationHint, RuleRequest, Support, check_support
from infogeo_jax.numerics.derivatives import compute_gradient, compute_hessian
from infogeo_jax.numerics.extended import EXTENDED_ERROR_RATIO
from infogeo_jax.numerics.quadrature.adaptive import QuadratureRule
from infogeo_jax.numerics.reductions import dot

# Maps an observation to its log density and to the magnitude of that log's terms, from which the
# quadrature estimates the rounding error.
type LogDensityFn = Callable[[Array], tuple[Array, Array]]

# The relative error of integrals over a family's own support: a tenth of the accuracy target of
# float64 results.
QUADRATURE_TOLERANCE = 1e-10
# A node is dropped if its mass relative to the largest is below `finfo.tiny` to this power. With a
# lower threshold, the derivatives of the probabilities could overflow where these underflow.
_UNDERFLOW_EXPONENT = 0.9
# In extended precision, the small terms of log Γ keep an absolute error of about this many float64
# roundings. A log density whose terms are smaller is more accurate in float64.
_MIN_EXTENDED_MAGNITUDE = 32


class DiscreteMeasure(NamedTuple):
    """A distribution on the n nodes of a quadrature rule.

    Attributes:
        points: The nodes, shape ``(n, *event_shape)``. A node of probability 0 is replaced by the
            most probable one, so a function is safe to evaluate at all of them.
        probabilities: The normalized weights, shape ``(n,)``.
        log_density: The normalized log density at each node, shape ``(n,)``.
        log_normalizer: The log of the total mass before normalization.
        is_valid: False if the support or the density is invalid.
        converged: Whether the total mass, and then the integral of each feature, has converged.
    """

    points: Array
    probabilities: Array
    log_density: Array
    log_normalizer: Array
    is_valid: Array
    converged: Array


def find_quadrature_rule(
    family: FamilyDefinition,
    support: Support,
    log_density: LogDensityFn,
    features: ArrayFn,
    tolerance: float,
    location_hint: LocationHint | None = None,
    is_active: BoolLike = True,
    use_extra_panels: bool = False,
) -> QuadratureRule:
    """Finds a rule that integrates a density, and its product with each feature.

    Args:
        family: Gives the dtype and the shape of an observation.
        support: The domain of integration.
        log_density: The log density, which need not be normalized.
        features: Maps one observation to a vector whose expectation must converge.
        tolerance: The target relative error.
        location_hint: Where the mass is expected. With None, the whole support is scanned.
        is_active: False to skip the refinement for this batch element.
        use_extra_panels: Whether to reserve panels for features that may not be smooth.

    Returns:
        A rule without derivatives. ``normalize_quadrature_weights`` attaches them.
    """
    dtype = family.compute_dtype
    placeholder = jnp.zeros(family.event_shape, dtype)
    integrand = convert_closure(lambda x: (*log_density(x), features(x)), placeholder)
    request = RuleRequest(
        integrand=lax.stop_gradient(integrand),
        dtype=dtype,
        tolerance=tolerance,
        location_hint=location_hint,
        is_active=is_active,
        use_extra_panels=use_extra_panels,
    )
    return support.find_rule(request)


def select_active_nodes(
    support: Support, rule: QuadratureRule, is_valid: Array
) -> tuple[Array, Array]:
    """Returns the points and log weights of ``rule``, differentiable in the arrays of ``support``.

    A node of negligible mass gets the log weight −inf and is replaced by the most probable node.
    Unless ``is_valid``, only the first node is active, with log weight 0.
    """
    log_masses = rule.log_weights + rule.log_density
    log_masses = jnp.where(log_masses < np.inf, log_masses, -np.inf)
    mode_index = jnp.argmax(log_masses)
    min_log_ratio = _UNDERFLOW_EXPONENT * np.log(np.finfo(log_masses.dtype).tiny).item()
    is_active = log_masses > log_masses[mode_index] + min_log_ratio
    is_active = jnp.where(is_valid, is_active, np.arange(log_masses.size) == 0)

    points, log_weights = support.attach_node_derivatives(rule)
    is_active_point = is_active.reshape(-1, *[1] * (points.ndim - 1))
    points = jnp.where(is_active_point, points, points[mode_index][None])
    return points, jnp.where(is_active, jnp.where(is_valid, log_weights, 0), -np.inf)


def normalize_quadrature_weights(
    support: Support, rule: QuadratureRule, log_density: LogDensityFn, is_active: BoolLike = True
) -> DiscreteMeasure:
    """Computes the probability of each node of ``rule``.

    The values come from the log densities that ``rule`` stores, and the derivatives from
    ``log_density`` and the arrays of ``support``. ``is_active`` is False for a batch element whose
    result is discarded.
    """
    rule = save_residuals(rule)
    is_valid = is_active & rule.is_valid & rule.converged[0]
    points, log_weights = select_active_nodes(support, rule, is_valid)

    evaluate_nodes = jax.vmap(lambda x: log_density(x)[0])
    log_densities = call_with_masked_gradient(evaluate_nodes, is_valid, points)
    stored_log_densities = jnp.where((log_weights > -np.inf) & is_valid, rule.log_density, 0)
    log_densities = replace_value(log_densities, stored_log_densities)

    max_log_mass = lax.stop_gradient(log_weights + log_densities).max()
    masses = jnp.exp(log_weights + log_densities - max_log_mass)
    log_normalizer = max_log_mass + jnp.log(masses.sum())
    return DiscreteMeasure(
        points=points,
        probabilities=masses / masses.sum(),
        log_density=log_densities - log_normalizer,
        log_normalizer=log_normalizer,
        is_valid=rule.is_valid,
        converged=rule.converged,
    )


def build_member_log_density(
    family: FamilyDefinition, centered_theta: Array, recentering: Recentering
) -> LogDensityFn:
    """Builds the log density of the member that ``recentering`` maps to ``centered_theta``.

    It takes an observation in the original coordinates, and is −inf outside the support.
    """
    psi = family.log_partition(centered_theta)

    def evaluate_log_density(x: Array) -> tuple[Array, Array]:
        terms = observations.evaluate_observation(family, x, recentering)
        log_density = dot(centered_theta, terms.statistics) - psi + terms.log_base_measure
        magnitude = dot(jnp.abs(centered_theta), jnp.abs(terms.statistics)) + jnp.abs(psi)
        return jnp.where(terms.is_in_support, log_density, -np.inf), magnitude

    return evaluate_log_density


def build_location_hint(family: FamilyDefinition, theta: Array) -> LocationHint:
    """Builds a hint that gives the mean and standard deviation of x under the member ``theta``.

    Both come from the first statistic that is linear in x, and are NaN if there is none.
    """

    def estimate_location(probes: Array) -> tuple[Array, Array]:
        evaluate_statistics = functools.partial(observations.evaluate_statistics, family)
        t_left, t_middle, t_right = jax.vmap(evaluate_statistics)(probes)
        nonlinearity = jnp.abs(t_left - 2 * t_middle + t_right) / jnp.abs(t_right - t_left)
        is_linear = nonlinearity < np.finfo(theta.dtype).eps ** 0.5
        slopes = jnp.where(is_linear, (t_right - t_left) / (probes[2] - probes[0]), np.nan)
        means = probes[1] + (compute_gradient(family.log_partition, theta) - t_middle) / slopes
        variances = jnp.diagonal(compute_hessian(family.log_partition, theta))
        stddevs = variances**0.5 / jnp.abs(slopes)
        return means[jnp.argmax(is_linear)], stddevs[jnp.argmax(is_linear)]

    return estimate_location


def get_required_support(family: FamilyDefinition, purpose: str) -> Support:
    """Returns ``family.support``, or raises a ``ValueError`` that starts with ``purpose``."""
    if family.support is None:
        raise ValueError(
            f"{purpose} needs the family's `support`, and {family.name} has none. "
            "Pass one, such as `support=ig.Interval(0, math.inf)`, to `Family` or `family.replace`."
        )
    check_support(family.support)
    return family.support


def attach_member_breakpoints(
    family: FamilyDefinition, support: Support, function: ArrayFn | None = None
) -> Support:
    """Returns ``support`` with the breakpoints of the family's t and log h, and of ``function``."""

    def evaluate_terms(x: Array) -> tuple[Array, Array, Array | None]:
        t = observations.evaluate_statistics(family, x)
        log_h = observations.evaluate_log_base_measure(family, x)
        return t, log_h, None if function is None else function(x)

    return attach_breakpoints(support, evaluate_terms, family.compute_dtype)


def _evaluate_unmasked_log_base_measure(family: FamilyDefinition, x: Array) -> Array:
    if family.log_base_measure is None:
        return observations.evaluate_log_base_measure(family, x)
    return jnp.asarray(call_without_support_mask(family.log_base_measure, x), x.dtype)


def needs_base_measure_quadrature(family: FamilyDefinition, dtype: np.dtype) -> bool:
    """Returns whether log h varies on the support, and no hook gives its expectation."""
    if family.expected_log_base_measure is not None:
        return False
    # A log h that uses x as an index raises on a floating-point x, and is not constant.
    with contextlib.suppress(TypeError, IndexError):
        log_h = functools.partial(_evaluate_unmasked_log_base_measure, family)
        return depends_on_argument(log_h, jnp.zeros(family.event_shape, dtype))
    return True


def compute_expected_log_base_measure(family: FamilyDefinition, theta: Array) -> Array:
    """Computes E[log h] under the member ``theta``.

    It uses the family's hook if there is one, then the value of log h if that is constant on the
    support, and otherwise quadrature, which gives NaN unless it converges.
    """
    eta = compute_gradient(family.log_partition, theta)
    if needs_base_measure_quadrature(family, theta.dtype):
        intercept = family.log_partition(theta) - dot(theta, eta)
        return compute_expected_log_density(family, theta) + intercept
    if family.expected_log_base_measure is not None:
        return jnp.asarray(family.expected_log_base_measure(theta, eta), theta.dtype)
    return _evaluate_unmasked_log_base_measure(family, jnp.zeros(family.event_shape, theta.dtype))


def _build_accurate_log_density(family: FamilyDefinition, theta: Array) -> LogDensityFn:
    """Builds the log density of the member ``theta``, in extended precision if that helps."""
    recentering = family.get_recentering_at(theta)
    centered_theta = recentering.forward(theta)
    evaluate_log_density = build_member_log_density(family, centered_theta, recentering)
    if not can_extend_precision(family):
        return evaluate_log_density
    evaluate_extended_density = build_extended_log_density(family, centered_theta, recentering)

    @jax.jit
    def evaluate_accurately(x: Array) -> tuple[Array, Array]:
        value, magnitude = evaluate_log_density(x)
        extended_value = evaluate_extended_density(x)
        is_usable = jnp.isfinite(value) & jnp.isfinite(extended_value)
        is_usable &= magnitude > _MIN_EXTENDED_MAGNITUDE
        value = jnp.where(is_usable, extended_value, value)
        return value, jnp.where(
            is_usable, _MIN_EXTENDED_MAGNITUDE + EXTENDED_ERROR_RATIO * magnitude, magnitude
        )

    return evaluate_accurately


def _find_member_rule(
    family: FamilyDefinition,
    support: Support,
    theta: Array,
    log_density: LogDensityFn,
    function: ArrayFn | None,
) -> QuadratureRule:
    """Finds nodes for the member ``theta`` that also integrate the scalar ``function``.

    If ``function`` is None, the nodes integrate ``log_density`` instead.
    """

    def evaluate_features(x: Array) -> Array:
        return (log_density(x)[0] if function is None else function(x))[None]

    return find_quadrature_rule(
        family,
        support,
        log_density,
        evaluate_features,
        tolerance=QUADRATURE_TOLERANCE,
        location_hint=build_location_hint(family, theta),
        use_extra_panels=True,
    )


def _discretize_member(
    family: FamilyDefinition, support: Support, theta: Array, function: ArrayFn | None
) -> tuple[QuadratureRule, DiscreteMeasure, LogDensityFn]:
    """Discretizes the member ``theta``, on the nodes of ``_find_member_rule``."""
    recentering = family.get_recentering_at(theta)
    log_density = build_member_log_density(family, recentering.forward(theta), recentering)
    rule = _find_member_rule(family, support, theta, log_density, function)
    return rule, normalize_quadrature_weights(support, rule, log_density), log_density


def compute_expected_log_density(family: FamilyDefinition, theta: Array) -> Array:
    """Computes E[log p] under the member ``theta``, by quadrature; NaN unless that converges.

    Unlike log h, the integrand is of the order of 1 wherever the mass is.
    """
    purpose = "With no `expected_log_base_measure`, an entropy under a nonconstant base measure"
    support = get_required_support(family, purpose)
    if has_count_window(family):
        window = discretize_counts(family, theta)
        return window.probabilities @ window.log_density

    support = attach_member_breakpoints(family, support)
    log_density = _build_accurate_log_density(family, theta)
    rule = _find_member_rule(family, support, theta, log_density, function=None)
    recentering = family.get_recentering_at(theta)
    centered_theta = recentering.forward(theta)
    constant_theta = lax.stop_gradient(centered_theta)
    mode = rule.points[jnp.argmax(rule.log_weights + rule.log_density)]
    origin = lax.stop_gradient(observations.evaluate_observation(family, mode, recentering))

    def evaluate_for_derivatives(x: Array) -> tuple[Array, Array]:
        """Omits the terms constant in x, whose large derivatives normalization would cancel."""
        t, log_h, _ = observations.evaluate_observation(family, x, recentering)
        deviation_term = dot(centered_theta - constant_theta, t - origin.statistics)
        return deviation_term + dot(constant_theta, t) + log_h, log_h

    measure = normalize_quadrature_weights(support, rule, evaluate_for_derivatives)
    log_densities = measure.log_density + lax.stop_gradient(measure.log_normalizer)
    return _mask_unconverged(measure, measure.probabilities @ log_densities)


def _mask_unconverged(measure: DiscreteMeasure, value: Array) -> Array:
    return value + jnp.where(measure.is_valid & measure.converged.all(), 0, np.nan)


def compute_expectation(
    family: FamilyDefinition, theta: Array, function: ArrayFn, purpose: str
) -> Array:
    """Computes E[function(x)] under the member ``theta``, by quadrature on the family's support.

    Args:
        family: The exponential family.
        theta: Natural parameters, shape ``(d,)``.
        function: Maps one observation to a scalar.
        purpose: The start of the error message for a family that has no support.

    Returns:
        A scalar; NaN unless the quadrature converges.
    """
    support = attach_member_breakpoints(family, get_required_support(family, purpose), function)
    _, measure, _ = _discretize_member(family, support, theta, function)
    return _mask_unconverged(measure, measure.probabilities @ jax.vmap(function)(measure.points))


def can_sample(family: FamilyDefinition) -> bool:
    """Returns whether ``family`` has the hooks that ``sample_observation`` needs."""
    has_density = family.support is not None and family.sufficient_statistics is not None
    return family.sampler is not None or has_density


def sample_observation(family: FamilyDefinition, key: PRNGKey, theta: Array) -> Array:
    """Samples one observation with the family's sampler, or else from its discretized density."""
    if family.sampler is None:
        support = get_required_support(family, "With no `sampler`, sampling")
        support = attach_member_breakpoints(family, support)
        rule, measure, log_density = _discretize_member(family, support, theta, function=None)
        x = support.sample_point(key, rule, measure.probabilities, lambda x: log_density(x)[0])
        return jnp.where(measure.is_valid & measure.converged[0], x, np.nan)
    x = jnp.asarray(family.sampler(key, theta), theta.dtype)
    if x.shape != family.event_shape:
        raise ValueError(
            f"`sampler(key, theta)` must return one observation, of shape {family.event_shape}, "
            f"but returned shape {x.shape}."
        )
    return x
