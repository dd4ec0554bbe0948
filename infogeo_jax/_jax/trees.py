"""Utilities for pytrees and lists of their leaves."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from infogeo_jax._jax.types import ArrayInput, PyTree, PyTreeDef


def _is_list_of_scalars(x: object) -> bool:
    """Returns whether ``x`` is a nonempty list of scalars or of such lists."""
    if not isinstance(x, list) or not x:
        return False
    return all(
        _is_list_of_scalars(item) or np.isscalar(item) or getattr(item, "shape", None) == ()
        for item in x
    )


def flatten_with_list_leaves(tree: PyTree) -> tuple[list[ArrayInput], PyTreeDef]:
    """Returns the leaves and the structure of ``tree``, where a list of numbers is one leaf."""
    return jax.tree.flatten(tree, is_leaf=_is_list_of_scalars)


def count_rows(tree: PyTree) -> int:
    """Returns the length of the first axis, which all leaves of ``tree`` must have in common."""
    return len(jax.tree.leaves(tree)[0])


def zeros_like_result(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns zeros of the type of ``function(*args)``, to initialize a loop that carries it."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *args))


def merge_lists[T](mask: Sequence[bool], selected: Sequence[T], others: Sequence[T]) -> list[T]:
    """Interleaves two lists: from ``selected`` where ``mask`` is True, else from ``others``."""
    iterators = {True: iter(selected), False: iter(others)}
    return [next(iterators[flag]) for flag in mask]


def partition_list[T](mask: Sequence[bool], items: Sequence[T]) -> tuple[list[T], list[T]]:
    """Returns the ``items`` where ``mask`` is True, and the others. ``merge_lists`` inverts it."""
    pairs = list(zip(mask, items, strict=True))
    return [x for flag, x in pairs if flag], [x for flag, x in pairs if not flag]
