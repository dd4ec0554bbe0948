"""The graph of the log-partition function ψ along a line."""

from typing import TYPE_CHECKING, Any

import numpy as np

from infogeo_jax._jax.types import ArrayInput
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.coordinates import log_partition, to_mean
from infogeo_jax.geometry.divergences import kl_divergence
from infogeo_jax.plot.planes import as_theta, resolve_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def bregman(
    family: Family, p: ArrayInput, q: ArrayInput, *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """Draws ψ along the line from ``p`` to ``q``, its tangent at ``p``, and their gap at ``q``.

    The gap is the Bregman divergence ψ(q) − ψ(p) − η(p)·(q − p), which equals KL(p‖q).

    Args:
        family: The exponential family, of any dimension d.
        p: Natural parameters of the point of tangency, shape ``(d,)``.
        q: Natural parameters at which the gap is drawn, shape ``(d,)``.
        ax: The matplotlib axes to draw on. Defaults to pyplot's current axes.
        **style: Passed to ``Axes.plot`` for the graph of ψ.

    Returns:
        The axes, with ``p`` at x = 0, ``q`` at x = 1, and a legend that gives the KL. The KL is
        NaN if either point is outside the domain.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> normal, ax = ig.families.normal(), Figure().subplots()
        >>> ax = ig.plot.bregman(normal, [0.0, -0.5], [1.0, -0.5], ax=ax)
        >>> print(ax.lines[-1].get_label())
        KL(p‖q) = 0.5
    """
    ax = resolve_axes(ax)
    p, q = as_theta(family, p), as_theta(family, q)
    t = np.linspace(-0.25, 1.25, 121)
    psi_p, psi_q = log_partition(family, [p, q])
    slope = np.asarray(to_mean(family, p)) @ (q - p)
    psi = np.asarray(log_partition(family, p + t[:, None] * (q - p)))
    # A pole of ψ just outside 0 ≤ t ≤ 1 would dominate the y range, so the graph is cut off at
    # one gap above the higher endpoint.
    is_visible = psi <= max(psi_p, psi_q) + psi_q - psi_p - slope
    style = {"label": "$\\psi$"} | style
    ax.plot(t[is_visible], psi[is_visible], **style)
    ax.plot(t, psi_p + slope * t, "--", color="0.4", label="tangent at p")
    gap_label = f"KL(p‖q) = {kl_divergence(family, p, q):.3g}"
    ax.plot([1, 1], [psi_p + slope, psi_q], color="C3", label=gap_label)
    ax.scatter([0, 1], [psi_p, psi_q], color="k", zorder=3)
    ax.set_xticks([0, 1], ["p", "q"])
    ax.legend()
    return ax
