"""The built-in exponential families, with densities exp(θ·t(x) − ψ(θ)) h(x).

Each constructor documents its layout of θ. The layouts are stable, so arrays of θ can be stored.
Functions of a family return NaN where θ is outside its domain. A mask is an infinite entry of θ
that gives some outcomes probability 0, and only the families that list one allow it.
"""

# Each module passes private functions to `Family`, which documents their signatures. They handle
# one point or one observation, and have the same names in every module:
#
#   log_partition              _compute_log_partition
#   sufficient_statistics      _compute_statistics
#   log_base_measure           _compute_log_base_measure
#   expected_log_base_measure  _compute_expected_log_base_measure
#   sampler                    _sample_observation
#   from_params, to_params     _convert_from_params, _convert_to_params
#   guess                      _guess_theta
#   recenter                   _build_recentering
#
# They are defined at module level, with a constructor's arrays bound by `Partial`, so that equal
# calls give equal families, which share compiled code. A bound array is a leaf that an optimizer
# may change, unless it comes from `mark_constant`. So anything that is derived from a parameter,
# such as a Cholesky factor or its validity, is computed inside these functions.

from infogeo_jax.families.bernoulli import bernoulli
from infogeo_jax.families.beta import beta
from infogeo_jax.families.binomial import binomial
from infogeo_jax.families.categorical import categorical
from infogeo_jax.families.chi import chi, chi_square
from infogeo_jax.families.complex_normal import complex_normal
from infogeo_jax.families.continuous_bernoulli import continuous_bernoulli
from infogeo_jax.families.conway_maxwell_poisson import conway_maxwell_poisson
from infogeo_jax.families.dirichlet import dirichlet
from infogeo_jax.families.exponential import exponential
from infogeo_jax.families.gamma import gamma
from infogeo_jax.families.generalized_dirichlet import generalized_dirichlet
from infogeo_jax.families.generalized_inverse_gaussian import generalized_inverse_gaussian
from infogeo_jax.families.inverse_gamma import inverse_gamma
from infogeo_jax.families.inverse_gaussian import inverse_gaussian
from infogeo_jax.families.ising import ising
from infogeo_jax.families.isotropic_normal import isotropic_normal
from infogeo_jax.families.laplace import laplace
from infogeo_jax.families.log_normal import log_normal
from infogeo_jax.families.logarithmic import logarithmic
from infogeo_jax.families.multinomial import multinomial
from infogeo_jax.families.multivariate_normal import multivariate_normal
from infogeo_jax.families.multivariate_normal_known_covariance import (
    multivariate_normal_known_covariance,
)
from infogeo_jax.families.negative_binomial import geometric, negative_binomial
from infogeo_jax.families.normal import normal
from infogeo_jax.families.normal_inverse_wishart import normal_gamma, normal_inverse_wishart
from infogeo_jax.families.normal_known_scale import normal_known_scale
from infogeo_jax.families.pareto import pareto
from infogeo_jax.families.poisson import poisson
from infogeo_jax.families.von_mises import von_mises, von_mises_fisher
from infogeo_jax.families.weibull import rayleigh, weibull
from infogeo_jax.families.wishart import inverse_wishart, wishart

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "chi",
    "chi_square",
    "complex_normal",
    "continuous_bernoulli",
    "conway_maxwell_poisson",
    "dirichlet",
    "exponential",
    "gamma",
    "generalized_dirichlet",
    "generalized_inverse_gaussian",
    "geometric",
    "inverse_gamma",
    "inverse_gaussian",
    "inverse_wishart",
    "ising",
    "isotropic_normal",
    "laplace",
    "log_normal",
    "logarithmic",
    "multinomial",
    "multivariate_normal",
    "multivariate_normal_known_covariance",
    "negative_binomial",
    "normal",
    "normal_gamma",
    "normal_inverse_wishart",
    "normal_known_scale",
    "pareto",
    "poisson",
    "rayleigh",
    "von_mises",
    "von_mises_fisher",
    "weibull",
    "wishart",
]
