"""The log density θ·t(x) − ψ(θ) + log h(x) of a member, also where its terms cancel.

For a concentrated member, such as a gamma of shape 1e12, the terms are far larger than their sum,
and each comes from a different function. The sum is then evaluated again in extended precision.
Its derivatives need no such care: rounding θ and x causes an error as large as theirs.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.extended_precision import (
    evaluate_extended,
    get_max_array_size,
    is_rational_function,
)
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.observations import (
    ObservationTerms,
    evaluate_log_base_measure,
    evaluate_statistics,
)
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Classes, Finite
from infogeo_jax.numerics.reductions import dot, reduce_elementwise

# The error of a log density is at most this times the total magnitude of its three terms. The
# factor covers the terms inside ψ, which are larger by up to a logarithm of θ.
_RELATIVE_TERM_ERROR = 32 * float(np.finfo(np.float64).eps)
# The error is measured relative to at least this many nats. A smaller log density is near a zero
# crossing, which is no evidence of cancellation.
_MIN_LOG_DENSITY_SCALE = 1e-2
# No log density has this value, although it may be infinite.
_SENTINEL = float(np.finfo(np.float64).max)
# A ψ with arrays this much longer than θ enumerates its outcomes, as an Ising model's does. XLA
# would reserve several times their memory for a path that it never needs.
_MAX_INTERMEDIATE_SIZE = 1024


def can_extend_precision(family: FamilyDefinition) -> bool:
    """Returns whether the terms of a log density may cancel, and extended precision would help.

    A member on a short list of outcomes cannot be concentrated on many of them, and a ψ from
    quadrature is no more accurate than its tolerance. If the log density is a polynomial in x, as
    for a normal, recentering leaves only small terms.
    """
    is_enumerated = isinstance(family.support, Classes | Finite)
    if family.compute_dtype != np.float64 or is_enumerated or family.has_hook("normalization"):
        return False
    psi = convert_closure(family.log_partition, jnp.zeros(family.dim, family.compute_dtype))
    if get_max_array_size(psi) > _MAX_INTERMEDIATE_SIZE + 4 * family.dim:
        return False
    if family.recenter is None:
        return True

    def evaluate_terms(x: Array) -> tuple[Array, Array]:
        return evaluate_statistics(family, x), evaluate_log_base_measure(family, x)

    placeholder = jnp.zeros(family.event_shape, family.compute_dtype)
    return not is_rational_function(convert_closure(evaluate_terms, placeholder))


def build_extended_log_density(
    family: FamilyDefinition, centered_theta: Array, recentering: Recentering
) -> ArrayFn:
    """Builds the log density of the member that ``recentering`` maps to ``centered_theta``.

    It takes an observation in the support, in the original coordinates. It is computed in extended
    precision, and has no derivative.
    """

    def sum_terms(x: Array) -> Array:
        x = recentering.observation(x)
        log_h = evaluate_log_base_measure(family, x) + recentering.log_jacobian
        linear_term = dot(centered_theta, evaluate_statistics(family, x))
        return linear_term - family.log_partition(centered_theta) + log_h

    placeholder = jnp.zeros(family.event_shape, centered_theta.dtype)
    closure = lax.stop_gradient(convert_closure(sum_terms, placeholder))
    return lambda x: evaluate_extended(closure, lax.stop_gradient(x)).high


def has_cancellation(theta: Array, psi: Array, terms: ObservationTerms, accuracy: float) -> Array:
    """Returns whether θ·t − ψ + log h may have a relative error above ``accuracy``."""
    value = dot(theta, terms.statistics) - psi + terms.log_base_measure
    magnitude = reduce_elementwise(lambda a, b: jnp.abs(a * b), theta, terms.statistics)
    magnitude += jnp.abs(psi) + jnp.abs(terms.log_base_measure)
    max_error = accuracy * jnp.maximum(jnp.abs(value), _MIN_LOG_DENSITY_SCALE)
    return terms.is_in_support & (_RELATIVE_TERM_ERROR * magnitude > max_error)


def recompute_where(is_flagged: Array, value: Array, compute_value: Callable[[], Array]) -> Array:
    """Returns ``value``, or the constant ``compute_value()`` with its derivatives if flagged.

    ``compute_value`` runs on a whole batch if any element is flagged.
    """
    # One array carries both the values and the flags, so that XLA computes them in one loop.
    flagged = lax.optimization_barrier(jnp.where(is_flagged, _SENTINEL, lax.stop_gradient(value)))
    result = lax.cond(
        reduce_any_across_vmap(flagged == _SENTINEL),
        lambda: jnp.where(flagged == _SENTINEL, compute_value(), flagged),
        lambda: flagged,
    )
    return replace_value(value, result)
