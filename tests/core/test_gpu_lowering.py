"""The StableHLO lowered for CUDA, which can be inspected without a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infogeo_jax as ig


@pytest.mark.thorough
def test_cuda_lowering_has_no_host_callback_and_no_tf32():
    family = ig.families.categorical(6).replace(compute_dtype=jnp.float32)

    def compute_loss(theta):
        projected = ig.e_project(family, theta, ig.MeanConstraints(np.eye(2, 6), [0.1, 0.2]))
        return projected.value.sum() + ig.pairwise_kl(family, theta, theta).sum()

    traced = jax.jit(jax.value_and_grad(compute_loss)).trace(jnp.zeros((7, 6)))
    hlo_text = traced.lower(lowering_platforms=("cuda",)).as_text()
    dot_operations = re.findall(r".*dot_general.*", hlo_text)
    assert dot_operations and all("HIGHEST" in line for line in dot_operations)
    assert all(name.startswith("cusolver") for name in re.findall(r"custom_call @(\w+)", hlo_text))
