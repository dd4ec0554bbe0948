"""Samplers in the working precision, which ``jax.random`` lacks or rounds to float32."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from infogeo_jax._jax.control_flow import reduce_any_across_vmap
from infogeo_jax._jax.masked_autodiff import replace_value
from infogeo_jax._jax.types import PRNGKey, Shape
from infogeo_jax.numerics.special.elementary import log, log1p
from infogeo_jax.numerics.special.gamma import lgamma
from infogeo_jax.numerics.special.logits import logsumexp

# Each proposal is accepted with probability above 1/2, so all fail with probability below 2⁻²⁰⁰.
_MAX_PROPOSALS = 200
# Up to this many masses, comparing with all of them is faster than a binary search.
_MAX_LINEAR_SEARCH_SIZE = 32
# Hörmann's rejection sampler is valid only from this Poisson rate on.
_MIN_REJECTION_RATE = 10
# Below that rate, the Poisson mass beyond this many terms is less than a rounding error.
_INVERSION_TERM_COUNT = 6 * _MIN_REJECTION_RATE
# Above this count, the terms that Stirling's formula omits are less than 3e-15.
_MIN_STIRLING_COUNT = 1e4
# Above this gamma shape, JAX truncates its series for the derivative of a sample too early.
_MAX_SERIES_SHAPE = 1e4


def sample_uniform(key: PRNGKey, dtype: DTypeLike, shape: Shape = ()) -> Array:
    """Samples uniformly from the open interval (0, 1), so that the logarithm is finite."""
    return jnp.maximum(jax.random.uniform(key, shape, dtype), np.finfo(dtype).eps / 4)


def sample_index(u: Array, masses: Array) -> Array:
    """Returns the first index at which the normalized cumulative sum of ``masses`` reaches ``u``.

    Args:
        u: Uniform samples in (0, 1), of any shape.
        masses: Unnormalized probabilities, shape ``(n,)``. An index of mass 0 is never returned.
    """
    cumulative = jnp.cumsum(masses)
    # A parallel prefix sum can increase by a rounding error at an entry whose mass is 0.
    cumulative = lax.cummax(jnp.where(masses > 0, cumulative, 0))
    method = "compare_all" if masses.size <= _MAX_LINEAR_SEARCH_SIZE else "scan"
    return jnp.searchsorted(cumulative, u * cumulative[-1], side="left", method=method)


class _RejectionState(NamedTuple):
    """The loop state of ``_sample_by_rejection``."""

    proposal_count: Array
    has_sample: Array
    sample: Array


def _sample_by_rejection(
    key: PRNGKey, sample_proposal: Callable[[PRNGKey], tuple[Array, Array]], like: Array
) -> Array:
    """Returns the first accepted proposal for each entry, with zero derivative.

    Args:
        key: The PRNG key.
        sample_proposal: Maps a key to proposals and to whether each is accepted. It must accept
            where its parameters are NaN, or the whole batch runs for ``_MAX_PROPOSALS`` steps.
        like: An array with the shape and dtype of the result.
    """

    def should_continue(state: _RejectionState) -> Array:
        return reduce_any_across_vmap(~state.has_sample) & (state.proposal_count < _MAX_PROPOSALS)

    def try_proposal(state: _RejectionState) -> _RejectionState:
        proposal_key = jax.random.fold_in(key, state.proposal_count)
        proposal, is_accepted = lax.stop_gradient(sample_proposal(proposal_key))
        return _RejectionState(
            proposal_count=state.proposal_count + 1,
            has_sample=state.has_sample | is_accepted,
            sample=jnp.where(~state.has_sample & is_accepted, proposal, state.sample),
        )

    initial_state = _RejectionState(
        proposal_count=jnp.int32(0),
        has_sample=jnp.zeros(like.shape, bool),
        sample=jnp.full_like(like, np.nan),
    )
    return lax.while_loop(should_continue, try_proposal, initial_state).sample


def sample_log_gamma(key: PRNGKey, shape: Array) -> Array:
    """Samples the logarithm of a gamma variate of rate 1, by Marsaglia and Tsang's method.

    Args:
        key: The PRNG key.
        shape: The distribution's shape parameters. Each entry gets one sample, which is
            differentiable in it by implicit reparameterization.
    """
    rejection_key, uniform_key = jax.random.split(key)
    # Gamma(a) is distributed as Gamma(a + 1) · U^(1/a), whose logarithm cannot underflow.
    shifted_shape = shape + 1
    d = lax.stop_gradient(shifted_shape) - 1 / 3

    def sample_proposal(key: PRNGKey) -> tuple[Array, Array]:
        u = sample_uniform(key, d.dtype, (2, *d.shape))
        z = jax.scipy.special.ndtri(u[0])
        w = z * lax.rsqrt(9 * d)
        log_acceptance = z**2 / 2 + d * (3 * log1p(w) - w * (3 + w * (3 + w)))
        proposal = d * (1 + w) ** 3
        is_accepted = (w > -1) & (log(u[1]) < log_acceptance)
        return proposal, is_accepted | ~jnp.isfinite(d)

    sample = _sample_by_rejection(rejection_key, sample_proposal, like=d)
    sample = _attach_shape_derivative(shifted_shape, sample)
    return log(sample) + log(sample_uniform(uniform_key, d.dtype, d.shape)) / shape


def _attach_shape_derivative(shape: Array, x: Array) -> Array:
    """Returns the gamma sample ``x``, with the derivative in ``shape`` that fixes its quantile."""
    constant_shape = lax.stop_gradient(shape)
    is_large = constant_shape > _MAX_SERIES_SHAPE
    derivative = lax.random_gamma_grad(
        jnp.where(is_large, 1, constant_shape), jnp.where(is_large, 1, x)
    )
    # Wilson and Hilferty's approximation: the cube root of x is normal, with the z-score below.
    # The error in the derivative is of order 1 / shape².
    deviation = jnp.cbrt(x / constant_shape) - 1 + 1 / (9 * constant_shape)
    z = deviation * jnp.sqrt(9 * constant_shape)
    approximate_quantile = shape * (1 - 1 / (9 * shape) + z * lax.rsqrt(9 * shape)) ** 3
    return replace_value(jnp.where(is_large, approximate_quantile, derivative * shape), x)


def sample_dirichlet(key: PRNGKey, concentration: Array) -> Array:
    """Samples one vector from a Dirichlet distribution. No entry underflows to 0."""
    log_gammas = sample_log_gamma(key, concentration)
    return exp_without_underflow(log_gammas - logsumexp(log_gammas))


def exp_without_underflow(x: Array) -> Array:
    """Computes eˣ, clipped to stay slightly above the smallest normal number of the dtype."""
    min_exponent = 0.99 * np.log(np.finfo(x.dtype).tiny).item()
    return jnp.exp(jnp.maximum(x, min_exponent))


class _InversionState(NamedTuple):
    """The loop state of the Poisson sampler for small rates."""

    probability: Array
    cumulative_probability: Array
    sample: Array


def sample_poisson(key: PRNGKey, rate: Array) -> Array:
    """Samples a Poisson count for a scalar ``rate``, as a float with zero derivative.

    A rate below ``_MIN_REJECTION_RATE`` uses inversion of the distribution function, and any other
    uses Hörmann's transformed rejection.
    """
    rate = lax.stop_gradient(rate)
    rejection_key, inversion_key = jax.random.split(key)
    u = sample_uniform(inversion_key, rate.dtype)

    def add_term(count: Array, state: _InversionState) -> _InversionState:
        probability = state.probability * (rate / (count + 1))
        return _InversionState(
            probability=probability,
            cumulative_probability=state.cumulative_probability + probability,
            sample=state.sample + (state.cumulative_probability < u),
        )

    zero_probability = jnp.exp(-rate)
    initial_state = _InversionState(zero_probability, zero_probability, sample=0 * u)
    inversion = lax.fori_loop(0, _INVERSION_TERM_COUNT, add_term, initial_state, unroll=20)

    # The numbers here and in `sample_proposal` are Hörmann's parameters for the envelope.
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def sample_proposal(key: PRNGKey) -> tuple[Array, Array]:
        u, v = sample_uniform(key, rate.dtype, (2,))
        tail_probability = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / tail_probability + b) * (u - 0.5) + rate + 0.43)
        log_threshold = log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / tail_probability**2 + b))
        is_accepted = (k >= 0) & (log_threshold <= _compute_poisson_log_prob(k, rate))
        needs_rejection = (rate >= _MIN_REJECTION_RATE) & (rate < np.inf)
        return k, is_accepted | ~needs_rejection

    return jnp.where(
        rate < _MIN_REJECTION_RATE,
        inversion.sample,
        _sample_by_rejection(rejection_key, sample_proposal, like=rate),
    )


def _compute_poisson_log_prob(k: Array, rate: Array) -> Array:
    """Computes log P(k), by Stirling's formula at a large ``k``, where the direct one cancels."""
    deviation = k - rate
    stirling = deviation - k * log1p(deviation / rate) - log(2 * np.pi * k) / 2 - 1 / (12 * k)
    return jnp.where(k > _MIN_STIRLING_COUNT, stirling, k * log(rate) - rate - lgamma(k + 1))
