"""Plots of the neighborhoods of a member, in the KL divergence and in the Fisher metric."""

from typing import TYPE_CHECKING, Any

import numpy as np

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.coordinates import in_domain
from infogeo_jax.geometry.divergences import kl_divergence
from infogeo_jax.plot.planes import Plane, as_theta, merge_line_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# One vertex per degree, with the first repeated to close the curve.
_ANGLES = np.linspace(0, 2 * np.pi, 361)
_UNIT_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
# The bisection brackets the length of each ray within e^±12 of its quadratic approximation.
_MAX_LOG_SCALE = 12.0
# This reduces the bracket to a relative width of about 1e-6, far below one pixel.
_BISECTION_STEPS = 24


def _validate_centers(family: Family, centers: np.ndarray, name: str) -> None:
    """Raises a ``ValueError`` unless all ``centers``, shape ``(n, d)``, are interior points."""
    is_valid = np.isfinite(centers).all(-1) & np.asarray(in_domain(family, centers))
    if not is_valid.all():
        raise ValueError(
            f"`{name}` must be finite and inside the domain of {family.name}, but "
            f"{centers[~is_valid][0].tolist()} is not."
        )


def _validate_radii(radii: ArrayInput, name: str) -> np.ndarray:
    """Returns ``radii`` as an array. Raises a ``ValueError`` unless all are finite and ≥ 0."""
    radii = np.asarray(radii, float)
    if not (np.isfinite(radii) & (radii >= 0)).all():
        raise ValueError(f"`{name}` must be finite and nonnegative, but is {radii.tolist()}.")
    return radii


def _compute_kl_spheres(
    plane: Plane, center: ArrayInput, radii: ArrayInput, reverse: bool
) -> np.ndarray:
    """Finds the members at each KL divergence in ``radii`` from ``center``.

    Bisection applies because the KL in either direction increases along a ray from ``center`` in θ.

    Args:
        plane: The plane, which provides the family.
        center: Natural parameters, shape ``(d,)``.
        radii: KL divergences, a scalar or of shape ``(radius_count,)``.
        reverse: Whether to use KL(center‖q) instead of KL(q‖center).

    Returns:
        Natural parameters of shape ``(radius_count, angle_count, d)``.
    """
    center = as_theta(plane.family, center)
    if center.shape != (plane.family.dim,):
        raise ValueError(f"`center` must have shape {(plane.family.dim,)}, but has {center.shape}.")
    _validate_centers(plane.family, center[None], "center")
    radii = np.reshape(radii, (-1, 1))
    # To second order, the KL is half the squared Fisher length.
    rays = np.sqrt(2 * radii)[..., None] * (_UNIT_CIRCLE @ plane.compute_orthonormal_basis(center))
    log_scales = np.full(rays.shape[:2], -_MAX_LOG_SCALE)
    for step in range(_BISECTION_STEPS):
        trial_log_scales = log_scales + _MAX_LOG_SCALE / 2**step
        trial_thetas = center + np.exp(trial_log_scales)[..., None] * rays
        p, q = (center, trial_thetas) if reverse else (trial_thetas, center)
        # The KL is NaN outside the domain, which counts as outside the ball.
        is_inside = np.asarray(kl_divergence(plane.family, p, q)) <= radii
        log_scales = np.where(is_inside, trial_log_scales, log_scales)
    return center + np.exp(log_scales)[..., None] * rays


def kl_ball(
    family: Family,
    center: ArrayInput,
    radius: float,
    reverse: bool = False,
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Fills the region of the members q with KL(q‖center) ≤ radius.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        center: Natural parameters inside the domain, shape ``(d,)``.
        radius: The bound on the KL divergence, in nats.
        reverse: Whether to bound KL(center‖q) instead.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.fill``.

    Returns:
        The axes, with one polygon added.

    Raises:
        ValueError: If ``family`` cannot be plotted in ``plane``, ``center`` is not a finite point
            of the domain, or ``radius`` is negative or not finite.

    Examples:
        Within 0.5 nats of the standard normal, the largest ``loc`` is 1.

        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.kl_ball(normal, [0.0, -0.5], 0.5, plane="params", ax=ax)
        >>> print(f"{ax.patches[0].get_xy()[:, 0].max():.2f}")
        1.00
    """
    view = Plane.create(family, plane, ax)
    boundary = _compute_kl_spheres(view, center, _validate_radii(radius, "radius"), reverse)[0]
    style = {"alpha": 0.3} | style
    view.ax.fill(*np.asarray(view.to_xy(boundary)).T, **style)
    return view.ax


def kl_contours(
    family: Family,
    center: ArrayInput,
    levels: ArrayInput = (0.02, 0.05, 0.1, 0.2),
    reverse: bool = False,
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws the contours KL(q‖center) = level, each labeled with its level.

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        center: Natural parameters inside the domain, shape ``(d,)``.
        levels: KL divergences in nats, a scalar or of shape ``(n,)``.
        reverse: Whether to draw the contours of KL(center‖q) instead.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot``. The labels also use ``color``.

    Returns:
        The axes, with one line artist added for all contours, and one label for each.

    Raises:
        ValueError: If ``family`` cannot be plotted in ``plane``, ``center`` is not a finite point
            of the domain, or a level is negative or not finite.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.kl_contours(normal, [0.0, -0.5], [0.5], ax=ax)
        >>> [text.get_text() for text in ax.texts]
        ['0.5']
    """
    view = Plane.create(family, plane, ax)
    spheres = _compute_kl_spheres(view, center, _validate_radii(levels, "levels"), reverse)
    style = merge_line_style({"color": "C0", "linewidth": 1}, style)
    view.draw_curves(spheres, **style)
    for level, contour in zip(np.ravel(levels), np.asarray(view.to_xy(spheres)), strict=True):
        label_xy = contour[np.nanargmax(contour[:, 1])]
        view.ax.annotate(
            f"{level:g}", label_xy, ha="center", va="bottom", size="small", color=style["color"]
        )
    return view.ax


def fisher_ellipses(
    family: Family,
    thetas: ArrayInput,
    radius: float = 0.1,
    *,
    plane: str | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Fills, at each member, the ellipse of tangent vectors v with vᵀ∇²ψ(θ)v ≤ radius².

    Args:
        family: A family of dimension d = 2, or one over three classes (d = 3).
        thetas: Natural parameters inside the domain, shape ``(..., d)``.
        radius: The length of the vectors in the Fisher metric.
        plane: ``"theta"`` (the default), ``"eta"`` or ``"params"`` if d = 2; ``"simplex"`` (the
            default) for three classes.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.fill``.

    Returns:
        The axes, with one polygon added for each member.

    Raises:
        ValueError: If ``family`` cannot be plotted in ``plane``, or one of ``thetas`` is not a
            finite point of the domain.

    Examples:
        The Fisher matrix of the standard normal is diag(1, 2), so the semi-axis along θ₁ is
        ``radius``.

        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.fisher_ellipses(normal, [0.0, -0.5], radius=0.1, ax=ax)
        >>> print(f"{ax.patches[0].get_xy()[:, 0].max():.2f}")
        0.10
    """
    view = Plane.create(family, plane, ax)
    thetas = as_theta(family, thetas).reshape(-1, family.dim)
    _validate_centers(family, thetas, "thetas")
    semi_axes = view.push_forward(thetas[:, None], radius * view.compute_orthonormal_basis(thetas))
    centers = np.asarray(view.to_xy(thetas))
    style = {"color": "C4", "alpha": 0.5, **style}
    for center, offsets in zip(centers, _UNIT_CIRCLE @ semi_axes, strict=True):
        view.ax.fill(*(center + offsets).T, **style)
    return view.ax
