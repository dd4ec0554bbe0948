"""A membership test for a vector among the rows of a matrix, by binary search on their hashes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The number of rows that may have the same hash. Among 2²⁷ rows, more than this collide with a
# probability of 3e-3.
_MAX_COLLISIONS = 6
# Up to this many rows, comparing all of them is cheaper than hashing and sorting.
_MAX_LINEAR_SEARCH_ROWS = 8 * _MAX_COLLISIONS
# From this magnitude on, float32 no longer tells consecutive integers apart.
_MIN_EXACT_MAGNITUDE = 2**24


def _round_small_values(x: Array) -> Array:
    """Rounds the entries of ``x`` to float32, except for large ones such as timestamps.

    A comparison of the results treats 0.1 in float32 and in float64 as the same number.
    """
    return jnp.where(jnp.abs(x) < _MIN_EXACT_MAGNITUDE, round_to_float32(x), x)


def round_to_float32(x: Array) -> Array:
    """Rounds ``x`` to the precision of float32, and keeps its dtype."""
    finfo = np.finfo(np.float32)
    return lax.reduce_precision(x, finfo.nexp, finfo.nmant)


def _hash_rows(rows: Array) -> Array:
    """Returns a uint32 hash for each row of a float matrix, by two xorshift-multiply rounds."""
    # The `where` replaces −0.0, which equals 0.0 but has different bits.
    bits = lax.bitcast_convert_type(jnp.where(rows == 0, 0, rows), jnp.uint32).reshape(
        len(rows), -1
    )
    rng = np.random.default_rng(0)
    odd_multipliers = rng.integers(2**32, size=(2, 1, bits.shape[1]), dtype=np.uint32) | 1
    for multiplier in odd_multipliers:
        bits = (bits ^ (bits >> 15)) * multiplier
    return bits.sum(1, dtype=jnp.uint32)


def _contains_exact_row(x: Array, rows: Array) -> Array:
    if len(rows) > _MAX_LINEAR_SEARCH_ROWS:
        hashes = _hash_rows(rows)
        order = jnp.argsort(hashes)
        first_match = jnp.searchsorted(hashes[order], _hash_rows(x)[0])
        candidates = jnp.minimum(first_match + np.arange(_MAX_COLLISIONS), len(rows) - 1)
        rows = rows[order[candidates]]
    return (rows == x).all(1).any()


def contains_row(x: Array, rows: Array) -> Array:
    """Returns whether ``x`` equals one of the ``rows``, or that row rounded to float32.

    Args:
        x: The vector to search for, shape ``(k,)``. Each lookup takes O(log n) time.
        rows: The matrix to search, shape ``(n, k)``.
    """
    dtype = jnp.result_type(x, 1.0)
    x, rows = (lax.stop_gradient(jnp.asarray(array, dtype)) for array in (x[None], rows))
    tables = jnp.stack([_round_small_values(rows), round_to_float32(rows)])
    return jax.vmap(_contains_exact_row, in_axes=(None, 0))(_round_small_values(x), tables).any()
