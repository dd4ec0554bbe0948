"""Linear functions of the mean parameters, given as a matrix or as a callable."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import DTypeLike

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.callables import as_callable_pytree
from infogeo_jax._jax.closures import depends_on_argument
from infogeo_jax._jax.precision import call_with_precision
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PyTree, PyTreeDef
from infogeo_jax.core.family import Family
from infogeo_jax.core.operands import Operand, ValidationMode, build_function_operands
from infogeo_jax.solvers.affine import AffineSubspace

# A matrix of shape (..., m, d), or a linear function from one η to a pytree.
type LinearMap = ArrayInput | Callable[[Array], PyTree]


class LinearRows(NamedTuple):
    """The m flattened constraints ``lower ≤ apply_map(η) ≤ upper``.

    Attributes:
        apply_map: The linear map, from shape ``(d,)`` to ``(m,)``.
        apply_transpose: Its transpose, from shape ``(m,)`` to ``(d,)``.
        lower: The lower bounds, shape ``(m,)``.
        upper: The upper bounds, or None for the equalities ``apply_map(η) = lower``.
        unflatten: Converts an array of shape ``(m,)`` to the caller's pytree.
        matrix: The map's matrix, shape ``(m, d)``, or None if it was given as a function.
    """

    apply_map: ArrayFn
    apply_transpose: ArrayFn
    lower: Array
    upper: Array | None
    unflatten: Callable[[Array], PyTree]
    matrix: Array | None

    def build_tilted_subspace(self, source: Array) -> AffineSubspace:
        """Returns the members θ = source + linearᵀλ, with the multipliers λ as coordinates."""
        if self.matrix is not None:
            return AffineSubspace.from_basis(source, self.matrix)
        return AffineSubspace(source, self.apply_transpose, self.lower.size)


def build_linear_operands(linear: LinearMap, family: Family) -> tuple[PyTree, PyTree]:
    """Returns ``linear`` with its arrays as operands, and a pytree of its output's shapes."""
    if callable(linear):
        function = as_callable_pytree(linear, "linear")
        output_shapes = _evaluate_at_zero.eval_shape(function, family.dim, family.compute_dtype)
        return build_function_operands(linear, "linear"), output_shapes
    matrix = as_array(linear, "linear")
    output_shapes = jax.ShapeDtypeStruct(matrix.shape[-2:-1], np.float32)
    return Operand(matrix, "linear", ("m", family.dim)), output_shapes


def build_bound_operands(
    values: PyTree, name: str, output_shapes: PyTree, mode: ValidationMode
) -> PyTree:
    """Wraps the right-hand side of the constraints as operands.

    Args:
        values: The caller's ``target``, ``lower`` or ``upper``.
        name: Which of these it is.
        output_shapes: The shapes of the output of ``linear``, which ``values`` must match.
        mode: ``FINITE`` for a target. ``NOT_NAN`` for a bound, which may be infinite, and may be
            one number for all rows.

    Returns:
        A pytree of ``Operand`` with the structure of ``output_shapes``.
    """
    structure: PyTreeDef
    specs, structure = jax.tree.flatten(output_shapes)
    is_bound = mode is ValidationMode.NOT_NAN
    if is_bound and (np.isscalar(values) or getattr(values, "shape", None) == ()):
        values = structure.unflatten([values] * len(specs))
    # A list may stand for a tuple, and a tuple for a list.
    if type(output_shapes) in (list, tuple) and type(values) in (list, tuple):
        values = type(output_shapes)(values)
    try:
        leaves = structure.flatten_up_to(values)
    except ValueError:
        raise ValueError(
            f"`{name}` must have the pytree structure of the result of `linear`, {structure}, "
            f"but has {jax.tree.structure(values)}."
        ) from None
    operands = [
        Operand(leaf, name, spec.shape, mode, allow_scalar=is_bound or spec.shape == (1,))
        for leaf, spec in zip(leaves, specs, strict=True)
    ]
    return structure.unflatten(operands)


def flatten_rows(
    linear: LinearMap, like: Array, lower: PyTree, upper: PyTree | None = None
) -> LinearRows:
    """Flattens the constraints of one batch element.

    Args:
        linear: A matrix of shape ``(m, d)``, or an affine function of η.
        like: An array with the shape and dtype of η.
        lower: The lower bounds, or the targets of equalities.
        upper: The upper bounds, or None for equalities.
    """
    lower, unflatten = ravel_pytree(lower)
    upper = None if upper is None else ravel_pytree(upper)[0]
    if lower.size == 0:
        raise ValueError("`linear` needs at least one row. For no constraint, pass `onto=None`.")
    if not callable(linear):
        return LinearRows(
            apply_map=lambda eta: linear @ eta,
            apply_transpose=lambda u: u @ linear,
            lower=lower,
            upper=upper,
            unflatten=unflatten,
            matrix=linear,
        )

    def evaluate_flat(eta: Array) -> Array:
        return ravel_pytree(linear(eta))[0].astype(eta.dtype)

    # The constant term of an affine function is moved into the bounds.
    constant, pullback = jax.vjp(evaluate_flat, jnp.zeros_like(like))
    return LinearRows(
        apply_map=lambda eta: evaluate_flat(eta) - constant,
        apply_transpose=lambda u: pullback(u)[0],
        lower=lower - constant,
        upper=None if upper is None else upper - constant,
        unflatten=unflatten,
        matrix=None,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _evaluate_at_zero(function: Partial, dim: int, dtype: DTypeLike) -> PyTree:
    """Evaluates ``function`` at η = 0, for its output shapes, and raises unless it is affine."""

    def evaluate_in_scope(function: Partial) -> PyTree:
        zero = jnp.zeros(dim, dtype)
        # A function is affine if its JVP does not depend on the primal point.
        if depends_on_argument(lambda eta: jax.jvp(function, (eta,), (zero,))[1], zero):
            raise ValueError(
                "`linear` must be a linear function of eta. A variance is not: constrain the "
                "mean and the second moment instead."
            )
        return jax.tree.map(lambda x: x.astype(jnp.float32), function(zero))

    return call_with_precision(evaluate_in_scope, function, dtype=dtype)
