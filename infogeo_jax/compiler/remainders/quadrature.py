"""The remainder kernels of any smooth elementwise function, from its second derivative.

The remainder is ∫₀¹ (1 − s) Δᵀ∇²f(start + sΔ)Δ ds. A fixed Gauss rule gives that for a close pair.
If the rule has not converged, the pair is far enough apart to subtract the values.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import legendre

from infogeo_jax.compiler.remainders.composition import RemainderRule, compute_partials
from infogeo_jax.compiler.remainders.expansion import Pair

_NODE_COUNT = 6
_NODES, _WEIGHTS = legendre.leggauss(_NODE_COUNT)
_FRACTIONS = (1 + _NODES) / 2
# These map the values at the nodes to their highest Legendre coefficient, up to a factor.
_TOP_COEFFICIENT_WEIGHTS = _WEIGHTS * legendre.Legendre.basis(_NODE_COUNT - 1)(_NODES)
# The rule's relative error is about the square of that coefficient's relative size.
_MAX_TOP_COEFFICIENT = 2e-7
# Between two saturated points, all of the curvature may lie between the nodes. So the integral
# must also match the subtraction, to this multiple of the subtraction's rounding error.
_MAX_MISMATCH_EPSILONS = 2.0**20


def _integrate_curvature(
    function: Callable[..., Array], pairs: Sequence[Pair]
) -> tuple[Array, Array, list[Array]]:
    """Returns the remainder of ``function``, its magnitude and the differences of the gradients."""
    differences = tuple(x.difference for x in pairs)
    dtype = differences[0].dtype

    def evaluate_point(fraction: Array) -> tuple[Array, Sequence[Array], Sequence[Array]]:
        point = tuple(
            jnp.where(fraction == 1, x.end, x.start + fraction * x.difference) for x in pairs
        )
        gradients, products = jax.jvp(
            functools.partial(compute_partials, function), point, differences
        )
        return function(*point), gradients, products

    def sum_nodes(weights: np.ndarray, values: Array) -> Array:
        return functools.reduce(jnp.add, map(jnp.multiply, weights.tolist(), jnp.unstack(values)))

    def contract_differences(vectors: Sequence[Array]) -> Array:
        products = (
            x * jnp.broadcast_to(y, x.shape) for x, y in zip(vectors, differences, strict=True)
        )
        return functools.reduce(jnp.add, products)

    # The two ends share the map over the nodes, so that `function` is compiled once.
    values, gradients, products = lax.optimization_barrier(
        jax.vmap(evaluate_point)(jnp.asarray([0, 1, *_FRACTIONS], dtype))
    )
    hessian_products = [x[2:] for x in products]
    curvatures = contract_differences(hessian_products)
    integral = sum_nodes(_WEIGHTS * (1 - _FRACTIONS) / 2, curvatures)
    scale = sum_nodes(_WEIGHTS / 2, jnp.abs(curvatures))

    start_gradients, end_gradients = ([x[index] for x in gradients] for index in (0, 1))
    terms = [values[1], -values[0], -contract_differences(start_gradients)]
    direct, direct_magnitude = sum(terms), sum(map(jnp.abs, terms))
    top_coefficient = jnp.abs(sum_nodes(_TOP_COEFFICIENT_WEIGHTS, curvatures))
    max_mismatch = _MAX_MISMATCH_EPSILONS * jnp.finfo(dtype).eps * direct_magnitude
    tolerance = max(_MAX_TOP_COEFFICIENT, float(jnp.finfo(dtype).eps) ** 0.5)
    is_converged = top_coefficient <= tolerance * scale
    is_converged &= jnp.abs(integral - direct) <= max_mismatch
    gradient_differences = [
        jnp.where(is_converged, sum_nodes(_WEIGHTS / 2, products), end - start)
        for products, start, end in zip(
            hessian_products, start_gradients, end_gradients, strict=True
        )
    ]
    return (
        jnp.where(is_converged, integral, direct),
        jnp.where(is_converged, scale, direct_magnitude),
        gradient_differences,
    )


def build_quadrature_rule(function: Callable[..., Array]) -> RemainderRule:
    """Returns the rule of an elementwise ``function`` that has two accurate derivatives."""
    return RemainderRule(
        compute_remainder=lambda *pairs: _integrate_curvature(function, pairs)[:2],
        subtract_gradients=lambda *pairs: _integrate_curvature(function, pairs)[2],
    )
