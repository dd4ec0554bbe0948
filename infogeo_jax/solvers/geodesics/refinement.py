"""The geodesic between two points, by mesh refinement and Richardson extrapolation.

The number of segments of a discrete path doubles until the requested output has converged. The
discretization error is a series in the square of the node spacing, so the extrapolation removes
one term with each doubling. The change between successive results bounds the error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax.numerics.derivatives import compute_second_derivative
from infogeo_jax.solvers.geodesics.discrete_path import DiscretePath, relax_path
from infogeo_jax.solvers.geodesics.grading import MeshGrading
from infogeo_jax.solvers.geodesics.manifold import Manifold

# A result with a larger error estimate is NaN. This leaves a margin below the documented 1e-6.
MAX_RELATIVE_ERROR = 7e-7
# The mesh grading is estimated from a uniform path with this many segments.
_GRADING_SEGMENT_COUNT = 8
# The Newton tolerance for coarse paths, which serve only as initial guesses.
_COARSE_TOLERANCE = 3e-2
# The columns of the Richardson table, which cancel the error terms up to the 8th order.
_RICHARDSON_COLUMN_COUNT = 5
# Under differentiation the tolerance is divided by this, because convergence is tested only on the
# values, and their derivatives converge later.
_DERIVATIVE_TOLERANCE_DIVISOR = 30
# Endpoints whose squared Fisher distance is below this are close enough to store the nodes
# relative to p.
_MAX_CLOSE_SQUARED_DISTANCE = 1e-2
# The error estimate never assumes that one doubling reduces the error by more than this factor.
_MAX_ERROR_REDUCTION = 8
# Paths are solved in chunks: large enough to vectorize, with a workspace of bounded size.
_MAX_CHUNK_SIZE = 128
_MAX_WORKSPACE_ENTRIES = 2**22


class Output(NamedTuple):
    """Values computed from a path, and the scale that the error of each is relative to."""

    values: Array
    scales: Array


class OutputSpec(NamedTuple):
    """The quantity to compute from a geodesic.

    Attributes:
        evaluate: Computes it from ``(manifold, path, alpha, *output_args)``.
        size: The length of its vector of values.
        is_coordinate_sensitive: Whether it depends on entries of θ that contribute almost nothing
            to the Fisher length, such as the logit of an improbable class.
        min_segment_count: The fewest segments that it can be computed from.
        is_stationary: Whether errors in the nodes affect it only at third order.
    """

    evaluate: Callable[..., Output]
    size: int
    is_coordinate_sensitive: bool
    min_segment_count: int = _GRADING_SEGMENT_COUNT
    is_stationary: bool = False


def _get_max_segment_count(dim: int) -> int:
    """Returns the finest resolution. It is lower for a large ``dim``, to limit the workspace."""
    return 1024 if dim <= 64 else 512


def get_chunk_size(dim: int) -> int:
    """Returns the number of geodesics to solve at a time."""
    entries_per_path = _get_max_segment_count(dim) * dim * (dim + 1)
    return int(np.clip(_MAX_WORKSPACE_ENTRIES // entries_per_path, 1, _MAX_CHUNK_SIZE))


def _build_initial_path(manifold: Manifold, p: Array, q: Array) -> DiscretePath:
    """Builds the path of one segment from p to q, without the null-space component of q − p."""
    null_component = manifold.null_space.project_vector(q - p)
    delta = q - p - null_component
    squared_distances = jax.vmap(
        lambda theta: compute_second_derivative(manifold.psi, theta, delta)
    )(jnp.stack([p, q]))
    is_pair_close = (squared_distances < _MAX_CLOSE_SQUARED_DISTANCE).all()
    is_entry_close = is_pair_close & (jnp.abs(delta) < jnp.abs(p) / 2)
    origin = lax.stop_gradient(jnp.where(is_entry_close, p, 0))
    last_node = jnp.where(is_entry_close, p - origin + delta, q - null_component)
    padding = ((0, _get_max_segment_count(p.size) - 1), (0, 0))
    nodes = jnp.pad(jnp.stack([p - origin, last_node]), padding)
    one = jnp.ones((), p.dtype)
    return DiscretePath(
        origin=origin,
        nodes=nodes,
        steps=jnp.zeros_like(nodes),
        step_size=one,
        segment_count=jnp.asarray(1),
        grading=MeshGrading.build_uniform(p.dtype),
        energy=one * np.inf,
    )


def _estimate_grading(
    manifold: Manifold, path: DiscretePath, is_coordinate_sensitive: bool
) -> MeshGrading:
    """Estimates the mesh grading from how fast the metric changes along a uniform ``path``."""
    finfo = np.finfo(path.origin.dtype)

    def compute_log_metric_diagonal(offset: Array) -> Array:
        theta = manifold.build_chart(path.origin + offset).map_point(path.origin + offset)
        _, metric = manifold.compute_mean_and_metric(theta)
        return jnp.log(jnp.maximum(jnp.diagonal(metric), finfo.tiny))

    offsets = path.compute_offsets()[: _GRADING_SEGMENT_COUNT + 1]
    log_diagonals = lax.map(compute_log_metric_diagonal, offsets)
    # For each segment, the largest change in the log of a statistic's standard deviation.
    log_changes = jnp.abs(jnp.diff(log_diagonals, axis=0)).max(axis=1) / 2
    # Near the boundary the metric grows as (t + ε)², which gives ε from the change over the first
    # or last segment. The limit excludes layers too thin to add to the length or to the output.
    max_log_change = -np.log(finfo.eps).item() * (2 if is_coordinate_sensitive else 0.5)
    end_log_changes = jnp.clip(log_changes[np.array([0, -1])], 1e-2, max_log_change)
    layer_widths = 1 / (_GRADING_SEGMENT_COUNT * jnp.expm1(end_log_changes))
    return MeshGrading(
        start_layer_width=layer_widths[0],
        end_layer_width=layer_widths[1],
        interior_length=1 + _GRADING_SEGMENT_COUNT * jnp.minimum(log_changes[2:-2].max(), 10),
    )


def _compute_richardson_row(values: Array, previous_row: Array, level_count: Array) -> list[Array]:
    """Computes the next row of the Richardson table, from ``level_count`` coarser results."""
    row = [values]
    for k in range(1, _RICHARDSON_COLUMN_COUNT):
        correction = (row[-1] - previous_row[k - 1]) / (4**k - 1)
        row.append(row[-1] + jnp.where(k <= level_count, correction, 0))
    return row


class _RefinementState(NamedTuple):
    """The state of the loop over resolutions."""

    path: DiscretePath
    factors: Array  # The workspace of `relax_path`.
    is_subdividing: Array  # False for the one iteration that changes the grading instead.
    richardson_row: Array  # The last row of the table.
    level_count: Array  # The number of consecutive resolutions that have converged.
    change: Array  # The relative change in the extrapolated values at the last doubling.
    best_values: Array
    best_error: Array


def solve_boundary_value_problem(
    spec: OutputSpec,
    tolerance: float,
    derivative_order: int,
    manifold: Manifold,
    p: Array,
    q: Array,
    alpha: Array,
    *output_args: Array,
) -> Array:
    """Computes an output of the α-geodesic from p to q.

    Args:
        spec: The quantity to compute.
        tolerance: The target relative error.
        derivative_order: The number of times that this call is being differentiated.
        manifold: The geometry of the family.
        p: Natural parameters at t = 0, shape ``(d,)``.
        q: Natural parameters at t = 1, shape ``(d,)``.
        alpha: The connection.
        *output_args: Further arguments of ``spec.evaluate``.

    Returns:
        A vector of the ``spec.size`` values, followed by the fields of the ``MeshGrading``. It is
        NaN if the error estimate exceeds both ``tolerance`` and ``MAX_RELATIVE_ERROR``.
    """
    max_error = max(MAX_RELATIVE_ERROR, tolerance)
    if derivative_order > 0:
        tolerance /= _DERIVATIVE_TOLERANCE_DIVISOR
    # The last Newton step is applied, so the remaining error is a power of that step's length.
    step_tolerance = (tolerance / 10) ** (1 / 3 if spec.is_stationary else 1 / 2)

    def refine_path(state: _RefinementState) -> _RefinementState:
        is_running = state.best_error > tolerance
        path = state.path.subdivide_segments(state.is_subdividing)
        is_graded = ~state.is_subdividing | (path.segment_count > _GRADING_SEGMENT_COUNT)

        def estimate_grading() -> MeshGrading:
            constants = lax.stop_gradient((manifold, path))
            return _estimate_grading(*constants, spec.is_coordinate_sensitive)

        grading = lax.cond(state.is_subdividing, lambda: path.grading, estimate_grading)
        has_output = is_graded & (path.segment_count >= spec.min_segment_count)
        path, factors, converged = relax_path(
            manifold,
            path._replace(grading=grading),
            alpha,
            state.factors,
            tolerance=jnp.where(has_output, step_tolerance, _COARSE_TOLERANCE),
            is_coordinate_sensitive=spec.is_coordinate_sensitive,
            derivative_order=derivative_order,
            is_active=is_running,
        )
        placeholder = Output(state.best_values, state.best_values)
        values, scales = lax.cond(
            has_output,
            lambda: spec.evaluate(manifold, path, alpha, *output_args),
            lambda: placeholder,
        )
        row = _compute_richardson_row(values, state.richardson_row, state.level_count)
        is_level_valid = has_output & converged & jnp.isfinite(values).all()
        level_count = jnp.where(is_level_valid, state.level_count + 1, 0)

        difference = jnp.abs(row[-1] - state.richardson_row[-1])
        change = lax.stop_gradient(jnp.where(difference == 0, 0, difference / scales).max())
        # The change measures the error of the previous result. After more than three levels,
        # assume that the error keeps falling at the observed rate.
        observed_rate = jnp.maximum(change / state.change, 1 / _MAX_ERROR_REDUCTION)
        convergence_rate = jnp.where(change < state.change, observed_rate, 1)
        error = change * jnp.where(level_count > 3, convergence_rate, 1)
        is_improved = is_running & (level_count >= 3) & (error < state.best_error)
        return _RefinementState(
            path=path,
            factors=factors,
            is_subdividing=is_graded | (path.segment_count < _GRADING_SEGMENT_COUNT),
            richardson_row=jnp.stack(row),
            level_count=level_count,
            change=change,
            best_values=jnp.where(is_improved, row[-1], state.best_values),
            best_error=jnp.where(is_improved, error, state.best_error),
        )

    def should_continue(state: _RefinementState) -> Array:
        is_any_running = reduce_any_across_vmap(state.best_error > tolerance)
        return is_any_running & (state.path.segment_count < _get_max_segment_count(p.size))

    initial_path = _build_initial_path(manifold, p, q)
    initial_row = jnp.zeros((_RICHARDSON_COLUMN_COUNT, spec.size), p.dtype)
    infinity = jnp.full((), np.inf, p.dtype)
    initial_state = _RefinementState(
        path=initial_path,
        factors=jnp.zeros((len(initial_path.nodes), p.size, p.size + 1), p.dtype),
        is_subdividing=jnp.asarray(True),
        richardson_row=initial_row,
        level_count=jnp.asarray(0),
        change=infinity,
        best_values=initial_row[0],
        best_error=infinity,
    )
    state = lax.while_loop(should_continue, refine_path, initial_state)
    result = jnp.concatenate([state.best_values, jnp.stack(state.path.grading)])
    return jnp.where(state.best_error <= max_error, result, np.nan)
