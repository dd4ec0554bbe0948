"""Fisher–Rao and α-geodesics, compared with closed forms and identities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import infogeo_jax as ig
from tests.distances import (
    CLOSED_FORMS,
    compute_hyperbolic_distance,
    compute_spherical_distance,
    sample_normal_points,
)
from tests.exact import assert_close
from tests.registry import REGISTRY

families, GEODESIC_TOLERANCE = ig.families, 1e-6
pytestmark = pytest.mark.thorough
GAMMA = families.gamma()
P, Q, R = (REGISTRY["gamma"].sample_points(seed, 6, 1, "float64") for seed in range(3))


def compute_inner_product(family, theta, u, v):
    return (u * ig.fisher_vector_product(family, theta, v)).sum(-1)


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_distances_match_closed_forms_over_six_orders_of_magnitude(name, x64):
    (family, sample_points, closed_form), rng = CLOSED_FORMS[name], np.random.default_rng(0)
    p, q = sample_points(rng, 200, 3), sample_points(rng, 200, 3)
    q[:40] = p[:40] * (1 + np.geomspace(1e-6, 1e-2, 40)[:, None])
    actual = np.asarray(ig.fisher_rao_distance(family, p, q))
    is_solved = ~np.isnan(actual)
    assert is_solved.mean() >= 0.99
    np.testing.assert_allclose(
        actual[is_solved], closed_form(p, q)[is_solved], rtol=GEODESIC_TOLERANCE
    )


def test_distance_with_200_classes_matches_closed_form():
    p, q = np.random.default_rng(1).normal(size=(2, 200))
    assert_close(
        ig.fisher_rao_distance(families.categorical(200), p, q),
        compute_spherical_distance(p, q),
        GEODESIC_TOLERANCE,
    )


def test_distance_satisfies_metric_axioms(x64):
    points = np.concatenate([P, Q, R])
    distances = np.asarray(ig.fisher_rao_distance(GAMMA, points[:, None], points))
    np.testing.assert_allclose(distances, distances.T, rtol=GEODESIC_TOLERANCE)
    assert (np.diag(distances) == 0).all()
    assert (distances[:, None] <= distances[:, :, None] + distances[None] + 1e-12).all()


def test_invalid_rows_do_not_affect_other_distances_or_gradients():
    p = jnp.array([[0.0, 1, 2], [0, -np.inf, 2], [0, np.nan, 2], [5, 5, 5]])

    def compute_total_distance(q):
        distances = ig.fisher_rao_distance(families.categorical(3), p, q)
        return jnp.where(jnp.isnan(distances), 0, distances).sum(), distances

    grad, distances = jax.grad(compute_total_distance, has_aux=True)(jnp.zeros(3))
    np.testing.assert_allclose(
        distances, [compute_spherical_distance(np.arange(3), np.zeros(3)), np.nan, np.nan, 0], 1e-6
    )
    steps = 1e-6 * np.eye(3)
    assert_close(
        grad,
        (
            compute_spherical_distance(np.arange(3), steps)
            - compute_spherical_distance(np.arange(3), -steps)
        )
        / 2e-6,
    )


def test_gradient_and_hessian_of_squared_distance(x64):
    p, q = sample_normal_points(np.random.default_rng(2), 2, 0.5)

    def evaluate_closed_form(p):
        (m1, s1), (m2, s2) = ((-t[0] / t[1] / 2, (-2 * t[1]) ** -0.5) for t in (p, q))
        return 8 * jnp.arcsinh(jnp.hypot((m1 - m2) / 2**0.5, s1 - s2) / (2 * (s1 * s2) ** 0.5)) ** 2

    def compute_squared_distance(p):
        return ig.fisher_rao_distance(families.normal(), p, q) ** 2

    assert_close(evaluate_closed_form(p), compute_hyperbolic_distance(p, q) ** 2)
    assert_close(
        jax.hessian(compute_squared_distance)(p),
        jax.hessian(evaluate_closed_form)(p),
        GEODESIC_TOLERANCE,
    )
    covector = ig.fisher_vector_product(families.normal(), p, ig.log_map(families.normal(), p, q))
    assert_close(jax.grad(compute_squared_distance)(p), -2 * covector, GEODESIC_TOLERANCE)


def test_distance_gradient_wrt_family_parameter(x64):
    def compute_distance(count):
        return ig.fisher_rao_distance(families.negative_binomial(count), [-3.0], [-0.2])

    assert_close(jax.grad(compute_distance)(3.0), compute_distance(3.0) / 6, GEODESIC_TOLERANCE)


def test_exp_map_inverts_log_map(x64):
    alpha = np.array([-1, -0.4, 0, 0.7, 1])[:, None]
    velocity = ig.log_map(GAMMA, P, Q, alpha)
    assert_close(
        ig.exp_map(GAMMA, P, velocity, alpha),
        np.broadcast_to(Q, velocity.shape),
        GEODESIC_TOLERANCE,
    )
    assert_close(velocity[-1], Q - P)
    assert_close(
        compute_inner_product(GAMMA, P, velocity[2], velocity[2]) ** 0.5,
        ig.fisher_rao_distance(GAMMA, P, Q),
        GEODESIC_TOLERANCE,
    )


def test_alpha_geodesic_matches_scipy_ode_solution(x64):
    """Categorical α-geodesics are straight lines in a power of the unnormalized probabilities."""
    p, q, categorical = np.array([0.0, -3, 2]), np.array([4.0, 1, -2]), families.categorical(3)
    path = np.asarray(ig.alpha_geodesic(categorical, p, q, np.linspace(0, 1, 9), 0.5))
    powers = special.softmax(path, 1) ** 0.25
    np.testing.assert_allclose(powers @ np.cross(powers[0], powers[-1]), 0, atol=1e-7)
    assert (path[0] == p).all()
    assert (path[-1] == q).all()

    def compute_state_derivative(t, y):
        probs = special.softmax(y[:3])
        return np.r_[y[3:], -0.25 * (y[3:] - probs @ y[3:]) ** 2]

    initial_state = np.r_[p, ig.log_map(categorical, p, q, 0.5)]
    ode_solution = integrate.solve_ivp(
        compute_state_derivative,
        (0, 1),
        initial_state,
        t_eval=np.linspace(0, 1, 9),
        rtol=1e-12,
        atol=1e-12,
    )
    assert_close(
        special.softmax(path, 1), special.softmax(ode_solution.y[:3].T, 1), GEODESIC_TOLERANCE
    )


def test_alpha_geodesic_reduces_to_e_m_and_fisher_rao_geodesics(x64):
    t, p, q = np.array([0, 1e-3, 0.3, 0.5, 0.9, 1]), P[:, None], Q[:, None]
    e_path, m_path, path = ig.alpha_geodesic(GAMMA, p, q, t, np.array([1, -1, 0])[:, None, None])
    assert_close(e_path, ig.e_geodesic(GAMMA, p, q, t), GEODESIC_TOLERANCE)
    assert_close(m_path, ig.m_geodesic(GAMMA, p, q, t), GEODESIC_TOLERANCE)
    lengths = ig.fisher_rao_distance(GAMMA, p, path)
    assert_close(lengths, lengths[:, -1:] * t[None], GEODESIC_TOLERANCE)


def test_geodesic_is_differentiable_and_extrapolates_beyond_endpoints(x64):
    def evaluate_closed_form(q, t):
        return 2 * jnp.log(1 + t * (jnp.exp(q[0] / 2) - 1))

    def evaluate_geodesic(q, t):
        return ig.fisher_rao_geodesic(families.poisson(), [0.0], q, t)[0]

    q, t = jnp.array([3.0]), jnp.array([-0.1, 0.0, 0.4, 1.0, 2.0])
    actual, expected = (
        jax.vmap(jax.value_and_grad(g, (0, 1)), (None, 0))(q, t)
        for g in (evaluate_geodesic, evaluate_closed_form)
    )
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(a.ravel(), b.ravel(), GEODESIC_TOLERANCE)
    assert np.isnan(evaluate_geodesic(q, -1.0))


def test_dual_parallel_transport_preserves_inner_product(x64):
    u, v = P * [0.3, 1], P * [1, -0.2]
    alpha = np.array([0, 0.5, 1])[:, None]
    transported_u, transported_v = (
        ig.parallel_transport(GAMMA, x, P, Q, s * alpha, along=alpha) for x, s in ((u, 1), (v, -1))
    )
    assert_close(
        compute_inner_product(GAMMA, Q, transported_u, transported_v),
        np.tile(compute_inner_product(GAMMA, P, u, v), (3, 1)),
        GEODESIC_TOLERANCE,
    )
    assert_close(transported_u[2], u)
    transported_velocity = ig.parallel_transport(GAMMA, ig.log_map(GAMMA, P, Q, alpha), P, Q, alpha)
    assert_close(transported_velocity, -ig.log_map(GAMMA, Q, P, alpha), GEODESIC_TOLERANCE)
