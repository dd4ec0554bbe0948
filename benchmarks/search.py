"""Nearest-neighbor search, against an exact chunked search written with distrax."""

import functools

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

import infogeo_jax as ig
from benchmarks.harness import LIBRARY, Benchmark, Implementation, SpecTuple

_NEIGHBOR_COUNT, _DIM, _BASELINE_QUERY_COUNT, _CHUNK_SIZE = 10, 64, 200, 5000


def _search_with_distrax(queries: Array, points: Array) -> Array:
    """Returns the smallest KLs from each query to ``points``, scanning over chunks."""

    def merge_chunk(smallest_kls: Array, chunk: Array) -> tuple[Array, None]:
        chunk_kls = distrax.Categorical(queries[:, None]).kl_divergence(
            distrax.Categorical(chunk[None])
        )
        return -jax.lax.top_k(-jnp.concatenate([smallest_kls, chunk_kls], 1), _NEIGHBOR_COUNT)[
            0
        ], None

    return jax.lax.scan(
        merge_chunk,
        jnp.full((len(queries), _NEIGHBOR_COUNT), jnp.inf),
        points.reshape(-1, _CHUNK_SIZE, _DIM),
    )[0]


def build_search_benchmark(query_count: int, point_count: int, seed: int) -> Benchmark:
    """Compares ``nearest`` with distrax. The error is measured on the first 8 queries."""
    rng = np.random.default_rng(seed)
    queries, points = (
        jnp.asarray(rng.standard_normal((size, _DIM), np.float32))
        for size in (query_count, point_count)
    )
    find_nearest = functools.partial(ig.nearest, ig.families.categorical(_DIM), k=_NEIGHBOR_COUNT)
    implementations = {
        LIBRARY: Implementation(find_nearest, (queries, points), lambda result: result[0][:8]),
        "distrax": Implementation(
            _search_with_distrax,
            (queries[:_BASELINE_QUERY_COUNT], points),
            lambda x: x[:8],
            workload_fraction=_BASELINE_QUERY_COUNT / query_count,
        ),
    }
    log_p, log_q = (special.log_softmax(np.asarray(x, float), 1) for x in (queries[:8], points))
    return Benchmark(
        implementations,
        np.sort((np.exp(log_p) * log_p).sum(1)[:, None] - np.exp(log_p) @ log_q.T)[
            :, :_NEIGHBOR_COUNT
        ],
    )


def list_benchmarks(scale: int) -> list[SpecTuple]:
    """Lists the search benchmark, with the query count multiplied by ``scale``."""
    query_count, point_count = scale * 10**4, 10**6
    return [
        (
            f"nearest categorical({_DIM}) {query_count}x{point_count}",
            2,
            functools.partial(build_search_benchmark, query_count, point_count),
        )
    ]
