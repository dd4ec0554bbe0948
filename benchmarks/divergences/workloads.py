"""The divergences to time, each with its inputs, its reference and its baselines."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import DTypeLike

import infogeo_jax as ig
from benchmarks.divergences import points, references
from benchmarks.divergences.references import Params, Reference

type Baseline = Callable[[Mapping[str, Array], Mapping[str, Array]], Array]

BASELINE_NAMES = ("numpyro", "distrax", "log_softmax")


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row of the table.

    Attributes:
        name: The title of the row, without its size.
        family: The library's family.
        count: The number of pairs, or of the rows and of the columns of a table.
        sampler: The source of the standard parameters.
        compute_reference: The float64 value and gradient.
        baselines: Functions of two dicts of standard parameters, by one of ``BASELINE_NAMES``.
        theta_signs: If given, both sides get θ, which is the standard parameters times these signs.
            Otherwise both get the standard parameters, and the library wraps them in ``ig.Params``.
        divergence: The library's function.
        dtype: The dtype of the inputs.
    """

    name: str
    family: ig.Family
    count: int
    sampler: points.Sampler
    compute_reference: Callable[[Params, Params], Reference]
    baselines: Mapping[str, Baseline]
    theta_signs: Mapping[str, int] | None = None
    divergence: Callable[..., Array] = ig.kl_divergence
    dtype: DTypeLike = jnp.float32

    @property
    def is_table(self) -> bool:
        """Whether every p is paired with every q."""
        return self.divergence is ig.pairwise_kl

    @property
    def title(self) -> str:
        """The name with the size."""
        return f"{self.name}, {self.count:,}{'²' * self.is_table}"

    def pack_point(self, params: Params) -> Params | np.ndarray:
        """Converts standard parameters, or a gradient in them, to the layout of the inputs."""
        if self.theta_signs is None:
            return params
        columns = [sign * params[name] for name, sign in self.theta_signs.items()]
        return columns[0] if len(columns) == 1 else np.stack(columns, -1)

    def unpack_point(self, point: Params | np.ndarray) -> Params:
        """Inverts ``pack_point``, for NumPy or JAX arrays."""
        if self.theta_signs is None:
            return point
        if len(self.theta_signs) == 1:
            return dict.fromkeys(self.theta_signs, point)
        signs = enumerate(self.theta_signs.items())
        return {name: sign * point[..., index] for index, (name, sign) in signs}

    def call_library(self, p: Params | Array, q: Params | Array) -> Array:
        """Computes the divergence with the library."""
        if self.theta_signs is None:
            p, q = ig.Params(**p), ig.Params(**q)
        return self.divergence(self.family, p, q)

    def call_baseline(self, name: str, p: Params | Array, q: Params | Array) -> Array:
        """Computes the divergence with the baseline ``name``, under nested ``vmap`` for a table."""
        baseline = self.baselines[name]
        if self.is_table:
            baseline = jax.vmap(jax.vmap(baseline, (None, 0)), (0, None))
        return baseline(self.unpack_point(p), self.unpack_point(q))


def _make_library_baselines(
    numpyro_name: str, distrax_name: str, *param_names: str
) -> dict[str, Baseline]:
    """Returns the KLs of two classes, whose first positional parameters are ``param_names``."""

    def compute_numpyro_kl(*pair: Mapping[str, Array]) -> Array:
        build = functools.partial(getattr(numpyro, numpyro_name), validate_args=False)
        return numpyro.kl_divergence(*(build(**params) for params in pair))

    def compute_distrax_kl(*pair: Mapping[str, Array]) -> Array:
        # Imported on use, so that `--baselines` can select a run without this package.
        build = getattr(importlib.import_module("distrax"), distrax_name)
        p, q = (build(*(params[name] for name in param_names)) for params in pair)
        return p.kl_divergence(q)

    return {"numpyro": compute_numpyro_kl, "distrax": compute_distrax_kl}


def _sum_last_axis(baseline: Baseline) -> Baseline:
    return lambda p, q: baseline(p, q).sum(-1)


def _normalize_logits(params: Mapping[str, Array]) -> Array:
    return jax.nn.log_softmax(params["logits"].astype(jnp.float32))


def _compute_logit_kl(p: Mapping[str, Array], q: Mapping[str, Array]) -> Array:
    log_p, log_q = _normalize_logits(p), _normalize_logits(q)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _compute_masked_logit_kl(p: Mapping[str, Array], q: Mapping[str, Array]) -> Array:
    log_p, log_q = _normalize_logits(p), _normalize_logits(q)
    return (jnp.exp(log_p) * jnp.where(log_p > -jnp.inf, log_p - log_q, 0)).sum(-1)


def _compute_logit_jensen_shannon(p: Mapping[str, Array], q: Mapping[str, Array]) -> Array:
    log_p, log_q = _normalize_logits(p), _normalize_logits(q)
    log_m = jnp.logaddexp(log_p, log_q) - np.log(2)
    return (jnp.exp(log_p) * (log_p - log_m) + jnp.exp(log_q) * (log_q - log_m)).sum(-1) / 2


def make_gamma_workload(count: int) -> Workload:
    """Returns the KL of ``count`` pairs of gamma distributions, given as θ."""
    signs = {"concentration": 1, "rate": -1}
    return Workload(
        "gamma",
        ig.families.gamma(),
        count,
        points.PositiveSampler(tuple(signs)),
        references.compute_gamma_kl,
        _make_library_baselines("Gamma", "Gamma", *signs),
        signs,
    )


def make_beta_workload(count: int) -> Workload:
    """Returns the KL of ``count`` pairs of beta distributions, given as θ."""
    signs = {"concentration1": 1, "concentration0": 1}
    return Workload(
        "beta",
        ig.families.beta(),
        count,
        points.PositiveSampler(tuple(signs)),
        references.compute_beta_kl,
        _make_library_baselines("Beta", "Beta", *signs),
        signs,
    )


def make_dirichlet_workload(count: int, dim: int) -> Workload:
    """Returns the KL of ``count`` pairs of Dirichlet distributions."""
    return Workload(
        f"dirichlet({dim})",
        ig.families.dirichlet(dim),
        count,
        points.PositiveSampler(("concentration",), (dim,)),
        references.compute_dirichlet_kl,
        _make_library_baselines("Dirichlet", "Dirichlet", "concentration"),
        {"concentration": 1},
    )


def make_logit_workload(
    count: int, class_count: int, dtype: str = "float32", is_masked: bool = False
) -> Workload:
    """Returns the KL of ``count`` pairs of raw logits."""
    return Workload(
        f"logits({class_count:,}), {dtype}{', masked' * is_masked}",
        ig.families.categorical(class_count),
        count,
        points.LogitSampler(class_count, is_masked),
        references.compute_categorical_kl,
        {"log_softmax": _compute_masked_logit_kl if is_masked else _compute_logit_kl},
        {"logits": 1},
        dtype=jnp.dtype(dtype),
    )


def make_normal_workload(count: int) -> Workload:
    """Returns the KL of ``count`` pairs of univariate normal distributions."""
    return Workload(
        "normal",
        ig.families.normal(),
        count,
        points.NormalSampler(),
        references.compute_normal_kl,
        _make_library_baselines("Normal", "Normal", "loc", "scale"),
    )


def make_diagonal_normal_workload(count: int, dim: int) -> Workload:
    """Returns the KL of ``count`` pairs of normal distributions with diagonal covariances."""
    baselines = make_normal_workload(count).baselines
    return Workload(
        f"diagonal normal({dim})",
        ig.independent(ig.families.normal(), dim),
        count,
        points.NormalSampler((dim,)),
        references.compute_diagonal_normal_kl,
        {name: _sum_last_axis(baseline) for name, baseline in baselines.items()},
    )


def make_multivariate_normal_workload(count: int, dim: int) -> Workload:
    """Returns the KL of ``count`` pairs of normal distributions, given by Cholesky factors."""
    return Workload(
        f"multivariate_normal({dim})",
        ig.families.multivariate_normal(dim),
        count,
        points.MultivariateNormalSampler(dim),
        references.compute_multivariate_normal_kl,
        _make_library_baselines("MultivariateNormal", "MultivariateNormalTri", "loc", "scale_tril"),
    )


def _use_own_psi(workload: Workload, psi: Callable[[Array], Array]) -> Workload:
    """Replaces the built-in family of ``workload`` by a user's, which has only ``psi``."""
    family = ig.Family(psi, workload.family.reference, check_reference=False)
    return dataclasses.replace(workload, name=f"{workload.name}, own ψ", family=family)


def _use_params(workload: Workload) -> Workload:
    return dataclasses.replace(workload, name=f"{workload.name}, Params", theta_signs=None)


def _use_table(workload: Workload) -> Workload:
    name = f"pairwise_kl {workload.name}"
    return dataclasses.replace(workload, name=name, divergence=ig.pairwise_kl)


def list_workloads(scale: float) -> list[Workload]:
    """Lists the rows of the table, with the number of pairs multiplied by ``scale``."""

    def scale_count(count: int) -> int:
        return max(1, round(scale * count))

    gamma, beta = make_gamma_workload(scale_count(2**20)), make_beta_workload(scale_count(2**20))
    logits = make_logit_workload(scale_count(128), 32_000)
    table_size = round(1024 * scale**0.5)
    return [
        gamma,
        _use_params(gamma),
        _use_own_psi(gamma, lambda t: gammaln(t[0]) - t[0] * jnp.log(-t[1])),
        beta,
        _use_params(beta),
        _use_own_psi(beta, lambda t: gammaln(t[0]) + gammaln(t[1]) - gammaln(t[0] + t[1])),
        make_dirichlet_workload(scale_count(2**15), 32),
        *(
            make_logit_workload(scale_count(count), class_count, dtype, is_masked)
            for count, class_count in [(128, 32_000), (32, 131_072)]
            for dtype in ("float32", "bfloat16")
            for is_masked in (False, True)
        ),
        _use_own_psi(logits, jax.nn.logsumexp),
        make_logit_workload(scale_count(2**17), 32),
        make_normal_workload(scale_count(2**20)),
        make_diagonal_normal_workload(scale_count(2**17), 8),
        make_multivariate_normal_workload(scale_count(2**12), 6),
        make_multivariate_normal_workload(scale_count(2**12), 16),
        dataclasses.replace(
            logits,
            name=f"Jensen–Shannon {logits.name}",
            compute_reference=references.compute_categorical_jensen_shannon,
            baselines={"log_softmax": _compute_logit_jensen_shannon},
            divergence=ig.jensen_shannon_divergence,
        ),
        _use_table(make_gamma_workload(table_size)),
        _use_table(make_dirichlet_workload(table_size, 64)),
        _use_table(make_logit_workload(table_size, 256)),
        _use_table(make_multivariate_normal_workload(table_size, 6)),
    ]
