"""The log-partition function of a regression, as a function of its flattened coefficients u.

It has a custom JVP, so that the Hessian is one weighted product of the features with themselves.
Computing it column by column would take twice the work.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.blocks import sum_blocks
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.types import ArrayFn, PyTree
from infogeo_jax.numerics.derivatives import compute_hessian, compute_value_and_gradient
from infogeo_jax.solvers.hessian import MAX_EXPLICIT_SIZE

# About this many entries of the features form a block, which stays in the cache while used twice.
_BLOCK_ENTRY_COUNT = 2**17
# With fewer rows, adding a block's product to a (p, p) total would cost more than the product.
_MIN_BLOCK_SIZE = 256


def get_block_size(feature_count: int) -> int:
    """Returns the number of rows in a block of the features."""
    return max(2 ** (_BLOCK_ENTRY_COUNT // feature_count).bit_length(), _MIN_BLOCK_SIZE)


class DesignMatrix(NamedTuple):
    """The rows of a regression, in which row i has θᵢ = offsetᵢ + featuresᵢ @ u.

    Attributes:
        psi: The log-partition function of one row.
        features: Shape ``(n, p)``.
        probabilities: The rows' normalized weights, shape ``(n,)``.
        offset: Shape ``(n, d)``.
    """

    psi: ArrayFn
    features: Array
    probabilities: Array
    offset: Array

    @property
    def coefficient_count(self) -> int:
        return self.features.shape[1] * self.offset.shape[1]

    @property
    def is_dense(self) -> bool:
        """Whether Hessians in the coefficients are formed as matrices."""
        return self.coefficient_count <= MAX_EXPLICIT_SIZE

    def sum_rows(self, sum_block: Callable[..., PyTree], *row_args: Array) -> PyTree:
        """Sums ``sum_block(features, probabilities, offset, *row_args)`` over blocks of rows."""
        return sum_blocks(
            lambda probabilities, block: sum_block(block[0], probabilities, *block[1:]),
            self.probabilities,
            (self.features, self.offset, *row_args),
            get_block_size(self.features.shape[1]),
        )

    def apply_coefficients(self, u: Array) -> Array:
        """Computes θ − offset for each row, shape ``(n, d)``, from ``u`` of shape ``(p * d,)``."""
        return _multiply_coefficients(self.features, u)

    def average_statistics(self, statistics: Array) -> Array:
        """Computes the weighted mean of xᵢ ⊗ tᵢ, flattened, from ``statistics`` t, ``(n, d)``."""

        def sum_block(x: Array, probabilities: Array, offset: Array, t: Array) -> Array:
            return _sum_outer_products(x, probabilities, t)

        return self.sum_rows(sum_block, statistics)


def _multiply_coefficients(x: Array, u: Array) -> Array:
    """Multiplies the features ``x``, shape ``(n, p)``, by ``u`` reshaped to ``(p, d)``."""
    if u.size == x.shape[1]:
        return (x * u[None]).sum(1, keepdims=True)  # XLA's matrix-vector product is slower.
    return x @ u.reshape(x.shape[1], -1)


def _sum_outer_products(x: Array, weights: Array, t: Array) -> Array:
    """Computes Σ wᵢ xᵢ ⊗ tᵢ, flattened, for ``x`` of shape ``(n, p)`` and ``t`` of ``(n, d)``."""
    if t.shape[1] == 1:
        return ((weights[:, None] * t) * x).sum(0)
    return (x.T @ (weights[:, None] * t)).ravel()


def _compute_psi_and_mean(design: DesignMatrix, u: Array) -> tuple[Array, Array]:
    """Computes the weighted mean of ψ(θᵢ) and its gradient in ``u``, in one pass over the rows."""

    def sum_block(x: Array, probabilities: Array, offset: Array) -> tuple[Array, Array]:
        thetas = offset + _multiply_coefficients(x, u)
        psis, etas = jax.vmap(lambda theta: compute_value_and_gradient(design.psi, theta))(thetas)
        return probabilities @ psis, _sum_outer_products(x, probabilities, etas)

    return design.sum_rows(sum_block)


def apply_fisher(design: DesignMatrix, u: Array, v: Array) -> Array:
    """Multiplies ``v`` by the regression's Fisher matrix at ``u``, which is formed if small."""
    if not design.is_dense:
        return jax.jvp(lambda u: _compute_psi_and_mean(design, u)[1], (u,), (v,))[1]

    def sum_block(x: Array, probabilities: Array, offset: Array) -> Array:
        thetas = offset + _multiply_coefficients(x, u)
        hessians = jax.vmap(lambda theta: compute_hessian(design.psi, theta))(thetas)
        scaled = x[:, :, None, None] * (probabilities[:, None, None] * hessians)[:, None]
        return scaled.reshape(len(x), -1).T @ x

    # The sum has the axes (p, d, d, p), and the Fisher matrix needs (p, d, p, d).
    fisher = design.sum_rows(sum_block).reshape(u.size, -1, design.features.shape[1]).swapaxes(1, 2)
    return fisher.reshape(u.size, u.size) @ v


compute_psi_and_mean = custom_jvp(_compute_psi_and_mean)


def _compute_psi_and_mean_jvp(
    primals: tuple[DesignMatrix, Array], tangents: tuple[DesignMatrix, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Uses ``apply_fisher`` for the tangent of u, and plain autodiff for that of the design."""
    design, u = primals
    design_dot, u_dot = tangents
    psi, mean = compute_psi_and_mean(design, u)
    output_dots = jnp.zeros_like(psi), jnp.zeros_like(mean)
    if instantiate_tangents(u_dot) is not None:
        output_dots = mean @ u_dot, apply_fisher(design, u, u_dot)
    if (design_dot := instantiate_tangents(design_dot)) is not None:
        _, dots_from_design = jax.jvp(
            lambda design: _compute_psi_and_mean(design, u), (design,), (design_dot,)
        )
        output_dots = jax.tree.map(jnp.add, output_dots, dots_from_design)
    return (psi, mean), output_dots


compute_psi_and_mean.defjvp(_compute_psi_and_mean_jvp, symbolic_zeros=True)
