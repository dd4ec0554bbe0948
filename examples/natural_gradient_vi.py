"""Variational inference for a logistic regression in 20 dimensions: natural gradient and Adam.

Both minimize the same estimate of the negative evidence lower bound (ELBO) over full-covariance
normals. Adam uses the standard parameters, a mean and a Cholesky factor, on which it performs
better than on θ.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import infogeo_jax as ig

DIM, ROW_COUNT, SAMPLE_COUNT = 20, 300, 256
LOSS_TOLERANCE = 0.1  # In nats: a run has converged once its loss is this close to the minimum.
NORMAL = ig.families.multivariate_normal(DIM)
PRIOR = NORMAL.reference
Carry = tuple[optax.Params, optax.OptState]

_rng = np.random.default_rng(0)
_features = _rng.normal(size=(ROW_COUNT, DIM)) @ (np.eye(DIM) + 0.5)
_scores = _features @ _rng.normal(0, 0.3, DIM) + _rng.logistic(size=ROW_COUNT)
SIGNED_FEATURES = np.float32(_features * np.sign(_scores)[:, None])


def compute_loss(theta: jax.Array) -> jax.Array:
    """Estimates the negative ELBO. The key is fixed, so both optimizers get the same objective."""
    weights = ig.sample(jax.random.key(0), NORMAL, theta, SAMPLE_COUNT)
    return jax.nn.softplus(-weights @ SIGNED_FEATURES.T).sum(1).mean() + ig.kl_divergence(
        NORMAL, theta, PRIOR
    )


def convert_to_natural(params: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Converts a mean and a Cholesky factor with a log-transformed diagonal to θ."""
    loc, unconstrained_factor = params
    return NORMAL.from_params(
        loc=loc,
        scale_tril=jnp.tril(unconstrained_factor, -1)
        + jnp.diag(jnp.exp(jnp.diag(unconstrained_factor))),
    )


def run_optimizer(
    objective: Callable[[optax.Params], jax.Array],
    params: optax.Params,
    optimizer: optax.GradientTransformation,
    step_count: int,
) -> jax.Array:
    """Minimizes ``objective`` from ``params``, and returns the loss at each step."""

    def update_params(carry: Carry, _: None) -> tuple[Carry, jax.Array]:
        params, opt_state = carry
        loss, grads = jax.value_and_grad(objective)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return jax.lax.scan(update_params, (params, optimizer.init(params)), length=step_count)[1]


def compare_optimizers(
    adam_learning_rates: Sequence[float] = (0.003, 0.01, 0.03, 0.1), max_steps: int = 3000
) -> dict[str, int]:
    """Returns the number of steps each optimizer takes to converge, or ``max_steps``."""
    learning_rate = optax.linear_schedule(0.05, 0.5, 8)
    losses = {
        "natural gradient": run_optimizer(
            compute_loss, jnp.asarray(PRIOR), ig.natural_gradient(NORMAL, learning_rate), 60
        )
    }
    initial_params = (jnp.zeros(DIM), jnp.zeros((DIM, DIM)))
    run_adam = jax.jit(
        lambda learning_rate: run_optimizer(
            lambda p: compute_loss(convert_to_natural(p)),
            initial_params,
            optax.adam(learning_rate),
            max_steps,
        )
    )
    losses |= {
        f"Adam at {learning_rate}": run_adam(learning_rate) for learning_rate in adam_learning_rates
    }
    loss_threshold = min(np.nanmin(curve) for curve in losses.values()) + LOSS_TOLERANCE
    return {
        name: int(np.argmax(curve < loss_threshold))
        if (curve < loss_threshold).any()
        else max_steps
        for name, curve in losses.items()
    }


if __name__ == "__main__":
    for name, step_count in compare_optimizers().items():
        print(f"{name:>18}: {step_count} steps")
