"""Quadrature rules for one panel, from polynomial interpolation at Chebyshev points."""

import numpy as np
from numpy.polynomial.chebyshev import chebvander


def compute_chebyshev_nodes(degree: int) -> np.ndarray:
    """Returns the ``degree + 1`` Chebyshev points of [0, 1], including both endpoints."""
    return np.sin(np.pi * np.arange(degree + 1) / degree / 2) ** 2


def build_coefficient_matrix(nodes: np.ndarray) -> np.ndarray:
    """Returns the matrix from values at ``nodes`` to their interpolant's Chebyshev coefficients."""
    return np.linalg.inv(chebvander(2 * nodes - 1, nodes.size - 1))


def compute_interpolatory_weights(nodes: np.ndarray, point_count: float = np.inf) -> np.ndarray:
    """Returns the weights that map values at ``nodes`` to the mean of their interpolant.

    Args:
        nodes: The interpolation nodes, in [0, 1].
        point_count: The mean is over this many equally spaced points of [0, 1]. If it is infinite,
            the mean is the integral.
    """
    # The Gauss rule for that measure is exact for the interpolant. It comes from the eigenvectors
    # of the Jacobi matrix, which holds the recurrence of the Gram polynomials.
    k = np.arange(1, nodes.size)
    subdiagonal = np.sqrt(k**2 * (1 - (k / point_count) ** 2) / (4 * k**2 - 1))
    subdiagonal /= 1 - 1 / point_count
    gauss_nodes, eigenvectors = np.linalg.eigh(np.diag(subdiagonal, -1))
    gauss_weights = eigenvectors[0] ** 2
    return gauss_weights @ chebvander(gauss_nodes, nodes.size - 1) @ build_coefficient_matrix(nodes)
