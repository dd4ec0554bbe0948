"""Missing values, 64-bit integers and DataFrames as arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import infogeo_jax as ig
from tests.exact import assert_close

EXPONENTIAL = ig.families.exponential()
MASKED_ROW = np.ma.array([1.0, 9999.0], mask=[False, True])
NULLABLE_ROW = pd.Series([1, None], dtype="Int64")
NULLABLE_FRAME = pd.DataFrame({"a": [True, True], "b": [None, None]}).astype(
    {"a": "boolean", "b": "Float32"}
)


@pytest.mark.parametrize(
    "x",
    [
        [MASKED_ROW, MASKED_ROW],
        (MASKED_ROW.astype(int), [1, np.ma.masked]),
        [jnp.array([1.0, np.nan]), MASKED_ROW],
        [[1, pd.NA], (1, None)],
        [NULLABLE_ROW, NULLABLE_ROW.array],
        NULLABLE_FRAME,
        NULLABLE_FRAME.to_numpy(),
    ],
)
def test_missing_values_are_nan(x):
    np.testing.assert_array_equal(ig.log_prob(EXPONENTIAL, [-1.0], x), [[-1, np.nan]] * 2)


def test_masks_are_kept_beside_tracers():
    compute_log_prob = jax.jit(lambda row: ig.log_prob(EXPONENTIAL, [-1.0], [row, MASKED_ROW]))
    with jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(compute_log_prob(jnp.array([1, 2])), [[-1, -2], [-1, np.nan]])


@pytest.mark.parametrize(
    "x", [[3 * 10**9], [2**63], [10**30], np.array([2**40]), pd.Series([2**40], dtype="UInt64")]
)
def test_large_integers_do_not_wrap(x):
    assert_close(ig.log_prob(EXPONENTIAL, [-1.0], x), [-float(x[0])])


@pytest.mark.parametrize("x", [[10**400], [pd.Timestamp(0)], np.ma.array([1j])])
def test_values_that_are_not_real_floats_raise(x):
    with pytest.raises(TypeError, match="`x` must"):
        ig.log_prob(EXPONENTIAL, [-1.0], x)


def select_scaled_mean(count, eta):
    assert count.dtype.kind == "i"
    return (count % 10**9) * eta


@pytest.mark.thorough
def test_integers_reach_a_function_in_64_bits():
    constraints = ig.MeanConstraints(Partial(select_scaled_mean, np.int64(5 * 10**9 + 2)), [8.0])
    assert_close(ig.e_project(EXPONENTIAL, [-1.0], constraints).theta, [-0.25])
    tilted = ig.Tilted([-1.0], lambda x, count: -x * (count % 10**9), (5 * 10**9 + 2,))
    assert_close(ig.m_project(EXPONENTIAL, tilted).theta, [-3.0])


def test_integers_bound_to_psi_keep_64_bits():
    psi = Partial(lambda count, theta: count * jnp.exp(theta[0]), np.array(5 * 10**9))
    assert_close(ig.to_mean(ig.Family(psi, [0.0]), [0.0]), [5e9])


@pytest.fixture(name="frame")
def build_frame():
    return pd.DataFrame(np.random.default_rng(0).exponential([1, 10, 100], (100, 3)))


def test_fit_gives_one_result_for_each_column(frame):
    expected = -1 / frame.mean().to_numpy()[:, None]
    assert_close(ig.fit(EXPONENTIAL, frame).theta, expected)
    assert_close(ig.fit(EXPONENTIAL, frame[[1]]).theta, expected[1:2])


def test_weights_follow_the_rows_of_a_frame(frame):
    expected = -(frame.sum() / (frame**2).sum()).to_numpy()[:, None]
    assert_close(ig.m_project(EXPONENTIAL, ig.Samples(frame, frame)).theta, expected)


def test_batch_shapes_of_frames(frame):
    def get_shape(function):
        return jax.eval_shape(function).shape

    normal, key = ig.families.isotropic_normal(3), jax.random.key(0)
    assert get_shape(lambda: ig.fit(EXPONENTIAL, [frame, frame], frame[0]).status) == (2, 3)
    assert get_shape(lambda: ig.fit(normal, frame, frame[0]).status) == ()
    assert get_shape(lambda: ig.fit_mixture(key, EXPONENTIAL, frame, 2).thetas) == (3, 2, 1)
    assert get_shape(lambda: ig.log_prob(EXPONENTIAL, -np.ones((3, 1)), frame)) == (100, 3)
