"""A differentiable call whose cost under ``vmap`` follows the number of flagged batch elements.

JAX cannot transpose a loop of dynamic length. The primitive here computes, for each output, the sum
of a function's results over the flagged elements that broadcast to each of its positions. The JVP
and the transpose of such a sum are sums of the same kind, so it has derivatives of every order.

The flags have the batch shape. Every other operand and every output has as many leading axes, each
of the batch's length or of length 1.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from infogeo_jax._jax.closures import Program, convert_closure
from infogeo_jax._jax.control_flow import choose_chunk_size, fold_flagged_chunks, gather_elements
from infogeo_jax._jax.equations import get_aval
from infogeo_jax._jax.primitives import BatchDims, Tangent, define_batching
from infogeo_jax._jax.trees import merge_lists, partition_list
from infogeo_jax._jax.types import PyTree, Shape


def call_if_flagged(is_flagged: Array, function: Callable[..., Array], *args: PyTree) -> Array:
    """Returns the floating-point array ``function(*args)`` if ``is_flagged``, and else zeros."""
    closure = convert_closure(function, *args)
    inputs = jax.tree.leaves((closure.args, args))
    return _sum_flagged_p.bind(is_flagged, *inputs, program=closure.func, batch_shapes=((),))[0]


def _sum_flagged(
    is_flagged: Array,
    function: Callable[..., list[Array]],
    args: Sequence[PyTree],
    batch_shapes: Sequence[Shape],
) -> list[Array]:
    """Binds the primitive for ``function``, which takes one element of each list in ``args``."""
    element_types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x)[is_flagged.ndim :], jax.typeof(x).dtype), args
    )
    program = convert_closure(function, *element_types).func
    return _sum_flagged_p.bind(
        is_flagged, *jax.tree.leaves(args), program=program, batch_shapes=tuple(batch_shapes)
    )


def _sum_flagged_abstract_eval(
    *operands: ShapedArray | Array, program: Program, batch_shapes: Sequence[Shape]
) -> list[ShapedArray]:
    avals = map(get_aval, program.jaxpr.outvars)
    return [
        ShapedArray((*shape, *aval.shape), aval.dtype)
        for shape, aval in zip(batch_shapes, avals, strict=True)
    ]


def _sum_flagged_impl(
    is_flagged: Array, *args: Array, program: Program, batch_shapes: Sequence[Shape]
) -> list[Array]:
    avals = _sum_flagged_abstract_eval(program=program, batch_shapes=batch_shapes)
    zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
    if is_flagged.size == 0:
        return zeros
    if is_flagged.ndim == 0:
        return lax.cond(is_flagged, lambda: program.call_flat(*args), lambda: zeros)
    chunk_size = choose_chunk_size(is_flagged.size, args, is_flagged.ndim)

    def add_chunk(totals: list[Array], index: tuple[Array, ...], is_new: Array) -> list[Array]:
        def add_terms(total: Array, terms: Array) -> Array:
            terms = jnp.where(jnp.expand_dims(is_new, range(1, terms.ndim)), terms, 0)
            # An axis of length 1 collects the terms of every index.
            return total.at[index].add(terms, mode="clip")

        chunk_args, in_axes = zip(*(gather_elements(x, index) for x in args), strict=True)
        results = jax.vmap(program.call_flat, in_axes, axis_size=chunk_size)(*chunk_args)
        return list(map(add_terms, totals, results))

    return fold_flagged_chunks(add_chunk, zeros, is_flagged, chunk_size)


def _sum_flagged_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Tangent],
    *,
    program: Program,
    batch_shapes: Sequence[Shape],
) -> tuple[list[Array], list[Array]]:
    is_flagged, *args = primals
    is_perturbed = [type(tangent) is not ad.Zero for tangent in tangents[1:]]

    def push_forward(args: list[Array], tangents: list[Array]) -> list[Array]:
        perturbed, constants = partition_list(is_perturbed, args)
        return jax.jvp(
            lambda perturbed: program.call_flat(*merge_lists(is_perturbed, perturbed, constants)),
            (perturbed,),
            (tangents,),
        )[1]

    nonzero_tangents, _ = partition_list(is_perturbed, tangents[1:])
    outputs = _sum_flagged_p.bind(*primals, program=program, batch_shapes=batch_shapes)
    return outputs, _sum_flagged(is_flagged, push_forward, (args, nonzero_tangents), batch_shapes)


def _sum_flagged_transpose(
    cotangents: Sequence[Tangent],
    is_flagged: Array,
    *args: Array | ad.UndefinedPrimal,
    program: Program,
    batch_shapes: Sequence[Shape],
) -> list[Array | None]:
    is_linear = [ad.is_undefined_primal(x) for x in args]
    linear_args, known_args = partition_list(is_linear, args)
    batch_rank = is_flagged.ndim

    def pull_back(known_args: list[Array], cotangents: list[Array]) -> list[Array]:
        # The VJP of a linear function is the same at any point.
        zeros = [jnp.zeros(x.aval.shape[batch_rank:], x.aval.dtype) for x in linear_args]
        _, vjp = jax.vjp(
            lambda linear: program.call_flat(*merge_lists(is_linear, linear, known_args)), zeros
        )
        return vjp(cotangents)[0]

    operands = known_args, [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    linear_shapes = [x.aval.shape[:batch_rank] for x in linear_args]
    arg_cotangents = _sum_flagged(is_flagged, pull_back, operands, linear_shapes)
    return [None, *merge_lists(is_linear, arg_cotangents, [None] * len(known_args))]


def _sum_flagged_batching_rule(
    axis_size: int,
    operands: Sequence[Array],
    dims: BatchDims,
    *,
    program: Program,
    batch_shapes: Sequence[Shape],
) -> tuple[list[Array], BatchDims]:
    # Only the flags are broadcast. Any other operand that is not mapped gets an axis of length 1.
    sizes = [axis_size] + [1] * (len(operands) - 1)
    batched = map(batching.bdim_at_front, operands, dims, sizes)
    batch_shapes = tuple((axis_size, *shape) for shape in batch_shapes)
    outputs = _sum_flagged_p.bind(*batched, program=program, batch_shapes=batch_shapes)
    return outputs, [0] * len(outputs)


# A primitive, because it needs both the whole batch of flags and its own transpose rule.
_sum_flagged_p = Primitive("sum_flagged")
_sum_flagged_p.multiple_results = True
_sum_flagged_p.def_impl(_sum_flagged_impl)
_sum_flagged_p.def_abstract_eval(_sum_flagged_abstract_eval)
mlir.register_lowering(_sum_flagged_p, mlir.lower_fun(_sum_flagged_impl, multiple_results=True))
ad.primitive_jvps[_sum_flagged_p] = _sum_flagged_jvp
ad.primitive_transposes[_sum_flagged_p] = _sum_flagged_transpose
define_batching(_sum_flagged_p, _sum_flagged_batching_rule)
