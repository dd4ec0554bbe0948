"""Invalid calls raise at trace time. Invalid values fail only their own batch element."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln

import infogeo_jax as ig
from tests.exact import assert_close

GAMMA = ig.families.gamma()
VALID_THETA = [2.0, -1.0]
PSI_ONLY_FAMILY = ig.Family(lambda theta: jnp.exp(theta[0]), [0.0])

INVALID_CALLS = [
    (lambda: ig.to_mean(GAMMA, [1.0, 2.0, 3.0]), ValueError, r"\(2,\).*\(3,\)"),
    (lambda: ig.to_mean(PSI_ONLY_FAMILY, 1.0), ValueError, r"\(1,\).*\(\).*last axis"),
    (
        lambda: ig.kl_divergence(GAMMA, [VALID_THETA] * 3, [VALID_THETA] * 4),
        ValueError,
        r"\(3, 2\).*\(4, 2\)",
    ),
    (lambda: ig.pairwise_kl(GAMMA, VALID_THETA, [VALID_THETA]), ValueError, r"n.*2\).*\(2,\)"),
    (lambda: ig.fit(GAMMA, [1, 2, 3], [1, 1]), ValueError, r"\(3,\).*\(2,\)"),
    (lambda: ig.fit(ig.families.dirichlet(3), [[0.5, 0.5]]), ValueError, r"3\).*\(1, 2\)"),
    (lambda: ig.fit(PSI_ONLY_FAMILY, [1, 2]), ValueError, "sufficient_statistics"),
    (lambda: ig.to_mean(ig.families.gamma, VALID_THETA), TypeError, "Call it first"),
    (lambda: ig.to_mean(GAMMA, ["a", "b"]), TypeError, "real numbers"),
    (lambda: ig.to_mean(GAMMA, [[1, 2], [3]]), TypeError, "rectangular"),
    (lambda: ig.to_mean(GAMMA, [1j, 2]), TypeError, "real numbers"),
    (lambda: ig.Family(jnp.exp, [0.0]), ValueError, r"scalar.*\(1,\)"),
    (lambda: ig.Family(lambda t: jnp.log(t[0]), [-1.0]), ValueError, "inside the domain"),
    (lambda: ig.Family(lambda t: t[0], 1.0), ValueError, r"\(d,\)"),
    (
        lambda: ig.Family(lambda t: t[0] ** 2 + t[1] ** 2, [1.0]),
        ValueError,
        "length of `reference`",
    ),
    (lambda: GAMMA.from_params(shape=1.0, rate=1.0), TypeError, "concentration"),
    (lambda: GAMMA.from_params(rate=1.0), TypeError, "concentration"),
    (lambda: ig.families.bernoulli().from_params(probs=0.5, logits=0), TypeError, "exactly one"),
    (lambda: ig.families.categorical(2.5), ValueError, "integer"),
    (lambda: ig.cumulant(GAMMA, VALID_THETA, -1), ValueError, "order"),
    (lambda: ig.e_project(GAMMA, ig.Moments(VALID_THETA)), TypeError, "m_project"),
    (lambda: ig.m_project(GAMMA, VALID_THETA, solver="adam"), TypeError, "optax"),
    (
        lambda: ig.m_project(GAMMA, VALID_THETA, ig.NaturalAffine([[1.0]])),
        ValueError,
        r"\(2, .*\(1, 1\)",
    ),
    (
        lambda: ig.e_project(GAMMA, VALID_THETA, ig.MeanConstraints([[0, 1]], [1, 2])),
        ValueError,
        r"\(1,\).*\(2,\)",
    ),
    (
        lambda: ig.e_project(GAMMA, VALID_THETA, ig.MeanConstraints(jnp.square, VALID_THETA)),
        ValueError,
        "linear",
    ),
]


@pytest.mark.parametrize(("invalid_call", "error", "message"), INVALID_CALLS)
def test_invalid_calls_raise_descriptive_errors(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call()


POINTWISE_FUNCTIONS = {
    "log_partition": lambda x: ig.log_partition(GAMMA, x),
    "to_mean": lambda x: ig.to_mean(GAMMA, x),
    "fisher_information": lambda x: ig.fisher_information(GAMMA, x),
    "log_prob": lambda x: ig.log_prob(GAMMA, x, 1.5),
    "kl_divergence": lambda x: ig.kl_divergence(GAMMA, x, [3.0, -2.0]),
    "pairwise_kl": lambda x: ig.pairwise_kl(GAMMA, x, [[3.0, -2.0], [1.0, -1.0]]),
    "e_geodesic": lambda x: ig.e_geodesic(GAMMA, x, [3.0, -2.0], 0.5),
    "m_geodesic": lambda x: ig.m_geodesic(GAMMA, x, [3.0, -2.0], 0.5),
    "to_params": lambda x: GAMMA.to_params(x)["rate"],
    "from_params": lambda x: GAMMA.from_params(concentration=x[:, 0], rate=-x[:, 1]),
    "to_natural": lambda x: ig.to_natural(GAMMA, x * jnp.array([[-1, -1]]) * (x[:, :1] > 0)),
    "e_project": lambda x: ig.e_project(GAMMA, x, ig.MeanConstraints([[0, 1]], [3.0])).theta,
    "fit": lambda x: ig.fit(GAMMA, x * jnp.array([[1, -1]])).theta,
}


@pytest.mark.parametrize("name", POINTWISE_FUNCTIONS)
def test_invalid_row_is_isolated_and_can_be_masked(name):
    invalid_rows = [[-0.5, -1.0], [2.0, 1.0], [np.nan, -1.0], [np.inf, -1.0], [0.0, 0.0]]
    points = jnp.array([VALID_THETA, *invalid_rows])

    @jax.jit
    def compute_values_and_grads(points, weights):
        values, pullback = jax.vjp(
            lambda x: POINTWISE_FUNCTIONS[name](x).reshape(len(x), -1), points
        )
        return values, pullback(jnp.broadcast_to(weights[:, None], values.shape))[0]

    expected_values, expected_grads = compute_values_and_grads(
        jnp.array([VALID_THETA] * 6), jnp.ones(6)
    )
    values, grads = compute_values_and_grads(points, jnp.ones(6))
    masked_grads = compute_values_and_grads(points, jnp.eye(6)[0])[1]
    assert np.isnan(values[1:]).all()
    assert np.isnan(grads[1:]).all()
    assert (masked_grads[1:] == 0).all()
    assert_close(values[0], expected_values[0])
    assert_close(jnp.stack([grads[0], masked_grads[0]]), expected_grads[:2])


def test_masked_failure_does_not_affect_shared_gradients():
    def compute_loss(scale, means):
        family = ig.Family(lambda theta: scale * jnp.exp(theta[0]), [0.0])
        solution = ig.m_project(family, ig.Moments(means))
        return jnp.where(solution.converged, solution.theta[:, 0], 0).sum()

    assert_close(jax.grad(compute_loss)(2.0, jnp.array([[3.0], [-1.0], [np.nan]])), -0.5)


def test_domain_with_jax_gammaln_excludes_negative_arguments():
    family = ig.Family(lambda t: gammaln(t[0]) - t[0] * jnp.log(-t[1]), [1.0, -1.0])
    assert ig.in_domain(family, [[-0.5, -1.0], [0.5, -1.0]]).tolist() == [False, True]


def test_log_prob_is_negative_infinity_outside_the_support():
    np.testing.assert_equal(
        np.asarray(ig.log_prob(ig.families.poisson(), [0.0], [-1, 0.5, np.inf, np.nan, 0])),
        [-np.inf, -np.inf, -np.inf, np.nan, -1],
    )


@pytest.mark.parametrize(
    "function",
    [
        ig.kl_divergence,
        lambda family, p, q: ig.pairwise_kl(family, p, q[None])[:, 0],
        pytest.param(ig.hellinger_distance, marks=pytest.mark.thorough),
        pytest.param(
            lambda family, p, q: ig.m_geodesic(family, p, q, 0.5)[:, 0], marks=pytest.mark.thorough
        ),
    ],
)
def test_invalid_constant_row_does_not_affect_gradient_wrt_other_argument(function):
    def compute_gradient(p):
        return jax.grad(lambda q: function(ig.families.poisson(), p, q)[0])(jnp.ones(1))

    np.testing.assert_allclose(
        compute_gradient([[0.0], [np.nan]]), compute_gradient([[0.0], [2.0]]), rtol=1e-6
    )
