"""The families under test. Every property test is parametrized over this registry."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import stats

import infogeo_jax as ig
from tests import exact, peers


@dataclasses.dataclass(frozen=True)
class FamilyEntry:
    family: ig.Family
    psi: Callable  # The log-partition function, in mpmath.
    sample_theta: Callable  # (rng, decades) -> θ, with magnitudes spanning 10**±decades.
    make_reference: Callable | None = None  # Standard parameters -> SciPy-style distribution.
    is_steep: bool = True  # If False, an optimum may lie on the boundary, where ψ is finite.
    is_shift_invariant: bool = False  # Whether θ is defined only up to an additive constant.

    def sample_points(self, seed, count, decades, dtype):
        rng = np.random.default_rng(seed)
        return np.array([self.sample_theta(rng, decades) for _ in range(count)], dtype)

    def sample_pairs(self, seed, count, decades, dtype):
        """Samples pairs whose separation ranges from independent points to a few ULPs."""
        p, independent = (self.sample_points(seed + i, count, decades, float) for i in (0, 1))
        relative_offset = np.geomspace(1, 30 * np.finfo(dtype).eps, count)[:, None]
        perturbed = p * (
            1 + relative_offset * np.random.default_rng(seed).uniform(-0.02, 0.02, p.shape)
        )
        return p.astype(dtype), np.where(
            np.arange(count)[:, None] % 3, perturbed, independent
        ).astype(dtype)


def _sample_positive(rng, decades, size=None):
    return 10 ** rng.uniform(-decades, decades, size)


def _sample_signed(rng, decades, size=None):
    return _sample_positive(rng, decades, size) * rng.choice([-1, 1], size)


def _make_logit_sampler(size):
    return lambda rng, decades: rng.uniform(-1, 1, size) * decades**2


def _sample_gamma_theta(rng, decades):
    return _sample_positive(rng, decades, 2) * [1, -1]


def _sample_normal_theta(rng, decades):
    scale = _sample_positive(rng, decades / 2)
    return np.array([_sample_signed(rng, decades * 2 / 3) / scale, -0.5 / scale**2])


def _sample_multivariate_normal_theta(rng, decades):
    factor, scale = rng.normal(size=(2, 6)), _sample_positive(rng, decades / 2, 2)
    precision = factor @ factor.T / np.outer(scale, scale)
    linear = precision @ (scale * _sample_signed(rng, decades / 2, 2))
    return [*linear, -precision[0, 0] / 2, -precision[0, 1], -precision[1, 1] / 2]


def _compute_gamma_psi(t):
    return mp.loggamma(t[0]) - t[0] * mp.log(-t[1])


def _compute_normal_psi(t):
    return -(t[0] ** 2) / (4 * t[1]) + mp.log(-mp.pi / t[1]) / 2


def _compute_multivariate_normal_psi(t):
    a, b, c = -2 * t[2], -t[3], -2 * t[4]
    det = a * c - b * b
    quadratic = (c * t[0] ** 2 - 2 * b * t[0] * t[1] + a * t[1] ** 2) / det
    return (quadratic - mp.log(det)) / 2 + mp.log(2 * mp.pi)


def _compute_dirichlet_psi(t):
    return sum(map(mp.loggamma, t)) - mp.loggamma(sum(t))


def _compute_softplus(t):
    return mp.log1p(mp.exp(t[0]))


def _compute_user_defined_psi(t):
    """Computes ψ of a gamma × normal × Bernoulli product, written naively in plain JAX."""
    gamma = gammaln(t[0]) - t[0] * jnp.log(-t[1])
    normal = -(t[2] ** 2) / (4 * t[3]) + jnp.log(-jnp.pi / t[3]) / 2
    return gamma + normal + jax.nn.softplus(t[4])


def _make_negative_sampler(size):
    return lambda rng, decades: -_sample_positive(rng, decades, size)


def _sample_log_probability(rng, decades):
    return -(10 ** rng.uniform(-decades, min(decades, 1.5), 1))


def _make_direction_sampler(size):
    return lambda rng, decades: rng.normal(size=size) * _sample_positive(rng, decades * 0.8)


def _sample_conway_maxwell_poisson_theta(rng, decades):
    dispersion = _sample_positive(rng, decades / 8)
    return [dispersion * rng.uniform(-decades, min(decades, 3)), dispersion]


def _sample_generalized_inverse_gaussian_theta(rng, decades):
    scale, concentration = _sample_positive(rng, decades / 2), 10 ** rng.uniform(-decades / 3, 1)
    return [rng.uniform(-1, 1) * decades, -concentration / scale, -concentration * scale]


def _sample_isotropic_normal_theta(rng, decades):
    normal_theta = _sample_normal_theta(rng, decades)
    return [normal_theta[0], normal_theta[0] * rng.normal(), normal_theta[1]]


def _sample_wishart_theta(rng, decades):
    return [
        0.5 + _sample_positive(rng, decades / 2) + 1 / decades,
        *_sample_multivariate_normal_theta(rng, decades)[2:],
    ]


def _make_normal_wishart_sampler(dim):
    def sample_theta(rng, decades):
        wishart_theta = np.array(_sample_wishart_theta(rng, decades / 2)[: 2 * dim])
        precision = _sample_positive(rng, decades / 2)
        loc = rng.normal(size=dim) * (-wishart_theta[1::2] / precision) ** 0.5
        wishart_theta[1:] -= (
            precision * (np.outer(loc, loc) / (1 + np.eye(dim)))[np.triu_indices(dim)]
        )
        return [*wishart_theta, *precision * loc, -precision / 2]

    return sample_theta


def _sample_complex_normal_theta(rng, decades):
    factor = rng.normal(size=(2, 6, 2)) @ [1, 1j] * _sample_positive(rng, decades / 3, (2, 1))
    precision = factor @ factor.conj().T
    linear = 2 * precision @ (_sample_signed(rng, decades / 3, (2, 2)) @ [1, 1j])
    (a, b), (_, c) = -precision
    return [*linear.view(float), a.real, 2 * b.real, c.real, 2 * b.imag]


def _compute_complex_normal_psi(t):
    a, b, c = -t[4], -mp.mpc(t[5], t[7]) / 2, -t[6]
    x, y, det = mp.mpc(t[0], t[1]) / 2, mp.mpc(t[2], t[3]) / 2, a * c - abs(b) ** 2
    quadratic = c * abs(x) ** 2 + a * abs(y) ** 2 - 2 * (mp.conj(x) * b * y).real
    return quadratic / det - mp.log(det / mp.pi**2)


def _compute_wishart_psi(t):
    log_multigamma = mp.loggamma(t[0]) + mp.loggamma(t[0] - 0.5) + mp.log(mp.pi) / 2
    return log_multigamma - t[0] * mp.log(t[1] * t[3] - t[2] ** 2 / 4)


def _compute_normal_wishart_psi(t):
    outer = np.array([0, t[4] ** 2, 2 * t[4] * t[5], t[5] ** 2]) / (4 * t[6])
    return _compute_wishart_psi(t[:4] - outer) + mp.log(-mp.pi / t[6])


def _compute_normal_gamma_psi(t):
    return _compute_gamma_psi([t[0], t[1] - t[2] ** 2 / (4 * t[3])]) + mp.log(-mp.pi / t[3]) / 2


def _compute_exponential_psi(t):
    return -mp.log(-t[0])


def _compute_geometric_psi(t):
    return -mp.log1p(-mp.exp(t[0]))


def _compute_logsumexp(t):
    return mp.log(sum(map(mp.exp, t)))


def _compute_von_mises_fisher_psi(t):
    return exact.compute_log_sphere_integral(len(t), sum(t**2))


def _compute_chi_square_psi(t):
    return _compute_gamma_psi([t[0], mp.mpf(-0.5)])


EDGES = [(0, 1), (1, 2)]
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])
families = ig.families
REGISTRY = {
    "normal": FamilyEntry(families.normal(), _compute_normal_psi, _sample_normal_theta, stats.norm),
    "normal_known_scale": FamilyEntry(
        families.normal_known_scale(0.5),
        lambda t: t[0] ** 2 / 8,
        lambda rng, decades: _sample_signed(rng, decades, 1),
        lambda loc: stats.norm(loc, 0.5),
    ),
    "multivariate_normal": FamilyEntry(
        families.multivariate_normal(2),
        _compute_multivariate_normal_psi,
        _sample_multivariate_normal_theta,
        lambda loc, covariance_matrix: stats.multivariate_normal(loc, covariance_matrix),
    ),
    "bernoulli": FamilyEntry(
        families.bernoulli(),
        _compute_softplus,
        _make_logit_sampler(1),
        lambda probs: stats.bernoulli(probs),
    ),
    "categorical": FamilyEntry(
        families.categorical(5),
        _compute_logsumexp,
        _make_logit_sampler(5),
        lambda probs: stats.rv_discrete(values=(range(5), probs)),
        is_shift_invariant=True,
    ),
    "poisson": FamilyEntry(
        families.poisson(),
        lambda t: mp.exp(t[0]),
        _make_logit_sampler(1),
        lambda rate: stats.poisson(rate),
    ),
    "exponential": FamilyEntry(
        families.exponential(),
        _compute_exponential_psi,
        _make_negative_sampler(1),
        lambda rate: stats.expon(scale=1 / rate),
    ),
    "gamma": FamilyEntry(
        families.gamma(),
        _compute_gamma_psi,
        _sample_gamma_theta,
        lambda concentration, rate: stats.gamma(concentration, scale=1 / rate),
    ),
    "beta": FamilyEntry(
        families.beta(),
        _compute_dirichlet_psi,
        lambda rng, decades: _sample_positive(rng, decades, 2),
        lambda concentration1, concentration0: stats.beta(concentration1, concentration0),
    ),
    "dirichlet": FamilyEntry(
        families.dirichlet(3),
        _compute_dirichlet_psi,
        lambda rng, decades: _sample_positive(rng, decades, 3),
        lambda concentration: stats.dirichlet(concentration),
    ),
    "binomial": FamilyEntry(
        families.binomial(12),
        lambda t: 12 * _compute_softplus(t),
        _make_logit_sampler(1),
        lambda probs: stats.binom(12, probs),
    ),
    "multinomial": FamilyEntry(
        families.multinomial(3, 7),
        lambda t: 7 * _compute_logsumexp(t),
        _make_logit_sampler(3),
        lambda probs: stats.multinomial(7, probs),
        is_shift_invariant=True,
    ),
    "geometric": FamilyEntry(
        families.geometric(),
        _compute_geometric_psi,
        _sample_log_probability,
        lambda probs: stats.geom(probs, -1),
    ),
    "negative_binomial": FamilyEntry(
        families.negative_binomial(2.5),
        lambda t: 2.5 * _compute_geometric_psi(t),
        _sample_log_probability,
        lambda probs: stats.nbinom(2.5, 1 - probs),
    ),
    "logarithmic": FamilyEntry(
        families.logarithmic(),
        lambda t: mp.log(_compute_geometric_psi(t)),
        _sample_log_probability,
        lambda probs: stats.logser(probs),
    ),
    "conway_maxwell_poisson": FamilyEntry(
        families.conway_maxwell_poisson(),
        lambda t: exact.compute_log_factorial_series(*t),
        _sample_conway_maxwell_poisson_theta,
        peers.make_conway_maxwell_poisson,
        is_steep=False,
    ),
    "continuous_bernoulli": FamilyEntry(
        families.continuous_bernoulli(),
        lambda t: mp.log(mp.expm1(t[0]) / t[0]),
        lambda rng, decades: _sample_signed(rng, decades, 1),
        peers.make_continuous_bernoulli,
    ),
    "von_mises": FamilyEntry(
        families.von_mises(),
        _compute_von_mises_fisher_psi,
        _make_direction_sampler(2),
        peers.make_von_mises,
    ),
    "von_mises_fisher": FamilyEntry(
        families.von_mises_fisher(3),
        _compute_von_mises_fisher_psi,
        _make_direction_sampler(3),
        lambda mean_direction, concentration: stats.vonmises_fisher(
            mean_direction, float(concentration)
        ),
    ),
    "log_normal": FamilyEntry(
        families.log_normal(),
        _compute_normal_psi,
        _sample_normal_theta,
        lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
    ),
    "inverse_gamma": FamilyEntry(
        families.inverse_gamma(),
        _compute_gamma_psi,
        _sample_gamma_theta,
        lambda concentration, rate: stats.invgamma(concentration, scale=rate),
    ),
    "inverse_gaussian": FamilyEntry(
        families.inverse_gaussian(),
        lambda t: -2 * mp.sqrt(t[0] * t[1]) + mp.log(-mp.pi / t[1]) / 2,
        _make_negative_sampler(2),
        lambda loc, concentration: stats.invgauss(loc / concentration, scale=concentration),
    ),
    "generalized_inverse_gaussian": FamilyEntry(
        families.generalized_inverse_gaussian(),
        lambda t: exact.compute_log_bessel_integral(t[0], -t[1], -t[2]),
        _sample_generalized_inverse_gaussian_theta,
        lambda p, a, b: stats.geninvgauss(p, (a * b) ** 0.5, scale=(b / a) ** 0.5),
        is_steep=False,
    ),
    "chi_square": FamilyEntry(
        families.chi_square(),
        _compute_chi_square_psi,
        lambda rng, decades: _sample_positive(rng, decades, 1),
        stats.chi2,
    ),
    "chi": FamilyEntry(
        families.chi(),
        _compute_chi_square_psi,
        lambda rng, decades: _sample_positive(rng, decades, 1),
        stats.chi,
    ),
    "rayleigh": FamilyEntry(
        families.rayleigh(), _compute_exponential_psi, _make_negative_sampler(1), stats.rayleigh
    ),
    "weibull": FamilyEntry(
        families.weibull(0.7),
        _compute_exponential_psi,
        _make_negative_sampler(1),
        lambda scale: stats.weibull_min(0.7, scale=scale),
    ),
    "pareto": FamilyEntry(
        families.pareto(0.7),
        _compute_exponential_psi,
        _make_negative_sampler(1),
        lambda alpha: stats.pareto(alpha, scale=0.7),
    ),
    "laplace": FamilyEntry(
        families.laplace(-3),
        _compute_exponential_psi,
        _make_negative_sampler(1),
        lambda scale: stats.laplace(-3, scale),
    ),
    "isotropic_normal": FamilyEntry(
        families.isotropic_normal(2),
        lambda t: _compute_normal_psi(t[[0, 2]]) + _compute_normal_psi(t[1:]),
        _sample_isotropic_normal_theta,
        lambda loc, scale: stats.multivariate_normal(loc, scale**2),
    ),
    "multivariate_normal_known_covariance": FamilyEntry(
        families.multivariate_normal_known_covariance(COVARIANCE),
        lambda t: t @ COVARIANCE @ t / 2,
        lambda rng, decades: _sample_signed(rng, decades, 2),
        lambda loc: stats.multivariate_normal(loc, COVARIANCE),
    ),
    "complex_normal": FamilyEntry(
        families.complex_normal(2),
        _compute_complex_normal_psi,
        _sample_complex_normal_theta,
        peers.make_complex_normal,
    ),
    "generalized_dirichlet": FamilyEntry(
        families.generalized_dirichlet(3),
        lambda t: _compute_dirichlet_psi(t[:2]) + _compute_dirichlet_psi(t[2:]),
        lambda rng, decades: _sample_positive(rng, decades, 4),
        peers.make_generalized_dirichlet,
    ),
    "wishart": FamilyEntry(
        families.wishart(2),
        _compute_wishart_psi,
        _sample_wishart_theta,
        functools.partial(peers.make_matrix_distribution, stats.wishart),
    ),
    "inverse_wishart": FamilyEntry(
        families.inverse_wishart(2),
        _compute_wishart_psi,
        _sample_wishart_theta,
        functools.partial(peers.make_matrix_distribution, stats.invwishart),
    ),
    "normal_gamma": FamilyEntry(
        families.normal_gamma(),
        _compute_normal_gamma_psi,
        _make_normal_wishart_sampler(1),
        peers.make_normal_gamma,
    ),
    "normal_inverse_wishart": FamilyEntry(
        families.normal_inverse_wishart(2),
        _compute_normal_wishart_psi,
        _make_normal_wishart_sampler(2),
        peers.make_normal_inverse_wishart,
    ),
    "ising": FamilyEntry(
        families.ising(EDGES),
        lambda t: _compute_logsumexp(peers.enumerate_ising_states(EDGES, 3)[1] @ t),
        lambda rng, decades: rng.uniform(-1, 1, 5) * decades / 2,
        functools.partial(peers.make_ising, EDGES),
    ),
    "product": FamilyEntry(
        ig.product(ig.independent(families.normal(), 2), families.poisson()),
        lambda t: _compute_normal_psi(t[:2]) + _compute_normal_psi(t[2:4]) + mp.exp(t[4]),
        lambda rng, decades: [
            *_sample_normal_theta(rng, decades),
            *_sample_normal_theta(rng, decades),
            *_make_logit_sampler(1)(rng, decades),
        ],
    ),
    "users": FamilyEntry(
        ig.Family(_compute_user_defined_psi, [1.0, -1.0, 0.0, -0.5, 0.0]),
        lambda t: (
            _compute_gamma_psi(t[:2]) + _compute_normal_psi(t[2:4]) + _compute_softplus(t[4:])
        ),
        lambda rng, decades: [
            *_sample_gamma_theta(rng, decades),
            *_sample_normal_theta(rng, decades),
            *_make_logit_sampler(1)(rng, decades),
        ],
    ),
}


def parametrize_families(
    names, quick_names=("gamma", "normal", "categorical", "users"), mark=pytest.mark.thorough
):
    """Parametrizes ``entry`` over ``names``, applying ``mark`` to those not in ``quick_names``."""
    marks = {name: () if name in quick_names else mark for name in names}
    return pytest.mark.parametrize(
        "entry", [pytest.param(REGISTRY[name], id=name, marks=marks[name]) for name in names]
    )


parametrize_all_families = parametrize_families(REGISTRY)
# For thorough tests of shared code, CI runs one family for each kind of ψ and domain.
_REPRESENTATIVE_FAMILIES = (
    "normal",
    "multivariate_normal",
    "bernoulli",
    "categorical",
    "gamma",
    "beta",
)
_REPRESENTATIVE_FAMILIES += ("dirichlet", "logarithmic", "von_mises", "wishart", "product", "users")
parametrize_representative_families = parametrize_families(
    REGISTRY, _REPRESENTATIVE_FAMILIES, pytest.mark.exhaustive
)
parametrize_all_distributions = parametrize_families(
    [name for name, entry in REGISTRY.items() if entry.make_reference]
)
