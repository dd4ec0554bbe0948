"""The α-connections and their curvature.

With G = ∇²ψ and T = ∇³ψ, the connection is Γ = (1 − α)/2 · G⁻¹T. The fourth derivatives of ψ cancel
in its curvature, which leaves −(1 − α²)/4 times a commutator of G⁻¹T. All tensors are computed in
an orthonormal basis, where G is the identity and its condition number costs no accuracy.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import ArrayFn, ArrayInput
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.numerics.derivatives import apply_hessian, compute_gradient, compute_hessian
from infogeo_jax.numerics.linalg import Cholesky
from infogeo_jax.solvers.affine import AffineSubspace
from infogeo_jax.solvers.null_space import find_null_space, remove_null_component

# Two vectors count as parallel if their angle is below this many machine epsilons, because rounding
# error would determine their plane.
_MIN_ANGLE_EPSILONS = 1e3


class _OrthonormalBasis(NamedTuple):
    """A basis that is orthonormal in the Fisher metric at one point.

    It has a zero vector for each dimension of the metric's null space.

    Attributes:
        psi: ψ as a function of the coordinates in this basis, whose origin is the point.
        vectors: The basis vectors in θ coordinates, as columns, shape ``(d, d)``.
        covectors: The dual basis as rows, shape ``(d, d)``. It maps a vector in θ coordinates to
            its coordinates in this basis.
        is_valid: False if the point has a mask or the orthonormalization failed.
    """

    psi: ArrayFn
    vectors: Array
    covectors: Array
    is_valid: Array

    @classmethod
    def from_point(cls, family: Family, theta: Array) -> "_OrthonormalBasis":
        """Orthonormalizes the linearly independent coordinate directions at ``theta``."""
        psi = family.log_partition
        recentering = family.get_recentering_at(theta)
        centered_theta = recentering.forward(theta)
        whole_family = AffineSubspace.from_offset(family.reference)
        null_space = find_null_space(family, whole_family, 0.0, force_dense=True)
        eta = lax.stop_gradient(compute_gradient(psi, centered_theta))
        is_free = null_space.select_independent(eta)

        def build_local_psi(columns: Array) -> ArrayFn:
            return lambda z: psi(centered_theta + columns @ z)

        def orthonormalize_columns(columns: Array, _: None) -> tuple[Array, None]:
            gram = compute_hessian(build_local_psi(columns), jnp.zeros_like(theta))
            gram += jnp.diag(~is_free)
            return Cholesky.factorize((gram + gram.T) / 2).whiten(columns.T).T, None

        # The second pass factorizes a Gram matrix near the identity, which corrects the rounding
        # error of the first.
        initial_columns = jnp.eye(theta.size, dtype=theta.dtype) * is_free[None]
        columns, _ = lax.scan(orthonormalize_columns, initial_columns, length=2)
        apply_metric = functools.partial(apply_hessian, psi, centered_theta)
        centered_covectors = jax.vmap(apply_metric, in_axes=1)(columns)
        vectors = jax.jacfwd(recentering.backward)(centered_theta) @ columns
        return cls(
            psi=build_local_psi(columns),
            vectors=remove_null_component(null_space, vectors),
            covectors=centered_covectors @ jax.jacfwd(recentering.forward)(theta),
            is_valid=jnp.isfinite(columns).all() & ~domain.is_masked(family, theta).any(),
        )

    def compute_skewness(self) -> Array:
        """Computes the skewness tensor T = ∇³ψ in this basis, shape ``(d, d, d)``."""
        origin = jnp.zeros_like(self.vectors[0])
        return jax.jacfwd(functools.partial(compute_hessian, self.psi))(origin)

    def contract_skewness(self, u: Array, v: Array) -> Array:
        """Computes T(u, v, ·) in this basis without forming T."""
        return jax.jvp(lambda z: apply_hessian(self.psi, z, u), (jnp.zeros_like(u),), (v,))[1]

    def compute_ricci(self, alpha: Array) -> Array:
        """Computes the Ricci tensor of the α-connection in this basis, shape ``(d, d)``."""
        skewness = self.compute_skewness()
        # Omit the terms with i = j, which cancel exactly and may be large enough to hide the rest.
        off_diagonal = 1 - np.eye(len(skewness), dtype=skewness.dtype)
        cross_term = jnp.einsum("jim,kim->jk", off_diagonal[:, :, None] * skewness, skewness)
        partial_traces = off_diagonal @ jnp.einsum("iim->im", skewness)
        trace_term = jnp.einsum("jm,jkm->jk", partial_traces, skewness)
        return _compute_curvature_factor(alpha) * (cross_term - trace_term)


def _compute_curvature_factor(alpha: Array) -> Array:
    """Computes (1 − α²)/4, in factored form so that it does not cancel near α = ±1."""
    return (1 - alpha) * (1 + alpha) / 4


@pointwise(theta="point", alpha="scalar")
def christoffel_symbols(
    family: Family, theta: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the Christoffel symbols of the α-connection, Γ = (1 − α)/2 · (∇²ψ)⁻¹ ∇³ψ.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 1 is the e-connection, 0 the Levi-Civita connection
            and −1 the m-connection. Leading axes broadcast with ``theta``.

    Returns:
        An array of shape ``(..., d, d, d)`` with Γᵏᵢⱼ in θ coordinates at ``[..., k, i, j]``. It is
        NaN where ``theta`` is outside the domain or has a mask, or ``alpha`` is not finite.

    Examples:
        >>> print(ig.christoffel_symbols(ig.families.poisson(), [0.0]))
        [[[0.5]]]
    """
    basis = _OrthonormalBasis.from_point(family, theta)
    skewness, covectors = basis.compute_skewness(), basis.covectors
    symbols = jnp.einsum("kc,cab,ai,bj->kij", basis.vectors, skewness, covectors, covectors)
    return call.mask_result((1 - alpha) / 2 * symbols, basis.is_valid)


@pointwise(theta="point", alpha="scalar")
def riemann_curvature(
    family: Family, theta: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the Riemann curvature tensor of the α-connection, in θ coordinates.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 0 is the Levi-Civita connection, and ±1 are flat.
            Leading axes broadcast with ``theta``.

    Returns:
        An array of shape ``(..., d, d, d, d)`` with (R(∂ᵢ, ∂ⱼ)∂ₖ)ˡ at ``[..., l, i, j, k]``. It is
        NaN where ``theta`` is outside the domain or has a mask, or ``alpha`` is not finite.

    Examples:
        >>> print(f"{ig.riemann_curvature(ig.families.normal(), [0.0, -0.5])[0, 0, 1, 1]:.4f}")
        -1.0000
    """
    basis = _OrthonormalBasis.from_point(family, theta)
    skewness, covectors = basis.compute_skewness(), basis.covectors
    product = jnp.einsum("ajm,mik->aijk", skewness, skewness)
    orthonormal_tensor = _compute_curvature_factor(alpha) * (product - product.swapaxes(1, 2))
    tensor = jnp.einsum(
        "la,abce,bi,cj,ek->lijk", basis.vectors, orthonormal_tensor, covectors, covectors, covectors
    )
    return call.mask_result(tensor, basis.is_valid)


@pointwise(theta="point", alpha="scalar")
def ricci_curvature(
    family: Family, theta: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the Ricci tensor, the trace of the Riemann tensor over its first two axes.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 0 is the Levi-Civita connection, and ±1 are flat.
            Leading axes broadcast with ``theta``.

    Returns:
        Symmetric matrices in θ coordinates, shape ``(..., d, d)``. They are NaN where ``theta`` is
        outside the domain or has a mask, or ``alpha`` is not finite.

    Examples:
        >>> print(f"{ig.ricci_curvature(ig.families.normal(), [0.0, -0.5])[0, 0]:.4f}")
        -0.5000
    """
    basis = _OrthonormalBasis.from_point(family, theta)
    matrix = basis.covectors.T @ basis.compute_ricci(alpha) @ basis.covectors
    return call.mask_result((matrix + matrix.T) / 2, basis.is_valid)


@pointwise(theta="point", alpha="scalar")
def scalar_curvature(
    family: Family, theta: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the scalar curvature, the trace of the Ricci tensor in the Fisher metric.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 0 is the Levi-Civita connection, and ±1 are flat.
            Leading axes broadcast with ``theta``.

    Returns:
        An array of shape ``(...)``. It is NaN where ``theta`` is outside the domain or has a mask,
        or ``alpha`` is not finite.

    Examples:
        >>> print(f"{ig.scalar_curvature(ig.families.normal(), [0.0, -0.5]):.4f}")
        -1.0000
    """
    basis = _OrthonormalBasis.from_point(family, theta)
    return call.mask_result(jnp.trace(basis.compute_ricci(alpha)), basis.is_valid)


@pointwise(theta="point", u="vector", v="vector", alpha="scalar")
def sectional_curvature(
    family: Family, theta: Array, u: Array, v: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the sectional curvature ⟨R(u, v)v, u⟩ / (⟨u, u⟩⟨v, v⟩ − ⟨u, v⟩²).

    The inner products are those of the Fisher metric.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(..., d)``.
        u: Tangent vectors in θ coordinates, shape ``(..., d)``.
        v: Tangent vectors that span the plane together with ``u``, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 0 is the Levi-Civita connection, and ±1 are flat.
            The leading axes of all arguments broadcast.

    Returns:
        An array of shape ``(...)``. It is NaN where ``u`` and ``v`` are linearly dependent in the
        metric, ``theta`` is outside the domain or has a mask, or another argument is not finite.

    Examples:
        >>> normal = ig.families.normal()
        >>> print(f"{ig.sectional_curvature(normal, [0.0, -0.5], [1, 0], [0, 1]):.4f}")
        -0.5000
    """
    basis = _OrthonormalBasis.from_point(family, theta)
    u_magnitude = jnp.abs(basis.covectors) @ jnp.abs(u)
    v_magnitude = jnp.abs(basis.covectors) @ jnp.abs(v)
    u, v = basis.covectors @ u, basis.covectors @ v
    # Gram–Schmidt, twice, because one pass loses orthogonality for nearly parallel vectors.
    for _ in range(2):
        v -= u * (u @ v) / (u @ u)
    min_squared_angle = (_MIN_ANGLE_EPSILONS * np.finfo(u.dtype).eps) ** 2
    is_u_nonzero = u @ u > min_squared_angle * u_magnitude @ u_magnitude
    is_v_nonzero = v @ v > min_squared_angle * v_magnitude @ v_magnitude
    t_uv, t_uu, t_vv = jax.vmap(basis.contract_skewness)(jnp.stack([u, u, v]), jnp.stack([v, u, v]))
    value = _compute_curvature_factor(alpha) * (t_uv @ t_uv - t_uu @ t_vv) / ((u @ u) * (v @ v))
    return call.mask_result(value, basis.is_valid & (is_v_nonzero & is_u_nonzero))
