"""A cache key for the Python state that a function can read.

Compiled code depends on the closure variables, globals and attributes that a function read while it
was traced. So the function's identity is not a sufficient key: a ``Snapshot`` adds that state.
"""

import collections
import dis
import functools
import hashlib
import logging
import sys
from collections.abc import Buffer, Hashable, Iterable, Iterator
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import jax
import numpy as np

# The hashable description of one object without its children, and those children.
type _Description = tuple[Hashable, Iterable[object]]

_ATOMIC_TYPES = frozenset({NoneType, bool, int, str, bytes})
_CONTAINER_TYPES = frozenset({None, NoneType, tuple, list})  # None is the type of a leaf.
_SCALAR_TYPES = (float, complex, np.generic, int, str)
_INSTALLATION_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """Returns whether a module is installed code, whose globals and classes count as constant."""
    package_name = str(module_name).partition(".")[0]
    if package_name == "infogeo_jax" or package_name in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package_name), "__file__", None) or ""
    return not _INSTALLATION_DIRECTORIES.isdisjoint(PurePath(path).parts)


def _is_accumulator(load: dis.Instruction, following: list[dis.Instruction]) -> bool:
    """Returns whether ``load`` starts ``x.append(...)``, ``x[key] += ...`` or ``x += constant``.

    Those statements cannot affect a function's result. They are how callers count its traces.
    """
    first, second, third = following
    if first.opname == "LOAD_ATTR":
        return first.argval == "append" and "self" in first.argrepr
    is_increment = second.argrepr == "+=" and third.argval == load.argval
    is_item_update = second.opname == third.opname == "COPY"
    return first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (is_increment or is_item_update)


@functools.lru_cache(maxsize=4096)
def _get_read_names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the variables that ``code`` and its nested code read, and the attribute names."""
    instructions = list(dis.get_instructions(code))
    variable_names = []
    for i, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"):
            following = instructions[i + 1 : i + 4]
            if len(following) < 3 or not _is_accumulator(instruction, following):
                variable_names.append(instruction.argval)
    # A string may be the argument of `getattr`.
    attribute_names = [*code.co_names, *(x for x in code.co_consts if isinstance(x, str))]
    for nested_code in code.co_consts:
        if isinstance(nested_code, CodeType):
            nested_variable_names, nested_attribute_names = _get_read_names(nested_code)
            variable_names += nested_variable_names
            attribute_names += nested_attribute_names
    return tuple(dict.fromkeys(variable_names)), tuple(dict.fromkeys(attribute_names))


def _get_attributes(instance: object) -> dict[str, object]:
    """Returns the entries of ``__dict__`` and the slots, except for cached properties."""
    state: Any = object.__getstate__(instance)
    dictionary, slots = state if isinstance(state, tuple) else (state, None)
    return {
        name: value
        for name, value in {**(dictionary or {}), **(slots or {})}.items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _describe_structure(structure: Any) -> _Description:
    """Returns the type and arity of each node of a ``PyTreeDef``, and the nodes' static data."""
    nodes: list[object] = []
    static_data: list[object] = []
    stack = [structure]
    while stack:
        node = stack.pop()
        node_type, data = node.node_data() or (None, None)
        children = node.children()
        nodes.append((node_type, len(children)))
        if node_type is dict:
            nodes.append(tuple(data or ()))
        elif node_type not in _CONTAINER_TYPES:
            static_data += node_type, data
        stack += children
    return tuple(nodes), static_data


class _Traversal:
    """Lists a description of every object that is reachable from a root.

    Attributes:
        tokens: The descriptions, in the order of the traversal.
        visited: The position in ``tokens`` and the object, by ``id``. The reference prevents the
            reuse of an ``id`` that a token holds.
        has_user_state: Whether it reached a user's code, or a mutable array or instance.
    """

    def __init__(self, root: object) -> None:
        self.tokens: list[object] = []
        self.visited: dict[int, tuple[int, object]] = {}
        self.has_user_state = False
        self._modules: list[ModuleType] = []
        self._attribute_names: set[str] = set()
        self._visited_attributes: set[tuple[int, str]] = set()
        pending = [root]
        while pending:
            self._visit_objects(pending)
            pending = list(self._find_module_attributes())

    def _visit_objects(self, stack: list[Any]) -> None:
        tokens, visited = self.tokens, self.visited
        while stack:
            x = stack.pop()
            # Each token has the type, because 1, 1.0 and True are equal.
            if type(x) in _ATOMIC_TYPES:
                tokens.append((type(x), x))
            elif isinstance(x, tuple):
                tokens.append((type(x), len(x)))
                stack.extend(x)
            elif isinstance(x, _SCALAR_TYPES):
                tokens.append((type(x), repr(x)))  # Unlike `==`, this separates 0.0 from −0.0.
            elif id(x) in visited:
                tokens.append(visited[id(x)][0])
            else:
                visited[id(x)] = len(tokens), x
                token, children = self._describe_object(x)
                tokens.append((type(x), token))
                stack.extend(children)

    def _find_module_attributes(self) -> Iterator[object]:
        """Yields the new attributes of the user's modules that any visited function names."""
        for module in self._modules:
            for name in sorted(self._attribute_names & vars(module).keys()):
                if (id(module), name) not in self._visited_attributes:
                    self._visited_attributes.add((id(module), name))
                    yield name, vars(module)[name]

    def _is_user_code(self, module_name: str | None) -> bool:
        is_user_code = not _is_library(module_name)
        self.has_user_state |= is_user_code
        return is_user_code

    def _describe_object(self, x: Any) -> _Description:
        match x:
            case FunctionType():
                return id(x), self._get_function_state(x)
            case jax.tree_util.PyTreeDef():
                return _describe_structure(x)
            case type():
                return id(x), self._get_class_state(x) if self._is_user_code(x.__module__) else ()
            case dict() | MappingProxyType():
                return len(x), list(x.items())
            case list() | set() | frozenset() | collections.deque():
                return len(x), list(x)
            case Snapshot():
                # A nested snapshot may be outdated, unless it holds only constants.
                return (None, (x.root,)) if x.has_user_state else (x, ())
            case jax.Array() | jax.core.Tracer() | logging.Logger():
                return id(x), ()
            case np.ndarray() | Buffer():
                self.has_user_state = True
                array = np.asarray(x, order="C")
                if array.dtype.hasobject:
                    return array.shape, array.ravel().tolist()
                digest = hashlib.sha256(array.ravel().view(np.uint8).data).digest()
                return (array.shape, array.dtype, digest), (getattr(x, "mask", None),)
            case ModuleType():
                if self._is_user_code(x.__name__):
                    self._modules.append(x)
                return id(x), ()
            case functools.partial():
                return None, (x.func, x.args, x.keywords)
            case MethodType():
                return None, (x.__func__, x.__self__)
            case BuiltinMethodType():
                return x.__qualname__, (x.__self__,)
            case staticmethod() | classmethod():
                return None, (x.__func__,)
            case property():
                return None, (x.fget,)
            case _:
                return self._describe_instance(x)

    def _describe_instance(self, x: Any) -> _Description:
        if hasattr(type(x), "to_numpy"):  # A pandas object, whose arrays are not attributes.
            return id(x), (x.to_numpy(),)
        attributes = _get_attributes(x)
        package_name = type(x).__module__.partition(".")[0]
        defines_equality = type(x).__eq__ is not object.__eq__
        if package_name in ("jax", "jaxlib"):
            # JAX's objects are immutable, but they may wrap a user's function.
            children = [value for value in attributes.values() if callable(value)]
        elif attributes or hasattr(x, "__dict__"):
            self.has_user_state |= package_name != "infogeo_jax"
            token = None if defines_equality else id(x), tuple(attributes)
            return token, (type(x), *attributes.values())
        else:
            children = [x.__class__]
        return x if defines_equality and isinstance(x, Hashable) else id(x), children

    def _get_function_state(self, function: FunctionType) -> tuple[object, ...]:
        """Returns the closure variables, globals, defaults and attributes of ``function``."""
        is_library = not self._is_user_code(function.__globals__.get("__name__"))
        if is_library and function.__closure__ is None:
            return ()
        code = function.__code__
        variable_names, attribute_names = _get_read_names(code)
        self._attribute_names.update(attribute_names)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        variables = {}
        for name in variable_names:
            if name in cells:
                try:
                    variables[name] = cells[name].cell_contents
                except ValueError:  # The enclosing function has not assigned it yet.
                    continue
            elif not is_library and name in function.__globals__:
                variables[name] = function.__globals__[name]
        return variables, function.__defaults__, function.__kwdefaults__, vars(function)

    def _get_class_state(self, cls: type) -> list[object]:
        """Returns the bases, methods and class attributes of a user's class."""
        members = [
            value
            for name, value in vars(cls).items()
            if not name.startswith("__") or isinstance(value, FunctionType)
        ]
        return [*cls.__bases__, *members]


class Snapshot:
    """The state that was reachable from an object on construction, comparable and hashable.

    Numbers, containers, NumPy arrays and instances that define equality are compared by value.
    Functions and other instances are compared by identity, and by the state that they refer to.

    Attributes:
        root: The object.
        has_user_state: Whether the state may change, because it is not only a library's.
    """

    def __init__(self, root: Any) -> None:
        traversal = _Traversal(root)
        self.root = root
        self.has_user_state = traversal.has_user_state
        self._tokens = tuple(traversal.tokens)
        self._visited = traversal.visited
        self._hash = hash(self._tokens)
        self._is_stale = False

    def invalidate_if_changed(self) -> None:
        """Makes this snapshot unequal to every other one, if the state has changed since.

        It must be called before each trace that is cached under this snapshot. Otherwise a later
        snapshot of the original state would find code that was traced in another state.
        """
        if self.has_user_state and tuple(_Traversal(self.root).tokens) != self._tokens:
            self._is_stale = True

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Snapshot):
            return self is other
        return not (self._is_stale or other._is_stale) and self._tokens == other._tokens

    def __hash__(self) -> int:
        return self._hash

    def __deepcopy__(self, memo: object) -> "Snapshot":
        return self

    def __getstate__(self) -> tuple[object]:
        return (self.root,)  # An `id` is meaningless after pickling.

    def __setstate__(self, state: tuple[object]) -> None:
        Snapshot.__init__(self, *state)
