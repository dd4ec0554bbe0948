"""A marker for the test that an observation is in the support, which is not a breakpoint."""

import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.primitives import define_identity_primitive

# A primitive, because it is a marker that the search for switches must find in a jaxpr.
_support_mask_p = define_identity_primitive("support_mask")
batching.defvectorized(_support_mask_p)


def mark_support_mask(is_in_support: Array) -> Array:
    """Returns ``is_in_support``, which quadrature over that support then treats as constant."""
    return _support_mask_p.bind(jnp.asarray(is_in_support))


def is_support_mask(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` comes from ``mark_support_mask``."""
    return equation.primitive is _support_mask_p
