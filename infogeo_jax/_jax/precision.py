"""The precision scope, which runs a function at a chosen dtype whatever ``jax_enable_x64`` is.

``with jax.enable_x64(True)`` covers only the tracing done inside the block. Transformations applied
from outside run after it has exited, and truncate to float32. So the function becomes one
primitive, each of whose rules enters the block again. No float64 array enters or leaves the scope
while x64 is disabled: exact values are passed as ``Float64Bits``.

A derivative recomputes what it needs from the inputs, except for the values marked with
``save_residuals``, which the forward pass outputs. That is how a backward pass avoids repeating a
solve.

The scope also isolates its body from two checks that the caller may have enabled: strict dtype
promotion, and the variance check of ``shard_map``.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from infogeo_jax._jax import manual_axes
from infogeo_jax._jax.chunking import map_chunks
from infogeo_jax._jax.closures import Program, convert_closure
from infogeo_jax._jax.encoding import Float64Bits
from infogeo_jax._jax.equations import Jaxpr, JaxprEqn, Var, get_aval
from infogeo_jax._jax.interpreter import VariableReader
from infogeo_jax._jax.masked_autodiff import apply_primal_substitution
from infogeo_jax._jax.primitives import (
    BatchDims,
    Tangent,
    define_batching,
    define_identity_primitive,
)
from infogeo_jax._jax.trees import merge_lists, partition_list
from infogeo_jax._jax.types import PyTree

# A value saved by the forward pass, or None if its equation is dead code.
type _Residual = Array | Float64Bits | None

_MIN_VECTORIZED_ROW_LENGTH = 32  # XLA's unrolled loop handles this many float32 entries at a time.
_active_dtype = contextvars.ContextVar[np.dtype | None]("dtype", default=None)


def get_active_dtype() -> np.dtype | None:
    """Returns the dtype of the scope that is being traced, or None outside every scope."""
    return _active_dtype.get()


@contextlib.contextmanager
def _use_precision(dtype: np.dtype) -> Iterator[None]:
    """Configures JAX to trace the body of a scope of ``dtype``."""
    token = _active_dtype.set(dtype)
    try:
        with (
            jax.enable_x64(dtype == np.float64),
            # Without "highest", a GPU multiplies float32 matrices with 10-bit mantissas.
            jax.default_matmul_precision("highest"),
            jax.numpy_dtype_promotion("standard"),
            manual_axes.disable_variance_check(),
        ):
            yield
    finally:
        _active_dtype.reset(token)


class CpuPass(NamedTuple):
    """A jaxpr interpreter that replaces the plain one when a scope is lowered for one CPU device.

    Attributes:
        interpreter: ``interpreter(jaxpr, consts, args)``, which returns the jaxpr's outputs.
        min_array_size: The pass runs only if an input or an output has this many entries.
    """

    interpreter: Callable[[Jaxpr, Sequence[Array], Sequence[Array]], list[Array]]
    min_array_size: int


def call_with_precision(
    function: Callable[..., PyTree],
    *args: PyTree,
    dtype: DTypeLike,
    cpu_pass: CpuPass | None = None,
) -> PyTree:
    """Calls ``function(*args)`` with 64-bit types enabled exactly if ``dtype`` is float64.

    The scopes of its derivatives and of its ``vmap`` inherit ``dtype`` and ``cpu_pass``.
    """
    dtype = np.dtype(dtype)
    with _use_precision(dtype):
        closure = convert_closure(function, *manual_axes.erase_variance(args))
    program = closure.func
    manual_axes.check_no_collectives(program.jaxpr)
    inputs = manual_axes.broadcast_variance(jax.tree.leaves((closure.args, args)))
    outputs = _scope_p.bind(*inputs, program=program, dtype=dtype, cpu_pass=cpu_pass)
    return program.out_tree.unflatten(outputs)


def save_residuals(tree: PyTree) -> PyTree:
    """Returns ``tree`` as constants, which the scope's derivatives reuse instead of recomputing."""
    return jax.tree.map(lambda x: _residual_p.bind(lax.stop_gradient(x)), tree)


# A primitive, because it is a marker that the scope's JVP rule must find in a jaxpr.
_residual_p = define_identity_primitive("residual")
batching.defvectorized(_residual_p)


def _is_residual(equation: JaxprEqn) -> bool:
    return equation.primitive is _residual_p


def _get_residual_vars(program: Program) -> list[Var]:
    return [equation.outvars[0] for equation in program.jaxpr.eqns if _is_residual(equation)]


def _record_residuals(
    program: Program, inputs: Sequence[Array]
) -> tuple[list[Array], list[_Residual]]:
    """Returns the outputs of ``program``, and its residuals in the order of its equations."""
    residuals: dict[Var, _Residual] = {}

    def record_residual(equation: JaxprEqn, read: VariableReader[Array]) -> list[Array] | None:
        if not _is_residual(equation):
            return None
        value = _residual_p.bind(read(equation.invars[0]))
        is_float64 = value.dtype == np.float64
        residuals[equation.outvars[0]] = Float64Bits.from_array(value) if is_float64 else value
        return [value]

    outputs = program.call_flat(*inputs, override=record_residual)
    return outputs, [residuals.get(var) for var in _get_residual_vars(program)]


def _call_with_residuals(
    program: Program, inputs: Sequence[Array], residuals: Sequence[_Residual]
) -> list[Array]:
    """Evaluates ``program`` for differentiation, without recomputing ``residuals``."""
    residual_by_var = dict(zip(_get_residual_vars(program), residuals, strict=True))

    def restore_residual(equation: JaxprEqn, read: VariableReader[Array]) -> list[Array] | None:
        if not _is_residual(equation):
            return apply_primal_substitution(equation, read)
        value = residual_by_var[equation.outvars[0]]
        assert value is not None, "An equation that is live here was live in the forward pass."
        return [value.to_array() if isinstance(value, Float64Bits) else value]

    return program.call_flat(*inputs, override=restore_residual, is_source=_is_residual)


def _scope_impl(
    *inputs: Array, program: Program, dtype: np.dtype, cpu_pass: CpuPass | None
) -> list[Array]:
    with _use_precision(dtype):
        return program.call_flat(*inputs)


def _scope_abstract_eval(
    *inputs: ShapedArray, program: Program, dtype: np.dtype, cpu_pass: CpuPass | None
) -> list[ShapedArray]:
    axes = manual_axes.get_varying_axes(inputs)
    return [manual_axes.set_varying_axes(get_aval(var), axes) for var in program.jaxpr.outvars]


def _scope_lowering(
    ctx: mlir.LoweringRuleContext,
    *inputs: mlir.ir.Value,
    program: Program,
    dtype: np.dtype,
    cpu_pass: CpuPass | None,
) -> Sequence[mlir.ir.Value]:
    ctx = ctx.replace(
        avals_in=[manual_axes.set_varying_axes(aval) for aval in ctx.avals_in],
        avals_out=[manual_axes.set_varying_axes(aval) for aval in ctx.avals_out],
    )
    with _use_precision(dtype):
        return mlir.lower_fun(program.call_flat, multiple_results=True)(ctx, *inputs)


def _prevent_fusion(x: Array) -> Array:
    """Keeps the caller's slices and sums out of the scope's loops, which then stay vectorized.

    A loop over long rows is vectorized anyway, and fusion saves a copy of them.
    """
    has_long_rows = x.ndim > 1 and x.shape[-1] >= _MIN_VECTORIZED_ROW_LENGTH
    return x if has_long_rows else lax.optimization_barrier(x)


def _scope_cpu_lowering(
    ctx: mlir.LoweringRuleContext,
    *inputs: mlir.ir.Value,
    program: Program,
    dtype: np.dtype,
    cpu_pass: CpuPass | None,
) -> Sequence[mlir.ir.Value]:
    # On several devices, a short axis that the pass would unroll may be the sharded one.
    is_single_device = getattr(ctx.module_context.axis_context, "num_devices", 0) == 1
    avals = [*ctx.avals_in, *ctx.avals_out]
    max_size = max((aval.size for aval in avals if isinstance(aval, ShapedArray)), default=0)
    if cpu_pass is None or max_size < cpu_pass.min_array_size or not is_single_device:
        return _scope_lowering(ctx, *inputs, program=program, dtype=dtype, cpu_pass=cpu_pass)

    def run_cpu_pass(*inputs: Array) -> list[Array]:
        consts, args = program.split_inputs([_prevent_fusion(x) for x in inputs])
        outputs = cpu_pass.interpreter(program.jaxpr, consts, args)
        # Fused with the update of a chunked result, a loop would run on one thread.
        return [lax.optimization_barrier(x) for x in outputs]

    with _use_precision(dtype):
        return mlir.lower_fun(run_cpu_pass, multiple_results=True)(ctx, *inputs)


def _scope_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Tangent],
    *,
    program: Program,
    dtype: np.dtype,
    cpu_pass: CpuPass | None,
) -> tuple[list[Array], list[Tangent]]:
    """Binds one scope for the outputs and the residuals, and a second one for the tangents."""
    call_in_scope = functools.partial(call_with_precision, dtype=dtype, cpu_pass=cpu_pass)
    outputs, residuals = call_in_scope(functools.partial(_record_residuals, program), list(primals))
    is_perturbed = [type(tangent) is not ad.Zero for tangent in tangents]
    is_inexact = [jnp.issubdtype(output.dtype, jnp.inexact) for output in outputs]

    def push_forward(
        primals: list[Array], residuals: list[_Residual], tangents: list[Array]
    ) -> list[Array]:
        perturbed, constants = partition_list(is_perturbed, primals)

        def compute_inexact_outputs(perturbed: list[Array]) -> list[Array]:
            inputs = merge_lists(is_perturbed, perturbed, constants)
            return partition_list(is_inexact, _call_with_residuals(program, inputs, residuals))[0]

        return jax.jvp(compute_inexact_outputs, (perturbed,), (tangents,))[1]

    nonzero_tangents, _ = partition_list(is_perturbed, tangents)
    output_tangents = call_in_scope(push_forward, list(primals), residuals, nonzero_tangents)
    _, discrete_outputs = partition_list(is_inexact, outputs)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in discrete_outputs]
    return outputs, merge_lists(is_inexact, output_tangents, zeros)


def _scope_transpose(
    cotangents: Sequence[Tangent],
    *inputs: Array | ad.UndefinedPrimal,
    program: Program,
    dtype: np.dtype,
    cpu_pass: CpuPass | None,
) -> list[Array | None]:
    """Binds a scope for the VJP in the linear inputs, which is the same at any value of them."""
    is_linear = [ad.is_undefined_primal(x) for x in inputs]
    linear_inputs, known_inputs = partition_list(is_linear, inputs)
    is_nonzero = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    nonzero_cotangents, _ = partition_list(is_nonzero, cotangents)

    def pull_back(known_inputs: list[Array], cotangents: list[Array]) -> list[Array]:
        def apply_linear_map(linear_inputs: list[Array]) -> list[Array]:
            outputs = program.call_flat(*merge_lists(is_linear, linear_inputs, known_inputs))
            return partition_list(is_nonzero, outputs)[0]

        zeros = [ad.zeros_like_aval(manual_axes.set_varying_axes(x.aval)) for x in linear_inputs]
        _, vjp = jax.vjp(apply_linear_map, zeros)
        return vjp(cotangents)[0]

    input_cotangents = call_with_precision(
        pull_back, known_inputs, nonzero_cotangents, dtype=dtype, cpu_pass=cpu_pass
    )
    return merge_lists(is_linear, input_cotangents, [None] * len(known_inputs))


def _scope_batching_rule(
    axis_size: int,
    inputs: Sequence[Array],
    dims: BatchDims,
    *,
    program: Program,
    dtype: np.dtype,
    cpu_pass: CpuPass | None,
) -> tuple[list[Array], BatchDims]:
    """Binds a scope for the ``vmap`` of ``program``, and maps it over chunks of a large batch."""
    is_mapped = [dim is not None for dim in dims]
    inputs = [
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(inputs, dims, strict=True)
    ]
    batched = jax.vmap(program.call_flat, in_axes=tuple(0 if flag else None for flag in is_mapped))
    mapped_inputs, _ = partition_list(is_mapped, inputs)
    input_widths = [x.size // max(1, axis_size) for x in mapped_inputs]
    output_widths = [get_aval(var).size for var in program.jaxpr.outvars]
    call_in_scope = functools.partial(call_with_precision, batched, dtype=dtype, cpu_pass=cpu_pass)
    outputs = map_chunks(call_in_scope, inputs, is_mapped, max(input_widths + output_widths))
    return outputs, [0] * len(outputs)


# A primitive, because its JVP, transpose, batching and lowering rules must each run with the
# scope's precision, and JAX calls them after the caller's `enable_x64` block has exited.
_scope_p = Primitive("precision_scope")
_scope_p.multiple_results = True
_scope_p.def_impl(_scope_impl)
_scope_p.def_abstract_eval(_scope_abstract_eval)
mlir.register_lowering(_scope_p, _scope_lowering)
mlir.register_lowering(_scope_p, _scope_cpu_lowering, platform="cpu")
ad.primitive_jvps[_scope_p] = _scope_jvp
ad.primitive_transposes[_scope_p] = _scope_transpose
define_batching(_scope_p, _scope_batching_rule)
