"""Bayesian probit regression by expectation propagation, with all sites updated in parallel.

Each observation's likelihood is approximated by a normal factor (a site) in its linear predictor.
An iteration divides each site out of the posterior to get the cavity distribution, multiplies that
by the exact likelihood, and m-projects the tilted distribution onto the normal family.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

import infogeo_jax as ig

NORMAL = ig.families.normal()
DAMPING = 0.8


def compute_log_likelihood(score: jax.Array, sign: jax.Array) -> jax.Array:
    """Returns the probit log-likelihood of the label ``sign`` (±1) at the predictor ``score``."""
    return log_ndtr(sign * score)


def compute_posterior(features: jax.Array, sites: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the posterior mean and covariance of the weights, under a standard normal prior."""
    precision = jnp.eye(features.shape[1]) - 2 * features.T @ (sites[:, 1:] * features)
    covariance = jnp.linalg.inv(precision)
    return covariance @ features.T @ sites[:, 0], covariance


@jax.jit
def update_sites(features: jax.Array, signs: jax.Array, sites: jax.Array) -> jax.Array:
    """Runs one damped EP iteration. A site whose projection fails is left unchanged."""
    mean, covariance = compute_posterior(features, sites)
    variances = (features @ covariance * features).sum(1)
    cavities = NORMAL.from_params(loc=features @ mean, scale=variances**0.5) - sites
    projection = ig.m_project(NORMAL, ig.Tilted(cavities, compute_log_likelihood, (signs,)))
    site_updates = projection.theta - cavities - sites
    return sites + DAMPING * jnp.where(projection.converged[:, None], site_updates, 0)


def infer_posterior(
    features: jax.Array, signs: jax.Array, iteration_count: int = 15
) -> tuple[jax.Array, jax.Array]:
    """Runs EP from zero sites, and returns the posterior mean and covariance of the weights."""
    sites = jnp.zeros((len(signs), 2))
    for _ in range(iteration_count):
        sites = update_sites(features, signs, sites)
    return compute_posterior(features, sites)


def simulate_data(weights: list[float], row_count: int = 3000) -> tuple[jax.Array, jax.Array]:
    """Samples features and ±1 labels from the probit model with the given ``weights``."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(row_count, len(weights)))
    return jnp.asarray(features), jnp.sign(features @ weights + rng.normal(size=row_count))


if __name__ == "__main__":
    true_weights = [1.0, -0.5, 0.2]
    mean, covariance = infer_posterior(*simulate_data(true_weights))
    for true_weight, estimate, variance in zip(
        true_weights, mean, jnp.diag(covariance), strict=True
    ):
        print(f"{true_weight:5.2f} is estimated as {estimate:6.3f} ± {variance**0.5:.3f}")
