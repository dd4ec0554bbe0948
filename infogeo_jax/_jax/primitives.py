"""Constructors for the package's primitives, and the properties that passes may assume."""

from collections.abc import Callable, Sequence
from typing import Protocol

import chex
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from infogeo_jax._jax.types import PyTree

# For each operand or result of a batching rule, its mapped axis, or None if it is not mapped.
type BatchDims = Sequence[int | None]
# A tangent or cotangent, as the rule of a primitive receives it.
type Tangent = Array | ad.Zero

# At lowering, a pass may replace these primitives by their first operand.
IDENTITY_PRIMITIVES: set[Primitive] = set()
# It may apply these to any slice of their operands.
ELEMENTWISE_PRIMITIVES: set[Primitive] = set()
# It may replace these by a trace of their `impl`.
INLINED_PRIMITIVES: set[Primitive] = set()


class _MappedAxis(Protocol):
    """The axis of a ``vmap``, as JAX describes it to a batching rule."""

    size: int


def define_elementwise_primitive(name: str, function: Callable[..., Array]) -> Primitive:
    """Defines an elementwise operation on arrays of one shape, with the type of the first.

    The caller registers its derivative rules.
    """
    primitive = Primitive(name)
    ELEMENTWISE_PRIMITIVES.add(primitive)
    primitive.def_impl(function)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))

    @primitive.def_abstract_eval
    def elementwise_abstract_eval(*avals: ShapedArray) -> ShapedArray:
        chex.assert_equal_shape(avals)
        return avals[0]

    def elementwise_batching_rule(
        axis_size: int, operands: Sequence[Array], dims: BatchDims
    ) -> tuple[Array, int]:
        batched = map(batching.bdim_at_front, operands, dims, [axis_size] * len(operands))
        return primitive.bind(*batched), 0

    define_batching(primitive, elementwise_batching_rule)
    return primitive


def define_unary_primitive(
    name: str,
    function: Callable[..., Array],
    jvp_rule: Callable[..., Array],
    cpu_function: Callable[..., Array] | None = None,
) -> Primitive:
    """Defines an elementwise function of one array as one equation, however long its formula is.

    Unlike a ``custom_jvp``, a primitive can be recognized by a pass over a jaxpr, and can have a
    separate lowering for each platform.

    Args:
        name: The primitive's name in jaxprs.
        function: ``function(x, **params)``, which is traced only when the primitive is lowered.
        jvp_rule: ``jvp_rule(tangent, x, **params)``, which returns the result's tangent.
        cpu_function: A replacement for ``function`` on a CPU.
    """
    primitive = Primitive(name)
    ELEMENTWISE_PRIMITIVES.add(primitive)
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda x, **_: x.update(weak_type=False))
    batching.defvectorized(primitive)
    ad.defjvp(primitive, jvp_rule)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    if cpu_function is not None:
        cpu_lowering = mlir.lower_fun(cpu_function, multiple_results=False)
        mlir.register_lowering(primitive, cpu_lowering, platform="cpu")
    return primitive


def define_identity_primitive(name: str) -> Primitive:
    """Defines a primitive that returns its first operand, and matters only to transformations."""
    primitive = Primitive(name)
    IDENTITY_PRIMITIVES.add(primitive)
    primitive.def_impl(lambda first, *_, **params: first)
    primitive.def_abstract_eval(lambda first, *_, **params: first)
    mlir.register_lowering(primitive, lambda ctx, first, *_, **params: [first])
    return primitive


def define_batching(primitive: Primitive, rule: Callable[..., tuple[PyTree, PyTree]]) -> None:
    """Registers the batching rule of ``primitive``.

    Args:
        primitive: The primitive, which is bound unchanged if no operand is mapped.
        rule: ``rule(axis_size, operands, dims, **params)``, which returns the results and their
            mapped axes. It is called only if some operand is mapped.
    """

    def apply_rule_if_mapped(
        axis: _MappedAxis, operands: Sequence[Array], dims: BatchDims, /, **params: object
    ) -> tuple[PyTree, PyTree]:
        if any(dim is not None for dim in dims):
            return rule(axis.size, operands, dims, **params)
        result = primitive.bind(*operands, **params)
        return result, [None] * len(result) if primitive.multiple_results else None

    batching.fancy_primitive_batchers[primitive] = apply_rule_if_mapped
