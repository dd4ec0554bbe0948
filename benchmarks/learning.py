"""Maximum-likelihood fits, against SciPy, efax, statsmodels and scikit-learn."""

import functools
from collections.abc import Callable

import chex
import efax
import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax import Array
from jax.typing import ArrayLike
from scipy import optimize, special, stats
from sklearn import linear_model, mixture

import infogeo_jax as ig
from benchmarks.harness import LIBRARY, Benchmark, Implementation, SpecTuple

_DATASET_SIZE = 200
_LOG_LIKELIHOOD_RTOL = 1e-6


def _fit_von_mises_reference(x: np.ndarray) -> np.ndarray:
    """Returns the maximum-likelihood θ for the angles ``x``, by root finding in float64."""
    mean = np.array([np.cos(x).mean(), np.sin(x).mean()])
    length = np.linalg.norm(mean)
    kappa = optimize.brentq(lambda k: special.i1e(k) / special.i0e(k) - length, 1e-9, 1e9)
    return kappa * mean / length


def _fit_with_scipy(name: str, x: np.ndarray) -> tuple[float, float]:
    """Fits the family ``name`` to one dataset with SciPy, and returns θ."""
    if name == "gamma":
        shape, _, scale = stats.gamma.fit(x, floc=0)
        return shape, -1 / scale
    if name == "beta":
        return stats.beta.fit(x, floc=0, fscale=1)[:2]
    kappa, loc, _ = stats.vonmises.fit(x, fscale=1)
    return kappa * np.cos(loc), kappa * np.sin(loc)


def _fit_with_efax(name: str, x: Array) -> Array:
    """Fits the family ``name`` to each row of ``x`` with efax, and returns θ."""
    efax_class = {"gamma": efax.GammaNP, "beta": efax.BetaNP, "von_mises": efax.VonMisesFisherNP}[
        name
    ]
    x = jnp.stack([jnp.cos(x), jnp.sin(x)], -1) if name == "von_mises" else x
    fitted = efax.parameter_mean(efax_class.sufficient_statistics(x), axis=1).to_nat()
    if name == "gamma":
        return jnp.stack([fitted.shape_minus_one + 1, fitted.negative_rate], -1)
    return fitted.alpha_minus_one + 1 if name == "beta" else fitted.mean_times_concentration


def build_fit_benchmark(name: str, baseline_name: str, dataset_count: int, seed: int) -> Benchmark:
    """Compares a batched ``fit`` of ``dataset_count`` datasets with SciPy or efax."""
    rng = np.random.default_rng(seed)
    a, b = 10 ** rng.uniform(0, 2, (2, dataset_count, 1))
    sample_data = {"gamma": rng.gamma, "beta": rng.beta, "von_mises": rng.vonmises}[name]
    x = sample_data(a, b, (dataset_count, _DATASET_SIZE)).astype(np.float32)
    x_float64, family = x.astype(float), getattr(ig.families, name)()

    def fit_rows_with_scipy(x: np.ndarray) -> np.ndarray:
        return np.array([_fit_with_scipy(name, row) for row in x])

    baselines = {
        "scipy": Implementation(fit_rows_with_scipy, (x_float64,), use_jit=False),
        "efax": Implementation(functools.partial(_fit_with_efax, name), (jnp.asarray(x),)),
    }
    implementations = {
        LIBRARY: Implementation(
            lambda x: ig.fit(family, x), (jnp.asarray(x),), lambda solution: solution.theta
        ),
        baseline_name: baselines[baseline_name],
    }
    reference = (
        np.array([_fit_von_mises_reference(row) for row in x_float64])
        if name == "von_mises"
        else fit_rows_with_scipy(x_float64)
    )
    return Benchmark(implementations, reference, 1)


def build_glm_benchmark(
    name: str, baseline_name: str, seed: int, row_count: int, feature_count: int = 50
) -> Benchmark:
    """Compares ``fit_glm`` with a baseline, on correlated features whose scales differ tenfold."""
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-0.5, 0.5, feature_count)
    x = np.float32(
        (rng.normal(size=(row_count, feature_count)) + 0.7 * rng.normal(size=(row_count, 1)))
        * scales
    )
    x[:, 0] = 1
    scores = x @ (rng.normal(size=feature_count) / scales / feature_count**0.5)
    is_poisson = name == "poisson"
    y = np.float32(
        rng.poisson(np.exp(scores / 2))
        if is_poisson
        else rng.random(row_count) < special.expit(scores)
    )

    def compute_log_likelihood(coefficients: ArrayLike) -> float:
        theta = x @ np.ravel(coefficients).astype(float)
        return (
            (stats.poisson(np.exp(theta)) if is_poisson else stats.bernoulli(special.expit(theta)))
            .logpmf(y)
            .sum()
        )

    def fit_with_statsmodels(x: ArrayLike, y: ArrayLike) -> np.ndarray:
        return (sm.Poisson if is_poisson else sm.Logit)(y, x).fit(disp=False).params

    def fit_with_sklearn(solver: str, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        options = {"solver": solver, "fit_intercept": False, "max_iter": 1000}
        if is_poisson:
            return linear_model.PoissonRegressor(alpha=0, **options).fit(x, y).coef_
        return linear_model.LogisticRegression(alpha=0, **options).fit(x, y).coef_

    fit_with_library = functools.partial(ig.fit_glm, getattr(ig.families, name)())
    implementations = {
        LIBRARY: Implementation(
            fit_with_library,
            (jnp.asarray(x), jnp.asarray(y)),
            lambda result: compute_log_likelihood(result.coefficients),
        )
    }
    baselines: dict[str, Callable[..., np.ndarray]] = {"statsmodels": fit_with_statsmodels}
    if baseline_name == "scikit-learn":
        baselines = {
            f"{baseline_name} {solver}": functools.partial(fit_with_sklearn, solver)
            for solver in ("lbfgs", "newton-cholesky")
        }
    implementations |= {
        label: Implementation(function, (x, y), compute_log_likelihood, use_jit=False)
        for label, function in baselines.items()
    }
    return Benchmark(
        implementations,
        np.asarray(compute_log_likelihood(fit_with_statsmodels(x, y))),
        0,
        _LOG_LIKELIHOOD_RTOL,
    )


def build_mixture_benchmark(
    separation: float, seed: int, row_count: int, dim: int = 8, component_count: int = 8
) -> Benchmark:
    """Compares ``fit_mixture`` with scikit-learn. ``separation`` scales the component means."""
    rng = np.random.default_rng(seed)
    labels, covariance_factors = (
        rng.integers(0, component_count, row_count),
        np.eye(dim) + 0.3 * rng.normal(size=(component_count, dim, dim)),
    )
    x = (
        separation * rng.normal(size=(component_count, dim))[labels]
        + (covariance_factors[labels] @ rng.normal(size=(row_count, dim, 1)))[..., 0]
    )
    x, family = np.float32(x), ig.families.multivariate_normal(dim)

    def fit_with_library(x: Array) -> chex.ArrayTree:
        return ig.fit_mixture(jax.random.key(seed), family, x, component_count)

    def fit_with_sklearn(
        tolerance: float, init_count: int, x: np.ndarray
    ) -> mixture.GaussianMixture:
        return mixture.GaussianMixture(
            component_count, tol=tolerance, n_init=init_count, max_iter=1000, random_state=seed
        ).fit(x)

    def compute_log_likelihood(model: mixture.GaussianMixture) -> float:
        return row_count * model.score(x.astype(float))

    implementations = {
        LIBRARY: Implementation(
            fit_with_library, (jnp.asarray(x),), lambda result: result.log_likelihood
        )
    }
    for tolerance, init_count in [(1e-3, 1), (1e-5, 1), (1e-5, 3)]:
        label = f"scikit-learn, tol={tolerance:g}, n_init={init_count}"
        implementations[label] = Implementation(
            functools.partial(fit_with_sklearn, tolerance, init_count),
            (x,),
            compute_log_likelihood,
            use_jit=False,
        )
    means = np.array([x[labels == i].mean(0) for i in range(component_count)])
    reference_model = mixture.GaussianMixture(
        component_count, tol=1e-9, means_init=means, random_state=0
    ).fit(x.astype(float))
    return Benchmark(
        implementations,
        np.asarray(compute_log_likelihood(reference_model)),
        0,
        _LOG_LIKELIHOOD_RTOL,
    )


def list_benchmarks(scale: int) -> list[SpecTuple]:
    """Lists the fitting benchmarks, with dataset and row counts multiplied by ``scale``."""
    dataset_count, row_count = scale * 1000, scale * 100_000
    return [
        *(
            (
                f"fit {name} {dataset_count}x{_DATASET_SIZE}",
                target_speedup,
                functools.partial(build_fit_benchmark, name, baseline_name, dataset_count),
            )
            for name in ("gamma", "beta", "von_mises")
            for baseline_name, target_speedup in [("scipy", 50), ("efax", 2)]
        ),
        *(
            (
                f"fit_glm {name} {row_count}x50",
                2,
                functools.partial(build_glm_benchmark, name, baseline_name, row_count=row_count),
            )
            for name in ("bernoulli", "poisson")
            for baseline_name in ("statsmodels", "scikit-learn")
        ),
        *(
            (
                f"fit_mixture {row_count}x8, 8 {name} components",
                2,
                functools.partial(build_mixture_benchmark, separation, row_count=row_count),
            )
            for name, separation in [("separate", 4.0), ("overlapping", 1.0)]
        ),
    ]
