"""Random samples from a member of a family."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.expectations import sample_observation
from infogeo_jax.core.family import Family
from infogeo_jax.core.keys import build_key_operand, decode_key
from infogeo_jax.core.operands import Operand, ValidationMode
from infogeo_jax.core.points import get_point_shape
from infogeo_jax.core.pointwise import apply_formula
from infogeo_jax.core.supports import Interval
from infogeo_jax.core.validation import check_family, validate_integer


def sample(
    key: PRNGKey, family: Family, theta: ArrayInput, shape: Sequence[int] | int = ()
) -> Array:
    """Generates independent random samples from the distributions with natural parameters θ.

    Samples of a continuous family are differentiable in ``theta``.

    Args:
        key: One random key. For several keys, use ``jax.vmap``.
        family: The exponential family, of dimension d.
        theta: Natural parameters, shape ``(*batch_shape, d)``.
        shape: The static shape of the samples for each distribution, or their number.

    Returns:
        A floating-point array, also for a discrete family, of shape
        ``(*shape, *batch_shape, *family.event_shape)``. It is NaN where ``theta`` is outside the
        domain, or where a family without a ``sampler`` cannot normalize its density.

    Raises:
        TypeError: If ``key`` is not a single random key.
        ValueError: If an entry of ``shape`` is negative or not an integer, or the family has
            neither a ``sampler`` nor both ``support`` and ``sufficient_statistics``.

    Examples:
        >>> samples = ig.sample(jax.random.key(0), ig.families.gamma(), [[2.0, -1.0]] * 3, (100,))
        >>> samples.shape
        (100, 3)
    """
    check_family(family, is_after_key=True)
    sizes = shape if isinstance(shape, Sequence) else [shape]
    shape = tuple(validate_integer(size, "shape", minimum=0) for size in sizes)
    batch_shape = get_point_shape(family, theta, "theta")[:-1]
    key_operand = build_key_operand(key, (*shape, *batch_shape))
    theta_operand = Operand(theta, "theta", (family.dim,), ValidationMode.POINT)
    return apply_formula(_sample_element, family, key_operand, theta_operand)


def _sample_element(family: Family, key_bits: Array, theta: Array, *, call: CallContext) -> Array:
    """Samples one observation that remains inside the support when rounded to ``call.dtype``."""
    x = sample_observation(family, decode_key(key_bits), theta)
    # Rounding must not put a sample on the boundary of an open support, where its density is 0.
    clipped_x = jnp.where(x > 0, jnp.maximum(x, np.finfo(call.dtype).tiny), x)
    if isinstance(family.support, Interval):
        lower = lax.stop_gradient(jnp.asarray(family.support.lower, call.dtype))
        upper = lax.stop_gradient(jnp.asarray(family.support.upper, call.dtype))
        clipped_x = jnp.clip(clipped_x, jnp.nextafter(lower, upper), jnp.nextafter(upper, lower))
    return call.mask_result(replace_value(x, clipped_x), ~jnp.isnan(x).any())
