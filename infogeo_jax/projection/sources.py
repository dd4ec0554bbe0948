"""Sources: the distributions that can be projected.

A source declares its arrays in ``build_operands``. For one batch element it then provides
``compute_moments`` for an m-projection, ``build_objective`` for an e-projection, or both.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.blocks import sum_blocks
from infogeo_jax._jax.masked_autodiff import call_with_masked_gradient, replace_value
from infogeo_jax._jax.types import ArrayInput, Numeric
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.expectations import compute_expected_log_base_measure
from infogeo_jax.core.family import Family
from infogeo_jax.core.log_density import can_extend_precision
from infogeo_jax.core.observations import evaluate_observation
from infogeo_jax.core.operands import (
    Operand,
    ValidationMode,
    build_function_operands,
    check_scalar_result,
)
from infogeo_jax.core.pytree_dataclass import PyTreeDataclass
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.core.validation import validate_weights
from infogeo_jax.geometry.divergences import compute_kl
from infogeo_jax.numerics.derivatives import (
    apply_hessian,
    compute_gradient,
    compute_value_and_gradient,
)
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.projection.extended_averages import ExtendedAverages
from infogeo_jax.solvers.local_search import ValueAndGradFn
from infogeo_jax.solvers.moment_matching import MatchResult, MomentTarget

# The number of entries of t(x) that are held at once, which bounds the memory of a long sum.
_BLOCK_ENTRY_COUNT = 2**18


class SourceMoments(NamedTuple):
    """What an m-projection needs from its source.

    Attributes:
        means: E[t(x)] under the source, with the recentering in which it was computed.
        compute_value: Maps the solver's result to ``Solution.value``.
        status: Whether the source itself is valid and its integrals converged.
        log_normalizer: The log of the source's total mass, if it is given by a density.
        member: The source's θ, if it is a member of the family.
        compute_correction: Computes the rounding error of ``means``, as for ``match_family``.
    """

    means: MomentTarget
    compute_value: Callable[[MatchResult], Array]
    status: Array | Status = Status.SUCCESS
    log_normalizer: Array | None = None
    member: Array | None = None
    compute_correction: Callable[[], Array] | None = None


class SourceObjective(NamedTuple):
    """What an e-projection needs from its source: KL(q‖source), up to a constant.

    Attributes:
        initial_theta: The default initial guess. Every candidate q must have its masks.
        build_value_and_grad: Maps a recentering to the objective, as a function of the centered θ.
        evaluate_result: Maps a recentering and the solver's result in it to ``Solution.value`` and
            a status, which is a failure if that value is not the true divergence.
        status: Whether the source itself is valid and its integrals converged.
        log_normalizer: The log of the source's total mass, if it is given by a density.
        is_recenterable: False if the objective accepts only the identity recentering.
        member: The source's θ, if it is a member of the family.
    """

    initial_theta: Array
    build_value_and_grad: Callable[[Recentering], ValueAndGradFn]
    evaluate_result: Callable[[Recentering, MatchResult], tuple[Array, Array]]
    status: Array | Status = Status.SUCCESS
    log_normalizer: Array | None = None
    is_recenterable: bool = True
    member: Array | None = None


class Source(PyTreeDataclass):
    """A distribution to project. Its methods see one batch element, except ``build_operands``."""

    @property
    def member(self) -> Array | None:
        """The source's θ if it is a member of the family, and otherwise None."""
        return None

    def build_operands(self, family: Family) -> "Source":
        """Returns a copy with an ``Operand`` in place of each array.

        :meta private:
        """
        raise NotImplementedError

    def compute_moments(
        self, family: Family, call: CallContext, recentering: Recentering | None = None
    ) -> SourceMoments:
        """Computes the source's means, for an m-projection.

        Args:
            family: The family whose statistics are averaged.
            call: The call context.
            recentering: The recentering in which to compute the means, or None to let the source
                choose one. A source that cannot be recentered ignores it.

        :meta private:
        """
        raise TypeError(
            f"`m_project` needs the source's means, which {type(self).__name__} does not provide. "
            "Use `e_project`, or pass `ig.Moments`."
        )

    def build_objective(
        self, family: Family, call: CallContext, has_start: bool
    ) -> SourceObjective:
        """Builds KL(q‖source) as a function of q, for an e-projection.

        Args:
            family: The family of q.
            call: The call context.
            has_start: Whether the caller gave an initial guess, so none has to be computed.

        :meta private:
        """
        raise TypeError(
            f"`e_project` needs the source's density, which {type(self).__name__} does not have. "
            "Use `m_project`, or pass a member's theta or an `ig.Density`."
        )


def compute_cross_entropy(family: Family, match: MatchResult, eta: Array) -> Array:
    """Computes ψ(θ) − θ·η at ``match.centered_theta``, for ``eta`` in the same recentering."""
    return family.log_partition(match.centered_theta) - dot(match.centered_theta, eta)


def build_kl_objective(family: Family, p: Array) -> ValueAndGradFn:
    """Returns the function from θ to KL(θ‖p) and its exact gradient.

    The value uses the direct formula, which can cancel but is accurate enough for a line search.
    It is inf where θ lacks a mask of ``p``.
    """
    psi = family.log_partition

    def compute_value_and_grad(theta: Array) -> tuple[Array, Array]:
        difference = jnp.where(domain.is_masked(family, theta), 0, theta - p)
        psi_theta, eta = compute_value_and_gradient(psi, theta)
        is_infinite = domain.is_missing_mask(family, p, theta)
        kl = jnp.where(is_infinite, np.inf, dot(eta, difference) - psi_theta + psi(p))
        return kl, apply_hessian(psi, theta, difference)

    return compute_value_and_grad


class Member(Source):
    """A member of the family. A plain array passed as ``source`` is wrapped in this."""

    theta: ArrayInput

    @property
    def member(self) -> Array:
        return self.theta

    def build_operands(self, family: Family) -> "Member":
        return Member(Operand(self.theta, "source", (family.dim,), ValidationMode.POINT))

    def compute_moments(
        self, family: Family, call: CallContext, recentering: Recentering | None = None
    ) -> SourceMoments:
        def compute_value(match: MatchResult) -> Array:
            return compute_kl(family, self.theta, match.theta, call, match.converged)

        recentering = recentering or family.get_recentering_at(self.theta)
        eta = compute_gradient(family.log_partition, recentering.forward(self.theta))
        return SourceMoments(MomentTarget(eta, recentering), compute_value, member=self.theta)

    def build_objective(
        self, family: Family, call: CallContext, has_start: bool
    ) -> SourceObjective:
        def build_value_and_grad(recentering: Recentering) -> ValueAndGradFn:
            return build_kl_objective(family, recentering.forward(self.theta))

        def evaluate_result(recentering: Recentering, match: MatchResult) -> tuple[Array, Array]:
            kl = compute_kl(family, match.theta, self.theta, call, match.converged)
            is_infinite = domain.is_missing_mask(family, self.theta, match.last_iterate)
            return kl, select_status([(is_infinite, Status.NO_SOLUTION)], Status.SUCCESS)

        return SourceObjective(self.theta, build_value_and_grad, evaluate_result, member=self.theta)


class Moments(Source):
    """Any distribution with E[t(x)] = ``eta``, as a source for ``m_project``.

    ``Solution.value`` is ψ(θ) − θ·η.

    Args:
        eta: Mean parameters, shape ``(..., d)``. If no member has them, the projection onto the
            whole family has the status ``NO_SOLUTION``.

    Examples:
        >>> print(ig.m_project(ig.families.exponential(), ig.Moments([4.0])).theta)
        [-0.25]
    """

    eta: ArrayInput

    def build_operands(self, family: Family) -> "Moments":
        return Moments(Operand(self.eta, "eta", (family.dim,)))

    def compute_moments(
        self, family: Family, call: CallContext, recentering: Recentering | None = None
    ) -> SourceMoments:
        means = MomentTarget(self.eta, rounding=call.rounding["eta"])
        return SourceMoments(means, lambda match: compute_cross_entropy(family, match, self.eta))


class Samples(Source):
    """The empirical distribution of a data set, as a source for ``m_project``.

    ``Solution.value`` is the mean negative log-likelihood. The status is ``INVALID_INPUT`` if a
    weight is negative, all weights are 0, or an observation of nonzero weight is outside the
    support.

    Args:
        x: Observations, shape ``(..., n, *event_shape)``.
        weights: Frequencies, shape ``(..., n)``, or None for 1 each. An observation of weight 0 is
            ignored whatever its value, so data sets can be padded to a common length.

    Examples:
        >>> print(ig.m_project(ig.families.exponential(), ig.Samples([3.0, 5.0])).theta)
        [-0.25]
    """

    x: ArrayInput
    weights: ArrayInput | None = None

    def build_operands(self, family: Family) -> "Samples":
        family.get_required_hook("sufficient_statistics")
        x = Operand(self.x, "x", ("n", *family.event_shape), ValidationMode.UNCHECKED)
        weights = None if self.weights is None else Operand(self.weights, "weights", ("n",))
        return Samples(x, weights)

    def compute_moments(
        self, family: Family, call: CallContext, recentering: Recentering | None = None
    ) -> SourceMoments:
        weights, has_valid_weights = validate_weights(self.weights, self.x)
        probabilities = weights / weights.sum()
        averages = average_statistics(family, self.x, probabilities, recentering)
        is_valid = has_valid_weights & averages.is_in_support
        status = select_status([(is_valid, Status.SUCCESS)], Status.INVALID_INPUT)

        def compute_value(match: MatchResult) -> Array:
            cross_entropy = compute_cross_entropy(family, match, averages.means.values)
            return cross_entropy - averages.log_base_measure

        if not can_extend_precision(family):
            return SourceMoments(averages.means, compute_value, status)
        data = ExtendedAverages(family, self.x, probabilities, averages.means)
        return SourceMoments(
            averages.means,
            lambda match: -data.average_log_density(match, averages.log_base_measure, call),
            status,
            compute_correction=data.build_correction(),
        )


class ObservationAverages(NamedTuple):
    """Weighted averages over a set of observations.

    Attributes:
        means: The average of t(x), with the recentering in which it was computed.
        log_base_measure: The average of log h(x), or 0 unless ``is_in_support``.
        is_in_support: Whether every observation of nonzero probability is in the support.
    """

    means: MomentTarget
    log_base_measure: Array
    is_in_support: Array


def average_statistics(
    family: Family, x: Array, probabilities: Array, recentering: Recentering | None = None
) -> ObservationAverages:
    """Averages t(x) and log h(x) over observations, a block at a time.

    Args:
        family: The family that defines t and h.
        x: Observations, shape ``(n, *event_shape)``.
        probabilities: Normalized weights, shape ``(n,)``.
        recentering: The recentering to apply to ``x``, or None to center ``x`` at its mean.
    """

    def compute_averages(recentering: Recentering, origin: Array) -> tuple[Array, Array]:
        """Returns the averages of t(x) − ``origin`` and of log h(x)."""

        def sum_block(probabilities: Array, x: Array) -> tuple[Array, Array]:
            terms = jax.vmap(lambda x: evaluate_observation(family, x, recentering))(x)
            t, log_h, in_support = terms
            # An out-of-support observation with nonzero weight makes the sum NaN, which avoids a
            # separate validation pass. The derivatives are those of the sum without the NaN.
            is_valid = in_support | (probabilities == 0)
            flagged_terms = probabilities * jnp.where(is_valid, log_h, np.nan)
            deviation_sum = probabilities @ (t - origin[None])
            return deviation_sum, replace_value(probabilities @ log_h, flagged_terms.sum())

        block_size = max(1, _BLOCK_ENTRY_COUNT // family.dim)
        return sum_blocks(sum_block, probabilities, x, block_size)

    zeros = jnp.zeros_like(family.reference)
    if recentering is None:
        uncentered_mean, _ = compute_averages(IDENTITY_RECENTERING, zeros)
        recentering = family.get_recentering(uncentered_mean)
    # Averaging the deviations from a first estimate removes the rounding error of the long sum.
    estimate = lax.stop_gradient(compute_averages(recentering, zeros)[0])
    correction, mean_log_h = compute_averages(recentering, estimate)
    is_in_support = ~jnp.isnan(mean_log_h)
    return ObservationAverages(
        means=MomentTarget(estimate + correction, recentering),
        log_base_measure=jnp.where(is_in_support, mean_log_h, 0),
        is_in_support=is_in_support,
    )


class ExpectedLogDensity(Source):
    """A density p with E_q[log p] = ``fn(η)``, as a source for ``e_project``.

    This is the setting of mean-field inference, and p need not be normalized. ``Solution.value``
    is the negative evidence lower bound, E_q[log q] − E_q[log p]. The status is ``INVALID_INPUT``
    if that is not finite at the last iterate.

    Args:
        fn: A function from the mean parameters η of one member q, shape ``(d,)``, to a scalar.

    Examples:
        >>> normal = ig.families.normal()
        >>> quadratic = ig.ExpectedLogDensity(lambda eta: 3 * eta[0] - eta[1] / 2)
        >>> print(ig.e_project(normal, quadratic).theta)
        [ 3.  -0.5]
    """

    fn: Callable[[Array], Numeric]

    def build_operands(self, family: Family) -> "ExpectedLogDensity":
        return ExpectedLogDensity(build_function_operands(self.fn, "fn"))

    def build_objective(
        self, family: Family, call: CallContext, has_start: bool
    ) -> SourceObjective:
        compute_mean_log_h = functools.partial(compute_expected_log_base_measure, family)

        def compute_mean_log_p(eta: Array) -> Array:
            return validate_scalar_result(self.fn(eta), "fn", eta)

        def compute_value_and_grad(theta: Array) -> tuple[Array, Array]:
            psi, eta = compute_value_and_gradient(family.log_partition, theta)
            mean_log_p, log_p_grad = jax.value_and_grad(compute_mean_log_p)(eta)
            mean_log_h, log_h_grad = jax.value_and_grad(compute_mean_log_h)(theta)
            # `log_p_grad` is with respect to η, and the Jacobian of η in θ is ∇²ψ.
            grad = apply_hessian(family.log_partition, theta, theta - log_p_grad) + log_h_grad
            return dot(theta, eta) - psi + mean_log_h - mean_log_p, grad

        def compute_value(theta: Array) -> Array:
            return compute_value_and_grad(theta)[0]

        def evaluate_result(recentering: Recentering, match: MatchResult) -> tuple[Array, Array]:
            value = call_with_masked_gradient(compute_value, match.converged, match.theta)
            is_invalid = ~jnp.isfinite(compute_value(match.last_iterate))
            return value, select_status([(is_invalid, Status.INVALID_INPUT)], Status.SUCCESS)

        return SourceObjective(
            initial_theta=family.reference,
            build_value_and_grad=lambda recentering: compute_value_and_grad,
            evaluate_result=evaluate_result,
            is_recenterable=False,  # `fn` takes the uncentered η.
        )


def validate_scalar_result(value: Numeric, function_name: str, argument: Array) -> Array:
    """Converts what a user's function returned for ``argument`` to a scalar of the same dtype."""
    result = jnp.asarray(value, argument.dtype)
    hint = "Sum its terms, or use `jax.vmap` for a batch."
    check_scalar_result(result, function_name, argument, hint)
    return result
