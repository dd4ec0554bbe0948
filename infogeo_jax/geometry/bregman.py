"""The Bregman divergence of ψ, which is KL(p‖q), with its derivatives of every order.

It is the remainder of ψ's first-order expansion at p, and comes from the remainder rules. Only a ψ
with a primitive that has no rule compiles the quadrature of ``bregman_quadrature.py``.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial
from jax.typing import DTypeLike

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.remainders.expansion import MissingRuleError
from infogeo_jax.geometry import bregman_quadrature, bregman_remainder
from infogeo_jax.numerics.derivatives import apply_hessian, compute_gradient
from infogeo_jax.numerics.reductions import dot


def _compute_value(
    accuracy: float, psi: Partial, p: Array, q: Array, is_active: Array
) -> tuple[Array, bool, Array | None]:
    """Returns KL(p‖q) without a derivative, whether ψ has rules, and ``is_continued``."""

    def apply_rules(psi: Partial, p: Array, q: Array) -> tuple[Array, Array | None]:
        return bregman_remainder.compute_divergence(psi, p, q, accuracy, is_active)

    constants = lax.stop_gradient((psi, p, q))
    try:
        # The conversion drops the parts of each expansion that the remainder does not need.
        value, is_continued = convert_closure(apply_rules, *constants)(*constants)
    except MissingRuleError:
        return bregman_quadrature.compute_divergence(*constants, accuracy, is_active), False, None
    return value, True, save_residuals(is_continued)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _subtract_means(
    has_rules: bool, accuracy: float, psi: Partial, p: Array, q: Array, is_continued: Array | None
) -> Array:
    if has_rules:
        return bregman_remainder.compute_mean_difference(psi, p, q, is_continued)
    return bregman_quadrature.compute_mean_difference(psi, p, q, accuracy)


@_subtract_means.defjvp
def _subtract_means_jvp(
    has_rules: bool, accuracy: float, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    def subtract_directly(psi: Partial, p: Array, q: Array) -> Array:
        return compute_gradient(psi, q) - compute_gradient(psi, p)

    tangent = jax.jvp(subtract_directly, primals[:3], tangents[:3])[1]
    return _subtract_means(has_rules, accuracy, *primals), tangent


def subtract_means(accuracy: float, psi: Partial, p: Array, q: Array) -> Array:
    """Computes η(q) − η(p) without cancellation. The arguments are those of ``compute_bregman``."""
    _, has_rules, is_continued = _compute_value(accuracy, psi, p, q, jnp.asarray(True))
    return _subtract_means(has_rules, accuracy, psi, p, q, is_continued)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _attach_derivatives(
    has_rules: bool,
    accuracy: float,
    psi: Partial,
    p: Array,
    q: Array,
    is_continued: Array | None,
    value: Array,
) -> Array:
    """Returns ``value``, with the derivatives of KL(p‖q)."""
    return value


def _attach_derivatives_jvp(
    has_rules: bool, accuracy: float, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    """Differentiates KL(p‖q), whose gradient is −∇²ψ(p) (q − p) in p and η(q) − η(p) in q."""
    psi, p, q, is_continued, _ = primals
    psi_dot, p_dot, q_dot, *_ = tangents
    tangent = jnp.zeros((), p.dtype)
    if not isinstance(p_dot, SymbolicZero):
        tangent -= dot(apply_hessian(psi, p, q - p), p_dot)
    if not isinstance(q_dot, SymbolicZero):
        tangent += dot(_subtract_means(has_rules, accuracy, psi, p, q, is_continued), q_dot)
    if (psi_dot := instantiate_tangents(psi_dot)) is not None:
        tangent += (
            bregman_remainder.compute_psi_tangent(psi, psi_dot, p, q, is_continued)
            if has_rules
            else bregman_quadrature.compute_psi_tangent(psi, psi_dot, p, q, accuracy)
        )
    return _attach_derivatives(has_rules, accuracy, *primals), tangent


_attach_derivatives.defjvp(_attach_derivatives_jvp, symbolic_zeros=True)


def compute_bregman(
    accuracy: float, dtype: DTypeLike, psi: Partial, p: Array, q: Array, special_value: Array
) -> Array:
    """Computes KL(p‖q) for one pair.

    Args:
        accuracy: The target relative error.
        dtype: The dtype of the result.
        psi: The closure-converted log-partition function.
        p: Finite natural parameters, shape ``(d,)``.
        q: Finite natural parameters, shape ``(d,)``.
        special_value: NaN or inf to return that value, or 0 to compute the divergence.

    Returns:
        A scalar of type ``dtype``. It is NaN if the terms of ψ cancel too much for ``accuracy``.
        The derivative of a NaN is NaN.
    """
    value, has_rules, is_continued = _compute_value(accuracy, psi, p, q, special_value == 0)
    value += lax.stop_gradient(special_value)
    value = _attach_derivatives(has_rules, accuracy, psi, p, q, is_continued, value).astype(dtype)
    # The backward pass reads the saved value, and so does not compute the divergence again.
    return attach_nan_derivative(value, ~jnp.isnan(save_residuals(value.astype(jnp.float32))), [])
