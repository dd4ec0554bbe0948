"""Divergences and their gradients in q, in float64 NumPy forms that stay accurate for close pairs.

Each function takes two dicts of standard parameters, whose leading axes broadcast.
"""

import math

import numpy as np
from scipy import special

type Params = dict[str, np.ndarray]
# The divergence, and its gradient with respect to each parameter of q.
type Reference = tuple[np.ndarray, Params]

# Within this relative step, the Taylor series of log Γ reaches rounding error at the order below.
_MAX_SERIES_STEP = 0.07
_SERIES_ORDER = 14


def _compute_lgamma_remainder(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Computes log Γ(end) − log Γ(start) − digamma(start) · (end − start)."""
    step = end - start
    series = sum(
        special.polygamma(order - 1, start) * step**order / math.factorial(order)
        for order in range(2, _SERIES_ORDER + 1)
    )
    direct = special.gammaln(end) - special.gammaln(start) - special.digamma(start) * step
    return np.where(np.abs(step) < _MAX_SERIES_STEP * start, series, direct)


def compute_gamma_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between gamma distributions."""
    shape_p, shape_q = p["concentration"], q["concentration"]
    rate_step = (q["rate"] - p["rate"]) / p["rate"]
    log_ratio = np.log1p(rate_step)
    value = _compute_lgamma_remainder(shape_p, shape_q) + shape_p * (rate_step - log_ratio)
    return value - (shape_q - shape_p) * log_ratio, {
        "concentration": special.digamma(shape_q) - special.digamma(shape_p) - log_ratio,
        "rate": shape_p / p["rate"] - shape_q / q["rate"],
    }


def compute_dirichlet_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between Dirichlet distributions."""
    a, b = p["concentration"], q["concentration"]
    value = _compute_lgamma_remainder(a, b).sum(-1) - _compute_lgamma_remainder(
        a.sum(-1), b.sum(-1)
    )
    eta_p, eta_q = (special.digamma(x) - special.digamma(x.sum(-1, keepdims=True)) for x in (a, b))
    return value, {"concentration": eta_q - eta_p}


def compute_beta_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between beta distributions."""
    value, gradient = compute_dirichlet_kl(
        *({"concentration": np.stack(list(x.values()), -1)} for x in (p, q))
    )
    return value, dict(zip(q, np.moveaxis(gradient["concentration"], -1, 0), strict=True))


def compute_normal_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between univariate normal distributions."""
    shift = (p["loc"] - q["loc"]) / q["scale"]
    excess = (p["scale"] - q["scale"]) / q["scale"]
    return (shift**2 + excess**2) / 2 + (excess - np.log1p(excess)), {
        "loc": -shift / q["scale"],
        "scale": -(shift**2 + excess * (2 + excess)) / q["scale"],
    }


def compute_diagonal_normal_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between normal distributions that are independent along the last axis."""
    values, gradient = compute_normal_kl(p, q)
    return values.sum(-1), gradient


def compute_multivariate_normal_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between multivariate normal distributions, from their Cholesky factors."""
    inverse = np.linalg.inv(q["scale_tril"])
    shift = inverse @ (p["loc"] - q["loc"])[..., None]
    excess = inverse @ (p["scale_tril"] - q["scale_tril"])
    diagonal = np.diagonal(excess, axis1=-2, axis2=-1)
    squares = (shift**2).sum((-2, -1)) + (excess**2).sum((-2, -1))
    covariance_excess = excess + excess.mT + excess @ excess.mT + shift @ shift.mT
    return squares / 2 + (diagonal - np.log1p(diagonal)).sum(-1), {
        "loc": -(inverse.mT @ shift)[..., 0],
        "scale_tril": -np.tril(inverse.mT @ covariance_excess),
    }


def _compute_log_ratios(p: Params, q: Params) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probabilities of p and the logs of q's ratios to them, 0 at a common mask."""
    log_p, log_q = (special.log_softmax(x["logits"], -1) for x in (p, q))
    is_masked = np.isinf(log_p)
    return np.exp(log_p), np.where(is_masked, 0, log_q - np.where(is_masked, 0, log_p))


def _center_gradient(gradient: np.ndarray, probs: np.ndarray) -> Params:
    """Makes ``gradient`` sum to 0, which recovers its entry for a probability that rounds to 1."""
    return {"logits": gradient - probs * gradient.sum(-1, keepdims=True)}


def compute_categorical_kl(p: Params, q: Params) -> Reference:
    """Computes the KL between categorical distributions with the same masks."""
    probs, log_ratios = _compute_log_ratios(p, q)
    value = (probs * (np.expm1(log_ratios) - log_ratios)).sum(-1)
    return value, _center_gradient(probs * np.expm1(log_ratios), probs)


def compute_categorical_jensen_shannon(p: Params, q: Params) -> Reference:
    """Computes the Jensen–Shannon divergence between categorical distributions."""
    value = 0
    for probs, log_ratios in [_compute_log_ratios(p, q), _compute_log_ratios(q, p)]:
        mixture_excess = np.expm1(log_ratios) / 2
        value += (probs * (mixture_excess - np.log1p(mixture_excess))).sum(-1) / 2
    return value, _center_gradient(-probs * np.log1p(mixture_excess) / 2, probs)
