"""Matrix-free methods for symmetric linear systems, which use only matrix-vector products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.types import BoolLike, Numeric

# The product of a matrix with a vector.
LinearOperator = Callable[[Array], Array]

# The diagonal is needed only to its order of magnitude, so a few probe vectors are enough.
_PROBE_COUNT = 3
# A prime, so that no regular layout of the coordinates has the same period.
_PROBE_PERIOD = 8191
# Each equilibration step at least halves the error in the logarithm of a diagonal entry.
_MAX_EQUILIBRATION_STEPS = 12
# Equilibration has converged once a step changes no entry by more than this factor.
_CONVERGED_CHANGE_FACTOR = 16


def build_probe_vector(size: int, dtype: DTypeLike, seed: int = 0) -> Array:
    """Returns a constant pseudorandom vector with random signs and magnitudes near 1.

    The magnitudes vary between 0.8 and 1.2, so that entries of opposite sign do not cancel.
    """
    rng = np.random.default_rng(seed)
    period = min(size, _PROBE_PERIOD)
    entries = rng.choice([-1, 1], period) * rng.uniform(0.8, 1.2, period)
    return jnp.resize(entries.astype(dtype), (size,))


class _EquilibrationState(NamedTuple):
    """The loop state of ``estimate_diagonal``."""

    step_count: Array
    is_active: Array
    diagonal: Array


def estimate_diagonal(
    apply: LinearOperator, guess: Array, noise: Numeric = 0, is_active: BoolLike = True
) -> Array:
    """Estimates the diagonal of a positive semidefinite matrix, however its rows are scaled.

    Each step scales the matrix by the previous estimate, and measures the norms of its rows with a
    few probe vectors, as in Bradley and Murray's matrix-free equilibration.

    Args:
        apply: The product of the matrix with a vector.
        guess: The initial guess for the diagonal, shape ``(n,)``.
        noise: The estimate is 0 for a row whose products with the probes do not exceed this.
        is_active: False to skip the iteration for this batch element and return ``guess``.
    """
    probes = jnp.stack(
        [build_probe_vector(guess.size, guess.dtype, seed) for seed in range(_PROBE_COUNT)]
    )

    def should_continue(state: _EquilibrationState) -> Array:
        is_any_active = reduce_any_across_vmap(state.is_active)
        return is_any_active & (state.step_count < _MAX_EQUILIBRATION_STEPS)

    def update_estimate(state: _EquilibrationState) -> _EquilibrationState:
        previous = state.diagonal
        scale = jnp.where(previous > 0, lax.rsqrt(previous), 0)

        def accumulate_probe(total: Array, probe: Array) -> tuple[Array, None]:
            return total + jnp.abs(apply(scale * probe) / probe), None

        row_norms = lax.scan(accumulate_probe, jnp.zeros_like(previous), probes)[0] / _PROBE_COUNT
        estimate = jnp.where(row_norms > noise, row_norms * jnp.sqrt(previous), 0)
        has_increased = estimate > _CONVERGED_CHANGE_FACTOR * previous
        has_decreased = previous > _CONVERGED_CHANGE_FACTOR * estimate
        has_changed = (has_increased | has_decreased).any()
        return _EquilibrationState(
            step_count=state.step_count + 1,
            is_active=state.is_active & has_changed,
            diagonal=jnp.where(state.is_active, estimate, previous),
        )

    initial_state = _EquilibrationState(jnp.int32(0), jnp.asarray(is_active), guess)
    return lax.while_loop(should_continue, update_estimate, initial_state).diagonal


class KrylovResult(NamedTuple):
    """The result of ``solve_conjugate_residual``.

    Attributes:
        x: The approximate solution.
        residual: ``rhs - apply(x)``, as the recurrence updates it.
        converged: Whether a stopping criterion was met within the step limit.
        is_definite: Whether the iteration found no direction of negative curvature.
    """

    x: Array
    residual: Array
    converged: Array
    is_definite: Array


class _ConjugateResidualState(NamedTuple):
    """The loop state of ``solve_conjugate_residual``, for a matrix A and a residual r."""

    step_count: Array
    is_active: Array
    is_definite: Array
    x: Array
    residual: Array
    direction: Array
    direction_product: Array  # A @ direction.
    curvature: Array  # rᵀ A r for the previous residual.


def solve_conjugate_residual(
    apply: LinearOperator,
    rhs: Array,
    tolerance: ArrayLike,
    floor: Numeric = 0,
    stop_if_indefinite: bool = False,
    max_steps: int = 20_000,
) -> KrylovResult:
    """Solves a symmetric linear system, in the least-squares sense if it is singular.

    The iteration stops once the residual meets ``tolerance`` or ``floor``, or lies in the null
    space. Unlike conjugate gradients, it does not diverge if ``rhs`` has a null-space component.

    Args:
        apply: The product of the matrix with a vector. The matrix must be scaled so that its
            diagonal is near 1, because the null-space test uses an absolute threshold.
        rhs: The right-hand side, shape ``(n,)``.
        tolerance: The target for the norm of the residual, relative to the norm of ``rhs``.
        floor: An absolute tolerance for each entry of the residual, a scalar or of shape ``(n,)``.
        stop_if_indefinite: Whether to stop at the first direction of negative curvature.
        max_steps: The step limit of a large system.
    """
    eps = np.finfo(rhs.dtype).eps
    # Normalizing `rhs` keeps the squared norms from overflowing or underflowing.
    rhs_scale = jnp.abs(rhs).max()
    rhs_scale = jnp.where(rhs_scale > 0, rhs_scale, 1)
    rhs = rhs / rhs_scale
    floor = floor / rhs_scale
    target_squared_norm = tolerance**2 * (rhs @ rhs)
    # Exact arithmetic needs one step for each unknown. Rounding errors cost a multiple of that.
    max_steps = min(200 + 20 * rhs.size, max_steps)

    def exceeds_tolerance(residual: Array) -> Array:
        exceeds_relative = residual @ residual > target_squared_norm
        return exceeds_relative & ((jnp.abs(residual) - floor).max() > 0)

    def should_continue(state: _ConjugateResidualState) -> Array:
        return reduce_any_across_vmap(state.is_active) & (state.step_count < max_steps)

    def take_step(state: _ConjugateResidualState) -> _ConjugateResidualState:
        residual_product = apply(state.residual)
        curvature = state.residual @ residual_product
        squared_norm = state.residual @ state.residual
        # A Rayleigh quotient at rounding level means that the residual is in the null space.
        is_active = state.is_active & (jnp.abs(curvature) > 64 * eps * squared_norm)
        is_definite = state.is_definite & ~(is_active & (curvature < 0))
        is_active &= is_definite | (not stop_if_indefinite)
        beta = jnp.where(is_active, curvature / state.curvature, 0)
        direction = state.residual + beta * state.direction
        direction_product = residual_product + beta * state.direction_product
        step_size = jnp.where(is_active, curvature / (direction_product @ direction_product), 0)
        x = state.x + step_size * direction
        residual = state.residual - step_size * direction_product
        return _ConjugateResidualState(
            step_count=state.step_count + 1,
            is_active=is_active & exceeds_tolerance(residual),
            is_definite=is_definite,
            x=x,
            residual=residual,
            direction=direction,
            direction_product=direction_product,
            curvature=curvature,
        )

    zeros = jnp.zeros_like(rhs)
    initial_state = _ConjugateResidualState(
        step_count=jnp.int32(0),
        is_active=exceeds_tolerance(rhs),
        is_definite=jnp.asarray(True),
        x=zeros,
        residual=rhs,
        direction=zeros,
        direction_product=zeros,
        curvature=jnp.ones((), rhs.dtype),
    )
    state = lax.while_loop(should_continue, take_step, initial_state)
    return KrylovResult(
        x=rhs_scale * state.x,
        residual=rhs_scale * state.residual,
        converged=~state.is_active,
        is_definite=state.is_definite,
    )


def apply_symmetric_operator(apply: LinearOperator, v: Array) -> Array:
    """Returns ``apply(v)``, differentiated as a product with a constant symmetric matrix.

    JAX can then transpose the product even if ``apply`` contains a ``while_loop``.
    """
    return lax.custom_linear_solve(lambda x: x, v, lambda _, b: apply(b), symmetric=True)


def materialize_operator(apply: LinearOperator, like: Array) -> Array:
    """Returns the dense matrix of ``apply``, whose input has the size and dtype of ``like``."""
    return jax.vmap(apply, out_axes=1)(jnp.eye(like.size, dtype=like.dtype))
