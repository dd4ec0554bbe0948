"""A ψ with a log-determinant is NaN outside the connected component of its reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import infogeo_jax as ig
from infogeo_jax.compiler.stable_rewrites import apply_stable_rewrites, rewrite_log_partition

pytestmark = pytest.mark.usefixtures("x64")


def compute_logdet(matrix):
    return jnp.linalg.slogdet(matrix)[1]


def build_matrix(eigenvalues):
    """Returns a dense symmetric matrix that has ``eigenvalues``."""
    size = len(eigenvalues)
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    return basis @ jnp.diag(eigenvalues) @ basis.T


def evaluate_rewritten(function, reference, points):
    rewritten = rewrite_log_partition(function, jnp.asarray(reference, float))
    return jax.jit(jax.vmap(rewritten))(np.array(points, float))


def map_last_axis(matrix):
    # With as many matrices as rows, the shape does not identify the batch axis.
    matrices = jnp.stack([matrix * (-1) ** index for index in range(len(matrix))], -1)
    return jax.vmap(compute_logdet, -1)(matrices).mean()


def scan_matrices(matrix):
    def add_term(total, sign):
        return total + compute_logdet(sign * matrix) / 2, None

    return lax.scan(add_term, 0.0, np.array([1.0, -1.0]))[0]


def iterate_matrices(matrix):
    def add_term(state):
        return state[0] + 1, -state[1], state[2] + compute_logdet(state[1]) / 2

    return lax.while_loop(lambda state: state[0] < 2, add_term, (0, matrix, 0.0))[2]


custom_logdet = jax.custom_jvp(compute_logdet)
custom_logdet.defjvps(lambda tangent, _, matrix: jnp.trace(jnp.linalg.solve(matrix, tangent)))

LOGDET_FORMS = {
    "slogdet": compute_logdet,
    "log det": lambda m: jnp.log(jnp.linalg.det(m)),
    "log abs det": lambda m: jnp.log(jnp.abs(jnp.linalg.det(m))),
    "vmap": map_last_axis,
    "qr": lambda m: jnp.linalg.slogdet(m, method="qr")[1],
    "negative definite": lambda m: compute_logdet(-m),
    "inverse": lambda m: -compute_logdet(jnp.linalg.inv(m)),
    "power": lambda m: -2 * jnp.log(3 / jnp.sqrt(9 * jnp.linalg.det(m))),
    "complex": lambda m: compute_logdet(m * np.outer([1, 1j, -1], [1, -1j, -1])),
    "batch": lambda m: compute_logdet(jnp.stack([m, -m])).mean(),
    "checkpoint": jax.checkpoint(jax.jit(compute_logdet)),
    "cond": lambda m: lax.cond(m[0, 0] > 1, compute_logdet, lambda m: compute_logdet(-m), m),
    "scan": scan_matrices,
    "while": iterate_matrices,
    "custom_jvp": custom_logdet,
}
# JAX has separate implementations for small matrices.
OTHER_SIZES = [(name, size) for name in list(LOGDET_FORMS)[:4] for size in (1, 2, 4)]


@pytest.mark.parametrize(("name", "size"), [(name, 3) for name in LOGDET_FORMS] + OTHER_SIZES)
def test_definiteness_must_match_reference(name, size):
    def compute_psi(theta):
        return -LOGDET_FORMS[name](build_matrix(theta))

    valid = np.arange(size) + 1.5
    points = [np.where(np.arange(size) < count, -valid, valid) for count in range(size + 1)]
    actual = evaluate_rewritten(compute_psi, np.ones(size), points)
    assert_allclose(actual, [-np.log(valid).sum()] + [np.nan] * size, rtol=1e-12)


@pytest.mark.parametrize("name", ["slogdet", "log abs det", "while"])
def test_derivatives_are_unchanged(name):
    theta = np.array([1.5, 4.0])
    family = ig.Family(lambda t: -LOGDET_FORMS[name](build_matrix(t)), [1.0, 1.0])
    assert_allclose(ig.to_mean(family, theta), -1 / theta, rtol=1e-12)
    assert_allclose(ig.fisher_information(family, theta), np.diag(theta**-2), atol=1e-12)


@pytest.mark.parametrize("name", ["slogdet", "log abs det"])
@pytest.mark.parametrize("reference", [[0.0, 0.0], [3.0, 1.0]])
def test_sign_of_nonsymmetric_determinant_must_match_reference(name, reference):
    def compute_psi(theta):
        return -LOGDET_FORMS[name](jnp.array([[1, theta[0]], [theta[1], 1]]))

    # The symmetric part is indefinite at both points.
    actual = evaluate_rewritten(compute_psi, reference, [[50, 0.01], [50, 0.1]])
    expected = [np.log(2), np.nan] if reference[0] == 0 else [np.nan, -np.log(4)]
    assert_allclose(actual, expected, rtol=1e-12)


UNRESTRICTED_FUNCTIONS = {
    "no logarithm": lambda t: jnp.linalg.det(build_matrix(t)),
    "term of a sum": lambda t: jnp.log(50 + jnp.linalg.det(build_matrix(t))),
    "constant": lambda t: t.sum() * compute_logdet(np.diag([1.0, -2.0])),
    "scalar": lambda t: (jnp.log(jnp.abs(jnp.sinh(t))) - jnp.log(jnp.abs(t))).sum(),
    "discarded": lambda t: jnp.where(t.min() > 0, compute_logdet(build_matrix(t)), t.sum()),
    "ratio": lambda t: jnp.log(
        jnp.linalg.det(jnp.exp(jnp.outer(t, np.arange(2.0)))) / jnp.linalg.det(-jnp.vander(t)) * -1
    ),
}


@pytest.mark.parametrize("name", UNRESTRICTED_FUNCTIONS)
def test_other_functions_keep_their_domain(name):
    function, points = UNRESTRICTED_FUNCTIONS[name], np.array([[2.0, -3.0], [-1.0, -2.0]])
    actual = evaluate_rewritten(function, [1.0, 2.0], points)
    assert_allclose(actual, jax.jit(jax.vmap(function))(points), rtol=1e-12, equal_nan=False)


def test_overflow_is_not_a_domain_error():
    def compute_psi(theta):
        return (
            jnp.log(1 + jnp.exp(theta[0]))
            - jnp.log(jnp.exp(theta).sum())
            - compute_logdet(jnp.diag(theta))
        )

    assert_allclose(evaluate_rewritten(compute_psi, [1, 1], [[1e3, 1]]), [-np.log(1e3)], rtol=1e-9)


def test_constant_determinant_adds_no_equations():
    function, theta = UNRESTRICTED_FUNCTIONS["constant"], jnp.ones(2)
    actual = rewrite_log_partition(function, theta).func.jaxpr.eqns
    assert len(actual) == len(apply_stable_rewrites(function, theta).func.jaxpr.eqns)


@pytest.mark.thorough
def test_determinant_of_observation_does_not_restrict_theta():
    family = ig.Family.from_statistics(
        lambda x: x[None],
        ig.Interval(0.0),
        log_base_measure=lambda x: 2 * compute_logdet((x - 1)[None, None]),
        reference=[-1.0],
    )
    # The integral of (x − 1)² exp(−x / 4) is 2·4³ − 2·4² + 4.
    assert_allclose(ig.log_partition(family, [-0.25]), np.log(100), rtol=1e-7)


def test_traced_reference_and_weights():
    def compute_psi(shift, theta):
        return -compute_logdet(build_matrix(theta + shift))

    def evaluate_psi(shift, reference):
        return ig.log_partition(ig.Family(Partial(compute_psi, shift), reference), [-2.0, -3.0])

    shifts, references = np.array([0.0, 0.0, 4.0]), np.array([[1.0, 1], [-1, -1], [-1, -1]])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(evaluate_psi)))(shifts, references)
    assert_allclose(values, [np.nan, -np.log(6), -np.log(2)], rtol=1e-12)
    assert_allclose(slopes[1:], [1 / 2 + 1 / 3, -1 / 2 - 1], rtol=1e-12)


def test_m_project_recovers_covariances():
    rows, columns = np.triu_indices(3)

    def compute_psi(theta):
        upper = jnp.zeros((3, 3)).at[rows, columns].set(theta)
        return -compute_logdet(-upper - upper.T) / 2

    reference = np.where(rows == columns, -0.5, 0)
    family = ig.Family(compute_psi, reference)
    factors = np.random.default_rng(0).normal(size=(64, 3, 5))
    covariances = factors @ factors.mT
    result = ig.m_project(family, ig.Moments(covariances[:, rows, columns]))
    assert_array_equal(result.status, ig.Status.SUCCESS)
    expected = -np.linalg.inv(covariances)[:, rows, columns] * np.where(rows == columns, 0.5, 1)
    assert_allclose(result.theta, expected, rtol=1e-6, atol=1e-9)

    invalid = reference * np.where(rows < 2, -1, 1)  # The determinant is positive.
    assert not ig.in_domain(family, invalid)
    assert np.isnan(ig.kl_divergence(family, reference, invalid))
