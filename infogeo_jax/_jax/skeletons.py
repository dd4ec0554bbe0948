"""Separation of a pytree into its arrays and a static remainder, which is a cache key."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.tree_util import Partial

from infogeo_jax._jax.snapshots import Snapshot
from infogeo_jax._jax.types import PyTree


class ArrayNode:
    """The base class of this package's pytrees, which decide themselves what their leaves are."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """A placeholder for the entry ``index`` of a list of arrays."""

    index: int


def is_pytree_node(x: object) -> bool:
    return not jax.tree_util.all_leaves([x])


def _is_array(x: object) -> bool:
    return hasattr(type(x), "__array__")


def map_dynamic_values(function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
    """Applies ``function`` to each value in ``tree`` that compiled code can take as an argument.

    Those are the arrays, each nested ``Partial`` or ``ArrayNode`` as a whole, and the Python
    numbers. A number inside a callable pytree, such as an Equinox module, stays static, because it
    may be a size or select a branch.
    """

    def is_nested(x: object) -> bool:
        return x is not tree and isinstance(x, Partial | ArrayNode)

    def is_module(x: object) -> bool:
        return callable(x) and not isinstance(x, Partial) and is_pytree_node(x)

    def map_module_leaf(x: PyTree) -> PyTree:
        return function(x) if is_nested(x) or _is_array(x) else x

    def map_leaf(x: PyTree) -> PyTree:
        if is_module(x):
            return jax.tree.map(map_module_leaf, x, is_leaf=is_nested)
        return function(x) if type(x) in (bool, int, float) else map_module_leaf(x)

    return jax.tree.map(map_leaf, tree, is_leaf=lambda x: is_nested(x) or is_module(x))


class Skeleton(Snapshot):
    """A pytree with a ``Slot`` for each array. Equal skeletons trace to the same program."""

    def __init__(self, tree: PyTree) -> None:
        leaves, structure = jax.tree.flatten(tree)
        indices = tuple(x.index if isinstance(x, Slot) else None for x in leaves)
        super().__init__((structure, indices, tuple(x for x in leaves if not isinstance(x, Slot))))

    def insert_arrays(self, arrays: Sequence[PyTree]) -> PyTree:
        """Returns the pytree with each slot replaced by its entry of ``arrays``."""
        structure, indices, static_leaves = self.root
        remaining = iter(static_leaves)
        return structure.unflatten([next(remaining) if i is None else arrays[i] for i in indices])

    def __repr__(self) -> str:
        return f"Skeleton({hash(self):x})"
