"""The contract of optax: extra keyword arguments, chaining, and parameters of any structure."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import infogeo_jax as ig
from tests.exact import assert_close


def compute_update(optimizer, value_fn, params, objective_args, **other_args):
    value, grad = eqx.filter_value_and_grad(value_fn)(params, **objective_args)
    state = optimizer.init(eqx.filter(params, eqx.is_inexact_array))
    extra_args = {"value": value, "grad": grad, "value_fn": value_fn} | objective_args | other_args
    return optimizer.update(grad, state, params, **extra_args)[0]


def compute_loss(x, shift=0.0):
    """Its minimum is at 3 − shift, and its domain is x > −shift."""
    return jnp.sum(x + shift - 3 * jnp.log(x + shift))


def compute_loss_from_keywords(x, **keywords):
    return compute_loss(x, keywords.get("shift", 0.0))


@pytest.mark.parametrize("value_fn", [jax.jit(compute_loss), compute_loss_from_keywords])
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        # At x + shift = 2, the gradient is −1/2 and the Hessian 3/4.
        (ig.solvers.scale_by_newton(), 2 / 3),
        (ig.solvers.newton(), 2 / 3),
        (optax.chain(optax.sgd(4.0), ig.solvers.scale_by_line_search()), 2.0),
        (optax.chain(optax.scale(6.0), ig.solvers.scale_into_domain()), -1.5),
    ],
    ids=["scale_by_newton", "newton", "line_search", "into_domain"],
)
def test_extra_arguments_reach_the_objective(optimizer, expected, value_fn):
    def scale_by_gain(updates, state, params=None, *, gain, **_):
        return gain * updates, state

    gain = optax.GradientTransformationExtraArgs(optax.init_empty_state, scale_by_gain)
    chain, x = optax.chain(optimizer, gain), jnp.array([9.0])
    assert_close(compute_update(chain, value_fn, x, {"shift": -7.0}, gain=2.0), [2 * expected])


@pytest.mark.parametrize("optimizer_name", ["newton", "into_domain"])
def test_parameters_are_any_pytree(optimizer_name, dtype):
    params = {
        "matrix": jnp.ones((2, 2), dtype),
        "nested": (jnp.bfloat16(1), None, jnp.ones(0, "float32")),
        "index": jnp.int32(1),
        "activation": jnp.square,
    }

    def compute_quadratic(params):
        scalar, activation = params["nested"][0].astype(dtype), params["activation"]
        return activation(params["matrix"] - scalar).sum() + activation(scalar - 3) * 4

    optimizer = {
        "newton": ig.solvers.newton(),
        "into_domain": optax.chain(optax.sgd(0.125), ig.solvers.scale_into_domain()),
    }[optimizer_name]
    with jax.numpy_dtype_promotion("strict"):
        updates = eqx.filter_jit(compute_update)(optimizer, compute_quadratic, params, {})
    assert updates["index"] is updates["activation"] is updates["nested"][1] is None
    assert updates["matrix"].dtype == dtype
    assert updates["nested"][0].dtype == jnp.bfloat16
    assert updates["nested"][0] == 2
    assert_close(updates["matrix"], np.full((2, 2), 2.0 if optimizer_name == "newton" else 0.0))


def test_newton_solves_least_squares_for_an_equinox_module():
    x, y = np.random.default_rng(0).normal(size=(2, 20, 2)).astype(np.float32)
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))

    def compute_squared_error(model, x, y):
        return ((jax.vmap(model)(x) - y) ** 2).sum()

    update = eqx.filter_jit(compute_update)
    with jax.default_matmul_precision("highest"):  # A GPU would compute the loss in TF32.
        updates = update(ig.solvers.newton(), compute_squared_error, model, {"x": x, "y": y})
    model = eqx.apply_updates(model, updates)
    assert_close(np.c_[model.weight, model.bias], np.linalg.lstsq(np.c_[x, np.ones(20)], y)[0].T)


def test_integer_leaves_get_zero_updates():
    params = {"x": jnp.array([2.0]), "count": jnp.int32(2**30 + 1)}

    def compute_value(params):
        return compute_loss(params["x"]) * (params["count"] % 2)

    value, grad = jax.value_and_grad(compute_value, allow_int=True)(params)
    newton = ig.solvers.newton()
    updates, _ = newton.update(
        grad, newton.init(params), params, value=float(value), grad=grad, value_fn=compute_value
    )
    params = optax.apply_updates(params, updates)
    assert params["count"] == 2**30 + 1
    assert_close(params["x"], [2 + 2 / 3])


def test_natural_gradient_skips_leaves_without_gradients():
    params = {"a": jnp.zeros(1, jnp.bfloat16), "b": [jnp.zeros(1), None], "fixed": jnp.tanh}

    def compute_sum(params):
        return params["a"].astype("float32")[0] + 2 * params["b"][0][0]

    optimizer = ig.natural_gradient(ig.families.bernoulli(), 0.5)
    with jax.numpy_dtype_promotion("strict"):
        updates = compute_update(optimizer, compute_sum, params, {}, unused=1)
    assert updates == {"a": -2, "b": [-4, None], "fixed": None}
    assert updates["a"].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [(None, ValueError, "needs `params`"), (jnp.ones(1, "complex64"), TypeError, "must be real")],
)
def test_invalid_parameters_raise(params, error, message):
    with pytest.raises(error, match=message):
        ig.solvers.scale_into_domain().update(jnp.ones(1), (), params, value_fn=jnp.sum)
