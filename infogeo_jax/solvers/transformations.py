"""The conventions of optax that every transformation here follows.

Parameters are any pytree, and extra keyword arguments reach the objective if it accepts them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from infogeo_jax._jax.arrays import get_result_dtype
from infogeo_jax._jax.trees import merge_lists, partition_list
from infogeo_jax._jax.types import ArrayFn, PyTree, PyTreeDef

# The keyword arguments that are addressed to a transformation, and never to the objective.
_SOLVER_KEYWORDS = frozenset({"value", "grad", "value_fn", "newton_step", "grad_noise"})


def wrap_stateless_update(update: Callable[..., PyTree]) -> optax.GradientTransformationExtraArgs:
    """Wraps ``update(updates, params, **extra_args)`` as a transformation with an empty state."""

    def init_state(params: PyTree) -> optax.EmptyState:
        return optax.EmptyState()

    def apply_update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, optax.OptState]:
        return update(updates, params, **extra_args), state

    return optax.GradientTransformationExtraArgs(init_state, apply_update)


def _select_objective_args(
    value_fn: Callable[..., Array], extra_args: Mapping[str, object]
) -> dict[str, object]:
    """Returns the ``extra_args`` that ``value_fn`` accepts. The rest are for other optimizers."""
    candidates = {name: x for name, x in extra_args.items() if name not in _SOLVER_KEYWORDS}
    if not candidates:
        return {}
    first, *others = inspect.signature(value_fn).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in others):
        return {name: x for name, x in candidates.items() if name != first.name}
    return {p.name: candidates[p.name] for p in others if p.name in candidates}


def _is_trainable(param: Array, update: Array | None, allow_integers: bool) -> bool:
    """Returns whether a leaf is one of ``TrainableLeaves``. Raises for a complex leaf."""
    if update is None or jax.typeof(update).dtype == jax.dtypes.float0:
        return False
    if jnp.iscomplexobj(param):
        raise TypeError(
            f"`params` must be real, but a leaf has dtype {jnp.result_type(param)}. "
            "Store its real and imaginary parts separately."
        )
    return allow_integers or jnp.issubdtype(jnp.result_type(param), jnp.floating)


class TrainableLeaves:
    """The leaves of ``params`` that have an update. All others are held fixed.

    Equinox marks a fixed leaf with an update of None, and JAX gives an integer a float0 gradient.
    An integer with any other update is trainable only with ``allow_integers``.

    Attributes:
        params: The trainable leaves of the parameters.
        updates: Their updates.
    """

    _structure: PyTreeDef

    def __init__(self, params: PyTree, updates: PyTree, allow_integers: bool = False) -> None:
        if params is None:
            raise ValueError("This optimizer needs `params`: call `update(grads, state, params)`.")
        all_updates, self._structure = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        all_params = self._structure.flatten_up_to(params)
        is_trainable = functools.partial(_is_trainable, allow_integers=allow_integers)
        self._mask = list(map(is_trainable, all_params, all_updates))
        self.params, self._fixed_params = partition_list(self._mask, all_params)
        self.updates, self._fixed_updates = partition_list(self._mask, all_updates)

    def select_leaves(self, tree: PyTree) -> list[Array]:
        """Returns the trainable leaves of a ``tree`` that has the structure of the updates."""
        return partition_list(self._mask, self._structure.flatten_up_to(tree))[0]

    def build_params(self, leaves: list[Array]) -> PyTree:
        """Returns the parameters with new trainable ``leaves``, cast to the original dtypes."""
        leaves = list(map(_cast_like, leaves, self.params))
        return self._structure.unflatten(merge_lists(self._mask, leaves, self._fixed_params))

    def build_updates(self, leaves: list[Array]) -> PyTree:
        """Returns the updates with new trainable ``leaves``, and None or 0 for the fixed ones."""
        fixed_pairs = zip(self._fixed_params, self._fixed_updates, strict=True)
        zeros = [None if update is None else jnp.zeros_like(x) for x, update in fixed_pairs]
        leaves = list(map(_cast_like, leaves, self.updates))
        return self._structure.unflatten(merge_lists(self._mask, leaves, zeros))


def _cast_like(x: Array, original: Array) -> Array:
    return x.astype(jnp.result_type(original))


class FlatParams:
    """The trainable leaves of a pytree as one vector, in float32 or the widest of their dtypes.

    Attributes:
        dtype: The dtype of every vector.
        params: The parameters, shape ``(d,)``.
        updates: The updates, shape ``(d,)``.
    """

    def __init__(self, params: PyTree, updates: PyTree) -> None:
        self._leaves = TrainableLeaves(params, updates)
        dtypes = [jnp.result_type(x) for x in self._leaves.params]
        self.dtype = get_result_dtype(dtypes, jax.enable_x64.value)
        self.params = self.flatten_tree(params)
        self.updates = self.flatten_tree(updates)

    def flatten_tree(self, tree: PyTree) -> Array:
        """Concatenates the trainable leaves of a ``tree`` with the structure of the updates."""
        vectors = [jnp.asarray(x, self.dtype).ravel() for x in self._leaves.select_leaves(tree)]
        return jnp.concatenate(vectors) if vectors else jnp.zeros(0, self.dtype)

    def _split_vector(self, vector: Array) -> list[Array]:
        shapes = [jnp.shape(x) for x in self._leaves.params]
        ends = np.cumsum([jnp.size(x) for x in self._leaves.params])
        parts = jnp.split(vector, ends[:-1]) if len(shapes) > 1 else [vector]
        return list(map(jnp.reshape, parts, shapes))

    def unflatten_updates(self, vector: Array) -> PyTree:
        """Converts ``vector`` to the structure and the dtypes of the updates."""
        return self._leaves.build_updates(self._split_vector(vector))

    def flatten_objective(
        self, value_fn: Callable[..., Array], extra_args: Mapping[str, object]
    ) -> ArrayFn:
        """Returns ``value_fn`` as a function of a vector, with the ``extra_args`` it accepts."""
        objective = functools.partial(value_fn, **_select_objective_args(value_fn, extra_args))

        def evaluate_objective(vector: Array) -> Array:
            params = self._leaves.build_params(self._split_vector(vector))
            return jnp.asarray(objective(params), self.dtype)

        return evaluate_objective
