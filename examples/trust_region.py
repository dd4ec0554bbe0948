"""A trust-region layer for a Gaussian policy, with separate bounds on its mean and covariance.

The KL of two normals is a term in the means plus a term in the covariances. Each is bounded by a
separate KL ball, with the other parameter fixed at the old policy's value. The bounds are those of
Otto et al., "Differentiable trust region layers for deep reinforcement learning" (2021).
"""

import jax
import jax.numpy as jnp
import optax

import infogeo_jax as ig

BATCH_SIZE, STATE_DIM, ACTION_DIM = 4096, 6, 3
MEAN_BOUND, COVARIANCE_BOUND = 0.05, 0.005
Policy = dict[str, jax.Array]


def project_policy(
    family: ig.Family, scale_key: str, new_policy: Policy, old_policy: Policy
) -> Policy:
    """Projects ``new_policy`` onto both bounds. ``scale_key`` names its covariance parameter."""

    def project_onto_ball(source: Policy, center: Policy, radius: float) -> Policy:
        ball = ig.KLBall(family.from_params(**center), radius)
        return family.to_params(ig.e_project(family, family.from_params(**source), ball).theta)

    mean_projection = project_onto_ball(
        old_policy | {"loc": new_policy["loc"]}, old_policy, MEAN_BOUND
    )
    covariance_projection = project_onto_ball(
        new_policy | {"loc": old_policy["loc"]}, old_policy, COVARIANCE_BOUND
    )
    return {"loc": mean_projection["loc"], scale_key: covariance_projection[scale_key]}


def train_policy(full_covariance: bool, step_count: int = 30) -> tuple[list[float], Policy, Policy]:
    """Runs behavior cloning. Returns the losses, the last projected policy and the old policy."""
    family = ig.independent(ig.families.normal(), ACTION_DIM)
    family = ig.families.multivariate_normal(ACTION_DIM) if full_covariance else family
    scale_key = "covariance_matrix" if full_covariance else "scale"
    keys = jax.random.split(jax.random.key(0), 3)
    states = jax.random.normal(keys[0], (BATCH_SIZE, STATE_DIM))
    actions = states[:, :ACTION_DIM] + 0.3 * jax.random.normal(keys[1], (BATCH_SIZE, 1))

    def compute_policy(weights: jax.Array) -> Policy:
        loc, log_scale, off_diagonal = jnp.split(states @ weights, [ACTION_DIM, 2 * ACTION_DIM], 1)
        if not full_covariance:
            return {"loc": loc, scale_key: jnp.exp(log_scale)}
        scale_tril = jnp.tril(off_diagonal.reshape(-1, ACTION_DIM, ACTION_DIM), -1)
        scale_tril += jax.vmap(jnp.diag)(jnp.exp(log_scale))
        return {"loc": loc, scale_key: scale_tril @ scale_tril.mT}

    weights = 0.1 * jax.random.normal(keys[2], (STATE_DIM, ACTION_DIM * (2 + ACTION_DIM)))
    old_policy, optimizer = compute_policy(weights), optax.adam(0.02)

    def compute_loss(weights: jax.Array) -> tuple[jax.Array, Policy]:
        projected = project_policy(family, scale_key, compute_policy(weights), old_policy)
        return -ig.log_prob(family, family.from_params(**projected), actions).mean(), projected

    @jax.jit
    def update_weights(
        weights: jax.Array, opt_state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState, jax.Array, Policy]:
        (loss, projected), grad = jax.value_and_grad(compute_loss, has_aux=True)(weights)
        updates, opt_state = optimizer.update(grad, opt_state)
        return optax.apply_updates(weights, updates), opt_state, loss, projected

    opt_state, losses = optimizer.init(weights), []
    for _ in range(step_count):
        weights, opt_state, loss, projected = update_weights(weights, opt_state)
        losses.append(float(loss))
    return losses, projected, old_policy


if __name__ == "__main__":
    for full_covariance in (False, True):
        losses = train_policy(full_covariance)[0]
        print(
            f"With full_covariance={full_covariance}, "
            f"the loss decreases from {losses[0]:.3f} to {losses[-1]:.3f}."
        )
