import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infogeo_jax as ig
from tests.exact import assert_close
from tests.registry import REGISTRY

families = ig.families


@pytest.mark.thorough
def test_tensors_match_their_definitions(x64):
    family, theta, alpha = families.dirichlet(3), jnp.array([0.7, 2.0, 5.0]), 0.3

    def compute_metric(theta):
        return jax.hessian(lambda t: jax.lax.lgamma(t).sum() - jax.lax.lgamma(t.sum()))(theta)

    def compute_christoffel(theta):
        return (
            (1 - alpha)
            / 2
            * jnp.tensordot(
                jnp.linalg.inv(compute_metric(theta)), jax.jacfwd(compute_metric)(theta), 1
            )
        )

    unsymmetrized = jnp.einsum("ljki->lijk", jax.jacfwd(compute_christoffel)(theta))
    unsymmetrized += jnp.einsum(
        "lim,mjk->lijk", compute_christoffel(theta), compute_christoffel(theta)
    )
    riemann = unsymmetrized - unsymmetrized.swapaxes(1, 2)
    ricci = jnp.einsum("iijk->jk", riemann)
    assert_close(
        ig.christoffel_symbols(family, theta, alpha).ravel(), compute_christoffel(theta).ravel()
    )
    assert_close(ig.riemann_curvature(family, theta, alpha).ravel(), riemann.ravel())
    assert_close(ig.ricci_curvature(family, theta, alpha), ricci)
    assert_close(
        ig.scalar_curvature(family, theta, alpha),
        jnp.trace(jnp.linalg.solve(compute_metric(theta), ricci)),
    )


def test_normal_family_has_constant_negative_curvature(dtype):
    theta = REGISTRY["normal"].sample_points(0, 20, 8, dtype)
    assert_close(ig.sectional_curvature(families.normal(), theta, [1, 0], theta), np.full(20, -0.5))
    assert (ig.scalar_curvature(families.normal(), theta, [[1], [-1]]) == 0).all()


@pytest.mark.thorough
def test_categorical_family_has_constant_positive_curvature(x64):
    categorical, rng = families.categorical(5), np.random.default_rng(0)
    theta, (u, v) = (
        rng.normal(size=(20, 5)) * np.geomspace(0.1, 20, 20)[:, None],
        rng.normal(size=(2, 5)),
    )
    assert_close(ig.scalar_curvature(categorical, theta), np.full(20, 3.0))
    assert_close(ig.sectional_curvature(categorical, theta[:12], u, v), np.full(12, 0.25))
    assert_close(
        ig.ricci_curvature(categorical, theta[:12]),
        0.75 * ig.fisher_information(categorical, theta[:12]),
    )
    assert np.isnan(
        ig.sectional_curvature(categorical, theta[0], u, [2 * u, np.ones(5), u + 1])
    ).all()
    assert np.isnan(ig.scalar_curvature(categorical, [0, 0, 0, 0, -np.inf]))
