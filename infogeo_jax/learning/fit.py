"""Maximum likelihood, which is the m-projection of the data."""

import dataclasses

import jax.numpy as jnp
import optax
from jax import Array

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.status import Status
from infogeo_jax.core.validation import validate_weights
from infogeo_jax.projection.project import build_projection_operands, solve_m_projection
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sources import Samples
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.solution import Solution

# With more coordinates than this, the covariance would cost far more than the fit.
MAX_COVARIANCE_SIZE = 2048


def fit(
    family: Family,
    x: ArrayInput,
    weights: ArrayInput | None = None,
    onto: Set | None = None,
    *,
    start: ArrayInput | None = None,
    solver: optax.GradientTransformation | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Finds the member that maximizes the log-likelihood Σ wᵢ log p(xᵢ; θ).

    This is the m-projection of ``Samples(x, weights)``, with a log-likelihood and a covariance.

    Args:
        family: The exponential family, of dimension d.
        x: Observations, shape ``(..., n, *event_shape)``. Leading axes are a batch of data sets.
            A DataFrame's rows are observations, so a scalar family gets one fit for each column.
        weights: Frequencies, shape ``(..., n)``, or None for 1 each. An observation of weight 0 is
            ignored whatever its value.
        onto: A set to restrict the fit to, as for ``m_project``, or None for the whole family.
        start: An initial guess for θ, shape ``(..., d)``.
        solver: An optax optimizer to use in place of the safeguarded Newton method.
        tolerance: The length of the Newton step at which to stop, as for ``m_project``.
        max_steps: The step limit. The default is 1,000, or 10,000 if ``solver`` is given.

    Returns:
        A ``Solution`` with ``theta`` of shape ``(..., d)``, the total ``log_likelihood`` of shape
        ``(...)``, and the asymptotic ``covariance`` of the k flattened ``coordinates``, shape
        ``(..., k, k)``. The standard errors are the square roots of its diagonal. The covariance
        is None if the coordinates are multipliers or k > 2,048, and NaN where ``status`` is
        ``BOUNDARY``. All three are NaN where ``status`` is ``INVALID_INPUT`` (invalid weights, or
        an observation outside the support), ``NO_SOLUTION`` (degenerate data) or
        ``NOT_CONVERGED``.

    Raises:
        TypeError: If ``family``, ``onto`` or ``solver`` has the wrong type.
        ValueError: If the shapes are inconsistent, ``family`` has no ``sufficient_statistics``,
            ``tolerance`` or ``max_steps`` is invalid, or ``start`` is given with a ``Curved`` set.

    Examples:
        >>> gamma = ig.families.gamma()
        >>> print(f"{gamma.to_params(ig.fit(gamma, [1, 2, 3, 6]).theta)['concentration']:.4f}")
        2.6210
    """
    solver_options = SolverOptions.from_arguments(solver, tolerance, max_steps)
    operands = build_projection_operands(family, Samples(x, weights), onto, start)
    return apply_formula(_fit_dataset, family, *operands, solver_options=solver_options)


def _fit_dataset(
    family: Family,
    data: Samples,
    onto: Set,
    start: Array | None,
    *,
    call: CallContext,
    solver_options: SolverOptions,
) -> Solution:
    """Computes ``fit`` for one batch element."""
    solution, match, mean_loss = solve_m_projection(family, data, onto, start, call, solver_options)
    weights, _ = validate_weights(data.weights, data.x)
    total_weight = jnp.where(match.converged, weights.sum(), 1)
    covariance = None
    coordinate_count = optax.tree.size(match.coordinates)
    if match.compute_inverse_fisher is not None and coordinate_count <= MAX_COVARIANCE_SIZE:
        covariance = match.compute_inverse_fisher() / total_weight
        is_success = match.status == Status.SUCCESS
        covariance = call.mask_result((covariance + covariance.T) / 2, is_success)
    log_likelihood = call.mask_result(-total_weight * mean_loss, match.converged)
    return dataclasses.replace(solution, log_likelihood=log_likelihood, covariance=covariance)
