"""Selects the float32 kernels for a call, and gives them validation and derivatives.

The forward pass saves five numbers for each pair, from which the backward pass recomputes the rest.
Derivatives without a kernel, including all second derivatives, use the working precision.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from infogeo_jax._jax.custom_derivatives import custom_jvp
from infogeo_jax._jax.encoding import EncodedArray, decode_array
from infogeo_jax._jax.precision import save_residuals
from infogeo_jax._jax.types import PyTree
from infogeo_jax.compiler.logsumexp_form import LogsumexpForm, match_logsumexp
from infogeo_jax.core import domain
from infogeo_jax.core.context import CallContext
from infogeo_jax.core.family import Family
from infogeo_jax.geometry.logits import jensen_shannon, kl
from infogeo_jax.geometry.logits.pairs import LogitPair, PairSummary

# Dividing by a smaller temperature would overflow at a mask of `finfo.min`. The upper limit keeps
# the kernels' thresholds, which are multiples of the temperature, far from that of a mask.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1.0, 1e3


class _Kernels(NamedTuple):
    """The functions that define one divergence of the operands ``(p, q, *parameters)``.

    Attributes:
        compute_value: ``compute_value(pair, *parameters)``.
        compute_gradients: Like ``compute_value``, for the gradients in p and in q.
        compute_differentiable_value: ``compute_differentiable_value(accuracy, *operands)``.
    """

    compute_value: Callable[..., Array]
    compute_gradients: tuple[Callable[..., Array], Callable[..., Array]]
    compute_differentiable_value: Callable[..., Array]


_KL_KERNELS = _Kernels(
    kl.compute_value,
    (kl.compute_p_gradient, kl.compute_q_gradient),
    kl.compute_differentiable_value,
)
_JENSEN_SHANNON_KERNELS = _Kernels(
    jensen_shannon.compute_value,
    (jensen_shannon.compute_p_gradient, jensen_shannon.compute_q_gradient),
    jensen_shannon.compute_differentiable_value,
)


class _Plan(NamedTuple):
    """The static arguments of the derivative rules."""

    kernels: _Kernels
    temperature: float
    accuracy: float
    compute_dtype: np.dtype


def _differentiate_in_working_precision(
    plan: _Plan, index: int, is_valid: Array, operands: Sequence[Array]
) -> Array:
    """Computes the gradient in ``operands[index]`` by autodiff, so that it has derivatives too."""

    def convert_logits(logits: Array) -> Array:
        logits = jnp.where(is_valid, logits.astype(plan.compute_dtype) / plan.temperature, 0)
        return jnp.where(logits == -np.inf, -domain.get_infinity_surrogate(logits.dtype), logits)

    def compute_value(p: Array, q: Array, *parameters: Array) -> Array:
        return plan.kernels.compute_differentiable_value(
            plan.accuracy, convert_logits(p), convert_logits(q), *parameters
        )

    return jax.grad(compute_value, index)(*operands)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _compute_gradient(
    plan: _Plan, index: int, summary: PairSummary, operands: Sequence[Array]
) -> Array:
    """Computes the gradient in ``operands[index]``. It is 0 for an invalid pair, and at −inf."""
    if index >= len(plan.kernels.compute_gradients):
        return _differentiate_in_working_precision(plan, index, summary.is_valid, operands)
    p, q, *parameters = operands
    pair = LogitPair.from_summary(p, q, plan.temperature, summary)
    gradient = plan.kernels.compute_gradients[index](pair, *parameters) * (1 / plan.temperature)
    return jnp.where(summary.is_valid & (operands[index] > -np.inf), gradient, 0)


def _compute_gradient_jvp(
    plan: _Plan, index: int, primals: tuple[PairSummary, Sequence[Array]], tangents: PyTree
) -> tuple[Array, Array]:
    summary, operands = primals
    differentiate = functools.partial(
        _differentiate_in_working_precision, plan, index, summary.is_valid
    )
    _, tangent = jax.jvp(differentiate, (operands,), (tangents[1],))
    return _compute_gradient(plan, index, *primals), tangent


_compute_gradient.defjvp(_compute_gradient_jvp)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _attach_gradients(
    plan: _Plan, value: Array, summary: PairSummary, operands: Sequence[Array]
) -> Array:
    """Returns ``value``, with the derivatives of the divergence in ``operands``."""
    return value


def _attach_gradients_jvp(
    plan: _Plan, primals: tuple[Array, PairSummary, Sequence[Array]], tangents: PyTree
) -> tuple[Array, Array]:
    value, summary, operands = primals
    tangent = jnp.zeros_like(value)
    for index, operand_dot in enumerate(tangents[2]):
        if not isinstance(operand_dot, SymbolicZero):
            gradient = _compute_gradient(plan, index, summary, operands)
            tangent += (gradient * operand_dot).sum().astype(value.dtype)
    return _attach_gradients(plan, *primals), tangent


_attach_gradients.defjvp(_attach_gradients_jvp, symbolic_zeros=True)


def _is_exact_in_float32(argument: EncodedArray) -> bool:
    return jnp.issubdtype(argument.dtype, jnp.floating) and argument.dtype.itemsize <= 4


def match_float32_logits(family: Family, call: CallContext) -> LogsumexpForm | None:
    """Returns the form of ψ if the kernels apply to the arguments ``p`` and ``q`` of ``call``."""
    are_float32 = all(_is_exact_in_float32(call.arguments[name]) for name in ("p", "q"))
    if call.dtype != np.float32 or not are_float32 or domain.has_upper_boundary(family):
        return None
    form = match_logsumexp(family.log_partition, family.reference)
    is_supported = form is not None and _MIN_TEMPERATURE <= form.temperature <= _MAX_TEMPERATURE
    return form if is_supported else None


def _invalidate_forbidden_masks(family: Family, argument: EncodedArray) -> Array:
    """Returns the logits in ``argument``, with NaN for a −inf that ``family`` does not allow."""
    logits = decode_array(argument, argument.dtype)
    is_mask_allowed = np.isfinite(domain.get_statistic_limits(family, np.float32)[0])
    if is_mask_allowed.all():
        return logits
    # A sum, because a `where` of the logits would discard their tangents at the NaN.
    return logits + jnp.where(is_mask_allowed | jnp.isfinite(logits), 0, np.nan).astype(
        logits.dtype
    )


def _compute_divergence(
    kernels: _Kernels,
    family: Family,
    form: LogsumexpForm,
    call: CallContext,
    parameters: Sequence[Array] = (),
    are_parameters_valid: Array | bool = True,
) -> Array:
    """Computes one divergence and its validity from the caller's arrays.

    It reads neither ``call.is_valid`` nor the formula's operands, so XLA removes the passes in the
    working precision that compute those.
    """
    p, q = (_invalidate_forbidden_masks(family, call.arguments[name]) for name in ("p", "q"))
    pair = LogitPair.from_logits(p, q, form.temperature)
    logits = [pair.p.logits, pair.q.logits]
    inputs = [*logits, *parameters, *family.sum_each_weight()]
    parameters = [jnp.where(are_parameters_valid, x, 0) for x in parameters]
    value, summary = save_residuals((kernels.compute_value(pair, *parameters), pair.summary))
    is_valid = summary.is_valid & form.is_valid & are_parameters_valid
    plan = _Plan(kernels, form.temperature, call.accuracy, family.compute_dtype)
    value = _attach_gradients(plan, jnp.where(is_valid, value, 0), summary, [*logits, *parameters])
    value *= jnp.where(is_valid, form.scale, 0).astype(np.float32)
    return dataclasses.replace(call, is_valid=is_valid, inputs=inputs).mask_result(value)


def compute_logit_kl(family: Family, form: LogsumexpForm, call: CallContext) -> Array:
    """Computes the result of ``kl_divergence``, given ``form`` from ``match_float32_logits``."""
    return _compute_divergence(_KL_KERNELS, family, form, call)


def compute_logit_jensen_shannon(family: Family, form: LogsumexpForm, call: CallContext) -> Array:
    """Computes the result of ``jensen_shannon_divergence``, like ``compute_logit_kl``."""
    weight = decode_array(call.arguments["weight"], family.compute_dtype)
    is_valid_weight = (weight >= 0) & (weight <= 1)
    return _compute_divergence(
        _JENSEN_SHANNON_KERNELS, family, form, call, [weight], is_valid_weight
    )
