"""Extraction of all the switches of a function, as one function of x."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax._jax.equations import Jaxpr, JaxprEqn, Var
from infogeo_jax._jax.flattening import flatten_function
from infogeo_jax._jax.interpreter import VariableReader, bind_equation
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.switches.dependence import Dependence, DependenceAnalysis
from infogeo_jax.compiler.switches.rules import SIGMOID_PRIMITIVES, Switch, find_switch
from infogeo_jax.numerics.quadrature.switches import Recurrence, Switches, SwitchKind, SwitchLayout

# Each residue class needs a mesh of its own, so a longer period is summed term by term.
_MAX_PERIOD = 128


class _SelectedSwitch(NamedTuple):
    equation: JaxprEqn
    switch: Switch
    recurrence: Recurrence


def _select_switches(
    jaxpr: Jaxpr, analysis: DependenceAnalysis, is_integer: bool
) -> list[_SelectedSwitch]:
    """Returns the switches that affect the result of ``jaxpr``, in the order of the program."""
    live_vars = {var for var in jaxpr.outvars if isinstance(var, Var)}
    # The variables whose every step reaches the result. `floor(x) == 3` has only two breakpoints.
    exposed_vars = set(live_vars)
    # The inputs of matrix products. Sigmoids among them are the units of a network, which are
    # many and are rarely steep.
    hidden_units = set()
    selected = []
    for equation in reversed(jaxpr.eqns):
        if live_vars.isdisjoint(equation.outvars) or not analysis.get_flags(*equation.outvars):
            continue
        name = equation.primitive.name
        operands = [atom for atom in equation.invars if isinstance(atom, Var)]
        live_vars.update(operands)
        if name == "dot_general":
            hidden_units.update(operands)
        is_exposed = not exposed_vars.isdisjoint(equation.outvars)
        is_hidden_unit = name in SIGMOID_PRIMITIVES and equation.outvars[0] in hidden_units
        switch = None if is_hidden_unit else find_switch(equation, analysis, is_integer)
        is_oscillating = Dependence.OSCILLATING in analysis.get_flags(*operands, *equation.outvars)
        if switch is not None:
            recurrence = Recurrence.ISOLATED
            if switch.is_rounding or is_oscillating:
                recurrence = Recurrence.REPEATING if is_exposed else Recurrence.HIDDEN
            elif switch.kind is SwitchKind.JUMP:
                is_exposed = False
            selected.append(_SelectedSwitch(equation, switch, recurrence))
        if is_exposed:
            exposed_vars.update(operands)
    return selected[::-1]


def _find_equation_period(equation: JaxprEqn, analysis: DependenceAnalysis) -> int:
    """Returns the period on the integers of a remainder, a bit mask or (−1)ˣ, and otherwise 0."""
    name = equation.primitive.name
    if name == "pow":
        return 2
    constant = analysis.find_literal(equation.invars[-1])
    if name not in ("rem", "and") or constant is None or not constant.is_integer():
        return 0
    return int(constant) if name == "rem" else 2 ** int(constant).bit_length()


def _find_period(selected: list[_SelectedSwitch], analysis: DependenceAnalysis) -> int:
    """Returns the common period on the integers of the repeating switches, or 0 if unknown.

    A wrong period costs only time, because the mesh still compares the states within each panel.
    """
    periods = [
        _find_equation_period(equation, analysis)
        for equation, switch, recurrence in selected
        if recurrence is Recurrence.REPEATING and switch.is_rounding
    ]
    period = math.lcm(*periods)
    return period if 1 < period <= _MAX_PERIOD else 0


def _has_repeating_mask(jaxpr: Jaxpr, analysis: DependenceAnalysis) -> bool:
    """Returns whether an oscillating predicate selects −inf."""
    return any(
        equation.primitive.name == "select_n"
        and Dependence.OSCILLATING in analysis.get_flags(equation.invars[0])
        and -math.inf in map(analysis.find_literal, equation.invars[1:])
        for equation in jaxpr.eqns
    )


def extract_switches(
    function: Callable[[Array], PyTree], x: Array, is_integer: bool
) -> Switches | None:
    """Finds the comparisons, roundings and other operations at which ``function`` is not smooth.

    Args:
        function: Maps one scalar to a pytree of arrays. It may close over tracers.
        x: A scalar of the type at which to trace it.
        is_integer: Whether the function is evaluated only at integers.

    Returns:
        The switches, differentiable in the closed-over tracers, or None if there are none.
    """
    closure = flatten_function(function, x)
    jaxpr = closure.func.jaxpr
    analysis = DependenceAnalysis(jaxpr, is_integer)
    selected = _select_switches(jaxpr, analysis, is_integer)
    if not selected:
        return None
    switch_by_var = {equation.outvars[0]: switch for equation, switch, _ in selected}

    def evaluate_switches(x: Array) -> list[tuple[Array, Array]]:
        pairs = []

        def record_switch(equation: JaxprEqn, read: VariableReader[Array]) -> list[Array] | None:
            if not equation.outvars or equation.outvars[0] not in switch_by_var:
                return None
            inputs = [read(atom) for atom in equation.invars]
            outputs = bind_equation(equation, inputs)
            operands = [jnp.asarray(value, x.dtype) for value in inputs]
            level, state = switch_by_var[equation.outvars[0]].evaluate(operands, outputs[0])
            pairs.append((level.astype(x.dtype).ravel(), state.astype(x.dtype).ravel()))
            return outputs

        closure(x, override=record_switch)
        return pairs

    evaluate_pairs = convert_closure(evaluate_switches, x)
    sizes = [state.size for _, state in jax.eval_shape(evaluate_pairs, x)]
    entries = [entry for entry, size in zip(selected, sizes, strict=True) for _ in range(size)]
    isolated = [switch for _, switch, recurrence in entries if recurrence is Recurrence.ISOLATED]
    layout = SwitchLayout(
        kinds=tuple(entry.switch.kind for entry in entries),
        recurrences=tuple(entry.recurrence for entry in entries),
        isolated_count=len(isolated) + sum({switch.table_size for switch in isolated}),
        period=_find_period(selected, analysis) if is_integer else 0,
        has_repeating_mask=_has_repeating_mask(jaxpr, analysis),
    )
    return Switches(evaluate_pairs, layout) if entries else None
