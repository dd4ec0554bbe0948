import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import infogeo_jax as ig
from tests.exact import assert_close

families = ig.families


def transform_updates(transformation, updates, params, **extra_args):
    return transformation.update(updates, transformation.init(params), params, **extra_args)[0]


@pytest.mark.parametrize("damping", [0, 0.3])
def test_scale_by_inverse_fisher_matches_pseudoinverse(damping, x64):
    for family, theta in [
        (families.normal(), [3.0, -2.0]),
        (families.categorical(4), [0.5, -np.inf, 0, -2]),
    ]:
        theta, gradient = jnp.array(theta), jnp.cos(jnp.arange(family.dim))
        expected = (
            np.linalg.pinv(ig.fisher_information(family, theta) + damping * np.eye(family.dim))
            @ gradient
        )
        assert_close(
            transform_updates(ig.scale_by_inverse_fisher(family, damping), gradient, theta),
            expected,
        )


@pytest.mark.thorough
@pytest.mark.parametrize("class_count", [5, 1000])
def test_one_natural_gradient_step_minimizes_kl(class_count, x64):
    family, target = families.categorical(class_count), 20 * jnp.sin(jnp.arange(class_count))
    theta = 10 * jnp.cos(jnp.arange(2.0 * class_count)).reshape(2, class_count)
    grads = jax.grad(lambda q: ig.kl_divergence(family, q, target).sum())(theta)
    updated_theta = theta + transform_updates(ig.natural_gradient(family, 1.0), grads, theta)
    assert_close(updated_theta, (target - target.mean())[None] + theta.mean(1, keepdims=True))


def test_updated_parameters_stay_in_domain_after_rounding():
    theta = jnp.array([[2.0, -1.0]] * 3)
    steps = jnp.array([[1.0, 0.9], [-1e6, 0.0], [np.nan, 0.0]])
    limited_steps = transform_updates(ig.keep_in_domain(families.gamma()), steps, theta)
    assert (limited_steps[0] == steps[0]).all()
    assert -1 <= limited_steps[1, 0] <= -0.5
    assert np.isnan(limited_steps[2]).all()
    shifted_family = ig.Family(lambda t: -jnp.log(t[0] - 1 - 1e-9), [2.0])
    start = jnp.array([1 + 2.0**-23])
    assert ig.in_domain(
        shifted_family,
        start + transform_updates(ig.keep_in_domain(shifted_family), jnp.array([-1e-7]), start),
    )


def test_natural_gradient_uses_current_parameters_of_learned_family():
    """The Fisher matrix of ``normal_known_scale`` must use the current value of ``scale``."""
    optimizer = optax.multi_transform(
        {
            "theta": ig.natural_gradient(
                families.normal_known_scale(1.0), optax.constant_schedule(1.0)
            ),
            "scale": optax.sgd(0.1),
        },
        {"theta": "theta", "scale": "scale"},
    )
    params = {"theta": jnp.zeros(1), "scale": jnp.asarray(2.0)}

    @jax.jit
    def compute_updates(params):
        grads = jax.grad(
            lambda p: -ig.log_prob(families.normal_known_scale(p["scale"]), p["theta"], 3.0)
        )(params)
        return transform_updates(
            optimizer, grads, params, family=families.normal_known_scale(params["scale"])
        )

    assert_close(compute_updates(params)["theta"], [3 / 4])
    assert_close(compute_updates(params)["scale"], 0.1 * (9 / 8 - 1 / 2))
