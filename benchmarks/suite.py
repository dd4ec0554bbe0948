"""The list of baseline comparisons (the `peers` selector), with the target speedup of each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import efax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import infogeo_jax as ig
from benchmarks import cases, geodesics, learning, projections, search
from benchmarks.cases import FamilyCase
from benchmarks.harness import LIBRARY, Benchmark, Implementation

EfaxNatural = efax.NaturalParametrization


class BenchmarkSpec(NamedTuple):
    """One row of the comparison table. Its inputs are built only if it is selected."""

    name: str
    target_speedup: float
    build_benchmark: Callable[[int], Benchmark]  # Takes a seed.


def _to_device(tree: chex.ArrayTree) -> chex.ArrayTree:
    """Converts every leaf of ``tree`` to a float32 JAX array."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)


def _get_efax_converters(
    case: FamilyCase,
) -> tuple[
    Callable[..., EfaxNatural],
    Callable[..., efax.ExpectationParametrization],
    Callable[..., np.ndarray],
]:
    """Returns converters from θ to efax, from η to efax, and from efax back to θ."""
    if case.family == ig.families.gamma():
        return (
            lambda t: efax.GammaNP(t[..., 1], t[..., 0] - 1),
            lambda eta: efax.GammaEP(eta[..., 1], eta[..., 0]),
            lambda t: np.stack([np.float64(1) + t.shape_minus_one, t.negative_rate], -1),
        )
    natural_class, mean_class = (
        (efax.BetaNP, efax.BetaEP) if case.family.dim == 2 else (efax.DirichletNP, efax.DirichletEP)
    )
    return (
        lambda t: natural_class(t - 1),
        mean_class,
        lambda t: np.asarray(t.alpha_minus_one, np.float64) + 1,
    )


def _solve_reference_theta(
    case: FamilyCase, eta: np.ndarray, initial_guess: np.ndarray
) -> np.ndarray:
    """Inverts SciPy's η(θ) by finite-difference Newton steps from a close ``initial_guess``."""
    theta = initial_guess
    for _ in range(6):
        steps = 1e-6 * theta[..., None, :] * np.eye(theta.shape[-1])
        differences = case.compute_eta(theta[..., None, :] + steps) - case.compute_eta(
            theta[..., None, :] - steps
        )
        residual = (eta - case.compute_eta(theta))[..., None]
        theta = theta * (1 + 2e-6 * np.linalg.solve(differences.mT, residual)[..., 0])
    return theta


def _build_to_natural_benchmark(case: FamilyCase, count: int, seed: int) -> Benchmark:
    """Compares ``to_natural`` with efax on ``count`` points."""
    theta = case.sample_points(seed, count)
    eta = _to_device(case.compute_eta(theta))
    _, to_efax_mean, from_efax = _get_efax_converters(case)
    implementations = {
        LIBRARY: Implementation(functools.partial(ig.to_natural, case.family), (eta,)),
        "efax": Implementation(lambda eta: eta.to_nat(), (to_efax_mean(eta),), from_efax),
    }
    return Benchmark(
        implementations, _solve_reference_theta(case, np.asarray(eta, np.float64), theta), 1
    )


def _build_m_geodesic_benchmark(case: FamilyCase, count: int, seed: int) -> Benchmark:
    """Compares ``m_geodesic`` with efax on ``count`` geodesics of ``count`` points each."""
    p, q = (
        case.sample_points(2 * seed, count)[:, None],
        case.sample_points(2 * seed + 1, count)[:, None],
    )
    t = np.linspace(0, 1, count, dtype=np.float32)
    to_efax_natural, _, from_efax = _get_efax_converters(case)

    def interpolate_with_efax(p: EfaxNatural, q: EfaxNatural, t: Array) -> EfaxNatural:
        def interpolate_leaf(a: Array, b: Array) -> Array:
            weight = t.reshape(1, -1, *[1] * (a.ndim - 2))
            return (1 - weight) * a + weight * b

        return jax.tree.map(interpolate_leaf, p.to_exp(), q.to_exp()).to_nat()

    args = _to_device((p, q, t))
    interpolate_with_library = functools.partial(ig.m_geodesic, case.family)
    implementations = {
        LIBRARY: Implementation(interpolate_with_library, args),
        "efax": Implementation(
            interpolate_with_efax,
            (to_efax_natural(args[0]), to_efax_natural(args[1]), args[2]),
            from_efax,
        ),
    }
    weight = t.astype(np.float64)[:, None]
    eta = (1 - weight) * case.compute_eta(p) + weight * case.compute_eta(q)
    # The library's result is only the initial guess: the fixed point depends on SciPy's η alone.
    initial_guess = np.asarray(ig.m_geodesic(case.family, p, q, t), np.float64)
    jax.clear_caches()
    return Benchmark(implementations, _solve_reference_theta(case, eta, initial_guess), 1)


def list_benchmarks(scale: int) -> list[BenchmarkSpec]:
    """Lists all baseline comparisons, with batch sizes multiplied by ``scale``."""
    grid_size = round(100 * scale**0.5)
    modules = (projections, learning, geodesics, search)
    solver_cases = {
        "gamma": cases.make_gamma_case(),
        "beta": cases.make_beta_case(),
        "dirichlet(8)": cases.make_dirichlet_case(8),
    }
    return [
        *(
            BenchmarkSpec(
                f"to_natural {name} {grid_size**2}",
                20,
                functools.partial(_build_to_natural_benchmark, case, grid_size**2),
            )
            for name, case in solver_cases.items()
        ),
        *(
            BenchmarkSpec(
                f"m_geodesic {name} {grid_size}x{grid_size}",
                20,
                functools.partial(_build_m_geodesic_benchmark, case, grid_size),
            )
            for name, case in solver_cases.items()
        ),
        *(BenchmarkSpec(*fields) for module in modules for fields in module.list_benchmarks(scale)),
    ]
