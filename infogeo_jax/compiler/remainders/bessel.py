"""The remainder rule of the integral over a sphere, whose own program has long series in branches.

The function is a norm plus an excess that grows only logarithmically. The quadrature rule serves
for that excess, across its branches and at any distance.
"""

import functools

import jax
import jax.numpy as jnp

from infogeo_jax.compiler.remainders.composition import expand_smooth
from infogeo_jax.compiler.remainders.expansion import Expansion, as_expansion
from infogeo_jax.compiler.remainders.quadratic import NORM_RULE
from infogeo_jax.compiler.remainders.quadrature import build_quadrature_rule
from infogeo_jax.numerics.special.bessel import compute_sphere_excess, get_sphere_offset
from infogeo_jax.numerics.special.quadratic import norm


def expand_sphere_integral(vector: Expansion) -> Expansion:
    size = vector.start.size
    offset = as_expansion(jnp.full(1, get_sphere_offset(size), vector.start.dtype))
    if vector.remainder is not None:
        offset = offset.instantiate_remainder()
    radius = expand_smooth(NORM_RULE, norm, jax.tree.map(jnp.append, vector, offset))
    compute_excess = functools.partial(compute_sphere_excess, size)
    excess = expand_smooth(build_quadrature_rule(compute_excess), compute_excess, radius)
    return jax.tree.map(jnp.add, radius, excess)
