"""Which arrays of a family are its pytree leaves.

The leaves are the weights: the arrays of its functions, each once although several functions use
it. The reference point, the arrays of a support and other constants are static data, so that an
optimizer cannot change them. A constant that depends on a traced input must be a leaf, and is
static again once it is concrete.
"""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
from jax.tree_util import Partial

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.constant_folding import fold_constant
from infogeo_jax._jax.skeletons import ArrayNode, Skeleton, Slot, map_dynamic_values
from infogeo_jax._jax.types import ArrayInput, PyTree, Shape
from infogeo_jax.core.supports import Interval, Support

# The shape of a constant array, "number" for a constant Python number, and None for a weight.
type _Role = Shape | Literal["number"] | None


class ConstantArray(np.ndarray):
    """An argument of a built-in family's function that is not a weight, such as a count."""


def mark_constant(value: ArrayInput) -> ConstantArray:
    """Returns the concrete ``value`` as an array that is never a leaf of a family."""
    return np.asarray(value).view(ConstantArray)


class WeightInterval(Interval):
    """An interval whose array endpoints are weights of the family, such as a Pareto's scale."""


class _Layout(NamedTuple):
    """How a list of distinct arrays forms the attributes of a family."""

    skeleton: Skeleton
    roles: tuple[_Role, ...]


class _Constants:
    """The constants of a family by index, compared by value."""

    def __init__(self, values: Mapping[int, ArrayInput]) -> None:
        self.values = values

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constants) or self.values.keys() != other.values.keys():
            return False
        return all(_are_identical(x, other.values[i]) for i, x in self.values.items())

    def __hash__(self) -> int:
        return hash(tuple(self.values))

    def __repr__(self) -> str:
        return f"Constants({list(self.values.values())})"


def _are_identical(first: ArrayInput, second: ArrayInput) -> bool:
    """Returns whether two concrete arrays have the same dtype, shape and bits."""
    if first is second:
        return True
    x, y = np.asarray(first), np.asarray(second)
    return (x.dtype, x.shape) == (y.dtype, y.shape) and x.tobytes() == y.tobytes()


def _get_constant_role(x: PyTree) -> _Role:
    return "number" if type(x) in (bool, int, float) else getattr(x, "shape", ())


def _is_static(x: PyTree, role: _Role) -> bool:
    """Returns whether ``x`` is a concrete constant, and not a placeholder or a batch of them."""
    if role == "number":
        return type(x) in (bool, int, float)
    is_array = isinstance(x, np.ndarray | np.generic | jax.Array)
    return role is not None and is_array and not is_tracer(x) and x.shape == role


class _ArrayCollector:
    """Replaces the arrays of a family's attributes by slots into one list of distinct arrays."""

    def __init__(self) -> None:
        self.arrays: list[PyTree] = []
        self.roles: list[_Role] = []
        self._slots: dict[Hashable, Slot] = {}

    def collect_tree(self, tree: PyTree, is_constant: bool = False) -> PyTree:
        """Returns ``tree`` with slots. With ``is_constant``, none of its own arrays is a weight.

        An array that two functions share is one weight. One that occurs twice within a function is
        two weights, as it is when that function is trained alone.
        """
        is_constant |= isinstance(tree, Support) and not isinstance(tree, WeightInterval)
        occurrence_counts: collections.Counter[int] = collections.Counter()

        def collect_value(x: PyTree, role: _Role) -> Slot:
            if role is not None:
                return self._get_slot(x, (id(x), "constant"), role)
            occurrence_counts[id(x)] += 1
            return self._get_slot(x, (id(x), occurrence_counts[id(x)]), role)

        def collect_child(x: PyTree) -> PyTree:
            if isinstance(x, Partial | ArrayNode):
                return self.collect_tree(x)
            is_weight = not (
                is_constant
                or isinstance(x, ConstantArray | int)
                or (isinstance(tree, WeightInterval) and type(x) is float)
            )
            return collect_value(x, None if is_weight else _get_constant_role(x))

        if isinstance(tree, WeightContainer):
            return tree.replace_arrays(list(map(collect_value, tree.arrays, tree._layout.roles)))
        return map_dynamic_values(collect_child, tree)

    def collect_known(self, known: Mapping[str, PyTree]) -> PyTree:
        """Like ``collect_tree``, for values that repeat a weight or else are constants."""

        def collect_child(x: PyTree) -> PyTree:
            return self._slots.get((id(x), 1)) or self.collect_tree([x], is_constant=True)[0]

        return map_dynamic_values(collect_child, known)

    def _get_slot(self, x: PyTree, key: Hashable, role: _Role) -> Slot:
        if key not in self._slots:
            self._slots[key] = Slot(len(self.arrays))
            self.arrays.append(x if role is None else _freeze_constant(x))
            self.roles.append(role)
        return self._slots[key]


def _freeze_constant(x: PyTree) -> PyTree:
    """Returns ``x`` as static data if possible: concrete, and safe from changes by the caller."""
    if is_tracer(x):
        return fold_constant(x)
    if isinstance(x, np.ndarray) and (x.flags.writeable or not x.flags.owndata):
        x = x.copy()
        x.flags.writeable = False
    return x


class WeightContainer(ArrayNode):
    """The attributes of a family, stored as distinct arrays and a layout, and its pytree protocol.

    Attributes:
        arrays: The weights and the constants, each once.
    """

    arrays: Sequence[PyTree]
    _layout: _Layout
    _settings: Hashable

    def _store_attributes(
        self, functions: Sequence[PyTree], constants: PyTree, known: Mapping[str, PyTree]
    ) -> None:
        """Stores what ``_attributes`` returns. The leaves are in the order of ``functions``."""
        collector = _ArrayCollector()

        def is_separate_tree(x: object) -> bool:
            return callable(x) or isinstance(x, ArrayNode)

        tree = (
            jax.tree.map(collector.collect_tree, functions, is_leaf=is_separate_tree),
            collector.collect_tree(constants, is_constant=True),
            collector.collect_known(known),
        )
        self.arrays = collector.arrays
        self._layout = _Layout(Skeleton(tree), tuple(collector.roles))

    @functools.cached_property
    def _attributes(self) -> tuple[list[PyTree], PyTree, dict[str, PyTree]]:
        return self._layout.skeleton.insert_arrays(self.arrays)

    @functools.cached_property
    def _constants(self) -> _Constants:
        pairs = enumerate(zip(self.arrays, self._layout.roles, strict=True))
        return _Constants({i: x for i, (x, role) in pairs if _is_static(x, role)})

    def replace_arrays(self, arrays: Sequence[PyTree]) -> Self:
        """Returns a copy with other values for all of ``self.arrays``."""
        return self.tree_unflatten((self._settings, self._layout, _Constants({})), arrays)

    def tree_flatten(self) -> tuple[list[PyTree], tuple[Hashable, _Layout, _Constants]]:
        constants = self._constants
        leaves = [x for i, x in enumerate(self.arrays) if i not in constants.values]
        return leaves, (self._settings, self._layout, constants)

    @classmethod
    def tree_unflatten(
        cls, static_data: tuple[Hashable, _Layout, _Constants], leaves: Sequence[PyTree]
    ) -> Self:
        # Bypasses `__init__`, because JAX also unflattens with leaves that are not arrays.
        container = object.__new__(cls)
        container._settings, container._layout, constants = static_data
        remaining = iter(leaves)
        container.arrays = [
            constants.values[i] if i in constants.values else next(remaining)
            for i in range(len(container._layout.roles))
        ]
        return container
