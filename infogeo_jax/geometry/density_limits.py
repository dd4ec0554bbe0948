"""The limit of a log density at an end of its support, where t(x) or log h(x) is not finite.

θ·t + log h is then ∞ − ∞ or 0 · ∞, as for a beta density at 0. Its terms are evaluated at three
probes that approach the end geometrically, so a logarithm changes by equal increments. The limit
is infinite unless the increments of the sum vanish.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.control_flow import recompute_flagged
from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.flattening import flatten_function, get_operation_name
from infogeo_jax._jax.types import ArrayFn
from infogeo_jax.compiler.switches.dependence import DependenceAnalysis, has_dtype_kind
from infogeo_jax.core import domain, observations
from infogeo_jax.core.family import Family
from infogeo_jax.core.supports import Classes, Counts, Finite, Interval
from infogeo_jax.numerics.membership import round_to_float32
from infogeo_jax.numerics.reductions import dot

# The distances of the probes from a nonzero end, in units of the spacing of floats there.
_PROBE_RATIO = 16.0
_PROBE_SPACINGS = _PROBE_RATIO ** np.array([3, 2, 1])
# Their distances from 0, in units of eps². An eighth power of the smallest does not underflow.
_ZERO_PROBE_DISTANCES = 2.0 ** np.array([4, -6, -16])
# The increments of a logarithm have the ratio 1. Those of its square have at least 1.09.
_MIN_GROWTH_RATIO = 1.05
_MAX_DECAY_RATIO = 0.9
# Each rank of growth is scaled by the eighth root of the largest float, so more could overflow.
_MAX_RANK = 4
_ROUNDING_IN_EPS = 8
# These give finite results for finite operands.
_POLYNOMIAL_OPERATIONS = frozenset(
    {"add", "sub", "neg", "mul", "square", "dot_general", "reduce_sum", "sin", "cos", "abs"}
    | {"broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate", "stack", "transpose"}
    | {"add_any", "pad", "scatter", "scatter-add", "rev"}
    | {"gather", "convert_element_type", "floor", "split", "unstack", "triangular_solve", "Einsum"}
)


def _evaluate_terms(family: Family, x: Array) -> Array:
    """Returns t(x) followed by log h(x), which may be infinite or NaN."""
    log_h = observations.evaluate_log_base_measure(family, x)
    return jnp.append(observations.evaluate_statistics(family, x), log_h)


def may_have_singular_end(family: Family, x: Array) -> bool:
    """Returns False if the family is discrete, or if its terms are finite at every finite ``x``."""
    if isinstance(family.support, Counts | Classes | Finite):
        return False
    jaxpr = flatten_function(functools.partial(_evaluate_terms, family), x).func.jaxpr
    analysis = DependenceAnalysis(jaxpr, is_integer=False)

    def may_be_singular(equation: JaxprEqn) -> bool:
        name, operands = get_operation_name(equation), equation.invars
        if name in _POLYNOMIAL_OPERATIONS or not has_dtype_kind(equation.outvars[0], "f"):
            return False
        if name == "integer_pow" and equation.params["y"] >= 0:
            return False
        # A quotient is singular only in its divisor, and a selection only in its predicate.
        operands = {"div": operands[1:], "select_n": operands[:1]}.get(name, operands)
        return bool(analysis.get_flags(*operands))

    return any(may_be_singular(equation) for equation in jaxpr.eqns if equation.outvars)


def _find_inward_probes(evaluate_terms: ArrayFn, x: Array) -> tuple[Array, Array, Array]:
    """Returns the direction into the support, the terms at the probes, and whether they exist."""
    directions = jnp.stack([jnp.ones_like(x), -jnp.ones_like(x)])
    if x.ndim:
        # Only the entries at which a term is singular move, because others may be integers.
        is_singular = ~jnp.isfinite(jax.grad(lambda x: evaluate_terms(x).sum())(x))
        toward_middle = jnp.where(x > 0, directions[1], directions[0])
        directions = jnp.where(is_singular[None], jnp.append(toward_middle[None], directions, 0), 0)

    def compute_offset(spacings: Array, zero_distance: Array) -> Array:
        spacing = jnp.nextafter(jnp.abs(x), np.inf) - jnp.abs(x)
        return jnp.where(x == 0, zero_distance * np.finfo(x.dtype).eps ** 2, spacings * spacing)

    offsets = jax.vmap(compute_offset)(
        jnp.asarray(_PROBE_SPACINGS, x.dtype), jnp.asarray(_ZERO_PROBE_DISTANCES, x.dtype)
    )
    probes = x[None, None] + directions[:, None] * offsets[None]
    terms = jax.vmap(jax.vmap(evaluate_terms))(probes)
    is_inside = jnp.isfinite(terms).all((1, 2))
    return directions[jnp.argmax(is_inside)], terms[jnp.argmax(is_inside)], is_inside.any()


class _EndExpansion(NamedTuple):
    """The behavior of each term at an end. Each field has shape ``(d + 1,)``.

    Attributes:
        constant: The value of the term, apart from its divergence.
        growth: Its increment between two probes, scaled up if it outgrows other terms.
        rounding: The rounding error of ``growth``.
    """

    constant: Array
    growth: Array
    rounding: Array


def _expand_terms(family: Family, x: Array) -> _EndExpansion:
    """Expands t and log h at ``x``. If there is no inside, log h diverges to −inf."""
    evaluate_terms = functools.partial(_evaluate_terms, family)
    finfo, terms = np.finfo(x.dtype), evaluate_terms(x)
    _, probe_terms, is_end = _find_inward_probes(evaluate_terms, x)
    if not isinstance(family.support, Interval):
        # The probes of a point that is a few roundings outside are inside too. An end differs from
        # it by an infinite term, or by being a short number such as 0 or 1.
        is_infinite = jnp.isinf(terms[:-1]).any() | (terms[-1] == np.inf)
        is_end &= is_infinite | (x == round_to_float32(x)).all()

    far, middle, near = jnp.where(jnp.isfinite(terms)[None], terms[None], probe_terms)
    first, second = middle - far, near - middle
    rounding = _ROUNDING_IN_EPS * finfo.eps * jnp.abs(near)
    ratios = jnp.where(jnp.abs(second) > rounding, jnp.abs(second / first), 0)
    is_divergent = ratios > _MAX_DECAY_RATIO
    # Aitken's extrapolation, for a term that converges as slowly as x^0.1.
    remainder = jnp.where((ratios > 0) & ~is_divergent, second * ratios / (1 - ratios), 0)
    # This removes the part of a logarithmic term that is linear in x.
    log_growth = second + (second - first) / (_PROBE_RATIO - 1)
    # A term that outgrows another decides the sign, even if it is still the smaller at the probes.
    slower_counts = (is_divergent[None] & (ratios[:, None] > _MIN_GROWTH_RATIO * ratios[None])).sum(
        1
    )
    ranks = jnp.minimum(slower_counts + (ratios > _MIN_GROWTH_RATIO), _MAX_RANK)
    scales = jnp.asarray(2.0 ** (finfo.maxexp // 8 * np.arange(_MAX_RANK + 1)), x.dtype)[ranks]
    scales = jnp.where(is_divergent & is_end, scales, 0)
    is_log_h = np.arange(terms.size) == terms.size - 1
    return _EndExpansion(
        constant=jnp.where(is_end, near + remainder, 0),
        growth=jnp.where(is_end, scales * log_growth, -is_log_h.astype(x.dtype)),
        rounding=jnp.where(is_end, scales * rounding, 0),
    )


def _compute_end_limit(family: Family, theta: Array, expansion: _EndExpansion) -> Array:
    """Computes the limit of the log density of the member ``theta`` at one end."""
    constant, growth = (dot(theta, part[:-1]) + part[-1] for part in expansion[:2])
    rounding = dot(jnp.abs(theta), expansion.rounding[:-1]) + expansion.rounding[-1]
    value = domain.restore_infinite_value(family, theta, constant - family.log_partition(theta))
    return jnp.where(jnp.abs(growth) > rounding, growth * np.inf, value)


def compute_end_limit(family: Family, theta: Array, x: Array, log_density: Array) -> Array:
    """Returns ``log_density``, or its limit if it is −inf and ``x`` is an end, as a constant."""
    if not isinstance(family.support, Interval):

        def compute_limit(theta: Array, x: Array) -> Array:
            return _compute_end_limit(family, theta, _expand_terms(family, x))

        return recompute_flagged(log_density, compute_limit, theta, x)

    # The ends are known, so a batch shares their expansions and needs no fallback path.
    ends = jnp.asarray([family.support.lower, family.support.upper], x.dtype)
    expansions = jax.vmap(functools.partial(_expand_terms, family))(ends)
    expansion = jax.tree.map(lambda part: jnp.where(x == ends[0], part[0], part[1]), expansions)
    is_end = (log_density == -np.inf) & ((x == ends[0]) | (x == ends[1]))
    limit = _compute_end_limit(family, theta, expansion)
    return lax.stop_gradient(jnp.where(is_end, limit, log_density))


def compute_end_slope(family: Family, theta: Array, x: Array) -> Array:
    """Computes the one-sided gradient in ``x`` of θ·t + log h, at an end where that is finite."""
    evaluate_terms = functools.partial(_evaluate_terms, family)
    direction, _, _ = _find_inward_probes(evaluate_terms, x)
    # This distance balances the change of the slope against the cancellation of the singular terms.
    distance = np.finfo(x.dtype).eps ** 0.5 * jnp.where(x == 0, 1, jnp.abs(x))
    _, pull_back = jax.vjp(evaluate_terms, x + direction * distance)
    coefficients = jnp.append(theta, 1)
    is_regular = jnp.isfinite(evaluate_terms(x))
    # The singular terms are summed first, so that the others are not lost to their rounding.
    (singular_slope,) = pull_back(jnp.where(is_regular, 0, coefficients))
    (regular_slope,) = pull_back(jnp.where(is_regular, coefficients, 0))
    return singular_slope + regular_slope
