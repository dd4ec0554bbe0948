"""Greedy k-means++ seeding, for any cost."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from infogeo_jax._jax.types import ArrayFn, BoolLike, PRNGKey
from infogeo_jax.numerics.random import sample_index, sample_uniform

# Candidates for each seed. Each one lowers the risk of a poor seed, and costs a pass over the data.
_CANDIDATE_COUNT = 4


def choose_seeds(
    key: PRNGKey,
    compute_costs: ArrayFn,
    probabilities: Array,
    seed_count: int,
    is_cost_weighted: BoolLike = True,
) -> Array:
    """Chooses seeds one at a time, each as the sampled candidate of lowest total cost.

    Args:
        key: A random key.
        compute_costs: Maps the indices of m candidates to the cost of assigning each point to each
            of them, shape ``(m, n)``.
        probabilities: The points' normalized weights, shape ``(n,)``.
        seed_count: The number of seeds.
        is_cost_weighted: Whether to sample a candidate in proportion to its probability times its
            cost to the nearest seed so far. If false, only its probability counts.

    Returns:
        The indices of the seeds, shape ``(seed_count,)``.
    """

    def choose_seed(nearest_costs: Array, seed_index: Array) -> tuple[Array, Array]:
        weights = probabilities * nearest_costs
        weights = jnp.where(is_cost_weighted & (weights.sum() > 0), weights, probabilities)
        seed_key = jax.random.fold_in(key, seed_index)
        uniforms = sample_uniform(seed_key, probabilities.dtype, (_CANDIDATE_COUNT,))
        candidates = sample_index(uniforms, weights)
        candidate_costs = jnp.where(probabilities[None] > 0, compute_costs(candidates), 0)
        new_costs = jnp.minimum(nearest_costs[None], candidate_costs)
        # The first seed is a plain sample, as in k-means++.
        best = jnp.where(seed_index == 0, 0, jnp.argmin(new_costs @ probabilities))
        return new_costs[best], candidates[best]

    # A cost may be infinite. This initial value caps it, so that weighted sums stay finite.
    max_costs = jnp.full_like(probabilities, np.finfo(probabilities.dtype).max ** 0.5)
    _, seeds = lax.scan(choose_seed, max_costs, jnp.arange(seed_count))
    return seeds
