"""Time implementations in interleaved rounds, and check each against a float64 reference."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.typing import ArrayLike

LIBRARY = "ours"  # The key of this library's implementation. Every other key is a baseline.
_MIN_ROUNDS, _MAX_ROUNDS = 3, 60
_SECONDS_PER_BENCHMARK = 3.0
_MAX_WARMUP_SECONDS = 0.3  # For slower calls, the cost of a cold CPU cache is negligible.


@dataclasses.dataclass(frozen=True)
class Implementation:
    """A function to time, with its precomputed arguments.

    Attributes:
        function: Called as ``function(*args)``.
        args: The arguments, each a pytree.
        postprocess: Converts the result to the layout of the reference. It is not timed.
        use_jit: Whether to wrap ``function`` in ``jax.jit``.
        workload_fraction: The fraction of the full workload in ``args``. The measured time is
            divided by it.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    postprocess: Callable[[Any], ArrayLike] = np.asarray
    use_jit: bool = True
    workload_fraction: float = 1.0


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Implementations of one computation, and its expected result.

    Attributes:
        implementations: The implementations by name, including ``LIBRARY``.
        reference: The expected result, in float64.
        event_ndim: The number of trailing axes in one result. Errors are relative to the largest
            magnitude over these axes.
        tolerance: A baseline with a larger error is selected only if all baselines exceed it.
    """

    implementations: Mapping[str, Implementation]
    reference: np.ndarray
    event_ndim: int = 0
    tolerance: float = np.inf


# The name, the target speedup, and a function that builds the benchmark from a seed.
SpecTuple = tuple[str, float, Callable[[int], Benchmark]]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The median time, first-call time and maximum relative error of an implementation."""

    seconds: float
    first_call_seconds: float
    error: float


class Timing(NamedTuple):
    """The median time of a function, and the time and result of its first call."""

    seconds: float
    first_call_seconds: float
    result: chex.ArrayTree


def _time_call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, chex.ArrayTree]:
    """Returns the seconds and result of one call, with x64 enabled if any argument is float64."""
    with jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(args))):
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        return time.perf_counter() - start, result


def _compute_max_error(result: ArrayLike, benchmark: Benchmark) -> float:
    """Returns the maximum relative error of ``result`` against ``benchmark.reference``."""
    axes = tuple(range(-benchmark.event_ndim, 0))
    error = np.abs(np.asarray(result, np.float64) - benchmark.reference).max(axes)
    return float(np.max(error / np.abs(benchmark.reference).max(axes)))


def measure_median_times(
    calls: Mapping[str, tuple[Callable[..., Any], tuple[Any, ...]]], seconds: float
) -> dict[str, Timing]:
    """Times each ``(function, args)`` round-robin for about ``seconds`` after the first calls."""
    first_calls = {name: _time_call(*call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            # Warm up again, because the previous function evicted this one's data from the caches.
            if times[name] and times[name][-1] < _MAX_WARMUP_SECONDS:
                _time_call(*call)
            times[name].append(_time_call(*call)[0])
    return {name: Timing(float(np.median(times[name])), *first_calls[name]) for name in calls}


def run_benchmark(benchmark: Benchmark) -> dict[str, Measurement]:
    """Measures the time and the error of each implementation in ``benchmark``."""
    implementations = benchmark.implementations
    calls = {
        name: (jax.jit(impl.function) if impl.use_jit else impl.function, impl.args)
        for name, impl in implementations.items()
    }
    return {
        name: Measurement(
            timing.seconds / implementations[name].workload_fraction,
            timing.first_call_seconds,
            _compute_max_error(implementations[name].postprocess(timing.result), benchmark),
        )
        for name, timing in measure_median_times(calls, _SECONDS_PER_BENCHMARK).items()
    }
