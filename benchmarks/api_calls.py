"""One call of every public function that takes arrays, with the size limits for timing it."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import infogeo_jax as ig

_KEY = jax.random.key(0)

ArrayFunction = Callable[..., chex.ArrayTree]


class SizeLimits(NamedTuple):
    """The dimension of the high-dimensional families, and the maximum batch sizes."""

    high_dim: int
    max_batch_size: int  # At d = 2.
    max_high_dim_batch_size: int  # At d = high_dim.


FORMULA_LIMITS = SizeLimits(32, 10**6, 10**5)
MATRIX_LIMITS = SizeLimits(32, 10**6, 10**3)
SOLVER_LIMITS = SizeLimits(32, 10**5, 10**3)
PAIRWISE_LIMITS = SizeLimits(32, 10**3, 10**3)
CLUSTERING_LIMITS = SizeLimits(32, 10**5, 10**4)
TENSOR_LIMITS = SizeLimits(8, 10**5, 10**3)
GEODESIC_LIMITS = SizeLimits(5, 10**3, 10**2)


class ApiCall(NamedTuple):
    """A call ``function(family, *arrays)``. Gradients are with respect to the first array."""

    function: ArrayFunction
    arg_names: str  # The names of the arrays, separated by spaces.
    limits: SizeLimits
    takes_dataset: bool = False  # Whether axis 0 indexes the rows of one problem, not a batch.
    differentiable: bool = True


def _bind_trailing_args(function: ArrayFunction, *trailing_args: float) -> ArrayFunction:
    """Like ``functools.partial``, but binds the last positional arguments."""
    return lambda *args: function(*args, *trailing_args)


def _project_onto_constraint(family: ig.Family, p: Array, eta: Array) -> Array:
    """E-projects ``p`` onto the set whose first mean parameter equals that of ``eta``."""
    constraint = ig.MeanConstraints(np.eye(1, family.dim), eta[..., :1])
    return ig.e_project(family, p, constraint).theta


def _fit_regression(family: ig.Family, weights: Array, x: Array) -> Array:
    """Fits a GLM to ``x``, with an intercept and ``weights`` as the only feature."""
    features = jnp.stack([jnp.ones_like(weights), weights], 1)
    return ig.fit_glm(family, features, x, offset=family.reference).coefficients


def _compute_natural_gradient_update(family: ig.Family, p: Array, v: Array) -> chex.ArrayTree:
    """Returns one natural-gradient update at ``p`` for the gradient ``v``."""
    optimizer = ig.natural_gradient(family, 0.01)
    return optimizer.update(v, optimizer.init(p), p)[0]


API_CALLS = {
    "log_partition": ApiCall(ig.log_partition, "p", FORMULA_LIMITS),
    "in_domain": ApiCall(ig.in_domain, "p", FORMULA_LIMITS, differentiable=False),
    "to_mean": ApiCall(ig.to_mean, "p", FORMULA_LIMITS),
    "to_natural": ApiCall(ig.to_natural, "eta", SOLVER_LIMITS),
    "dual_potential": ApiCall(ig.dual_potential, "eta", SOLVER_LIMITS),
    "fisher_information": ApiCall(ig.fisher_information, "p", MATRIX_LIMITS),
    "fisher_vector_product": ApiCall(ig.fisher_vector_product, "p v", FORMULA_LIMITS),
    "dual_fisher_information": ApiCall(ig.dual_fisher_information, "eta", SOLVER_LIMITS),
    "cumulant": ApiCall(_bind_trailing_args(ig.cumulant, 3), "p", TENSOR_LIMITS),
    "log_prob": ApiCall(ig.log_prob, "p x", FORMULA_LIMITS),
    "entropy": ApiCall(ig.entropy, "p", FORMULA_LIMITS),
    "sample": ApiCall(lambda family, p: ig.sample(_KEY, family, p), "p", SOLVER_LIMITS),
    "to_params": ApiCall(lambda family, p: family.to_params(p), "p", FORMULA_LIMITS),
    "kl_divergence": ApiCall(ig.kl_divergence, "p q", FORMULA_LIMITS),
    "kl_divergence, close pairs": ApiCall(ig.kl_divergence, "p q_close", CLUSTERING_LIMITS),
    "pairwise_kl": ApiCall(ig.pairwise_kl, "p q", PAIRWISE_LIMITS, takes_dataset=True),
    "nearest": ApiCall(
        lambda *args: ig.nearest(*args, 5)[0], "p q", PAIRWISE_LIMITS, takes_dataset=True
    ),
    "jeffreys_divergence": ApiCall(ig.jeffreys_divergence, "p q", FORMULA_LIMITS),
    "cross_entropy": ApiCall(ig.cross_entropy, "p q", FORMULA_LIMITS),
    "bhattacharyya_distance": ApiCall(ig.bhattacharyya_distance, "p q", FORMULA_LIMITS),
    "hellinger_distance": ApiCall(ig.hellinger_distance, "p q", FORMULA_LIMITS),
    "renyi_divergence": ApiCall(
        _bind_trailing_args(ig.renyi_divergence, 0.7), "p q", FORMULA_LIMITS
    ),
    "alpha_divergence": ApiCall(
        _bind_trailing_args(ig.alpha_divergence, 0.4), "p q", FORMULA_LIMITS
    ),
    "jensen_shannon_divergence": ApiCall(ig.jensen_shannon_divergence, "p q", SOLVER_LIMITS),
    "chernoff_information": ApiCall(ig.chernoff_information, "p q", SOLVER_LIMITS),
    "chernoff_point": ApiCall(ig.chernoff_point, "p q", SOLVER_LIMITS),
    "e_geodesic": ApiCall(_bind_trailing_args(ig.e_geodesic, 0.3), "p q", FORMULA_LIMITS),
    "m_geodesic": ApiCall(_bind_trailing_args(ig.m_geodesic, 0.3), "p q", SOLVER_LIMITS),
    "fisher_rao_distance": ApiCall(ig.fisher_rao_distance, "p q", GEODESIC_LIMITS),
    "fisher_rao_geodesic": ApiCall(
        _bind_trailing_args(ig.fisher_rao_geodesic, 0.3), "p q", GEODESIC_LIMITS
    ),
    "alpha_geodesic": ApiCall(
        _bind_trailing_args(ig.alpha_geodesic, 0.3, 0.5), "p q", GEODESIC_LIMITS
    ),
    "exp_map": ApiCall(ig.exp_map, "p v", GEODESIC_LIMITS),
    "log_map": ApiCall(ig.log_map, "p q", GEODESIC_LIMITS),
    "parallel_transport": ApiCall(ig.parallel_transport, "v p q", GEODESIC_LIMITS),
    "christoffel_symbols": ApiCall(ig.christoffel_symbols, "p", TENSOR_LIMITS),
    "riemann_curvature": ApiCall(ig.riemann_curvature, "p", TENSOR_LIMITS),
    "ricci_curvature": ApiCall(ig.ricci_curvature, "p", TENSOR_LIMITS),
    "scalar_curvature": ApiCall(ig.scalar_curvature, "p", TENSOR_LIMITS),
    "sectional_curvature": ApiCall(ig.sectional_curvature, "p v q", TENSOR_LIMITS),
    "e_project": ApiCall(_project_onto_constraint, "p eta", SOLVER_LIMITS),
    "m_project": ApiCall(
        lambda family, p, q: ig.m_project(family, p, ig.KLBall(q, 0.1)).theta, "p q", SOLVER_LIMITS
    ),
    "centroid": ApiCall(ig.centroid, "p", FORMULA_LIMITS, takes_dataset=True),
    "kmeans": ApiCall(
        lambda *args: ig.kmeans(_KEY, *args, 4).centroids,
        "p",
        CLUSTERING_LIMITS,
        takes_dataset=True,
    ),
    "fit": ApiCall(
        lambda family, weights, x: ig.fit(family, x, weights).theta,
        "weights x",
        FORMULA_LIMITS,
        True,
    ),
    "fit_glm": ApiCall(_fit_regression, "weights x", CLUSTERING_LIMITS, takes_dataset=True),
    "fit_mixture": ApiCall(
        lambda family, x: ig.fit_mixture(_KEY, family, x, 2).thetas,
        "x",
        CLUSTERING_LIMITS,
        True,
        False,
    ),
    "natural_gradient": ApiCall(
        _compute_natural_gradient_update, "p v", SOLVER_LIMITS, differentiable=False
    ),
}
