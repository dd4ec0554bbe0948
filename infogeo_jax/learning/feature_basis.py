"""An orthonormal basis for a regression's features, in which its coefficients are solved for.

The solve then does not depend on the units or origins of the features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.blocks import fold_blocks, map_blocks, sum_blocks
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.encoding import EncodedArray, decode_array
from infogeo_jax._jax.masked_autodiff import replace_value, substitute_invalid_primal
from infogeo_jax._jax.types import PyTree
from infogeo_jax.core.context import ROUNDING_BY_ITEMSIZE
from infogeo_jax.learning.design_matrix import get_block_size
from infogeo_jax.solvers.hessian import MAX_EXPLICIT_SIZE, InverseHessian
from infogeo_jax.solvers.orthogonalization import (
    estimate_column_errors,
    measure_integers,
    minimize_transform_norm,
    orthogonalize_columns,
)


class FeatureBasis(NamedTuple):
    """The features X in the coordinates u for which the coefficients are ``transform @ u``.

    Attributes:
        features: X @ ``transform``, shape ``(n, p)``. Together with the penalty's rows, its columns
            are orthonormal under the rows' weights, or 0 for a feature that depends on others.
        transform: Shape ``(p, p)``, a constant with columns in the row space of X. None stands for
            the identity where X is too wide to factorize.
        null_basis: Orthonormal columns that X maps to 0, followed by zero columns, or None.
        is_independent: Whether each column of ``features`` is nonzero, shape ``(p,)``.
        norms: The root mean square of each column of X, or 0 where ``transform`` is None.
        is_finite: Whether X is finite. If not, ``features`` is 0.
    """

    features: Array
    transform: Array | None
    null_basis: Array | None
    is_independent: Array
    norms: Array
    is_finite: Array

    @property
    def canceled_magnitudes(self) -> Array:
        """The size of the terms that cancel in each column of ``features``, shape ``(p,)``."""
        return self.norms if self.transform is None else self.norms @ jnp.abs(self.transform)

    def to_coefficients(self, u: Array) -> Array:
        """Converts ``u``, of shape ``(p * d,)``, to the coefficients, of shape ``(p, d)``."""
        u = u.reshape(self.is_independent.size, -1)
        return u if self.transform is None else self.transform @ u


class _ColumnSummary(NamedTuple):
    mean: Array
    gram: Array
    max_integers: Array


def _summarize_columns(features: EncodedArray, probabilities: Array) -> _ColumnSummary:
    """Computes what the factorization needs from the untransformed features, in one pass."""

    def add_block(total: _ColumnSummary, block: PyTree, _: Array, is_new: Array) -> _ColumnSummary:
        x = decode_array(block[0], probabilities.dtype)
        weighted = jnp.where(is_new, block[1], 0)[:, None] * x
        return _ColumnSummary(
            mean=total.mean + weighted.sum(0),
            gram=total.gram + weighted.T @ x,
            max_integers=jnp.maximum(total.max_integers, measure_integers(x).max(0, initial=0)),
        )

    zeros = jnp.zeros(features.shape[1], probabilities.dtype)
    initial = _ColumnSummary(zeros, jnp.outer(zeros, zeros), zeros)
    shards = fold_blocks(add_block, initial, (features, probabilities), get_block_size(zeros.size))
    return _ColumnSummary(shards.mean.sum(0), shards.gram.sum(0), shards.max_integers.max(0))


def _substitute_nonfinite_features(features: EncodedArray, is_finite: Array) -> EncodedArray:
    return jax.tree.map(
        lambda x: substitute_invalid_primal(x, is_finite, jnp.zeros_like(x)), features
    )


def build_feature_basis(
    features: EncodedArray, probabilities: Array, penalty: Array, rounding: float
) -> FeatureBasis:
    """Orthonormalizes the features.

    Args:
        features: Shape ``(n, p)``, in the caller's dtype.
        probabilities: The weights of the rows, which sum to at most 1, shape ``(n,)``.
        penalty: The strength of the ridge penalty, on the scale of ``probabilities``.
        rounding: The relative precision in which the features were given.
    """
    row_count, feature_count = features.shape
    dtype, block_size = probabilities.dtype, get_block_size(feature_count)
    if feature_count > max(row_count, MAX_EXPLICIT_SIZE):
        # A (p, p) matrix would be much larger than the features.
        is_finite = jnp.isfinite(decode_array(features, dtype)).all()
        x = decode_array(_substitute_nonfinite_features(features, is_finite), dtype)
        zeros = jnp.zeros(feature_count, dtype)
        return FeatureBasis(x, None, None, zeros == 0, zeros, is_finite)

    constant_features, probabilities, penalty = lax.stop_gradient(
        (features, probabilities, penalty)
    )
    summary = _summarize_columns(constant_features, probabilities)
    is_finite = jnp.isfinite(summary.gram).all() & jnp.isfinite(penalty)
    mean, gram, penalty = (
        jnp.where(is_finite, x, 0) for x in (summary.mean, summary.gram, penalty)
    )

    def transform_block(block: EncodedArray, transform: Array) -> Array:
        # The large means cancel once, with an error that is the same for every row.
        return (decode_array(block, dtype) - mean[None]) @ transform + (mean @ transform)[None]

    def compute_gram(transform: Array) -> Array:
        def sum_block(probabilities: Array, block: EncodedArray) -> Array:
            x = transform_block(block, transform)
            return (probabilities[:, None] * x).T @ x

        gram = sum_blocks(sum_block, probabilities, constant_features, block_size)
        return gram + penalty * transform.T @ transform

    gram += penalty * np.eye(feature_count, dtype=dtype)
    # Many real directions are below the precision of a 16-bit dtype, so its values count as exact.
    rounding = min(rounding, ROUNDING_BY_ITEMSIZE[4])
    norms = jnp.sqrt(jnp.diagonal(gram))
    errors = estimate_column_errors(norms, summary.max_integers, rounding)
    columns = orthogonalize_columns(gram, compute_gram, errors)
    transform, null_basis = minimize_transform_norm(columns)

    def transform_valid_block(block: EncodedArray) -> Array:
        # The two transforms differ by null vectors, which would only add their rounding errors.
        value = jnp.where(is_finite, transform_block(block, columns.transform), 0)
        return replace_value(transform_block(block, transform), value)

    safe_features = _substitute_nonfinite_features(features, is_finite)
    transformed = map_blocks(transform_valid_block, safe_features, block_size)
    return FeatureBasis(
        transformed, transform, null_basis, columns.is_independent, norms, is_finite
    )


def attach_row_space_derivative(
    basis: FeatureBasis, features: Array, probabilities: Array, coefficients: Array
) -> Array:
    """Adds the first derivative of minimum-norm ``coefficients`` that ``basis.transform`` lacks.

    They are Xᵀα for some α, and the row space of collinear ``features`` X moves with X.
    """
    if basis.transform is None or basis.null_basis is None:
        return coefficients
    constants = basis.features, probabilities[:, None], basis.transform.T @ coefficients

    def compute_alpha(x: Array, weights: Array, rhs: Array) -> Array:
        # The dependent columns leave the others orthonormal only to a few digits.
        alpha = weights * (x @ InverseHessian.factorize((weights * x).T @ x)(rhs))
        return jnp.where(jnp.isfinite(alpha), alpha, 0)

    alpha = lax.cond(
        reduce_any_across_vmap(~basis.is_independent),
        compute_alpha,
        lambda x, *_: jnp.zeros((len(x), coefficients.shape[1]), x.dtype),
        *lax.stop_gradient(constants),
    )
    null_component = basis.null_basis @ (basis.null_basis.T @ (features.T @ alpha))
    return replace_value(coefficients + null_component, coefficients)
