"""A random composition of JAX's functions and transformations is unchanged by the rewrites."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_sigmoid, log_softmax, logsumexp, sigmoid, softmax, softplus
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

from infogeo_jax.compiler.stable_rewrites import apply_stable_rewrites
from tests.compiler.test_stable_rewrites import WRAPPERS

PROGRAM_COUNT = int(os.environ.get("INFOGEO_PROGRAMS", 10))
# Every array is square, so that a confusion of two axes changes values instead of raising.
SHAPE = (3, 3)
SIGNED_WEIGHTS = np.array([[2.0, 0, -0.5], [1, 3, 0], [-1, 0.5, 2]])


def broadcast_to_shape(x):
    return jnp.broadcast_to(x, SHAPE)


# Each maps positive arrays to a positive array, given a random axis.
POSITIVE_OPERATIONS = [
    lambda a, b, axis: a + b,
    lambda a, b, axis: 1 + 2 * a,
    lambda a, b, axis: a * b.T,
    lambda a, b, axis: a / b[axis, 1],
    lambda a, b, axis: a**2 / b,
    lambda a, b, axis: jnp.sqrt(a),
    lambda a, b, axis: a @ b,
    lambda a, b, axis: jnp.einsum("ij,ki->ik" if axis else "ij,jk->kj", a, b),
    lambda a, b, axis: broadcast_to_shape(a.sum(axis)),
    lambda a, b, axis: broadcast_to_shape(a.mean(axis, keepdims=True)),
    lambda a, b, axis: broadcast_to_shape(a.prod(axis)),
    lambda a, b, axis: broadcast_to_shape(a.sum(axis, where=SIGNED_WEIGHTS > 0)),
    lambda a, b, axis: jnp.where(SIGNED_WEIGHTS > 0, a, b),
    lambda a, b, axis: jnp.concatenate([a[:1], b[:0:-1]]),
    lambda a, b, axis: jnp.stack(jnp.unstack(a), axis),
    lambda a, b, axis: jnp.take(a, np.array([2, 0, 2]), axis),
    lambda a, b, axis: np.abs(SIGNED_WEIGHTS) @ a,
    lambda a, b, axis: (SIGNED_WEIGHTS @ a - b) ** 2 + 1,
    lambda a, b, axis: (SIGNED_WEIGHTS * a + 2 * a - 0.5 * b).T + b.T,
    lambda a, b, axis: jnp.abs(broadcast_to_shape((SIGNED_WEIGHTS * a).sum(axis)) - b),
]
EXPONENTIALS = [
    jnp.exp,
    jnp.exp2,
    jnp.cosh,
    sigmoid,
    softmax,
    lambda x: 3**x,
    lambda x: 1 - sigmoid(x),
    lambda x: 2 + jnp.expm1(x),
    lambda x: jnp.sinh(x) ** 2 + 0.5,
    lambda x: x * x + 0.5,
]
LOGARITHMS = [jnp.log, jnp.log, jnp.log1p, jnp.log2, gammaln, lambda x: jnp.log(1 - 0.5 / (1 + x))]
# Each maps two vectors or scalars to an array of the same shape.
BINARY_FUNCTIONS = [
    jnp.logaddexp,
    jnp.logaddexp2,
    lambda a, b: softplus(a) * b,
    lambda a, b: log_sigmoid(a - b),
    lambda a, b: -(a**2) / (1 + b * b),
    lambda a, b: logsumexp(jnp.stack([a, b]), 0),
    lambda a, b: logsumexp(jnp.stack([a, b]), 0, jnp.stack([3 + b, -(a**2)]), return_sign=True)[0],
    lambda a, b: log_softmax(jnp.stack([a, b]), 0)[1],
    lambda a, b: jnp.logaddexp.reduce(jnp.stack([a, b])),
]


class ProgramGenerator:
    """Samples functions from an array of shape ``SHAPE`` to another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def sample_positive(self, depth):
        if depth == 0:
            exponential, offset = self.choose_option(EXPONENTIALS), self.rng.normal(size=SHAPE)
            return lambda x: exponential(x + offset)
        operation, axis = self.choose_option(POSITIVE_OPERATIONS), self.choose_option([0, 1])
        left, right = (
            self.sample_positive(depth - 1),
            self.sample_positive(self.choose_option(range(depth))),
        )
        return lambda x: operation(left(x), right(x), axis)

    def sample_logarithm(self):
        logarithm, positive = (
            self.choose_option(LOGARITHMS),
            self.sample_positive(self.choose_option([1, 2, 3])),
        )
        return lambda x: logarithm(positive(x))

    def sample_mapped_function(self):
        function = jax.jit(self.choose_option(BINARY_FUNCTIONS))
        if self.choose_option([False, False, True]):
            function = jax.jit(jax.grad(function, self.choose_option([0, 1])))
        function = jax.vmap(function)
        in_axes = self.choose_option([(0, 0), (0, 1), (1, None), (None, 0)])
        mapped = jax.vmap(function, in_axes, self.choose_option([0, 1]))
        offset = self.rng.normal(size=SHAPE)
        return lambda x: mapped(
            *(
                y[0] if axis is None else y
                for y, axis in zip((x, offset - x.T), in_axes, strict=True)
            )
        )

    def sample_function(self):
        function = self.choose_option([self.sample_logarithm, self.sample_mapped_function])()
        for _ in range(self.choose_option([0, 1, 2])):
            function = self.choose_option([*WRAPPERS.values(), map_over_batch])(function)
        return function


def map_over_batch(function):
    return lambda x: jax.vmap(function, 1, 2)(jnp.stack([x, x.T], 1)).mean(2)


@pytest.mark.parametrize("seed", range(PROGRAM_COUNT))
def test_random_program_keeps_its_value_and_gradient(seed, x64):
    generator = ProgramGenerator(seed)
    inner, outer = generator.sample_function(), generator.sample_function()
    theta, weights = generator.rng.normal(size=(2, *SHAPE))

    def compute_psi(theta):
        # The bounded intermediate keeps the reference from overflowing or cancelling. The linear
        # term gives the gradient a scale even if `outer` is constant, as a sum of a softmax is.
        return jnp.sum(weights * outer(lax.atan(inner(theta)) + theta / 4)) + theta[0, 0]

    actual = jax.jit(jax.value_and_grad(lambda x: apply_stable_rewrites(compute_psi, x)(x)))(theta)
    expected = jax.jit(jax.value_and_grad(compute_psi))(theta)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        tolerance = 1e-9 * np.abs(expected_part).max()
        assert_allclose(actual_part, expected_part, rtol=0, atol=tolerance, equal_nan=False)
