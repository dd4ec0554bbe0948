"""Train through a moment constraint on masked bfloat16 logits.

Each row's distribution over tokens must have a mean length of 4. The last row is padding: all of
its tokens are masked, so its projection fails and it is excluded from the loss.
"""

import jax
import jax.numpy as jnp
import optax

import infogeo_jax as ig

BATCH_SIZE, FEATURE_COUNT, TOKEN_COUNT, MEAN_LENGTH = 64, 16, 500, 4.0
CATEGORICAL = ig.families.categorical(TOKEN_COUNT)
TOKEN_LENGTHS = 1 + jnp.arange(TOKEN_COUNT) % 9


def train_model(step_count: int = 40) -> tuple[list[float], ig.Solution]:
    """Trains a linear model. Returns the loss at each step and the last projection."""
    keys = jax.random.split(jax.random.key(0), 3)
    features = jax.random.normal(keys[0], (BATCH_SIZE, FEATURE_COUNT), jnp.bfloat16)
    labels = jax.random.randint(keys[1], (BATCH_SIZE,), 0, TOKEN_COUNT)
    token_mask = jax.random.bernoulli(keys[2], 0.5, (BATCH_SIZE, TOKEN_COUNT))
    token_mask = token_mask.at[jnp.arange(BATCH_SIZE), labels].set(True).at[-1].set(False)

    def compute_loss(weights: jax.Array) -> tuple[jax.Array, ig.Solution]:
        logits = jnp.where(token_mask, features @ weights.astype(jnp.bfloat16), -jnp.inf)
        solution = ig.e_project(
            CATEGORICAL, logits, ig.MeanConstraints([TOKEN_LENGTHS], [MEAN_LENGTH])
        )
        log_probs = ig.log_prob(CATEGORICAL, solution.theta, labels)
        return -jnp.where(solution.converged, log_probs, 0).mean(), solution

    weights, optimizer = jnp.zeros((FEATURE_COUNT, TOKEN_COUNT)), optax.adam(0.05)

    @jax.jit
    def update_weights(
        weights: jax.Array, opt_state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState, jax.Array, ig.Solution]:
        (loss, solution), grad = jax.value_and_grad(compute_loss, has_aux=True)(weights)
        updates, opt_state = optimizer.update(grad, opt_state)
        return optax.apply_updates(weights, updates), opt_state, loss, solution

    opt_state, losses = optimizer.init(weights), []
    for _ in range(step_count):
        weights, opt_state, loss, solution = update_weights(weights, opt_state)
        losses.append(float(loss))
    return losses, solution


if __name__ == "__main__":
    losses, solution = train_model()
    print(f"The loss decreases from {losses[0]:.3f} to {losses[-1]:.3f}.")
    print(f"The padded row has status {ig.Status(int(solution.status[-1])).name}.")
