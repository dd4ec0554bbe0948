"""Conversions between ``(family, theta)`` and the distributions of NumPyro and distrax.

Both directions work under ``jit``. Neither package is imported until a conversion needs it.
"""

from infogeo_jax.interop.exporters import to_distrax, to_numpyro
from infogeo_jax.interop.importers import from_distribution

__all__ = ["from_distribution", "to_distrax", "to_numpyro"]
