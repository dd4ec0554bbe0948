"""The normal form of an expression as a weighted sum of exponentials, Σ wᵢ exp xᵢ.

The logarithm of such a sum has a stable form, however the sum was written. ``_RULES`` has one rule
for each primitive that preserves the form. Any other expression v is the single term v · exp 0.

A sum that is known to be positive is at once reduced to a single term, by ``logaddexp`` or
``logsumexp``. Any other sum keeps its terms, since it may pass through 0, where it has no
logarithm but still has derivatives.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.types import ArrayFn, Shape
from infogeo_jax.compiler.expressions import COPYING_PRIMITIVES, Expression, evaluate_bottom_up
from infogeo_jax.numerics.special import elementary, logits

# Expanding a product of matrices or a recurrence multiplies the number of terms. An expression is
# not expanded beyond this multiple of the largest array in it, or of `_MIN_ARRAY_SIZE` entries.
_MAX_EXPANSION = 16
_MIN_ARRAY_SIZE = 16
_VALUE_PRESERVING_PRIMITIVES = COPYING_PRIMITIVES | {"convert_element_type"}


class _Sum(NamedTuple):
    """The array ``weights * exp(exponents)``, summed over the first axis if ``is_stacked``.

    ``weights`` has the shape of ``exponents``, or is None if all weights are 1.
    """

    exponents: Array
    weights: Array | None = None
    is_stacked: bool = False

    @property
    def is_positive(self) -> bool:
        return self.weights is None and not self.is_stacked

    def get_weights(self) -> Array:
        return jnp.ones_like(self.exponents) if self.weights is None else self.weights

    def map_arrays(self, function: ArrayFn) -> "_Sum":
        """Applies a ``function`` that only copies entries to the exponents and the weights."""
        weights = None if self.weights is None else function(self.weights)
        return _Sum(function(self.exponents), weights, self.is_stacked)

    def stack_terms(self) -> "_Sum":
        """Returns the same sum with an axis of terms."""
        if self.is_stacked:
            return self
        return self.map_arrays(lambda x: x[None])._replace(is_stacked=True)

    def broadcast_to(self, shape: Shape) -> "_Sum":
        """Broadcasts the sum as an elementwise primitive does: as a scalar, or at equal rank."""
        term_shape = self.exponents.shape[: self.is_stacked]
        padding = (1,) * (len(term_shape) + len(shape) - self.exponents.ndim)
        return self.map_arrays(
            lambda x: jnp.broadcast_to(x.reshape(x.shape + padding), term_shape + shape)
        )

    def negate_terms(self) -> "_Sum":
        return self._replace(weights=-self.get_weights())


def _is_nonnegative_array(expression: Expression) -> bool:
    """Returns whether ``expression`` copies a closed-over array of finite, nonnegative numbers."""
    while len(expression.operands) == 1 and expression.name in _VALUE_PRESERVING_PRIMITIVES:
        expression = expression.operands[0]
    if is_tracer(expression.value):
        return False
    array = np.asarray(expression.value)
    return array.dtype.kind in "biuf" and bool((np.isfinite(array) & (array >= 0)).all())


def _as_term(expression: Expression, dtype: np.dtype) -> _Sum:
    """Returns any ``expression`` as a single term."""
    value = jnp.asarray(expression.value, dtype)
    constant = expression.constant
    if constant is not None and 0 <= constant < math.inf:
        return _Sum(jnp.full_like(value, math.log(constant) if constant else -math.inf))
    if _is_nonnegative_array(expression):
        return _Sum(elementary.log(value))
    return _Sum(jnp.zeros_like(value), value)


def _add_sums(left: _Sum, right: _Sum, shape: Shape) -> _Sum:
    left, right = left.broadcast_to(shape), right.broadcast_to(shape)
    if left.is_positive and right.is_positive:
        return _Sum(logits.logaddexp(left.exponents, right.exponents))
    left, right = left.stack_terms(), right.stack_terms()
    exponents = jnp.concatenate([left.exponents, right.exponents])
    weights = jnp.concatenate([left.get_weights(), right.get_weights()])
    return _Sum(exponents, weights, is_stacked=True)


def _multiply_sums(left: _Sum, right: _Sum, shape: Shape, is_division: bool = False) -> _Sum:
    """Multiplies or divides ``left`` by ``right``, which is a single term."""
    left, right = left.broadcast_to(shape), right.broadcast_to(shape)
    if left.is_stacked:
        right = right.stack_terms().map_arrays(lambda x: jnp.broadcast_to(x, left.exponents.shape))
    exponents = left.exponents + (-right.exponents if is_division else right.exponents)
    weights = left.weights
    if right.weights is not None:
        weights = (jnp.divide if is_division else jnp.multiply)(left.get_weights(), right.weights)
    return _Sum(exponents, weights, left.is_stacked)


def _sum_over_axes(terms: _Sum, axes: Sequence[int]) -> _Sum:
    """Moves ``axes`` of the sum into its axis of terms."""
    axes = [0, *(axis + 1 for axis in axes)] if terms.is_stacked else list(axes)

    def merge_axes(x: Array) -> Array:
        x = jnp.moveaxis(x, axes, range(len(axes)))
        return x.reshape(-1, *x.shape[len(axes) :])

    return terms.map_arrays(merge_axes)._replace(is_stacked=True)


def _expand_expm1(x: Array) -> _Sum:
    """Returns eˣ − 1 as one term. Near 0 it stays in the weight, where it does not cancel."""
    is_near_zero = jnp.abs(x) < 1
    log_magnitude = jnp.where(x > 0, x, 0) + logits.log1mexp(jnp.where(is_near_zero, -1, -abs(x)))
    weights = jnp.where(is_near_zero, jnp.expm1(jnp.where(is_near_zero, x, 0)), jnp.sign(x))
    return _Sum(jnp.where(is_near_zero, 0, log_magnitude), weights)


def _expand_sinh(x: Array) -> _Sum:
    terms = _expand_expm1(2 * x)
    return terms._replace(exponents=terms.exponents - x - math.log(2))


# The normal form of each function that is an exponential itself, given its argument.
_EXPONENTIALS: dict[str, Callable[[Array], _Sum]] = {
    "exp": _Sum,
    "exp2": lambda x: _Sum(math.log(2) * x),
    "expm1": _expand_expm1,
    "cosh": lambda x: _Sum(logits.log_cosh(x)),
    "sinh": _expand_sinh,
    "logistic": lambda x: _Sum(-logits.softplus(-x)),
}


class _Operands(NamedTuple):
    """The normal forms of the operands of ``expression``, or None for those that have none."""

    expression: Expression
    sums: Sequence[_Sum | None]

    def get_sum(self, index: int) -> _Sum:
        terms = self.sums[index]
        if terms is None:
            return _as_term(self.expression.operands[index], self.expression.dtype)
        return terms

    def get_term(self, index: int) -> _Sum:
        """Returns the operand as a single term. A sum of several is left unexpanded."""
        terms = self.sums[index]
        if terms is None or terms.is_stacked:
            return _as_term(self.expression.operands[index], self.expression.dtype)
        return terms


type _Rule = Callable[[Expression, _Operands], _Sum | None]


def _expand_add(expression: Expression, operands: _Operands) -> _Sum:
    # Python's `sum` starts from 0.
    if expression.operands[0].constant == 0:
        return operands.get_sum(1).broadcast_to(expression.shape)
    return _add_sums(operands.get_sum(0), operands.get_sum(1), expression.shape)


def _expand_sub(expression: Expression, operands: _Operands) -> _Sum:
    minuend, subtrahend = expression.operands
    if minuend.constant == 1 and (x := subtrahend.match_chain("logistic")) is not None:
        return _EXPONENTIALS["logistic"](-jnp.asarray(x.value)).broadcast_to(expression.shape)
    return _add_sums(operands.get_sum(0), operands.get_sum(1).negate_terms(), expression.shape)


def _expand_mul(expression: Expression, operands: _Operands) -> _Sum:
    index = int(operands.sums[1] is not None and operands.sums[1].is_stacked)
    return _multiply_sums(operands.get_sum(index), operands.get_term(1 - index), expression.shape)


def _expand_div(expression: Expression, operands: _Operands) -> _Sum:
    numerator, denominator = operands.get_sum(0), operands.get_term(1)
    return _multiply_sums(numerator, denominator, expression.shape, is_division=True)


def _expand_power(expression: Expression, operands: _Operands) -> _Sum | None:
    """Expands a constant power of a single term."""
    powers = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "integer_pow": expression.params.get("y")}
    power = (
        powers[expression.name] if expression.name in powers else expression.operands[1].constant
    )
    base = operands.get_term(0).broadcast_to(expression.shape)
    # A high power of a weight could overflow where that of the term does not.
    if not power or not math.isfinite(power) or (abs(power) > 2 and not base.is_positive):
        return None
    return _Sum(power * base.exponents, None if base.weights is None else base.weights**power)


def _expand_reduce_sum(expression: Expression, operands: _Operands) -> _Sum:
    terms, axes = operands.get_sum(0), expression.params["axes"]
    if terms.is_positive:
        return _Sum(logits.logsumexp_along_axes(terms.exponents, axes))
    return _sum_over_axes(terms, axes)


def _expand_reduce_prod(expression: Expression, operands: _Operands) -> _Sum | None:
    # A product of many weights could overflow where the product of the terms does not.
    terms = operands.get_term(0)
    return _Sum(terms.exponents.sum(expression.params["axes"])) if terms.is_positive else None


def _expand_dot_general(expression: Expression, operands: _Operands) -> _Sum:
    """Expands a contraction as an elementwise product, with the contracted axes first."""
    contracted_axes, batch_axes = expression.params["dimension_numbers"]
    contracted_shape = tuple(expression.operands[0].shape[axis] for axis in contracted_axes[0])
    shape = contracted_shape + expression.shape

    def align_operand(index: int) -> _Sum:
        shared_axes = [*contracted_axes[index], *batch_axes[index]]
        missing_count = len(shape) - len(expression.operands[index].shape)
        # The result has the free axes of the left operand before those of the right one.
        start = len(shared_axes) if index else len(shape) - missing_count
        return operands.get_term(index).map_arrays(
            lambda x: jnp.expand_dims(
                jnp.moveaxis(x, shared_axes, range(len(shared_axes))),
                range(start, start + missing_count),
            )
        )

    products = _multiply_sums(align_operand(0), align_operand(1), shape)
    return _sum_over_axes(products, range(len(contracted_shape)))


def _expand_copy(expression: Expression, operands: _Operands) -> _Sum | None:
    """Applies a primitive that only copies entries to the exponents and to the weights."""
    fill_value = expression.params.get("fill_value")
    if fill_value is not None and not np.isnan(fill_value):
        return None
    indices = [index for index, operand in enumerate(expression.operands) if operand.is_floating]

    def copy_entries(*arrays: Array) -> Array:
        replacements = dict(zip(indices, arrays, strict=True))
        inputs = [replacements.get(i, x.value) for i, x in enumerate(expression.operands)]
        return expression.apply_primitive(inputs)

    if len(indices) == 1:
        terms = operands.get_sum(indices[0])
        return terms.map_arrays(jax.vmap(copy_entries) if terms.is_stacked else copy_entries)
    sources = [operands.get_term(index) for index in indices]
    exponents = copy_entries(*(source.exponents for source in sources))
    if all(source.is_positive for source in sources):
        return _Sum(exponents)
    return _Sum(exponents, copy_entries(*(source.get_weights() for source in sources)))


# A rule applies if an operand has a normal form, in the dtype of the result.
_RULES: dict[str, _Rule] = {
    "add": _expand_add,
    "add_any": _expand_add,
    "sub": _expand_sub,
    "neg": lambda _, operands: operands.get_sum(0).negate_terms(),
    "mul": _expand_mul,
    "div": _expand_div,
    "reduce_sum": _expand_reduce_sum,
    "reduce_prod": _expand_reduce_prod,
    "dot_general": _expand_dot_general,
    "convert_element_type": lambda _, operands: operands.get_sum(0),
    **dict.fromkeys(("integer_pow", "pow", "square", "sqrt", "rsqrt"), _expand_power),
    **dict.fromkeys(COPYING_PRIMITIVES, _expand_copy),
}


def _expand_exponential(expression: Expression) -> _Sum | None:
    """Returns the normal form of an ``expression`` that is an exponential itself, or None."""
    if expression.name in _EXPONENTIALS:
        return _EXPONENTIALS[expression.name](jnp.asarray(expression.operands[0].value))
    if expression.name == "pow":
        base, exponent = expression.operands
        if base.constant is not None and 0 < base.constant < math.inf and base.constant != 1:
            exponents = math.log(base.constant) * jnp.asarray(exponent.value, expression.dtype)
            return _Sum(exponents).broadcast_to(expression.shape)
    return None


def _compute_log(terms: _Sum, is_absolute: bool) -> Array:
    """Computes the logarithm of the sum, or of its absolute value."""
    if terms.weights is None:
        return terms.exponents
    if not terms.is_stacked:
        return terms.exponents + elementary.log(
            abs(terms.weights) if is_absolute else terms.weights
        )
    log_magnitude, sign = logits.weighted_logsumexp(terms.exponents, terms.weights)
    return log_magnitude if is_absolute else jnp.where(sign < 0, np.nan, log_magnitude)


class ExponentialSums:
    """The normal forms of the expressions in one trace, each of which is computed on first use."""

    def __init__(self) -> None:
        self._sums: dict[Expression, _Sum | None] = {}
        self._max_array_sizes: dict[Expression, int] = {}

    def _apply_rule(self, expression: Expression) -> _Sum | None:
        operands = expression.operands if expression.name in _RULES else ()
        sizes = [math.prod(x.shape) for x in (expression, *operands)]
        max_array_size = max(_MIN_ARRAY_SIZE, *sizes, *(self._max_array_sizes[x] for x in operands))
        self._max_array_sizes[expression] = max_array_size
        if not expression.is_floating or 0 in sizes:
            return None
        if (exponential := _expand_exponential(expression)) is not None:
            return exponential
        sums = [self._sums[x] if x.dtype == expression.dtype else None for x in operands]
        if all(terms is None for terms in sums):
            return None
        terms = _RULES[str(expression.name)](expression, _Operands(expression, sums))
        if terms is None or terms.exponents.size > _MAX_EXPANSION * max_array_size:
            return None
        if terms.is_stacked and terms.weights is None:
            return _Sum(logits.logsumexp_along_axes(terms.exponents, (0,)))
        return terms

    def _expand_expression(self, expression: Expression) -> _Sum | None:
        return evaluate_bottom_up(
            expression, self._sums, lambda x: x.name in _RULES, self._apply_rule
        )

    def _compute_log_complement(self, expression: Expression) -> Array | None:
        """Computes log(1 − ``expression``) for a positive term, faster than as a signed sum."""
        if (logit := expression.match_chain("logistic")) is not None:
            return -logits.softplus(jnp.asarray(logit.value))
        if (terms := self._expand_expression(expression)) is None or not terms.is_positive:
            return None
        # The substitute keeps the derivative finite where a caller discards the value.
        x = terms.exponents
        value = logits.log1mexp(jnp.where(x < 0, x, -1))
        return jnp.where(x < 0, value, jnp.where(x == 0, -np.inf, np.nan))

    def compute_log(self, expression: Expression) -> Array | None:
        """Computes the logarithm of ``expression``, or returns None if it has no exponential."""
        is_complement = expression.name == "sub" and expression.operands[0].constant == 1
        if (
            is_complement
            and (result := self._compute_log_complement(expression.operands[1])) is not None
        ):
            return result
        # JAX's own `logsumexp` takes the absolute value of its sum.
        argument = expression.match_chain("abs") or expression
        terms = self._expand_expression(argument)
        return None if terms is None else _compute_log(terms, argument is not expression)

    def compute_log1p(self, expression: Expression) -> Array | None:
        """Computes log(1 + ``expression``), or returns None if it has no exponential."""
        negated = expression.match_chain("neg")
        if negated is not None and (result := self._compute_log_complement(negated)) is not None:
            return result
        if (terms := self._expand_expression(expression)) is None:
            return None
        one = _Sum(jnp.zeros_like(expression.value))
        return _compute_log(_add_sums(terms, one, expression.shape), is_absolute=False)
