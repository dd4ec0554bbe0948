"""A geodesic as a discrete path of nodes, solved by Newton relaxation.

With a = (1 − α)/2, b = (1 + α)/2 and the Fisher matrix G, an α-geodesic satisfies
a η'' + b G θ'' = 0. Second differences turn that into a block-tridiagonal system. The system is
invariant under affine changes of coordinates, so it needs no special chart, and it is exact for
α = ±1. For α = 0 it minimizes the energy Σ Δθ·Δη / Δt.

The number of nodes is a run-time value, not a shape, so one compiled loop serves every resolution.
For the same reason this is not a ``Problem``, each of whose steps would process the whole buffer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.numerics.derivatives import compute_gradient_and_hessian
from infogeo_jax.numerics.linalg import is_positive_definite, multiply_matrix
from infogeo_jax.numerics.reductions import dot, reduce_elementwise
from infogeo_jax.solvers.geodesics.grading import MeshGrading
from infogeo_jax.solvers.geodesics.manifold import (
    LocalChart,
    Manifold,
    restrict_matrix,
    solve_restricted_system,
)

# A bound on the rounding error of a difference of means, in machine epsilons of its terms.
_MEAN_ERROR_EPSILONS = 8
# The iteration limit is inversely proportional to the number of nodes, because an iteration on a
# short path is cheap, but it is never below `_MIN_ITERATION_LIMIT`.
_MAX_NODE_ITERATIONS = 1200
_MIN_ITERATION_LIMIT = 12
# Where the energy is not a merit function, a step may increase it by at most this factor.
_MAX_ENERGY_RATIO = 2
# Below this predicted relative decrease, rounding noise in the energy could reject a good step.
_MIN_RELATIVE_DECREMENT = 1e-6
# The line search divides the size of a rejected step by this.
_BACKTRACKING_DIVISOR = 3


class DiscretePath(NamedTuple):
    """A path whose node i is ``origin + nodes[i] + step_size * steps[i]``.

    Attributes:
        origin: Shape ``(d,)``. It is 0 unless the endpoints are so close that rounding would merge
            the nodes between them.
        nodes: The accepted nodes, in a buffer of shape ``(max_segment_count + 1, d)``.
        steps: The pending step of each node, in a buffer of the same shape.
        step_size: The multiplier of ``steps``, which the line search reduces.
        segment_count: The index of the last node. Later rows of the buffers are unused.
        grading: The times of the nodes.
        energy: Σ Δθ·Δη / Δt.
    """

    origin: Array
    nodes: Array
    steps: Array
    step_size: Array
    segment_count: Array
    grading: MeshGrading
    energy: Array

    def compute_offset(self, i: Array | int) -> Array:
        """Computes node i relative to ``origin``, including its pending step."""
        node = lax.dynamic_index_in_dim(self.nodes, i, axis=0, keepdims=False)
        step = lax.dynamic_index_in_dim(self.steps, i, axis=0, keepdims=False)
        return node + self.step_size * step

    def compute_offsets(self) -> Array:
        """Computes all nodes relative to ``origin``, including their pending steps."""
        return self.nodes + self.step_size * self.steps

    def subdivide_segments(self, is_enabled: Array) -> "DiscretePath":
        """Applies the pending steps and, if ``is_enabled``, inserts the midpoint of each segment.

        On a path of more than four segments, the pending step of each new node moves it from the
        linear to the cubic interpolant.
        """
        offsets = self.compute_offsets()
        indices = np.arange(len(self.nodes))
        left = jnp.where(is_enabled, indices // 2, indices)
        is_new = is_enabled & (indices % 2 == 1)

        def compute_second_difference(i: Array) -> Array:
            i = jnp.clip(i, 1, jnp.maximum(self.segment_count - 1, 1))
            return offsets[i - 1] - 2 * offsets[i] + offsets[i + 1]

        midpoints = (offsets[left] + offsets[left + 1]) / 2
        corrections = -(compute_second_difference(left) + compute_second_difference(left + 1)) / 16
        return self._replace(
            nodes=jnp.where(is_new[:, None], midpoints, offsets[left]),
            steps=jnp.where((is_new & (self.segment_count > 4))[:, None], corrections, 0),
            step_size=jnp.ones_like(self.step_size),
            segment_count=jnp.where(is_enabled, 2 * self.segment_count, self.segment_count),
        )


class Stencil(NamedTuple):
    """Consecutive nodes of a path, in the local chart of one of them.

    Attributes:
        chart: The chart in which the other fields are expressed.
        thetas: The natural parameters of each node.
        etas: The mean parameters of each node.
        metrics: The Fisher matrix at each node.
        theta_differences: Δθ from each node to the next.
        eta_differences: Δη from each node to the next.
    """

    chart: LocalChart
    thetas: list[Array]
    etas: list[Array]
    metrics: list[Array]
    theta_differences: list[Array]
    eta_differences: list[Array]

    @classmethod
    def from_path(
        cls,
        manifold: Manifold,
        path: DiscretePath,
        first_index: Array | int,
        *,
        node_count: int,
        center_index: Array | int,
        cache: Sequence[tuple[Array, Array]] = (),
    ) -> "Stencil":
        """Evaluates ``node_count`` nodes of ``path``, starting at ``first_index``.

        Args:
            manifold: The geometry of the family.
            path: The path, whose pending steps are included.
            first_index: The index in ``path`` of the first node.
            node_count: The number of nodes.
            center_index: The index in the stencil of the node whose chart is used.
            cache: The mean and the metric of every node but the last, or empty to compute them.
        """
        offsets = jnp.stack([path.compute_offset(first_index + i) for i in range(node_count)])
        chart = manifold.build_chart(path.origin + offsets[center_index])
        thetas = jax.vmap(lambda offset: chart.map_point(path.origin + offset))(offsets)
        if cache:
            pairs = [*cache, manifold.compute_mean_and_metric(thetas[-1])]
            etas, metrics = map(list, zip(*pairs, strict=True))
        else:
            etas, metrics = map(list, jax.vmap(manifold.compute_mean_and_metric)(thetas))
        segments = range(node_count - 1)
        theta_differences = [chart.convert_to_local(offsets[i + 1] - offsets[i]) for i in segments]

        def compute_eta_difference(i: int) -> Array:
            # The trapezoid rule for ∫ G dθ does not cancel, so it is the more accurate wherever it
            # is within the rounding error of the subtraction. The derivatives are those of the
            # subtraction.
            difference = etas[i + 1] - etas[i]
            trapezoid = multiply_matrix(metrics[i] + metrics[i + 1], theta_differences[i]) / 2
            sensitivity = multiply_matrix(jnp.abs(metrics[i]), jnp.abs(thetas[i]))
            relative_error = _MEAN_ERROR_EPSILONS * np.finfo(thetas.dtype).eps
            error = relative_error * (jnp.abs(etas[i]) + sensitivity)
            value = jnp.where(jnp.abs(trapezoid - difference) <= error, trapezoid, difference)
            return lax.stop_gradient(value) + (difference - lax.stop_gradient(difference))

        eta_differences = [compute_eta_difference(i) for i in segments]
        return cls(chart, list(thetas), etas, metrics, theta_differences, eta_differences)


class _EliminationState(NamedTuple):
    """The state of forward elimination in the block-tridiagonal Newton system.

    Attributes:
        factors: Shape ``(max_segment_count + 1, d, d + 1)``. The Newton step of node i is
            ``factors[i, :, -1] + factors[i, :, :-1] @ next_step``, given that of node i + 1.
        last_factor: The entry of ``factors`` for the last eliminated node.
        energy: The energy of the segments so far; NaN if a node is outside the domain.
        decrement: The decrease in energy that the Newton step predicts.
        is_definite: Whether every pivot so far was positive definite.
        cache: The means and metrics of the two nodes that the next stencil shares with the last.
            It is empty if the family recenters, since each stencil then has its own chart.
    """

    factors: Array
    last_factor: Array
    energy: Array
    decrement: Array
    is_definite: Array
    cache: list[tuple[Array, Array]]


def _compute_damping(
    manifold: Manifold, stencil: Stencil, residual: Array, diagonal: Array
) -> Array:
    """Computes the diagonal matrix that limits the step of the stencil's center node.

    Where the metric nearly vanishes, the undamped step is unbounded. Adding this matrix to a pivot
    with the given ``diagonal`` limits the step to about the distance between the nodes.
    """
    theta = stencil.thetas[1]
    max_step = jnp.maximum(*map(jnp.abs, stencil.theta_differences)) + jnp.abs(theta) / 2
    min_diagonal = jnp.abs(residual) / (max_step + 1 / manifold.null_space.deviation)
    return jnp.maximum(min_diagonal - diagonal, 0)[:, None] * np.eye(theta.size, dtype=theta.dtype)


def _eliminate_nodes(
    manifold: Manifold, path: DiscretePath, alpha: Array, factors: Array
) -> _EliminationState:
    """Runs the forward elimination of one Newton iteration, in the workspace ``factors``."""
    a, b = (1 - alpha) / 2, (1 + alpha) / 2
    compute_time_step = path.grading.build_time_step_fn(path.segment_count)

    def eliminate_node(i: Array, state: _EliminationState) -> _EliminationState:
        stencil = Stencil.from_path(
            manifold, path, i - 1, node_count=3, center_index=1, cache=state.cache
        )
        chart, theta, eta = stencil.chart, stencil.thetas[1], stencil.etas[1]
        left_metric, metric, right_metric = lax.stop_gradient(stencil.metrics)
        left_dtheta, right_dtheta = stencil.theta_differences
        left_deta, right_deta = stencil.eta_differences
        left_rate, right_rate = 1 / compute_time_step(i - 1), 1 / compute_time_step(i)

        theta_acceleration = right_dtheta * right_rate - left_dtheta * left_rate
        eta_acceleration = right_deta * right_rate - left_deta * left_rate
        lowered_acceleration = multiply_matrix(stencil.metrics[1], theta_acceleration)
        residual = a * eta_acceleration + b * lowered_acceleration

        # The term in the residual vanishes at the root, and makes the pivot the covariant Hessian.
        # The ordinary Hessian is strongly indefinite, only because θ is a poorly suited chart.
        raised_residual = manifold.solve_metric_system(eta, metric, residual)
        direction = lax.stop_gradient(b * theta_acceleration - a * raised_residual)
        _, skewness_term = compute_gradient_and_hessian(
            lambda x: jax.jvp(manifold.psi, (x,), (direction,))[1], lax.stop_gradient(theta)
        )
        diagonal = (left_rate + right_rate) * jnp.diagonal(metric)
        damping = _compute_damping(manifold, stencil, residual, diagonal)

        lower_block = (a * left_metric + b * metric) * left_rate
        upper_block = (a * right_metric + b * metric) * right_rate
        left_coupling = chart.pull_back_covectors(lower_block)
        schur_term = multiply_matrix(left_coupling, state.last_factor[:, :-1])
        if chart.inverse_jacobian is not None:
            schur_term = multiply_matrix(schur_term, chart.inverse_jacobian)
        newton_pivot = (left_rate + right_rate) * metric - skewness_term - schur_term + damping
        # Any positive definite pivot gives a descent direction.
        fallback_pivot = lower_block + upper_block + damping
        is_free = manifold.select_free_coordinates(eta, fallback_pivot)
        is_definite = is_positive_definite(restrict_matrix(is_free, newton_pivot))
        pivot = jnp.where(is_definite, newton_pivot, fallback_pivot)

        # The matrices are constants for differentiation. At the root, each iteration then makes
        # the derivatives of one more order exact.
        pivot, left_coupling, right_coupling = lax.stop_gradient(
            (pivot, left_coupling, chart.pull_back_covectors(upper_block))
        )
        rhs = residual + multiply_matrix(left_coupling, state.last_factor[:, -1])
        solution = solve_restricted_system(is_free, pivot, jnp.column_stack([right_coupling, rhs]))
        factor = chart.convert_to_global(solution)

        # Each node adds the energy of its left segment, and the last one also that of its right.
        last_rate = jnp.where(i == path.segment_count - 1, right_rate, 0)
        energy = left_rate * dot(left_dtheta, left_deta) + last_rate * dot(right_dtheta, right_deta)
        energy = jnp.where(jnp.isfinite(manifold.psi(theta)), energy, np.nan)
        decrement = jnp.abs(dot(rhs, solution[:, -1]))
        is_interior = i > 0
        shared_nodes = list(zip(stencil.etas[1:], stencil.metrics[1:], strict=True))
        return _EliminationState(
            factors=lax.dynamic_update_index_in_dim(state.factors, factor, i, axis=0),
            last_factor=jnp.where(is_interior, factor, 0),
            energy=jnp.where(is_interior, state.energy + energy, 0),
            decrement=jnp.where(is_interior, state.decrement + decrement, 0),
            is_definite=(state.is_definite & is_definite) | ~is_interior,
            cache=shared_nodes if state.cache else [],
        )

    zero = jnp.zeros_like(path.energy)
    zero_factor = jnp.zeros_like(factors[0])
    cache = [(zero_factor[:, -1], zero_factor[:, :-1])] * 2 if manifold.forward is None else []
    initial_state = _EliminationState(
        factors=factors,
        last_factor=zero_factor,
        energy=zero,
        decrement=zero,
        is_definite=jnp.asarray(True),
        cache=cache,
    )
    # The iterations before node 1 only fill the cache.
    return lax.fori_loop(1 - len(cache), path.segment_count, eliminate_node, initial_state)


class _SubstitutionState(NamedTuple):
    """The state of back substitution."""

    nodes: Array
    steps: Array
    last_step: Array
    max_relative_step: Array


def _substitute_steps(
    path: DiscretePath, factors: Array, is_accepted: Array
) -> tuple[DiscretePath, Array]:
    """Runs the back substitution of one Newton iteration.

    Returns:
        The path, and the largest Newton step of a node relative to its distance from the next node.
        If ``is_accepted``, the pending step has been applied and the Newton step is now pending.
        Otherwise the path is unchanged.
    """

    def substitute_node(count: Array, state: _SubstitutionState) -> _SubstitutionState:
        nodes, steps = state.nodes, state.steps
        i = path.segment_count - count
        step = factors[i][:, -1] + multiply_matrix(factors[i][:, :-1], state.last_step)
        node = nodes[i] + path.step_size * steps[i]
        spacing = reduce_elementwise(jnp.abs, nodes[i + 1] - node, combine="max")
        step_norm = reduce_elementwise(jnp.abs, step, combine="max")
        relative_step = lax.stop_gradient(step_norm / (spacing + np.finfo(spacing.dtype).tiny))
        new_node = jnp.where(is_accepted, node, nodes[i])
        new_step = jnp.where(is_accepted, step, steps[i])
        return _SubstitutionState(
            nodes=lax.dynamic_update_index_in_dim(nodes, new_node, i, axis=0),
            steps=lax.dynamic_update_index_in_dim(steps, new_step, i, axis=0),
            last_step=step,
            max_relative_step=jnp.maximum(state.max_relative_step, relative_step),
        )

    initial_state = _SubstitutionState(
        nodes=path.nodes,
        steps=path.steps,
        last_step=jnp.zeros_like(path.origin),
        max_relative_step=jnp.zeros_like(path.energy),
    )
    state = lax.fori_loop(1, path.segment_count, substitute_node, initial_state)
    return path._replace(nodes=state.nodes, steps=state.steps), state.max_relative_step


class _RelaxationState(NamedTuple):
    """The state of Newton's method with a backtracking line search."""

    path: DiscretePath
    factors: Array
    iteration_count: Array
    max_energy: Array  # The pending step is rejected if it leads to a higher energy.
    small_step_count: Array  # The number of consecutive Newton steps within the tolerance.
    is_interpolation_step: Array  # Whether the pending step is still that of the subdivision.


def relax_path(
    manifold: Manifold,
    path: DiscretePath,
    alpha: Array,
    factors: Array,
    *,
    tolerance: Array,
    is_coordinate_sensitive: bool,
    derivative_order: int,
    is_active: Array,
) -> tuple[DiscretePath, Array, Array]:
    """Solves the discrete geodesic equation for the interior nodes of ``path``.

    Args:
        manifold: The geometry of the family.
        path: The initial guess.
        alpha: The connection.
        factors: The workspace of the elimination, shape ``(max_segment_count + 1, d, d + 1)``.
        tolerance: The largest Newton step at convergence, relative to the path's Fisher length.
        is_coordinate_sensitive: Whether the step of each node must also be within ``tolerance``
            in θ, relative to the distance to the next node.
        derivative_order: The number of further iterations after convergence. They make the
            derivatives up to this order equal those of the root.
        is_active: Whether to iterate for this batch element.

    Returns:
        The path with its last step still pending, the workspace, and whether it converged.
    """

    def is_unfinished(state: _RelaxationState) -> Array:
        return is_active & (state.small_step_count <= derivative_order)

    def run_iteration(state: _RelaxationState) -> _RelaxationState:
        is_running = is_unfinished(state)
        elimination = _eliminate_nodes(manifold, state.path, alpha, state.factors)
        energy, decrement = elimination.energy, elimination.decrement
        is_acceptable = (energy <= state.max_energy) & (energy >= 0) & jnp.isfinite(decrement)
        is_accepted = is_running & is_acceptable
        path, max_relative_step = _substitute_steps(state.path, elimination.factors, is_accepted)

        is_step_small = (decrement <= tolerance**2 * energy) & elimination.is_definite
        is_step_small &= (max_relative_step <= tolerance) | (not is_coordinate_sensitive)
        # A rejected interpolation step is dropped, and the path without it has no energy limit.
        reduced_size = path.step_size / _BACKTRACKING_DIVISOR
        reduced_size = jnp.where(state.is_interpolation_step, 0, reduced_size)
        rejected_size = jnp.where(is_running & ~is_acceptable, reduced_size, path.step_size)
        is_dropped = state.is_interpolation_step & ~is_acceptable
        rejected_max_energy = jnp.where(is_dropped, np.inf, state.max_energy)
        # The energy is a merit function only for α = 0, and only above its rounding noise.
        is_nonmonotone = (alpha != 0) | (decrement <= _MIN_RELATIVE_DECREMENT * energy)
        accepted_max_energy = jnp.where(is_nonmonotone, _MAX_ENERGY_RATIO, 1) * energy
        max_energy = jnp.where(is_accepted, accepted_max_energy, rejected_max_energy)

        predicted_energy = energy - jnp.where(is_step_small, decrement, 0)
        small_step_count = jnp.where(is_accepted & is_step_small, state.small_step_count + 1, 0)
        return _RelaxationState(
            path=path._replace(
                step_size=jnp.where(is_accepted, 1, rejected_size),
                energy=jnp.where(is_accepted, predicted_energy, path.energy),
            ),
            factors=elimination.factors,
            iteration_count=state.iteration_count + 1,
            max_energy=lax.stop_gradient(max_energy),
            small_step_count=jnp.where(is_running, small_step_count, state.small_step_count),
            is_interpolation_step=state.is_interpolation_step & ~is_accepted,
        )

    iteration_limit = _MAX_NODE_ITERATIONS // (path.segment_count + 4)
    max_iterations = derivative_order + jnp.maximum(_MIN_ITERATION_LIMIT, iteration_limit)

    def should_continue(state: _RelaxationState) -> Array:
        is_any_running = reduce_any_across_vmap(is_unfinished(state))
        return is_any_running & (state.iteration_count < max_iterations)

    zero = jnp.int32(0)
    initial_state = _RelaxationState(
        path=path,
        factors=factors,
        iteration_count=zero,
        max_energy=lax.stop_gradient(_MAX_ENERGY_RATIO * path.energy),
        small_step_count=zero,
        is_interpolation_step=jnp.asarray(True),
    )
    state = lax.while_loop(should_continue, run_iteration, initial_state)
    converged = state.small_step_count > derivative_order
    # Without convergence, drop the pending step: it has not been checked, and may leave the domain.
    step_size = jnp.where(converged, state.path.step_size, 0)
    return state.path._replace(step_size=step_size), state.factors, converged
