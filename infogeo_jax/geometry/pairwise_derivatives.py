"""The derivatives of a table of KL divergences, from the terms that its evaluation saved.

The tangent of KL(p‖q) is (η(q) − η(p))·dq + (p − q)·dη(p), plus a term for the weights of ψ. For a
table that is one matrix product. The entries that cancel are differentiated one by one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative, replace_value
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.sparse_call import call_if_flagged
from infogeo_jax._jax.types import PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.bregman import subtract_means
from infogeo_jax.geometry.kl_tables import PointTerms, compute_finite_kl, map_over_table
from infogeo_jax.numerics.derivatives import (
    apply_hessian,
    compute_gradient,
    compute_value_and_gradient,
)
from infogeo_jax.numerics.reductions import dot

# The accuracy to request of a KL whose error bound is checked separately, so that it is never NaN.
_ANY_ACCURACY = 1e20


class Center(NamedTuple):
    """The point around which a table is expanded if ``is_used``, and otherwise any valid point."""

    theta: Array
    is_used: Array

    def compute_origin(self) -> Array:
        """Returns the point from which θ is measured."""
        return jnp.where(self.is_used, self.theta, 0)


class _Residuals(NamedTuple):
    """The values that the derivatives reuse. Each pair is for the rows, then the columns."""

    table: Array
    is_valid: tuple[Array, ...]
    etas: tuple[Array, ...]
    thresholds: tuple[Array, ...]
    center: Center | None


def _push_forward(function: Callable[[PyTree], PyTree], x: PyTree, x_dot: PyTree) -> PyTree:
    return jax.jvp(function, (x,), (x_dot,))[1]


@custom_jvp
def _attach_mean_derivative(psi: Partial, theta: Array, eta: Array) -> Array:
    """Returns ``eta``, which is ∇ψ(θ) minus a constant, with the derivatives of ∇ψ(θ)."""
    return eta


@_attach_mean_derivative.defjvp
def _attach_mean_derivative_jvp(
    primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    tangent = jax.jvp(compute_gradient, primals[:2], tangents[:2])[1]
    return _attach_mean_derivative(*primals), tangent


def _compute_entry_tangent(
    accuracy: float, psi: Partial, p: Array, q: Array, *tangents: PyTree
) -> Array:
    """Computes the tangent of one KL without its value. A tangent that is None is 0."""
    psi_dot, p_dot, q_dot = tangents
    tangent = jnp.zeros((), p.dtype)
    if p_dot is not None:
        tangent += dot(apply_hessian(psi, p, p - q), p_dot)
    if q_dot is not None:
        tangent += dot(subtract_means(accuracy, psi, p, q), q_dot)
    if psi_dot is not None:
        compute_kl = functools.partial(compute_finite_kl, _ANY_ACCURACY, p.dtype, p=p, q=q)
        tangent += _push_forward(compute_kl, psi, psi_dot)
    return tangent


def _evaluate_potential(center: Center | None, psi: Partial, theta: Array) -> Array:
    """Is ``PointTerms.value`` for one point, with derivatives."""
    if center is None:
        return psi(theta)
    kl = compute_finite_kl(_ANY_ACCURACY, theta.dtype, psi, center.theta, theta)
    return jnp.where(center.is_used, kl, psi(theta))


def _compute_product_tangent(
    residuals: _Residuals, psi: Partial, ps: Array, qs: Array, *tangents: PyTree
) -> Array:
    """Computes the tangent of the table as a matrix product. A tangent that is None is 0."""
    psi_dot, ps_dot, qs_dot = tangents
    origin = 0.0 if residuals.center is None else residuals.center.compute_origin()
    p_offsets, q_offsets = (jax.vmap(lambda theta: theta - origin)(x) for x in (ps, qs))
    row_ones, column_ones = jnp.ones_like(ps[:, 0]), jnp.ones_like(qs[:, 0])
    dot_rows = jax.vmap(dot)

    def multiply_factors(rows: list[Array], columns: list[Array]) -> Array:
        # With every term inside the product, the backward pass reads the cotangent only once.
        return jnp.column_stack(rows) @ jnp.column_stack(columns).T

    def apply_mean_tangents(eta_dots: Array, value_dots: Array | float) -> Array:
        row_terms = dot_rows(eta_dots, p_offsets) - value_dots
        return multiply_factors([row_terms, -eta_dots], [column_ones, q_offsets])

    terms = []
    if ps_dot is not None:
        eta_dots = jax.vmap(functools.partial(apply_hessian, psi))(ps, ps_dot)
        terms.append(apply_mean_tangents(eta_dots, 0.0))
    if qs_dot is not None:
        attach_derivatives = jax.vmap(functools.partial(_attach_mean_derivative, psi))
        p_etas, q_etas = map(attach_derivatives, (ps, qs), residuals.etas)
        terms.append(multiply_factors([row_ones, -p_etas], [dot_rows(q_etas, qs_dot), qs_dot]))
    if psi_dot is not None:

        def evaluate_terms(psi: Partial) -> tuple[Array, ...]:
            potential = functools.partial(_evaluate_potential, residuals.center, psi)
            row_terms = jax.vmap(functools.partial(compute_value_and_gradient, potential))(ps)
            return *row_terms, jax.vmap(potential)(qs)

        p_value_dots, eta_dots, q_value_dots = _push_forward(evaluate_terms, psi, psi_dot)
        terms.append(apply_mean_tangents(eta_dots, p_value_dots) + q_value_dots[None])
    return functools.reduce(jnp.add, terms)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _get_table(accuracy: float, residuals: _Residuals, psi: Partial, ps: Array, qs: Array) -> Array:
    """Returns the saved table, with its derivatives in ``psi`` and the valid points."""
    return residuals.table


def _get_table_jvp(
    accuracy: float, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    residuals, psi, ps, qs = primals
    psi_dot, ps_dot, qs_dot = map(instantiate_tangents, tangents[1:])
    table, (row_thresholds, column_thresholds) = residuals.table, residuals.thresholds

    def differentiate_entry(is_flagged: Array, row: PyTree, column: PyTree) -> Array:
        (p, p_dot), (q, q_dot) = row, column

        def compute_tangent(*args: PyTree) -> Array:
            return _compute_entry_tangent(accuracy, *args).astype(table.dtype)

        return call_if_flagged(is_flagged, compute_tangent, psi, p, q, psi_dot, p_dot, q_dot)

    is_inaccurate = table - row_thresholds[:, None] - column_thresholds[None] < 0
    product = _compute_product_tangent(residuals, psi, ps, qs, psi_dot, ps_dot, qs_dot)
    entries = map_over_table(differentiate_entry)(is_inaccurate, (ps, ps_dot), (qs, qs_dot))
    tangent = jnp.where(is_inaccurate, 0, product.astype(table.dtype)) + entries
    return _get_table(accuracy, *primals), tangent


_get_table.defjvp(_get_table_jvp, symbolic_zeros=True)


def _build_nan_derivatives(table: Array, psi: Partial, ps: Array, qs: Array) -> Array:
    """Returns zeros, whose derivatives are NaN where ``table`` is."""
    # Each sum carries the tangent of a whole array, at the cost of one scalar for each entry.
    weight_sums = [x.sum() for x in jax.tree.leaves(psi) if jnp.issubdtype(x.dtype, jnp.floating)]

    def mask_entry(value: Array, row_sum: Array, column_sum: Array) -> Array:
        inputs = [row_sum, column_sum, *weight_sums]
        return attach_nan_derivative(jnp.zeros_like(value), ~jnp.isnan(value), inputs)

    return lax.cond(
        reduce_any_across_vmap(jnp.isnan(table.sum())),
        lambda: map_over_table(mask_entry)(table, ps.sum(1), qs.sum(1)),
        lambda: jnp.zeros_like(table),
    )


def attach_table_derivatives(
    family: Family,
    table: Array,
    points: tuple[Array, Array],
    terms: tuple[PointTerms, PointTerms],
    thresholds: tuple[Array, Array],
    center: Center | None,
    accuracy: float,
) -> Array:
    """Returns ``table`` with derivatives of every order in ``points`` and in the weights of ψ.

    Args:
        family: The exponential family.
        table: The result of ``compute_kl_table``, shape ``(n, m)``.
        points: The natural parameters of the rows and of the columns, before validation.
        terms: The terms of ``points`` from which ``table`` was computed.
        thresholds: The results of ``compute_thresholds`` for the rows and the columns.
        center: The center of ``terms``, or None if they are those of ψ itself.
        accuracy: The target relative error.
    """

    def substitute_invalid(point: Array, is_valid: Array) -> Array:
        return jnp.where(is_valid, domain.replace_infinities(family, point), family.reference)

    is_valid = tuple(x.is_valid for x in terms)
    etas = tuple(jnp.where(x.is_valid[:, None], x.eta, 0) for x in terms)
    residuals = save_residuals(_Residuals(table, is_valid, etas, thresholds, center))
    thetas = map(jax.vmap(substitute_invalid), points, residuals.is_valid)
    psi = family.log_partition
    differentiable = _get_table(accuracy, residuals, psi, *thetas)
    differentiable += _build_nan_derivatives(residuals.table, psi, *points)
    return replace_value(differentiable, residuals.table)
