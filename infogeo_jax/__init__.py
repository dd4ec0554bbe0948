"""Differentiable information geometry from a log-partition function alone."""

from infogeo_jax import families, interop, plot, solvers, special
from infogeo_jax.core.family import Family
from infogeo_jax.core.params import Params
from infogeo_jax.core.recentering import Recentering
from infogeo_jax.core.status import Status
from infogeo_jax.core.supports import Counts, Finite, Interval, Quadrature
from infogeo_jax.diagnostics import check
from infogeo_jax.families.combinators import restricted, transformed
from infogeo_jax.families.products import independent, product
from infogeo_jax.geometry.alpha_divergences import (
    alpha_divergence,
    bhattacharyya_distance,
    hellinger_distance,
    renyi_divergence,
)
from infogeo_jax.geometry.chernoff import chernoff_information, chernoff_point
from infogeo_jax.geometry.coordinates import (
    cumulant,
    dual_fisher_information,
    dual_potential,
    fisher_information,
    fisher_vector_product,
    in_domain,
    log_partition,
    to_mean,
    to_natural,
)
from infogeo_jax.geometry.curvature import (
    christoffel_symbols,
    ricci_curvature,
    riemann_curvature,
    scalar_curvature,
    sectional_curvature,
)
from infogeo_jax.geometry.density import log_prob
from infogeo_jax.geometry.divergences import cross_entropy, jeffreys_divergence, kl_divergence
from infogeo_jax.geometry.entropy import entropy
from infogeo_jax.geometry.jensen_shannon import jensen_shannon_divergence
from infogeo_jax.geometry.neighbors import index, nearest
from infogeo_jax.geometry.pairwise import pairwise_kl
from infogeo_jax.geometry.paths import e_geodesic, m_geodesic
from infogeo_jax.geometry.riemannian import (
    alpha_geodesic,
    exp_map,
    fisher_rao_distance,
    fisher_rao_geodesic,
    log_map,
    parallel_transport,
)
from infogeo_jax.geometry.sampling import sample
from infogeo_jax.learning.centroids import centroid
from infogeo_jax.learning.fit import fit
from infogeo_jax.learning.glm import fit_glm
from infogeo_jax.learning.kmeans import kmeans
from infogeo_jax.learning.mixture import fit_mixture
from infogeo_jax.learning.natural_gradient import (
    keep_in_domain,
    natural_gradient,
    scale_by_inverse_fisher,
)
from infogeo_jax.projection.densities import Density, Tilted
from infogeo_jax.projection.project import e_project, m_project
from infogeo_jax.projection.sets.curved import Curved
from infogeo_jax.projection.sets.kl_ball import KLBall
from infogeo_jax.projection.sets.mean_constraints import MeanBounds, MeanConstraints
from infogeo_jax.projection.sets.natural_affine import NaturalAffine
from infogeo_jax.projection.sources import ExpectedLogDensity, Moments, Samples
from infogeo_jax.solvers.solution import Solution

__version__ = "0.5.0"

__all__ = [
    "Counts",
    "Curved",
    "Density",
    "ExpectedLogDensity",
    "Family",
    "Finite",
    "Interval",
    "KLBall",
    "MeanBounds",
    "MeanConstraints",
    "Moments",
    "NaturalAffine",
    "Params",
    "Quadrature",
    "Recentering",
    "Samples",
    "Solution",
    "Status",
    "Tilted",
    "alpha_divergence",
    "alpha_geodesic",
    "bhattacharyya_distance",
    "centroid",
    "check",
    "chernoff_information",
    "chernoff_point",
    "christoffel_symbols",
    "cross_entropy",
    "cumulant",
    "dual_fisher_information",
    "dual_potential",
    "e_geodesic",
    "e_project",
    "entropy",
    "exp_map",
    "families",
    "fisher_information",
    "fisher_rao_distance",
    "fisher_rao_geodesic",
    "fisher_vector_product",
    "fit",
    "fit_glm",
    "fit_mixture",
    "hellinger_distance",
    "in_domain",
    "independent",
    "index",
    "interop",
    "jeffreys_divergence",
    "jensen_shannon_divergence",
    "keep_in_domain",
    "kl_divergence",
    "kmeans",
    "log_map",
    "log_partition",
    "log_prob",
    "m_geodesic",
    "m_project",
    "natural_gradient",
    "nearest",
    "pairwise_kl",
    "parallel_transport",
    "plot",
    "product",
    "renyi_divergence",
    "restricted",
    "ricci_curvature",
    "riemann_curvature",
    "sample",
    "scalar_curvature",
    "scale_by_inverse_fisher",
    "sectional_curvature",
    "solvers",
    "special",
    "to_mean",
    "to_natural",
    "transformed",
]
