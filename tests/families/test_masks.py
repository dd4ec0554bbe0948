"""Boundary distributions: masked logits, Bernoulli probabilities of 0 or 1, and zero rates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from tests.exact import assert_close

FAMILY = ig.families.categorical(6)
IS_UNMASKED = np.array([True, False, True, True, False, True])
P, Q = np.random.default_rng(0).normal(size=(2, 6))
MASK_VALUES = np.array([-np.inf, -1e9, np.finfo(np.float32).min])


def apply_masks(theta):
    return np.where(IS_UNMASKED, theta, MASK_VALUES[:, None]).astype(np.float32)


def pad_with_zeros(values):
    result = np.zeros(6)
    result[IS_UNMASKED] = values
    return np.tile(result, (3, 1))


def test_kl_and_gradients_ignore_masked_classes():
    p, q = special.softmax(P[IS_UNMASKED]), special.softmax(Q[IS_UNMASKED])
    expected = special.rel_entr(p, q).sum()
    kl_value_and_grad = jax.value_and_grad(lambda p, q: ig.kl_divergence(FAMILY, p, q), (0, 1))
    value, (grad_p, grad_q) = jax.vmap(kl_value_and_grad)(apply_masks(P), apply_masks(Q))
    assert_close(value, [expected] * 3)
    assert_close(grad_p, pad_with_zeros(p * (np.log(p / q) - expected)))
    assert_close(grad_q, pad_with_zeros(q - p))
    assert_close(ig.pairwise_kl(FAMILY, apply_masks(P), apply_masks(Q)), np.full((3, 3), expected))


def test_kl_is_infinite_only_if_q_masks_a_class_in_the_support_of_p():
    points = np.stack([P, apply_masks(P)[0]])
    expected = [[0, np.inf], [-np.log(special.softmax(P)[IS_UNMASKED].sum()), 0]]
    np.testing.assert_allclose(ig.pairwise_kl(FAMILY, points, points), expected, rtol=1e-5)
    np.testing.assert_allclose(
        ig.kl_divergence(FAMILY, points[:, None], points), expected, rtol=1e-5
    )


def test_geodesics_preserve_masks():
    p, q = special.softmax(P[IS_UNMASKED]), special.softmax(Q[IS_UNMASKED])
    mixture = ig.m_geodesic(FAMILY, apply_masks(P), apply_masks(Q), 0.25)
    assert_close(ig.to_mean(FAMILY, mixture), pad_with_zeros(0.75 * p + 0.25 * q))
    geometric = ig.e_geodesic(FAMILY, apply_masks(P), apply_masks(Q), 0.25)
    assert_close(
        ig.to_mean(FAMILY, geometric),
        pad_with_zeros(special.softmax(0.75 * P[IS_UNMASKED] + 0.25 * Q[IS_UNMASKED])),
    )
    unmasked_mixture = ig.m_geodesic(FAMILY, apply_masks(P), np.tile(Q, (3, 1)), 0.25)
    assert_close(
        ig.to_mean(FAMILY, unmasked_mixture), pad_with_zeros(0.75 * p) + 0.25 * special.softmax(Q)
    )


def test_projection_preserves_masks():
    values = np.arange(6.0)

    def project_with_gradient(family, theta, values):
        def compute_value(theta):
            solution = ig.e_project(family, theta, ig.MeanConstraints(values[None], [4.0]))
            return solution.value.sum(), solution.theta

        return jax.grad(compute_value, has_aux=True)(theta)

    grads, theta = project_with_gradient(FAMILY, apply_masks(P), values)
    expected_grads, expected = project_with_gradient(
        ig.families.categorical(4), P[IS_UNMASKED], values[IS_UNMASKED]
    )
    assert_close(theta[:, IS_UNMASKED], np.tile(expected, (3, 1)))
    assert_close(theta[1:, ~IS_UNMASKED], apply_masks(P)[1:, ~IS_UNMASKED])
    assert (theta[0, ~IS_UNMASKED] == -np.inf).all()
    assert_close(grads, pad_with_zeros(expected_grads))


def test_log_prob_and_standard_parameters_with_masks():
    expected = np.where(IS_UNMASKED, P - special.logsumexp(P[IS_UNMASKED]), -np.inf)
    np.testing.assert_allclose(
        ig.log_prob(FAMILY, apply_masks(P)[0], range(6)), expected, rtol=1e-5
    )
    theta = FAMILY.from_params(probs=np.exp(expected))
    assert_close(FAMILY.to_params(theta)["probs"], np.exp(expected))


@pytest.mark.parametrize(
    ("family", "theta", "expected"),
    [
        (ig.families.categorical(2), [[-np.inf, 0], [-np.inf] * 2, [np.inf, 0]], [1, 0, 0]),
        (ig.families.bernoulli(), [[-np.inf], [np.inf], [np.nan]], [1, 1, 0]),
        (ig.families.poisson(), [[-np.inf], [np.inf]], [1, 0]),
        (ig.families.exponential(), [[-np.inf], [0]], [0, 0]),
    ],
)
def test_domain_membership_of_infinite_parameters(family, theta, expected):
    assert ig.in_domain(family, theta).tolist() == expected


def test_degenerate_bernoulli_distributions():
    bernoulli, theta = ig.families.bernoulli(), jnp.array([[-np.inf], [0.0], [np.inf]])
    expected = [[0, np.log(2), np.inf], [np.inf, 0, np.inf], [np.inf, np.log(2), 0]]
    np.testing.assert_allclose(
        ig.kl_divergence(bernoulli, theta[:, None], theta), expected, rtol=1e-6
    )
    np.testing.assert_allclose(ig.pairwise_kl(bernoulli, theta, theta), expected, rtol=1e-6)
    np.testing.assert_equal(
        np.asarray(ig.to_natural(bernoulli, [[0], [0.5], [1]])), np.asarray(theta)
    )
    np.testing.assert_allclose(
        ig.log_prob(bernoulli, theta, 1), [-np.inf, -np.log(2), 0], rtol=1e-6
    )
    assert_close(ig.m_geodesic(bernoulli, theta[0], theta[2], 0.25), [-np.log(3)])
    product_family = ig.independent(bernoulli, 3)
    assert_close(
        ig.kl_divergence(product_family, theta[:, 0], [-np.inf, 1.0, np.inf]), np.log(np.cosh(0.5))
    )
