"""Products with the inverse of the Fisher matrix, or its pseudo-inverse where it is singular."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax.core.family import Family
from infogeo_jax.numerics.derivatives import compute_gradient
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.hessian import build_hessian_operator
from infogeo_jax.solvers.null_space import find_null_space, remove_null_component


def apply_inverse_fisher(
    family: Family, theta: Array, v: Array, damping: Array, rounding: float
) -> Array:
    """Computes (∇²ψ(θ) + damping · I)⁺ v, by a linear solve in centered coordinates.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(d,)``.
        v: The right-hand side, shape ``(d,)``.
        damping: A scalar ≥ 0.
        rounding: The relative precision of ``v``. If its null-space component is smaller than
            this, ``v`` is treated as lying in the range of the Fisher matrix.

    Returns:
        An array of shape ``(d,)``.
    """
    recentering = family.get_recentering_at(theta)
    whole_family = AffineSubspace.from_offset(theta)
    centered_theta = recentering.forward(theta)
    _, push_forward = jax.linearize(recentering.backward, centered_theta)
    _, pull_back = jax.vjp(recentering.backward, centered_theta)
    compute_mean = functools.partial(compute_gradient, family.log_partition)
    eta, apply_fisher = jax.linearize(compute_mean, centered_theta)
    null_space = find_null_space(family, whole_family, 0.0)
    is_free = (damping > 0) | null_space.select_independent(lax.stop_gradient(eta))

    # Subtracting a null component that is only rounding error would spread that error over all
    # entries, and dominate those of the least probable outcomes. Only its derivative is removed.
    null_component = null_space.project_vector(v)
    is_significant = (damping == 0) & (jnp.abs(null_component).max() > rounding * jnp.abs(v).max())
    derivative_only = null_component - lax.stop_gradient(null_component)
    v -= jnp.where(is_significant, null_component, derivative_only) * (damping == 0)

    def apply_damped_fisher(x: Array) -> Array:
        x = jnp.where(is_free, x, 0)
        return jnp.where(is_free, apply_fisher(x) + damping * pull_back(push_forward(x))[0], 0)

    constant_operator = lax.stop_gradient(convert_closure(apply_damped_fisher, v))
    hessian = build_hessian_operator(constant_operator, jnp.ones_like(v), whole_family.is_dense)
    rhs = jnp.where(is_free, pull_back(v)[0], 0)
    centered_solution = lax.custom_linear_solve(
        apply_damped_fisher, rhs, lambda _, rhs: hessian.solve(rhs, is_free), symmetric=True
    )
    solution = push_forward(centered_solution)
    return jnp.where(damping > 0, solution, remove_null_component(null_space, solution))
