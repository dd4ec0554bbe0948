"""Loops over long arrays, one block of rows at a time, which bound the memory.

The last block overlaps the one before it, so that nothing is padded or compiled twice. On several
devices the rows are first split into one shard for each, so that sharded rows are not gathered.

Throughout, ``rows`` is a pytree of arrays whose first axes have the same length.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from infogeo_jax._jax.primitives import BatchDims, Tangent, define_batching
from infogeo_jax._jax.trees import count_rows, zeros_like_result
from infogeo_jax._jax.types import PyTree

# `update(state, block, start, is_new)` returns the next state. `start` is the index of the block's
# first row, and `is_new` is False for the rows that the previous block already contained.
type BlockUpdate = Callable[[PyTree, PyTree, Array, Array], PyTree]


def _take_block_impl(x: Array, start: Array, *, size: int, axis: int) -> list[Array]:
    """Returns ``x`` itself, and its slice of length ``size`` from ``start`` along ``axis``."""
    return [x, lax.dynamic_slice_in_dim(x, start, size, axis)]


def _take_block_abstract_eval(
    x: ShapedArray, start: ShapedArray, *, size: int, axis: int
) -> list[ShapedArray]:
    return [x, x.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))]


def _take_block_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: int
) -> tuple[list[Array], list[Array]]:
    x, start = primals
    x_dot, _ = tangents
    return _take_block_p.bind(x, start, **params), _take_block_p.bind(x_dot, start, **params)


def _take_block_transpose(
    cotangents: Sequence[Tangent], x: ad.UndefinedPrimal, start: Array, *, size: int, axis: int
) -> tuple[Array, None]:
    x_cotangent, block_cotangent = map(ad.instantiate_zeros, cotangents)
    block_cotangent += lax.dynamic_slice_in_dim(x_cotangent, start, size, axis)
    return lax.dynamic_update_slice_in_dim(x_cotangent, block_cotangent, start, axis), None


def _take_block_batching_rule(
    axis_size: int, operands: Sequence[Array], dims: BatchDims, *, size: int, axis: int
) -> tuple[list[Array], BatchDims]:
    x_dim, start_dim = dims
    if x_dim is None or start_dim is not None:
        take_block = functools.partial(_take_block_impl, size=size, axis=axis)
        return jax.vmap(take_block, in_axes=tuple(dims))(*operands), [0, 0]
    batched_axis = axis + (x_dim <= axis)
    return _take_block_p.bind(*operands, size=size, axis=batched_axis), [x_dim, x_dim]


# A primitive, because it needs its own transpose rule. A loop carries `x` through it, so each
# block's cotangent is added in place to that of `x`. The transpose of a plain slice allocates an
# array as long as `x` for each block, which takes quadratic time.
_take_block_p = Primitive("take_block")
_take_block_p.multiple_results = True
_take_block_p.def_impl(_take_block_impl)
_take_block_p.def_abstract_eval(_take_block_abstract_eval)
mlir.register_lowering(_take_block_p, mlir.lower_fun(_take_block_impl))
ad.primitive_jvps[_take_block_p] = _take_block_jvp
ad.primitive_transposes[_take_block_p] = _take_block_transpose
define_batching(_take_block_p, _take_block_batching_rule)


def _scan_blocks(update: BlockUpdate, state: PyTree, rows: PyTree, block_size: int) -> PyTree:
    """Returns ``state`` after ``update`` has been applied to each block of one shard."""
    row_count = count_rows(rows)
    if row_count <= block_size:
        return update(state, rows, jnp.int32(0), jnp.ones(row_count, bool))

    leaves, treedef = jax.tree.flatten(rows)

    def process_block(
        carry: tuple[PyTree, list[Array]], first_new_row: Array
    ) -> tuple[tuple[PyTree, list[Array]], None]:
        state, leaves = carry
        start = jnp.minimum(first_new_row, row_count - block_size)
        pairs = [_take_block_p.bind(x, start, size=block_size, axis=0) for x in leaves]
        block = jax.tree.unflatten(treedef, [x_block for _, x_block in pairs])
        is_new = start + jnp.arange(block_size) >= first_new_row
        return (update(state, block, start, is_new), [x for x, _ in pairs]), None

    first_new_rows = jnp.arange(0, row_count, block_size, dtype=jnp.int32)
    (state, _), _ = lax.scan(process_block, (state, leaves), first_new_rows)
    return state


def _map_shards(function: Callable[[PyTree, Array], PyTree], rows: PyTree) -> PyTree:
    """Stacks ``function(shard, offset)`` over the shards, where ``offset`` is the first row."""
    row_count = count_rows(rows)
    shard_count = math.gcd(jax.device_count(), row_count) if row_count else 1
    if shard_count == 1:
        return jax.tree.map(lambda x: x[None], function(rows, jnp.int32(0)))
    shard_size = row_count // shard_count
    shards = jax.tree.map(lambda x: x.reshape(shard_count, shard_size, *x.shape[1:]), rows)
    offsets = jnp.arange(0, row_count, shard_size, dtype=jnp.int32)
    return jax.vmap(function)(shards, offsets)


def fold_blocks(update: BlockUpdate, state: PyTree, rows: PyTree, block_size: int) -> PyTree:
    """Folds ``update`` over the blocks of ``rows``, separately in each shard.

    Args:
        update: ``update(state, block, start, is_new)``, which returns the next state. ``start``
            counts from the first of all rows, not from the first of the shard.
        state: The initial state of every shard.
        rows: The arrays to iterate over.
        block_size: The number of rows in a block.

    Returns:
        The final states, stacked along a first axis over the shards, for the caller to combine.
    """

    def fold_shard(shard: PyTree, offset: Array) -> PyTree:
        def update_with_offset(state: PyTree, block: PyTree, start: Array, is_new: Array) -> PyTree:
            return update(state, block, offset + start, is_new)

        return _scan_blocks(update_with_offset, state, shard, block_size)

    return _map_shards(fold_shard, rows)


def sum_blocks(
    weighted_sum: Callable[[Array, PyTree], PyTree], weights: Array, rows: PyTree, block_size: int
) -> PyTree:
    """Computes ``weighted_sum(weights, rows)``, ``block_size`` rows at a time.

    ``weighted_sum`` must be a sum over the rows to which a row of weight 0 contributes nothing.
    """
    if len(weights) <= block_size:
        return weighted_sum(weights, rows)

    def add_block(total: PyTree, block: PyTree, start: Array, is_new: Array) -> PyTree:
        block_weights, block_rows = block
        block_total = weighted_sum(jnp.where(is_new, block_weights, 0), block_rows)
        return jax.tree.map(jnp.add, total, block_total)

    first_row = jax.tree.map(lambda x: x[:1], (weights, rows))
    zeros = zeros_like_result(weighted_sum, *first_row)
    shard_totals = fold_blocks(add_block, zeros, (weights, rows), block_size)
    return jax.tree.map(lambda x: x.sum(0), shard_totals)


def map_blocks(function: Callable[[PyTree], PyTree], rows: PyTree, block_size: int) -> PyTree:
    """Computes ``function(rows)``, ``block_size`` rows at a time.

    Each row of the results must depend only on the same row of ``rows``.
    """
    if count_rows(rows) <= block_size:
        return function(rows)
    jitted = jax.jit(function)  # One trace serves both `eval_shape` and the loop.

    def write_block(results: PyTree, block: PyTree, start: Array, is_new: Array) -> PyTree:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), results, jitted(block)
        )

    def map_shard(shard: PyTree, offset: Array) -> PyTree:
        row_count = count_rows(shard)
        block_types = jax.eval_shape(jitted, jax.tree.map(lambda x: x[:block_size], shard))
        zeros = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), block_types)
        return _scan_blocks(write_block, zeros, shard, block_size)

    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), _map_shards(map_shard, rows))
