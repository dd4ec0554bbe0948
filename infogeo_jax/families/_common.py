"""Validation, masking and initial guesses that several families share."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from infogeo_jax._jax.arrays import as_array, is_tracer
from infogeo_jax._jax.support_marker import mark_support_mask
from infogeo_jax._jax.types import AnyArray, ArrayFn, ArrayInput, Numeric
from infogeo_jax.core.count_window import mark_window_function
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Counts
from infogeo_jax.core.weights import ConstantArray, mark_constant
from infogeo_jax.numerics.reductions import sum_vector
from infogeo_jax.numerics.special.elementary import log, log1p
from infogeo_jax.numerics.special.gamma import lgamma

# The tolerance on the sum of a point of the simplex. It accepts proportions rounded to float32.
_SUM_TOLERANCE = 1e-5
# Where Minka switches between the asymptotes of the inverse digamma function at −∞ and +∞.
_INVERSE_DIGAMMA_CROSSOVER = -2.22

# Per constructor. A family holds its reference point, which may be large.
_MAX_CACHED_FAMILIES = 16

# Tests elementwise for a non-negative integer.
is_count = Counts().contains_point


def cache_family[**P](constructor: Callable[P, Family]) -> Callable[P, Family]:
    """Reuses the families of a constructor that takes only sizes, so that calling it is cheap."""
    call_cached: Callable[..., Family] = functools.lru_cache(_MAX_CACHED_FAMILIES)(constructor)

    @functools.wraps(constructor)
    def get_family(*args: P.args, **kwargs: P.kwargs) -> Family:
        # Any other argument may be unhashable or invalid, which the constructor reports.
        is_cacheable = all(type(x) is int for x in (*args, *kwargs.values()))
        return (call_cached if is_cacheable else constructor)(*args, **kwargs)

    return get_family


def validate_known_scalar(value: ArrayInput, name: str, lower_bound: float = 0.0) -> AnyArray:
    """Converts a constructor's scalar parameter to floating point, as ``convert_known_array``.

    Args:
        value: The parameter. If it is traced, only its shape is checked.
        name: The parameter's name, for error messages.
        lower_bound: The exclusive lower bound, 0 or −inf.

    Raises:
        ValueError: If ``value`` is not a finite scalar above ``lower_bound``.
    """
    array = convert_known_array(value, name)
    if array.shape != ():
        raise ValueError(
            f"`{name}` must have shape (), not {array.shape}. For a batch, use `jax.vmap`."
        )
    if not is_tracer(array) and not lower_bound < float(np.asarray(array)) < np.inf:
        requirement = "positive and finite" if lower_bound == 0 else "finite"
        raise ValueError(f"`{name}` must be {requirement}, but is {array}.")
    return array


def convert_known_array(value: ArrayInput, name: str) -> AnyArray:
    """Converts a constructor's real parameter to the floating-point leaf of its family.

    A JAX array stays one, so that it has the same type before and after training. Anything else is
    copied to NumPy float64, which is not rounded while x64 is disabled.
    """
    if isinstance(value, ConstantArray):
        return value
    array = as_array(value, name)
    if isinstance(array, Array) and jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return array.astype(float) if is_tracer(array) else np.array(array, np.float64)[()]


def bind_parameter_check(
    log_partition: ArrayFn, parameter: AnyArray, lower_bound: float = 0.0
) -> ArrayFn:
    """Returns a ψ that is NaN unless ``lower_bound`` < ``parameter`` < inf.

    A constructor cannot check a parameter that is traced, or that an optimizer changes later.
    """
    if isinstance(parameter, ConstantArray):
        return log_partition
    return Partial(_mask_log_partition, log_partition, parameter, mark_constant(lower_bound))


def _mask_log_partition(
    log_partition: ArrayFn, parameter: Array, lower_bound: Array, theta: Array
) -> Array:
    is_valid = (lower_bound < parameter) & (parameter < np.inf)
    # A factor of NaN, unlike a selected NaN, makes the derivatives NaN too.
    return log_partition(theta) * jnp.where(is_valid, 1, np.nan)


def select_given_param(**alternatives: Array | None) -> tuple[str, Array]:
    """Returns the name and value of the only one of ``alternatives`` that is not None.

    Raises:
        TypeError: If none or several are given.
    """
    given = [(name, value) for name, value in alternatives.items() if value is not None]
    if len(given) != 1:
        given_names = [name for name, _ in given]
        raise TypeError(f"Pass exactly one of {list(alternatives)}, not {given_names}.")
    return given[0]


def scale_log_partition(count: Array, log_partition: ArrayFn, theta: Array) -> Array:
    """Computes ψ for a sum of ``count`` independent observations; NaN unless ``count`` > 0."""
    return mask_nonpositive(count) * log_partition(theta)


def build_shift_recentering(mean: Array, multiply_mean: ArrayFn) -> Recentering:
    """Returns the recentering x → x − ``mean`` for a normal family whose θ starts with Λμ.

    Args:
        mean: The vector to subtract, with the shape of an observation.
        multiply_mean: Maps θ to its precision matrix Λ times the flattened ``mean``.
    """

    def shift_theta(theta: Array, sign: int) -> Array:
        linear = theta[: mean.size] + sign * multiply_mean(theta)
        return jnp.concatenate([linear, theta[mean.size :]])

    return Recentering(
        observation=lambda x: x - mean,
        forward=lambda theta: shift_theta(theta, sign=-1),
        backward=lambda theta: shift_theta(theta, sign=1),
    )


@mark_window_function
def compute_count_statistics(x: Array) -> Array:
    """Returns t(x) = x."""
    return jnp.atleast_1d(x)


def mask_outside_support(in_support: Array, log_base_measure: Numeric = 0.0) -> Array:
    """Returns ``log_base_measure`` where ``in_support`` is true, and −inf elsewhere."""
    return jnp.where(mark_support_mask(in_support), log_base_measure, -jnp.inf)


def mask_nonpositive(x: Array) -> Array:
    """Returns ``x`` where it is positive, and NaN elsewhere."""
    return jnp.where(x > 0, x, jnp.nan)


def compute_negative_mean_log_sum(theta: Array, eta: Array) -> Array:
    """Computes E[log h] = −Σ E[log xᵢ] for a beta or Dirichlet distribution.

    That is −Σ ηᵢ, but the derivative of this form is far cheaper than the Hessian of ψ.
    """
    return theta.size * lgamma(sum_vector(theta), 1) - sum_vector(lgamma(theta, 1))


def is_in_simplex(x: Array) -> Array:
    """Returns whether the entries of ``x`` are positive and sum to 1 within the tolerance."""
    return (x > 0).all() & (jnp.abs(x.sum() - 1) <= _SUM_TOLERANCE)


def safe_log(x: Array) -> Array:
    """Computes log x. At x = 0 the value is the mask −inf and the gradient is 0."""
    return jnp.where(x == 0, -jnp.inf, log(jnp.where(x == 0, 1, x)))


def logit(probs: Array) -> Array:
    """Computes log(p / (1 − p)). At p = 0 and p = 1 the value is ∓inf and the gradient is 0."""
    is_endpoint = (probs == 0) | (probs == 1)
    p = jnp.where(is_endpoint, 0.5, probs)
    # Near ½, log p − log(1 − p) cancels, so it is computed from 2p − 1, which is exact there.
    central_p = jnp.where(jnp.clip(p, 0.25, 0.75) == p, p, 0.5)
    central_logit = log1p((2 * central_p - 1) / (1 - central_p))
    finite_logit = jnp.where(central_p == p, central_logit, log(p) - log1p(-p))
    return jnp.where(is_endpoint, jnp.where(probs == 0, -jnp.inf, jnp.inf), finite_logit)


def approximate_inverse_digamma(y: Array) -> Array:
    """Applies Minka's approximation ("Estimating a Dirichlet distribution") and a Newton step."""
    x = jnp.where(y > _INVERSE_DIGAMMA_CROSSOVER, jnp.exp(y) + 0.5, -1 / (y + jnp.euler_gamma))
    return x - (lgamma(x, 1) - y) / lgamma(x, 2)


def guess_concentrations(eta: Array) -> Array:
    """Approximates the α of a beta or Dirichlet distribution from ``eta`` = E[log x].

    With digamma(α) ≈ log(α − ½), the k geometric means exp(ηᵢ) sum to 1 − (k − 1) / (2 Σα − 1).
    That gives digamma(Σα), and then digamma(αᵢ) = ηᵢ + digamma(Σα).
    """
    shifted_total = 0.5 * (eta.size - 1) / (1 - jnp.exp(eta).sum())  # Σα − ½.
    return approximate_inverse_digamma(eta + log(shifted_total))
