"""Published results on real data, which is read from a directory next to the checkout."""

import json
from decimal import Decimal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infogeo_jax as ig
from infogeo_jax.__main__ import saxony
from tests.exact import assert_close

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
pytestmark = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason=f"the data directory {DATA_DIRECTORY} is absent"
)


def load_dataset(name):
    record = json.loads((DATA_DIRECTORY / f"{name}.json").read_text())
    return record["data"], record.get("published"), record["exact"]


def assert_matches_published_digits(actual, published):
    for value, text in zip(np.ravel(actual), np.ravel(published), strict=True):
        assert abs(value - float(text)) <= 0.51 * 10.0 ** Decimal(text).as_tuple().exponent


def compute_standard_errors(solution):
    return jnp.sqrt(jnp.diagonal(solution.covariance))


def test_brandeis_dice_maximum_entropy(dtype):
    data, published, exact = load_dataset("dice_brandeis")
    categorical = ig.families.categorical(6)
    solution = ig.e_project(
        categorical, [0.0] * 6, ig.MeanConstraints([data["faces"]], [data["mean"]])
    )
    assert_close(ig.to_mean(categorical, solution.theta), exact["p"])
    assert_close(solution.coordinates, [exact["theta"]])
    assert_close(solution.value, np.log(6) - exact["entropy"])
    assert_matches_published_digits(ig.to_mean(categorical, solution.theta), published["p"])


def test_raking_of_contingency_table(x64):
    data, published, exact = load_dataset("raking_4x4")
    family = ig.families.categorical(16)
    margins = ig.MeanConstraints(
        lambda eta: {"rows": eta.reshape(4, 4).sum(1), "columns": eta.reshape(4, 4).sum(0)},
        {"rows": np.divide(data["row_totals"], 1e3), "columns": np.divide(data["col_totals"], 1e3)},
    )
    fitted = 1e3 * ig.to_mean(
        family, ig.e_project(family, np.log(data["seed"]).ravel(), margins).theta
    )
    assert_close(fitted, np.ravel(exact["fitted"]))
    assert_matches_published_digits(fitted, published["fitted"])


@pytest.mark.parametrize("name", ["loglinear_acm", "loglinear_haireyecolor"])
def test_log_linear_goodness_of_fit(name, x64):
    data, published, exact = load_dataset(name)
    table = np.array(data["table"])
    family, index = ig.families.categorical(table.size), np.indices(table.shape).reshape(3, -1)

    def build_basis(margins):
        """An indicator for every cell of every margin, so redundant, padded with zeros."""
        labels = [
            np.unique(index[axes], axis=1, return_inverse=True)[1] for axes in margins if axes
        ]
        columns = [label == value for label in labels for value in np.unique(label)]
        return np.array(columns + [np.zeros(table.size)] * (32 - len(columns))).T

    onto = ig.NaturalAffine(np.stack([build_basis(model["margins"]) for model in exact.values()]))
    solution = ig.m_project(family, np.log(table.ravel()), onto).raise_if_failed()
    fitted = table.sum() * np.asarray(ig.to_mean(family, solution.theta))
    for model, kl, fitted_counts in zip(exact, solution.value, fitted, strict=True):
        assert_close(2 * table.sum() * kl, exact[model]["G2"])
        assert_close(
            ((table.ravel() - fitted_counts) ** 2 / fitted_counts).sum(), exact[model]["X2"]
        )
        if model in published:
            assert_matches_published_digits(2 * table.sum() * kl, published[model]["G2"])


def test_gamma_fit_to_ground_beef_data(dtype):
    data, published, exact = load_dataset("gamma_groundbeef")
    solution = ig.fit(ig.families.gamma(), data["serving_grams"])
    np.testing.assert_allclose(solution.theta, [exact["shape"], -exact["rate"]], rtol=1e-7)
    assert_close(compute_standard_errors(solution), exact["se"])
    assert_close(solution.log_likelihood, exact["loglik"])
    assert_matches_published_digits(np.abs(solution.theta), [published["shape"], published["rate"]])


def test_dirichlet_fit_to_duckling_data(dtype):
    data, published, exact = load_dataset("dirichlet_ducklings")
    solution = ig.fit(ig.families.dirichlet(3), data["x"])
    assert_close(solution.theta, exact["alpha"])
    assert_close(compute_standard_errors(solution), exact["se"])
    assert_close(solution.log_likelihood, exact["loglik"])
    assert_close(solution.theta, np.array(published["alpha"], float), 2e-5)


@pytest.mark.thorough
def test_count_regressions_on_airfreight_data(x64):
    data, published, exact = load_dataset("cmp_airfreight")
    features, family = np.c_[np.ones(10), data["transfers"]], ig.families.conway_maxwell_poisson()
    assert_close(ig.log_partition(family, [np.log(1.5), 1.2]), exact["logZ_lambda_1p5_nu_1p2"])
    basis = np.zeros((10, 2, 3))
    basis[:, 0, :2], basis[:, 1, 2] = features, 1
    joint_fit = ig.fit(
        ig.independent(family, 10), [data["broken"]], onto=ig.NaturalAffine(basis.reshape(20, 3))
    )
    assert_close(joint_fit.coordinates, [*exact["cmp"]["beta"], exact["cmp"]["nu"]])
    assert_close(compute_standard_errors(joint_fit), exact["cmp"]["se_beta0_beta1_nu"])
    assert_matches_published_digits(joint_fit.log_likelihood, published["cmp"]["loglik"])

    poisson_fit = ig.fit_glm(ig.families.poisson(), features, data["broken"])
    assert_close(poisson_fit.coefficients[:, 0], exact["poisson"]["beta"])
    assert_close(poisson_fit.standard_errors[:, 0], exact["poisson"]["se"])
    assert_close(4 - 2 * poisson_fit.log_likelihood, exact["poisson"]["aic"])


def test_poisson_glm_on_dobson_data(dtype):
    data, _, exact = load_dataset("glm_dobson")
    indicators = [
        np.equal(data[name], level) for name in ("outcome", "treatment") for level in (2, 3)
    ]
    result = ig.fit_glm(
        ig.families.poisson(), np.column_stack([np.ones(9), *indicators]), data["counts"]
    )
    assert_close(result.coefficients[:, 0], exact["coef"])
    assert_close(result.standard_errors[:, 0], exact["se"])
    assert_close(result.log_likelihood, exact["loglik"])


@pytest.mark.thorough
def test_normal_mixtures_on_old_faithful_data(dtype):
    data, _, exact = load_dataset("faithful")
    key, normal, bivariate_normal = (
        jax.random.key(0),
        ig.families.normal(),
        ig.families.multivariate_normal(2),
    )
    expected, result = exact["waiting_free_var"], ig.fit_mixture(key, normal, data["waiting"], 2)
    assert_close(result.weights[::-1], expected["weights"])
    assert_close(normal.to_params(result.thetas[::-1])["loc"], expected["means"])
    assert_close(normal.to_params(result.thetas[::-1])["scale"], expected["sds"])
    assert_close(result.log_likelihood, expected["loglik"])

    expected = exact["2d_full_2"]
    result = ig.fit_mixture(key, bivariate_normal, np.c_[data["eruptions"], data["waiting"]], 2)
    assert_close(bivariate_normal.to_params(result.thetas[::-1])["loc"], expected["means"])
    assert_close(
        bivariate_normal.to_params(result.thetas[::-1])["covariance_matrix"], expected["covs"]
    )
    assert_close(result.log_likelihood, expected["loglik"])


@pytest.mark.thorough
def test_von_mises_fit_to_turtle_data(dtype):
    data, _, exact = load_dataset("vonmises_turtles")
    solution = ig.fit(ig.families.von_mises(), np.radians(data["degrees"]))
    standard_params = ig.families.von_mises().to_params(solution.theta)
    assert_close(jnp.degrees(standard_params["loc"]), exact["mu_degrees"])
    assert_close(standard_params["concentration"], exact["kappa"])
    assert_close(solution.log_likelihood, exact["loglik"])


@pytest.mark.thorough
def test_fisher_rao_distances_of_bivariate_normals(x64):
    data, _, exact = load_dataset("fisher_rao_mvn")
    family = ig.families.multivariate_normal(2)
    for name, pair in data.items():
        p, q = (
            family.from_params(loc=pair[f"mean{i}"], covariance_matrix=pair[f"cov{i}"])
            for i in "12"
        )
        assert_close(ig.fisher_rao_distance(family, p, q), exact[name], 1e-6)


def test_chernoff_information_of_bernoulli_pair(dtype):
    data, _, exact = load_dataset("chernoff_bernoulli")
    bernoulli = ig.families.bernoulli()
    p, q = bernoulli.from_params(probs=[data["p1"], data["p2"]])
    assert_close(ig.chernoff_information(bernoulli, p, q), exact["chernoff"])
    assert_close(ig.to_mean(bernoulli, ig.chernoff_point(bernoulli, p, q)), [exact["p_star"]])


def test_ising_thermodynamics_on_4x4_lattice(x64):
    data, _, exact = load_dataset("ising_4x4")
    sites = np.arange(16).reshape(4, 4)
    edges = np.concatenate(
        [np.c_[sites.ravel(), np.roll(sites, 1, axis).ravel()] for axis in (1, 0)]
    )
    family = ig.families.ising(edges)
    for name, (coupling_x, coupling_y, field, temperature) in data["Jx_Jy_h_T"].items():
        theta = (
            family.from_params(field=field, coupling=np.repeat([coupling_x, coupling_y], 16))
            / temperature
        )
        eta, fisher, expected = (
            ig.to_mean(family, theta),
            ig.fisher_information(family, theta),
            exact[name],
        )
        assert_close(ig.log_partition(family, theta), expected["logZ"])
        assert_close(-temperature * theta @ eta / 16, expected["e"])
        assert_close(theta @ fisher @ theta / 16, expected["c"])
        assert_close(fisher[:16, :16].mean() + eta[:16].mean() ** 2, expected["m2"])


def test_fit_to_saxony_data(dtype):
    data, _, exact = load_dataset("saxony")
    solution = ig.fit(saxony, data["boys"], data["families"])
    assert_close(solution.theta, exact["theta"])
    assert_close(compute_standard_errors(solution), exact["se"])
    assert_close(solution.log_likelihood, exact["loglik"])
    binomial_subfamily = ig.NaturalAffine([[1.0], [0.0]], [0.0, 1.0])
    binomial_fit = ig.fit(saxony, data["boys"], data["families"], binomial_subfamily)
    assert_close(binomial_fit.log_likelihood, exact["binomial_loglik"])
