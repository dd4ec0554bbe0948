"""The base class of sources, sets and supports: frozen dataclasses that are also pytrees."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import ClassVar, Self, dataclass_transform

import jax

from infogeo_jax._jax.callables import as_callable_pytree
from infogeo_jax._jax.skeletons import ArrayNode
from infogeo_jax._jax.types import PyTree


@dataclass_transform(frozen_default=True)
class PyTreeDataclass(ArrayNode):
    """Makes each subclass a frozen dataclass and a pytree, whose fields may hold functions."""

    static_fields: ClassVar[tuple[str, ...]] = ()  # The fields that are fixed at compile time.

    def __init_subclass__(cls) -> None:
        dataclass: type = dataclasses.dataclass(frozen=True)(cls)
        field_names = [field.name for field in dataclasses.fields(dataclass)]
        dynamic_fields = [name for name in field_names if name not in cls.static_fields]

        def flatten_instance(instance: object) -> tuple[list[PyTree], tuple[Hashable, ...]]:
            values = [getattr(instance, name) for name in dynamic_fields]
            children = [as_callable_pytree(x, cls.__name__) if callable(x) else x for x in values]
            return children, tuple(getattr(instance, name) for name in cls.static_fields)

        def unflatten_instance(
            static_values: tuple[Hashable, ...], children: Iterable[PyTree]
        ) -> "PyTreeDataclass":
            # Bypasses `__post_init__`, because the leaves may be operands rather than arrays.
            instance = object.__new__(cls)
            names = [*cls.static_fields, *dynamic_fields]
            vars(instance).update(zip(names, [*static_values, *children], strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten_instance, unflatten_instance)

    def replace_unchecked(self, **changes: PyTree) -> Self:
        """Returns a copy with the fields in ``changes`` replaced, without ``__post_init__``."""
        instance = object.__new__(type(self))
        vars(instance).update(vars(self) | changes)
        return instance
