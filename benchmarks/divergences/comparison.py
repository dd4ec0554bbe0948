"""The speed and the error of one workload, relative to its fastest baseline."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.divergences.points import REGIMES
from benchmarks.divergences.workloads import Workload
from benchmarks.harness import LIBRARY, Measurement, measure_median_times
from benchmarks.markdown import format_number, format_row

HEADERS = [
    "Family, pairs",
    "Baseline",
    *map(str.capitalize, REGIMES),
    "Time (ms)",
    "Max error",
    "Baseline's error",
    "First call (s)",
]
# Errors are measured on as many leading points of q as take about this many entries of p.
_CHECKED_ENTRY_COUNT = 2**16


class _Comparison(NamedTuple):
    """The measurements of the library and of the fastest baseline on the same inputs."""

    library: Measurement
    baseline: Measurement
    baseline_name: str


def add_gradient(function: Callable[..., Array]) -> Callable[..., tuple[Array, chex.ArrayTree]]:
    """Returns a function of (p, q) that gives the values and the gradient of their sum in q."""

    def compute_value_and_gradient(
        p: chex.ArrayTree, q: chex.ArrayTree
    ) -> tuple[Array, chex.ArrayTree]:
        values, pullback = jax.vjp(functools.partial(function, p), q)
        return values, pullback(jnp.ones_like(values))[0]

    return compute_value_and_gradient


def sample_inputs(workload: Workload, regime: str, seed: int) -> tuple[chex.ArrayTree, ...]:
    """Samples the p and q that every implementation receives."""
    rng = np.random.default_rng(seed)
    pair = workload.sampler.sample_pairs(rng, workload.count, regime, workload.is_table)
    return jax.tree.map(
        lambda x: jnp.asarray(x, workload.dtype), tuple(map(workload.pack_point, pair))
    )


def _take_rows(tree: chex.ArrayTree, count: int) -> chex.ArrayTree:
    return jax.tree.map(lambda x: np.asarray(x)[:count].astype(float), tree)


def _compute_reference(
    workload: Workload, p: chex.ArrayTree, q: chex.ArrayTree
) -> tuple[np.ndarray, chex.ArrayTree]:
    """Computes the values and the gradient for the leading points of ``q``, which index axis 0."""
    entry_count = sum(x.size for x in jax.tree.leaves(p))
    entries_per_point = entry_count if workload.is_table else entry_count // workload.count
    count = max(1, _CHECKED_ENTRY_COUNT // entries_per_point)
    p = workload.unpack_point(_take_rows(p, workload.count if workload.is_table else count))
    q = workload.unpack_point(_take_rows(q, count))
    if not workload.is_table:
        values, gradient = workload.compute_reference(p, q)
        return values, workload.pack_point(gradient)
    values, gradient = workload.compute_reference(p, {name: x[:, None] for name, x in q.items()})
    return values, workload.pack_point({name: x.sum(1) for name, x in gradient.items()})


def _compute_error(actual: chex.ArrayTree, expected: chex.ArrayTree, is_gradient: bool) -> float:
    """Returns the largest error, relative to each value or to each gradient's largest entry."""
    if is_gradient:
        count = len(jax.tree.leaves(expected)[0])
        actual, expected = (
            np.hstack([x.reshape(count, -1) for x in jax.tree.leaves(_take_rows(tree, count))])
            for tree in (actual, expected)
        )
    else:
        actual = _take_rows(np.asarray(actual).T, len(expected))
        actual, expected = actual[..., None], expected[..., None]
    scales = np.abs(expected).max(-1)
    # Rounding can make the points of a close pair equal. The error is then absolute.
    return float(np.max(np.abs(actual - expected).max(-1) / np.where(scales == 0, 1, scales)))


def _compare_implementations(
    workload: Workload, baseline_names: Collection[str], seed: int, seconds: float
) -> list[list[_Comparison]]:
    """Returns the comparisons in each regime, of the value alone and then with its gradient."""
    jax.clear_caches()
    functions = {LIBRARY: workload.call_library} | {
        name: functools.partial(workload.call_baseline, name) for name in baseline_names
    }
    value_functions = {name: jax.jit(f) for name, f in functions.items()}
    gradient_functions = {name: jax.jit(add_gradient(f)) for name, f in functions.items()}
    comparisons: list[list[_Comparison]] = [[], []]
    for regime in REGIMES:
        args = sample_inputs(workload, regime, seed)
        reference = _compute_reference(workload, *args)
        for is_gradient, compiled in [(False, value_functions), (True, gradient_functions)]:
            timings = measure_median_times({x: (f, args) for x, f in compiled.items()}, seconds)
            measurements = {
                name: Measurement(
                    timing.seconds,
                    timing.first_call_seconds,
                    _compute_error(
                        timing.result[1] if is_gradient else timing.result,
                        reference[is_gradient],
                        is_gradient,
                    ),
                )
                for name, timing in timings.items()
            }
            name = min(baseline_names, key=lambda name: measurements[name].seconds)
            comparisons[is_gradient].append(
                _Comparison(measurements[LIBRARY], measurements[name], name)
            )
    return comparisons


def measure_workload(
    workload: Workload, baseline_names: Collection[str], seed: int, seconds: float
) -> str:
    """Returns the table row of ``workload``. Each cell is "value; value with gradient in q".

    Args:
        workload: The divergence to time.
        baseline_names: The keys of ``workload.baselines`` to compare with.
        seed: The seed of the inputs.
        seconds: The approximate duration of each of the six comparisons.
    """
    modes = _compare_implementations(workload, baseline_names, seed, seconds)

    def format_cell(format_mode: Callable[[list[_Comparison]], str]) -> str:
        return "; ".join(map(format_mode, modes))

    speedups = [
        "; ".join(format_number(x.baseline.seconds / x.library.seconds) for x in regime)
        for regime in zip(*modes, strict=True)
    ]
    return format_row(
        [
            workload.title,
            ", ".join(sorted({x.baseline_name for mode in modes for x in mode})),
            *speedups,
            format_cell(lambda mode: format_number(1e3 * mode[0].library.seconds)),
            format_cell(lambda mode: f"{np.max([x.library.error for x in mode]):.0e}"),
            format_cell(lambda mode: f"{np.max([x.baseline.error for x in mode]):.0e}"),
            format_cell(lambda mode: format_number(mode[0].library.first_call_seconds)),
        ]
    )
