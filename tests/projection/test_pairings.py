"""Each direction, source and set: values against SciPy, derivatives against finite differences.

All problems use the normal family. A scalar, s, perturbs every array and closure of a problem.
"""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import infogeo_jax as ig

pytestmark = pytest.mark.thorough

NORMAL = ig.families.normal()
SOURCES = {
    "m": ["member", "moments", "samples", "density", "tilted"],
    "e": ["member", "density", "tilted", "expected"],
}
SETS = ["family", "affine", "curved", "constraints", "bounds", "ball"]
ALL_PAIRINGS = [(d, *pair) for d in SOURCES for pair in itertools.product(SOURCES[d], SETS)]
# Sources and sets interact through one small interface, so by default each is covered once.
COVERING_PAIRINGS = [
    ("m", "density", "family"),
    ("m", "tilted", "affine"),
    ("m", "samples", "curved"),
    ("m", "moments", "constraints"),
    ("m", "member", "ball"),
    ("e", "member", "bounds"),
    ("e", "member", "ball"),
    ("e", "member", "affine"),
    ("e", "expected", "ball"),
    ("e", "density", "family"),
]
PROBLEM_COUNT, DIFFERENCE_STEP = 6, 1e-4
GRID = np.linspace(-14, 14, 2801)


def convert_to_natural(mean, scale, xp=np):
    return xp.stack([mean, -0.5 + 0 * mean]) / scale**2


def compute_log_mixture(x, z, xp=np):
    return xp.logaddexp(-((x - z[0] - 0.7) ** 2) / 2, z[1] - (x - z[0] + 0.7) ** 2 / 2)


def compute_quartic_expectation(eta, z):
    """E[z₀x − x⁴·exp(z₁)/8] under a normal."""
    return z[0] * eta[0] - jnp.exp(z[1]) * (3 * eta[1] ** 2 - 2 * eta[0] ** 4) / 8


def build_source(kind, z):
    theta = convert_to_natural(z[0], jnp.exp(z[1] / 2), jnp)
    return {
        "member": theta,
        "moments": ig.Moments(jnp.stack([z[0], z[0] ** 2 + jnp.exp(z[1])])),
        "samples": ig.Samples(z[0] + jnp.exp(z[1] / 2) * jnp.array([-1.0, 1.0])),
        "density": ig.Density(
            lambda x: compute_log_mixture(x, z, jnp), ig.Interval(-np.inf, np.inf)
        ),
        "tilted": ig.Tilted(theta, lambda x, a: jax.nn.log_sigmoid(a * x + z[0]), (z[2],)),
        "expected": ig.ExpectedLogDensity(lambda eta: compute_quartic_expectation(eta, z)),
    }[kind]


def build_set(kind, z):
    row = jnp.stack([1 + 0 * z[3], z[3] / 8])
    return {
        "family": None,
        "affine": ig.NaturalAffine(row[:, None], jnp.stack([z[4], -1 + z[5] / 4])),
        "curved": ig.Curved(
            lambda u: convert_to_natural(u["mean"], jnp.exp(z[3] * u["mean"] / 4), jnp),
            {"mean": 0.0},
        ),
        "constraints": ig.MeanConstraints(row[None], z[4:5] / 2),
        "bounds": ig.MeanBounds(
            lambda eta: (row @ eta, eta[1]),
            (z[4] / 2 - 0.3, -np.inf),
            (z[4] / 2 + 0.3, 1.5 + z[5] / 4),
        ),
        "ball": ig.KLBall(
            convert_to_natural(z[3] / 2, jnp.exp(z[4] / 4), jnp), 0.1 * jnp.exp(2 * z[5])
        ),
    }[kind]


def build_scipy_objective(direction, kind, z):
    """Returns the objective as a function of (mean, log scale), using the trapezoid rule."""
    normal_log_density = stats.norm.logpdf(GRID, z[0], np.exp(z[1] / 2))
    log_p = {
        "density": compute_log_mixture(GRID, z),
        "tilted": normal_log_density + special.log_expit(z[2] * GRID + z[0]),
        "expected": z[0] * GRID - np.exp(z[1]) * GRID**4 / 8,
    }.get(kind, normal_log_density)
    if kind != "expected":
        log_p = log_p - special.logsumexp(log_p) - np.log(GRID[1] - GRID[0])
    source_log_term = 0 if kind in ("moments", "samples") else log_p

    def compute_objective(v):
        log_q = stats.norm.logpdf(GRID, v[0], np.exp(v[1]))
        terms = (
            np.exp(log_p) * (source_log_term - log_q)
            if direction == "m"
            else np.exp(log_q) * (log_q - log_p)
        )
        return terms.sum() * (GRID[1] - GRID[0])

    return compute_objective


def build_scipy_constraints(direction, kind, z):
    def compute_eta(v):
        return np.array([v[0], v[0] ** 2 + np.exp(2 * v[1])])

    def compute_mean_residual(v):
        return compute_eta(v) @ [1, z[3] / 8] - z[4] / 2

    def compute_affine_residual(v):
        return (convert_to_natural(v[0], np.exp(v[1])) - [z[4], -1 + z[5] / 4]) @ [z[3] / 8, -1]

    def compute_ball_slack(v):
        p, q = (v, [z[3] / 2, z[4] / 4])[:: 1 if direction == "e" else -1]
        kl = q[1] - p[1] + (np.exp(2 * p[1]) + (p[0] - q[0]) ** 2) / np.exp(2 * q[1]) / 2 - 0.5
        return 0.1 * np.exp(2 * z[5]) - kl

    constraints_by_kind = {
        "family": [],
        "affine": [("eq", compute_affine_residual)],
        "curved": [("eq", lambda v: v[1] - z[3] * v[0] / 4)],
        "constraints": [("eq", compute_mean_residual)],
        "bounds": [
            (
                "ineq",
                lambda v: [
                    0.3 + compute_mean_residual(v),
                    0.3 - compute_mean_residual(v),
                    1.5 + z[5] / 4 - compute_eta(v)[1],
                ],
            )
        ],
        "ball": [("ineq", compute_ball_slack)],
    }
    return [{"type": name, "fun": fun} for name, fun in constraints_by_kind[kind]]


@pytest.mark.parametrize(
    ("direction", "source", "onto"),
    ALL_PAIRINGS if os.environ.get("INFOGEO_EVERY_PAIRING") else COVERING_PAIRINGS,
)
def test_projection_matches_scipy_and_finite_differences(direction, source, onto, x64):
    rng = np.random.default_rng(ALL_PAIRINGS.index((direction, source, onto)))
    problems, perturbations = rng.uniform(-1, 1, (2, PROBLEM_COUNT, 6))
    project = ig.m_project if direction == "m" else ig.e_project

    def compute_scalar_output(s, z, perturbation):
        z = z + s * perturbation
        solution = project(NORMAL, build_source(source, z), build_set(onto, z))
        coordinates = sum(x.sum() for x in jax.tree.leaves(solution.coordinates))
        return solution.theta @ np.array([0.7, -1.3]) + solution.value + coordinates / 3, solution

    def compute_derivatives(s, *problem):
        value_and_grad = jax.value_and_grad(
            lambda s: compute_scalar_output(s, *problem), has_aux=True
        )
        ((value, solution), first_derivative), (_, second_derivative) = jax.jvp(
            value_and_grad, (s,), (jnp.ones_like(s),)
        )
        return value, first_derivative, second_derivative, solution

    evaluate_batch = jax.jit(jax.vmap(compute_derivatives))
    at_minus_step, at_zero, at_plus_step = (
        evaluate_batch(np.full(PROBLEM_COUNT, s), problems, perturbations)
        for s in (-DIFFERENCE_STEP, 0.0, DIFFERENCE_STEP)
    )
    solution = at_zero[3].raise_if_failed()
    for order in (0, 1):
        differences = (at_plus_step[order] - at_minus_step[order]) / (2 * DIFFERENCE_STEP)
        np.testing.assert_allclose(at_zero[order + 1], differences, rtol=1e-5, atol=1e-6)

    for z, theta, value in zip(problems, np.asarray(solution.theta), solution.value, strict=True):
        expected = optimize.minimize(
            build_scipy_objective(direction, source, z),
            [0, 0],
            method="SLSQP",
            jac="3-point",
            constraints=build_scipy_constraints(direction, onto, z),
            options={"ftol": 1e-14, "maxiter": 300},
        )
        np.testing.assert_allclose(
            theta, convert_to_natural(expected.x[0], np.exp(expected.x[1])), atol=1e-5
        )
        np.testing.assert_allclose(value, expected.fun, atol=1e-8)
