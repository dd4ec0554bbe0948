"""Plots of a projection, in parameter space and as a density."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from infogeo_jax._jax.types import AnyArray, ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Interval
from infogeo_jax.geometry.coordinates import fisher_vector_product, to_mean, to_natural
from infogeo_jax.geometry.density import log_prob
from infogeo_jax.geometry.sampling import sample
from infogeo_jax.plot.curves import geodesics, points, validate_kind
from infogeo_jax.plot.neighborhoods import kl_ball
from infogeo_jax.plot.planes import Plane, as_theta, resolve_axes
from infogeo_jax.projection.densities import Density, Tilted
from infogeo_jax.projection.project import e_project, m_project
from infogeo_jax.projection.sets.base import Set
from infogeo_jax.projection.sets.curved import Curved
from infogeo_jax.projection.sets.kl_ball import KLBall
from infogeo_jax.projection.sets.mean_constraints import MeanBounds, MeanConstraints
from infogeo_jax.projection.sources import Samples
from infogeo_jax.solvers.solution import Solution

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def projection(
    family: Family,
    source: ArrayInput,
    onto: Set,
    kind: str = "m",
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws the projection of a member: the set, the geodesic to it, and their right angle.

    The angle is right in the Fisher metric, so its marker is a square only where the plot
    coordinates are conformal to that metric.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        source: Natural parameters of the member to project, shape ``(d,)``.
        onto: One set, without batch axes. A ``KLBall`` is drawn whole, and any other set as a
            curve segment through the projection.
        kind: ``"m"`` for ``m_project`` or ``"e"`` for ``e_project``.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot`` for the geodesic.

    Returns:
        The axes, on which ``source`` and its projection are also drawn as labeled points.

    Raises:
        ValueError: If ``kind`` is unknown, or if ``family`` cannot be plotted in ``plane``.
        RuntimeError: If the projection fails.

    Examples:
        Among the normals with mean 0, the m-projection of N(1, 1) is N(0, 2), at θ₂ = −1/4.

        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> zero_mean = ig.NaturalAffine([[0.0], [1.0]])
        >>> ax = ig.plot.projection(normal, [1.0, -0.5], zero_mean, ax=ax)
        >>> print(ax.texts[1].get_text(), f"{ax.texts[1].xy[1]:.2f}")
        projection -0.25
    """
    view = Plane.create(family, plane, ax)
    source = as_theta(family, source)
    project = m_project if validate_kind(kind, ("m", "e")) == "m" else e_project
    solution = project(family, source, onto).raise_if_failed()
    theta = np.asarray(solution.theta, float)
    # √(2 KL) approximates the Fisher–Rao distance, and sizes the set's segment and the marker.
    length_scale = min(float(2 * solution.value) ** 0.5, 1)
    eta = np.asarray(to_mean(family, theta))
    basis = view.compute_orthonormal_basis(theta)

    # The geodesic's velocity toward `source`, in η coordinates, is normal to the set.
    if kind == "m":
        eta_velocity = to_mean(family, source) - eta
    else:
        eta_velocity = fisher_vector_product(family, theta, source - theta)
    components = basis @ np.asarray(eta_velocity)
    x, y = components / (np.linalg.norm(components) or 1)
    normal, tangent = np.array([[x, y], [-y, x]]) @ basis

    offsets = np.linspace(-0.6, 0.6, 101)[:, None] * length_scale * tangent[None]
    set_style = {"color": "0.4", "label": "set"}
    if isinstance(onto, KLBall):
        reverse = kind == "m"
        kl_ball(family, onto.center, onto.radius, reverse, plane=plane, ax=view.ax, **set_style)
    elif isinstance(onto, MeanConstraints | MeanBounds):
        # These sets are flat in η, so the tangent line is taken in η.
        etas = eta[None] + fisher_vector_product(family, theta, offsets)
        view.draw_curves(to_natural(family, etas), **set_style)
    else:
        tangent_line = theta[None] + offsets
        is_curved = isinstance(onto, Curved)
        curve = m_project(family, tangent_line, onto).theta if is_curved else tangent_line
        view.draw_curves(curve, **set_style)
    geodesics(family, source, theta, kind, plane=plane, ax=view.ax, **style)

    marker_vectors = 0.1 * length_scale * np.array([normal, normal + tangent, tangent])
    marker_offsets = view.push_forward(theta, marker_vectors)
    marker_xy = np.asarray(view.to_xy(theta))[None] + marker_offsets
    view.ax.plot(*marker_xy.T, color="k", linewidth=0.8)
    return points(family, [source, theta], ["source", "projection"], plane=plane, ax=view.ax)


def density(
    family: Family,
    source: Density | Tilted | Samples | ArrayInput,
    solution: Solution,
    x: ArrayInput | None = None,
    *,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws the density of a projection as a line over the shaded density of its source.

    Args:
        family: The exponential family, of dimension d, with scalar observations.
        source: A ``Density``, ``Tilted`` or ``Samples``, or natural parameters of shape ``(d,)``.
            ``Samples`` are drawn as a histogram.
        solution: The result of projecting or fitting ``source``, without batch axes.
        x: The observations at which to evaluate the densities, shape ``(n,)``. By default they
            span the 0.1% to 99.9% quantiles of samples from the projection.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot`` for the density of the projection.

    Returns:
        The axes, with a legend. If the projection failed, its density is NaN and is omitted.

    Raises:
        ValueError: If the observations are not scalars, or if ``solution`` has batch axes.

    Examples:
        Among the normals with mean 0, the m-projection of N(1, 1) is N(0, 2), whose density
        peaks at 1/√(4π).

        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> solution = ig.m_project(normal, [1.0, -0.5], ig.NaturalAffine([[0.0], [1.0]]))
        >>> ax = ig.plot.density(normal, [1.0, -0.5], solution, range(-4, 5), ax=ax)
        >>> print(f"{ax.lines[0].get_ydata().max():.4f}")
        0.2821
    """
    if family.event_shape or solution.theta.ndim != 1:
        raise ValueError("`density` needs scalar observations, and the solution of one projection.")
    ax = resolve_axes(ax)
    is_discrete = False
    if x is None:
        # A family has no quantile function. The fixed key makes the range reproducible.
        samples = np.asarray(sample(jax.random.key(0), family, solution.theta, 4000))
        lower, upper = np.quantile(samples, [0.001, 0.999])
        is_discrete = not isinstance(family.support, Interval) and bool((samples % 1 == 0).all())
        x = np.arange(lower // 1, upper + 2) if is_discrete else np.linspace(lower, upper, 601)
    x = np.asarray(x, float)

    source_style: dict[str, Any] = {"color": "0.8", "label": "source"}
    if isinstance(source, Samples):
        # matplotlib's type stubs omit arrays of bin edges.
        bins: Any = np.append(x, x[-1] + 1) - 0.5 if is_discrete else 40
        ax.hist(np.asarray(source.x), bins, weights=source.weights, density=True, **source_style)
    else:
        log_density = _compute_source_log_density(family, source, solution, x)
        ax.fill_between(x, np.exp(log_density), step="mid" if is_discrete else None, **source_style)
    style = {"label": "projection", "marker": "o" if is_discrete else None} | style
    ax.plot(x, np.exp(log_prob(family, solution.theta, x)), **style)
    ax.legend()
    return ax


def _compute_source_log_density(
    family: Family, source: Density | Tilted | ArrayInput, solution: Solution, x: np.ndarray
) -> AnyArray:
    """Evaluates the log density of ``source`` at ``x``, normalized by ``solution``."""
    if isinstance(source, Density):
        assert solution.log_normalizer is not None
        points = jnp.asarray(x)
        log_density = jax.vmap(source.log_density)(points) - solution.log_normalizer
        return np.where(jax.vmap(source.support.contains_point)(points), log_density, -np.inf)
    if isinstance(source, Tilted):
        args = source.args if isinstance(source.args, tuple) else (source.args,)
        log_factor = jax.vmap(lambda x: source.log_factor(x, *args))(x)
        return log_prob(family, source.theta, x) + log_factor - solution.log_normalizer
    return log_prob(family, source, x)
