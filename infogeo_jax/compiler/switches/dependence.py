"""A forward analysis of how each variable of a flat jaxpr depends on its scalar argument x."""

import enum
from collections.abc import Sequence

import numpy as np

from infogeo_jax._jax.equations import Atom, Jaxpr, JaxprEqn, Literal, Var, get_aval
from infogeo_jax._jax.support_marker import is_support_mask

# These return entries of their first operand.
_COPY_PRIMITIVES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient", "batched_like"}
)
_LINEAR_PRIMITIVES = _COPY_PRIMITIVES | {
    *("add", "sub", "neg", "reduce_sum", "cumsum", "dot_general", "convert_element_type"),
    *("concatenate", "stack", "slice", "transpose", "rev"),
}
_ROUNDING_PRIMITIVES = frozenset({"floor", "ceil", "round"})
_PERIODIC_PRIMITIVES = frozenset({"rem", "sin", "cos", "tan"})
_BITWISE_PRIMITIVES = frozenset(
    {"and", "or", "xor", "shift_right_logical", "shift_right_arithmetic", "population_count"}
)


class Dependence(enum.Flag):
    """What is known about a variable. No flag is set if it does not depend on x."""

    VARYING = enum.auto()
    TRANSFORMED = enum.auto()  # It is not a copy of x itself.
    NONLINEAR = enum.auto()
    CONTINUOUS = enum.auto()  # It also varies between the steps of any rounding.
    ROUNDED = enum.auto()
    OSCILLATING = enum.auto()  # It may cross one level any number of times.
    SHIFTED = enum.auto()  # It is computed from a sum, so x = 0 is not special to it.
    MIXED = enum.auto()  # It is computed from a matrix product, as in a network.


_INDEPENDENT = Dependence(0)


def has_dtype_kind(atom: Atom, kinds: str) -> bool:
    """Returns whether the NumPy kind of the dtype of ``atom`` is among ``kinds``."""
    return getattr(get_aval(atom).dtype, "kind", "V") in kinds


def is_rounding(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` maps its operands to a nearby integer."""
    name = equation.primitive.name
    if name == "convert_element_type":
        return has_dtype_kind(equation.invars[0], "f") and has_dtype_kind(equation.outvars[0], "iu")
    is_integer_division = name == "div" and has_dtype_kind(equation.outvars[0], "iu")
    return is_integer_division or name in _ROUNDING_PRIMITIVES


def is_bitwise(equation: JaxprEqn) -> bool:
    """Returns whether ``equation`` reads the bits of an integer."""
    is_integer = all(has_dtype_kind(var, "iu") for var in equation.outvars)
    return is_integer and equation.primitive.name in _BITWISE_PRIMITIVES


class DependenceAnalysis:
    """The ``Dependence`` of each variable of a jaxpr whose only argument is x."""

    def __init__(self, jaxpr: Jaxpr, is_integer: bool) -> None:
        """Analyzes ``jaxpr``. If ``is_integer``, x is integral, so rounding it changes nothing."""
        self._is_integer = is_integer
        self._producers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self._flags = {jaxpr.invars[-1]: Dependence.VARYING | Dependence.CONTINUOUS}
        for equation in jaxpr.eqns:
            self._flags.update(dict.fromkeys(equation.outvars, self._propagate_flags(equation)))

    def get_flags(self, *atoms: Atom) -> Dependence:
        """Returns the union of the flags of ``atoms``."""
        flags = _INDEPENDENT
        for atom in atoms:
            if isinstance(atom, Var):
                flags |= self._flags.get(atom, _INDEPENDENT)
        return flags

    def are_copies_of_argument(self, atoms: Sequence[Atom]) -> bool:
        """Returns whether each of ``atoms`` equals x."""
        flags = [self.get_flags(atom) for atom in atoms]
        return all(flag and Dependence.TRANSFORMED not in flag for flag in flags)

    def find_literal(self, atom: Atom) -> float | None:
        """Returns the scalar literal that ``atom`` copies, or None.

        It assumes that a predicate that does not depend on x is False, as in the test for a zero
        divisor in ``jnp.remainder``, so the result may only be used as a hint.
        """
        if isinstance(atom, Literal):
            return float(atom.val) if np.ndim(atom.val) == 0 else None
        if (equation := self._producers.get(atom)) is None:
            return None
        name = equation.primitive.name
        if name == "select_n" and not self.get_flags(equation.invars[0]):
            return self.find_literal(equation.invars[1])
        is_copy = name in _COPY_PRIMITIVES or name == "convert_element_type"
        return self.find_literal(equation.invars[0]) if is_copy else None

    def _subtracts_own_remainder(self, equation: JaxprEqn) -> bool:
        """Returns whether ``equation`` is a − rem(a, b), which is how ``//`` rounds a float."""
        if equation.primitive.name != "sub" or not isinstance(equation.invars[1], Var):
            return False
        producer = self._producers.get(equation.invars[1])
        is_remainder = producer is not None and producer.primitive.name == "rem"
        return is_remainder and producer is not None and producer.invars[0] is equation.invars[0]

    def _propagate_flags(self, equation: JaxprEqn) -> Dependence:
        name, operands = equation.primitive.name, equation.invars
        if name in _COPY_PRIMITIVES:
            return self.get_flags(operands[0])
        flags = self.get_flags(*operands)
        if not flags or is_support_mask(equation):
            return _INDEPENDENT
        if is_rounding(equation) and name != "div" and self._is_integer:
            if self.are_copies_of_argument(operands):
                return flags
        elif name == "convert_element_type" and has_dtype_kind(equation.outvars[0], "f"):
            return flags
        if is_rounding(equation) or self._subtracts_own_remainder(equation):
            flags = self.get_flags(operands[0]) | Dependence.VARYING | Dependence.TRANSFORMED
            return flags & ~Dependence.CONTINUOUS | Dependence.NONLINEAR | Dependence.ROUNDED

        operand_flags = [flag for atom in operands if (flag := self.get_flags(atom))]
        if name == "select_n" and (case_flags := self.get_flags(*operands[1:])):
            # `//` and `%` correct their result under a predicate that is constant for x > 0.
            flags = case_flags
        is_scaling = name == "mul" or (name == "div" and not self.get_flags(operands[1]))
        if name not in _LINEAR_PRIMITIVES and not (is_scaling and len(operand_flags) == 1):
            flags |= Dependence.NONLINEAR
        # A sawtooth such as x − floor(x), or a comparison that implies that difference.
        is_sum = name in ("add", "sub", "lt", "le", "gt", "ge") and len(operand_flags) == 2
        is_sawtooth = is_sum and Dependence.ROUNDED | Dependence.CONTINUOUS in flags
        if is_sawtooth or name in _PERIODIC_PRIMITIVES or is_bitwise(equation):
            flags |= Dependence.OSCILLATING
        if name in ("add", "sub"):
            flags |= Dependence.SHIFTED
        if name == "dot_general":
            flags |= Dependence.MIXED
        return flags | Dependence.TRANSFORMED
