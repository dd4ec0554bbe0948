"""The quantities that can be computed from a discrete path.

Each formula is symmetric under time reversal, so its error is a series in even powers of the node
spacing, as the Richardson extrapolation in ``refinement`` requires.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax.numerics.linalg import multiply_matrix
from infogeo_jax.solvers.geodesics.discrete_path import DiscretePath, Stencil
from infogeo_jax.solvers.geodesics.interpolation import interpolate_rows
from infogeo_jax.solvers.geodesics.manifold import Manifold
from infogeo_jax.solvers.geodesics.refinement import Output, OutputSpec
from infogeo_jax.solvers.null_space import remove_null_component

# A path is returned as this many samples, uniform in the node index. A fixed count lets paths of
# different resolutions be extrapolated together.
SAMPLE_COUNT = 257
# The smallest power of 2 that gives the interpolation stencil enough nodes.
_MIN_SAMPLED_SEGMENT_COUNT = 16


def _attach_norm_scale(vector: Array) -> Output:
    """Returns ``vector`` as an output whose errors are relative to its largest entry."""
    return Output(vector, scales=jnp.full_like(vector, jnp.abs(vector).max()))


def _concatenate_outputs(*parts: Output) -> Output:
    """Flattens and concatenates the values and the scales of ``parts``."""
    values, scales = zip(*parts, strict=True)
    return Output(jnp.concatenate(values, axis=None), jnp.concatenate(scales, axis=None))


def _compute_velocity_and_momentum(
    manifold: Manifold, path: DiscretePath, alpha: Array, endpoint: Array | int
) -> tuple[Array, Array]:
    """Computes the velocity v and the momentum G v at t = ``endpoint``, which is 0 or 1."""
    a, b = (1 - alpha) / 2, (1 + alpha) / 2
    segment_index = endpoint * (path.segment_count - 1)
    stencil = Stencil.from_path(manifold, path, segment_index, node_count=2, center_index=endpoint)
    time_step = path.grading.build_time_step_fn(path.segment_count)(segment_index)
    eta = jnp.where(endpoint, stencil.etas[1], stencil.etas[0])
    metric = jnp.where(endpoint, stencil.metrics[1], stencil.metrics[0])
    dtheta, deta = stencil.theta_differences[0], stencil.eta_differences[0]
    local_vector = a * manifold.solve_metric_system(eta, metric, deta) + b * dtheta
    vector = stencil.chart.convert_to_global(local_vector)
    covector = stencil.chart.pull_back_covectors(a * deta + b * multiply_matrix(metric, dtheta))
    return remove_null_component(manifold.null_space, vector) / time_step, covector / time_step


def _compute_velocities_and_momenta(
    manifold: Manifold, path: DiscretePath, alpha: Array
) -> tuple[Array, Array]:
    """Computes the velocities and the momenta at both endpoints, each of shape ``(2, d)``."""
    return jax.vmap(
        lambda endpoint: _compute_velocity_and_momentum(manifold, path, alpha, endpoint)
    )(jnp.arange(2))


def _evaluate_energy(manifold: Manifold, path: DiscretePath, alpha: Array) -> Output:
    """Returns the energy, scaled so that its error is the relative error of its square root."""
    return Output(path.energy[None], scales=2 * path.energy[None])


# The squared Fisher–Rao length.
ENERGY_SPEC = OutputSpec(
    _evaluate_energy, size=1, is_coordinate_sensitive=False, is_stationary=True
)


def _evaluate_momenta(manifold: Manifold, path: DiscretePath, alpha: Array) -> Output:
    energy = _evaluate_energy(manifold, path, alpha)
    _, momenta = _compute_velocities_and_momenta(manifold, path, alpha)
    return _concatenate_outputs(energy, *map(_attach_norm_scale, momenta))


def build_momenta_spec(dim: int) -> OutputSpec:
    """Specifies the squared length, followed by the momentum G v at t = 0 and at t = 1."""
    return OutputSpec(_evaluate_momenta, size=1 + 2 * dim, is_coordinate_sensitive=False)


def _evaluate_velocity(manifold: Manifold, path: DiscretePath, alpha: Array) -> Output:
    velocity, _ = _compute_velocity_and_momentum(manifold, path, alpha, endpoint=0)
    return _attach_norm_scale(velocity)


def build_velocity_spec(dim: int) -> OutputSpec:
    """Specifies the velocity at t = 0."""
    return OutputSpec(_evaluate_velocity, size=dim, is_coordinate_sensitive=True)


def _evaluate_transport(
    manifold: Manifold, path: DiscretePath, path_alpha: Array, v: Array, transport_alpha: Array
) -> Output:
    a, b = (1 - transport_alpha) / 2, (1 + transport_alpha) / 2

    def transport_over_segment(i: Array, v: Array) -> Array:
        # A discretization of the transport equation a d(G v) + b G dv = 0.
        stencil = Stencil.from_path(manifold, path, i, node_count=2, center_index=0)
        old_metric, new_metric = stencil.metrics
        rhs = a * multiply_matrix(new_metric - old_metric, stencil.chart.convert_to_local(v))
        matrix = a * new_metric + b * (old_metric + new_metric) / 2
        correction = manifold.solve_metric_system(stencil.etas[0], matrix, rhs)
        return v - stencil.chart.convert_to_global(correction)

    transported = lax.fori_loop(0, path.segment_count, transport_over_segment, v)
    return _attach_norm_scale(remove_null_component(manifold.null_space, transported))


def build_transport_spec(dim: int) -> OutputSpec:
    """Specifies the parallel transport of a vector to t = 1.

    Its extra arguments are the vector at t = 0, and the α of the connection that transports it.
    """
    return OutputSpec(_evaluate_transport, size=dim, is_coordinate_sensitive=True)


def compute_sample_scales(samples: Array) -> Array:
    """Computes the scale that the error of each entry of ``samples`` is relative to.

    It is the sample's largest entry, plus a multiple of the distance to the next sample, which
    keeps it positive where the path crosses 0.
    """
    magnitude = jnp.abs(samples).max(axis=1)
    spacing = jnp.abs(jnp.diff(samples, axis=0, append=samples[-2:-1])).max(axis=1)
    return jnp.broadcast_to((magnitude + 4 * spacing)[:, None], samples.shape)


def _evaluate_samples(manifold: Manifold, path: DiscretePath, alpha: Array) -> Output:
    last_index = path.segment_count
    positions = np.linspace(0, 1, SAMPLE_COUNT, dtype=path.origin.dtype) * last_index
    offsets = path.compute_offsets()
    samples = jax.vmap(lambda position: interpolate_rows(offsets, position, last_index))(positions)
    samples = remove_null_component(manifold.null_space, (samples + path.origin[None]).T).T
    points = Output(samples, compute_sample_scales(samples))
    velocities, _ = _compute_velocities_and_momenta(manifold, path, alpha)
    return _concatenate_outputs(points, *map(_attach_norm_scale, velocities))


def build_samples_spec(dim: int) -> OutputSpec:
    """Specifies ``SAMPLE_COUNT`` points of the path, then the velocities at t = 0 and at t = 1.

    None of them has a null-space component.
    """
    return OutputSpec(
        _evaluate_samples,
        size=(SAMPLE_COUNT + 2) * dim,
        is_coordinate_sensitive=True,
        min_segment_count=_MIN_SAMPLED_SEGMENT_COUNT,
    )
