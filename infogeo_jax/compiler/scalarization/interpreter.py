"""An interpreter that runs a program with the short axes of its large arrays unrolled.

XLA on a CPU does not vectorize a loop that stacks, pads or sums along a short axis, and ``vmap``
and ``grad`` create such loops from any formula in a few parameters. Unrolled, they are all
elementwise arithmetic over the batch. The pass runs at lowering, after every transformation, so it
needs no derivative rules.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.equations import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    get_aval,
    get_inlined_call,
    map_control_flow_bodies,
)
from infogeo_jax._jax.interpreter import VariableReader, bind_equation, interpret_jaxpr
from infogeo_jax._jax.precision import CpuPass, call_with_precision
from infogeo_jax._jax.primitives import ELEMENTWISE_PRIMITIVES, IDENTITY_PRIMITIVES
from infogeo_jax._jax.types import PyTree, Shape
from infogeo_jax.compiler.scalarization.arrays import (
    MAX_COMPONENT_COUNT,
    MIN_COMPONENT_SIZE,
    ScalarizedArray,
    count_components,
    is_narrow,
)
from infogeo_jax.compiler.scalarization.loops import evaluate_in_separate_loops
from infogeo_jax.compiler.scalarization.rules import RULES, apply_elementwise

_JAX_ELEMENTWISE_NAMES = """
abs add add_any and atan2 atanh ceil clamp convert_element_type copy cos cosh digamma div eq erf
erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul ne
neg not or pow reduce_precision rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
bitcast_convert_type fma log2 one_minus_square shift_left shift_right_arithmetic shift_right_logical
"""
_JAX_ELEMENTWISE_PRIMITIVES = set(_JAX_ELEMENTWISE_NAMES.split())
_INDEXING_PRIMITIVES = {"broadcast_in_dim", "reshape", "slice", "squeeze"}
# XLA does not vectorize a loop that is fused with one of these.
_CONCATENATING_PRIMITIVES = {"concatenate", "stack", "pad"}
# Barriers cost a copy, so they surround only a concatenation with this many entries.
_MIN_BARRIER_SIZE = MIN_COMPONENT_SIZE**2


class _LazyValue:
    """The value of one variable, which is converted to its other representation on first use.

    Attributes:
        is_scalarized: Whether the value was computed as a ``ScalarizedArray``.
    """

    def __init__(self, value: Array | ScalarizedArray) -> None:
        self.is_scalarized = isinstance(value, ScalarizedArray)
        if isinstance(value, ScalarizedArray):
            self.scalarized = value
        else:
            self.array = value

    @functools.cached_property
    def scalarized(self) -> ScalarizedArray:
        return ScalarizedArray.from_array(self.array)

    @functools.cached_property
    def array(self) -> Array:
        return self.scalarized.to_array()


def _as_lazy_value(x: _LazyValue | Array) -> _LazyValue:
    return x if isinstance(x, _LazyValue) else _LazyValue(x)


def _has_rule(primitive: Primitive) -> bool:
    return (
        primitive.name in RULES
        or primitive.name in _JAX_ELEMENTWISE_PRIMITIVES
        or primitive in ELEMENTWISE_PRIMITIVES
    )


def _is_scalarizable(shape: Shape) -> bool:
    """Returns whether an array has a single component, or a few large ones."""
    return count_components(shape) == 1 or is_narrow(shape, allow_leading=True)


def _is_small(shape: Shape) -> bool:
    """Returns whether an array has a few small components, so that slicing it is cheap."""
    component_count = count_components(shape)
    has_small_components = math.prod(shape) < MIN_COMPONENT_SIZE * component_count
    return 0 < component_count <= MAX_COMPONENT_COUNT and has_small_components


def _should_scalarize(equation: JaxprEqn, inputs: Sequence[_LazyValue]) -> bool:
    """Returns whether ``equation`` has a narrow array, and all its arrays can be scalarized."""
    name = equation.primitive.name
    input_shapes = [get_aval(atom).shape for atom in equation.invars]
    output_shapes = [get_aval(var).shape for var in equation.outvars]
    # Leading short axes do not prevent vectorization, unless the array has to be concatenated.
    allow_leading = name in _CONCATENATING_PRIMITIVES or any(x.is_scalarized for x in inputs)
    if name == "bitcast_convert_type" and input_shapes != output_shapes:
        return False  # Between types of different sizes, it adds or removes an axis.
    if name == "convert_element_type" and not allow_leading:
        return False  # The converted input may be needed as one array, and would be copied twice.
    return (
        any(is_narrow(shape, allow_leading=allow_leading) for shape in input_shapes + output_shapes)
        and all(_is_scalarizable(shape) or _is_small(shape) for shape in input_shapes)
        and all(_is_scalarizable(shape) for shape in output_shapes)
    )


def _apply_rule(equation: JaxprEqn, inputs: Sequence[_LazyValue]) -> list[ScalarizedArray] | None:
    """Evaluates ``equation`` on components, or returns None if its rule does not apply."""
    shape = get_aval(equation.outvars[0]).shape
    operands = [x.scalarized for x in inputs]
    if (rule := RULES.get(equation.primitive.name)) is None:
        return [apply_elementwise(lambda *xs: bind_equation(equation, xs)[0], shape, *operands)]
    result = rule(equation.params, shape, *operands)
    return [result] if isinstance(result, ScalarizedArray) else result


def _bind_unscalarized(equation: JaxprEqn, inputs: Sequence[_LazyValue]) -> list[Array]:
    """Evaluates ``equation`` on whole arrays, and keeps XLA from fusing a large concatenation."""
    is_concatenation = equation.primitive.name in _CONCATENATING_PRIMITIVES
    if is_concatenation and get_aval(equation.outvars[0]).size >= _MIN_BARRIER_SIZE:
        arrays = [lax.optimization_barrier(x.array) for x in inputs]
        return lax.optimization_barrier(bind_equation(equation, arrays))
    return bind_equation(equation, [x.array for x in inputs])


def _scalarize_body(body: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a control-flow body with the same signature, scalarized internally."""
    evaluate_body = functools.partial(evaluate_scalarized, body.jaxpr, body.consts)
    return jax.make_jaxpr(evaluate_body)(body.in_avals)


def _evaluate_equation(
    equation: JaxprEqn, read: VariableReader[_LazyValue | Array]
) -> list[_LazyValue]:
    """Evaluates ``equation`` on components where that is worthwhile, else on whole arrays."""
    primitive = equation.primitive
    if primitive in IDENTITY_PRIMITIVES or primitive.name == "stop_gradient":
        return [_as_lazy_value(read(equation.invars[0]))]
    inputs = [_as_lazy_value(read(atom)) for atom in equation.invars]
    if (inlined := get_inlined_call(equation, inputs)) is not None:
        body, body_inputs = inlined
        return _evaluate_jaxpr(body.jaxpr, body.consts, body_inputs)

    equation = map_control_flow_bodies(_scalarize_body, equation)
    outputs: Sequence[Array | ScalarizedArray] | None = None
    if _has_rule(primitive) and _should_scalarize(equation, inputs):
        outputs = _apply_rule(equation, inputs)
    if outputs is None:
        outputs = _bind_unscalarized(equation, inputs)
    return [_LazyValue(x) for x in outputs]


def _evaluate_jaxpr(
    jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[_LazyValue | Array]
) -> list[_LazyValue]:
    """Evaluates ``jaxpr``, and leaves each output in the representation that computed it."""
    lazy_consts = [_as_lazy_value(x) for x in consts]
    lazy_args = [_as_lazy_value(x) for x in args]
    outputs = interpret_jaxpr(jaxpr, lazy_consts, lazy_args, override=_evaluate_equation)
    return [_as_lazy_value(x) for x in outputs]


def _is_fusible(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    is_elementwise = (
        name in _JAX_ELEMENTWISE_PRIMITIVES or equation.primitive in ELEMENTWISE_PRIMITIVES
    )
    # The gradient of a shared array is a sum over the batch, which ends its loop.
    is_total = name == "reduce_sum" and get_aval(equation.outvars[0]).size == 1
    is_empty_reduction = equation.params.get("axes") == ()
    return is_elementwise or name in _INDEXING_PRIMITIVES or is_total or is_empty_reduction


def evaluate_scalarized(
    jaxpr: Jaxpr, consts: Sequence[Array], args: Sequence[Array]
) -> list[Array]:
    """Returns the outputs of ``jaxpr``, up to the order of summation along short axes."""
    outputs: list[Array | ScalarizedArray] = []

    def compute_components(*args: Array) -> list[Array]:
        values = _evaluate_jaxpr(jaxpr, consts, args)
        outputs.extend(x.scalarized if x.is_scalarized else x.array for x in values)
        return jax.tree.leaves(outputs)

    components = evaluate_in_separate_loops(compute_components, args, _is_fusible)
    return [
        _LazyValue(x).array for x in jax.tree.unflatten(jax.tree.structure(outputs), components)
    ]


_SCALARIZATION_PASS = CpuPass(interpreter=evaluate_scalarized, min_array_size=MIN_COMPONENT_SIZE)


def call_scalarized(function: Callable[..., PyTree], *args: PyTree, dtype: DTypeLike) -> PyTree:
    """Calls ``function(*args)`` in a precision scope that is scalarized when lowered for a CPU."""
    return call_with_precision(function, *args, dtype=dtype, cpu_pass=_SCALARIZATION_PASS)
