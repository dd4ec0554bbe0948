"""The remainder kernels of ``logdet`` and ``inverse_quadratic``, against mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest

from infogeo_jax.compiler.remainders.expansion import Pair
from infogeo_jax.compiler.remainders.matrices import INVERSE_QUADRATIC_RULE, LOGDET_RULE
from infogeo_jax.numerics.reductions import MAX_UNROLLED_SIZE
from tests.exact import assert_close, to_mpf

SIZES = [1, MAX_UNROLLED_SIZE - 1, MAX_UNROLLED_SIZE + 1]
STEPS = [1e-12, 1e-8, 1e-4, 0.3, 1.0, 3.0]
# The factor by which q is scaled after its step.
RATIOS = [1, 1, 1, 1e-40, 1e12, 3.9, 4.1]


def invert_exactly(matrix):
    return np.array((mp.matrix(matrix.tolist()) ** -1).tolist())


def compute_exact_logdet(matrix):
    return mp.log(mp.det(mp.matrix(matrix.tolist())))


def sample_cases(size, condition):
    """Returns v and A at p and q. The coordinates have units over twelve decades."""
    rng = np.random.default_rng(size)
    cases = []
    for step in STEPS:
        for ratio in RATIOS:
            rotation = np.linalg.qr(rng.normal(size=(size, size)))[0]
            root = (
                10 ** rng.uniform(-6, 6, (size, 1))
                * rotation
                * np.geomspace(1, condition, size) ** -0.5
            )
            noise = step * rng.normal(size=(size, size)) / size
            other_root = root @ (np.tril(noise, -1) + np.diag(np.exp(np.diag(noise))))
            start, end = root @ root.T, ratio * other_root @ other_root.T
            start, end = (start + start.T) / 2, (end + end.T) / 2
            whitened = rng.normal(size=size) * 10 ** rng.uniform(0, 3)
            vector = root @ whitened
            # Between far matrices, a tiny step of the solution would be lost in rounding v.
            whitened += (step if ratio == 1 else 1) * rng.normal(size=size)
            other_vector = end @ np.linalg.solve(root.T, whitened)
            cases.append((vector, other_vector, start, end))
    return [np.array(x) for x in zip(*cases, strict=True)]


def assert_close_when_scaled(actual, expected, scales, tolerance):
    """Compares gradients in the units in which every coordinate has the same size."""
    assert_close((actual * scales).ravel(), (expected.astype(float) * scales).ravel(), tolerance)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("condition", [1, 1e6])
def test_kernels(size, condition, x64):
    @jax.vmap
    def evaluate_kernels(u, v, a, b):
        vector, matrix = Pair(u, v, v - u), Pair(a, b, b - a)
        return (
            LOGDET_RULE.compute_remainder(matrix)[0],
            *LOGDET_RULE.subtract_gradients(matrix),
            INVERSE_QUADRATIC_RULE.compute_remainder(vector, matrix)[0],
            *INVERSE_QUADRATIC_RULE.subtract_gradients(vector, matrix),
        )

    cases = sample_cases(size, condition)
    results = map(np.asarray, jax.jit(evaluate_kernels)(*cases))
    for *case, logdet, inverse, quadratic, solution, outer in zip(*cases, *results, strict=True):
        u, v, a, b = map(to_mpf, case)
        a_inverse, b_inverse = invert_exactly(a), invert_exactly(b)
        x, y = a_inverse @ u, b_inverse @ v
        tolerance = 1e-13 * max(condition, 100)
        scales = np.diag(case[2]) ** 0.5
        linear = np.trace(a_inverse @ (b - a))
        assert_close(logdet, compute_exact_logdet(b) - compute_exact_logdet(a) - linear, tolerance)
        assert_close_when_scaled(
            inverse, b_inverse - a_inverse, np.outer(scales, scales), tolerance
        )
        # The error of x grows with its distance from the origin, which is up to 1e3 deviations.
        tolerance *= 1e3
        assert_close(quadratic, v @ y - u @ x - x @ (2 * (v - u) - (b - a) @ x), tolerance)
        assert_close_when_scaled(solution, 2 * (y - x), scales, tolerance)
        expected = np.outer(x, x) - np.outer(y, y)
        assert_close_when_scaled(outer, expected, np.outer(scales, scales), tolerance)
