"""JAX's optional type checks: strict dtype promotion, and the variance check of ``shard_map``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import infogeo_jax as ig
from tests.exact import assert_close

EXPONENTIAL, KEY = ig.families.exponential(), jax.random.key(0)


def map_over_devices(function, out_specs=None):
    """Shards the first argument of ``function``, and replicates the second."""
    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))
    out_specs = jax.P("batch") if out_specs is None else out_specs
    in_specs = (jax.P("batch"), jax.P())
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


@pytest.fixture(autouse=True)
def _use_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        yield


def test_solve_and_its_gradient(dtype):
    solve = map_over_devices(lambda eta, scale: ig.to_natural(EXPONENTIAL, eta * scale))
    compute_sum = jax.jit(jax.value_and_grad(lambda *args: solve(*args).sum(), (0, 1)))
    value, (by_eta, by_scale) = compute_sum(jnp.array([[1.0], [2.0]]), 2.0)
    assert_close(value, -0.75)
    assert_close(by_eta, [[0.5], [0.125]])
    assert_close(by_scale, 0.375)


def test_replicated_arguments_give_a_replicated_result_without_jit():
    compute_kl = map_over_devices(lambda _, p: ig.kl_divergence(EXPONENTIAL, p, 2 * p), jax.P())
    assert_close(compute_kl(jnp.ones(1), -jnp.ones(1)), 1 - np.log(2))


def test_constructor_takes_a_traced_integer():
    compute_mean = jax.jit(lambda count: ig.to_mean(ig.families.binomial(count), [0.0]))
    assert_close(compute_mean(jnp.int32(6)), [3.0])


def take_step(optimizer, params):
    return optimizer.update(params, optimizer.init(params), params)[0]


# One function for each wrapper that does arithmetic of its own outside the precision scope.
FUNCTIONS = {
    "log_prob": lambda p, q: ig.log_prob(EXPONENTIAL, q, p.astype(int)),
    "large_batch": lambda p, q: ig.kl_divergence(EXPONENTIAL, jnp.tile(p, (10**5, 1)), q),
    "special": lambda p, q: ig.special.log_beta(p.astype("bfloat16"), q),
    "sample": lambda p, q: ig.sample(KEY, ig.families.pareto(p[0, 0]), q, 3),
    "nearest": lambda p, q: ig.nearest(EXPONENTIAL, q, ig.index(EXPONENTIAL, p), 1)[0],
    "bounds": lambda p, q: ig.e_project(EXPONENTIAL, p, ig.MeanBounds(lambda x: x * q, 0, q)).theta,
    "glm": lambda p, q: ig.fit_glm(EXPONENTIAL, p, jnp.arange(2), offset=q).coefficients,
    "natural_gradient": lambda p, q: take_step(ig.natural_gradient(EXPONENTIAL, q[0]), p),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_well_typed(name):
    def compute_total(p, q):
        return map_over_devices(FUNCTIONS[name])(p, q).sum()

    jax.eval_shape(jax.grad(compute_total, (0, 1)), -jnp.ones((2, 1)), -jnp.ones(1))


@pytest.mark.parametrize("is_data_parallel", [False, True])
def test_newton_takes_sharded_parameters_or_a_loss_summed_over_devices(is_data_parallel):
    optimizer = optax.chain(ig.solvers.newton(), ig.solvers.scale_into_domain())

    def compute_step(targets, start):
        def compute_loss(x):
            loss = ((x - targets) ** 2).sum()
            return jax.lax.psum(loss, "batch") if is_data_parallel else loss

        x = start if is_data_parallel else start + 0 * targets[:1]
        value, grad = jax.value_and_grad(compute_loss)(x)
        extra_args = {"value": value, "grad": grad, "value_fn": compute_loss}
        return optimizer.update(grad, optimizer.init(x), x, **extra_args)[0]

    step = jax.jit(map_over_devices(compute_step, jax.P() if is_data_parallel else None))
    assert_close(step(jnp.array([2.0, 4.0]), jnp.ones(1)), [2.0])


def test_collective_inside_psi_raises():
    def compute_mean(weights, theta):
        family = ig.Family(lambda t: jax.lax.psum(jnp.exp(t * weights).sum(), "batch"), [0.0])
        return ig.to_mean(family, theta)

    with pytest.raises(TypeError, match="uses the `shard_map` axes"):
        jax.eval_shape(map_over_devices(compute_mean), jnp.ones(1), jnp.ones(1))
