"""The rules of extended precision, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from infogeo_jax._jax.closures import convert_closure
from infogeo_jax.compiler.extended_precision import evaluate_extended
from tests.exact import to_mpf

pytestmark = pytest.mark.optimized  # LLVM fuses products with sums, which must not matter.

MATRIX = np.random.default_rng(1).uniform(1, 2, (6, 6))
# Each maps a vector of positive numbers to one whose entries are not near 0.
FUNCTIONS = {
    "constants": (lambda x: (x + 3.1 + 0.7) * x / 3, lambda x: (x + 3.1 + 0.7) * x / 3),
    "powers": (lambda x: jnp.sqrt(x**-3), lambda x: x ** mp.mpf(-1.5)),
    "log": (jnp.log, np.vectorize(mp.log)),
    "log1p": (jnp.log1p, np.vectorize(mp.log1p)),
    "exp": (lambda x: jnp.exp(-20 / (1 + x)), np.vectorize(lambda x: mp.exp(-20 / (1 + x)))),
    "lgamma": (lambda x: jax.lax.lgamma(x + 1e9), np.vectorize(lambda x: mp.loggamma(x + 1e9))),
    "circle": (lambda x: jnp.cos(x) ** 2 + jnp.sin(x) ** 2, lambda x: 0 * x + 1),
    "sums": (lambda x: jnp.cumsum(x) + x.sum(), lambda x: np.cumsum(x) + x.sum()),
    "dot": (lambda x: MATRIX @ x.reshape(6, -1), lambda x: to_mpf(MATRIX) @ x.reshape(6, -1)),
}


def evaluate_exactly(function, x):
    result = jax.jit(lambda x: evaluate_extended(convert_closure(function, x), x))(x)
    return to_mpf(result.high) + to_mpf(result.low)


@pytest.mark.parametrize(("function", "reference"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_rule_has_twenty_one_digits(function, reference, x64):
    rng = np.random.default_rng(0)
    x = np.r_[10 ** rng.uniform(-12, 12, 60), rng.uniform(0.5, 2, 60)]
    assert np.abs(evaluate_exactly(function, x) / reference(to_mpf(x)) - 1).max() < 1e-21


def test_factorization_and_solve(x64):
    def compute_quadratic(matrix):
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        return (jax.scipy.linalg.solve_triangular(factor, np.ones(6), lower=True) ** 2).sum()

    matrix = MATRIX + MATRIX.T + 10 * np.eye(6)
    expected = sum(mp.lu_solve(mp.matrix(matrix), mp.ones(6, 1)))
    assert abs(evaluate_exactly(compute_quadratic, matrix) / expected - 1) < 1e-21
