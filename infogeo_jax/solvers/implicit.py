"""The derivatives of every solve, by the implicit function theorem.

``lax.custom_root`` computes the same derivatives, but forming a matrix from its linear map
evaluates the whole residual function again for each column.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.trees import merge_lists, partition_list
from infogeo_jax._jax.types import ArrayFn, PyTreeDef
from infogeo_jax.numerics.krylov import LinearOperator, materialize_operator
from infogeo_jax.numerics.linalg import solve_symmetric
from infogeo_jax.solvers.hessian import DenseHessian, MatrixFreeHessian


def attach_implicit_derivative(
    residual: ArrayFn,
    root: Array,
    is_free: Array,
    diagonal: Array | None,
    solve: Partial,
    *,
    should_refine: bool = False,
) -> Array:
    """Returns ``root`` as a differentiable function of the values that ``residual`` closes over.

    Args:
        residual: A function that is 0 at ``root``, with a symmetric Jacobian in the free entries.
        root: The result of a solve, shape ``(k,)``. Its own derivative is ignored.
        is_free: The entries that were solved for, shape ``(k,)``. The others are constant.
        diagonal: An estimate of the Jacobian's diagonal for a matrix-free solve, shape ``(k,)``,
            or None to form the Jacobian as a matrix.
        solve: Maps the Jacobian, as a ``HessianOperator``, and a right-hand side to the solution.
            It runs in a later trace, so it must bind its arrays as arguments of the ``Partial``.
        should_refine: Whether a dense Jacobian gets the ``operator`` of a ``DenseHessian``.
    """
    masked_residual = convert_closure(lambda u: jnp.where(is_free, residual(u), 0), root)
    constants = lax.stop_gradient((is_free, diagonal, solve))
    leaves, treedef = jax.tree.flatten((masked_residual, constants))
    return _get_root(treedef, should_refine, lax.stop_gradient(root), leaves)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _get_root(treedef: PyTreeDef, should_refine: bool, root: Array, leaves: list[Array]) -> Array:
    """Returns ``root``. The other arguments are there for the JVP rule."""
    return root


def _root_jvp(
    treedef: PyTreeDef,
    should_refine: bool,
    primals: tuple[Array, list[Array]],
    tangents: tuple[Array, list[Array]],
) -> tuple[Array, Array]:
    # Calling `_get_root` again makes the root differentiable in the tangent, for higher orders.
    root = _get_root(treedef, should_refine, *primals)
    return root, _compute_root_tangent(treedef, should_refine, root, primals[1], tangents[1])


_get_root.defjvp(_root_jvp, symbolic_zeros=True)


def _compute_root_tangent(
    treedef: PyTreeDef,
    should_refine: bool,
    root: Array,
    leaves: Sequence[Array],
    tangents: Sequence[Array],
) -> Array:
    """Computes −J⁻¹ ṙ, for the residual's Jacobian J and its tangent ṙ at a fixed ``root``."""
    residual, (is_free, diagonal, solve) = treedef.unflatten(leaves)
    has_tangent = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    perturbed_leaves, constant_leaves = partition_list(has_tangent, leaves)
    nonzero_tangents, _ = partition_list(has_tangent, tangents)

    def evaluate_at_root(perturbed_leaves: list[Array]) -> Array:
        merged_leaves = merge_lists(has_tangent, perturbed_leaves, constant_leaves)
        perturbed_residual, _ = treedef.unflatten(merged_leaves)
        return perturbed_residual(root)

    _, rhs = jax.jvp(evaluate_at_root, (perturbed_leaves,), (nonzero_tangents,))
    _, apply_jacobian = jax.linearize(residual, root)

    def apply_free_jacobian(v: Array) -> Array:
        return apply_jacobian(jnp.where(is_free, v, 0))

    if diagonal is None and not should_refine:
        matrix = materialize_operator(apply_free_jacobian, rhs)

        def solve_dense(b: Array) -> Array:
            return solve(DenseHessian(lax.stop_gradient(matrix)), b)

        return -solve_symmetric(matrix, rhs, solve_dense)

    def solve_with_operator(operator: LinearOperator, b: Array) -> Array:
        if diagonal is None:
            return solve(DenseHessian(materialize_operator(operator, root), operator), b)
        return solve(MatrixFreeHessian(operator, diagonal), b)

    return -lax.custom_linear_solve(apply_free_jacobian, rhs, solve_with_operator, symmetric=True)
