"""Demo: a fit, a KL sweep, and training through a projection.

The data are Geissler's counts of boys among 12 children in 6,115 Saxon families.
"""

import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import infogeo_jax as ig

BOY_COUNTS = np.arange(13)
FREQUENCIES = np.array([3, 24, 104, 286, 670, 1033, 1343, 1112, 829, 478, 181, 45, 7])
STATISTICS = np.array([[k, math.log(math.comb(12, k))] for k in range(13)])

# The binomial distributions are the subfamily with theta[1] = 1.
saxony = ig.Family(
    lambda theta: ig.special.logsumexp(STATISTICS @ theta),
    reference=[0.0, 1.0],
    sufficient_statistics=lambda k: jnp.asarray(STATISTICS)[k],
)


def fit_family() -> Array:
    """Fits ``saxony`` and its binomial subfamily, prints the comparison, and returns θ."""
    # Typed as Any because `covariance` and `log_likelihood` are optional, but `fit` sets both.
    full_fit: Any = ig.fit(saxony, BOY_COUNTS, FREQUENCIES).raise_if_failed()
    subfamily = ig.NaturalAffine([[1.0], [0.0]], offset=[0.0, 1.0])
    binomial_fit: Any = ig.fit(saxony, BOY_COUNTS, FREQUENCIES, subfamily).raise_if_failed()
    standard_errors = jnp.sqrt(jnp.diagonal(full_fit.covariance))
    improvement = full_fit.log_likelihood - binomial_fit.log_likelihood
    print("1. A custom family, t(k) = (k, log C(12, k)), fitted to boys in Saxon families")
    print("   theta = ({:.4f}, {:.4f})".format(*full_fit.theta))
    print("   standard errors = ({:.4f}, {:.4f})".format(*standard_errors))
    print(f"   log-likelihood {full_fit.log_likelihood:.2f}, {improvement:.2f} above the binomial")
    return full_fit.theta


def evaluate_kl_grid(theta: Array) -> None:
    """Times the KL from ``theta`` to a million grid points, and prints its range."""
    axes = jnp.linspace(-0.2, 0.3, 1000), jnp.linspace(0.5, 1.2, 1000)
    grid = jnp.stack(jnp.meshgrid(*axes), -1).reshape(-1, 2)
    ig.kl_divergence(saxony, theta, grid).block_until_ready()  # The first call compiles.
    start = time.perf_counter()
    divergences = ig.kl_divergence(saxony, theta, grid).block_until_ready()
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"2. The KL from that fit to {len(grid):,} grid points, in {milliseconds:.0f} ms")
    print(f"   from {divergences.min():.1e} to {divergences.max():.2f} nats")
    print("   minimum at theta = ({:.3f}, {:.3f})".format(*grid[divergences.argmin()]))


def train_logits() -> None:
    """Trains categorical logits through a mean constraint, and prints the loss."""
    family = ig.families.categorical(13)
    mean_constraint = ig.MeanConstraints(BOY_COUNTS[None], [6.0])
    optimizer = optax.adam(0.2)

    def compute_loss(logits: Array) -> tuple[Array, Array]:
        theta = ig.e_project(family, logits, mean_constraint).theta
        return -ig.log_prob(family, theta, BOY_COUNTS) @ (FREQUENCIES / FREQUENCIES.sum()), theta

    @jax.jit
    def update_logits(
        logits: optax.Params, opt_state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState, Array, Array]:
        (loss, theta), grads = jax.value_and_grad(compute_loss, has_aux=True)(logits)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(logits, updates), opt_state, loss, theta

    print("3. Training 13 logits on the counts, through a projection that fixes the mean at 6")
    logits = jnp.zeros(13)
    opt_state = optimizer.init(logits)
    for step_index in range(101):
        logits, opt_state, loss, theta = update_logits(logits, opt_state)
        if step_index in (0, 3, 10, 30, 100):
            mean = ig.to_mean(family, theta) @ BOY_COUNTS
            print(f"   step {step_index:3d}   loss {loss:.4f}   mean {mean:.5f}")


if __name__ == "__main__":
    evaluate_kl_grid(fit_family())
    train_logits()
