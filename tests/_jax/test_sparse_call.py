import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infogeo_jax._jax.sparse_call import call_if_flagged


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (30, 11)])
def test_table_and_derivatives_match_a_dense_selection(shape, x64):
    rng = np.random.default_rng(0)
    flags = rng.uniform(size=shape) < 0.7
    args = rng.normal(size=(shape[0], 2)), rng.normal(size=(shape[1], 2)), 0.3

    def compute_results(call):
        def compute_total(rows, columns, weight):
            def compute_entry(flag, row, column):
                return call(flag, lambda x, y: jnp.sin(weight * x @ y), row, column)

            compute_row = jax.vmap(compute_entry, (0, None, 0))
            return jnp.exp(jax.vmap(compute_row, (0, 0, None))(flags, rows, columns)).sum()

        compute_gradients = jax.value_and_grad(compute_total, (0, 1, 2))
        return jax.jit(lambda: (compute_gradients(*args), jax.hessian(compute_total, 2)(*args)))()

    expected = compute_results(lambda flag, function, *args: jnp.where(flag, function(*args), 0))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-10),
        compute_results(call_if_flagged),
        expected,
    )


def test_unflagged_element_is_not_differentiated():
    compute_gradient = jax.grad(lambda x: call_if_flagged(x > 0, jnp.sqrt, x))
    assert compute_gradient(-1.0) == 0
    np.testing.assert_array_equal(jax.vmap(compute_gradient)(jnp.array([-1.0, 4.0])), [0, 0.25])
