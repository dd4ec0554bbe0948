import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close

CATEGORICAL = ig.families.categorical(5)


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_nearest_matches_brute_force_search(reverse):
    rng = np.random.default_rng(0)
    queries, points = (np.float32(rng.normal(size=(n, 5))) for n in (150, 9000))
    points[-20:] = queries[0] + np.float32(1e-4 * rng.normal(size=(20, 5)))
    points[7] = np.nan
    probabilities = (
        special.softmax(queries.astype(float), 1)[:, None],
        special.softmax(points.astype(float), 1),
    )
    kl_matrix = special.kl_div(*probabilities[:: -1 if reverse else 1]).sum(-1)
    for database in (points, ig.index(CATEGORICAL, points)):
        divergences, indices = ig.nearest(CATEGORICAL, queries, database, 3, reverse)
        assert (indices == np.argsort(kl_matrix, 1)[:, :3]).all()
        assert_close(divergences, np.sort(kl_matrix, 1)[:, :3])


@pytest.mark.thorough
def test_kl_of_large_batch_of_high_dimensional_points():
    """The batch is split into chunks, and the last chunk overlaps the previous one."""
    categorical, rng = ig.families.categorical(300), np.random.default_rng(1)
    p, q = np.float32(rng.normal(size=(1001, 300))), np.float32(rng.normal(size=300))
    p[-1] = np.nan

    def compute_total_kl(q):
        values = ig.kl_divergence(categorical, p, q)
        return values[:-1].sum(), values

    grad, values = jax.grad(compute_total_kl, has_aux=True)(q)
    p_probs, q_probs = special.softmax(p.astype(float), 1), special.softmax(q.astype(float))
    np.testing.assert_allclose(values, special.rel_entr(p_probs, q_probs).sum(1), rtol=1e-6)
    assert_close(grad, (q_probs - p_probs[:-1]).sum(0))


@pytest.mark.thorough
def test_nearest_values_and_gradients_with_masked_and_invalid_points():
    points = jnp.array([[0, 0, 0, 0, -np.inf], [np.nan] * 5, [1, 0, 0, 0, 0]])
    queries = jnp.array([[0.0] * 5, [np.nan] * 5])

    def compute_first_divergence(queries):
        divergences, indices = ig.nearest(CATEGORICAL, queries, points, 3)
        return divergences[0, 0], (divergences, indices)

    grad, (divergences, indices) = jax.grad(compute_first_divergence, has_aux=True)(queries)
    expected = stats.entropy(np.ones(5), np.exp(points[2]))
    np.testing.assert_allclose(divergences, [[expected, np.inf, np.nan], [np.nan] * 3], rtol=1e-6)
    assert indices.tolist() == [[2, 0, -1], [-1] * 3]
    assert_close(grad, [[-0.16, 0.04, 0.04, 0.04, 0.04], [0] * 5])


def compute_scaled_psi(scale, theta):
    return scale * jnp.exp(theta[0])


def make_scaled_family(scale):
    return ig.Family(jax.tree_util.Partial(compute_scaled_psi, scale), [0.0], check_reference=False)


def test_index_refuses_another_family():
    points, scale = np.array([[0.0], [1.0], [2.0]]), np.array(0.1)
    index = ig.index(make_scaled_family(scale), points)
    points[:], scale[...] = 0, 0.2

    @jax.jit
    def find_nearest(family, index):
        return ig.nearest(family, [1.1], index, 2)

    with pytest.raises(ValueError, match="other weights"):
        ig.nearest(make_scaled_family(scale), [1.1], index, 2)
    with pytest.raises(ValueError, match="another family of that name"):
        find_nearest(ig.Family(lambda theta: jax.nn.softplus(theta[0]), [0.0]), index)
    divergences, indices = find_nearest(make_scaled_family(scale), index)
    assert np.isnan(divergences).all()
    assert indices.tolist() == [-1, -1]

    index = pickle.loads(pickle.dumps(index))
    divergences, indices = find_nearest(make_scaled_family(np.array(0.1)), index)
    assert indices.tolist() == [1, 0]
    assert_close(divergences, 0.1 * special.kl_div(np.exp(1.1), np.exp([1, 0])))
