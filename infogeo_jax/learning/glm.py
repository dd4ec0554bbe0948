"""Generalized linear models. Their coefficients are the θ of another exponential family."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.observations import evaluate_observation
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.status import Status, has_converged, select_status
from infogeo_jax.core.validation import check_family, validate_operand, validate_weights
from infogeo_jax.geometry.density import compute_log_density
from infogeo_jax.learning.coefficients import (
    CoefficientSolution,
    RegressionProblem,
    solve_coefficients,
)
from infogeo_jax.learning.design_matrix import DesignMatrix
from infogeo_jax.learning.feature_basis import (
    FeatureBasis,
    attach_row_space_derivative,
    build_feature_basis,
)
from infogeo_jax.projection.sources import Samples
from infogeo_jax.solvers.null_space import remove_null_component
from infogeo_jax.solvers.options import SolverOptions
from infogeo_jax.solvers.solution import Result


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Regression(Result):
    """The result of ``fit_glm``: a pytree whose fields each have the batch axes first.

    Where ``converged`` is false, the floating-point fields are NaN.

    Attributes:
        coefficients: Shape ``(..., p, d)``. If several fit equally well, those of minimum norm.
            Some are ±inf where ``status`` is ``BOUNDARY``.
        standard_errors: Shape ``(..., p, d)``, or None if p·d > 2,048. That of an infinite
            coefficient is inf.
        covariance: The asymptotic covariance of the flattened coefficients, shape
            ``(..., p * d, p * d)``, or None if p·d > 2,048. It is the pseudo-inverse of the
            Hessian, which includes the penalty, and is NaN in the row and column of an infinite
            coefficient.
        log_likelihood: The total over the data, without the penalty, shape ``(...)``.
        status: An ``ig.Status`` as int32, shape ``(...)``.
        converged: Whether ``status`` is ``SUCCESS`` or ``BOUNDARY``, shape ``(...)``.
        num_steps: The number of solver steps, shape ``(...)``.

    Examples:
        >>> groups = [[1, 0], [1, 0], [1, 1], [1, 1]]
        >>> result = ig.fit_glm(ig.families.poisson(), groups, [1, 3, 5, 7])
        >>> print("{:.4f} {:.4f}".format(*result.standard_errors[:, 0]))
        0.5000 0.5774
    """

    coefficients: Array
    standard_errors: Array | None
    covariance: Array | None
    log_likelihood: Array
    status: Array
    converged: Array
    num_steps: Array


def fit_glm(
    family: Family,
    features: ArrayInput,
    y: ArrayInput,
    weights: ArrayInput | None = None,
    offset: ArrayInput | None = None,
    l2: ArrayInput = 0,
    *,
    solver: optax.GradientTransformation | None = None,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Regression:
    """Fits a generalized linear model with θ = offset + features @ coefficients.

    It maximizes Σ wᵢ log p(yᵢ; θᵢ) − ½·l2·‖coefficients‖².

    Args:
        family: The exponential family of the responses, of dimension d.
        features: The design matrix, shape ``(..., n, p)``. No intercept is added.
        y: The responses, shape ``(..., n, *event_shape)``.
        weights: Frequencies, shape ``(..., n)``, or None for 1 each. A row of weight 0 is ignored
            whatever its values.
        offset: An array that broadcasts to ``(..., n, d)``, or has shape ``(..., n)`` if d is 1.
            None means 0.
        l2: The nonnegative strength of the ridge penalty, shape ``(...)``.
        solver: An optax optimizer to use in place of the safeguarded Newton method.
        tolerance: The length of the Newton step at which to stop, as for ``m_project``.
        max_steps: The step limit. The default is 1,000, or 10,000 if ``solver`` is given.

    Returns:
        A ``Regression`` with ``coefficients`` of shape ``(..., p, d)``. Its floating-point fields
        are NaN where ``status`` is ``INVALID_INPUT`` (a NaN, invalid weights, a negative ``l2`` or
        a response outside the support), ``NO_SOLUTION`` (as for completely separated data) or
        ``NOT_CONVERGED``. Where only some rows are separated, as by a factor level with only zero
        counts, ``status`` is ``BOUNDARY`` and the coefficients that separate them are ±inf.

    Raises:
        TypeError: If ``family`` or ``solver`` has the wrong type.
        ValueError: If the shapes are inconsistent, p is 0, ``family`` has no
            ``sufficient_statistics``, or ``tolerance`` or ``max_steps`` is invalid.

    Examples:
        >>> groups = [[1, 0], [1, 0], [1, 1], [1, 1]]
        >>> result = ig.fit_glm(ig.families.poisson(), groups, [1, 3, 5, 7])
        >>> print("{:.4f} {:.4f}".format(*jnp.exp(result.coefficients[:, 0])))
        2.0000 3.0000
    """
    check_family(family)
    features = as_array(features, "features")
    if features.ndim < 2 or features.shape[-1] == 0:
        raise ValueError(
            f"`features` must have shape (n, p) with p >= 1, but has shape {features.shape}. "
            "For one feature, add an axis with `[:, None]`."
        )
    offset_operand = None if offset is None else _build_offset_operand(family, offset)
    data = Samples(y, weights).build_operands(family)
    operands = (
        Operand(features, "features", ("n", "p"), ValidationMode.UNCHECKED),
        data.replace_unchecked(x=dataclasses.replace(data.x, name="y")),
        offset_operand,
        Operand(l2, "l2", ()),
    )
    solver_options = SolverOptions.from_arguments(solver, tolerance, max_steps)
    return apply_formula(_fit_glm, family, *operands, solver_options=solver_options)


def _build_offset_operand(family: Family, offset: ArrayInput) -> Operand:
    """Wraps ``offset`` as an operand of element shape ``(n, d)``, ``(1, d)`` or ``(d,)``."""
    offset = as_array(offset, "offset")
    if family.dim == 1 and offset.shape[-1:] != (1,):
        offset = offset[..., None]
    element_shape: tuple[int | str, ...] = (family.dim,)
    if offset.ndim > 1:
        element_shape = ("n" if offset.shape[-2] > 1 else 1, family.dim)
    return Operand(offset, "offset", element_shape, ValidationMode.UNCHECKED, allow_scalar=True)


def _compute_covariance(
    basis: FeatureBasis, solution: CoefficientSolution, total_weight: Array
) -> Array:
    """Computes the covariance of the flattened coefficients, as if none were infinite."""
    assert solution.match.compute_inverse_fisher is not None
    transform_columns = jax.vmap(lambda u: basis.to_coefficients(u).ravel(), in_axes=1)
    covariance = transform_columns(transform_columns(solution.match.compute_inverse_fisher()))
    return (covariance + covariance.T) / (2 * total_weight)


def _fit_glm(
    family: Family,
    features: Array,
    data: Samples,
    offset: Array | None,
    l2: Array,
    *,
    call: CallContext,
    solver_options: SolverOptions,
) -> Regression:
    """Computes ``fit_glm`` for one batch element."""
    terms = jax.vmap(lambda y: evaluate_observation(family, y))(data.x)
    weights, has_valid_data = validate_weights(data.weights, data.x, terms.is_in_support)
    has_weight = weights > 0
    offset = jnp.asarray(0 if offset is None else offset, l2.dtype)
    offset = jnp.broadcast_to(offset, (len(features), family.dim))
    offset = jnp.where(has_weight[:, None], offset, family.reference[None])
    validate_offset = jax.vmap(lambda row: validate_operand(family, row, ValidationMode.OFFSET))
    offset, is_valid_offset = validate_offset(offset)

    # Reading the features in the caller's dtype avoids another float64 copy of the whole matrix.
    encoded_features = call.arguments["features"]
    if data.weights is not None:
        encoded_features = jax.tree.map(
            lambda x: jnp.where(has_weight.reshape(-1, *[1] * (x.ndim - 1)), x, 0), encoded_features
        )
    # With normalized weights, the Fisher length of a step does not depend on the size of the data.
    total_weight = weights.sum()
    probabilities, penalty = weights / total_weight, jnp.where(l2 >= 0, l2, 0) / total_weight
    # A row that the offset masks entirely, as an exposure of 0 does, determines no coefficient.
    is_masked = jax.vmap(lambda row: domain.is_masked(family, row))(offset)
    basis_weights = jnp.where(is_masked.all(1), 0, probabilities)
    basis = build_feature_basis(encoded_features, basis_weights, penalty, call.rounding["features"])
    is_valid = basis.is_finite & has_valid_data & (l2 >= 0) & is_valid_offset.all()
    call = dataclasses.replace(call, is_valid=call.is_valid & is_valid)

    design = DesignMatrix(family.log_partition, basis.features, probabilities, offset)
    problem = RegressionProblem(family, basis, design, terms.statistics, penalty, is_masked)
    solution = solve_coefficients(problem, call, solver_options)
    match = solution.match

    is_used = match.converged & has_weight[:, None]
    thetas = jnp.where(is_used, solution.thetas, family.reference[None])
    log_densities = jax.vmap(lambda theta, y: compute_log_density(family, theta, y))(thetas, data.x)
    log_likelihood = weights @ jnp.where(has_weight, log_densities, 0)
    # An infinite log-likelihood means that `offset` masks an observed response.
    is_impossible = match.converged & jnp.isinf(log_likelihood)
    status = select_status([(is_impossible, Status.NO_SOLUTION)], match.status)
    converged = has_converged(status)

    coefficients = basis.to_coefficients(remove_null_component(solution.null_space, match.theta))
    valid_features = jnp.where(basis.is_finite & has_weight[:, None], features, 0)
    coefficients = attach_row_space_derivative(basis, valid_features, basis_weights, coefficients)
    is_infinite = solution.infinite_signs != 0
    coefficients = jnp.where(is_infinite, np.inf * solution.infinite_signs, coefficients)

    standard_errors = covariance = None
    if design.is_dense:
        covariance = _compute_covariance(basis, solution, total_weight)
        variances = jnp.diagonal(covariance).reshape(-1, family.dim)
        # The `where` keeps the derivative of the square root finite at a variance of 0.
        standard_errors = jnp.sqrt(jnp.where(variances > 0, variances, 1)) * (variances > 0)
        standard_errors = jnp.where(is_infinite, np.inf, standard_errors)
        standard_errors = call.mask_result(standard_errors, converged)
        is_finite = ~is_infinite.ravel()
        covariance = call.mask_result(covariance, converged & jnp.outer(is_finite, is_finite))
    return Regression(
        coefficients=call.mask_result(coefficients, converged),
        standard_errors=standard_errors,
        covariance=covariance,
        log_likelihood=call.mask_result(log_likelihood, converged),
        status=status,
        converged=converged,
        num_steps=match.num_steps,
    )
