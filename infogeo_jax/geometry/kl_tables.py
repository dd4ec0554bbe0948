"""Tables of KL divergences from one matrix product: KL(p‖q) = φ(η(p)) + ψ(q) − η(p)·q.

The formula also holds for ψ minus its tangent at a center c, with θ measured from c. Its terms are
then KL(p‖c) + KL(c‖q) − (η(p) − η(c))·(q − c), which are small throughout a cluster around c.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from infogeo_jax._jax.control_flow import recompute_flagged, reduce_any_across_vmap
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.compiler.remainders.interpreter import expand_branches
from infogeo_jax.compiler.rounding_error import compute_term_magnitude
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import ValidationMode
from infogeo_jax.core.validation import validate_operand
from infogeo_jax.geometry.bregman import compute_bregman
from infogeo_jax.geometry.bregman_remainder import compute_mean_difference
from infogeo_jax.geometry.divergences import get_mask_signs
from infogeo_jax.geometry.potentials import bound_rounding_error
from infogeo_jax.numerics.derivatives import compute_value_and_gradient
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE, dot, reduce_elementwise

# A remainder rule rounds more often than a direct formula, so its error bound is this much larger.
_REMAINDER_ERROR_FACTOR = 16


def compute_finite_kl(accuracy: float, dtype: DTypeLike, psi: Partial, p: Array, q: Array) -> Array:
    """Computes KL(p‖q) for one valid pair, where an infinity surrogate is a finite number."""
    return compute_bregman(accuracy, dtype, psi, p, q, jnp.zeros((), p.dtype))


def bound_product_error(offset: Array, eta: Array) -> Array:
    """Bounds the rounding error that the products with one row's ``eta`` add to an entry."""
    # An entry has both η·p and η·q, which are equally large wherever the terms cancel.
    return bound_rounding_error(reduce_elementwise(lambda a, b: 2 * jnp.abs(a * b), offset, eta))


class PairwiseTerms(NamedTuple):
    """The parts of a table of KL(p‖q) that depend only on the row p, or only on the column q.

    Attributes:
        theta: The natural parameters, with surrogates for infinite entries, shape ``(n, d)``.
        is_valid: Whether each point is in the domain, shape ``(n,)``.
        factor: The operand of the matrix product, η(p) or q − origin, shape ``(n, d)``.
        term: The potential, φ(η(p)) or ψ(q), shape ``(n,)``.
        error: Each point's contribution to the rounding error bound of an entry, shape ``(n,)``.
    """

    theta: Array
    is_valid: Array
    factor: Array
    term: Array
    error: Array


class PointTerms(NamedTuple):
    """A potential and its gradient at each point of a list, without derivatives.

    Attributes:
        theta: The natural parameters, with surrogates for infinite entries, shape ``(n, d)``.
        is_valid: Whether each point is in the domain, shape ``(n,)``.
        value: ψ(θ), or KL(center‖θ), shape ``(n,)``.
        eta: The gradient of ``value``, shape ``(n, d)``.
        error: A bound on the rounding error of ``value``, shape ``(n,)``.
    """

    theta: Array
    is_valid: Array
    value: Array
    eta: Array
    error: Array

    @classmethod
    def from_points(cls, family: Family, points: Array) -> "PointTerms":
        """Evaluates ψ at ``points``, of shape ``(n, d)``."""
        family, points = lax.stop_gradient((family, points))
        psi = family.log_partition

        def compute_terms(point: Array) -> PointTerms:
            theta, is_valid = validate_operand(family, point, ValidationMode.POINT)
            error = bound_rounding_error(compute_term_magnitude(psi, theta))
            return cls(theta, is_valid, *compute_value_and_gradient(psi, theta), error)

        return jax.vmap(compute_terms)(points)

    def expand_around(self, psi: Partial, center: Array) -> "PointTerms":
        """Evaluates KL(``center``‖·). Raises ``MissingRuleError`` unless the rules cover ψ."""

        def compute_terms(theta: Array) -> tuple[Array, Array, Array]:
            expansion, is_continued = expand_branches(psi, Expansion.from_pair(center, theta))
            value, magnitude = expansion.get_remainder()
            eta = compute_mean_difference(psi, center, theta, is_continued)
            return value, eta, bound_rounding_error(_REMAINDER_ERROR_FACTOR * magnitude)

        return PointTerms(self.theta, self.is_valid, *jax.vmap(compute_terms)(self.theta))

    def build_rows(self, origin: Array | float = 0.0) -> PairwiseTerms:
        """Returns the terms of the first arguments of KL(p‖q), with θ measured from ``origin``."""

        def compute_terms(theta: Array, eta: Array) -> tuple[Array, Array]:
            offset = theta - origin
            return dot(offset, eta), bound_product_error(offset, eta)

        product, product_error = jax.vmap(compute_terms)(self.theta, self.eta)
        error = self.error + product_error
        return PairwiseTerms(self.theta, self.is_valid, self.eta, product - self.value, error)

    def build_columns(self, origin: Array | float = 0.0) -> PairwiseTerms:
        """Returns the terms of the second arguments of KL(p‖q), with θ measured from ``origin``."""
        offset = jax.vmap(lambda theta: theta - origin)(self.theta)
        return PairwiseTerms(self.theta, self.is_valid, offset, self.value, self.error)


def _find_infinite_entries(family: Family, ps: Array, qs: Array) -> Array:
    """Returns for each pair whether q gives probability 0 to outcomes in the support of p."""
    sign_p = jax.vmap(lambda p: get_mask_signs(family, p, p)[0])(ps).astype(jnp.float32)
    sign_q = jax.vmap(lambda q: get_mask_signs(family, q, q)[1])(qs).astype(jnp.float32)
    # The product equals the number of nonzero signs of q only if p matches all of them.
    return sign_p @ sign_q.T < jnp.abs(sign_q).sum(axis=1)[None, :]


def evaluate_direct_table(p: PairwiseTerms, q: PairwiseTerms, dtype: DTypeLike) -> Array:
    """Evaluates φ(η(p)) + ψ(q) − η(p)·q for each pair. It is NaN if either point is invalid."""
    row_term, column_term = (jnp.where(x.is_valid, x.term, jnp.nan) for x in (p, q))
    # Without a barrier, XLA may recompute the terms of a row or column for every entry.
    row_term, column_term = lax.optimization_barrier((row_term, column_term))
    if p.factor.shape[1] <= MAX_UNROLLED_SIZE:
        # Outer products fuse with the rounding, so no table is stored in the working precision.
        factors = zip(*lax.optimization_barrier((p.factor.T, q.factor.T)), strict=True)
        products = sum(row[:, None] * column[None] for row, column in factors)
    else:
        products = p.factor @ q.factor.T
    return (row_term[:, None] + column_term[None] - products).astype(dtype)


def map_over_table(function: Callable[[Array, PyTree, PyTree], Array]) -> Callable[..., Array]:
    """Vectorizes ``function(entry, row, column)`` over a table."""
    return jax.vmap(jax.vmap(function, in_axes=(0, None, 0)), in_axes=(0, 0, None))


def compute_thresholds(terms: PairwiseTerms, call: CallContext) -> Array:
    """Returns a threshold for each point. An entry is inaccurate below the sum of its two."""
    return lax.stop_gradient(terms.error / call.accuracy).astype(call.dtype)


def compute_kl_table(
    family: Family, p: PairwiseTerms, q: PairwiseTerms, call: CallContext
) -> Array:
    """Computes KL(p‖q) for each pair, and recomputes the entries that cancel one by one.

    Args:
        family: The exponential family.
        p: The terms of the n rows.
        q: The terms of the m columns, for the same potential.
        call: Supplies the accuracy and the dtype of the result.

    Returns:
        An array of shape ``(n, m)`` without derivatives; NaN in invalid rows and columns.
    """
    recompute_kl = functools.partial(
        compute_finite_kl, call.accuracy, call.dtype, family.log_partition
    )

    def recompute_if_inaccurate(value: Array, *points: tuple[Array, Array]) -> Array:
        (p, q), thresholds = zip(*points, strict=True)
        return recompute_flagged(value, recompute_kl, p, q, thresholds=thresholds)

    def add_infinite_entries(values: Array) -> Array:
        is_infinite = _find_infinite_entries(family, p.theta, q.theta)
        return values + jnp.where(is_infinite, jnp.inf, 0).astype(call.dtype)

    values = evaluate_direct_table(p, q, call.dtype)
    if family.boundary is not None:
        is_infinite = jax.vmap(lambda q: domain.is_infinite(family, q))(q.theta)
        has_masks = reduce_any_across_vmap(is_infinite)
        values = lax.cond(has_masks, add_infinite_entries, lambda values: values, values)
    rows, columns = ((terms.theta, compute_thresholds(terms, call)) for terms in (p, q))
    return map_over_table(recompute_if_inaccurate)(values, rows, columns)
