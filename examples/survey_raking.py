"""Survey raking: the row weights closest in KL to the design weights with given marginals."""

import jax
import jax.numpy as jnp
import numpy as np

import infogeo_jax as ig

Columns = dict[str, jax.Array]  # One array per survey variable.

POPULATION_MARGINALS = {
    "age": np.array([0.2, 0.3, 0.3, 0.2]),
    "education": np.array([0.5, 0.35, 0.15]),
    "region": np.full(50, 0.02),
}


@jax.jit
def rake_weights(
    weights: jax.Array, responses: Columns, target_marginals: Columns
) -> tuple[jax.Array, ig.Solution]:
    """Returns weights that sum to 1, and the solution. ``responses`` holds category indices."""
    family = ig.families.categorical(len(weights))

    def compute_marginals(weights: jax.Array) -> Columns:
        return {
            name: jax.ops.segment_sum(weights, levels, len(target_marginals[name]))
            for name, levels in responses.items()
        }

    solution = ig.e_project(
        family, jnp.log(weights), ig.MeanConstraints(compute_marginals, target_marginals)
    )
    return ig.to_mean(family, solution.theta), solution


def simulate_survey(row_count: int = 1_000_000) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Samples design weights and responses that overrepresent older, more educated people."""
    rng = np.random.default_rng(0)
    age = rng.choice(4, row_count, p=[0.05, 0.2, 0.35, 0.4])
    education = rng.binomial(2, 0.7 - 0.1 * age)
    responses = {
        "age": age,
        "education": education,
        "region": rng.binomial(49, rng.random(row_count) ** 2),
    }
    return rng.lognormal(0, 0.3, row_count), responses


if __name__ == "__main__":
    weights, solution = rake_weights(*simulate_survey(), POPULATION_MARGINALS)
    solution.raise_if_failed()
    print(f"{solution.num_steps} steps; the effective sample size is {1 / (weights @ weights):.0f}")
