"""The remainder rules of linear operations, products and quotients."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.equations import JaxprEqn
from infogeo_jax._jax.interpreter import bind_equation
from infogeo_jax.compiler.remainders.expansion import (
    Expansion,
    Operand,
    Pair,
    as_expansion,
    broadcast_expansions,
    choose_difference,
    choose_remainder,
)

type _Product = Callable[[Array, Array], Array]


def expand_linear(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    """Applies a primitive that is linear in its floating-point operands to each part."""
    is_floating = [isinstance(x, Expansion) or jnp.result_type(x).kind in "fV" for x in operands]
    expansions = [as_expansion(x) for x, flag in zip(operands, is_floating, strict=True) if flag]
    homogeneous = equation
    if equation.params.get("fill_value") is not None:
        homogeneous = equation.replace(params=equation.params | {"fill_value": 0})

    def apply_primitive(equation: JaxprEqn, parts: Sequence[Array]) -> list[Array]:
        remaining = iter(parts)
        pairs = zip(operands, is_floating, strict=True)
        return bind_equation(equation, [next(remaining) if flag else x for x, flag in pairs])

    starts = apply_primitive(equation, [x.start for x in expansions])
    ends = apply_primitive(equation, [x.end for x in expansions])
    differences = apply_primitive(homogeneous, [x.difference for x in expansions])
    if all(x.remainder is None for x in expansions):
        return list(map(Expansion.from_pair, starts, ends, differences))

    linears = apply_primitive(homogeneous, [x.linear for x in expansions])
    operand_remainders, operand_magnitudes = zip(
        *(x.get_remainder() for x in expansions), strict=True
    )
    remainders = apply_primitive(homogeneous, operand_remainders)
    if equation.primitive.name in ("sub", "neg"):
        magnitudes = [functools.reduce(jnp.add, operand_magnitudes)]
    else:
        magnitudes = apply_primitive(homogeneous, operand_magnitudes)
    return list(map(Expansion, starts, ends, differences, linears, remainders, magnitudes))


def _scale_expansion(product: _Product, x: Expansion, factor: Array) -> Expansion:
    """Returns the expansion of ``product(x, factor)``, which is linear in ``x``."""
    start, end, difference = (product(part, factor) for part in x.pair)
    if x.remainder is None or x.magnitude is None:
        return Expansion.from_pair(start, end, difference)
    linear, remainder = product(x.linear, factor), product(x.remainder, factor)
    return Expansion(
        start, end, difference, linear, remainder, product(x.magnitude, jnp.abs(factor))
    )


def expand_product(x: Operand, y: Operand, product: _Product = jnp.multiply) -> Expansion:
    """Expands a bilinear ``product`` with nonnegative coefficients, such as a matrix product."""
    if not isinstance(y, Expansion):
        return _scale_expansion(product, as_expansion(x), y)
    if not isinstance(x, Expansion):
        return _scale_expansion(lambda part, factor: product(factor, part), y, x)

    start, end = product(x.start, y.start), product(x.end, y.end)
    terms = [product(x.end, y.difference), product(x.difference, y.start)]
    difference, difference_magnitude = choose_difference(start, end, terms)
    linear = product(x.start, y.linear) + product(x.linear, y.start)
    remainder = product(x.difference, y.difference)
    magnitude = product(jnp.abs(x.difference), jnp.abs(y.difference))
    if x.remainder is None and y.remainder is None:
        return Expansion(start, end, difference, linear, remainder, magnitude)
    if x.remainder is not None and x.magnitude is not None:
        remainder += product(x.remainder, y.start)
        magnitude += product(x.magnitude, jnp.abs(y.start))
    if y.remainder is not None and y.magnitude is not None:
        remainder += product(x.start, y.remainder)
        magnitude += product(jnp.abs(x.start), y.magnitude)
    composed = Expansion(start, end, difference, linear, remainder, magnitude)
    return choose_remainder(composed, difference_magnitude)


def expand_bilinear(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    """Expands a primitive that is linear in each of its two operands."""
    x, y = operands
    return [expand_product(x, y, lambda *factors: bind_equation(equation, factors)[0])]


def subtract_ratios(x: Pair, y: Pair) -> Array:
    """Computes the difference of x / y."""
    # With the ends in place of the differences, the numerator is the same and may cancel less.
    is_close = jnp.abs(y.difference) <= jnp.abs(y.end)
    x_term = jnp.where(is_close, x.difference, x.end)
    y_term = jnp.where(is_close, y.difference, y.end)
    return (x_term - x.start * (1 / y.start) * y_term) * (1 / y.end)


def expand_quotient(x: Operand, y: Operand) -> Expansion:
    """Expands x / y, by solving the product rule of x = (x / y)·y."""
    if not isinstance(y, Expansion):
        return _scale_expansion(jnp.divide, as_expansion(x), y)
    x, y = broadcast_expansions(x, y)
    start, end = x.start / y.start, x.end / y.end
    difference = subtract_ratios(x.pair, y.pair)
    linear = (x.linear - start * y.linear) / y.start
    (x_remainder, x_magnitude), (y_remainder, y_magnitude) = x.get_remainder(), y.get_remainder()
    cross_term = difference * y.difference
    remainder = (x_remainder - start * y_remainder - cross_term) / y.start
    magnitude = x_magnitude + jnp.abs(start) * y_magnitude + jnp.abs(cross_term)
    composed = Expansion(start, end, difference, linear, remainder, magnitude / jnp.abs(y.start))
    if x.remainder is None and y.remainder is None:
        return composed
    return choose_remainder(composed, jnp.abs(difference))


def expand_integer_power(x: Expansion, exponent: int) -> Expansion:
    """Expands ``x ** exponent`` by repeated squaring."""
    one = jnp.ones_like(x.start)
    if exponent <= 1:
        if exponent < 0:
            return expand_integer_power(expand_quotient(one, x), -exponent)
        return x if exponent == 1 else as_expansion(one)
    root = expand_integer_power(x, exponent // 2)
    square = expand_product(root, root)
    return expand_product(square, x) if exponent % 2 else square


def expand_reduce_prod(equation: JaxprEqn, operands: Sequence[Operand]) -> list[Expansion]:
    """Expands a product along axes, by multiplying halves."""
    axes = equation.params["axes"]

    def flatten_axes(part: Array) -> Array:
        leading = jnp.moveaxis(part, axes, range(len(axes)))
        return leading.reshape(-1, *leading.shape[len(axes) :])

    def take_rows(x: Expansion, index: slice | int) -> Expansion:
        return jax.tree.map(lambda part: part[index], x)

    x = jax.tree.map(flatten_axes, as_expansion(operands[0]))
    unpaired = []
    while (size := len(x.start)) > 1:
        if size % 2:
            unpaired.append(take_rows(x, size - 1))
        x = expand_product(take_rows(x, slice(0, size - 1, 2)), take_rows(x, slice(1, size, 2)))
    return [functools.reduce(expand_product, unpaired, take_rows(x, 0))]
