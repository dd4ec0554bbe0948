"""Splitting of a large batch into chunks whose intermediate arrays fit in a CPU's cache."""

import math
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from infogeo_jax._jax.trees import count_rows, merge_lists, partition_list
from infogeo_jax._jax.types import PyTree

_CORE_COUNT = os.cpu_count() or 1
# The target number of entries in a chunk. It grows with the cores, since each has its own cache.
_CHUNK_ENTRY_COUNT = 2**16 * min(_CORE_COUNT, 8)
# From this many rows, padding a chunk to a multiple of the core count adds less than 1/256 to it.
_MIN_PADDED_CHUNK_SIZE = 256 * _CORE_COUNT
# Padding copies the whole batch, so chunks as small as this are preferable if they avoid it.
_MIN_EXACT_CHUNK_ENTRY_COUNT = 2**13
_MIN_CHUNK_COUNT = 3  # With fewer, the whole batch is already close to the target size.
_MIN_ROW_WIDTH = 8  # A narrow row has many more intermediate values than entries.
# Wide rows need a loop for each reduction, and each loop synchronizes the threads. Chunks of up to
# twice the size amortize that, provided that they stay a small part of the batch.
_MIN_WIDE_ROW_WIDTH, _MIN_WIDE_CHUNK_COUNT = 32, 16


def is_single_cpu_device(arrays: Sequence[Array]) -> bool:
    """Returns whether ``arrays`` are unsharded, and the only device is a CPU."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    has_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return has_one_cpu and all(mesh.empty for mesh in meshes)


def is_large_batch(row_count: int) -> bool:
    """Returns whether ``row_count`` rows are enough to be chunked, however narrow they are."""
    return row_count * _MIN_ROW_WIDTH >= _MIN_CHUNK_COUNT * _CHUNK_ENTRY_COUNT


def _choose_min_chunk_count(row_count: int, row_width: int, shared_size: int) -> int:
    """Returns how many chunks are needed to fit the cache, or 1 if chunking is not worthwhile."""
    # The work on the shared arguments is repeated in each chunk.
    is_shared_small = shared_size <= max(_CHUNK_ENTRY_COUNT // 4, 4 * row_width)
    entry_count = row_count * max(row_width, _MIN_ROW_WIDTH)
    chunk_count = entry_count // _CHUNK_ENTRY_COUNT
    if row_width >= _MIN_WIDE_ROW_WIDTH:
        chunk_count = max(chunk_count // 2, min(chunk_count, _MIN_WIDE_CHUNK_COUNT))
    chunk_count = min(chunk_count, row_count // _CORE_COUNT)
    return chunk_count if row_width and is_shared_small and chunk_count >= _MIN_CHUNK_COUNT else 1


def _choose_chunk_shape(row_count: int, row_width: int, min_chunk_count: int) -> tuple[int, int]:
    """Returns ``(chunk_count, chunk_size)``, whose product equals ``row_count`` if possible.

    A long chunk's size is a multiple of the core count, because XLA does not vectorize a loop that
    it cannot divide evenly among the cores.
    """
    alignment = _CORE_COUNT if row_count >= _MIN_PADDED_CHUNK_SIZE * min_chunk_count else 1
    max_chunk_count = 2 * min_chunk_count - 1
    if min_chunk_count > 1 and alignment == 1:
        max_chunk_count = max(
            max_chunk_count, row_count * row_width // _MIN_EXACT_CHUNK_ENTRY_COUNT
        )
    candidates = range(min_chunk_count, min(max_chunk_count, row_count) + 1)
    exact_counts = (count for count in candidates if row_count % (count * alignment) == 0)
    chunk_count = next(exact_counts, min_chunk_count)
    return chunk_count, alignment * math.ceil(row_count / (chunk_count * alignment))


def _widen_to_float32(x: Array) -> Array:
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def _restore_dtype(widened: Array, original: Array) -> Array:
    return original if widened is original else widened.astype(original.dtype)


def map_chunks(
    function: Callable[..., PyTree],
    args: Sequence[PyTree],
    has_rows: Sequence[bool],
    row_width: int,
) -> PyTree:
    """Computes ``function(*args)`` one chunk of rows at a time.

    Args:
        function: A function whose results have a first axis over the rows. Each row of the results
            must be independent of the other rows of ``args``.
        args: The arguments of ``function``.
        has_rows: For each argument, whether its first axis runs over the rows. The other arguments
            are shared: every chunk receives them whole.
        row_width: The number of entries that one row broadcasts to. 0 requests a single chunk,
            which may still be padded.
    """
    rows, shared = partition_list(has_rows, args)
    row_count = count_rows(rows)
    min_chunk_count = _choose_min_chunk_count(row_count, row_width, optax.tree.size(shared))
    chunk_count, chunk_size = _choose_chunk_shape(row_count, row_width, min_chunk_count)
    # Chunking would gather sharded rows, and would leave a GPU underused.
    if chunk_size == row_count or not is_single_cpu_device(jax.tree.leaves(args)):
        return function(*args)
    padded_count = chunk_count * chunk_size

    def pad_rows(x: Array) -> Array:
        padding = padded_count - row_count
        return jnp.concatenate([x, lax.stop_gradient(x[:padding])]) if padding else x

    def split_rows(x: Array) -> Array:
        return pad_rows(x).reshape(chunk_count, chunk_size, *x.shape[1:])

    # The loop's transpose sums the gradient of a shared array in that array's dtype.
    widened = jax.tree.map(_widen_to_float32, shared)

    def call_on_chunk(chunk: list[PyTree]) -> PyTree:
        restored = jax.tree.map(_restore_dtype, widened, shared)
        return function(*merge_lists(has_rows, chunk, restored))

    if chunk_count == 1:
        results = call_on_chunk(jax.tree.map(pad_rows, rows))
        return jax.tree.map(lambda x: x[:row_count], results)
    results = lax.map(call_on_chunk, jax.tree.map(split_rows, rows))
    return jax.tree.map(lambda x: x.reshape(padded_count, *x.shape[2:])[:row_count], results)
