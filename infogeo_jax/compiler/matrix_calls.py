"""Splits ψ at its calls of ``logdet`` and ``inverse_quadratic``, and of their scalar forms.

Then ψ(θ) = g(θ, y), where y holds the results of those calls. A caller that knows the operands in
a better form than θ, such as by a Cholesky factor, computes y itself and evaluates g.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

from jax import Array

from infogeo_jax._jax.closures import ConvertedClosure
from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.equations import JaxprEqn, get_aval
from infogeo_jax._jax.interpreter import VariableReader, interpret_jaxpr
from infogeo_jax._jax.types import Shape
from infogeo_jax.numerics.special.elementary import log, log_p
from infogeo_jax.numerics.special.quadratic import inverse_quadratic, logdet, square_over


def _get_function(equation: JaxprEqn) -> Callable[..., Array] | None:
    """Returns the function that ``equation`` calls, or maps over its operands' leading axes."""
    if equation.primitive is log_p:
        return None if equation.params["is_log1p"] else log
    call = get_library_call(equation)
    if call is None or any(axis != 0 for axes in call.batch_axes for axis in axes):
        return None
    return call.function


@dataclasses.dataclass(frozen=True)
class MatrixCalls:
    """The calls of ``logdet`` and ``inverse_quadratic`` in ψ, outside any control flow.

    If ψ calls ``square_over``, then those calls and its logarithms count too, as the case n = 1.

    Attributes:
        psi: The closure-converted log-partition function, after the stable rewrites.
        equations: The calls, in the order of the program. Their index identifies them.
    """

    psi: ConvertedClosure
    equations: list[JaxprEqn]

    @classmethod
    def from_psi(cls, psi: ConvertedClosure) -> Self:
        equations = psi.func.jaxpr.eqns
        functions = list(map(_get_function, equations))
        selected = [logdet, inverse_quadratic] + [square_over, log] * (square_over in functions)
        return cls(psi, [x for x, f in zip(equations, functions, strict=True) if f in selected])

    def is_elementwise(self, index: int) -> bool:
        return _get_function(self.equations[index]) in (square_over, log)

    def get_result_shape(self, index: int) -> Shape:
        return get_aval(self.equations[index].outvars[0]).shape

    def get_matrix_shape(self, index: int) -> Shape:
        return get_aval(self.equations[index].invars[-1]).shape

    def compute_operands(self, theta: Array) -> list[list[Array]]:
        """Returns ``[A]`` for each ``logdet(A)``, and ``[v, A]`` for each ``inverse_quadratic``."""
        program = self.psi.func
        operands = [atom for equation in self.equations for atom in equation.invars]
        consts, args = program.split_inputs([*self.psi.args, theta])
        values = iter(interpret_jaxpr(program.jaxpr.replace(outvars=operands), consts, args))
        return [[next(values) for _ in equation.invars] for equation in self.equations]

    def evaluate_with_results(self, theta: Array, results: Mapping[int, Array]) -> Array:
        """Evaluates g: ψ with the given ``results`` for some of the calls, by their index."""
        results_by_id = {id(self.equations[index]): result for index, result in results.items()}

        def is_replaced(equation: JaxprEqn) -> bool:
            return id(equation) in results_by_id

        def read_result(equation: JaxprEqn, _: VariableReader[Array]) -> list[Array] | None:
            return [results_by_id[id(equation)]] if is_replaced(equation) else None

        inputs = [*self.psi.args, theta]
        return self.psi.func.call_flat(*inputs, override=read_result, is_source=is_replaced)[0]
