"""Fit the density exp(θ₁x + θ₂x² + θ₃x³ + θ₄x⁴), which has no closed-form ψ, to bimodal data."""

import jax.numpy as jnp
import numpy as np

import infogeo_jax as ig

QUARTIC = ig.Family.from_statistics(
    lambda x: jnp.stack([x, x**2, x**3, x**4]), ig.Interval(), reference=[0.0, 0.0, 0.0, -1.0]
)


def simulate_data(sample_count: int = 2000) -> np.ndarray:
    """Samples from a mixture of two normals."""
    rng = np.random.default_rng(0)
    return rng.normal(rng.choice([-1.0, 1.2], sample_count, p=[0.4, 0.6]), 0.45)


if __name__ == "__main__":
    x = simulate_data()
    quartic_fit, normal_fit = ig.fit(QUARTIC, x).raise_if_failed(), ig.fit(ig.families.normal(), x)
    for power, (coefficient, variance) in enumerate(
        zip(quartic_fit.theta, jnp.diag(quartic_fit.covariance), strict=True), 1
    ):
        print(f"x^{power}: {coefficient:7.3f} +- {variance**0.5:.3f}")
    print(
        f"log-likelihood {quartic_fit.log_likelihood:.1f}, "
        f"normal fit {normal_fit.log_likelihood:.1f}"
    )
