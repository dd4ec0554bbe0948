"""Mean-field approximation of a periodic Ising model: the e-projection onto independent spins."""

import jax
import jax.numpy as jnp

import infogeo_jax as ig


@jax.jit
def solve_mean_field(coupling: float, field: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each spin's mean, and a lower bound on the log-partition function."""
    family = ig.independent(ig.families.bernoulli(), field.size)

    def compute_expected_log_density(up_probabilities: jax.Array) -> jax.Array:
        means = 2 * up_probabilities.reshape(field.shape) - 1
        neighbor_sums = jnp.roll(means, 1, 0) + jnp.roll(means, 1, 1)
        return jnp.sum(means * (coupling * neighbor_sums + field))

    solution = ig.e_project(family, ig.ExpectedLogDensity(compute_expected_log_density))
    return 2 * ig.to_mean(family, solution.theta).reshape(field.shape) - 1, -solution.value


if __name__ == "__main__":
    field = 0.02 + 0.1 * jax.random.normal(jax.random.key(0), (32, 32))
    for coupling in (0.1, 0.2, 0.3, 0.4):
        means, lower_bound = solve_mean_field(coupling, field)
        print(f"coupling {coupling}: magnetization {means.mean():.3f}, log Z ≥ {lower_bound:.1f}")
