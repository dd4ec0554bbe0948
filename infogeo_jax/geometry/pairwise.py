"""The table of KL divergences between two lists of points."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.equations import get_aval, iterate_equations
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative
from infogeo_jax.compiler.remainders.expansion import MissingRuleError
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import ValidationMode
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.validation import validate_operand
from infogeo_jax.geometry.divergences import compute_kl
from infogeo_jax.geometry.kl_tables import (
    PointTerms,
    bound_product_error,
    compute_kl_table,
    compute_thresholds,
)
from infogeo_jax.geometry.pairwise_derivatives import Center, attach_table_derivatives
from infogeo_jax.numerics.reductions import dot

# Each stage takes seconds to compile, which a small table does not repay. The size of a table is
# its number of entries times that of the largest array in ψ.
_MAX_ENTRYWISE_SIZE = 2**13
_MAX_UNCENTERED_SIZE = 2**16
# Beyond this many entries, a concatenation of both lists of points is slower than two passes.
_MAX_CONCATENATED_SIZE = 2**18
# A point is in a cluster if its KL to the center is within this factor of being inaccurate. Beyond
# that, under 2% of the pairs at that distance from the center are close enough to be recomputed.
_CLUSTER_THRESHOLD_FACTOR = 1e3
# The table is centered if the cluster holds at least this fraction of the valid points.
_MIN_CLUSTER_FRACTION = 0.25


def _get_table_size(family: Family, ps: Array, qs: Array) -> int:
    """Estimates the cost of computing the KL of every pair separately."""
    equations = iterate_equations(jax.make_jaxpr(family.log_partition)(family.reference).jaxpr)
    sizes = [get_aval(var).size for equation in equations for var in equation.outvars]
    return len(ps) * len(qs) * max([family.dim, *sizes])


def _find_center(family: Family, groups: list[PointTerms], accuracy: float) -> Center:
    """Tests whether ``groups[-1]`` clusters around the first valid point of ``groups[0]``."""
    # Unlike a scalar index, an array of indices does not gather a sharded array.
    index = groups[0].is_valid.argmax(keepdims=True)
    center = jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds")[0], groups[0])

    columns = groups[-1]
    products = jax.vmap(lambda theta: dot(theta - center.theta, center.eta))(columns.theta)
    kls = columns.value - center.value - products
    error = columns.error + center.error + bound_product_error(center.theta, center.eta)
    is_close = kls * accuracy < _CLUSTER_THRESHOLD_FACTOR * error
    votes = jnp.where(columns.is_valid, is_close - _MIN_CLUSTER_FRACTION, 0)
    is_used = center.is_valid & (votes.sum() > 0)
    if family.boundary is not None:
        # The terms of a point whose masks differ from those of the center would be infinite.
        def find_mismatches(theta: Array, is_valid: Array) -> Array:
            is_masked = functools.partial(domain.is_masked, family)
            return jnp.float32(is_valid & (is_masked(theta) != is_masked(center.theta)))

        is_used &= sum(jax.vmap(find_mismatches)(x.theta, x.is_valid).sum() for x in groups) == 0
    return Center(jnp.where(is_used, center.theta, family.reference), is_used)


def _center_terms(
    family: Family, groups: list[PointTerms], accuracy: float
) -> tuple[list[PointTerms], Center]:
    """Expands ``groups`` around a center if their points form a cluster."""
    center = _find_center(family, groups, accuracy)

    def select_centered(terms: PointTerms) -> tuple[Array, ...]:
        centered = terms.expand_around(family.log_partition, center.theta)
        return jax.tree.map(functools.partial(jnp.where, center.is_used), centered[2:], terms[2:])

    # `theta` and `is_valid` bypass the branches, which would copy them.
    fields = lax.cond(
        reduce_any_across_vmap(center.is_used),
        lambda: list(map(select_centered, groups)),
        lambda: [terms[2:] for terms in groups],
    )
    return [PointTerms(*x[:2], *y) for x, y in zip(groups, fields, strict=True)], center


def _compute_terms(
    family: Family, ps: Array, qs: Array, accuracy: float, allow_center: bool
) -> tuple[PointTerms, PointTerms, Center | None]:
    """Returns the terms of ``ps`` and of ``qs``, and the center if one was considered."""
    ps, qs = lax.stop_gradient((ps, qs))
    # One list compiles each formula once. On several devices, it would gather sharded points.
    is_concatenated = jax.device_count() == 1 and ps.size + qs.size <= _MAX_CONCATENATED_SIZE
    point_lists = (
        [lax.optimization_barrier(jnp.concatenate([ps, qs]))] if is_concatenated else [ps, qs]
    )
    groups, center = [PointTerms.from_points(family, x) for x in point_lists], None
    if allow_center:
        with contextlib.suppress(MissingRuleError):
            groups, center = _center_terms(family, groups, accuracy)
    p = jax.tree.map(lambda x: x[: len(ps)], groups[0])
    q = jax.tree.map(lambda x: x[len(x) - len(qs) :], groups[-1])
    return p, q, center


def _compute_each_entry(family: Family, ps: Array, qs: Array, call: CallContext) -> Array:
    """Computes the table as ``kl_divergence`` does, without a matrix product."""

    def compute_entry(p: Array, q: Array) -> Array:
        (finite_p, is_p_valid), (finite_q, is_q_valid) = (
            validate_operand(family, x, ValidationMode.POINT) for x in (p, q)
        )
        value = compute_kl(family, finite_p, finite_q, call, is_p_valid & is_q_valid)
        return attach_nan_derivative(value, is_p_valid & is_q_valid, [p, q])

    return jax.vmap(jax.vmap(compute_entry, (None, 0)), (0, None))(ps, qs)


@pointwise(ps="rows", qs="columns")
def pairwise_kl(family: Family, ps: Array, qs: Array, *, call: CallContext) -> Array:
    """Computes the table of KL(psᵢ‖qsⱼ) with one matrix product.

    The entries for which that cancels, and their derivatives, are computed one by one. So both are
    as accurate as those of ``kl_divergence``.

    Args:
        family: The exponential family, of dimension d.
        ps: Natural parameters, shape ``(..., n, d)``.
        qs: Natural parameters, shape ``(..., m, d)``. Leading axes broadcast with ``ps``.

    Returns:
        The divergences in nats, shape ``(..., n, m)``. An entry is inf or NaN where
        ``kl_divergence`` is, so a point outside the domain makes only its own row or column NaN.

    Examples:
        >>> points = [[0.0, -0.5], [2.0, -0.5]]
        >>> print(ig.pairwise_kl(ig.families.normal(), points, points))
        [[0. 2.]
         [2. 0.]]
    """
    size = _get_table_size(family, ps, qs)
    if size <= _MAX_ENTRYWISE_SIZE:
        return _compute_each_entry(family, ps, qs, call)
    constant_family = lax.stop_gradient(family)
    allow_center = size > _MAX_UNCENTERED_SIZE
    p, q, center = _compute_terms(constant_family, ps, qs, call.accuracy, allow_center)
    origin = 0.0 if center is None else center.compute_origin()
    rows, columns = p.build_rows(origin), q.build_columns(origin)
    table = compute_kl_table(constant_family, rows, columns, call)
    thresholds = compute_thresholds(rows, call), compute_thresholds(columns, call)
    return attach_table_derivatives(
        family, table, (ps, qs), (p, q), thresholds, center, call.accuracy
    )
