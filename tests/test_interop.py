"""Conversions to and from NumPyro and Distrax, and projections in Equinox and ``jax.export``."""

import functools
import subprocess
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import infogeo_jax as ig
from tests.exact import assert_close

with warnings.catch_warnings(action="ignore"):  # NumPyro and Distrax use deprecated JAX APIs.
    import numpyro.distributions as numpyro

families, KEY = ig.families, jax.random.key(0)
# NumPyro and Distrax rely on implicit rank promotion.
pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("allow_rank_promotion")]
A, B, PROBABILITIES = np.array([1.5, 2.5]), np.array([0.7, 3.0]), np.array([[0.2, 0.8], [0.5, 0.5]])
SCALE_TRIL = np.array([[1.0, 0.0], [0.5, 2.0]])


def import_distrax():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("distrax", reason="its dependency dm-tree needs Python 3.14")


@pytest.fixture
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


DISTRIBUTION_FACTORIES = {
    "numpyro": [
        lambda: numpyro.Normal(A, 2.0).expand((3, 2)).to_event(1),
        lambda: numpyro.MultivariateNormal(A, scale_tril=SCALE_TRIL),
        lambda: numpyro.LowRankMultivariateNormal(A, SCALE_TRIL[:, :1], B),
        lambda: numpyro.Bernoulli(PROBABILITIES[0]),
        lambda: numpyro.Binomial(7, logits=A),
        lambda: numpyro.Categorical(PROBABILITIES),
        lambda: numpyro.Multinomial(7, logits=PROBABILITIES),
        lambda: numpyro.Poisson(A),
        lambda: numpyro.Exponential(A),
        lambda: numpyro.Geometric(logits=A),
        lambda: numpyro.NegativeBinomial2(A, 2.5),
        lambda: numpyro.NegativeBinomialProbs(2.5, PROBABILITIES[0]),
        lambda: numpyro.Chi2(A),
        lambda: numpyro.Gamma(A, B),
        lambda: numpyro.InverseGamma(A, B),
        lambda: numpyro.Beta(A, B),
        lambda: numpyro.Dirichlet(A),
        lambda: numpyro.VonMises(A, B),
        lambda: numpyro.LogNormal(A, B),
        lambda: numpyro.Weibull(A, 1.7),
        lambda: numpyro.Pareto(0.3, A),
        lambda: numpyro.Laplace(0.3, A),
        lambda: numpyro.Wishart(3.5, scale_tril=SCALE_TRIL),
        lambda: numpyro.InverseWishart(3.5, scale_tril=SCALE_TRIL),
    ],
    "distrax": [
        lambda: import_distrax().Normal(A, B),
        lambda: import_distrax().MultivariateNormalDiag(A, -B),
        lambda: import_distrax().MultivariateNormalTri(A, -SCALE_TRIL.T, is_lower=False),
        lambda: import_distrax().MultivariateNormalFullCovariance(A, SCALE_TRIL @ SCALE_TRIL.T),
        lambda: import_distrax().Independent(
            import_distrax().Bernoulli(probs=jnp.array(PROBABILITIES)), 1
        ),
        lambda: import_distrax().Softmax(PROBABILITIES, 0.5),
        lambda: import_distrax().OneHotCategorical(PROBABILITIES),
        lambda: import_distrax().Multinomial(7, probs=jnp.array(PROBABILITIES)),
        lambda: import_distrax().Gamma(A, B),
        lambda: import_distrax().Beta(A, B),
        lambda: import_distrax().Dirichlet(A),
        lambda: import_distrax().VonMises(A, B),
        lambda: import_distrax().Laplace(0.3, A),
    ],
}


@pytest.mark.parametrize(
    ("package", "index"),
    [(p, i) for p in DISTRIBUTION_FACTORIES for i in range(len(DISTRIBUTION_FACTORIES[p]))],
)
def test_conversion_round_trip_under_jit(package, index, x64):
    make_distribution = DISTRIBUTION_FACTORIES[package][index]
    family, theta = ig.interop.from_distribution(make_distribution())
    x = ig.sample(KEY, family, theta, 5)
    x = x.astype(int) if (x % 1 == 0).all() else x

    @jax.jit
    def compute_log_probs(x):
        family, theta = ig.interop.from_distribution(make_distribution())
        round_trip = getattr(ig.interop, f"to_{package}")(family, theta)
        return (
            make_distribution().log_prob(x),
            ig.log_prob(family, theta, x),
            round_trip.log_prob(x),
        )

    expected, actual, round_trip = compute_log_probs(x)
    # Some special functions in NumPyro and Distrax are accurate only to about 1e-5.
    assert_close(actual, expected, 1e-5)
    assert_close(round_trip, expected, 1e-5)


COUNTS, PROBS = np.array([3, 4, 5]), np.array([0.1, 0.2, 0.3])
# Each builds a distribution from arrays with any leading axes.
BATCHED_FACTORIES = {
    "binomial": lambda count, p: numpyro.Binomial(count, probs=p),
    "negative_binomial": lambda count, p: numpyro.NegativeBinomial2(p, count * 0.5),
    "multinomial": lambda count, p: numpyro.Multinomial(4, jnp.stack([p, 1 - p], -1)),
    "expanded": lambda count, p: numpyro.Poisson(p[..., None]).expand((*p.shape, 2)).to_event(1),
    "distrax_laplace": lambda count, p: import_distrax().Laplace(count * 1.0, p),
    "distrax_multinomial": lambda count, p: import_distrax().Multinomial(
        count, jnp.stack([p, -p], -1)
    ),
}


@pytest.mark.parametrize("name", BATCHED_FACTORIES)
def test_distributions_pass_through_vmap(name):
    make_distribution = BATCHED_FACTORIES[name]
    batch = make_distribution(jnp.array(COUNTS), jnp.array(PROBS))

    @jax.jit
    @jax.vmap
    def compute_mean(distribution):
        return ig.to_mean(*ig.interop.from_distribution(distribution))

    expected = PROBS if name == "distrax_laplace" else batch.mean  # E|x − loc| is the scale.
    expected = expected() if callable(expected) else expected
    assert_close(compute_mean(batch), expected.reshape(3, -1))
    stacked = jax.vmap(make_distribution)(jnp.full(3, 4), jnp.array(PROBS))
    theta_type = jax.eval_shape(lambda: ig.interop.from_distribution(stacked)[1])
    assert theta_type.shape == expected.reshape(3, -1).shape


def test_derivatives_in_a_fixed_parameter_are_right_or_nan():
    x, ones = jnp.array([0.0, 2, 9]), jnp.ones(3)

    def compute_log_prob(concentration, x=x, mean=3.0):
        distribution = numpyro.NegativeBinomial2(mean, concentration)
        return ig.log_prob(*ig.interop.from_distribution(distribution), x).sum()

    # The derivative of the log-probability in the concentration, at 1.
    expected = special.digamma(np.array([1, 3, 10])) - special.digamma(1) - np.log(4) + (3 - x) / 4
    assert_close(jax.jit(jax.vmap(jax.grad(compute_log_prob)))(ones, x), expected)
    assert_close(jax.jit(jax.grad(compute_log_prob))(1.0, x, 3 * ones), expected.sum())
    assert_close(jax.jvp(compute_log_prob, (ones,), (ones,))[1], expected.sum())
    assert np.isnan(jax.jvp(compute_log_prob, (ones,), (x,))[1])
    by_concentration, by_mean = jax.jit(jax.grad(compute_log_prob, (0, 2)))(ones, x, 3 * ones)
    assert np.isnan(by_concentration).all()
    assert_close(by_mean, (x - 3) / 12)


def test_gradient_in_a_fixed_parameter_that_distrax_broadcasts():
    def compute_log_prob(loc):
        return ig.log_prob(*ig.interop.from_distribution(import_distrax().Laplace(loc, A)), 5).sum()

    assert_close(jax.jit(jax.grad(compute_log_prob))(0.0), (1 / A).sum())


def test_traced_fixed_parameters_invalidate_only_their_elements():
    convert = jax.jit(lambda k: ig.interop.from_distribution(numpyro.Weibull(2.0, k))[1])
    actual = convert(jnp.array([np.nan, -1, 2, 3, 2]))[:, 0]
    np.testing.assert_allclose(actual, [np.nan, np.nan, -0.25, np.nan, -0.25], rtol=1e-6)
    assert convert(jnp.zeros(0)).shape == (0, 1)


@pytest.mark.parametrize(
    ("family", "count"), [(families.negative_binomial(2), 2), (families.geometric(), 1)]
)
def test_extreme_count_means_survive_a_round_trip(family, count):
    theta = np.float32([[-1e-20], [-1e-6], [-0.7], [-30], [-np.inf]])
    distribution = ig.interop.to_numpyro(family, theta)
    np.testing.assert_allclose(distribution.mean, count / np.expm1(-theta[:, 0]), rtol=1e-5)
    np.testing.assert_allclose(ig.interop.from_distribution(distribution)[1], theta, rtol=1e-5)


def test_probability_near_one_keeps_its_complement():
    probs = np.float32(1 - 3e-7)
    _, theta = ig.interop.from_distribution(numpyro.NegativeBinomialProbs(2.0, jnp.array(probs)))
    assert_close(theta, [np.log(float(probs))])


def test_logits_with_a_large_offset_are_centered():
    distribution = ig.interop.to_numpyro(families.categorical(3), [1e9, 1e9 + 1, -np.inf])
    assert_close(np.exp(distribution.log_prob(jnp.arange(3))), special.softmax([0, 1, -np.inf]))


@pytest.mark.parametrize("package", ["numpyro", "distrax"])
def test_ill_conditioned_covariance_is_exported_as_its_factor(package):
    if package == "distrax":
        import_distrax()
    scale_tril = np.array([[1, 0], [1, 2.0**-14]])  # The covariance is singular in float32.
    theta = np.array([0, 0, -(1 + 2.0**28) / 2, 2.0**28, -(2.0**27)])
    for member in [
        (families.multivariate_normal(2), theta),
        (families.multivariate_normal_known_covariance(scale_tril @ scale_tril.T), np.zeros(2)),
    ]:
        export = functools.partial(getattr(ig.interop, f"to_{package}"), *member)
        distribution = jax.jit(export)()
        actual = distribution.scale_tril if package == "numpyro" else distribution.scale_tri
        np.testing.assert_allclose(actual, scale_tril, rtol=1e-5)


def test_trial_count_beyond_int32():
    assert_close(ig.interop.to_numpyro(families.binomial(5 * 10**9), [0.0]).mean, 2.5e9)


def test_unsupported_conversions_raise():
    class TemperedNormal(numpyro.Normal):
        def log_prob(self, value):
            return super().log_prob(value) / 2

    with pytest.raises(TypeError, match="do not override"):
        ig.interop.from_distribution(TemperedNormal())
    with pytest.raises(TypeError, match="Cauchy is not"):
        ig.interop.from_distribution(numpyro.Cauchy())
    with pytest.raises(ValueError, match="must be one number"):
        ig.interop.from_distribution(numpyro.Binomial(np.array([3, 4]), 0.5))
    with pytest.raises(TypeError, match="none of the built-in"):
        ig.interop.to_numpyro(families.poisson().replace(log_partition=lambda t: t[0] ** 2), [0.0])
    import_distrax()
    assert ig.interop.to_distrax(families.normal_known_scale(2.0), [1.0]).mean() == 4


def project_to_unit_mean(logits):
    return ig.e_project(
        families.categorical(3), logits, ig.MeanConstraints([[0, 1, 2]], [1.0])
    ).theta


class ConstrainedModel(eqx.Module):
    layer: eqx.nn.Linear

    def __call__(self, x):
        return project_to_unit_mean(self.layer(x))


def test_projection_inside_equinox_module():
    """The projection is invariant along the constraint row, so gradients are orthogonal to it."""
    model, x = ConstrainedModel(eqx.nn.Linear(2, 3, key=KEY)), jnp.eye(2)

    @eqx.filter_jit
    @eqx.filter_grad
    def compute_gradient(model):
        return -jax.nn.log_softmax(jax.vmap(model)(x))[:, 1].mean()

    probs = jax.nn.softmax(jax.vmap(model)(x))
    assert_close(compute_gradient(model).layer.bias, probs.mean(0) - np.eye(3)[1])


def test_projection_round_trips_through_jax_export():
    logits = jnp.array([[0.0, 1.0, 4.0]])
    exported = jax.export.export(jax.jit(project_to_unit_mean))(logits)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    assert_close(restored.call(logits), [[0, -1, 0]])
    assert_close(jax.grad(lambda x: restored.call(x)[0, 2])(logits), [[1, 0, 0]])


def test_import_loads_no_optional_dependency_and_initializes_no_backend():
    program = """
import sys, infogeo_jax, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
assert not {"numpyro", "distrax", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
