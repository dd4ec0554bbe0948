"""Fisher–Rao distances against geomstats, which is timed on a subset of the pairs."""

import functools
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

import infogeo_jax as ig
from benchmarks.harness import LIBRARY, Benchmark, Implementation, SpecTuple

_BASELINE_PAIR_COUNT = 10
_FAMILIES = {
    "beta": ig.families.beta(),
    "gamma": ig.families.gamma(),
    "dirichlet(4)": ig.families.dirichlet(4),
}


class _GeomstatsMetric(Protocol):
    """The part of geomstats' ``RiemannianMetric`` that is timed."""

    def dist(self, point_a: np.ndarray, point_b: np.ndarray) -> np.ndarray: ...


def _sample_pairs(name: str, pair_count: int, seed: int) -> np.ndarray:
    """Samples pairs of θ with magnitudes from 0.5 to 8, where geomstats is reliable."""
    magnitudes = 2 ** np.random.default_rng(seed).uniform(
        -1, 3, (2, pair_count, _FAMILIES[name].dim)
    )
    return np.float32(magnitudes * ([1, -1] if name == "gamma" else 1))


def _load_geomstats_metric(name: str) -> _GeomstatsMetric:
    """Imports geomstats and returns its Fisher–Rao metric for the family ``name``."""
    vars(np).setdefault("trapz", np.trapezoid)  # geomstats 2.8 imports it under its old name.
    from geomstats.information_geometry import beta, dirichlet, gamma

    spaces = {"beta": beta.BetaDistributions, "gamma": gamma.GammaDistributions}
    return (spaces[name]() if name in spaces else dirichlet.DirichletDistributions(4)).metric


def build_distance_benchmark(name: str, pair_count: int, seed: int) -> Benchmark:
    """Compares ``fisher_rao_distance`` with geomstats.

    The reference is the Fisher norm of ``ig.log_map`` in float64. The tests check exact distances.
    """
    family, pairs, subset = (
        _FAMILIES[name],
        _sample_pairs(name, pair_count, seed),
        slice(_BASELINE_PAIR_COUNT),
    )
    baseline_pairs = pairs[:, subset].astype(float)
    velocity = ig.log_map(family, *baseline_pairs)
    squared_norms = (velocity * ig.fisher_vector_product(family, baseline_pairs[0], velocity)).sum(
        1
    )
    if name == "gamma":
        baseline_pairs[..., 1] = -baseline_pairs[..., 0] / baseline_pairs[..., 1]
    implementations = {
        LIBRARY: Implementation(
            functools.partial(ig.fisher_rao_distance, family),
            tuple(jnp.asarray(pairs)),
            lambda x: x[subset],
        ),
        "geomstats": Implementation(
            _load_geomstats_metric(name).dist,
            tuple(baseline_pairs),
            use_jit=False,
            workload_fraction=_BASELINE_PAIR_COUNT / pair_count,
        ),
    }
    return Benchmark(implementations, np.asarray(squared_norms, float) ** 0.5)


def build_geodesic_benchmark(pair_count: int, seed: int) -> Benchmark:
    """Compares evaluating each geodesic at 100 points with computing only its length."""
    family, (p, q) = _FAMILIES["beta"], jnp.asarray(_sample_pairs("beta", pair_count, seed))
    compute_distance, t = (
        functools.partial(ig.fisher_rao_distance, family),
        jnp.linspace(0, 1, 101)[1:],
    )

    def evaluate_geodesics(p: Array, q: Array) -> Array:
        return ig.fisher_rao_geodesic(family, p[:, None], q[:, None], t)

    implementations = {
        LIBRARY: Implementation(
            evaluate_geodesics, (p, q), lambda path: 2 * compute_distance(p, path[:, 49])
        ),
        "our distances": Implementation(compute_distance, (p, q)),
    }
    return Benchmark(implementations, np.asarray(compute_distance(p, q), float))


def list_benchmarks(scale: int) -> list[SpecTuple]:
    """Lists the geodesic benchmarks, with batch sizes multiplied by ``scale``."""
    pair_count = scale * 1000
    return [
        *(
            (
                f"fisher_rao_distance {name} {pair_count}",
                200,
                functools.partial(build_distance_benchmark, name, pair_count),
            )
            for name in _FAMILIES
        ),
        (
            f"fisher_rao_geodesic beta {pair_count}x100",
            0.5,
            functools.partial(build_geodesic_benchmark, pair_count),
        ),
    ]
