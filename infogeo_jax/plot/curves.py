"""Plots of members and of the geodesics between them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.paths import e_geodesic, m_geodesic
from infogeo_jax.geometry.riemannian import fisher_rao_geodesic
from infogeo_jax.plot.planes import Plane, as_theta, merge_line_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GEODESIC_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "e": e_geodesic,
    "m": m_geodesic,
    "fisher_rao": fisher_rao_geodesic,
}
# Fixed colors keep each kind of geodesic recognizable across plots.
_GEODESIC_STYLES = {
    "e": {"color": "C0", "label": "e-geodesic"},
    "m": {"color": "C1", "label": "m-geodesic"},
    "fisher_rao": {"color": "C2", "label": "Fisher–Rao"},
}
# Chebyshev nodes on [0, 1], because a geodesic curves most near its endpoints.
_GEODESIC_TIMES = (1 - np.cos(np.linspace(0, np.pi, 101))) / 2


def validate_kind(kind: str, valid_kinds: Sequence[str] = tuple(_GEODESIC_FUNCTIONS)) -> str:
    """Returns ``kind``, or raises ``ValueError`` if it is not in ``valid_kinds``."""
    if kind not in valid_kinds:
        raise ValueError(f"`kind` must be one of {valid_kinds}, but is {kind!r}.")
    return kind


def points(
    family: Family,
    thetas: ArrayInput,
    labels: Sequence[str] = (),
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws members as a scatter plot, with optional labels.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        thetas: Natural parameters, shape ``(..., d)``.
        labels: Labels for the members in row-major order. Any further members are unlabeled.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.scatter``.

    Returns:
        The axes. A point outside the domain is drawn in the ``"theta"`` plane, and omitted in the
        others, where its coordinates are NaN.

    Raises:
        ValueError: If ``family`` cannot be plotted in ``plane``.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.points(normal, [[0.0, -0.5], [1.0, -0.5]], ["p", "q"], ax=ax)
        >>> ax.collections[0].get_offsets().tolist()
        [[0.0, -0.5], [1.0, -0.5]]
    """
    view = Plane.create(family, plane, ax)
    xy = np.reshape(view.to_xy(as_theta(family, thetas)), (-1, 2))
    # matplotlib rejects `color` together with `c`.
    default_color = {} if "c" in style else {"color": "k"}
    style = {"zorder": 3} | default_color | style
    view.ax.scatter(*xy.T, **style)
    for label, (x, y) in zip(labels, xy, strict=False):
        view.ax.annotate(label, (x, y), (5, 5), textcoords="offset points")
        view.ax.margins(0.12)  # Autoscaling ignores annotations.
    return view.ax


def geodesics(
    family: Family,
    p: ArrayInput,
    q: ArrayInput,
    kinds: Sequence[str] | str = ("e", "m", "fisher_rao"),
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws the geodesics of the given kinds from each ``p`` to the corresponding ``q``.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        p: Natural parameters of the start points, shape ``(..., d)``.
        q: Natural parameters of the end points, shape ``(..., d)``. Leading axes broadcast with
            ``p``.
        kinds: One or several of ``"e"``, ``"m"`` and ``"fisher_rao"``.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot``.

    Returns:
        The axes, with one labeled line artist added for each kind. A geodesic that evaluates to
        NaN is omitted.

    Raises:
        ValueError: If a kind is unknown, or if ``family`` cannot be plotted in ``plane``.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.geodesics(normal, [0.0, -0.5], [1.0, -0.5], "e", ax=ax)
        >>> [line.get_label() for line in ax.lines]
        ['e-geodesic']
    """
    view = Plane.create(family, plane, ax)
    endpoints = [as_theta(family, x)[..., None, :] for x in (p, q)]
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        thetas = _GEODESIC_FUNCTIONS[validate_kind(kind)](family, *endpoints, _GEODESIC_TIMES)
        view.draw_curves(thetas, **merge_line_style(_GEODESIC_STYLES[kind], style))
    return view.ax


def geodesic_grid(
    family: Family,
    corners: ArrayInput,
    kind: str = "e",
    lines: int = 7,
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws a grid of geodesics that join the opposite sides of a geodesic quadrilateral.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        corners: Natural parameters of the corners in order around the quadrilateral, shape
            ``(4, d)``.
        kind: ``"e"``, ``"m"`` or ``"fisher_rao"``.
        lines: The number of geodesics in each direction, including the two sides.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot``.

    Returns:
        The axes, with one line artist added for the whole grid. A geodesic that evaluates to NaN
        is omitted.

    Raises:
        ValueError: If ``corners`` has the wrong shape, if ``kind`` is unknown, or if ``family``
            cannot be plotted in ``plane``.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> corners = [[0.0, -1.0], [1.0, -1.0], [1.0, -0.5], [0.0, -0.5]]
        >>> ax = ig.plot.geodesic_grid(normal, corners, "e", ax=ax)
        >>> [line.get_label() for line in ax.lines]
        ['e-geodesic']
    """
    corners = as_theta(family, corners)
    if corners.shape != (4, family.dim):
        raise ValueError(f"`corners` must have shape {(4, family.dim)}, but has {corners.shape}.")
    # Sides i and i + 2 are opposite and have the same orientation.
    side_starts = corners[[0, 0, 3, 1], None]
    side_ends = corners[[1, 3, 2, 2], None]
    compute_geodesic = _GEODESIC_FUNCTIONS[validate_kind(kind)]
    sides = compute_geodesic(family, side_starts, side_ends, np.linspace(0, 1, lines))
    style = merge_line_style({"linewidth": 0.8}, style)
    return geodesics(family, sides[:2], sides[2:], kind, plane=plane, ax=ax, **style)
