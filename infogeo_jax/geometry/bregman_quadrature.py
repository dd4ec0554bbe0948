"""The Bregman divergence of a ψ that contains a primitive with no remainder rule.

The direct formula ψ(q) − ψ(p) − ∇ψ(p)·(q − p) is fast, and accurate unless its terms cancel.
A bound on its rounding error flags the pairs where they do. Only those are recomputed, as

    ∫₀¹ (1 − s) Δᵀ ∇²ψ(p + sΔ) Δ ds,  Δ = q − p,

whose integrand is never negative. The derivatives have fallback paths of the same kind.

Throughout, ``psi`` is the closure-converted ψ and ``accuracy`` is the target relative error.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from infogeo_jax._jax.control_flow import (
    RECOMPUTE_SENTINEL,
    recompute_flagged,
    reduce_any_across_vmap,
)
from infogeo_jax.compiler.rounding_error import compute_term_magnitude
from infogeo_jax.core import domain
from infogeo_jax.geometry.potentials import bound_rounding_error
from infogeo_jax.numerics.derivatives import (
    apply_hessian,
    compute_gradient,
    compute_second_derivative,
    compute_value_and_gradient,
)
from infogeo_jax.numerics.quadrature.segment import (
    SegmentIntegral,
    integrate_near_constant,
    integrate_segment,
)
from infogeo_jax.numerics.reductions import (
    is_true_elementwise,
    reduce_elementwise,
    sum_each_term,
)

# More relative rounding noise than this in the integral means that the second derivative of ψ
# itself cancels. The integral is then rejected, unless the noise is negligible in nats.
_MAX_RELATIVE_NOISE = 1e-4
_NEGLIGIBLE_NOISE = 1e-12
# The error bound is conservative: the direct formula still has the documented accuracy where the
# bound exceeds the target by at most this factor.
_ERROR_BOUND_SLACK = 40
# Flagged pairs first try a five-node rule, in chunks of this many entries of p.
_FIVE_NODE_CHUNK_ENTRIES = 2**11
# A smaller batch does not amortize the time to compile the five-node rule.
_MIN_FIVE_NODE_BATCH_SIZE = 1024
# A fixed rule for the derivative in the parameters of ψ, since the adaptive one has no derivative.
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(8)


def _evaluate_direct_formula(psi: Partial, p: Array, q: Array) -> tuple[Array, Array]:
    """Returns ψ(q) − ψ(p) − ∇ψ(p)·(q − p), and a bound on its rounding error."""
    psi_p, eta_p = compute_value_and_gradient(psi, p)
    linear_term, linear_magnitude = sum_each_term(
        lambda eta, p, q: (eta * (q - p), jnp.abs(eta) * (jnp.abs(p) + jnp.abs(q))), eta_p, p, q
    )
    value = psi(q) - psi_p - linear_term
    magnitude = compute_term_magnitude(psi, p) + compute_term_magnitude(psi, q) + linear_magnitude
    return value, bound_rounding_error(magnitude)


def _integrate_hessian(
    psi: Partial, p: Array, q: Array, accuracy: float, *, is_divergence: bool, is_active: Array
) -> SegmentIntegral:
    """Integrates ∇²ψ from p to q, which gives KL(p‖q) if ``is_divergence``, else η(q) − η(p)."""
    p, q = domain.clip_to_surrogate(p), domain.clip_to_surrogate(q)
    contract_hessian = compute_second_derivative if is_divergence else apply_hessian

    def evaluate_integrand(theta: Array) -> Array:
        return jnp.atleast_1d(contract_hessian(psi, theta, q - p))

    tolerance = min(accuracy, np.finfo(p.dtype).eps ** 0.5)
    return integrate_segment(evaluate_integrand, p, q, tolerance, is_divergence, is_active)


def _is_peak_missed(integral: Array, direct_value: Array, direct_error: Array) -> Array:
    """Returns whether ``integral`` is far below what the direct formula guarantees.

    If p and q are both saturated, all of the curvature of ψ can lie between two quadrature nodes.
    """
    return integral < direct_value / 2 - 100 * direct_error


def _integrate_kl_five_nodes(psi: Partial, p: Array, q: Array, accuracy: float) -> Array:
    """Returns KL(p‖q) if the integrand is nearly constant, and otherwise ``RECOMPUTE_SENTINEL``."""
    clipped_p, clipped_q = domain.clip_to_surrogate(p), domain.clip_to_surrogate(q)

    def evaluate_integrand(theta: Array) -> Array:
        return compute_second_derivative(psi, theta, clipped_q - clipped_p)

    value, is_accurate = integrate_near_constant(evaluate_integrand, clipped_p, clipped_q, accuracy)
    is_peak_missed = _is_peak_missed(value, *_evaluate_direct_formula(psi, p, q))
    return jnp.where(is_accurate & ~is_peak_missed, value, RECOMPUTE_SENTINEL)


def _integrate_kl_adaptive(psi: Partial, p: Array, q: Array, accuracy: float) -> Array:
    """Computes KL(p‖q) by adaptive quadrature where the direct formula cancels.

    The result has no derivative. It is NaN if neither method is accurate enough.
    """
    direct_value, direct_error = _evaluate_direct_formula(psi, p, q)
    is_direct_accurate = accuracy * direct_value >= direct_error
    is_active = ~is_direct_accurate & ~is_true_elementwise(jnp.equal, p, q)
    (value,), noise, converged = _integrate_hessian(
        psi, p, q, accuracy, is_divergence=True, is_active=is_active
    )
    max_noise = jnp.maximum(max(_MAX_RELATIVE_NOISE, accuracy) * value, _NEGLIGIBLE_NOISE)
    is_peak_missed = _is_peak_missed(value, direct_value, direct_error)
    is_integral_used = ~is_direct_accurate & converged & (noise <= max_noise) & ~is_peak_missed
    is_direct_acceptable = direct_error <= _ERROR_BOUND_SLACK * accuracy * direct_value
    fallback = jnp.where(is_direct_acceptable, direct_value, jnp.nan)
    return jnp.where(is_integral_used, jnp.maximum(value, 0), fallback)


def compute_divergence(
    psi: Partial, p: Array, q: Array, accuracy: float, is_active: Array
) -> Array:
    """Computes KL(p‖q), without a derivative. It is 0 unless ``is_active``."""
    is_active &= ~is_true_elementwise(jnp.equal, p, q)
    value, error = _evaluate_direct_formula(psi, p, q)
    value = jnp.where(is_active, jnp.where(accuracy * value >= error, value, RECOMPUTE_SENTINEL), 0)
    if p.size <= _FIVE_NODE_CHUNK_ENTRIES:
        value = recompute_flagged(
            value,
            functools.partial(_integrate_kl_five_nodes, accuracy=accuracy),
            psi,
            p,
            q,
            chunk_size=_FIVE_NODE_CHUNK_ENTRIES // p.size,
            min_batch_size=_MIN_FIVE_NODE_BATCH_SIZE,
        )
    integrate_kl = functools.partial(_integrate_kl_adaptive, accuracy=accuracy)
    return recompute_flagged(value, integrate_kl, psi, p, q)


def _subtract_means(psi: Partial, p: Array, q: Array) -> tuple[Array, Array]:
    """Returns η(q) − η(p) by direct subtraction, and a bound on its rounding error."""
    eta_p = compute_gradient(psi, p)
    error = bound_rounding_error(2 * reduce_elementwise(jnp.abs, eta_p, combine="max"))
    return compute_gradient(psi, q) - eta_p, error


def compute_mean_difference(psi: Partial, p: Array, q: Array, accuracy: float) -> Array:
    """Computes η(q) − η(p), by quadrature where it cancels. The result has no derivative."""

    def integrate_difference(psi: Partial, p: Array, q: Array) -> Array:
        difference, error = _subtract_means(psi, p, q)
        integral = _integrate_hessian(
            psi, p, q, accuracy, is_divergence=False, is_active=jnp.asarray(True)
        )
        return jnp.where(integral.converged & (integral.noise < error), integral.value, difference)

    difference, error = _subtract_means(psi, p, q)
    is_inaccurate = accuracy * reduce_elementwise(jnp.abs, difference, combine="max") < error
    has_cancellation = is_inaccurate & ~is_true_elementwise(jnp.equal, p, q)
    flagged = jnp.where(has_cancellation, RECOMPUTE_SENTINEL, difference)
    return recompute_flagged(flagged, integrate_difference, psi, p, q)


def compute_psi_tangent(
    psi: Partial, psi_dot: Partial, p: Array, q: Array, accuracy: float
) -> Array:
    """Computes the derivative of KL(p‖q) along ``psi_dot``, a tangent of the leaves of ``psi``."""
    value, error = lax.stop_gradient(_evaluate_direct_formula(psi, p, q))
    has_cancellation = (accuracy * value < error) & ~is_true_elementwise(jnp.equal, p, q)

    def differentiate_direct_formula(psi_dot: Partial) -> Array:
        return jax.jvp(lambda psi: _evaluate_direct_formula(psi, p, q)[0], (psi,), (psi_dot,))[1]

    def differentiate_gauss_rule(psi_dot: Partial) -> Array:
        # The derivative of the fixed rule is used only where its value matches the divergence.
        delta = jnp.where(has_cancellation, q - p, 0)
        s = ((1 + _GAUSS_NODES) / 2).astype(p.dtype)

        def apply_gauss_rule(psi: Partial) -> Array:
            curvatures = jax.vmap(lambda s: compute_second_derivative(psi, p + s * delta, delta))(s)
            return ((1 - s) * _GAUSS_WEIGHTS.astype(p.dtype) / 2) @ curvatures

        estimate, tangent = jax.jvp(apply_gauss_rule, (psi,), (psi_dot,))
        constants = lax.stop_gradient((psi, p, q))
        kl = compute_divergence(*constants, accuracy, is_active=has_cancellation)
        is_rule_used = has_cancellation & (jnp.abs(estimate - kl) <= accuracy * kl)
        return jnp.where(is_rule_used, tangent, differentiate_direct_formula(psi_dot))

    return lax.cond(
        reduce_any_across_vmap(has_cancellation),
        differentiate_gauss_rule,
        differentiate_direct_formula,
        psi_dot,
    )
