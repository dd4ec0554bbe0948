"""The programs in examples/, each compared with an independently computed reference."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from examples import (
    chunked_distillation,
    constrained_logits,
    expectation_propagation,
    ising_mean_field,
    learned_statistics,
    natural_gradient_vi,
    quartic_density,
    survey_raking,
    trust_region,
)
from tests.exact import assert_close

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("use_full_covariance", [False, True])
def test_trust_region_update_attains_kl_bounds(use_full_covariance):
    losses, *policies = trust_region.train_policy(use_full_covariance)
    assert losses[-1] < losses[0] - 0.3
    new, old = jax.tree.map(lambda x: np.asarray(x, float), policies)
    covariances = [
        p["covariance_matrix"] if use_full_covariance else p["scale"][:, None] ** 2 * np.eye(3)
        for p in (old, new)
    ]
    mean_difference, ratio = new["loc"] - old["loc"], np.linalg.solve(*covariances)
    mean_term = (
        np.einsum("bi,bij,bj->b", mean_difference, np.linalg.inv(covariances[0]), mean_difference)
        / 2
    )
    covariance_term = (np.linalg.trace(ratio) - 3 - np.linalg.slogdet(ratio)[1]) / 2
    np.testing.assert_allclose(mean_term.max(), trust_region.MEAN_BOUND, rtol=1e-4)
    np.testing.assert_allclose(covariance_term.max(), trust_region.COVARIANCE_BOUND, rtol=1e-4)


def test_chunked_distillation_holds_a_fraction_of_the_logits():
    losses, peak_bytes = chunked_distillation.distill_head(step_count=2)
    teacher, features = (np.asarray(x, float) for x in chunked_distillation.generate_data())
    logits = features @ teacher
    # The initial student is uniform.
    entropies = special.entr(special.softmax(logits, 1)).sum(1)
    np.testing.assert_allclose(losses[0], np.log(logits.shape[1]) - entropies.mean(), rtol=1e-5)
    assert losses[1] < 0.8 * losses[0]
    assert peak_bytes < logits.size * np.float32().itemsize / 3


def test_constrained_logits_satisfy_mean_constraint():
    losses, solution = constrained_logits.train_model()
    assert losses[-1] < losses[0] / 2
    assert solution.status.tolist() == [0] * 63 + [ig.Status.INVALID_INPUT]
    probs = special.softmax(np.asarray(solution.theta[:-1], float), 1)
    np.testing.assert_allclose(probs @ np.asarray(constrained_logits.TOKEN_LENGTHS), 4, rtol=1e-5)


def test_expectation_propagation_matches_grid_posterior():
    features, signs = expectation_propagation.simulate_data([1.0, -0.5])
    mean, covariance = map(np.asarray, expectation_propagation.infer_posterior(features, signs))
    axis = np.linspace(-0.25, 0.25, 41)
    grid = np.stack(np.meshgrid(axis + mean[0], axis + mean[1]), -1).reshape(-1, 2)
    scores = np.asarray(features * signs[:, None], float) @ grid.T
    probabilities = special.softmax(special.log_ndtr(scores).sum(0) - (grid**2).sum(1) / 2)
    # These tolerances reflect the approximation error of EP, not the error of the projection.
    np.testing.assert_allclose(mean, probabilities @ grid, atol=1e-4)
    np.testing.assert_allclose(
        covariance, np.cov(grid.T, aweights=probabilities, bias=True), rtol=1e-2
    )


@pytest.mark.parametrize("side_length", [3, 32])
def test_ising_mean_field_is_a_fixed_point_and_lower_bound(side_length):
    field = np.float32(np.random.default_rng(0).normal(0.02, 0.1, (side_length, side_length)))
    means, bound = map(np.asarray, ising_mean_field.solve_mean_field(0.3, field))
    neighbor_sum = sum(np.roll(means, shift, axis) for shift in (1, -1) for axis in (0, 1))
    np.testing.assert_allclose(means, np.tanh(0.3 * neighbor_sum + field), atol=1e-5)
    if side_length == 3:
        spins = np.array(list(itertools.product([-1, 1], repeat=9))).reshape(-1, 3, 3)
        energy = spins * (0.3 * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2)) + field[None])
        assert 0 < special.logsumexp(energy.sum((1, 2))) - bound < 1.5


def test_quartic_density_matches_moments_and_is_bimodal():
    x = quartic_density.simulate_data()
    solution = ig.fit(quartic_density.QUARTIC, x).raise_if_failed()
    grid = np.linspace(-4, 4, 4001)
    powers = grid[:, None] ** np.arange(1, 5)
    probabilities = special.softmax(powers @ np.asarray(solution.theta, float))
    assert_close(probabilities @ powers, (x[:, None] ** np.arange(1, 5)).mean(0), 1e-5)
    assert (np.diff(np.sign(np.diff(probabilities))) < 0).sum() == 2


def test_learned_density_is_normalized_and_fits_held_out_data():
    (family, theta), held_out = learned_statistics.train_model()
    grid = np.linspace(-5, 5, 2001)
    assert_close(np.trapezoid(np.exp(ig.log_prob(family, theta, grid)), grid), 1)
    true_log_likelihood = learned_statistics.compute_true_log_density(held_out).mean()
    assert ig.log_prob(family, theta, held_out).mean() > true_log_likelihood - 0.03


def test_natural_gradient_vi_needs_fewer_steps_than_adam():
    steps = natural_gradient_vi.compare_optimizers(adam_learning_rates=[0.1])
    assert steps["natural gradient"] <= 30
    assert steps["Adam at 0.1"] > 10 * steps["natural gradient"]


def test_survey_raking_matches_iterative_proportional_fitting():
    weights, answers = survey_raking.simulate_survey()
    raked, solution = survey_raking.rake_weights(
        weights, answers, survey_raking.POPULATION_MARGINALS
    )
    assert solution.status == ig.Status.SUCCESS
    for _, (name, levels) in itertools.product(range(15), answers.items()):
        weights = (
            weights
            * (survey_raking.POPULATION_MARGINALS[name] / np.bincount(levels, weights))[levels]
        )
    assert_close(raked, weights)
