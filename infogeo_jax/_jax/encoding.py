"""An encoding that passes 64-bit arrays through ``jax.jit`` unrounded while x64 is disabled."""

import dataclasses
from collections.abc import Mapping
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.types import AnyArray, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Float64Bits:
    """A float64 or 64-bit integer array stored as pairs of uint32, which no JAX setting rounds.

    Attributes:
        words: The low and the high 32 bits of each entry, shape ``(*shape, 2)``.
        dtype: The dtype of the encoded array.
    """

    words: Array
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.float64), metadata={"static": True})

    @classmethod
    def from_array(cls, x: AnyArray) -> "Float64Bits":
        """Encodes the 64-bit array ``x``. For a JAX array, x64 must be enabled."""
        if isinstance(x, np.ndarray):
            words = np.asarray(x, order="C")[..., None].view(np.uint32)
            return cls(cast(Array, words), x.dtype)  # `jit` converts `words` to a JAX array.
        bits = lax.bitcast_convert_type(x, jnp.uint64)
        return cls(jnp.stack([bits, bits >> 32], -1).astype(jnp.uint32), x.dtype)

    @property
    def shape(self) -> Shape:
        """The shape of the encoded array."""
        return self.words.shape[:-1]

    def to_array(self) -> Array:
        """Decodes the array. It must be called inside a float64 scope."""
        low, high = (self.words[..., i].astype(jnp.uint64) for i in (0, 1))
        return lax.bitcast_convert_type(low | high << 32, self.dtype)


def is_float64_bits(x: object) -> TypeGuard[Float64Bits]:
    return isinstance(x, Float64Bits)


type EncodedArray = Array | np.ndarray | Float64Bits
# The array arguments of a call, by the names under which the user passed them.
type Arguments = Mapping[str, EncodedArray]


def encode_array(array: AnyArray, dtype: DTypeLike) -> EncodedArray:
    """Returns ``array`` in a form that ``jax.jit`` passes to a scope of ``dtype`` without loss."""
    if array.dtype.itemsize < 8:
        return array
    if dtype != np.float64:
        return array.astype(dtype)
    if isinstance(array, np.ndarray) and not jax.enable_x64.value:
        return Float64Bits.from_array(array.astype(np.float64, copy=False))
    return array


def encode_keeping_integers(array: AnyArray, dtype: DTypeLike) -> EncodedArray:
    """Encodes ``array`` for ``decode_if_float``, which returns integers and booleans as such.

    A float32 scope has no 64-bit integers, so it receives those beyond 32 bits as floats.
    """
    if array.dtype.kind not in "iub":
        return encode_array(array, dtype)
    if array.dtype.itemsize < 8 or not isinstance(array, np.ndarray):
        return array
    if dtype == np.float64:
        return array if jax.enable_x64.value else Float64Bits.from_array(array)
    narrowed = array.astype(f"{array.dtype.kind}4")
    return narrowed if np.array_equal(narrowed, array) else array.astype(dtype)


def decode_array(encoded: EncodedArray, dtype: DTypeLike) -> Array:
    """Converts the result of ``encode_array`` to ``dtype``, inside a scope of that dtype."""
    if isinstance(encoded, Float64Bits):
        return encoded.to_array().astype(dtype)
    return jnp.asarray(encoded).astype(dtype)


def decode_if_float(encoded: EncodedArray, dtype: DTypeLike) -> Array:
    """Decodes a floating-point array, and returns integers and booleans unchanged."""
    if jnp.issubdtype(encoded.dtype, jnp.floating):
        return decode_array(encoded, dtype)
    if isinstance(encoded, Float64Bits):
        return encoded.to_array()
    return cast(Array, encoded)  # Inside a scope, every input is a tracer.
