"""The expansions of log det A and of vᵀ A⁻¹ v, from a factor of A⁻¹ and the solution x = A⁻¹ v.

These are the sums of ``matrices.py``, for a step that is linear in A and v, but neither is formed.
With A = (S Sᵀ)⁻¹, the matrix C is S(q)⁻¹ S(p). Unlike kernels, the results are differentiable.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import Numeric
from infogeo_jax.compiler.remainders.composition import expand_smooth
from infogeo_jax.compiler.remainders.elementary import LOG_RULE
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.numerics.linalg import Cholesky, multiply_matrix
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE, sum_vector
from infogeo_jax.numerics.special.elementary import log

# Subnormal numbers are flushed to 0. In these units, the difference of two float32 numbers is not
# subnormal, and their sum does not overflow.
_SMALL_UNIT, _LARGE_UNIT = 2.0**-24, 4.0
_MAX_SMALL_SIZE = 2.0**100  # It is still finite in the small unit.


def _choose_unit(size: Array) -> tuple[Numeric, Numeric]:
    """Returns a power of 2 in which to subtract numbers up to ``size``, and its inverse."""
    if size.dtype == np.float64:
        return 1.0, 1.0
    small, large = (size.dtype.type(x) for x in (_SMALL_UNIT, _LARGE_UNIT))
    unit = jnp.where(size < _MAX_SMALL_SIZE, small, large)
    return unit, jnp.where(size < _MAX_SMALL_SIZE, 1 / small, 1 / large)


# XLA compiles each division that has several uses as a loop of its own. So the derivatives of the
# next two functions multiply by one shared reciprocal.
@custom_jvp
def _compute_quotient(x: Array, y: Array) -> Array:
    return x / y


_compute_quotient.defjvps(
    lambda x_dot, _, x, y: x_dot * (1 / y),
    lambda y_dot, _, x, y: -(x * (1 / y)) * y_dot * (1 / y),
)


@custom_jvp
def _attach_log_gap_derivative(gap: Array, x: Array, y: Array) -> Array:
    """Returns ``gap``, with the derivatives of x / y − 1 − log(x / y)."""
    return gap


_attach_log_gap_derivative.defjvps(
    None,
    lambda x_dot, _, gap, x, y: (x - y) * (1 / y) * x_dot * (1 / x),
    lambda y_dot, _, gap, x, y: (y - x) * (1 / y) * y_dot * (1 / y),
)


def _expand_log_precision(start: Array, end: Array, squares: Array | None = None) -> Expansion:
    """Expands −2 log Sᵢᵢ elementwise, from the positive diagonal of S at p and at q.

    ``squares`` is the squared norm of each column of C − I, by default that of a diagonal C.
    """
    logarithm = expand_smooth(LOG_RULE, log, Expansion.from_pair(end, start))
    squares = jnp.square(_compute_quotient(start - end, end)) if squares is None else squares
    gap = squares + 2 * _attach_log_gap_derivative(-logarithm.get_remainder()[0], start, end)
    difference = 2 * logarithm.difference
    return Expansion(
        -2 * logarithm.end, -2 * logarithm.start, difference, difference + gap, -gap, gap
    )


def _expand_quadratic(start: Array, end: Array, remainder: Array) -> Expansion:
    return Expansion(start, end, end - start, end - start - remainder, remainder, remainder)


class FactoredScalars(NamedTuple):
    """The operands of ``log(A)`` and ``square_over(v, A)``, elementwise.

    Attributes:
        factor: S. The remainders are NaN where it is not positive and finite.
        solutions: Each x, with the shape of ``factor``. There is at least one.
    """

    factor: Array
    solutions: Sequence[Array]

    def compute_logdet(self) -> Array:
        return -2 * log(self.factor)

    def compute_quadratics(self) -> list[Array]:
        return [jnp.square(x / self.factor) for x in self.solutions]

    def expand_to(self, q: Self) -> tuple[Expansion, list[Expansion]]:
        """Returns the expansions of log A and of each v² / A, from this point to ``q``."""
        remainders = []
        for x, y in zip(self.solutions, q.solutions, strict=True):
            unit, inverse_unit = _choose_unit(jnp.maximum(jnp.abs(x), jnp.abs(y)))
            remainder = jnp.square(
                _compute_quotient(x * inverse_unit - y * inverse_unit, q.factor) * unit
            )
            # Masking the result, not the operands, keeps the tests off the loop's critical path.
            is_finite = jnp.isfinite(x) & jnp.isfinite(y) & jnp.isfinite(self.factor)
            remainders.append(jnp.where(is_finite, remainder, np.nan))
        quadratics = list(
            map(_expand_quadratic, self.compute_quadratics(), q.compute_quadratics(), remainders)
        )
        _, inverse_unit = _choose_unit(jnp.maximum(self.factor, q.factor))
        logdet = _expand_log_precision(self.factor * inverse_unit, q.factor * inverse_unit)
        return logdet._replace(start=self.compute_logdet(), end=q.compute_logdet()), quadratics


@custom_jvp
def _sum_whitened_squares(factor: Array, rhs: Array) -> Array:
    """Computes the squared norm of each column of ``factor⁻¹ rhs``."""
    return jnp.square(Cholesky.from_factor(factor).whiten(rhs)).sum(axis=0)


@_sum_whitened_squares.defjvp
def _sum_whitened_squares_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The gradient of this takes two solves, where that of `solve_triangular` takes three.
    factor, rhs = primals
    factor_dot, rhs_dot = tangents
    cholesky = Cholesky.from_factor(factor)
    whitened = cholesky.whiten(rhs)
    lower = np.tri(len(factor), dtype=factor.dtype)
    residual_dot = rhs_dot - multiply_matrix(lower * factor_dot, whitened)
    tangent = 2 * (cholesky.whiten(whitened, transpose=True) * residual_dot).sum(axis=0)
    return _sum_whitened_squares(factor, rhs), tangent


class FactoredMatrix(NamedTuple):
    """The operands of ``logdet(A)`` and ``inverse_quadratic(v, A)``, given by S and by each x.

    Attributes:
        factor: S, shape ``(n, n)``. Its upper triangle is ignored, and its diagonal has any sign.
        solutions: Each x, shape ``(n,)``.
        is_valid_entry: Whether each entry of ``factor`` is valid, or None to skip that test.
            It is applied within a pass that the remainders make anyway.
    """

    factor: Array
    solutions: Sequence[Array]
    is_valid_entry: Array | None = None

    def compute_logdet(self) -> Array:
        logdet = -2 * sum_vector(log(jnp.abs(Cholesky.from_factor(self.factor).diagonal)))
        if self.is_valid_entry is None:
            return logdet
        return jnp.where(self.is_valid_entry.all(), logdet, np.nan)

    def compute_quadratics(self) -> list[Array]:
        return [_sum_whitened_squares(self.factor, x[:, None])[0] for x in self.solutions]

    def expand_to(self, q: Self) -> tuple[Expansion, list[Expansion]]:
        """Returns the expansions of log det A and of each vᵀ A⁻¹ v, from this point to ``q``.

        All remainders take one triangular solve. Their sum is NaN if an operand is invalid.
        """
        size = len(self.factor)
        # Otherwise XLA repeats the work on each column, and on its gradient, for each row.
        materialize = lax.optimization_barrier if size > MAX_UNROLLED_SIZE else lambda x: x
        start, end = (materialize(Cholesky.from_factor(x.factor).diagonal) for x in (self, q))
        # The sign of a column does not change S Sᵀ.
        signs = materialize(lax.stop_gradient(jnp.sign(start) * jnp.sign(end)))
        # The last column of C − I has only its diagonal entry, so the first Δx takes its place. The
        # masks are factors, because XLA vectorizes a product better than a selection.
        pairs = zip(self.solutions, q.solutions, strict=True)
        steps = [materialize(jnp.where(jnp.isfinite(x - y), x - y, np.nan)) for x, y in pairs]
        last_column = np.eye(size, dtype=signs.dtype)[-1] * bool(steps)
        other_columns = np.tri(size, dtype=signs.dtype) * (1 - last_column)
        rhs = (self.factor * signs[None] - q.factor) * other_columns
        for is_valid_entry in jax.tree.leaves([self.is_valid_entry, q.is_valid_entry]):
            rhs = jnp.where(is_valid_entry, rhs, np.nan)
        if steps:
            # A product is faster than padding, but its gradient is a reduction and not a slice.
            padded = jnp.pad(steps[0][:, None], ((0, 0), (size - 1, 0)))
            rhs += replace_value(padded, jnp.outer(steps[0], last_column))
            rhs = jnp.column_stack([rhs, *steps[1:]])
        norms = materialize(_sum_whitened_squares(q.factor, rhs))

        last_square = jnp.square(_compute_quotient(abs(start) - abs(end), abs(end)))
        squares = jnp.where(last_column > 0, last_square, norms[:size])
        logdet = jax.tree.map(sum_vector, _expand_log_precision(abs(start), abs(end), squares))
        remainders = list(norms[size - 1 :])
        quadratics = list(
            map(_expand_quadratic, self.compute_quadratics(), q.compute_quadratics(), remainders)
        )
        return logdet, quadratics
