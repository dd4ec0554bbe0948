"""A family's leaves are its weights: they train, map and reload, and nothing else does."""

import copy
import io
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from scipy import special, stats

import infogeo_jax as ig
from tests.exact import assert_close
from tests.registry import REGISTRY

families, from_statistics = ig.families, ig.Family.from_statistics
P, Q = jnp.array([0.3, -0.2]), jnp.array([1.0, 0.5])
X = np.float32([0.1, 0.5, 1.0])
NODES, NODE_WEIGHTS = (3 * x for x in np.polynomial.legendre.leggauss(20))
ADAMW = optax.adamw(0.1, weight_decay=0.5)
WEIGHTS = jnp.array([1.0, 2.0])


class Potential(eqx.Module):
    weights: jax.Array
    repeat_count: int = 2  # A leaf of the module that cannot be traced.

    def __call__(self, theta):
        return sum(jax.nn.softplus(self.weights @ theta).sum() for _ in range(self.repeat_count))


def compute_features(weights, x):
    return jnp.tanh(weights * x)


def compute_psi(weights, theta):
    return weights @ jnp.exp(theta)


def make_network(key):
    return eqx.nn.MLP("scalar", 2, 4, 1, activation=jnp.tanh, key=key)


def make_family(key):
    """Uses ``jnp`` for the constants, which makes them tracers under ``jit``."""
    support = ig.Quadrature(jnp.asarray(NODES) + 0, jnp.log(jnp.asarray(NODE_WEIGHTS)))
    return from_statistics(
        make_network(key), support, reference=jnp.zeros(2), check_reference=False
    )


def compute_loss(family):
    return -ig.log_prob(family, Q, X).mean()


def compute_network_loss(network):
    """Computes ``compute_loss`` without the library."""
    logits = jax.vmap(network)(jnp.asarray(NODES)) @ Q + np.log(NODE_WEIGHTS)
    return jax.nn.logsumexp(logits) - (jax.vmap(network)(X) @ Q).mean()


def train_model(model, loss, grad=jax.grad):
    weights, static = eqx.partition(model, eqx.is_inexact_array)

    def update_weights(carry, _):
        weights, state = carry
        updates, state = ADAMW.update(grad(loss)(eqx.combine(weights, static)), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    return jax.lax.scan(update_weights, (weights, ADAMW.init(weights)), length=3)[0][0]


def get_arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def assert_same_objects(actual, expected):
    assert list(map(id, actual)) == list(map(id, expected))


class TestLeaves:
    @pytest.mark.parametrize("name", REGISTRY)
    def test_built_in_family_has_only_its_real_parameter(self, name):
        family = REGISTRY[name].family
        has_parameter = name in (
            "laplace",
            "multivariate_normal_known_covariance",
            "negative_binomial",
            "normal_known_scale",
            "pareto",
            "weibull",
        )
        assert_same_objects(jax.tree.leaves(family), family.known.values() if has_parameter else [])

    @pytest.mark.parametrize(
        "derive",
        [
            lambda f: f,
            lambda f: f.replace(name="renamed", guess=jnp.negative),
            lambda f: f.replace(support=ig.Finite(WEIGHTS), check_reference=False),
            lambda f: ig.product(f, families.binomial(3), families.ising([(0, 1)]), f),
            lambda f: ig.independent(ig.product(f, families.rayleigh()), 2),
            lambda f: ig.transformed(f, jnp.exp, jnp.log, support=ig.Interval(0.0)),
            lambda f: ig.restricted(f, lambda u: Q * u, WEIGHTS, check_reference=False),
        ],
    )
    @pytest.mark.parametrize(
        "statistics",
        [
            make_network(jax.random.key(0)),
            Partial(compute_features, WEIGHTS),
            Partial(Partial(compute_features), WEIGHTS),
            Partial(make_network(jax.random.key(0)), key=None),
            Partial(lambda network, x: network.layers[0](x)[:2], make_network(jax.random.key(0))),
        ],
    )
    def test_derived_family_has_each_weight_once(self, statistics, derive):
        support = ig.Interval(-1.0, jnp.array(1.0))
        family = from_statistics(statistics, support, reference=WEIGHTS, check_reference=False)
        expected = get_arrays((getattr(statistics, "func", None), statistics))
        assert_same_objects(jax.tree.leaves(derive(family)), expected)

    def test_array_is_shared_between_functions_but_not_within_one(self):
        psi = Partial(lambda a, b, theta: compute_psi(a + b, theta), WEIGHTS, WEIGHTS)
        statistics = Partial(compute_features, WEIGHTS)
        family = ig.Family(psi, P, sufficient_statistics=statistics, check_reference=False)
        family = jax.tree.structure(family).unflatten([P, Q]).replace(name="copy")
        assert_same_objects(jax.tree.leaves(family), [P, Q])
        assert family.sufficient_statistics.args[0] is P

    def test_constants_are_not_leaves_under_jit(self):
        def count_leaves(key):
            return len(jax.tree.leaves(make_family(key))), make_family(key)

        key = jax.random.key(0)
        leaf_count, family = jax.jit(count_leaves)(key)
        assert leaf_count == len(jax.tree.leaves(family)) == 4
        assert len(jax.tree.leaves(jax.eval_shape(make_family, key))) == 4

    def test_traced_support_is_differentiable_and_static_once_concrete(self):
        def build_family(points):
            return from_statistics(Partial(jnp.multiply, Q), ig.Finite(points))

        def compute_log_partition(points):
            return jax.jit(ig.log_partition)(build_family(points), P)

        points = jnp.asarray(X)
        expected = special.softmax(X * (P @ Q)) * (P @ Q)
        assert_close(jax.grad(compute_log_partition)(points), expected)
        assert len(jax.tree.leaves(jax.jit(build_family)(points))) == 1
        ensemble = jax.vmap(build_family)(jnp.stack([points, 2 * points]))
        expected = special.logsumexp(np.outer([1, 2], X) * (P @ Q), axis=1)
        assert_close(jax.vmap(ig.log_partition, (0, None))(ensemble, P), expected)

    def test_module_may_hold_integers_and_random_keys(self):
        def select_weights(key, indices, weights, theta):
            return compute_psi(weights[indices], theta) + 0 * jax.random.normal(key)

        psi = eqx.Partial(select_weights, jax.random.key(0), jnp.array([1, 0]), WEIGHTS)
        family = ig.Family(psi, P, check_reference=False)
        assert_close(ig.log_partition(family, Q), compute_psi(WEIGHTS[::-1], Q))

    def test_statistics_may_require_weights_of_the_observations_dtype(self):
        support = ig.Finite(np.eye(2))
        family = from_statistics(Partial(jax.lax.mul, WEIGHTS), support, check_reference=False)
        assert_close(ig.log_partition(family, Q), special.logsumexp(WEIGHTS * Q))


class TestTraining:
    @pytest.mark.thorough
    def test_gradient_of_module_as_log_partition(self):
        potential = Potential(jax.random.normal(jax.random.key(0), (4, 2)))

        @eqx.filter_jit
        @eqx.filter_grad
        def differentiate_kl(f):
            return f(Q) - f(P) - jax.grad(f)(P) @ (Q - P)

        expected = differentiate_kl(potential)
        family = ig.Family(potential, P, check_reference=False)
        actual = eqx.filter_grad(ig.kl_divergence)(family, P, Q)
        np.testing.assert_allclose(actual.log_partition.weights, expected.weights, atol=1e-5)

    def test_adamw_trains_an_ensemble_like_the_networks_alone(self):
        @eqx.filter_jit
        @chex.assert_max_traces(1)
        def train_ensemble(ensemble):
            return jax.vmap(lambda family: train_model(family, compute_loss))(ensemble)

        @eqx.filter_jit
        @eqx.filter_vmap
        def train_networks(key):
            return train_model(make_network(key), compute_network_loss, eqx.filter_grad)

        for seed in range(2):
            keys = jax.random.split(jax.random.key(seed))
            ensemble = train_ensemble(jax.vmap(make_family)(keys))
        # The gradient of the last bias is 0, and Adam amplifies its rounding error.
        actual, expected = jax.tree.leaves(ensemble)[:-1], get_arrays(train_networks(keys))[:-1]
        chex.assert_trees_all_close(actual, expected, atol=1e-4)

        family = jax.tree.map(lambda x: x[1], ensemble)
        assert_close(np.exp(ig.log_prob(family, Q, NODES)) @ np.float32(NODE_WEIGHTS), 1)
        assert_close(compute_loss(family), compute_network_loss(family.sufficient_statistics))

    @pytest.mark.parametrize(
        ("constructor", "value", "make_distribution"),
        [
            (families.pareto, 0.25, lambda c: stats.pareto(2, scale=c)),
            (families.weibull, 1.5, lambda k: stats.weibull_min(k, scale=2 ** (-1 / k))),
            (families.laplace, 0.3, lambda loc: stats.laplace(loc, 0.5)),
        ],
    )
    def test_derived_values_follow_a_changed_parameter(self, constructor, value, make_distribution):
        family = jax.tree.map(lambda x: x / 4, constructor(4 * value))
        assert family == constructor(value)
        expected = make_distribution(value).logpdf(X)
        np.testing.assert_allclose(ig.log_prob(family, [-2.0], X), expected, rtol=1e-5)

    @pytest.mark.parametrize(
        ("constructor", "valid", "invalid"),
        [
            (families.weibull, 2.0, [0, -1, np.inf, np.nan]),
            (families.pareto, 0.5, [0, -1, np.inf, np.nan]),
            (families.laplace, -1.0, [-np.inf, np.inf, np.nan]),
            (families.normal_known_scale, 2.0, [0, -1, np.inf, np.nan]),
            (families.negative_binomial, 2.5, [0, -1, np.inf, np.nan]),
            (families.binomial, 2.0, [0, -1, 1.5, np.inf, np.nan]),
            (lambda n: families.multinomial(2, n), 2.0, [0, -1, 1.5, np.inf, np.nan]),
            (
                lambda c: families.multivariate_normal_known_covariance([[1.0, c], [c, 1.0]]),
                0.5,
                [1, -2, np.inf, np.nan],
            ),
        ],
    )
    def test_invalid_traced_parameter_gives_nan(self, constructor, valid, invalid):
        def compute_log_partition(value):
            family = constructor(value)
            return ig.log_partition(family, family.reference)

        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(compute_log_partition)))(
            jnp.array([valid, *invalid])
        )
        assert np.isfinite([values[0], gradients[0]]).all()
        assert np.isnan([values[1:], gradients[1:]]).all()

    def test_replace_rebuilds_psi_from_the_current_weights(self):
        family = from_statistics(Partial(compute_features, WEIGHTS / 2), ig.Finite(X))
        family = jax.tree.map(lambda x: 2 * x, family).replace(name="trained")
        logits = np.tanh(np.outer(2 * X, WEIGHTS)) @ Q
        replaced = family.replace(support=ig.Finite(2 * X))
        assert_close(ig.log_prob(replaced, Q, 2 * X), special.log_softmax(logits))
        replaced = replaced.replace(log_base_measure=jnp.sin)
        assert_close(ig.log_partition(replaced, Q), special.logsumexp(logits + np.sin(2 * X)))


def reload_with_equinox(family, template):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, family)
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, template)


def reload_with_numpy(family, template):
    file = io.BytesIO()
    np.savez(file, *jax.tree.leaves(family))
    file.seek(0)
    with np.load(file) as arrays:
        return jax.tree.structure(template).unflatten(list(arrays.values()))


@pytest.mark.parametrize("reload", [reload_with_equinox, reload_with_numpy])
def test_checkpoint_restores_the_weights(reload):
    family, template = make_family(jax.random.key(0)), make_family(jax.random.key(1))
    assert compute_loss(reload(family, template)) == compute_loss(family) != compute_loss(template)
    assert reload(families.pareto(2.0), families.pareto(1.0)).support.lower == 2
    covariance = jnp.array([[2.0, 1.0], [1.0, 3.0]])
    saved, template = map(families.multivariate_normal_known_covariance, (covariance, jnp.eye(2)))
    assert reload(saved, template) == saved


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_of_a_family_is_equal(duplicate):
    learned = ig.Family(Partial(compute_psi, WEIGHTS), P, check_reference=False)
    family = ig.product(learned, families.gamma())
    assert duplicate(family) == family


def test_inverse_wishart_names_its_missing_matrix():
    with pytest.raises(TypeError, match=r"exactly one of \['scale_matrix', 'rate_matrix'"):
        families.inverse_wishart(2).from_params(concentration=4.0)
