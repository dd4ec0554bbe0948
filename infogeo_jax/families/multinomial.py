"""The multinomial family."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import ArrayInput, PRNGKey
from infogeo_jax.compiler.remainders.expansion import Expansion
from infogeo_jax.compiler.remainders.interpreter import expand_function
from infogeo_jax.core import domain
from infogeo_jax.core.count_window import discretize_counts
from infogeo_jax.core.entropies import attach_entropy_rule
from infogeo_jax.core.family import Family
from infogeo_jax.families._common import is_count, logit, mask_outside_support
from infogeo_jax.families.binomial import binomial, sum_trial_log_partitions
from infogeo_jax.families.categorical import categorical
from infogeo_jax.numerics.reductions import dot
from infogeo_jax.numerics.special.elementary import evaluate_polynomial, log, log1p
from infogeo_jax.numerics.special.gamma import lgamma
from infogeo_jax.numerics.special.logits import softmax
from infogeo_jax.numerics.special.stirling import compute_digamma_excess, compute_lgamma_excess

# The Taylor coefficients of ((1 + r) log(1 + r) − r) / r², which suffice for |r| up to the
# reciprocal of the count below.
_DEVIANCE_COEFFICIENTS = [(-1) ** k / (k * (k - 1)) for k in range(2, 10)]
_MIN_SERIES_COUNT = 100


def multinomial(k: int, total_count: ArrayInput) -> Family:
    """Returns the multinomial family, of the counts of k classes in ``total_count`` trials.

    - Support: vectors of k non-negative integers that sum to ``total_count``.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ is the k logits. Adding a constant to all of them gives the same
      distribution.
    - Domain: any real θ. All but one logit may be the mask −inf, which excludes that class.
    - Standard parameters: ``probs``, shape ``(k,)``. ``from_params`` takes exactly one of ``probs``
      and ``logits``, and ``probs`` need not sum to 1.

    Args:
        k: The number of classes, a Python or NumPy integer.
        total_count: The number of trials, a positive integer of shape ``()``. It may be traced; an
            invalid traced value makes results NaN.

    Returns:
        A ``Family`` of dimension k with observations of shape ``(k,)``. Its ``from_params`` returns
        NaN where a probability is negative or all are 0.

    Raises:
        ValueError: If ``k`` is not an integer of at least 1, or if ``total_count`` is not a scalar,
            or is concrete and not a positive integer.

    Examples:
        >>> print(ig.families.multinomial(2, total_count=10).from_params(probs=[1.0, 0.0]))
        [  0. -inf]
    """
    trial = categorical(k)
    marginal = binomial(total_count)
    count = marginal.known["total_count"]
    return trial.replace(
        log_partition=Partial(sum_trial_log_partitions, count, trial.log_partition),
        sufficient_statistics=jnp.asarray,
        log_base_measure=Partial(_compute_log_base_measure, count),
        event_shape=(k,),
        support=None,
        expected_log_base_measure=Partial(_compute_expected_log_base_measure, count, marginal),
        sampler=Partial(_sample_observation, count),
        known=marginal.known,
        name=marginal.name.replace("binomial(", f"multinomial({k}, "),
        check_reference=False,
    )


def _compute_log_base_measure(total_count: Array, x: Array) -> Array:
    log_coefficient = special.lgamma(total_count + 1) - special.lgamma(x + 1).sum()
    return mask_outside_support(is_count(x).all() & (x.sum() == total_count), log_coefficient)


def _compute_factorial_excess(count: Array) -> Array:
    """Computes log n! − n log n + n for the integer n = ``count``."""
    positive = jnp.maximum(count, 1)
    return jnp.where(count > 0, compute_lgamma_excess(positive) + log(positive), 0)


def _compute_class_term(
    total_count: Array, marginal: Family, is_complement: Array, mean: Array
) -> Array:
    """Computes E[log x!] − m log m + m for the count x of one class, whose mean is m.

    Args:
        total_count: The number of trials N.
        marginal: The binomial family of N trials.
        is_complement: Whether ``mean`` is that of N − x. The term of N itself is then subtracted.
        mean: The mean of x or of N − x.
    """
    # Both functions are expanded about an integer next to m, so that their large terms drop out.
    floor = jnp.floor(lax.stop_gradient(mean))
    sign = jnp.where(is_complement, -1, 1)
    origin = lax.stop_gradient(jnp.where(is_complement, total_count - floor, floor))

    marginal_theta = domain.replace_infinities(marginal, logit(mean / total_count)[None])
    window = discretize_counts(marginal, marginal_theta)
    steps = sign * (window.points - floor)
    # Rounding θ moves the mean of the window, and both terms must have the same mean.
    offset = replace_value(sign * mean, window.probabilities @ steps)
    pair = Expansion.from_pair(jnp.full_like(steps, origin + 1), origin + 1 + steps, steps)
    remainders = expand_function(lgamma, lax.stop_gradient(pair)).remainder

    positive = jnp.maximum(origin, 1)
    slope = jnp.where(origin > 0, compute_digamma_excess(positive) + 1 / positive, -np.euler_gamma)
    class_mean = jnp.where(origin + offset > 0, origin + offset, 1)
    ratio = offset / positive
    log_ratio = jnp.where(origin > 0, log1p(ratio), log(class_mean))
    series = offset * ratio * evaluate_polynomial(ratio, _DEVIANCE_COEFFICIENTS)
    deviance = jnp.where(origin < _MIN_SERIES_COUNT, class_mean * log_ratio - offset, series)

    constant = _compute_factorial_excess(origin)
    constant -= jnp.where(is_complement, _compute_factorial_excess(total_count), 0)
    constant = jnp.where(floor == 0, 0, constant)  # XLA may round its two terms differently.
    return constant + slope * offset - deviance + window.probabilities @ remainders


def _sum_marginal_terms(total_count: Array, marginal: Family, theta: Array) -> Array:
    """Computes −E[log p] = Σ (E[log xᵢ!] − ηᵢ log ηᵢ) − (log N! − N log N), a sum over the classes.

    Each xᵢ is a member of the binomial family ``marginal``. The most probable class is represented
    by its complement N − xᵢ, and its term includes that of N, so that the two do not cancel.
    """
    eta = total_count * softmax(theta)
    is_most_probable = np.arange(eta.size) == jnp.argmax(eta)
    means = jnp.where(is_most_probable, jnp.where(is_most_probable, 0, eta).sum(), eta)
    compute_term = functools.partial(_compute_class_term, total_count, marginal)
    return jax.vmap(compute_term)(is_most_probable, means).sum()


@attach_entropy_rule(_sum_marginal_terms)
def _compute_expected_log_base_measure(
    total_count: Array, marginal: Family, theta: Array, eta: Array
) -> Array:
    intercept = total_count * special.logsumexp(theta) - dot(theta, eta)
    return intercept - _sum_marginal_terms(total_count, marginal, theta)


def _sample_observation(total_count: Array, key: PRNGKey, theta: Array) -> Array:
    total_count, probs = lax.stop_gradient((total_count, jax.nn.softmax(theta)))
    return jax.random.multinomial(key, total_count, probs, dtype=theta.dtype)
