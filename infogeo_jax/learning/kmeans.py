"""Lloyd's k-means among the members of a family."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.blocks import map_blocks
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.compiler.scalarization.interpreter import call_scalarized
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.keys import build_key_operand, decode_key
from infogeo_jax.core.points import get_point_shape
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.status import Status, select_status
from infogeo_jax.core.validation import check_family, validate_integer
from infogeo_jax.geometry.divergences import compute_kl
from infogeo_jax.geometry.kl_tables import PairwiseTerms, PointTerms, compute_kl_table
from infogeo_jax.learning.centroids import (
    GroupMeans,
    build_member_operands,
    compute_group_means,
    find_centroid,
    validate_kind,
    validate_members,
)
from infogeo_jax.learning.seeding import choose_seeds
from infogeo_jax.solvers.solution import Result

_KINDS = ("m", "e", "jeffreys")
# The number of members that are assigned at once, which bounds the memory of the cost table.
_BLOCK_SIZE = 8192


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Clusters(Result):
    """The result of ``kmeans``: a pytree whose fields each have the batch axes first.

    Where ``converged`` is false, ``centroids`` and ``value`` are NaN and ``labels`` is −1.

    Attributes:
        centroids: Natural parameters of the centroids, shape ``(..., k, d)``.
        labels: The index of each member's nearest centroid, shape ``(..., n)``.
        value: The weighted sum of the members' divergences to their centroids, shape ``(...)``.
        status: An ``ig.Status`` as int32, shape ``(...)``.
        converged: Whether ``status`` is ``SUCCESS``, shape ``(...)``.
        num_steps: The number of iterations that changed a label, shape ``(...)``.

    Examples:
        >>> rates = jnp.log(jnp.array([[1.0], [3.0], [50.0], [70.0]]))
        >>> clusters = ig.kmeans(jax.random.key(0), ig.families.poisson(), rates, 2)
        >>> print(jnp.bincount(clusters.labels))
        [2 2]
    """

    centroids: Array
    labels: Array
    value: Array
    status: Array
    converged: Array
    num_steps: Array


def kmeans(
    key: PRNGKey,
    family: Family,
    thetas: ArrayInput,
    k: int,
    kind: str = "m",
    *,
    weights: ArrayInput | None = None,
    max_steps: int = 2000,
) -> Clusters:
    """Clusters members by Lloyd's algorithm, from k-means++ seeds until no label changes.

    The result is a local minimum, and is differentiated with its labels fixed.

    Args:
        key: One random key, for the seeds. For restarts, use ``jax.vmap`` over keys.
        family: The exponential family, of dimension d.
        thetas: Natural parameters of n members, shape ``(..., n, d)``.
        k: The number of clusters, from 1 to n.
        kind: The divergence, as for ``centroid``: ``"m"``, ``"e"`` or ``"jeffreys"``.
        weights: Nonnegative weights, shape ``(..., n)``, or None for 1 each. A member of weight 0
            does not affect the centroids, whatever its value.
        max_steps: The limit on the number of iterations.

    Returns:
        ``Clusters`` with ``centroids`` of shape ``(..., k, d)`` and ``labels`` of shape
        ``(..., n)``. They are NaN and −1 where ``status`` is ``INVALID_INPUT`` (invalid weights, or
        a member outside the domain), ``NO_SOLUTION`` (a cluster has no centroid) or
        ``NOT_CONVERGED`` (``max_steps`` was reached).

    Raises:
        TypeError: If ``key`` is not one random key, or ``family`` is not a ``Family``.
        ValueError: If the shapes are inconsistent, ``kind`` is unknown, ``k`` exceeds n, or ``k``
            or ``max_steps`` is not a positive integer.

    Examples:
        >>> rates = jnp.log(jnp.array([[1.0], [3.0], [50.0], [70.0]]))
        >>> clusters = ig.kmeans(jax.random.key(0), ig.families.poisson(), rates, 2)
        >>> print("{:.1f} {:.1f}".format(*jnp.exp(clusters.centroids[clusters.labels[::2], 0])))
        2.0 60.0
    """
    check_family(family, is_after_key=True)
    thetas_operand, weights_operand = build_member_operands(family, thetas, weights)
    k = validate_integer(k, "k")
    shape = get_point_shape(family, thetas, "thetas")
    if len(shape) > 1 and shape[-2] < k:
        raise ValueError(f"`k` must be at most the number of members, {shape[-2]}, but is {k}.")
    kind = validate_kind(kind, _KINDS)
    max_steps = validate_integer(max_steps, "max_steps")
    operands = build_key_operand(key), thetas_operand, weights_operand
    return apply_formula(_cluster_members, family, *operands, k=k, kind=kind, max_steps=max_steps)


class _MemberTerms(NamedTuple):
    """The members' terms in the KL tables, which are the same in every iteration.

    Attributes:
        rows: For KL(member‖centroid), or None if the kind is ``"e"``.
        columns: For KL(centroid‖member), or None if the kind is ``"m"``.
    """

    rows: PairwiseTerms | None
    columns: PairwiseTerms | None


class _LloydState(NamedTuple):
    """The state of Lloyd's iteration.

    Attributes:
        num_steps: The number of iterations that changed a label.
        is_active: Whether the labels are still changing.
        is_valid: Whether the input is valid and every centroid so far was found.
        labels: Shape ``(n,)``.
        centroids: Shape ``(k, d)``.
    """

    num_steps: Array
    is_active: Array
    is_valid: Array
    labels: Array
    centroids: Array


def _compute_member_terms(family: Family, kind: str, thetas: Array) -> _MemberTerms:
    terms = PointTerms.from_points(family, thetas)
    return _MemberTerms(
        rows=None if kind == "e" else terms.build_rows(),
        columns=None if kind == "m" else terms.build_columns(),
    )


def _compute_cost_table(
    family: Family, call: CallContext, members: _MemberTerms, centroids: Array
) -> Array:
    """Computes the divergence between each centroid and each member, shape ``(k, n)``."""
    m_costs: Array | int = 0
    e_costs: Array | int = 0
    terms = PointTerms.from_points(family, centroids)
    if members.rows is not None:
        m_costs = compute_kl_table(family, members.rows, terms.build_columns(), call).T
    if members.columns is not None:
        e_costs = compute_kl_table(family, terms.build_rows(), members.columns, call)
    return jnp.add(m_costs, e_costs)


def _update_centroids(
    family: Family,
    thetas: Array,
    weights: Array,
    kind: str,
    call: CallContext,
    labels: Array,
    previous_centroids: Array,
) -> tuple[Array, Array]:
    """Returns the centroids for ``labels``, and whether all were found.

    An empty cluster keeps its previous centroid.
    """

    def update_centroid(means: GroupMeans, previous: Array) -> tuple[Array, Array]:
        is_empty = means.total_weight == 0
        cluster_call = dataclasses.replace(call, is_valid=call.is_valid & ~is_empty)
        theta, is_found = find_centroid(family, means, kind, cluster_call)
        return jnp.where(is_empty, previous, theta), is_found | is_empty

    means = compute_group_means(family, thetas, weights, labels, len(previous_centroids))
    centroids, is_found = jax.vmap(update_centroid)(means, previous_centroids)
    return centroids, is_found.all()


def _run_lloyd_iteration(
    family: Family,
    thetas: Array,
    weights: Array,
    key_bits: Array,
    *,
    call: CallContext,
    k: int,
    kind: str,
    max_steps: int,
) -> _LloydState:
    """Seeds k centroids, and iterates until no label changes. The arrays must be constants."""
    compute_costs = functools.partial(_compute_cost_table, family, call)
    compute_terms = functools.partial(_compute_member_terms, family, kind)
    member_terms = map_blocks(compute_terms, thetas, _BLOCK_SIZE)

    def should_continue(state: _LloydState) -> Array:
        return reduce_any_across_vmap(state.is_active & (state.num_steps < max_steps))

    def take_step(state: _LloydState) -> _LloydState:
        def assign_labels(block: _MemberTerms) -> Array:
            return compute_costs(block, state.centroids).argmin(0)

        labels = map_blocks(assign_labels, member_terms, _BLOCK_SIZE).astype(jnp.int32)
        is_active = state.is_active & (labels != state.labels).any()
        centroids, is_found = _update_centroids(
            family, thetas, weights, kind, call, labels, state.centroids
        )
        is_valid = state.is_valid & (is_found | ~is_active)
        return _LloydState(
            num_steps=state.num_steps + is_active,
            is_active=is_active & is_valid,
            is_valid=is_valid,
            labels=labels,
            centroids=jnp.where(is_active, centroids, state.centroids),
        )

    def compute_seed_costs(indices: Array) -> Array:
        return compute_costs(member_terms, thetas[indices])

    seeds = choose_seeds(decode_key(key_bits), compute_seed_costs, weights / weights.sum(), k)
    initial_state = _LloydState(
        num_steps=jnp.int32(0),
        is_active=call.is_valid,
        is_valid=call.is_valid,
        labels=jnp.full(len(thetas), -1, jnp.int32),
        centroids=thetas[seeds],
    )
    return save_residuals(lax.while_loop(should_continue, take_step, initial_state))


def _cluster_members(
    family: Family,
    key_bits: Array,
    thetas: Array,
    weights: Array | None,
    *,
    call: CallContext,
    k: int,
    kind: str,
    max_steps: int,
) -> Clusters:
    """Computes ``kmeans`` for one batch element."""
    thetas, weights, call = validate_members(family, thetas, weights, call)
    constants = lax.stop_gradient((family, thetas, weights))
    state = _run_lloyd_iteration(
        *constants, key_bits, call=call, k=k, kind=kind, max_steps=max_steps
    )
    failures = [
        (~call.is_valid, Status.INVALID_INPUT),
        (state.is_active, Status.NOT_CONVERGED),
        (~state.is_valid, Status.NO_SOLUTION),
    ]
    converged = state.is_valid & ~state.is_active

    # The loop ran on constants. One more update, with the labels fixed, supplies the derivatives.
    converged_call = dataclasses.replace(call, is_valid=converged)
    differentiable_centroids, _ = _update_centroids(
        family, thetas, weights, kind, converged_call, state.labels, state.centroids
    )
    centroids = replace_value(differentiable_centroids, state.centroids)

    def compute_divergence(theta: Array, centroid: Array) -> Array:
        pairs = []
        if kind != "e":
            pairs.append((theta, centroid))
        if kind != "m":
            pairs.append((centroid, theta))
        return jnp.asarray(sum(compute_kl(family, p, q, call, converged) for p, q in pairs))

    def compute_member_cost(theta: Array, label: Array) -> Array:
        # The `vmap` of a separate precision scope processes the members in chunks.
        return call_scalarized(compute_divergence, theta, centroids[label], dtype=thetas.dtype)

    costs = jax.vmap(compute_member_cost)(thetas, state.labels)
    value = weights @ jnp.where(weights > 0, costs, 0)
    restored_centroids = jax.vmap(lambda theta: domain.restore_infinities(family, theta))(centroids)
    return Clusters(
        centroids=call.mask_result(restored_centroids, converged),
        labels=jnp.where(converged, state.labels, -1),
        value=call.mask_result(value, converged),
        status=select_status(failures, Status.SUCCESS),
        converged=converged,
        num_steps=state.num_steps,
    )
