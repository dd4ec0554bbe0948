"""Maps a function of one batch element over the broadcast batch axes of its arguments.

``ranks`` gives the number of axes of one element of each argument. The other axes are its batch.
"""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from infogeo_jax._jax.chunking import is_single_cpu_device, map_chunks
from infogeo_jax._jax.encoding import Arguments, EncodedArray
from infogeo_jax._jax.types import PyTree, Shape


def _get_batch_shapes(arguments: Arguments, ranks: Mapping[str, int]) -> dict[str, Shape]:
    """Returns the leading axes of each argument, in the order of ``ranks``."""
    return {
        name: arguments[name].shape[: len(arguments[name].shape) - rank]
        for name, rank in ranks.items()
    }


def _count_mergeable_axes(batch_shapes: Mapping[str, Shape], batch_shape: Shape) -> int:
    """Returns how many leading batch axes each argument either has in full or broadcasts along."""
    shapes = [(1,) * (len(batch_shape) - len(shape)) + shape for shape in batch_shapes.values()]
    return max(
        count
        for count in range(len(batch_shape) + 1)
        if all(shape[:count] in (batch_shape[:count], (1,) * count) for shape in shapes)
    )


def _merge_leading_axes(argument: EncodedArray, count: int) -> EncodedArray:
    """Reshapes the first ``count`` axes to one, unless ``count`` is less than 1."""
    if count < 1:
        return argument
    return jax.tree.map(lambda x: lax.collapse(x, 0, count), argument)


def map_batch_chunks(
    function: Callable[[PyTree, Arguments], PyTree],
    shared: PyTree,
    arguments: Arguments,
    ranks: Mapping[str, int],
    dim: int,
    allow_split: bool = True,
) -> PyTree:
    """Calls ``function(shared, arguments)`` on chunks of the leading batch axes.

    Args:
        function: A batched function, whose results lead with the batch axes.
        shared: A pytree that every chunk receives whole.
        arguments: The array arguments. One that broadcasts along the first batch axis is not split.
        ranks: The number of axes of one batch element of each argument.
        dim: The length of θ, to estimate the memory that one row of the batch needs.
        allow_split: If False, there is one chunk, which is only padded.
    """
    batch_shapes = _get_batch_shapes(arguments, ranks)
    batch_shape = np.broadcast_shapes(*batch_shapes.values())
    axis_count = _count_mergeable_axes(batch_shapes, batch_shape)
    if axis_count > 1 and is_single_cpu_device(jax.tree.leaves((shared, arguments))):
        # The first axis alone may be too short to split, as in (sequences, tokens, logits).
        merged = {
            name: _merge_leading_axes(arguments[name], axis_count - len(batch_shape) + len(shape))
            for name, shape in batch_shapes.items()
        }
        results = map_batch_chunks(function, shared, merged, ranks, dim, allow_split)
        return jax.tree.map(lambda x: x.reshape(*batch_shape[:axis_count], *x.shape[1:]), results)
    if not batch_shape or batch_shape[0] <= 1:
        return function(shared, arguments)
    has_rows = {
        name: len(shape) == len(batch_shape) and shape[0] > 1
        for name, shape in batch_shapes.items()
    }
    row_sizes = [math.prod(arguments[name].shape[1:]) for name in ranks if has_rows[name]]
    row_size = max(dim * math.prod(batch_shape[1:]), *row_sizes) if allow_split else 0

    def call_on_chunk(shared: PyTree, *chunks: EncodedArray) -> PyTree:
        return function(shared, dict(zip(ranks, chunks, strict=True)))

    return map_chunks(
        call_on_chunk,
        [shared, *(arguments[name] for name in ranks)],
        [False, *has_rows.values()],
        row_size,
    )


def map_batch(
    function: Callable[[Arguments], PyTree], arguments: Arguments, ranks: Mapping[str, int]
) -> PyTree:
    """Calls ``function`` on each element of the broadcast batch of ``arguments``.

    No argument is broadcast to the full batch, so work that depends on one argument alone runs
    once for each of that argument's own elements.
    """
    batch_shapes = _get_batch_shapes(arguments, ranks)
    batch_shape = np.broadcast_shapes(*batch_shapes.values())
    # The last batch axis gets the innermost `vmap`.
    for axis in range(-1, -len(batch_shape) - 1, -1):
        in_axes = {
            name: 0 if -axis <= len(shape) and shape[axis] == batch_shape[axis] else None
            for name, shape in batch_shapes.items()
        }
        function = jax.vmap(function, in_axes=(in_axes,))

    def squeeze_broadcast_axes(name: str) -> EncodedArray:
        shape = batch_shapes[name]
        axes = [i for i, size in enumerate(shape) if size != batch_shape[i - len(shape)]]
        return jax.tree.map(functools.partial(jnp.squeeze, axis=axes), arguments[name])

    return function({name: squeeze_broadcast_axes(name) for name in ranks})
