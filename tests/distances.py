"""Closed-form Fisher–Rao distances, each with a sampler of θ over orders of magnitude."""

import numpy as np
from scipy import integrate, linalg, special

import infogeo_jax as ig

families = ig.families


def sample_normal_points(rng, count, decades):
    scale = 10 ** rng.uniform(-decades, decades, count)
    loc = rng.normal(size=count) * 10 ** rng.uniform(-decades, decades, count)
    return np.c_[loc, np.full(count, -0.5)] / scale[:, None] ** 2


def compute_hyperbolic_distance(p, q):
    (m1, s1), (m2, s2) = ((-t[..., 0] / t[..., 1] / 2, (-2 * t[..., 1]) ** -0.5) for t in (p, q))
    return 8**0.5 * np.arcsinh(np.hypot((m1 - m2) / 2**0.5, s1 - s2) / (2 * np.sqrt(s1 * s2)))


def compute_spherical_distance(p, q):
    chord = np.linalg.norm(special.softmax(p, -1) ** 0.5 - special.softmax(q, -1) ** 0.5, axis=-1)
    return 4 * np.arcsin(chord / 2)


def sample_zero_mean_normal_points(rng, count, decades, size=3):
    rotations = np.linalg.qr(rng.normal(size=(count, size, size)))[0]
    precision = rotations * 10 ** rng.uniform(-decades, decades, (count, 1, size)) @ rotations.mT
    return np.c_[
        np.zeros((count, size)), (-precision / (1 + np.eye(size)))[:, *np.triu_indices(size)]
    ]


def compute_positive_definite_distance(ps, qs, size=3):
    def unpack_precision(theta):
        upper = np.zeros((size, size))
        upper[np.triu_indices(size)] = -theta[size:]
        return upper + upper.T

    log_eigenvalues = [
        np.log(linalg.eigvalsh(unpack_precision(p), unpack_precision(q)))
        for p, q in zip(ps, qs, strict=True)
    ]
    return np.linalg.norm(log_eigenvalues, axis=1) / 2**0.5


def integrate_chi_square_distance(ps, qs):
    """Integrates the line element of the chi-square metric, which is the trigamma function."""

    def compute_speed(u):
        return np.exp(u) * special.polygamma(1, np.exp(u)) ** 0.5

    limits = np.log(np.c_[ps, qs])
    return np.abs([integrate.quad(compute_speed, *pair, epsrel=1e-11)[0] for pair in limits])


def make_logit_sampler(size):
    return lambda rng, count, decades: rng.normal(size=(count, size)) * np.log(10) * decades


CLOSED_FORMS = {
    "normal": (families.normal(), sample_normal_points, compute_hyperbolic_distance),
    "categorical": (families.categorical(4), make_logit_sampler(4), compute_spherical_distance),
    "a user's categorical": (
        ig.Family(ig.special.logsumexp, np.zeros(7)),
        make_logit_sampler(7),
        compute_spherical_distance,
    ),
    "bernoulli": (
        families.bernoulli(),
        make_logit_sampler(1),
        lambda p, q: compute_spherical_distance(*(np.c_[t, 0 * t] for t in (p, q))),
    ),
    "poisson": (
        families.poisson(),
        make_logit_sampler(1),
        lambda p, q: 2 * np.abs(np.exp(p / 2) - np.exp(q / 2))[:, 0],
    ),
    "chi_square": (
        families.chi_square(),
        lambda rng, count, decades: 10 ** rng.uniform(-decades, decades, (count, 1)),
        integrate_chi_square_distance,
    ),
    "zero-mean normals": (
        families.multivariate_normal(3),
        lambda rng, count, decades: sample_zero_mean_normal_points(rng, count, decades * 2 / 3),
        compute_positive_definite_distance,
    ),
}
