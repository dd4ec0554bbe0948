"""The switches of an integrand: discrete states that change wherever it is not smooth.

Each comparison, rounding or kink in the integrand's program is one switch. Two points whose states
differ have a breakpoint between them, however narrow the feature that it bounds.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.masked_autodiff import replace_value

# An exponent that changes by less than this between two nodes leaves its peak visible at one.
_MAX_RESOLVED_CHANGE = 8
# Each Newton step makes one more derivative of a breakpoint correct.
_NEWTON_STEP_COUNT = 2


class SwitchKind(enum.IntEnum):
    """What happens to the integrand where the state of a switch changes."""

    JUMP = 0
    KINK = 1
    STEEP = 2  # It is smooth, but may vary on a scale that the nodes do not resolve.


class Recurrence(enum.IntEnum):
    """How often the state of a switch changes."""

    ISOLATED = 0  # A few times, so every breakpoint is located.
    REPEATING = 1  # Without bound, so they are located only where the mass is not negligible.
    HIDDEN = 2  # Without bound, but it matters only where an isolated switch changes too.


class SwitchLayout(NamedTuple):
    """The static description of the k switches of an integrand.

    Attributes:
        kinds: The kind of each.
        recurrences: The recurrence of each.
        isolated_count: An estimate of the number of breakpoints of the isolated switches.
        period: A period of the repeating switches on the integers, or 0 if none is known.
        has_repeating_mask: Whether a repeating switch can make the density 0.
    """

    kinds: tuple[SwitchKind, ...]
    recurrences: tuple[Recurrence, ...]
    isolated_count: int
    period: int
    has_repeating_mask: bool


class Signature(NamedTuple):
    """The switches at one point, or at several along leading axes. Each field is ``(..., k)``.

    A level that is not monotonic can cross its threshold twice between two points, so the sign of
    its slope counts as a part of the state.
    """

    states: Array
    slopes: Array

    def compare_with(self, other: "Signature") -> Array:
        """Returns, for each switch, whether it differs in ``other``."""
        return (self.states != other.states) | (jnp.sign(self.slopes) != jnp.sign(other.slopes))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Switches:
    """The switches of an integrand.

    Attributes:
        function: A pytree that maps a point to pairs of vectors: levels, and states. A level is
            smooth, and crosses a constant where its state changes.
        layout: The description of the concatenated vectors.
    """

    function: Callable[[Array], Sequence[tuple[Array, Array]]]
    layout: SwitchLayout = dataclasses.field(metadata={"static": True})

    def select_recurrence(self, recurrence: Recurrence) -> np.ndarray:
        """Returns the mask of the switches that have this ``recurrence``."""
        return np.equal(self.layout.recurrences, recurrence)

    def _evaluate_switches(self, x: Array) -> tuple[Array, Array]:
        levels, states = zip(*self.function(x), strict=True)
        return jnp.concatenate(levels), jnp.concatenate(states)

    @jax.jit  # It is called from many places, and is then traced once.
    def compute_signature(self, x: Array) -> Signature:
        """Evaluates the switches at the scalar ``x``, with 0 in place of NaN."""
        _, slopes, states = jax.jvp(
            self._evaluate_switches, (x,), (jnp.ones_like(x),), has_aux=True
        )
        return Signature(*(jnp.where(jnp.isnan(part), 0, part) for part in (states, slopes)))

    def detect_changes(self, points: Array) -> Array:
        """Returns which switches change between n consecutive ``points``, shape ``(n − 1, k)``."""
        signatures = jax.vmap(self.compute_signature)(points)
        left = jax.tree.map(lambda x: x[:-1], signatures)
        right = jax.tree.map(lambda x: x[1:], signatures)
        max_slopes = jnp.maximum(jnp.abs(left.slopes), jnp.abs(right.slopes))
        is_steep = max_slopes * jnp.abs(jnp.diff(points))[:, None] > _MAX_RESOLVED_CHANGE
        is_nonsmooth = np.not_equal(self.layout.kinds, SwitchKind.STEEP)
        is_visible = ~self.select_recurrence(Recurrence.HIDDEN)
        return left.compare_with(right) & (is_steep | is_nonsmooth[None]) & is_visible[None]

    def locate_breakpoint(self, start: Array, end: Array, mask: Array) -> Array:
        """Returns the first number from ``start`` toward ``end`` at which a switch changes.

        It bisects the bit patterns, so the result is exact at any scale. ``mask`` selects the
        switches, at least one of which must differ at ``end``.
        """
        bit_count = np.finfo(start.dtype).bits
        integer_dtype = np.dtype(f"int{bit_count}")
        start_signature = self.compute_signature(start)

        def order_bits(bits: Array) -> Array:
            """Makes the bits of negative numbers increase with them. It is its own inverse."""
            return jnp.where(bits < 0, bits ^ np.iinfo(integer_dtype).max, bits)

        def decode_number(bits: Array) -> Array:
            return lax.bitcast_convert_type(order_bits(bits), start.dtype)

        def bisect_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            unchanged, changed = bracket
            middle = (unchanged >> 1) + (changed >> 1) + (unchanged & changed & 1)
            signature = self.compute_signature(decode_number(middle))
            has_changed = (signature.compare_with(start_signature) & mask).any()
            return jnp.where(has_changed, unchanged, middle), jnp.where(
                has_changed, middle, changed
            )

        first, last = (order_bits(lax.bitcast_convert_type(x, integer_dtype)) for x in (start, end))
        return decode_number(lax.fori_loop(0, bit_count, bisect_bracket, (first, last))[1])

    def find_cause(self, inside: Array, outside: Array) -> Array:
        """Returns the index of the switch that causes a breakpoint between two points, or −1.

        That is the first jump in the program, or else the first kink. Switches that only react to
        it come later, or have a level that is constant on one side.
        """
        signatures = jax.vmap(self.compute_signature)(jnp.stack([inside, outside]))
        kinds = np.array(self.layout.kinds)
        is_candidate = (signatures.states[0] != signatures.states[1]) & (kinds != SwitchKind.STEEP)
        is_candidate &= ((signatures.slopes != 0) & jnp.isfinite(signatures.slopes)).all(0)
        index = jnp.argmin(jnp.where(is_candidate, kinds, SwitchKind.STEEP.value))
        return jnp.where(is_candidate.any(), index, -1)

    def compute_displacement(self, x: Array, index: Array) -> Array:
        """Returns 0, with the derivatives of the offset from ``x`` to the breakpoint there.

        Args:
            x: The position of the breakpoint, which may itself have derivatives.
            index: The switch that causes it, or −1 for derivatives of 0.
        """
        constant_switches, constant_x = lax.stop_gradient((self, x))
        slope = constant_switches.compute_signature(constant_x).slopes[index]
        slope = jnp.where(index < 0, np.inf, slope)
        displacement = jnp.zeros_like(x)
        for _ in range(_NEWTON_STEP_COUNT):
            level = self._evaluate_switches(x + displacement)[0][index]
            residual = replace_value(jnp.where(index < 0, 0, level), jnp.zeros_like(x))
            displacement -= residual / slope
        return displacement
