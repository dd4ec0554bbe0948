"""An array stored as one component for each index of its short axes.

An axis is short if its length is at most ``MAX_UNROLLED_SIZE``, and long otherwise. For example, an
array of shape ``(1000, 3)`` becomes a grid of shape ``(1, 3)`` of components of shape ``(1000,)``.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import Shape
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE

MIN_COMPONENT_SIZE = 256  # Smaller components are not worth the longer compilation.
MAX_COMPONENT_COUNT = 16  # Each operation is traced and compiled once for each component.


def get_long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > MAX_UNROLLED_SIZE]


def get_short_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size <= MAX_UNROLLED_SIZE]


def get_long_shape(shape: Shape) -> Shape:
    """Returns the shape of one component: ``shape`` without its short axes."""
    return tuple(size for size in shape if size > MAX_UNROLLED_SIZE)


def get_grid_shape(shape: Shape) -> Shape:
    """Returns the shape of the grid of components: ``shape`` with 1 for each long axis."""
    return tuple(1 if size > MAX_UNROLLED_SIZE else size for size in shape)


def count_components(shape: Shape) -> int:
    return math.prod(get_grid_shape(shape))


def is_narrow(shape: Shape, *, allow_leading: bool = False) -> bool:
    """Returns whether an array is a large batch of a few numbers, and so worth scalarizing.

    Args:
        shape: The array's shape.
        allow_leading: Whether the short axes may all precede a single long axis. Otherwise a short
            axis of length 2 or more must follow the last long one.
    """
    component_count = count_components(shape)
    is_large = math.prod(shape) >= MIN_COMPONENT_SIZE * component_count
    if not (is_large and 1 < component_count <= MAX_COMPONENT_COUNT):
        return False
    long_axes = get_long_axes(shape)
    trailing_size = math.prod(shape[long_axes[-1] + 1 :])
    return (allow_leading and len(long_axes) == 1) or trailing_size > 1


def map_components(function: Callable[..., Array], *grids: np.ndarray) -> np.ndarray:
    """Applies ``function`` to the components at each index of the broadcast ``grids``.

    Indices whose components are the same objects share one call.
    """
    result = np.empty(np.broadcast_shapes(*(grid.shape for grid in grids)), object)
    cache: dict[tuple[int, ...], Array] = {}
    for index, components in zip(np.ndindex(result.shape), np.broadcast(*grids), strict=True):
        key = tuple(map(id, components))
        if key not in cache:
            cache[key] = function(*components)
        result[index] = cache[key]
    return result


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class ScalarizedArray:
    """An array whose short axes are unrolled.

    Attributes:
        shape: The shape of the array that it represents.
        components: A NumPy object array of shape ``get_grid_shape(shape)``. Each entry is a JAX
            array of shape ``get_long_shape(shape)``, or a scalar if it is constant.
    """

    shape: Shape
    components: np.ndarray

    @classmethod
    def from_array(cls, x: Array) -> "ScalarizedArray":
        """Slices ``x`` into its components."""
        shape = np.shape(x)
        short_axes = get_short_axes(shape)
        components = np.empty(get_grid_shape(shape), object)
        for index in np.ndindex(components.shape):
            limits = [i + 1 if axis in short_axes else shape[axis] for axis, i in enumerate(index)]
            components[index] = (
                lax.squeeze(lax.slice(x, index, limits), short_axes) if short_axes else x
            )
        return cls(shape, components)

    def tree_flatten(self) -> tuple[list[Array], Shape]:
        return list(self.components.flat), self.shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, components: Sequence[Array]) -> "ScalarizedArray":
        return cls(shape, np.fromiter(components, object).reshape(get_grid_shape(shape)))

    def broadcast_component(self, component: Array) -> Array:
        """Broadcasts a scalar ``component`` to the long axes, and returns any other unchanged."""
        if np.ndim(component):
            return component
        return lax.broadcast(component, get_long_shape(self.shape))

    def to_array(self) -> Array:
        """Concatenates the components into one array."""
        short_axes = get_short_axes(self.shape)

        def restore_axes(component: Array) -> Array:
            return lax.expand_dims(self.broadcast_component(component), short_axes)

        if self.components.size == 1:
            return restore_axes(self.components.item())
        # XLA does not vectorize what it fuses with a concatenation, so both sides get a barrier.
        components = map_components(
            lambda x: lax.optimization_barrier(x) if np.ndim(x) else x, self.components
        )
        blocks = map_components(restore_axes, components)
        return lax.optimization_barrier(jnp.block(blocks.tolist()))
