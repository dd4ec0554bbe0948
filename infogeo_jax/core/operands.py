"""The array arguments of a call: their expected shapes, their valid values and their batch axes."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import as_array, is_data_frame, is_weak_type
from infogeo_jax._jax.callables import as_callable_pytree
from infogeo_jax._jax.types import AnyArray, ArrayInput, PyTree, Shape
from infogeo_jax.core.params import Params

# The shape of one batch element. A string names a size that is free, but must be equal in all
# operands of a call.
type ElementShape = tuple[int | str, ...]
# One number for each row of a data set: scalar observations, or their weights.
_COLUMN_SHAPE = ("n",)


class ValidationMode(enum.StrEnum):
    """Which values of an operand are valid."""

    POINT = "a point"  # A θ in the domain.
    OFFSET = "an offset"  # Finite values, and the infinite masks that the family allows.
    FINITE = "finite"
    NOT_NAN = "extended"  # Any value except NaN.
    UNCHECKED = "raw"  # Any value. The formula validates it.
    UNCHECKED_POINT = "a raw point"  # The same, for a θ or a list of them.
    # The next two are passed to a user's function, so integers and booleans keep their dtype.
    ARGUMENT = "an argument"  # Any value except NaN.
    BOUND_ARRAY = "bound"  # Any value.


class OperandSpec(NamedTuple):
    """The hashable description of an operand: everything except its values."""

    name: str
    element_shape: ElementShape
    mode: ValidationMode
    shape: Shape
    dtype: np.dtype
    is_weak: bool


@dataclasses.dataclass(slots=True)
class Operand:
    """An array argument of a call, with the rules that it must satisfy.

    Attributes:
        value: The argument as the user passed it.
        name: The parameter name, for error messages and as the key in a ``CallContext``.
        element_shape: The trailing axes of ``value``. The leading axes are its batch.
        mode: Which values are valid.
        allow_scalar: Whether a scalar ``value`` is broadcast to ``element_shape``.
    """

    value: ArrayInput
    name: str
    element_shape: ElementShape
    mode: ValidationMode = ValidationMode.FINITE
    allow_scalar: bool = False

    def convert_value(self) -> tuple[AnyArray, OperandSpec]:
        """Returns ``value`` as an array, and its description."""
        if isinstance(self.value, Params):
            raise TypeError(
                f"`{self.name}` must be an array, but is a Params, which stands only for a point."
            )
        array = as_array(self.value, self.name)
        if self.element_shape == _COLUMN_SHAPE and is_data_frame(self.value):
            # The rows of a table are observations, so its columns are the batch of data sets.
            array = array.swapaxes(-1, -2)
        if self.allow_scalar and array.ndim == 0 and self.element_shape:
            # A NumPy array stays one, because JAX would round float64 while x64 is disabled.
            array_module = np if isinstance(array, np.ndarray) else jnp
            array = array_module.broadcast_to(array, self.element_shape)
        is_weak = is_weak_type(self.value)
        spec = OperandSpec(
            self.name, self.element_shape, self.mode, array.shape, array.dtype, is_weak
        )
        return array, spec


def _format_batched_shape(element_shape: ElementShape) -> str:
    return "(" + ", ".join(["...", *map(str, element_shape)]) + ")"


def check_shapes(specs: Sequence[OperandSpec], family_name: str) -> Shape:
    """Returns the broadcast batch shape, or raises a ``ValueError`` if a shape does not fit."""
    named_sizes: dict[str, int] = {}
    batch_shapes = []
    for spec in specs:
        batch_rank = len(spec.shape) - len(spec.element_shape)
        expected_shape = tuple(
            named_sizes.get(size, size) if isinstance(size, str) else size
            for size in spec.element_shape
        )
        size_pairs = list(zip(expected_shape, spec.shape[max(batch_rank, 0) :], strict=False))
        has_wrong_size = any(
            isinstance(expected, int) and expected != actual for expected, actual in size_pairs
        )
        if batch_rank < 0 or has_wrong_size:
            hint = " Add a last axis with `[..., None]`." if expected_shape[-1:] == (1,) else ""
            raise ValueError(
                f"`{spec.name}` must have shape {expected_shape}, or "
                f"{_format_batched_shape(expected_shape)} for a batch, but has shape {spec.shape}. "
                f"The family is {family_name}.{hint}"
            )
        named_sizes.update(
            (expected, actual) for expected, actual in size_pairs if isinstance(expected, str)
        )
        batch_shapes.append(spec.shape[:batch_rank])
    try:
        return np.broadcast_shapes(*batch_shapes)
    except ValueError:
        description = ", ".join(
            f"`{spec.name}` has shape {spec.shape} (batch {batch_shape})"
            for spec, batch_shape in zip(specs, batch_shapes, strict=True)
        )
        raise ValueError(
            f"The batch axes do not broadcast: {description}. "
            "For every combination, give each argument its own axis with `[:, None]`."
        ) from None


def check_scalar_result(result: Array, function_name: str, argument: Array, hint: str) -> None:
    """Raises a ``ValueError`` that ends with ``hint`` unless a user's function returned a scalar.

    ``result`` is what the function ``function_name`` returned for ``argument``.
    """
    if result.shape != ():
        raise ValueError(
            f"`{function_name}` must return a scalar, of shape (), for an argument of shape "
            f"{argument.shape}, but returned shape {result.shape}. {hint}"
        )


def build_function_operands(function: Callable[..., PyTree], name: str) -> PyTree:
    """Returns ``function`` as a ``Partial`` whose bound arrays, if any, are unbatched operands."""
    if function is None:
        raise TypeError(f"`{name}` must be a function, but is None.")
    return jax.tree.map(
        lambda leaf: Operand(leaf, name, np.shape(leaf), ValidationMode.BOUND_ARRAY),
        as_callable_pytree(function, name),
    )
