"""The standard parameters of a family, batched and validated like any other input."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import substitute_invalid_primal
from infogeo_jax._jax.types import PyTree, PyTreeDef
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.params import Params, select_params
from infogeo_jax.core.points import (
    build_param_operands,
    call_from_params,
    call_to_params,
    convert_with_substitute,
)
from infogeo_jax.core.points import get_param_shapes as get_param_shapes
from infogeo_jax.core.pointwise import apply_formula, pointwise

# In nats: how far rounding may move the distribution that `from_params` returns.
_MAX_ROUNDING_DIVERGENCE = 0.01


def _is_moved_by_rounding(family: FamilyDefinition, theta: Array, call: CallContext) -> Array:
    """Returns whether rounding ``theta`` to the result's dtype gives another distribution.

    The test uses half the Jeffreys divergence, (η(r) − η(θ))·(r − θ) / 2 for the rounded r, which
    equals the KL to second order and does not subtract two large values of ψ.
    """
    precision = jnp.finfo(call.dtype)
    # A θ of the result's dtype has been rounded already. Its last bit estimates that error.
    mantissa_bits = precision.nmant - (theta.dtype == call.dtype)
    rounded = lax.reduce_precision(theta, precision.nexp, mantissa_bits)
    theta, rounded = (domain.replace_infinities(family, x) for x in (theta, rounded))
    step = jnp.where(domain.is_infinite(family, rounded), 0, rounded - theta)
    _, slope = jax.jvp(family.log_partition, (theta,), (step,))
    _, rounded_slope = jax.jvp(family.log_partition, (rounded,), (step,))
    is_far = jnp.abs(rounded_slope - slope) / 2 > _MAX_ROUNDING_DIVERGENCE
    return is_far | ~domain.is_in_domain(family, rounded)


def _convert_element(
    family: FamilyDefinition, standard_params: Mapping[str, PyTree], *, call: CallContext
) -> Array:
    """Converts the standard parameters of one batch element. They are valid if θ is."""
    theta = call_from_params(family, standard_params)
    is_valid = domain.is_in_domain(family, domain.replace_infinities(family, theta))
    is_unrounded = any(
        theta is leaf and call.arguments[name].dtype.itemsize <= call.dtype.itemsize
        for name, leaf in standard_params.items()
    )
    if not is_unrounded:
        is_valid &= ~_is_moved_by_rounding(*lax.stop_gradient((family, theta)), call)
    return call.mask_result(convert_with_substitute(family, standard_params, is_valid), is_valid)


def compute_natural_params(
    family: FamilyDefinition, standard_params: Mapping[str, PyTree]
) -> Array:
    """Implements ``Family.from_params``."""
    return apply_formula(_convert_element, family, build_param_operands(family, standard_params))


@pointwise(theta="point")
def compute_standard_params(family: FamilyDefinition, theta: Array) -> dict[str, PyTree]:
    """Implements ``Family.to_params``."""
    return call_to_params(family, theta)


def compute_result_params(
    family: FamilyDefinition, theta: Array, is_valid: Array, structure: PyTreeDef, call: CallContext
) -> Params:
    """Converts a formula's result to those parameters of a ``Params`` that the family provides.

    Args:
        family: The exponential family, of dimension d.
        theta: Natural parameters in the working precision, shape ``(d,)``.
        is_valid: Whether ``theta`` is a point. Otherwise the parameters are NaN.
        structure: The pytree structure of the ``Params`` whose names the result has.
        call: The call context.
    """
    if not family.has_hook("to_params"):
        return Params()
    theta = domain.replace_infinities(family, theta)
    theta = substitute_invalid_primal(theta, is_valid, family.reference)
    template = structure.unflatten([0] * structure.num_leaves)
    selected = select_params(family.get_required_hook("to_params")(theta), template)

    def finish_param(value: Array) -> Array:
        # Logits carry the masks of θ.
        value = domain.restore_infinities(family, jnp.asarray(value, theta.dtype))
        return call.mask_result(value, is_valid)

    return jax.tree.map(finish_param, Params(**selected))
