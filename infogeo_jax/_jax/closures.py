"""Closure conversion: a traced function with its closed-over tracers as explicit leaves.

Custom derivative rules and primitives cannot see arrays that a function closes over.
``convert_closure`` traces the function once and returns it as a pytree whose leaves are those
arrays, so that it can be passed like any other argument.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import Partial

from infogeo_jax._jax.equations import Jaxpr
from infogeo_jax._jax.interpreter import EquationOverride, EquationPredicate, interpret_jaxpr
from infogeo_jax._jax.types import PyTree, PyTreeDef


class Program:
    """A traced function, whose inputs are the tracers that it closed over, then its arguments.

    Attributes:
        jaxpr: The function's equations.
        out_tree: The pytree structure of its result.
    """

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Array], out_tree: PyTreeDef) -> None:
        self.jaxpr = jaxpr
        self.out_tree = out_tree
        # While its conversion of a NumPy array is alive, JAX reuses it at any precision. Storing
        # a copy keeps 64-bit conversions out of the caller's own code.
        consts = [const.copy() if isinstance(const, np.ndarray) else const for const in consts]
        # None stands for a tracer, which is passed as an input instead.
        self._consts = [None if isinstance(const, jax.core.Tracer) else const for const in consts]

    def split_inputs(self, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """Returns the constants and the arguments of ``jaxpr``, given the flat ``inputs``."""
        remaining = iter(inputs)
        consts = [next(remaining) if const is None else const for const in self._consts]
        return consts, list(remaining)

    def call_flat(
        self,
        *inputs: Array,
        override: EquationOverride[Array] | None = None,
        is_source: EquationPredicate | None = None,
    ) -> list[Array]:
        """Evaluates the program on flat ``inputs``, with the options of ``interpret_jaxpr``."""
        consts, args = self.split_inputs(inputs)
        return interpret_jaxpr(self.jaxpr, consts, args, override=override, is_source=is_source)

    def __call__(self, *args: PyTree, override: EquationOverride[Array] | None = None) -> PyTree:
        return self.out_tree.unflatten(self.call_flat(*jax.tree.leaves(args), override=override))

    def __repr__(self) -> str:
        return f"Program({len(self.jaxpr.eqns)} equations)"


# A subclass only for the type checker, because JAX registers pytree nodes by their exact type.
if TYPE_CHECKING:

    class ConvertedClosure(Partial):
        """A ``Partial`` whose ``func`` is a ``Program`` and whose ``args`` are its tracers."""

        @property
        def func(self) -> Program: ...

else:
    ConvertedClosure = Partial


def convert_closure(function: Callable[..., PyTree], *args: PyTree) -> ConvertedClosure:
    """Traces ``function`` at the types of ``args``, as ``Partial(program, *closed_over)``."""
    # A new lambda prevents JAX from reusing a cached trace, which would hold stale tracers.
    closed, result_types = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*args)
    program = Program(closed.jaxpr, closed.consts, jax.tree.structure(result_types))
    tracers = [const for const in closed.consts if isinstance(const, jax.core.Tracer)]
    return ConvertedClosure(program, *tracers)


def depends_on_argument(function: Callable[[PyTree], PyTree], x: PyTree) -> bool:
    """Returns whether any result of ``function(x)`` is computed from an array in ``x``."""
    jaxpr = jax.make_jaxpr(function)(x).jaxpr
    _, is_input_used = dce_jaxpr(jaxpr, used_outputs=[True] * len(jaxpr.outvars))
    return any(is_input_used)
