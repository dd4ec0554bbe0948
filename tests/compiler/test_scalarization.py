"""A scalarized program computes the same results as the original."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from infogeo_jax.compiler.scalarization.arrays import MIN_COMPONENT_SIZE
from infogeo_jax.compiler.scalarization.interpreter import evaluate_scalarized

SHORT_MATRIX = np.arange(6.0).reshape(3, 2)
LONG_MATRIX = np.linspace(0, 1, 18).reshape(3, 6)


def run_while_loop(x):
    def update_state(state):
        iteration, y = state
        return iteration + 1, jnp.stack([y[1], y.sum(), x[0]])

    return lax.while_loop(lambda state: state[0] < 3, update_state, (0, x))[1]


VECTOR_FUNCTIONS = {
    "stack": lambda x: jnp.stack([x[2], jnp.exp(x[0]), 1.0]) * x.max(),
    "concatenate": lambda x: jnp.concatenate([*jnp.split(x, [1])[::-1], x[:1]]) + 1,
    "concatenate into a long axis": lambda x: jnp.concatenate([x, 2 * x]),
    "stride": lambda x: jnp.sin(x)[::2],
    "pad": lambda x: lax.pad(x[:2], x[2] * 0 + 7, [(1, 0, 1)]) - lax.pad(x, 0.0, [(-1, 2, 0)]),
    "unstack": lambda x: sum(jnp.cos(x)),
    "outer": lambda x: (x[:, None] * x[None, :2] + SHORT_MATRIX).T.reshape(3, 2),
    "reshape": lambda x: jnp.outer(x[:2], x[1:]).reshape(4).min(),
    "products": lambda x: (x @ SHORT_MATRIX) @ jnp.outer(x[:2], x),
    "long results": lambda x: (x @ LONG_MATRIX, LONG_MATRIX @ (x @ LONG_MATRIX)),
    "long sums": lambda x: jnp.cos(x[0] * LONG_MATRIX[0]) @ jnp.sin(LONG_MATRIX.T * x[None]),
    "booleans": lambda x: ((x > 0).all(), (x > 1).any(), jnp.where(x[0] > 0, x, -x)),
    "gather": lambda x: (jnp.exp(x)[jnp.argmax(x)], jnp.diagonal(jnp.outer(x, x))),
    "derivatives": jax.hessian(lambda x: jnp.exp(x[0] * x[1]) / (1 + x @ x)),
    "solve": lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(3), x),
    "while": run_while_loop,
    "scan": lambda x: lax.scan(lambda c, a: (c * a + c[0], c.sum()), x, jnp.arange(5.0)),
    "cond": lambda x: lax.cond(True, lambda x: x[:2] * x[2], lambda x: x[1:], x),
}


@pytest.mark.parametrize("name", VECTOR_FUNCTIONS)
@pytest.mark.parametrize(
    ("batch_shape", "axis"),
    [((MIN_COMPONENT_SIZE,), 0), ((MIN_COMPONENT_SIZE,), 1), ((MIN_COMPONENT_SIZE // 4, 5), 0)],
)
def test_scalarization_preserves_results(name, batch_shape, axis):
    function = VECTOR_FUNCTIONS[name]
    for _ in batch_shape:
        function = jax.vmap(function, axis)
    x = np.random.default_rng(0).normal(size=(3, *batch_shape) if axis else (*batch_shape, 3))
    with jax.enable_x64(True):
        traced = jax.make_jaxpr(function)(x)
        outputs = jax.jit(lambda x: evaluate_scalarized(traced.jaxpr, traced.consts, [x]))(x)
        for actual, expected in zip(outputs, jax.tree.leaves(jax.jit(function)(x)), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)
