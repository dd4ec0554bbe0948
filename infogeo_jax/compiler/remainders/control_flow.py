"""The remainder rules of ``scan`` and ``cond``, which interpret their bodies."""

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
from jax import Array, lax

from infogeo_jax._jax.equations import ClosedJaxpr, JaxprEqn, split_scan_operands
from infogeo_jax.compiler.remainders.expansion import Expansion, Operand, as_expansion
from infogeo_jax.compiler.remainders.steps import Step, Value, get_end, get_start

# The kinds of value, each of which can represent those before it.
_CONSTANT, _STEP, _EXPANSION = range(3)


class Interpreter(Protocol):
    """The operations of the remainder interpreter that these rules call."""

    def evaluate_body(self, body: ClosedJaxpr, args: Sequence[Value]) -> list[Value]: ...

    def resolve_step(self, x: Value) -> Operand: ...


def _get_kind(x: Value) -> int:
    return _EXPANSION if isinstance(x, Expansion) else _STEP if isinstance(x, Step) else _CONSTANT


def _widen_values(
    interpreter: Interpreter, values: Sequence[Value], kinds: Sequence[int]
) -> list[Value]:
    """Converts each value to the one pytree structure that its entry of ``kinds`` has."""

    def widen_value(x: Value, kind: int) -> Value:
        if kind == _EXPANSION:
            return as_expansion(interpreter.resolve_step(x)).instantiate_remainder()
        return Step(get_start(x), get_end(x)) if kind == _STEP else x

    return list(map(widen_value, values, kinds))


def expand_scan(
    interpreter: Interpreter, equation: JaxprEqn, operands: Sequence[Value]
) -> list[Value]:
    """Expands a ``scan``, whose carry holds every part of each expansion."""
    params = equation.params
    consts, carry, sequences = split_scan_operands(equation, operands)

    def evaluate_body(carry: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        outputs = interpreter.evaluate_body(params["jaxpr"], [*consts, *carry, *slices])
        return outputs[: len(carry)], outputs[len(carry) :]

    def run_scan(kinds: list[int]) -> list[Value]:
        def evaluate_widened(
            carry: list[Value], slices: list[Value]
        ) -> tuple[list[Value], list[Value]]:
            carry, outputs = evaluate_body(carry, slices)
            return _widen_values(interpreter, carry, kinds), outputs

        initial = _widen_values(interpreter, carry, kinds)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        final, outputs = lax.scan(evaluate_widened, initial, sequences, **options)
        return [*final, *outputs]

    slices = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), sequences)
    kinds = [_get_kind(x) for x in carry]
    while True:  # Each pass widens some kind, so this ends.
        widened = _widen_values(interpreter, carry, kinds)
        next_carry, _ = jax.eval_shape(lambda *args: evaluate_body(*args), widened, slices)
        if kinds == (joined := list(map(max, kinds, map(_get_kind, next_carry)))):
            return run_scan(kinds)
        kinds = joined


def expand_cond(
    interpreter: Interpreter, equation: JaxprEqn, index: Array, operands: Sequence[Value]
) -> list[Value]:
    """Expands the branch ``index`` of a ``cond``."""
    branches = [
        functools.partial(interpreter.evaluate_body, branch, operands)
        for branch in equation.params["branches"]
    ]
    results = [jax.eval_shape(branch) for branch in branches]
    kinds = [max(map(_get_kind, outputs)) for outputs in zip(*results, strict=True)]
    widened = [lambda f=branch: _widen_values(interpreter, f(), kinds) for branch in branches]
    return lax.switch(index, widened)
