"""The binomial family."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax import special
from infogeo_jax._jax.arrays import is_tracer
from infogeo_jax._jax.types import ArrayFn, ArrayInput, PRNGKey
from infogeo_jax.core.count_window import mark_window_function
from infogeo_jax.core.family import Family
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.supports import Classes, Counts
from infogeo_jax.core.weights import mark_constant
from infogeo_jax.families._common import (
    compute_count_statistics,
    is_count,
    logit,
    mask_outside_support,
    scale_log_partition,
    validate_known_scalar,
)
from infogeo_jax.families.bernoulli import bernoulli

# With more outcomes, an expectation uses the adaptive summation of `Counts`, which locates the
# probability mass, instead of a sum over all outcomes.
_MAX_ENUMERATED_OUTCOMES = 1024


def binomial(total_count: ArrayInput) -> Family:
    """Returns the binomial family, of the number of successes in ``total_count`` trials.

    - Support: x in {0, 1, …, ``total_count``}.
    - Sufficient statistics: t(x) = x.
    - Natural parameters: θ = log(p / (1 − p)), the logit of the success probability p.
    - Domain: any real θ. The masks −inf and +inf give p = 0 and p = 1, but +inf is outside the
      domain if ``total_count`` is traced.
    - Standard parameters: ``probs``, shape ``()``. ``from_params`` takes exactly one of ``probs``
      and ``logits``.

    Args:
        total_count: The number of trials, a positive integer of shape ``()``. It may be traced; an
            invalid traced value makes results NaN.

    Returns:
        A ``Family`` of dimension 1 with scalar observations. Its ``from_params`` returns NaN where
        ``probs`` is outside [0, 1], or is 1 with a traced ``total_count``.

    Raises:
        ValueError: If ``total_count`` is not a scalar, or is concrete and not a positive integer.

    Examples:
        >>> print(ig.families.binomial(10).from_params(probs=0.5))
        [0.]
    """
    count = validate_known_scalar(total_count, "total_count")
    if is_tracer(count):
        # The boundary is static, so a traced count cannot be its upper limit.
        max_outcome = math.inf
    elif count % 1:
        raise ValueError(f"`total_count` must be an integer, but is {count}.")
    else:
        max_outcome = int(count)
        count = mark_constant(float(count))
    is_enumerable = max_outcome < _MAX_ENUMERATED_OUTCOMES
    trial = bernoulli()
    return trial.replace(
        log_partition=Partial(sum_trial_log_partitions, count, trial.log_partition),
        sufficient_statistics=Partial(compute_count_statistics),
        log_base_measure=Partial(_compute_log_base_measure, count),
        support=Classes(int(max_outcome) + 1) if is_enumerable else Counts(),
        sampler=Partial(_sample_observation, count),
        guess=Partial(_guess_theta, count),
        boundary=(0, max_outcome),
        recenter=Partial(_build_recentering, count, trial),
        known={"total_count": count},
        name="binomial(total_count)" if max_outcome == math.inf else f"binomial({max_outcome})",
        check_reference=False,
    )


def sum_trial_log_partitions(total_count: Array, log_partition: ArrayFn, theta: Array) -> Array:
    """Computes ψ for ``total_count`` trials; NaN unless that is a positive integer."""
    count = jnp.where(is_count(jnp.asarray(total_count)), total_count, jnp.nan)
    return scale_log_partition(count, log_partition, theta)


@mark_window_function
def _compute_log_base_measure(total_count: Array, x: Array) -> Array:
    """Computes the log binomial coefficient, which is exactly 0 at x = 0 and ``total_count``."""
    log_coefficient = -jnp.log1p(total_count) - special.log_beta(x + 1, total_count - x + 1)
    in_support = is_count(x) & (x <= total_count)
    is_extreme = (x == 0) | (x == total_count)
    return mask_outside_support(in_support, jnp.where(is_extreme, 0, log_coefficient))


def _sample_observation(total_count: Array, key: PRNGKey, theta: Array) -> Array:
    """Samples the count of the less probable outcome, whose probability does not round to 1."""
    total_count, logits = lax.stop_gradient((total_count, theta[0]))
    min_probability = jax.nn.sigmoid(-jnp.abs(logits))
    count = jax.random.binomial(key, total_count, min_probability, dtype=theta.dtype)
    return jnp.where(logits > 0, total_count - count, count)


def _guess_theta(total_count: Array, eta: Array) -> Array:
    return logit(eta / total_count)


def _build_recentering(total_count: Array, trial: Family, eta: Array) -> Recentering:
    """Swaps successes and failures where the Bernoulli family ``trial`` does."""
    is_reflected = eta[0] / total_count > 0.5
    recentering = trial.get_recentering(eta / total_count)
    return recentering._replace(observation=lambda x: jnp.where(is_reflected, total_count - x, x))
