"""Computation uses float64 regardless of the x64 setting; results follow the input dtype."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import infogeo_jax as ig
from tests.exact import assert_close

NORMAL, GAMMA = ig.families.normal(), ig.families.gamma()


def test_global_jax_config_is_unchanged():
    program = """
import jax
before = dict(jax.config.values)
import infogeo_jax as ig
jax.grad(lambda x: ig.kl_divergence(ig.families.poisson(), x, [1.0]))(jax.numpy.zeros(1))
assert {name: jax.config.values[name] for name in before} == before
assert jax.numpy.ones(1).dtype == "float32"
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_numpy_float64_input_keeps_full_precision():
    p = np.array([1.0, -0.5])
    value = ig.kl_divergence(NORMAL, p, p + np.array([2.0**-40, 0]))
    assert value.dtype == np.float32
    assert_close(value, 2.0**-81)


@pytest.mark.parametrize("is_already_traced", [False, True])
def test_numpy_constants_keep_full_precision_and_stay_usable_by_other_code(is_already_traced):
    shift, permutation = np.array([1e10 + 1, 1e10]), np.array([1, 0])

    def psi(theta):
        terms = (theta * shift)[permutation]
        return jnp.exp(terms[1] - terms[0])

    jitted_psi = jax.jit(psi)
    if is_already_traced:
        jitted_psi(jnp.ones(2))
    assert_close(ig.log_partition(ig.Family(psi, [0.0, 0.0]), [1.0, 1.0]), np.e)
    assert jitted_psi(jnp.ones(2)).dtype == np.float32


def test_array_attributes_stay_usable_by_other_code():
    class Model:
        weights = np.array([1.0, 2.0])

        def psi(self, theta):
            return jnp.exp(theta * self.weights).sum()

    family = ig.Family(Model().psi, [0.0, 0.0])
    assert_close(ig.to_mean(family, [0.0, 0.0]), jax.jit(jax.grad(Model().psi))(jnp.zeros(2)))


@pytest.mark.parametrize(
    ("input_dtype", "expected_dtype"),
    [("bfloat16", "float32"), ("int32", "float32"), ("float32", "float32"), ("float64", "float64")],
)
def test_result_dtype_follows_input_dtype(input_dtype, expected_dtype, x64):
    theta = jnp.array([2, -1], input_dtype)
    assert ig.e_geodesic(GAMMA, theta, theta, 0.5).dtype == expected_dtype


def test_array_like_inputs_are_accepted():
    rows = [[2, -1], [4, -2]]
    dataframe = pd.DataFrame(rows, index=[7, 3])
    array_likes = [
        rows,
        tuple(map(tuple, rows)),
        np.array(rows, np.int8),
        jnp.array(rows, jnp.bfloat16),
    ]
    array_likes += [
        dataframe,
        dataframe.astype("Int64"),
        dataframe.astype(object),
        np.asfortranarray(rows, float),
    ]
    array_likes += [np.array(rows, ">f4"), np.array(rows, ">f8"), np.array(rows, np.longdouble)]
    array_likes += [[jnp.array(row) for row in rows], np.matrix.view(np.array(rows), np.matrix)]
    for array_like in array_likes:
        assert_close(ig.to_mean(GAMMA, array_like)[:, 1], [2.0, 2.0])


def test_missing_values_invalidate_only_their_row():
    dataframe = pd.DataFrame([[2, -1], [None, -2]]).astype("Float64")
    masked = np.ma.masked_equal([[2, -1], [9, -2]], 9)
    for array_like in (dataframe, masked, [[2, -1], [None, -2]]):
        assert ig.in_domain(GAMMA, array_like).tolist() == [True, False]


def test_empty_batches_have_correct_shapes_and_statuses():
    empty = np.zeros((0, 2), np.float32)
    assert ig.kl_divergence(GAMMA, empty, [1, -1]).shape == (0,)
    assert ig.pairwise_kl(GAMMA, empty, [[1, -1]]).shape == (0, 1)
    assert ig.pairwise_kl(ig.families.categorical(2), [[1, -1]], empty).shape == (1, 0)
    assert ig.to_natural(GAMMA, empty).shape == (0, 2)
    assert ig.fit(GAMMA, np.ones((0, 5))).covariance.shape == (0, 2, 2)
    assert ig.fit(GAMMA, np.ones((3, 0))).status.tolist() == [ig.Status.INVALID_INPUT] * 3


def test_float32_compute_dtype_lowers_without_float64(dtype):
    family = GAMMA.replace(compute_dtype=jnp.float32)
    p, q = jnp.array([2.0, -1.0]), jnp.array([3.0, -2.0])

    def compute_loss(family, p):
        return ig.kl_divergence(family, ig.m_geodesic(family, p, q, 0.5), q)

    float32_value_and_grad = jax.jit(jax.value_and_grad(lambda p: compute_loss(family, p)))
    for actual, expected in zip(
        float32_value_and_grad(p), jax.value_and_grad(compute_loss, 1)(GAMMA, p), strict=True
    ):
        assert actual.dtype == dtype
        assert_close(actual, expected, 1e-3)
    assert dtype == "float64" or "xf64>" not in float32_value_and_grad.lower(p).as_text()
