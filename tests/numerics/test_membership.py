"""The membership test of a finite support, on both sides of the size at which it hashes."""

import jax
import numpy as np
import pytest

from infogeo_jax.numerics.membership import contains_row


@pytest.mark.parametrize("row_count", [48, 49, 1000])
def test_membership_matches_numpy_for_negative_zero_and_absent_rows(row_count):
    rows = np.float32(np.arange(row_count) - row_count // 2)[:, None]
    queries = np.concatenate([rows, -rows, rows + 0.5])
    actual = jax.jit(jax.vmap(contains_row, (0, None)))(queries, rows)
    np.testing.assert_array_equal(actual, np.isin(queries[:, 0], rows[:, 0]))
