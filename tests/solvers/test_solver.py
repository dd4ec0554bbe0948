"""Solver statuses, Optax optimizers, warm starts and solver options."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close

families = ig.families
CATEGORICAL, CLASS_VALUES = families.categorical(6), np.arange(1.0, 7)[None]
SUCCESS, BOUNDARY, INVALID_INPUT, NO_SOLUTION = (
    Status.SUCCESS,
    Status.BOUNDARY,
    Status.INVALID_INPUT,
    Status.NO_SOLUTION,
)


def assert_statuses(solution, statuses):
    assert solution.status.tolist() == list(statuses)
    failed = np.array(statuses) > BOUNDARY
    assert (np.asarray(solution.converged) == ~failed).all()
    assert np.isnan(solution.theta[failed]).all()
    assert not np.isnan(solution.theta[~failed]).any()


@pytest.mark.parametrize("use_hints", [True, False])
@pytest.mark.parametrize(
    ("family", "cases"),
    [
        (
            families.normal(),
            [
                ([1, 2], SUCCESS),
                ([1, 1], NO_SOLUTION),
                ([1, 0.5], NO_SOLUTION),
                ([np.nan, 1], INVALID_INPUT),
            ],
        ),
        (
            families.gamma(),
            [
                ([0, 2], SUCCESS),
                ([1, 2], NO_SOLUTION),
                ([0, 1], NO_SOLUTION),
                ([0, -1], NO_SOLUTION),
            ],
        ),
        (
            families.beta(),
            [([-1, -1], SUCCESS), ([-0.5, -0.5], NO_SOLUTION), ([1, -1], NO_SOLUTION)],
        ),
        (families.poisson(), [([1e-30], SUCCESS), ([0], BOUNDARY), ([-1e-3], NO_SOLUTION)]),
        (
            families.categorical(3),
            [
                ([0.5, 0.5, 0], BOUNDARY),
                ([0.5, 0.4, 0.2], NO_SOLUTION),
                ([1, 0.5, -0.5], NO_SOLUTION),
            ],
        ),
    ],
    ids=repr,
)
@pytest.mark.thorough
def test_statuses_of_feasible_and_infeasible_means(family, cases, use_hints):
    eta, statuses = zip(*cases, strict=True)
    family = family if use_hints else family.replace(guess=None)
    assert_statuses(ig.m_project(family, ig.Moments(eta)), statuses)


def test_statuses_of_feasible_boundary_and_infeasible_constraints(dtype):
    targets = np.array([4.5, 5.999, 6, 1, 6.001, -3, np.nan], dtype)[:, None]
    solution = ig.e_project(
        CATEGORICAL, np.zeros(6, dtype), ig.MeanConstraints(CLASS_VALUES, targets)
    )
    assert_statuses(
        solution, [SUCCESS, SUCCESS, BOUNDARY, BOUNDARY, NO_SOLUTION, NO_SOLUTION, INVALID_INPUT]
    )
    assert_close(ig.to_mean(CATEGORICAL, solution.theta[2:4]), np.eye(6)[[5, 0]])
    assert (solution.num_steps < 60).all()
    with pytest.raises(RuntimeError, match=r"(?s)INVALID_INPUT.*at 6.*NO_SOLUTION.*at 4, 5"):
        solution.raise_if_failed()


def test_redundant_constraints_must_be_consistent(dtype):
    constraint_matrix = np.concatenate([CLASS_VALUES, CLASS_VALUES / 3, np.ones((1, 6))]).astype(
        dtype
    )
    targets = np.array([[4.4, 4.4 / 3, 1], [4.4, 1.47, 1], [4.4, 4.4 / 3, 0.99]], dtype)
    solution = ig.e_project(
        CATEGORICAL, np.zeros(6, dtype), ig.MeanConstraints(constraint_matrix, targets)
    )
    assert_statuses(solution, [SUCCESS, NO_SOLUTION, NO_SOLUTION])
    assert_close(CLASS_VALUES @ ig.to_mean(CATEGORICAL, solution.theta[0]), [4.4])
    assert_close(solution.theta[0], solution.coordinates[0] @ constraint_matrix)


@pytest.mark.parametrize(
    "solver",
    [optax.adam(0.05), optax.lbfgs(), optax.sgd(0.3), ig.solvers.newton()],
    ids=["adam", "lbfgs", "sgd", "newton"],
)
def test_optax_optimizers_support_implicit_gradients(solver):
    def solve_concentration(eta):
        return ig.m_project(
            families.gamma().replace(guess=None), ig.Moments(eta), solver=solver
        ).theta[0]

    eta = jnp.array([special.digamma(2.0), 2.0])
    value, grad = jax.value_and_grad(solve_concentration)(eta)
    assert_close(value, 2.0)
    assert_close(grad, np.linalg.inv([[special.polygamma(1, 2), 1], [1, 2]])[0], 1e-4)


def test_solve_stops_at_max_steps_and_resumes_from_last_iterate():
    family, moments = (
        families.gamma().replace(guess=None),
        ig.Moments([[special.digamma(500), 500.0]]),
    )
    stopped = ig.m_project(family, moments, max_steps=3)
    assert_statuses(stopped, [Status.NOT_CONVERGED])
    assert stopped.num_steps == 3
    assert_close(stopped.residual, ig.to_mean(family, stopped.last_iterate) - np.array(moments.eta))
    resumed = ig.m_project(family, moments, start=stopped.last_iterate)
    assert_close(resumed.theta, [[500, -1]])
    assert ig.m_project(family, moments, start=resumed.last_iterate).num_steps <= 1


def test_incorrect_initial_guess_does_not_change_the_solution():
    eta = [special.digamma(3.0), 3.0]
    for guess in (lambda eta: eta * np.nan, lambda eta: jnp.array([1e9, -1e-9]), lambda eta: -eta):
        assert_close(ig.to_natural(families.gamma().replace(guess=guess), eta), [3, -1])


def test_solve_preserves_null_space_component_of_initial_guess():
    probs, start = np.array([0.1, 0.2, 0.3, 0.1, 0.2, 0.1]), np.full(6, 7.0)
    theta = ig.m_project(CATEGORICAL, ig.Moments(probs), start=start).theta
    assert_close(theta, np.log(probs) - np.log(probs).mean() + 7)
    expected = np.linalg.pinv(np.diag(probs) - np.outer(probs, probs))
    assert_close(ig.dual_fisher_information(CATEGORICAL, probs), expected)
