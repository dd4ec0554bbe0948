"""The interpreter that expands a function from p to q, with one rule for each primitive.

A function may make decisions, such as the branch of a ``where`` or the nodes of a quadrature. It is
then interpreted twice. One pass continues the decisions of p to q. It is accurate for a close pair,
also across a threshold, because ψ is smooth. The other pass follows the decisions of q and adds
their jumps. It is always right, but cancels for a close pair. The first is used where they agree.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.closures import ConvertedClosure, convert_closure
from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.equations import ClosedJaxpr, JaxprEqn, get_aval, get_call_body
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax._jax.primitives import IDENTITY_PRIMITIVES
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.expressions import is_transparent_call
from infogeo_jax.compiler.remainders.composition import RemainderRule, expand_smooth
from infogeo_jax.compiler.remainders.control_flow import expand_cond, expand_scan
from infogeo_jax.compiler.remainders.expansion import (
    Expansion,
    MissingRuleError,
    Operand,
    as_expansion,
    select_expansion,
    subtract_directly,
)
from infogeo_jax.compiler.remainders.rules import (
    FUNCTION_RULES,
    PRIMITIVE_RULES,
    CallRule,
    Composition,
    Formula,
)
from infogeo_jax.compiler.remainders.steps import (
    Step,
    Value,
    add_jump,
    compare_toward_end,
    evaluate_ends,
    evaluate_steps,
    get_end,
    get_start,
    is_floating,
    is_variable,
    subtract_values,
)

# These have a floating-point result and a derivative of 0.
_STEP_PRIMITIVES = {"ceil", "floor", "round", "sign", "stop_gradient"}
# These keep their rule after adaptive nodes, so that the other terms of a sum stay accurate.
_ADDITIVE_PRIMITIVES = {"add", "sub", "neg", "reduce_sum"}
_ORDER_PRIMITIVES = {"ge", "gt", "le", "lt"}
# The two passes agree if they differ by at most this many roundings of their terms.
_MAX_MISMATCH_EPSILONS = 512
# Terms up to this multiple of their sum leave it accurate, so a mismatch is then a real kink.
_MAX_TRUSTED_CANCELLATION = 1e6
# Two adaptive quadratures may differ by their tolerance, in nats.
_MAX_QUADRATURE_MISMATCH = 1e-10


class _Interpreter:
    """One pass over a function.

    Attributes:
        is_continuing: Whether the decisions of p also apply at q.
        has_decisions: Whether a decision has affected an expansion so far.
        has_quadrature: Whether some decision is the result of an adaptive quadrature.
    """

    def __init__(self, is_continuing: bool) -> None:
        self.is_continuing = is_continuing
        self.has_decisions = False
        self.has_quadrature = False
        # These two are sets by `id`, which the reference to each value keeps unique.
        self._nan_arrays: dict[int, Array] = {}
        self._adaptive_values: dict[int, Value] = {}

    def evaluate_closure(self, closure: ConvertedClosure, args: PyTree) -> PyTree:
        program = closure.func
        consts, _ = program.split_inputs(closure.args)
        leaves: list[Value] = jax.tree.leaves(args, is_leaf=is_variable)
        outputs = interpret_jaxpr(program.jaxpr, consts, leaves, override=self._evaluate_equation)
        return program.out_tree.unflatten(outputs)

    def evaluate_body(self, body: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        return interpret_jaxpr(body.jaxpr, body.consts, args, override=self._evaluate_equation)

    def resolve_step(self, x: Value) -> Operand:
        """Converts a ``Step`` that meets an expansion. A discrete one keeps its value at p."""
        if not isinstance(x, Step):
            return x
        if x.constant is not None:
            return x.constant
        self.has_decisions = True
        if self.is_continuing or not is_floating(x):
            return x.start
        jump, magnitude = subtract_directly(x.start, x.end)
        magnitude = jnp.where(jump == 0, 0, magnitude)
        return Expansion(x.start, x.end, jump, jnp.zeros_like(jump), jump, magnitude)

    def _is_nan(self, x: Value) -> bool:
        """Returns whether ``x`` is known at trace time to be NaN."""
        if isinstance(x, Expansion | Step) or is_tracer(x):
            return id(x) in self._nan_arrays
        return is_floating(x) and np.size(x) == 1 and bool(np.isnan(np.asarray(x)))

    def _evaluate_equation(self, equation: JaxprEqn, read: VariableReader[Value]) -> list[Value]:
        inputs, name = [read(atom) for atom in equation.invars], equation.primitive.name
        if not any(map(is_variable, inputs)):
            outputs = bind_equation(equation, inputs)
            if name in ("broadcast_in_dim", "convert_element_type") and self._is_nan(inputs[0]):
                self._nan_arrays[id(outputs[0])] = outputs[0]
            return list(outputs)
        if is_transparent_call(equation) or name == "remat2":
            return self.evaluate_body(get_call_body(equation) or equation.params["jaxpr"], inputs)
        if name == "select_n" and (result := self._apply_domain_check(equation, inputs)):
            return [result]

        self.has_quadrature |= name == "residual"
        dtypes = [get_aval(var).dtype for var in equation.outvars]
        is_discrete = not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
        has_expansion = any(isinstance(x, Expansion) for x in inputs)
        is_adaptive = name == "stop_gradient" or any(
            id(x) in self._adaptive_values and is_floating(x) for x in inputs
        )
        if self.is_continuing and has_expansion and name in _ORDER_PRIMITIVES:
            results: list[Value] = [compare_toward_end(equation, inputs)]
        elif name in _STEP_PRIMITIVES or is_discrete or not has_expansion:
            results = evaluate_steps(equation, inputs, is_discrete)
        elif equation.primitive in IDENTITY_PRIMITIVES:
            results = inputs[:1]
        elif is_adaptive and not self.is_continuing and name not in _ADDITIVE_PRIMITIVES:
            # Adaptive nodes differ between p and q, so no rule would avoid the cancellation.
            results = subtract_values(equation, inputs)
        elif name == "scan":
            results = expand_scan(self, equation, inputs)
        else:
            results = self._expand_with_steps(equation, inputs)
        if is_adaptive:
            self._adaptive_values.update((id(y), y) for y in results)
        return results

    def _apply_domain_check(self, equation: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
        """Expands a selection between one value and NaN, which is no decision inside the domain."""
        cases = [x for x in inputs[1:] if not self._is_nan(x)]
        if len(cases) != 1 or isinstance(case := cases[0], Step):
            return None
        (start,), (end,) = evaluate_ends(equation, inputs)
        if isinstance(case, Expansion):
            return case._replace(start=start, end=end)
        return Step(start, end, constant=case)

    def _expand_with_steps(self, equation: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        """Applies the rule of ``equation``, and then the effect of its ``Step`` operands."""
        if equation.primitive.name == "cond":
            steps = [x for x in inputs[:1] if isinstance(x, Step)]
            outputs = expand_cond(
                self, equation, get_start(self.resolve_step(inputs[0])), inputs[1:]
            )
        else:
            steps = [x for x in inputs if isinstance(x, Step)]
            operands = [self.resolve_step(x) for x in inputs]
            outputs = list(self._apply_rule(equation, operands))

        if any(x.constant is not None for x in steps) and self.is_continuing:
            # A later decision may test the result of a domain check for NaN.
            continued = [
                x if isinstance(x, Step) and x.constant is not None else self.resolve_step(x)
                for x in inputs
            ]
            return list(map(_replace_ends, outputs, *evaluate_ends(equation, continued)))
        if self.is_continuing or not steps:
            return outputs
        starts, ends = evaluate_ends(equation, inputs)
        if all(map(is_floating, steps)):
            return list(map(_replace_ends, outputs, starts, ends))
        return [
            add_jump(y, end) if isinstance(y, Expansion) else Step(start, end)
            for y, start, end in zip(outputs, starts, ends, strict=True)
        ]

    def _apply_rule(self, equation: JaxprEqn, operands: Sequence[Operand]) -> Sequence[Value]:
        primitive = equation.primitive
        if (call := get_library_call(equation)) is not None and call.function in FUNCTION_RULES:
            expand = functools.partial(
                self._expand_call, FUNCTION_RULES[call.function], call.function
            )
            for in_axes in call.batch_axes:
                expand = jax.vmap(expand, in_axes)
            return [expand(*operands)]

        rule = PRIMITIVE_RULES.get(primitive) or PRIMITIVE_RULES.get(primitive.name)
        dtypes = [get_aval(var).dtype for var in equation.outvars]
        if rule is None or not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
            raise MissingRuleError(primitive.name)
        if isinstance(rule, Formula):
            function = functools.partial(rule.function, **equation.params)
            rule = Formula(function, rule.is_piecewise)
        if isinstance(rule, Formula | RemainderRule):
            return [self._expand_call(rule, lambda *xs: bind_equation(equation, xs)[0], *operands)]
        return rule(equation, operands)

    def _expand_call(
        self, rule: CallRule, function: Callable[..., Array], *operands: Operand
    ) -> Value:
        if isinstance(rule, RemainderRule):
            return expand_smooth(rule, function, *operands)
        starts = [get_start(x) for x in operands]
        if isinstance(rule, Composition):
            result = rule.function(*operands)
        else:
            output = self.evaluate_closure(convert_closure(rule.function, *starts), operands)
            result = as_expansion(self.resolve_step(output))
            if self.is_continuing and rule.is_piecewise:
                return result
        return result._replace(start=function(*starts), end=function(*map(get_end, operands)))


def _replace_ends(x: Value, start: Array, end: Array) -> Value:
    return x._replace(start=start, end=end) if isinstance(x, Expansion) else x


class BranchedExpansion(NamedTuple):
    """The expansion of a function that may make decisions.

    Attributes:
        expansion: The expansion of the function.
        is_continued: Where it is that of ``continue_function``, or None if there is no decision.
    """

    expansion: Expansion
    is_continued: Array | None


def _run_pass(interpreter: _Interpreter, closure: ConvertedClosure, args: PyTree) -> PyTree:
    outputs = interpreter.evaluate_closure(closure, args)
    return jax.tree.map(
        lambda y: as_expansion(interpreter.resolve_step(y)), outputs, is_leaf=is_variable
    )


def _trace_at_start(function: Callable[..., PyTree], args: PyTree) -> ConvertedClosure:
    return convert_closure(function, *jax.tree.map(get_start, args, is_leaf=is_variable))


def continue_function(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Is ``expand_function`` with the decisions of p applied at q, and is differentiable."""
    return _run_pass(_Interpreter(is_continuing=True), _trace_at_start(function, args), args)


def expand_branches(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Is ``expand_function`` with a ``BranchedExpansion`` for each result."""
    closure = _trace_at_start(function, args)
    interpreter = _Interpreter(is_continuing=True)
    continued = _run_pass(interpreter, closure, args)
    if not interpreter.has_decisions:
        return jax.tree.map(lambda y: BranchedExpansion(y, None), continued, is_leaf=is_variable)

    def choose_pass(continued: Expansion, followed: Expansion) -> BranchedExpansion:
        remainders, magnitudes = zip(
            continued.get_remainder(), followed.get_remainder(), strict=True
        )
        # The values of two branches may also differ by the rounding of terms of order 1 in them.
        is_cancelling = magnitudes[1] > _MAX_TRUSTED_CANCELLATION * jnp.abs(remainders[1])
        rounding = jnp.finfo(continued.start.dtype).eps * (magnitudes[1] + is_cancelling)
        tolerance = _MAX_MISMATCH_EPSILONS * rounding
        tolerance += _MAX_QUADRATURE_MISMATCH * interpreter.has_quadrature
        is_continued = lax.stop_gradient(jnp.abs(remainders[0] - remainders[1]) <= tolerance)
        is_continued &= magnitudes[0] <= magnitudes[1] + tolerance + jnp.abs(remainders[0])
        expansion = select_expansion(is_continued, continued, followed)
        return BranchedExpansion(expansion._replace(end=followed.end), is_continued)

    followed = _run_pass(_Interpreter(is_continuing=False), closure, args)
    return jax.tree.map(choose_pass, continued, followed, is_leaf=is_variable)


def expand_function(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns ``function(*args)`` with an ``Expansion`` for each array.

    Args:
        function: A smooth function, which should have been through the stable rewrites.
        *args: Pytrees whose leaves are expansions and constant arrays.

    Returns:
        The expansions. They are differentiable, unless ``function`` makes decisions: a derivative
        may then be NaN, and ``expand_branches`` tells where ``continue_function`` gives it.

    Raises:
        MissingRuleError: If a primitive that depends on an expansion has no rule.
    """
    results = expand_branches(function, *args)
    return jax.tree.map(
        lambda y: y.expansion, results, is_leaf=lambda y: isinstance(y, BranchedExpansion)
    )
