"""Fisher–Rao distances, and the geodesics and parallel transport of every α-connection.

Tangent vectors are in θ coordinates. A result has a relative error of at most 1e-6, or is NaN.
It is also NaN at a point with a mask, which lies on the boundary of the manifold.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.custom_derivatives import custom_jvp, instantiate_tangents
from infogeo_jax._jax.jacobians import call_with_jacobian_rule
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayInput, PyTree
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.core.pointwise import pointwise
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.geometry.alpha_divergences import safe_sqrt
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.solvers.geodesics import outputs
from infogeo_jax.solvers.geodesics.grading import MeshGrading
from infogeo_jax.solvers.geodesics.interpolation import (
    estimate_interpolation_error,
    interpolate_rows,
)
from infogeo_jax.solvers.geodesics.manifold import Manifold
from infogeo_jax.solvers.geodesics.refinement import (
    MAX_RELATIVE_ERROR,
    OutputSpec,
    get_chunk_size,
    solve_boundary_value_problem,
)
from infogeo_jax.solvers.geodesics.shooting import solve_initial_value_problem

# The number of entries that the mesh grading occupies at the end of a solver's result.
_GRADING_SIZE = len(MeshGrading._fields)
# The solver's tolerance for each `call.accuracy`: that of float64 results and of float32 results.
_TOLERANCE_BY_ACCURACY = {1e-9: 1e-8, 1e-6: 1e-7}
# A family that computes in float32 cannot reach those tolerances.
_FLOAT32_COMPUTE_TOLERANCE = 1e-3


class _CenteredPair(NamedTuple):
    """The endpoints of a geodesic, recentered at their midpoint.

    ``is_valid`` is whether both are in the domain and free of masks. It ignores the other arguments
    of the call, because a dependence on them would repeat the solve across their batch axes.
    """

    recentering: Recentering
    p: Array
    q: Array
    is_valid: Array


def _center_pair(family: Family, p: Array, q: Array) -> _CenteredPair:
    """Recenters p and q, and checks that a geodesic can join them."""

    def is_interior(theta: Array) -> Array:
        return domain.is_in_domain(family, theta) & ~domain.is_masked(family, theta).any()

    recentering = family.get_recentering_at((p + q) / 2)
    is_valid = jnp.stack([is_interior(p), is_interior(q)]).all()
    return _CenteredPair(recentering, recentering.forward(p), recentering.forward(q), is_valid)


def _get_tolerance(call: CallContext) -> float:
    """Returns the relative tolerance of the geodesic solvers for this call."""
    return _TOLERANCE_BY_ACCURACY.get(call.accuracy, _FLOAT32_COMPUTE_TOLERANCE)


def _solve_geodesic(
    spec: OutputSpec,
    tolerance: float,
    is_active: Array,
    manifold: Manifold,
    p: Array,
    q: Array,
    alpha: Array,
    *output_args: Array,
) -> Array:
    """Calls ``solve_boundary_value_problem`` differentiably; NaN unless ``is_active``."""
    template = jnp.zeros(spec.size + _GRADING_SIZE, p.dtype)
    solve = functools.partial(solve_boundary_value_problem, spec, tolerance)
    args = (manifold, p, q, alpha, *output_args)
    return call_with_jacobian_rule(solve, template, get_chunk_size(p.size), is_active, *args)


def _integrate_geodesic(
    manifold: Manifold, p: Array, v: Array, alpha: Array, is_active: Array, call: CallContext
) -> Array:
    """Calls ``solve_initial_value_problem`` differentiably; NaN unless ``is_active``."""
    # The tolerance applies to each step, and the errors of the steps accumulate.
    solve = functools.partial(solve_initial_value_problem, _get_tolerance(call) / 10)
    chunk_size = get_chunk_size(p.size)
    return call_with_jacobian_rule(solve, p, chunk_size, is_active, manifold, p, v, alpha)


def _replace_nan_result(result: Array, fill_value: int = 0) -> tuple[Array, Array]:
    """Returns ``result``, or ``fill_value`` throughout if it has a NaN; and whether it has none."""
    is_valid = ~jnp.isnan(result).any()
    return jnp.where(is_valid, result, fill_value), is_valid


def _uncenter_vector(
    manifold: Manifold, recentering: Recentering, result: Array, anchor: Array, call: CallContext
) -> Array:
    """Converts the tangent vector in a solver's ``result`` to the original θ coordinates.

    Its null-space component, which does not affect the distribution, is that of ``anchor``.
    """
    centered_vector, converged = _replace_nan_result(result[:-_GRADING_SIZE])
    origin = jnp.zeros_like(centered_vector)
    _, vector = jax.jvp(recentering.backward, (origin,), (centered_vector,))
    return call.mask_result(vector + manifold.null_space.project_vector(anchor - vector), converged)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _compute_energy(
    tolerance: float, is_active: Array, manifold: Manifold, p: Array, q: Array
) -> Array:
    """Computes the energy of the Fisher–Rao geodesic, which is its squared length, or NaN."""
    alpha = jnp.zeros((), p.dtype)
    return _solve_geodesic(outputs.ENERGY_SPEC, tolerance, is_active, manifold, p, q, alpha)[0]


def _compute_energy_jvp(
    tolerance: float, primals: tuple[Array, Manifold, Array, Array], tangents: tuple[PyTree, ...]
) -> tuple[Array, Array]:
    """Differentiates the energy, whose gradient is −2 times the momentum at p and 2 times it at q.

    One solve gives the energy and both momenta.
    """
    is_active, manifold, p, q = primals
    _, manifold_dot, p_dot, q_dot = tangents
    alpha = tangent = jnp.zeros((), p.dtype)
    spec = outputs.build_momenta_spec(p.size)
    result = _solve_geodesic(spec, tolerance, is_active, manifold, p, q, alpha)
    safe_result, _ = _replace_nan_result(result)
    momenta = safe_result[1:-_GRADING_SIZE].reshape(2, -1)
    for factor, momentum, endpoint_dot in zip((-2, 2), momenta, (p_dot, q_dot), strict=True):
        if instantiate_tangents(endpoint_dot) is not None:
            tangent += factor * dot(momentum, endpoint_dot)
    if (psi_dot := instantiate_tangents(manifold_dot.psi)) is not None:

        def compute_energy_from_psi(psi: Partial) -> Array:
            args = (manifold._replace(psi=psi), p, q, alpha)
            return _solve_geodesic(outputs.ENERGY_SPEC, tolerance, is_active, *args)[0]

        tangent += jax.jvp(compute_energy_from_psi, (manifold.psi,), (psi_dot,))[1]
    return result[0], tangent


_compute_energy.defjvp(_compute_energy_jvp, symbolic_zeros=True)


def compute_squared_distance(
    family: Family, p: Array, q: Array, call: CallContext
) -> tuple[Array, Array]:
    """Returns the squared Fisher–Rao distance, or 0 on failure, and whether the solve converged."""
    pair = _center_pair(family, p, q)
    manifold = Manifold.from_family(family)
    energy = _compute_energy(_get_tolerance(call), pair.is_valid, manifold, pair.p, pair.q)
    return _replace_nan_result(energy)


@pointwise(p="point", q="point")
def fisher_rao_distance(family: Family, p: Array, q: Array, *, call: CallContext) -> Array:
    """Computes the Fisher–Rao distance, the length of the locally shortest path from p to q.

    Its gradient at p = q is 0.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        q: Natural parameters, shape ``(..., d)``. Leading axes broadcast with ``p``.

    Returns:
        The distance, shape ``(...)``, to a relative error of 1e-6. It is NaN where ``p`` or ``q``
        is outside the domain or has a mask, or the solver does not reach that accuracy.

    Examples:
        >>> print(f"{ig.fisher_rao_distance(ig.families.beta(), [1.0, 1.0], [5.0, 5.0]):.5f}")
        1.26098
    """
    squared_distance, converged = compute_squared_distance(family, p, q, call)
    return call.mask_result(safe_sqrt(squared_distance), converged)


@pointwise(p="point", v="vector", alpha="scalar")
def exp_map(
    family: Family, p: Array, v: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the point at t = 1 of the α-geodesic that starts at p with velocity v.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters, shape ``(..., d)``.
        v: The initial velocity in θ coordinates, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 1 is the e-connection, 0 the Levi-Civita connection
            and −1 the m-connection. The leading axes of all arguments broadcast.

    Returns:
        Natural parameters, shape ``(..., d)``. They are NaN where ``p`` is outside the domain or
        has a mask, ``v`` or ``alpha`` is not finite, the geodesic leaves the domain before t = 1,
        or the integrator reaches its step limit.

    Examples:
        >>> print(f"{jnp.exp(ig.exp_map(ig.families.poisson(), [0.0], [2.0])[0]):.4f}")
        4.0000
    """
    is_active = call.is_valid & ~domain.is_masked(family, p).any()
    result = _integrate_geodesic(Manifold.from_family(family), p, v, alpha, is_active, call)
    theta, converged = _replace_nan_result(result)
    return call.mask_result(theta, converged)


@pointwise(p="point", q="point", alpha="scalar")
def log_map(
    family: Family, p: Array, q: Array, alpha: ArrayInput = 0, *, call: CallContext
) -> Array:
    """Computes the velocity at p of the α-geodesic that reaches q at t = 1, inverting ``exp_map``.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters at t = 0, shape ``(..., d)``.
        q: Natural parameters at t = 1, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 1 is the e-connection, 0 the Levi-Civita connection
            and −1 the m-connection. The leading axes of all arguments broadcast.

    Returns:
        The velocity in θ coordinates, shape ``(..., d)``, to a relative error of 1e-6. It is NaN
        where ``p`` or ``q`` is outside the domain or has a mask, ``alpha`` is not finite, or the
        solver does not reach that accuracy.

    Examples:
        >>> print(f"{ig.log_map(ig.families.poisson(), [0.0], jnp.log(jnp.array([4.0])))[0]:.4f}")
        2.0000
    """
    manifold = Manifold.from_family(family)
    pair = _center_pair(family, p, q)
    spec = outputs.build_velocity_spec(p.size)
    is_active = pair.is_valid & call.is_valid
    result = _solve_geodesic(spec, _get_tolerance(call), is_active, manifold, pair.p, pair.q, alpha)
    return _uncenter_vector(manifold, pair.recentering, result, q - p, call)


@pointwise(v="vector", p="point", q="point", alpha="scalar", along="scalar")
def _transport_vector(
    family: Family, v: Array, p: Array, q: Array, alpha: Array, along: Array, *, call: CallContext
) -> Array:
    """Evaluates ``parallel_transport`` once the default of ``along`` is resolved."""
    manifold = Manifold.from_family(family)
    pair = _center_pair(family, p, q)
    _, centered_v = jax.jvp(pair.recentering.forward, (p,), (v,))
    spec = outputs.build_transport_spec(p.size)
    is_active = pair.is_valid & call.is_valid
    result = _solve_geodesic(
        spec, _get_tolerance(call), is_active, manifold, pair.p, pair.q, along, centered_v, alpha
    )
    return _uncenter_vector(manifold, pair.recentering, result, v, call)


def parallel_transport(
    family: Family,
    v: ArrayInput,
    p: ArrayInput,
    q: ArrayInput,
    alpha: ArrayInput = 0,
    *,
    along: ArrayInput | None = None,
) -> Array:
    """Transports the tangent vector v from p to q with the α-connection.

    Along the same path, the transports with α and −α are dual: applied to two vectors, one each,
    they preserve the Fisher inner product.

    Args:
        family: The exponential family, of dimension d.
        v: Tangent vectors at ``p`` in θ coordinates, shape ``(..., d)``.
        p: Natural parameters of the start point, shape ``(..., d)``.
        q: Natural parameters of the end point, shape ``(..., d)``.
        alpha: The connection, shape ``(...)``: 1 is the e-connection, 0 the Levi-Civita connection
            and −1 the m-connection.
        along: The α of the geodesic to follow, shape ``(...)``; by default ``alpha``. The leading
            axes of all arguments broadcast.

    Returns:
        Tangent vectors at ``q``, shape ``(..., d)``, to a relative error of 1e-6. They are NaN
        where ``p`` or ``q`` is outside the domain or has a mask, another argument is not finite, or
        the solver does not reach that accuracy.

    Examples:
        >>> exponential = ig.families.exponential()
        >>> print(f"{ig.parallel_transport(exponential, [1.0], [-1.0], [-3.0])[0]:.4f}")
        3.0000
    """
    return _transport_vector(family, v, p, q, alpha, alpha if along is None else along)


@pointwise(p="point", q="point", t="scalar", alpha="scalar")
def alpha_geodesic(
    family: Family, p: Array, q: Array, t: Array, alpha: Array, *, call: CallContext
) -> Array:
    """Evaluates the geodesic of the α-connection from p at t = 0 to q at t = 1.

    The geodesic is solved once for each pair and α, regardless of the size of ``t``.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters at t = 0, shape ``(..., d)``.
        q: Natural parameters at t = 1, shape ``(..., d)``.
        t: Times, shape ``(...)``, which may lie outside [0, 1].
        alpha: The connection, shape ``(...)``: 1 gives the e-geodesic, 0 the Fisher–Rao geodesic
            and −1 the m-geodesic. The leading axes of all arguments broadcast.

    Returns:
        Natural parameters, shape ``(..., d)``, to a relative error of 1e-6. They are NaN where
        ``p`` or ``q`` is outside the domain or has a mask, ``t`` or ``alpha`` is not finite, the
        geodesic leaves the domain before ``t``, or the solver does not reach that accuracy.

    Examples:
        >>> log_rates = jnp.log(jnp.array([[1.0], [9.0]]))
        >>> midpoints = ig.alpha_geodesic(ig.families.poisson(), *log_rates, 0.5, [1, 0, -1])
        >>> print("{:.4f} {:.4f} {:.4f}".format(*jnp.exp(midpoints[:, 0])))
        3.0000 4.0000 5.0000
    """
    manifold = Manifold.from_family(family)
    pair = _center_pair(family, p, q)
    spec = outputs.build_samples_spec(p.size)
    is_active = pair.is_valid & jnp.isfinite(alpha)
    result = _solve_geodesic(spec, _get_tolerance(call), is_active, manifold, pair.p, pair.q, alpha)
    # Ones are a valid mesh grading, whereas zeros would produce NaN.
    result, converged = _replace_nan_result(result, fill_value=1)
    rows = result[:-_GRADING_SIZE].reshape(-1, p.size)
    samples, endpoint_velocities = jnp.split(rows, [outputs.SAMPLE_COUNT])
    grading = MeshGrading(*lax.stop_gradient(result[-_GRADING_SIZE:]))
    max_errors = MAX_RELATIVE_ERROR * outputs.compute_sample_scales(samples)
    converged &= (estimate_interpolation_error(samples) <= max_errors).all()

    is_extrapolated = (t < 0) | (t > 1)
    clipped_t = jnp.where(is_extrapolated, lax.stop_gradient(jnp.clip(t, 0, 1)), t)

    def interpolate_path() -> Array:
        last_index = outputs.SAMPLE_COUNT - 1
        position = grading.compute_node_fraction(clipped_t) * last_index
        return interpolate_rows(samples, position, last_index)

    def extrapolate_path() -> Array:
        theta = interpolate_path()
        velocity = jnp.where(t < 0, endpoint_velocities[0], endpoint_velocities[1])
        v = (t - clipped_t) * velocity
        is_active = converged & is_extrapolated
        extrapolated = _integrate_geodesic(manifold, theta, v, alpha, is_active, call)
        return jnp.where(is_extrapolated, extrapolated, theta)

    has_extrapolation = reduce_any_across_vmap(is_extrapolated)
    centered_theta = lax.cond(has_extrapolation, extrapolate_path, interpolate_path)
    centered_theta, is_reached = _replace_nan_result(centered_theta)
    theta = pair.recentering.backward(centered_theta)
    # The null-space component follows the e-geodesic, and the endpoints are exact.
    theta += manifold.null_space.project_vector(p + t * (q - p) - theta)
    exact_theta = jnp.where((t == 0) | (p == q).all(), p, jnp.where(t == 1, q, theta))
    return call.mask_result(replace_value(theta, exact_theta), converged & is_reached)


def fisher_rao_geodesic(family: Family, p: ArrayInput, q: ArrayInput, t: ArrayInput) -> Array:
    """Evaluates the locally shortest path from p at t = 0 to q at t = 1, at constant speed.

    It is ``alpha_geodesic`` with α = 0.

    Args:
        family: The exponential family, of dimension d.
        p: Natural parameters at t = 0, shape ``(..., d)``.
        q: Natural parameters at t = 1, shape ``(..., d)``.
        t: Times, shape ``(...)``, which may lie outside [0, 1]. The leading axes of all arguments
            broadcast.

    Returns:
        Natural parameters, shape ``(..., d)``, to a relative error of 1e-6. They are NaN where
        ``p`` or ``q`` is outside the domain or has a mask, ``t`` is not finite, the geodesic leaves
        the domain before ``t``, or the solver does not reach that accuracy.

    Examples:
        >>> midpoint = ig.fisher_rao_geodesic(ig.families.exponential(), [-1.0], [-9.0], 0.5)
        >>> print(f"{midpoint[0]:.4f}")
        -3.0000
    """
    return alpha_geodesic(family, p, q, t, 0.0)
