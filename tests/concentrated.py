"""Concentrated members of families, whose log density and entropy cancel, and mpmath references."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax.scipy.special import gammaln

import infogeo_jax as ig
from tests.exact import build_derivative
from tests.registry import REGISTRY

families = ig.families


@dataclasses.dataclass(frozen=True)
class ConcentratedCase:
    family: ig.Family
    psi: Callable  # ψ(θ), in mpmath.
    statistics: Callable  # t(x) for a flattened x, in mpmath.
    log_h: Callable  # log h(x) for a flattened x, in mpmath.
    make_theta: Callable  # Concentration -> θ.
    make_observation: Callable  # Deviations of the order of 1 / √concentration, shape (3,) -> x.
    expected_log_h: Callable | None = None  # (θ, η) -> E[log h], in mpmath.
    has_accurate_hessian: bool = False  # Whether its product with θ does not cancel.

    def compute_log_density(self, theta, x):
        return theta @ np.array(self.statistics(x)) - self.psi(theta) + self.log_h(x)

    def compute_entropy(self, theta):
        eta = build_derivative(self.psi)(theta)
        return self.psi(theta) - theta @ eta - self.expected_log_h(theta, eta)


def _make_case(name, *fields):
    has_accurate_hessian = name.endswith(("beta", "dirichlet", "mises", "fisher"))
    has_accurate_hessian |= name in ("gamma", "inverse_gamma")
    entry = REGISTRY[name]
    return ConcentratedCase(entry.family, entry.psi, *fields, has_accurate_hessian)


def _compute_logdet(x):
    return mp.log(x[0] * x[3] - ((x[1] + x[2]) / 2) ** 2)


def _compute_wishart_statistics(x):
    return [_compute_logdet(x), x[0], (x[1] + x[2]) / 2, x[3]]


def _invert_symmetric(x):
    off_diagonal = -(x[1] + x[2]) / 2
    return np.array([x[3], off_diagonal, off_diagonal, x[0]]) / mp.exp(_compute_logdet(x))


def _make_matrix(z):
    return np.array([[1 + z[0], z[1]], [z[1], 1 + z[2]]]) + np.array([[1, -1], [-1, 0]])


def _make_proportions(z):
    """Returns multiples of 2⁻⁵², so that their sum is exactly 1."""
    first, second = np.round((np.array([0.2, 0.3]) + z[:2] / 4) * 2.0**52) / 2.0**52
    return np.array([first, second, 1 - first - second])


def _compute_stick_statistics(x):
    total, remainder = sum(x), x[1] + x[2]
    fractions = [x[0] / total, remainder / total, x[1] / remainder, x[2] / remainder]
    return [mp.log(fraction) for fraction in fractions]


def _compute_inverse_gaussian_mean_log(theta):
    ratio = 4 * mp.sqrt(theta[0] * theta[1])
    return mp.log(theta[1] / theta[0]) / 2 - mp.exp(ratio) * mp.e1(ratio)


_GAMMA = _make_case(
    "gamma",
    lambda x: [mp.log(x[0]), x[0]],
    lambda x: -mp.log(x[0]),
    lambda a: [a, -a / 1000],
    lambda z: 1000 * (1 + z[0]),
    lambda theta, eta: -eta[0],
)
_DIRICHLET = _make_case(
    "dirichlet",
    lambda x: [mp.log(v) for v in x],
    lambda x: -sum(map(mp.log, x)),
    lambda a: [0.2 * a, 0.3 * a, 0.5 * a],
    _make_proportions,
    lambda theta, eta: -sum(eta),
)
CONCENTRATED_CASES = {
    "gamma": _GAMMA,
    "users_gamma": dataclasses.replace(
        _GAMMA,
        family=ig.Family(
            lambda t: gammaln(t[0]) - t[0] * jnp.log(-t[1]),
            [1.0, -1.0],
            sufficient_statistics=lambda x: jnp.stack([jnp.log(x), x]),
            log_base_measure=lambda x: -jnp.log(x),
            expected_log_base_measure=lambda theta, eta: -eta[0],
        ),
    ),
    "inverse_gamma": _make_case(
        "inverse_gamma",
        lambda x: [-mp.log(x[0]), 1 / x[0]],
        lambda x: -mp.log(x[0]),
        lambda a: [a, -a * 1000],
        lambda z: 1000 * (1 + z[0]),
        lambda theta, eta: eta[0],
    ),
    "beta": _make_case(
        "beta",
        lambda x: [mp.log(x[0]), mp.log1p(-x[0])],
        lambda x: -mp.log(x[0] * (1 - x[0])),
        lambda a: [0.3 * a, 0.7 * a],
        lambda z: 0.3 + z[0] / 2,
        lambda theta, eta: -sum(eta),
    ),
    "dirichlet": _DIRICHLET,
    "users_dirichlet": dataclasses.replace(
        _DIRICHLET,
        family=families.dirichlet(3).replace(
            log_partition=lambda t: gammaln(t).sum() - gammaln(t.sum()), guess=None
        ),
    ),
    "generalized_dirichlet": _make_case(
        "generalized_dirichlet",
        _compute_stick_statistics,
        lambda x: -sum(_compute_stick_statistics(x)) - mp.log(x[1] + x[2]),
        lambda a: [0.2 * a, 0.8 * a, 0.3 * a, 0.5 * a],
        _make_proportions,
        lambda theta, eta: -sum(eta) - eta[1],
    ),
    "wishart": _make_case(
        "wishart",
        _compute_wishart_statistics,
        lambda x: -1.5 * _compute_logdet(x),
        lambda a: [a, -a, -2 * a, -2 * a],
        _make_matrix,
        lambda theta, eta: -1.5 * eta[0],
    ),
    "inverse_wishart": _make_case(
        "inverse_wishart",
        lambda x: _compute_wishart_statistics(_invert_symmetric(x)),
        lambda x: -1.5 * _compute_logdet(x),
        lambda a: [a, -2 * a, 2 * a, -a],
        _make_matrix,
        lambda theta, eta: 1.5 * eta[0],
    ),
    "normal_gamma": _make_case(
        "normal_gamma",
        lambda x: [mp.log(x[1]), x[1], x[0] * x[1], x[0] ** 2 * x[1]],
        lambda x: -mp.log(x[1]) / 2,
        lambda a: [a, -a / 3 - a / 2, a, -a / 2],
        lambda z: [1 + z[0], 3 * (1 + z[1])],
        lambda theta, eta: -eta[0] / 2,
    ),
    "inverse_gaussian": _make_case(
        "inverse_gaussian",
        lambda x: [x[0], 1 / x[0]],
        lambda x: -1.5 * mp.log(x[0]),
        lambda a: [-a / 14, -3.5 * a],
        lambda z: 7 * (1 + z[0]),
        lambda theta, eta: -1.5 * _compute_inverse_gaussian_mean_log(theta),
    ),
    "generalized_inverse_gaussian": _make_case(
        "generalized_inverse_gaussian",
        lambda x: [mp.log(x[0]), x[0], 1 / x[0]],
        lambda x: -mp.log(x[0]),
        lambda a: [1.3, -a / 14, -3.5 * a],
        lambda z: 7 * (1 + z[0]),
        lambda theta, eta: -eta[0],
    ),
    "von_mises": _make_case(
        "von_mises",
        lambda x: [mp.cos(x[0]), mp.sin(x[0])],
        lambda x: 0,
        lambda a: [a * np.cos(1), a * np.sin(1)],
        lambda z: 1 + z[0],
        lambda theta, eta: 0,
    ),
    "von_mises_fisher": _make_case(
        "von_mises_fisher",
        lambda x: x / mp.sqrt(x @ x),
        lambda x: 0,
        lambda a: np.array([2, 3, 6]) * a / 7,
        lambda z: (np.array([2, 3, 6]) / 7 + z) / np.linalg.norm(np.array([2, 3, 6]) / 7 + z),
        lambda theta, eta: 0,
    ),
}


def compute_exact_fit(case, x, start):
    """Returns the θ that fits the rows of ``x``, by Newton's method, with its covariance."""
    target = np.mean([case.statistics(row) for row in x], axis=0)
    compute_mean, theta = build_derivative(case.psi), start
    for _ in range(5):
        inverse = np.array((mp.matrix(build_derivative(compute_mean)(theta)) ** -1).tolist())
        theta = theta - inverse @ (compute_mean(theta) - target)
    return theta, inverse / len(x)
