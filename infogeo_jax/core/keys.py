"""Random keys as operands of a call."""

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.types import PRNGKey, Shape
from infogeo_jax.core.operands import Operand, ValidationMode

_KEY_DATA_SHAPE = (2,)  # A threefry2x32 key is two uint32 words.


def build_key_operand(key: PRNGKey, batch_shape: Shape = ()) -> Operand:
    """Derives from ``key`` an independent key for each batch element, as raw uint32 data.

    Raises:
        TypeError: If ``key`` is not a single typed key or a single legacy uint32 key.
    """
    dtype = getattr(key, "dtype", float)
    is_typed_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    expected_ndim = 0 if is_typed_key else 1
    if not (is_typed_key or dtype == jnp.uint32) or key.ndim != expected_ndim:
        raise TypeError(
            f"The first argument must be one random key, such as `jax.random.key(0)`, but is "
            f"{key!r}. For several keys, use `jax.vmap`."
        )
    key_data = jax.random.bits(key, (*batch_shape, *_KEY_DATA_SHAPE), jnp.uint32)
    return Operand(key_data, "key", _KEY_DATA_SHAPE, ValidationMode.BOUND_ARRAY)


def decode_key(key_data: Array) -> PRNGKey:
    """Converts one batch element of a ``build_key_operand`` operand to a typed key."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")
