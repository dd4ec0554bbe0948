"""Points given as ``ig.Params``, and the rounding check of ``from_params``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import infogeo_jax as ig
from infogeo_jax.core.pointwise import pointwise
from tests.exact import assert_close

families = ig.families
NORMAL = families.normal()
LOCS, SCALES = np.array([0.5, -1.0, 2.0]), np.array([1.0, 0.5, 3.0])
POINTS = ig.Params(loc=LOCS, scale=SCALES)
STANDARD = ig.Params(loc=0, scale=1)
KEY = jax.random.key(0)


def compute_normal_kl(p, q):
    ratio = p["scale"] / q["scale"]
    return (ratio**2 + ((p["loc"] - q["loc"]) / q["scale"]) ** 2 - 1) / 2 - jnp.log(ratio)


def test_theta_is_not_rounded_to_float32():
    p, q = (ig.Params(loc=jnp.float32(x), scale=jnp.float32(0.3)) for x in (1e6, 1e6 + 0.125))
    value, gradients = jax.value_and_grad(ig.kl_divergence, (1, 2))(NORMAL, p, q)
    assert_close(value, compute_normal_kl(p, q))
    expected = jax.grad(compute_normal_kl, (0, 1))(p, q)
    assert isinstance(gradients[0], ig.Params)
    assert_close(np.array(jax.tree.leaves(gradients)), jax.tree.leaves(expected))


CALLS = {
    "log_prob": lambda point: ig.log_prob(NORMAL, point, 0.5),
    "sample": lambda point: ig.sample(KEY, NORMAL, point, 2),
    "in_domain": lambda point: ig.in_domain(NORMAL, point),
    "to_params": NORMAL.to_params,
    "pairwise_kl": lambda point: ig.pairwise_kl(NORMAL, point, point),
}
SLOW_CALLS = {
    "nearest": lambda point: ig.nearest(NORMAL, point, ig.index(NORMAL, point), 2),
    "nearest of one": lambda point: ig.nearest(
        NORMAL, jax.tree.map(lambda x: x[1], point), point, 2
    ),
    "centroid": lambda point: ig.centroid(NORMAL, point),
    "kmeans": lambda point: ig.kmeans(KEY, NORMAL, point, 2).centroids,
    "center": lambda point: ig.e_project(NORMAL, [0.0, -0.5], ig.KLBall(point, 0.01)).theta,
}


@pytest.mark.parametrize(
    "name", [*CALLS, *(pytest.param(name, marks=pytest.mark.thorough) for name in SLOW_CALLS)]
)
def test_params_are_accepted_as_a_point(name, x64):
    call = (CALLS | SLOW_CALLS)[name]
    expected = call(np.c_[LOCS, np.full(3, -0.5)] / SCALES[:, None] ** 2)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-9, 1e-12), call(POINTS), expected)


def test_parameters_broadcast_along_the_rows_of_a_table():
    rows = ig.Params(loc=LOCS, scale=[[1], [2]])
    columns = ig.Params(loc=0.0, scale=jnp.asarray(SCALES[:2], jnp.bfloat16))
    expected = compute_normal_kl(
        {"loc": LOCS[None, :, None], "scale": np.array([1.0, 2.0])[:, None, None]},
        {"loc": 0.0, "scale": SCALES[None, None, :2]},
    )
    assert_close(ig.pairwise_kl(NORMAL, rows, columns), expected)


@pytest.mark.parametrize("is_table", [False, True])
def test_invalid_parameters_affect_their_own_element(is_table):
    def compute_kls(p):
        if is_table:
            return ig.pairwise_kl(NORMAL, p, ig.Params(loc=[0], scale=1))[:, 0]
        return ig.kl_divergence(NORMAL, p, STANDARD)

    p = ig.Params(loc=jnp.float32(1), scale=jnp.array([2.0, -1.0, 0.0, np.nan, np.inf]))
    values, pull_back = jax.vjp(compute_kls, p)
    np.testing.assert_array_equal(np.isnan(values), [False, True, True, True, True])
    (gradient,) = pull_back(jnp.array([1.0, 0, 0, 0, 0]))
    assert_close(jnp.append(gradient["loc"], gradient["scale"]), [1, 1.5, 0, 0, 0, 0])
    (gradient,) = pull_back(jnp.ones(5))
    np.testing.assert_array_equal(np.isnan(gradient["scale"]), np.isnan(values))


def test_params_are_a_pytree_and_a_mapping():
    params = ig.Params(scale=2.0, loc=[0.0, 1.0])
    assert dict(params).keys() == {"loc", "scale"}
    assert len(jax.tree.leaves(params)) == 2
    in_axes = (ig.Params(loc=0, scale=None),)
    actual = jax.vmap(lambda p: ig.to_mean(NORMAL, p), in_axes)(params)
    assert_close(actual, [[0, 4], [1, 5]])
    assert ig.to_mean(NORMAL, ig.Params(loc=[], scale=1)).shape == (0, 2)


def test_parameters_of_products():
    family = ig.product(families.poisson(), ig.independent(families.bernoulli(), 2))
    source = ig.Params(parts=[{"rate": [2.0, 3.0]}, {"logits": [-np.inf, 50.0], "probs": None}])
    poisson, bernoulli = ig.e_project(family, source).params["parts"]
    assert_close(poisson["rate"], [2, 3])
    assert bernoulli.keys() == {"logits"}
    np.testing.assert_array_equal(bernoulli["logits"], [[-np.inf, 50]] * 2)


def test_logits_reach_a_formula_in_their_own_dtype():
    @pointwise(p="point", ps="rows")
    def get_itemsizes(family, p, ps, *, call):
        return [call.arguments[name].dtype.itemsize for name in ("p", "ps")]

    logits = ig.Params(logits=jnp.zeros((2, 3), jnp.bfloat16))
    np.testing.assert_array_equal(get_itemsizes(families.categorical(3), logits, logits), 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ig.entropy(NORMAL, ig.Params(mean=0, scale=1)), TypeError, "not \\['mean'\\]"),
        (lambda: ig.entropy(NORMAL, ig.Params(loc=0)), TypeError, "scale"),
        (lambda: ig.entropy(NORMAL, ig.Params()), TypeError, "scale"),
        (lambda: ig.entropy(NORMAL, dict(STANDARD)), TypeError, "ig.Params"),
        (lambda: ig.to_natural(NORMAL, STANDARD), TypeError, "`eta` must be an array"),
        (lambda: ig.pairwise_kl(NORMAL, STANDARD, POINTS), ValueError, "`ps` must be a list"),
        (lambda: ig.entropy(NORMAL.replace(from_params=None), STANDARD), ValueError, "from_params"),
        (
            lambda: ig.kl_divergence(NORMAL, POINTS, ig.Params(loc=[0, 1], scale=1)),
            ValueError,
            "`q\\['loc'\\]` has shape \\(2,\\)",
        ),
        (
            lambda: ig.keep_in_domain(NORMAL).update(POINTS, (), POINTS),
            TypeError,
            "holds a Params",
        ),
    ],
)
def test_mistakes_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


TRIL = np.array([[1.0, 0], [0.9, 2e-4]], np.float32)
MATRIX = np.array([[2.0, 0.5], [0.5, 1.0]])


@pytest.mark.parametrize(
    ("family", "source"),
    [
        (families.multivariate_normal(2), ig.Params(loc=[0.3, 1.7], scale_tril=TRIL)),
        (families.multivariate_normal(2), ig.Params(loc=[0.3, 1.7], precision_matrix=MATRIX)),
        (families.wishart(2), ig.Params(concentration=3.0, scale_tril=np.tril(MATRIX))),
        (families.wishart(2), ig.Params(concentration=3.0, rate_matrix=MATRIX)),
        (families.inverse_wishart(2), ig.Params(concentration=3.0, scale_tril=np.tril(MATRIX))),
        (families.inverse_wishart(2), ig.Params(concentration=3.0, rate_matrix=MATRIX)),
        (families.multinomial(3, 5), ig.Params(logits=[0.0, -900.0, 3.0])),
        (families.binomial(5), ig.Params(logits=60.0)),
        (families.geometric(), ig.Params(logits=-60.0)),
        (families.negative_binomial(3.0), ig.Params(logits=60.0)),
    ],
)
def test_solution_has_the_keys_of_its_source(family, source):
    params = ig.m_project(family, source).params
    assert params.keys() == source.keys()
    for name, value in source.items():
        assert_close(params[name].ravel(), np.ravel(value))


@pytest.mark.thorough
def test_solution_params_of_a_trust_region():
    def project_loc(loc):
        ball = ig.KLBall(ig.Params(loc=jnp.float32(1e6), scale=0.5), jnp.array([0.125, -1.0]))
        solution = ig.e_project(NORMAL, ig.Params(loc=loc, scale=0.5), ball)
        return solution.params["scale"][0] + solution.params["loc"][0], solution.params

    gradient, params = jax.grad(project_loc, has_aux=True)(jnp.float32(1e6 + 4))
    np.testing.assert_array_equal(params["loc"], [1e6 + 0.25, np.nan])
    np.testing.assert_allclose(params["scale"], [0.5, np.nan], 1e-6)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


def test_solution_params_that_the_family_does_not_provide():
    assert ig.m_project(NORMAL, [0.0, -0.5]).params is None
    solution = ig.m_project(NORMAL.replace(to_params=None), STANDARD)
    with pytest.raises(KeyError, match="to_params"):
        solution.params["loc"]


def test_shapes_are_inferred_from_to_params():
    family = ig.Family(
        jax.nn.logsumexp,
        np.zeros(3),
        from_params=lambda weights: jnp.log(weights),
        to_params=lambda theta: {"weights": jnp.exp(theta)},
    )
    assert_close(ig.to_mean(family, ig.Params(weights=[[1, 1, 2]])), [[0.25, 0.25, 0.5]])


@pytest.mark.thorough
def test_embedding_may_return_params():
    onto = ig.Curved(lambda u: ig.Params(loc=u, scale=2), 0.0)
    assert_close(ig.m_project(NORMAL, ig.Params(loc=3.0, scale=1.0), onto).params["loc"], 3)


class TestRoundingCheck:
    def test_ill_conditioned_factor(self, dtype):
        family, loc = families.multivariate_normal(2), np.array([0.3, 1.7], dtype)
        scales = np.geomspace(1, np.finfo(dtype).eps, 60)
        trils = np.array([[[1, 0], [0.9, scale]] for scale in scales], dtype)
        theta = family.from_params(loc=loc, scale_tril=trils)
        is_finite = np.isfinite(theta).all(-1)
        assert is_finite[scales > 10 * np.finfo(dtype).eps ** 0.5].all()
        if dtype == "float32":
            kls = ig.kl_divergence(family, ig.Params(loc=loc, scale_tril=trils), theta)
            assert (kls[is_finite] < 0.012).all()
        assert is_finite[scales < 0.1 * np.finfo(dtype).eps ** 0.5].sum() <= 2

    def test_mean_far_from_the_origin(self):
        locs = np.array([1e3 + 0.1, 2.0**40, 2.0**40 + 0.1, 2.0**40 + 0.2, 1.7e9 + 30])
        theta = NORMAL.from_params(loc=locs, scale=1.0)
        np.testing.assert_array_equal(np.isnan(theta).all(-1), [False, False, False, True, True])

    def test_overflow_and_underflow(self):
        theta = NORMAL.from_params(loc=0.0, scale=np.array([1e-30, 1e-15, 1e15, 1e30, 1.0]))
        np.testing.assert_array_equal(np.isnan(theta).all(-1), [True, False, False, True, False])

    def test_logits(self):
        logits = np.array([[0, -np.inf, 1], [0, -1e300, 1], [1e9, 1e9 + 10, 0]])
        theta = families.categorical(3).from_params(logits=logits)
        assert_close(special.softmax(np.asarray(theta[:2]), -1), special.softmax(logits[:2], -1))
        assert np.isnan(theta[2]).all()


def test_export_of_params():
    family = ig.independent(NORMAL, 3)
    distribution = ig.interop.to_numpyro(family, ig.Params(loc=LOCS, scale=2.0))
    assert_close(distribution.log_prob(jnp.zeros(3)), stats.norm(LOCS, 2).logpdf(0).sum())
