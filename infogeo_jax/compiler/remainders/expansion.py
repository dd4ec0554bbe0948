"""The values on which the remainder rules operate."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array


class Pair(NamedTuple):
    """An array at p and at q, and their difference, each to a small relative error."""

    start: Array
    end: Array
    difference: Array


class Expansion(NamedTuple):
    """The first-order expansion of an array f from p to q.

    Attributes:
        start: f(p).
        end: f(q).
        difference: f(q) − f(p).
        linear: The linear term Df(p)·(q − p).
        remainder: ``difference − linear``, or None if f is affine.
        magnitude: The sum of the absolute values of the terms of ``remainder``. Times the machine
            epsilon, it estimates the rounding error. It is None if ``remainder`` is.
    """

    start: Array
    end: Array
    difference: Array
    linear: Array
    remainder: Array | None = None
    magnitude: Array | None = None

    @classmethod
    def from_pair(cls, p: Array, q: Array, difference: Array | None = None) -> Self:
        """Returns the expansion of an input. ``difference`` may replace a rounded ``q − p``."""
        difference = q - p if difference is None else difference
        return cls(p, q, difference, difference)

    @classmethod
    def from_values(cls, start: Array, end: Array, linear: Array) -> Self:
        """Returns the expansion by direct subtraction, which cancels if p and q are close."""
        difference, magnitude = subtract_directly(start, end)
        return cls(start, end, difference, linear, difference - linear, magnitude + jnp.abs(linear))

    @property
    def pair(self) -> Pair:
        return Pair(self.start, self.end, self.difference)

    def get_remainder(self) -> tuple[Array, Array]:
        """Returns the remainder and its magnitude, which are zeros if f is affine."""
        if self.remainder is None or self.magnitude is None:
            zeros = jnp.zeros_like(self.difference)
            return zeros, zeros
        return self.remainder, self.magnitude

    def instantiate_remainder(self) -> "Expansion":
        """Returns the same expansion with an array for every part."""
        return Expansion(*self[:4], *self.get_remainder())


# An operand of a rule. An array does not depend on the point.
type Operand = Expansion | Array


class MissingRuleError(Exception):
    """A function contains a primitive that has no remainder rule."""


def as_expansion(x: Operand) -> Expansion:
    """Returns ``x`` as an expansion. That of a constant has a difference of 0."""
    if isinstance(x, Expansion):
        return x
    return Expansion.from_pair(jnp.asarray(x), jnp.asarray(x), jnp.zeros_like(x))


def broadcast_expansions(*operands: Operand) -> list[Expansion]:
    """Returns the operands of an elementwise operation as expansions of one shape."""
    expansions = [as_expansion(x) for x in operands]
    shape = jnp.broadcast_shapes(*(jnp.shape(x.start) for x in expansions))
    return [
        x if jnp.shape(x.start) == shape else jax.tree.map(lambda y: jnp.broadcast_to(y, shape), x)
        for x in expansions
    ]


def select_expansion(predicate: Array, if_true: Expansion, if_false: Expansion) -> Expansion:
    """Applies ``jnp.where`` to each part."""
    cases = if_true.instantiate_remainder(), if_false.instantiate_remainder()
    return jax.tree.map(lambda x, y: jnp.where(predicate, x, y), *cases)


def subtract_directly(start: Array, end: Array) -> tuple[Array, Array]:
    """Returns ``end − start`` and the magnitude of its terms. Both are 0 for equal infinities."""
    is_equal = start == end
    magnitude = jnp.abs(start) + jnp.abs(end)
    is_same_infinity = is_equal & jnp.isinf(start)
    return jnp.where(is_same_infinity, 0, end - start), jnp.where(is_same_infinity, 0, magnitude)


def choose_difference(start: Array, end: Array, terms: Sequence[Array]) -> tuple[Array, Array]:
    """Returns Σ ``terms`` or ``end − start``, whichever cancels less, and its magnitude."""
    magnitude = sum(map(jnp.abs, terms[1:]), jnp.abs(terms[0]))
    direct_magnitude = jnp.abs(start) + jnp.abs(end)
    is_composed = magnitude <= direct_magnitude
    difference = jnp.where(is_composed, sum(terms[1:], terms[0]), end - start)
    return difference, jnp.where(is_composed, magnitude, direct_magnitude)


def choose_remainder(composed: Expansion, difference_magnitude: Array) -> Expansion:
    """Replaces the remainder of ``composed`` by ``difference − linear`` where that cancels less.

    The terms of a composed remainder cancel for far pairs, and the subtraction for close ones.
    """
    remainder, magnitude = composed.get_remainder()
    direct_magnitude = difference_magnitude + jnp.abs(composed.linear)
    is_composed = magnitude <= direct_magnitude
    return composed._replace(
        remainder=jnp.where(is_composed, remainder, composed.difference - composed.linear),
        magnitude=jnp.where(is_composed, magnitude, direct_magnitude),
    )
