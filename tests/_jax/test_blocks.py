"""A blockwise computation equals the unblocked one, under each transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infogeo_jax._jax.blocks import map_blocks, sum_blocks

pytestmark = pytest.mark.usefixtures("x64")
ROWS = np.random.default_rng(0).uniform(1, 2, (11, 2))


def compute_weighted_sum(weights, rows):
    return weights @ jnp.sin(rows[0].prod(1) * rows[1])


def sum_in_blocks(x, block_size):
    return sum_blocks(compute_weighted_sum, x[:, 0], (x, np.arange(len(x))), block_size)


def map_in_blocks(x, block_size):
    return jnp.cos(map_blocks(lambda rows: rows * rows[:, ::-1] ** 2, x, block_size)).sum()


def wrap_in_cond(f):
    """Under ``vmap``, a ``cond`` also batches the start indices that it saves as residuals."""
    return lambda x: jax.lax.cond(x[0, 0] > 2, jnp.sum, f, x)


TRANSFORMS = {
    "value": lambda f: f,
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "jacrev of grad": lambda f: jax.jacrev(jax.grad(f)),
    "vmap": lambda f: lambda x: jax.vmap(f, 2)(jnp.stack([x, 2 * x], 2)),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x])),
    "vmap of grad of cond": lambda f: (
        lambda x: jax.vmap(jax.grad(wrap_in_cond(f)))(jnp.stack([x, 2 * x]))
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("function", [sum_in_blocks, map_in_blocks])
def test_overlapping_last_block_matches_single_block(function, transform):
    actual, expected = (jax.jit(transform(lambda x, n=n: function(x, n)))(ROWS) for n in (4, 11))
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)
