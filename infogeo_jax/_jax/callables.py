"""Wrappers that store a user's function inside a pytree."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import overload

import numpy as np
from jax.tree_util import Partial

from infogeo_jax._jax.skeletons import Skeleton, Slot, is_pytree_node, map_dynamic_values
from infogeo_jax._jax.types import PyTree


def _create_array_views(variables: Mapping[str, object]) -> dict[str, np.ndarray]:
    """Returns a new view of each NumPy array among ``variables``."""
    return {name: x.view() for name, x in variables.items() if type(x) is np.ndarray}


def _rebind_to_array_views(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Returns ``function`` with new views of the NumPy arrays in its closure and its globals.

    JAX caches its conversion of a NumPy array by object identity alone. If the caller's jitted code
    also uses the array, a float64 scope would otherwise receive the cached 32-bit conversion.
    """
    if not isinstance(function, FunctionType):
        return function
    variables = inspect.getclosurevars(function)
    nonlocal_views = _create_array_views(variables.nonlocals)
    global_views = _create_array_views(variables.globals)
    if not nonlocal_views and not global_views:
        return function
    code = function.__code__
    closure = tuple(
        CellType(nonlocal_views[name]) if name in nonlocal_views else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    )
    namespace = function.__globals__ | global_views if global_views else function.__globals__
    rebound = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


@dataclasses.dataclass(frozen=True, eq=False)
class _HashableCallable:
    """A callable compared by identity, so it is a cache key even if it holds unhashable arrays."""

    function: Callable[..., PyTree]

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return _rebind_to_array_views(self.function)(*args, **kwargs)

    def _get_key(self) -> tuple[int, int]:
        # Each access to a bound method creates a new object, with the same instance and function.
        instance = getattr(self.function, "__self__", self.function)
        unbound_function = getattr(self.function, "__func__", self.function)
        return id(instance), id(unbound_function)

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashableCallable) and self._get_key() == other._get_key()


@dataclasses.dataclass(frozen=True)
class _SkeletonCallable:
    """A callable pytree without its arrays, which it takes as its first arguments instead."""

    skeleton: Skeleton
    array_count: int

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        self.skeleton.invalidate_if_changed()
        function = self.skeleton.insert_arrays(args[: self.array_count])
        return function(*args[self.array_count :], **kwargs)


def wrap_callable(function: Callable[..., PyTree] | None, name: str) -> PyTree:
    """Returns a callable pytree or None unchanged, and any other callable as a leafless pytree.

    Raises:
        TypeError: If ``function``, the argument ``name``, is neither callable nor None.
    """
    if function is not None and not callable(function):
        raise TypeError(f"`{name}` must be a function, but is a {type(function).__name__}.")
    if isinstance(function, Partial):
        # A `Partial` treats its function as static, which would hide that function's weights. If
        # the function is another `Partial`, JAX stores it in the attribute `fun` of a wrapper.
        inner_function = getattr(function.func, "fun", None)
        if not isinstance(inner_function, Partial):
            inner_function = function.func
        if is_pytree_node(inner_function):
            inner_function = wrap_callable(inner_function, name)
            return Partial(operator.call, inner_function, *function.args, **function.keywords)
    if function is None or is_pytree_node(function):
        return function
    return Partial(_HashableCallable(function))


@overload
def as_callable_pytree(function: None, name: str) -> None: ...
@overload
def as_callable_pytree(function: Callable[..., PyTree], name: str) -> Partial: ...
def as_callable_pytree(function: Callable[..., PyTree] | None, name: str) -> Partial | None:
    """Wraps a callable as a pytree that can be an argument of a jitted function.

    Its leaves are the arrays of ``function``, if that is a pytree. Its structure changes with the
    state that ``function`` reads, so that no cache returns the trace of an earlier state.

    Args:
        function: The callable. None is returned unchanged.
        name: The argument's name, for the error message.

    Raises:
        TypeError: If ``function`` is neither callable nor None.
    """
    tree = wrap_callable(function, name)
    if tree is None or (isinstance(tree, Partial) and isinstance(tree.func, _SkeletonCallable)):
        return tree
    values = []

    def extract_value(value: PyTree) -> Slot:
        values.append(as_callable_pytree(value, name) if isinstance(value, Partial) else value)
        return Slot(len(values) - 1)

    skeleton = Skeleton(map_dynamic_values(extract_value, tree))
    return Partial(_SkeletonCallable(skeleton, len(values)), *values)
