"""The potentials ψ and φ, natural and mean coordinates, and the Fisher metric in each."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import mark_single_loop, pointwise
from infogeo_jax.core.status import Status
from infogeo_jax.core.validation import validate_integer
from infogeo_jax.numerics.derivatives import apply_hessian, compute_gradient, compute_hessian
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.moment_matching import MatchResult, MomentTarget, match_family


def _evaluate_log_partition(family: Family, theta: Array) -> Array:
    """Evaluates ψ(θ), with ±inf in place of a value that comes from an infinity surrogate."""
    return domain.restore_infinite_value(family, theta, family.log_partition(theta))


def _match_means(family: Family, eta: Array, call: CallContext) -> MatchResult:
    """Solves ∇ψ(θ) = η, to the precision of the argument ``eta`` of the call."""
    return match_family(family, MomentTarget(eta, rounding=call.rounding["eta"]), call)


@pointwise(theta="point")
@mark_single_loop
def log_partition(family: Family, theta: Array) -> Array:
    """Evaluates ψ(θ), the log of the normalizing constant.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        An array of shape ``(...)``. It is NaN where ``theta`` is outside the domain, and may be
        infinite where ``theta`` has an infinite entry that the family allows.

    Examples:
        >>> print(f"{ig.log_partition(ig.families.bernoulli(), [0.0]):.4f}")
        0.6931
    """
    return _evaluate_log_partition(family, theta)


@pointwise(theta="unchecked")
def in_domain(family: Family, theta: Array, *, call: CallContext) -> Array:
    """Tests whether θ is in the natural parameter domain of the family.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``. An entry may be infinite where the family's
            ``boundary`` allows it.

    Returns:
        A boolean array of shape ``(...)``; False where ``theta`` contains NaN.

    Examples:
        >>> print(ig.in_domain(ig.families.exponential(), [[-1.0], [1.0]]))
        [ True False]
    """
    return domain.is_in_domain(family, domain.replace_infinities(family, theta))


@pointwise(theta="point")
def to_mean(family: Family, theta: Array) -> Array:
    """Converts natural parameters to mean parameters, η = ∇ψ(θ) = E[t(x)].

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        Mean parameters, shape ``(..., d)``; NaN where ``theta`` is outside the domain.

    Examples:
        >>> print(ig.to_mean(ig.families.normal(), [2.0, -0.5]))
        [2. 5.]
    """
    return compute_gradient(family.log_partition, theta)


@pointwise(eta="vector")
def to_natural(family: Family, eta: Array, *, call: CallContext) -> Array:
    """Converts mean parameters to natural parameters, by solving ∇ψ(θ) = η.

    To get the status of a failed solve, use ``m_project(family, Moments(eta))``.

    Args:
        family: The exponential family, of dimension d.
        eta: Mean parameters, shape ``(..., d)``.

    Returns:
        Natural parameters, shape ``(..., d)``. An entry is ±inf where its mean equals a limit in
        the family's ``boundary``. They are NaN where ``eta`` is not finite, no member has these
        means, or the solver does not converge.

    Examples:
        >>> print(ig.to_natural(ig.families.normal(), [2.0, 5.0]))
        [ 2.  -0.5]
    """
    match = _match_means(family, eta, call)
    return call.mask_result(domain.restore_infinities(family, match.theta), match.converged)


@pointwise(eta="vector")
def dual_potential(family: Family, eta: Array, *, call: CallContext) -> Array:
    """Computes the Legendre transform of ψ, φ(η) = sup θ·η − ψ(θ).

    Args:
        family: The exponential family, of dimension d.
        eta: Mean parameters, shape ``(..., d)``.

    Returns:
        An array of shape ``(...)``. It is NaN where ``eta`` is not finite, no member has these
        means, or the solver does not converge.

    Examples:
        >>> print(f"{ig.dual_potential(ig.families.bernoulli(), [0.5]):.4f}")
        -0.6931
    """
    psi = family.log_partition
    match = _match_means(family, eta, call)
    theta = match.centered_theta
    assert match.solver_result is not None
    # Linearly dependent means follow from the others, so the value uses those of θ and avoids
    # their rounding error. The derivatives come from `eta` as it was passed.
    consistent_eta = jnp.where(match.solver_result.is_free, eta, compute_gradient(psi, theta))
    value = dot(theta, consistent_eta) - psi(theta)
    differentiable_value = dot(match.theta, eta) - psi(match.theta)
    return call.mask_result(replace_value(differentiable_value, value), match.converged)


@pointwise(theta="point")
def fisher_information(family: Family, theta: Array) -> Array:
    """Computes the Fisher matrix ∇²ψ(θ), which is the covariance of t(x).

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.

    Returns:
        Symmetric matrices, shape ``(..., d, d)``; NaN where ``theta`` is outside the domain.

    Examples:
        >>> print(ig.fisher_information(ig.families.bernoulli(), [0.0]))
        [[0.25]]
    """
    matrix = compute_hessian(family.log_partition, theta)
    return (matrix + matrix.T) / 2


@pointwise(theta="point", v="vector")
def fisher_vector_product(family: Family, theta: Array, v: Array) -> Array:
    """Multiplies ``v`` by the Fisher matrix ∇²ψ(θ) without forming the matrix.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        v: Tangent vectors, shape ``(..., d)``. Leading axes broadcast with ``theta``.

    Returns:
        An array of shape ``(..., d)``; NaN where ``theta`` is outside the domain or ``v`` is not
        finite.

    Examples:
        >>> print(ig.fisher_vector_product(ig.families.bernoulli(), [0.0], [2.0]))
        [0.5]
    """
    return apply_hessian(family.log_partition, theta, v)


@pointwise(eta="vector")
def dual_fisher_information(family: Family, eta: Array, *, call: CallContext) -> Array:
    """Computes ∇²φ(η), the inverse of the Fisher matrix, or its pseudo-inverse if it is singular.

    Args:
        family: The exponential family, of dimension d.
        eta: Mean parameters, shape ``(..., d)``.

    Returns:
        Symmetric matrices, shape ``(..., d, d)``. They are NaN where ``to_natural`` is, and where
        ``eta`` is on the boundary of the set of means.

    Examples:
        >>> print(ig.dual_fisher_information(ig.families.bernoulli(), [0.5]))
        [[4.]]
    """
    match = _match_means(family, eta, call)
    assert match.compute_inverse_fisher is not None  # `match_family` always sets it.
    matrix = match.compute_inverse_fisher()
    return call.mask_result((matrix + matrix.T) / 2, match.status == Status.SUCCESS)


@pointwise(theta="point")
def cumulant(family: Family, theta: Array, order: int) -> Array:
    """Computes ∇ᵏψ(θ), the cumulant tensor of t(x) of order k.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        order: The order k ≥ 0, a static integer. Order 0 gives ψ(θ).

    Returns:
        An array with the leading axes of ``theta`` and then k axes of length d; NaN where ``theta``
        is outside the domain.

    Raises:
        ValueError: If ``order`` is negative or not an integer.

    Examples:
        >>> print(ig.cumulant(ig.families.exponential(), [-1.0], 3))
        [[[2.]]]
    """
    if validate_integer(order, "order", minimum=0) == 0:
        return _evaluate_log_partition(family, theta)
    derivative: ArrayFn = functools.partial(compute_gradient, family.log_partition)
    for _ in range(order - 1):
        derivative = jax.jacfwd(derivative)
    return derivative(theta)
