"""The validity, precision and accuracy target of the call that a formula runs in."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from infogeo_jax._jax.encoding import Arguments
from infogeo_jax._jax.masked_autodiff import attach_nan_derivative, replace_value
from infogeo_jax._jax.types import BoolLike, PyTree

# The relative rounding error to expect after a sum or a normalization, by the itemsize in bytes of
# the floating-point dtype.
ROUNDING_BY_ITEMSIZE = {1: 2.0**-3, 2: 2.0**-7, 4: 2e-6, 8: 1e-13}


@dataclasses.dataclass(frozen=True)
class CallContext:
    """The context of one batch element, passed to a formula that declares the keyword ``call``.

    Such a formula must itself pass its floating-point results through ``mask_result``.

    Attributes:
        is_valid: Whether every operand of this batch element passed validation.
        dtype: The dtype of the floating-point results.
        accuracy: The target relative error of the results.
        rounding: The relative rounding error of each argument, by parameter name.
        inputs: The floating-point arguments before validation. The derivative of a failed batch
            element is NaN with respect to these.
        arguments: The encoded arguments, in the caller's dtypes. A formula that decodes one again
            from here keeps XLA from materializing a float64 copy of the whole batch. For a
            ``Params`` this has its θ in the working precision, unless ``from_params`` is the
            identity.
        params: The decoded parameters of each argument that is a ``Params``, before validation.
    """

    is_valid: Array
    dtype: np.dtype
    accuracy: float
    rounding: Mapping[str, float]
    inputs: Sequence[Array]
    arguments: Arguments
    params: Mapping[str, PyTree]

    def mask_result(self, result: Array, is_valid: BoolLike = True) -> Array:
        """Sets ``result`` and its derivative to NaN unless the input and ``result`` are valid."""
        is_valid = self.is_valid & is_valid
        result_with_derivative = self.mask_derivative(result, is_valid)
        return replace_value(result_with_derivative, jnp.where(is_valid, result, jnp.nan))

    def mask_derivative(self, result: Array, is_valid: Array) -> Array:
        """Sets only the derivative to NaN, for a ``result`` that is already NaN where invalid."""
        return attach_nan_derivative(result, is_valid, self.inputs)
