"""Arithmetic on pairs of float64 numbers, with a relative error of about 1e-23.

XLA may fuse a product with a sum, and may reassociate sums with constants. So every product that
must be exact is of two factors of at most 27 bits, and the error of a sum is measured from
whatever result was computed. None of these functions may be differentiated.
"""

import decimal
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.primitives import define_unary_primitive
from infogeo_jax._jax.types import Numeric
from infogeo_jax.numerics.special.elementary import evaluate_horner

# The error of a formula in this arithmetic, relative to its error in float64.
EXTENDED_ERROR_RATIO = 2.0**-22

_MANTISSA_BITS = 52
# Clearing this many bits leaves a factor of 26 bits, and a remainder of at most 27.
_TRUNCATED_BITS = 27
# A logarithm looks up the nearest multiple of 1 / this between √½ and √2, which leaves a series in
# a number below 2⁻⁸·⁵.
_LOG_TABLE_DENSITY = 256
_LOG_TABLE_START = 181
_LOG_TABLE_END = 363
# The Taylor coefficients of (log(1 + u) − u + u²/2) / u³, down to 1e-24 of log(1 + u).
_LOG_TAIL_COEFFICIENTS = [(-1) ** (k + 1) / k for k in range(3, 10)]
_DECIMAL_CONTEXT = decimal.Context(prec=40)


class Extended(NamedTuple):
    """The number ``high + low``, where ``high`` is that sum rounded to float64."""

    high: Array
    low: Array

    @classmethod
    def from_value(cls, value: "Extended | Numeric") -> "Extended":
        """Returns ``value``, which is taken as exact unless it is already extended."""
        if isinstance(value, Extended):
            return value
        high = jnp.asarray(value, np.float64)
        return cls(high, jnp.zeros_like(high))

    def map_parts(self, function: Callable[[Array], Array]) -> "Extended":
        """Applies to both parts a linear ``function`` that does not round."""
        return Extended(function(self.high), function(self.low))

    def __neg__(self) -> "Extended":
        return self.map_parts(jnp.negative)

    def __add__(self, other: "Extended | Numeric") -> "Extended":  # type: ignore[override]
        return _add_pairs(self, Extended.from_value(other))

    def __sub__(self, other: "Extended | Numeric") -> "Extended":
        return self + -other

    def __mul__(self, other: "Extended | Numeric") -> "Extended":  # type: ignore[override]
        return _multiply_pairs(self, Extended.from_value(other))

    def __truediv__(self, other: "Extended | Numeric") -> "Extended":
        return _divide_pairs(self, Extended.from_value(other))


def select_extended(condition: Array, if_true: Extended, if_false: Extended) -> Extended:
    """Computes ``jnp.where`` on extended numbers."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def add_correction(value: Array, correction: Array) -> Extended:
    """Returns ``value`` plus a smaller ``correction``. A nonfinite correction is dropped."""
    return _normalize_pair(value, jnp.where(jnp.isfinite(correction), correction, 0))


def _normalize_pair(larger: Array, smaller: Array) -> Extended:
    high = larger + smaller
    return Extended(high, smaller - (high - larger))


def _define_bit_operation(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes ``function`` a primitive, which scalarization then treats as elementwise."""
    return define_unary_primitive(name, function, lambda tangent, x, **_: 0 * tangent).bind


def _clear_low_bits_impl(x: Array, *, bit_count: int) -> Array:
    bits = lax.bitcast_convert_type(x, np.int64)
    return lax.bitcast_convert_type(bits & np.int64(-(1 << bit_count)), x.dtype)


_clear_low_bits = _define_bit_operation("clear_low_bits", _clear_low_bits_impl)
_truncate_factor = functools.partial(_clear_low_bits, bit_count=_TRUNCATED_BITS)


@jax.jit
def _add_pairs(x: Extended, y: Extended) -> Extended:
    is_x_larger = jnp.abs(x.high) > jnp.abs(y.high)
    total = _normalize_pair(
        jnp.where(is_x_larger, x.high, y.high), jnp.where(is_x_larger, y.high, x.high)
    )
    return add_correction(total.high, total.low + (x.low + y.low))


@jax.jit
def _multiply_pairs(x: Extended, y: Extended) -> Extended:
    x_head, y_head = (_truncate_factor(z.high) for z in (x, y))
    x_tail, y_tail = x.high - x_head + x.low, y.high - y_head + y.low
    return add_correction(x_head * y_head, x_head * y_tail + x_tail * y.high)


@jax.jit
def _divide_pairs(x: Extended, y: Extended) -> Extended:
    quotient = _truncate_factor(x.high / y.high)
    y_head = _truncate_factor(y.high)
    residual = (x.high - quotient * y_head) + (x.low - quotient * (y.high - y_head + y.low))
    return add_correction(quotient, residual / y.high)


def apply_summation(function: Callable[[Array], Array], x: Extended, axis: int) -> Extended:
    """Applies a ``function`` whose results are sums of distinct entries of ``x`` along ``axis``.

    The entries are rounded to a common grid that is coarse enough for every such sum to be exact.
    """
    magnitudes = jnp.where(jnp.isfinite(x.high), jnp.abs(x.high), 0)
    # The lower limit keeps the spacing from underflowing.
    largest = magnitudes.max(axis, keepdims=True, initial=math.sqrt(np.finfo(np.float64).tiny))
    relative_spacing = 2.0 ** (x.high.shape[axis].bit_length() - _MANTISSA_BITS)
    spacing = _clear_low_bits(largest, bit_count=_MANTISSA_BITS) * relative_spacing
    coarse = jnp.floor(x.high / spacing + 0.5) * spacing
    fine = jnp.where(jnp.isfinite(x.high), x.high - coarse + x.low, 0)
    return Extended.from_value(function(coarse)) + function(fine)


@jax.jit
def compute_sqrt(x: Extended) -> Extended:
    """Computes √x, by a Newton step from a root whose square is exact."""
    accurate_root = jnp.sqrt(x.high)
    root = _truncate_factor(accurate_root)
    return add_correction(root, (x.high - root * root + x.low) / (root + accurate_root))


def _split_logarithm(x: float) -> tuple[float, float]:
    """Returns log x as a multiple of 2⁻⁴⁰, which an exponent multiplies exactly, and the rest."""
    logarithm = decimal.Decimal(x).ln(_DECIMAL_CONTEXT)
    head = round(float(logarithm) * 2**40) / 2**40
    return head, float(_DECIMAL_CONTEXT.subtract(logarithm, decimal.Decimal(head)))


@functools.cache
def _build_log_table() -> np.ndarray:
    """Returns three rows: the short reciprocals of the grid, and both parts of their logarithms."""
    grid = np.arange(_LOG_TABLE_START, _LOG_TABLE_END) / _LOG_TABLE_DENSITY
    reciprocals = (1 / grid).astype(np.float32).tolist()
    return np.array([(reciprocal, *_split_logarithm(reciprocal)) for reciprocal in reciprocals]).T


def _decompose_impl(x: Array, *, part: str) -> Array:
    """Returns the ``"exponent"`` e, or the ``"scale"`` 2⁻ᵉ that maps x between √½ and √2."""
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.sqrt(0.5).view(np.int64)) >> _MANTISSA_BITS
    if part == "exponent":
        return exponent.astype(np.int32).astype(x.dtype)
    scale_bits = np.float64(1).view(np.int64) - (exponent << _MANTISSA_BITS)
    return lax.bitcast_convert_type(scale_bits, x.dtype)


def _read_log_table_impl(mantissa: Array, *, row: int) -> Array:
    index = (mantissa * _LOG_TABLE_DENSITY + (0.5 - _LOG_TABLE_START)).astype(np.int32)
    return jnp.take(_build_log_table()[row].copy(), index, mode="clip")


_decompose = _define_bit_operation("decompose_float", _decompose_impl)
_read_log_table = _define_bit_operation("read_log_table", _read_log_table_impl)


@jax.jit
def compute_log(x: Extended) -> Extended:
    """Computes log x, from x = 2^exponent · (1 + u) / r for a tabulated r and a small u."""
    exponent, scale = _decompose(x.high, part="exponent"), _decompose(x.high, part="scale")
    mantissa = x.high * scale
    reciprocal, log_head, log_tail = (_read_log_table(mantissa, row=row) for row in range(3))
    head = _truncate_factor(mantissa)
    u = Extended.from_value(head * reciprocal - 1) + Extended(
        (mantissa - head) * reciprocal, x.low * scale * reciprocal
    )
    u_head = _truncate_factor(u.high)
    tail = u.high**3 * evaluate_horner(u.high, _LOG_TAIL_COEFFICIENTS)
    tail += u.low - (u.high - u_head + u.low) * (u.high + u_head) / 2
    series = _normalize_pair(u.high, -u_head * u_head / 2)

    log_two_head, log_two_tail = _split_logarithm(2)
    result = Extended(series.high, series.low + tail) + Extended(
        exponent * log_two_head - log_head, exponent * log_two_tail - log_tail
    )
    special_value = jnp.where(x.high == 0, -np.inf, jnp.where(x.high == np.inf, x.high, np.nan))
    is_regular = (x.high > 0) & (scale > 0)
    return select_extended(is_regular, result, Extended.from_value(special_value))


def compute_log1p(x: Extended) -> Extended:
    """Computes log(1 + x)."""
    return compute_log(x + 1)


@jax.jit
def compute_exp(x: Extended) -> Extended:
    """Computes eˣ, by a Newton step on its logarithm."""
    value = jnp.exp(x.high)
    return add_correction(value, value * (x - compute_log(Extended.from_value(value))).high)


def compute_expm1(x: Extended) -> Extended:
    """Computes eˣ − 1. Next to 0, it is only as accurate as float64."""
    return compute_exp(x) - 1


@jax.jit
def compute_cosine_and_sine(x: Extended) -> tuple[Extended, Extended]:
    """Computes a point that is on the unit circle, at an angle within float64 rounding of ``x``.

    The error in the angle is that of rounding the input. An error in the radius is not.
    """
    cosine, sine = Extended.from_value(jnp.cos(x.high)), Extended.from_value(jnp.sin(x.high))
    excess = (cosine * cosine + sine * sine - 1).high / 2
    return (
        add_correction(cosine.high, -cosine.high * excess),
        add_correction(sine.high, -sine.high * excess),
    )
