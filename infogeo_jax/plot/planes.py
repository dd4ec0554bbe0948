"""The two-dimensional coordinate systems in which the members of a family are plotted."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.types import AnyArray, ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import Params
from infogeo_jax.core.validation import check_family
from infogeo_jax.geometry.coordinates import fisher_information, to_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# An equilateral triangle with unit sides, with one row per class.
_SIMPLEX_VERTICES = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
# Offsets in points that put each vertex label outside the triangle.
_VERTEX_LABEL_OFFSETS = [(-4, -12), (4, -12), (0, 5)]
# Tags the outline, so that later plots on the same axes do not draw it again.
_SIMPLEX_GID = "simplex"
# The "params" plane takes its axis labels from the family instead.
_AXIS_LABELS = {"theta": ("$\\theta_1$", "$\\theta_2$"), "eta": ("$\\eta_1$", "$\\eta_2$")}


def resolve_axes(ax: "Axes | None") -> "Axes":
    """Returns ``ax``, or pyplot's current axes if ``ax`` is None."""
    if ax is not None:
        return ax
    # matplotlib is an optional dependency, so importing the package must not import it.
    from matplotlib import pyplot

    return pyplot.gca()


def as_theta(family: Family, point: ArrayInput) -> np.ndarray:
    """Converts a θ or a ``Params`` to a float64 array of natural parameters."""
    if not isinstance(point, Params):
        return np.asarray(point, float)
    with jax.enable_x64(True):
        return np.asarray(family.from_params(**jax.tree.map(np.float64, point)), float)


def merge_line_style(defaults: dict[str, Any], style: dict[str, Any]) -> dict[str, Any]:
    """Returns ``defaults`` overridden by ``style``, which may use aliases such as ``lw``."""
    from matplotlib import cbook, lines

    return defaults | cbook.normalize_kwargs(style, lines.Line2D)


def simplex(labels: Sequence[str] = ("0", "1", "2"), *, ax: "Axes | None" = None) -> "Axes":
    """Draws the outline of the probability simplex over three classes.

    The other plot functions draw the outline if the axes lack one. Call this function before them
    to choose the labels.

    Args:
        labels: Three class names, for the bottom left, bottom right and top vertices.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.

    Returns:
        The axes, with an equal aspect ratio and the axis lines hidden.

    Raises:
        ValueError: If ``labels`` does not have three entries.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = ig.plot.simplex(["rock", "paper", "scissors"], ax=Figure().subplots())
        >>> [text.get_text() for text in ax.texts]
        ['rock', 'paper', 'scissors']
    """
    ax = resolve_axes(ax)
    ax.fill(*_SIMPLEX_VERTICES.T, fill=False, color="0.3", gid=_SIMPLEX_GID)
    for (x, y), label, offset in zip(_SIMPLEX_VERTICES, labels, _VERTEX_LABEL_OFFSETS, strict=True):
        ax.annotate(label, (x, y), offset, textcoords="offset points", ha="center")
    ax.set_aspect("equal")
    ax.set_axis_off()
    return ax


@dataclasses.dataclass(frozen=True)
class Plane:
    """A map from the members of a family to (x, y) coordinates on matplotlib axes.

    Attributes:
        family: The family, of dimension d = 2, or d = 3 for three classes.
        name: ``"theta"``, ``"eta"``, ``"params"`` or ``"simplex"``.
        ax: The axes to draw on.
    """

    family: Family
    name: str
    ax: "Axes"

    @classmethod
    def create(cls, family: Family, name: str | None, ax: "Axes | None") -> Self:
        """Validates the plane ``name``, and labels the axes or draws the simplex outline."""
        check_family(family)
        metric = fisher_information(family, family.reference) if family.dim == 3 else np.eye(1)
        # Three logits are invariant to a common shift, so (1, 1, 1) is in the metric's null space.
        has_three_classes = np.allclose(metric.sum(1), 0, atol=1e-5)
        valid_names = ("simplex",) if has_three_classes else ("theta", "eta", "params")
        if family.dim != 2 and not has_three_classes:
            raise ValueError(
                f"A plot needs two parameters or three classes, but {family.name} has "
                f"{family.dim} parameters. Hold the others fixed with `ig.restricted`."
            )
        if name not in (None, *valid_names):
            raise ValueError(
                f"For {family.name}, `plane` must be one of {valid_names}, not {name!r}."
            )
        plane = cls(family, name or valid_names[0], resolve_axes(ax))
        if not has_three_classes:
            labels = _AXIS_LABELS.get(plane.name)
            x_label, y_label = labels or plane._flatten_standard_params(family.reference)
            plane.ax.set(xlabel=x_label, ylabel=y_label)
        elif not plane.ax.findobj(lambda artist: artist.get_gid() == _SIMPLEX_GID):
            simplex(ax=plane.ax)
        return plane

    def _flatten_standard_params(self, theta: ArrayInput) -> dict[str, Array]:
        """Returns the two scalar standard parameters by axis label, with any ``loc`` first."""
        leaves = jax.tree.leaves_with_path(self.family.to_params(theta))
        batch_shape = np.shape(theta)[:-1]
        scalar_params = {}
        for path, value in sorted(leaves, key=lambda leaf: leaf[0][-1].key != "loc"):
            columns = value.reshape(*batch_shape, -1)
            column_count = columns.shape[-1]
            name = jax.tree_util.keystr(path, simple=True, separator=" ")
            for i in range(column_count):
                scalar_params[name if column_count == 1 else f"{name}[{i}]"] = columns[..., i]
        if len(scalar_params) != 2:
            raise ValueError(
                f'`plane="params"` needs two standard parameters, not {list(scalar_params)}.'
            )
        return scalar_params

    def to_xy(self, theta: ArrayInput) -> Array:
        """Maps ``theta`` of shape ``(..., d)`` to plot coordinates of shape ``(..., 2)``."""
        if self.name == "params":
            return jnp.stack(list(self._flatten_standard_params(theta).values()), -1)
        if self.name == "theta":
            return jnp.asarray(theta)
        eta = to_mean(self.family, theta)
        if self.name == "eta":
            return eta
        # The η of a multinomial sums to its total count, not to 1.
        return eta / eta.sum(-1, keepdims=True) @ _SIMPLEX_VERTICES

    def push_forward(self, theta: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Maps tangent vectors ``v`` at ``theta``, shape ``(..., d)``, to shape ``(..., 2)``."""
        primal, tangent = (jnp.asarray(x, float) for x in np.broadcast_arrays(theta, v))
        return np.asarray(jax.jvp(self.to_xy, (primal,), (tangent,))[1])

    def draw_curves(self, thetas: AnyArray, **style: Any) -> None:
        """Draws each curve in ``thetas``, of shape ``(..., point_count, d)``."""
        xy = np.asarray(self.to_xy(thetas))
        curves = xy.reshape(-1, *xy.shape[-2:])
        # Joined by NaN separators, the curves form one artist with at most one legend entry.
        separators = np.full_like(curves[:, :1], np.nan)
        self.ax.plot(*np.concatenate([curves, separators], 1).reshape(-1, 2).T, **style)

    def compute_orthonormal_basis(self, theta: np.ndarray) -> np.ndarray:
        """Returns two Fisher-orthonormal tangent vectors at ``theta``, shape ``(..., 2, d)``."""
        metric = np.asarray(fisher_information(self.family, theta), float)
        eigenvalues, eigenvectors = np.linalg.eigh(metric)
        # Keeping the two largest eigenvalues drops the null space of three logits.
        return (eigenvectors[..., -2:] / np.sqrt(eigenvalues[..., None, -2:])).mT
