"""Loops over chunks of a large batch."""

import jax
import jax.numpy as jnp

from infogeo_jax._jax import chunking


def test_gradient_of_a_shared_bfloat16_array_is_summed_in_float32(monkeypatch):
    """In bfloat16, a sum of 1,024 equal terms would stop growing at a quarter of its value."""
    monkeypatch.setattr(chunking, "_CHUNK_ENTRY_COUNT", 8 * chunking._CORE_COUNT)
    rows = jnp.ones(1024 * chunking._CORE_COUNT)

    def compute_total(scale):
        return chunking.map_chunks(jnp.multiply, [scale, rows], [False, True], 8).sum()

    assert jax.grad(compute_total)(jnp.bfloat16(1)) == jnp.bfloat16(len(rows))
