"""The time of a first call, which traces and compiles, relative to that of an optimistix layer."""

import dataclasses
import functools
import importlib
import statistics
import time
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

import infogeo_jax as ig
from benchmarks.divergences import workloads
from benchmarks.divergences.comparison import add_gradient, sample_inputs
from benchmarks.markdown import format_number, format_row

_BATCH_SIZE = 4096
_YARDSTICK_REPEATS = 3
_WORKLOADS = [
    workloads.make_gamma_workload(_BATCH_SIZE),
    workloads.make_dirichlet_workload(_BATCH_SIZE, 32),
    workloads.make_logit_workload(_BATCH_SIZE, 32),
    workloads.make_multivariate_normal_workload(_BATCH_SIZE, 6),
]
HEADERS = ["First call", *(workload.name for workload in _WORKLOADS)]
FUNCTIONS = {
    "kl_divergence": ig.kl_divergence,
    "entropy": lambda family, p, q: ig.entropy(family, q),
    "pairwise_kl": ig.pairwise_kl,
    "renyi_divergence": functools.partial(ig.renyi_divergence, order=0.7),
    "hellinger_distance": ig.hellinger_distance,
    "jensen_shannon_divergence": ig.jensen_shannon_divergence,
}


def _time_first_call(function: Callable[..., chex.ArrayTree], *args: chex.ArrayTree) -> float:
    """Returns the seconds that ``jit`` takes to trace and compile ``function`` with no cache."""
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(function).lower(*args).compile()
    return time.perf_counter() - start


def measure_yardstick() -> float:
    """Times the first call of a constrained projection by optimistix, with its gradient."""
    # Imported on use, so that the other measurements can run without optimistix and ott.
    projections = importlib.import_module("benchmarks.projections")
    problem = projections.make_constraint_problem(_BATCH_SIZE, seed=0)
    solver = projections.optx.Newton(1e-5, 1e-5)
    layer = jax.value_and_grad(lambda *args: problem.project_with_optimistix(solver, *args).sum())
    args = [jnp.asarray(x, jnp.float32) for x in problem.args]
    return statistics.median(_time_first_call(layer, *args) for _ in range(_YARDSTICK_REPEATS))


def measure_function(name: str, yardstick_seconds: float, seed: int) -> str:
    """Returns the table row of a function. Each cell is "value; value with gradient in q"."""
    cells = []
    for workload in _WORKLOADS:
        call = dataclasses.replace(workload, divergence=FUNCTIONS[name]).call_library
        args = sample_inputs(workload, "far", seed)
        times = [_time_first_call(function, *args) for function in (call, add_gradient(call))]
        cells.append("; ".join(format_number(seconds / yardstick_seconds) for seconds in times))
    return format_row([name, *cells])
