"""Values and derivatives of projections that are large enough to need matrix-free solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

pytestmark = [pytest.mark.thorough, pytest.mark.optimized]

families = ig.families
SIDE_LENGTH = 256


def compute_margins(eta):
    table = eta.reshape(round(eta.size**0.5), -1)
    return table.sum(1), table.sum(0)


def rake_table(log_table, rows, columns):
    family = families.categorical(log_table.size)
    return ig.e_project(
        family, log_table.ravel(), ig.MeanConstraints(compute_margins, (rows, columns))
    )


def run_sinkhorn(log_table, rows, columns):
    table = np.exp(np.asarray(log_table, float))
    rows, columns = (np.asarray(x, float) / np.sum(x, dtype=float) for x in (rows, columns))
    for _ in range(3000):
        table *= (rows / np.maximum(table.sum(1), 1e-300))[:, None]
        table *= columns / np.maximum(table.sum(0), 1e-300)
    return table.ravel()


@pytest.fixture(scope="module")
def raking_problem():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=(2, SIDE_LENGTH))
    return np.float32(-46 * (x[:, None] - y) ** 2), *np.float32(
        rng.dirichlet(np.ones(SIDE_LENGTH), 2)
    )


def test_raking_over_twenty_orders_of_magnitude_with_and_without_zero_margins(raking_problem):
    log_table, rows, columns = raking_problem
    sparse_rows = np.where(np.arange(SIDE_LENGTH) % 50, rows, 0)
    for targets, status in [
        (rows, Status.SUCCESS),
        (sparse_rows / sparse_rows.sum(), Status.BOUNDARY),
    ]:
        solution = rake_table(log_table, targets, columns)
        assert solution.status == status
        probs = ig.to_mean(families.categorical(SIDE_LENGTH**2), solution.theta)
        assert_close(probs, run_sinkhorn(log_table, targets, columns))


def test_infeasible_margins_are_detected_in_few_steps(raking_problem):
    log_table, rows, columns = raking_problem
    masked_table = log_table.copy()
    masked_table[:200, 56:] = -np.inf
    for solution in (
        rake_table(log_table, rows * np.float32(1.001), columns),
        rake_table(masked_table, rows, columns),
    ):
        assert solution.status == Status.NO_SOLUTION
        assert solution.num_steps < 10


@pytest.mark.parametrize("side_length", [40, 150])
def test_margins_that_force_a_diagonal_solution(side_length):
    uniform = np.full(side_length, 1 / side_length, np.float32)
    solution = rake_table(
        np.where(np.tri(side_length), 0, -np.inf).astype(np.float32), uniform, uniform
    )
    assert solution.status == Status.BOUNDARY
    assert solution.num_steps < 60
    assert_close(
        ig.to_mean(families.categorical(side_length**2), solution.theta), np.diag(uniform).ravel()
    )


def test_first_and_second_derivatives_of_raking(raking_problem, x64):
    rng = np.random.default_rng(1)
    log_table, rows, columns = (np.float64(x) for x in raking_problem)
    weights, direction = rng.normal(size=(2, SIDE_LENGTH, SIDE_LENGTH))

    def compute_loss(s):
        perturbed_margins = (
            jax.nn.softmax(np.log(x) + s * m)
            for x, m in [(rows, direction[0]), (columns, direction[1])]
        )
        return (
            jax.nn.softmax(rake_table(log_table + s * direction, *perturbed_margins).theta)
            @ weights.ravel()
        )

    compute_derivatives = jax.jit(lambda s: jax.jvp(jax.value_and_grad(compute_loss), (s,), (1.0,)))
    at_minus_step, at_zero, at_plus_step = (
        np.array(compute_derivatives(s)) for s in (-1e-4, 0.0, 1e-4)
    )
    np.testing.assert_allclose(
        [at_zero[0, 1], at_zero[1, 1]], (at_plus_step[0] - at_minus_step[0]) / 2e-4, rtol=1e-6
    )


def test_group_constraints_on_large_masked_vocabulary():
    size, rng = 50_000, np.random.default_rng(2)
    family, groups = families.categorical(size), rng.integers(1000, size=size)
    logits = np.float32(np.where(rng.random((3, size)) < 0.3, -np.inf, rng.normal(0, 4, (3, size))))
    logits[2] = -np.inf
    group_probs, weights = (
        np.float32(rng.dirichlet(np.ones(1000))),
        np.float32(rng.normal(size=size)),
    )
    onto = ig.MeanConstraints(lambda eta: jax.ops.segment_sum(eta, groups, 1000), group_probs)

    def compute_loss(logits):
        solution = ig.e_project(family, logits, onto)
        probs = ig.to_mean(family, solution.theta)
        return jnp.where(solution.converged, probs @ weights, 0).sum(), (solution, probs)

    grad, (solution, probs) = jax.jit(jax.grad(compute_loss, has_aux=True))(logits)
    assert solution.status.tolist() == [0, 0, Status.INVALID_INPUT]
    np.testing.assert_array_equal(solution.theta[:2] == -np.inf, logits[:2] == -np.inf)
    assert not grad[2].any()
    for row in range(2):
        expected = special.softmax(logits[row].astype(float))
        expected *= (group_probs / np.bincount(groups, expected))[groups]
        assert_close(probs[row], expected)
        assert_close(
            grad[row],
            expected * (weights - (np.bincount(groups, expected * weights) / group_probs)[groups]),
        )


@pytest.mark.parametrize(
    ("family", "sample_theta"),
    [
        (families.dirichlet(2000), lambda rng: 10 ** rng.uniform(-1, 2, 2000)),
        (
            ig.independent(families.gamma(), 1000),
            lambda rng: (10 ** rng.uniform(-1, 2, (1000, 2)) * [[1, -1]]).ravel(),
        ),
        (
            ig.independent(families.categorical(4), 200),
            lambda rng: np.log(rng.dirichlet(np.ones(4), 200)).ravel(),
        ),
        (
            families.multivariate_normal(24),
            lambda rng: families.multivariate_normal(24).from_params(
                loc=rng.normal(size=24), covariance_matrix=np.cov(rng.normal(size=(24, 60)))
            ),
        ),
    ],
    ids=["dirichlet", "gammas", "categoricals", "multivariate_normal"],
)
def test_high_dimensional_legendre_round_trip_and_its_derivative(family, sample_theta, x64):
    rng = np.random.default_rng(3)
    theta = sample_theta(rng)

    def compute_round_trip(theta):
        return ig.to_mean(
            family, ig.to_natural(family.replace(guess=None), ig.to_mean(family, theta))
        )

    direction = rng.normal(size=theta.shape) * theta
    actual = jax.jit(lambda *x: jax.jvp(compute_round_trip, *x))((theta,), (direction,))
    assert_close(actual[0], ig.to_mean(family, theta))
    assert_close(actual[1], ig.fisher_vector_product(family, theta, direction))


def test_memory_is_linear_in_table_size():
    def measure_temporary_bytes(side_length):
        args = (
            jnp.zeros((side_length, side_length)),
            jnp.ones(side_length) / side_length,
            jnp.ones(side_length) / side_length,
        )
        grad = jax.jit(jax.grad(lambda *args: rake_table(*args).value, (0, 1, 2)))
        return grad.lower(*args).compile().memory_analysis().temp_size_in_bytes

    # The limit is 80 float64 values per cell; a dense constraint matrix would need 2,000.
    assert measure_temporary_bytes(1000) < 8 * 80 * 1000**2
