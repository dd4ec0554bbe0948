"""Dual coordinates, densities, divergences, geodesics, curvature and nearest neighbors."""
