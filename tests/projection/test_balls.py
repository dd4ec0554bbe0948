"""Projections into a KL ball."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

pytestmark = pytest.mark.thorough

families = ig.families
INF = np.inf
parametrize_projections = pytest.mark.parametrize("project", [ig.e_project, ig.m_project])


def compute_kl_to_center(project, family, theta, center):
    return ig.kl_divergence(family, *(theta, center)[:: 1 if project is ig.e_project else -1])


@parametrize_projections
def test_radii_and_distances_over_many_orders_of_magnitude(project, x64):
    rng, family = np.random.default_rng(0), families.gamma()
    source, center = 10 ** rng.uniform(-2, 3, (2, 400, 2)) * np.array([[[1, -1]]])
    radius = 10 ** rng.uniform(-10, 2, 400)
    solution = project(family, source, ig.KLBall(center, radius)).raise_if_failed()
    expected_kl = np.minimum(radius, compute_kl_to_center(project, family, source, center))
    # Compare square roots, because the error of √KL is proportional to the error of θ.
    distance = compute_kl_to_center(project, family, solution.theta, center) ** 0.5
    np.testing.assert_allclose(distance, expected_kl**0.5, rtol=1e-8, atol=1e-10)
    geodesic = ig.e_geodesic if project is ig.e_project else ig.m_geodesic
    assert_close(solution.theta, geodesic(family, center, source, 1 / (1 + solution.coordinates)))

    warm_started = project(family, source, ig.KLBall(center, radius), start=solution.last_iterate)
    assert_close(warm_started.theta, solution.theta)
    assert warm_started.num_steps.mean() < 0.2


@parametrize_projections
def test_degenerate_radii_and_masked_classes(project):
    categorical, uniform, skewed, masked = (
        families.categorical(3),
        [0, 0, 0],
        [3, 0, 0],
        [3, 0, -INF],
    )
    cases = [
        (skewed, uniform, 0, Status.SUCCESS),
        (skewed, uniform, INF, Status.SUCCESS),
        (skewed, uniform, -1, Status.NO_SOLUTION),
        (skewed, uniform, np.nan, Status.INVALID_INPUT),
        (masked, [0, 0, -INF], 0.1, Status.SUCCESS),
        (skewed, [0, 0, -INF], 0.1, Status.SUCCESS),
        (masked, uniform, 0.5, Status.SUCCESS),
        # Every distribution in this ball has positive mass on the class that the source masks.
        (masked, uniform, 0.1, Status.NO_SOLUTION if project is ig.e_project else Status.SUCCESS),
    ]
    source, center, radius, statuses = (np.float32(x) for x in zip(*cases, strict=True))

    def compute_loss(source, center, radius):
        solution = project(categorical, source, ig.KLBall(center, radius))
        kl = compute_kl_to_center(project, categorical, solution.theta, center)
        return jnp.where(solution.converged, kl, 0).sum(), (solution, kl)

    grads, (solution, kl) = jax.jit(jax.grad(compute_loss, (0, 1, 2), has_aux=True))(
        source, center, radius
    )
    assert solution.status.tolist() == statuses.tolist()
    assert_close(ig.to_mean(categorical, solution.theta[:2]), special.softmax([uniform, skewed], 1))
    assert_close(kl[4:7], radius[4:7])
    assert_close(grads[2][4:7], np.ones(3))
    assert all(np.isfinite(grad).all() for grad in grads)
    assert np.abs(grads[0][2:7]).max() < 1e-5


@parametrize_projections
def test_projection_is_equivariant_under_large_translation(project, x64):
    """Translating the source and the ball by 1.7e9 translates the projection equally."""
    normal, shift = families.normal(), np.array([0, 1.7e9])
    ball = ig.KLBall(normal.from_params(loc=shift, scale=2.0), 0.05)
    standard_params = normal.to_params(
        project(normal, normal.from_params(loc=shift + 4, scale=1.0), ball).theta
    )
    assert_close(standard_params["scale"][1], standard_params["scale"][0], 1e-5)
    assert_close(standard_params["loc"][1] - shift[1], standard_params["loc"][0], 1e-5)
