"""Conversion of a user's array-like input, without rounding it before a precision scope."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infogeo_jax._jax.types import AnyArray, ArrayInput

_PYTHON_NUMBER_TYPES = frozenset({bool, int, float})


def _fill_masked_entries(value: ArrayInput) -> ArrayInput:
    """Replaces masked entries by NaN, at any depth of lists. ``np.asarray`` drops the masks."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    if isinstance(value, list | tuple) and not _PYTHON_NUMBER_TYPES.issuperset(map(type, value)):
        return [_fill_masked_entries(item) for item in value]
    return value


def _convert_entry(entry: Any) -> float:
    """Converts an entry of an object array. pandas' NA has no float value, and is not imported."""
    return np.nan if entry is None or type(entry).__name__ == "NAType" else float(entry)


def _convert_to_numpy(value: ArrayInput) -> np.ndarray:
    """Converts ``value`` to a dtype and byte order that JAX accepts, with NaN for missing data."""
    if value is None:
        raise TypeError("it is None")
    if isinstance(value, dict):
        raise TypeError("it is a dict. Use `ig.Params(**params)` or `family.from_params(**params)`")
    array = np.asarray(value)
    if array.dtype == object:
        entries = map(_convert_entry, array.flat)
        array = np.fromiter(entries, np.float64, array.size).reshape(array.shape)
    if array.dtype == np.longdouble:
        array = array.astype(np.float64)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return array


def as_array(value: ArrayInput, name: str) -> AnyArray:
    """Converts an argument to an array of real numbers.

    Args:
        value: An array, a number, nested lists or a pandas object. Masked entries, None and
            pandas' NA become NaN.
        name: The argument's name, for error messages.

    Returns:
        A JAX array if ``value`` is one or contains tracers. Otherwise a NumPy array, which stays
        float64 while x64 is disabled.

    Raises:
        TypeError: If ``value`` is not a rectangular array of real numbers.
    """
    if not isinstance(value, jax.Array):
        try:
            value = _fill_masked_entries(value)
            value = _convert_to_numpy(value)
        except jax.errors.TracerArrayConversionError:
            with jax.numpy_dtype_promotion("standard"):  # A list may mix integers and floats.
                value = jnp.asarray(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    # NumPy does not classify bfloat16 as floating point, but JAX does.
    if value.dtype.kind not in "fiub" and not jnp.issubdtype(value.dtype, jnp.floating):
        hint = " Use `jnp.stack([z.real, z.imag], -1)`." if value.dtype.kind == "c" else ""
        raise TypeError(f"`{name}` must hold real numbers, but its dtype is {value.dtype}.{hint}")
    return value


def is_data_frame(value: object) -> bool:
    """Returns whether ``value`` is a table with named columns, or nested lists of such tables."""
    if isinstance(value, list | tuple):
        return bool(value) and is_data_frame(value[0])
    return hasattr(type(value), "columns")


def is_weak_type(value: object) -> bool:
    """Returns whether JAX's type promotion lets other operands decide the dtype of ``value``."""
    return type(value) in _PYTHON_NUMBER_TYPES or getattr(value, "weak_type", False)


def get_result_dtype(dtypes: Sequence[np.dtype], is_x64_enabled: bool) -> np.dtype:
    """Returns the float dtype that JAX promotes inputs of ``dtypes`` to, and at least float32."""
    float_dtypes = [dtype for dtype in dtypes if dtype.kind not in "iub"]
    is_64_bit = not dtypes or any(dtype.itemsize == 8 for dtype in float_dtypes or dtypes)
    return np.dtype(np.float64 if is_64_bit and is_x64_enabled else np.float32)


def is_tracer(value: object) -> bool:
    """Returns whether ``value`` is abstract, as it is under ``jit``, ``grad`` or ``vmap``."""
    return isinstance(value, jax.core.Tracer)
