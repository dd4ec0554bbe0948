"""Maximum-likelihood mixtures of members of one family.

``em.py`` defines the terms ``statistics``, ``sums`` and ``parameters``.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.blocks import map_blocks
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.keys import build_key_operand, decode_key
from infogeo_jax.core.observations import evaluate_observation
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.status import Status, has_converged, select_status
from infogeo_jax.core.validation import check_family, validate_integer, validate_weights
from infogeo_jax.learning.em import (
    BLOCK_SIZE,
    EMIteration,
    EMProblem,
    build_mixture_parameters,
    run_e_step,
)
from infogeo_jax.learning.seeding import choose_seeds
from infogeo_jax.numerics.random import sample_index, sample_uniform
from infogeo_jax.projection.sources import Samples
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.hessian import build_hessian_operator, should_form_hessian
from infogeo_jax.solvers.implicit import attach_implicit_derivative
from infogeo_jax.solvers.loop import LoopResult, minimize_problem
from infogeo_jax.solvers.moment_matching import SATURATED_LOGIT
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.solution import Result

# To save time on large data, the restarts are compared after a coarse fit to a subsample. It has at
# least this many rows, in total and for each parameter, and is used above twice that many rows.
_MIN_SUBSAMPLE_SIZE = 2048
_ROWS_PER_PARAMETER = 8
_COARSE_OPTIONS = SolverOptions(tolerance=1e-2, max_steps=12)
# One restart in this many samples seeds without regard to distance, which favors outliers.
_UNWEIGHTED_SEEDING_PERIOD = 4
# The cap on the default tolerance, for float32 arithmetic, whose accuracy target is loose.
_MAX_DEFAULT_TOLERANCE = 1e-4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Mixture(Result):
    """The result of ``fit_mixture``: a pytree whose fields each have the batch axes first.

    The components are in order of decreasing weight. Where ``converged`` is false, the
    floating-point fields are NaN.

    Attributes:
        weights: The mixing weights, which sum to 1, shape ``(..., k)``.
        thetas: Natural parameters of the components, shape ``(..., k, d)``.
        log_likelihood: The total over the data, shape ``(...)``.
        status: An ``ig.Status`` as int32, shape ``(...)``. It is ``BOUNDARY`` if some outcomes have
            probability 0, or if a component collapsed in every restart. That component then has
            weight 0 and the θ of the first component.
        converged: Whether ``status`` is ``SUCCESS`` or ``BOUNDARY``, shape ``(...)``.
        num_steps: The number of solver steps in the run that gave the result, shape ``(...)``.

    Examples:
        >>> counts = [0, 1, 2, 1, 49, 51]
        >>> mixture = ig.fit_mixture(jax.random.key(0), ig.families.poisson(), counts, 2)
        >>> print("{:.2f} {:.2f}".format(*mixture.weights))
        0.67 0.33
    """

    weights: Array
    thetas: Array
    log_likelihood: Array
    status: Array
    converged: Array
    num_steps: Array


def fit_mixture(
    key: PRNGKey,
    family: Family,
    x: ArrayInput,
    num_components: int,
    *,
    weights: ArrayInput | None = None,
    restarts: int = 8,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Mixture:
    """Fits the mixture Σⱼ πⱼ p(x; θⱼ) by accelerated EM, from several k-means++ initializations.

    The result is the best local maximum of the likelihood among the restarts that keep the most
    components. On large data, the restarts are compared on a subsample.

    Args:
        key: One random key, for the initializations.
        family: The exponential family of the components, of dimension d.
        x: Observations, shape ``(..., n, *event_shape)``. Leading axes are a batch of data sets.
        num_components: The number of components k.
        weights: Frequencies, shape ``(..., n)``, or None for 1 each. An observation of weight 0 is
            ignored whatever its value.
        restarts: The number of initializations.
        tolerance: The estimated distance to the optimum, in the Fisher metric, at which to stop.
            The default depends on the precision.
        max_steps: The step limit, by default 1,000. A step is three EM iterations.

    Returns:
        A ``Mixture`` with ``weights`` of shape ``(..., k)`` and ``thetas`` of shape
        ``(..., k, d)``. Its floating-point fields are NaN where ``status`` is ``INVALID_INPUT``
        (invalid weights, or an observation outside the support), ``NO_SOLUTION`` (every component
        collapsed) or ``NOT_CONVERGED``.

    Raises:
        TypeError: If ``key`` is not one random key, or ``family`` is not a ``Family``.
        ValueError: If the shapes are inconsistent, n is 0, ``family`` has no
            ``sufficient_statistics``, ``num_components`` or ``restarts`` is not a positive integer,
            or ``tolerance`` or ``max_steps`` is invalid.

    Examples:
        >>> counts = [0, 1, 2, 1, 49, 51]
        >>> mixture = ig.fit_mixture(jax.random.key(0), ig.families.poisson(), counts, 2)
        >>> print("{:.2f} {:.2f}".format(*jnp.exp(mixture.thetas[:, 0])))
        1.00 50.00
    """
    check_family(family, is_after_key=True)
    data = Samples(x, weights).build_operands(family)
    _, x_spec = data.x.convert_value()
    dataset_shape = x_spec.shape[-len(data.x.element_shape) :]
    if dataset_shape[:1] == (0,):
        raise ValueError("`x` must hold at least one observation.")
    return apply_formula(
        _fit_mixture,
        family,
        build_key_operand(key),
        data,
        component_count=validate_integer(num_components, "num_components"),
        restart_count=validate_integer(restarts, "restarts"),
        solver_options=SolverOptions.from_arguments(None, tolerance, max_steps),
    )


def _initialize_sums(
    key: PRNGKey,
    statistics: Array,
    probabilities: Array,
    component_count: int,
    is_cost_weighted: Array,
) -> Array:
    """Returns the flattened sums of the clusters around k-means++ seeds.

    The cost is the squared Euclidean distance between standardized statistics.
    """
    pooled_sums = probabilities @ statistics
    deviations = statistics - pooled_sums[None]
    variances = probabilities @ jnp.square(deviations)
    standardized = deviations * jnp.where(variances > 0, lax.rsqrt(variances), 0)[None]
    squared_norms = jnp.square(standardized).sum(1)

    def compute_costs(seeds: Array) -> Array:
        norm_sums = squared_norms[seeds, None] + squared_norms[None]
        return jnp.maximum(norm_sums - 2 * standardized[seeds] @ standardized.T, 0)

    seeds = choose_seeds(key, compute_costs, probabilities, component_count, is_cost_weighted)
    labels = jnp.argmin(compute_costs(seeds), 0)
    is_assigned = labels[None] == jnp.arange(component_count)[:, None]
    sums = (is_assigned * probabilities[None]) @ statistics
    return _smooth_sums(sums, pooled_sums, len(probabilities))


def _smooth_sums(sums: Array, pooled_sums: Array, row_count: int) -> Array:
    """Adds ``pooled_sums / row_count`` to each component, then renormalizes and flattens.

    This pseudo-observation keeps a component from starting on the boundary of the domain.
    """
    return ((sums + pooled_sums[None] / row_count) / (1 + len(sums) / row_count)).ravel()


def _run_restarts(
    family: Family,
    key: PRNGKey,
    statistics: Array,
    probabilities: Array,
    component_count: int,
    restart_count: int,
    call: CallContext,
    solver_options: SolverOptions,
) -> LoopResult:
    """Runs EM from each initialization and returns the best run. The arrays must be constants."""

    def run_em(
        statistics: Array, probabilities: Array, start: Array, solver_options: SolverOptions
    ) -> LoopResult:
        problem = EMProblem(family, statistics, probabilities, start, call)
        return minimize_problem(problem, call.is_valid, call, solver_options)

    parameter_count = component_count * statistics.shape[1]
    subsample_size = max(_MIN_SUBSAMPLE_SIZE, _ROWS_PER_PARAMETER * parameter_count)
    is_subsampled = len(probabilities) > 2 * subsample_size
    restart_data, restart_options = (statistics, probabilities), solver_options
    if is_subsampled:
        # Stratified sampling: one row from each of `subsample_size` intervals of equal probability.
        uniforms = sample_uniform(key, probabilities.dtype, (subsample_size,))
        quantiles = (jnp.arange(subsample_size) + uniforms) / subsample_size
        restart_data = (
            statistics[sample_index(quantiles, probabilities)],
            jnp.full(subsample_size, 1 / subsample_size, probabilities.dtype),
        )
        restart_options = _COARSE_OPTIONS

    def run_restart(index: Array) -> LoopResult:
        is_cost_weighted = (index + 1) % _UNWEIGHTED_SEEDING_PERIOD != 0
        restart_key = jax.random.fold_in(key, index)
        start = _initialize_sums(restart_key, *restart_data, component_count, is_cost_weighted)
        return run_em(*restart_data, start, restart_options)

    runs = jax.vmap(run_restart)(jnp.arange(restart_count))
    # The best run has the lowest loss among those with the most components. A coarse run is
    # eligible without having converged.
    is_eligible = is_subsampled | has_converged(runs.status)
    retained_counts = runs.model.aux.iteration.is_retained.sum(1) * is_eligible
    losses = jnp.where(retained_counts == retained_counts.max(), runs.model.value, np.inf)
    best_index = jnp.argmin(losses)
    best_run = jax.tree.map(lambda x: x[best_index], runs)
    if not is_subsampled:
        return best_run
    # The subsample may lack some outcomes, so its fit is smoothed by a tenth of one of its rows.
    best_sums = best_run.u.reshape(component_count, -1)
    start = _smooth_sums(best_sums, probabilities @ statistics, 10 * subsample_size)
    return run_em(statistics, probabilities, start, solver_options)


class _MixtureEstimate(NamedTuple):
    """A mixture's log weights and centered θs, and its mean log-likelihood without log h."""

    log_weights: Array
    thetas: Array
    log_likelihood: Array


def _attach_mixture_derivatives(
    family: Family, statistics: Array, probabilities: Array, optimum: EMIteration, converged: Array
) -> _MixtureEstimate:
    """Returns ``optimum`` with its implicit derivatives in the data and the family.

    It is a root of the log-likelihood's gradient in u, which holds each component's log weight and
    θ. Unless EM ``converged``, every component is replaced by the family's reference.
    """
    is_retained = jnp.where(converged, optimum.is_retained, True)
    thetas = jnp.where(converged, optimum.parameters[:, 1:], family.reference[None])
    psis = jax.vmap(lax.stop_gradient(family.log_partition))(thetas)
    log_weights = optimum.parameters[:, 0] + psis
    root = jnp.column_stack([jnp.where(converged & is_retained, log_weights, 0), thetas])
    root = lax.stop_gradient(root)

    def evaluate_mixture(u: Array) -> _MixtureEstimate:
        u = u.reshape(root.shape)
        logits = jnp.where(is_retained, u[:, 0], -domain.get_infinity_surrogate(u.dtype))
        log_weights = jax.nn.log_softmax(logits)
        parameters = build_mixture_parameters(family, log_weights, u[:, 1:], is_retained)
        log_likelihood, _ = run_e_step(statistics, probabilities, parameters)
        return _MixtureEstimate(log_weights, u[:, 1:], log_likelihood)

    def estimate_hessian_diagonal(theta: Array, weight: Array) -> Array:
        """Estimates one component's entries from the Fisher matrix of the labeled data."""
        _, apply_fisher = jax.linearize(jax.grad(lax.stop_gradient(family.log_partition)), theta)
        is_dense = AffineSubspace.from_offset(theta).is_dense
        fisher = build_hessian_operator(apply_fisher, jnp.ones_like(theta), is_dense)
        return weight * jnp.append(1, fisher.diagonal)

    weights = jnp.where(converged & is_retained, jnp.exp(log_weights), 0)
    diagonal = lax.stop_gradient(jax.vmap(estimate_hessian_diagonal)(thetas, weights)).ravel()
    solve_hessian = Partial(
        lambda diagonal, hessian, rhs: hessian.solve_least_squares(rhs, diagonal), diagonal
    )
    u = attach_implicit_derivative(
        jax.grad(lambda u: -evaluate_mixture(u).log_likelihood),
        root.ravel(),
        diagonal > 0,
        None if should_form_hessian(root.size, len(probabilities)) else diagonal,
        solve_hessian,
    )
    estimate = evaluate_mixture(u)
    # EM has computed the value already, so only a derivative needs this pass over the data.
    known_value = jnp.where(converged, optimum.log_likelihood, 0)
    return estimate._replace(log_likelihood=replace_value(estimate.log_likelihood, known_value))


def _fit_mixture(
    family: Family,
    key_bits: Array,
    data: Samples,
    *,
    call: CallContext,
    component_count: int,
    restart_count: int,
    solver_options: SolverOptions,
) -> Mixture:
    """Computes ``fit_mixture`` for one batch element."""
    recentering = data.compute_moments(family, call).means.recentering

    def evaluate_block(x: Array) -> tuple[Array, Array, Array]:
        t, log_h, in_support = jax.vmap(lambda x: evaluate_observation(family, x, recentering))(x)
        return jnp.column_stack([jnp.ones_like(log_h), t]), log_h, in_support

    statistics, log_h, in_support = map_blocks(evaluate_block, data.x, BLOCK_SIZE)
    # The status from `compute_moments` is equivalent, but would cost more passes over the data.
    weights, is_valid = validate_weights(data.weights, data.x, in_support)
    probabilities = weights / weights.sum()
    call = dataclasses.replace(call, is_valid=call.is_valid & is_valid)

    if solver_options.tolerance is None:
        tolerance = min(call.accuracy, _MAX_DEFAULT_TOLERANCE)
        solver_options = solver_options._replace(tolerance=tolerance)
    best_run = _run_restarts(
        lax.stop_gradient(family),
        decode_key(key_bits),
        lax.stop_gradient(statistics),
        lax.stop_gradient(probabilities),
        component_count,
        restart_count,
        call,
        solver_options,
    )
    optimum, status, num_steps = save_residuals(
        (best_run.model.aux.iteration, best_run.status, best_run.num_steps)
    )
    status = select_status([(~call.is_valid, Status.INVALID_INPUT)], status)
    converged = has_converged(status)
    estimate = _attach_mixture_derivatives(family, statistics, probabilities, optimum, converged)

    def restore_theta(theta: Array) -> Array:
        """Undoes the recentering, and converts saturated logits and surrogates to ±inf."""
        _, upper_limits = domain.get_statistic_limits(family, theta.dtype)
        is_saturated = (theta == SATURATED_LOGIT) & np.isfinite(upper_limits)
        theta = domain.replace_infinities(family, jnp.where(is_saturated, np.inf, theta))
        return domain.restore_infinities(family, recentering.backward(theta))

    order = jnp.argsort(-lax.stop_gradient(estimate.log_weights))
    # A dropped component takes the θ of the component with the largest weight.
    theta_indices = jnp.where(optimum.is_retained[order], order, order[0])
    thetas = jax.vmap(restore_theta)(estimate.thetas[theta_indices])
    is_on_boundary = (status == Status.SUCCESS) & jnp.isinf(thetas).any()
    log_likelihood = weights.sum() * (estimate.log_likelihood + probabilities @ log_h)
    return Mixture(
        weights=call.mask_result(jnp.exp(estimate.log_weights[order]), converged),
        thetas=call.mask_result(thetas, converged),
        log_likelihood=call.mask_result(log_likelihood, converged),
        status=select_status([(is_on_boundary, Status.BOUNDARY)], status),
        converged=converged,
        num_steps=num_steps,
    )
