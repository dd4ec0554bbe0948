"""The state of a family, which is all that the rest of ``core`` depends on.

``Family`` adds the constructor and the methods that users call. Those are built on the rest of
``core``, so they are in a subclass to keep the imports acyclic.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import as_array, is_tracer
from infogeo_jax._jax.encoding import EncodedArray, encode_keeping_integers
from infogeo_jax._jax.skeletons import Slot
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PRNGKey, PyTree, PyTreeDef, Shape
from infogeo_jax.compiler.stable_rewrites import rewrite_log_partition
from infogeo_jax.core.operands import check_scalar_result
from infogeo_jax.core.recentering import IDENTITY_RECENTERING, Recentering
from infogeo_jax.core.supports import Support
from infogeo_jax.core.weights import WeightContainer
from infogeo_jax.numerics.derivatives import compute_gradient

# A function that is passed to the constructor of `Family`.
type Hook = Callable[..., PyTree]
# The minimum or the maximum of the statistics: one number for all, or one for each.
type StatisticLimit = float | tuple[float, ...]
# The leaves and the structure of a pytree of shapes, which unlike a dict are hashable.
type FrozenShapes = tuple[tuple[Shape, ...], PyTreeDef]

# The order of these is the order of a family's leaves.
_HOOK_NAMES = (
    "log_partition",
    "sufficient_statistics",
    "log_base_measure",
    "sampler",
    "from_params",
    "to_params",
    "guess",
    "recenter",
    "expected_log_base_measure",
    "normalization",  # Not a function: the arguments of `from_statistics` that define ψ.
)


class FamilySettings(NamedTuple):
    """The static part of a family, which is hashed into the compilation cache key."""

    dim: int
    event_shape: Shape
    compute_dtype: np.dtype
    boundary: tuple[StatisticLimit, StatisticLimit] | None
    param_shapes: FrozenShapes
    name: str


class FamilyDefinition(WeightContainer):
    """A family's hooks, arrays and settings.

    The docstring of ``Family`` describes the attributes.
    """

    _settings: FamilySettings

    def _store_definition(
        self,
        hooks: Mapping[str, PyTree],
        reference: ArrayInput,
        support: Support | None,
        known: Mapping[str, PyTree],
    ) -> None:
        """Stores the attributes. ``hooks`` has a callable pytree or None for each hook name."""
        self._store_attributes([hooks[name] for name in _HOOK_NAMES], (reference, support), known)

    @functools.cached_property
    def _hooks(self) -> dict[str, PyTree]:
        return dict(zip(_HOOK_NAMES, self._attributes[0], strict=True))

    @property
    def reference(self) -> Array:
        return self._attributes[1][0]

    @property
    def support(self) -> Support | None:
        return self._attributes[1][1]

    @property
    def known(self) -> dict[str, PyTree]:
        return dict(self._attributes[2])

    @property
    def dim(self) -> int:
        return self._settings.dim

    @property
    def event_shape(self) -> Shape:
        return self._settings.event_shape

    @property
    def compute_dtype(self) -> np.dtype:
        return self._settings.compute_dtype

    @property
    def boundary(self) -> tuple[StatisticLimit, StatisticLimit] | None:
        return self._settings.boundary

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def log_partition(self) -> PyTree:
        return self._hooks["log_partition"]

    @property
    def sufficient_statistics(self) -> Callable[[Array], ArrayInput] | None:
        return self._hooks["sufficient_statistics"]

    @property
    def log_base_measure(self) -> ArrayFn | None:
        return self._hooks["log_base_measure"]

    @property
    def sampler(self) -> Callable[[PRNGKey, Array], Array] | None:
        return self._hooks["sampler"]

    @property
    def guess(self) -> Callable[[Array], ArrayInput] | None:
        return self._hooks["guess"]

    @property
    def recenter(self) -> Callable[[Array], Recentering] | None:
        return self._hooks["recenter"]

    @property
    def expected_log_base_measure(self) -> Callable[[Array, Array], Array] | None:
        return self._hooks["expected_log_base_measure"]

    def sum_each_weight(self) -> list[Array]:
        """Returns a scalar for each floating-point weight, which carries that weight's tangent."""
        pairs = zip(self.arrays, self._layout.roles, strict=True)
        return [
            x.sum() for x, role in pairs if role is None and jnp.issubdtype(x.dtype, jnp.floating)
        ]

    def has_hook(self, name: str) -> bool:
        """Returns whether the constructor was given the function ``name``."""
        return self._hooks[name] is not None

    def get_required_hook(self, name: str) -> Hook:
        """Returns the function ``name``, or raises a ``ValueError`` if the family has none."""
        if not self.has_hook(name):
            raise ValueError(
                f"This needs the family's `{name}`, and {self.name} has none. "
                f"Pass `{name}=` to `Family`, or to `family.replace`."
            )
        return self._hooks[name]

    def get_recentering(self, eta: Array) -> Recentering:
        """Returns ``recenter(eta)``, or the identity if the family has no such hook.

        Nonfinite entries of ``eta`` are read as 0, and no derivative flows through ``eta``.
        """
        if self.recenter is None:
            return IDENTITY_RECENTERING
        return self.recenter(jax.lax.stop_gradient(jnp.where(jnp.isfinite(eta), eta, 0)))

    def get_recentering_at(self, theta: Array) -> Recentering:
        """Returns the recentering that maps the mean of the member ``theta`` near the origin."""
        return self.get_recentering(compute_gradient(self.log_partition, theta))

    def trace_log_partition(self) -> Self:
        """Returns the copy that formulas receive, whose ψ is traced once and stably rewritten."""
        self._layout.skeleton.invalidate_if_changed()
        dtype = self.compute_dtype

        def evaluate_log_partition(theta: Array) -> Array:
            try:
                psi = jnp.asarray(self.log_partition(theta))
            except jax.errors.JAXTypeError as error:
                raise TypeError(
                    "`log_partition` must be written in JAX: `jnp` or `ig.special` instead of "
                    "NumPy, SciPy and `math`, and `jnp.where` instead of `if`."
                ) from error
            check_scalar_result(psi, "log_partition", theta, hint="Index θ, or sum the terms.")
            return psi.astype(dtype)

        rewritten = rewrite_log_partition(evaluate_log_partition, self.reference)
        return self.replace_hooks(log_partition=rewritten)

    def replace_hooks(self, **hooks: PyTree) -> Self:
        """Returns a copy with other values for some of ``_HOOK_NAMES``, without validation."""
        family = self.replace_arrays(self.arrays)
        family._store_definition(self._hooks | hooks, self.reference, self.support, self.known)
        return family

    @functools.cached_property
    def _structure(self) -> PyTreeDef:
        """The structure in which the constants are leaves too, cached for every public call."""
        return jax.tree.structure(self.replace_arrays([Slot(i) for i in range(len(self.arrays))]))

    def encode_leaves(self) -> tuple[PyTreeDef, list[EncodedArray]]:
        """Returns the tree structure, and the leaves encoded to pass ``jax.jit`` unrounded.

        These leaves include the constants, so families that differ only in those share code.
        """
        return self._structure, [_encode_leaf(x, self.compute_dtype) for x in self.arrays]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FamilyDefinition):
            return NotImplemented
        leaves, structure = jax.tree.flatten(self)
        other_leaves, other_structure = jax.tree.flatten(other)
        if structure != other_structure:  # type: ignore[operator]
            return False
        return all(map(_are_leaves_equal, leaves, other_leaves))

    def __hash__(self) -> int:
        return hash(self._settings)

    def __repr__(self) -> str:
        return self.name


def _encode_leaf(leaf: ArrayInput, dtype: np.dtype) -> EncodedArray:
    """Encodes a leaf for a scope of ``dtype``."""
    if isinstance(leaf, Array) and not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf  # A module may hold random keys or complex weights, which `as_array` rejects.
    array = as_array(leaf, "an array of the family")
    return encode_keeping_integers(array, dtype)


def _are_leaves_equal(first: ArrayInput, second: ArrayInput) -> bool:
    """Compares concrete arrays by value, and tracers, which have no value, by identity."""
    if is_tracer(first) or is_tracer(second):
        return first is second
    return np.array_equal(first, second)
