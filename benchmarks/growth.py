"""Time and memory use at n and 10n rows. Run ``python -m benchmarks.growth``."""

import functools
import time
from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

import infogeo_jax as ig

families, _KEY = ig.families, jax.random.key(0)
_rng = np.random.default_rng(0)


def _sample_normal(row_count: int, dim: int) -> np.ndarray:
    """Samples standard normal float32 values of shape ``(row_count, dim)``."""
    return _rng.standard_normal((row_count, dim), np.float32)


def _sample_positive_params(row_count: int) -> np.ndarray:
    """Samples pairs of parameters log-uniformly from 0.5 to 8."""
    return 2 ** _rng.uniform(-1, 3, (row_count, 2))


def _project_onto_constraint(logits: jax.Array) -> jax.Array:
    """E-projects ``logits`` onto the categoricals whose mean class index is 12."""
    return ig.e_project(
        families.categorical(32), logits, ig.MeanConstraints(np.arange(32)[None], [12])
    ).theta


def _sample_regression_data(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples 50 features and a binary label for each row."""
    return _sample_normal(row_count, 50), _rng.integers(0, 2, row_count)


# Each value holds the base row count, the function to time, and a factory for its arguments.
JOBS: dict[
    str, tuple[int, Callable[..., chex.ArrayTree], Callable[[int], Sequence[np.ndarray]]]
] = {
    "kl_divergence gamma": (
        10**6,
        functools.partial(ig.kl_divergence, families.gamma()),
        lambda n: [_sample_positive_params(n) * [1, -1] for _ in "pq"],
    ),
    "kl_divergence categorical(32)": (
        10**5,
        functools.partial(ig.kl_divergence, families.categorical(32)),
        lambda n: [_sample_normal(n, 32) for _ in "pq"],
    ),
    "nearest categorical(64), 10000 queries": (
        10**5,
        functools.partial(ig.nearest, families.categorical(64), k=10),
        lambda n: [_sample_normal(10**4, 64), _sample_normal(n, 64)],
    ),
    "e_project categorical(32)": (
        10**4,
        _project_onto_constraint,
        lambda n: [_sample_normal(n, 32)],
    ),
    "fisher_rao_distance beta": (
        10**3,
        functools.partial(ig.fisher_rao_distance, families.beta()),
        lambda n: [_sample_positive_params(n) for _ in "pq"],
    ),
    "fit multivariate_normal(8)": (
        10**6,
        functools.partial(ig.fit, families.multivariate_normal(8)),
        lambda n: [_sample_normal(n, 8)],
    ),
    "fit_glm bernoulli, 50 features": (
        10**5,
        functools.partial(ig.fit_glm, families.bernoulli()),
        _sample_regression_data,
    ),
    "fit_mixture normal, 2 components, with the gradient in the data": (
        10**5,
        jax.grad(lambda x: ig.fit_mixture(_KEY, families.normal(), x, 2).log_likelihood),
        lambda n: [_rng.normal(np.arange(n) % 2 * 6)],
    ),
    "kmeans categorical(8), 8 clusters": (
        10**6,
        functools.partial(ig.kmeans, _KEY, families.categorical(8), k=8),
        lambda n: [_sample_normal(n, 8) / 3 + 5 * np.eye(8, dtype=np.float32)[np.arange(n) % 8]],
    ),
}


def _measure_time_and_memory(
    function: Callable[..., chex.ArrayTree], args: Sequence[jax.typing.ArrayLike]
) -> tuple[float, float]:
    """Returns the minimum time in ms, and XLA's size of the temporaries and outputs in MB."""
    args = [jnp.asarray(x, jnp.float32) for x in args]
    compiled, times = jax.jit(function).lower(*args).compile(), []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter() - start)
    memory = compiled.memory_analysis()
    return 1e3 * min(times), (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


if __name__ == "__main__":
    print("| Benchmark | Rows | Time (ms) | Memory (MB) |\n|---|---|---|---|")
    for name, (n, function, make_args) in JOBS.items():
        times, megabytes = zip(
            *(_measure_time_and_memory(function, make_args(size)) for size in (n, 10 * n)),
            strict=True,
        )
        pairs = (" → ".join(f"{x:,.0f}" for x in pair) for pair in ((n, 10 * n), times, megabytes))
        print(f"| {name} | {' | '.join(pairs)} |", flush=True)
