"""An entropy ignores the mask of a base measure, but no other infinity in it."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import infogeo_jax as ig


def test_mapped_mask_needs_no_support():
    def compute_log_h(x):
        return jax.vmap(lambda y: jnp.where(y > 0, 0.5, -jnp.inf))(x).sum()

    family = ig.Family(
        lambda t: 1 - jnp.log(-t).sum(), [-1, -1], log_base_measure=compute_log_h, event_shape=(2,)
    )
    assert_allclose(ig.entropy(family, [-1.0, -2.0]), 2 - np.log(2), rtol=1e-6)


def test_infinity_inside_a_finite_base_measure_is_not_a_mask():
    def compute_log_h(x):
        return jnp.logaddexp(0, jnp.where(x > 1, 0, -jnp.inf))

    family = ig.Family.from_statistics(
        lambda x: x, ig.Finite([0, 1, 2]), log_base_measure=compute_log_h
    )
    assert_allclose(ig.entropy(family, [0.0]), stats.entropy([1, 1, 2]), rtol=1e-6)
