"""One scalarization rule for each primitive that is not elementwise.

A rule takes an equation's parameters, the shape of its first result and its operands. It returns
None if the operation would mix short axes with long ones.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.equations import EquationParams
from infogeo_jax._jax.types import Shape
from infogeo_jax.compiler.scalarization.arrays import (
    ScalarizedArray,
    count_components,
    get_grid_shape,
    get_long_axes,
    get_long_shape,
    is_narrow,
    map_components,
)
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE

type _Rule = Callable[..., ScalarizedArray | list[ScalarizedArray] | None]
type _BinaryOperation = Callable[[Array, Array], Array]
type _Reduction = Callable[[Array, Sequence[int]], Array]


def _broadcast_axes(x: ScalarizedArray, shape: Shape, axes: Sequence[int]) -> ScalarizedArray:
    """Broadcasts ``x`` to ``shape``, where axis i of ``x`` becomes axis ``axes[i]``."""
    long_axes = get_long_axes(shape)
    component_axes = [long_axes.index(axes[axis]) for axis in get_long_axes(x.shape)]

    def broadcast_component(component: Array) -> Array:
        if not np.ndim(component):
            return component
        if count_components(shape) > x.components.size:
            # Otherwise XLA would repeat the computation of this component for each of its copies.
            component = lax.optimization_barrier(component)
        transposed = lax.transpose(component, np.argsort(component_axes).tolist())
        return lax.broadcast_in_dim(transposed, get_long_shape(shape), sorted(component_axes))

    grid = map_components(broadcast_component, x.components).transpose(np.argsort(axes).tolist())
    grid = np.expand_dims(grid, [axis for axis in range(len(shape)) if axis not in axes])
    return ScalarizedArray(shape, np.broadcast_to(grid, get_grid_shape(shape)))


def apply_elementwise(
    function: Callable[..., Array], shape: Shape, *operands: ScalarizedArray
) -> ScalarizedArray:
    """Applies the elementwise ``function`` to each component of ``operands``."""
    broadcast_operands = [
        x if x.shape in (shape, ()) else _broadcast_axes(x, shape, range(len(shape)))
        for x in operands
    ]

    def apply_to_components(*components: Array) -> Array:
        if not any(map(np.ndim, components)):
            return function(*components)
        return function(*map(ScalarizedArray.broadcast_component, broadcast_operands, components))

    grids = [x.components for x in broadcast_operands]
    return ScalarizedArray(shape, map_components(apply_to_components, *grids))


def _broadcast_in_dim_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray
) -> ScalarizedArray:
    return _broadcast_axes(x, shape, params["broadcast_dimensions"])


def _transpose_rule(params: EquationParams, shape: Shape, x: ScalarizedArray) -> ScalarizedArray:
    return _broadcast_axes(x, shape, np.argsort(params["permutation"]).tolist())


def _get_layout(shape: Shape) -> list[int]:
    """Returns the lengths of the long axes, then the size of each run of short axes around them."""
    boundaries = [-1, *get_long_axes(shape), len(shape)]
    run_sizes = [
        math.prod(shape[left + 1 : right]) for left, right in itertools.pairwise(boundaries)
    ]
    return [*get_long_shape(shape), *run_sizes]


def _reshape_grid(x: ScalarizedArray, shape: Shape) -> ScalarizedArray | None:
    """Reshapes ``x`` to ``shape``, or returns None if that would change its components."""
    if _get_layout(shape) != _get_layout(x.shape):
        return None
    return ScalarizedArray(shape, x.components.reshape(get_grid_shape(shape)))


def _squeeze_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray
) -> ScalarizedArray | None:
    return _reshape_grid(x, shape)


def _reshape_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray
) -> ScalarizedArray | None:
    # `dimensions` is a permutation to apply before reshaping.
    return None if params["dimensions"] else _reshape_grid(x, shape)


def _slice_rule(params: EquationParams, shape: Shape, x: ScalarizedArray) -> ScalarizedArray | None:
    long_axes = get_long_axes(x.shape)
    if get_long_axes(shape) != long_axes:
        return None
    starts, limits = params["start_indices"], params["limit_indices"]
    strides = params["strides"] or [1] * len(shape)
    grid_index = tuple(
        slice(None) if axis in long_axes else slice(starts[axis], limits[axis], strides[axis])
        for axis in range(len(shape))
    )
    long_bounds = [[bounds[axis] for axis in long_axes] for bounds in (starts, limits, strides)]

    def slice_component(component: Array) -> Array:
        return lax.slice(component, *long_bounds) if np.ndim(component) else component

    return ScalarizedArray(shape, map_components(slice_component, x.components[grid_index]))


def _concatenate_rule(
    params: EquationParams, shape: Shape, *operands: ScalarizedArray
) -> ScalarizedArray | None:
    axis = params["dimension"]
    if shape[axis] > MAX_UNROLLED_SIZE:
        return None
    return ScalarizedArray(shape, np.concatenate([x.components for x in operands], axis))


def _stack_rule(
    params: EquationParams, shape: Shape, *operands: ScalarizedArray
) -> ScalarizedArray | None:
    if len(operands) > MAX_UNROLLED_SIZE:
        return None
    return ScalarizedArray(shape, np.stack([x.components for x in operands], params["axis"]))


def _split_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray
) -> list[ScalarizedArray] | None:
    axis = params["axis"]
    if x.shape[axis] > MAX_UNROLLED_SIZE:
        return None
    grids = np.split(x.components, np.cumsum(params["sizes"])[:-1], axis)
    return [
        ScalarizedArray((*shape[:axis], grid.shape[axis], *shape[axis + 1 :]), grid)
        for grid in grids
    ]


def _unstack_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray
) -> list[ScalarizedArray] | None:
    axis = params["axis"]
    if x.shape[axis] > MAX_UNROLLED_SIZE:
        return None
    grids = np.split(x.components, x.shape[axis], axis)
    return [ScalarizedArray(shape, grid.squeeze(axis)) for grid in grids]


def _pad_rule(
    params: EquationParams, shape: Shape, x: ScalarizedArray, fill_value: ScalarizedArray
) -> ScalarizedArray | None:
    padding = np.array(params["padding_config"])
    is_long_axis_padded = padding[get_long_axes(shape) + get_long_axes(x.shape)].any()
    if is_long_axis_padded or padding.min() < 0:
        return None
    grid = _broadcast_axes(fill_value, shape, axes=()).components.copy()
    grid_index = tuple(
        slice(low, size - high, interior + 1)
        for size, (low, high, interior) in zip(grid.shape, padding, strict=True)
    )
    grid[grid_index] = x.components
    return ScalarizedArray(shape, grid)


def _reduce_grid(combine: _BinaryOperation, grid: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Removes ``axes`` from ``grid``, by combining the components along them from left to right."""
    transposed = np.moveaxis(grid, axes, range(len(axes)))
    subgrids = (transposed[(*index, ...)] for index in np.ndindex(transposed.shape[: len(axes)]))
    return functools.reduce(functools.partial(map_components, combine), subgrids)


def _reduce_rule(
    combine: _BinaryOperation,
    reduce: _Reduction,
    params: EquationParams,
    shape: Shape,
    x: ScalarizedArray,
) -> ScalarizedArray:
    """Reduces the short axes with ``combine``, and then the long ones with ``reduce``."""
    axes = params["axes"]
    grid = _reduce_grid(combine, x.components, axes)
    component_axes = tuple(i for i, axis in enumerate(get_long_axes(x.shape)) if axis in axes)

    def reduce_component(component: Array) -> Array:
        return reduce(x.broadcast_component(component), component_axes)

    return ScalarizedArray(
        shape, map_components(reduce_component, grid) if component_axes else grid
    )


_reduce_sum_rule = functools.partial(_reduce_rule, lax.add, lax.reduce_sum)


def _dot_general_rule(
    params: EquationParams, shape: Shape, lhs: ScalarizedArray, rhs: ScalarizedArray
) -> ScalarizedArray | None:
    """Multiplies the operands elementwise, with the contracted axes last, and sums over those."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = params["dimension_numbers"]
    contracted_shape = tuple(lhs.shape[axis] for axis in lhs_contracted)
    product_shape = shape + contracted_shape
    if get_long_shape(contracted_shape):
        # A long contraction is scalarized only if it runs over a batch of a few numbers, and the
        # components of the product are no larger than those of the larger operand.
        larger_shape = max(lhs.shape, rhs.shape, key=math.prod)
        component_size = math.prod(get_long_shape(larger_shape))
        if (
            not is_narrow(larger_shape)
            or math.prod(get_long_shape(product_shape)) != component_size
        ):
            return None

    # The product has the batch axes, the free axes of `lhs`, those of `rhs`, then the contracted.
    free_axes = itertools.count(len(lhs_batch))

    def broadcast_operand(
        x: ScalarizedArray, contracted: Sequence[int], batch: Sequence[int]
    ) -> np.ndarray:
        targets = {axis: i for i, axis in enumerate(batch)}
        targets |= {axis: len(shape) + i for i, axis in enumerate(contracted)}
        axes = [targets[i] if i in targets else next(free_axes) for i in range(len(x.shape))]
        return _broadcast_axes(x, product_shape, axes).components

    def multiply_components(x: Array, y: Array) -> Array:
        dtype = params["preferred_element_type"]
        return jnp.multiply(jnp.asarray(x, dtype), jnp.asarray(y, dtype))

    lhs_grid = broadcast_operand(lhs, lhs_contracted, lhs_batch)
    rhs_grid = broadcast_operand(rhs, rhs_contracted, rhs_batch)
    product = ScalarizedArray(
        product_shape, map_components(multiply_components, lhs_grid, rhs_grid)
    )
    return _reduce_sum_rule({"axes": range(len(shape), len(product_shape))}, shape, product)


RULES: dict[str, _Rule] = {
    "broadcast_in_dim": _broadcast_in_dim_rule,
    "transpose": _transpose_rule,
    "squeeze": _squeeze_rule,
    "reshape": _reshape_rule,
    "slice": _slice_rule,
    "concatenate": _concatenate_rule,
    "stack": _stack_rule,
    "split": _split_rule,
    "unstack": _unstack_rule,
    "pad": _pad_rule,
    "dot_general": _dot_general_rule,
    "reduce_sum": _reduce_sum_rule,
    "reduce_max": functools.partial(_reduce_rule, lax.max, lax.reduce_max),
    "reduce_min": functools.partial(_reduce_rule, lax.min, lax.reduce_min),
    "reduce_and": functools.partial(_reduce_rule, lax.bitwise_and, lax.reduce_and),
    "reduce_or": functools.partial(_reduce_rule, lax.bitwise_or, lax.reduce_or),
}
