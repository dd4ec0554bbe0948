"""Sources that are given by a density, and integrated over a support by quadrature."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient, replace_value
from infogeo_jax._jax.trees import flatten_with_list_leaves
from infogeo_jax._jax.types import ArrayFn, ArrayInput, Numeric, PyTree
from infogeo_jax.core import expectations
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.expectations import (
    DiscreteMeasure,
    LogDensityFn,
    attach_member_breakpoints,
    build_location_hint,
    build_member_log_density,
)
from infogeo_jax.core.family import Family
from infogeo_jax.core.observations import call_on_observation, evaluate_observation
from infogeo_jax.core.operands import Operand, ValidationMode, build_function_operands
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.core.supports import (
    Counts,
    Interval,
    LocationHint,
    Quadrature,
    Support,
    check_support,
)
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.numerics.quadrature.adaptive import QuadratureRule
from infogeo_jax.projection.sources import (
    Source,
    SourceMoments,
    SourceObjective,
    average_statistics,
    compute_cross_entropy,
    validate_scalar_result,
)
from infogeo_jax.solvers.local_search import ValueAndGradFn
from infogeo_jax.solvers.moment_matching import MatchResult, match_family

# Integrals are computed this many times more accurately than the results need to be.
_ACCURACY_MARGIN = 10
# The cost in nats of an outcome of source density 0. It is finite so that the search can proceed.
_ZERO_DENSITY_PENALTY = 1e4
# A user's `Quadrature` that misses more of q's mass than this does not cover q.
_MAX_UNCOVERED_MASS = 1e-2

# Finds a rule for the source, given the recentering of the statistics and a location hint.
type _RuleSearch = Callable[[Recentering, LocationHint | None], QuadratureRule]


class _IntegratedSource(Source):
    """A source whose expectations are integrals of an unnormalized density over a support."""

    def _build_log_density(self, family: Family) -> tuple[Support, LogDensityFn]:
        """Returns the support, with the breakpoints of source and family, and the log density."""
        raise NotImplementedError

    def _find_centered_rule(self, family: Family, search_rule: _RuleSearch) -> QuadratureRule:
        """Calls ``search_rule`` with a recentering that centers the statistics under the source."""
        raise NotImplementedError

    def _discretize_density(
        self, family: Family, support: Support, log_density: LogDensityFn, call: CallContext
    ) -> DiscreteMeasure:
        """Returns the source on quadrature nodes that integrate t(x) and log p(x) − log h(x)."""
        tolerance = call.accuracy / _ACCURACY_MARGIN

        def search_rule(recentering: Recentering, hint: LocationHint | None) -> QuadratureRule:
            def compute_features(x: Array) -> Array:
                terms = evaluate_observation(family, x, recentering)
                return jnp.append(terms.statistics, log_density(x)[0] - terms.log_base_measure)

            return expectations.find_quadrature_rule(
                family, support, log_density, compute_features, tolerance, hint, call.is_valid
            )

        rule = self._find_centered_rule(family, search_rule)
        return expectations.normalize_quadrature_weights(support, rule, log_density, call.is_valid)

    def compute_moments(
        self, family: Family, call: CallContext, recentering: Recentering | None = None
    ) -> SourceMoments:
        measure = self._discretize_density(family, *self._build_log_density(family), call)
        averages = average_statistics(family, measure.points, measure.probabilities, recentering)

        def compute_value(match: MatchResult) -> Array:
            mean_log_ratio = measure.probabilities @ measure.log_density - averages.log_base_measure
            kl = mean_log_ratio + compute_cross_entropy(family, match, averages.means.values)
            return _clip_negative_kl(kl)

        # `converged[0]` is for the total mass, and the other entries are for the features.
        is_invalid = ~measure.is_valid | (measure.converged[0] & ~averages.is_in_support)
        failures = [
            (is_invalid, Status.INVALID_INPUT),
            (~measure.converged.all(), Status.NOT_CONVERGED),
        ]
        status = select_status(failures, Status.SUCCESS)
        return SourceMoments(averages.means, compute_value, status, measure.log_normalizer)

    def build_objective(
        self, family: Family, call: CallContext, has_start: bool
    ) -> SourceObjective:
        support, log_density = self._build_log_density(family)
        measure = self._discretize_density(family, support, log_density, call)
        initial_theta = family.reference
        if not has_start or family.boundary is not None:
            initial_theta = _find_initial_theta(family, measure, call)
        if isinstance(support, Interval) and isinstance(family.support, Interval):
            support = _intersect_intervals(support, family.support)

        def compute_log_source(x: Array) -> Array:
            return log_density(x)[0] - measure.log_normalizer

        integrate_kl = functools.partial(_integrate_kl, family, support, compute_log_source, call)

        def build_value_and_grad(recentering: Recentering) -> ValueAndGradFn:
            def compute_value_and_grad(theta: Array) -> tuple[Array, Array]:
                integral = integrate_kl(recentering, theta)
                return integral.kl, integral.grad

            return compute_value_and_grad

        def evaluate_result(recentering: Recentering, match: MatchResult) -> tuple[Array, Array]:
            theta = jnp.where(
                match.converged, match.centered_theta, recentering.forward(match.last_iterate)
            )
            integral = call_with_masked_gradient(
                functools.partial(integrate_kl, recentering), match.converged, theta
            )
            if isinstance(support, Quadrature):
                failure = integral.uncovered_mass > _MAX_UNCOVERED_MASS, Status.NOT_CONVERGED
            else:
                failure = integral.uncovered_mass > call.accuracy, Status.NO_SOLUTION
            return _clip_negative_kl(integral.kl), select_status([failure], Status.SUCCESS)

        failures = [
            (~measure.is_valid, Status.INVALID_INPUT),
            (~measure.converged[0], Status.NOT_CONVERGED),
        ]
        return SourceObjective(
            initial_theta=lax.stop_gradient(initial_theta),
            build_value_and_grad=build_value_and_grad,
            evaluate_result=evaluate_result,
            status=select_status(failures, Status.SUCCESS),
            log_normalizer=measure.log_normalizer,
        )


def _clip_negative_kl(kl: Array) -> Array:
    """Returns 0 for a ``kl`` that rounding made negative, and keeps its derivatives."""
    return replace_value(kl, jnp.maximum(kl, 0))


def _find_initial_theta(family: Family, source: DiscreteMeasure, call: CallContext) -> Array:
    """Returns the m-projection of the part of ``source`` that is in the family's support.

    It has the source's location and scale, and masks the outcomes that the source excludes. If
    the source's integrals did not converge, the result is the family's reference.
    """
    in_support = jax.vmap(lambda x: evaluate_observation(family, x).is_in_support)(source.points)
    weights = source.probabilities * in_support
    points, probabilities = lax.stop_gradient((source.points, weights / weights.sum()))
    means = average_statistics(family, points, probabilities).means
    theta = match_family(family, means, call).theta
    return jnp.where(source.converged.all(), theta, family.reference)


def _intersect_intervals(first: Interval, second: Interval) -> Interval:
    return first.replace_unchecked(
        lower=jnp.where(first.lower > second.lower, first.lower, second.lower),
        upper=jnp.where(first.upper < second.upper, first.upper, second.upper),
    )


class _KLIntegral(NamedTuple):
    """KL(q‖source) by quadrature.

    ``kl`` and ``grad`` treat q as truncated to the support, because the search may pass through
    members with mass outside it.

    Attributes:
        kl: The divergence, or NaN if the quadrature failed.
        grad: Its gradient in the centered θ of q.
        uncovered_mass: The mass of q outside the support, plus ``_ZERO_DENSITY_PENALTY`` times its
            mass where the source's density is 0.
    """

    kl: Array
    grad: Array
    uncovered_mass: Array


def _integrate_kl(
    family: Family,
    support: Support,
    log_source: ArrayFn,
    call: CallContext,
    recentering: Recentering,
    theta: Array,
) -> _KLIntegral:
    """Integrates KL(q‖source) on quadrature nodes that are adapted to q.

    Args:
        family: The family of q.
        support: The domain of integration.
        log_source: The source's normalized log density at one observation.
        call: The call context.
        recentering: The recentering in which ``theta`` is given.
        theta: The centered natural parameters of q.
    """
    log_q = build_member_log_density(family, theta, recentering)

    def compute_statistics(x: Array) -> Array:
        return evaluate_observation(family, x, recentering).statistics

    def compute_finite_log_source(x: Array) -> Array:
        value = log_source(x)
        return jnp.where(value == -np.inf, -_ZERO_DENSITY_PENALTY, value)

    def compute_features(x: Array) -> Array:
        # Without the shift by 2, the log ratio would be only rounding error at q = source.
        shifted_log_ratio = 2 + log_q(x)[0] - compute_finite_log_source(x)
        return jnp.append(shifted_log_ratio * compute_statistics(x), shifted_log_ratio)

    hint = build_location_hint(family, recentering.backward(theta))
    tolerance = call.accuracy / _ACCURACY_MARGIN
    rule = expectations.find_quadrature_rule(
        family, support, log_q, compute_features, tolerance, hint, call.is_valid
    )
    q = expectations.normalize_quadrature_weights(support, rule, log_q)

    # The derivatives of `log_source` may be NaN where the source's density is 0 and far out in
    # q's tail, so those nodes are replaced by the most probable of the other nodes.
    log_source_values = lax.stop_gradient(jax.vmap(log_source)(q.points))
    is_excluded = log_source_values == -np.inf
    is_active = (q.probabilities > np.finfo(theta.dtype).eps ** 2) & ~is_excluded
    fallback_point = q.points[jnp.argmax(is_active * q.probabilities)]
    safe_points = jax.vmap(jnp.where, in_axes=(0, 0, None))(is_active, q.points, fallback_point)
    log_ratio = jnp.where(
        is_active,
        q.log_density - jax.vmap(log_source)(safe_points),
        _ZERO_DENSITY_PENALTY * is_excluded.astype(log_source_values.dtype),
    )
    log_ratio += jnp.where(is_excluded, q.log_density, 0)

    kl = q.probabilities @ log_ratio
    # The gradient is the covariance under q of the log ratio and t(x).
    t = jax.vmap(compute_statistics)(q.points)
    grad = (q.probabilities * (log_ratio - kl)) @ (t - (q.probabilities @ t)[None])
    outside_mass = jnp.abs(jnp.expm1(q.log_normalizer))
    excluded_mass = q.probabilities @ is_excluded.astype(kl.dtype)
    return _KLIntegral(
        kl=kl + jnp.where(q.is_valid & q.converged.all(), 0, np.nan),
        grad=grad,
        uncovered_mass=outside_mass + _ZERO_DENSITY_PENALTY * excluded_mass,
    )


class Density(_IntegratedSource):
    """Any distribution, given by its log density, as a source for either projection.

    ``Solution.value`` is the KL after normalizing the density, and ``Solution.log_normalizer`` is
    the log of its total mass. The status is ``NOT_CONVERGED`` if an integral does not converge, as
    for the variance of a Cauchy density.

    Args:
        log_density: A function from one observation, of the family's ``event_shape``, to a scalar.
            It need not be normalized.
        support: The domain of integration: an ``Interval``, ``Counts``, ``Finite`` or
            ``Quadrature``.

    Examples:
        >>> normal = ig.families.normal()
        >>> waiting = ig.m_project(normal, ig.Density(lambda x: 0.0, ig.Interval(0, 10)))
        >>> print(f"{normal.to_params(waiting.theta)['scale']:.2f}, at a KL of {waiting.value:.4f}")
        2.89, at a KL of 0.1765
    """

    log_density: Callable[[Array], Numeric]
    support: Support

    def build_operands(self, family: Family) -> "Density":
        family.get_required_hook("sufficient_statistics")
        check_support(self.support)
        return Density(
            build_function_operands(self.log_density, "log_density"),
            self.support.build_operands(family.event_shape),
        )

    def _build_log_density(self, family: Family) -> tuple[Support, LogDensityFn]:
        def compute_log_density(x: Array) -> tuple[Array, Array]:
            value = call_on_observation(self.log_density, x)
            value = validate_scalar_result(value, "log_density", x)
            return value, jnp.abs(value)

        support = attach_member_breakpoints(
            family, self.support, functools.partial(call_on_observation, self.log_density)
        )
        return support, compute_log_density

    def _find_centered_rule(self, family: Family, search_rule: _RuleSearch) -> QuadratureRule:
        if family.recenter is None or not isinstance(self.support, Interval | Counts):
            return search_rule(IDENTITY_RECENTERING, None)

        # A mean far from the origin would hide an unconverged variance, so the search runs a
        # second time, centered at the most probable node of the first.
        def search_centered(eta: Array, _: None) -> tuple[Array, QuadratureRule]:
            rule = search_rule(family.get_recentering(eta), None)
            most_probable_point = rule.points[jnp.argmax(rule.log_weights + rule.log_density)]
            return evaluate_observation(family, most_probable_point).statistics, rule

        reference_eta = lax.stop_gradient(compute_gradient(family.log_partition, family.reference))
        _, rules = lax.scan(search_centered, reference_eta, length=2)
        return jax.tree.map(lambda x: x[-1], rules)


class Tilted(_IntegratedSource):
    """The member ``theta`` times exp ``log_factor(x, *args)``, as a source for either projection.

    This is the tilted distribution of expectation propagation. ``Solution.value`` and
    ``Solution.log_normalizer`` are as for ``Density``. A projection raises a ``ValueError`` unless
    the family has scalar observations and a ``support``.

    Args:
        theta: Natural parameters of the member, shape ``(..., d)``.
        log_factor: A function from one observation and one element of each of ``args`` to a scalar.
        args: A tuple of arrays of shape ``(...)``, which hold one scalar for each batch element
            and broadcast with the leading axes of ``theta``. One array needs no tuple.

    Examples:
        >>> normal, log_ndtr = ig.families.normal(), jax.scipy.special.log_ndtr
        >>> probit = ig.Tilted([0.0, -0.5], lambda x, y: log_ndtr(y * x), ([1, -1],))
        >>> solution = ig.m_project(normal, probit)
        >>> print("{:.4f} {:.4f}".format(*normal.to_params(solution.theta)["loc"]))
        0.5642 -0.5642
    """

    theta: ArrayInput
    log_factor: Callable[..., Numeric]
    args: PyTree = ()

    def build_operands(self, family: Family) -> "Tilted":
        family.get_required_hook("sufficient_statistics")
        if family.event_shape:
            raise ValueError(
                f"`Tilted` needs scalar observations, but those of {family.name} have shape "
                f"{family.event_shape}. Tilt one marginal at a time, or use `Density` with a "
                "`Quadrature`."
            )
        expectations.get_required_support(family, "`Tilted`")
        args = self.args if isinstance(self.args, tuple) else (self.args,)
        leaves, structure = flatten_with_list_leaves(args)
        return Tilted(
            Operand(self.theta, "theta", (family.dim,), ValidationMode.POINT),
            build_function_operands(self.log_factor, "log_factor"),
            structure.unflatten([Operand(x, "args", (), ValidationMode.ARGUMENT) for x in leaves]),
        )

    def _build_log_density(self, family: Family) -> tuple[Support, LogDensityFn]:
        recentering = family.get_recentering_at(self.theta)
        log_member = build_member_log_density(family, recentering.forward(self.theta), recentering)

        def compute_log_factor(x: Array) -> Array:
            return call_on_observation(lambda x: self.log_factor(x, *self.args), x)

        def compute_log_density(x: Array) -> tuple[Array, Array]:
            log_factor = compute_log_factor(x)
            value, magnitude = log_member(x)
            value += validate_scalar_result(log_factor, "log_factor", x)
            return value, magnitude + jnp.abs(log_factor)

        assert family.support is not None  # `build_operands` checked this.
        support = attach_member_breakpoints(family, family.support, compute_log_factor)
        return support, compute_log_density

    def _find_centered_rule(self, family: Family, search_rule: _RuleSearch) -> QuadratureRule:
        recentering = family.get_recentering_at(self.theta)
        return search_rule(recentering, build_location_hint(family, self.theta))
