"""The containers of standard parameters, such as ``loc`` and ``scale``."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import jax

from infogeo_jax._jax.arrays import as_array
from infogeo_jax._jax.types import PyTree

type _KeyedChildren = list[tuple[jax.tree_util.DictKey, PyTree]]


def _convert_lists(value: PyTree, name: str) -> PyTree:
    """Converts each list of numbers to an array, which ``jit`` and ``vmap`` see as one leaf."""
    if isinstance(value, Mapping):
        return {key: _convert_lists(item, key) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if any(isinstance(item, Mapping) for item in value):
        return [_convert_lists(item, name) for item in value]
    return as_array(value, name)


@jax.tree_util.register_pytree_with_keys_class
class Params(Mapping[str, PyTree]):
    """A point given by its standard parameters, which is accepted wherever a θ is.

    The function that receives it calls the family's ``from_params`` in the working precision, so
    θ is never rounded to float32, and the error bounds refer to these arrays. It is a read-only
    mapping and a pytree, so a gradient with respect to it is a ``Params`` too.

    Args:
        **standard_params: The arguments of ``family.from_params``, each of shape
            ``(..., *param_shape)``. Leading axes broadcast. A scalar is broadcast to
            ``param_shape``, and None counts as omitted. Invalid values give NaN in their own batch
            element.

    Examples:
        >>> p, q = ig.Params(loc=1e9, scale=1.0), ig.Params(loc=[1e9, 1e9 + 2], scale=1.0)
        >>> print(ig.kl_divergence(ig.families.normal(), p, q))
        [0. 2.]
    """

    __slots__ = ("_entries",)

    def __init__(self, /, **standard_params: PyTree) -> None:
        self._entries: dict[str, PyTree] = _convert_lists(standard_params, "Params")

    def __getitem__(self, name: str) -> PyTree:
        if name not in self._entries:
            raise KeyError(
                f"`{name}` is not among the parameters {list(self)}. Those of a solution are the "
                "parameters of the source that the family's `to_params` provides."
            )
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Params({', '.join(f'{name}={value!r}' for name, value in self.items())})"

    def tree_flatten_with_keys(self) -> tuple[_KeyedChildren, tuple[str, ...]]:
        """Returns the parameters in the order of their names, as for a dict.

        :meta private:
        """
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self._entries[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: Iterable[str], children: Iterable[PyTree]) -> Self:
        """Bypasses the constructor, because the children need not be arrays.

        :meta private:
        """
        params = object.__new__(cls)
        params._entries = dict(zip(names, children, strict=True))
        return params


@jax.tree_util.register_pytree_node_class
class ParamsWithAlternatives(dict[str, PyTree]):
    """A result of a ``to_params`` hook that also has the other keywords of ``from_params``.

    As a dict it holds what ``Family.to_params`` returns. ``Solution.params`` reads the rest.
    """

    def __init__(self, defaults: Mapping[str, PyTree], **alternatives: PyTree) -> None:
        super().__init__(defaults)
        self.alternatives = alternatives

    def tree_flatten(self) -> tuple[tuple[PyTree, PyTree], None]:
        return (dict(self), self.alternatives), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[PyTree, PyTree]) -> Self:
        defaults, alternatives = children
        return cls(defaults, **alternatives)


def drop_alternatives(standard_params: PyTree) -> PyTree:
    """Returns the result of a ``to_params`` hook with a plain dict for each mapping in it."""
    if isinstance(standard_params, Mapping):
        return {name: drop_alternatives(value) for name, value in standard_params.items()}
    if isinstance(standard_params, list):
        return list(map(drop_alternatives, standard_params))
    return standard_params


def select_params(standard_params: PyTree, template: PyTree) -> PyTree:
    """Returns the entries of a result of ``to_params`` under the names that ``template`` has."""
    if isinstance(template, list):
        return list(map(select_params, standard_params, template))
    if not isinstance(template, Mapping):
        return standard_params
    entries = {**standard_params, **getattr(standard_params, "alternatives", {})}
    return {
        name: select_params(entries[name], item)
        for name, item in template.items()
        if name in entries and item is not None
    }
