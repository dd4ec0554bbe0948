"""Checks of a call's arguments: exceptions at trace time, validity flags at run time."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.masked_autodiff import substitute_invalid_primal
from infogeo_jax.core import domain
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.operands import ValidationMode

_UNCHECKED_MODES = (
    ValidationMode.UNCHECKED,
    ValidationMode.UNCHECKED_POINT,
    ValidationMode.BOUND_ARRAY,
)


def validate_operand(
    family: FamilyDefinition, x: Array, mode: ValidationMode
) -> tuple[Array, Array]:
    """Validates ``x``, one batch element of an operand, as ``mode`` specifies.

    Returns:
        The array to pass to the formula, and a scalar that is true if ``x`` is valid. In a point
        or an offset, surrogates replace the infinite entries that the family allows. Under
        differentiation, a valid constant replaces an invalid ``x``.
    """
    if mode in _UNCHECKED_MODES or x.dtype.kind != "f":
        return x, jnp.asarray(True)
    if mode in (ValidationMode.NOT_NAN, ValidationMode.ARGUMENT):
        is_valid = ~jnp.isnan(x).any()
        return substitute_invalid_primal(x, is_valid, jnp.ones_like(x)), is_valid
    if mode is not ValidationMode.FINITE:
        x = domain.replace_infinities(family, x)
    if mode is ValidationMode.POINT:
        is_valid = domain.is_in_domain(family, x)
        return substitute_invalid_primal(x, is_valid, family.reference), is_valid
    is_valid = jnp.isfinite(x).all()
    return substitute_invalid_primal(x, is_valid, jnp.zeros_like(x)), is_valid


def check_family(family: object, is_after_key: bool = False) -> None:
    """Raises a ``TypeError`` unless ``family`` is a family.

    ``is_after_key`` tells the message that the caller's first parameter is a random key.
    """
    if not isinstance(family, FamilyDefinition):
        hint = " Call it first, as in `ig.families.gamma()`." if callable(family) else ""
        position = "A random key comes first, and the second" if is_after_key else "The first"
        raise TypeError(
            f"{position} argument must be a Family, but is a {type(family).__name__}.{hint}"
        )


def validate_integer(value: object, name: str, minimum: int = 1) -> int:
    """Returns ``value`` as an int. Raises unless it is a static integer of at least ``minimum``."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def validate_weights(
    weights: Array | None, rows: Array, is_valid_row: Array | None = None
) -> tuple[Array, Array]:
    """Returns the frequency of each of ``rows``, and whether the weighted data set is valid.

    It is valid if the weights can be normalized and every row of nonzero weight is valid.

    Args:
        weights: Shape ``(n,)``, or None for 1 each.
        rows: The observations or members, shape ``(n, ...)``.
        is_valid_row: Shape ``(n,)``, or None if the caller checks the rows itself.
    """
    weights = jnp.ones(len(rows), rows.dtype) if weights is None else weights
    is_valid = (weights >= 0).all() & (weights.sum() > 0)
    if is_valid_row is not None:
        is_valid &= (is_valid_row | (weights == 0)).all()
    return substitute_invalid_primal(weights, is_valid, jnp.ones_like(weights)), is_valid
