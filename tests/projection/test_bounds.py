"""Bounds on means: active, inactive, redundant and infeasible."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

pytestmark = pytest.mark.thorough

families = ig.families
CATEGORICAL, CLASS_VALUES, INF = families.categorical(6), np.arange(1.0, 7), np.inf


def test_random_bounds_satisfy_kkt_conditions(dtype):
    """There are more constraints than classes, so active rows are often linearly dependent."""
    rng = np.random.default_rng(0)
    logits, rows = 3 * rng.normal(size=(500, 6)), rng.normal(size=(500, 9, 6))
    feasible_theta = rng.normal(size=(500, 6))
    feasible_means = np.einsum("bmd,bd->bm", rows, special.softmax(feasible_theta, 1))
    slack = 10 ** rng.uniform(-3, 0.5, (2, 500, 9)) / rng.choice([1, 1, 1e-300], (2, 500, 9))
    slack[slack > 10] = INF
    logits, rows, lower, upper = (
        x.astype(dtype).astype(float)
        for x in (logits, rows, feasible_means - slack[0], feasible_means + slack[1])
    )
    bounds = ig.MeanBounds(*(x.astype(dtype) for x in (rows, lower, upper)))
    solution = ig.e_project(CATEGORICAL, logits.astype(dtype), bounds).raise_if_failed()
    theta, multipliers = np.asarray(solution.theta, float), np.asarray(solution.coordinates, float)
    tolerance = 1e-5 if dtype == "float32" else 1e-9
    means = np.einsum("bmd,bd->bm", rows, special.softmax(theta, 1))
    assert ((lower - tolerance < means) & (means < upper + tolerance)).all()
    assert (np.abs(means - lower)[multipliers > 0] < tolerance).all()
    assert (np.abs(means - upper)[multipliers < 0] < tolerance).all()
    assert_close(solution.theta, logits + np.einsum("bmd,bm->bd", rows, multipliers))

    kl_via_projection = ig.kl_divergence(CATEGORICAL, feasible_theta, theta) + solution.value
    assert (
        ig.kl_divergence(CATEGORICAL, feasible_theta, logits) >= kl_via_projection - tolerance
    ).all()


def test_inactive_active_boundary_and_infeasible_bounds(dtype):
    cases = [
        ([3, -INF], [4, INF], Status.SUCCESS),
        ([4.5, 9], [INF, INF], Status.SUCCESS),  # The same bound twice.
        ([4.5, -INF], [INF, 9], Status.SUCCESS),  # Two inequalities that form an equality.
        ([4.5, 9], [4.5, 9], Status.SUCCESS),
        ([6, -INF], [INF, INF], Status.BOUNDARY),
        ([6.5, -INF], [INF, INF], Status.NO_SOLUTION),
        ([4.5, -INF], [INF, 8], Status.NO_SOLUTION),
        ([4, -INF], [3, INF], Status.NO_SOLUTION),
        ([np.nan, 0], [INF, INF], Status.INVALID_INPUT),
    ]
    lower, upper, statuses = (np.array(x, dtype) for x in zip(*cases, strict=True))
    bounds = ig.MeanBounds(np.stack([CLASS_VALUES, 2 * CLASS_VALUES]).astype(dtype), lower, upper)
    solution = ig.e_project(CATEGORICAL, np.zeros(6, dtype), bounds)
    assert solution.status.tolist() == statuses.tolist()
    assert (solution.num_steps[5:] < 20).all()
    multiplier = optimize.brentq(
        lambda r: special.softmax(r * CLASS_VALUES) @ CLASS_VALUES - 4.5, 0, 1, xtol=1e-14
    )
    expected = [np.ones(6) / 6, *[special.softmax(multiplier * CLASS_VALUES)] * 3, np.eye(6)[5]]
    assert_close(ig.to_mean(CATEGORICAL, solution.theta[:5]), expected)


def test_feasible_source_is_unchanged_with_identity_jacobian():
    source = jnp.array([0.3, -INF, 0.1, 0.7, -0.2, 0.0])
    for onto in (
        ig.MeanBounds(CLASS_VALUES[None], 2, 5),
        ig.KLBall(source + 0.01 * CLASS_VALUES, 0.5),
    ):
        for project in (ig.e_project, ig.m_project):
            theta, pushforward = jax.linearize(
                lambda x, p=project, s=onto: p(CATEGORICAL, x, s).theta, source
            )
            np.testing.assert_array_equal(theta, source)
            np.testing.assert_array_equal(jax.vmap(pushforward)(jnp.eye(6)), np.diag(source > -INF))


def test_only_active_bounds_have_gradients():
    def compute_projected_scale(bounds):
        onto = ig.MeanBounds(jnp.eye(2), bounds[0], bounds[1])
        return families.normal().to_params(
            ig.e_project(families.normal(), [0.0, -0.5], onto).theta
        )["scale"]

    # The active bounds are mean = 3 and second moment = 9.25, so the scale is √(9.25 − 3²).
    assert_close(
        jax.grad(compute_projected_scale)(jnp.array([[3, 1], [INF, 9.25]])).ravel(), [-6, 0, 0, 1]
    )


def test_upper_bound_on_each_of_many_classes():
    """The solution is min(upper_bound, c·p), where c normalizes it."""
    size, upper_bound = 5000, np.float32(1e-3)
    logits = np.random.default_rng(1).normal(0, 2, size).astype(np.float32)
    logits[::7] = -INF
    probs = special.softmax(logits.astype(float))
    factor = optimize.brentq(lambda c: np.minimum(upper_bound, c * probs).sum() - 1, 1, 1e3)
    solution = ig.e_project(
        families.categorical(size), logits, ig.MeanBounds(lambda eta: eta, upper=upper_bound)
    )
    assert_close(
        ig.to_mean(families.categorical(size), solution.theta),
        np.minimum(upper_bound, factor * probs),
    )
