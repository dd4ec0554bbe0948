"""Fallback paths that remain conditional under ``vmap``.

A ``lax.cond`` with a batched predicate runs both branches on every batch element. The two
operations here see the whole batch, through any number of enclosing ``vmap`` calls.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from infogeo_jax._jax.closures import Program, convert_closure
from infogeo_jax._jax.primitives import INLINED_PRIMITIVES, BatchDims, define_batching
from infogeo_jax._jax.types import PyTree

# Flags a value for `recompute_flagged`. It is below every finite threshold.
RECOMPUTE_SENTINEL = -math.inf
_WORD_SIZE = 32  # Flags are packed into words, since a cumulative sum over all is slow.
_MAX_CHUNK_SIZE = 128  # Enough elements to vectorize, and few enough that padding costs little.
# Wide elements form smaller chunks, which bounds the memory. From this size on, XLA's CPU backend
# calls a library for each reduction, instead of compiling two kernels.
_CHUNK_ENTRY_COUNT = 2**12


def reduce_any_across_vmap(flag: Array) -> Array:
    """Returns whether ``flag`` is True for any batch element, as an unbatched scalar.

    A ``lax.cond`` on this predicate runs only one branch, also under ``vmap``.
    """
    return _any_across_vmap_p.bind(flag)


def _any_across_vmap_batching_rule(
    operands: Sequence[Array], dims: BatchDims
) -> tuple[Array, None]:
    (flag,) = operands
    return reduce_any_across_vmap(flag), None


# A primitive, because it needs a batching rule that reduces over the mapped axis. A collective such
# as `lax.psum` would need the axis name of every enclosing `vmap`.
_any_across_vmap_p = Primitive("any_across_vmap")
_any_across_vmap_p.def_impl(jnp.any)
_any_across_vmap_p.def_abstract_eval(lambda flag: flag.update(shape=()))
mlir.register_lowering(_any_across_vmap_p, mlir.lower_fun(jnp.any, multiple_results=False))
batching.primitive_batchers[_any_across_vmap_p] = _any_across_vmap_batching_rule
INLINED_PRIMITIVES.add(_any_across_vmap_p)


def recompute_flagged(
    values: Array,
    function: Callable[..., Array],
    *args: PyTree,
    thresholds: Sequence[Array] = (),
    chunk_size: int = 0,
    min_batch_size: int = 0,
) -> Array:
    """Returns ``function(*args)`` if ``values`` is flagged, else ``values``, with no derivative.

    Under ``vmap``, the cost is proportional to the number of flagged batch elements. The flag is
    encoded in ``values`` so that the common path stays one fused loop with one output.

    Args:
        values: The result of the common path for one batch element. It is flagged if it is filled
            with ``RECOMPUTE_SENTINEL`` or, given ``thresholds``, if it is below their sum.
        function: The fallback path, whose result has the shape and dtype of ``values``.
        *args: The arguments of ``function``.
        thresholds: Scalars, each of which may be mapped by different ``vmap`` calls.
        chunk_size: The number of elements to recompute at a time. 0 derives it from the size of
            the largest argument.
        min_batch_size: A batch with fewer elements is returned unchanged, even if it is flagged.
    """
    closure = convert_closure(function, *args)
    operands = lax.stop_gradient([values, *thresholds, *jax.tree.leaves((closure.args, args))])
    return _recompute_flagged_p.bind(
        *operands,
        program=closure.func,
        threshold_count=len(thresholds),
        chunk_size=chunk_size,
        min_batch_size=min_batch_size,
        batch_rank=0,
    )


class _RecomputeParams(TypedDict):
    """The parameters of the ``recompute_flagged`` primitive that ``vmap`` does not change."""

    program: Program
    threshold_count: int
    chunk_size: int
    min_batch_size: int


class _RecomputeState(NamedTuple):
    """The state of the loop that runs the fallback path at most once."""

    is_pending: Array
    values: Array


def gather_elements(x: Array, index: tuple[Array, ...]) -> tuple[Array, int | None]:
    """Returns the batch elements of ``x`` at ``index``, and their axis, or None if shared."""
    batch_shape = x.shape[: len(index)]
    own_index = tuple(0 if size == 1 else i for i, size in zip(index, batch_shape, strict=True))
    return x[own_index], (None if math.prod(batch_shape) == 1 else 0)


def choose_chunk_size(batch_size: int, args: Sequence[Array], batch_rank: int) -> int:
    """Returns the number of flagged elements of ``args`` to gather at a time."""
    element_size = max(1, *(math.prod(x.shape[batch_rank:]) for x in args))
    return max(1, min(batch_size, _MAX_CHUNK_SIZE, -(-_CHUNK_ENTRY_COUNT // element_size)))


def fold_flagged_chunks[T](
    function: Callable[[T, tuple[Array, ...], Array], T],
    initial: T,
    is_flagged: Array,
    chunk_size: int,
) -> T:
    """Calls ``function(carry, index, is_new)`` on each chunk of the flagged batch elements.

    ``index`` has one vector for each batch axis. The last chunk is padded by repeating the last
    flagged element, and ``is_new`` is False for the repetitions.
    """
    flags = jnp.pad(is_flagged.ravel(), (0, -is_flagged.size % _WORD_SIZE))
    bits = 1 << np.arange(_WORD_SIZE, dtype=np.uint32)[None]
    words = jnp.where(flags.reshape(-1, _WORD_SIZE), bits, 0).sum(1, dtype=jnp.uint32)
    cumulative_counts = jnp.cumsum(lax.population_count(words), dtype=jnp.uint32)

    def find_flagged(ranks: Array) -> tuple[Array, ...]:
        """Returns the batch indices of the flagged elements that are numbered ``ranks``."""
        word_index = jnp.searchsorted(cumulative_counts, ranks, side="right").astype(jnp.uint32)
        remaining_counts = cumulative_counts[word_index] - ranks
        suffix_counts = lax.population_count(words[word_index][:, None] & ~(bits - 1))
        bit_index = (suffix_counts >= remaining_counts[:, None]).sum(1, dtype=jnp.uint32) - 1
        # Unlike `unravel_index`, unsigned arithmetic compiles no code for negative indices.
        index_dtype = jax.dtypes.canonicalize_dtype(np.uint64)
        flat_index = word_index.astype(index_dtype) * _WORD_SIZE + bit_index
        shape = is_flagged.shape
        return tuple(flat_index // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))

    def process_chunk(chunk_index: Array, carry: T) -> T:
        ranks = chunk_index * chunk_size + np.arange(chunk_size, dtype=np.uint32)
        last_rank = cumulative_counts[-1] - 1
        return function(carry, find_flagged(jnp.minimum(ranks, last_rank)), ranks <= last_rank)

    chunk_count = (cumulative_counts[-1] + chunk_size - 1) // chunk_size
    return lax.fori_loop(np.uint32(0), chunk_count, process_chunk, initial)


def _recompute_in_chunks(
    values: Array, is_flagged: Array, program: Program, args: Sequence[Array], chunk_size: int
) -> Array:
    """Overwrites ``values`` where ``is_flagged`` by ``program``, ``chunk_size`` at a time."""

    def recompute_chunk(values: Array, index: tuple[Array, ...], is_new: Array) -> Array:
        chunk_args, in_axes = zip(*(gather_elements(x, index) for x in args), strict=True)
        return values.at[index].set(jax.vmap(program, in_axes, axis_size=chunk_size)(*chunk_args))

    return fold_flagged_chunks(recompute_chunk, values, is_flagged, chunk_size)


def _recompute_flagged_impl(
    values: Array,
    *operands: Array,
    program: Program,
    threshold_count: int,
    chunk_size: int,
    min_batch_size: int,
    batch_rank: int,
) -> Array:
    """Recomputes the flagged elements of a batch.

    ``operands`` are the thresholds, then the inputs of ``program``. Their first ``batch_rank`` axes
    broadcast against those of ``values``.
    """
    thresholds = operands[:threshold_count] or [jnp.asarray(jnp.finfo(values.dtype).min)]
    args = operands[threshold_count:]

    def compute_margins(values: Array) -> Array:
        """Returns a number for each batch element that is negative if it is flagged."""
        first_entries = values[(..., *[0] * (values.ndim - batch_rank))]
        # Subtract each threshold separately, so XLA does not materialize their broadcast sum.
        return functools.reduce(operator.sub, thresholds, first_entries)

    batch_size = math.prod(values.shape[:batch_rank])
    if batch_size < max(min_batch_size, 1):
        return values
    if batch_rank == 0:
        return lax.cond(compute_margins(values) < 0, lambda: program(*args), lambda: values)
    chunk_size = min(batch_size, chunk_size) or choose_chunk_size(batch_size, args, batch_rank)

    def should_recompute(state: _RecomputeState) -> Array:
        # Unlike a reduction over booleans, this vectorizes. It also passes for a NaN.
        return state.is_pending & (jnp.minimum(compute_margins(state.values), 0).sum() != 0)

    def recompute_batch(state: _RecomputeState) -> _RecomputeState:
        flags = compute_margins(state.values) < 0
        recomputed = _recompute_in_chunks(state.values, flags, program, args, chunk_size)
        return _RecomputeState(is_pending=jnp.asarray(False), values=recomputed)

    # A loop of at most one iteration. With a `cond`, XLA would compute the predicate by repeating
    # the whole common path, instead of reading its output.
    initial_state = _RecomputeState(is_pending=jnp.asarray(True), values=values)
    return lax.while_loop(should_recompute, recompute_batch, initial_state).values


def _recompute_flagged_lowering(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    batch_rank: int,
    **params: Unpack[_RecomputeParams],
) -> Sequence[mlir.ir.Value]:
    """Searches each device's shard of the first axis separately, so that no shard is gathered."""
    values_aval = ctx.avals_in[0]
    assert isinstance(values_aval, ShapedArray)
    device_count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    shard_count = math.gcd(device_count, values_aval.shape[0]) if batch_rank else 1
    recompute_batch = functools.partial(_recompute_flagged_impl, batch_rank=batch_rank, **params)

    def recompute_shards(*arrays: Array) -> Array:
        in_axes = tuple(None if len(x) == 1 else 0 for x in arrays)
        shards = (x if len(x) == 1 else x.reshape(shard_count, -1, *x.shape[1:]) for x in arrays)
        return jax.vmap(recompute_batch, in_axes)(*shards).reshape(arrays[0].shape)

    is_single_shard = shard_count == 1 or values_aval.size == 0
    function = recompute_batch if is_single_shard else recompute_shards
    return mlir.lower_fun(function, multiple_results=False)(ctx, *operands)


def _recompute_flagged_batching_rule(
    axis_size: int,
    operands: Sequence[Array],
    dims: BatchDims,
    *,
    batch_rank: int,
    **params: Unpack[_RecomputeParams],
) -> tuple[Array, int]:
    # Only `values` is broadcast. Any other operand that is not mapped gets an axis of length 1.
    sizes = [axis_size] + [1] * (len(operands) - 1)
    batched = map(batching.bdim_at_front, operands, dims, sizes)
    return _recompute_flagged_p.bind(*batched, batch_rank=batch_rank + 1, **params), 0


# A primitive, because the search for flagged elements needs the whole batch. Its batching rule
# collects the axis of each enclosing `vmap`, and the search is traced only at lowering, when the
# batch shape and the number of devices are known.
_recompute_flagged_p = Primitive("recompute_flagged")
_recompute_flagged_p.def_impl(_recompute_flagged_impl)
_recompute_flagged_p.def_abstract_eval(lambda values, *operands, **params: values)
mlir.register_lowering(_recompute_flagged_p, _recompute_flagged_lowering)
define_batching(_recompute_flagged_p, _recompute_flagged_batching_rule)
