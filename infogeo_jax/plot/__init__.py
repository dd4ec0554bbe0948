"""Plots of families with two parameters or three classes. Requires the ``plot`` extra.

Each function draws on the matplotlib axes ``ax``, or on the current axes if ``ax`` is None, and
returns the axes. ``plane`` selects the coordinates: ``"theta"`` (natural parameters), ``"eta"``
(mean parameters), ``"params"`` (standard parameters) or, for three classes, ``"simplex"``. Other
keyword arguments are passed to matplotlib.
"""

from infogeo_jax.plot.curves import geodesic_grid, geodesics, points
from infogeo_jax.plot.neighborhoods import fisher_ellipses, kl_ball, kl_contours
from infogeo_jax.plot.planes import simplex
from infogeo_jax.plot.potentials import bregman
from infogeo_jax.plot.projections import density, projection

__all__ = [
    "bregman",
    "density",
    "fisher_ellipses",
    "geodesic_grid",
    "geodesics",
    "kl_ball",
    "kl_contours",
    "points",
    "projection",
    "simplex",
]
