"""Learn a family's sufficient statistics (a small network) jointly with θ, on minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import infogeo_jax as ig

MODES, SCALE = np.array([-2.5, 0.0, 2.0]), 0.5
type Model = tuple[ig.Family, jax.Array]  # The family's leaves are the network's weights.
type Carry = tuple[Model, optax.OptState]


def apply_network(weights: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """Computes the four sufficient statistics of the scalar ``x`` with one hidden layer."""
    return jnp.tanh(weights["slopes"] * (x - weights["centers"])) @ weights["mixing"]


def make_family(rng: np.random.Generator) -> ig.Family:
    """Returns a family on [−5, 5] whose sufficient statistics are an untrained network."""
    weights = {
        "slopes": jnp.ones(16),
        "centers": jnp.linspace(-4, 4, 16),
        "mixing": jnp.asarray(rng.normal(size=(16, 4)) / 4),
    }
    statistics = jax.tree_util.Partial(apply_network, weights)  # Or an Equinox module.
    return ig.Family.from_statistics(statistics, ig.Interval(-5.0, 5.0, tolerance=1e-6))


def compute_true_log_density(x: np.ndarray) -> jax.Array:
    """Returns the log density of the normal mixture that generates the data."""
    component_log_densities = jax.scipy.stats.norm.logpdf(x[:, None], MODES[None], SCALE)
    return jax.nn.logsumexp(component_log_densities, 1) - np.log(MODES.size)


def train_model(step_count: int = 600) -> tuple[Model, np.ndarray]:
    """Maximizes the likelihood with AdamW. Returns the family and θ, and held-out data."""
    rng = np.random.default_rng(0)
    batches = rng.normal(rng.choice(MODES, (step_count + 10, 128)), SCALE)
    model = make_family(rng), jnp.full(4, 0.1)
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.05, step_count), weight_decay=1e-3)

    def compute_loss(model: Model, x: jax.Array) -> jax.Array:
        family, theta = model
        return -ig.log_prob(family, theta, x).mean()

    def update_model(carry: Carry, x: jax.Array) -> tuple[Carry, None]:
        model, opt_state = carry
        updates, opt_state = optimizer.update(jax.grad(compute_loss)(model, x), opt_state, model)
        return (optax.apply_updates(model, updates), opt_state), None

    (model, _), _ = jax.lax.scan(update_model, (model, optimizer.init(model)), batches[:step_count])
    return model, batches[step_count:].ravel()


if __name__ == "__main__":
    (family, theta), held_out = train_model()
    print(
        f"held-out log density {ig.log_prob(family, theta, held_out).mean():.3f}; "
        f"under the true distribution {compute_true_log_density(held_out).mean():.3f}"
    )
