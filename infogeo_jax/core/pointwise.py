"""The wrapper that turns a formula for one batch element into a public function.

``apply_formula`` converts and checks the arguments, enters the family's precision scope, maps over
the batch, sets invalid batch elements and their derivatives to NaN, and compiles the result.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from infogeo_jax._jax import arrays
from infogeo_jax._jax.chunking import is_large_batch
from infogeo_jax._jax.custom_derivatives import get_library_call
from infogeo_jax._jax.encoding import (
    Arguments,
    EncodedArray,
    decode_array,
    decode_if_float,
    encode_array,
    encode_keeping_integers,
    is_float64_bits,
)
from infogeo_jax._jax.equations import get_aval, iterate_equations
from infogeo_jax._jax.precision import call_with_precision
from infogeo_jax._jax.sharding import preserve_batch_sharding
from infogeo_jax._jax.types import PyTree, PyTreeDef, Shape
from infogeo_jax.compiler.scalarization.interpreter import call_scalarized
from infogeo_jax.core.context import ROUNDING_BY_ITEMSIZE, CallContext
from infogeo_jax.core.definition import FamilyDefinition
from infogeo_jax.core.operands import (
    ElementShape,
    Operand,
    OperandSpec,
    ValidationMode,
    check_shapes,
)
from infogeo_jax.core.params import Params
from infogeo_jax.core.points import POINT_MODES, ParamsOperand
from infogeo_jax.core.validation import check_family, validate_operand
from infogeo_jax.core.vectorization import map_batch, map_batch_chunks
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE
from infogeo_jax.numerics.special.logits import logsumexp

# A function `(family, *arrays, **options)` of one batch element, with an optional keyword `call`.
type Formula = Callable[..., PyTree]
type OperandKind = Literal[
    "point", "vector", "scalar", "unchecked", "rows", "columns", "observation"
]

# The target relative error, by the itemsize of the result: a tenth of the documented bound.
_ACCURACY_BY_ITEMSIZE = {4: 1e-6, 8: 1e-9}
# With float32 arithmetic, a smaller target would send most batch elements to the fallback paths.
_FLOAT32_COMPUTE_ACCURACY = 1e-2
# Operands in these modes reach a user's function, which may need integers or booleans.
_DTYPE_PRESERVING_MODES = (ValidationMode.ARGUMENT, ValidationMode.BOUND_ARRAY)
# Set on a formula by `mark_single_loop`.
_SINGLE_LOOP_ATTRIBUTE = "is_single_loop"


class _ArgumentPlan(NamedTuple):
    """What the compiled program needs to know about one array argument."""

    key: str  # The key in `arguments`, which unlike `name` is unique.
    name: str
    rank: int  # The number of axes of one batch element.
    mode: ValidationMode
    rounding: float  # The relative rounding error of the dtype that the user passed.


class _CallPlan(NamedTuple):
    """Everything about a call that is fixed at compile time."""

    formula: Formula
    options: tuple[tuple[str, Hashable], ...]
    structure: PyTreeDef  # Of the formula's parameters after the family.
    argument_plans: tuple[_ArgumentPlan, ...]
    result_dtype: np.dtype


def _evaluate_element(plan: _CallPlan, family: FamilyDefinition, arguments: Arguments) -> PyTree:
    """Decodes and validates one batch element, and evaluates the formula on it."""
    dtype = family.compute_dtype
    # Sums, because the derivative of each batch element reads every entry of these.
    float_inputs = family.sum_each_weight()
    validated_arguments = []
    is_valid = jnp.asarray(True)
    rounding: dict[str, float] = {}
    for argument_plan in plan.argument_plans:
        mode = argument_plan.mode
        decode = decode_if_float if mode in _DTYPE_PRESERVING_MODES else decode_array
        argument = decode(arguments[argument_plan.key], dtype)
        if argument.dtype.kind == "f":
            float_inputs.append(argument)
        argument, is_argument_valid = validate_operand(family, argument, mode)
        validated_arguments.append(argument)
        is_valid = jnp.logical_and(is_valid, is_argument_valid)
        # The arrays of a `Params` are named by their path from the argument.
        name = argument_plan.name.partition("[")[0]
        min_rounding = rounding.get(name, ROUNDING_BY_ITEMSIZE[dtype.itemsize])
        rounding[name] = max(argument_plan.rounding, min_rounding)

    keys_by_id = {
        id(argument): argument_plan.key
        for argument, argument_plan in zip(validated_arguments, plan.argument_plans, strict=True)
    }
    arguments, params = dict(arguments), {}
    operands, structure = jax.tree.flatten(
        plan.structure.unflatten(validated_arguments), is_leaf=lambda x: type(x) is ParamsOperand
    )
    for index, operand in enumerate(operands):
        if type(operand) is ParamsOperand:
            theta, operands[index], is_point_valid = operand.convert_to_theta(family)
            params[operand.name] = operand.standard_params
            is_leaf = id(theta) in keys_by_id
            arguments[operand.name] = arguments[keys_by_id[id(theta)]] if is_leaf else theta
            is_valid = jnp.logical_and(is_valid, is_point_valid)

    if dtype == np.float64:
        result_dtype = plan.result_dtype
        accuracy = _ACCURACY_BY_ITEMSIZE[result_dtype.itemsize]
    else:
        result_dtype = dtype
        accuracy = _FLOAT32_COMPUTE_ACCURACY
    call = CallContext(
        is_valid=is_valid,
        dtype=result_dtype,
        accuracy=accuracy,
        rounding=rounding,
        inputs=float_inputs,
        arguments=arguments,
        params=params,
    )

    operands = jax.tree.unflatten(structure, operands)
    formula = functools.partial(plan.formula, family, *operands, **dict(plan.options))
    if "call" in inspect.signature(plan.formula).parameters:
        return _cast_results(formula(call=call), call.dtype)
    return _cast_results(jax.tree.map(call.mask_result, formula()), call.dtype)


def _cast_results(results: PyTree, float_dtype: np.dtype) -> PyTree:
    """Casts floats to ``float_dtype``, and integers to 32 bits, which are valid without x64."""
    dtypes: dict[str, DTypeLike] = {"f": float_dtype, "i": np.int32, "u": np.uint32, "b": bool}
    return jax.tree.map(lambda x: jnp.asarray(x).astype(dtypes[jnp.result_type(x).kind]), results)


def _decode_family(family: FamilyDefinition) -> FamilyDefinition:
    """Returns the family that formulas receive. It must be called in the family's scope."""
    decode = functools.partial(decode_if_float, dtype=family.compute_dtype)
    return jax.tree.map(decode, family, is_leaf=is_float64_bits).trace_log_partition()


def _is_log_partition_unrolled(family: FamilyDefinition) -> bool:
    """Returns whether every array in ψ is short enough to become elementwise arithmetic."""
    if family.dim > MAX_UNROLLED_SIZE:
        return False
    flags: list[bool] = []

    def inspect_equations(family: FamilyDefinition) -> None:
        for equation in iterate_equations(_decode_family(family).log_partition.func.jaxpr):
            flags.extend(get_aval(var).size <= MAX_UNROLLED_SIZE for var in equation.outvars)
            # Its float32 kernels store intermediate arrays, however short the rows are.
            flags.append(not (call := get_library_call(equation)) or call.function is not logsumexp)

    dtype = family.compute_dtype
    jax.eval_shape(lambda: call_with_precision(inspect_equations, family, dtype=dtype))
    return all(flags)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_batch(
    plan: _CallPlan,
    family_structure: PyTreeDef,
    family_leaves: Sequence[PyTree],
    arguments: Arguments,
) -> PyTree:
    """Evaluates the batch. From the outside in: sharding, chunks, the precision scope, ``vmap``."""
    family = family_structure.unflatten(family_leaves)
    dtype = family.compute_dtype
    ranks = {argument.key: argument.rank for argument in plan.argument_plans}

    def evaluate_in_scope(family: FamilyDefinition, arguments: Arguments) -> PyTree:
        evaluate = functools.partial(_evaluate_element, plan, _decode_family(family))
        return map_batch(evaluate, arguments, ranks)

    evaluate_chunk = functools.partial(call_scalarized, evaluate_in_scope, dtype=dtype)
    is_single_loop = (
        hasattr(plan.formula, _SINGLE_LOOP_ATTRIBUTE)
        and any(is_large_batch(math.prod(x.shape)) for x in arguments.values())
        and _is_log_partition_unrolled(family)
    )
    evaluate = functools.partial(
        map_batch_chunks,
        evaluate_chunk,
        ranks=ranks,
        dim=family.dim,
        allow_split=not is_single_loop,
    )
    results = preserve_batch_sharding(evaluate, family, arguments, ranks)
    return _cast_results(results, plan.result_dtype)


def _get_rounding(dtype: np.dtype) -> float:
    """Returns the relative rounding error of an argument of ``dtype``. Integers are exact."""
    return 0.0 if dtype.kind in "iub" else ROUNDING_BY_ITEMSIZE[min(dtype.itemsize, 8)]


@functools.lru_cache(maxsize=4096)
def _build_plan(
    formula: Formula,
    options: tuple[tuple[str, Hashable], ...],
    structure: PyTreeDef,
    keys: tuple[str, ...],
    specs: tuple[OperandSpec, ...],
    family_name: str,
    is_x64_enabled: bool,
) -> _CallPlan:
    """Checks the shapes, once for each signature, and chooses the result's dtype."""
    check_shapes(specs, family_name)
    argument_plans = tuple(
        _ArgumentPlan(
            key=key,
            name=spec.name,
            rank=len(spec.element_shape),
            mode=spec.mode,
            rounding=_get_rounding(spec.dtype),
        )
        for key, spec in zip(keys, specs, strict=True)
    )
    strong_dtypes = [spec.dtype for spec in specs if not spec.is_weak]
    result_dtype = arrays.get_result_dtype(strong_dtypes, is_x64_enabled)
    return _CallPlan(formula, options, structure, argument_plans, result_dtype)


def _split_params(family: FamilyDefinition, operand: Operand) -> Operand | ParamsOperand:
    """Returns ``operand``, with an operand for each array if it is a point given as ``Params``."""
    is_params = isinstance(operand.value, Params) and operand.mode in POINT_MODES
    return ParamsOperand.from_operand(family, operand) if is_params else operand


def apply_formula(
    formula: Formula, family: FamilyDefinition, *operands: PyTree, **options: Hashable
) -> PyTree:
    """Evaluates ``formula(family, *operands, **options)`` on each batch element.

    This gives every public function its input conversion, broadcasting, precision, validation
    and compilation. It runs on every call, so work that can be cached belongs in ``_build_plan``.

    Args:
        formula: A function of one batch element.
        family: The formula's first argument.
        *operands: Pytrees of ``Operand``. For each, the formula receives one batch element's array.
            For a point that is given as ``Params``, that is its θ.
        **options: Keyword arguments that are fixed at compile time.

    Returns:
        The formula's results, with the broadcast batch axes leading. They are NaN for an invalid
        batch element, unless the formula declares ``call`` and so masks them itself.

    Raises:
        TypeError: If an operand is not an array of real numbers.
        ValueError: If an operand has the wrong shape, or the batch axes do not broadcast.
    """
    leaves, structure = jax.tree.flatten(operands)
    if any(type(operand.value) is Params for operand in leaves):
        leaves = [_split_params(family, operand) for operand in leaves]
        leaves, structure = jax.tree.flatten(jax.tree.unflatten(structure, leaves))
    arguments: dict[str, EncodedArray] = {}
    specs: list[OperandSpec] = []
    for operand in leaves:
        argument, spec = operand.convert_value()
        encode = (
            encode_keeping_integers if operand.mode in _DTYPE_PRESERVING_MODES else encode_array
        )
        # The leaves of one pytree argument share its name.
        key = f"{operand.name}[{len(specs)}]" if operand.name in arguments else operand.name
        arguments[key] = encode(argument, family.compute_dtype)
        specs.append(spec)
    plan = _build_plan(
        formula,
        tuple(options.items()),
        structure,
        tuple(arguments),
        tuple(specs),
        family.name,
        jax.enable_x64.value,
    )
    return _evaluate_batch(plan, *family.encode_leaves(), arguments)


def mark_single_loop(formula: Formula) -> Formula:
    """Marks a formula that compiles to one fused loop for each result, if ψ has only short arrays.

    So do its first derivatives. Splitting a large batch into chunks would only slow those loops.
    """
    vars(formula)[_SINGLE_LOOP_ATTRIBUTE] = True
    return formula


@functools.cache
def _resolve_operand_kind(
    kind: OperandKind, dim: int, event_shape: Shape
) -> tuple[ElementShape, ValidationMode]:
    """Returns the element shape and the validation mode of an operand of this ``kind``."""
    layouts: dict[OperandKind, tuple[ElementShape, ValidationMode]] = {
        "point": ((dim,), ValidationMode.POINT),
        "vector": ((dim,), ValidationMode.FINITE),
        "scalar": ((), ValidationMode.FINITE),
        "unchecked": ((dim,), ValidationMode.UNCHECKED_POINT),
        "rows": (("n", dim), ValidationMode.UNCHECKED_POINT),
        "columns": (("m", dim), ValidationMode.UNCHECKED_POINT),
        "observation": (event_shape, ValidationMode.UNCHECKED),
    }
    return layouts[kind]


def pointwise(**kinds: OperandKind) -> Callable[[Formula], Callable[..., PyTree]]:
    """Returns a decorator that turns a formula for one batch element into a public function.

    The formula's first parameter is ``family``, and its array parameters follow. Any others are
    fixed at compile time, except the keyword ``call``, which receives a ``CallContext`` and is
    removed from the public signature.

    Args:
        **kinds: The kind of each array parameter, in the order of the signature.
            ``_resolve_operand_kind`` lists the shape and the validation of each kind.
    """

    def decorate_formula(formula: Formula) -> Callable[..., PyTree]:
        signature = inspect.signature(formula)
        parameters = [p for name, p in signature.parameters.items() if name != "call"]
        signature = signature.replace(parameters=parameters)
        names = [parameter.name for parameter in parameters]

        @functools.wraps(formula)
        def call_formula(*args: PyTree, **kwargs: PyTree) -> PyTree:
            # `signature.bind` is slow, so a call with only positional arguments bypasses it.
            if kwargs or len(args) != len(names):
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                arguments = bound.arguments
            else:
                arguments = dict(zip(names, args, strict=True))
            family = arguments.pop("family")
            check_family(family)
            dim, event_shape = family.dim, family.event_shape
            operands = [
                Operand(arguments.pop(name), name, *_resolve_operand_kind(kind, dim, event_shape))
                for name, kind in kinds.items()
            ]
            return apply_formula(formula, family, *operands, **arguments)

        vars(call_formula).update(__signature__=signature)
        return call_formula

    return decorate_formula
