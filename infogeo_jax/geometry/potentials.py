"""The bound on the rounding error of a potential that is evaluated by its direct formula."""

import numpy as np
from jax import Array

# A formula rounds several times, so its error is bounded by this many machine epsilons times the
# total magnitude of its terms.
_ERROR_EPSILONS = 4


def bound_rounding_error(magnitude: Array) -> Array:
    """Bounds the rounding error of a sum whose terms' absolute values add up to ``magnitude``."""
    return _ERROR_EPSILONS * np.finfo(magnitude.dtype).eps * magnitude
