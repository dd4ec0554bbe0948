import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from infogeo_jax import Status
from tests.exact import assert_close
from tests.registry import REGISTRY

families, KEY = ig.families, jax.random.key(0)
NORMAL, WEIGHTS = families.normal(), np.array([1.0, 2, 0, 3, 1])


def test_m_and_e_centroids_match_closed_forms():
    loc, scale = 1e6 + np.array([0, 8, np.nan, 2, 3]), np.array([1, 2, 1, 0.5, 4])
    theta = np.c_[loc, np.full(5, -0.5)] / scale[:, None] ** 2
    has_weight = WEIGHTS > 0
    mean = np.average(loc[has_weight], weights=WEIGHTS[has_weight])
    variance = np.average((scale**2 + (loc - mean) ** 2)[has_weight], weights=WEIGHTS[has_weight])
    np.testing.assert_allclose(
        ig.centroid(NORMAL, theta, WEIGHTS), np.array([mean, -0.5]) / variance, 1e-6
    )
    assert_close(
        ig.centroid(NORMAL, theta, WEIGHTS, "e"),
        np.average(theta[has_weight], 0, WEIGHTS[has_weight]),
    )
    assert np.isnan(ig.centroid(NORMAL, theta)).all()
    with pytest.raises(ValueError, match="`kind` must be one of"):
        ig.centroid(NORMAL, theta, kind="left")


@pytest.mark.thorough
def test_centroids_of_masked_logits():
    categorical, logits = families.categorical(3), np.array([[0, 1, -np.inf], [2, 0, 1]])
    assert_close(
        ig.to_mean(categorical, ig.centroid(categorical, logits)),
        special.softmax(logits, 1).mean(0),
    )
    np.testing.assert_equal(
        np.asarray(ig.centroid(categorical, logits, kind="e")), [1, 0.5, -np.inf]
    )
    assert np.isnan(ig.centroid(families.bernoulli(), [[np.inf], [-np.inf]], kind="e")).all()


@pytest.mark.thorough
def test_jeffreys_centroid_is_stationary(x64):
    gamma, theta = families.gamma(), REGISTRY["gamma"].sample_points(0, 5, 2, "float64")
    center = ig.centroid(gamma, theta, WEIGHTS, "jeffreys")
    gradient_terms = jax.jacfwd(lambda c: WEIGHTS * ig.jeffreys_divergence(gamma, theta, c))(center)
    np.testing.assert_allclose(gradient_terms.sum(0) / np.abs(gradient_terms).sum(0), 0, atol=1e-8)


@pytest.mark.thorough
def test_fisher_rao_centroid_is_stationary(x64):
    """On the sphere, the weighted log maps from the centroid to the points sum to zero."""
    categorical, theta = families.categorical(3), np.random.default_rng(0).normal(size=(5, 3)) * 2
    center = special.softmax(ig.centroid(categorical, theta, WEIGHTS, "fisher_rao")) ** 0.5
    sqrt_probs = special.softmax(theta, 1) ** 0.5
    angles = np.arccos(sqrt_probs @ center)
    log_maps = (sqrt_probs - np.outer(np.cos(angles), center)) * (angles / np.sin(angles))[:, None]
    np.testing.assert_allclose(WEIGHTS @ log_maps / WEIGHTS.sum(), 0, atol=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["m", "e", "jeffreys"])
def test_kmeans_converges_to_a_fixed_point(kind, x64):
    rng, categorical = np.random.default_rng(1), families.categorical(4)
    theta = 3 * np.eye(4)[np.arange(200) % 3] + rng.normal(size=(200, 4)) * 0.4
    clusters = ig.kmeans(KEY, categorical, theta, 3, kind).raise_if_failed()
    assert len({(int(label), i % 3) for i, label in enumerate(clusters.labels)}) == 3
    p, c = special.softmax(theta, 1)[:, None], special.softmax(clusters.centroids, 1)[None]
    costs = (kind != "e") * stats.entropy(p, c, axis=-1) + (kind != "m") * stats.entropy(
        c, p, axis=-1
    )
    assert (clusters.labels == costs.argmin(1)).all()
    assert_close(clusters.value, costs.min(1).sum())
    membership = np.asarray(clusters.labels)[None] == np.arange(3)[:, None]
    assert_close(c[0], special.softmax(ig.centroid(categorical, theta, membership, kind), 1))


@pytest.mark.thorough
def test_kmeans_with_duplicate_and_invalid_points():
    theta = jnp.log(jnp.array([[1.0, 1, 1, 9], [1, 2, np.nan, 9], [0, 0, 5, 6]]))[..., None]
    clusters = ig.kmeans(KEY, families.poisson(), theta, 3)
    assert clusters.status.tolist() == [0, Status.INVALID_INPUT, 0]
    np.testing.assert_allclose(clusters.value, [0, np.nan, 0], atol=1e-12)
    grad = jax.grad(lambda t: ig.kmeans(KEY, families.poisson(), t, 1).centroids[0, 0])(theta[0])
    assert_close(grad[:, 0], np.array([1, 1, 1, 9]) / 12)


@pytest.mark.thorough
def test_kmeans_with_more_rows_than_the_chunk_size(x64):
    """With unit variances, the KL is half the squared distance between the means."""
    family, row_count = ig.families.normal_known_scale(1.0), 140_001
    groups = np.arange(row_count) % 2
    x = (20 * groups + np.random.default_rng(0).normal(size=row_count))[:, None]

    def run_kmeans(x):
        result = ig.kmeans(jax.random.key(0), family, x, 2)
        return result.value, result.centroids

    (value, centers), grad = jax.value_and_grad(run_kmeans, has_aux=True)(x)
    means = np.array([x[groups == i].mean() for i in (0, 1)])
    residuals = x[:, 0] - means[groups]
    assert_close(np.sort(centers[:, 0]), means)
    assert_close(value, residuals @ residuals / 2)
    assert_close(grad[:, 0], residuals)
