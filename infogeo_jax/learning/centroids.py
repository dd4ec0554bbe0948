"""The m-, e-, Jeffreys and Fisher–Rao centroids of weighted members."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.blocks import sum_blocks
from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.validation import check_family, validate_operand, validate_weights
from infogeo_jax.geometry.riemannian import compute_squared_distance
from infogeo_jax.numerics.derivatives import compute_gradient, compute_value_and_gradient
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.projection.local import LocalProjection
from infogeo_jax.projection.request import ProjectionRequest
from infogeo_jax.projection.sets.whole_family import minimize_over_family
from infogeo_jax.projection.sources import build_kl_objective
from infogeo_jax.solvers.local_search import ValueAndGradFn
from infogeo_jax.solvers.moment_matching import MomentTarget, match_family
from infogeo_jax.solvers.options import SolverOptions

_KINDS = ("m", "e", "jeffreys", "fisher_rao")
# The number of entries of θ that are processed at once, which bounds the memory of a long sum.
_BLOCK_ENTRY_COUNT = 2**17
# The search starts at the m-centroid, near the optimum, so it needs less than the default limit.
_SEARCH_OPTIONS = SolverOptions(max_steps=200)


def centroid(
    family: Family, thetas: ArrayInput, weights: ArrayInput | None = None, kind: str = "m"
) -> Array:
    """Finds the member c that minimizes a weighted sum of divergences to ``thetas``.

    Args:
        family: The exponential family, of dimension d.
        thetas: Natural parameters of n members, shape ``(..., n, d)``.
        weights: Nonnegative weights, shape ``(..., n)``, or None for 1 each. A member of weight 0
            is ignored whatever its value.
        kind: The objective. ``"m"`` is Σ wᵢ KL(θᵢ‖c), which averages η. ``"e"`` is Σ wᵢ KL(c‖θᵢ),
            which averages θ. ``"jeffreys"`` is the sum of those two. ``"fisher_rao"`` is the
            weighted sum of squared Fisher–Rao distances.

    Returns:
        The natural parameters of c, shape ``(..., d)``. They are NaN if no centroid exists or the
        solver fails, if the weights are negative or sum to 0, or if a member of nonzero weight is
        outside the domain.

    Raises:
        TypeError: If ``family`` is not a ``Family``.
        ValueError: If the shapes are inconsistent or ``kind`` is unknown.

    Examples:
        >>> print(ig.centroid(ig.families.normal(), [[-2.0, -0.5], [2.0, -0.5]]))
        [ 0.  -0.1]
    """
    operands = build_member_operands(family, thetas, weights)
    return apply_formula(_compute_centroid, family, *operands, kind=validate_kind(kind, _KINDS))


def validate_kind(kind: object, kinds: tuple[str, ...]) -> str:
    """Returns ``kind``, and raises a ``ValueError`` unless it is one of ``kinds``."""
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"`kind` must be one of {kinds}, but is {kind!r}.")
    return kind


def build_member_operands(
    family: Family, thetas: ArrayInput, weights: ArrayInput | None
) -> tuple[Operand, Operand | None]:
    """Wraps ``thetas`` and ``weights`` as operands. ``validate_members`` checks their values."""
    check_family(family)
    members = Operand(thetas, "thetas", ("n", family.dim), ValidationMode.UNCHECKED_POINT)
    return members, None if weights is None else Operand(weights, "weights", ("n",))


def validate_members(
    family: Family, thetas: Array, weights: Array | None, call: CallContext
) -> tuple[Array, Array, CallContext]:
    """Validates the weighted members of one batch element.

    Returns:
        ``thetas`` with the reference in place of each invalid row, the weights, and ``call``. That
        is marked invalid if the weights are, or if an invalid row has nonzero weight.
    """
    validate_member = jax.vmap(lambda theta: validate_operand(family, theta, ValidationMode.POINT))
    thetas, is_in_domain = validate_member(thetas)
    weights, is_valid = validate_weights(weights, thetas, is_in_domain)
    thetas = jnp.where(is_in_domain[:, None], thetas, family.reference[None])
    return thetas, weights, dataclasses.replace(call, is_valid=call.is_valid & is_valid)


def _compute_centroid(
    family: Family, thetas: Array, weights: Array | None, *, call: CallContext, kind: str
) -> Array:
    """Computes ``centroid`` for one batch element."""
    thetas, weights, call = validate_members(family, thetas, weights, call)
    if len(thetas) == 0:
        return call.mask_result(family.reference)
    means = jax.tree.map(lambda x: x[0], compute_group_means(family, thetas, weights))
    members = thetas, weights / weights.sum()
    theta, is_found = find_centroid(family, means, kind, call, members)
    return call.mask_result(domain.restore_infinities(family, theta), is_found)


class GroupMeans(NamedTuple):
    """The weighted means of a group of members.

    Attributes:
        total_weight: The sum of the members' weights.
        theta: The mean θ. An entry is masked if any member of nonzero weight masks it, and NaN if
            members mask it with opposite signs.
        uncentered_eta: The mean η, which determines the recentering.
        centered_eta: The mean η in that recentering, which is accurate far from the origin.
    """

    total_weight: Array
    theta: Array
    uncentered_eta: Array
    centered_eta: Array


def compute_group_means(
    family: Family,
    thetas: Array,
    weights: Array,
    labels: Array | None = None,
    group_count: int = 1,
) -> GroupMeans:
    """Computes the weighted means of each group, a block of members at a time.

    Args:
        family: The members' family.
        thetas: The members, shape ``(n, d)``.
        weights: Their weights, shape ``(n,)``.
        labels: The group index of each member, shape ``(n,)``, or None for a single group.
        group_count: The number of groups.

    Returns:
        The means, each with a leading axis of length ``group_count``. An empty group's are 0.
    """
    group_indices = jnp.zeros(len(thetas), jnp.int32) if labels is None else labels
    block_size = max(group_count, _BLOCK_ENTRY_COUNT // family.dim)

    def sum_groups(function: Callable[..., Array], *row_args: Array) -> Array:
        """Computes the weighted sum of ``function(theta, *row_args)`` over each group."""

        def sum_block(weights: Array, block: tuple[Array, ...]) -> Array:
            block_indices, *block_args = block
            values = jax.vmap(function)(*block_args)
            if labels is None:
                return (weights @ values)[None]
            return jax.ops.segment_sum(weights[:, None] * values, block_indices, group_count)

        return sum_blocks(sum_block, weights, (group_indices, thetas, *row_args), block_size)

    total_weight = sum_groups(lambda theta: jnp.ones_like(theta[:1]))

    def average_groups(function: Callable[..., Array], *row_args: Array) -> Array:
        return sum_groups(function, *row_args) / jnp.where(total_weight > 0, total_weight, 1)

    def is_signed_infinity(sign: int, theta: Array) -> Array:
        return domain.is_infinite(family, theta) & (sign * theta > 0)

    mean_theta = average_groups(lambda x: jnp.where(domain.is_infinite(family, x), 0, x))
    if family.boundary is not None:
        for sign in (-1, 1):
            is_masked = average_groups(functools.partial(is_signed_infinity, sign)) > 0
            infinities = jnp.full_like(mean_theta, sign * np.inf)
            surrogates = jax.vmap(lambda theta: domain.replace_infinities(family, theta))(
                infinities
            )
            # The pass for +inf conflicts with any entry that the pass for −inf has masked.
            has_conflict = mean_theta == -domain.get_infinity_surrogate(mean_theta.dtype)
            masks = jnp.where(has_conflict, np.nan, surrogates)
            mean_theta = jnp.where(is_masked, masks, mean_theta)

    uncentered_eta = average_groups(lambda theta: compute_gradient(family.log_partition, theta))

    def compute_centered_eta(theta: Array, group_index: Array) -> Array:
        recentering = family.get_recentering(uncentered_eta[group_index])
        return compute_gradient(family.log_partition, recentering.forward(theta))

    centered_eta = uncentered_eta
    if family.recenter is not None:
        centered_eta = average_groups(compute_centered_eta, group_indices)
    return GroupMeans(total_weight[:, 0], mean_theta, uncentered_eta, centered_eta)


def find_centroid(
    family: Family,
    means: GroupMeans,
    kind: str,
    call: CallContext,
    members: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Finds the centroid of one group.

    Args:
        family: The members' family.
        means: The group's means, which determine every kind of centroid but ``"fisher_rao"``.
        kind: As for ``centroid``.
        call: The call context.
        members: For ``"fisher_rao"``, the θs of shape ``(n, d)`` and their normalized weights.

    Returns:
        The centroid, with infinity surrogates for its masks, and whether it was found.
    """
    has_e_centroid = domain.is_in_domain(family, means.theta)
    e_centroid = jnp.where(has_e_centroid, means.theta, family.reference)
    if kind == "e":
        return e_centroid, has_e_centroid

    target = MomentTarget(means.centered_eta, family.get_recentering(means.uncentered_eta))
    match = match_family(family, target, call, anchor=domain.replace_masks(family, e_centroid))
    m_centroid = match.theta
    if kind == "m":
        return m_centroid, match.converged

    # If the members differ in their masks, every candidate is infinitely far from one of them.
    is_feasible = match.converged & ~domain.is_missing_mask(family, e_centroid, m_centroid)
    is_feasible = has_e_centroid & is_feasible
    call = dataclasses.replace(call, is_valid=call.is_valid & is_feasible)
    if kind == "jeffreys":
        build_objective = functools.partial(
            _build_jeffreys_objective, family, e_centroid, m_centroid
        )
    else:
        assert members is not None
        build_objective = functools.partial(_build_fisher_rao_objective, family, *members, call)
    request = ProjectionRequest(family, start=None, call=call, solver_options=_SEARCH_OPTIONS)
    projection = LocalProjection(
        request, family.get_recentering_at, build_objective, is_e_projection=True
    )
    minimum, _ = minimize_over_family(projection, lax.stop_gradient(m_centroid))
    return minimum.theta, minimum.converged


def _build_jeffreys_objective(
    family: Family, e_centroid: Array, m_centroid: Array, recentering: Recentering
) -> ValueAndGradFn:
    """Builds KL(c‖e_centroid) + KL(m_centroid‖c), up to a constant, in the centered θ of c.

    That differs by a constant from the members' mean Jeffreys divergence to c.
    """
    mean_eta = compute_gradient(family.log_partition, recentering.forward(m_centroid))
    evaluate_kl = build_kl_objective(family, recentering.forward(e_centroid))

    def compute_value_and_grad(theta: Array) -> tuple[Array, Array]:
        psi, eta = compute_value_and_gradient(family.log_partition, theta)
        kl, kl_grad = evaluate_kl(theta)
        return kl + psi - dot(theta, mean_eta), kl_grad + eta - mean_eta

    return compute_value_and_grad


def _build_fisher_rao_objective(
    family: Family,
    thetas: Array,
    probabilities: Array,
    call: CallContext,
    recentering: Recentering,
) -> ValueAndGradFn:
    """Builds half the mean squared distance from ``thetas`` to c, in the centered θ of c."""

    def compute_value(theta: Array) -> Array:
        # A member of weight 0 is replaced by `theta`, so that its geodesic cannot fail.
        centered_thetas = jax.vmap(recentering.forward)(thetas)
        endpoints = jnp.where(probabilities[:, None] > 0, centered_thetas, theta[None])
        squared_distances, converged = jax.vmap(
            lambda endpoint: compute_squared_distance(family, theta, endpoint, call)
        )(endpoints)
        return probabilities @ jnp.where(converged, squared_distances, np.nan) / 2

    return jax.value_and_grad(compute_value)
